"""What an export folder holds, and what an export does to a folder that is not empty."""

import json
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import qemu_tidl as qt
from qemu_tidl.errors import TidlError
from qemu_tidl.targets import C7x, Eve
from qemu_tidl.targets.eve import net_writer, param_file
from tests.networks import random_network
from tests.test_files import contents

SAMPLES = Path(__file__).parent / "samples"
EVE_FILES = {"net.bin", "params.bin", "model.onnx", "input.bin", "output.bin", "import_config.txt", "infer_config.txt"}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1)).eval()


def calibrated(model=None, target=None):
    x = torch.rand(2, 3, 8, 6)
    return qt.calibrate(qt.prepare(model or build(), x, target=target), [x], progress=False).eval(), x


def read_manifest():
    return json.loads(Path("out/manifest.json").read_text())


def edit_manifest(**entries):
    Path("out/manifest.json").write_text(json.dumps(read_manifest() | entries))


@pytest.mark.parametrize(("layout", "size"), [("A", 483_364), ("B", 484_384)])
def test_the_folders_contents(layout, size):
    model, x = calibrated(target=Eve(layout=layout))
    qt.export(model, x, "out", preprocessing={"order": "BGR"})
    files, manifest = {name.removeprefix("out/"): content for name, content in contents().items()}, read_manifest()
    traces = ["traces/trace_dump_0_6x8.y", "traces/trace_dump_1_4x6.y", "traces/trace_dump_2_4x6.y"]
    assert files.keys() == {*EVE_FILES, *traces, "manifest.json"} and len(files["net.bin"]) == size
    assert manifest["files"] == {name: sha256(files[name]).hexdigest() for name in files.keys() - {"manifest.json"}}
    assert (manifest["format_version"], manifest["preprocessing"], manifest["outputs"]) == (1, {"order": "BGR"}, [2])
    assert [(t["sources"], t["signed"]) for t in manifest["tensors"][1:]] == [(["0", "1", "2"], False), (["3"], True)]

    levels = (x[0] * manifest["inputs"][0]["multiplier"] + 0.5).floor().clamp(0, 255)
    assert files["input.bin"] == files[traces[0]] == levels.byte().numpy().tobytes()
    output = np.frombuffer(files["output.bin"], np.int8)
    assert np.array_equal(np.frombuffer(files[traces[2]], np.uint8), output.astype(int) + 128)
    np.testing.assert_allclose(output * manifest["tensors"][2]["scale"], model(x)[0].detach().ravel(), rtol=1e-6)
    assert qt.load("out/net.bin", "out/params.bin").network.target.layout == layout


@pytest.mark.parametrize("seed", range(8))
def test_the_onnx_file_is_static_opset_9(seed):
    qt.export(*random_network(seed, Eve()), "out")
    model = onnx.load("out/model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 9)]
    for value in [*model.graph.input, *model.graph.output]:
        assert all(size.dim_value > 0 for size in value.type.tensor_type.shape.dim)


def test_batch_norm_is_folded_in_the_onnx_file():
    qt.export(*calibrated(), "out")
    assert [node.op_type for node in onnx.load("out/model.onnx").graph.node] == ["Conv", "Relu", "Conv"]


def flip_first_bit(encode):
    return lambda *args: bytes([encode(*args)[0] ^ 1]) + encode(*args)[1:]


def with_last_record(**changes):
    def sabotage(encode):
        def run(network, *args):
            return encode(
                replace(network, records=(*network.records[:-1], replace(network.records[-1], **changes))), *args
            )

        return run

    return sabotage


@pytest.mark.parametrize(
    ("writer", "sabotage"),
    [
        (param_file, flip_first_bit),
        (net_writer, with_last_record(range=(0, 7))),
        (net_writer, with_last_record(signed=False)),
    ],
)
def test_the_self_check_catches_a_faulty_writer(writer, sabotage, monkeypatch):
    monkeypatch.setattr(writer, "encode", sabotage(writer.encode))
    with pytest.raises(TidlError, match=r"The exported files .* so nothing was written"):
        qt.export(*calibrated(), "out")
    assert not Path("out").exists()


def test_a_new_export_removes_only_what_the_last_one_wrote():
    qt.export(*calibrated(), "out")
    mine = {"out/notes.txt": b"mine", "out/traces/trace_dump_9_1x1.y": b"mine", "out/infer_config.txt": b"edited"}
    for name, content in mine.items():
        Path(name).write_bytes(content)
    written = {f"out/{name}" for name in qt.export(*calibrated(target=C7x()), "out").files}
    assert {name: content for name, content in contents().items() if name not in written} == mine


@pytest.mark.parametrize("name", ["model.onnx", "input.bin", "net.bin", "manifest.json"])
def test_the_users_own_file_is_not_overwritten(name):
    Path("out").mkdir()
    Path("out", name).write_bytes(b"{}")
    with pytest.raises(TidlError, match=f"{name}: the export would overwrite this file"):
        qt.export(*calibrated(), "out")
    assert contents() == {f"out/{name}": b"{}"}


def test_a_manifest_cannot_lead_out_of_its_folder():
    qt.export(*calibrated(), "out")
    Path("precious").write_bytes(b"mine")
    names = ["../precious", "traces/../../precious", str(Path("precious").absolute()), "a\0b", ""]
    edit_manifest(files=read_manifest()["files"] | dict.fromkeys(names, sha256(b"mine").hexdigest()))
    qt.export(*calibrated(), "out")
    assert Path("precious").read_bytes() == b"mine"


@pytest.mark.parametrize("target", [Eve(), C7x()])
def test_a_layers_name_never_becomes_a_path(target):
    qt.export(*calibrated(), "first")
    model = onnx.load("first/model.onnx")
    model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.node[1].input[0] = "../../up"
    model.graph.node[2].name = "..\\up"
    onnx.save(model, "first/model.onnx")
    written = qt.export(*calibrated(qt.load_model("first/model.onnx").model, target), "a/b/out").files
    assert {name for name in contents() if not name.startswith("first/")} == {f"a/b/out/{name}" for name in written}
    assert not any("up" in name for name in written)


def test_a_changed_file_and_a_later_format_are_refused():
    qt.export(*calibrated(), "out")
    Path("out/params.bin").write_bytes(bytes(128))
    with pytest.raises(TidlError, match=r"out: params\.bin: it is not the file that manifest\.json describes"):
        qt.load("out")
    edit_manifest(format_version=3)
    with pytest.raises(TidlError, match="its format version is 3, and this release reads up to 2"):
        qt.load("out")


@pytest.mark.parametrize("target", ["eve", "c7x"])
def test_a_stored_export_and_checkpoint_of_format_1_still_open(target):
    """Never write the sample again: it stands for the files that users have kept."""
    with ZipFile(SAMPLES / "format_1.zip") as archive:
        archive.extractall()
    program = qt.load(f"{target}/export")
    frame = np.fromfile(f"{target}/export/input.bin", program.network.input_format(0).dtype).reshape(3, 8, 6)
    assert program.run(frame).output_bytes() == Path(target, "export/output.bin").read_bytes()

    loaded = qt.load_model(f"{__name__}:build", f"{target}/checkpoint.pt", [(3, 8, 6)])
    qt.export(loaded.model, loaded.example, "out")
    assert loaded.calibrated and qt.load("out").network.target == program.network.target
    # A later release may quantize the same weights and ranges a little differently.
    old, new = (each.run(frame).outputs[0] for each in (program, qt.load("out")))
    np.testing.assert_allclose(new.real, old.real, atol=3 * old.scale)
