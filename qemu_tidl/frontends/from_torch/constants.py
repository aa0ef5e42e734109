"""Tensors that a model computes from its own parameters and buffers alone, and affines made of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from qemu_tidl.engine.source import Terms


@dataclass(frozen=True, eq=False)
class Constant:
    """Evaluated on every use, so that it follows training, loading and moves to another device."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __call__(self) -> Any:
        args, kwargs = map_aggregate((self.args, self.kwargs), evaluated)  # type: Any, Any
        return self.function(*args, **kwargs)

    @property
    def owner(self) -> nn.Module | None:
        """The module that it is an attribute of, if it is just that."""
        return self.args[0] if self.function is getattr and isinstance(self.args[0], nn.Module) else None

    def state(self) -> list[Any]:
        if self.owner is not None:
            return [self()]
        leaves = tree_leaves((self.args, self.kwargs))
        return [value for leaf in leaves if isinstance(leaf, Constant) for value in leaf.state()]


def evaluated(value: Any) -> Any:
    return value() if isinstance(value, Constant) else value


def call_method(name: str, receiver: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(receiver, name)(*args, **kwargs)


@dataclass(frozen=True)
class ConstantAffine:
    """`x * scale + shift`."""

    scale: Constant | float = 1.0
    shift: Constant | float = 0.0
    is_live = False

    def state(self) -> list[Any]:
        return [value for term in (self.scale, self.shift) if isinstance(term, Constant) for value in term.state()]

    def terms(self) -> Terms:
        return Terms(evaluated(self.scale), evaluated(self.shift))
