"""Bring tensors whose values are too small or too large for the device's scales within their reach.

The layers around such a tensor take a power of two in and out again. At the network's ends, the application does.
"""

from collections import Counter
from collections.abc import Mapping
from math import inf, log2

import torch.distributed as dist
from torch import Tensor

from qemu_tidl.engine.gains import absorbs_gains, carries_gains, width
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation
from qemu_tidl.nn.recording import Recording

_PINNED = -1
_AIMED_PEAK = 1.5


def choose_units(recording: Recording, peaks: Mapping[int, float]) -> dict[int, float]:
    """Put the units into the states' gains, and return them. `peaks` has the tensors with a range.

    Only at the network's ends is a unit kept beside the gains, since only there is it applied to real values.
    """
    graph, target, groups = recording.graph, recording.target, _groups(recording)
    # A group's tensors share one unit, so its largest peak decides.
    largest = {group: max(peaks.get(i, 0.0) for i in groups if groups[i] == group) for group in set(groups.values())}
    units: dict[int, float] = {}
    for data_id in peaks:
        (least, most), group = target.usable_peaks(graph.producers[data_id].op), groups[data_id]
        if group != _PINNED and 0 < largest[group] < inf and not least <= largest[group] <= most:
            units[group] = 2.0 ** round(log2(largest[group] / _AIMED_PEAK))
    for layer in graph.layers:
        if layer.activation is Activation.RELU6 and units.get(groups[layer.outputs[0]], 0) > 1:  # its cap would grow
            del units[groups[layer.outputs[0]]]
    if dist.is_available() and dist.is_initialized():  # all processes must get the same buffers, whatever their data
        units = dict.fromkeys(groups.values(), 1.0) | units
    ends = {groups[data_id] for data_id in (*graph.inputs, *graph.outputs)}
    for node, state in recording.states():
        layer, unit = node.layer, units.get(group := groups[node.layer.outputs[0]])
        assert state.range is not None
        state.unit = None if unit is None or group not in ends else state.range.new_tensor([unit])
        if absorbs_gains(target, node):
            (source,), (result,) = layer.inputs, layer.outputs
            state.input_gain = _with_unit(
                state.input_gain, units.get(groups[source]), width(graph, source), state.range
            )
            state.output_gain = _with_unit(state.output_gain, unit, width(graph, result), state.range)
    return {data_id: units.get(groups[data_id], 1.0) for data_id in groups}


def _with_unit(gain: Tensor | None, unit: float | None, count: int, like: Tensor) -> Tensor | None:
    return gain if unit is None else (like.new_ones(count) if gain is None else gain) / unit


def _groups(recording: Recording) -> dict[int, int]:
    """For each tensor, the first one that it must share a unit with."""
    graph, target, uses = recording.graph, recording.target, Counter(node.state for node in recording.nodes)
    parents = {data_id: data_id for data_id in (_PINNED, *graph.shapes)}

    def root(data_id: int) -> int:
        while parents[data_id] != data_id:
            data_id = parents[data_id]
        return data_id

    for node in recording.nodes:
        layer, op = node.layer, node.layer.op
        tied = [*layer.inputs, *layer.outputs]
        if uses[node.state] > 1 and node.state.range is not None:
            tied.append(_PINNED)
        elif absorbs_gains(target, node):
            assert isinstance(op, ops.Weighted)
            tied = [] if op.weight_shape[0] == width(graph, layer.outputs[0]) else [*tied, _PINNED]
        elif isinstance(op, ops.ArgMax):
            tied = [*layer.outputs, _PINNED]
        elif layer.inputs and not carries_gains(target, graph, node):
            tied.append(_PINNED)
        roots = sorted(map(root, tied))
        parents.update(dict.fromkeys(roots, *roots[:1]))
    return {data_id: root(data_id) for data_id in graph.shapes}
