"""Accuracy by calibration alone, on pretrained models. Every figure comes from the exported binaries.

python -m benchmarks.accuracy [--ablate] [--history]

The photographs are the 20 of ImageNet in the `foolbox` package and, if present, those in the shared test vectors.
Every other one calibrates; the rest evaluate.
"""

import argparse
import os
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from importlib.metadata import files
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import qemu_tidl as qt
from benchmarks import models

METHODS = ("equalization", "clipping", "rounding", "bias")
CROPS_PER_PHOTOGRAPH = 8


def photographs() -> list[Path]:
    packaged = [Path(str(file.locate())) for file in files("foolbox") or () if file.name.startswith("imagenet_")]
    shared = Path(os.environ.get("QEMU_TIDL_SHARED", "../shared"), "ti-vectors/images")
    return sorted(packaged) + sorted(shared.glob("*.jpeg"))


def crops(paths: Sequence[Path]) -> Tensor:
    chance, frames = random.Random(0), []
    for path in paths:
        image = Image.open(path).convert("RGB")
        for _ in range(CROPS_PER_PHOTOGRAPH):
            side = min(image.size) * chance.uniform(0.55, 1)
            left, top = (chance.uniform(0, length - side) for length in image.size)
            frames.append(np.asarray(image.resize((224, 224), box=(left, top, left + side, top + side))))
    pixels = torch.from_numpy(np.stack(frames)) / 255
    return ((pixels - torch.tensor(models.IMAGENET_MEAN)) / torch.tensor(models.IMAGENET_STD)).permute(0, 3, 1, 2)


def device_logits(program: qt.Program, frames: Tensor, history: qt.History | None) -> Tensor:
    run = program.stream(history).run if history else program.run
    return torch.from_numpy(np.stack([run(program.quantize(frame)).outputs[0].real.ravel() for frame in frames]))


def score(logits: Tensor, expected: Tensor) -> str:
    agreement = (logits.argmax(1) == expected.argmax(1)).float().mean()
    decibels = 10 * torch.log10(expected.var(1).sum() / (logits - expected).square().mean(1).sum())
    return f"{agreement:4.0%} {decibels:5.1f} dB"


def measure(name: str, model: nn.Module, options: argparse.Namespace, calibration: Tensor, evaluation: Tensor) -> None:
    with torch.no_grad():
        expected = model.eval()(evaluation)

    def row(label: str, target: qt.targets.Target, methods: Sequence[str]) -> None:
        prepared, start = qt.prepare(model, calibration[:1], target=target), time.perf_counter()
        qt.calibrate(prepared, [calibration], methods=methods, progress=False)
        seconds = time.perf_counter() - start
        with tempfile.TemporaryDirectory() as folder:
            qt.export(prepared, calibration, folder)
            program = qt.load(folder)
        histories = [None, qt.History(20, 5, 0)] if options.history else [None]
        scores = "   with history: ".join(score(device_logits(program, evaluation, h), expected) for h in histories)
        print(f"{name:13} {label:32} {scores}   calibrated in {seconds:.0f} s", flush=True)

    for bits in options.bits:
        row(f"{bits} bits, TI's rules", qt.targets.Eve(bits, quantizer="ti"), ())
        row(f"{bits} bits, default", qt.targets.Eve(bits), METHODS)
        if options.ablate:
            row(f"{bits} bits, no method", qt.targets.Eve(bits), ())
            for left_out in METHODS:
                row(f"{bits} bits, without {left_out}", qt.targets.Eve(bits), [m for m in METHODS if m != left_out])
    for soc in options.socs:
        row(f"{soc}, default", qt.targets.C7x(soc=soc), METHODS)


def main() -> None:
    builders: dict[str, Callable[..., nn.Module]] = {"resnet18": models.resnet18, "mobilenet_v2": models.mobilenet_v2}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=builders, default=list(builders))
    parser.add_argument("--bits", nargs="*", type=int, default=[8, 10, 12])
    parser.add_argument("--socs", nargs="*", default=[], help="C7x devices to add")
    parser.add_argument("--ablate", action="store_true", help="leave out each method in turn")
    parser.add_argument("--history", action="store_true", help="also run with TI's default range history")
    options, paths = parser.parse_args(), photographs()
    print(f"{len(paths)} photographs. Top-1 agreement with float, and the logits' signal-to-noise ratio:")
    for name in options.models:
        measure(name, builders[name](pretrained=True), options, crops(paths[::2]), crops(paths[1::2]))


if __name__ == "__main__":
    main()
