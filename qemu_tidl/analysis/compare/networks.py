"""Whether two compiled networks hold the same integers. It needs no traces, and so no board."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qemu_tidl.analysis.compare.case import difference
from qemu_tidl.analysis.compare.results import Cause, Diagnosis, Status, TensorComparison
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Layer
from qemu_tidl.targets.base import Formula, Network

# The compiler and its memory planner add and drop these, which change no value.
_PASSING = ops.Copy | ops.Reshape | ops.Flatten | ops.Crop | ops.Pad | ops.Part | ops.Transpose
_FIELDS = {
    "weight": "weights",
    "bias": "biases",
    "slope": "slopes",
    "gains": "input gains",
    "multiplier": "multipliers",
    "shift": "shifts",
    "table": "table entries",
}
_RECOMPILE = (
    "Compile with the export's compile.py, from the export's own files, and with the tools of its SoC. "
    "If that is how B was made, report this with the tools' release."
)


def unequal_fields(a: Formula, b: Formula) -> Iterator[str]:
    """Each kind of integer in which two formulas differ, in a few words."""
    for field, plural in _FIELDS.items():
        ours, theirs = (np.asarray(0 if (values := getattr(formula, field)) is None else values) for formula in (a, b))
        if field == "weight" and ours.shape[2:] == (2, 2) and theirs.shape[2:] == (3, 3):
            ours = np.pad(ours, [(0, 0), (0, 0), (1, 0), (1, 0)])  # as TIDL-RT stores a 2x2 kernel with stride 2
        if not (ours.any() or theirs.any()):
            continue
        ours, theirs = (x.ravel() if x.any() else np.zeros(max(ours.size, theirs.size)) for x in (ours, theirs))
        if ours.size != theirs.size:
            yield f"the number of {plural}"
        elif count := np.count_nonzero(ours != theirs):
            yield f"{count:,} of {ours.size:,} {plural}"


def compare_networks(a: Network, b: Network) -> tuple[list[TensorComparison], dict[int, int]]:
    """A verdict on each tensor of `a`, and the id in `b` of each one that has a partner.

    Layers are paired by their place in the graph, since a net file has no names.
    """
    formulas = {layer.outputs[0]: formula for layer, formula in b}
    by_place = _by_place(b, formulas)
    partners: dict[int, int] = {}
    tensors: dict[int, TensorComparison] = {}
    for layer, formula in a:
        inputs = [tensors[i] for i in layer.inputs]
        origins = {i for x in inputs for i in (*x.origins, *[x.id] * (x.status is Status.ORIGIN))}
        finding, sources = "", [partners.get(_origin(a, i)) for i in layer.inputs]
        if not isinstance(layer.op, _PASSING):
            rivals = by_place.get(_place(layer, sources), [])
            findings = {rival: _finding(formula, formulas[rival.outputs[0]]) for rival in rivals}
            name = a.file_name(layer.outputs[0])
            # Twins, such as the two branches of a block, are told apart by name or else by their integers.
            partner = min(rivals, key=lambda x: (x.name != name, len(findings[x]), x.op != layer.op), default=None)
            finding = findings[partner] if partner else f"B has no {type(layer.op).__name__} layer in its place."
            if partner:
                partners[layer.outputs[0]] = partner.outputs[0]
                # It stays a candidate, since it may stand for several, but behind those that are still free.
                rivals.append(rivals.pop(rivals.index(partner)))
        # A layer's integers follow from its inputs' scales, and its place from its inputs' places.
        follows = None in sources or any(
            a.formats[_origin(a, i)] != b.formats[j]
            for i, j in zip(layer.inputs, sources, strict=True)
            if j is not None
        )
        status = Status.EQUAL if not finding else Status.INHERITED if follows and origins else Status.ORIGIN
        diagnosis = Diagnosis(Cause.COMPILED, finding, _RECOMPILE) if status is Status.ORIGIN else None
        for data_id in layer.outputs:
            name, shape = a.graph.tensor_name(data_id), a.graph.shapes[data_id]
            tensors[data_id] = TensorComparison(
                data_id,
                name,
                layer.description,
                layer.inputs,
                shape,
                status,
                diagnosis=diagnosis,
                origins=tuple(sorted(origins)),
            )
    return list(tensors.values()), partners


def _by_place(network: Network, formulas: dict[int, Formula]) -> dict[tuple[object, ...], list[Layer]]:
    """Of layers that are equal in place, op and integers, the first stands for all: nothing tells them apart."""
    places: dict[tuple[object, ...], list[Layer]] = {}
    first: dict[int, int] = {}
    for layer, formula in network:
        rivals = places.setdefault(_place(layer, [first[_origin(network, i)] for i in layer.inputs]), [])
        equals = (x for x in rivals if x.inputs and x.op == layer.op and not _finding(formula, formulas[x.outputs[0]]))
        if (twin := next(equals, layer)) is layer:
            rivals.append(layer)
        first.update(zip(layer.outputs, twin.outputs, strict=True))
    return places


def with_trial_run(
    a: Network, b: Network, tensors: list[TensorComparison], partners: dict[int, int]
) -> list[TensorComparison]:
    """For networks whose integers are equal: run a frame of noise, which shows any other window, cut or output."""
    from qemu_tidl.runtime.program import Program

    generator, formats = np.random.default_rng(0), a.formats
    frames = {i: generator.integers(formats[i].low, formats[i].high + 1, a.graph.shapes[i]) for i in a.graph.inputs}
    theirs = {partners[i]: frame for i, frame in frames.items()}
    finding, first = "", tensors[-1]
    if {i: x.shape for i, x in theirs.items()} != {i: b.graph.shapes[i] for i in b.graph.inputs}:
        finding, first = "B takes other inputs, or inputs of another size.", tensors[0]
    else:
        ours, other = (
            Program(network).run(
                [given[i] for i in network.graph.inputs] if len(given) > 1 else given[network.graph.inputs[0]]
            )
            for network, given in ((a, frames), (b, theirs))
        )
        outputs, seen = ({x.values.tobytes() for x in side} for side in (other.outputs, other.values()))
        for tensor in tensors:
            values, partner = (
                ours[tensor.id].values,
                other[partners[tensor.id]].values if tensor.id in partners else None,
            )
            if partner is not None and partner.size == values.size and values.tobytes() not in seen:
                gap = difference(values, partner.reshape(values.shape))
                finding = (
                    f"Its integers are equal, but {gap.share:.0%} of its values differ on a frame of noise, "
                    "so B has another window or cut."
                )
            elif tensor.id in a.graph.outputs and values.tobytes() not in outputs:
                finding = "On a frame of noise, no output of B has its values."
            if finding:
                first = tensor
                break
    diagnosis = Diagnosis(Cause.COMPILED, finding, _RECOMPILE)
    return [replace(x, status=Status.ORIGIN, diagnosis=diagnosis) if finding and x is first else x for x in tensors]


def _origin(network: Network, data_id: int) -> int:
    while isinstance((layer := network.graph.producers[data_id]).op, _PASSING):
        data_id = layer.inputs[0]
    return data_id


def _place(layer: Layer, sources: list[int | None] | list[int]) -> tuple[object, ...]:
    return type(layer.op), getattr(layer.op, "kind", None), *sources


def _finding(a: Formula, b: Formula) -> str:
    sentences = [f"A writes {_described(a.output)}, and B {_described(b.output)}."] * (a.output != b.output)
    if fields := list(unequal_fields(a, b)):
        sentences.append(f"They differ in {', '.join(fields)}.")
    return " ".join(sentences)


def _described(format: Format) -> str:
    zero = f" and zero point {format.zero_point}" * bool(format.zero_point)
    return f"{format.dtype.name} at {format.inverse_scale:.9g} levels per unit{zero}"
