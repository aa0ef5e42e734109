"""The compiler's convolutions, scales and pools work on maps, so a flat layer is one of them between reshapes."""

from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph, Layer

RESHAPED_INPUT, MAP = ":input", ":map"
"""Behind a flat layer's name: what its operation reads, and what it writes."""


def flat_tensors(graph: Graph) -> set[int]:
    flat: set[int] = set()
    for layer in graph.layers:
        flattens = isinstance(layer.op, ops.Dense | ops.Flatten) or getattr(layer.op, "flat", False)
        if flattens or flat.intersection(layer.inputs):
            flat.update(layer.outputs)
    return flat


def works_on_a_map(layer: Layer, flat: set[int]) -> bool:
    """Whether its output is flat only after a reshape."""
    return isinstance(layer.op, ops.Weighted | ops.GlobalPool) and layer.outputs[0] in flat
