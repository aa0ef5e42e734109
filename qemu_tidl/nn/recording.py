"""A model as the device sees it: the graph of one forward pass, with the stage behind each layer."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.gradients import Mask
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph
from qemu_tidl.nn.base import DeviceModule
from qemu_tidl.nn.boundary import Input
from qemu_tidl.nn.carrier import Carrier
from qemu_tidl.nn.fixed_tensor import FixedTensor
from qemu_tidl.nn.stage import Stage
from qemu_tidl.nn.tape import Call, Tape, taping
from qemu_tidl.targets.base import Network, Target


@dataclass(frozen=True)
class Recording:
    target: Target
    graph: Graph
    calls: tuple[Call, ...]
    """One per layer of the graph."""
    tensors: dict[int, FixedTensor]
    inputs: dict[int, list[Input]]
    """For each input of the graph, the stages that quantize it."""
    result: Any
    """What the model returned."""
    entered: dict[int, int]
    """For each of the model's arguments that the device reads as it is, by position: its data id."""
    returned: dict[int, int]
    """The same for each leaf of `result` that is an output of the device."""

    @property
    def device(self) -> torch.device:
        return self.tensors[0].values.device

    @property
    def has_refusals(self) -> bool:
        return any(isinstance(layer.op, ops.Unsupported) for layer in self.graph.layers)

    def stages(self) -> Iterator[tuple[Call, Stage]]:
        """Every stage with its call. An input that several drop-ins read has a stage in each."""
        for call in self.calls:
            for stage in self.inputs.get(call.layer.outputs[0], [call.stage]):
                yield call, stage

    def specialize(self) -> None:
        """Tell each stage how the target treats its layer, now that the neighbours are known."""
        for call, stage in self.stages():
            stage.target = self.target.for_layer(self.graph, call.layer)
            readers = self.graph.consumers[call.layer.outputs[0]]
            if call.stage.range is not None and readers and all(layer.op == ops.Eltwise("sum") for layer in readers):
                call.stage.mask = Mask.BYTES

    @property
    def network(self) -> Network:
        """Only for a recording that was not made in float."""
        return self.target.legalize(Network(self.target, self.graph, tuple(call.record for call in self.calls)))


def as_arguments(example: Any) -> tuple[Tensor, ...]:
    """A model's positional arguments, from one tensor or from a tuple of them."""
    arguments = tuple(example) if isinstance(example, tuple | list) else (example,)
    if not arguments or not all(isinstance(argument, Tensor) for argument in arguments):
        raise TidlError(f"The example must be a tensor, or a tuple of one per input; got {type(example).__name__}.")
    return arguments


def unwrapped(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel) else model


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """In `eval()` without gradients; afterwards each module is back in its own mode."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def without_tf32() -> AbstractContextManager[None]:
    """For checks that compare two float results: cuDNN keeps ten bits by default, which deep models amplify."""
    return torch.backends.cudnn.flags(enabled=False)


def record(model: nn.Module, arguments: Sequence[Tensor], in_float: bool = False) -> Recording:
    """Run the model once in `eval()`, and keep the layers that its outputs depend on."""
    model = unwrapped(model)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, DeviceModule)}
    if not layers:
        raise TidlError("The model has no device layers. Pass it through qt.prepare, or build it from qt.nn.")
    for name, module in layers.items():
        if not module.sources:
            module.name = name or type(module).__name__
    device = next(model.buffers()).device
    tape = Tape(in_float, arguments=[argument.to(device) for argument in arguments])
    with taping(tape), evaluating(model):
        result = model(*tape.arguments)
    return _finished(tape, _outputs(tape, result), result)


def is_chaotic(model: nn.Module, arguments: Sequence[Tensor]) -> bool:
    """Whether float32's own rounding shows in the outputs, as in a very deep untrained network.

    No two ways of computing such a model in float agree, so comparing them proves nothing.
    """
    nudged = [argument.float() * (1 + 1e-6) for argument in arguments]
    first, second = (record(model, inputs, in_float=True) for inputs in (arguments, nudged))
    pairs = [(first.tensors[i].values, second.tensors[i].values) for i in first.graph.outputs]
    return any((a - b).norm() > 1e-4 * a.norm() for a, b in pairs)


def _outputs(tape: Tape, result: Any) -> list[int]:
    returned = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    carried = [leaf.fixed for leaf in returned if isinstance(leaf, Carrier) and leaf.fixed]
    if not tape.exits and (len(carried) < len(returned) or not carried):
        cause = f"'{tape.last_float_op}'" if tape.last_float_op else "an operation"
        raise TidlError(
            f"The model returns a tensor that {cause} computed in float, outside qt.nn. Use the qt.nn layer for "
            "it, pass the model through qt.prepare, or put qt.nn.Output in front of code meant for the host."
        )
    return list(dict.fromkeys(fixed.data_id for fixed in [*(fixed for fixed, _ in tape.exits), *carried]))


def _finished(tape: Tape, outputs: list[int], result: Any) -> Recording:
    twins = _twin_inputs(tape)
    calls = [_rewired(call, twins) for call in tape.calls if call.layer.outputs[0] not in twins]
    outputs = [twins.get(data_id, data_id) for data_id in outputs]
    calls = _with_flat_pools(_needed(calls, outputs), outputs)
    position = {id(argument): index for index, argument in enumerate(tape.arguments)}
    # Inputs come first, in the order of the model's arguments.
    calls.sort(
        key=lambda call: (
            position.get(id(tape.entries.get(call.layer.outputs[0])), len(position)) + bool(call.layer.inputs)
        )
    )
    numbers = {old: new for new, old in enumerate(data_id for call in calls for data_id in call.layer.outputs)}
    calls = list(_uniquely_named([_rewired(call, numbers) for call in calls]))
    targets = {tape.tensors[data_id].target for data_id in numbers}
    if len(targets) > 1:
        raise TidlError(f"The model's first layers are for different targets: {targets}. Give them all the same one.")
    inputs: dict[int, list[Input]] = {}
    for call in tape.calls:
        data_id = twins.get(call.layer.outputs[0], call.layer.outputs[0])
        if isinstance(call.stage, Input) and data_id in numbers:
            inputs.setdefault(numbers[data_id], []).append(call.stage)
    graph = Graph(tuple(call.layer for call in calls), tuple(numbers[data_id] for data_id in outputs))
    entered = {position[id(x)]: numbers[old] for old, x in tape.entries.items() if id(x) in position and old in numbers}
    exits = {id(real): fixed for fixed, real in tape.exits}
    leaves = (leaf.fixed if isinstance(leaf, Carrier) else exits.get(id(leaf)) for leaf in tree_leaves(result))
    returned = {index: numbers[twins.get(x.data_id, x.data_id)] for index, x in enumerate(leaves) if x}
    tensors = {new: tape.tensors[old] for old, new in numbers.items()}
    return Recording(targets.pop(), graph, tuple(calls), tensors, inputs, result, entered, returned)


def _twin_inputs(tape: Tape) -> dict[int, int]:
    """Each drop-in layer quantizes a raw argument itself, and the device does it once."""
    first: dict[int, int] = {}
    twins = {}
    for data_id, real in tape.entries.items():
        original = first.setdefault(id(real), data_id)
        if original != data_id:
            twins[data_id] = original
            if tape.tensors[data_id].format != tape.tensors[original].format:
                raise TidlError("Two layers quantize one input differently. Put one qt.nn.Input in front of both.")
    return twins


def _rewired(call: Call, numbers: dict[int, int]) -> Call:
    inputs, outputs = (tuple(numbers.get(i, i) for i in ids) for ids in (call.layer.inputs, call.layer.outputs))
    return replace(call, layer=replace(call.layer, inputs=inputs, outputs=outputs))


def _needed(calls: list[Call], outputs: list[int]) -> list[Call]:
    wanted, kept = set(outputs), []
    for call in reversed(calls):
        if wanted.intersection(call.layer.outputs):
            wanted.update(call.layer.inputs)
            kept.append(call)
    return kept[::-1]


def _with_flat_pools(calls: list[Call], outputs: list[int]) -> list[Call]:
    """A global pool writes a flat tensor itself, as in TI's files, where only a Flatten reads it."""
    graph = Graph(tuple(call.layer for call in calls), tuple(outputs))
    merged, absorbed = [], set()
    for call in calls:
        layer, reader = call.layer, graph.sole_reader(call.layer.outputs[0])
        if isinstance(layer.op, ops.GlobalPool) and reader and isinstance(reader.op, ops.Flatten):
            absorbed.add(reader)
            call = replace(call, layer=replace(layer, op=replace(layer.op, flat=True), outputs=reader.outputs))
        if layer not in absorbed:
            merged.append(call)
    return merged


def _uniquely_named(calls: list[Call]) -> Iterator[Call]:
    seen: Counter[str] = Counter()
    for call in calls:
        name = call.layer.name
        unique = f"{name}#{seen[name] + 1}" if seen[name] else name
        seen[name] += 1
        yield replace(call, layer=replace(call.layer, name=unique, sources=call.layer.sources or (name,)))
