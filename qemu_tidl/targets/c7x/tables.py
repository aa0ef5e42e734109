"""Activations that are a layer of their own. However the device computes one, it amounts to a table of its inputs."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Literal

import numpy as np

from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.arrays import rounded_away
from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.routines import LN_2, LOG2_E, estimated, exponential
from qemu_tidl.graph.ops import Pointwise
from qemu_tidl.targets.base import Evidence, Formula, Span
from qemu_tidl.targets.c7x.record import f32
from qemu_tidl.targets.c7x.windows import SMALL_SOCS

Method = Literal["table", "interpolated", "formula"]

BOUNDS = {"sigmoid": (0, 1), "hardsigmoid": (0, 1), "tanh": (-1, 1), "sin": (-1, 1), "cos": (-1, 1)}
"""The multiplier path limits their ranges to these."""
NEVER_FINER = ("gelu", "silu", "reciprocal")
"""On the shift path, their scale is at most their input's."""
OF_ONE_WIDTH = ("sigmoid", "tanh", "hardsigmoid", "elu", "leakyrelu", "silu")
"""The compiler makes their output as wide as their input. Any other computes nonsense where the two differ."""
UNPUBLISHED = ("erf", "sqrt", "sin", "cos", "atan")
"""Their formulas are polynomials that are not public."""

_erf = np.vectorize(math.erf, otypes=[np.float64])
_FUNCTIONS: dict[str, Callable[[np.ndarray, float, float], np.ndarray]] = {
    "sigmoid": lambda v, *_: 1 / (exponential(-v.astype(f32)).astype(np.float64) + 1),
    "silu": lambda v, *_: v * (1 / (1 + np.exp(-v))),
    "hardsigmoid": lambda v, alpha, beta: (alpha * v + beta).clip(0, 1),
    "hardswish": lambda v, *_: v * (float(f32(1 / 6)) * v + 0.5).clip(0, 1),
    "gelu": lambda v, *_: 0.5 * v * (1 + _erf(0.70710678118 * v)),
    "mish": lambda v, *_: np.tanh(np.log(1 + np.exp(v))) * v,
    "elu": lambda v, alpha, _: np.where(v < 0, alpha * (np.exp(v) - 1), v),
    "leakyrelu": lambda v, alpha, _: np.where(v < 0, v * alpha, v),
    "pow": lambda v, alpha, _: v**alpha,
    "reciprocal": lambda v, *_: np.where(v == 0, 0, 1 / (v + 1e-5 * np.sign(v))),
    "erf": lambda v, *_: _erf(v),
    "neg": lambda v, *_: -v,
    "atan": lambda v, *_: np.arctan(v),
}


def method_of(op: Pointwise, soc: str, bits: int) -> Method:
    if op.name in ("leakyrelu", "exp", "pow", "reciprocal") or (bits == 8 and soc != "am62a"):
        return "table"
    if op.name in ("sigmoid", "tanh", "hardsigmoid", "gelu", "hardswish"):
        return "formula"
    if soc not in SMALL_SOCS:
        return "interpolated"
    return "table" if op.name in ("silu", "mish", "log") else "formula"


def fault(op: Pointwise, soc: str, bits: int, multiplies: bool) -> str | None:
    """Where TI's host reference goes wrong, whatever the ranges. Whether the device does too is not known."""
    if method_of(op, soc, bits) != "formula":
        return None
    if op.name in UNPUBLISHED:
        return f"the device computes its {op.name} by a formula that is not public"
    if multiplies and (op.name, bits) == ("sigmoid", 8):
        return f"on {soc.upper()} with scale type 4, TI's sigmoid saturates nearly everywhere"
    if multiplies and op.name in ("hardsigmoid", "abs"):
        return f"TI's formula for {op.name} fails on its unsigned output under scale type 4"
    return None


def covered(op: Pointwise, source: Format) -> Span:
    """What the function makes of all that its input can hold."""
    ends = (np.array([source.low, source.high]) - source.zero_point) / source.inverse_scale
    values = _exact(op, np.concatenate([np.linspace(ends[0], ends[1], 256), np.linspace(-3, 0, 121).clip(*ends)]))
    return float(values.min()), float(values.max())


def formula_of(op: Pointwise, soc: str, source: Format, output: Format, shift: int) -> tuple[Formula, bool]:
    """And whether any output wraps around."""
    method = method_of(op, soc, source.bits)
    table, wraps = _table(op, method, source, output, shift)
    # These use the processor's estimate of a reciprocal.
    estimates = method == "formula" and (op.name in ("tanh", "gelu") or (op.name, source.bits) == ("sigmoid", 16))
    return Formula(output, Evidence.CONSISTENT if estimates else Evidence.EXACT, table=table), wraps


@lru_cache(maxsize=256)
def _table(op: Pointwise, method: Method, source: Format, output: Format, shift: int) -> tuple[np.ndarray, bool]:
    levels = (np.arange(source.low, source.high + 1) - source.zero_point).astype(f32)
    if method == "formula":
        with np.errstate(all="ignore"):
            values = _by_formula(op, levels, source, output, shift).astype(np.float64)
        wraps = op.name in ("hardswish", "hardsigmoid", "abs", "neg", "floor")
        table = (values - output.low) % (1 << output.bits) + output.low if wraps else values
        return table.clip(output.low, output.high).astype(f32), wraps and bool((table != values).any())
    real = (levels / f32(source.inverse_scale)).astype(np.float64)
    with np.errstate(all="ignore"):
        values = rounded_away(_exact(op, real) * output.inverse_scale + output.zero_point)
        table = np.where(abs(values) < 2.0**31, values, output.low).clip(output.low, output.high)
    return (_interpolated(table, output) if method == "interpolated" else table).astype(f32), False


def _settings(op: Pointwise) -> tuple[float, float]:
    alpha, beta = (math.trunc(float(f32(x)) * 2**24) / 2**24 for x in (op.alpha, op.beta))
    return float(f32(op.alpha)) if op.name == "leakyrelu" else alpha, beta


def _exact(op: Pointwise, real: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return _FUNCTIONS[op.name](real, *_settings(op)) if op.name in _FUNCTIONS else getattr(np, op.name)(real)


def _interpolated(table: np.ndarray, output: Format) -> np.ndarray:
    """The least-squares line through each block of 256 entries, with its terms in 16 bits."""
    blocks, steps = table.reshape(256, 256), np.arange(256)
    moment, total = (blocks * steps / 256).sum(1), blocks.sum(1)
    slopes = 0.046875715266651401 * moment - 0.023346303501945522 * total
    offsets = -0.023346303501945515 * moment + 0.01553380350194552 * total
    offsets = offsets if output.signed else offsets.clip(0)
    slope_bits, offset_bits = (
        math.ceil(math.log2(max(abs(terms).max(), 1e-30) / top))
        for terms, top in ((slopes, 32768), (offsets, output.high + 1))
    )
    slopes = rounded_away(slopes / 2.0**slope_bits).clip(-32768, 32767)
    offsets = rounded_away(offsets / 2.0**offset_bits).clip(output.low, output.high)
    lines = np.floor(slopes[:, None] * steps * 2.0 ** np.clip(slope_bits - offset_bits - 8, -24, 8)) + offsets[:, None]
    return np.floor(lines * 2.0 ** np.clip(offset_bits, -17, 15)).clip(output.low, output.high).ravel()


def _by_formula(op: Pointwise, levels: np.ndarray, source: Format, output: Format, shift: int) -> np.ndarray:
    """In float32, operation by operation, and before saturation."""
    scale, (alpha, beta) = f32(source.inverse_scale), map(f32, _settings(op))
    v = levels * (1 / scale)

    def tanh_terms(doubled: np.ndarray) -> np.ndarray:
        power = exponential(doubled.clip(-6, 6))
        return (power - 1) * estimated(power + 1, -1)

    match op.name:
        case "sigmoid" if source.bits == 8:
            return _piecewise_sigmoid(levels, scale, shift)
        case "sigmoid":
            return _wide_sigmoid(levels, scale, f32(output.inverse_scale))
        case "tanh":
            real = tanh_terms(2 * v)
        case "gelu":
            factor = 2 * estimated(np.array([math.pi / 2], f32), -0.5)
            real = v * (1 + tanh_terms(factor * (v + 0.044715 * v * v * v))) * 0.5
        case "elu":
            real = np.where(v < 0, alpha * (exponential(v) - 1), v)
        case "hardswish":
            real = v * (f32(1 / 6) * v + 0.5).clip(0, 1)
        case name if name in UNPUBLISHED:
            raise TidlError(f"the device computes its {name} by a formula that is not public. Leave it on the host")
        case name:
            real = (alpha * v + beta).clip(0, 1) if name == "hardsigmoid" else _exact(op, v)
            return rounded_away(real.astype(np.float64) * output.inverse_scale + output.zero_point)
    return np.rint(real * f32(output.inverse_scale) + f32(output.zero_point))


def _wide_sigmoid(levels: np.ndarray, scale: np.float32, output_scale: np.float32) -> np.ndarray:
    exponent = levels * f32(-float(f32(LOG2_E)) / float(scale))
    whole = np.trunc(exponent)
    rest = (exponent - whole) * LN_2
    series = 1 + rest + rest * rest * 0.5 + rest * rest * rest * 0.1666667
    divisor = np.ldexp(series, whole.clip(-14, 14).astype(np.int32)) + 1
    guess = estimated(divisor, -1)
    return np.trunc(guess * (2 - divisor * guess) * output_scale)


def _piecewise_sigmoid(levels: np.ndarray, scale: np.float32, shift: int) -> np.ndarray:
    distance, unit = abs(levels).astype(np.int64), (int(scale) % 256 if scale > 1 else 1) or 1
    starts, slopes, heights = np.array([(80, 0, 128), (38, 4, 108), (16, 16, 80), (0, 32, 64)], f32).T
    offsets = (heights * scale / f32(unit)).astype(np.int64) % 256 * unit
    piece = (16 * distance[:, None] >= np.trunc(starts * scale)).argmax(1)
    sums = slopes[piece].astype(np.int64) * distance + offsets[piece]
    return np.floor(np.where(levels < 0, offsets[0] - sums, sums) * 0.5**shift + 0.5)
