"""The one exception that bad input raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class TidlError(ValueError):
    """A fault in the user's input. The message names the cause and the remedy."""


@contextmanager
def blame(subject: object) -> Iterator[None]:
    """Prefix any `TidlError` raised inside with the file or layer that it is about."""
    try:
        yield
    except TidlError as error:
        raise TidlError(f"{subject}: {error}") from None
