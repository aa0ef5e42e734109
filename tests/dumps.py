"""A small exported network, and ways to write what a board would dump for it."""

import numpy as np
import torch
from torch import nn

import qemu_tidl as qt
from benchmarks.faulty_board import run_board


class Branching(nn.Module):
    """0 input, 1 stem; then 2 side (signed), 3 deconv (signed), 4 norm; and 5 branch, 6 add, 7 head."""

    def __init__(self, target):
        super().__init__()
        self.input = qt.nn.Input(range=(0, 1), target=target)
        self.stem = qt.nn.ConvReLU2d(3, 6, 3, padding=1)
        self.branch = qt.nn.ConvReLU2d(6, 6, 3, padding=1)
        self.side = qt.nn.Conv2d(6, 6, 3, padding=2, dilation=2)
        self.deconv = qt.nn.ConvTranspose2d(6, 6, 4, 2, 1, groups=6, bias=False)
        self.norm = qt.nn.BnReLU2d(6)
        self.add = qt.nn.Add()
        self.head = qt.nn.Conv2d(6, 4, 1)

    def forward(self, x):
        stem = self.stem(self.input(x))
        return self.norm(self.deconv(self.side(stem))), self.head(self.add(stem, self.branch(stem)))


class Bench:
    def __init__(self, folder, target=None, seed=0):
        torch.manual_seed(seed)
        model, frames = Branching(target), torch.rand(2, 3, 20, 24)
        qt.calibrate(model, [frames], methods=(), progress=False)
        self.export = qt.export(model.eval(), frames, folder).folder
        self.program = qt.load(self.export)
        self.frame = np.fromfile(self.export / "input.bin", self.program.network.formats[0].dtype).reshape(3, 20, 24)
        self.trace = self.program.run(self.frame)
        self.net = {"net": self.export / "net.bin"}
        self.binaries = self.net | {"params": self.export / "params.bin"}

    def tensors(self, faults=None):
        return run_board(self.program, self.frame, faults or {}, seed=0)[0]

    def pc(self, folder):
        """The import tool's dumps, with no manifest near them."""
        self.trace.save(folder)
        return folder


def write_board(folder, tensors, name="trace_dump_{id}_{w}x{h}.bin"):
    folder.mkdir(exist_ok=True)
    for data_id, values in tensors.items():
        c, h, w = values.shape
        values.tofile(folder / name.format(id=data_id, c=c, h=h, w=w))
    return folder


def causes(comparison):
    return {tensor.id: tensor.diagnosis.cause for tensor in comparison.tensors if tensor.diagnosis}
