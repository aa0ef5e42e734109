"""Forms of a convolution, a pool or a transposition with the same function, for a device that lacks the original."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import product
from math import prod
from typing import NamedTuple

from qemu_tidl.errors import TidlError
from qemu_tidl.graph import ops
from qemu_tidl.graph.window import Borders, Pair, Window

Supports = Callable[[ops.Op, ops.Shape], bool]
"""Whether a device takes an op on an input of that shape."""

_WIDEST_KERNEL = 7
_NO_TAPS = (0, 0, 0, 0)
_HALVING = Window((2, 2), (2, 2))
_OVERLAPPING_HALVING = Window((3, 3), (2, 2), (1, 1))
# The kernels and strides that a large max pool is built from. Those with a stride leave less work for the rest.
_STAGES = [
    ((3, 3), (2, 2)), ((2, 2), (2, 2)), ((1, 1), (2, 2)),
    *((kernel, step) for step in ((3, 1), (1, 3), (2, 1), (1, 2)) for kernel in (step, (1, 1))), ((3, 3), (1, 1)),
]  # fmt: skip


class Piece(NamedTuple):
    """One layer of a form."""

    op: ops.Op
    taps: Borders = _NO_TAPS
    """For a convolution: the zeros to put around the kernel that was asked for."""
    gain: float = 1.0
    """For a convolution that stands for an average: the sum of its weights."""


Form = tuple[Piece, ...]


def evenly_padded(op: ops.Conv, borders: Borders) -> Piece | None:
    """With zero taps that make up for padding both sides alike. `borders` replaces the op's own padding."""
    (left, right, top, bottom), window = borders, op.window
    rows, columns = max(top, bottom, 0), max(left, right, 0)
    gaps = [(columns - left, 1), (columns - right, 1), (rows - top, 0), (rows - bottom, 0)]
    if any(gap % window.dilation[axis] for gap, axis in gaps):
        return None
    a, b, c, d = (gap // window.dilation[axis] for gap, axis in gaps)
    kernel = window.kernel[0] + c + d, window.kernel[1] + a + b
    return Piece(replace(op, window=Window(kernel, window.stride, (rows, columns), window.dilation)), (a, b, c, d))


def conv_form(op: ops.Conv, borders: Borders, shape: ops.Shape, supports: Supports) -> Form | None:
    """The convolution comes first: as it is, in a larger kernel, or with more outputs, of which the rest pick some."""
    if min(borders) >= 0 and supports(plain := replace(op, window=op.window.padded(borders)), shape):
        return (Piece(plain),)
    if (even := evenly_padded(op, borders)) and supports(even.op, shape):
        return (even,)
    window = op.window
    kernels = sorted(product(*(range(side, _WIDEST_KERNEL + 1) for side in window.kernel)), key=prod)
    strides = dict.fromkeys([window.stride, (2, 2), (1, 1)])
    for stride, crops, kernel in product(strides, (False, True), kernels):
        if any(own % new for own, new in zip(window.stride, stride, strict=True)) or (crops and stride != (1, 1)):
            continue
        trial = replace(window, kernel=kernel, stride=stride)
        axes = (_placements(window, trial, borders, shape, axis, crops) for axis in (0, 1))
        for rows, columns in product(*axes):
            conv = replace(op, window=trial.padded((*columns.padding, *rows.padding)))
            if not supports(conv, shape):
                continue
            form: Form = (Piece(conv, (*columns.taps, *rows.taps)),)
            size, skips = (rows.length, columns.length), (window.stride[0] // stride[0], window.stride[1] // stride[1])
            if conv.window.output_size(shape[1:]) != size:
                form += (Piece(ops.Crop((rows.offset, columns.offset), size)),)
            if (
                picking := pool_form(ops.Pool("max", Window((1, 1), skips)), (op.out_channels, *size), supports)
            ) is not None:
                return form + picking
    return None


class _Placement(NamedTuple):
    """Of a kernel within a larger one, on one axis."""

    taps: Pair
    padding: Pair
    offset: int
    length: int
    """Of the output that is wanted."""


def _placements(
    own: Window, trial: Window, borders: Borders, shape: ops.Shape, axis: int, crops: bool
) -> Iterator[_Placement]:
    spare, step, stride = trial.kernel[axis] - own.kernel[axis], own.dilation[axis], trial.stride[axis]
    before, after = borders[2 - 2 * axis :][:2]
    travel = shape[axis + 1] + before + after - own.extent[axis]
    sides = [((a, spare - a), before + a * step, after + (spare - a) * step) for a in range(spare + 1)]
    for taps, near, far in sides if travel >= 0 else ():
        if crops:
            yield _Placement(taps, (most := max(near, far, 0), most), most - near, travel + 1)
        elif min(near, far) >= 0:
            yield _Placement(taps, (near, far), 0, travel // stride + 1)
    # A stride may never reach the last row of padding, so that one more or less makes no difference.
    for taps, near, far in sides if travel >= 0 and not crops else ():
        if near >= 0 and (far < near or not spare) and (travel + near - far) // stride == travel // stride:
            yield _Placement(taps, (near, near), 0, travel // stride + 1)


def pool_form(op: ops.Pool | ops.GlobalPool, shape: ops.Shape, supports: Supports) -> Form | None:
    """A chain of pools that the device has. Part of an average may be a depthwise convolution with equal weights."""
    if isinstance(op, ops.Pool) and op.window == Window((1, 1), rounding=op.window.rounding):
        return ()
    if supports(op, shape):
        return (Piece(op),)
    if isinstance(op, ops.Pool) and op.kind == "max":
        return next((form for form in _max_forms(op.window, shape) if _is_supported(form, shape, supports)), None)
    rest: ops.Pool | ops.GlobalPool = op
    if isinstance(op, ops.GlobalPool):
        if shape[1:] == (1, 1):
            return ()
        first = _halving(op.kind, shape, supports)
    else:
        window = op.window
        if (window.areas(shape[1:]) != prod(window.kernel)).any():
            return None
        side = next((n for n in (2, 3) if not any(size % n for size in window.kernel + window.stride)), None)
        if not side or any(window.padding) or window.kernel == (3, 3):
            conv = ops.Conv(shape[0], shape[0], Window(window.kernel, window.stride), shape[0])
            return conv_form(conv, window.borders(shape[1:]), shape, supports)
        if op == (block := ops.Pool("average", Window((side, side), (side, side)))):
            return None
        first = pool_form(block, shape, supports)
        rest = ops.Pool("average", Window(*((a // side, b // side) for a, b in (window.kernel, window.stride))))  # type: ignore[arg-type]
    for piece in first or ():
        (shape,) = piece.op.output_shapes([shape])
    form = pool_form(rest, shape, supports) if first else None
    return None if first is None or form is None else first + form


def _halving(kind: ops.PoolKind, shape: ops.Shape, supports: Supports) -> Form | None:
    """What leaves a map of half the size with the same maximum or mean."""
    channels, height, width = shape
    if kind == "max" or height % 2 == width % 2 == 0:
        return (Piece(ops.Pool(kind, _OVERLAPPING_HALVING if kind == "max" else _HALVING)),)
    # The blocks at the far edges are filled up with zeros, which the gain makes up for.
    gain = (height + height % 2) * (width + width % 2) / (height * width)
    conv = ops.Conv(channels, channels, _OVERLAPPING_HALVING, channels)
    return (Piece(conv, (1, 0, 1, 0), gain),) if supports(conv, shape) else None


def _max_forms(window: Window, shape: ops.Shape) -> Iterator[Form]:
    """Chains that take each output from the same inputs. Doubling the map first turns even kernels into odd ones."""
    wanted = _covered([window], shape, 1)
    for factor, rounding in product((1, 2), ("floor", "ceil")):
        kernel = factor * (window.kernel[0] - 1) + 1, factor * (window.kernel[1] - 1) + 1
        stride, padding = ((factor * rows, factor * columns) for rows, columns in (window.stride, window.padding))
        stages = _stages(kernel, stride, padding)
        windows = [replace(stage, rounding=rounding) for stage in stages or ()]  # type: ignore[arg-type]
        with suppress(TidlError):  # a map that is too small for a stage
            covered = _covered(windows, shape, factor)
            if stages and all(got[: len(want)] == want for got, want in zip(covered, wanted, strict=True)):
                resize = [ops.Resize("nearest", 2)] * (factor - 1)
                crop = [ops.Crop((0, 0), (len(wanted[0]), len(wanted[1])))] * (covered != wanted)
                yield tuple(map(Piece, [*resize, *(ops.Pool("max", stage) for stage in windows), *crop]))


@cache
def _stages(kernel: Pair, stride: Pair, padding: Pair) -> tuple[Window, ...] | None:
    """The shortest chain with that extent, stride and padding in all."""
    if kernel == stride == (1, 1):
        return None if any(padding) else ()
    if max(kernel) > 64 * max(stride):
        return None
    chains = []
    for first, step in _STAGES:
        pads = [
            next((pad for pad in range(min(k // 2, p), -1, -1) if (p - pad) % s == 0), None)
            for k, s, p in zip(first, step, padding, strict=True)
        ]
        axes = list(zip(kernel, stride, padding, first, step, pads, strict=True))
        # A stage that skips pixels leaves gaps, unless it ends the window on that axis.
        if all(
            pad is not None and s % s1 == 0 and k >= k1 and (k - k1) % s1 == 0 and (k1 >= s1 or k == k1)
            for k, s, _, k1, s1, pad in axes
        ):
            left = (((k - k1) // s1 + 1, s // s1, (p - (pad or 0)) // s1) for k, s, p, k1, s1, pad in axes)
            if (rest := _stages(*zip(*left, strict=True))) is not None:
                chains.append((Window(first, step, (pads[0] or 0, pads[1] or 0)), *rest))
    return min(chains, key=len, default=None)


def _covered(windows: list[Window], shape: ops.Shape, factor: int) -> list[list[Pair]]:
    """For each axis, the first and the last input that each output of a chain sees."""
    spans = [[(index // factor,) * 2 for index in range(factor * length)] for length in shape[1:]]
    for window in windows:
        counts = window.output_size((len(spans[0]), len(spans[1])))
        for axis in (0, 1):
            starts = (index * window.stride[axis] - window.padding[axis] for index in range(counts[axis]))
            seen = (spans[axis][max(start, 0) : start + window.kernel[axis]] for start in starts)
            spans[axis] = [(part[0][0], part[-1][1]) if part else (-1, -1) for part in seen]
    return spans


def _is_supported(form: Form, shape: ops.Shape, supports: Supports) -> bool:
    for piece in form:
        if not supports(piece.op, shape):
            return False
        (shape,) = piece.op.output_shapes([shape])
    return True


def transpositions(
    dimensions: Sequence[int], order: Sequence[int], result: ops.Reshape, supports: Supports
) -> list[ops.Op]:
    """Layers that take a frame as `dimensions`, put those into `order`, and give it the shape of `result`."""
    blocks: list[list[int]] = []  # axes that stay neighbours move as one
    longer = [axis for axis in range(len(order)) if dimensions[axis] > 1]
    for axis in filter(longer.__contains__, order):
        if blocks and longer.index(axis) == longer.index(blocks[-1][-1]) + 1:
            blocks[-1].append(axis)
        else:
            blocks.append([axis])
    if len(blocks) < 2:
        return [result]
    lengths = tuple(prod(dimensions[axis] for axis in block) for block in sorted(blocks))
    wanted = tuple(map(sorted(blocks).index, blocks))
    if supports(whole := ops.Transpose(lengths, wanted, result), result.shape) or len(blocks) <= 4:
        return [whole]
    # Bring the first block that is out of place forward, and go on from there.
    place = next(index for index, axis in enumerate(wanted) if axis != index)
    first = [*range(place), wanted[place], *(axis for axis in range(place, len(wanted)) if axis != wanted[place])]
    rest = [lengths[axis] for axis in first], [*map(first.index, wanted)]
    moved = ops.Reshape(ops.as_shape(rest[0]))
    return transpositions(lengths, first, moved, supports) + transpositions(*rest, result, supports)
