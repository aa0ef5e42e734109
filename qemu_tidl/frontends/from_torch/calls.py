"""The form of a call that gives a model more than its frames, such as labels for a loss of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple


class Call(NamedTuple):
    """What stands behind the frames. A setting is part of the form, and `...` holds the place of an extra.

    An extra is anything but a setting. A script takes the extras behind the frames, and may assume nothing of them.
    """

    positional: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()

    @staticmethod
    def of(positional: Sequence[Any], keywords: Mapping[str, Any]) -> tuple["Call", list[Any]]:
        """With the extras."""
        call = Call(tuple(map(_in_form, positional)), tuple((name, _in_form(x)) for name, x in keywords.items()))
        return call, [x for x in (*positional, *keywords.values()) if _in_form(x) is ...]

    def made(self, model: Callable[..., Any], frames: Sequence[Any], extras: Sequence[Any]) -> Any:
        given = iter(extras)
        positional = [next(given) if x is ... else x for x in self.positional]
        return model(*frames, *positional, **{name: next(given) if x is ... else x for name, x in self.keywords})


PLAIN = Call()


def _in_form(argument: Any) -> Any:
    return argument if isinstance(argument, int | float | str | None) else ...
