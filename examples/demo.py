"""Train a small segmentation network, fine-tune it for the device, export it, and check the binaries bit for bit.

The task: label each pixel of a canvas with the handwritten digit that it belongs to, or as background.
"""

import argparse
import copy
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from rich.progress import track
from sklearn.datasets import load_digits
from torch import Tensor, nn

import qemu_tidl as qt

SIDE, BACKGROUND, BATCH = 24, 10, 16
SPARSITY = 0.5
"""Without pruning, calibration leaves fine-tuning next to nothing to win back."""
Canvases = tuple[Tensor, Tensor]


def canvases(digits: Tensor, labels: Tensor, count: int) -> Canvases:
    """8-bit frames with a digit somewhere in each quarter, and each pixel's class."""
    frames, masks = torch.zeros(count, 1, SIDE, SIDE), torch.full((count, SIDE, SIDE), BACKGROUND)
    for frame, mask in zip(frames, masks, strict=True):
        for corner in torch.tensor([[0, 0], [0, SIDE // 2], [SIDE // 2, 0], [SIDE // 2, SIDE // 2]]):
            top, left = corner + torch.randint(SIDE // 2 - 7, (2,))
            chosen = torch.randint(len(digits), ())
            frame[0, top : top + 8, left : left + 8] = digits[chosen] * 15
            mask[top : top + 8, left : left + 8] = torch.where(digits[chosen] > 3, labels[chosen], BACKGROUND)
    return frames.to(torch.uint8), masks


class EncoderDecoder(nn.Module):
    """Plain torch. Nothing in it knows about the device."""

    def __init__(self) -> None:
        super().__init__()

        def block(conv: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
            return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU())

        separable = [(3, 32), (1, 1)]  # depthwise layers are cheap, and hard to quantize
        self.stem = block(nn.Conv2d(1, 16, 3, padding=1, bias=False))
        self.encoder = nn.Sequential(
            block(nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False)),
            *(
                block(nn.Conv2d(32, 32, size, padding=size // 2, groups=groups, bias=False))
                for size, groups in separable * 2
            ),
        )
        self.decoder = block(nn.ConvTranspose2d(32, 32, 4, stride=2, padding=1, groups=32, bias=False))
        self.head = nn.Conv2d(48, BACKGROUND + 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        detail = self.stem(x)
        return self.head(torch.cat([detail, self.decoder(self.encoder(detail))], dim=1))


def train(model: nn.Module, data: Canvases, steps: int, rate: float, title: str, freeze: bool = False) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    model.train()
    for step in track(range(steps), f"{title:<24}"):
        if freeze and step == steps * 2 // 3:
            qt.freeze(model)
        chosen = torch.randint(len(data[0]), (BATCH,))
        optimizer.zero_grad()
        F.cross_entropy(model(data[0][chosen] / 255), data[1][chosen]).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def loss(model: nn.Module, data: Canvases) -> float:
    return float(F.cross_entropy(model.eval()(data[0][:256] / 255), data[1][:256]))


@torch.no_grad()
def accuracy(model: nn.Module, data: Canvases) -> float:
    """Over the digits' pixels: the background is easy, and would flatter every model."""
    correct = model.eval()(data[0] / 255).argmax(1) == data[1]
    return float(correct[data[1] != BACKGROUND].float().mean())


@torch.no_grad()
def differing_values(model: nn.Module, program: qt.Program, frames: Tensor) -> tuple[int, int]:
    """Run the exported binaries on the frames, and count the outputs that differ from the model's."""
    expected = model.eval()(frames / 255).numpy()
    inputs = track(frames / 255, f"{'Running the binaries':<24}")
    actual = [program.run(program.quantize(frame)).outputs[0].real for frame in inputs]
    return int((np.stack(actual) != expected).sum()), expected.size


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", type=str.lower, default="eve", help="eve, or a C7x SoC such as am68a")
    parser.add_argument("--out", type=Path, default=Path("out/demo"))
    parser.add_argument("--steps", type=int, default=1500, help="of float training; fine-tuning takes half as many")
    options = parser.parse_args()
    try:
        target = qt.targets.Eve(weight_bits=4) if options.target == "eve" else qt.targets.C7x(soc=options.target)
    except qt.TidlError as error:
        parser.error(str(error))

    torch.manual_seed(0)
    digits, labels = map(torch.tensor, load_digits(return_X_y=True))
    digits, held_out = digits.view(-1, 8, 8), torch.randperm(len(digits)) < 400
    data, test = canvases(digits[~held_out], labels[~held_out], 2000), canvases(digits[held_out], labels[held_out], 500)
    example = test[0][:1] / 255

    float_model = EncoderDecoder()
    train(float_model, data, options.steps, 1e-2, "Training in float")

    model = qt.prepare(float_model, example, target=target, input_range=(0, 1))
    qt.prune(model, SPARSITY, example)
    qt.calibrate(model, (data[0][:256] / 255).split(64))
    calibrated = copy.deepcopy(model)
    qt.freeze(model, batch_norm=False, ranges=False)  # a pruned model needs new statistics
    train(model, data, options.steps // 2, 2e-3, "Fine-tuning", freeze=True)

    qt.export(model, example, options.out)
    program = qt.load(options.out)
    differing, total = differing_values(model, program, test[0])
    with tempfile.TemporaryDirectory() as dump:  # in place of a board's
        program.run(program.quantize(example)).save(dump)
        comparison = qt.compare(options.out / "traces", dump)

    print(f"\n{target}, with {SPARSITY:.0%} of the weights pruned")
    for name, each in {"Float": float_model, "Calibrated": calibrated, "Fine-tuned": model}.items():
        print(f"{name + ' accuracy:':<21}{accuracy(each, test):7.2%}   training loss {loss(each, data):.4f}")
    print(f"Differing values: {differing} of {total:,}, between eval() and the binaries in {options.out}")
    print(f"Layer traces: {len(comparison.tensors)} compared, {'all equal' if comparison.match else 'SOME DIFFER'}")
    return int(differing > 0 or not comparison.match)


if __name__ == "__main__":
    raise SystemExit(main())
