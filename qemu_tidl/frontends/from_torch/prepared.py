"""The module that `prepare` returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves, tree_map

from qemu_tidl.errors import TidlError
from qemu_tidl.graph.liveness import last_uses
from qemu_tidl.graph.ops import shape_text
from qemu_tidl.nn.recording import Recording

ADDED_LAYERS = "tidl"
"""The child that holds the layers which replace no module, such as the sum of a residual block."""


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


class Prepared(nn.Module):
    """The float model's modules under their own names, run in the device's order.

    Convolutions and linear layers are replaced by their `qt.nn` forms, which share their parameters. A
    BatchNorm stays where it was, and the layer that it merged into uses it from there. So the float model's
    checkpoints load, and `named_parameters` is unchanged.
    """

    def __init__(self, model: nn.Module, argument_count: int) -> None:
        super().__init__()
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({k: v for k, v in vars(model).items() if k in shared or not k.startswith("_")})
        vars(self).pop("forward", None)
        self.add_module(ADDED_LAYERS, nn.ModuleDict())
        self.argument_count = argument_count
        self.fixed_sizes: list[torch.Size] | None = None
        """The example's sizes, if the model's code turned them into plain numbers."""
        self._with_own_train = () if type(model).train is nn.Module.train else (model,)
        self._before: list[Instruction] = []
        self._after: list[Instruction] = []
        self._result: Any = None
        self.register_load_state_dict_post_hook(_forgive_shared_parameters)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for model in self._with_own_train:  # such as one that keeps its BatchNorms in `eval()`
            model.train(mode)
        return self

    def __getitem__(self, index: int) -> nn.Module:
        """A prepared `Sequential` keeps its positions."""
        return [child for name, child in self.named_children() if name != ADDED_LAYERS][index]

    def adopt(self, name: str, layer: nn.Module) -> None:
        """Register a device layer, in the place of the torch module that it stands for if there is one."""
        modules = dict(self.named_modules())
        if any(layer is present for present in modules.values()):
            return
        weight = getattr(layer, "weight", None)
        for path, old in modules.items():
            if path and type(old).__module__.startswith("torch.nn.") and not hasattr(old, "running_mean"):
                shares_weight = weight is not None and getattr(old, "weight", None) is weight
                if shares_weight or (path == name and not old.state_dict() and not list(old.children())):
                    self.set_submodule(path, layer)
                    return
        added = self.get_submodule(ADDED_LAYERS)
        key = "".join(letter if letter.isalnum() else "_" for letter in name)
        while hasattr(added, key):
            key += "_"
        added.add_module(key, layer)

    def install(self, before: list[Instruction], device: Instruction, after: list[Instruction], result: Any) -> None:
        """The host's code around a `DevicePart`. Slots count up from the arguments, and are freed after use."""
        instructions = [*before, device, *after]
        frees = last_uses([_slots((each.args, each.kwargs)) for each in instructions], _slots(result))
        instructions = [replace(each, frees=tuple(done)) for each, done in zip(instructions, frees, strict=True)]
        self._before, (self._device, *self._after) = instructions[: len(before)], instructions[len(before) :]
        self._result = result

    def forward(self, *arguments: Any) -> Any:
        slots = self._run_before(arguments)
        return self._run_after(slots, self._device.function(*[slots[slot.index] for slot in self._device.args]))

    def own_recording(self, arguments: Sequence[Tensor]) -> Recording | None:
        """From the stored graph. None if hooks must see the modules run."""
        part: Any = self._device.function
        if part.is_watched:
            return None
        slots = self._run_before(arguments)
        graph, tensors, results = part.in_float([slots[slot.index] for slot in self._device.args])
        result = self._run_after(slots, results)
        ids = {number: graph.numbers.get(symbol.data_id) for number, symbol in graph.symbols.items()}
        entered = {x.argument: ids[x.number] for x in part.entrances if None not in (x.argument, ids[x.number])}
        exits = {id(real): ids[number] for real, number in zip(results, part.exits, strict=False)}
        returned = {index: exits[id(leaf)] for index, leaf in enumerate(tree_leaves(result)) if id(leaf) in exits}
        return Recording(graph.deployed, tensors, result, entered, returned)

    def _run_before(self, arguments: Sequence[Any]) -> dict[int, Any]:
        if len(arguments) != self.argument_count:
            raise TidlError(f"The model was prepared for {self.argument_count} inputs, and got {len(arguments)}.")
        if self.fixed_sizes and self.fixed_sizes != (sizes := [argument.shape[1:] for argument in arguments]):
            wanted, got = (" and ".join(map(shape_text, shapes)) for shapes in (self.fixed_sizes, sizes))
            raise TidlError(
                f"The model's code computes with its input's size, so it is fixed to the example's {wanted}; "
                f"got {got}. Prepare the float model at that size too, and load this one's state_dict into it."
            )
        return _run(self._before, dict(enumerate(arguments)))

    def _run_after(self, slots: dict[int, Any], results: Sequence[Tensor]) -> Any:
        _store(self._device, results, slots)
        return tree_map(partial(_read, _run(self._after, slots)), self._result)


def _run(instructions: Sequence[Instruction], slots: dict[int, Any]) -> dict[int, Any]:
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
    return {leaf.index for leaf in tree_leaves(template) if isinstance(leaf, Slot)}


def _forgive_shared_parameters(module: nn.Module, keys: Any) -> None:
    """An added layer's parameters are the float model's too, which load under their own names."""
    added = tuple(
        f"{ADDED_LAYERS}.{name}"
        for name, _ in module.get_submodule(ADDED_LAYERS).named_parameters(remove_duplicate=False)
    )
    keys.missing_keys[:] = [key for key in keys.missing_keys if not key.endswith(added)]
