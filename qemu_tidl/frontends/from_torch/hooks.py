"""The hooks on a prepared model's modules. Those modules are traced and not called, so their hooks are called here."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_leaves

from qemu_tidl.errors import TidlError
from qemu_tidl.frontends.from_torch.assumptions import Place

_FORWARD = ("_forward_pre_hooks", "_forward_hooks")
_BACKWARD = ("_backward_pre_hooks", "_backward_hooks")
TABLES = {name for name in vars(nn.Module()) if "forward" in name or "backward" in name}
"""The attributes in which torch keeps what it calls around a module."""


@dataclass(frozen=True)
class PartGuard:
    """A pre-hook for a layer that the device runs. Called on its own, it would silently compute in float."""

    name: str

    def __call__(self, *_: Any) -> None:
        raise TidlError(f"Layer '{self.name}' belongs to a prepared model. Call that model, not its parts.")


def hook_ids(model: nn.Module) -> set[int]:
    return {key for module in model.modules() for name in _FORWARD for key in getattr(module, name)}


def places(module: nn.Module) -> list[Place]:
    return [(vars(module), name) for name in (*_FORWARD, *_BACKWARD)]


GLOBAL_PLACES: list[Place] = [(vars(torch_module), f"_global{name}") for name in _FORWARD]


def makes_weight(hook: Any) -> bool:
    """As those of torch's pruning and `weight_norm` do."""
    return type(hook).__module__.startswith("torch.nn.utils.")


@contextmanager
def only_traced_hooks(model: nn.Module, traced: Collection[int]) -> Iterator[None]:
    """Takes all others away for a while."""
    every = [*GLOBAL_PLACES, *(place for module in model.modules() for place in places(module))]
    earlier = [(hooks, dict(hooks)) for table, name in every if (hooks := table[name])]
    for hooks, own in earlier:
        for key, hook in own.items():
            if key not in traced and not makes_weight(hook):
                del hooks[key]
    try:
        yield
    finally:
        for hooks, own in earlier:
            hooks.clear()
            hooks.update(own)


class Watchers:
    """The hooks of one module that are no part of the graph. They see real tensors, and may not change them."""

    def __init__(self, path: str, module: nn.Module, traced: Collection[int]) -> None:
        self.path, self.module = path, module
        self.before, self.after = (self._calls(name, traced) for name in _FORWARD)
        self.has_backward_hooks = any(getattr(module, name) for name in _BACKWARD)

    def _calls(self, table: str, traced: Collection[int]) -> list[tuple[Any, bool]]:
        """Each hook, and whether it takes the keywords."""
        hooks = {**getattr(torch_module, f"_global{table}"), **getattr(self.module, table)}
        keyed = {*getattr(self.module, f"{table}_with_kwargs"), *torch_module._global_forward_hooks_with_kwargs}
        return [
            (hook, key in keyed)
            for key, hook in hooks.items()
            if not (key in traced or makes_weight(hook) or isinstance(hook, PartGuard))
        ]

    def call_before(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for hook, is_keyed in self.before:
            given = (args, dict(kwargs))[: 1 + is_keyed]
            self._call(hook, given, given)

    def call_after(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        for hook, is_keyed in self.after:
            self._call(hook, (*(args, dict(kwargs))[: 1 + is_keyed], output), output)

    def refuse_backward(self) -> None:
        if torch.is_grad_enabled():
            raise TidlError(
                f"Module '{self.path}' has a backward hook or a hook that asks for its gradient, and the device's "
                "layers have no backward pass per module. Take such gradients from the float model."
            )

    def _call(self, hook: Any, arguments: tuple[Any, ...], watched: Any) -> None:
        before = _identities(watched)
        returned = hook(self.module, *arguments)
        if any(x._backward_hooks or x.retains_grad for x in tree_leaves(watched) if isinstance(x, Tensor)):
            self.refuse_backward()
        if before != _identities(watched if returned is None else returned):
            raise TidlError(
                f"A hook on module '{self.path}' changes its values, which the device would not. "
                "Register it on the float model before qt.prepare, so that it becomes part of the graph."
            )


def _identities(values: Any) -> list[tuple[int, int]]:
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor))
    return [(id(x), 0 if x.is_inference() else x._version) for x in tensors]
