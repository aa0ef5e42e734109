"""Split a traced model between the device and the host, and put the two parts into one module."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves, tree_map

from qemu_tidl.errors import TidlError
from qemu_tidl.frontends.from_torch.assumptions import SIZE_QUERIES, Axes, op_name
from qemu_tidl.frontends.from_torch.constants import Constant, call_method
from qemu_tidl.frontends.from_torch.device_part import DevicePart, Entrance, Wired
from qemu_tidl.frontends.from_torch.lowering import Lowering
from qemu_tidl.frontends.from_torch.prepared import Instruction, Prepared, Slot
from qemu_tidl.frontends.from_torch.sketch import Activations, Detach, Sketch
from qemu_tidl.frontends.from_torch.tracing import Traced, attribute_path
from qemu_tidl.nn.base import DeviceModule, Refusal
from qemu_tidl.nn.boundary import Input, Output
from qemu_tidl.targets.base import Span, Target

# These look at a size only to tell what is meant, and mean the same at any other.
_SIZE_FREE = {"view", "reshape", "flatten", "interpolate"}


class Assembly:
    """Every traced node is a constant, a size, a tensor on the host, or a tensor on the device."""

    def __init__(self, traced: Traced, prepared: Prepared, target: Target, input_range: Span | None) -> None:
        self.traced, self.prepared, self.sketch = traced, prepared, Sketch(target)
        self.input_range = input_range
        self._returned = set(_nodes(traced.result))
        self.constants: dict[fx.Node, Any] = {}
        self.on_device: dict[fx.Node, Any] = {}
        self.entered: dict[fx.Node, Activations] = {}
        self.slots = {node: Slot(index) for index, node in enumerate(traced.arguments)}
        self._new_slots = map(Slot, count(len(traced.arguments)))

    def build(self, host: Collection[str], cut_after: Collection[str]) -> None:
        needed = _ancestors(_nodes(self.traced.result), stop=self.traced.arguments)
        wanted = (
            _ancestors(node for name in cut_after for node in self.traced.module_outputs[name]) if cut_after else needed
        )
        behind_cut: set[fx.Node] = set()
        for node in self.traced.nodes:
            inputs = node.all_input_nodes
            if node not in needed or node in self.slots:
                continue
            if node.op != "call_module" and all(x in self.constants for x in inputs):
                self.constants[node] = self._constant(node)
            elif self._holds_tensors(node):
                module = self._module(node)
                kept = (
                    node not in wanted
                    or isinstance(module, Output)
                    or (module is not None and attribute_path(node) in host)
                )
                if isinstance(module, Input):
                    self._enter(inputs[0], module)
                    self.on_device[node] = self.entered[inputs[0]]
                elif behind_cut.intersection(inputs) or (kept and any(x in self.on_device for x in inputs)):
                    behind_cut.add(node)
                elif not kept and (lowered := self._lower(node, module)) is not None:
                    self.on_device[node] = self._detached(node, lowered)
        self._install()

    def _detached(self, node: fx.Node, lowered: Any) -> Any:
        """At the end of a `torch.no_grad()` block."""
        block = self.traced.without_gradients
        if node not in block or not isinstance(lowered, Activations) or (node.users and block.issuperset(node.users)):
            return lowered
        return self.sketch.place(f"{self._name(node)}.detach", Detach(), [lowered])

    def _holds_tensors(self, node: fx.Node) -> bool:
        return any(isinstance(leaf, Tensor) for leaf in tree_leaves(self.traced.values[node]))

    def _module(self, node: fx.Node) -> nn.Module | None:
        return self.prepared.get_submodule(attribute_path(node) or "") if node.op == "call_module" else None

    def _function(self, node: fx.Node) -> Any:
        if node.op == "call_module":
            return _unchanged if isinstance(module := self._module(node), Output) else module
        return partial(call_method, str(node.target)) if node.op == "call_method" else node.target

    def _constant(self, node: fx.Node) -> Constant:
        if node.op != "get_attr":
            args, kwargs = fx.map_arg((node.args, node.kwargs), self.constants.__getitem__)  # type: Any, Any
            return Constant(self._function(node), args, dict(kwargs))
        path = attribute_path(node)
        if path is None:  # made inside `forward`; as a buffer it moves with the model
            path = str(node.target)
            self.prepared.register_buffer(path, self.traced.values[node], persistent=False)
        owner, _, name = path.rpartition(".")
        return Constant(getattr, (self.prepared.get_submodule(owner), name))

    def _name(self, node: fx.Node) -> str:
        path, owner = self.traced.owners[node]
        if hasattr(owner, "source_name"):  # set by the ONNX reader, whose names need not be valid module names
            return str(owner.source_name)
        is_one_op = node.op == "call_module" or type(owner).__module__.startswith("torch.nn.")
        is_one_op |= (
            not isinstance(owner, nn.Sequential)
            and op_name(node) in ("conv2d", "linear", "batch_norm")
            and bool(owner._parameters)
        )
        return path if path and is_one_op else f"{path}.{op_name(node)}".lstrip(".")

    def _enter(self, node: fx.Node, module: Input | None = None) -> None:
        value = self.traced.values[node]
        if node in self.on_device or value.dim() not in (2, 4):
            raise TidlError(
                f"The device's input has the shape {tuple(value.shape)}, and needs N x C x H x W or N x features."
            )
        if module is None:
            module = Input(self.input_range)
        module.model_target = self.sketch.target
        is_argument = node in self.traced.arguments and len(self.traced.arguments) > 1
        module.name = f"input{self.traced.arguments.index(node)}" if is_argument else "input"
        self.entered[node] = self.sketch.enter(module.name, module, value)

    def _operand(self, node: fx.Node) -> Any:
        if node in self.on_device:
            return self.on_device[node]
        value = self.traced.values[node]
        if not isinstance(value, Tensor):
            return value
        if node in self.constants:
            return self.constants[node]
        if node not in self.entered:
            self._enter(node)
        return self.entered[node]

    def _lower(self, node: fx.Node, module: nn.Module | None) -> Any:
        """None if the node only unpacks what a module on the host returned."""
        name, function, value = self._name(node), op_name(node), self.traced.values[node]
        if function == "getitem" and not isinstance(self.traced.values[node.all_input_nodes[0]], Tensor):
            container = self.on_device.get(node.all_input_nodes[0])
            return container and container[fx.map_arg(node.args[1], self.traced.values.__getitem__)]
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._operand)  # type: Any, Any
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Activations)]
        if not inputs:  # such as zeros in the input's size
            return None
        try:
            if isinstance(module, DeviceModule):
                return self.sketch.place(name, module, inputs)
            readers = {op_name(user) for user in node.users} | ({"return"} if node in self._returned else set())
            sizes = Axes.NONE if function in _SIZE_FREE else self.traced.sizes.of(*node.all_input_nodes)
            if function.endswith("_pool2d") and Axes.MAP in sizes and value.shape[2:] == (1, 1):
                function, args, kwargs, sizes = (
                    "adaptive_" + function.removeprefix("adaptive_"),
                    (args[0], 1),
                    {},
                    Axes.NONE,
                )
            if Axes.BATCH in sizes:
                raise Refusal(
                    name, "it depends on the batch's size", "The device runs one frame: move it into the loss"
                )
            self.traced.sizes.baked |= sizes
            takes_sizes = bool(self.traced.sizes.of(*node.all_input_nodes))
            return Lowering(self.prepared, self.sketch, name, value, readers, takes_sizes).lower(
                function, args, dict(kwargs)
            )
        except Refusal as refusal:
            examples = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
            outputs = self.sketch.refuse(name, refusal.problem, refusal.fix, inputs, examples)
            return outputs[0] if isinstance(value, Tensor) else outputs

    def _install(self) -> None:
        """The host's preprocessing, then the device's layers, then the rest of the host's code."""
        stop = [*self.on_device, *self.constants, *self.traced.arguments]
        before = _ancestors(self.entered, stop)
        after = _ancestors(_nodes(self.traced.result), stop)
        if not self.on_device or any(node in self.on_device for node in before):
            raise TidlError("Nothing of this model would run on the device, or only in two parts. Move the cut.")
        read = [self.on_device[node] for node in self.traced.nodes if node in after and node in self.on_device]
        layers = self.sketch.merged([x.data_id for x in tree_leaves(read)])
        exits: dict[int, Slot] = {}
        measured: dict[int, Slot] = {}
        instructions: list[Instruction] = []

        def from_device(table: dict[int, Slot], x: Activations) -> Slot:
            return table.setdefault(x.data_id, next(self._new_slots))

        def emit(function: Any, args: Any, kwargs: Any = None) -> Slot:
            instructions.append(Instruction(function, args, dict(kwargs or {}), result := next(self._new_slots)))
            return result

        def real(node: fx.Node) -> Any:
            if node in self.on_device and node not in self.slots:
                self.slots[node] = tree_map(partial(from_device, exits), self.on_device[node])
            elif node not in self.slots:
                self.slots[node] = emit(self.constants[node], ())
            return self.slots[node]

        def run_on_host(nodes: Collection[fx.Node]) -> None:
            for node in self.traced.nodes:
                if node in nodes and node not in self.slots and node not in stop:
                    source = self.on_device.get(node.all_input_nodes[0]) if node.all_input_nodes else None
                    if (
                        isinstance(source, Activations)
                        and op_name(node) in SIZE_QUERIES
                        and not self._holds_tensors(node)
                    ):
                        args: Any = (from_device(measured, source), *fx.map_arg(node.args[1:], real))
                    else:
                        args = fx.map_arg(node.args, real)
                    self.slots[node] = emit(self._on_host(node), args, fx.map_arg(node.kwargs, real))

        run_on_host(before)
        slots, count = {x.data_id: real(node) for node, x in self.entered.items()}, len(instructions)
        entrances, wired = [], []
        for layer, module in layers:
            self.prepared.adopt(layer.name, module)
            if isinstance(module, Input):
                index = slots[layer.outputs[0]].index
                entrances.append(
                    Entrance(module, layer.outputs[0], index if index < len(self.traced.arguments) else None)
                )
            else:
                assert isinstance(module, DeviceModule)
                wired.append(Wired(module, layer.inputs, layer.outputs))
        run_on_host(after)
        result = tree_map(lambda x: real(x) if isinstance(x, fx.Node) else x, self.traced.result)
        if not exits:
            raise TidlError("The model's result reads no value that the device would compute. Move the cut.")
        part = DevicePart(entrances, wired, list(exits), list(measured))
        on_device = Instruction(
            part, tuple(slots[x.number] for x in entrances), {}, (*exits.values(), *measured.values())
        )
        self.prepared.install(instructions[:count], on_device, instructions[count:], result)
        if Axes.MAP in self.traced.sizes.baked:
            self.prepared.fixed_sizes = [self.traced.values[node].shape[1:] for node in self.traced.arguments]

    def _on_host(self, node: fx.Node) -> Any:
        """The node's function, with what tracing in `eval()` and on one batch took out of it put back."""
        function, name, (path, owner) = self._function(node), op_name(node), self.traced.owners[node]
        if name in ("view", "reshape") and Axes.BATCH in self.traced.sizes.baked:
            first = tree_leaves(node.args[1:])[0]
            if isinstance(first, int) and first == len(self.traced.values[self.traced.arguments[0]]):
                raise TidlError(
                    f"'{self._name(node)}' reshapes by len(x) or int(x.shape[0]), which tracing turns into the "
                    "example's batch size. Write x.size(0) or x.shape[0]."
                )
        if "training" in node.kwargs and ("dropout" in name or isinstance(owner, nn.modules.batchnorm._BatchNorm)):
            function = partial(_in_mode_of, owner if path else self.prepared, function)
        return partial(_without_gradients, function) if node in self.traced.without_gradients else function


def _nodes(template: Any) -> list[fx.Node]:
    return [leaf for leaf in tree_leaves(template) if isinstance(leaf, fx.Node)]


def _ancestors(nodes: Iterable[fx.Node], stop: Sequence[fx.Node] = ()) -> set[fx.Node]:
    """The nodes and all that they depend on. Those in `stop` are included, but not looked behind."""
    found, pending, ends = set(), list(nodes), set(stop)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [] if node in ends else node.all_input_nodes
    return found


def _in_mode_of(owner: nn.Module, function: Any, *args: Any, **kwargs: Any) -> Any:
    is_live = owner.training and not getattr(owner, "frozen", False)
    return function(*args, **kwargs | {"training": kwargs["training"] or is_live})


def _without_gradients(function: Any, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        return function(*args, **kwargs)


def _unchanged(x: Tensor) -> Tensor:
    return x
