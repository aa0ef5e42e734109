"""The folders and files that TIDL-RT's users have: what its compiler reads, and what it writes."""

import os
from pathlib import Path

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.files import read_bytes
from qemu_tidl.targets.base import ONNX_FILE, Network
from qemu_tidl.targets.c7x import net_layout, net_reader, prototxt, settings
from qemu_tidl.targets.c7x.device import SOCS
from qemu_tidl.targets.c7x.target import C7x
from qemu_tidl.targets.dumps import parse_layer_info

_NET = "_net.bin"
_LOGS = "tempDir"
_MOST_TEXT = 1 << 24


def holds_model(folder: Path) -> bool:
    return (folder / settings.FILE).is_file()


def read_model(folder: Path, soc: str | None) -> Network:
    """What the compiler would make of a folder."""
    from qemu_tidl.targets.c7x.stand_in import compile_files  # onnx is slow to import

    if soc is None:
        raise TidlError(
            f"{folder}: what TI's compiler makes of it depends on the SoC. "
            f"Name one of {', '.join(SOCS)}, with soc= or --soc."
        )

    def file(name: str) -> bytes:
        if name == ONNX_FILE:
            return read_bytes(folder / name)
        if name != settings.FILE and not (folder / name).is_file():
            raise TidlError(
                f"{settings.FILE} names {name!r}, which is not in the folder, so the compiler would calibrate. "
                "Put the file there"
            )
        return read_bytes(folder / name, prototxt.MAX_BYTES)

    soc = C7x(soc).soc
    with blame(folder):
        return compile_files(file, soc, folder)


def net_file(path: Path) -> Path | None:
    """The path itself if it is a compiled network, or the one in an artifacts folder."""
    if not path.is_dir():
        return path if _is_net(path) else None
    for folder in (path, path / "artifacts", path / _LOGS):
        if found := sorted(filter(_is_net, folder.glob(f"[!.]*{_NET}"))):
            if len(found) > 1:
                raise TidlError(
                    f"{folder}: it holds {len(found)} subgraphs, so some nodes stayed on the Arm core. "
                    f"Name one of their files, such as {found[0].name}."
                )
            return found[0]
    return None


def _is_net(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return net_layout.is_net(file.read(4))


def companions_of(net: Path) -> tuple[list[Path], list[Path]]:
    """Its layer lists and its io files, where they exist."""
    names = f"{net.name}.layer_info.txt", f"{net.name.removesuffix(_NET)}_io_1.bin"
    lists, ios = (
        [path for folder in (net.parent, net.parent / _LOGS) if (path := folder / name).is_file()] for name in names
    )
    return lists, ios


def read_net(path: Path, soc: str | None = None) -> Network:
    """Its layers take their names from the compiler's list, and its ends from the io file, if those are there."""
    image, (lists, ios) = read_bytes(path), companions_of(path)
    listed = parse_layer_info(read_bytes(lists[0], _MOST_TEXT).decode("utf-8-sig", "replace")) if lists else {}
    names = {data_id: note.name for data_id, note in listed.items() if note.name}
    port_names = net_layout.port_names(read_bytes(ios[0], _MOST_TEXT)) if ios else {}
    with blame(path):
        return net_reader.decode(image, names, port_names, soc)
