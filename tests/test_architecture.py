"""The shape of the package: imports go one way, and the public names stay."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import qemu_tidl as qt

PACKAGE = Path(qt.__file__).parent
ROOT = Path(__file__).parents[1]
# Each part imports only from itself and from those before it.
ORDER = [
    "errors", "files", "progress", "fixed", "graph", "targets", "cpu", "runtime", "engine", "nn", "frontends",
    "tuning", "analysis", "deploy", "eve_tools", "reports", "cli", "__main__", "__init__",
]  # fmt: skip
PUBLIC = {
    qt: """History Preprocessing Program TidlError TidlWarning analyze calibrate check choose_16bit compare distill
        export freeze load load_model nn prepare prune read_onnx substitute targets""",
    qt.nn: """AdaptiveAvgPool2d AdaptiveMaxPool2d Add AddReLU ArgMax AvgPool2d BatchNorm2d BnReLU2d Concat Conv2d
        ConvBn2d ConvBnReLU2d ConvReLU2d ConvTranspose2d ConvTransposeBn2d ConvTransposeBnReLU2d Crop Dropout Dropout2d
        Flatten Input LeakyReLU Linear LinearReLU MaxPool2d Maximum Multiply Output PReLU ReLU ReLU6 Slice Softmax
        Upsample
        ChannelShuffle ELU GELU Hardsigmoid Hardswish LayerNorm MatMul Minimum Mish Permute PixelShuffle
        PixelUnshuffle Reshape SiLU Sigmoid Tanh ZeroPad2d""",
    qt.targets: "C7x Eve Target",
}


def imports(folder):
    """Every file below `folder`, with each name that it imports from the package, wherever it does."""
    for path in sorted(folder.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [(prefix + alias.name).split(".") for alias in node.names]
                yield from ((path, name[1:] or ["__init__"]) for name in names if name[0] == "qemu_tidl")


def part_of(path):
    return Path(path.relative_to(PACKAGE).parts[0]).stem


def test_every_part_has_its_place():
    assert {part_of(path) for path in PACKAGE.rglob("*.py")} == set(ORDER)


def test_imports_go_one_way():
    backwards = [
        (path, name) for path, name in imports(PACKAGE) if name[0] not in ORDER[: ORDER.index(part_of(path)) + 1]
    ]
    assert backwards == []


@pytest.mark.parametrize(("target", "other"), [("eve", "c7x"), ("c7x", "eve")])
def test_the_targets_do_not_know_each_other(target, other):
    assert [path for path, name in imports(PACKAGE / "targets" / target) if name[:2] == ["targets", other]] == []


def test_the_training_scripts_use_only_public_names():
    assert {name[0] for _, name in imports(ROOT / "training")} <= {*qt.__all__, "__init__"}


def test_graphs_targets_and_commands_load_without_torch():
    paths = [path for part in ("graph", "targets", "cli") for path in (PACKAGE / part).rglob("[!_]*.py")]
    modules = [".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in paths]
    code = f"import sys; sys.modules['torch'] = None; import {', '.join(modules)}"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("module", PUBLIC, ids=lambda module: module.__name__)
def test_the_public_names(module):
    assert sorted(module.__all__) == sorted(PUBLIC[module].split())
    assert all(getattr(module, name).__name__.endswith(name) for name in module.__all__)
