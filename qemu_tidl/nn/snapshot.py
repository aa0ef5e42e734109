"""Tell whether the tensors behind a cached result have changed."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Snapshot:
    """Compares bytes, since writes through `.data`, as many EMA helpers make, leave version counters alone."""

    def __init__(self, state: Sequence[object]) -> None:
        self._identity = _identity(state)
        self._views = [_bytes(value) for value in state if isinstance(value, Tensor)]
        self._copies = [bytearray(view) for view in self._views]

    def matches(self, state: Sequence[object]) -> bool:
        # The views keep their memory alive, so an equal address means the same storage.
        return self._identity == _identity(state) and self._copies == self._views


def _identity(state: Sequence[object]) -> list[object]:
    return [(value.data_ptr(), value.stride()) if isinstance(value, Tensor) else value for value in state]


def _bytes(values: Tensor) -> memoryview:
    """All the memory that the tensor spans, whatever its strides."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, values.stride(), strict=True))
    return values.detach().as_strided((span,), (1,)).view(torch.uint8).numpy().data
