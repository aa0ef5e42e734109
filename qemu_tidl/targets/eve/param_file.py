"""TI's parameter file: arrays back to back in layer order, with nothing to mark where one ends."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from qemu_tidl.errors import TidlError
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Layer
from qemu_tidl.targets.base import Network
from qemu_tidl.targets.eve.record import Codes, EveRecord


def _arrays(layer: Layer, record: EveRecord, weight_bits: int) -> Iterator[tuple[str, np.dtype, tuple[int, ...]]]:
    """The record's field, the type and the shape of each array that the file holds for a layer."""
    code = np.dtype("u1" if weight_bits <= 8 else "<u2")
    if isinstance(layer.op, ops.Weighted):
        yield "weight", code, layer.op.weight_shape
        if record.bias:
            yield "bias", np.dtype("<i2"), layer.op.weight_shape[:1]
        if record.slope:
            yield "slope", code, layer.op.weight_shape[:1]
    if record.prior_count:
        yield "priors", np.dtype("<f4"), (record.prior_count,)


def decode(network: Network, weight_bits: int, content: bytes) -> tuple[EveRecord, ...]:
    """The network's records, with their values filled in."""
    pairs = list(zip(network.graph.layers, network.records, strict=True))
    needed = sum(dtype.itemsize * prod(shape) for pair in pairs for _, dtype, shape in _arrays(*pair, weight_bits))
    if needed != len(content):
        raise TidlError(
            f"it has {len(content):,} bytes, and the net file's layers need {needed:,}. "
            "It is truncated or belongs to another network: use the two files of one import"
        )
    records, offset = [], 0
    for layer, record in pairs:
        for field, dtype, shape in _arrays(layer, record, weight_bits):
            stored = np.frombuffer(content, dtype, prod(shape), offset).reshape(shape)
            offset += stored.nbytes
            if field == "priors":
                record = replace(record, priors=stored)
            else:
                codes = getattr(record, field)
                values = stored.astype(np.float32 if field == "weight" else np.float64) - codes.zero
                record = replace(record, **{field: replace(codes, values=values)})
        records.append(record)
    return tuple(records)


def encode(network: Network, weight_bits: int) -> bytes:
    chunks = []
    for layer, record in zip(network.graph.layers, network.records, strict=True):
        for field, dtype, shape in _arrays(layer, record, weight_bits):
            codes = getattr(record, field)
            stored = codes.values + codes.zero if isinstance(codes, Codes) else codes
            chunks.append(np.broadcast_to(stored, shape).astype(dtype).tobytes())
    return b"".join(chunks)
