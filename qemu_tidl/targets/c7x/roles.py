"""Which path each layer takes, how wide its output is, and whether that output may have a zero point.

The rules serve a model's graph as well as the compiler's own, so they allow for the layers that the compiler adds.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Graph, Layer
from qemu_tidl.targets.c7x import windows
from qemu_tidl.targets.c7x.record import Role

_ALWAYS, _NEVER = "00_00_00_00", "never"  # the latter sorts behind every version
_MULTIPLIES_FROM = {
    # The first firmware with the multiplier path, at 8 and at 16 bits.
    "input": (_ALWAYS, _ALWAYS),
    "conv": (_ALWAYS, "11_00_08_00"),
    "leakyrelu": ("09_02_08_09", "11_01_06_00"),
    "gelu": ("10_01_04_00", "11_01_06_00"),
    "silu": ("11_00_08_00", "11_01_06_00"),
    "table": ("11_01_06_00", "11_01_06_00"),
    "normalizing": ("10_01_04_00", "11_00_08_00"),
    "join": ("10_01_04_00", "11_00_08_00"),
    "move": ("10_01_04_00", "10_01_04_00"),
    "product": ("11_01_06_00", _NEVER),
    "other": (_NEVER, _NEVER),
}


def kind_of(op: ops.Op) -> str:
    match op:
        case ops.Input() | ops.Constant():
            return "input"
        case ops.Gemm():
            return "other"
        case ops.Conv() | ops.Dense():
            return "conv"
        case ops.Pointwise():
            return op.name if op.name in _MULTIPLIES_FROM else "table"
        case ops.AxisSoftmax(lanes=0) | ops.LayerNorm():
            return "normalizing"
        case ops.Concat() | ops.Eltwise(kind="sum"):
            return "join"
        case ops.Eltwise(kind="product"):
            return "product"
        case ops.Pool(kind="max") | ops.GlobalPool(kind="max") | ops.Resize(mode="nearest"):
            return "move"
        case ops.Flatten() | ops.Slice() | ops.Crop() | ops.Reshape() | ops.Transpose() | ops.Part():
            return "move"
        case ops.Copy(passes_zero_point=True) | ops.ColumnExtreme():
            return "move"
    return "other"


@dataclass(frozen=True)
class Paths:
    """The settings that decide each layer's path."""

    soc: str
    scale_type: int
    firmware: str

    def can_multiply(self, kind: str, bits: int) -> bool:
        return self.scale_type == 4 and self.firmware >= _MULTIPLIES_FROM[kind][bits == 16]

    def roles(self, graph: Graph, wide: Collection[int], wide_weights: Collection[int] = ()) -> list[Role]:
        """`wide` are the tensors of 16 bits, and `wide_weights` the outputs of other layers that compute in 16."""
        widths = {data_id: 16 if data_id in wide else 8 for data_id in graph.shapes}
        filters = (layer for layer in graph.layers if isinstance(layer.op, ops.Filter))
        are_virtual = windows.borders_are_virtual(
            self.soc, ((x.op, graph.shapes[x.inputs[0]], widths[x.outputs[0]]) for x in filters)
        )
        takes_zero_points: dict[tuple[int, ...], bool] = {}
        needs_centre: set[int] = set()
        roles = []
        for layer in reversed(graph.layers):
            op, kind, bits = layer.op, kind_of(layer.op), widths[layer.outputs[0]]
            inputs = {widths[data_id] for data_id in layer.inputs[: 1 if isinstance(op, ops.MatMul) else None]}
            has_wide_weights = layer.outputs[0] in wide_weights
            can = self.can_multiply(kind, 16 if has_wide_weights else max(inputs | {bits}))
            changes_width = isinstance(op, ops.Dense | ops.Copy) or (isinstance(op, ops.Conv) and op.groups == 1)
            can &= inputs <= {bits} or changes_width
            readers = [reader for data_id in layer.outputs for reader in graph.consumers[data_id]]
            is_free = not set(layer.outputs) & set(graph.outputs) and all(takes_zero_points[x.outputs] for x in readers)
            if are_virtual and any(windows.unpadded_axes(op)):
                is_free &= self.can_multiply("move", bits)
            if isinstance(op, ops.Constant):
                can &= is_free and not any(isinstance(reader.op, ops.MatMul) for reader in readers)
            takes = (can or vanishes(graph, layer)) and is_free if kind == "move" else can
            takes_zero_points[layer.outputs] = takes and not any(
                windows.gets_pad(op, graph.shapes[i]) for i in layer.inputs
            )
            is_centred = bool(needs_centre.intersection(layer.outputs))
            # A Concat takes over the format that all its inputs share, whatever its readers need.
            if (kind == "move" and is_centred) or (_rejoins(graph, layer) and (is_centred or not is_free)):
                needs_centre.update(layer.inputs)
            stretches = (
                self.scale_type == 1
                and layer.activation is Activation.RELU6
                and graph.ends_in_weights(layer.outputs[0])
            )
            role = Role(bits, can, can and is_free, can and is_free and is_centred, stretches, has_wide_weights)
            roles.append(role if op.has_range else Role(bits))
        return roles[::-1]


def vanishes(graph: Graph, layer: Layer) -> bool:
    """Whether an export leaves a Flatten out, since the convolutions that stand for its readers take its input."""
    if not isinstance(layer.op, ops.Flatten) or graph.shapes[layer.inputs[0]][1:] != (1, 1):
        return False
    readers = graph.consumers[layer.outputs[0]]
    return layer.outputs[0] not in graph.outputs and all(isinstance(reader.op, ops.Dense) for reader in readers)


def keeps_width(layer: Layer) -> bool:
    """Whether the compiler gives its output the width of its inputs."""
    op = layer.op
    if isinstance(op, ops.Pool):
        return op.kind == "max"
    return layer.activation is Activation.PRELU or not (
        isinstance(op, ops.Conv | ops.Scale | ops.Eltwise) or type(op) is ops.Dense
    )


def wide_tensors(graph: Graph, named: Iterable[int], ties: Callable[[Layer], bool] = keeps_width) -> set[int]:
    """The named tensors, and all that are tied to one: by a layer that keeps its width, or as inputs of one layer."""
    pending, wide = list(named), set()
    while pending:
        if (data_id := pending.pop()) not in wide:
            wide.add(data_id)
            for layer in [graph.producers[data_id], *graph.consumers[data_id]]:
                if ties(layer):
                    pending += layer.inputs + layer.outputs
                elif data_id in layer.inputs:
                    pending += layer.inputs
    return wide


def _rejoins(graph: Graph, layer: Layer) -> bool:
    """Whether it is a Concat of parts of one tensor."""
    return isinstance(layer.op, ops.Concat) and len({_origin(graph, data_id) for data_id in layer.inputs}) == 1


def _origin(graph: Graph, data_id: int) -> int:
    while not (layer := graph.producers[data_id]).op.has_range or _rejoins(graph, layer):
        data_id = layer.inputs[0]
    return data_id
