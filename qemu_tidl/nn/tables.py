"""Activations that the device looks up in a table. Each is a layer of its own, and needs no calibration."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from qemu_tidl.engine.node import Symbol
from qemu_tidl.engine.source import Source, Terms
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation
from qemu_tidl.nn.base import DeviceModule
from qemu_tidl.nn.scale import as_filter


@dataclass(frozen=True)
class _Fixed:
    """An affine of two numbers."""

    scale: float
    shift: float = 0.0
    is_live = False

    def state(self) -> list[Any]:
        return []

    def terms(self) -> Terms:
        return Terms(self.scale, self.shift)


class Table(DeviceModule):
    """Its output covers what the function makes of its input's range."""

    ranged = False
    function: ops.Pointwise

    def expand(self, x: Symbol) -> Symbol:
        return self._looked_up(self.function, x)

    def _looked_up(self, op: ops.Pointwise, x: Symbol, role: str = "") -> Symbol:
        """Where the target lacks the table or gets it wrong, in other layers with the same function."""
        scale = ops.Scale(x.frame_shape[0])
        if x.target.has(op) and not x.target.supports(op, x.frame_shape):
            if op.name == "sigmoid":
                x = self._looked_up(
                    ops.Pointwise("tanh"), self._add_helper("half", scale, [x], _affine(0.5), 0.5), "tanh"
                )
                return self._shifted("lift", x, _affine(0.5, 0.5), span=(0, 1))
            if op.name == "hardsigmoid":
                x = self._shifted("cut", x, _affine(1, 3), span=(0, 6), activation=Activation.RELU6)
                return self._add_helper("sixth", scale, [x], _affine(1 / 6), span=(0, 1))
            if gate := {"silu": ops.Pointwise("sigmoid"), "hardswish": ops.HARD_SIGMOID}.get(op.name):
                return self._add_helper("product", ops.Eltwise("product"), [x, self._looked_up(gate, x, "gate")])
        return self._add_helper(role, op, [x]) if role else self._add(self._layer(op), [x])[0]

    def _shifted(self, role: str, x: Symbol, affine: Source, **output: Any) -> Symbol:
        conv, source = as_filter(x.frame_shape[0], affine)
        return self._add_helper(role, conv, [x], source, **output)


def _affine(scale: float, shift: float = 0.0) -> Source:
    return Source(affines=(_Fixed(scale, shift),))


class SiLU(Table, nn.SiLU):
    function = ops.Pointwise("silu")


class Sigmoid(Table, nn.Sigmoid):
    function = ops.Pointwise("sigmoid")


class Hardswish(Table, nn.Hardswish):
    function = ops.Pointwise("hardswish")


class Hardsigmoid(Table, nn.Hardsigmoid):
    function = ops.HARD_SIGMOID


class GELU(Table, nn.GELU):
    function = ops.Pointwise("gelu")


class Tanh(Table, nn.Tanh):
    function = ops.Pointwise("tanh")


class Mish(Table, nn.Mish):
    function = ops.Pointwise("mish")


class ELU(Table, nn.ELU):
    def expand(self, x: Symbol) -> Symbol:
        return self._looked_up(ops.Pointwise("elu", float(self.alpha)), x)
