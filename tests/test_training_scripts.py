import errno
import json
import os
import runpy
import shutil
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import qemu_tidl as qt
from tests.test_state import command as cli
from tests.trainees import same_state, zeros_in_file

ROOT = Path(__file__).parents[1]
COLOURS = np.array([[200, 40, 40], [40, 200, 40], [40, 40, 200]])

# Dies without any clean-up, while the third checkpoint is being written.
KILLED = """
import os, runpy, sys
calls = iter(range(2))
os.fsync = lambda file: next(calls, None) is None and os._exit(9)
sys.argv.pop(0)
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def segmenter():
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 3, 1))


def classifier():
    return nn.Sequential(*segmenter()[:3], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(8, 3))


def save(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path)


@pytest.fixture
def data(tmp_path):
    """Both layouts, in which a pixel's colour tells its class."""
    random = np.random.default_rng(0)
    for split, count in ("train", 15), ("val", 3):
        for index in range(count):
            mask, noise = np.full((18, 24), index % 3), random.integers(40, size=(18, 24, 3))
            save(COLOURS[mask] + noise, tmp_path / "classify" / split / f"class {index % 3}" / f"{index}.JPG")
            mask[:, 12:] = (index + 1) % 3
            save(COLOURS[mask] + noise, tmp_path / "segment" / split / "images" / f"{index}.jpg")
            mask[:, 11:13] = 255
            save(mask, tmp_path / "segment" / split / "masks" / f"{index}.png")
    (tmp_path / "classify/train/class 0/._0.JPG").write_bytes(b"what macOS leaves behind")
    return tmp_path


@pytest.fixture
def command(data):
    def command(task, more="", out="run"):
        model = f"{__name__}:{'classifier' if task == 'classify' else 'segmenter'}"
        usual = "--input-shape 3x16x16 --epochs 3 --batch-size 4 --lr 0.03 --workers 0 --device cpu"
        script = ROOT / "training" / f"{task}.py"
        return [str(script), model, str(data / task), "--out", str(data / out), *usual.split(), *more.split()]

    return command


@pytest.fixture
def run(monkeypatch):
    def run(arguments):
        monkeypatch.syspath_prepend(ROOT / "training")
        monkeypatch.setattr(sys, "argv", arguments)
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(arguments[0], run_name="__main__")
        return stop.value.code

    return run


def python(*arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=300)


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    place = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    result = python("-m", "torch.distributed.run", "--nproc-per-node=2", *place, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def checkpoint(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def last_score(printed):
    return float(printed.rpartition("%")[0].split()[-1])


@pytest.mark.parametrize(("task", "target"), [("classify", "eve"), ("segment", "AM68A")])
def test_a_script_learns_prunes_and_exports(task, target, command, run, data, capsys):
    more = f"--target {target} --epochs 12 --distill 0 --sparsity 0.5 --flip --mean 0.5 0.4 0.3 --std 0.25"
    assert run(command(task, more)) == 0
    assert last_score(capsys.readouterr().out) > 90
    assert zeros_in_file(data / "run/export")["0"] >= 0.5
    assert json.loads((data / "run/export/manifest.json").read_text())["preprocessing"]["mean"] == [0.5, 0.4, 0.3]


def test_a_run_does_not_resume_with_another_float_model_or_other_pictures(command, run, data, capsys):
    torch.save(classifier().state_dict(), data / "float.pt")
    arguments = command("classify", f"--epochs 1 --checkpoint {data / 'float.pt'}")
    assert run(arguments) == run(arguments) == 0
    picture, weights = next(data.glob("classify/train/*/1.JPG")), torch.load(data / "float.pt", weights_only=True)
    picture.rename(moved := picture.with_name("renamed.JPG"))
    assert run(arguments) == 2 and "the training pictures changed" in capsys.readouterr().err
    moved.rename(picture)
    torch.save({key: 2 * value for key, value in weights.items()}, data / "float.pt")
    assert run(arguments) == 2 and "the float model changed" in capsys.readouterr().err


def test_run_reads_pictures_as_the_script_did(command, run, data):
    assert run(command("classify", "--epochs 1 --target am68a --mean 0.5 --std 0.25")) == 0
    first, export = data / "classify/val/class 0/0.JPG", data / "run/export"
    assert cli("run", export, "--input", first, "--output", data / "result.bin") == 0
    assert (data / "result.bin").read_bytes() == (export / "output.bin").read_bytes()


def test_distillation_follows_the_float_model_and_not_the_labels(command, run, data, capsys):
    contrary = classifier()
    contrary[-1].bias.data = torch.tensor([5.0, 0, 0])
    torch.save(contrary.state_dict(), data / "float.pt")
    assert run([*command("classify", "--epochs 12 --distill 1"), "--checkpoint", str(data / "float.pt")]) == 0
    assert last_score(capsys.readouterr().out) == 33.33


def test_the_checkpoint_gives_the_same_export_again(command, run, data):
    arguments = command("classify")
    assert run(arguments) == 0
    loaded = qt.load_model(arguments[1], data / "run/checkpoint.pt", [(3, 16, 16)])
    qt.export(loaded.model, loaded.example, data / "again")
    for name in "net.bin", "params.bin":
        assert (data / "again" / name).read_bytes() == (data / "run/export" / name).read_bytes()


def test_a_killed_run_resumes_and_ends_as_an_unbroken_one(command, run, data, capsys):
    more = "--save-every 3 --sparsity 0.6 --flip"
    assert run(command("classify", more, out="unbroken")) == 0
    assert python("-c", KILLED, *command("classify", more)).returncode == 9
    assert checkpoint(data / "run")["step"] == 3
    assert run(command("classify", more)) == 0
    assert "Resuming from step 3 of 12" in capsys.readouterr().out
    assert same_state(checkpoint(data / "run")["model"], checkpoint(data / "unbroken")["model"])
    assert (data / "run/export/params.bin").read_bytes() == (data / "unbroken/export/params.bin").read_bytes()


def test_a_stored_checkpoint_resumes_and_a_later_format_is_refused(command, run, data, capsys):
    state = torch.load(ROOT / "tests/samples/training_checkpoint_v1.pt", weights_only=True)
    (data / "run").mkdir()
    torch.save(state | {"format_version": 2}, data / "run/checkpoint.pt")
    assert run(command("classify")) == 2
    assert "later release" in capsys.readouterr().err
    torch.save(state, data / "run/checkpoint.pt")
    assert run(command("classify")) == 0
    assert "Resuming from step 4 of 12" in capsys.readouterr().out


def test_a_run_resumes_under_the_scale_type_that_it_began_with(command, run, data, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(qt.targets, "C7x", partial(qt.targets.C7x, scale_type=1))
        assert run(command("classify", "--target tda4vm --epochs 1")) == 0
    assert run(command("classify", "--target tda4vm --epochs 1")) == 0
    assert qt.load(data / "run/export").network.target.scale_type == 1


def test_a_full_disk_leaves_the_last_checkpoint_whole(command, run, data, monkeypatch, capsys):
    def fill_up(file):
        if (data / "run/checkpoint.pt").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_up)
    assert run(command("classify")) == 2
    assert "No space left" in capsys.readouterr().err
    assert [path.name for path in (data / "run").iterdir()] == ["checkpoint.pt"]
    assert checkpoint(data / "run")["step"] == 0


def test_other_settings_do_not_overwrite_a_run(command, run, data, capsys):
    assert run(command("classify", "--epochs 1")) == 0
    before = (data / "run/checkpoint.pt").read_bytes()
    assert run(command("classify", "--epochs 2")) == 2
    assert "epochs was 1, is 2" in capsys.readouterr().err
    assert (data / "run/checkpoint.pt").read_bytes() == before


@pytest.mark.parametrize(
    ("task", "path", "damage", "message"),
    [
        ("classify", "val", shutil.rmtree, "is not a folder"),
        ("classify", "train/class 1", shutil.rmtree, "2 class folders, and the model scores 3"),
        ("classify", "val/other", Path.mkdir, "no such class"),
        ("classify", "val/class 0/0.JPG", lambda path: path.write_bytes(path.read_bytes()[:700]), "0.JPG: cannot read"),
        ("segment", "train/masks/2.png", Path.unlink, "2.jpg has no mask"),
        ("segment", "val/masks/2.png", lambda path: save(np.full((18, 24), 7), path), "holds class 7"),
        ("segment", "val/masks/2.png", lambda path: save(np.zeros((18, 24, 3)), path), "in mode RGB"),
        ("segment", "val/masks/2.png", lambda path: save(np.zeros((9, 12)), path), "is 12x9"),
    ],
)
def test_bad_data_gets_a_message(task, path, damage, message, command, run, data, capsys):
    damage(data / task / path)
    assert run(command(task)) == 2
    assert message in capsys.readouterr().err
    assert not (data / "run").exists()


def test_a_workers_message_comes_without_its_traceback(command, run, data, capsys):
    (data / "classify/val/class 0/0.JPG").write_bytes(b"")
    assert run(command("classify", "--workers 1")) == 2
    assert capsys.readouterr().err.startswith(f"Error: {data / 'classify/val/class 0/0.JPG'}: cannot read")


def test_a_script_runs_on_two_ranks(command, data):
    printed = torchrun(*command("segment", "--epochs 10 --batch-size 2 --distill 0 --sparsity 0.5"))
    assert printed.count("Exported") == 1 and last_score(printed) > 90
    assert checkpoint(data / "run")["step"] == 40


def test_ranks_with_very_different_inputs_end_equal(tmp_path):
    torchrun("-m", "tests.ranks", str(tmp_path))
    quiet, loud = (torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in (0, 1))
    for case, state in quiet.items():
        # As in float, each rank's BatchNorm has seen a last batch of its own.
        differing = [key for key in state if "running_" not in key and not torch.equal(state[key], loud[case][key])]
        assert differing == [], case
        assert max(state[key][1] for key in state if "input" in key and key.endswith("range")) > 20, case
