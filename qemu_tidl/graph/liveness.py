"""When a running order is done with each of its tensors."""

from collections.abc import Iterable, Sequence


def last_uses(steps: Sequence[Iterable[int]], kept: Iterable[int]) -> list[set[int]]:
    """Given the tensors that each step uses, those that it can free: no later step uses them, and they are not kept."""
    live, frees = set(kept), []
    for used in map(set, reversed(steps)):
        frees.append(used - live)
        live |= used
    return frees[::-1]
