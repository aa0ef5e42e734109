from qemu_tidl.analysis.inspect import Inspection, LayerRow
from qemu_tidl.graph.ops import shape_text
from qemu_tidl.reports.terminal import say, show_table


def show_inspection(inspection: Inspection) -> None:
    settings = list(dict.fromkeys(key for row in inspection.layers for key in row.stored))
    columns = [">#", "name", "layer", "in", "out", "shape", "type", *(f">{key}" for key in settings), ">MACs", ">zeros"]
    show_table(columns, (_cells(row, settings) for row in inspection.layers))
    say(f"{len(inspection.layers)} layers, {inspection.macs:,} MACs, outputs {_ids(inspection.outputs)}.")
    if guesses := [row.name for row in inspection.layers if row.evidence == "guess"]:
        say(f"The device's rule is only a guess for: {', '.join(guesses)}.", "yellow")
    if inspection.problem:
        say(f"Scales are unknown: {inspection.problem}.", "yellow")


def _cells(row: LayerRow, settings: list[str]) -> list[object]:
    return [
        *(row.index, row.name, row.op, _ids(row.inputs), _ids(row.outputs)),
        " ".join(map(shape_text, row.shapes)),
        row.type or "",
        *(row.stored.get(key, "") for key in settings),
        f"{row.macs:,}" if row.macs else "",
        "" if row.sparsity is None else f"{row.sparsity:.0%}",
    ]


def _ids(data_ids: tuple[int, ...]) -> str:
    return ",".join(map(str, data_ids))
