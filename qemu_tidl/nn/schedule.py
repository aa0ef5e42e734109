"""The work of a model's layers on activations, gathered so that it can run later, or again.

A layer's integers follow from the model's state before the pass. Working all of them out in one go keeps that code in
the processor's caches, which every convolution empties.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from torch import Tensor

from qemu_tidl.fixed.sums import without_autocast
from qemu_tidl.graph.liveness import last_uses
from qemu_tidl.graph.ops import Shape

Work = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class NeedsValues(Exception):
    """A layer cannot be scheduled, because it takes its first range from this batch."""


class _Task(NamedTuple):
    work: Work
    inputs: list[int]
    outputs: list[int]


class Schedule:
    """While it gathers work, layers pass each other stand-ins that have only a shape."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._zero = inputs[0].new_zeros(())
        self._stand_ins: list[Tensor] = []  # kept, so that their ids stay theirs
        self._tasks: list[_Task] = []
        self._outputs: list[int] = []
        self._frees: list[set[int]] = []
        self.inputs = [self._stand_in(x.shape) for x in inputs]
        self.state: list[Tensor] | None = []
        """The tensors that the work was derived from. None if it can run only once."""

    def add(
        self, work: Work, inputs: Sequence[Tensor], shapes: Sequence[Shape], state: list[Tensor] | None
    ) -> list[Tensor]:
        outputs = [self._stand_in((len(inputs[0]), *shape)) for shape in shapes]
        self._tasks.append(_Task(work, [*map(id, inputs)], [*map(id, outputs)]))
        if state is None or self.state is None:
            self.state = None
        else:
            self.state += state
        return outputs

    def close(self, outputs: Sequence[Tensor]) -> None:
        """Any other tensor is freed after its last use."""
        self._outputs = [*map(id, outputs)]
        self._frees = last_uses([task.inputs + task.outputs for task in self._tasks], self._outputs)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(map(id, self.inputs), inputs, strict=True))
        # Work that runs once is dropped as it goes, with the weights that it holds.
        pending = self._tasks[::-1]
        if self.state is None:
            self._tasks.clear()
        with without_autocast(self._zero.device):
            for frees in self._frees:
                work, reads, writes = pending.pop()
                values.update(zip(writes, work([values[key] for key in reads]), strict=True))
                for key in frees:
                    del values[key]
        return [values[key] for key in self._outputs]

    def _stand_in(self, shape: Sequence[int]) -> Tensor:
        self._stand_ins.append(self._zero.expand(shape))
        return self._stand_ins[-1]


active_schedule: ContextVar[Schedule | None] = ContextVar("active_schedule", default=None)


def perform(
    work: Work, inputs: Sequence[Tensor], shapes: Sequence[Shape], state: list[Tensor] | None
) -> Sequence[Tensor]:
    """Do the work now, unless a schedule is gathering it."""
    schedule = active_schedule.get()
    return schedule.add(work, inputs, shapes, state) if schedule else work(inputs)
