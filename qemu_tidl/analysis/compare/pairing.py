"""Give the tensors of both sides one numbering and one running order."""

from dataclasses import dataclass, replace

from qemu_tidl.analysis.compare.notes import Notes, merged
from qemu_tidl.analysis.compare.sources import Dump, Side
from qemu_tidl.errors import TidlError
from qemu_tidl.graph.graph import Graph
from qemu_tidl.targets.c7x.naming import INTEGER_SIDE
from qemu_tidl.targets.dumps import Family, TensorNote

LETTERS = "AB"


@dataclass(frozen=True)
class Pairing:
    notes: Notes
    """Every tensor in running order, each with inputs that come before it."""
    dumps: tuple[dict[int, Dump], ...]
    """A's and B's, under the ids of `notes`."""
    has_graph: bool
    assumptions: list[str]

    @property
    def family(self) -> Family:
        return next(iter(self.dumps[1].values())).says.family

    def describes(self, graph: Graph) -> bool:
        wiring = {data_id: (note.inputs, note.shape) for data_id, note in self.notes.items()}
        return all(wiring.get(i) == (graph.producers[i].inputs, shape) for i, shape in graph.shapes.items())


def pair(sides: tuple[Side, Side], reference: int, net_notes: Notes) -> Pairing:
    """The ids are the net file's, or else those of the `reference` side if it has names."""
    known = net_notes or sides[reference].notes or sides[1 - reference].notes
    assumptions, dumps, extras = [], [], []
    for letter, side in zip(LETTERS, sides, strict=True):
        ids = {} if side.notes is known else _ids_by_name(side, known)
        renumbers = any(dump.says.family.renumbers for dump in side.dumps.values())
        has_other_ids = any(old != new for old, new in ids.items())
        if (renumbers or has_other_ids) and 2 * len(ids) > min(len(side.dumps), len(known)):
            dumps.append({new: side.dumps[old] for old, new in ids.items()})
            if has_other_ids:
                assumptions.append(f"{letter} has other data ids, so its tensors were paired by name.")
            paired = {side.notes[old].name for old in ids}
            names = {i: dump.note.name or str(i) for i, dump in side.dumps.items() if i not in ids}
            if alone := [name for name in names.values() if name + INTEGER_SIDE not in paired]:
                assumptions.append(f"These tensors of {letter} have no partner of their name: {', '.join(alone)}.")
            continue
        dumps.append(side.dumps)
        extras.append(side.notes)
        is_foreign = side.notes is not known and any(note.shape for note in known.values())
        if is_foreign and renumbers:
            assumptions.append(
                f"{letter}'s tensors were paired by data id. TI's compiler numbers tensors in its own way: "
                "for a board's traces, put its layer_info.txt beside them."
            )
    if not dumps[0].keys() & dumps[1].keys():
        raise TidlError(
            f"{sides[0].label} and {sides[1].label} have no tensor in common, so nothing was compared. "
            "Check that both are dumps of one network."
        )
    logged = merged(*extras)
    notes = merged(known, logged, {i: TensorNote() for i in sorted({*dumps[0], *dumps[1]})})
    for data_id, note in logged.items():
        if note.name and not notes[data_id].sources:  # a net file has only made-up names
            notes[data_id] = replace(notes[data_id], name=note.name)
    has_graph = any(note.inputs for note in notes.values())
    return Pairing(_connected(notes, has_graph), tuple(dumps), has_graph, assumptions)


def _ids_by_name(side: Side, known: Notes) -> dict[int, int]:
    """For each of the side's dumps whose name is known, its id in `known`."""
    ids = {note.sources[-1]: i for i, note in known.items() if note.sources}
    ids |= {note.name: i for i, note in known.items() if note.name}
    compiled = {note.compiled_name: i for i, note in known.items() if note.compiled_name}
    # One name may mean two tensors, one in the export and one to the compiler. A side speaks one language.
    names = {old: dump.note.name or "" for old, dump in side.dumps.items()}
    is_compilers = sum(name in compiled for name in names.values()) > sum(name in ids for name in names.values())
    ids = ids | compiled if is_compilers else compiled | ids
    best: dict[int, tuple[int, int]] = {}
    for old, name in names.items():
        if old in known and known[old].name == name and not is_compilers:  # several tensors may share a name
            best[old] = (0, old)
            continue
        stem = name.removesuffix(INTEGER_SIDE)
        # The closest spelling wins, but a converter's integer side beats its float side.
        # An export's ONNX file calls the tensors inside a layer `<layer>:<node>`.
        for distance, spelling in enumerate([name, stem, stem.rpartition(":")[0]]):
            if spelling in ids:
                rank = 2 * distance - 3 * (stem != name)
                best[ids[spelling]] = min(best.get(ids[spelling], (rank, old)), (rank, old))
                break
    return {old: new for new, (_, old) in best.items()}


def _connected(notes: Notes, has_graph: bool) -> Notes:
    """Without a graph, each tensor is taken to come from the one before."""
    result: Notes = {}
    previous: tuple[int, ...] = ()
    for data_id in notes if has_graph else sorted(notes):
        note = notes[data_id]
        inputs = previous if note.inputs is None else tuple(i for i in note.inputs if i in result)
        result[data_id], previous = replace(note, inputs=inputs), (data_id,)
    return result
