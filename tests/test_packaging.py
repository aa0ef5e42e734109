"""The wheel holds one package, whole, which works away from the checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    (path,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"])
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_there_is_one_top_level_package(wheel):
    assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info/" not in name} == {"qemu_tidl"}


def test_it_holds_every_module_the_templates_and_the_type_marker(wheel):
    modules, templates = list(ROOT.glob("qemu_tidl/**/*.py")), list(ROOT.glob("qemu_tidl/reports/templates/*"))
    expected = {path.relative_to(ROOT).as_posix() for path in modules + templates} | {"qemu_tidl/py.typed"}
    assert templates and {name for name in wheel.namelist() if name.startswith("qemu_tidl/")} == expected


def test_the_command_runs_from_the_wheel_alone(wheel, tmp_path):
    wheel.extractall(tmp_path)
    (entry_points,) = tmp_path.glob("*.dist-info/entry_points.txt")
    assert "qemu-tidl = qemu_tidl.cli:main" in entry_points.read_text()
    code = "import qemu_tidl.cli as cli; print(cli.__file__); cli.main()"
    printed = subprocess.check_output([sys.executable, "-c", code, "--help"], cwd=tmp_path, text=True)
    assert printed.startswith(str(tmp_path)) and "Usage: qemu-tidl" in printed
