"""Twins are nodes that compute the same from the same inputs. onnxruntime merges them before the compiler looks."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

_MOST_SHARED_VALUES = 8
"""onnxruntime also merges equal constants up to this size."""


class Twins:
    def __init__(self) -> None:
        self._first: dict[Hashable, str] = {}
        self._merged: dict[str, Hashable] = {}

    def add_constant(self, name: str, values: np.ndarray) -> None:
        self._merged[name] = _constant_key(values) if values.size <= _MOST_SHARED_VALUES else name

    def add_node(self, name: str, kind: str, inputs: Sequence[str], attributes: Mapping[str, Any]) -> None:
        self._merged[name] = self._first.setdefault(self._key(kind, inputs, attributes), name)

    def has(self, kind: str, inputs: Sequence[str], attributes: Mapping[str, Any]) -> bool:
        return self._key(kind, inputs, attributes) in self._first

    def new_spelling(self, source: str, dimensions: tuple[int, ...]) -> tuple[int, ...]:
        """Of a tensor's own shape, for a Reshape that has no twin."""
        for shape in _spellings(dimensions):
            if ("Reshape", self._merged.get(source, source), _constant_key(np.array(shape)), "{}") not in self._first:
                break
        return shape

    def _key(self, kind: str, inputs: Sequence[str], attributes: Mapping[str, Any]) -> Hashable:
        return kind, *(self._merged.get(name, name) for name in inputs), repr(attributes)


def _constant_key(values: np.ndarray) -> Hashable:
    return values.shape, *values.ravel().tolist()


def _spellings(dimensions: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """To a Reshape, 0 keeps an axis and one -1 takes the rest."""
    for shape in product(*((length, 0) for length in dimensions)):
        yield shape
        yield from ((*shape[:axis], -1, *shape[axis + 1 :]) for axis in range(len(shape)))
