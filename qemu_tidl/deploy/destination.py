"""Put an export into a folder that may hold an earlier export, and the user's own files."""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from pathlib import Path

from qemu_tidl.errors import TidlError
from qemu_tidl.files import PathLike, locked, read_bytes, write_files
from qemu_tidl.targets.folder import MANIFEST, TRACES, read_manifest


def write_export(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replace the earlier export, and nothing else. `files` ends with the manifest, whose checksums seal the rest."""
    with locked(folder):
        _replace_export({folder / name: content for name, content in files.items()}, _earlier_files(folder))


def _replace_export(contents: dict[Path, bytes], earlier: dict[Path, str]) -> None:
    for path, content in contents.items():
        # Equal bytes lose nothing, and are what a killed export leaves before it has a manifest.
        if path.name != MANIFEST and path not in earlier and path.is_file() and read_bytes(path) != content:
            raise _occupied(path)
    stale = [
        path
        for path, checksum in earlier.items()
        if path not in contents and sha256(read_bytes(path)).hexdigest() == checksum
    ]
    write_files(contents, stale=stale)


def refuse_own_inputs(folder: Path, inputs: Iterable[PathLike]) -> None:
    """An earlier export's files are replaced or removed, so the next one cannot be made from them."""
    earlier = {path.resolve() for path in _earlier_files(folder)}
    for path in inputs:
        if Path(path).resolve() in earlier:
            raise TidlError(f"{path}: the export would overwrite this input. Choose another --out.")


def _earlier_files(folder: Path) -> dict[Path, str]:
    """What the last export wrote, with its checksums. A manifest is data, so its names are never followed."""
    if not (folder / MANIFEST).exists():
        return {}
    try:
        checksums = read_manifest(folder)["files"]
    except TidlError:
        raise _occupied(folder / MANIFEST) from None
    present = {path.relative_to(folder).as_posix(): path for path in [*folder.glob("*"), *folder.glob(f"{TRACES}/*")]}
    return {path: checksums[name] for name, path in present.items() if name in checksums and path.is_file()}


def _occupied(path: Path) -> TidlError:
    return TidlError(
        f"{path}: the export would overwrite this file, which belongs to no earlier export that this release can "
        "read. Move it away, or export into another folder."
    )
