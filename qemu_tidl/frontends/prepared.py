"""The module that `prepare` returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves, tree_map

from qemu_tidl.errors import TidlError
from qemu_tidl.graph.liveness import last_uses
from qemu_tidl.graph.ops import shape_text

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
        self._instructions: list[Instruction] = []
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

    def install(self, instructions: list[Instruction], result: Any) -> None:
        """Slots count up from the arguments. Each is freed after its last use."""
        frees = last_uses([_slots((step.args, step.kwargs)) for step in instructions], _slots(result))
        self._instructions = [replace(step, frees=tuple(done)) for step, done in zip(instructions, frees, strict=True)]
        self._result = result

    def forward(self, *arguments: Any) -> Any:
        if len(arguments) != self.argument_count:
            raise TidlError(f"The model was prepared for {self.argument_count} inputs, and got {len(arguments)}.")
        if self.fixed_sizes and self.fixed_sizes != (sizes := [argument.shape[1:] for argument in arguments]):
            wanted, got = (" and ".join(map(shape_text, shapes)) for shapes in (self.fixed_sizes, sizes))
            raise TidlError(
                f"The model's code computes with its input's size, so it is fixed to the example's {wanted}; "
                f"got {got}. Prepare the float model at that size too, and load this one's state_dict into it."
            )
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
