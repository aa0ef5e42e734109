"""Which channels of a graph can be scaled without changing its outputs, and which must be scaled together."""

from collections import Counter

import numpy as np

from qemu_tidl.engine.gains import absorbs_gains, passes_gains
from qemu_tidl.graph import ops
from qemu_tidl.nn.recording import Recording

PINNED = 0
"""The class of the channels that must keep their scale."""


def channel_classes(recording: Recording) -> dict[int, np.ndarray]:
    """For each tensor, the class of each channel. A layer with weights starts new classes; others pass them on."""
    graph, uses = recording.graph, Counter(node.state for node in recording.nodes)
    parents = [PINNED]
    classes: dict[int, np.ndarray] = {}

    def root(index: int) -> int:
        while parents[index] != index:
            index = parents[index]
        return index

    def join(first: np.ndarray, second: np.ndarray | int) -> None:
        for a, b in np.broadcast(first, second):
            low, high = sorted((root(a), root(b)))
            parents[high] = low

    for node in recording.nodes:
        layer, op = node.layer, node.layer.op
        inputs, shape = [classes[data_id] for data_id in layer.inputs], graph.shapes[layer.outputs[0]]
        width = shape[2] if graph.ranks[layer.outputs[0]] == 2 else shape[0]
        if (
            absorbs_gains(recording.target, node)
            and uses[node.state] == 1
            and isinstance(op, ops.Weighted)
            and op.weight_shape[0] == width
        ):
            outputs = [np.arange(len(parents), len(parents) + width)]
            parents += outputs[0].tolist()
        elif isinstance(op, ops.Flatten):
            outputs = [inputs[0].repeat(width // len(inputs[0]))]
        elif isinstance(op, ops.Slice):
            outputs = np.split(inputs[0], np.cumsum(op.channels)[:-1])
        elif isinstance(op, ops.Concat) and sum(map(len, inputs)) == width:
            outputs = [np.concatenate(inputs)]
        elif passes_gains(recording.target, node):
            join(inputs[0], inputs[-1])
            outputs = inputs[:1]
        else:
            for channels in inputs:
                join(channels, PINNED)
            outputs = [np.full(width, PINNED)]
        classes.update(zip(layer.outputs, outputs, strict=True))
    for data_id in graph.outputs:
        join(classes[data_id], PINNED)
    roots = np.array([root(index) for index in range(len(parents))])
    return {data_id: roots[channels] for data_id, channels in classes.items()}
