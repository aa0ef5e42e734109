"""A model as the device stores it and runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qemu_tidl.engine.node import Node
from qemu_tidl.engine.planning import Plan, Planned
from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.gradients import straight_through
from qemu_tidl.fixed.sums import without_autocast
from qemu_tidl.graph.graph import Graph
from qemu_tidl.runtime.integer_layer import IntegerLayer
from qemu_tidl.targets.base import Network, Parameters, Record, Target


def encode(
    target: Target, planned: Planned, weight: Tensor | np.ndarray | None, device: torch.device
) -> tuple[Record, IntegerLayer]:
    """What the device stores for a layer, and the layer ready to run on those integers."""
    layer, record, formula = planned.node.layer, None, planned.plan.formula
    if planned.plan.notes is not None:  # an input that arrives as integers has no record
        record = target.encode(planned.plan, weight.numpy(force=True) if isinstance(weight, Tensor) else weight)
        formula = target.formula(layer, planned.operands, record).in_unit(formula.output.unit)
    return record, IntegerLayer(layer, formula, planned.operands, device=device)


class ExactModel:
    """A plan applied to weights. The plan's conversions are layers here, so its tensors have ids of their own."""

    def __init__(
        self, target: Target, graph: Graph, plan: Plan, weights: Sequence[Tensor | None], device: torch.device
    ) -> None:
        self.target, self.device, new_ids = target, device, count()
        self.numbers: dict[int, int] = {}
        """Its data id for each of the model's."""
        self.nodes: list[Node] = []
        self.layers: list[IntegerLayer] = []
        self._records: list[Record] = []
        for planned, weight in zip(plan, weights, strict=True):
            inputs = [self.numbers[data_id] for data_id in planned.node.layer.inputs]
            for index, conversion in planned.conversions.items():
                ones, source = np.ones(conversion.operands[0].shape[0], np.float32), inputs[index]
                inputs[index] = next(new_ids)
                self._add(conversion, ones, [source], [inputs[index]])
            self.numbers |= {data_id: next(new_ids) for data_id in planned.node.layer.outputs}
            self._add(planned, weight, inputs, [self.numbers[data_id] for data_id in planned.node.layer.outputs])
        self.graph = Graph(tuple(node.layer for node in self.nodes), tuple(self.numbers[i] for i in graph.outputs))
        self.formats: dict[int, Format] = {i: x.formula.output for x in self.layers for i in x.layer.outputs}

    def _add(self, planned: Planned, weight: Tensor | np.ndarray | None, inputs: list[int], outputs: list[int]) -> None:
        self.nodes.append(planned.node.with_layer(inputs=tuple(inputs), outputs=tuple(outputs)))
        record, layer = encode(self.target, planned._replace(node=self.nodes[-1]), weight, self.device)
        self._records.append(record)
        self.layers.append(layer)

    @cached_property
    def network(self) -> Network:
        units = {data_id: format.unit for data_id, format in self.formats.items() if format.unit != 1}
        return replace(self.target.legalize(Network(self.target, self.graph, tuple(self._records))), units=units)

    def run(
        self, inputs: Mapping[int, Tensor], keep_all: bool = False, parameters: Sequence[Parameters] = ()
    ) -> dict[int, Tensor]:
        """From inputs by the model's ids to tensors by its own. Gradients reach the `parameters`, one per node."""
        layers = list(map(_with_gradients, self.layers, parameters)) or self.layers
        entering = {self.numbers[data_id]: x for data_id, x in inputs.items() if data_id in self.numbers}

        def visit(item: tuple[Node, IntegerLayer], values: list[Tensor]) -> Sequence[Tensor]:
            node, layer = item
            if values:
                return layer(values)
            x = entering[node.layer.outputs[0]]
            return [x] if node.state.range is None else layer([node.entering(x)])

        with without_autocast(self.device):
            return self.graph.walk(zip(self.nodes, layers, strict=True), visit, keep_all)


def _with_gradients(layer: IntegerLayer, parameters: Parameters) -> IntegerLayer:
    """The same integers, differentiable as if rounding were the identity."""
    (weight, bias, slope), formula = parameters, layer.formula
    if not any(x is not None and x.requires_grad for x in parameters):
        return layer
    scale = torch.as_tensor(formula.accumulator_scale).to(weight)
    per_code = scale.view(-1, *[1] * (weight.dim() - 1)) * layer.operands[0].format.true_scale
    pairs = {"weight": (weight, per_code), "bias": (bias, scale), "slope": (slope, 1.0)}
    linked: dict[str, Any] = {
        name: straight_through(torch.as_tensor(values, device=weight.device), *pairs[name])
        for name in pairs
        if (values := getattr(formula, name)) is not None
    }
    return IntegerLayer(layer.layer, replace(formula, **linked), layer.operands, device=weight.device)
