"""What a prepared model runs for one trace: the host's code, around the device's layers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from qemu_tidl.frontends.from_torch.device_part import DevicePart
from qemu_tidl.graph.liveness import last_uses
from qemu_tidl.nn.recording import Provenance, Recording


@dataclass(frozen=True)
class Slot:
    index: int


@dataclass(frozen=True)
class Instruction:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Slot | tuple[Slot, ...]
    frees: tuple[int, ...] = ()


def with_frees(instructions: Sequence[Instruction], result: Slot) -> list[Instruction]:
    """Each slot is freed after its last use."""
    frees = last_uses([_slots((each.args, each.kwargs)) for each in instructions], [result.index])
    return [replace(each, frees=tuple(done)) for each, done in zip(instructions, frees, strict=True)]


@dataclass(frozen=True, eq=False)
class Routine:
    """The host's code alone. Its arguments fill the first slots."""

    instructions: Sequence[Instruction]
    result: Slot

    def __call__(self, *arguments: Any) -> Any:
        return _run(self.instructions, dict(enumerate(arguments)))[self.result.index]


@dataclass(frozen=True, eq=False)
class Script:
    before: Sequence[Instruction]
    device: Instruction
    after: Sequence[Instruction]
    result: Slot

    @property
    def part(self) -> DevicePart:
        assert isinstance(self.device.function, DevicePart)
        return self.device.function

    def __call__(self, arguments: Sequence[Any]) -> Any:
        slots = _run(self.before, dict(enumerate(arguments)))
        return self._finish(slots, self.device.function(*[slots[slot.index] for slot in self.device.args]))

    def record(self, arguments: Sequence[Tensor], provenance: Provenance) -> Recording:
        slots, part = _run(self.before, dict(enumerate(arguments))), self.part
        graph, tensors, results = part.in_float([slots[slot.index] for slot in self.device.args])
        result = self._finish(slots, results)
        ids = {number: graph.numbers.get(symbol.data_id) for number, symbol in graph.symbols.items()}
        entered = {x.argument: i for x in part.entrances if x.argument is not None and (i := ids[x.number]) is not None}
        exits = {id(real): ids[number] for real, number in zip(results, part.exits, strict=True)}
        leaves = ((index, exits.get(id(leaf))) for index, leaf in enumerate(tree_leaves(result)))
        returned = {index: i for index, i in leaves if i is not None and i in graph.deployed.graph.outputs}
        feeds = {ids[x.number]: slot for x, slot in zip(part.entrances, self.device.args, strict=True)}
        front = partial(self._front, [feeds[data_id] for data_id in graph.deployed.graph.inputs])
        return Recording(graph.deployed, tensors, result, entered, returned, provenance=provenance, front=front)

    def _front(self, entering: Sequence[Slot], arguments: Sequence[Tensor]) -> list[Tensor]:
        slots = _run(self.before, dict(enumerate(arguments)))
        return [slots[slot.index] for slot in entering]

    def _finish(self, slots: dict[int, Any], results: Sequence[Tensor]) -> Any:
        _store(self.device, results, slots)
        return _run(self.after, slots)[self.result.index]


def _run(instructions: Iterable[Instruction], slots: dict[int, Any]) -> dict[int, Any]:
    for instruction in instructions:
        args, kwargs = map_aggregate((instruction.args, instruction.kwargs), partial(_read, slots))  # type: Any, Any
        _store(instruction, instruction.function(*args, **kwargs), slots)
    return slots


def _read(slots: dict[int, Any], value: Any) -> Any:
    return slots[value.index] if isinstance(value, Slot) else value


def _store(instruction: Instruction, result: Any, slots: dict[int, Any]) -> None:
    if isinstance(instruction.result, Slot):
        slots[instruction.result.index] = result
    else:
        slots.update(zip([slot.index for slot in instruction.result], result, strict=True))
    for index in instruction.frees:
        del slots[index]


def _slots(template: Any) -> set[int]:
    found: list[Any] = []
    map_aggregate(template, found.append)
    return {leaf.index for leaf in found if isinstance(leaf, Slot)}
