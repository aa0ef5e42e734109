"""A stored graph with its parameters and ranges, which runs in float, exactly, or for training."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from operator import is_
from typing import Any

import torch
from torch import Tensor

from qemu_tidl.engine.deployed import deployed
from qemu_tidl.engine.exact import ExactModel, encode
from qemu_tidl.engine.fixed_tensor import FixedTensor, refuse_non_finite
from qemu_tidl.engine.folding import Folding, correct_weight
from qemu_tidl.engine.gains import misfit_gains
from qemu_tidl.engine.node import Node
from qemu_tidl.engine.planning import Plan, measure, plan_graph, plan_node
from qemu_tidl.engine.snapshot import Snapshot
from qemu_tidl.engine.training.layers import extremes_of, run_layers
from qemu_tidl.engine.training.trainer import Trainer
from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.sums import without_autocast
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph
from qemu_tidl.runtime.integer_layer import IntegerLayer
from qemu_tidl.runtime.operations import run_in_float
from qemu_tidl.targets.base import Finding, Operand, Parameters, Target

Inputs = Mapping[int, FixedTensor]
"""By data id. Those that an input layer has yet to quantize hold real values."""

_SETTLED_AT_EXPORT = {"global-pool-size", "conv-padding", "network-size", "one-channel", "unknown-layer", "input-bits"}
_MOST_SIZES, _SIZES_IN_USE = 64, 2
"""How many sizes keep their graph, and how many keep integers or a plan too, which are as large as the weights."""


class DeviceModel:
    """`leaving` are those of its outputs that the device gives, if it also shows inner tensors."""

    def __init__(
        self, target: Target, nodes: Sequence[Node], outputs: Sequence[int], leaving: Sequence[int] = ()
    ) -> None:
        self.target, self.nodes, self._leaving = target, nodes, leaving or outputs
        self.graph = Graph(tuple(node.layer for node in nodes), tuple(outputs))
        self._quantized = [node for node in nodes if not node.layer.inputs and node.state.range is not None]
        self._arriving = [x.layer.outputs[0] for x in nodes if not x.layer.inputs and x.state.range is None]
        self._exact: tuple[Snapshot, ExactModel] | None = None
        self._trainer: Trainer | None = None
        self._fitting_gains: list[Tensor | None] | None = None

    def placed(self) -> "DeviceModel":
        """With each layer's placement, for a graph that is all of the device's."""
        pairs = zip(self.nodes, self.target.placements(self.graph), strict=True)
        return DeviceModel(self.target, [replace(node, placement=x) for node, x in pairs], self.graph.outputs)

    @cached_property
    def refusals(self) -> list[Finding]:
        """What the device cannot run at any size and in any network, so that training it would be in vain."""
        final = deployed(self.nodes, self.graph.outputs, {}, {})
        findings = self.target.violations(Graph(tuple(node.layer for node in final.nodes), tuple(final.outputs)))
        return [x for x in findings if x.severity == "error" and x.code not in _SETTLED_AT_EXPORT]

    # Its parameters.

    def float_parameters(self, device: torch.device, nodes: Sequence[Node] | None = None) -> list[Parameters]:
        """The float model's own, folded and pruned."""
        return _parameters(nodes or self.nodes, device, equalized=False, corrected=False, drop_dead=False)

    def parameters(
        self, device: torch.device, nodes: Sequence[Node] | None = None, corrected: bool = False
    ) -> list[Parameters]:
        """Those of the float layers that the device's stand for; if `corrected`, those that get rounded."""
        drop_dead = self.target.drops_dead_channels
        return _parameters(nodes or self.nodes, device, equalized=True, corrected=corrected, drop_dead=drop_dead)

    def correct(self, node: Node, weight: Tensor) -> None:
        """Make this the weight that the layer rounds."""
        correct_weight(node, weight, self.target.drops_dead_channels)

    def misfit_gains(self) -> str | None:
        """The first layer at which calibration's gains do not cancel. A few layers alone cannot tell."""
        return None if self._arriving else misfit_gains(self.target, self.graph, self.nodes, self._leaving)

    def _refuse_misfit_gains(self) -> None:
        gains = [x.state._buffers[name] for x in self.nodes for name in ("input_gain", "output_gain", "unit")]
        if self._fitting_gains is not None and all(map(is_, gains, self._fitting_gains)):
            return
        if name := self.misfit_gains():
            raise TidlError(
                f"Layer '{name}' was calibrated with other neighbours: at another input size, with other settings "
                "or cuts, or in another checkpoint. Call qt.calibrate(model, batches) again."
            )
        self._fitting_gains = gains

    # In float.

    def in_float(self, inputs: Mapping[int, Tensor], parameters: Sequence[Parameters] = ()) -> dict[int, Tensor]:
        """Every tensor, by the float model's own parameters unless those with calibration's gains are given."""
        device = next(iter(inputs.values())).device

        def visit(item: tuple[Node, Parameters], values: list[Tensor]) -> Sequence[Tensor]:
            node, own = item
            if not values:
                real = inputs[node.layer.outputs[0]]
                return [node.entering(real) if parameters else real]
            return run_in_float(node.layer, own, values)

        with without_autocast(device):
            return self.graph.walk(zip(self.nodes, parameters or self.float_parameters(device), strict=True), visit)

    # Exactly.

    @torch.no_grad()
    def plan(self, device: torch.device) -> Plan:
        """The scales for the parameters and ranges as they are now."""
        measured = measure(self.nodes, self.parameters(device, corrected=True))
        return plan_graph(self.target, self.graph, self.nodes, measured, {})

    @torch.no_grad()
    def exact(self, device: torch.device, given: Mapping[int, Format] = {}, plan: Plan = ()) -> ExactModel:
        """Under its own plan, or under one that the caller pins. It is kept until anything behind it changes."""
        settings = (
            [(format, format.drift, format.unit) for format in given.values()],
            id(plan),
            torch.is_inference_mode_enabled(),
        )
        state: list[Any] = [settings, device]
        for node in self.nodes:
            state += [node.state.placement, *node.state._buffers.values(), *node.source.state()]
        if plan or not (self._exact and self._exact[0].matches(state)):
            self._exact = None
            self._refuse_misfit_gains()
            parameters = self.parameters(device, corrected=True)
            plan = plan or plan_graph(self.target, self.graph, self.nodes, measure(self.nodes, parameters), given)
            self._exact = (
                Snapshot(state),
                ExactModel(self.target, self.graph, plan, [x.weight for x in parameters], device),
            )
        return self._exact[1]

    @torch.no_grad()
    def integer_layer(self, node: Node, operands: Sequence[Operand], device: torch.device) -> IntegerLayer:
        """One layer alone, for inputs of these formats."""
        parameters = self.parameters(device, [node], corrected=True)
        planned = plan_node(self.target, node, operands, measure([node], parameters)[0])
        return encode(self.target, planned, parameters[0].weight, device)[1]

    def run_exactly(self, inputs: Inputs) -> list[FixedTensor]:
        for node in self._quantized:
            refuse_non_finite(node.layer.name, extremes_of(inputs[node.layer.outputs[0]].values.detach()))
        device, parameters = next(iter(inputs.values())).values.device, []
        exact = self.exact(device, {data_id: inputs[data_id].format for data_id in self._arriving})
        if torch.is_grad_enabled():
            parameters = self.parameters(device, exact.nodes, corrected=True)
        values = exact.run({data_id: x.values for data_id, x in inputs.items()}, parameters=parameters)
        return self.outputs(inputs, [(values[i], exact.formats[i], True) for i in exact.graph.outputs])

    # For training.

    def trainer(self, inputs: Inputs, compiled: bool = False) -> Trainer | None:
        """The one for the modes that the modules are in, or None if all are in `eval()`."""
        arriving = [inputs[data_id].whole for data_id in self._arriving]
        modes = [(node.owner.training or node.state.training, node.is_live(self.target)) for node in self.nodes]
        if all(arriving) and not any(map(any, modes)):
            self._trainer = None
            return None
        device = next(iter(inputs.values())).values.device
        revisions = [
            (node.state.revision, node.owner.training, *map(id, node.state._buffers.values())) for node in self.nodes
        ]
        key = modes, revisions, arriving, device, compiled, torch.is_inference_mode_enabled()
        if not (self._trainer and self._trainer.key == key):
            self._refuse_misfit_gains()
            self._exact, self._trainer = None, Trainer(self.target, self.graph, self.nodes, device, compiled, key)
        return self._trainer

    def __call__(self, inputs: Inputs) -> list[FixedTensor]:
        if trainer := self.trainer(inputs):
            step = trainer.begin(inputs)
            return self.outputs(inputs, trainer.end(step, *run_layers(step.work)))
        return self.run_exactly(inputs)

    def outputs(self, inputs: Inputs, results: Sequence[tuple[Tensor, Format, bool]]) -> list[FixedTensor]:
        """From each output's values, its format, and whether those are whole numbers."""
        pairs = zip(self.graph.outputs, results, strict=True)
        return [self.tensor(data_id, values, format, inputs, whole) for data_id, (values, format, whole) in pairs]

    def tensor(self, data_id: int, values: Tensor, format: Format, inputs: Inputs, whole: bool = True) -> FixedTensor:
        rank, contiguous = self.graph.ranks[data_id], next(iter(inputs.values())).contiguous
        return FixedTensor(values, format, self.target, rank, contiguous, self.is_index(data_id), whole)

    def is_index(self, data_id: int) -> bool:
        layer = self.graph.producers[data_id]
        return (
            self.is_index(layer.inputs[0])
            if isinstance(layer.op, ops.TrainingOnly)
            else isinstance(layer.op, ops.ArgMax)
        )

    def release(self) -> None:
        """Free the integers and the plan that it keeps."""
        self._exact = self._trainer = None


def _parameters(nodes: Sequence[Node], device: torch.device, **options: bool) -> list[Parameters]:
    weighted = [node for node in nodes if isinstance(node.layer.op, ops.Weighted)]
    found = dict(zip(weighted, Folding(weighted, device, **options).parameters(), strict=True))
    return [found.get(node, Parameters()) for node in nodes]


class ModelsBySize:
    """The graphs that a module has built, since a layer's form can depend on its input's size. No copy keeps them."""

    def __init__(self) -> None:
        self._built: dict[Hashable, Any] = {}
        self._version: object = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ModelsBySize, ()

    def latest(self) -> list[Any]:
        """The one that was used last, if there is any."""
        return list(self._built.values())[-1:]

    def clear(self) -> None:
        self._built = {}

    def release(self) -> None:
        for built in self._built.values():
            built.release()

    def get(self, version: object, sizes: Hashable, build: Callable[[], Any]) -> Any:
        """`version` is all else that the graph follows from. What `build` returns has a method `release`."""
        if version != self._version:
            self._built, self._version = {}, version
        if sizes != next(reversed(self._built), None):
            self._built[sizes] = self._built.pop(sizes, None) or build()
            older = list(self._built)[:-_SIZES_IN_USE]
            if older:
                self._built[older[-1]].release()
            if len(self._built) > _MOST_SIZES:
                del self._built[older[0]]
        return self._built[sizes]
