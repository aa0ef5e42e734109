"""Fold a captured model's small steps into the layers that a device runs."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Graph, Layer

PoolRule = Callable[[Layer, ops.Pool, ops.Shape], bool]
"""Whether a layer whose output has this shape can take this pool in."""


def merge(graph: Graph, merges_pool: PoolRule) -> Graph:
    """Merge each scale, activation and pool into the layer before it, where nothing else reads between."""
    readers = Counter([*graph.outputs, *(data_id for layer in graph.layers for data_id in layer.inputs)])
    layers: list[Layer] = []
    position: dict[int, int] = {}  # data id -> index of the layer that writes it

    def private_producer(data_id: int) -> Layer | None:
        return layers[position[data_id]] if readers[data_id] == 1 else None

    for layer in graph.layers:
        host = private_producer(layer.inputs[0]) if len(layer.inputs) == 1 else None
        while host and _commutes(host.op, layer):
            host = private_producer(host.inputs[0])
        merged = host and _absorbed(host, layer, graph.shapes[layer.inputs[0]], merges_pool)
        if host and merged:
            layers[position[host.outputs[0]]] = merged
            index = position[layer.inputs[0]]
            layers[index] = replace(layers[index], outputs=layer.outputs)
        else:
            index = len(layers)
            layers.append(layer)
        position.update(dict.fromkeys(layer.outputs, index))
    return Graph(tuple(layers), graph.outputs)


def _commutes(op: ops.Op, follower: Layer) -> bool:
    """Whether `follower` may move in front of `op` without changing what the model infers."""
    if isinstance(op, ops.Dropout):
        return isinstance(follower.op, ops.Activate | ops.Scale)
    moves_values = isinstance(op, ops.Flatten) or (isinstance(op, ops.Pooling) and op.kind == "max")
    return moves_values and isinstance(follower.op, ops.Activate) and follower.activation.rectifies


def _absorbed(host: Layer, follower: Layer, shape: ops.Shape, merges_pool: PoolRule) -> Layer | None:
    merged = replace(host, sources=host.sources + follower.sources)
    is_linear = host.activation is Activation.NONE and not host.pool
    match follower.op:
        case ops.Scale() if isinstance(host.op, ops.Weighted) and is_linear:
            return merged
        case ops.Activate() if follower.activation is Activation.PRELU:
            if isinstance(host.op, ops.Scale) and is_linear:
                return replace(merged, activation=Activation.PRELU)
        case ops.Activate() if host.activation.rectifies and follower.activation is Activation.RELU:
            return merged
        case ops.Activate() if isinstance(host.op, ops.Weighted | ops.Eltwise):
            if host.activation in (Activation.NONE, Activation.RELU) and (not host.pool or host.pool.kind == "max"):
                return replace(merged, activation=follower.activation)
        case ops.Pool() as pool if not host.pool and merges_pool(host, pool, shape):
            return replace(merged, pool=pool)
    return None
