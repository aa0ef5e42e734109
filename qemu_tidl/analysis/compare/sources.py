"""One side of a comparison: a folder of dumps, an export folder or a live run."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from qemu_tidl.analysis.compare import notes
from qemu_tidl.analysis.compare.notes import Notes
from qemu_tidl.errors import TidlError, blame
from qemu_tidl.files import PathLike, read_bytes
from qemu_tidl.runtime.trace import Trace
from qemu_tidl.targets.base import Network
from qemu_tidl.targets.c7x import dumps as c7x
from qemu_tidl.targets.c7x import folders as c7x_folders
from qemu_tidl.targets.dumps import DumpName, TensorNote
from qemu_tidl.targets.eve import dumps as eve
from qemu_tidl.targets.folder import MANIFEST, TRACES, read_manifest, read_network, sealed_file

if TYPE_CHECKING:
    from qemu_tidl.runtime.program import Program

Source: TypeAlias = "PathLike | Trace | Program"

_IMPORT_TOOL_FOLDER = "tempDir"
_ARTIFACTS = "the artifacts that a C7x export's compile.py writes"


@dataclass(frozen=True)
class Dump:
    label: str
    says: DumpName
    read: Callable[[], bytes]
    note: TensorNote = field(default_factory=TensorNote)
    """What its own side knows about it."""


@dataclass(frozen=True)
class Side:
    label: str
    dumps: dict[int, Dump]
    notes: Notes
    load_network: Callable[[], Network] | None = None
    """Only an export and a live run have one."""
    files: tuple[Path, ...] = ()

    @property
    def authority(self) -> int:
        """How likely it is to hold the expected values: ours, then a simulator's, then a board's."""
        return 2 if self.load_network else int(any(dump.says.offset for dump in self.dumps.values()))


@dataclass(frozen=True)
class NetworkSide:
    label: str
    load: Callable[[], Network]
    files: tuple[Path, ...] = ()
    is_compilers: bool = True
    """Whether it is there for its parameters, unlike an export, which also has traces."""


def network_side(source: Source) -> NetworkSide | None:
    if not isinstance(source, str | os.PathLike):
        return None if isinstance(source, Trace) else NetworkSide("a program", lambda: source.network)
    path = Path(source)
    if (path / MANIFEST).is_file():
        return NetworkSide(str(path), partial(read_network, path), tuple(_export_files(path)), is_compilers=False)
    if net := c7x_folders.net_file(path):
        return NetworkSide(str(net), partial(c7x_folders.read_net, net), (net, *chain(*c7x_folders.companions_of(net))))
    return None


def has_dumps(source: Source) -> bool:
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, Trace)
    return any(
        parse_name(path.name) for name in ("", TRACES, _IMPORT_TOOL_FOLDER) for path in _files_in(Path(source, name))
    )


def _export_files(folder: Path) -> list[Path]:
    return [folder / name for name in (MANIFEST, *read_manifest(folder)["files"]) if name.isprintable()]


def parse_name(name: str) -> DumpName | None:
    return c7x.parse_name(name) or eve.parse_name(name)


def open_sides(a: Source, b: Source, logs: Sequence[Path]) -> tuple[Side, Side]:
    """One folder given twice stands for its `.y` files and its `.bin` files."""
    if isinstance(a, str | os.PathLike) and isinstance(b, str | os.PathLike) and Path(a).resolve() == Path(b).resolve():
        return _open_folder(Path(a), logs, offset=True), _open_folder(Path(b), logs, offset=False)
    if isinstance(a, str | os.PathLike):
        _refuse_changed_traces(Path(a))
    return _open(a, logs), _open(b, logs)


def _refuse_changed_traces(folder: Path) -> None:
    """An export's traces are what all else is held against."""
    if (folder / MANIFEST).is_file():
        manifest = read_manifest(folder)
        for path in _files_in(folder / TRACES):
            if (name := f"{TRACES}/{path.name}") in manifest["files"]:
                with blame(path):
                    sealed_file(folder, manifest, name)


def _open(source: Source, logs: Sequence[Path]) -> Side:
    if isinstance(source, str | os.PathLike):
        return _open_folder(Path(source), logs)
    if not isinstance(source, Trace):
        raise TidlError("A program has no tensors to set against dumps. Pass what its run method returns.")
    known = notes.of_network(source.network)
    dumps = {}
    for name, content in source.files().items():
        says = parse_name(name)
        assert says
        # A stream's scales move away from the stored ones.
        note = TensorNote(inverse_scale=source[says.id].format.inverse_scale).filled_from(known[says.id])
        dumps[says.id] = Dump(name, says, partial(bytes, content), note)
    return Side("a live run", dumps, known, lambda: source.network)


def _open_folder(folder: Path, logs: Sequence[Path], offset: bool | None = None) -> Side:
    if not folder.is_dir():
        problem = "this is a file" if folder.exists() else "there is no such folder"
        raise TidlError(f"{folder}: {problem}. Name a folder of layer dumps, an export folder, or {_ARTIFACTS}.")
    label, home = str(folder), folder.resolve().parent if folder.resolve().name == TRACES else folder
    is_export, paths = (home / MANIFEST).is_file() and (home / TRACES).is_dir(), _files_in(folder)
    if is_export:
        paths = _files_in(home / TRACES)
    elif not any(parse_name(path.name) for path in paths):
        paths += [path for name in (TRACES, _IMPORT_TOOL_FOLDER) for path in _files_in(folder / name)]
    found = [path for path in paths if notes.is_log(path)]
    known = notes.of_manifest(home) if is_export else notes.of_logs(logs, found)
    infos = {path.stem.lower(): path for path in paths if path.suffix.lower() == ".info"}
    dumps = {}
    for path, says in _choose_files(folder, paths, offset):
        note = known.get(says.id, TensorNote())
        if info := infos.get(path.stem.lower()):
            text = notes.read_text(info)
            with blame(info):
                note = eve.parse_info(text).filled_from(note)
        dumps[says.id] = Dump(str(path), says, partial(read_bytes, path), note)
    files = [*(path for path in paths if parse_name(path.name)), *found, *infos.values(), *logs]
    if not is_export:
        return Side(label, dumps, known, files=tuple(files))
    files += _export_files(home)
    return Side(label, dumps, known, partial(read_network, home), tuple(files))


def _files_in(folder: Path) -> list[Path]:
    """Without hidden files, such as the `._` twins that macOS leaves on a memory card."""
    return sorted(path for path in folder.glob("[!.]*") if path.is_file())


def _choose_files(folder: Path, paths: Sequence[Path], offset: bool | None) -> list[tuple[Path, DumpName]]:
    """One file per tensor: integers rather than floats, and an unpadded file rather than a raw buffer."""
    by_id: dict[int, list[tuple[tuple[bool, bool, bool], Path, DumpName]]] = defaultdict(list)
    for path in paths:
        if says := parse_name(path.name):
            by_id[says.id].append(((says.real, offset not in (None, says.offset), not says.size), path, says))
    if not by_id:
        raise TidlError(
            f"{folder}: it holds no layer dumps. Name the folder with files such as trace_dump_1_224x224.y or .bin, "
            f"or tidl_trace_0001_00001_00003_00224x00224.y; or {_ARTIFACTS}."
        )
    chosen = []
    for data_id in sorted(by_id):
        (rank, path, says), *others = sorted(by_id[data_id], key=lambda entry: entry[0])
        if others and others[0][0] == rank:
            raise TidlError(
                f"{folder}: {path.name} and {others[0][1].name} both hold tensor {data_id}. "
                "Keep the dumps of one run, one subgraph and one core in a folder."
            )
        if offset is None or says.offset == offset:
            chosen.append((path, says))
    if not chosen:
        raise TidlError(f"{folder}: it is both A and B, and holds only one set of dumps. Name two folders.")
    return chosen
