"""How ranges follow the batches, for all layers at once and alike in all processes of a distributed run."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from qemu_tidl.engine.fixed_tensor import FixedTensor
from qemu_tidl.engine.input_range import refuse_misfit_range, share_outside
from qemu_tidl.engine.node import Node
from qemu_tidl.engine.readback import on_host, uploaded
from qemu_tidl.engine.training.encoders import LiveEncoder
from qemu_tidl.engine.training.layers import extremes_of
from qemu_tidl.fixed.sums import centred
from qemu_tidl.graph.graph import Graph
from qemu_tidl.runtime.operations import activate, float_sums, merged_pool_in_float, run_in_float
from qemu_tidl.targets.base import Parameters

# What saturates gets no gradient, so a range must keep up with a layer that grows. It can shrink at leisure.
_GROWTH, _DECAY = 0.5, 0.05
# An input's range only grows, so that pixels keep theirs. A batch that is off by more than this factor moves nothing,
# since one bad value would last for good. After 2 such batches in a row that are too large, or 20 that are too
# small, the range starts afresh.
_FAR_OFF, _PATIENCE = 4.0, 5


class RangeTracker:
    """Its vectors have two entries per layer, inputs first. The lower end is negated, so that wider is larger."""

    def __init__(self, graph: Graph, nodes: Sequence[Node], device: torch.device) -> None:
        self.nodes, columns = nodes, []
        for node in nodes:
            (floor, cap), rates = graph.telling_span(node.layer), (_GROWTH, _DECAY) if node.layer.inputs else (1.0, 0.0)
            columns += [(-1, -cap, -floor, -rates[0], -rates[1]), (1, floor, cap, *rates)]
        table = uploaded(np.reshape(columns, (-1, 5)).T, device)
        self._signs, self._least, self._most, self._growth, self._decay = table
        self._inputs = 2 * sum(not node.layer.inputs for node in nodes)
        self._far_batches = torch.zeros(self._inputs // 2, 1, device=device)

    def units(self, steps: Sequence[float]) -> Tensor:
        """What turns each layer's extremes into ends of its range, given the real value of one of its levels."""
        clips = torch.stack([node.state.clip for node in self.nodes])
        signed = uploaded(np.outer(steps, [-1, 1]), clips.device)
        return (signed * clips[:, None]).flatten()

    def follow(self, extremes: list[Tensor], units: Tensor, ranges: Tensor) -> None:
        """`extremes` has each layer's lowest and highest value in this batch, and `ranges` their ranges so far."""
        ends = self._widest(extremes, units)
        change = torch.addcmul(ends, ranges, self._signs, value=-1)
        rates = torch.where(change > 0, self._growth, self._decay)
        if self._inputs:
            self._doubt_inputs(*(x[: self._inputs].view(-1, 2) for x in (ends, ranges, rates, self._signs)))
        change *= rates
        torch._foreach_add_([node.state._buffers["range"] for node in self.nodes], change.split(2))  # type: ignore[misc]

    def _doubt_inputs(self, ends: Tensor, ranges: Tensor, rates: Tensor, signs: Tensor) -> None:
        """It changes `rates`, and reads nothing back from the device."""
        ratio = ends.amax(1, keepdim=True) / torch.linalg.vector_norm(ranges, torch.inf, 1, keepdim=True)
        is_far = ratio != (near := ratio.clamp(1 / _FAR_OFF, _FAR_OFF))
        self._far_batches = torch.addcmul(is_far, self._far_batches, is_far)
        torch.where(is_far, (self._far_batches * near >= _PATIENCE) * signs, rates, out=rates)

    def start(self, real_extremes: list[Tensor]) -> None:
        """Set the ranges to this batch's."""
        ends = self._widest(real_extremes, self.units([1.0] * len(self.nodes))) * self._signs
        for node, span in zip(self.nodes, ends.split(2), strict=True):
            assert node.state.range is not None
            node.state.range.copy_(span)

    def _widest(self, extremes: list[Tensor], units: Tensor) -> Tensor:
        ends = torch.stack(extremes) * units
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(ends, dist.ReduceOp.MAX)
        return ends.clamp_(self._least, self._most)


def unset_nodes(nodes: Sequence[Node]) -> set[Node]:
    """Those that take their first range from a batch. An input does only if it would follow batches anyway."""
    ranged = [x for x in nodes if x.state.range is not None and (x.layer.inputs or x.state.follows_batches)]
    spans = on_host([node.state.range for node in ranged])
    return {node for node, (low, high) in zip(ranged, spans, strict=True) if low > high}


def start_ranges(
    graph: Graph,
    nodes: Sequence[Node],
    parameters: Sequence[Parameters],
    live: LiveEncoder | None,
    inputs: Mapping[int, FixedTensor],
    unset: Collection[Node],
) -> None:
    """Give the layers that were never calibrated this batch's ranges, from one pass in float."""
    extremes, live_sums = {}, live.in_float() if live else {}

    def visit(item: tuple[Node, Parameters], values: list[Tensor]) -> Sequence[Tensor]:
        (node, own), layer = item, item[0].layer
        if not values:
            x = inputs[layer.outputs[0]]
            real = node.entering(centred(x.values, x.format) * x.format.true_scale)
            if span := node.state.fixed_range:
                low, high = map(float, extremes_of(x.values))
                refuse_misfit_range(layer.name, span, (low, high), share_outside(x.values, span))
        elif layer.op.accumulates:
            real = activate(
                layer, own, live_sums[node](values[0]) if node in live_sums else float_sums(layer, own, values)
            )
        elif layer.op.has_range:
            (real,) = run_in_float(layer, own, values)
        else:
            return run_in_float(layer, own, values)
        if node in unset:
            extremes[node] = extremes_of(real)
        return [merged_pool_in_float(layer, real)]

    graph.walk(zip(nodes, parameters, strict=True), visit, keep_all=False)
    device = next(iter(inputs.values())).values.device
    RangeTracker(graph, list(extremes), device).start([end for ends in extremes.values() for end in ends])
