import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import qemu_tidl as qt

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run an example in an empty folder, and return what it printed."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        try:
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        except SystemExit as stop:
            assert stop.code == 0
        return capsys.readouterr().out

    return run


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern, text)]


@pytest.mark.parametrize("target", ["eve", "am68a", "tda4vm"])
def test_the_demo_lowers_its_loss_and_matches_its_binaries(run, target, tmp_path):
    printed = run("demo.py", "--target", target, "--steps", "100")
    assert len(numbers(r"accuracy: +([\d.]+)%", printed)) == 3
    _, calibrated, fine_tuned = numbers(r"loss ([\d.]+)", printed)
    assert fine_tuned < calibrated
    assert "Differing values: 0 of" in printed
    assert qt.load(tmp_path / "out/demo").graph.outputs


def test_drop_ins_learn_from_scratch(run, tmp_path):
    assert numbers(r"([\d.]+)%", run("drop_ins.py"))[0] > 90
    assert (tmp_path / "out/drop_ins/net.bin").exists()


def test_a_pretrained_model_takes_raw_pixels(run, tmp_path):
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(4, 40, 50, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"{index}.JPG")
    assert numbers(r"([\d.]+) dB", run("pretrained.py", ".", "--random-weights", "--size", "32"))[0] > 20
