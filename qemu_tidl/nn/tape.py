"""Record the device layers that a forward pass runs. It needs no tracing, so any control flow works."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from torch import Tensor

from qemu_tidl.graph.graph import Layer
from qemu_tidl.nn.fixed_tensor import FixedTensor
from qemu_tidl.nn.folding import Source
from qemu_tidl.targets.base import Kernel, Record, Span

if TYPE_CHECKING:
    from qemu_tidl.nn.stage import Stage


@dataclass(frozen=True)
class Call:
    """One run of one device layer, with all that is needed to run it again."""

    layer: Layer
    stage: "Stage"
    source: Source
    span: Span | None
    """The range that the caller fixed, if it did."""
    record: Record = None
    kernel: Kernel | None = None
    """The record and the kernel are None in a float recording."""


@dataclass
class Tape:
    in_float: bool
    """Whether layers compute as the float model does, which needs no ranges."""
    calls: list[Call] = field(default_factory=list)
    tensors: list[FixedTensor] = field(default_factory=list)
    """By data id."""
    entries: dict[int, Tensor] = field(default_factory=dict)
    """For each input of the device, the real tensor that it came from."""
    exits: list[tuple[FixedTensor, Tensor]] = field(default_factory=list)
    """What `qt.nn.Output` handed to the host, and as which real tensor."""
    arguments: Sequence[Tensor] = ()
    """What the model itself was called with."""
    last_float_op: str = ""

    def add(self, call: Call, inputs: Sequence[FixedTensor], outputs: Sequence[FixedTensor]) -> None:
        for output in outputs:
            output.data_id = len(self.tensors)
            self.tensors.append(output)
        layer = replace(call.layer, inputs=_ids(inputs), outputs=_ids(outputs))
        self.calls.append(replace(call, layer=layer))


def _ids(tensors: Sequence[FixedTensor]) -> tuple[int, ...]:
    return tuple(tensor.data_id for tensor in tensors)


active_tape: ContextVar[Tape | None] = ContextVar("active_tape", default=None)


@contextmanager
def taping(tape: Tape) -> Iterator[None]:
    token = active_tape.set(tape)
    try:
        yield
    finally:
        active_tape.reset(token)
