"""From the bytes of two dumps to two arrays of levels that can be compared."""

from dataclasses import dataclass, field
from enum import Enum
from math import prod

import numpy as np

from qemu_tidl.analysis.compare.case import median
from qemu_tidl.analysis.compare.sources import Dump
from qemu_tidl.graph.ops import Shape, shape_text
from qemu_tidl.targets.dumps import TensorNote

_TOP_BIT = np.uint8(128)
# float32 keeps a 16-bit level to within 0.008.
_OFF_GRID = 0.02


class Remark(Enum):
    """What was done to a tensor to read it."""

    OFFSET = "+128 offset undone"
    OFFSET_ASSUMED = "+128 offset assumed"
    UNPADDED = "padding removed"
    FROM_FLOAT = "from float"
    SCALE_FITTED = "scale fitted"
    OTHER_SCALE = "scales differ"


@dataclass
class Reading:
    shape: Shape
    values: list[np.ndarray | None]
    """For each dump; None where it is absent or does not fit. Floats only if they are not whole levels."""
    misfits: dict[int, str] = field(default_factory=dict)
    """For each dump of the wrong length, a sentence on it."""
    remarks: list[Remark] = field(default_factory=list)


def read(dumps: list[Dump | None], note: TensorNote) -> Reading:
    """Read one tensor from each side that has it."""
    present = {side: dump for side, dump in enumerate(dumps) if dump}
    contents = {side: dump.read() for side, dump in present.items()}
    own = {side: dump.note.filled_from(note) for side, dump in present.items()}
    shape = note.shape or _shape(present, contents)
    reading, widths = Reading(shape, [None] * len(dumps)), set()
    stored: dict[int, np.ndarray] = {}
    for side, dump in present.items():
        width = _width(dump, len(contents[side]), own[side])
        values = _shaped(contents[side], "<f4" if dump.says.real else f"<u{width}", dump, reading)
        if values is None:
            reading.misfits[side] = (
                f"{dump.label} has {len(contents[side]):,} bytes, "
                f"and {shape_text(shape)} values of {8 * width} bits take {prod(shape) * width:,}."
            )
        else:
            stored[side] = values
            widths |= set() if dump.says.real else {width}
    if len(widths) > 1:
        reading.misfits[1] = f"A has {8 * stored[0].itemsize} bits a value, and B has {8 * stored.pop(1).itemsize}."

    raw = {side: values for side, values in stored.items() if not present[side].says.real}
    offsets = {side: present[side].says.offset for side in raw}
    for side, values in raw.items():
        dtype = own[side].dtype
        if dtype is None or dtype.itemsize != values.itemsize:
            dtype = np.dtype(f"<{'i' if _looks_signed(raw, offsets) else 'u'}{values.itemsize}")
        reading.values[side] = _integers(values, dtype, offsets[side])
        if offsets[side] and dtype.kind == "i" and not all(offsets.values()):
            reading.remarks.append(Remark.OFFSET_ASSUMED if own[side].dtype is None else Remark.OFFSET)
    for side in stored.keys() - raw.keys():
        real = np.nan_to_num(stored[side]).astype(np.float64)
        if scale := own[side].inverse_scale:
            # TI's tools write floats in the device's own unit, and an application may write the model's.
            scale = min(scale, scale / (own[side].unit or 1), key=lambda x: _misfit(real * x, own[side].dtype))
            reading.values[side] = _levels(real, scale, own[side].zero_point or 0, own[side].dtype)
            reading.remarks.append(Remark.FROM_FLOAT)
        elif raw:
            has_zero = present[side].says.family.has_zero_points
            reading.values[1 - side], reading.values[side] = _fitted(raw[1 - side], offsets[1 - side], real, has_zero)
            reading.remarks.append(Remark.SCALE_FITTED)
        else:
            reading.values[side] = real
    scales = [scale for side in raw if (scale := own[side].inverse_scale)]
    if scales and max(scales) > min(scales) * (1 + 1e-6):
        reading.remarks.append(Remark.OTHER_SCALE)
    return reading


def _shape(dumps: dict[int, Dump], contents: dict[int, bytes]) -> Shape:
    """By the files' names: the first that holds whole channels, unless another is the same without padding."""
    shapes = []
    for side, dump in dumps.items():
        if dump.says.size and (area := prod(dump.says.size)):
            channels, rest = divmod(len(contents[side]), area * (4 if dump.says.real else 1))
            if dump.says.channels or (channels and not rest):
                shapes.append((dump.says.channels or channels, *dump.says.size))
    for shape in shapes:
        if any(len(contents[side]) == prod(_padded(shape, dump)) > prod(shape) for side, dump in dumps.items()):
            return shape
    side, dump = next(iter(dumps.items()))
    return shapes[0] if shapes else (1, 1, max(len(contents[side]) // (4 if dump.says.real else 1), 1))


def _padded(shape: Shape, dump: Dump) -> Shape:
    border = dump.says.family.border
    return shape[0], shape[1] + 2 * border, shape[2] + 2 * border


def _width(dump: Dump, length: int, note: TensorNote) -> int:
    """Bytes a value."""
    if dump.says.real:
        return 4
    count = (dump.says.channels or 0) * prod(dump.says.size or ())
    if count and length in (count, 2 * count, 4 * count, 8 * count):
        return length // count
    return 1 if note.dtype is None else note.dtype.itemsize


def _shaped(content: bytes, dtype: str, dump: Dump, reading: Reading) -> np.ndarray | None:
    count, padded = len(content) / np.dtype(dtype).itemsize, _padded(reading.shape, dump)
    if count == prod(reading.shape):
        return np.frombuffer(content, dtype).reshape(reading.shape)
    if count != prod(padded):
        return None
    border = dump.says.family.border
    reading.remarks.append(Remark.UNPADDED)
    return np.frombuffer(content, dtype).reshape(padded)[:, border:-border, border:-border]


def _integers(raw: np.ndarray, dtype: np.dtype, offset: bool) -> np.ndarray:
    return (raw ^ _TOP_BIT if offset and dtype.kind == "i" else raw).view(dtype)


def _looks_signed(raw: dict[int, np.ndarray], offsets: dict[int, bool]) -> bool:
    """A guess. It shapes the error figures, and can make a pair equal only if every top bit is flipped."""
    samples = [values.ravel()[:: values.size // 4096 | 1] for values in raw.values()]
    if len(set(offsets.values())) == 2:
        first, second = (sample.astype(np.int16) for sample in samples)
        return bool(np.abs(first - (second ^ 128)).sum() < np.abs(first - second).sum())
    sample, sixteenth = samples[0], 1 << 8 * samples[0].itemsize - 4
    below_zero = np.count_nonzero((sample // sixteenth == 15) & (sample != np.iinfo(sample.dtype).max))
    below_half = np.count_nonzero(sample // sixteenth == 7)
    if any(offsets.values()):
        return bool(below_half > np.count_nonzero(sample < sixteenth))
    return bool(below_zero > below_half)


def _misfit(levels: np.ndarray, dtype: np.dtype | None) -> float:
    """The share of them that are no whole number of that type."""
    most = np.inf if dtype is None else 256**dtype.itemsize
    return float(((abs(levels - levels.round()) > 0.01) | (abs(levels) > most)).mean())


def _levels(real: np.ndarray, inverse_scale: float, zero_point: int, dtype: np.dtype | None) -> np.ndarray:
    """Real values as the integers that they stand for; values between or beyond the levels stay as they are."""
    if dtype is not None and dtype.kind == "f":
        return real
    with np.errstate(over="ignore"):
        levels = np.clip(real * inverse_scale + zero_point, -1e30, 1e30)
    whole = np.rint(levels)
    levels = np.where(np.abs(levels - whole) <= _OFF_GRID, whole, levels)
    if dtype is not None and np.array_equal(levels, whole.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)):
        return levels.astype(dtype)
    return levels


def _fitted(raw: np.ndarray, offset: bool, real: np.ndarray, has_zero: bool) -> tuple[np.ndarray, np.ndarray]:
    """Integers of unknown sign and scale, and real values in their levels, under the reading that fits best."""
    readings = []
    for kind in "ui":
        integers = _integers(raw, np.dtype(f"<{kind}{raw.itemsize}"), offset)
        whole, zero = integers.astype(np.float64), 0
        if has_zero and (spread := np.vdot(whole - whole.mean(), real)) > 0:
            zero = round(whole.mean() - real.mean() * whole.var() * whole.size / spread)
        live = real != 0
        ratio = median((whole[live] - zero) / real[live]) if live.any() else 0.0
        readings.append((integers, _levels(real, ratio if ratio > 0 else 1.0, zero, integers.dtype)))
    return min(readings, key=lambda pair: np.abs(pair[0].astype(np.float64) - pair[1]).sum())
