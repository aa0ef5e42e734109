from dataclasses import asdict
from typing import Any

from qemu_tidl.deploy.export import Export
from qemu_tidl.reports.checking import counted
from qemu_tidl.reports.terminal import say
from qemu_tidl.targets.base import Evidence


def export_summary(result: Export) -> dict[str, Any]:
    return asdict(result) | {
        "folder": str(result.folder),
        "evidence": str(result.evidence),
        "target": repr(result.target),
    }


def show_export(result: Export) -> None:
    for warning in result.warnings:
        say(f"warning: {warning}", "yellow")
    for note in result.notes:
        say(note)
    say(f"Wrote {len(result.files)} files to {result.folder}. They are for {result.target}.")
    say(f"Read back and run, they give all {result.values_checked:,} values of the model's tensors.")
    if result.float_db is None:
        say("Give --data to see how far the outputs are from the float model's.")
    else:
        off = f"{10 ** (-result.float_db / 20):.2%} off the float model's ({result.float_db:.1f} dB)"
        say(f"On {counted(result.float_frames, 'frame')}, the outputs are {off}.")
    if result.host.layers:
        say(result.host)
    if result.evidence is Evidence.GUESS:
        say("The outputs pass through a rule that is only a guess; `qemu-tidl inspect` names the layer.", "yellow")
