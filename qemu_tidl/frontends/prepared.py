"""The module that `prepare` returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves, tree_map

from qemu_tidl.errors import TidlError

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
        self._instructions: list[Instruction] = []
        self._result: Any = None
        self.register_load_state_dict_post_hook(_forgive_shared_parameters)

    def install(self, instructions: list[Instruction], result: Any) -> None:
        """Slots count up from the arguments. Each is freed after its last use."""
        live = _slots(result)
        for instruction in reversed(instructions):
            used = _slots((instruction.args, instruction.kwargs))
            self._instructions.insert(0, replace(instruction, frees=tuple(used - live)))
            live |= used
        self._result = result

    def forward(self, *arguments: Any) -> Any:
        if len(arguments) != self.argument_count:
            raise TidlError(f"The model was prepared for {self.argument_count} inputs, and got {len(arguments)}.")
        slots = dict(enumerate(arguments))

        def read(value: Any) -> Any:
            return slots[value.index] if isinstance(value, Slot) else value

        for step in self._instructions:
            args, kwargs = map_aggregate((step.args, step.kwargs), read)  # type: Any, Any
            result = step.function(*args, **kwargs)
            if isinstance(step.result, Slot):
                slots[step.result.index] = result
            else:
                slots.update(zip((slot.index for slot in step.result), result, strict=True))
            for index in step.frees:
                del slots[index]
        return tree_map(read, self._result)


def _slots(template: Any) -> set[int]:
    return {leaf.index for leaf in tree_leaves(template) if isinstance(leaf, Slot)}


def _forgive_shared_parameters(module: nn.Module, keys: Any) -> None:
    """An added layer's parameters are the float model's too, which load under their own names."""
    added = tuple(
        f"{ADDED_LAYERS}.{name}"
        for name, _ in module.get_submodule(ADDED_LAYERS).named_parameters(remove_duplicate=False)
    )
    keys.missing_keys[:] = [key for key in keys.missing_keys if not key.endswith(added)]
