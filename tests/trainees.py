"""Small models and steps for the tests of training."""

import torch
import torch.nn.functional as F
from torch import nn

import qemu_tidl as qt
from qemu_tidl.analysis.inspect import inspect
from qemu_tidl.targets import C7x, Eve

TARGETS = {"eve": Eve(), "am68a": C7x("am68a"), "tda4vm": C7x("tda4vm")}


class Residual(nn.Module):
    """One of each kind of layer that has parameters."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(3)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        self.branch = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1, groups=8),
            nn.PReLU(8),
            nn.Conv2d(8, 8, 1, bias=False),
            nn.BatchNorm2d(8),
        )
        self.up = nn.Sequential(nn.ConvTranspose2d(8, 8, 4, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        self.fc = nn.Linear(8, 4)

    def forward(self, x):
        x = self.stem(self.norm(x))
        x = self.up(F.relu(x + self.branch(x)))
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


def chain(layers=nn, **first):
    """From torch's layers or from the drop-ins, with the same keys."""
    return nn.Sequential(
        layers.Conv2d(3, 8, 3, 2, 1, bias=False, **first),
        layers.BatchNorm2d(8),
        layers.ReLU(),
        layers.ConvTranspose2d(8, 8, 4, 2, 1, groups=8),
        layers.PReLU(8),
        layers.Conv2d(8, 8, 3, padding=1),
        layers.ReLU(),
        layers.AdaptiveAvgPool2d(1),
        layers.Flatten(),
        layers.Linear(8, 4),
    )


def batch(count=16):
    """Noise, tinted by its class."""
    labels = torch.arange(count) % 4
    return torch.randn(count, 3, 8, 8) + 2 * torch.eye(4, 3)[labels, :, None, None], labels


def fit(model, steps, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-2)
    model.train()
    for _ in range(steps):
        frames, labels = batch()
        optimizer.zero_grad()
        F.cross_entropy(model(frames), labels).backward()
        optimizer.step()
    return model


def twins(kind, target=None, calibrated=True):
    """A briefly trained float model, and the device's form of it."""
    frames = batch(64)[0]
    original = fit(Residual() if kind == "prepared" else chain(), 5)
    torch.optim.swa_utils.update_bn([frames], original)
    if kind == "prepared":
        model = qt.prepare(original, frames, target=target)
    else:
        model = chain(qt.nn, target=target)
        model.load_state_dict(original.state_dict())
    return original, qt.calibrate(model, [frames], methods=(), progress=False) if calibrated else model


def outputs(model, frames):
    with torch.no_grad():
        return model.eval()(frames)


def same_state(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def zeros_in_file(folder):
    """Each weighted layer's share of zeros, by name."""
    return {row.name: row.sparsity for row in inspect(qt.load(folder).network).layers if row.sparsity is not None}
