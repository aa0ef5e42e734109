"""A simulated board, and the faults that it can have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

import qemu_tidl as qt
from qemu_tidl.analysis.compare import Cause
from qemu_tidl.analysis.compare.replay import without_dilation
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Layer

Tensors = dict[int, np.ndarray]


@dataclass(frozen=True)
class Site:
    """A layer at work on the board."""

    program: qt.Program
    layer: Layer
    inputs: list[np.ndarray]
    values: np.ndarray
    """What it should write."""
    rng: np.random.Generator

    @property
    def is_map(self) -> bool:
        return min(self.values.shape[1:]) >= 5

    @property
    def zero(self) -> int:
        return self.program.network.formats[self.layer.outputs[0]].zero_point

    def fitted(self, values: np.ndarray) -> np.ndarray:
        ends = np.iinfo(self.values.dtype)
        return np.floor(values + 0.5).clip(ends.min, ends.max).astype(self.values.dtype)

    def garbage(self) -> np.ndarray:
        ends = np.iinfo(self.values.dtype)
        return self.rng.integers(ends.min, ends.max, self.values.shape, self.values.dtype, endpoint=True)

    def spoilt(self, region: tuple[slice | int, ...]) -> np.ndarray:
        values = self.values.copy()
        values[region] = self.garbage()[region] if self.rng.random() < 0.7 else 0
        return values


Fault = Callable[[Site], np.ndarray | None]
"""Gives what the layer writes instead, or None if it cannot have this fault."""


def run_board(
    program: qt.Program, frame: np.ndarray, faults: Mapping[int, Fault], seed: int
) -> tuple[Tensors, list[int]]:
    """Every tensor, and the ids of those that their fault did change."""
    tensors: Tensors = {}
    changed = []
    for layer in program.graph.layers:
        inputs = [tensors[data_id] for data_id in layer.inputs]
        outputs = program.run_layer(layer, inputs) if inputs else [frame]
        tensors.update(zip(layer.outputs, outputs, strict=True))
        if fault := faults.get(data_id := layer.outputs[0]):
            values = fault(Site(program, layer, inputs, outputs[0], np.random.default_rng([seed, data_id])))
            if values is not None and not np.array_equal(values, outputs[0]):
                tensors[data_id] = values
                changed.append(data_id)
    return tensors, changed


def offset(site: Site) -> np.ndarray:
    return site.values + np.array(1 << 8 * site.values.itemsize - 1).astype(site.values.dtype)


def unsigned_output(site: Site) -> np.ndarray:
    return np.maximum(site.values, 0)


def other_frame(site: Site) -> np.ndarray | None:
    return None if site.inputs else site.rng.permuted(site.values)


def bgr(site: Site) -> np.ndarray | None:
    return site.values[::-1] if not site.inputs and len(site.values) == 3 else None


def interleaved(site: Site) -> np.ndarray:
    return site.values.transpose(1, 2, 0).reshape(site.values.shape)


def padded_pitch(site: Site) -> np.ndarray | None:
    width = int(site.rng.integers(1, 5))
    rows = int(site.rng.choice([0, width]))
    padded = np.pad(site.values, [(0, 0), (rows, rows), (width, width)])
    return padded.ravel()[: site.values.size].reshape(site.values.shape) if site.is_map else None


def shifted(site: Site) -> np.ndarray | None:
    down, right = site.rng.integers(5, size=2)
    _, height, width = site.values.shape
    padded = np.pad(site.values, [(0, 0), (2, 2), (2, 2)])
    return padded[:, down : down + height, right : right + width] if site.is_map else None


def dirty_border(site: Site) -> np.ndarray | None:
    values = site.fitted(site.values + site.garbage() / site.rng.uniform(1, 8))
    values[:, 1:-1, 1:-1] = site.values[:, 1:-1, 1:-1]
    return values if site.is_map else None


def one_channel(site: Site) -> np.ndarray | None:
    return site.spoilt((int(site.rng.integers(len(site.values))),)) if len(site.values) > 1 else None


def one_tile(site: Site) -> np.ndarray | None:
    if not site.is_map:
        return None
    sizes = [site.rng.integers(2, length // 2 + 1) for length in site.values.shape[1:]]
    starts = [site.rng.integers(length - size + 1) for length, size in zip(site.values.shape[1:], sizes, strict=True)]
    return site.spoilt((slice(None), *(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))))


def other_gain(site: Site) -> np.ndarray | None:
    factor = site.rng.uniform(1.03, 1.5) ** site.rng.choice([-1, 1])
    values = site.fitted((site.values.astype(float) - site.zero) * factor + site.zero)
    return values if site.layer.op.accumulates else None


def saturated(site: Site) -> np.ndarray | None:
    reach = np.abs(site.values.astype(float) - site.zero).max() * site.rng.uniform(0.3, 0.8)
    values = site.fitted(np.clip(site.values.astype(float), site.zero - reach, site.zero + reach))
    return values if site.layer.op.accumulates else None


def off_by_one(site: Site) -> np.ndarray | None:
    steps = (site.rng.random(site.values.shape) < site.rng.uniform(0.05, 0.5)) * (site.values != site.zero)
    signs = site.rng.choice([-1, 1], site.values.shape) if site.rng.random() < 0.5 else -1
    return site.fitted(site.values + steps * signs) if site.layer.op.accumulates else None


def all_zeros(site: Site) -> np.ndarray:
    return np.zeros_like(site.values)


def other_weights(site: Site) -> np.ndarray | None:
    if not isinstance(site.layer.op, ops.Weighted):
        return None
    formulas = []
    for layer, formula in site.program.network:
        if layer is site.layer:
            weight = np.asarray(formula.weight)
            formula = replace(formula, weight=site.rng.permuted(weight))
        formulas.append(formula)
    network = replace(site.program.network)
    vars(network)["formulas"] = tuple(formulas)
    return qt.Program(network).run_layer(site.layer, site.inputs)[0]


def dilation_ignored(site: Site) -> np.ndarray | None:
    if not isinstance(site.layer.op, ops.Conv) or site.layer.op.window.dilation == (1, 1):
        return None
    program = qt.Program(without_dilation(site.program.network, site.layer))
    return program.run_layer(program.graph.producers[site.layer.outputs[0]], site.inputs)[0]


def noise(site: Site) -> np.ndarray | None:
    spread = 10 << 8 * (site.values.itemsize - 1)
    return site.fitted(site.values + site.rng.normal(0, spread, site.values.shape)) if site.inputs else None


FAULTS: dict[Fault, Cause] = {
    offset: Cause.OFFSET,
    unsigned_output: Cause.SIGN,
    other_frame: Cause.FRAME,
    bgr: Cause.CHANNEL_ORDER,
    interleaved: Cause.LAYOUT,
    padded_pitch: Cause.PADDING,
    shifted: Cause.SHIFT,
    dirty_border: Cause.BORDER,
    one_channel: Cause.CHANNEL,
    one_tile: Cause.TILE,
    other_gain: Cause.GAIN,
    saturated: Cause.SATURATION,
    off_by_one: Cause.ROUNDING,
    all_zeros: Cause.ZEROS,
    other_weights: Cause.PARAMETERS,
    dilation_ignored: Cause.DENSE_KERNEL,
    noise: Cause.UNKNOWN,
}
