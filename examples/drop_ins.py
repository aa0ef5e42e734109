"""Build a network from the drop-in layers, train it from scratch, and export it."""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import qemu_tidl as qt


class Classifier(nn.Module):
    """Each `qt.nn` module is one layer on the device, so the merged forms save time and a rounding each."""

    def __init__(self) -> None:
        super().__init__()
        self.input = qt.nn.Input(range=(0, 1), target=qt.targets.Eve(weight_bits=8))
        self.stem = qt.nn.ConvBnReLU2d(1, 16, 3, padding=1, bias=False)
        self.branch = qt.nn.ConvBn2d(16, 16, 3, padding=1, bias=False)
        self.add = qt.nn.AddReLU()  # a sum has a range of its own, so it is a module too
        self.head = nn.Sequential(qt.nn.MaxPool2d(2), qt.nn.Flatten(), qt.nn.Linear(16 * 4 * 4, 10))

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(self.input(x))
        return self.head(self.add(x, self.branch(x)))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="out/drop_ins")
options = parser.parse_args()

torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
frames = pixels.view(-1, 1, 8, 8).float() / 16

model = Classifier()
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
for step in range(200):  # training finds the ranges, so there is nothing to calibrate
    if step == 150:
        qt.freeze(model)
    chosen = torch.randint(300, len(frames), (32,))
    optimizer.zero_grad()
    F.cross_entropy(model(frames[chosen]), labels[chosen]).backward()
    optimizer.step()

accuracy = (model.eval()(frames[:300]).argmax(1) == labels[:300]).float().mean()
print(f"Accuracy in the device's arithmetic: {accuracy:.1%}")
print(f"Exported to {qt.export(model, frames[:1], options.out).folder}")
