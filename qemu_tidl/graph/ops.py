"""What a layer does, and the shapes that follow. Ops hold no parameters and no integer arithmetic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf, prod
from typing import Any, Literal

from qemu_tidl.errors import TidlError
from qemu_tidl.graph.window import Borders, Pair, Window

Shape = tuple[int, int, int]
"""Channels, height, width. A flat tensor of n values is (1, 1, n)."""

PoolKind = Literal["max", "average"]


def shape_text(shape: Sequence[int | str]) -> str:
    return "x".join(map(str, shape))


def as_shape(dimensions: Sequence[int]) -> Shape:
    """For any number of axes. Those in front of the last two all count as channels."""
    *leading, height, width = 1, 1, *dimensions
    return prod(leading), height, width


def _require(condition: bool, inputs: Sequence[Shape], needs: str) -> None:
    if not condition:
        raise TidlError(f"got {' and '.join(map(shape_text, inputs)) or 'no input'}, needs {needs}")


@dataclass(frozen=True)
class Op:
    """By default, an op has one input and one output of the same shape, and its traits promise nothing."""

    @property
    def accumulates(self) -> bool:
        """Whether it has accumulators, and so an output stage."""
        return False

    @property
    def has_range(self) -> bool:
        """Whether its output has a scale of its own, chosen from the range of its values."""
        return self.accumulates

    @property
    def rounds(self) -> bool:
        """Whether it can add an error of its own, as opposed to only moving or selecting values."""
        return True

    @property
    def passes_gains(self) -> bool:
        """Whether scaling one channel of all its inputs scales that channel of its output, and no other."""
        return False

    def output_rank(self, input_rank: int) -> int:
        """How many axes the user's model sees, the batch included: 2 for a flat tensor, and 4 for a map."""
        return input_rank

    def output_shapes(self, inputs: Sequence[Shape]) -> tuple[Shape, ...]:
        _require(len(inputs) == 1, inputs, "one input")
        return (self._output_shape(inputs[0]),)

    def _output_shape(self, shape: Shape) -> Shape:
        return shape

    def __str__(self) -> str:
        return type(self).__name__


@dataclass(frozen=True)
class Move(Op):
    """An op that only moves or selects values."""

    rounds = False


@dataclass(frozen=True)
class Input(Op):
    shape: Shape
    flat: bool = False
    has_range = True

    def output_rank(self, input_rank: int) -> int:
        return 2 if self.flat else 4

    def output_shapes(self, inputs: Sequence[Shape]) -> tuple[Shape, ...]:
        _require(not inputs, inputs, "no input")
        return (self.shape,)


@dataclass(frozen=True)
class Weighted(Op):
    """An op with a weight whose first axis is the output channel, and a bias."""

    accumulates = True

    @property
    def weight_shape(self) -> tuple[int, ...]:
        raise NotImplementedError


@dataclass(frozen=True)
class Filter(Weighted):
    in_channels: int
    out_channels: int
    window: Window
    groups: int = 1

    def __post_init__(self) -> None:
        channels = (self.in_channels, self.out_channels)
        if min(*channels, self.groups) < 1 or any(count % self.groups for count in channels):
            raise TidlError(f"{self.groups} groups do not divide {channels[0]} and {channels[1]} channels")

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.out_channels, self.in_channels // self.groups, *self.window.kernel

    @property
    def depthwise(self) -> bool:
        return self.groups == self.in_channels == self.out_channels

    def _output_shape(self, shape: Shape) -> Shape:
        _require(shape[0] == self.in_channels, [shape], f"{self.in_channels}x{shape_text(shape[1:])}")
        return self.out_channels, *self._output_size(shape[1:])

    def _output_size(self, size: Pair) -> Pair:
        return self.window.output_size(size)

    def __str__(self) -> str:
        return f"{type(self).__name__} {self.window}" + (f" groups {self.groups}" if self.groups > 1 else "")


@dataclass(frozen=True)
class Conv(Filter):
    pass


@dataclass(frozen=True)
class Deconv(Filter):
    def _output_size(self, size: Pair) -> Pair:
        window = self.window
        height, width = ((size[i] - 1) * window.stride[i] + window.extent[i] - 2 * window.padding[i] for i in (0, 1))
        _require(min(height, width) > 0, [(self.in_channels, *size)], "a map that outgrows the padding")
        return height, width


@dataclass(frozen=True)
class Dense(Weighted):
    in_features: int
    out_features: int

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.out_features, self.in_features

    def output_rank(self, input_rank: int) -> int:
        return 2

    def _output_shape(self, shape: Shape) -> Shape:
        _require(prod(shape) == self.in_features, [shape], f"1x1x{self.in_features}")
        return 1, 1, self.out_features


@dataclass(frozen=True)
class Scale(Weighted):
    """One weight and one bias per channel: BatchNorm, Scale, Bias, or the carrier of a lone activation."""

    channels: int

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.channels,)

    def _output_shape(self, shape: Shape) -> Shape:
        _require(shape[0] == self.channels, [shape], f"{self.channels}x{shape_text(shape[1:])}")
        return shape


@dataclass(frozen=True)
class Pooling(Op):
    kind: PoolKind
    passes_gains = True

    @property
    def accumulates(self) -> bool:
        return self.kind == "average"

    @property
    def rounds(self) -> bool:
        return self.accumulates


@dataclass(frozen=True)
class Pool(Pooling):
    """An average counts the padding as zeros, but not what overhangs it."""

    window: Window

    def _output_shape(self, shape: Shape) -> Shape:
        return shape[0], *self.window.output_size(shape[1:])

    def __str__(self) -> str:
        return f"{self.kind.title()}Pool {self.window}"


@dataclass(frozen=True)
class GlobalPool(Pooling):
    flat: bool = False

    def output_rank(self, input_rank: int) -> int:
        return 2 if self.flat else 4

    def _output_shape(self, shape: Shape) -> Shape:
        return (1, 1, shape[0]) if self.flat else (shape[0], 1, 1)

    def __str__(self) -> str:
        return f"Global{self.kind.title()}Pool"


@dataclass(frozen=True)
class Eltwise(Op):
    kind: Literal["sum", "max", "min", "product"]
    broadcasts: bool = False
    """Whether an axis of length 1 repeats to fit the other input."""
    accumulates = True

    @property
    def passes_gains(self) -> bool:
        return self.kind != "product" and not self.broadcasts

    def output_shapes(self, inputs: Sequence[Shape]) -> tuple[Shape, ...]:
        if self.broadcasts and len(inputs) == 2:
            axes = list(zip(*inputs, strict=True))
            _require(all(a == b or 1 in (a, b) for a, b in axes), inputs, "two shapes that broadcast")
            return (as_shape([max(sizes) for sizes in axes]),)
        _require(len(inputs) == 2 and inputs[0] == inputs[1], inputs, "two inputs of one shape")
        return (inputs[0],)

    def __str__(self) -> str:
        return f"Eltwise {self.kind}"


@dataclass(frozen=True)
class Pointwise(Op):
    """A function of each single value, which a device looks up in a table."""

    name: str
    """In lower case, as torch or ONNX has it."""
    alpha: float = 0.0
    beta: float = 0.0
    """As ONNX's attributes. A power's exponent is `alpha`."""
    has_range = True

    @property
    def telling_span(self) -> tuple[float, float]:
        """Beyond these inputs, the function moves by less than 0.003."""
        return _TELLING_SPANS.get(self.name, (-inf, inf))

    def __str__(self) -> str:
        return f"Table {self.name}"


_TELLING_SPANS = {
    "sigmoid": (-6.0, 6.0), "tanh": (-3.3, 3.3), "hardsigmoid": (-3.0, 3.0), "hardswish": (-3.0, inf),
    "silu": (-8.0, inf), "mish": (-8.0, inf), "gelu": (-3.2, inf), "elu": (-6.0, inf),
}  # fmt: skip
HARD_SIGMOID = Pointwise("hardsigmoid", 1 / 6, 0.5)


@dataclass(frozen=True)
class AxisSoftmax(Op):
    axis: int = 1
    """Index into the shape."""
    transposes: bool = False
    """Whether its output has the height and the width swapped."""
    lanes: int = 0
    """If given, it writes float32, and adds its terms up in so many lanes."""
    has_range = True

    def _output_shape(self, shape: Shape) -> Shape:
        return (shape[0], shape[2], shape[1]) if self.transposes else shape

    def __str__(self) -> str:
        return f"Softmax over {'CHW'[self.axis]}"


@dataclass(frozen=True)
class LayerNorm(Op):
    """Of each row, with no weight or bias."""

    epsilon: float
    has_range = True


@dataclass(frozen=True)
class MatrixProduct(Op):
    """Of two tensors, each with one matrix per channel or one for all."""

    transposes: bool = False
    """Whether it transposes the second."""
    accumulates = True

    def output_shapes(self, inputs: Sequence[Shape]) -> tuple[Shape, ...]:
        _require(len(inputs) == 2, inputs, "two inputs")
        (first, rows, inner), (second, *matrix) = inputs
        fits = matrix[self.transposes] == inner and (first == second or 1 in (first, second))
        _require(fits, inputs, "matrices that fit each other")
        return ((max(first, second), rows, matrix[not self.transposes]),)


@dataclass(frozen=True)
class Concat(Op):
    axis: int = 0
    """Index into the shape: 0 joins channels, 2 joins flat tensors."""
    accumulates = True

    def output_shapes(self, inputs: Sequence[Shape]) -> tuple[Shape, ...]:
        others = {shape[: self.axis] + shape[self.axis + 1 :] for shape in inputs}
        _require(len(others) == 1, inputs, f"shapes that differ only in {('channels', 'height', 'width')[self.axis]}")
        joined = list(inputs[0])
        joined[self.axis] = sum(shape[self.axis] for shape in inputs)
        return ((joined[0], joined[1], joined[2]),)


@dataclass(frozen=True)
class Slice(Move):
    channels: tuple[int, ...]

    def output_shapes(self, inputs: Sequence[Shape]) -> tuple[Shape, ...]:
        total = sum(self.channels)
        _require(len(inputs) == 1 and inputs[0][0] == total, inputs, f"one input of {total} channels")
        return tuple((count, *inputs[0][1:]) for count in self.channels)


@dataclass(frozen=True)
class Crop(Move):
    """A second input, if there is one, only lends its size."""

    offset: Pair
    size: Pair
    passes_gains = True

    def output_shapes(self, inputs: Sequence[Shape]) -> tuple[Shape, ...]:
        bottom, right = self.offset[0] + self.size[0], self.offset[1] + self.size[1]
        fits = bool(inputs) and min(self.offset) >= 0 and inputs[0][1] >= bottom and inputs[0][2] >= right
        _require(fits, inputs[:1], f"a map that holds {shape_text(self.size)} at offset {self.offset}")
        return ((inputs[0][0], *self.size),)


@dataclass(frozen=True)
class Resize(Op):
    mode: Literal["nearest", "bilinear"]
    factor: int
    passes_gains = True

    @property
    def rounds(self) -> bool:
        return self.mode != "nearest"

    def _output_shape(self, shape: Shape) -> Shape:
        return shape[0], shape[1] * self.factor, shape[2] * self.factor

    def __str__(self) -> str:
        return f"Resize {self.mode} x{self.factor}"


@dataclass(frozen=True)
class Flatten(Move):
    def output_rank(self, input_rank: int) -> int:
        return 2

    def _output_shape(self, shape: Shape) -> Shape:
        return 1, 1, prod(shape)


@dataclass(frozen=True)
class Reshape(Move):
    shape: Shape
    rank: int = 4

    def output_rank(self, input_rank: int) -> int:
        return self.rank

    def _output_shape(self, shape: Shape) -> Shape:
        _require(prod(shape) == prod(self.shape), [shape], f"{prod(self.shape)} values")
        return self.shape


@dataclass(frozen=True)
class Transpose(Move):
    dimensions: tuple[int, ...]
    """What it takes its input as."""
    order: tuple[int, ...]
    then: Reshape | None = None

    def output_rank(self, input_rank: int) -> int:
        return self.then.rank if self.then else 4

    def _output_shape(self, shape: Shape) -> Shape:
        _require(prod(shape) == prod(self.dimensions), [shape], shape_text(self.dimensions))
        return self.then.shape if self.then else as_shape([self.dimensions[axis] for axis in self.order])


@dataclass(frozen=True)
class Part(Move):
    """A range along one axis of the shape."""

    axis: int
    start: int
    stop: int

    def _output_shape(self, shape: Shape) -> Shape:
        _require(0 <= self.start < self.stop <= shape[self.axis], [shape], f"room for {self.start}:{self.stop}")
        return as_shape([self.stop - self.start if axis == self.axis else n for axis, n in enumerate(shape)])

    def __str__(self) -> str:
        return f"Slice {'CHW'[self.axis]} {self.start}:{self.stop}"


@dataclass(frozen=True)
class Pad(Move):
    """With zeros."""

    borders: Borders

    def _output_shape(self, shape: Shape) -> Shape:
        _require(min(self.borders) >= 0, [shape], "no negative padding")
        return shape[0], shape[1] + sum(self.borders[2:]), shape[2] + sum(self.borders[:2])


@dataclass(frozen=True)
class Softmax(Op):
    """Over all of a frame's values."""

    shape: Shape | None = None
    """TI's files may give the output another shape of the same size."""

    def _output_shape(self, shape: Shape) -> Shape:
        return self.shape if self.shape and prod(self.shape) == prod(shape) else shape


@dataclass(frozen=True)
class ArgMax(Op):
    """Over the channels."""

    keepdim: bool = field(default=False, compare=False)
    rounds = False

    def output_rank(self, input_rank: int) -> int:
        return 3 + self.keepdim

    def _output_shape(self, shape: Shape) -> Shape:
        return 1, *shape[1:]


@dataclass(frozen=True)
class Detection(Op):
    """SSD's DetectionOutput. Its output is the bytes of seven float32 per box."""

    classes: int
    background: int
    code_type: int
    confidence_threshold: float
    nms_threshold: float
    eta: float
    top_k: int
    keep_top_k: int
    share_location: bool
    variance_encoded: bool

    def output_shapes(self, inputs: Sequence[Shape]) -> tuple[Shape, ...]:
        _require(len(inputs) == 2, inputs, "locations and scores")
        return ((1, 1, 28 * self.keep_top_k),)


# The ops below exist only in networks that TIDL-RT's compiler has made, never in a model.


@dataclass(frozen=True)
class Gemm(Dense):
    pass


@dataclass(frozen=True)
class MatMul(Dense):
    """On each row. A second input, if there is one, is the constant that holds its weights."""

    def output_shapes(self, inputs: Sequence[Shape]) -> tuple[Shape, ...]:
        _require(bool(inputs) and inputs[0][2] == self.in_features, inputs, f"rows of {self.in_features}")
        return ((*inputs[0][:2], self.out_features),)


@dataclass(frozen=True)
class Constant(Op):
    shape: Shape
    has_range = True

    def output_shapes(self, inputs: Sequence[Shape]) -> tuple[Shape, ...]:
        return (self.shape,)


@dataclass(frozen=True)
class Copy(Move):
    passes_zero_point: bool = False
    widens: bool = False
    """From 8 bits to 16."""


@dataclass(frozen=True)
class ColumnExtreme(Move):
    kind: Literal["max", "min"]

    def _output_shape(self, shape: Shape) -> Shape:
        return shape[0], 1, shape[2]


@dataclass(frozen=True)
class Spacing(Move):
    """It puts zeros between the pixels."""

    stride: int
    offset: int

    def _output_shape(self, shape: Shape) -> Shape:
        return shape[0], shape[1] * self.stride, shape[2] * self.stride


# The ops below exist only in graphs captured from a model, never on a device.


@dataclass(frozen=True)
class Activate(Op):
    """Nothing but its layer's activation."""


@dataclass(frozen=True)
class TrainingOnly(Move):
    """It leaves its input as it is, except in training."""

    passes_gains = True


@dataclass(frozen=True)
class Dropout(TrainingOnly):
    share: float = 0.5
    whole_channels: bool = False


@dataclass(frozen=True)
class Detach(TrainingOnly):
    pass


@dataclass(frozen=True)
class Detour(TrainingOnly):
    """The host's code on a tensor's real values, such as stochastic depth. It keeps the tensor's shape."""

    function: Callable[[Any], Any]
    rank: int


@dataclass(frozen=True)
class Opaque(Op):
    """A module of `qt.nn` that the user placed, which merges with nothing."""

    shapes: tuple[Shape, ...]

    def output_shapes(self, inputs: Sequence[Shape]) -> tuple[Shape, ...]:
        return self.shapes


@dataclass(frozen=True)
class Unsupported(Opaque):
    """Something that no device does, or that is not emulated. It is kept so that one report can list them all."""

    problem: str
    fix: str
    flat: bool = False

    def output_rank(self, input_rank: int) -> int:
        return 2 if self.flat else 4


def averaged_count(op: Op, shape: Shape) -> int:
    """How many values a pool's whole window holds, given its input's shape."""
    return prod(op.window.kernel if isinstance(op, Pool) else shape[1:])


def is_eltwise(op: Op, kind: str) -> bool:
    return isinstance(op, Eltwise) and op.kind == kind
