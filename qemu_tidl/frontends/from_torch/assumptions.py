"""What a trace takes for granted, so that the model is traced again, and is not silently wrong, where that fails."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Place = tuple[dict[str, Any], str]
"""An object's attributes, and the name of one."""

_ABSENT = object()
_CONTAINERS = (dict, list, set)
_DEEPEST = 4
_TORCH_TABLES = {*vars(nn.Module()), "_global_forward_pre_hooks", "_global_forward_hooks"}


class Assumptions:
    """That some attributes, and some numbers that were taken out of tensors, stay as they are now."""

    def __init__(self, places: Iterable[Place], numbers: Sequence[Callable[[], Any]] = ()) -> None:
        self._tables, self._names = zip(*(places := list(places)), strict=True)
        # torch's own tables are flat, and there are many of them.
        own = (table.get(name) for table, name in places if name not in _TORCH_TABLES)
        contents = (partial(_contents, value) for value in own if _contents(value) is not None)
        self._numbers: list[Callable[[], Any]] = [*numbers, *contents]
        self._values = [*map(_shallow_copy, self._now())]

    def hold(self) -> bool:
        try:
            return self._now() == self._values
        except (RuntimeError, ValueError):  # another tensor or array, whose `==` has no single answer
            return False

    def _now(self) -> list[Any]:
        return [*map(dict.get, self._tables, self._names, repeat(_ABSENT)), *(number() for number in self._numbers)]


def fields_of(value: Any) -> dict[str, Any] | None:
    """Of an object that only holds data, such as a model's settings."""
    fields = getattr(value, "__dict__", None)
    return fields if type(fields) is dict and not (callable(value) or isinstance(value, Tensor | ModuleType)) else None


def _contents(value: Any, depth: int = _DEEPEST) -> Any:
    """What can change within a value while it stays the same object. None if nothing can."""
    if isinstance(value, Tensor | np.ndarray):
        return value.tobytes() if isinstance(value, np.ndarray) else 0 if value.is_inference() else value._version
    parts = value if isinstance(value, _CONTAINERS) else fields_of(value)
    if parts is None or not depth:
        return None
    items = parts.items() if isinstance(parts, dict) else enumerate(parts)
    return [(key, part, _contents(part, depth - 1)) for key, part in items]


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
        held = (
            (module, name, value if isinstance(value, _CONTAINERS) else fields_of(value))
            for module, own in self._attributes.items()
            for name, value in own.items()
        )
        self._contents = {(module, name): (x, _shallow_copy(x)) for module, name, x in held if x is not None}
        self._buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if not buffer.is_inference()]

    def written(self) -> Iterator[tuple[nn.Module, str, Any, Any]]:
        """The attributes that have been set since, with their old and their new values."""
        for module, before in self._attributes.items():
            now = vars(module).items()
            yield from ((module, name, before.get(name), x) for name, x in now if before.get(name, _ABSENT) is not x)

    def filled(self) -> Iterator[tuple[nn.Module, str, Any, Any]]:
        """The attributes within which something has changed: each container, with a copy of what it held."""
        for (module, name), (container, before) in self._contents.items():
            if name not in _TORCH_TABLES and not _is_same(container, before):
                yield module, name, container, before

    def restore(self) -> None:
        tables = [(vars(module), before) for module, before in self._attributes.items()]
        for container, before in [*tables, *self._contents.values()]:
            if not _is_same(container, before):
                container.clear()
                container.extend(before) if isinstance(container, list) else container.update(before)
        for buffer, before in self._buffers:
            buffer.data.copy_(before)


def _is_same(first: Any, second: Any) -> bool:
    def identities(container: Any) -> list[int]:
        return [*map(id, container), *map(id, container.values() if isinstance(container, dict) else ())]

    return identities(first) == identities(second)
