"""Trace a model down to torch's functions with `torch.fx`, computing each value on the example as it goes.

Knowing the values lets a model branch on shapes, call `len`, and unpack a `split`.
"""

import operator
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partialmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves, tree_map

from qemu_tidl.errors import TidlError
from qemu_tidl.frontends.from_torch.assumptions import Aliases, Axes, Sizes
from qemu_tidl.nn.base import DeviceModule
from qemu_tidl.nn.boundary import Input, Output
from qemu_tidl.nn.tape import Tape, taping

_MODEL = "model"


@dataclass(frozen=True)
class Traced:
    nodes: list[fx.Node]
    arguments: list[fx.Node]
    result: Any
    """The model's return value, with a node in place of each tensor."""
    values: dict[fx.Node, Any]
    owners: dict[fx.Node, tuple[str, nn.Module]]
    """The innermost module that made each node, and its path."""
    module_outputs: dict[str, list[fx.Node]]
    without_gradients: set[fx.Node]
    """The nodes that the model makes under `torch.no_grad()`."""
    sizes: Sizes


def attribute_path(node: fx.Node) -> str | None:
    """Where in the model a `get_attr` or `call_module` node points; None for a tensor made inside `forward`."""
    root, _, path = str(node.target).partition(".")
    return path if root == _MODEL else None


def trace(model: nn.Module, arguments: Sequence[Tensor], leaves: Collection[str]) -> Traced:
    tracer = _Tracer(leaves, [argument.clone() for argument in arguments])
    root = _Root(model, tracer)
    try:
        with torch.enable_grad():
            graph = tracer.trace(root)
    except Exception as error:
        libraries = (Path(torch.__file__).parent, Path(__file__).parents[1])
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not any(Path(frame.filename).is_relative_to(library) for library in libraries)
        ]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}, `{frames[-1].line}`" if frames else ""
        module = tracer.scopes[-1][0]
        remedy = f"host=['{module}']" if module else "host=[...], once it is in a module of its own"
        raise TidlError(
            f"Cannot trace {f'module {module!r}' if module else 'the model'}{place}: {error}. "
            f"Rewrite that code, leave it on the host with {remedy}, or build the model from qt.nn layers."
        ) from None
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    found = tracer.values, tracer.owners, tracer.module_outputs, tracer.without_gradients, tracer.sizes
    return Traced(nodes, tracer.arguments, tracer.result, *found)


def assignment(x: Tensor, index: Any, value: Any) -> Tensor:
    """`x[index] = value`, on a copy."""
    result = x.clone()
    result[index] = value
    return result


class _Root(nn.Module):
    """Gives fx one fixed signature, whatever defaults and keywords the model's `forward` has."""

    def __init__(self, model: nn.Module, tracer: "_Tracer") -> None:
        super().__init__()
        self.model, self.tracer = model, tracer

    def forward(self, packed: Any) -> None:
        arguments = list(packed)
        self.tracer.arguments = [argument.node for argument in arguments]
        self.tracer.result = tree_map(self.tracer.create_arg, self.model(*arguments))
        fx.map_arg(tree_leaves(self.tracer.result), self.tracer.aliases.check)


class _Proxy(fx.Proxy):
    tracer: "_Tracer"

    def _concrete(self, convert: Callable[[Any], Any]) -> Any:
        value = self.tracer.values[self.node]
        if isinstance(value, Tensor) and convert is not len and self.node in self.tracer.from_inputs:
            raise fx.proxy.TraceError("the code depends on a tensor's values, and the device runs one fixed graph")
        result = convert(value)
        if convert is not len and convert is not bool:  # a branch on a size is the example's for good
            self.tracer.sizes.baked |= self.tracer.sizes.of(self.node)
        elif convert is len and isinstance(value, Tensor) and self.node in self.tracer.from_inputs:
            self.tracer.sizes.baked |= Axes.BATCH
        return result

    __len__ = partialmethod(_concrete, len)
    __bool__ = partialmethod(_concrete, bool)
    __int__ = partialmethod(_concrete, int)
    __float__ = partialmethod(_concrete, float)
    __index__ = partialmethod(_concrete, operator.index)

    def __iter__(self) -> Iterator[fx.Proxy]:
        return (operator.getitem(self, index) for index in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or callable(getattr(self.tracer.values[self.node], name)):
            return super().__getattr__(name)
        return self.tracer.create_proxy("call_function", getattr, (self, name), {})

    def _update(self, operation: Callable[[Any, Any], Any], other: Any) -> fx.Proxy:
        result = operation(self, other)
        return self.become(result) if isinstance(self.tracer.values[self.node], Tensor) else result

    def __setitem__(self, index: Any, value: Any) -> None:
        self.become(self.tracer.create_proxy("call_function", assignment, (self, index, value), {}))

    def become(self, result: fx.Proxy) -> fx.Proxy:
        """An in-place change: every name for this tensor sees it, as in torch."""
        self.tracer.aliases.written(self.tracer.values[self.node], result.node)
        self.node = result.node
        return self

    __iadd__ = partialmethod(_update, operator.add)
    __isub__ = partialmethod(_update, operator.sub)
    __imul__ = partialmethod(_update, operator.mul)
    __itruediv__ = partialmethod(_update, operator.truediv)


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, leaves: Collection[str], example: list[Tensor]) -> None:
        super().__init__()
        self.leaves, self.example = leaves, example
        self.values: dict[fx.Node, Any] = {}
        self.owners: dict[fx.Node, tuple[str, nn.Module]] = {}
        self.from_inputs: set[fx.Node] = set()
        self.module_outputs: dict[str, list[fx.Node]] = {}
        self.scopes: list[tuple[str, nn.Module]] = [("", nn.Module())]
        self.arguments: list[fx.Node] = []
        self.result: Any = None
        self.without_gradients: set[fx.Node] = set()
        self.sizes, self.aliases = Sizes(), Aliases()
        self._computing = False

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, DeviceModule | Input | Output) or name.partition(".")[2] in self.leaves

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def getattr(self, name: str, value: Any, cache: Any) -> Any:
        return value if self._computing else super().getattr(name, value, cache)

    def call_module(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._computing:
            return forward(*args, **kwargs)
        try:
            path = self.path_of_module(module).partition(".")[2]
        except NameError:  # made inside `forward`, as in `nn.ReLU()(x)`
            return forward(*args, **kwargs)
        self.scopes.append((path, module))
        result = super().call_module(module, forward, args, kwargs)
        self.scopes.pop()
        self.module_outputs.setdefault(path, []).extend(x.node for x in tree_leaves(result) if isinstance(x, fx.Proxy))
        return result

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **options: Any) -> fx.Proxy:
        proxy = super().create_proxy(kind, target, args, kwargs, *more, **options)
        name = target if isinstance(target, str) else getattr(target, "__name__", "")
        in_place = (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        if in_place and kind in ("call_function", "call_method") and args and isinstance(args[0], _Proxy):
            return args[0].become(proxy)
        return proxy

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **options: Any) -> fx.Node:
        node = super().create_node(kind, target, args, kwargs, *more, **options)
        if kind == "placeholder" or self.from_inputs.intersection(node.all_input_nodes):
            self.from_inputs.add(node)
        if not torch.is_grad_enabled():
            self.without_gradients.add(node)
        self._computing = True
        try:
            with torch.no_grad():
                self.owners[node], self.values[node] = self.scopes[-1], self._compute(node)
        finally:
            self._computing = False
        if node in self.from_inputs and kind != "output":
            self.sizes.note(node, self.values)
            self.aliases.note(node, self.values[node])
        return node

    def _compute(self, node: fx.Node) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.values.__getitem__)  # type: Any, Any
        match node.op:
            case "placeholder":
                return self.example
            case "get_attr":
                return operator.attrgetter(str(node.target))(self.root)
            case "call_method":
                return getattr(args[0], str(node.target))(*args[1:], **kwargs)
            case "call_function" if callable(node.target):
                return node.target(*args, **kwargs)
            case "call_module":
                module = self.root.get_submodule(str(node.target))
                if isinstance(module, Input | Output):
                    return args[0]
                with taping(Tape(tree_leaves(args))):
                    result = module(*args, **kwargs)
                return tree_map(lambda x: x.as_subclass(Tensor) if isinstance(x, Tensor) else x, result)
        return None
