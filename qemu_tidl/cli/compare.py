from pathlib import Path
from typing import Annotated

import typer

from qemu_tidl.cli.check import Html
from qemu_tidl.cli.options import Json


def compare(
    a: Annotated[Path, typer.Argument(help="The expected tensors: an export folder, or a folder of dumps.")],
    b: Annotated[Path, typer.Argument(help="The tensors to check, such as a board's dumps; or TIDL-RT's artifacts.")],
    net: Annotated[Path | None, typer.Option(help="A net file or an export folder: signs, scales and graph.")] = None,
    params: Annotated[Path | None, typer.Option(help="The net file's parameters, to replay layers.")] = None,
    log: Annotated[
        list[Path] | None, typer.Option(help="An import log, layer_info.txt or quantization prototxt. Repeatable.")
    ] = None,
    replay: Annotated[bool, typer.Option(help="Run each differing layer on each side's own inputs.")] = True,
    every_tensor: Annotated[bool, typer.Option("--all", help="List every tensor, in full.")] = False,
    as_json: Json = False,
    html: Html = None,
) -> None:
    """Compare two sets of layer dumps, and say where each error starts and why.

    Given an export and the artifacts that TI's compiler made of it, compare every scale, weight and bias.
    """
    from qemu_tidl.analysis.compare import compare
    from qemu_tidl.files import write_files
    from qemu_tidl.reports.comparison import show_comparison
    from qemu_tidl.reports.terminal import show_json

    comparison = compare(a, b, net=net, params=params, logs=log or (), replay=replay)
    if html:
        from qemu_tidl.reports.html import comparison_page

        write_files({html: comparison_page(comparison).encode()}, inputs=comparison.files)
    show_json(comparison.to_dict()) if as_json else show_comparison(comparison, every_tensor)
    raise typer.Exit(0 if comparison.match else 1)
