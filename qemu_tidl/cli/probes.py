from pathlib import Path
from typing import Annotated

import typer

from qemu_tidl.cli.options import Json
from qemu_tidl.targets import Eve


def probes(
    out: Annotated[Path, typer.Option(help="The folder to write, with one folder per probe.")],
    layout: Annotated[str, typer.Option(help="B for TIDL 01.02 and tidl-api 1.3 on, A for earlier releases.")] = "B",
    as_json: Json = False,
) -> None:
    """Write small networks that let a TIDL 1.x board confirm or refute each rule that is not proven."""
    from qemu_tidl.eve_tools.probes.folders import write_probes
    from qemu_tidl.reports.terminal import say, show_json, show_table

    written = write_probes(out, Eve(layout=layout.upper()))  # type: ignore[arg-type]
    if as_json:
        show_json({"folder": str(out), "probes": [probe.to_dict() for probe in written]})
    else:
        show_table(["probe", "the rule in question"], ([probe.name, probe.rule] for probe in written))
        say(f"Wrote {len(written)} probes to {out}. The README.txt in each says how to run it.")
