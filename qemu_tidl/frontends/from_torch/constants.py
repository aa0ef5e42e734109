"""Tensors that a model computes from its own parameters and buffers alone, and affines made of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from qemu_tidl.engine.source import Lookup, Terms, lookup
from qemu_tidl.frontends.from_torch.dependence import Varies, holds_tensors, measured_inputs, op_name
from qemu_tidl.frontends.from_torch.tracing import Traced, unchanged
from qemu_tidl.nn.boundary import Output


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

    @property
    def lookup(self) -> Lookup:
        """The fastest way to its value."""
        return self if self.owner is None else lookup(self.owner, self.args[1])

    def state(self) -> list[Any]:
        if self.owner is not None or not self.args:
            return [self()]
        leaves = tree_leaves((self.args, self.kwargs))
        return [value for leaf in leaves if isinstance(leaf, Constant) for value in leaf.state()]


def evaluated(value: Any) -> Any:
    return value() if isinstance(value, Constant) else value


def call_method(name: str, receiver: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(receiver, name)(*args, **kwargs)


def bound(traced: Traced, node: fx.Node) -> Constant:
    """The node's function with its arguments, which are still nodes."""
    target = node.target
    if node.op == "get_attr":
        owner, _, name = str(target).partition(".")[2].rpartition(".")
        return Constant(getattr, (traced.scopes[node][0][1].get_submodule(owner), name))
    if node.op == "call_module":
        target = unchanged if isinstance(module := traced.owner(node)[1], Output) else module
    function = target if callable(target) else partial(call_method, target)
    return Constant(function, node.args, dict(node.kwargs))


def on_a_copy(function: Callable[..., Any], first: Any, *args: Any, **kwargs: Any) -> Any:
    """For a write that nothing sees through another name."""
    return function(first.clone() if isinstance(first, Tensor) else first, *args, **kwargs)


def blank(like: Tensor, frame: torch.Size, dtype: torch.dtype) -> Tensor:
    """It has only a size, a type and a device, and as many frames as `like`."""
    return like.new_zeros((), dtype=dtype).expand(len(like), *frame)


def constants_of(traced: Traced) -> dict[fx.Node, Any]:
    """The nodes that are the same for all batches of one frame size. Those that hold tensors are `Constant`s."""
    found: dict[fx.Node, Any] = {}
    for node in traced.nodes:
        value, measured = traced.values[node], measured_inputs(node, traced.values)
        if node in traced.effects or node.op == "call_module" or node is traced.result:
            continue
        if node in traced.from_arguments and not holds_tensors(value):
            if not traced.numbers.of(node):
                found[node] = value
        elif node not in traced.aliases.seen and node not in traced.arguments:
            examples = {x: traced.values[x] for x in measured if x not in found}
            known = (
                found | {x: blank(y[:1], y.shape[1:], y.dtype) for x, y in examples.items() if y.dim()}
                if examples
                else found
            )
            if op_name(node) == "expand" and Varies.VALUES not in traced.numbers.of(*node.all_input_nodes):
                # Every frame gets the same of a constant that is expanded over the batch.
                known = known | {
                    x: traced.values[x] for x in node.all_input_nodes if not holds_tensors(traced.values[x])
                }
            if all(x in known for x in node.all_input_nodes):
                call = bound(traced, node)
                args, kwargs = fx.map_arg((call.args, call.kwargs), known.__getitem__)  # type: Any, Any
                function = partial(on_a_copy, call.function) if node in traced.aliases.writes else call.function
                found[node] = Constant(function, args, dict(kwargs))
    return found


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
