"""Which third-party architectures go through prepare, calibrate, a training step, export and an equal run.

    python -m benchmarks.census [--models yolov8n ...] [--targets am68a tda4vm]

A model that is refused as it is gets a second try after `qt.substitute`. docs/benchmarks.md lists the packages.
"""

import argparse
import tempfile
import time
import warnings
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import qemu_tidl as qt
from benchmarks.zoo import ZOO, Entry, declare_nms
from qemu_tidl.nn.recording import record

FRAMES = 4


def built(entry: Entry, frames: Tensor) -> nn.Module:
    """With statistics that fit the frames, so that a deep network's values neither vanish nor explode."""
    model = entry.build().eval()
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.training, momentum, norm.momentum = True, norm.momentum, 1.0
    with torch.no_grad():
        model(torch.cat([frames, torch.randn(12, *frames.shape[1:])]))
    for norm in norms:
        norm.training, norm.momentum = False, momentum
    return model


def go_through(float_model: nn.Module, frames: Tensor, target: qt.targets.Target, cuts: list[str]) -> float:
    """Returns the signal to noise of the export's worst output against float."""
    model = qt.calibrate(qt.prepare(float_model, frames, target=target, cut_after=cuts), [frames], progress=False)
    qt.freeze(model)
    optimizer = torch.optim.SGD(model.parameters(), 1e-7)
    # YOLOX's training branch needs labels, and tests of its own cover that.
    results = tree_leaves(model.train("YOLOX" not in type(float_model).__name__)(frames))
    loss: Any = sum(x.square().mean() for x in results if isinstance(x, Tensor) and x.requires_grad)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
    optimizer.step()
    with tempfile.TemporaryDirectory() as folder:
        decibels = qt.export(model, frames, folder).float_db
        program = qt.load(folder)
    other = record(model, [frames[1:2]]).exact()  # not the frame that the export checked
    outputs = program.run(other.tensors[0].values[0].numpy()).outputs
    for output, data_id in zip(outputs, other.graph.outputs, strict=True):
        if not np.array_equal(output.values.ravel(), other.tensors[data_id].values.numpy().ravel()):
            raise qt.TidlError(f"the export differs from eval() in '{output.name}'")
    assert decibels is not None
    return decibels


def verdict(entry: Entry, model: nn.Module, frames: Tensor, target: qt.targets.Target) -> tuple[str, str]:
    try:
        return "as it is", f"{go_through(model, frames, target, entry.cut_after(model)):.0f} dB"
    except qt.TidlError as error:
        cause = error
    try:
        changed, swaps = qt.substitute(model, frames, target=target)
        if swaps:
            return (
                "substituted",
                f"{len(swaps)} swaps, {go_through(changed, frames, target, entry.cut_after(model)):.0f} dB",
            )
    except qt.TidlError as error:
        cause = error
    return "refused", " ".join(str(cause).split())[:400]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=ZOO, default=list(ZOO), metavar="MODEL")
    parser.add_argument("--targets", nargs="+", default=["am68a", "tda4vm"], help="eve, or a SoC")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    declare_nms()
    counts: Counter[tuple[str, str]] = Counter()
    for name in options.models:
        torch.manual_seed(0)
        frames = torch.randn(FRAMES, 3, ZOO[name].side, ZOO[name].side)
        model = built(ZOO[name], frames)
        for device in options.targets:
            target, start = qt.targets.Eve() if device == "eve" else qt.targets.C7x(device), time.perf_counter()
            outcome, detail = verdict(ZOO[name], model, frames, target)
            counts[device, outcome] += 1
            print(f"| {name} | {device} | {outcome} | {detail} | {time.perf_counter() - start:.0f} s |", flush=True)
    for (device, outcome), count in sorted(counts.items()):
        print(f"{device}: {count} {outcome}")


if __name__ == "__main__":
    main()
