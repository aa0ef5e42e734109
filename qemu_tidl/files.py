"""Bounded reads and all-or-nothing writes."""

import os
import secrets
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from qemu_tidl.errors import TidlError

PathLike = str | os.PathLike[str]

MAX_FILE_BYTES = 2**31


def read_bytes(path: PathLike, limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        size = Path(path).stat().st_size
        if size > limit:
            raise TidlError(
                f"{path}: {size:,} bytes is over the limit of {limit:,} for this kind of file. "
                "Check that it is the right file."
            )
        return Path(path).read_bytes()
    except OSError as error:
        raise TidlError(f"{path}: cannot read it ({error.strerror}). Check the path.") from None


def write_files(files: Mapping[Path, bytes], *, stale: Iterable[Path] = (), inputs: Iterable[PathLike] = ()) -> None:
    """Write all of `files` and remove all of `stale`, or change nothing.

    `inputs` are the files that the command read; it is an error to overwrite one.
    """
    protected = {Path(path).resolve() for path in inputs}
    for path in files:
        if path.resolve() in protected:
            raise TidlError(f"{path}: this output would overwrite an input. Choose another name.")
        if path.is_dir():
            raise TidlError(f"{path}: this is a folder. Name a file to write.")
    token = secrets.token_hex(4)
    drafts = {path: path.with_name(f".{path.name}.{token}.new") for path in files}
    backups = {
        path: path.with_name(f".{path.name}.{token}.old")
        for path in [*files, *stale]
        if path.is_file() and path.resolve() not in protected
    }
    try:
        with ExitStack() as undo:
            for path, draft in drafts.items():
                _make_folder(path.parent, undo)
                undo.callback(draft.unlink, missing_ok=True)
                draft.write_bytes(files[path])
            for path, backup in backups.items():
                path.replace(backup)
                undo.callback(backup.replace, path)
            for path, draft in drafts.items():
                draft.replace(path)
                undo.callback(path.unlink)
            undo.pop_all()
    except OSError as error:
        raise TidlError(
            f"{path}: cannot write it ({error.strerror}), so nothing was changed. "
            "Check the path, its permissions and the free space."
        ) from None
    for backup in backups.values():
        backup.unlink()


def _make_folder(folder: Path, undo: ExitStack) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent, undo)
        folder.mkdir()
        undo.callback(folder.rmdir)
