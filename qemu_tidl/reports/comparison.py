"""A comparison in the terminal: the verdict, each origin with its cause, then the tensors that differ."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from qemu_tidl.analysis.compare.decoding import Remark
from qemu_tidl.analysis.compare.results import Cause, Comparison, Difference, Status, TensorComparison
from qemu_tidl.graph.ops import shape_text
from qemu_tidl.reports.terminal import plain, say, show_table

_STYLES = {Status.EQUAL: "green", Status.ORIGIN: "bold red", Status.INHERITED: "yellow", Status.MISSING: "dim"}
_ORIGINS_PER_CAUSE = 3
_MAX_ROWS = 20


def show_comparison(comparison: Comparison, every_tensor: bool = False) -> None:
    say(f"A: {comparison.a}\nB: {comparison.b}")
    rows = [
        tensor for tensor in comparison.tensors if every_tensor or tensor.status in (Status.ORIGIN, Status.INHERITED)
    ]
    if rows:
        shown = rows if every_tensor else rows[:_MAX_ROWS]
        say("")
        columns = [">id", "name", "layer", "shape", "status", ">differ", ">max", ">mean", "note"]
        cells = [_cells(tensor, every_tensor) for tensor in shown]
        used = [index for index in range(len(columns)) if any(row[index] != "" for row in cells)]
        show_table([columns[index] for index in used], ([row[index] for index in used] for row in cells))
        if len(shown) < len(rows):
            say(f"... and {len(rows) - len(shown)} more; --all lists every tensor.", "dim")
    by_cause: dict[Cause, list[TensorComparison]] = defaultdict(list)
    for tensor in comparison.tensors:
        if tensor.diagnosis:
            by_cause[tensor.diagnosis.cause].append(tensor)
    for cause, origins in by_cause.items():
        _show_cause(cause, origins)
    say("")
    if caveats := _caveats(comparison):
        say("\n".join(f"Note: {caveat}" for caveat in caveats), "yellow")
    say(_verdict(comparison), "bold green" if comparison.match else "bold red")


def _cells(tensor: TensorComparison, in_full: bool) -> list[object]:
    """The short form fits 80 columns."""
    inherits = f"from {_ranges(tensor.origins)}" if tensor.status is Status.INHERITED else ""
    remarks = [
        tensor.diagnosis.cause if tensor.diagnosis else inherits,
        "constant" * tensor.constant,
        tensor.note * in_full,
    ]
    return [
        *(tensor.id, tensor.name, tensor.op * in_full, shape_text(tensor.shape)),
        plain(tensor.status, _STYLES[tensor.status]),
        *_figures(tensor.difference),
        ", ".join(filter(None, remarks)),
    ]


def _figures(difference: Difference | None) -> list[str]:
    if not difference:
        return ["", "", ""]
    share = f"{difference.share:.1%}" if difference.share >= 0.001 else "<0.1%"
    return [share, f"{difference.largest:g}", f"{difference.mean:.3g}"]


def _show_cause(cause: Cause, origins: Sequence[TensorComparison]) -> None:
    title = "Cause unknown" if cause is Cause.UNKNOWN else f"Likely cause: {cause}"
    say(f"\n{title}, at {_tensors([tensor.id for tensor in origins])}", _STYLES[Status.ORIGIN])
    lines, steps = [], []
    for tensor in origins[:_ORIGINS_PER_CAUSE]:
        assert tensor.diagnosis
        title = " ".join(filter(None, [str(tensor.id), tensor.name, tensor.op and f"({tensor.op})"]))
        lines.append(f"  {title}: {tensor.diagnosis.finding}")
        steps.append(f"  Next: {tensor.diagnosis.next_step}")
    say("\n".join([*lines, *dict.fromkeys(steps)]))


def _caveats(comparison: Comparison) -> list[str]:
    caveats = list(comparison.assumptions)
    missing: dict[str, list[int]] = defaultdict(list)
    for tensor in comparison.having(Status.MISSING):
        missing[tensor.note].append(tensor.id)
    caveats += [f"Not compared, {where}: {_tensors(ids)}." for where, ids in missing.items()]
    offset = (Remark.OFFSET.value, Remark.OFFSET_ASSUMED.value)
    if count := sum(any(remark in tensor.note for remark in offset) for tensor in comparison.having(Status.EQUAL)):
        caveats.append(f"The +128 offset of .y files is no error; it was undone in {count} of the equal tensors.")
    if constant := [tensor.id for tensor in comparison.tensors if tensor.constant]:
        caveats.append(f"Equal but constant, which proves little: {_tensors(constant)}.")
    return caveats


def _verdict(comparison: Comparison) -> str:
    compared = len(comparison.tensors) - len(comparison.having(Status.MISSING))
    equal = len(comparison.having(Status.EQUAL))
    if comparison.of_parameters:
        if comparison.match:
            return f"Match: every scale, weight and bias is equal in all {equal} layers."
        return f"Mismatch: {compared - equal} of {compared} layers differ, from {_tensors(comparison.origins)} on."
    if comparison.match:
        return f"Match: {equal} of {len(comparison.tensors)} tensors were compared, and every value is equal."
    return f"Mismatch: {compared - equal} of {compared} tensors differ. Errors start at {_tensors(comparison.origins)}."


def _tensors(ids: Sequence[int]) -> str:
    return f"tensor{'s' * (len(ids) > 1)} {_ranges(ids)}"


def _ranges(ids: Sequence[int]) -> str:
    """Such as `3, 47-53`."""
    runs = [[i for _, i in run] for _, run in groupby(enumerate(sorted(ids)), lambda entry: entry[1] - entry[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
