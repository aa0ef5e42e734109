"""Where things are in a compiled `*_tidl_net.bin` and its `*_tidl_io_1.bin`. Both are images of C structures."""

import re
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from qemu_tidl.errors import TidlError
from qemu_tidl.targets.c7x.dumps import ELEMENT_TYPES

OLDEST = 0x20230802
SEEN = (OLDEST, 0x20251208)
"""The versions of which files were read. The first word of a file is a date, written as hex digits."""

_RELEASE_9_2 = 0x20240401
_CONVOLUTION = 1
_BUNDLE = 0xFF00FF00
_MOST_LAYERS = 20_000
_MOST_INPUTS = 24
# By file size: the slots for inputs and for outputs, and whether there are arrays for six axes and for buffer sizes.
_IO_LAYOUTS = {37_272: (32, 32, 0, 0), 93_976: (32, 128, 1, 0), 94_616: (32, 128, 1, 1), 378_392: (128, 512, 1, 1)}
_NAME_BYTES = 512


def is_net(head: bytes) -> bool:
    """From a file's first bytes."""
    return bool(re.fullmatch(r"20[23]\d[01]\d[0-3]\d", head[:4][::-1].hex()))


def array(image: bytes, offset: int, dtype: Any, count: int) -> np.ndarray:
    if not 0 <= offset <= offset + count * np.dtype(dtype).itemsize <= len(image):
        raise TidlError(
            f"it has {len(image):,} bytes and points to {offset:,}: it is cut short or damaged. Copy it again"
        )
    return np.frombuffer(image, np.dtype(dtype).newbyteorder("<"), count, offset)


def word(image: bytes, offset: int) -> int:
    return int(array(image, offset, np.int32, 1)[0])


@dataclass(frozen=True)
class Entry:
    """One layer's record. Its parameters are at fixed offsets from its start."""

    image: bytes
    start: int
    size: int
    type_at: int

    def word(self, offset: int) -> int:
        return word(self.image, self.start + offset)

    def words(self, offset: int, count: int) -> tuple[int, ...]:
        return tuple(array(self.image, self.start + offset, np.int32, count).tolist())

    def pair(self, offset: int) -> tuple[int, int]:
        """As height and width. The file has the width first."""
        return self.word(offset + 4), self.word(offset)

    def real(self, offset: int) -> np.float32:
        return array(self.image, self.start + offset, np.float32, 1)[0]

    def pointed(self, offset: int, dtype: Any, count: int) -> np.ndarray:
        return array(self.image, self.word(offset), dtype, count)

    @property
    def _is_oldest(self) -> bool:
        return word(self.image, 0) <= OLDEST

    @property
    def type(self) -> int:
        return self.word(self.type_at)

    @property
    def on_shift_path(self) -> bool:
        """It means something only under scale type 4."""
        return bool(self.word(self.type_at + 4))

    @property
    def counts(self) -> tuple[int, ...]:
        """Of inputs and outputs; -1 on the open side of the network."""
        return self.words(self.type_at + 8, 2)

    @property
    def inputs(self) -> tuple[int, ...]:
        if self.counts[0] > _MOST_INPUTS:
            raise TidlError(f"a layer has {self.counts[0]:,} inputs: the file is damaged. Copy it again")
        return self.words(self.type_at + 16, max(self.counts[0], 0))

    @property
    def activation_at(self) -> int:
        return 1556 if self._is_oldest else 1560

    @property
    def bits_at(self) -> int:
        """Of the width that it computes in."""
        return self.size - (8 if self._is_oldest else 16)

    @property
    def tensor_at(self) -> int:
        return self.type_at + 112

    @property
    def id(self) -> int:
        return self.word(self.tensor_at)

    @property
    def dtype(self) -> np.dtype:
        if not 0 <= (code := self.word(self.tensor_at + 4)) < len(ELEMENT_TYPES):
            raise TidlError(f"a tensor has the element type {code}: the file is damaged. Copy it again")
        return np.dtype(ELEMENT_TYPES[code])

    @property
    def dimensions(self) -> tuple[int, ...]:
        return self.words(self.tensor_at + 84, 4) if self._is_oldest else self.words(self.tensor_at + 92, 6)


def entries(image: bytes) -> list[Entry]:
    """The records' place and size change with the release, so this looks for the choice that makes sense."""
    if word(image, 4) & 0xFFFFFFFF == _BUNDLE:
        raise TidlError("it bundles several subgraphs, and is not one network. Compile the model as one subgraph")
    count = word(image, 8)
    # The size of the section that holds the records stands 64 bytes before them; up to release 9.2, 56.
    backs = (56,) if word(image, 0) <= _RELEASE_9_2 else (64,) if word(image, 0) >= SEEN[-1] else (64, 56)
    for back, first, type_at in (
        product(backs, range(160, 201, 8), range(1540, 1641, 4)) if 2 <= count <= _MOST_LAYERS else ()
    ):
        if (opening := Entry(image, first, 0, type_at)).type != 0 or opening.counts != (-1, 1):
            continue
        for size in range(1800, 2001, 8):
            if -(-(first + count * size) // 64) * 64 == word(image, first - back):
                found = [Entry(image, first + index * size, size, type_at) for index in range(count)]
                is_closed = found[-1].type == 0 and found[-1].counts[0] >= 1 and found[-1].counts[1] == -1
                if is_closed and all(x.word(48) == x.dimensions[-3] for x in found if x.type == _CONVOLUTION):
                    return found
    raise TidlError(
        f"its layer records are in no known layout (version {word(image, 0):#x}). Check that the file is whole"
    )


def port_names(image: bytes) -> dict[int, str]:
    """From an io file: the names of the network's inputs and outputs by data id. Empty for an unknown layout."""
    if len(image) not in _IO_LAYOUTS:
        return {}
    inputs, outputs, six_axes, sizes = _IO_LAYOUTS[len(image)]
    input_ids = 24 + 4 * inputs * (18 + 2 * six_axes)
    output_ids = input_ids + inputs * (8 + _NAME_BYTES + 4 * sizes) + 4 * outputs * (11 + 2 * six_axes)
    sides = (input_ids, input_ids + 8 * inputs, inputs), (output_ids, output_ids + 4 * outputs, outputs)
    return {
        word(image, ids + 4 * slot): image[names + slot * _NAME_BYTES :][:_NAME_BYTES]
        .partition(b"\0")[0]
        .decode(errors="replace")
        for side, (ids, names, slots) in enumerate(sides)
        for slot in range(min(word(image, 4 * side), slots))
    }
