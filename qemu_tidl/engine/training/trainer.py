"""The host's part of a training step: it decides when to plan again, and hands the layers their numbers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qemu_tidl.engine.fixed_tensor import FixedTensor, refuse_non_finite
from qemu_tidl.engine.folding import Folding, move_bias_shifts
from qemu_tidl.engine.gains import tensor_gains
from qemu_tidl.engine.node import Node
from qemu_tidl.engine.planning import Measured, Plan, measure, plan_graph
from qemu_tidl.engine.readback import LaggingReadback
from qemu_tidl.engine.snapshot import Snapshot
from qemu_tidl.engine.state import ADJUSTMENTS
from qemu_tidl.engine.training.dying_channels import DyingChannels
from qemu_tidl.engine.training.encoders import FoldedEncoder, LiveEncoder
from qemu_tidl.engine.training.held_plan import HeldPlan, Mode
from qemu_tidl.engine.training.layers import Work, extremes_of
from qemu_tidl.engine.training.ranges import RangeTracker, start_ranges, unset_nodes
from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.sums import centred, without_autocast
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph
from qemu_tidl.runtime.integer_layer import quantize_input
from qemu_tidl.runtime.operations import per_channel
from qemu_tidl.targets.base import Parameters, Target

_MOST_STEPS = 32
"""How long a plan is held at most."""
_DRIFT = 1.1
"""It is dropped sooner once a range has grown, or the norm of a layer's weights has changed, by this factor."""


class Step(NamedTuple):
    work: Work
    ranges: Tensor
    """Of the tracked layers, before this step."""
    input_extremes: list[Tensor]
    dying: DyingChannels


class Trainer:
    """It serves while no module changes its mode and no buffer is replaced, which its `key` tells."""

    def __init__(
        self, target: Target, graph: Graph, nodes: Sequence[Node], device: torch.device, compiled: bool, key: object
    ) -> None:
        self.target, self.graph, self.nodes, self.device, self.key = target, graph, nodes, device, key
        self._inputs = [node for node in nodes if not node.layer.inputs]
        self._quantized = [node for node in self._inputs if node.state.range is not None]
        tracked = [node for node in nodes if node.state.follows_batches]
        self._tracker = RangeTracker(graph, sorted(tracked, key=lambda node: bool(node.layer.inputs)), device)
        weighted = [node for node in nodes if isinstance(node.layer.op, ops.Weighted)]
        self._groups = {is_live: [x for x in weighted if x.is_live(target) == is_live] for is_live in (True, False)}
        with torch.no_grad():
            move_bias_shifts(self._groups[True], device)
        self._mode = Mode(compiled, is_frozen=not (tracked or self._groups[True]))
        # Nothing moves in a frozen model but its parameters, and on the CPU it costs no wait to follow those exactly.
        self._always_plans = self._mode.is_frozen and device.type == "cpu"
        self._buffers = [buffer for node in nodes for buffer in node.state._buffers.values()]  # the key has their ids
        self._adjustments = [getattr(node.state, name) for node in weighted for name in ADJUSTMENTS]
        self._snapshot: Snapshot | None = None
        # A live layer's running mean would take in the rounding errors of a held plan, which `eval()` does not share.
        self._is_coarse = bool(self._groups[True]) and target.has_coarse_weights
        self._plan: Plan = ()
        self._given: dict[int, Format] = {}
        self._steps, self._readback, self._bounds = 0, LaggingReadback(), np.zeros((2, 0))

    def begin(self, inputs: Mapping[int, FixedTensor]) -> Step:
        if not self._mode.is_frozen:
            _refuse_recomputation((self._groups[True] or self._tracker.nodes)[0].layer.name)
        in_autocast = torch.is_autocast_enabled(self.device.type)
        with without_autocast(self.device):
            is_due = self._steps % _MOST_STEPS == 0 or bool(
                self._snapshot and not self._snapshot.matches(self._adjustments)
            )
            if is_due:
                self._read_adjustments()
            watched = [x for encoder in self._encoders for x in encoder.read()]
            with torch.no_grad():
                extremes = {x: extremes_of(x.entering(inputs[x.layer.outputs[0]].values)) for x in self._quantized}
                earlier, ends = self._plan, [end for pair in extremes.values() for end in pair]
                ranges = self._keep_plan_fit(inputs, ends, watched, is_due)
            del watched
            encoded = self._by_node(lambda encoder: encoder.encode(self._plan is not earlier), None)
            entering = {node.layer.outputs[0]: self._entering(node, inputs) for node in self._inputs}
        self._steps += 1
        dtype = torch.bfloat16 if in_autocast and self._held.fits_bfloat16 else torch.float32
        tracked = [end for node, ends in extremes.items() if node.state.follows_batches for end in ends]
        work = Work(self.graph, entering, self._held.layers, encoded, self._held.numbers, dtype)
        return Step(work, ranges, tracked, DyingChannels(self._groups[True] if self._is_coarse else ()))

    def end(self, step: Step, outputs: list[Tensor], extremes: list[Tensor]) -> list[tuple[Tensor, Format, bool]]:
        """Each output's integers, its format, and whether they are whole."""
        step.dying.settle()
        if self._tracker.nodes:
            with torch.no_grad(), without_autocast(self.device):
                self._tracker.follow(step.input_extremes + extremes, self._units, step.ranges)
        formats = [self._held.formats[data_id] for data_id in self.graph.outputs]
        return [
            (x.float() + format.zero_point if format.zero_point else x, format, self._held.is_whole[data_id])
            for x, format, data_id in zip(outputs, formats, self.graph.outputs, strict=True)
        ]

    def _entering(self, node: Node, inputs: Mapping[int, FixedTensor]) -> Tensor:
        values, formula = inputs[node.layer.outputs[0]].values, self._plan[self.nodes.index(node)].plan.formula
        values = values if node.state.range is None else quantize_input(node.entering(values), formula)
        is_ready = values.dtype == torch.bfloat16 and not formula.output.zero_point
        return values if is_ready else centred(values, formula.output)

    def _read_adjustments(self) -> None:
        options = {"equalized": True, "corrected": True, "drop_dead": self.target.drops_dead_channels}
        live, folded = (Folding(nodes, self.device, **options) if nodes else None for nodes in self._groups.values())
        self._live = LiveEncoder(live, self._mode.is_compiled) if live else None
        self._folded = FoldedEncoder(folded, self._mode.is_compiled) if folded else None
        self._encoders = [encoder for encoder in (self._live, self._folded) if encoder]
        self._snapshot = Snapshot(self._adjustments) if self._always_plans else None

    def _by_node(self, results: Callable[[Any], Sequence[Any]], default: Any) -> list[Any]:
        """What the encoders give for their nodes, in the order of all nodes."""
        found = {node: x for each in self._encoders for node, x in zip(each.nodes, results(each), strict=True)}
        return [found.get(node, default) for node in self.nodes]

    def _keep_plan_fit(
        self, inputs: Mapping[int, FixedTensor], extremes: list[Tensor], watched: list[Tensor], is_due: bool
    ) -> Tensor:
        """Plan again if it is time to. Returns the tracked ranges."""
        norms = torch._foreach_norm(watched) if watched and not self._always_plans else ()
        singles = [x[None] for x in (*extremes, *norms)]
        flat = self._with_ranges(singles)
        ends, sizes, ranges = np.split(self._readback(flat), [len(extremes), len(singles)])
        for node, pair in zip(self._quantized, ends.reshape(-1, 2), strict=True):
            refuse_non_finite(node.layer.name, pair)
        given = {i: inputs[i].format for node in self._inputs if node.state.range is None for i in node.layer.outputs}
        is_due |= self._always_plans or self._is_coarse or _formats_differ(given, self._given)
        now = np.concatenate([sizes, abs(ranges).reshape(-1, 2).max(1)])
        if is_due or not ((self._bounds[0] <= now) & (now <= self._bounds[1])).all():
            parameters = self._by_node(lambda encoder: encoder.parameters(), Parameters())
            if not self._plan and (unset := unset_nodes(self.nodes)):
                start_ranges(self.graph, self.nodes, parameters, self._live, inputs, unset)
                flat = self._with_ranges(singles)
            measured = dict(zip(self.nodes, measure(self.nodes, parameters), strict=True))
            self._make_plan(measured, inputs, given)
            reaches = np.array([max(map(abs, measured[node].range or ())) for node in self._tracker.nodes])
            self._bounds = np.block([[sizes / _DRIFT, 0 * reaches], [sizes * _DRIFT, reaches * _DRIFT]])
        return flat[len(singles) :]

    def _with_ranges(self, singles: list[Tensor]) -> Tensor:
        parts: list[Any] = singles + [node.state._buffers["range"] for node in self._tracker.nodes]
        return torch.cat(parts) if parts else torch.empty(0, device=self.device)

    def _make_plan(
        self, measured: dict[Node, Measured], inputs: Mapping[int, FixedTensor], given: dict[int, Format]
    ) -> None:
        self._plan = plan_graph(self.target, self.graph, self.nodes, list(measured.values()), given)
        self._given, planned = given, dict(zip(self.nodes, self._plan, strict=True))
        for encoder in self._encoders:
            encoder.hold([planned[node] for node in encoder.nodes], [measured[node] for node in encoder.nodes])
        gains = dict(zip(self._folded.nodes, self._folded.gains, strict=True)) if self._folded else {}
        gains |= self._detour_gains()
        are_whole = {data_id: x.whole for data_id, x in inputs.items()}
        self._held = HeldPlan(self.graph, self.nodes, self._plan, gains, are_whole, self.device, self._mode)
        if tracked := self._tracker.nodes:
            steps = [planned[node].plan.formula.output.true_scale if node.layer.inputs else 1.0 for node in tracked]
            self._units = self._tracker.units(steps)

    def _detour_gains(self) -> dict[Node, Tensor]:
        detours = {node: op for node in self.nodes if isinstance(op := node.layer.op, ops.Detour)}
        found = tensor_gains(self.target, self.graph, self.nodes) if detours else {}
        gains = ((node, op, found[node.layer.inputs[0]]) for node, op in detours.items())
        return {node: x if op.rank == 2 else per_channel(x) for node, op, x in gains if x is not None}


def _formats_differ(first: Mapping[int, Format], second: Mapping[int, Format]) -> bool:
    return first != second or any((x.drift, x.unit) != (second[i].drift, second[i].unit) for i, x in first.items())


def _refuse_recomputation(name: str) -> None:
    """Such a checkpoint joins the first pass's scales to the second's tensors, and the first has moved the scales."""
    is_in_backward = torch._C._current_graph_task_id() != -1
    if is_in_backward and torch._C._autograd._top_saved_tensors_default_hooks(True):
        raise TidlError(
            f"Layer '{name}' runs a second time for torch.utils.checkpoint, but its scales have moved, so the "
            "gradients would be wrong. Pass use_reentrant=True, or call qt.freeze(model)."
        )
