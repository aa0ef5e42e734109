"""The host's part of a training step: it decides when to plan again, and hands the layers their numbers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qemu_tidl.engine.fixed_tensor import FixedTensor, refuse_non_finite
from qemu_tidl.engine.folding import Folding
from qemu_tidl.engine.node import Node
from qemu_tidl.engine.planning import Plan, measure, plan_graph
from qemu_tidl.engine.readback import LaggingReadback, on_host
from qemu_tidl.engine.training.encoders import FoldedEncoder, LiveEncoder
from qemu_tidl.engine.training.held_plan import HeldPlan, Mode
from qemu_tidl.engine.training.layers import Encoded, Work, extremes_of
from qemu_tidl.engine.training.ranges import RangeTracker, start_ranges, unset_nodes
from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.sums import centred, without_autocast
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph
from qemu_tidl.runtime.integer_layer import quantize_input
from qemu_tidl.targets.base import Parameters, Target

_MOST_STEPS = 32
"""How long a plan is held at most."""
_OUTGROWN = 1.1
"""It is dropped sooner once a range or a layer's largest weight has grown by this factor."""


class Step(NamedTuple):
    work: Work
    ranges: Tensor
    """Of the tracked layers, before this step."""
    input_extremes: list[Tensor]


class Trainer:
    """It serves while no module changes its mode and no state is replaced, which its `key` tells."""

    def __init__(
        self, target: Target, graph: Graph, nodes: Sequence[Node], device: torch.device, compiled: bool, key: object
    ) -> None:
        self.target, self.graph, self.nodes, self.device, self.key = target, graph, nodes, device, key
        self._age, self._readback = _MOST_STEPS, LaggingReadback()
        self._inputs = [node for node in nodes if not node.layer.inputs]
        self._quantized = [node for node in self._inputs if node.state.range is not None]
        tracked = [node for node in nodes if node.state.follows_batches]
        self._tracker = RangeTracker(sorted(tracked, key=lambda node: bool(node.layer.inputs)), device)
        weighted = [node for node in nodes if isinstance(node.layer.op, ops.Weighted)]
        self._live_nodes = [node for node in weighted if node.source.is_live]
        self._folded_nodes = [node for node in weighted if not node.source.is_live]
        for node in self._live_nodes:
            if node.state.bias_shift is not None:  # the running mean takes that correction over
                node.state.bias_shift.zero_()
        self._mode = Mode(compiled, is_frozen=not (tracked or self._live_nodes))
        self._live, self._folded = self._encoder(self._live_nodes, True), self._encoder(self._folded_nodes, False)
        self._position = {node: index for index, node in enumerate(nodes)}
        self._given: dict[int, Format] = {}
        self._plan: Plan = ()
        self._outgrown = np.zeros(0)

    def _encoder(self, nodes: Sequence[Node], is_live: bool) -> Any:
        if not nodes:
            return None
        folding = Folding(nodes, self.device, equalized=True, corrected=True, drop_dead=self.target.drops_dead_channels)
        return LiveEncoder(folding) if is_live else FoldedEncoder(folding, self._mode.is_compiled)

    def begin(self, inputs: Mapping[int, FixedTensor]) -> Step:
        if not self._mode.is_frozen:
            _refuse_recomputation((self._live_nodes or self._tracker.nodes)[0].layer.name)
        in_autocast = torch.is_autocast_enabled(self.device.type)
        with without_autocast(self.device):
            own = self._folded.fold() if self._folded else []
            with torch.no_grad():
                extremes = [
                    end for node in self._quantized for end in extremes_of(inputs[node.layer.outputs[0]].values)
                ]
                ranges = self._keep_plan_fit(inputs, extremes, own)
            encoded: list[Encoded | None] = [None] * len(self.nodes)
            for encoder in filter(None, (self._live, self._folded)):
                for node, each in zip(encoder.nodes, encoder.encode(), strict=True):
                    encoded[self._position[node]] = each
            entering = {node.layer.outputs[0]: self._entering(node, inputs) for node in self._inputs}
        dtype = torch.bfloat16 if in_autocast and self._held.fits_bfloat16 else torch.float32
        tracked = [
            end for i, x in enumerate(self._quantized) if x.state.follows_batches for end in extremes[2 * i : 2 * i + 2]
        ]
        return Step(Work(self.graph, entering, self._held.layers, encoded, self._held.numbers, dtype), ranges, tracked)

    def end(self, step: Step, outputs: list[Tensor], extremes: list[Tensor]) -> list[tuple[Tensor, Format, bool]]:
        """Each output's integers, its format, and whether they are whole."""
        if self._tracker.nodes:
            with torch.no_grad(), without_autocast(self.device):
                self._tracker.follow(step.input_extremes + extremes, self._units, step.ranges)
        formats = [self._held.formats[data_id] for data_id in self.graph.outputs]
        return [
            (x.float() + format.zero_point if format.zero_point else x, format, self._held.is_whole[data_id])
            for x, format, data_id in zip(outputs, formats, self.graph.outputs, strict=True)
        ]

    def _entering(self, node: Node, inputs: Mapping[int, FixedTensor]) -> Tensor:
        values, formula = inputs[node.layer.outputs[0]].values, self._plan[self._position[node]].plan.formula
        if node.state.range is not None:
            values = quantize_input(values, formula)
        return (
            values
            if values.dtype == torch.bfloat16 and not formula.output.zero_point
            else centred(values, formula.output)
        )

    def _keep_plan_fit(self, inputs: Mapping[int, FixedTensor], extremes: list[Tensor], own: list[Tensor]) -> Tensor:
        """Plan again if it is time to. Returns the tracked ranges."""
        given = {i: inputs[i].format for node in self._inputs if node.state.range is None for i in node.layer.outputs}
        # Nothing moves in a frozen model but its parameters, and on the CPU it costs no wait to follow those exactly.
        is_exact = self._mode.is_frozen and self.device.type == "cpu"
        is_due = is_exact or self._age >= _MOST_STEPS or _formats_differ(given, self._given)
        singles = extremes if is_exact or not own else [*extremes, *torch._foreach_max(own)]
        watched, count = self._watched(singles), len(extremes)
        seen = self._readback(watched)
        for index, node in enumerate(self._quantized):
            refuse_non_finite(node.layer.name, seen[2 * index : 2 * index + 2])
        if is_due or not (_reaches(seen[count:], len(singles) - count) <= self._outgrown).all():
            if not self._plan and (unset := unset_nodes(self.nodes)):
                start_ranges(self.graph, self.nodes, self._parameters(), self._live, inputs, unset)
                watched = self._watched(singles)
            self._make_plan(inputs, given)
            self._outgrown = _reaches(on_host([watched])[0][count:], len(singles) - count) * _OUTGROWN
        self._age += 1
        return watched[len(singles) :]

    def _watched(self, singles: list[Tensor]) -> Tensor:
        parts = [x[None] for x in singles] + [node.state._buffers["range"] for node in self._tracker.nodes]
        return torch.cat(parts) if parts else torch.empty(0, device=self.device)  # type: ignore[arg-type]

    def _parameters(self) -> list[Parameters]:
        parameters = [Parameters()] * len(self.nodes)
        for encoder in filter(None, (self._live, self._folded)):
            for node, own in zip(encoder.nodes, encoder.parameters(), strict=True):
                parameters[self._position[node]] = own
        return parameters

    def _make_plan(self, inputs: Mapping[int, FixedTensor], given: dict[int, Format]) -> None:
        measured = measure(self.nodes, self._parameters())
        self._plan = plan_graph(self.target, self.graph, self.nodes, measured, given)
        self._given, self._age = given, 0
        for encoder in filter(None, (self._live, self._folded)):
            positions = [self._position[node] for node in encoder.nodes]
            encoder.hold([self._plan[i] for i in positions], [measured[i] for i in positions])
        gains = dict(zip(self._folded_nodes, self._folded.gains, strict=True)) if self._folded else {}
        are_whole = {data_id: x.whole for data_id, x in inputs.items()}
        self._held = HeldPlan(self.graph, self.nodes, self._plan, gains, are_whole, self.device, self._mode)
        if tracked := self._tracker.nodes:
            formats = [self._held.formats[node.layer.outputs[0]] for node in tracked]
            self._units = self._tracker.units(
                [x.true_scale if node.layer.inputs else 1.0 for node, x in zip(tracked, formats, strict=True)]
            )


def _reaches(watched: np.ndarray, weights: int) -> np.ndarray:
    """Each largest weight's magnitude, then each range's longer end."""
    return np.concatenate([abs(watched[:weights]), abs(watched[weights:]).reshape(-1, 2).max(1)])


def _formats_differ(first: Mapping[int, Format], second: Mapping[int, Format]) -> bool:
    return first != second or any(first[data_id].drift != second[data_id].drift for data_id in first)


def _refuse_recomputation(name: str) -> None:
    """Such a checkpoint joins the first pass's scales to the second's tensors, and the first has moved the scales."""
    is_in_backward = torch._C._current_graph_task_id() != -1
    if is_in_backward and torch._C._autograd._top_saved_tensors_default_hooks(True):
        raise TidlError(
            f"Layer '{name}' runs a second time for torch.utils.checkpoint, but its scales have moved, so the "
            "gradients would be wrong. Pass use_reentrant=True, or call qt.freeze(model)."
        )
