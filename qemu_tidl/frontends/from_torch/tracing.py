"""Trace a model down to torch's functions with `torch.fx`, computing each value on an example as it goes.

Knowing the values lets a model branch on shapes, call `len`, and unpack a `split`.
"""

import operator
import os
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, partialmethod
from itertools import chain
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from qemu_tidl.errors import TidlError
from qemu_tidl.frontends.from_torch.assumptions import Backup, Chance, fields_of, noting_reads
from qemu_tidl.frontends.from_torch.calls import Call
from qemu_tidl.frontends.from_torch.dependence import (
    Aliases,
    Numbers,
    Varies,
    holds_tensors,
    measured_inputs,
    op_name,
    storage_of,
)
from qemu_tidl.frontends.from_torch.hooks import Watchers, makes_weight
from qemu_tidl.frontends.from_torch.probing import copied
from qemu_tidl.nn.base import DeviceModule, Refusal, torch_class
from qemu_tidl.nn.boundary import Input, Output
from qemu_tidl.nn.carrier import Carrier
from qemu_tidl.nn.tape import Tape, taping
from qemu_tidl.nn.work import Work, WorkCounter
from qemu_tidl.targets.base import Target

_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}")
_LIBRARY_NAMES = ("torch.", "qemu_tidl.", "builtins")

_CUSTOM_APPLY = torch.autograd.Function.apply.__code__

Scope = tuple[str, nn.Module]
"""A module and its path."""


@dataclass
class Traced:
    numbers: Numbers
    values: dict[fx.Node, Any]
    nodes: list[fx.Node] = field(default_factory=list)
    """In running order. The last one is the model's result."""
    arguments: list[fx.Node] = field(default_factory=list)
    effects: set[fx.Node] = field(default_factory=set)
    """Those that call a hook, or set an attribute or a buffer."""
    from_arguments: set[fx.Node] = field(default_factory=set)
    without_gradients: set[fx.Node] = field(default_factory=set)
    aliases: Aliases = field(default_factory=Aliases)
    scopes: dict[fx.Node, tuple[Scope, ...]] = field(default_factory=dict)
    """The modules around each node, from the model itself inward."""
    lines: dict[fx.Node, str] = field(default_factory=dict)
    work: dict[fx.Node, Work] = field(default_factory=dict)
    module_outputs: dict[str, list[fx.Node]] = field(default_factory=dict)
    untraced: dict[fx.Node, Refusal] = field(default_factory=dict)
    """The calls of modules whose code could not be traced."""
    reads: set[tuple[nn.Module, str]] = field(default_factory=set)
    concretized: list[tuple[fx.Node, Callable[[Any], Any]]] = field(default_factory=list)
    """Parameters and buffers that became plain numbers, and how."""
    fixes_batch: bool = False
    """Whether the batch's size became a plain number."""

    @property
    def result(self) -> fx.Node:
        return self.nodes[-1]

    def read_by(self, node: fx.Node) -> list[fx.Node]:
        """All whose values the node depends on."""
        measured = measured_inputs(node, self.values)
        return [x for x in node.all_input_nodes if x not in measured] + self.aliases.seen.get(node, [])

    def owner(self, node: fx.Node) -> Scope:
        return self.scopes[node][-1]

    def is_function(self, node: fx.Node) -> bool:
        """Whether no module stands for just this node."""
        path, owner = self.owner(node)
        is_layer = op_name(node) in ("conv2d", "linear", "batch_norm") and not isinstance(owner, nn.Sequential)
        is_module = node.op == "call_module" or type(owner).__module__.startswith("torch.nn.")
        return not (hasattr(owner, "source_name") or (path and (is_module or (is_layer and owner._parameters))))

    def name(self, node: fx.Node) -> str:
        path, owner = self.owner(node)
        # The ONNX reader sets `source_name`, since its names need not be valid module names.
        return f"{path}.{op_name(node)}".lstrip(".") if self.is_function(node) else getattr(owner, "source_name", path)


def ancestors(nodes: Iterable[fx.Node], inputs_of: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    """The nodes, and all that they depend on."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += inputs_of(node)
    return found


class Subject(NamedTuple):
    """What to trace, and how."""

    model: nn.Module
    shown: nn.Module
    """The module that the user holds in its place."""
    leaves: Collection[str]
    """The modules that stay whole, for the host."""
    watchers: Mapping[nn.Module, Watchers]
    target: Target
    call: Call


def trace(subject: Subject, frames: Sequence[Tensor], extras: Sequence[Any]) -> Traced:
    """It leaves nodes in the attributes that the model sets, so the caller must restore those."""
    tracer = _Tracer(subject, copied(frames), copied(extras))
    try:
        with torch.enable_grad():
            graph = tracer.trace(_Root(tracer))
    except Refusal:
        raise
    except Exception as error:
        raise _untraceable("", error) from None
    tracer.traced.nodes = [
        x for x in graph.nodes if x in tracer.traced.values and x.op not in ("placeholder", "output")
    ]
    return tracer.traced


def _untraceable(path: str, error: Exception) -> Refusal:
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(_LIBRARIES)]
    place = f" at {frames[-1].filename}:{frames[-1].lineno}, `{frames[-1].line}`" if frames else ""
    remedy = f"host=['{path}']" if path else "host=[...], once it is in a module of its own"
    return Refusal(
        path or "model",
        f"cannot trace {f'module {path!r}' if path else 'it'}{place}: {str(error).rstrip('.')}",
        f"Rewrite that code, leave it on the host with {remedy}, or build the model from qt.nn layers",
    )


def _user_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = None if frame.f_code is trace.__code__ else frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""


def assignment(x: Tensor, index: Any, value: Any) -> Tensor:
    x[index] = value
    return x


@dataclass(frozen=True, eq=False)
class Literal:
    """A tensor that is neither a parameter nor a buffer, and does not follow from the arguments."""

    value: Tensor
    is_attribute: bool
    __name__ = "constant"

    def __call__(self) -> Tensor:
        return self.value if self.is_attribute else self.value.clone()


@dataclass(frozen=True)
class _Packed:
    """Calls a function with arguments that were flattened, since `torch.fx` would change their containers' types."""

    function: Callable[..., Any]
    structure: TreeSpec
    others: dict[int, Any]
    """By position, the leaves that are no nodes."""
    __name__ = "return"

    def __call__(self, *traced: Any) -> Any:
        given = iter(traced)
        leaves = [self.others[i] if i in self.others else next(given) for i in range(self.structure.num_leaves)]
        return self.function(*tree_unflatten(leaves, self.structure))

    __hash__ = object.__hash__


@dataclass(frozen=True)
class _Instance:
    kind: type

    def __call__(self, fields: dict[str, Any]) -> Any:
        instance = self.kind.__new__(self.kind)  # type: ignore[call-overload]
        vars(instance).update(fields)
        return instance


class _Whole:
    """A function that stays one call in the trace."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.__name__ = function, function.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def unchanged(x: Any) -> Any:
    return x


class _Root(nn.Module):
    """Gives fx one fixed signature, whatever defaults and keywords the model's `forward` has."""

    def __init__(self, tracer: "_Tracer") -> None:
        super().__init__()
        self.model, self.tracer = tracer.model, tracer

    def forward(self, packed: Any) -> None:
        self.tracer.run_model(list(packed))


class _Proxy(fx.Proxy):
    tracer: "_Tracer"

    def _concrete(self, convert: Callable[[Any], Any]) -> Any:
        traced, node = self.tracer.traced, self.node
        value, varies = traced.values[node], Varies.NEVER
        if node not in traced.from_arguments:
            traced.concretized.append((node, convert))
        elif node in traced.numbers.from_extras:
            varies = (
                Varies.NEVER
                if convert is len and isinstance(value, tuple) and node not in traced.arguments
                else Varies.VALUES
            )
        elif isinstance(value, Tensor):
            varies = traced.numbers.axes(node)[0] if convert is len else Varies.VALUES
        elif convert is not len:
            varies = traced.numbers.of(node)
        elif node.op == "call_module" and isinstance(value, list):  # which may have an entry per frame
            varies = Varies.BATCH
        if Varies.VALUES in varies:
            raise fx.proxy.TraceError("the code depends on a tensor's values, and the device runs one fixed graph")
        traced.fixes_batch |= Varies.BATCH in varies
        return convert(value)

    __len__ = partialmethod(_concrete, len)
    __bool__ = partialmethod(_concrete, bool)
    __int__ = partialmethod(_concrete, int)
    __float__ = partialmethod(_concrete, float)
    __index__ = partialmethod(_concrete, operator.index)

    def __hash__(self) -> int:
        return id(self) if holds_tensors(self.tracer.traced.values[self.node]) else self._concrete(hash)

    def __iter__(self) -> Iterator[fx.Proxy]:
        return (operator.getitem(self, index) for index in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or callable(getattr(self.tracer.traced.values[self.node], name)):
            return super().__getattr__(name)
        return self.tracer.create_proxy("call_function", getattr, (self, name), {})

    def _call(self, function: Callable[..., Any], *others: Any) -> Any:
        return self.tracer.create_proxy("call_function", function, (self, *others), {})

    # As functions, so that the swaps of `qt.substitute` see them.
    def sigmoid(self) -> Any:
        return torch.sigmoid(self)  # type: ignore[arg-type]

    def tanh(self) -> Any:
        return torch.tanh(self)  # type: ignore[arg-type]

    __setitem__ = partialmethod(_call, assignment)
    __iadd__ = partialmethod(_call, operator.iadd)
    __isub__ = partialmethod(_call, operator.isub)
    __imul__ = partialmethod(_call, operator.imul)
    __itruediv__ = partialmethod(_call, operator.itruediv)


class _Tracer(fx.Tracer):
    def __init__(self, subject: Subject, example: list[Tensor], extras: list[Any]) -> None:
        super().__init__()
        values: dict[fx.Node, Any] = {}
        self.traced = Traced(Numbers(values, len(example[0]) if example[0].dim() else 1), values)
        self.model, self._shown, self._leaves, self._watchers, self._target, self._call = subject
        model, self._example, self._frame_count = subject.model, example + extras, len(example)
        state = [*model.named_parameters(), *model.named_buffers()]
        self._paths = {id(tensor): f"model.{path}" for path, tensor in state}
        attributes = [x for module in model.modules() for x in vars(module).values() if isinstance(x, Tensor)]
        self._state = {storage_of(x) for x in chain(attributes, model.parameters(), model.buffers())}
        self._constants: dict[int, fx.Proxy] = {}
        self._tensor_reads: set[tuple[nn.Module, str]] = set()
        """The attributes that were read while they held a tensor from before this trace."""
        self._scopes: tuple[Scope, ...] = (("", model),)
        self._is_computing = False

    def run_model(self, arguments: list[fx.Proxy]) -> None:
        self.traced.arguments = [argument.node for argument in arguments]
        frames, extras = arguments[: self._frame_count], arguments[self._frame_count :]
        self.traced.numbers.from_extras.update(x.node for x in extras)
        if extras:
            self._watch_methods()
        backup, chance = Backup(self.model), Chance()
        with noting_reads(self._note_read):
            result = self._call.made(self.model, frames, extras)
        self._refuse_chance(chance)
        self._repeat_writes(backup)
        self._pack(unchanged, tree_map(self._rebuilt, result))

    def _watch_methods(self) -> None:
        for module in self.model.modules():
            for kind in type(module).__mro__:
                for name, method in vars(kind).items() if not kind.__module__.startswith(_LIBRARY_NAMES) else ():
                    if isinstance(method, FunctionType) and not hasattr(nn.Module, name) and name not in vars(module):
                        vars(module)[name] = partial(self._enter_method, getattr(module, name))

    def _enter_method(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A loss may do anything with its labels, so it stays one call, on the host, unless it runs layers."""
        nodes = (x.node for x in tree_leaves((args, kwargs)) if isinstance(x, fx.Proxy))
        if self._is_computing or self.traced.numbers.from_extras.isdisjoint(nodes):
            return method(*args, **kwargs)
        return self._traced_or_whole(method, args, kwargs, needs_layers=True)

    def _traced_or_whole(self, function: Callable[..., Any], args: Any, kwargs: Any, needs_layers: bool = False) -> Any:
        """Whole also if a trace of it would serve only one size of batch."""
        undo, fixes_batch = self._undoing(args, kwargs), self.traced.fixes_batch
        start = len(self.traced.work)
        with suppress(Exception):
            result = function(*args, **kwargs)
            has_layers = any(work.layers for work in list(self.traced.work.values())[start:])
            if has_layers if needs_layers else self.traced.fixes_batch == fixes_batch:
                return result
        undo()
        self.traced.fixes_batch = fixes_batch
        return self.create_proxy("call_function", _Whole(function), args, kwargs)

    def _undoing(self, args: Any, kwargs: Any) -> Callable[[], None]:
        """Returns what takes back a failed attempt to trace a call."""
        given = [(x, x.node) for x in tree_leaves((args, kwargs)) if isinstance(x, fx.Proxy)]
        earlier = set(self.traced.effects)

        def undo() -> None:
            self.traced.effects = earlier
            for proxy, node in given:
                proxy.node = node

        return undo

    def _repeat_writes(self, backup: Backup) -> None:
        """What `forward` stores in the model's attributes, every run stores."""
        for module, name, old, new in list(backup.written()):
            self.traced.reads.discard((module, name))
            is_counter = type(old) in (int, float) and type(new) in (int, float) and old != new
            if is_counter or (self._is_from_arguments(new) and (module, name) in self._tensor_reads):
                path = (self.submodule_paths or {})[module].partition(".")[2]
                raise Refusal(
                    path or "model",
                    f"it keeps a state from call to call, in '{name}', and the device keeps none",
                    "Pass that state in as an argument, set it from outside, or name its module in host=[...]",
                )
            if self._is_from_arguments(new):
                self._add_effect(partial(setattr, self._shown if module is self.model else module, name), new)
        for module, name, container, before in list(backup.filled()):
            self.traced.reads.discard((module, name))
            if isinstance(container, dict):
                new = {key: x for key, x in container.items() if self._is_from_arguments(x)}
                self._add_effect(container.update, new)
            elif isinstance(container, list) and self._is_from_arguments(container):
                grows = len(container) > len(before) and all(map(operator.is_, container, before))
                place = slice(sys.maxsize if grows else 0, None)
                self._add_effect(partial(container.__setitem__, place), container[len(before) * grows :])

    def _is_from_arguments(self, value: Any) -> bool:
        return any(isinstance(x, fx.Proxy) and x.node in self.traced.from_arguments for x in tree_leaves(value))

    def _rebuilt(self, value: Any) -> Any:
        """An object with tensors in its fields, such as a dataclass, is made anew in every run."""
        fields = None if isinstance(value, fx.Proxy) else fields_of(value)
        if not fields or not self._is_from_arguments(fields := tree_map(self._rebuilt, fields)):
            return value
        return self.proxy(self._pack(_Instance(type(value)), fields))

    def _note_read(self, module: nn.Module, name: str) -> None:
        if not self._is_computing:
            self.traced.reads.add((module, name))
            if isinstance(object.__getattribute__(module, "__dict__").get(name), Tensor):
                self._tensor_reads.add((module, name))

    def _refuse_chance(self, before: Chance) -> None:
        if before.was_used():
            raise fx.proxy.TraceError(
                "it draws a random number that no tensor's size leads to, so a trace would keep it"
            )

    def _pack(self, function: Callable[..., Any], *arguments: Any) -> fx.Node:
        leaves, structure = tree_flatten(arguments)
        others = {index: x for index, x in enumerate(leaves) if not isinstance(x, fx.Proxy | Tensor)}
        traced = tuple(x for index, x in enumerate(leaves) if index not in others)
        return self.create_proxy("call_function", _Packed(function, structure, others), traced, {}).node

    def _add_effect(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.traced.effects.add(self._pack(function, *arguments))

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, DeviceModule | Input | Output) or name.partition(".")[2] in self._leaves

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def getattr(self, name: str, value: Any, cache: Any) -> Any:
        return self._constant(value) if not self._is_computing and id(value) in self._paths else value

    def create_arg(self, value: Any) -> Any:
        return self._constant(value).node if isinstance(value, Tensor) else super().create_arg(value)

    def _constant(self, tensor: Tensor) -> fx.Proxy:
        if id(tensor) not in self._constants:
            if path := self._paths.get(id(tensor)):
                proxy = self.create_proxy("get_attr", path, (), {})
            else:
                self._literal, is_attribute = tensor, storage_of(tensor) in self._state
                literal = Literal(tensor if is_attribute else tensor.detach().clone(), is_attribute)
                proxy = self.create_proxy("call_function", literal, (), {})
            self._constants[id(tensor)] = proxy
        return self._constants[id(tensor)]

    def call_module(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        target = (self.submodule_paths or {}).get(module)
        if self._is_computing or module is self.model or target is None:  # the last was made inside `forward`
            return forward(*args, **kwargs)
        path, outer = target.partition(".")[2], self._scopes
        self._scopes = (*outer, (path, module))
        try:
            if path in self._leaves:  # it is called on the host, with its hooks
                result = self.create_proxy("call_module", target, args, kwargs)
            else:
                result = self._enter_module(module, target, forward, args, kwargs)
        finally:
            self._scopes = outer
        outputs = (x.node for x in tree_leaves(result) if isinstance(x, fx.Proxy))
        self.traced.module_outputs.setdefault(path, []).extend(outputs)
        return result

    def _enter_module(self, module: nn.Module, target: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        undo, watchers = self._undoing(args, kwargs), self._watchers[module]
        # Asking costs as much as tracing a layer, and torch's own layers draw no such number.
        chance = None if type(module).__module__.startswith("torch.nn.") else Chance()
        try:
            if watchers.has_backward_hooks:
                self._add_effect(watchers.refuse_backward)
            if watchers.before:
                self._add_effect(watchers.call_before, args, kwargs)
            if self.is_leaf_module(module, target):
                for hook in filter(makes_weight, module._forward_pre_hooks.values()):
                    self._add_effect(partial(hook, module, ()))
                result = self.create_proxy("call_module", target, args, kwargs)
            else:
                result = forward(*args, **kwargs)
            if chance:
                self._refuse_chance(chance)
            if watchers.after:
                self._add_effect(watchers.call_after, args, kwargs, result)
        except Exception as error:
            # As one opaque call, it lets the rest be traced and checked, and can run on the host.
            undo()
            if chance:
                chance.restore()
            result = self.create_proxy("call_module", target, args, kwargs)
            self.traced.untraced[result.node] = _untraceable(self._scopes[-1][0], error)
        return result

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **options: Any) -> fx.Proxy:
        if _is_wrapped(target):
            return self._traced_or_whole(target, args, kwargs)
        proxy = super().create_proxy(kind, target, args, kwargs, *more, **options)
        first, values = args[0] if args else None, self.traced.values
        if isinstance(values[proxy.node], str) and proxy.node in self.traced.numbers.from_extras:
            return proxy
        if isinstance(values[proxy.node], str | torch.dtype | torch.device):  # which torch takes only as they are
            return values[proxy.node]
        is_extra = proxy.node in self.traced.numbers.from_extras
        if (
            is_extra and values[proxy.node] is None and op_name(proxy.node) in ("get", "getitem")
        ):  # so that `is None` sees it
            return values[proxy.node]
        if (
            isinstance(first, _Proxy)
            and proxy.node in self.traced.aliases.writes
            and values[first.node] is values[proxy.node]
        ):
            first.node = proxy.node  # every name for this tensor sees the change, as in torch
            return first
        return proxy

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **options: Any) -> fx.Node:
        node, traced = super().create_node(kind, target, args, kwargs, *more, **options), self.traced
        traced.scopes[node], traced.lines[node] = self._scopes, _user_line()
        if kind == "placeholder" or traced.from_arguments.intersection(node.all_input_nodes):
            traced.from_arguments.add(node)
        if not torch.is_grad_enabled():
            traced.without_gradients.add(node)
            if any(frame.f_code is _CUSTOM_APPLY for frame, _ in traceback.walk_stack(sys._getframe())):
                raise fx.proxy.TraceError("it has a torch.autograd.Function, whose backward pass a trace would lose")
        tensors = [x for x in map(traced.values.get, node.all_input_nodes) if isinstance(x, Tensor)]
        versions = [*map(_version, tensors)]
        self._is_computing, chance = True, Chance(torch_only=kind != "call_module")
        try:
            with torch.no_grad(), WorkCounter() as counter:
                traced.values[node] = self._compute(node)
        finally:
            self._is_computing = False
            chance.restore()  # what the graph draws is drawn anew in every run
        traced.work[node] = counter.work
        written = [x for x, version in zip(tensors, versions, strict=True) if _version(x) != version]
        if any(storage_of(x) in self._state for x in written):
            traced.effects.add(node)
        traced.aliases.note(node, traced.read_by(node), written, traced.values[node])
        if node in traced.from_arguments:
            traced.numbers.note(node)
        elif node.all_input_nodes and not holds_tensors(traced.values[node]) and op_name(node) in ("item", "tolist"):
            traced.concretized.append((node, unchanged))
        return node

    def _compute(self, node: fx.Node) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.traced.values.__getitem__)  # type: Any, Any
        match node.op, node.target:
            case "placeholder", _:
                return self._example
            case "get_attr", path:
                return operator.attrgetter(str(path))(self.root)
            case "call_method", name:
                return getattr(args[0], str(name))(*args[1:], **kwargs)
            case "call_function", Literal():
                return self._literal
            case "call_function", _Packed(function=function) if function is not unchanged and not isinstance(
                function, _Instance
            ):
                return None  # an effect
            case "call_function", function if callable(function):
                return function(*args, **kwargs)
            case "call_module", _:
                module = self._scopes[-1][1]
                if isinstance(module, Input | Output):
                    return args[0]
                with taping(Tape(tree_leaves(args))):
                    is_drop_in = isinstance(module, DeviceModule)
                    result = self._drop_in_float(module, args, kwargs) if is_drop_in else module(*args, **kwargs)
                return tree_map(lambda x: x.as_subclass(Tensor) if type(x) is Carrier else x, result)
        return None

    def _drop_in_float(self, module: Any, args: Any, kwargs: Any) -> Any:
        """One that refuses its input gives what torch's layer would, and is refused again when it is lowered."""
        entrance = Input(target=module.target or self._target, device=self._example[0].device)
        try:
            entered, keywords = tree_map_only(Tensor, entrance, (args, kwargs))
            return module(*entered, **keywords)
        except TidlError:
            original = torch_class(type(module))
            return tree_leaves(args)[0].clone() if original is nn.Module else original.forward(module, *args, **kwargs)


def _is_wrapped(function: Any) -> bool:
    """Whether its module has asked `torch.fx` not to look inside, which a trace with values can."""
    is_foreign = isinstance(function, FunctionType) and not function.__module__.startswith(_LIBRARY_NAMES)
    return is_foreign and getattr(function.__globals__.get(function.__name__), "__wrapped__", None) is function


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
