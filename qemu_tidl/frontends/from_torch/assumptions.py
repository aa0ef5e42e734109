"""What a trace takes for granted, so that the model is traced again, and is not silently wrong, where that fails."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Place = tuple[dict[str, Any], str]
"""An object's attributes, and the name of one."""

_ABSENT = object()
_CONTAINERS = (dict, list, set)


class Assumptions:
    """That some attributes, and some numbers that were taken out of tensors, stay as they are now."""

    def __init__(self, places: Iterable[Place], numbers: Sequence[Callable[[], Any]] = ()) -> None:
        self._tables, self._names = zip(*(found for place in places for found in _with_settings(place)), strict=True)
        self._numbers = numbers
        self._values = [*map(_shallow_copy, self._now())]

    def hold(self) -> bool:
        try:
            return self._now() == self._values
        except (RuntimeError, ValueError):  # another tensor or array, whose `==` has no single answer
            return False

    def _now(self) -> list[Any]:
        return [*map(dict.get, self._tables, self._names, repeat(_ABSENT)), *(number() for number in self._numbers)]


def _with_settings(place: Place) -> list[Place]:
    """An attribute may be an object of settings, as in `self.config.scale`."""
    value = place[0].get(place[1])
    is_settings = type(getattr(value, "__dict__", None)) is dict and not (callable(value) or isinstance(value, Tensor))
    return [place, *((vars(value), name) for name in vars(value))] if is_settings else [place]


def _shallow_copy(value: Any) -> Any:
    return next((kind(value) for kind in _CONTAINERS if isinstance(value, kind)), value)


@contextmanager
def noting_reads(note: Callable[[nn.Module, str], None]) -> Iterator[None]:
    """Of every module's attributes. Like `torch.fx`, this patches the class for the time of a trace."""

    def read(module: nn.Module, name: str) -> Any:
        note(module, name)
        return object.__getattribute__(module, name)

    nn.Module.__getattribute__ = read  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        del nn.Module.__getattribute__


class Chance:
    """The state of the generators of random numbers. Python's and NumPy's take longer to read."""

    def __init__(self, torch_only: bool = False) -> None:
        self._own = [(x, x.get_state()) for x in (torch.default_generator, *torch.cuda.default_generators)]
        self._others: Any = None if torch_only else (random.getstate(), np.random.get_state())

    def was_used(self) -> bool:
        return self._key() != Chance()._key()

    def restore(self) -> None:
        for generator, state in self._own:
            generator.set_state(state)
        if self._others:
            random.setstate(self._others[0])
            np.random.set_state(self._others[1])

    def _key(self) -> tuple[Any, ...]:
        of_python, of_numpy = self._others
        return [state.numpy().tobytes() for _, state in self._own], of_python, of_numpy[1].tobytes(), of_numpy[2]


class Backup:
    """A model's attributes and buffers, which its `forward` may change."""

    def __init__(self, model: nn.Module) -> None:
        self._attributes = {module: dict(vars(module)) for module in model.modules()}
        values = (value for own in self._attributes.values() for value in own.values())
        self._contents = [(value, _shallow_copy(value)) for value in values if isinstance(value, _CONTAINERS)]
        self._buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if not buffer.is_inference()]

    def written(self) -> Iterator[tuple[nn.Module, str, Any]]:
        """The attributes that have been set since, with their new values."""
        for module, before in self._attributes.items():
            yield from ((module, name, x) for name, x in vars(module).items() if before.get(name, _ABSENT) is not x)

    def restore(self) -> None:
        tables = [(vars(module), before) for module, before in self._attributes.items()]
        for container, before in [*tables, *self._contents]:
            if not _is_same(container, before):
                container.clear()
                container.extend(before) if isinstance(container, list) else container.update(before)
        for buffer, before in self._buffers:
            buffer.data.copy_(before)


def _is_same(first: Any, second: Any) -> bool:
    def identities(container: Any) -> list[int]:
        return [*map(id, container), *map(id, container.values() if isinstance(container, dict) else ())]

    return identities(first) == identities(second)
