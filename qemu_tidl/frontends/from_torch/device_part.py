"""The layers of a prepared model that run on the device, and the graph that they make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qemu_tidl.engine.deployed import deployed, needed
from qemu_tidl.engine.device_model import DeviceModel, ModelsBySize
from qemu_tidl.engine.fixed_tensor import REAL, FixedTensor
from qemu_tidl.engine.gains import tensor_gains
from qemu_tidl.engine.node import Builder, Symbol
from qemu_tidl.engine.training.layers import run_layers
from qemu_tidl.engine.training.trainer import Step, Trainer
from qemu_tidl.engine.uncompiled import uncompiled
from qemu_tidl.nn.boundary import Input, leave
from qemu_tidl.nn.tape import Tape, active_tape


class Wired(NamedTuple):
    """A module, with the numbers of the tensors that it reads and writes."""

    module: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Entrance(NamedTuple):
    module: Input
    number: int
    argument: int | None
    """Which of the model's arguments it reads, unless it reads what the host made of them."""


@dataclass(frozen=True)
class StoredGraph:
    running: DeviceModel
    """As the modules have built it, with what only training runs. Its outputs are the exits, then the device's."""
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


class DevicePart:
    """From a real tensor per entrance to one per exit. An exit need not be one of the device's `outputs`."""

    def __init__(
        self, entrances: Sequence[Entrance], layers: Sequence[Wired], outputs: Sequence[int], exits: Sequence[int]
    ) -> None:
        self.entrances, self.exits, self._layers, self._outputs = entrances, exits, layers, outputs
        self.graphs = ModelsBySize()

    def __call__(self, *reals: Tensor) -> list[Tensor]:
        begun = self._begin(reals, torch.compiler.is_compiling())
        return self._train(begun) if isinstance(begun, _Begun) else begun

    @uncompiled
    def _begin(self, reals: Sequence[Tensor], compiled: bool) -> _Begun | list[Tensor]:
        """A training step that is ready to run, or else the results."""
        if tape := active_tape.get():
            return self._on_tape(tape, reals)
        graph, inputs = self._graph_for(reals)
        if trainer := graph.running.trainer(inputs, compiled):
            return _Begun(trainer.begin(inputs), trainer, graph, inputs)
        return self._results(graph, graph.running.run_exactly(inputs))

    def _train(self, begun: _Begun) -> list[Tensor]:
        """The one function that `torch.compile` finds work in."""
        return self._end(begun, *run_layers(begun.step.work))

    @uncompiled
    def _end(self, begun: _Begun, outputs: list[Tensor], extremes: list[Tensor]) -> list[Tensor]:
        results = begun.trainer.end(begun.step, outputs, extremes)
        return self._results(begun.graph, begun.graph.running.outputs(begun.inputs, results))

    def _results(self, graph: StoredGraph, outputs: Sequence[FixedTensor]) -> list[Tensor]:
        """An inner tensor is brought back to the float model's units."""
        results, running, gains = [], graph.running, None
        for data_id, x in zip(running.graph.outputs[: len(self.exits)], outputs, strict=False):
            results.append(x.real())
            if graph.numbers.get(data_id) not in graph.deployed.graph.outputs and not x.is_index:
                gains = gains or tensor_gains(running.target, running.graph, running.nodes)
                gain = 1.0 if (own := gains[data_id]) is None else own.view(-1, *[1] * (x.rank - 2))
                results[-1] = results[-1] * (x.format.drift / x.format.unit / gain)
        return results

    def in_float(self, reals: Sequence[Tensor]) -> tuple[StoredGraph, dict[int, FixedTensor], list[Tensor]]:
        """With every tensor of the deployed graph, and the results."""
        graph, running = self._graph_for(reals)
        model, inputs = graph.deployed, {graph.numbers[data_id]: x for data_id, x in running.items()}
        values = model.in_float({data_id: x.values for data_id, x in inputs.items()})
        tensors = {data_id: model.tensor(data_id, x, REAL, inputs) for data_id, x in values.items()}
        return graph, tensors, [self._real(graph, tensors, number) for number in self.exits]

    def _on_tape(self, tape: Tape, reals: Sequence[Tensor]) -> list[Tensor]:
        """As a part of a larger model."""
        graph, running = self._graph_for(reals)
        tensors = tape.run(graph.deployed, {graph.numbers[data_id]: x for data_id, x in running.items()})
        for entrance, real in zip(self.entrances, reals, strict=True):
            if graph.symbols[entrance.number].data_id in running:
                tape.entries[tensors[self._deployed_id(graph, entrance.number)].data_id] = real
        left = {data_id: leave(tensors[data_id]) for data_id in graph.deployed.graph.outputs}
        results = (self._real(graph, tensors, number) for number in self.exits)
        return [left.get(self._deployed_id(graph, number), x) for number, x in zip(self.exits, results, strict=True)]

    def _real(self, graph: StoredGraph, tensors: Mapping[int, FixedTensor], number: int) -> Tensor:
        real, sizes = tensors[self._deployed_id(graph, number)].real(), graph.symbols[number].sizes
        return real if real.shape[1:] == sizes else real.view(-1, *sizes)

    def _deployed_id(self, graph: StoredGraph, number: int) -> int:
        return graph.numbers[graph.symbols[number].data_id]

    def _graph_for(self, reals: Sequence[Tensor]) -> tuple[StoredGraph, dict[int, FixedTensor]]:
        """With the inputs that it needs, by its running data ids."""
        inputs = [entrance.module.unquantized(real) for entrance, real in zip(self.entrances, reals, strict=True)]
        version = [layer.module.version for layer in self._layers], [x.target for x in inputs]
        graph = self.graphs.get(version, tuple((x.frame_shape, x.rank) for x in inputs), lambda: self._build(inputs))
        ids = (graph.symbols[entrance.number].data_id for entrance in self.entrances)
        return graph, {data_id: x for data_id, x in zip(ids, inputs, strict=True) if data_id in graph.numbers}

    def _build(self, inputs: Sequence[FixedTensor]) -> StoredGraph:
        builder = Builder(target := inputs[0].target)
        symbols = {
            entrance.number: builder.enter(x.frame_shape, x.rank, entrance.module.name, entrance.module)
            for entrance, x in zip(self.entrances, inputs, strict=True)
        }
        for module, reads, writes in self._layers:
            result = module.expand(*(symbols[number] for number in reads))
            symbols.update(zip(writes, result if type(result) is tuple else (result,), strict=True))
        outputs, exits = ([symbols[number].data_id for number in numbers] for numbers in (self._outputs, self.exits))
        order = {symbols[x.number].data_id: x.argument for x in self.entrances if x.argument is not None}
        final = deployed(builder.nodes, outputs, order, {})
        model = DeviceModel(target, final.nodes, final.outputs).placed()
        placements = {origin: node.placement for origin, node in zip(final.origins, model.nodes, strict=True)}
        # The layers that only `eval()` reads run in training too, so that their ranges keep up.
        leaving = exits + [data_id for data_id in outputs if data_id not in exits]
        running = [replace(node, placement=placements.get(node)) for node in needed(builder.nodes, leaving)]
        return StoredGraph(DeviceModel(target, running, leaving, outputs), model, final.numbers, symbols)
