"""A convolution's settings as the CPU's routines take them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch.nn.functional as F
from torch import Tensor

from qemu_tidl.graph import ops

Op = TypeVar("Op", bound=ops.Op)


@dataclass(frozen=True)
class Geometry:
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int


def geometry_of(op: ops.Op) -> Geometry | None:
    """For a convolution that a routine can take, once it is evened."""
    if not isinstance(op, ops.Conv) or op.window.centred:
        return None
    return Geometry(op.window.stride, op.window.padding, op.window.dilation, op.groups)


def evened(op: Op, zero_point: int) -> tuple[Op, Callable[[Tensor], Tensor]]:
    """The op with its padding alike on both sides, as the routines need it, and what adds the rest to its input."""
    if not isinstance(op, ops.Conv) or op.window.is_even:
        return op, lambda x: x
    window, borders = op.window.evened()
    return replace(op, window=window), partial(F.pad, pad=borders, value=zero_point)
