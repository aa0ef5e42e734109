"""What fine-tuning recovers on Fashion-MNIST, against float and against calibration alone.

    python -m benchmarks.finetuning

Every quantized accuracy comes from the exported binaries, on the 10,000 test images.
"""

import argparse
import copy
import gzip
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

import qemu_tidl as qt
from benchmarks.models import conv_bn_relu

BATCH = 64
FLOAT_STEPS, FLOAT_RATE = 4000, 1e-2
TUNING_STEPS, TUNING_RATE = 1200, 2e-3
FROZEN_SHARE = 0.3
CALIBRATION_FRAMES = 512
SPARSITY = 0.8

Split = tuple[Tensor, Tensor]
"""Pixels as N x 1 x 28 x 28 bytes, and labels."""


def read_split(folder: Path, name: str) -> Split:
    def read(kind: str, header: int) -> Tensor:
        content = gzip.decompress((folder / f"{name}-{kind}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header)

    return read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long()


def depthwise_network() -> nn.Module:
    layers = [conv_bn_relu(1, 16, stride=2)]
    for inputs, outputs, stride in [(16, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2)]:
        layers += [conv_bn_relu(inputs, inputs, stride=stride, groups=inputs), conv_bn_relu(inputs, outputs, 1)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def train(
    model: nn.Module, data: Split, seed: int, steps: int, rate: float, freeze: Callable[[nn.Module], None] | None = None
) -> nn.Module:
    pixels, labels = data
    generator = torch.Generator().manual_seed(seed)
    epochs = [torch.randperm(len(labels), generator=generator) for _ in range(steps * BATCH // len(labels) + 1)]
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    model.train()
    for step, chosen in enumerate(torch.cat(epochs).split(BATCH)[:steps]):
        if freeze and step == round(steps * (1 - FROZEN_SHARE)):
            freeze(model)
        optimizer.zero_grad()
        F.cross_entropy(model(pixels[chosen] / 255), labels[chosen]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def fine_tune(model: nn.Module, data: Split, seed: int, freeze: Callable[[nn.Module], None] | None) -> nn.Module:
    """Every method gets the same batches, optimizer and schedule."""
    return train(model, data, seed + 1000, TUNING_STEPS, TUNING_RATE, freeze)


@torch.no_grad()
def simulated_accuracy(model: nn.Module, test: Split) -> float:
    predictions = torch.cat([model(batch / 255).argmax(1) for batch in test[0].split(250)])
    return 100 * float((predictions == test[1]).float().mean())


def device_accuracy(model: nn.Module, test: Split) -> float:
    with tempfile.TemporaryDirectory() as folder:
        qt.export(model, test[0][:1] / 255, folder)
        program = qt.load(Path(folder, "net.bin"), Path(folder, "params.bin"))
    predictions = [program.run(frame).outputs[0].values.argmax() for frame in test[0].numpy()]
    return 100 * float(np.mean(np.array(predictions) == test[1].numpy()))


def calibrated(model: nn.Module, data: Split, sparsity: float) -> nn.Module:
    frames = data[0][:CALIBRATION_FRAMES] / 255
    prepared = qt.prepare(model, frames[:1], target=qt.targets.Eve(weight_bits=4), input_range=(0, 1))
    if sparsity:
        qt.prune(prepared, sparsity, frames[:1])
    return qt.calibrate(prepared, frames.split(BATCH), progress=False)


def measure(data: Split, test: Split, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    model = train(depthwise_network(), data, seed, FLOAT_STEPS, FLOAT_RATE)
    longer = fine_tune(copy.deepcopy(model), data, seed, None)
    accuracies = {"Float, trained as long as the others": simulated_accuracy(longer, test)}
    for title, sparsity in ("4 bits", 0.0), (f"4 bits with {SPARSITY:.0%} zeros", SPARSITY):
        accuracies[f"{title}, calibrated"] = device_accuracy(calibrated(longer, data, sparsity), test)
        for how, is_frozen in ("live BatchNorm", False), ("frozen BatchNorm", True):
            tuned = calibrated(model, data, sparsity)
            qt.freeze(tuned, batch_norm=is_frozen, ranges=False)
            accuracies[f"{title}, fine-tuned with {how}"] = device_accuracy(
                fine_tune(tuned, data, seed, qt.freeze), test
            )
    return accuracies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    if not options.data.is_dir():
        parser.error(f"{options.data} is missing. Install Debian's dataset-fashion-mnist, or give --data.")
    warnings.filterwarnings("ignore", category=qt.TidlWarning)
    data, test = read_split(options.data, "train"), read_split(options.data, "t10k")
    runs = [measure(data, test, seed) for seed in track(options.seeds, "Seeds", console=Console(stderr=True))]
    means = {name: float(np.mean([run[name] for run in runs])) for name in runs[0]}
    reference = next(iter(means.values()))
    print("| Network | Accuracy by seed, % | Mean | Loss, points |\n|---|---|---|---|")
    for name, mean in means.items():
        print(f"| {name} | {', '.join(f'{run[name]:.2f}' for run in runs)} | {mean:.2f} | {reference - mean:.2f} |")


if __name__ == "__main__":
    main()
