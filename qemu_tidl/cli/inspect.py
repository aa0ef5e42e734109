from pathlib import Path
from typing import Annotated

import typer

from qemu_tidl.cli.options import Json, Soc


def inspect(
    net: Annotated[Path, typer.Argument(help="A net file, an export folder, or TIDL-RT's artifacts folder.")],
    params: Annotated[Path | None, typer.Argument(help="Its parameter file, which adds sparsity.")] = None,
    soc: Soc = None,
    as_json: Json = False,
) -> None:
    """List a network's layers, with their shapes, types, scales and MACs."""
    from qemu_tidl.analysis.inspect import inspect
    from qemu_tidl.reports.inspection import show_inspection
    from qemu_tidl.reports.terminal import show_json
    from qemu_tidl.targets.folder import read_network

    inspection = inspect(read_network(net, params, soc=soc))
    show_json(inspection.to_dict()) if as_json else show_inspection(inspection)
