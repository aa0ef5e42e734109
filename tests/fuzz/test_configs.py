"""Whatever a config says, `import` and `run` succeed or raise `TidlError`."""

from contextlib import chdir, suppress
from pathlib import Path

import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from qemu_tidl.deploy import runner
from qemu_tidl.errors import TidlError
from qemu_tidl.eve_tools.importer import import_model
from qemu_tidl.targets.eve import import_config, inference_config
from tests.test_onnx_reader import node, onnx_model, random

IMPORT = [
    "modelType = 2", "inputNetFile = model.onnx", "outputNetFile = new_net.bin", "outputParamsFile = new_params.bin",
    "sampleInData = sample.png",
]  # fmt: skip
INFERENCE = ["netBinFile = net.bin", "paramsBinFile = params.bin", "inData = frame.y", "outData = out.bin"]
WORDS = (
    "0", "1", "2", "3", "4", "6", "12", "256", "-1", "0.5", "1e-30", "1e30", "1e999", "nan", "2147483647", "true", "",
    '"', "'", "#", "{", "}", "=", ",", ".", "frame.y", "sample.png", "net.bin", "out.npy", "a\\b", "é", "x" * 300,
)  # fmt: skip
# No slash and no run of dots, so that no output can leave the folder.
JUNK = st.text(st.characters(codec="utf-8", exclude_characters="/\\."), max_size=12)


def configs(valid, keys):
    values = st.lists(st.sampled_from(WORDS), min_size=1, max_size=3).map(" ".join)
    setting = st.tuples(st.sampled_from(sorted(keys)), st.sampled_from(WORDS) | values | JUNK).map(" = ".join)
    lines = st.lists(st.one_of(setting, setting.map(str.lower), setting.map(" ".__add__), JUNK), max_size=4)
    return st.builds(lambda skip, more: "\n".join(valid[max(skip, 0) :] + more).encode(), st.integers(-20, 2), lines)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("configs")):
        onnx.save(onnx_model([node("Conv", ["x", "w"], ["y"])], (1, 3, 4, 4), w=random(2, 3, 3, 3)), "model.onnx")
        Image.new("RGB", (5, 5), "teal").save("sample.png")
        Path("frame.y").write_bytes(bytes(range(48)))
        Path("config.txt").write_text("\n".join(IMPORT).replace("new_", ""))
        import_model(import_config.read_import_config("config.txt"))
    return folder, {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def restored(folder, content):
    home, files = folder
    for path, original in files.items():
        path.write_bytes(content if path.name == "config.txt" else original)
    return chdir(home)


@given(content=configs(IMPORT, [*import_config._KEYS, *import_config._INERT]) | st.binary(max_size=40))
def test_import_config(folder, content):
    with restored(folder, content), suppress(TidlError):
        assert import_model(import_config.read_import_config("config.txt")).net.is_file()


@given(
    content=configs(INFERENCE, [*inference_config._KEYS, *inference_config._VISION_SDK])
    | JUNK.map("1 {}".format).map(str.encode)
)
def test_inference_config(folder, content):
    with restored(folder, content), suppress(TidlError):
        for path in inference_config.listed_configs("config.txt"):
            assert runner.run(runner.job_from_config(path)).frames
