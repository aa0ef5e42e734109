"""How a tensor of the model's lies in one of the device's. Reshapes and permutations only change this."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from torch import Tensor


class Run(NamedTuple):
    """An axis, or a part of one, whose values are evenly spaced in the stored tensor."""

    length: int
    stride: int


@dataclass(frozen=True)
class View:
    stored: tuple[int, ...]
    shape: tuple[int, ...]
    """The model's. Both include the batch of the trace."""
    runs: tuple[Run, ...]
    """In the model's order, and as long as they can be. The batch has its own."""

    @staticmethod
    def of(stored: Sequence[int]) -> "View":
        frame = prod(stored[1:])
        runs = Run(stored[0], frame), Run(frame, 1)
        return View(tuple(stored), tuple(stored), tuple(run for run in runs if run.length > 1))

    @property
    def is_in_order(self) -> bool:
        return self.runs == View.of(self.stored).runs

    @property
    def is_plain(self) -> bool:
        return self.shape == self.stored and self.is_in_order

    @property
    def keeps_frames_apart(self) -> bool:
        """Whether the frames still follow each other, along the first axis."""
        batch = self.stored[0]
        return bool(self.shape) and self.shape[0] % batch == 0 and (batch == 1 or self.is_batch(self.runs[0]))

    def is_batch(self, run: Run) -> bool:
        return run.stride >= prod(self.stored[1:])

    def reshaped(self, shape: Sequence[int]) -> "View":
        return replace(self, shape=tuple(shape))

    def by_axis(self) -> list[list[Run]] | None:
        """None if an axis ends in the middle of a run that its length does not divide."""
        pending, axes = list(self.runs[::-1]), list[list[Run]]()
        for length in self.shape:
            axes.append([])
            while length > 1:
                run = pending.pop()
                if run.length > length and run.length % length == 0:
                    pending.append(Run(run.length // length, run.stride))
                    run = Run(length, run.stride * run.length // length)
                if length % run.length:
                    return None
                axes[-1].append(run)
                length //= run.length
        return axes

    def permuted(self, order: Sequence[int]) -> "View | None":
        if (axes := self.by_axis()) is None:
            return None
        runs: list[Run] = []
        for run in (run for axis in order for run in axes[axis]):
            if runs and runs[-1].stride == run.length * run.stride and self.is_batch(runs[-1]) == self.is_batch(run):
                run = Run(runs.pop().length * run.length, run.stride)
            runs.append(run)
        return View(self.stored, tuple(self.shape[axis] for axis in order), tuple(runs))

    def transposition(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The axes to take a stored frame as, and the order that makes the model's of them."""
        runs = [run for run in self.runs if not self.is_batch(run)]
        stored = sorted(runs, key=lambda run: -run.stride)
        return tuple(run.length for run in stored), tuple(map(stored.index, runs))

    def shown(self, stored: Tensor) -> Tensor:
        """For a batch of any size."""
        dimensions, order = self.transposition()
        return stored.reshape(-1, *dimensions).permute(0, *(axis + 1 for axis in order)).reshape(-1, *self.shape[1:])

    def put_back(self, shown: Tensor) -> Tensor:
        dimensions, order = self.transposition()
        moved = shown.reshape(-1, *(dimensions[axis] for axis in order))
        return moved.permute(0, *(axis + 1 for axis in inverse(order))).reshape(-1, *self.stored[1:])


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
