"""The models and the jobs that the speed benchmarks time."""

import argparse
import copy
from collections.abc import Callable
from itertools import pairwise
from types import ModuleType

import torch
from torch import Tensor, nn

import qemu_tidl as qt
from benchmarks.timing import Job

Builder = Callable[[], nn.Module]
Size = tuple[int, ...]


def target_of(options: argparse.Namespace) -> qt.targets.Target:
    return qt.targets.Eve() if options.target == "eve" else qt.targets.C7x(soc=options.target)


def settled(build: Builder, data: Tensor) -> nn.Module:
    """With random weights, and BatchNorm statistics that fit them."""
    model = build().to(data.device)
    torch.optim.swa_utils.update_bn([data], model)
    return model


def channels_last(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def calibrated(model: nn.Module, data: Tensor, target: qt.targets.Target, methods: tuple[str, ...] = ()) -> nn.Module:
    return qt.calibrate(qt.prepare(model, data[:1], target=target), [data], methods=methods, progress=False)


def step(model: nn.Module, data: Tensor, autocast: bool = False, update: bool = True) -> Job:
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-9, momentum=0.9)

    def run() -> None:
        with torch.autocast(data.device.type, torch.bfloat16, enabled=autocast):
            loss = model(data).float().square().mean()
        loss.backward()
        if update:
            optimizer.step()
        optimizer.zero_grad()

    return run


def frame(model: nn.Module, data: Tensor) -> Job:
    model.eval()
    return torch.no_grad()(lambda: model(data))


def chain(channels: list[int], layers: ModuleType = nn, **window: int) -> nn.Module:
    pairs = pairwise(channels)
    padding = window.get("dilation", 1)
    blocks = [
        (layers.Conv2d(a, b, 3, padding=padding, **window), layers.BatchNorm2d(b), layers.ReLU()) for a, b in pairs
    ]
    for _, norm, _ in blocks:  # which keeps a deep chain's gradients from exploding
        nn.init.constant_(norm.bias, 2)
    return nn.Sequential(*(layer for block in blocks for layer in block))
