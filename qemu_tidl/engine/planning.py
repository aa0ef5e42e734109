"""Choose a model's scales, on the host, from a few statistics of its parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from qemu_tidl.engine.node import Node
from qemu_tidl.engine.readback import on_host
from qemu_tidl.errors import TidlError, blame
from qemu_tidl.fixed.arrays import rows
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Graph, Layer
from qemu_tidl.targets.base import Formula, LayerPlan, Operand, Parameters, Span, Statistics, Target, operands_of


class Measured(NamedTuple):
    statistics: Statistics
    range: Span | None
    unit: float | None = None


class Planned(NamedTuple):
    node: Node
    """With its span and its activation as the plan has settled them."""
    operands: Sequence[Operand]
    plan: LayerPlan
    conversions: Mapping[int, "Planned"] = {}
    """For a join, by position: the layers that requantize the inputs which it cannot take as they are."""


Plan = Sequence[Planned]
"""One entry per node. It holds no tensor, and stays usable while the weights move."""


def measure(nodes: Sequence[Node], parameters: Sequence[Parameters]) -> list[Measured]:
    parts: list[Tensor | np.ndarray | None] = []
    for node, (weight, bias, slope) in zip(nodes, parameters, strict=True):
        parts += [
            *((None, None) if weight is None else _extremes(rows(weight.detach()))),
            bias,
            slope,
            node.state.range,
            node.state.unit,
        ]
    arrays = on_host(parts)
    each = [arrays[start : start + 6] for start in range(0, len(arrays), 6)]
    if not _are_finite(arrays):
        name = next(node.layer.name for node, own in zip(nodes, each, strict=True) if not _are_finite(own))
        raise TidlError(
            f"Layer '{name}' has a NaN or infinite weight, bias, statistic or range. "
            "Load an earlier checkpoint, or lower the learning rate."
        )
    return [
        Measured(
            Statistics(*own), None if span is None else tuple(span.tolist()), None if unit is None else unit.item()
        )
        for *own, span, unit in each
    ]


def _extremes(lines: Tensor) -> tuple[Tensor, Tensor] | tuple[np.ndarray, np.ndarray]:
    if lines.is_cpu:  # NumPy's calls cost a third of torch's
        return (array := lines.numpy()).min(1), array.max(1)
    return lines.amin(1), lines.amax(1)


def _are_finite(arrays: Sequence[np.ndarray | None]) -> bool:
    return bool(np.isfinite(np.concatenate([[0], *(array for array in arrays if array is not None)])).all())


def plan_graph(
    target: Target, graph: Graph, nodes: Sequence[Node], measured: Sequence[Measured], given: Mapping[int, Format]
) -> Plan:
    """`given` has the formats of the inputs that arrive as integers."""
    plan = []

    def visit(item: tuple[Node, Measured], formats: list[Format]) -> list[Format]:
        node, own = item
        layer, operands = node.layer, operands_of(graph, node.layer, formats)
        if layer.outputs[0] in given:
            plan.append(Planned(node, [], LayerPlan(Formula(given[layer.outputs[0]]))))
        else:
            spans = target.conversions(layer.op, formats) if len(formats) > 1 else []
            conversions = {i: _conversion(target, layer, i, operands[i], span) for i, span in enumerate(spans) if span}
            for index, conversion in conversions.items():
                operands[index] = Operand(conversion.plan.formula.output, operands[index].shape)
            plan.append(plan_node(target, node, operands, own)._replace(conversions=conversions))
        return [plan[-1].plan.formula.output] * len(layer.outputs)

    graph.walk(zip(nodes, measured, strict=True), visit)
    return plan


def plan_node(target: Target, node: Node, operands: Sequence[Operand], measured: Measured) -> Planned:
    layer, span = node.layer, node.span or measured.range
    if span and span[0] > span[1]:
        raise TidlError(
            f"Layer '{layer.name}' has no range yet. Call qt.calibrate(model, batches), or train the model, first."
        )
    if layer.op.accumulates and measured.range is None and node.source.slope is None:
        if span is None:
            lows, highs = zip(*(operand.format.span for operand in operands), strict=True)
            span = node.gain * min(lows), node.gain * max(highs)
            node = node if node.gain == len(operands) == 1 else replace(node, span=span)
        # ReLU keeps an unsigned tensor unsigned, and so keeps its eighth bit.
        if isinstance(layer.op, ops.Conv | ops.Scale) and span[0] >= 0:
            node = node.with_layer(activation=Activation.RELU)
    with blame(f"layer '{layer.name}'"):
        plan = target.plan(node.layer, node.placement or node.state.placement, operands, measured.statistics, span)
    unit = node.unit(measured.unit, [operand.format.unit for operand in operands])
    return Planned(node, operands, plan._replace(formula=plan.formula.in_unit(unit)))


def _conversion(target: Target, join: Layer, index: int, operand: Operand, span: Span) -> Planned:
    name, ones = f"{join.name}.convert{index}", np.ones(operand.shape[0], np.float32)
    node = Node(Layer(name, ops.Scale(len(ones)), sources=(name,)), span=span)
    return plan_node(target, node, [operand], Measured(Statistics(ones, ones), None))
