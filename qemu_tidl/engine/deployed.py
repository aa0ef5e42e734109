"""From the layers as a model's modules add them, to the graph that the device gets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from qemu_tidl.engine.node import Node
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph


class Deployed(NamedTuple):
    nodes: list[Node]
    outputs: list[int]
    numbers: dict[int, int]
    """The new data id for each old one that is left."""
    origins: list[Node]
    """For each node, the one that it was."""


def needed(nodes: Sequence[Node], outputs: Sequence[int]) -> list[Node]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.layer.outputs):
            wanted.update(node.layer.inputs)
            kept.append(node)
    return kept[::-1]


def deployed(
    nodes: Sequence[Node], outputs: Sequence[int], order: Mapping[int, int], twins: Mapping[int, int]
) -> Deployed:
    """Without what only training runs and what no output needs, numbered in order, and with unique names.

    Args:
        order: for the inputs that are the model's arguments, their positions. They come first, then other inputs.
        twins: inputs that repeat an earlier one.
    """
    same = dict(twins)
    for node in nodes:
        if isinstance(node.layer.op, ops.TrainingOnly):
            same[node.layer.outputs[0]] = same.get(node.layer.inputs[0], node.layer.inputs[0])
    firsts: dict[object, int] = {}  # each reader asks for the layout that it needs, which may be another's too
    for layer in (node.layer for node in nodes if isinstance(node.layer.op, ops.Reshape | ops.Transpose)):
        first = firsts.setdefault((layer.op, same.get(layer.inputs[0], layer.inputs[0])), layer.outputs[0])
        if first != layer.outputs[0]:
            same = {old: first if new == layer.outputs[0] else new for old, new in same.items()} | {
                layer.outputs[0]: first
            }
    origins = {node.rewired(same): node for node in nodes if node.layer.outputs[0] not in same}
    outputs = list(dict.fromkeys(same.get(data_id, data_id) for data_id in outputs))
    kept = _with_flat_pools(needed(list(origins), outputs), outputs)
    last = max(order.values(), default=0) + 1
    pairs = sorted(kept.items(), key=lambda x: order.get(x[1].layer.outputs[0], last) + bool(x[1].layer.inputs))
    numbers = {old: new for new, old in enumerate(data_id for _, node in pairs for data_id in node.layer.outputs)}
    seen: Counter[str] = Counter()
    finished = []
    for _, node in pairs:
        name, sources = node.layer.name, node.layer.sources
        seen[name] += 1
        unique = name if seen[name] == 1 else f"{name}#{seen[name]}"
        finished.append(node.rewired(numbers).with_layer(name=unique, sources=sources or (name,)))
    # A pool that took its Flatten in has the same values.
    numbers |= {old.layer.outputs[0]: numbers[new.layer.outputs[0]] for old, new in pairs}
    numbers |= {old: numbers[first] for old, first in same.items() if first in numbers}
    return Deployed(finished, [numbers[data_id] for data_id in outputs], numbers, [origins[node] for node, _ in pairs])


def _with_flat_pools(nodes: list[Node], outputs: list[int]) -> dict[Node, Node]:
    """A global pool writes a flat tensor itself, as in TI's files, where only a Flatten reads it."""
    graph = Graph(tuple(node.layer for node in nodes), tuple(outputs))
    merged, absorbed = {}, set()
    for node in nodes:
        layer, reader = node.layer, graph.sole_reader(node.layer.outputs[0])
        if isinstance(layer.op, ops.GlobalPool) and reader and isinstance(reader.op, ops.Flatten):
            absorbed.add(reader.outputs)
            merged[node] = node.with_layer(op=replace(layer.op, flat=True), outputs=reader.outputs)
        elif layer.outputs not in absorbed:
            merged[node] = node
    return merged
