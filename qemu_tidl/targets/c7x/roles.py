"""Which path each layer takes, how wide its output is, and whether that output may have a zero point."""

from dataclasses import dataclass

from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Graph, Layer
from qemu_tidl.targets.c7x.compiler import has_range
from qemu_tidl.targets.c7x.record import Role
from qemu_tidl.targets.c7x.stretching import is_undone

_ALWAYS, _NEVER = "00_00_00_00", "never"  # the latter sorts behind every version
_MULTIPLIES_FROM = {
    # The first firmware with the multiplier path, at 8 and at 16 bits.
    "input": (_ALWAYS, _ALWAYS),
    "conv": (_ALWAYS, "11_00_08_00"),
    "join": ("10_01_04_00", "11_00_08_00"),
    "move": ("10_01_04_00", "10_01_04_00"),
    "product": ("11_01_06_00", _NEVER),
    "other": (_NEVER, _NEVER),
}


def _kind(op: ops.Op) -> str:
    match op:
        case ops.Input():
            return "input"
        case ops.Conv() | ops.Dense():
            return "conv"
        case ops.Concat() | ops.Eltwise(kind="sum"):
            return "join"
        case ops.Eltwise(kind="product"):
            return "product"
        case ops.Pool(kind="max") | ops.GlobalPool(kind="max") | ops.Resize(mode="nearest"):
            return "move"
        case ops.Flatten() | ops.Slice() | ops.Crop():
            return "move"
    return "other"


@dataclass(frozen=True)
class Casting:
    """The settings that roles follow from."""

    scale_type: int
    firmware: str
    bits: int
    layers_16bit: tuple[str, ...] = ()

    def alone(self, layer: Layer) -> Role:
        """For a layer whose neighbours are not known."""
        bits = 16 if self.is_named(layer) else self.bits
        return Role(bits, self._can_multiply(_kind(layer.op), bits))

    def roles(self, graph: Graph) -> list[Role]:
        wide = self._wide_tensors(graph)
        multiplies: dict[tuple[int, ...], bool] = {}
        needs_centre: set[int] = set()
        roles = []
        for layer in reversed(graph.layers):
            bits = 16 if layer.outputs[0] in wide else 8
            kind, computes_in = _kind(layer.op), 16 if wide.intersection(layer.inputs) else bits
            readers = [reader for data_id in layer.outputs for reader in graph.consumers[data_id]]
            is_output = any(data_id in graph.outputs for data_id in layer.outputs)
            # A Dense is exported as a convolution between two reshapes.
            passes = not isinstance(layer.op, ops.Dense) or self._can_multiply("move", computes_in)
            is_free = passes and not is_output and all(multiplies[reader.outputs] for reader in readers)
            can = self._can_multiply(kind, computes_in)
            multiplies[layer.outputs] = can and passes and (is_free or kind != "move")
            is_centred = bool(needs_centre.intersection(layer.outputs))
            # A Concat takes over the format that all its inputs share, whatever its readers need.
            if (kind == "move" and is_centred) or (_rejoins(graph, layer) and (is_centred or not is_free)):
                needs_centre.update(layer.inputs)
            asymmetric = can and is_free and kind != "input"
            stretches = (
                self.scale_type == 1 and layer.activation is Activation.RELU6 and is_undone(graph, layer.outputs[0])
            )
            role = Role(bits, can, asymmetric, asymmetric and is_centred, stretches)
            roles.append(role if has_range(layer.op) else Role(bits))
        return roles[::-1]

    def is_named(self, layer: Layer) -> bool:
        return not {layer.name, *layer.sources}.isdisjoint(self.layers_16bit)

    def _can_multiply(self, kind: str, bits: int) -> bool:
        return self.scale_type == 4 and self.firmware >= _MULTIPLIES_FROM[kind][bits == 16]

    def _wide_tensors(self, graph: Graph) -> set[int]:
        """The named layers' outputs, and every tensor that is tied to one by layers which cannot change width."""
        pending = [
            data_id for layer in graph.layers if self.bits == 16 or self.is_named(layer) for data_id in layer.outputs
        ]
        wide: set[int] = set()
        while pending:
            if (data_id := pending.pop()) not in wide:
                wide.add(data_id)
                for layer in [graph.producers[data_id], *graph.consumers[data_id]]:
                    if isinstance(layer.op, ops.Concat | ops.Deconv) or not has_range(layer.op):
                        pending += layer.inputs + layer.outputs
                    elif data_id in layer.inputs:
                        pending += layer.inputs
        return wide


def _rejoins(graph: Graph, layer: Layer) -> bool:
    """Whether it is a Concat of parts of one tensor."""
    return isinstance(layer.op, ops.Concat) and len({_origin(graph, data_id) for data_id in layer.inputs}) == 1


def _origin(graph: Graph, data_id: int) -> int:
    while not has_range((layer := graph.producers[data_id]).op) or _rejoins(graph, layer):
        data_id = layer.inputs[0]
    return data_id
