"""A network's layer table."""

from dataclasses import asdict, dataclass
from typing import Any

from qemu_tidl.errors import TidlError
from qemu_tidl.graph.ops import Shape
from qemu_tidl.targets.base import Formula, Network


@dataclass(frozen=True)
class LayerRow:
    index: int
    name: str
    op: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    shapes: tuple[Shape, ...]
    macs: int
    type: str | None
    scale: float | None
    evidence: str | None
    sparsity: float | None
    """The share of weights that are zero."""
    stored: dict[str, Any]
    """The layer's settings under TI's own names."""


@dataclass(frozen=True)
class Inspection:
    target: str
    layers: list[LayerRow]
    outputs: tuple[int, ...]
    macs: int
    problem: str | None
    """Why the scales are unknown, if they are."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def inspect(network: Network) -> Inspection:
    graph, problem = network.graph, None
    try:
        formulas: tuple[Formula | None, ...] = network.formulas
    except TidlError as error:  # an uncalibrated file still has layers worth listing
        formulas, problem = (None,) * len(graph.layers), str(error)
    rows = [
        LayerRow(
            index,
            layer.name,
            layer.description,
            layer.inputs,
            layer.outputs,
            tuple(graph.shapes[data_id] for data_id in layer.outputs),
            graph.macs(layer),
            formula.output.dtype.name if formula else None,
            formula.output.scale if formula else None,
            str(formula.evidence) if formula else None,
            float((formula.weight == 0).mean()) if formula and formula.weight is not None else None,
            network.target.describe(layer, record, formula),
        )
        for index, (layer, record, formula) in enumerate(zip(graph.layers, network.records, formulas, strict=True))
    ]
    return Inspection(repr(network.target), rows, graph.outputs, sum(row.macs for row in rows), problem)
