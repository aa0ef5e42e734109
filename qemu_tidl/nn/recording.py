"""A user's model as the device sees it: its `DeviceModel`, and every tensor on one batch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel
from torch.utils._pytree import tree_leaves

from qemu_tidl.engine.deployed import deployed
from qemu_tidl.engine.device_model import DeviceModel
from qemu_tidl.engine.fixed_tensor import FixedTensor, refuse_non_finite
from qemu_tidl.engine.node import Node
from qemu_tidl.engine.state import LayerState
from qemu_tidl.errors import TidlError
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph
from qemu_tidl.graph.share import HostShare
from qemu_tidl.nn.base import DeviceModule
from qemu_tidl.nn.carrier import Carrier
from qemu_tidl.nn.tape import Tape, taping
from qemu_tidl.nn.work import WorkCounter, host_share
from qemu_tidl.targets.base import Finding, Network, Target


@dataclass(frozen=True)
class Provenance:
    """How a graph relates to the user's model."""

    lines: Mapping[str, str] = field(default_factory=dict)
    """For each layer that no module stands for, the line of code that made it."""
    host: HostShare = field(default_factory=HostShare)
    findings: Sequence[Finding] = ()
    """What is wrong with the split between the device and the host."""

    def located(self, findings: Iterable[Finding]) -> list[Finding]:
        def with_line(finding: Finding) -> Finding:
            line = self.lines.get(finding.layer) or self.lines.get(finding.layer.rpartition(".")[0])
            return (
                replace(finding, problem=f"{finding.problem} ({line})")
                if line and line not in finding.problem
                else finding
            )

        return [*map(with_line, findings)]


@dataclass(frozen=True)
class Recording:
    model: DeviceModel
    tensors: dict[int, FixedTensor]
    """In float, unless it is what `exact` returned."""
    result: Any
    """What the user's model returned, in float."""
    entered: dict[int, int]
    """For each of the model's arguments that the device reads as it is, by position: its data id."""
    returned: dict[int, int]
    """The same for each leaf of `result` that is an output of the device."""
    twins: Sequence[tuple[int, LayerState]] = ()
    """An input that several drop-ins read has a state in each. These are the further ones, with its data id."""
    stored: Network | None = None
    provenance: Provenance = field(default_factory=Provenance)
    front: Any = None
    """From the model's arguments to the device's real inputs."""

    @property
    def target(self) -> Target:
        return self.model.target

    @property
    def graph(self) -> Graph:
        return self.model.graph

    @property
    def nodes(self) -> Sequence[Node]:
        return self.model.nodes

    @property
    def device(self) -> torch.device:
        return self.tensors[0].values.device

    @property
    def network(self) -> Network:
        """What the device stores. Only an exact recording has it."""
        assert self.stored
        return self.stored

    @property
    def has_refusals(self) -> bool:
        is_refused = any(isinstance(layer.op, ops.Unsupported) for layer in self.graph.layers)
        return is_refused or bool(self.provenance.findings)

    def violations(self) -> list[Finding]:
        return self.provenance.located([*self.target.violations(self.graph), *self.provenance.findings])

    def refusals(self) -> list[Finding]:
        """The violations under which the model does not even run."""
        return self.provenance.located([*self.model.refusals, *self.provenance.findings])

    def states(self) -> Iterator[tuple[Node, LayerState]]:
        """Every state that has a range, with its node."""
        yield from ((node, node.state) for node in self.nodes if node.state.range is not None)
        yield from ((self.nodes[data_id], state) for data_id, state in self.twins)

    def placements(self) -> Iterator[tuple[Node, LayerState, Any]]:
        """Every state whose layer may run alone, with the placement that the whole graph gives it."""
        placements = self.target.placements(self.graph)
        for node, placement in zip(self.nodes, placements, strict=True):
            if node.layer.op.has_range and node.placement is None:
                yield node, node.state, placement
        yield from ((self.nodes[data_id], state, placements[data_id]) for data_id, state in self.twins)

    def place(self) -> None:
        """Tell the drop-ins about their neighbours."""
        for _, state, placement in self.placements():
            state.placement = placement

    @torch.no_grad()
    def exact(self) -> "Recording":
        """The same batch in the device's integers, with the layers that the plan adds."""
        inputs = {data_id: self.tensors[data_id] for data_id in self.graph.inputs}
        for data_id, x in inputs.items():
            refuse_non_finite(self.graph.tensor_name(data_id), x.values.aminmax())
        exact = self.model.exact(self.device)
        for data_id, state in self.twins:
            twin = self.model.integer_layer(replace(self.nodes[data_id], state=state), [], self.device)
            if twin.formula.output != exact.formats[data_id]:
                raise TidlError("Two layers quantize one input differently. Put one qt.nn.Input in front of both.")
        values = exact.run({data_id: x.values for data_id, x in inputs.items()}, keep_all=True)
        model = DeviceModel(self.target, exact.nodes, exact.graph.outputs)
        tensors = {data_id: model.tensor(data_id, x, exact.formats[data_id], inputs) for data_id, x in values.items()}
        returned = {index: exact.numbers[data_id] for index, data_id in self.returned.items()}
        return replace(self, model=model, tensors=tensors, returned=returned, stored=exact.network)


def as_arguments(example: Any) -> tuple[Tensor, ...]:
    """A model's positional arguments, from one tensor or from a tuple of them."""
    arguments = tuple(example) if isinstance(example, tuple | list) else (example,)
    if not arguments or not all(isinstance(argument, Tensor) for argument in arguments):
        raise TidlError(f"The example must be a tensor, or a tuple of one per input; got {type(example).__name__}.")
    return arguments


def unwrapped(model: nn.Module) -> nn.Module:
    """Without what `torch.compile`, `AveragedModel` and the parallel wrappers put around it."""
    if not isinstance(model, nn.Module):
        remedy = "program.save writes its files" if hasattr(model, "network") else "Pass what qt.prepare returns"
        raise TidlError(f"This needs a torch model, and got a {type(model).__name__}. {remedy}.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel | AveragedModel):
        return unwrapped(model.module)
    return unwrapped(inner) if (inner := model._modules.get("_orig_mod")) else model


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """In `eval()` without gradients; afterwards each module is back in its own mode, and a new one in its parent's."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        _restore_modes(model, modes, modes[model])


def _restore_modes(module: nn.Module, modes: Mapping[nn.Module, bool], default: bool) -> None:
    vars(module)["training"] = modes.get(module, default)
    for child in module.children():
        _restore_modes(child, modes, module.training)


def without_tf32() -> AbstractContextManager[None]:
    """For checks that compare two float results: cuDNN keeps ten bits by default, which deep models amplify."""
    return torch.backends.cudnn.flags(enabled=False)


def record(model: nn.Module, arguments: Sequence[Tensor]) -> Recording:
    """Run the model once, in float and in `eval()`. A prepared model has its graph; any other is run on a tape."""
    model = unwrapped(model)
    is_prepared = hasattr(type(model), "own_recording")
    if not is_prepared and not any(isinstance(module, LayerState) for module in model.modules()):
        raise TidlError("The model has no device layers. Pass it through qt.prepare, or build it from qt.nn.")
    device = next(chain(model.buffers(), model.parameters(), arguments)).device
    arguments = [argument.to(device) for argument in arguments]
    with evaluating(model):
        if is_prepared:
            return model.own_recording(arguments)  # type: ignore[operator]
        for name, module in model.named_modules():
            if isinstance(module, DeviceModule) and not module.sources:
                module.name = name or type(module).__name__
        with taping(tape := Tape(arguments)), WorkCounter() as counter:
            result = model(*arguments)
    share = host_share(counter.work - tape.on_device.work, counter.work, len(arguments[0]))
    recording = _from_tape(tape, result)
    return replace(recording, provenance=Provenance(host=share), front=partial(_front, model, recording))


class _Entered(Exception):
    """Ends a pass as soon as it has made all the device's inputs."""


def _front(model: nn.Module, recording: Recording, arguments: Sequence[Tensor]) -> list[Tensor]:
    reals = {data_id: arguments[index] for index, data_id in recording.entered.items()}

    def note(data_id: int, _: nn.Module, given: Sequence[Tensor]) -> None:
        reals[data_id] = given[0]
        if len(reals) == len(recording.graph.inputs):
            raise _Entered

    with ExitStack() as hooks, suppress(_Entered):
        for data_id in recording.graph.inputs:
            hooks.enter_context(recording.nodes[data_id].state.register_forward_pre_hook(partial(note, data_id)))
        model(*arguments)
    return [reals[data_id] for data_id in recording.graph.inputs]


def is_chaotic(run: Callable[[Sequence[Tensor]], Recording], arguments: Sequence[Tensor]) -> bool:
    """Whether float32's own rounding shows in the outputs, as in a very deep untrained network.

    No two ways of computing such a model in float agree, so comparing them proves nothing.
    """
    first, second = run(arguments), run([argument.float() * (1 + 1e-6) for argument in arguments])
    pairs = [(first.tensors[i].values, second.tensors[i].values) for i in first.graph.outputs]
    return any((a - b).norm() > 1e-4 * a.norm() for a, b in pairs)


def _from_tape(tape: Tape, result: Any) -> Recording:
    # Each drop-in quantizes a raw argument itself, and the device does it once.
    first = {id(real): data_id for data_id, real in reversed(tape.entries.items())}
    twins = {data_id: first[id(real)] for data_id, real in tape.entries.items() if first[id(real)] != data_id}
    order = {first[id(x)]: index for index, x in enumerate(tape.arguments) if id(x) in first}
    nodes, outputs, numbers, _ = deployed(tape.nodes, _outputs(tape, result), order, twins)
    targets = {tape.tensors[data_id].target for data_id in numbers}
    if len(targets) > 1:
        raise TidlError(f"The model's first layers are for different targets: {targets}. Give them all the same one.")
    exits = {id(real): fixed for fixed, real in tape.exits}
    leaves = (leaf.fixed if isinstance(leaf, Carrier) else exits.get(id(leaf)) for leaf in tree_leaves(result))
    return Recording(
        DeviceModel(targets.pop(), nodes, outputs),
        dict(sorted({new: tape.tensors[old] for old, new in numbers.items()}.items())),
        result,
        {index: numbers[data_id] for data_id, index in order.items() if data_id in numbers},
        {index: numbers[x.data_id] for index, x in enumerate(leaves) if x},
        [(numbers[i], x.state) for x in tape.nodes if (i := x.layer.outputs[0]) in twins and i in numbers],
    )


def _outputs(tape: Tape, result: Any) -> list[int]:
    returned = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    carried = [leaf.fixed for leaf in returned if isinstance(leaf, Carrier) and leaf.fixed]
    if not tape.exits and (len(carried) < len(returned) or not carried):
        cause = f"'{tape.last_float_op}'" if tape.last_float_op else "an operation"
        raise TidlError(
            f"The model returns a tensor that {cause} computed in float, outside qt.nn. Use the qt.nn layer for "
            "it, pass the model through qt.prepare, or put qt.nn.Output in front of code meant for the host."
        )
    return [fixed.data_id for fixed in [*(fixed for fixed, _ in tape.exits), *carried]]
