"""Split a model, as traced in `eval()`, between the device and the host."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from inspect import signature
from types import FunctionType
from typing import Any

from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from qemu_tidl.errors import TidlError
from qemu_tidl.frontends.from_torch.constants import Constant
from qemu_tidl.frontends.from_torch.dependence import Varies, holds_tensors, op_name
from qemu_tidl.frontends.from_torch.lowering import Lowering
from qemu_tidl.frontends.from_torch.sketch import Activations, Sketch
from qemu_tidl.frontends.from_torch.tracing import Traced, ancestors
from qemu_tidl.graph import ops
from qemu_tidl.graph.share import HostShare
from qemu_tidl.nn.base import DeviceModule, Refusal
from qemu_tidl.nn.boundary import Input, Output
from qemu_tidl.nn.recording import Provenance
from qemu_tidl.nn.work import Work, host_share
from qemu_tidl.targets.base import HOST_FIX, Finding, Span, Target

# These look at a size only to tell what is meant, and mean the same at any other.
_SIZE_FREE = {"view", "reshape", "flatten", "unflatten", "interpolate"}
_MOST_NAMES_SHOWN = 3
DROPOUTS = ("dropout", "dropout2d")


@dataclass(frozen=True)
class Options:
    """Those of `qt.prepare`."""

    target: Target
    host: Collection[str] = ()
    cut_after: Collection[str] = ()
    input_range: Span | None = None


class Assembly:
    """Every traced node is a constant, a number, a tensor on the host, or a tensor on the device."""

    def __init__(self, traced: Traced, constants: dict[fx.Node, Any], options: Options) -> None:
        self.traced, self.constants, self.options, self.sketch = traced, constants, options, Sketch(options.target)
        self.on_device: dict[fx.Node, Any] = {}
        self.entered: dict[fx.Node, Activations] = {}
        self.steps: dict[fx.Node, list[str]] = {}
        """The names of the steps of the sketch that each node became."""
        self._named = [node for name in options.cut_after for node in traced.module_outputs[name]]
        self._needed = ancestors([traced.result, *self._named], traced.read_by)
        self._behind_cut: set[fx.Node] = set()
        self._split()
        self._on_host = [x for x in traced.nodes if x in self._needed and x not in self.on_device]
        self.outputs = self._outputs()
        # A layer takes in nothing behind a tensor that the model returns, nor across the end of `torch.no_grad()`.
        block = traced.without_gradients
        kept = [*traced.result.all_input_nodes, *(x for x in block if not block.issuperset(x.users))]
        self.graph, self.modules = self.sketch.merged(self.outputs, self._data_ids(kept))

    def _split(self) -> None:
        traced = self.traced
        wanted = ancestors(self._named, traced.read_by) if self._named else self._needed
        for node in traced.nodes[:-1]:
            if node not in self._needed or node in traced.arguments or node in self.constants:
                continue
            inputs, count = traced.read_by(node), len(self.sketch.names)
            path, module = traced.owner(node) if node.op == "call_module" else (None, None)
            stays = node not in wanted or isinstance(module, Output) or path in self.options.host
            stays |= not holds_tensors(traced.values[node])
            if isinstance(module, Input):
                self._enter(inputs[0], module)
                self.on_device[node] = self.entered[inputs[0]]
            elif self._behind_cut.intersection(inputs) or (stays and any(x in self.on_device for x in inputs)):
                self._behind_cut.add(node)
            elif not stays and (lowered := self._lower(node, module)) is not None:
                self.on_device[node], self.steps[node] = lowered, self.sketch.names[count:]

    def _outputs(self) -> list[int]:
        """With `cut_after`, what the model merely returns is none."""
        traced, readers = self.traced, self._on_host[:-1] if self._named else self._on_host
        named = [x for x in traced.result.all_input_nodes if x in self._named] + self._named
        leaving = [*(x for node in readers for x in traced.read_by(node)), *named]
        for node in filter(self.on_device.__contains__, dict.fromkeys(leaving)):
            self._put_in_order(node)
        outputs = self._data_ids(leaving)
        if not outputs:
            raise TidlError(
                "Nothing of this model would run on the device, or its result reads nothing that would. Move the cut."
            )
        return outputs

    def _put_in_order(self, node: fx.Node) -> None:
        """So that the application gets an output as the model has it."""
        own, count = self.on_device[node], len(self.sketch.names)
        layouts = Lowering(self.sketch, self.traced.name(node), None, set())
        if layouts._rearranges and any(isinstance(x, Activations) and x.own_view for x in tree_leaves(own)):
            if not all(x.view.keeps_frames_apart for x in tree_leaves(own) if x):
                problem = "it leaves the device with the batch behind another axis"
                raise Refusal(self.traced.name(node), problem, "Put the batch first, or cut the model in front of that")
            self.on_device[node] = tree_map_only(Activations, lambda x: layouts.plain(x, is_output=True), own)
            self.steps[node] = self.steps[node] + self.sketch.names[count:]

    def _data_ids(self, nodes: Sequence[fx.Node]) -> list[int]:
        tensors = tree_leaves([self.on_device[node] for node in nodes if node in self.on_device])
        return list(dict.fromkeys(x.data_id for x in tensors if x))

    def _enter(self, node: fx.Node, module: Input | None = None) -> None:
        value, arguments = self.traced.values[node], self.traced.arguments
        if node in self.on_device or node in self._behind_cut:
            raise Refusal(
                self.traced.name(node), "the device would run in two parts, around the host's code", "Move the cut"
            )
        if value.dim() not in (2, 4):
            shape = ops.shape_text(("N", *value.shape[1:])) if value.dim() else "a single number"
            raise Refusal(
                f"input{arguments.index(node)}" if node in arguments else self.traced.name(node),
                f"it would enter the device as {shape}, which needs N x C x H x W or N x features",
                "Reshape it in a module of its own, and name that in host=[...]",
            )
        module = module or Input(self.options.input_range)
        module.model_target = self.sketch.target
        module.name = f"input{arguments.index(node)}" if node in arguments and len(arguments) > 1 else "input"
        self.entered[node] = self.sketch.enter(module.name, module, value)

    def _operand(self, node: fx.Node) -> Any:
        if node in self.on_device:
            return self.on_device[node]
        if not isinstance(value := self.traced.values[node], Tensor):
            return value
        if node in self.constants:
            return self.constants[node]
        if node not in self.entered:
            self._enter(node)
        return self.entered[node]

    def _lower(self, node: fx.Node, module: nn.Module | None) -> Any:
        """None if it reads no values of the frame's, or only unpacks what a module on the host returned."""
        traced, value = self.traced, self.traced.values[node]
        if op_name(node) == "getitem" and not isinstance(traced.values[node.all_input_nodes[0]], Tensor):
            container = self.on_device.get(node.all_input_nodes[0])
            part = container and container[fx.map_arg(node.args[1], traced.values.__getitem__)]
            if container and part is None and isinstance(value, Tensor):
                raise Refusal(traced.name(node), "qemu_tidl does not return an attention's weights", HOST_FIX)
            return part
        reads = [x for x in traced.read_by(node) if holds_tensors(traced.values[x]) and x not in self.constants]
        if not reads:
            return None
        # A tensor that only lends its type or size stays where it is.
        operands = {x: self._operand(x) for x in node.all_input_nodes if x in reads or x in self.constants}
        try:
            return self._lower_call(node, module, operands)
        except TidlError as error:
            problem, fix = (
                (error.problem, error.fix) if isinstance(error, Refusal) else (str(error).rstrip("."), HOST_FIX)
            )
            inputs = [x for x in tree_leaves([*operands.values()]) if isinstance(x, Activations)]
            if not inputs:  # it reads a container that the host made
                raise Refusal(traced.name(node), problem, fix) from None
            return self.sketch.refuse(traced.name(node), problem, fix, inputs, value)

    def _lower_call(self, node: fx.Node, module: nn.Module | None, operands: dict[fx.Node, Any]) -> Any:
        traced, name, function = self.traced, self.traced.name(node), op_name(node)
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: operands.get(x, traced.values[x]))  # type: Any, Any
        args, kwargs = fx.node.map_aggregate((args, kwargs), self._number)
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Activations)]
        if node in traced.untraced:
            raise traced.untraced[node]
        if node in traced.aliases.seen:
            raise self._aliased(node)
        users = [user for user in node.users if user not in traced.effects and node in traced.read_by(user)]
        lowering = Lowering(self.sketch, name, traced.values[node], set(map(op_name, users)), _feeds_softmax(node))
        if isinstance(module, DeviceModule):
            return lowering._place(module, *inputs)
        if inputs and _acts_only_in_training(node, traced):
            return inputs[0]
        varies = traced.numbers.of(*node.all_input_nodes)
        if Varies.VALUES in varies or (varies and function not in _SIZE_FREE):
            cause = "a tensor's values" if Varies.VALUES in varies else "the batch's size"
            raise Refusal(name, f"it depends on {cause}", "The device runs one frame: move it into the loss")
        return lowering.lower(function, args, dict(kwargs))

    def _number(self, operand: Any) -> Any:
        """What `.item()` took out of a parameter or a buffer."""
        return value if isinstance(operand, Constant) and not holds_tensors(value := operand()) else operand

    def _aliased(self, reader: fx.Node) -> Refusal:
        write = self.traced.aliases.seen[reader][0]
        return Refusal(
            self.traced.name(write),
            f"a tensor is changed in place through a view or an alias, at {self.traced.lines[write]}, and read later",
            "Compute a new tensor instead, or do it on the host, behind cut_after=[...]",
        )

    # What the user is told.

    def provenance(self) -> Provenance:
        traced, findings = self.traced, []
        for node in self._on_host:
            if any(write in self.on_device for write in traced.aliases.seen.get(node, ())):
                refusal = self._aliased(node)
                findings.append(Finding("error", refusal.name, "unsupported", refusal.problem, refusal.fix))
        frames = len(traced.values[traced.arguments[0]])
        host, device = (sum((traced.work[x] for x in nodes), Work()) for nodes in (self._on_host, self.on_device))
        share = host_share(host, host + device, frames)
        lines = {step: traced.lines[x] for x, steps in self.steps.items() for step in steps if traced.is_function(x)}
        return Provenance(lines, share, (*findings, *self._taken_along(share)))

    def _taken_along(self, share: HostShare) -> list[Finding]:
        """A module on the host takes along all that depends on it, which may be most of the network."""
        traced, host, behind = self.traced, self.options.host, {}  # type: Traced, Any, dict[fx.Node, str]
        for node in self._on_host:
            causes = [behind[x] for x in traced.read_by(node) if x in behind]
            if node in self._behind_cut and (causes or traced.owner(node)[0] in host):
                behind[node] = causes[0] if causes else traced.name(node)
        taken = [x for x in behind if traced.work[x].layers and traced.owner(x)[0] not in host]
        if self.options.cut_after or not taken:
            return []
        names = list(dict.fromkeys(map(traced.name, taken)))
        shown = ", ".join(f"'{name}'" for name in names[:_MOST_NAMES_SHOWN]) + " and more" * (
            len(names) > _MOST_NAMES_SHOWN
        )
        problem = f"on the host, it takes along {shown}, which you did not name. {str(share).rstrip('.')}"
        return [Finding("error", behind[taken[0]], "taken-along", problem, f"If you mean that, {self._consent(taken)}")]

    def _consent(self, taken: Sequence[fx.Node]) -> str:
        traced = self.traced
        by_output = {node: path for path, nodes in reversed(traced.module_outputs.items()) for node in nodes}
        ends = [x for x in self.on_device if set(self._data_ids([x])) & set(self.outputs)]
        cut = {tuple(self._data_ids([x])): by_output[x] for x in ends if x in by_output}
        if {data_id for ids in cut for data_id in ids} >= set(self.outputs):
            return f"say so with cut_after={list(dict.fromkeys(cut.values()))}"
        busy = {path for node in self.on_device for path, _ in traced.scopes[node]}
        free = (next((path for path, _ in traced.scopes[node] if path not in busy), None) for node in taken)
        return f"add {list(dict.fromkeys(filter(None, free)))} to host"


def _feeds_softmax(node: fx.Node) -> bool:
    readers = [x for x in node.users if op_name(x) not in ("size", "getattr")]
    return bool(readers) and all(
        op_name(x) == "softmax" or (op_name(x) in ("view", "reshape") and _feeds_softmax(x)) for x in readers
    )


def _acts_only_in_training(node: fx.Node, traced: Traced) -> bool:
    """Such as torchvision's `stochastic_depth`. The dropouts that the engine has keep their place."""
    is_idle = traced.values[node] is traced.values[node.all_input_nodes[0]] and node not in traced.aliases.writes
    if not (is_idle and isinstance(node.target, FunctionType)) or op_name(node) in DROPOUTS:
        return False
    return "training" in signature(node.target).parameters
