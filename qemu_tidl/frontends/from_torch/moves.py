"""torch's functions that only move or select values."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor

from qemu_tidl import nn as device_nn
from qemu_tidl.frontends.from_torch.arithmetic import Arithmetic
from qemu_tidl.frontends.from_torch.constants import Constant
from qemu_tidl.frontends.from_torch.sketch import Activations, Passage
from qemu_tidl.graph import ops
from qemu_tidl.nn.carrier import RESHAPES
from qemu_tidl.nn.rearranging import shuffles


class Moves(Arithmetic):
    def torch_contiguous(self, input: Activations, *args: Any, **kwargs: Any) -> Any:
        if self.expected.dtype != input.example.dtype and not self.expected.is_floating_point():
            self._refuse(f"it casts to {self.expected.dtype}")
        return input

    def torch_detach(self, input: Activations) -> Any:
        return self._in_place(input, lambda x: self._place(Passage(ops.Detach()), x))

    def torch_dropout(self, input: Activations, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        return self._in_place(input, lambda x: self._place(device_nn.Dropout(p), x, op=ops.Dropout())) if p else input

    def torch_dropout2d(self, input: Activations, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        return self._place(device_nn.Dropout2d(p), input, op=ops.Dropout()) if p else input

    # Views.

    def torch_reshape(self, input: Activations, *args: Any, **kwargs: Any) -> Any:
        return self._reshaped(input, tuple(self.expected.shape))

    def _reshaped(self, x: Activations, shape: tuple[int, ...]) -> Activations:
        stored = x.view.stored
        if shape == x.shape:
            return x
        if x.view.is_in_order and len(stored) == 4 and shape == (stored[0], prod(stored[1:])):
            return self._place(device_nn.Flatten(), x.stored, op=ops.Flatten())
        is_on_the_way = shape == stored or (self.readers and self.readers <= {*RESHAPES, "mean", "amax"})
        if not (self._rearranges or is_on_the_way) or not x.example.is_floating_point():
            self._refuse(f"it reshapes {ops.shape_text(x.shape)} to {ops.shape_text(shape)}; qemu_tidl only flattens")
        return x.reshaped(shape)

    def torch_expand(self, input: Activations, *args: Any, **kwargs: Any) -> Any:
        if self.expected.shape == input.shape:
            return input
        if not self.readers <= {"mul", "add", "imul", "iadd"} or self.expected.shape[0] != input.shape[0]:
            self._refuse("it repeats a tensor, which qemu_tidl does only inside a sum or a product")
        return replace(input, is_expanded=True)

    def permute(self, function: str, input: Activations, *args: Any, **kwargs: Any) -> Any:
        """For any function that does nothing else. A tensor whose sizes all differ shows what that is."""
        self._require(ops.Transpose((), ()), function)
        if not input.example.is_floating_point():
            self._refuse("it moves indices about")
        sizes = torch.empty([*range(2, len(input.shape) + 2)], device="meta")
        moved = getattr(sizes, *args) if function == "getattr" else getattr(sizes, function)(*args, **kwargs)
        return self._permuted(input, [size - 2 for size in moved.shape])

    def shuffle(self, function: str, input: Activations, *args: Any, **kwargs: Any) -> Any:
        self._require(ops.Transpose((), ()), function)
        (factor,) = (*args, *kwargs.values())
        dimensions, order, _ = shuffles(function, ops.as_shape(input.shape[-3:]), factor)
        moved = input.reshaped((prod(input.shape[:-3]), *dimensions))
        return self._permuted(moved, [0, *(axis + 1 for axis in order)]).reshaped(self.expected.shape)

    # Joins.

    def torch_cat(self, tensors: Sequence[Any], dim: int = 0) -> Any:
        own = [x for x in tensors if isinstance(x, Activations)]
        if len(own) < len(tensors) and self._rearranges:
            return self._between_constants(tensors, dim)
        if len(tensors) == 1:
            return tensors[0]
        if len(own) < len(tensors) or all(x.view.is_plain for x in own):
            return self._place(device_nn.Concat(dim), *tensors)
        first = self._aligned(own[0], dim)
        # The others lie as the first would, if it had their length.
        frames = ([x.shape[dim] if i == first.axis + 1 else n for i, n in enumerate(first.map.shape)] for x in own[1:])
        views = (first.restore(Activations(-1, first.map.example.new_zeros(()).expand(x))).view for x in frames)
        parts = [first.map, *map(self._laid_like, own[1:], views)]
        return first.restore(self._place(device_nn.Concat(first.axis + 1), *parts))

    def _between_constants(self, tensors: Sequence[Any], dim: int) -> Activations:
        """Such as a class token. They are added to zeros, so that they get their gradients as a bias does."""
        places = [index for index, x in enumerate(tensors) if isinstance(x, Activations)]
        before, middle, after = tensors[: places[0]], tensors[places[0] : places[-1] + 1], tensors[places[-1] + 1 :]
        if len(middle) > len(places):
            self._refuse("it puts a constant between two tensors", "Join it to one of them first")
        joined = self._part("join").torch_cat(middle, dim)
        padded = self._part("pad")._padded(joined, dim, *(sum(x().shape[dim] for x in xs) for xs in (before, after)))
        return self._affine(padded, shift=Constant(_around_zeros, (before, joined.shape[dim], after, dim)))

    def torch_stack(self, tensors: Sequence[Any], dim: int = 0) -> Any:
        if not all(isinstance(x, Activations) for x in tensors):
            self._refuse("it stacks a constant")
        dim %= self.expected.dim()
        if self.readers in ({"sum"}, {"mean"}):
            return replace(tensors[0], stack=(dim, tuple(tensors)))
        self._require(ops.Reshape((1, 1, 1)), "stack", "Sum it at once, or use torch.cat")
        return self.torch_cat([x.reshaped((*x.shape[:dim], 1, *x.shape[dim:])) for x in tensors], dim)

    def torch_pad(
        self, input: Activations, pad: Sequence[int], mode: str = "constant", value: float | None = None
    ) -> Any:
        left, right, top, bottom, *others = [*pad, 0, 0, 0, 0]
        if not any(pad):
            return input
        reader = "max_pool2d" if value == -torch.inf else None if value else "conv2d"
        if mode == "constant" and not any(others) and self.readers == {reader}:
            return replace(self.plain(input), borders=(left, right, top, bottom))
        if mode != "constant" or value or not self._rearranges:
            where = "" if self._rearranges else ", inside a convolution"
            problem = f"it pads in mode '{mode}', and qemu_tidl pads only with zeros{where}"
            self._refuse(problem, "Use the convolution's own zero padding")
        if input.view.is_plain and len(input.shape) == 4 and not any(others) and min(pad) >= 0:
            return self._place(Passage(ops.Pad((left, right, top, bottom))), input)
        for index in range(len(pad) // 2):
            input = self._padded(input, -1 - index, *pad[2 * index :][:2])
        return input

    def _padded(self, x: Activations, axis: int, before: int, after: int) -> Activations:
        x = self._sliced(x, axis, range(max(-before, 0), x.shape[axis] + min(after, 0)))
        if max(before, after) <= 0:
            return x
        aligned = self._aligned(x, axis, 1)
        return aligned.restore(self._place(Passage(ops.Pad((0, 0, max(before, 0), max(after, 0)))), aligned.map))

    # Parts.

    def torch_split(self, input: Activations, size: Any = None, dim: int = 0, **kwargs: Any) -> Any:
        lengths = [part.shape[dim] for part in self.expected]
        if len(input.shape) == 4 and dim % 4 == 1 and input.view.is_plain:
            return self._place(device_nn.Slice(lengths), input)
        if not self._rearranges:
            self._refuse("qemu_tidl splits only a map's channels")
        stops = accumulate(lengths)
        return tuple(self._sliced(input, dim, range(stop - n, stop)) for n, stop in zip(lengths, stops, strict=True))

    def torch_unbind(self, input: Activations, dim: int = 0) -> Any:
        self._require(ops.Reshape((1, 1, 1)), "unbind")
        parts = (self._sliced(input, dim, range(index, index + 1)) for index in range(input.shape[dim]))
        return tuple(part.reshaped(self.expected[0].shape) for part in parts)

    def torch_narrow(self, input: Activations, dim: int, start: int, length: int) -> Any:
        return self.torch_getitem(
            input, (*[slice(None)] * (dim % len(input.shape)), slice(start, start + length or None))
        )

    def torch_select(self, input: Activations, dim: int, index: int) -> Any:
        return self.torch_getitem(input, (*[slice(None)] * (dim % len(input.shape)), index))

    def torch_roll(self, input: Activations, shifts: Any, dims: Any) -> Any:
        self._require(ops.Reshape((1, 1, 1)), "roll")
        for shift, axis in zip(*([x] if isinstance(x, int) else x for x in (shifts, dims)), strict=True):
            if start := -shift % (length := input.shape[axis]):
                parts = (self._sliced(input, axis, kept) for kept in (range(start, length), range(start)))
                input = self.torch_cat(list(parts), axis)
        return input

    def torch_getitem(self, input: Activations, index: Any) -> Any:
        index = [part for part in (index if isinstance(index, tuple) else [index]) if part is not None]
        if not all(part is Ellipsis or type(part) in (slice, int) for part in index):
            self._refuse("qemu_tidl can only take a range of each axis")
        at = index.index(Ellipsis) if Ellipsis in index else len(index)
        index[at : at + 1] = [slice(None)] * (len(input.shape) - len(index) + (at < len(index)))
        kept = [
            range(n)[x if isinstance(x, slice) else slice(x, x + 1 or None)]
            for n, x in zip(input.shape, index, strict=True)
        ]
        if not all(kept):
            self._refuse("it selects nothing")
        if input.view.is_plain and len(input.shape) == 4 and kept[1].step == 1:
            input = self._cropped(input, *kept)
        elif not self._rearranges:
            self._refuse("qemu_tidl can only take a range of a map's channels, rows and columns")
        else:
            for axis, own in enumerate(kept):
                input = self._sliced(input, axis, own)
        return self._part("flatten")._reshaped(input, tuple(self.expected.shape))

    def _cropped(self, x: Activations, frames: range, channels: range, rows: range, columns: range) -> Activations:
        if len(frames) != x.shape[0]:
            self._refuse("it selects frames of the batch")
        if len(channels) != x.shape[1]:
            counts = [channels.start, len(channels), x.shape[1] - channels.stop]
            x = self._place(device_nn.Slice([count for count in counts if count]), x)[bool(channels.start)]
        # A pool of one pixel skips the others, and needs no crop at the far end.
        size = tuple(
            min(len(kept) * kept.step, n - kept.start) for kept, n in zip((rows, columns), x.shape[2:], strict=True)
        )
        if size != x.shape[2:]:
            x = self._place(device_nn.Crop((rows.start, columns.start), (size[0], size[1])), x)
        if (len(rows), len(columns)) != size:
            x = self._part("skip")._place(device_nn.MaxPool2d(1, (rows.step, columns.step)), x)
        return x

    def _sliced(self, x: Activations, axis: int, kept: range) -> Activations:
        if len(kept) == x.shape[axis]:
            return x
        aligned = self._aligned(x, axis, None if kept.step == 1 else 1)
        if kept.step == 1:
            return aligned.restore(self._place(Passage(ops.Part(aligned.axis, kept.start, kept.stop)), aligned.map))
        frames, channels, _, columns = map(range, aligned.map.shape)
        return aligned.restore(self._cropped(aligned.map, frames, channels, kept, columns))


def _around_zeros(before: Sequence[Tensor], length: int, after: Sequence[Tensor], dim: int) -> Tensor:
    """A token that is expanded over the batch stays so."""
    parts = [x[:1] if x.stride(0) == 0 else x for x in (*before, *after)]
    shape = list(parts[0].shape)
    shape[dim] = length
    return torch.cat([*parts[: len(before)], parts[0].new_zeros(shape), *parts[len(before) :]], dim)
