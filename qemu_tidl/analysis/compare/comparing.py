"""`compare` itself: open both sides, walk the graph, and say what was assumed."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from qemu_tidl.analysis.compare import notes
from qemu_tidl.analysis.compare.common_causes import (
    FOLLOWS_SCALE,
    Tensors,
    with_moved_scales,
    with_other_parameter_file,
)
from qemu_tidl.analysis.compare.decoding import Remark
from qemu_tidl.analysis.compare.networks import compare_networks, with_trial_run
from qemu_tidl.analysis.compare.origins import Walk
from qemu_tidl.analysis.compare.pairing import Pairing, pair
from qemu_tidl.analysis.compare.results import Comparison, Status
from qemu_tidl.analysis.compare.sources import Source, has_dumps, network_side, open_sides
from qemu_tidl.errors import TidlError, blame
from qemu_tidl.files import PathLike
from qemu_tidl.targets.base import Network
from qemu_tidl.targets.folder import read_network

_ASSUMED = {
    Remark.OFFSET_ASSUMED: "Signs are unknown without the net file. A .y file whose top bits are the opposite of its "
    ".bin file's was taken to be a signed tensor with the import tool's +128 offset, and any other to be unsigned.",
    Remark.SCALE_FITTED: "Float traces met integers under a fitted scale, which would hide a wrong gain.",
    Remark.OTHER_SCALE: "The sides state different scales for some tensors. Only their integers were compared.",
}


def compare(
    a: Source,
    b: Source,
    *,
    net: PathLike | None = None,
    params: PathLike | None = None,
    logs: PathLike | Sequence[PathLike] = (),
    replay: bool = True,
) -> Comparison:
    """Compare two runs tensor by tensor, and find where each error starts and why.

    Args:
        a, b: each a folder of dumps, an export folder or its `traces`, or a `Trace`. If one is TIDL-RT's net file or
            artifacts folder, and the other an export or a `Program`, their scales, weights and biases are compared.
        net: a net file or an export folder, for signs, scales and the graph. An export and a `Trace` bring their own.
        params: the net file's parameters, for replay.
        logs: import logs, `layer_info.txt` or a quantization prototxt. Those beside the dumps are found anyway.
        replay: run each differing layer on each side's own inputs, which finds a fault behind another.
    """
    if params is not None and net is None:
        raise TidlError(f"{params}: a parameter file cannot be read without its net file. Name both.")
    if (of_networks := _of_networks(a, b)) and not (of_networks.match and all(map(has_dumps, (a, b)))):
        return of_networks
    sides = open_sides(a, b, [Path(log) for log in ([logs] if isinstance(logs, str | os.PathLike) else logs)])
    reference = int(sides[1].authority > sides[0].authority)
    given = None if net is None else read_network(net, params)
    with blame(net):
        net_notes = notes.of_network(given) if given else {}
    pairing = pair(sides, reference, net_notes)
    runnable = given if params is not None or (given and net and (Path(net).is_dir() or given.is_compiled)) else None
    load_own, assumptions = sides[reference].load_network, list(pairing.assumptions)

    def load() -> Network | None:
        if runnable or not load_own:
            return given
        try:
            own = load_own()
        except TidlError as error:  # the dumps can still be compared
            assumptions.append(f"The export's binaries were not used. {error}")
            return None
        return own if pairing.describes(own.graph) else None

    walk = Walk(pairing, 1 - reference, load, replay and bool(runnable or load_own))
    tensors = with_other_parameter_file(with_moved_scales(walk.tensors, walk.replayed), walk.replayed)
    assumptions += _assumptions(pairing, walk, tensors)
    files = (*sides[0].files, *sides[1].files, *(Path(path) for path in (net, params) if path))
    return Comparison(
        sides[0].label,
        sides[1].label,
        tuple(tensors.values()),
        tuple(assumptions),
        pairing.has_graph,
        bool(walk.replayed),
        files=files,
    )


def _of_networks(a: Source, b: Source) -> Comparison | None:
    """None unless both sides have a network, and one of them is TI's net file or a program."""
    sides = [network_side(source) for source in (a, b)]
    if not (sides[0] and sides[1] and any(side and side.is_compilers for side in sides)):
        return None
    first, second = sides[0].load(), sides[1].load()
    if first.target.name != second.target.name:
        raise TidlError(
            f"{sides[0].label} is for {first.target.name}, and {sides[1].label} for {second.target.name}. "
            "Compare files of one target."
        )
    tensors, partners = compare_networks(first, second)
    assumptions = [
        f"{letter}: {finding}"
        for letter, x in zip("AB", (first, second), strict=True)
        for finding in x.target.hazards(x)
        if finding.code in ("release", "not-emulated")
    ]
    if all(tensor.status is Status.EQUAL for tensor in tensors) and not assumptions:
        tensors = with_trial_run(first, second, tensors, partners)
    files = (*sides[0].files, *sides[1].files)
    return Comparison(
        sides[0].label, sides[1].label, tuple(tensors), tuple(assumptions), True, of_parameters=True, files=files
    )


def _assumptions(pairing: Pairing, walk: Walk, tensors: Tensors) -> Iterator[str]:
    yield from (sentence for remark, sentence in _ASSUMED.items() if remark in walk.remarks)
    if not any(note.dtype for note in pairing.notes.values()) and Remark.OFFSET_ASSUMED not in walk.remarks:
        yield "Signs are unknown without the net file: equal bytes count as equal, and error sizes rest on a guess."
    inherited = {tensor.id for tensor in tensors.values() if tensor.status is Status.INHERITED}
    if not pairing.has_graph and any(tensor.difference for tensor in tensors.values()):
        yield "Without the net file or an import log, each tensor was taken to come from the one before it."
    if any(tensor.note == FOLLOWS_SCALE for tensor in tensors.values()):
        yield "Behind a changed gain no layer replays exactly, so a second fault may hide there. Fix the gain first."
    if walk.not_reproduced:
        yield (
            f"The binaries reproduce neither side at tensors {', '.join(map(str, walk.not_reproduced))}. "
            "Check that they are the ones that made the dumps."
        )
    if unchecked := inherited - walk.replayed.keys():
        yield (
            f"{len(unchecked)} inheriting tensors were not replayed, so one may hide a second fault. "
            "Replay needs the net and parameter files, or an export folder."
        )
