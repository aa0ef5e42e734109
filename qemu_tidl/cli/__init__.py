"""The `qemu-tidl` command: arguments only. Each command imports what it needs when it runs."""

import atexit
import gc
import signal
import sys
import warnings
from collections.abc import Sequence

from qemu_tidl.errors import TidlError, TidlWarning

COULD_NOT_RUN = 2
INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command and exit. Without `arguments` it takes the command line, and the process, as its own."""
    if arguments is None:
        _own_the_process()
    try:
        from qemu_tidl.cli.app import app  # here, so that an early Ctrl-C is caught too

        with warnings.catch_warnings():
            warnings.simplefilter("default", TidlWarning)
            warnings.showwarning = _show_warning
            app(arguments, prog_name="qemu-tidl")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except MemoryError:
        _fail("out of memory. Use a smaller model or fewer frames.")
    except (TidlError, OSError) as error:
        _fail(error)


def _own_the_process() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `kill` undoes a write, as Ctrl-C does
    # Imports make many objects and no garbage. Searching them for it slows a short command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _show_warning(message: object, *_: object, **__: object) -> None:
    from qemu_tidl.reports.terminal import say

    say(f"warning: {message}", "yellow", stderr=True)


def _fail(problem: object) -> None:
    from qemu_tidl.reports.terminal import say

    say(f"error: {problem}", "red", stderr=True)
    sys.exit(COULD_NOT_RUN)
