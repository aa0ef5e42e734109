"""What all of the lowering shares: it brings tensors into the layout that a layer needs, and only then moves values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple, NoReturn

from qemu_tidl import nn as device_nn
from qemu_tidl.frontends.from_torch.sketch import Activations, Sketch
from qemu_tidl.frontends.from_torch.views import View, inverse
from qemu_tidl.graph import ops
from qemu_tidl.nn.base import DeviceModule, Refusal
from qemu_tidl.nn.rearranging import Rearrangement
from qemu_tidl.targets.base import HOST_FIX


class Aligned(NamedTuple):
    """A map in which one axis of the model's is one of the device's."""

    map: Activations
    axis: int
    """Index into a frame's shape."""
    restore: Callable[[Activations], Activations]
    """From a layer's output, in which only that axis may have another length, to the model's tensor."""


@dataclass(frozen=True)
class Layouts:
    sketch: Sketch
    name: str
    expected: Any
    """What the call returned on the example."""
    readers: set[str]
    """The functions that read its result's values."""
    feeds_softmax: bool = False
    """Whether only a softmax does, at once or behind reshapes."""

    def _refuse(self, problem: str, fix: str = HOST_FIX) -> NoReturn:
        raise Refusal(self.name, problem, fix)

    def _refuse_mixed_frames(self) -> NoReturn:
        self._refuse("it mixes the frames of the batch", "The device runs one frame at a time: keep the batch first")

    def _require(self, op: ops.Op, function: str, fix: str = HOST_FIX) -> None:
        if not self.sketch.target.has(op):
            self._refuse(self.sketch.target.lacks(function, f"'{function}'"), fix)

    def _require_activations(self, *operands: Any) -> None:
        if not all(isinstance(x, Activations) for x in operands):
            self._refuse("it takes a constant where qemu_tidl needs a tensor computed from the frame")

    @property
    def _rearranges(self) -> bool:
        return self.sketch.target.has(ops.Reshape((1, 1, 1)))

    def _has_channels_ready(self, x: Activations) -> bool:
        return x.view.is_plain and (not self._rearranges or self.sketch.takes_affine(x))

    def _part(self, role: str) -> Any:
        """For a further layer of the same call."""
        return replace(self, name=f"{self.name}.{role}")

    def _place(self, module: DeviceModule, *inputs: Any, op: ops.Op | None = None) -> Any:
        """On the inputs as the model has them."""
        self._require_activations(*inputs)
        inputs = tuple(map(self.plain, inputs))
        if odd := [x.shape for x in inputs if not x.view.is_plain]:
            self._refuse(f"it reads {ops.shape_text(('N', *odd[0][1:]))}, where qemu_tidl needs a map or a flat tensor")
        return self.sketch.place(self.name, module, inputs, op)

    def _in_place(self, x: Activations, step: Callable[[Activations], Activations]) -> Activations:
        """For a step that treats all values alike, wherever they lie."""
        return step(x.stored).seen_as(x.view)

    def plain(self, x: Activations, is_output: bool = False) -> Activations:
        """In the model's order, and as far as the device can, in its shape."""
        if x.view.is_plain:
            return x
        frame = x.shape[0] // x.view.stored[0], *x.shape[1:]
        is_natural = frame[0] == 1 and len(frame) in ((2, 3, 4) if is_output else (2, 4))
        return self._stored_as(x, frame[1:] if is_natural else ops.as_shape(frame))

    def _stored_as(self, x: Activations, frame: Sequence[int]) -> Activations:
        view = x.view
        if view.is_in_order and view.stored[1:] == tuple(frame):
            return x
        if not (view.is_in_order or view.reshaped((prod(view.shape),)).keeps_frames_apart):
            self._refuse_mixed_frames()
        if view.is_in_order and len(frame) == 1:
            moved = self.sketch.place(f"{self.name}.flatten", device_nn.Flatten(), [x.stored], ops.Flatten())
        elif self._rearranges:
            module = Rearrangement(*view.transposition(), ops.Reshape(ops.as_shape(frame), len(frame) + 1))
            moved = self.sketch.place(f"{self.name}.arrange", module, [x.stored])
        else:
            self._refuse(f"it needs {ops.shape_text(view.stored[1:])} in another shape, and qemu_tidl only flattens")
        return moved.reshaped(view.shape)

    def _permuted(self, x: Activations, order: Sequence[int]) -> Activations:
        if (view := x.view.permuted(order)) is None:
            x = self._stored_as(x, (1, 1, prod(x.view.stored[1:])))
            view = x.view.permuted(order)
        if view is None:
            self._refuse_mixed_frames()
        return x.seen_as(view)

    def _merged(self, x: Activations, axes: Sequence[int]) -> tuple[Activations, Callable[[Activations], Activations]]:
        """With these axes as one, in this order and behind the others; and the way back."""
        order = [*(axis for axis in range(len(x.shape)) if axis not in axes), *axes]
        moved = self._permuted(x, order)
        merged = moved.reshaped((*moved.shape[: -len(axes)], prod(moved.shape[-len(axes) :])))
        return merged, lambda y: self._permuted(y.reshaped(moved.shape), inverse(order))

    def _aligned(self, x: Activations, axis: int, wanted: int | None = None) -> Aligned:
        """`wanted` is the index in a frame's shape, if that matters. The other axes keep the order that they lie in."""
        if x.view.by_axis() is None:
            x = self._stored_as(x, (1, 1, prod(x.view.stored[1:])))
        view, axis, groups = x.view, axis % len(x.shape), x.view.by_axis()
        if groups is None or any(map(view.is_batch, groups[axis])):
            self._refuse("it works across the frames of the batch", "The device runs one frame: move it into the loss")
        # The other axes fall apart into their runs, which are free to move.
        before, after = ([run for runs in part for run in runs] for part in (groups[:axis], groups[axis + 1 :]))
        own, count = len(before), x.shape[axis]
        lengths = [*(run.length for run in before), count, *(run.length for run in after)]
        runs = {index + (index >= own): run for index, run in enumerate([*before, *after])}
        order = sorted(runs, key=lambda index: -runs[index].stride)
        first = sum(map(view.is_batch, runs.values()))
        natural = sum(run.stride > groups[axis][0].stride for run in runs.values()) if groups[axis] else first
        order.insert(place := {0: first, 2: len(order)}.get(-1 if wanted is None else wanted, natural), own)
        moved = self._permuted(x.reshaped(lengths), order)
        outer, inner, stored = prod(moved.shape[first:place]), prod(moved.shape[place + 1 :]), view.stored[1:]
        fitting = [
            index
            for index in (range(3) if wanted is None else [wanted])
            if len(stored) == 3 and moved.view.is_in_order and (prod(stored[:index]), stored[index]) == (outer, count)
        ]
        position = fitting[0] if fitting else 1 if wanted is None else wanted
        frame = stored if fitting else [(count, 1, inner), (outer, count, inner), (1, outer, count)][position]

        def restore(y: Activations) -> Activations:
            length = y.shape[position + 1]
            back = self._permuted(y.reshaped((*moved.shape[:place], length, *moved.shape[place + 1 :])), inverse(order))
            return back.reshaped((*view.shape[:axis], length, *view.shape[axis + 1 :]))

        return Aligned(self._stored_as(moved, frame).stored, position, restore)

    def _laid_like(self, x: Activations, model: View) -> Activations:
        """The stored tensor of `x`, with each value where `model`, of the same shape, has its own."""
        if x.view == model:
            return x.stored
        order = sorted(range(len(model.runs)), key=lambda index: -model.runs[index].stride)
        moved = self._permuted(x.reshaped([run.length for run in model.runs]), order)
        return self._stored_as(moved, model.stored[1:]).stored
