"""torch's functions that work value by value: sums, products, and activations."""

import operator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qemu_tidl import nn as device_nn
from qemu_tidl.frontends.from_torch.constants import Constant, ConstantAffine, evaluated
from qemu_tidl.frontends.from_torch.layouts import Layouts
from qemu_tidl.frontends.from_torch.sketch import Activations, Curve
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation
from qemu_tidl.nn.tables import Table
from qemu_tidl.runtime.operations import nonlinear

SWAP_FIX = "Replace it with qt.substitute, and fine-tune"

_PROBE = torch.linspace(-6, 6, 49, device="cpu")
_SPELLED_OUT = [ops.Pointwise(name) for name in ("silu", "hardswish", "gelu")]
"""What models and exporters write as a product with another table."""
_MASK_FLOOR = -40.0
"""It masks a score as well as minus infinity does, and leaves the other scores their levels."""


class Arithmetic(Layouts):
    # With constants.

    def _affine(self, x: Activations, scale: Any = 1.0, shift: Any = 0.0) -> Any:
        """A constant is a value per channel to the device, so the axes that it varies over become the channels."""
        if (scale, shift) == (1, 0):
            return x
        if self.feeds_softmax and _varying_axes(shift, len(x.shape)):
            shift = Constant(torch.clamp_min, (shift, _MASK_FLOOR))
        rank = len(x.shape)
        if any(torch.broadcast_shapes(_shape(term), x.shape) != x.shape for term in (scale, shift)) or x.is_expanded:
            self._refuse("its constant is larger than its tensor")
        axes = sorted({axis for term in (scale, shift) for axis in _varying_axes(term, rank)})
        if axes == [1] and self._has_channels_ready(x):
            return self._scale_layer(x, axes, scale, shift)
        if not axes:
            result = self._in_place(x, lambda stored: self._scale_layer(stored, axes, scale, shift))
            (factor, addend), curve = map(_number, (scale, shift)), _curve(x)
            if factor is None or addend is None:
                return result
            return self._fused(result, curve._replace(values=curve.values * factor + addend))
        if not self._rearranges:
            self._refuse("its constant varies over the map, and qemu_tidl takes one value per channel")
        if groups := x.view.by_axis():  # in the order that they lie in, which may spare a transposition
            axes.sort(key=lambda axis: -groups[axis][0].stride)
        merged, split = self._merged(x, axes)
        aligned = self._aligned(merged, -1, 0)
        return split(aligned.restore(self._scale_layer(aligned.map, axes, scale, shift, x.shape)))

    def _scale_layer(self, x: Activations, axes: list[int], scale: Any, shift: Any, shape: Any = None) -> Activations:
        terms = (_by_channel(term, axes, shape or x.shape) for term in (scale, shift))
        return self.sketch.affine(self.name, ConstantAffine(*terms), x)

    def _scaled(self, value: Any, factor: float) -> Any:
        if factor == 1:
            return value
        if isinstance(value, Activations):
            return self._part("factor")._affine(value, factor)
        return Constant(operator.mul, (value, factor))

    # Of two tensors.

    def _join(self, module: Any, a: Activations, b: Activations) -> Any:
        shape = torch.broadcast_shapes(a.shape, b.shape)
        if (a.is_expanded or b.is_expanded) and shape != self.expected.shape:
            self._refuse("both of its inputs are repeated over the same axis")
        if a.shape == b.shape:
            parts = a.stored, self._laid_like(b, a.view)
            return self._place(module, *parts, op=module.op).seen_as(a.view)
        op = replace(module.op, broadcasts=True)
        if not self.sketch.target.has(op):
            if len(shape) == 4 and {a.shape, b.shape} == {shape, (*shape[:2], 1, 1)}:  # a gate, which a resize repeats
                repeat = self._part("repeat")._place
                return self._join(
                    module, *(repeat(device_nn.Upsample(shape[2:]), x) if x.shape != shape else x for x in (a, b))
                )
            shapes = " and ".join(ops.shape_text(x.shape[1:]) for x in (a, b))
            self._refuse(f"it got {shapes}, and {self.sketch.target.lacks('broadcast', 'broadcast')}")
        if len(a.shape) != len(b.shape) or a.shape[0] != b.shape[0] or a.shape[:-3] != b.shape[:-3]:
            self._refuse("it broadcasts over the batch, or over an axis in front of the last three")
        frames = [ops.as_shape((x.shape[0] // x.view.stored[0], *x.shape[1:])) for x in (a, b)]
        stored = (self._stored_as(x, frame).stored for x, frame in zip((a, b), frames, strict=True))
        return self._place(module, *stored, op=op).reshaped(shape)

    def torch_add(self, input: Any, other: Any, alpha: float = 1) -> Any:
        a, b = sorted((input, self._scaled(other, alpha)), key=lambda x: not isinstance(x, Activations))
        return self._join(device_nn.Add(), a, b) if isinstance(b, Activations) else self._affine(a, shift=b)

    def torch_sub(self, input: Any, other: Any, alpha: float = 1) -> Any:
        return self.torch_add(input, other, -alpha)

    def torch_neg(self, input: Activations) -> Any:
        return self._affine(input, -1.0)

    def torch_mul(self, input: Any, other: Any) -> Any:
        a, b = sorted((input, other), key=lambda x: not isinstance(x, Activations))
        if not isinstance(b, Activations):
            return self._affine(a, scale=b)
        product, first, second = self._join(device_nn.Multiply(), a, b), _curve(a), _curve(b)
        if (first.origin.data_id, a.view) != (second.origin.data_id, b.view):
            return product
        return self._fused(
            product, Curve(first.origin, first.values * second.values, first.has_table or second.has_table)
        )

    def torch_div(self, input: Any, other: Any) -> Any:
        if isinstance(other, Activations):
            self._refuse(self.sketch.target.lacks("div", "division by a tensor"))
        return self._affine(input, Constant(operator.truediv, (1.0, other)))

    def _extreme(self, function: str, module: Any, a: Any, b: Any) -> Any:
        a, b = sorted((a, b), key=lambda x: not isinstance(x, Activations))
        if isinstance(b, Activations):
            self._require(module.op, function)
            return self._join(module, a, b)
        if not isinstance(b, Constant):
            self._refuse(f"qemu_tidl's '{function}' takes two tensors", "Use argmax, amax, a max pool or ReLU")
        return self.torch_clamp(a, **{"min" if function == "max" else "max": b})

    def torch_max(self, input: Any, other: Any) -> Any:
        return self._extreme("max", device_nn.Maximum(), input, other)

    def torch_min(self, input: Any, other: Any) -> Any:
        return self._extreme("min", device_nn.Minimum(), input, other)

    # Activations that merge into the layer before them.

    def _activate(self, kind: Activation, x: Activations, slope: Any = None) -> Activations:
        return self._in_place(x, partial(self.sketch.activate, self.name, kind, slope=slope))

    def torch_relu(self, input: Activations, inplace: bool = False) -> Any:
        return self._activate(Activation.RELU, input)

    def torch_relu6(self, input: Activations, inplace: bool = False) -> Any:
        return self._activate(Activation.RELU6, input)

    def torch_hardtanh(
        self, input: Activations, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
    ) -> Any:
        return self.torch_clamp(input, min_val, max_val)

    def torch_clamp_max(self, input: Activations, max: Any) -> Any:
        return self.torch_clamp(input, None, max)

    def torch_clamp(self, input: Activations, min: Any = None, max: Any = None) -> Any:
        """Any other bounds are moved onto those of a ReLU or a ReLU6, and back."""
        if any(isinstance(bound, Activations) for bound in (min, max)):
            self._refuse("its bounds depend on the frame", "Use torch.maximum and torch.minimum")
        low, high = (None if bound in (torch.inf, -torch.inf) else bound for bound in (min, max))
        if low == 0 and high in (None, 6):
            return self.torch_relu6(input) if high else self.torch_relu(input)
        if low is None and high is None:
            return input
        is_capped, start = low is not None and high is not None, high if low is None else low
        step: Any = Constant(_sixth, (low, high)) if is_capped else -1.0 if low is None else 1.0
        inward = Constant(operator.truediv, (1.0, step)), Constant(_negated_quotient, (start, step))
        cut = self._activate(
            Activation.RELU6 if is_capped else Activation.RELU, self._part("in")._affine(input, *inward)
        )
        return self._part("out")._affine(cut, step, start)

    def torch_leaky_relu(self, input: Activations, negative_slope: float = 0.01, inplace: bool = False) -> Any:
        return self._activate(Activation.PRELU, input, Constant(float, (negative_slope,)))

    def torch_prelu(self, input: Activations, weight: Constant) -> Any:
        if weight().numel() == 1 or (input.view.is_plain and len(input.shape) == 4):
            return self._activate(Activation.PRELU, input, weight)
        if not self._rearranges:
            self._refuse("it has a slope per feature of a flat tensor", "Use one slope")
        aligned = self._aligned(input, 1, 0)
        return aligned.restore(self._activate(Activation.PRELU, aligned.map, weight))

    # Activations that are a layer of their own.

    def table(self, function: str, input: Activations, *args: Any, **kwargs: Any) -> Any:
        """GELU's approximation by tanh is within 0.0005 of it, and so the same table."""
        op = ops.HARD_SIGMOID if function == "hardsigmoid" else ops.Pointwise(function)
        if function == "elu":
            op = replace(op, alpha=float(args[0] if args else kwargs.get("alpha", 1.0)))
        self._require(op, function, SWAP_FIX)
        result, (origin, values, _) = self._looked_up(op, input), _curve(input)
        self.sketch.may_drop()
        return replace(result, curve=Curve(origin, nonlinear(op, values), has_table=True))

    def _looked_up(self, op: ops.Pointwise, x: Activations) -> Activations:
        table = Table()
        table.function = op
        return self._in_place(x, partial(self._place, table))

    def _fused(self, result: Activations, curve: Curve) -> Activations:
        """If one table has the function of all the steps that led here, it replaces them."""
        self.sketch.may_drop()
        for op in _SPELLED_OUT if curve.has_table else ():
            if torch.allclose(curve.values, nonlinear(op, _PROBE), 0, 1e-3):
                return self._part(op.name)._looked_up(op, curve.origin.seen_as(result.view))
        return replace(result, curve=curve)


def _curve(x: Activations) -> Curve:
    return x.curve or Curve(x.stored, _PROBE, False)


def _number(term: Any) -> float | None:
    """Of a constant that training does not change."""
    is_learned = isinstance(term, Constant) and any(isinstance(x, nn.Parameter) for x in term.state())
    return None if is_learned else float(torch.as_tensor(evaluated(term)).flatten()[0])


def _shape(term: Any) -> torch.Size:
    return torch.as_tensor(evaluated(term)).shape


def _varying_axes(term: Any, rank: int) -> list[int]:
    """Not those over which it only repeats itself, as `expand_as` leaves it."""
    if not isinstance(value := evaluated(term), Tensor):
        return []
    is_fixed = not any(isinstance(source, Tensor) for source in term.state())
    return [
        axis + rank - value.dim()
        for axis in range(value.dim())
        if value.shape[axis] > 1 and value.stride(axis) and not (is_fixed and (value == value.narrow(axis, 0, 1)).all())
    ]


def _by_channel(term: Any, axes: list[int], shape: tuple[int, ...]) -> Any:
    """One value, or one for each position on these axes of a tensor of `shape`."""
    sizes = _shape(term)
    is_vector = len(axes) == 1 and sizes.numel() == shape[axes[0]]
    return term if sizes.numel() == 1 or is_vector else Constant(_flattened, (term, axes, shape))


def _flattened(values: Tensor, axes: list[int], shape: tuple[int, ...]) -> Tensor:
    others = [axis for axis in range(len(shape)) if axis not in axes]
    return values.expand(shape).permute(*others, *axes)[(0,) * len(others)].flatten()


def _sixth(low: Any, high: Any) -> Any:
    return (high - low) / 6


def _negated_quotient(first: Any, second: Any) -> Any:
    return -first / second
