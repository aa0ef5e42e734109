"""What each traced node depends on beyond its arguments: the batch's size, values, and writes through a view."""

from collections import defaultdict
from collections.abc import Mapping
from enum import Flag, auto
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

# These take only the size, type or device of their first argument, or of their others.
_LOOK_AT_FIRST = {
    "size", "dim", "ndimension", "numel", "nelement", "getattr", "type", "is_floating_point", "is_contiguous",
}  # fmt: skip
_MADE_LIKE_FIRST = {
    "new_zeros", "new_ones", "new_empty", "new_full", "new_tensor",
    "zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like",
}  # fmt: skip
_MADE_LIKE_OTHER = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_SELECTING = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "nms", "batched_nms"}


def op_name(node: fx.Node) -> str:
    """One name for a function, its method and its in-place form."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", str(node.target))
    return name.strip("_")


def holds_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))


def measured_inputs(node: fx.Node, values: Mapping[fx.Node, Any]) -> list[fx.Node]:
    """The input tensors whose values it does not read."""
    name, inputs = op_name(node), node.all_input_nodes
    if node.op == "call_module":
        return []
    if name in _MADE_LIKE_FIRST or (name in _LOOK_AT_FIRST and not holds_tensors(values[node])):
        inputs = inputs[:1]
    else:
        inputs = inputs[1:] if name in _MADE_LIKE_OTHER else []
    return [x for x in inputs if isinstance(values[x], Tensor)]


class Varies(Flag):
    """With what a number changes, among inputs of one frame size."""

    NEVER = 0
    BATCH = auto()
    VALUES = auto()


class Numbers:
    """For the nodes that follow from the model's arguments and are no tensors."""

    def __init__(self, values: Mapping[fx.Node, Any], batch: int) -> None:
        self._values, self._batch = values, batch
        self._varies: dict[fx.Node, tuple[Varies, ...]] = {}
        self._selections: set[fx.Node] = set()
        self.from_extras: set[fx.Node] = set()
        """All that follow from other arguments than the frames. Even their sizes change from call to call."""

    def note(self, node: fx.Node) -> None:
        values, inputs, name = self._values, node.all_input_nodes, op_name(node)
        if not inputs:
            return
        first, options = inputs[0], fx.map_arg((*node.args[1:], *node.kwargs.values()), values.__getitem__)  # type: Any, Any
        if self.from_extras.intersection(inputs):
            self.from_extras.add(node)
            self._varies[node] = (Varies.VALUES,)
        elif holds_tensors(values[node]):
            is_masked = name == "getitem" and any(getattr(x, "dtype", None) == torch.bool for x in tree_leaves(options))
            selects = is_masked or name in _SELECTING or (name == "where" and not options)
            if selects or self._selections.intersection(inputs) or Varies.VALUES in self.of(*inputs):
                self._selections.add(node)
        elif isinstance(values[first], Tensor):
            if not measured_inputs(node, values):
                self._varies[node] = (Varies.VALUES,)
            elif name in ("size", "numel", "nelement") or options == ("shape",):
                axes = self.axes(first)
                self._varies[node] = (axes[options[0]],) if name == "size" and options else axes
        elif (
            name == "getitem"
            and isinstance(values[first], tuple)
            and len(self._varies.get(first, ())) == len(values[first])
        ):
            picked = self._varies[first][options[0]]
            self._varies[node] = picked if isinstance(picked, tuple) else (picked,)
        elif varies := self.of(*inputs):
            self._varies[node] = (varies,)

    def axes(self, tensor: fx.Node) -> tuple[Varies, ...]:
        """Where the batch is not on the first axis, it may be on any."""
        shape = self._values[tensor].shape
        if tensor in self._selections:
            return (Varies.VALUES, *[Varies.NEVER] * (len(shape) - 1))
        return (Varies.BATCH, *[Varies.NEVER if shape[:1] == (self._batch,) else Varies.BATCH] * (len(shape) - 1))

    def of(self, *nodes: fx.Node) -> Varies:
        result = Varies.NEVER
        for node in nodes:
            for varies in self._varies.get(node, ()):
                result |= varies
        return result


class Aliases:
    """A graph has no shared memory, so a write to one view that is read through another needs an edge of its own."""

    def __init__(self) -> None:
        self._sharing: defaultdict[int, list[fx.Node]] = defaultdict(list)
        self._stale: defaultdict[fx.Node, list[fx.Node]] = defaultdict(list)
        self.writes: set[fx.Node] = set()
        self.seen: dict[fx.Node, list[fx.Node]] = {}
        """For each node that reads such a view, the writes that it sees."""

    def note(self, node: fx.Node, reads: list[fx.Node], written: list[Tensor], value: Any) -> None:
        if seen := [write for read in reads for write in self._stale.get(read, ())]:
            self.seen[node] = seen
        for tensor in written:
            self.writes.add(node)
            for other in self._sharing[storage_of(tensor)]:
                self._stale[other].append(node)
        if isinstance(value, Tensor) and value.numel():
            self._sharing[storage_of(value)].append(node)


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
