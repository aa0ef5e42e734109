"""Accuracy without labels, on pretrained models. Every figure comes from the exported files.

    python -m benchmarks.accuracy [--models ...] [--targets eve:5 am68a ...] [--distill] [--budget 0.15]

It needs labelled ImageNet pictures of 256x256, each named after its class's number, in a zip file. By default that is
imagenet-sample/even_classes.zip in the shared folder. Every other picture calibrates, and the rest evaluate.
"""

import argparse
import io
import os
import tempfile
import time
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import qemu_tidl as qt
from benchmarks import models, zoo

BUILDERS: dict[str, Callable[..., nn.Module]] = {
    build.__name__: build
    for build in (models.resnet18, models.resnet50, models.mobilenet_v2, models.efficientnet_lite0)
}
FROM_TIMM = {name.partition(".")[0]: name for name in ("efficientnet_b0.ra_in1k", "mobilenetv3_small_100.lamb_in1k")}
"""These need the census's packages, and run only when they are named."""
BATCH = 16


def read_pictures(path: Path) -> tuple[Tensor, Tensor]:
    """The middle 224x224 of each, normalized, and their labels."""
    with zipfile.ZipFile(path) as archive:
        names = {int(Path(name).stem): name for name in archive.namelist() if Path(name).stem.isdecimal()}
        pictures = [Image.open(io.BytesIO(archive.read(names[label]))).convert("RGB") for label in sorted(names)]
    pixels = torch.from_numpy(np.array(pictures))[:, 16:240, 16:240] / 255
    frames = (pixels - torch.tensor(models.IMAGENET_MEAN)) / torch.tensor(models.IMAGENET_STD)
    return frames.permute(0, 3, 1, 2), torch.tensor(sorted(names))


def target_named(name: str) -> qt.targets.Target:
    """eve, eve:BITS, eve:BITS:ti for TI's quantizer, or a SoC."""
    device, bits, quantizer = [*name.split(":"), "", ""][:3]
    if device != "eve":
        return qt.targets.C7x(device)
    return qt.targets.Eve(int(bits or 8), "ti" if quantizer == "ti" else "tuned")


def device_logits(model: nn.Module, frames: Tensor, history: qt.History | None) -> Tensor:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore", category=qt.TidlWarning):
        qt.export(model, frames[:1], folder)
        program = qt.load(folder)
    run = program.stream(history).run if history else program.run
    return torch.from_numpy(np.stack([run(program.quantize(frame)).outputs[0].real.ravel() for frame in frames]))


def measure(name: str, options: argparse.Namespace, samples: Tensor, frames: Tensor, labels: Tensor) -> None:
    zoo.declare_nms()
    model = zoo.timm(FROM_TIMM[name], pretrained=True).eval() if name in FROM_TIMM else BUILDERS[name](pretrained=True)
    with torch.no_grad():
        expected = torch.cat([model(batch) for batch in frames.split(BATCH)])
    top = 100 * float((expected.argmax(1) == labels).float().mean())

    def row(title: str, prepared: nn.Module, start: float) -> None:
        seconds = time.perf_counter() - start
        logits = device_logits(prepared, frames, qt.History(20, 5, 0) if options.history else None)
        own, agreement = (100 * float((logits.argmax(1) == x).float().mean()) for x in (labels, expected.argmax(1)))
        decibels = 10 * torch.log10(expected.var(1).sum() / (logits - expected).square().mean(1).sum())
        cells = [
            name,
            title,
            f"{top - own:.1f} of {top:.1f}",
            f"{agreement:.1f}%",
            f"{decibels:.1f} dB",
            f"{seconds:.0f} s",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)

    for title in options.targets:
        target, start = target_named(title), time.perf_counter()
        if options.budget and target.offers_mixed_precision:
            mixed = qt.choose_16bit(model, samples.split(BATCH), options.budget, target=target)
            target, title = mixed.target, f"{title}, {mixed.macs:.0%} at 16 bits"
        methods = {} if options.methods is None else {"methods": options.methods}
        prepared = qt.calibrate(qt.prepare(model, samples[:1], target=target), samples.split(BATCH), **methods)
        row(title, prepared, start)
        if options.distill:
            start = time.perf_counter()
            qt.distill(prepared, samples.split(BATCH))
            row(f"{title}, distilled", prepared, start)


def main() -> None:
    shared = Path(os.environ.get("QEMU_TIDL_SHARED", "../shared"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pictures", type=Path, default=shared / "imagenet-sample/even_classes.zip")
    parser.add_argument("--models", nargs="+", choices=[*BUILDERS, *FROM_TIMM], default=list(BUILDERS))
    parser.add_argument("--targets", nargs="+", default=["eve", "am68a", "tda4vm"], help=target_named.__doc__)
    parser.add_argument("--methods", nargs="*", help="calibration's, if not all")
    parser.add_argument("--distill", action="store_true", help="add a row after qt.distill")
    parser.add_argument("--budget", type=float, help="the share of the MACs at 16 bits, on C7x")
    parser.add_argument("--history", action="store_true", help="run with TI's default range history")
    options = parser.parse_args()
    if not options.pictures.is_file():
        parser.error(f"{options.pictures} is missing. Give --pictures.")
    frames, labels = read_pictures(options.pictures)
    print("| Model | Target | Top-1 lost | Agreement | Logits | Time |\n|---|---|---|---|---|---|")
    for name in options.models:
        measure(name, options, frames[::2], frames[1::2], labels[1::2])


if __name__ == "__main__":
    main()
