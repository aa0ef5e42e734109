"""Bounded reads and all-or-nothing writes."""

import os
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from qemu_tidl.errors import TidlError

PathLike = str | os.PathLike[str]

MAX_FILE_BYTES = 2**31

# A write's token is its time and its process. One that began before this process did is taken to have been killed.
_HIDDEN = re.compile(r"\.(?P<name>.+)\.qemu_tidl-(?P<token>(?P<time>\d+)-\d+)\.(?P<kind>new|old)")
_STARTED = time.time_ns()
_LOCKS = 64
"""Per user. Folders share them, so that their number stays small."""


def read_bytes(path: PathLike, limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        _refuse_special(Path(path))
        size = Path(path).stat().st_size
        if size > limit:
            raise TidlError(
                f"{path}: {size:,} bytes is over the limit of {limit:,} for this kind of file. "
                "Check that it is the right file."
            )
        return Path(path).read_bytes()
    except OSError as error:
        raise TidlError(f"{path}: cannot read it ({error.strerror}). Check the path.") from None


def write_files(
    files: Mapping[Path, bytes | BinaryIO], *, stale: Iterable[Path] = (), inputs: Iterable[PathLike] = ()
) -> None:
    """Write all of `files` and remove all of `stale`, or change nothing.

    `inputs` are the files that the command read; it is an error to overwrite one.

    All content is written to hidden drafts first, and then renamed into place in the order given. A kill during
    those renames, which nothing can undo, leaves each file whole, old or new, and the old ones as hidden backups.
    """
    with locked(os.path.commonpath([os.path.realpath(path.parent) for path in files] or ["."])):
        _write_files(files, stale, {os.path.realpath(path) for path in inputs})


@contextmanager
def locked(folder: PathLike) -> Iterator[None]:
    """Lets one writer at a time into a folder. The locks lie elsewhere, so that they leave nothing in it."""
    from filelock import FileLock  # which only writing needs

    user, place = (zlib.crc32(os.fsencode(path)) for path in (Path.home(), os.path.realpath(folder)))
    path = Path(tempfile.gettempdir(), f"qemu_tidl-{user}-{place % _LOCKS}.lock")
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(path, is_singleton=True))
        except OSError as error:
            raise _unwritable(path, error) from None
        yield


def _unwritable(path: Path, error: OSError) -> TidlError:
    return TidlError(
        f"{path}: cannot write it ({error.strerror}), so nothing was changed. "
        "Check the path, its permissions and the free space."
    )


def _write_files(files: Mapping[Path, bytes | BinaryIO], stale: Iterable[Path], protected: set[str]) -> None:
    real_paths: set[str] = set()
    for path in files:
        if os.path.realpath(path) in real_paths:
            raise TidlError(f"{path}: two outputs would be this one file. Give each a name of its own.")
        real_paths.add(os.path.realpath(path))
        if os.path.realpath(path) in protected:
            raise TidlError(f"{path}: this output would overwrite an input. Choose another name.")
        if path.is_dir():
            raise TidlError(f"{path}: this is a folder. Name a file to write.")
        _refuse_special(path)
    stale = [path for path in stale if path not in files and os.path.realpath(path) not in protected and path.is_file()]
    token = f"{time.time_ns()}-{os.getpid()}"
    drafts = {path: _hidden(path, token, "new") for path in files}
    backups = {path: _hidden(path, token, "old") for path in [*files, *stale] if path.is_file()}
    try:
        # Each undo is registered before its step, since Ctrl-C may come between the two.
        with ExitStack() as undo:
            for path, draft in drafts.items():
                _make_folder(path.parent, undo)
                undo.callback(_remove, draft)
                _write(draft, files[path])
            for path, backup in backups.items():
                undo.callback(_restore, path, backup)
                _back_up(path, backup)
            for path in stale:
                path.unlink(missing_ok=True)
            for path, draft in drafts.items():
                if path not in backups:
                    undo.callback(_remove, path)
                draft.replace(path)
            undo.pop_all()
    except OSError as error:
        raise _unwritable(path, error) from None
    for leftover in [*backups.values(), *_litter({*files, *stale})]:
        _remove(leftover)


def refuse_torn(paths: Collection[Path]) -> None:
    """Files that belong together must not be read if a killed write replaced only some of them."""
    backups = [(path, match["token"]) for path, match in _hidden_beside(paths) if match["kind"] == "old"]
    # A file that is still a link of its backup was not replaced, by that write or by any since.
    kept = {(path, token): path.samefile(_hidden(path, token, "old")) for path, token in backups if path in paths}
    unfinished = {token for (_, token), is_old in kept.items() if is_old}
    for (path, token), is_old in kept.items():
        if token in unfinished and not is_old:
            raise TidlError(
                f"{path}: the command that wrote it was killed before it wrote the files that go with it. "
                f"Run that command again, or go back to the earlier file, {_hidden(path, token, 'old').name}."
            )


def _write(path: Path, content: bytes | BinaryIO) -> None:
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        with path.open("wb") as file:
            shutil.copyfileobj(content, file)


def _refuse_special(path: Path) -> None:
    if path.is_char_device() or path.is_block_device() or path.is_fifo():
        raise TidlError(f"{path}: this is a device or a pipe. Name a plain file.")


def _hidden(path: Path, token: str, kind: str) -> Path:
    return path.with_name(f".{path.name}.qemu_tidl-{token}.{kind}")


def _hidden_beside(paths: Iterable[Path]) -> Iterator[tuple[Path, re.Match[str]]]:
    """The drafts and backups in the folders of `paths`, each with the file that it stands for."""
    for folder in {path.parent for path in paths}:
        for hidden in folder.glob(".*.qemu_tidl-*"):
            if match := _HIDDEN.fullmatch(hidden.name):
                yield folder / match["name"], match


def _litter(paths: Collection[Path]) -> Iterator[Path]:
    """What killed writes left behind for these files, or for files that are gone."""
    for path, match in _hidden_beside(paths):
        if (path in paths or not path.exists()) and int(match["time"]) < _STARTED:
            yield path.with_name(match[0])


def _back_up(path: Path, backup: Path) -> None:
    try:
        backup.hardlink_to(path)
    except OSError:  # FAT, as on a board's SD card, has no hard links
        with ExitStack() as undo:
            undo.callback(_remove, backup)
            shutil.copyfile(path, backup)
            undo.pop_all()


def _restore(path: Path, backup: Path) -> None:
    if backup.exists():
        backup.replace(path)
        _remove(backup)  # renaming one link of a file onto another leaves both


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.rmdir() if path.is_dir() else path.unlink()


def _make_folder(folder: Path, undo: ExitStack) -> None:
    if not folder.is_dir() and folder != folder.parent:
        _make_folder(folder.parent, undo)
        if not os.path.lexists(folder):  # a file of that name is the user's
            undo.callback(_remove, folder)
        folder.mkdir(exist_ok=True)
