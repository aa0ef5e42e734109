"""The form of a call that gives a model more than its frames, such as labels for a loss of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

_Setting = int | float | str | None


class _Extra(NamedTuple):
    outline: object


class Call(NamedTuple):
    """What stands behind the frames. A setting is part of the form, and an `_Extra` holds the place of anything else.

    A script takes the extras behind the frames. It may assume their types and keys, but no size and no value.
    """

    positional: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()

    @staticmethod
    def of(positional: Sequence[Any], keywords: Mapping[str, Any]) -> tuple["Call", list[Any]]:
        """With the extras."""
        call = Call(tuple(map(_in_form, positional)), tuple((name, _in_form(x)) for name, x in keywords.items()))
        return call, [x for x in (*positional, *keywords.values()) if not isinstance(x, _Setting)]

    def made(self, model: Callable[..., Any], frames: Sequence[Any], extras: Sequence[Any]) -> Any:
        given = iter(extras)

        def filled(x: Any) -> Any:
            return next(given) if isinstance(x, _Extra) else x

        return model(*frames, *map(filled, self.positional), **{name: filled(x) for name, x in self.keywords})


PLAIN = Call()


def _in_form(argument: Any) -> Any:
    return argument if isinstance(argument, _Setting) else _Extra(_outline(argument))


def _outline(x: Any) -> object:
    if isinstance(x, Tensor):
        return x.dtype, x.device, x.dim()
    if isinstance(x, Mapping):
        return type(x), tuple((key, _outline(value)) for key, value in x.items())
    if isinstance(x, list):  # which may have an entry per frame
        return frozenset(map(_outline, x))
    return tuple(map(_outline, x)) if isinstance(x, tuple) else (type(x), *getattr(x, "__dict__", ()))
