"""A prepared model's scripts. It traces the float model again whenever none of them fits a call."""

import difflib
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from qemu_tidl.engine.node import Node
from qemu_tidl.engine.state import LayerState
from qemu_tidl.errors import TidlError, warn
from qemu_tidl.fixed.sums import without_autocast
from qemu_tidl.frontends.from_torch import hooks
from qemu_tidl.frontends.from_torch.assembly import Assembly, Options
from qemu_tidl.frontends.from_torch.assumptions import Assumptions, Backup, Chance, Place
from qemu_tidl.frontends.from_torch.calls import PLAIN, Call
from qemu_tidl.frontends.from_torch.constants import constants_of, evaluated
from qemu_tidl.frontends.from_torch.device_part import Wired
from qemu_tidl.frontends.from_torch.homes import Homes
from qemu_tidl.frontends.from_torch.matching import Catalog
from qemu_tidl.frontends.from_torch.probing import Signature, are_close, float_result, probes, refuse_other_function
from qemu_tidl.frontends.from_torch.script import Script
from qemu_tidl.frontends.from_torch.scripting import Deployment, Scripting
from qemu_tidl.frontends.from_torch.tracing import Subject, Traced, trace
from qemu_tidl.graph.graph import Activation
from qemu_tidl.nn.base import DeviceModule, Refusal
from qemu_tidl.nn.recording import Recording, evaluating, is_chaotic, without_tf32
from qemu_tidl.nn.tape import taping
from qemu_tidl.targets.base import Finding, refuse_errors

_MOST_SIZES, _SIZES_IN_USE, _MOST_MODES = 64, 2, 4
"""How many sizes keep their scripts, how many keep integers or a plan too, and how many scripts a size keeps."""
_TORCH_OWN = set(dir(nn.Module())) - {"training", "forward"}


class Entry(NamedTuple):
    call: Call
    assumptions: Assumptions
    batch: int | None
    """The only size of batch that it serves, if the model's code made that a plain number."""
    script: Script
    quiet: Script
    """The same without hooks and other effects."""


@dataclass
class _Size:
    assumptions: Assumptions
    deployment: Deployment
    nodes: Sequence[Node]
    refusals: list[Finding]
    entries: list[Entry] = field(default_factory=list)
    last: Script | None = None

    def release(self) -> None:
        for entry in self.entries:
            entry.script.part.graphs.release()
            entry.quiet.part.graphs.release()


class Repertoire:
    """`model` is the float model. It shares its children with `prepared`, and takes its attributes from there."""

    def __init__(self, model: nn.Module, added: str, options: Options, example: Sequence[Tensor]) -> None:
        self.model, self.added, self.options = model, added, options
        self.example = tuple(map(Signature.of, example))
        self.traced_hooks: Collection[int] = ()
        """The ids of the hooks that are part of the graph."""
        self._modules: list[nn.Module] = []
        self._activations: dict[LayerState, Activation] = {}
        self._sizes: dict[Hashable, _Size] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sizes": {}}

    def script(
        self, prepared: nn.Module, arguments: Sequence[Any], call: Call, extras: Sequence[Any], quiet: bool
    ) -> Script:
        size, entry = self._find(prepared, arguments, call, extras)
        if not quiet:
            refuse_errors(size.refusals)
        script = entry.quiet if quiet else entry.script
        if script is not size.last and not quiet:  # training and `eval()` do not keep their weights side by side
            size.release()
            size.last = script
        return script

    def record(self, prepared: nn.Module, arguments: Sequence[Tensor]) -> Recording:
        size, entry = self._find(prepared, arguments)
        return entry.quiet.record(arguments, size.deployment.provenance)

    def nodes(self, prepared: nn.Module) -> Sequence[Node]:
        """The device's layers at the example's size."""
        device = next(prepared.buffers()).device
        arguments = [signature.zeros(device) for signature in self.example]
        with evaluating(prepared):
            return self._find(prepared, arguments)[0].nodes

    def rebuild_graphs(self) -> None:
        """A layer's form can depend on the state that it has loaded."""
        for size in self._sizes.values():
            for entry in size.entries:
                entry.script.part.graphs.clear()
                entry.quiet.part.graphs.clear()

    def synchronize(self, prepared: nn.Module) -> None:
        own = {*hooks.TABLES, "_modules", "_repertoire", "_compiled_call_impl", "forward"}
        vars(self.model).update({name: value for name, value in vars(prepared).items() if name not in own})
        vars(self.model)["_modules"] = {name: x for name, x in prepared._modules.items() if name != self.added}

    def _find(
        self, prepared: nn.Module, arguments: Sequence[Any], call: Call = PLAIN, extras: Sequence[Any] = ()
    ) -> tuple[_Size, Entry]:
        if len(arguments) != len(self.example):
            raise TidlError(f"The model was prepared for {len(self.example)} inputs, and got {len(arguments)}.")
        given = tuple(map(Signature.of, arguments))
        frames, batch = tuple(x[1:] for x in given), given[0].batch
        for key in ((frames, None), (frames, batch)):
            for entry in self._sizes[key].entries if key in self._sizes else ():
                if entry.call == call and entry.batch in (None, batch) and entry.assumptions.hold():
                    return self._use(key, entry), entry
        with _aside(given[0].device):
            if not all(size.assumptions.hold() for size in list(self._sizes.values())[-1:]):
                self._sizes = {}
            size = self._sizes.get((frames, None)) or self._sizes.get((frames, batch))
            if size is None or not size.assumptions.hold():
                with evaluating(prepared):
                    size, entry = self._deploy(prepared, given, arguments)
                self._sizes[frames, entry.batch] = size
                self._use((frames, entry.batch), entry)
                if call == PLAIN and entry.assumptions.hold():
                    return size, entry
            traced, _, _ = self._trace(prepared, given, arguments, call, extras)
            entry = self._entry(prepared, size.deployment, traced, constants_of(traced), call)
        return self._use(next(key for key, x in self._sizes.items() if x is size), entry), entry

    def _use(self, key: Hashable, entry: Entry) -> _Size:
        """The latest size comes last, and the latest entry first."""
        if key != next(reversed(self._sizes)) or not self._sizes[key].entries:
            self._sizes[key] = self._sizes.pop(key)
            older = list(self._sizes)[:-_SIZES_IN_USE]
            if older:
                self._sizes[older[-1]].release()
            if len(self._sizes) > _MOST_SIZES:
                del self._sizes[older[0]]
        size = self._sizes[key]
        size.entries = [entry, *(x for x in size.entries if x is not entry)][:_MOST_MODES]
        return size

    def _trace(
        self,
        prepared: nn.Module,
        given: Sequence[Signature],
        arguments: Sequence[Tensor],
        call: Call = PLAIN,
        extras: Sequence[Any] = (),
    ) -> tuple[Traced, list[Tensor], Any]:
        """With the arguments that it was made on, and the float model's result on those if that can be compared."""
        self.synchronize(prepared)
        model, failure = self.model, None
        watchers = {x: hooks.Watchers(path, x, self.traced_hooks) for path, x in model.named_modules()}
        has_result = not any(isinstance(module, DeviceModule) for module in watchers)  # which have none
        subject = Subject(model, prepared, self.options.host, watchers, self.options.target, call)
        # Labels fit only the batch that they came with.
        for trial in probes(given, self.example[0].batch, arguments, keeps_batch=bool(extras)):
            backup = Backup(model)
            try:
                with hooks.only_traced_hooks(model, self.traced_hooks):
                    for module in watchers:
                        module.training &= not isinstance(module, _BatchNorm)  # which follow their mode as they run
                    chance = Chance()
                    expected = float_result(model, trial, call, extras) if has_result else None
                    expected = None if chance.was_used() and any(x.training for x in watchers) else expected
                    traced = trace(subject, trial, extras)
                if not traced.fixes_batch or len(trial[0]) == given[0].batch:
                    if expected is not None and not are_close(expected, traced.values[traced.result], 1e-3):
                        refuse_other_function()
                    return traced, trial, expected
            except Refusal:  # which no other arguments would mend
                raise
            except TidlError as error:
                failure = error
            finally:
                backup.restore()
        assert failure
        raise failure

    def _deploy(
        self, prepared: nn.Module, given: Sequence[Signature], arguments: Sequence[Tensor]
    ) -> tuple[_Size, Entry]:
        traced, trial, expected = self._trace(prepared, given, arguments)
        _check_names([*self.options.host, *self.options.cut_after], traced)
        constants = constants_of(traced)
        assembly = Assembly(traced, constants, self.options)
        added = prepared.get_submodule(self.added)
        homes = Homes(self.model, added, self.options.host, given[0].device)
        layers = [
            Wired(homes.settle(x.name, assembly.modules[x.name]), x.inputs, x.outputs) for x in assembly.graph.layers
        ]
        modules = [x for x in self.model.modules() if not isinstance(x, LayerState)]
        if is_edited := modules != self._modules:
            homes.vacate()
        deployment = Deployment(layers, assembly.outputs, Catalog(assembly), assembly.provenance())
        entry = self._entry(prepared, deployment, traced, constants, PLAIN)
        backup = Backup(self.model)
        recording = entry.quiet.record([x.clone() for x in trial], deployment.provenance)
        backup.restore()
        is_pruned = any(node.state.keep is not None for node in recording.nodes)
        is_comparable = expected is not None and not (recording.has_refusals or is_pruned)
        is_off = is_comparable and not are_close(expected, recording.result, 0.02)
        if is_off and not is_chaotic(partial(entry.quiet.record, provenance=deployment.provenance), trial):
            refuse_other_function()
        self._keep_calibration_sound(prepared, recording, is_edited)
        self._modules = modules
        assumptions = Assumptions(self._places(prepared, traced, of_mode=False), _numbers(traced, constants))
        return _Size(assumptions, deployment, recording.nodes, recording.refusals()), entry

    def _keep_calibration_sound(self, prepared: nn.Module, recording: Recording, is_edited: bool) -> None:
        """Gains cancel only between the layers that they were found for, and a range only fits its activation."""
        now = {state: node.layer.activation for node, state in recording.states()}
        has_changed = any(
            self._activations.get(state, own) is not own and not state.is_unset for state, own in now.items()
        )
        self._activations = now if is_edited else self._activations | now
        if is_edited and (has_changed or recording.model.misfit_gains()):
            for state in prepared.modules():
                if isinstance(state, LayerState):
                    state.forget_gains()
                    state.forget_calibration()
            warn("The model's layers have changed, so its calibration is dropped. Calibrate it again.")

    def _entry(
        self, prepared: nn.Module, deployment: Deployment, traced: Traced, constants: dict[fx.Node, Any], call: Call
    ) -> Entry:
        quiet = Scripting(deployment, traced, effects=False).script()
        script = Scripting(deployment, traced, effects=True).script() if traced.effects else quiet
        assumptions = Assumptions(self._places(prepared, traced, of_mode=True), _numbers(traced, constants))
        return Entry(
            call, assumptions, len(traced.values[traced.arguments[0]]) if traced.fixes_batch else None, script, quiet
        )

    def _places(self, prepared: nn.Module, traced: Traced, of_mode: bool) -> Iterator[Place]:
        """What the trace read. Modes and hooks change the script, but not what the device runs."""
        known = {module for module in self.model.modules() if not isinstance(module, LayerState)}
        names = [(module, name) for module, name in traced.reads if module in known and name not in _TORCH_OWN]
        names += [(module, "_parameters") for module in known]
        names += [(x, "_modules") for x in known if any(not isinstance(y, LayerState) for y in x.children())]
        for module, name in names:
            is_mode = name == "training" or (name == "momentum" and isinstance(module, _BatchNorm))
            if not is_mode or (of_mode and not isinstance(module, _BatchNorm)):
                yield vars(prepared if module is self.model else module), name
        if of_mode:
            yield from hooks.GLOBAL_PLACES
            yield from (place for module in known - {self.model} for place in hooks.places(module))


@contextmanager
def _aside(device: torch.device) -> Iterator[None]:
    """Whatever the caller is in the middle of, it does not reach the trace, nor the trace it."""
    chance = Chance()
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            without_autocast(device),
            without_tf32(),
            taping(None),
        ):
            yield
    finally:
        chance.restore()


def _numbers(traced: Traced, constants: dict[fx.Node, Any]) -> list[Any]:
    return [partial(_converted, constants[node], convert) for node, convert in traced.concretized if node in constants]


def _converted(constant: Any, convert: Any) -> Any:
    return convert(evaluated(constant))


def _check_names(names: Sequence[str], traced: Traced) -> None:
    for name in names:
        if not name or name not in traced.module_outputs:
            nearest = difflib.get_close_matches(name, list(traced.module_outputs), n=1)
            hint = f"Did you mean '{nearest[0]}'?" if nearest else "Use a name from model.named_modules()."
            raise TidlError(f"The model calls no module named '{name}'. {hint}")
