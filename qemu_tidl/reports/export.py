from dataclasses import asdict
from typing import Any

from qemu_tidl.deploy.export import Export
from qemu_tidl.reports.terminal import say
from qemu_tidl.targets.base import Evidence


def export_summary(result: Export) -> dict[str, Any]:
    return asdict(result) | {"folder": str(result.folder), "evidence": str(result.evidence)}


def show_export(result: Export) -> None:
    for warning in result.warnings:
        say(f"warning: {warning}", "yellow")
    say(f"Wrote {len(result.files)} files to {result.folder}.")
    say(f"Read back and run, they give all {result.values_checked:,} values of the model's tensors.")
    if result.evidence is Evidence.GUESS:
        say("The outputs pass through a rule that is only a guess; `qemu-tidl inspect` names the layer.", "yellow")
