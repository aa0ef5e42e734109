"""What is known about the tensors besides their values: from a network, a manifest, or TI's logs."""

import re
from collections.abc import Iterable, Sequence
from math import isfinite
from pathlib import Path

import numpy as np

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.files import read_bytes
from qemu_tidl.fixed.format import Format
from qemu_tidl.targets.base import Network
from qemu_tidl.targets.c7x.dumps import parse_prototxt
from qemu_tidl.targets.dumps import TensorNote, parse_layer_info, parse_layer_table
from qemu_tidl.targets.folder import MANIFEST, read_manifest

Notes = dict[int, TensorNote]

_LOG_NAME = re.compile(r"(layer_info\.txt|log\.txt|\.log|\.prototxt)$", re.IGNORECASE)
_MAX_LOG_BYTES = 1 << 26


def is_log(path: Path) -> bool:
    return bool(_LOG_NAME.search(path.name)) and path.stat().st_size <= _MAX_LOG_BYTES


def read_text(path: Path) -> str:
    return read_bytes(path, _MAX_LOG_BYTES).decode("utf-8-sig", "replace")


def merged(*tables: Notes) -> Notes:
    """For each fact, the first table that has it wins."""
    result: Notes = {}
    for table in tables:
        for data_id, note in table.items():
            result[data_id] = result[data_id].filled_from(note) if data_id in result else note
    return result


def of_network(network: Network) -> Notes:
    graph = network.graph
    return {
        data_id: TensorNote(
            graph.tensor_name(data_id),
            layer.description,
            layer.inputs,
            graph.shapes[data_id],
            formula.output.dtype,
            formula.output.inverse_scale,
            formula.output.zero_point,
            layer.sources,
            network.file_names.get(data_id),
            formula.output.unit,
        )
        for layer, formula in network
        for data_id in layer.outputs
    }


def of_manifest(folder: Path) -> Notes:
    """The manifest alone serves until something differs, which spares reading the binaries."""
    tensors = read_manifest(folder)["tensors"]
    try:
        return {int(tensor["id"]): _manifest_note(tensor) for tensor in tensors}
    except (ValueError, KeyError, TypeError, ArithmeticError) as error:
        raise TidlError(f"{folder / MANIFEST}: a tensor's entry is damaged ({error!r}). Export again.") from None


def _manifest_note(tensor: dict) -> TensorNote:
    channels, height, width = map(int, tensor["shape"])
    format = Format(tensor.get("unit", 1) / tensor["scale"], bool(tensor["signed"]), int(tensor["bits"]))
    if min(channels, height, width, format.inverse_scale) <= 0 or not isfinite(format.inverse_scale):
        raise ValueError("its shape and scale must be positive")
    return TensorNote(
        str(tensor["name"]),
        str(tensor["op"]),
        tuple(map(int, tensor["inputs"])),
        (channels, height, width),
        format.dtype,
        format.inverse_scale,
        int(np.int32(tensor["zero_point"])),
        tuple(map(str, tensor["sources"])),
        str(tensor.get("compiled_name", "")) or None,
        float(tensor.get("unit", 1)),
    )


def of_logs(named: Sequence[Path], found: Iterable[Path] = ()) -> Notes:
    """From layer lists, layer tables and quantization prototxts, each known by its content.

    A file that the user `named` must be one of those; one that was only `found` need not be.
    """
    lists, tables = [], []
    formats: dict[str, TensorNote] = {}
    for path, required in (dict.fromkeys(found, False) | dict.fromkeys(named, True)).items():
        if path.name.lower() == MANIFEST:
            tables.append(of_manifest(path.parent))
            continue
        text = read_text(path)
        with blame(path):
            if table := parse_layer_table(text):
                tables.append(table)
            elif names := parse_layer_info(text) if required or "layer_info" in path.name.lower() else None:
                lists.append(names)
            elif by_name := parse_prototxt(text):
                formats |= by_name
            elif required:
                raise TidlError(
                    "it is not an import log with a layer table, a layer_info.txt or a quantization prototxt. "
                    "Check the path, and that the file is saved as UTF-8"
                )
    notes = merged(*lists, *tables)  # the tables cut long names short
    if named and formats and not notes:
        raise TidlError(
            "A quantization prototxt lists tensors by name, and the traces go by data id. "
            "Put the compiler's layer_info.txt beside it, or name that file with --log."
        )
    return {i: note.filled_from(formats.get(note.name or "", TensorNote())) for i, note in notes.items()}
