"""The command line that both scripts share."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path

import torch

PLACES = ("data", "out", "device", "workers", "save_every")
"""The options that may change when a run resumes."""


def _within(kind: type, low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low:g} and {high:g}")
        return kind(text)

    return number


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.fullmatch(r"([13])x([1-9]\d*)x([1-9]\d*)", text.lower().replace(" ", ""))
    if not sizes:
        raise argparse.ArgumentTypeError(f"'{text}' is not CxHxW with 1 or 3 channels, such as 3x224x224")
    return tuple(map(int, sizes.groups()))


def parse(description: str | None) -> argparse.Namespace:
    share, count, real = _within(float, 0, 1), _within(int, 1, 1e9), _within(float, 0, 1e3)
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)

    def add(name: str, kind: Callable[[str], object], default: object, help: str) -> None:
        parser.add_argument(name, type=kind, default=default, help=f"{help} (default: %(default)s)")

    parser.add_argument("model", help="a function that builds the float model: file.py:name or package.module:name")
    parser.add_argument("data", type=Path, help="the folder that holds train and val")
    parser.add_argument("--checkpoint", help="the float model's state_dict, unless the function loads it")
    parser.add_argument("--input-shape", type=_shape, required=True, help="one frame, as CxHxW")
    parser.add_argument("--out", type=Path, required=True, help="gets checkpoint.pt and export; a run there resumes")
    parser.add_argument("--mean", type=real, nargs="+", default=[0.0], help="subtracted from pixels in 0..1")
    parser.add_argument("--std", type=_within(float, 1e-6, 1e3), nargs="+", default=[1.0], help="divides them next")
    parser.add_argument("--flip", action="store_true", help="also train on mirrored pictures")
    add("--target", str.lower, "eve", "eve, or a C7x SoC such as am68a")
    add("--weight-bits", int, 8, "4 to 12 on eve; 8 or 16 on C7x, for activations too")
    add("--epochs", count, 10, "passes over the training pictures")
    add("--batch-size", count, 32, "frames per step on each process")
    add("--lr", real, 1e-4, "AdamW's first learning rate, which decays to zero")
    add("--distill", share, 0.5, "the share of the loss that follows the float model, not the labels")
    add("--sparsity", _within(float, 0, 0.99), 0.0, "the share of convolution weights to prune")
    parser.add_argument(
        "--frozen",
        type=share,
        help="the last share of the run, with BatchNorm and the ranges frozen (default: measured)",
    )
    add("--calibration-frames", count, 256, "training pictures to calibrate on")
    add("--seed", _within(int, 0, 1e9), 0, "fixes the order and the augmentation of the pictures")
    add("--save-every", count, 500, "steps between checkpoints, besides one per epoch")
    add("--workers", _within(int, 0, 1e3), 2, "processes that read pictures")
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser.add_argument("--device", choices=devices, default=devices[0])
    options = parser.parse_args()
    if not {len(options.mean), len(options.std)} <= {1, options.input_shape[0]}:
        parser.error("--mean and --std each take one value, or one per channel")
    return options
