"""The layers of a prepared model that run on the device, and the graph that they make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from qemu_tidl.engine.deployed import deployed, needed
from qemu_tidl.engine.device_model import DeviceModel, ModelsBySize
from qemu_tidl.engine.fixed_tensor import REAL, FixedTensor
from qemu_tidl.engine.node import Builder, Symbol
from qemu_tidl.engine.training.layers import run_layers
from qemu_tidl.engine.training.trainer import Step, Trainer
from qemu_tidl.engine.uncompiled import uncompiled
from qemu_tidl.nn.base import DeviceModule
from qemu_tidl.nn.boundary import Input, leave
from qemu_tidl.nn.tape import active_tape


class Wired(NamedTuple):
    """A module, with the numbers of the tensors that it reads and writes."""

    module: DeviceModule
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Entrance(NamedTuple):
    module: Input
    number: int
    argument: int | None
    """Which of the model's arguments it reads, unless it reads what the host made of them."""


@dataclass(frozen=True)
class StoredGraph:
    """For inputs of one size."""

    running: DeviceModel
    """As the modules have built it, with what only training runs."""
    deployed: DeviceModel
    """As the device gets it."""
    numbers: Mapping[int, int]
    """From the first one's data ids to the second's."""
    symbols: Mapping[int, Symbol]
    """By the modules' tensor numbers."""

    def release(self) -> None:
        self.running.release()
        self.deployed.release()


@dataclass(frozen=True)
class _Begun:
    step: Step
    trainer: Trainer
    graph: StoredGraph
    inputs: dict[int, FixedTensor]
    reals: Sequence[Tensor]


class DevicePart:
    """From a real tensor per entrance to one per exit, then zeros in the size of each that is only measured."""

    def __init__(
        self, entrances: Sequence[Entrance], layers: Sequence[Wired], exits: Sequence[int], measured: Sequence[int]
    ) -> None:
        self.entrances, self.exits, self._layers, self._measured = entrances, exits, layers, measured
        self._graphs = ModelsBySize()

    def __call__(self, *reals: Tensor) -> list[Tensor]:
        begun = self._begin(reals, torch.compiler.is_compiling())
        return self._train(begun) if isinstance(begun, _Begun) else begun

    @uncompiled
    def _begin(self, reals: Sequence[Tensor], compiled: bool) -> _Begun | list[Tensor]:
        """A training step that is ready to run, or else the results."""
        graph, inputs = self.graph_for(reals)
        if active_tape.get() or self.is_watched:
            return self._with_sizes(graph, reals, self._call_modules(graph, reals))
        if trainer := graph.running.trainer(inputs, compiled):
            return _Begun(trainer.begin(inputs), trainer, graph, inputs, reals)
        return self._results(graph, reals, graph.running.run_exactly(inputs))

    def _train(self, begun: _Begun) -> list[Tensor]:
        """The one function that `torch.compile` finds work in."""
        return self._end(begun, *run_layers(begun.step.work))

    @uncompiled
    def _end(self, begun: _Begun, outputs: list[Tensor], extremes: list[Tensor]) -> list[Tensor]:
        results = begun.trainer.end(begun.step, outputs, extremes)
        return self._results(begun.graph, begun.reals, begun.graph.running.outputs(begun.inputs, results))

    def in_float(self, reals: Sequence[Tensor]) -> tuple[StoredGraph, dict[int, FixedTensor], list[Tensor]]:
        """With every tensor of the deployed graph, and the results."""
        graph, running = self.graph_for(reals)
        model, inputs = graph.deployed, {graph.numbers[data_id]: x for data_id, x in running.items()}
        values = model.in_float({data_id: x.values for data_id, x in inputs.items()})
        tensors = {data_id: model.tensor(data_id, x, REAL, inputs) for data_id, x in values.items()}
        return (
            graph,
            tensors,
            self._results(graph, reals, [tensors[graph.numbers[i]] for i in graph.running.graph.outputs]),
        )

    @property
    def is_watched(self) -> bool:
        """Whether the user's code runs with some module, which must then be called."""
        return bool(_global_forward_hooks or _global_forward_pre_hooks) or any(
            _is_watched(x.module) for x in self._layers
        )

    def graph_for(self, reals: Sequence[Tensor]) -> tuple[StoredGraph, dict[int, FixedTensor]]:
        """With the inputs that it needs, by its running data ids."""
        inputs = [entrance.module.unquantized(real) for entrance, real in zip(self.entrances, reals, strict=True)]
        version = sum(layer.module.revision for layer in self._layers), [x.target for x in inputs]
        graph = self._graphs.get(version, tuple((x.frame_shape, x.rank) for x in inputs), lambda: self._build(inputs))
        ids = (graph.symbols[entrance.number].data_id for entrance in self.entrances)
        return graph, {data_id: x for data_id, x in zip(ids, inputs, strict=True) if data_id in graph.numbers}

    def _build(self, inputs: Sequence[FixedTensor]) -> StoredGraph:
        builder = Builder(target := inputs[0].target)
        symbols = {
            entrance.number: builder.enter(x.frame_shape, x.rank, entrance.module.name, entrance.module)
            for entrance, x in zip(self.entrances, inputs, strict=True)
        }
        self._through_layers(symbols, lambda module, operands: module.expand(*operands))
        outputs = [symbols[number].data_id for number in self.exits]
        order = {symbols[x.number].data_id: x.argument for x in self.entrances if x.argument is not None}
        final = deployed(builder.nodes, outputs, order, {})
        model = DeviceModel(target, final.nodes, final.outputs).placed()
        placements = {origin: node.placement for origin, node in zip(final.origins, model.nodes, strict=True)}
        running = [replace(node, placement=placements.get(node)) for node in needed(builder.nodes, outputs)]
        return StoredGraph(DeviceModel(target, running, outputs), model, final.numbers, symbols)

    def _through_layers(self, tensors: dict[int, Any], call: Any, only: Any = None) -> None:
        for module, inputs, outputs in self._layers:
            if only is None or only(outputs):
                result = call(module, [tensors[number] for number in inputs])
                tensors.update(zip(outputs, result if type(result) is tuple else (result,), strict=True))

    def _call_modules(self, graph: StoredGraph, reals: Sequence[Tensor]) -> list[Tensor]:
        """One by one, as drop-ins run."""
        shapes = graph.running.graph.shapes
        for node in graph.running.nodes:
            if node.layer.op.has_range and node.state.placement != node.placement:
                node.state.placement = node.placement
        tensors = {
            entrance.number: entrance.module.enter(real)
            for entrance, real in zip(self.entrances, reals, strict=True)
            if graph.symbols[entrance.number].data_id in shapes
        }
        self._through_layers(
            tensors,
            lambda module, operands: module(*operands),
            lambda outputs: graph.symbols[outputs[0]].data_id in shapes,
        )
        return [leave(tensors[number]) for number in self.exits]

    def _results(self, graph: StoredGraph, reals: Sequence[Tensor], outputs: Sequence[FixedTensor]) -> list[Tensor]:
        return self._with_sizes(graph, reals, [x.real() for x in outputs])

    def _with_sizes(self, graph: StoredGraph, reals: Sequence[Tensor], results: list[Tensor]) -> list[Tensor]:
        sizes = [(len(reals[0]), *graph.symbols[number].sizes) for number in self._measured]
        return results + [torch.zeros((), device=reals[0].device).expand(size) for size in sizes]


def _is_watched(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
