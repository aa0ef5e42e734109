"""Write the script for a trace in any mode, around the layers that the trace in `eval()` gave the device."""

import copy
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map

from qemu_tidl.engine.source import is_live
from qemu_tidl.frontends.from_torch.assembly import DROPOUTS
from qemu_tidl.frontends.from_torch.constants import blank, bound, on_a_copy
from qemu_tidl.frontends.from_torch.dependence import op_name
from qemu_tidl.frontends.from_torch.device_part import DevicePart, Entrance, Wired
from qemu_tidl.frontends.from_torch.matching import Catalog, Known, Match
from qemu_tidl.frontends.from_torch.script import Instruction, Routine, Script, Slot, with_frees
from qemu_tidl.frontends.from_torch.sketch import Passage
from qemu_tidl.frontends.from_torch.tracing import Traced, ancestors
from qemu_tidl.frontends.from_torch.views import View
from qemu_tidl.graph import ops
from qemu_tidl.nn.base import DeviceModule, Refusal
from qemu_tidl.nn.boundary import Input
from qemu_tidl.nn.recording import Provenance


@dataclass(frozen=True)
class Deployment:
    """What the device runs on frames of one size."""

    layers: list[Wired]
    outputs: list[int]
    catalog: Catalog
    provenance: Provenance


class _Emitter:
    """Turns nodes into the host's instructions."""

    def __init__(self, match: Match, slots: dict[fx.Node, Any]) -> None:
        self.match, self.traced, self.slots = match, match.traced, slots
        self.new_slots: Iterator[Slot] = map(Slot, count(len(slots)))
        self.instructions: list[Instruction] = []
        self._seen_writes = {write for writes in self.traced.aliases.seen.values() for write in writes}

    def emit(self, nodes: Collection[fx.Node], like: Callable[[fx.Node], fx.Node]) -> None:
        """`like` gives a tensor with as many frames as one of the device's that is only measured."""
        for node in self.traced.nodes:
            if node in nodes and node not in self.slots:
                call, operands = bound(self.traced, node), dict[fx.Node, Any]()
                for x in node.all_input_nodes:
                    value = self.traced.values[x]
                    operands[x] = self.slots.get(x) or self._add(
                        blank, (self.slots[like(x)], value.shape[1:], value.dtype)
                    )
                args, kwargs = fx.map_arg((call.args, call.kwargs), operands.__getitem__)  # type: Any, Any
                self.slots[node] = self._add(self._function(node, call.function), args, kwargs)

    def shown(self, stored: Slot, view: View | None) -> Slot:
        return self._add(view.shown, (stored,)) if view else stored

    def _add(self, function: Callable[..., Any], args: Any, kwargs: Any = None) -> Slot:
        self.instructions.append(Instruction(function, args, dict(kwargs or {}), result := next(self.new_slots)))
        return result

    def _function(self, node: fx.Node, function: Callable[..., Any]) -> Callable[..., Any]:
        traced, owner = self.traced, self.traced.owner(node)[1]
        if op_name(node) == "batch_norm" and isinstance(owner, _BatchNorm) and owner.running_mean is not None:
            function = partial(_normalized, owner, not self.match.on_device(node))
        if node in traced.aliases.writes and node not in self._seen_writes and node not in traced.effects:
            function = partial(on_a_copy, function)
        return partial(_without_gradients, function) if node in traced.without_gradients else function


class Scripting:
    """Without `effects`, the script calls no hook and sets nothing."""

    def __init__(self, deployment: Deployment, traced: Traced, effects: bool) -> None:
        self.deployment, self.traced, self.match = deployment, traced, Match(deployment.catalog, traced)
        self._roots = [traced.result, *(traced.effects if effects else ())]
        self._numbers = count(1 + max(number for layer in deployment.layers for number in layer.outputs))
        self._feeds: dict[int, fx.Node] = {}
        """For each entrance, the host's tensor."""
        self._entrance_of: dict[fx.Node, fx.Node] = {}
        self._detours: dict[fx.Node, Wired] = {}
        self._detour_views: dict[fx.Node, View | None] = {}
        self._rerouted: dict[tuple[int, int], fx.Node] = {}
        """By a layer's index and the tensor that it reads in `eval()`: the detour that it reads here."""
        self._refuse_lost_layers()
        for node in filter(self.match.on_device, traced.nodes):
            self._connect(node)

    def script(self) -> Script:
        traced, feeds = self.traced, self._feeds
        needed = ancestors([*self._roots, *feeds.values()], self._inputs)
        exits = [node for node in traced.nodes if node in needed and self._exit(node) is not None]
        late = set(exits)
        for node in traced.nodes:
            if node in needed and (late.intersection(self._inputs(node)) or node is traced.result):
                late.add(node)
        emitter = _Emitter(self.match, {node: Slot(index) for index, node in enumerate(traced.arguments)})
        emitter.emit(needed - late, self._entrance_of.__getitem__)
        first, leaving = len(emitter.instructions), {}  # type: int, dict[int, Slot]
        layers, renamed = self._layers()
        for node in exits:
            numbers = tree_map(lambda number: renamed.get(number, number), self._exit(node))
            emitter.slots[node] = tree_map(lambda number: leaving.setdefault(number, next(emitter.new_slots)), numbers)
        entrances = [
            Entrance(
                module, number, traced.arguments.index(feeds[number]) if feeds[number] in traced.arguments else None
            )
            for module, _, (number, *_) in self.deployment.layers
            if isinstance(module, Input)
        ]
        part = DevicePart(entrances, layers, [renamed.get(x, x) for x in self.deployment.outputs], list(leaving))
        entering = tuple(emitter.slots[feeds[entrance.number]] for entrance in entrances)
        emitter.instructions.append(Instruction(part, entering, {}, tuple(leaving.values())))
        for node in exits:
            emitter.slots[node] = tree_map(emitter.shown, emitter.slots[node], self._views(node))
        emitter.emit(late, self._entrance_of.__getitem__)
        instructions = with_frees(emitter.instructions, result := emitter.slots[traced.result])
        return Script(instructions[:first], instructions[first], instructions[first + 1 :], result)

    def _exit(self, node: fx.Node) -> Any:
        """The device's tensors with the node's value. The host computes again what a merged layer does not show."""
        if node in self._detours:
            return self._detours[node].outputs[0]
        return self.match.twins[node].data_ids if self.match.on_device(node) else None

    def _views(self, node: fx.Node) -> Any:
        return self._detour_views[node] if node in self._detours else self.match.twins[node].views

    def _inputs(self, node: fx.Node) -> list[fx.Node]:
        if self._exit(node) is not None or node in self.traced.arguments:
            return []
        read = self.traced.read_by(node)
        return [*read, *(self._entrance_of.get(x, x) for x in node.all_input_nodes if x not in read)]

    # The device's layers in this mode.

    def _connect(self, node: fx.Node) -> None:
        match = self.match
        for x, known in match.stand_ins[node].items():
            if known.entrance is not None and x in self.traced.read_by(node):
                if self._feeds.setdefault(known.entrance, x) is not x:
                    raise self._refusal(x, "only some of the device's layers read it, and others the plain input")
                self._entrance_of.setdefault(node, x)
            elif known.on_device and match.twins.get(x) is not known:
                origin = self._add_detour(x, known)
                self._entrance_of.setdefault(node, self._entrance_of[origin])
                self._rerouted |= {(index, known.data_ids): x for index in match.twins[node].layers}
            elif x in self._entrance_of:
                self._entrance_of.setdefault(node, self._entrance_of[x])

    def _add_detour(self, end: fx.Node, known: Known) -> fx.Node:
        """Returns where it starts."""
        traced, match = self.traced, self.match

        def inputs(node: fx.Node) -> list[fx.Node]:
            read = [] if match.on_device(node) else traced.read_by(node)
            measured = [] if match.on_device(node) else node.all_input_nodes
            return [*read, *(x for x in measured if not (match.on_device(x) or x in traced.arguments))]

        nodes = ancestors([end], inputs)
        starts = [x for x in traced.nodes if x in nodes and (match.on_device(x) or x in traced.arguments)]
        if any(match.twins[x] is not known for x in starts):
            raise self._refusal(end, "it mixes several of the device's tensors, and the device reads the result")
        if known.data_ids is None:
            raise self._refusal(end, "it lies between steps that the device runs as one layer")
        if end not in self._detours:
            emitter = _Emitter(match, {starts[0]: Slot(0)})
            emitter.slots |= dict.fromkeys(starts, Slot(0))
            emitter.emit(nodes, lambda _: starts[0])
            routine = Routine(with_frees(emitter.instructions, emitter.slots[end]), emitter.slots[end])
            view = self._detour_views[end] = known.views
            detour = ops.Detour(routine, traced.values[end].dim())
            if view:
                detour = ops.Detour(partial(_in_view, view, routine), len(view.stored))
            module = Passage(detour, traced.name(end)).train()
            self._detours[end] = Wired(module, (known.data_ids,), (next(self._numbers),))
        return starts[0]

    def _layers(self) -> tuple[list[Wired], dict[int, int]]:
        """With the new number of each tensor that gets no gradient."""
        twins, layers, renamed = self.match.twins, [], {}  # type: dict[fx.Node, Known], list[Wired], dict[int, int]
        active = {i for x in twins if op_name(x) in DROPOUTS and x.kwargs.get("training") for i in twins[x].layers}
        with_gradients = {i for x in twins if x not in self.traced.without_gradients for i in twins[x].layers}
        detached = {i for x in twins for i in twins[x].layers} - with_gradients
        for index, (module, inputs, outputs) in enumerate(self.deployment.layers):
            if isinstance(module, DeviceModule):
                detours = [self._rerouted.get((index, number)) for number in inputs]
                pairs = zip(inputs, detours, strict=True)
                reads = tuple(renamed.get(x, x) if end is None else self._detours[end].outputs[0] for x, end in pairs)
                layers.append(Wired(_in_training(module) if index in active else module, reads, outputs))
            for number in outputs:
                if index in detached:
                    renamed[number] = next(self._numbers)
                    layers.append(Wired(Passage(ops.Detach(), f"{module.name}.detach"), (number,), (renamed[number],)))
                own = (detour for detour in self._detours.values() if detour.inputs == (number,))
                layers += [detour._replace(inputs=(renamed.get(number, number),)) for detour in own]
        read = {number for layer in layers for number in layer.inputs}
        if lost := [end for end, detour in self._detours.items() if detour.outputs[0] not in read]:
            raise self._refusal(lost[0], "it lies between steps that the device runs as one layer")
        return layers, renamed

    def _refuse_lost_layers(self) -> None:
        """A layer with weights that the device runs in `eval()` must not run in float here."""
        traced, match, catalog = self.traced, self.match, self.deployment.catalog
        lost = {path for known, path in catalog.owners.items() if known not in set(match.twins.values())}
        for node in traced.nodes:
            path = traced.owner(node)[0]
            held = [x for x in lost if f"{x}.".startswith(f"{path}.")] if node in traced.untraced else lost & {path}
            if traced.work[node].layers and node not in match.twins and held:
                if node in traced.untraced:
                    raise traced.untraced[node]
                behind = ancestors([node], lambda x: () if x in match.twins else traced.read_by(x))
                cause = next(
                    x
                    for x in traced.nodes
                    if x in behind and x not in match.twins and isinstance(traced.values[x], Tensor)
                )
                raise self._refusal(cause, f"layer '{traced.name(node)}' then reads other values than on the device")
        if unfed := [
            x for x in catalog.entrances if not any(x in given.values() for given in match.stand_ins.values())
        ]:
            raise self._refusal(traced.result, f"{len(unfed)} of the device's inputs are not read")

    def _refusal(self, node: fx.Node, problem: str) -> Refusal:
        line = self.traced.lines[node]
        return Refusal(
            self.traced.name(node),
            f"train() differs from eval() here{f', at {line},' if line else ''} and {problem}",
            "Set its dropout to 0"
            if "attention" in op_name(node)
            else "Make that code the same in both modes, or keep its module in eval()",
        )


def _in_view(view: View, routine: Routine, stored: Tensor) -> Tensor:
    return view.put_back(routine(view.shown(stored)))


def _in_training(module: nn.Module) -> nn.Module:
    twin = copy.copy(module)
    twin.training = True
    return twin


def _normalized(norm: _BatchNorm, tracks: bool, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """BatchNorms are traced in `eval()`, and follow their mode here. One that the device has too must not track."""
    if not is_live(norm):
        return F.batch_norm(x, *args, **kwargs)
    if not tracks:
        return F.batch_norm(x, None, None, norm.weight, norm.bias, True, 0.0, norm.eps)
    return nn.SyncBatchNorm.forward(norm, x) if isinstance(norm, nn.SyncBatchNorm) else _BatchNorm.forward(norm, x)


def _without_gradients(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        return function(*args, **kwargs)
