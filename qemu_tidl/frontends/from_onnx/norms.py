"""LayerNormalization, as one node and as the several that opsets before 17 need for it."""

from functools import partial

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from qemu_tidl.frontends.from_onnx.modules import FunctionModule, parameter
from qemu_tidl.graph.onnx_node import OnnxNode, Value


def layer_norm(node: OnnxNode) -> nn.Module:
    node.attribute("stash_type")
    axis, epsilon = node.attribute("axis", -1), node.attribute("epsilon", 1e-5)
    if not -len(node.shape) <= axis < len(node.shape) or not epsilon >= 0:
        raise node.invalid("it needs one of its input's axes, and an epsilon that is not negative")
    norm = nn.LayerNorm([*node.shape[axis:]], epsilon, bias=node.constant(2) is not None)
    for index, (name, own) in enumerate(list(norm.named_parameters()), 1):
        if (values := np.asarray(node.constant(index))).size != own.numel():
            raise node.invalid(f"its {name} needs {own.numel()} values")
        setattr(norm, name, parameter(node, values.reshape(own.shape)))
    return norm


def spelled_layer_norm(node: OnnxNode) -> nn.Module | None:
    """A Div that completes `(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon)`, over one axis."""
    try:
        centred, deviation = node.operands
        x, mean = _operands(centred, "Sub")
        variance, epsilon = _operands(_operands(deviation, "Sqrt")[0], "Add")
        base, power = _operands(_operands(variance, "ReduceMean")[0], "Pow", "Mul")
        (axis,) = {_reduced_axis(value) for value in (mean, variance)}
        is_square = power is base if _is_made_by(_operands(variance, "ReduceMean")[0], "Mul") else _number(power) == 2
        # Some models subtract the mean a second time.
        if _operands(mean, "ReduceMean")[0] is not x or _operands(base, "Sub") != [x, mean] or not is_square:
            return None
        function = partial(_normalized, axis, node.shape[axis], _number(epsilon))
    except ValueError:
        return None
    node.inputs = [x]
    return FunctionModule(function)


def _normalized(axis: int, length: int, epsilon: float, x: Tensor) -> Tensor:
    return F.layer_norm(x.transpose(axis, -1), (length,), eps=epsilon).transpose(axis, -1)


def _is_made_by(value: Value, *kinds: str) -> bool:
    return value.producer is not None and value.producer.kind in kinds


def _operands(value: Value, *kinds: str) -> list[Value]:
    if value.producer is None or not _is_made_by(value, *kinds):
        raise ValueError
    return value.producer.operands


def _number(value: Value) -> float:
    if value.constant is None:
        raise ValueError
    return float(value.constant.item())


def _reduced_axis(mean: Value) -> int:
    source = _operands(mean, "ReduceMean")[0]
    (axis,) = (index for index, (old, new) in enumerate(zip(source.shape, mean.shape, strict=True)) if old != new)
    return axis
