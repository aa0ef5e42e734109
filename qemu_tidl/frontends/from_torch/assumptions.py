"""What a trace takes for granted, so that it is refused and not silently wrong where that fails."""

from collections import defaultdict
from enum import Flag, auto
from typing import Any

from torch import Tensor, fx

SIZE_QUERIES = {"size", "dim", "numel", "getattr"}


def op_name(node: fx.Node) -> str:
    """One name for a function, its method and its in-place form."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", str(node.target))
    return name.strip("_")


class Axes(Flag):
    NONE = 0
    BATCH = auto()
    MAP = auto()


class Sizes:
    """Which of the example's axes each traced number depends on."""

    def __init__(self) -> None:
        self._axes: dict[fx.Node, tuple[Axes, ...]] = {}
        self.baked = Axes.NONE
        """The axes whose size became a plain number."""

    def note(self, node: fx.Node, values: dict[fx.Node, Any]) -> None:
        if isinstance(values[node], Tensor) or not node.all_input_nodes:
            return
        first, name = node.all_input_nodes[0], op_name(node)
        options: Any = fx.map_arg((*node.args[1:], *node.kwargs.values()), values.__getitem__)
        if isinstance(values[first], Tensor):
            shape = (Axes.BATCH, Axes.NONE, *[Axes.MAP] * (values[first].dim() - 2))
            if name in ("size", "numel") or options == ("shape",):
                self._axes[node] = (shape[options[0]],) if name == "size" and options else shape
        elif (
            name == "getitem"
            and isinstance(values[first], tuple)
            and len(self._axes.get(first, ())) == len(values[first])
        ):
            picked = self._axes[first][options[0]]
            self._axes[node] = picked if isinstance(picked, tuple) else (picked,)
        elif axes := self.of(*node.all_input_nodes):
            self._axes[node] = (axes,)

    def of(self, *nodes: fx.Node) -> Axes:
        result = Axes.NONE
        for node in nodes:
            for axes in self._axes.get(node, ()):
                result |= axes
        return result


class Aliases:
    """A graph has no shared memory, so a write to one view must not be read through another."""

    def __init__(self) -> None:
        self._sharing: defaultdict[int, list[fx.Node]] = defaultdict(list)
        self._stale: dict[fx.Node, fx.Node] = {}

    def note(self, node: fx.Node, value: Any) -> None:
        reads_values = isinstance(value, Tensor) or op_name(node) not in SIZE_QUERIES
        for read in node.all_input_nodes if reads_values else ():
            # `x[a:b] += 1` writes its own result back, which makes `x` whole again.
            if op_name(node) != "assignment" or self._stale.get(read) not in node.all_input_nodes:
                self.check(read)
        if isinstance(value, Tensor) and value.numel():
            self._sharing[value.untyped_storage().data_ptr()].append(node)

    def written(self, value: Tensor, result: fx.Node) -> None:
        for node in self._sharing[value.untyped_storage().data_ptr()]:
            if node is not result:
                self._stale[node] = result

    def check(self, node: fx.Node) -> None:
        if node in self._stale:
            raise fx.proxy.TraceError("it reads a tensor that was changed in place through a view or an alias")
