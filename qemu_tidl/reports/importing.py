from dataclasses import asdict
from typing import Any

from qemu_tidl.analysis.inspect import inspect
from qemu_tidl.eve_tools.importer import Import
from qemu_tidl.reports.inspection import show_inspection
from qemu_tidl.reports.terminal import say


def show_import(result: Import) -> None:
    show_inspection(inspect(result.network))
    for note in result.notes:
        say(f"note: {note}", "yellow")
    for finding in result.warnings:
        say(f"warning: {finding}", "yellow")
    if result.preprocessing:
        say(f"The sample was read as {result.preprocessing}. The application must do the same to each frame.")
    frames = "1 frame" if result.frames == 1 else f"{result.frames} frames"
    say(f"Wrote {result.net} and {result.params}, calibrated on {frames}. Traces are in {result.traces}.", "green")


def import_to_dict(result: Import) -> dict[str, Any]:
    return {
        **{name: str(getattr(result, name)) for name in ("net", "params", "traces")},
        **{name: getattr(result, name) for name in ("frames", "preprocessing", "notes")},
        "warnings": [asdict(finding) for finding in result.warnings],
        **inspect(result.network).to_dict(),
    }
