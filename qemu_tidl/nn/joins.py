"""Layers with several inputs. They need a range of their own, so `+` and `torch.cat` cannot stand in for them."""

from dataclasses import replace
from typing import Any

from qemu_tidl.engine.node import Symbol
from qemu_tidl.engine.state import LayerState
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Layer
from qemu_tidl.nn.base import DeviceModule


class Elementwise(DeviceModule):
    """One op with a range of its own. A subclass names the op, or the caller does."""

    op: ops.Op

    def __init__(self, op: ops.Op | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.op = op or self.op

    def expand(self, *inputs: Symbol) -> Symbol:
        op = self.op
        if isinstance(op, ops.Eltwise) and len({x.frame_shape for x in inputs}) > 1:
            op = spread if inputs[0].target.has(spread := replace(op, broadcasts=True)) else op
        return self._add(self._layer(op), inputs)[0]


class Add(Elementwise):
    """`a + b`. On C7x, all of these broadcast."""

    op = ops.Eltwise("sum")


class AddReLU(Add):
    """`relu(a + b)` as one layer."""

    activation = Activation.RELU


class Maximum(Elementwise):
    """`torch.maximum(a, b)`."""

    op = ops.Eltwise("max")


class Minimum(Elementwise):
    """`torch.minimum(a, b)`."""

    op = ops.Eltwise("min")


class MatMul(Elementwise):
    """`a @ b`, for N x C x rows x columns."""

    op = ops.MatrixProduct()


class Multiply(Elementwise):
    """`a * b`."""

    op = ops.Eltwise("product")

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bare = LayerState()

    def expand(self, *inputs: Symbol) -> Symbol:
        if not inputs[0].target.needs_tail(self.op, self.activation is not Activation.NONE):
            return super().expand(*inputs)
        bare = self._add(Layer(self.name, self.op, sources=self.sources[:1]), inputs, state=self.bare)
        scale = ops.Scale(bare[0].frame_shape[0])
        return self._add(Layer(f"{self.name}.scale", scale, activation=self.activation, sources=self.sources), bare)[0]


class Concat(DeviceModule):
    """`torch.cat(tensors, dim)`. Call it with a list, or with the tensors one by one."""

    def __init__(self, dim: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dim = dim

    def expand(self, *inputs: Symbol) -> Symbol:
        rank = inputs[0].rank
        if self.dim % rank == 0:
            raise self._refuse("it joins along the batch", "The device runs one frame at a time: join channels")
        op = ops.Concat(2 if rank == 2 else self.dim % rank - 1)
        parts, most = list(inputs), inputs[0].target.most_joined
        while len(parts) > most:
            first, parts = parts[: int(most)], parts[int(most) :]
            parts.insert(0, self._add_helper(f"part{len(parts)}", op, first))
        return self._add(self._layer(op), parts)[0]
