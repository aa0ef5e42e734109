"""The factor per channel that equalization leaves between a tensor of the device's and the float model's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qemu_tidl.engine.node import Node
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph
from qemu_tidl.targets.base import Target

Gain = Tensor | None
"""One factor per channel, or per feature of a flat tensor. None stands for ones."""


def absorbs_gains(target: Target, node: Node) -> bool:
    """Whether the layer has weights of the user's, as opposed to one that only copies, averages or applies a slope."""
    is_bare_slope = node.source.slope is not None and not target.merges_slope
    is_users = bool(node.source.weight or node.source.affines) or isinstance(node.layer.op, ops.Scale)
    return is_users and node.state.range is not None and not is_bare_slope


def takes_bias_shift(target: Target, node: Node) -> bool:
    is_bare = isinstance(node.layer.op, ops.Deconv) and target.needs_tail(node.layer.op, has_extras=True)
    return absorbs_gains(target, node) and not is_bare


def passes_gains(target: Target, node: Node) -> bool:
    op = node.layer.op
    only_copies = isinstance(op, ops.Weighted) and not absorbs_gains(target, node) and not node.source.affines
    return op.passes_gains or (only_copies and not (isinstance(op, ops.Conv) and op.groups < op.in_channels))


def width(graph: Graph, data_id: int) -> int:
    """How many gains a tensor has."""
    return graph.shapes[data_id][2 if graph.ranks[data_id] == 2 else 0]


def tensor_gains(target: Target, graph: Graph, nodes: Sequence[Node]) -> dict[int, Gain]:
    def visit(node: Node, inputs: list[Gain]) -> Sequence[Gain]:
        layer, op = node.layer, node.layer.op
        if absorbs_gains(target, node):
            return [node.state.output_gain]
        if not inputs and node.state.unit is not None:
            return [node.state.unit.reciprocal().expand(width(graph, layer.outputs[0]))]
        known = next((gain for gain in inputs if gain is not None), None)
        if known is None or not carries_gains(target, graph, node):
            return [None] * len(layer.outputs)
        if isinstance(op, ops.Flatten):
            return [known.repeat_interleave(width(graph, layer.outputs[0]) // len(known))]
        if isinstance(op, ops.Slice):
            return known.split(list(op.channels))
        pairs = zip(inputs, layer.inputs, strict=True)
        parts = [known.new_ones(width(graph, data_id)) if gain is None else gain for gain, data_id in pairs]
        return [torch.cat(parts) if isinstance(op, ops.Concat) else parts[0]]

    return graph.walk(nodes, visit)


def misfit_gains(target: Target, graph: Graph, nodes: Sequence[Node], outputs: Sequence[int]) -> str | None:
    """The name of the first layer at which the gains do not cancel, since they were found for other neighbours.

    `outputs` are the tensors that leave the device, which may keep no gain but that of their unit.
    """
    if all(
        node.state.output_gain is None and node.state.input_gain is None and node.state.unit is None for node in nodes
    ):
        return None
    gains = tensor_gains(target, graph, nodes)
    for node in nodes:
        inputs = [gains[data_id] for data_id in node.layer.inputs]
        if absorbs_gains(target, node):
            own, count = node.state.output_gain, width(graph, node.layer.outputs[0])
            fits = _are_equal(inputs[0], node.state.input_gain) and (own is None or len(own) == count)
        elif passes_gains(target, node):
            fits = all(_are_equal(gain, inputs[0]) for gain in inputs[1:])
        else:
            is_indifferent = isinstance(node.layer.op, ops.ArgMax) and _is_uniform(inputs[0])
            fits = is_indifferent or carries_gains(target, graph, node) or all(_are_equal(x, None) for x in inputs)
        if not fits:
            return node.layer.name
    units = graph.walk(nodes, lambda node, inputs: [node.unit(node.state.unit, inputs)] * len(node.layer.outputs))
    left = ((data_id, gain * units[data_id]) for data_id in outputs if (gain := gains[data_id]) is not None)
    return next((graph.tensor_name(data_id) for data_id, gain in left if not _are_equal(gain, None)), None)


def carries_gains(target: Target, graph: Graph, node: Node) -> bool:
    layer = node.layer
    if isinstance(layer.op, ops.Concat):
        return sum(width(graph, data_id) for data_id in layer.inputs) == width(graph, layer.outputs[0])
    return passes_gains(target, node) or isinstance(layer.op, ops.Flatten | ops.Slice)


def _is_uniform(gain: Gain) -> bool:
    return gain is None or _are_equal(gain, gain[0].expand_as(gain))


def _are_equal(first: Gain, second: Gain) -> bool:
    if first is None or second is None:
        return all(gain is None or torch.allclose(gain, torch.ones_like(gain), 1e-3) for gain in (first, second))
    return torch.equal(first, second) or (first.shape == second.shape and torch.allclose(first, second, 1e-3))
