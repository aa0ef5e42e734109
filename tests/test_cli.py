"""`export` and `inspect` as users run them, and what every command does with bad input."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import qemu_tidl as qt
from qemu_tidl.cli.app import app
from qemu_tidl.targets import Eve
from qemu_tidl.targets.eve import layout
from tests.test_files import contents
from tests.test_import import command

SCRIPT = Path(__file__).parents[1] / "export" / "export.py"
FACTORY = """
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1)).eval()

def with_sigmoid():
    model = build()
    model.add_module("gate", nn.Sigmoid())
    return model
"""
MODEL = ("model.py:build", "--input-shape", "3x8x6")
FLOAT = (*MODEL, "--checkpoint", "float.pt")
EXPORT = ("export", *FLOAT, "--data", "frames.npy", "--out", "out")


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """A working directory with this model's factory and checkpoint, and sample frames."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("model.py").write_text(FACTORY)
    np.save("frames.npy", torch.rand(8, 3, 8, 6).numpy())
    model = runpy.run_path("model.py")["build"]()
    torch.save(model.state_dict(), "float.pt")
    return model


def frames():
    return torch.from_numpy(np.load("frames.npy"))


def golden(folder="out"):
    """The export's real output for its own input, which must be what output.bin holds."""
    program = qt.load(folder)
    trace = program.run(np.fromfile(Path(folder, "input.bin"), np.uint8).reshape(3, 8, 6))
    assert trace.output_bytes() == Path(folder, "output.bin").read_bytes()
    return torch.from_numpy(trace.outputs[0].real).float()


def without_torch(*arguments):
    code = "import sys; sys.modules['torch'] = None; from qemu_tidl.cli import main; main()"
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


def refusal(*arguments):
    before = contents()
    message = command(*arguments, status=2)
    assert message.startswith("error: ") and message.count("error: ") == 1
    assert contents() == before
    return message


def test_a_float_checkpoint_is_calibrated_on_the_data(model):
    summary = command(*EXPORT, "--json")
    assert {f"out/{name}" for name in summary["files"]} == {name for name in contents() if name.startswith("out/")}
    assert summary["values_checked"] == 3 * 8 * 6 + (4 + 2) * 6 * 4
    torch.testing.assert_close(golden(), model(frames())[0], atol=0.02, rtol=0)


def test_the_script_is_the_command():
    command(*EXPORT)
    before = contents()
    printed = subprocess.check_output([sys.executable, SCRIPT, *EXPORT[1:]], text=True)
    assert "Wrote 11 files to out." in printed and contents() == before


@pytest.mark.parametrize("nest", [lambda state: state, lambda state: {"model": state, "epoch": 3}])
@pytest.mark.parametrize("is_parallel", [False, True])
def test_a_fine_tuned_checkpoint_keeps_its_ranges_and_its_target(model, is_parallel, nest):
    target, x = Eve(weight_bits=10, layout="A"), frames()
    tuned = qt.calibrate(qt.prepare(model, x, target=target), [x], progress=False).train()
    tuned(x).square().mean().backward()
    torch.optim.SGD(tuned.parameters(), 0.1).step()
    saved = torch.nn.ModuleDict({"module": tuned}) if is_parallel else tuned  # the keys that DDP gives
    torch.save(nest(saved.state_dict()), "tuned.pt")
    command("export", *MODEL, "--checkpoint", "tuned.pt", "--data", "frames.npy", "--out", "out")
    assert qt.load("out").network.target == target
    assert torch.equal(golden(), tuned.eval()(x)[0])
    command("export", *MODEL, "--checkpoint", "tuned.pt", "--out", "noise")
    assert Path("noise/params.bin").read_bytes() == Path("out/params.bin").read_bytes()
    assert len(set(Path("noise/input.bin").read_bytes())) > 50


def test_an_onnx_file(model):
    command(*EXPORT)
    command("export", "out/model.onnx", "--data", "frames.npy", "--bits", 12, "--out", "again")
    assert qt.load("again").network.target == Eve(weight_bits=12)
    torch.testing.assert_close(golden("again"), model(frames())[0], atol=0.02, rtol=0)


def test_code_in_a_checkpoint_never_runs():
    class Marker:
        def __reduce__(self):
            return open, ("ran", "w")

    torch.save({"model": Marker()}, "float.pt")
    assert "float.pt: cannot load it" in refusal(*EXPORT)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (FLOAT, "Give sample frames with --data"),
        (("model.py:build",), "--input-shape"),
        (("model.py", "--input-shape", "3x8x6"), "'model.py' names no model"),
        (("model.py:absent", "--input-shape", "3x8x6"), "model.py has no 'absent'"),
        (("model.py:with_sigmoid", *MODEL[1:], "--data", "frames.npy"), "gate"),
        (("model.py:build", "--input-shape", "3x9x6", "--data", "frames.npy"), "frames.npy: its array is 8x3x8x6"),
        (("model.py:build", "--input-shape", "2x8x6", "--data", "frames.npy"), "fails on an example of (1, 2, 8, 6)"),
        (("model.py:build", "--input-shape", "3x99999x99999", "--data", "frames.npy"), "3x99999x99999"),
        ((*MODEL, "--checkpoint", "absent.pt"), "absent.pt: cannot load it"),
        ((*MODEL, "--checkpoint", "cut.pt"), "cut.pt: cannot load it"),
        ((*MODEL, "--checkpoint", "frames.npy"), "frames.npy: cannot load it"),
        ((*MODEL, "--checkpoint", "other.pt"), "other.pt does not fit model.py:build"),
        ((*FLOAT, "--data", "empty"), "empty: this folder holds no frames"),
        ((*FLOAT, "--data", "nan.npy"), "nan.npy: it holds NaN"),
        ((*FLOAT, "--data", "frames.npy", "--bits", 3), "4 to 12"),
        (("absent.onnx",), "absent.onnx: cannot read it"),
    ],
)
def test_export_refuses_bad_input(arguments, message):
    Path("cut.pt").write_bytes(Path("float.pt").read_bytes()[:900])
    torch.save(torch.nn.Linear(2, 2).state_dict(), "other.pt")
    np.save("nan.npy", np.full((3, 8, 6), np.nan))
    Path("empty").mkdir()
    assert message in refusal("export", *arguments, "--out", "out")
    assert not Path("out").exists()


@pytest.mark.parametrize("source", [("out/model.onnx", "--data", "frames.npy"), (*FLOAT, "--data", "out/input.bin")])
def test_export_never_overwrites_its_input(source):
    command(*EXPORT)
    assert "would overwrite this input" in refusal("export", *source, "--out", "out")


@pytest.mark.parametrize("verb", [("inspect",), ("check",), ("run", "--input", "out/input.bin", "--output", "result")])
@pytest.mark.parametrize(
    ("net", "params", "message"),
    [
        ("short_net.bin", "out/params.bin", "short_net.bin: not a TIDL 1.x net file"),
        ("out/net.bin", "short_params.bin", "short_params.bin: it has 127 bytes, and the net file's layers need 128"),
        ("out/params.bin", "out/net.bin", "Swap the two"),
        ("out/net.bin", "absent.bin", "absent.bin: cannot read it"),
    ],
)
def test_truncated_and_swapped_files(verb, net, params, message):
    command(*EXPORT)
    for name in ("net.bin", "params.bin"):
        Path(f"short_{name}").write_bytes(Path("out", name).read_bytes()[:-1])
    assert message in refusal(*verb, net, params)


def test_a_frame_of_the_wrong_size():
    command(*EXPORT)
    Path("frame.y").write_bytes(bytes(100))
    message = refusal("run", "out", "--input", "frame.y", "--output", "result")
    assert "frame.y: it has 100 bytes, and a raw frame of 3x8x6 has 144" in message


def test_inspect_lists_the_layers():
    command(*EXPORT)
    report = command("inspect", "out/net.bin", "out/params.bin", "--json")
    assert [(row["name"], row["op"], row["shapes"], row["type"], row["macs"]) for row in report["layers"][1:]] == [
        ("0", "Conv 3x3 + ReLU", [[4, 6, 4]], "uint8", 4 * 6 * 4 * 27),
        ("3", "Conv 1x1", [[2, 6, 4]], "int8", 2 * 6 * 4 * 4),
    ]
    assert [row["scale"] for row in report["layers"]] == [x.scale for x in qt.load("out").network.formats.values()]
    assert command("inspect", "out", "--json") == report
    assert command("inspect", "out/net.bin", "--json")["layers"][1]["sparsity"] is None
    result = without_torch("inspect", "out")
    assert result.returncode == 0 and "Conv 3x3 + ReLU" in result.stdout and "3 layers, 2,784 MACs" in result.stdout


def test_an_uncalibrated_net_is_listed_but_does_not_run():
    command(*EXPORT)
    net = layout.parse(Path("out/net.bin").read_bytes())
    output = net["layers"][1]["outData"][0]
    output["minValue"], output["maxValue"] = 2**31 - 1, -(2**31)
    Path("raw.bin").write_bytes(layout.serialize(net, "B"))
    assert "Scales are unknown" in command("inspect", "raw.bin")
    assert [row["scale"] for row in command("inspect", "raw.bin", "--json")["layers"]] == [None] * 3
    assert "never calibrated" in refusal("run", "raw.bin", "out/params.bin", "--input", "out/input.bin")


def test_help_and_errors_need_no_torch_and_show_no_traceback():
    result = without_torch("--help")
    assert result.returncode == 0 and all(entry.name in result.stdout for entry in app.registered_commands)
    result = without_torch("inspect", "float.pt", "--json")
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)


@pytest.mark.parametrize("name", [entry.name for entry in app.registered_commands])
def test_every_command_has_json_a_place_in_the_manual_and_status_2_for_a_slip(name):
    assert "--json" in command(name, "--help")
    assert f"qemu-tidl {name} " in (SCRIPT.parents[1] / "docs" / "cli.md").read_text("utf-8")
    assert "No such option" in command(name, "--slip", status=2)


def test_names_from_a_manifest_stay_text():
    command(*EXPORT)
    manifest = json.loads(Path("out/manifest.json").read_text())
    manifest["tensors"][1]["layer"] = "[red]\x1b[2J"
    Path("out/manifest.json").write_text(json.dumps(manifest))
    assert r"[red]\x1b[2J" in command("inspect", "out")
