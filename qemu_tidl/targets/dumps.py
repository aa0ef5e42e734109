"""What the layer dumps of all devices have in common, and the layer lists that all of TI's importers write."""

import re
from dataclasses import dataclass, fields

import numpy as np

from qemu_tidl.graph.ops import Shape
from qemu_tidl.graph.window import Pair

_MAX_OUTPUTS = 16
_TABLE_ROW = re.compile(r"\s*\d+\s*([,|])\s*TIDL_(\w+)Layer\s*\1(.*)", re.IGNORECASE)
_LAYER_INFO = re.compile(r"(\d{1,9} )?(\d{1,9}) (.+)")


@dataclass(frozen=True)
class Family:
    """What holds for all the dumps of one generation of TIDL."""

    border: int
    """The pixels of padding around a raw buffer."""
    has_zero_points: bool
    renumbers: bool
    """Whether TI's tools give a network other data ids than its export has."""
    gain_advice: str
    dilation_advice: str
    unknown_advice: str
    traces_pools_in_part: bool = False
    """Whether TI's host emulation writes only the first channel of a global pool's C x 1 x 1 output."""


@dataclass(frozen=True)
class DumpName:
    """What a file's name says about its content."""

    family: Family
    id: int
    size: Pair | None
    channels: int | None = None
    """None if it follows from the length, at one byte a value."""
    real: bool = False
    """It holds real values as float32, not the device's integers."""
    offset: bool = False
    """It holds signed values plus 128."""


@dataclass(frozen=True)
class TensorNote:
    """What a net file, a manifest or a log says about a tensor. None is unknown."""

    name: str | None = None
    op: str | None = None
    inputs: tuple[int, ...] | None = None
    shape: Shape | None = None
    dtype: np.dtype | None = None
    inverse_scale: float | None = None
    zero_point: int | None = None
    sources: tuple[str, ...] | None = None
    compiled_name: str | None = None
    """What TI's compiler calls it."""
    unit: float | None = None

    def filled_from(self, other: "TensorNote") -> "TensorNote":
        pairs = ((getattr(self, field.name), getattr(other, field.name)) for field in fields(self))
        return TensorNote(*(theirs if mine is None else mine for mine, theirs in pairs))


def parse_layer_table(text: str) -> dict[int, TensorNote]:
    """Names and connections by data id, from any of the tables that the import and calibration tools print."""
    notes: dict[int, TensorNote] = {}
    for row in filter(None, map(_TABLE_ROW.match, text.splitlines())):
        separator, kind, rest = row.groups()
        name, _, rest = rest.partition(separator)
        cells = rest.replace(separator, " ").split()
        if separator == "|":
            cells = cells[1:]
        else:  # no comma parts the name from the group, and the calibration tool prints the group alone
            name = "".join(name.rsplit(maxsplit=1)[:-1])
        try:
            outputs, first = int(cells[1]), int(cells[10])
            inputs = tuple(int(cell) for cell in cells[2:10] if cell.lower() != "x")
        except (IndexError, ValueError):  # a row that the console cut short
            continue
        for data_id in range(first, first + min(outputs, _MAX_OUTPUTS)):
            notes.setdefault(data_id, TensorNote(name.strip() or None, kind, inputs))
    return notes


def parse_layer_info(text: str) -> dict[int, TensorNote]:
    """Names by data id. Lines are `id name`, `index id name`, or in low-latency mode `index id mode name`."""
    rows = [_LAYER_INFO.fullmatch(" ".join(line.split())) for line in text.splitlines() if line.strip()]
    if not all(rows):
        return {}
    entries = [(int(row[2]), row[3]) for row in rows if row]
    if all(" " in name for _, name in entries):
        entries = [(data_id, name.partition(" ")[2]) for data_id, name in entries]
    notes: dict[int, TensorNote] = {}
    for data_id, name in entries:
        notes.setdefault(data_id, TensorNote(name))  # output layers repeat id 0
    return notes
