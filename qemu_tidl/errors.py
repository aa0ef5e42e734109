"""The one exception that bad input raises, and the one kind of warning."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class TidlError(ValueError):
    """A fault in the user's input. The message names the cause and the remedy."""


class TidlWarning(UserWarning):
    """A risk to a model's accuracy that the user should look into."""


def warn(message: object) -> None:
    """As from the caller's own line."""
    level, frame = 2, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in (
        "qemu_tidl",
        "torch",
        "contextlib",
    ):
        level, frame = level + 1, frame.f_back
    warnings.warn(str(message), TidlWarning, stacklevel=level)


@contextmanager
def blame(subject: object) -> Iterator[None]:
    """Prefix any `TidlError` raised inside with the file or layer that it is about."""
    try:
        yield
    except TidlError as error:
        raise TidlError(f"{subject}: {error}") from None
