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
from qemu_tidl.nn.base import DeviceModule
from qemu_tidl.nn.boundary import Input, Output
from qemu_tidl.nn.tape import Tape, active_tape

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


def op_name(node: fx.Node) -> str:
    """One name for a function, its method and its in-place form."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", str(node.target))
    return name.strip("_")


def attribute_path(node: fx.Node) -> str | None:
    """Where in the model a `get_attr` or `call_module` node points; None for a tensor made inside `forward`."""
    root, _, path = str(node.target).partition(".")
    return path if root == _MODEL else None


def trace(model: nn.Module, arguments: Sequence[Tensor], leaves: Collection[str]) -> Traced:
    tracer = _Tracer(leaves, [argument.clone() for argument in arguments])
    root = _Root(model, tracer)
    try:
        with torch.no_grad():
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
        remedy = f"leave it on the host with host=['{module}']" if module else "cut the model with cut_after=[...]"
        raise TidlError(
            f"Cannot trace {f'module {module!r}' if module else 'the model'}{place}: {error}. "
            f"Rewrite that line, {remedy}, or build the model from qt.nn layers, which need no tracing."
        ) from None
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    return Traced(nodes, tracer.arguments, tracer.result, tracer.values, tracer.owners, tracer.module_outputs)


class _Root(nn.Module):
    """Gives fx one fixed signature, whatever defaults and keywords the model's `forward` has."""

    def __init__(self, model: nn.Module, tracer: "_Tracer") -> None:
        super().__init__()
        self.model, self.tracer = model, tracer

    def forward(self, packed: Any) -> None:
        arguments = list(packed)
        self.tracer.arguments = [argument.node for argument in arguments]
        self.tracer.result = tree_map(self.tracer.create_arg, self.model(*arguments))


class _Proxy(fx.Proxy):
    tracer: "_Tracer"

    def _concrete(self, convert: Callable[[Any], Any]) -> Any:
        value = self.tracer.values[self.node]
        if isinstance(value, Tensor) and convert is not len and self.node in self.tracer.from_inputs:
            raise fx.proxy.TraceError("the code depends on a tensor's values, and the device runs one fixed graph")
        return convert(value)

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
        if isinstance(self.tracer.values[self.node], Tensor):  # every alias sees the change, as in torch
            self.node = result.node
            return self
        return result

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
            args[0].node = proxy.node
            return args[0]
        return proxy

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **options: Any) -> fx.Node:
        node = super().create_node(kind, target, args, kwargs, *more, **options)
        if kind == "placeholder" or self.from_inputs.intersection(node.all_input_nodes):
            self.from_inputs.add(node)
        self._computing = True
        try:
            self.owners[node], self.values[node] = self.scopes[-1], self._compute(node)
        finally:
            self._computing = False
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
                token = active_tape.set(Tape(in_float=True, arguments=tree_leaves(args)))
                try:
                    result = module(*args, **kwargs)
                finally:
                    active_tape.reset(token)
                return tree_map(lambda x: x.as_subclass(Tensor) if isinstance(x, Tensor) else x, result)
        return None
