"""Self-contained pages: no script, and nothing loaded from elsewhere. Autoescaping keeps users' text as text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from qemu_tidl.analysis.check import Check
from qemu_tidl.analysis.compare.results import Comparison, Status, TensorComparison
from qemu_tidl.graph.graph import Graph
from qemu_tidl.graph.ops import shape_text
from qemu_tidl.reports import checking, drawing
from qemu_tidl.reports.checking import counted, percent
from qemu_tidl.reports.drawing import Row, Tone
from qemu_tidl.reports.terminal import plain

if TYPE_CHECKING:
    from qemu_tidl.analysis.analyze import Analysis

_STATUS_TONES: dict[Status, Tone] = {
    Status.EQUAL: "good",
    Status.ORIGIN: "bad",
    Status.INHERITED: "warn",
    Status.MISSING: "idle",
}
_HIGH_COST, _SOME_COST = 0.10, 0.03
_COSTLIEST = 3
_INHERITED_MAPS = 9


def check_page(check: Check) -> str:
    graph, worst = check.graph, {finding.layer: finding.severity for finding in reversed(check.findings)}
    codes: dict[str, dict[str, None]] = {}
    for finding in check.findings:
        codes.setdefault(finding.layer, {})[finding.code] = None
    tones: dict[str | None, Tone] = {"error": "bad", "warning": "warn", None: "good"}
    rows = [
        Row(
            layer.name,
            parents,
            tones[worst.get(layer.name)],
            [layer.description, shape_text(graph.shapes[layer.outputs[0]]), ", ".join(codes.get(layer.name, ()))],
        )
        for layer, parents in zip(graph.layers, _parents(graph), strict=True)
    ]
    groups, verdict, notes = checking.grouped(check.findings), checking.verdict(check), checking.notes(check)
    return _render("check.html", rows, check=check, groups=groups, verdict=verdict, notes=notes)


def analysis_page(analysis: "Analysis") -> str:
    from qemu_tidl.reports import analyzing  # it imports torch, which the other pages do without

    layers = analysis.layers
    rows = [
        Row(
            layer.name,
            parents,
            "bad" if layer.cost >= _HIGH_COST else "warn" if layer.cost >= _SOME_COST else "good",
            [layer.op, shape_text(layer.shape), *analyzing.cells(layer)],
        )
        for layer, parents in zip(layers, _parents(analysis.graph), strict=True)
    ]
    return _render(
        "analysis.html",
        rows,
        analysis=analysis,
        text=analyzing,
        costliest=analysis.ranking[:_COSTLIEST],
        costs=drawing.plot([100 * layer.cost or None for layer in layers]),
        ratios=drawing.plot([layer.own_db for layer in layers], [layer.accumulated_db for layer in layers]),
    )


def comparison_page(comparison: Comparison) -> str:
    tensors = comparison.tensors
    positions = {tensor.id: position for position, tensor in enumerate(tensors)}
    rows = [
        Row(
            f"{tensor.id} {tensor.name}".strip(),
            [positions[data_id] for data_id in tensor.inputs if positions.get(data_id, position) < position],
            _STATUS_TONES[tensor.status],
            _comparison_cells(tensor),
        )
        for position, tensor in enumerate(tensors)
    ]
    return _render(
        "comparison.html",
        rows,
        comparison=comparison,
        position=positions,
        origins=comparison.having(Status.ORIGIN),
        inherited=[tensor for tensor in comparison.having(Status.INHERITED) if tensor.difference][:_INHERITED_MAPS],
        constants=[tensor for tensor in tensors if tensor.constant],
        means=drawing.plot([tensor.difference.mean if tensor.difference else None for tensor in tensors]),
    )


def _comparison_cells(tensor: TensorComparison) -> list[str]:
    difference, status = tensor.difference, tensor.status.value
    if tensor.diagnosis:
        status += f": {tensor.diagnosis.cause}"
    elif tensor.status is Status.INHERITED and tensor.origins:
        status += f" from {', '.join(map(str, tensor.origins))}"
    sizes = (
        [percent(difference.share), f"{difference.largest:.4g}", f"{difference.mean:.3g}"] if difference else [""] * 3
    )
    note = ", ".join(filter(None, [tensor.note, "constant" * (tensor.constant and "constant" not in tensor.note)]))
    return [tensor.op, shape_text(tensor.shape), status, *sizes, note]


def _parents(graph: Graph) -> list[list[int]]:
    positions = {data_id: position for position, layer in enumerate(graph.layers) for data_id in layer.outputs}
    return [[positions[data_id] for data_id in layer.inputs] for layer in graph.layers]


def _printable(value: Any) -> Any:
    """Control characters and lone surrogates, as file names may hold, are spelt out. Markup passes as it is."""
    return plain(value).plain.encode(errors="backslashreplace").decode() if type(value) is str else value


def _render(template: str, rows: Sequence[Row], **content: Any) -> str:
    environment = Environment(
        loader=PackageLoader("qemu_tidl.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"drawing": drawing, "counted": counted, "percent": percent, "shape_text": shape_text}
    content.setdefault("position", {row.name: position for position, row in enumerate(rows)})
    return environment.get_template(template).render(rows=rows, **content)
