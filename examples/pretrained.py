"""Take a pretrained ResNet18 to the device by calibration alone. Run it from the project's folder:

    python -m examples.pretrained PHOTOGRAPHS

It calibrates on every other photograph, and measures on the rest. Downloading needs the `benchmarks` extra.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

import qemu_tidl as qt
from benchmarks.models import IMAGENET_MEAN, IMAGENET_STD, resnet18


class Normalized(nn.Module):
    """With the normalization inside the model, the device takes the camera's 8-bit pixels as they are."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.mean = nn.Buffer(torch.tensor(IMAGENET_MEAN).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor(IMAGENET_STD).view(3, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.network((x - self.mean) / self.std)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("photographs", type=Path, help="a folder of JPEG or PNG files; a hundred or two are enough")
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--random-weights", action="store_true", help="download nothing")
parser.add_argument("--out", default="out/pretrained")
options = parser.parse_args()

paths = sorted(path for path in options.photographs.glob("[!.]*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
if len(paths) < 2:
    parser.error(f"{options.photographs} must be a folder with at least two JPEG or PNG files")
crops = [ImageOps.fit(Image.open(path).convert("RGB"), (options.size, options.size)) for path in paths[:256]]
pixels = np.array(crops).transpose(0, 3, 1, 2)
frames = torch.from_numpy(pixels) / 255

float_model = Normalized(resnet18(pretrained=not options.random_weights)).eval()
model = qt.prepare(float_model, frames[:1], input_range=(0, 1))
qt.calibrate(model, frames[::2].split(16))
qt.export(model, frames[:1], options.out)

program = qt.load(options.out)
logits = np.stack([program.run(frame).outputs[0].real.ravel() for frame in pixels[1::2]])
with torch.no_grad():
    expected = float_model(frames[1::2]).numpy()
print(f"Top-1 agreement of the binaries with float: {np.mean(logits.argmax(1) == expected.argmax(1)):.0%}")
print(f"Logits' signal to noise: {20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(logits - expected)):.1f} dB")
print(f"Exported to {options.out}")
