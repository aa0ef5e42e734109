"""Find the device's layers, which `eval()` decides, in a trace of the same model in another mode."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map

from qemu_tidl.frontends.from_torch.assembly import DROPOUTS, Assembly
from qemu_tidl.frontends.from_torch.dependence import holds_tensors, op_name
from qemu_tidl.frontends.from_torch.sketch import Activations
from qemu_tidl.frontends.from_torch.tracing import Literal, Traced

_MOST_GUESSES = 64


@dataclass(eq=False)
class Known:
    """A node of the trace in `eval()`. It holds no tensor."""

    frame: torch.Size | None
    on_device: bool = False
    data_ids: Any = None
    """Of the device's tensors that hold its value. None if a merge has left none."""
    views: Any = None
    """For each of those, how the value lies in it, unless that is as it is stored."""
    layers: set[int] = field(default_factory=set)
    """The indices of the device's layers that do its work."""
    entrance: int | None = None
    """Its data id, if it enters the device."""


class Catalog:
    """Two nodes are the same if one module applies one function to the same nodes, for the same time."""

    def __init__(self, assembly: Assembly) -> None:
        traced, graph = assembly.traced, assembly.graph
        layer_of = {source: index for index, layer in enumerate(graph.layers) for source in layer.sources}
        intact = assembly.sketch.intact(graph)
        self.known: dict[tuple[Hashable, int], Known] = {}
        self.owners: dict[Known, str] = {}
        """The module behind each layer with weights."""
        found: dict[fx.Node, Known] = {}
        counts: Counter[Hashable] = Counter()
        for node in _tensor_nodes(traced):
            value, own = traced.values[node], assembly.on_device.get(node)
            known = Known(
                _frame(value),
                own is not None,
                layers={layer_of[x] for x in assembly.steps.get(node, ()) if x in layer_of},
            )
            pairs = zip(tree_leaves(own), tree_leaves(value), strict=False)
            if own is not None and all(
                isinstance(x, Activations) and x.data_id in intact and x.shows(y) for x, y in pairs
            ):
                known.data_ids = tree_map(lambda x: x.data_id, own)
                known.views = tree_map(lambda x: x.own_view, own)
            if node in assembly.entered:
                known.entrance = assembly.entered[node].data_id
            copied = [x for x in node.all_input_nodes if own is not None and assembly.on_device.get(x) is own]
            key = _signature(traced, node, found)
            found[node] = found[copied[0]] if copied and found[copied[0]].frame == known.frame else known
            self.known[key, counts[key]] = found[node]
            counts[key] += 1
            if known.on_device and traced.work[node].layers:
                self.owners[known] = traced.owner(node)[0]
        self.entrances = [known for known in found.values() if known.entrance is not None]


class Match:
    """A node without a twin runs on the host. If the device reads it in the place of another, it is a detour."""

    def __init__(self, catalog: Catalog, traced: Traced) -> None:
        self.catalog, self.traced = catalog, traced
        self.twins: dict[fx.Node, Known] = {}
        self.stand_ins: dict[fx.Node, dict[fx.Node, Known]] = {}
        """For each twin on the device, what each of its inputs stands for."""
        self._origins: dict[fx.Node, list[Known]] = {}
        self._counts: Counter[Hashable] = Counter()
        for node in _tensor_nodes(traced):
            self._match(node)

    def on_device(self, node: fx.Node) -> bool:
        return node in self.twins and self.twins[node].on_device

    def _match(self, node: fx.Node) -> None:
        inputs = [x for x in node.all_input_nodes if x in self._origins]
        for guess in islice(product(*map(self._guesses, inputs)), _MOST_GUESSES):
            given = dict(zip(inputs, guess, strict=True))
            key = _signature(self.traced, node, given)
            known = self.catalog.known.get((key, self._counts[key]))
            is_detoured = any(self.twins.get(x) is not origin and origin.on_device for x, origin in given.items())
            # What only passes a detour on belongs to it.
            if known and not (is_detoured and (not known.layers or known in guess)):
                self._counts[key] += 1
                self.twins[node], self.stand_ins[node] = known, given
                self._origins[node] = [known] if known.on_device else []
                return
        self._origins[node] = list(dict.fromkeys(origin for x in inputs for origin in self._origins[x]))

    def _guesses(self, node: fx.Node) -> list[Known]:
        """Its twin; or what it was made of on the device; or, if it is the host's alone, any entrance."""
        own = [self.twins[node]] if node in self.twins else []
        if self.on_device(node):
            return own
        frame, others = _frame(self.traced.values[node]), self._origins[node] or self.catalog.entrances
        return own + [x for x in others if x.frame == frame and node in self.traced.from_arguments]


def _tensor_nodes(traced: Traced) -> Iterator[fx.Node]:
    return (node for node in traced.nodes[:-1] if holds_tensors(traced.values[node]))


def _frame(value: Any) -> torch.Size | None:
    return value.shape[1:] if isinstance(value, Tensor) else None


def _signature(traced: Traced, node: fx.Node, known: dict[fx.Node, Known]) -> Hashable:
    if node in traced.arguments:
        return traced.arguments.index(node)
    if isinstance(node.target, Literal):
        return node.target.value.shape, node.target.value.double().nan_to_num().sum().item()

    def part(x: fx.Node) -> str:
        if x in known:
            return f"#{id(known[x])}"
        return "varies" if traced.numbers.of(x) else repr(traced.values[x])

    # A dropout is the same layer whether it acts or not. A reshape may state its batch's size.
    is_alike = op_name(node) in DROPOUTS or (op_name(node) == "multi_head_attention_forward" and not node.args[10])
    kwargs = {key: x for key, x in node.kwargs.items() if key != "training" or not is_alike}
    args = node.args[:1] if op_name(node) in ("view", "reshape") else node.args
    owner = None if node.op == "get_attr" else traced.owner(node)[0]
    return owner, op_name(node), _frame(traced.values[node]), repr(fx.map_arg((args, kwargs), part))
