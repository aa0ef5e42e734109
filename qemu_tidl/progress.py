"""Progress bars on standard error, shown only at a terminal or in a notebook."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


def progress_bar(items: Iterable[Item], description: str, show: bool = True) -> Iterable[Item]:
    console = Console(stderr=True)
    visible = show and (console.is_terminal or console.is_jupyter)
    return track(items, description, console=console, transient=True) if visible else items
