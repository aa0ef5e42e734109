"""The compiler's allow-list for each ONNX operator, and the layer that it first makes of a node."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.arrays import swap_channel_axes
from qemu_tidl.graph import ops
from qemu_tidl.graph.onnx_node import OnnxNode, UnknownForm
from qemu_tidl.graph.onnx_windows import filter_of, pads_of, window_of
from qemu_tidl.graph.window import Window
from qemu_tidl.targets.c7x import limits, windows
from qemu_tidl.targets.c7x.record import Quantizer, Range, f32
from qemu_tidl.targets.c7x.stand_in.draft import (
    AffineNorm,
    Blocks,
    Clip,
    Dequantize,
    Divide,
    Draft,
    Identity,
    Item,
    Mean,
    Prelu,
    Quantize,
    Relu,
    Subtract,
)

FOLDED = {
    "Add", "Cast", "Concat", "Constant", "ConstantOfShape", "Div", "Flatten", "Floor", "Gather", "Identity", "Mul",
    "Reshape", "Slice", "Sqrt", "Squeeze", "Sub", "Transpose", "Unsqueeze", "QuantizeLinear",
}  # fmt: skip
"""What exporters leave on constants."""

_NEVER = {
    "Gelu": "Write it with Erf",
    "Softplus": "Use another activation",
    "Reciprocal": "Write it as a Div",
    "Sum": "Write it as Adds",
}
_TABLES = {
    "Abs", "Atan", "Cos", "Elu", "Erf", "Exp", "Floor", "HardSigmoid", "HardSwish", "Log", "Mish", "Neg", "Sigmoid",
    "Sin", "Sqrt", "Tanh",
}  # fmt: skip


class LeftOnArm(Exception):
    """The compiler's allow-list refuses a node. The text gives the cause and the remedy."""


class Miscomputed(Exception):
    """The compiler takes a node, and computes something else."""


def items_of(node: OnnxNode, draft: Draft, operand: Callable[[int], Item]) -> list[Item]:
    """One for each output. `operand` gives the layer behind one of the node's inputs."""
    if node.kind in _NEVER:
        raise LeftOnArm(f"the compiler has no such layer. {_NEVER[node.kind]}")
    if draft.target.firmware < (first := limits.FIRST_FIRMWARE.get(node.kind.lower(), "")):
        raise LeftOnArm(f"firmware before {first} has no such layer. Use a later one, or another function")
    method = getattr(_Operators(node, draft, operand), "table" if node.kind in _TABLES else f"on_{node.kind}", None)
    if method is None:
        raise UnknownForm("of this operator. Cut the model in front of it, with onnx.utils.extract_model")
    if any(0 in shape for shape in node.shapes) or (len(node.shapes) > 1 and node.kind != "Split"):
        raise UnknownForm("with an empty or a second output")
    result = method()
    return result if isinstance(result, list) else [result]


def dequantized(node: OnnxNode, draft: Draft) -> np.ndarray:
    """A constant's DequantizeLinear."""
    _require_prequantized(draft)
    codes, step, zero = (np.asarray(0 if (part := node.constant(index)) is None else part) for index in range(3))
    if step.size > 1 and (node.attribute("axis", 1) % max(codes.ndim, 1) or step.shape != codes.shape[:1]):
        raise Miscomputed("the compiler takes its scales along the first axis. Leave these weights in float")
    if zero.size not in (1, step.size):
        raise node.invalid("it needs a zero point for each scale")
    step, zero = (part.reshape((-1, *[1] * (codes.ndim - 1))[: codes.ndim]) for part in (step, zero))
    return (codes.astype(np.int64) - zero).astype(f32) * step


def finite(node: OnnxNode, values: np.ndarray | None) -> Any:
    """As float32."""
    if values is not None and (values.dtype.kind not in "fiu" or not values.size or not np.isfinite(values).all()):
        raise node.invalid("a constant of it is empty, NaN or infinite")
    return None if values is None else values.astype(f32, copy=False)


def _require_prequantized(draft: Draft) -> None:
    if not draft.settings.options.prequantized:
        raise LeftOnArm("the compiler reads it only under advanced_options:prequantized_model. Set that to 1")


class _Operators:
    """A method for each operator. A node's shapes have passed ONNX's own checks."""

    def __init__(self, node: OnnxNode, draft: Draft, operand: Callable[[int], Item]) -> None:
        self.node, self.draft, self.operand = node, draft, operand

    def _item(self, op: ops.Op, inputs: Sequence[int] = (0,), output: int = 0, **fields: Any) -> Item:
        node, sources = self.node, [self.operand(index) for index in inputs]
        if all(isinstance(source.op, ops.Constant) for source in sources):
            raise UnknownForm("on constants alone")
        item = Item(node.proto.output[output], op, node.shapes[output], sources, [node.name], **fields)
        settings = self.draft.settings
        item.is_wide, item.has_wide_weights = item.name in settings.wide_outputs, item.name in settings.wide_weights
        return self.draft.add(item)

    def _floats(self, index: int, size: int | None = None) -> Any:
        values = finite(self.node, self.node.constant(index))
        if values is not None and size is not None and values.size not in (1, size):
            raise self.node.invalid(f"its input {index} needs {size} values")
        return values if values is None or size is None else np.broadcast_to(values.ravel(), size).copy()

    def _map(self) -> ops.Shape:
        self.node.map_size()
        if self.node.shape[0] != 1:
            raise UnknownForm("on a batch")
        return ops.as_shape(self.node.shape)

    def _windowed(self, op: ops.Filter | ops.Pooling) -> None:
        shape, target = self._map(), self.draft.target
        try:
            refusal = windows.refusal(op, shape, target.soc, target.bits)
            (size,) = op.output_shapes([shape]) if not refusal else [shape]
        except TidlError as error:
            raise self.node.invalid(str(error)) from None
        if refusal:
            raise LeftOnArm(f"{refusal[1]}. {refusal[2]}")
        if isinstance(op, ops.Deconv) and op.window.kernel[0] % 2:
            raise UnknownForm("with an odd kernel, whose layers' names are not known. Pad its kernel with zeros to 4x4")
        if size != ops.as_shape(self.node.shapes[0]):
            raise UnknownForm("whose last window starts in the padding, or that pads its output")
        if isinstance(op, ops.Conv | ops.Pool) and windows.misplaces(op, shape):
            raise Miscomputed(
                "the compiler places uneven padding right only if it is one more below and to the right, on both "
                "axes. Pad evenly, with a larger kernel if need be"
            )

    def _window(self, kernel: Any) -> Window:
        window = window_of(self.node, kernel)
        (top, left), (bottom, right) = pads_of(self.node, window, self.node.map_size())
        return window.padded((left, right, top, bottom))

    # Layers with weights.

    def _filter(self, kind: type[ops.Filter], weight: np.ndarray, groups: int) -> Item:
        if len(weight) % groups or weight.shape[1] * groups != self.node.shape[1]:
            raise self.node.invalid(f"its weights do not fit its input in {groups} groups")
        op = kind(self.node.shape[1], len(weight), self._window(weight.shape[2:]), groups)
        self._windowed(op)
        return self._item(op, weight=finite(self.node, weight), bias=self._floats(2, len(weight)))

    def on_Conv(self) -> Item:
        self._map()
        return self._filter(ops.Conv, filter_of(self.node), self.node.attribute("group", 1))

    def on_ConvTranspose(self) -> Item:
        channels, weight, groups = self._map()[0], filter_of(self.node), self.node.attribute("group", 1)
        if len(weight) != channels or channels % groups:
            raise self.node.invalid(f"its weights take {len(weight)} channels in {groups} groups")
        if self.node.attribute("auto_pad", "NOTSET") not in ("NOTSET", "VALID") or self.node.attribute("output_shape"):
            raise UnknownForm("with auto_pad or output_shape. State its pads")
        item = self._filter(ops.Deconv, swap_channel_axes(weight, groups), groups)
        assert isinstance(item.op, ops.Deconv)
        if groups > 1 and not item.op.depthwise:
            raise Miscomputed("the compiler misplaces the weights of its groups. Write it with one group, and zeros")
        if groups > 1 and self.draft.target.firmware < limits.GROUPED_DECONV_FROM:
            raise LeftOnArm("this firmware has no depthwise deconvolution. Write it with one group, and zeros")
        return item

    def on_BatchNormalization(self) -> Item:
        channels = self._map()[0]
        scale, shift, mean, variance = (self._floats(index, channels).astype(np.float64) for index in range(1, 5))
        with np.errstate(all="ignore"):
            inverse = (variance + self.node.attribute("epsilon", float(f32(1e-5)))) ** -0.5
            weight, bias = (finite(self.node, x.astype(f32)) for x in (scale * inverse, shift - mean * scale * inverse))
        return self._item(ops.Scale(channels), weight=weight, bias=bias)

    def on_Gemm(self) -> Item:
        node = self.node
        is_plain = not node.attribute("transA") and node.attribute("alpha", 1) == node.attribute("beta", 1) == 1
        if node.operands[1].constant is None or not is_plain:
            raise LeftOnArm(
                "it needs constant weights, no transA, and alpha and beta of 1. Fold those into the weights"
            )
        if node.shape[0] != 1:
            raise UnknownForm("on several rows. Write it as a MatMul and an Add")
        weight = self._floats(1) if node.attribute("transB") else self._floats(1).T
        if weight.shape[1] != node.shape[1]:
            raise node.invalid(f"its weights take {weight.shape[1]} features")
        return self._item(ops.Gemm(node.shape[1], len(weight)), weight=weight, bias=self._floats(2, len(weight)))

    def on_MatMul(self) -> Item:
        first, second = self.node.operands
        if any(sum(length > 1 for length in x.shape) > 4 for x in (first, second)):
            raise LeftOnArm("an input has over four axes that are longer than 1. Merge some")
        if second.constant is None:
            leading = {(1,) * (6 - len(x.shape)) + x.shape[:-2] for x in (first, second) if prod(x.shape[:-2]) > 1}
            if len(leading) > 1 or min(len(first.shape), len(second.shape)) < 2:
                raise UnknownForm("of a vector, or that broadcasts. Give both inputs the same leading axes")
            return self._item(ops.MatrixProduct(), (0, 1))
        if (weight := self._floats(1)).ndim != 2:
            raise UnknownForm("by a constant that is not one matrix")
        return self._item(ops.MatMul(*weight.shape), (0, 1), weight=weight.T)

    # Activations.

    def on_Relu(self) -> Item:
        return self._item(Relu(), rectifies=True, should_rectify=True)

    def on_Clip(self) -> Item:
        ends = (self.node.setting(name, index, end) for name, index, end in (("min", 1, -np.inf), ("max", 2, np.inf)))
        low, high = (np.ravel(end).astype(f32) for end in ends)
        if low.size != 1 or high.size != 1 or not low[0] <= 0 < high[0]:
            raise LeftOnArm("its bounds must hold min <= 0 < max. Shift the values, or leave the Clip out")
        if not np.isfinite([low, high]).all():
            raise UnknownForm("without both bounds. Use a Relu")
        return self._item(Clip(), range=Range(low[0], high[0]), rectifies=bool(low == 0), should_rectify=bool(low == 0))

    def on_PRelu(self) -> Item:
        slope = self.node.operands[1].constant
        if slope is None or not _is_per_channel(slope, self.node.shapes[0]):
            raise LeftOnArm("it needs a constant slope, for all channels or for each. Use one of C x 1 x 1")
        return self._item(Prelu(), slope=self._floats(1, ops.as_shape(self.node.shape)[0]))

    def on_LeakyRelu(self) -> Item:
        (slope,) = finite(self.node, np.array([self.node.attribute("alpha", 0.01)]))
        if self.draft.target.scale_type == 4:
            return self._item(ops.Pointwise("leakyrelu", float(slope)))
        return self._item(Prelu(), slope=np.full(ops.as_shape(self.node.shape)[0], slope))

    def table(self) -> Item:
        node = self.node
        defaults = {"Elu": {"alpha": 1.0}, "HardSigmoid": {"alpha": 0.2, "beta": 0.5}}.get(node.kind, {})
        settings = finite(node, np.array([*(node.attribute(*item) for item in defaults.items()), 0])).tolist()
        return self._item(ops.Pointwise(node.kind.lower(), *settings[:2]))

    def on_Pow(self) -> Item:
        exponent = self.node.operands[1].constant
        if exponent is None or exponent.size > 1:
            raise LeftOnArm("it needs one constant exponent. Leave it on the host")
        return self._item(ops.Pointwise("pow", self._floats(1).item()))

    # Along one axis.

    def on_Softmax(self) -> Item:
        axis = self._axis(self.node.attribute("axis", 1 if self.node.opset < 13 else -1))
        if axis < 1:
            raise LeftOnArm("it must be over one of the last two axes. Transpose and reshape its input")
        if axis == 1 and self.node.opset < 13:
            raise UnknownForm("over several axes at once")
        return self._item(ops.AxisSoftmax(axis))

    def on_LayerNormalization(self) -> Item:
        node = self.node
        if self._axis(node.attribute("axis", -1)) != 2:
            raise LeftOnArm("it must be over the last axis alone. Reshape its input")
        if node.constant(2) is None:
            raise Miscomputed("without a bias, the compiler reads random memory for it. Give it one of zeros")
        weight, bias = (self._floats(index, node.shape[-1]) for index in (1, 2))
        return self._item(AffineNorm(node.attribute("epsilon", float(f32(1e-5)))), weight=weight, bias=bias)

    def _reduced_axis(self) -> int:
        axes = self.node.setting("axes", 1) or []
        if len(axes) != 1 or self._axis(axes[0]) < 0:
            raise LeftOnArm("it must be over one of the last three axes. Reshape its input, or use a global pool")
        return self._axis(axes[0])

    def on_ReduceMean(self) -> Item:
        return self._item(Mean(self._reduced_axis(), self.node.kind == "ReduceSum"))

    def on_ReduceMax(self) -> Item:
        if self._reduced_axis() != 1 or self.node.attribute("keepdims") != 1:
            raise LeftOnArm("it must be over the height, and state keepdims = 1. Transpose its input")
        return self._item(ops.ColumnExtreme("max" if self.node.kind == "ReduceMax" else "min"))

    on_ReduceSum, on_ReduceMin = on_ReduceMean, on_ReduceMax

    # Element-wise arithmetic.

    def _arithmetic(self, terms: Callable[[np.ndarray, bool], tuple[Any, Any]], kind: Any) -> Item:
        """`terms` gives the weight and the bias that a constant amounts to, and is told whether that comes first."""
        node, dimensions = self.node, self.node.shapes[0]
        for index, value in enumerate(node.operands):
            if value.constant is not None and _is_per_channel(value.constant, dimensions):
                if ops.as_shape(node.operands[1 - index].shape) != (shape := ops.as_shape(dimensions)):
                    break
                with np.errstate(all="ignore"):
                    parts = terms(self._floats(index, shape[0]), index == 0)
                weight, bias = (finite(node, np.full(shape[0], part, f32)) for part in parts)
                return self._item(ops.Scale(shape[0]), [1 - index], weight=weight, bias=bias)
        return self._joined(kind)

    def _joined(self, kind: Any) -> Item:
        """`kind` is that of an `Eltwise`, or an op that becomes one."""
        if len(operands := self.node.operands) != 2:
            raise LeftOnArm("it needs two inputs. Use several nodes")
        first, second = (ops.as_shape(value.shape) for value in operands)
        is_inverse = isinstance(kind, ops.Op)
        if is_inverse and any(value.constant is not None for value in operands):
            raise UnknownForm("with a constant that varies over the map. Write it as an Add or a Mul")
        if prod(self.node.shapes[0][:-3]) > 1 and operands[0].shape != operands[1].shape:
            raise UnknownForm("that broadcasts over more than one map")
        return self._item(kind if is_inverse else ops.Eltwise(kind, broadcasts=first != second), (0, 1))

    def on_Max(self) -> Item:
        return self._joined(self.node.kind.lower())

    on_Min = on_Max

    def on_Add(self) -> Item:
        return self._arithmetic(lambda constant, _: (1, constant), "sum")

    def on_Mul(self) -> Item:
        return self._arithmetic(lambda constant, _: (constant, 0), "product")

    def on_Sub(self) -> Item:
        return self._arithmetic(lambda constant, is_first: (-1, constant) if is_first else (1, -constant), Subtract())

    def on_Div(self) -> Item:
        if self.node.operands[0].constant is not None:
            raise Miscomputed("the compiler takes a constant over a tensor for a product. Leave it on the host")
        return self._arithmetic(lambda constant, _: (1 / constant, 0), Divide())

    def on_Concat(self) -> Item:
        dimensions, count = self.node.shapes[0], len(self.node.operands)
        axis = self._axis(self.node.attribute("axis"))
        if axis < 0:
            raise LeftOnArm("it joins along another axis than the last three. Reshape its inputs")
        if (axis == 0 and prod(dimensions[:-3]) > 1) or count > limits.MOST_JOINED:
            raise UnknownForm(f"of over {limits.MOST_JOINED} inputs, or on the channels of more than one map")
        return self._item(ops.Concat(axis), range(count))

    def _axis(self, axis: int) -> int:
        """As an index into the last three."""
        rank = len(self.node.shape)
        return axis % rank + 3 - rank

    # Pools and resizes.

    def _pool(self, kind: ops.PoolKind) -> Item:
        node = self.node
        window = replace(
            self._window(node.attribute("kernel_shape")), rounding="ceil" if node.attribute("ceil_mode") else "floor"
        )
        covers_all = (
            kind == "average" and window.kernel == node.map_size() and not any(window.padding + window.far_padding)
        )
        op = ops.GlobalPool(kind) if covers_all else ops.Pool(kind, window)
        self._windowed(op)
        item = self._item(op)
        if kind == "average" and any(window.padding) and not node.attribute("count_include_pad"):
            problem = "the device's average counts the padding above and to the left, and the file's does not"
            item.caveat = "pool-padding", problem, "Pool without padding"
        return item

    def on_MaxPool(self) -> Item:
        return self._pool("max")

    def on_AveragePool(self) -> Item:
        return self._pool("average")

    def _global_pool(self, kind: ops.PoolKind) -> Item:
        self._windowed(op := ops.GlobalPool(kind))
        return self._item(op)

    def on_GlobalAveragePool(self) -> Item:
        return self._global_pool("average")

    def on_GlobalMaxPool(self) -> Item:
        return self._global_pool("max")

    def on_Resize(self) -> Item:
        node, (channels, height, width) = self.node, self._map()
        factor = node.shapes[0][2] // height if len(node.shapes[0]) == 4 else 0
        if node.shapes[0] != (1, channels, height * factor, width * factor) or factor.bit_count() != 1:
            raise LeftOnArm("it needs one factor for both axes, and a power of two. Change its scales")
        mode, grid = node.attribute("mode", "nearest"), node.attribute("coordinate_transformation_mode", "half_pixel")
        rounding = node.attribute("nearest_mode", "round_prefer_floor")
        if grid == "align_corners":
            raise Miscomputed("the compiler ignores align_corners. Use half_pixel, and fine-tune")
        is_centred = grid in ("half_pixel", "pytorch_half_pixel")
        repeats = (grid, rounding) == ("asymmetric", "floor") or (is_centred and rounding.startswith("round"))
        if not ((mode == "linear" and is_centred) or (mode == "nearest" and repeats)):
            raise LeftOnArm("it must be linear with half_pixel, or nearest with asymmetric and floor. Change its mode")
        return self._item(ops.Resize("nearest" if mode == "nearest" else "bilinear", factor))

    def on_ArgMax(self) -> Item:
        self._map()
        if self._axis(self.node.attribute("axis", 0)) != 0 or self.node.attribute("keepdims") != 1:
            raise LeftOnArm("it must be over the channels, and state keepdims = 1. Change its attributes")
        honours_last = self.draft.target.firmware >= "11_00_07_00"
        return self._item(ops.ArgMax(), last_wins=honours_last and bool(self.node.attribute("select_last_index")))

    # Layers that move values.

    def on_Reshape(self) -> Item:
        if any(value.constant is None for value in self.node.operands[1:]):
            raise LeftOnArm("its shape depends on the frame. Make it a constant")
        return self._item(ops.Reshape(ops.as_shape(self.node.shapes[0])))

    on_Flatten = on_Squeeze = on_Unsqueeze = on_Reshape

    def on_Transpose(self) -> Item:
        rank = len(self.node.shape)
        order = self.node.attribute("perm") or range(rank - 1, -1, -1)
        if sorted(order) != list(range(rank)) or rank - 1 in order[: max(rank - 4, 0)]:
            raise UnknownForm("that moves the last axis in front of the last four")
        return self._item(ops.Transpose(self.node.shape, tuple(order)))

    def on_DepthToSpace(self) -> Item:
        (channels, height, width), side = self._map(), self.node.attribute("blocksize")
        if self.node.attribute("mode", "DCR") == "DCR":
            return self._item(Blocks((1, side, side, channels // side**2, height, width), (0, 3, 4, 1, 5, 2)))
        return self._item(Blocks((1, channels // side**2, side, side, height, width), (0, 1, 4, 2, 5, 3)))

    def on_SpaceToDepth(self) -> Item:
        (channels, height, width), side = self._map(), self.node.attribute("blocksize")
        return self._item(Blocks((1, channels, height // side, side, width // side, side), (0, 3, 5, 1, 2, 4)))

    def _part(self, axis: int, start: int, output: int = 0, **fields: Any) -> Item:
        dimensions, index = self.node.shapes[output], self._axis(axis)
        if index < 0 or (index == 0 and prod(dimensions[:-3]) > 1):
            raise UnknownForm("on an axis in front of a map's")
        return self._item(ops.Part(index, start, start + dimensions[axis]), output=output, **fields)

    def on_Slice(self) -> Item:
        node = self.node
        starts, axes, steps = node.setting("starts", 1), node.setting("axes", 3, [0]), node.setting("steps", 4, [1])
        if len(starts) != 1 or steps != [1]:
            raise LeftOnArm("it must cut one axis, with a step of 1. Use a Slice for each axis")
        return self._part(axes[0], slice(starts[0], None).indices(node.shape[axes[0]])[0])

    def on_Split(self) -> list[Item]:
        axis = self.node.attribute("axis", 0)
        if len(self.node.shapes) != len(self.node.proto.output):
            raise UnknownForm("with an output left out")
        starts = np.cumsum([0, *(shape[axis] for shape in self.node.shapes[:-1])]).tolist()
        return [self._part(axis, start, output, is_split=True) for output, start in enumerate(starts)]

    def on_Pad(self) -> Item:
        node = self.node
        self._map()
        pads = node.setting("pads", 1)
        if (
            np.any(node.setting("value", 2, 0))
            or node.constant(3) is not None
            or any(pads[:2] + pads[4:6])
            or min(pads) < 0
        ):
            raise LeftOnArm("it must add zeros, to the height and the width. Use a convolution's own padding")
        if node.attribute("mode", "constant") != "constant":
            raise Miscomputed("the compiler fills its border with zeros. Pad with zeros, and fine-tune")
        return self._item(ops.Pad((pads[3], pads[7], pads[2], pads[6])))

    def on_Identity(self) -> Item:
        return self._item(Identity())

    on_Dropout = on_Identity

    def on_Cast(self) -> Item:
        is_outer = self.node.proto.input[0] in self.draft.ports or self.node.proto.output[0] in self.draft.ports
        if not is_outer:
            raise LeftOnArm("it casts neither an input nor an output. Leave it out")
        return self._item(Identity())

    def on_QuantizeLinear(self) -> Item:
        _require_prequantized(self.draft)
        step, zero = self._floats(1), self.node.constant(2)
        zero = np.zeros(1, np.uint8) if zero is None else zero
        if step.size > 1 or zero.size != 1 or zero.dtype not in (np.int8, np.uint8) or step.item() <= 0:
            raise UnknownForm("that is not one positive scale for 8 bits")
        bounds = Quantizer(step.ravel()[0], int(zero.item()), zero.dtype == np.int8).range
        return self._item(Quantize(), range=bounds)

    def on_DequantizeLinear(self) -> Item:
        _require_prequantized(self.draft)
        return self._item(Dequantize())


def _is_per_channel(constant: np.ndarray, dimensions: Sequence[int]) -> bool:
    """Or one value for all."""
    shape, channels = ops.as_shape(constant.shape), ops.as_shape(dimensions)[0]
    return constant.size == 1 or (shape == (channels, 1, 1) and prod(dimensions[:-3]) == 1)
