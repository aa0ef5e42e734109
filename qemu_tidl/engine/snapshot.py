"""Tell whether the tensors behind a cached result have changed."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# A large tensor is summed in this many columns of 64-bit words, which reads half the memory that comparing with a
# copy would. The count is a prime, so that reordering channels moves values between columns.
_COLUMNS = 509
_ROW_BYTES = 8 * _COLUMNS
_FEWEST_ROWS = 32


class Snapshot:
    """Looks at the bytes, since writes through `.data`, as many EMA helpers make, leave version counters alone."""

    def __init__(self, state: Sequence[object]) -> None:
        self._identity, tensors = _identity(state), [value for value in state if isinstance(value, Tensor)]
        self._tables: list[Tensor] = []
        self._views: list[memoryview] = []
        self._remote = [_bytes(x) for x in tensors if not x.is_cpu]
        for content in (_bytes(x).numpy() for x in tensors if x.is_cpu):
            summed = len(content) // _ROW_BYTES * _ROW_BYTES if len(content) >= _FEWEST_ROWS * _ROW_BYTES else 0
            if summed:
                self._tables.append(torch.from_numpy(content[:summed].view(np.int64).reshape(-1, _COLUMNS)))
            self._views.append(content[summed:].data)
        self._sums, self._copies = self._column_sums(), [bytearray(view) for view in self._views]
        self._remote_copy = torch.cat(self._remote) if self._remote else None

    def matches(self, state: Sequence[object]) -> bool:
        # The views keep their memory alive, so an equal address means the same storage.
        if self._identity != _identity(state) or self._copies != self._views or self._sums != self._column_sums():
            return False
        return self._remote_copy is None or torch.equal(self._remote_copy, torch.cat(self._remote))

    def _column_sums(self) -> list[bytes]:
        return [table.sum(0).numpy().tobytes() for table in self._tables]


def _identity(state: Sequence[object]) -> list[object]:
    return [(value.data_ptr(), value.stride()) if isinstance(value, Tensor) else value for value in state]


def _bytes(values: Tensor) -> Tensor:
    """All the memory that the tensor spans, whatever its strides."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, values.stride(), strict=True))
    return values.detach().as_strided((span,), (1,)).view(torch.uint8)
