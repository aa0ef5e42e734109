from pathlib import Path
from typing import Annotated

import typer

from qemu_tidl.cli import options
from qemu_tidl.errors import TidlError
from qemu_tidl.files import write_files

Html = Annotated[Path | None, typer.Option(help="Also write the report as one self-contained page.")]


def check(
    model: Annotated[
        str, typer.Argument(help="A net file, an export folder, an ONNX file, or a function as file.py:name.")
    ],
    params: Annotated[Path | None, typer.Argument(help="A net file's parameter file.")] = None,
    checkpoint: options.Checkpoint = None,
    input_shape: options.InputShape = None,
    data: options.Data = None,
    mean: options.Mean = None,
    scale: options.Scale = None,
    target: options.TargetName = None,
    bits: options.Bits = None,
    host: options.Host = None,
    cut_after: options.CutAfter = None,
    html: Html = None,
    as_json: options.Json = False,
) -> None:
    """List every limit that a model breaks, and every hazard to its accuracy. Only errors give exit status 1.

    Hazards need ranges: those of a net file or a fine-tuned --checkpoint, or else --data to calibrate on.
    """
    from qemu_tidl.analysis.check import check
    from qemu_tidl.reports.checking import show_check
    from qemu_tidl.reports.terminal import show_json

    device, on_host, cuts = options.target_of(target, bits, checkpoint), host or (), cut_after or ()
    if names_model(model):
        from qemu_tidl.analysis.models import read_batches
        from qemu_tidl.frontends.loading import load_model

        shapes = [options.shape_of(text) for text in input_shape or ()]
        loaded = load_model(model, checkpoint, shapes, target=device, host=on_host, cut_after=cuts)
        batches = read_batches(data, loaded.example, loaded.intake(mean, scale)) if data else None
        result = check(
            loaded.model, loaded.example, params=params, batches=batches, target=device, host=on_host, cut_after=cuts
        )
    elif checkpoint or input_shape or data or bits or model.lower().endswith((".py", ".pt", ".pth")):
        raise TidlError(
            f"'{model}' names no torch or ONNX model. Give file.py:function with --input-shape and any weights "
            "in --checkpoint, or an .onnx file. A net file or an export folder takes no such options."
        )
    else:
        result = check(model, params=params, target=device, host=on_host, cut_after=cuts)
    if html:
        from qemu_tidl.reports.html import check_page

        write_files({html: check_page(result).encode()}, inputs=files_read(model, params, checkpoint, *data or ()))
    show_json(result.to_dict()) if as_json else show_check(result)
    raise typer.Exit(0 if result.ok else 1)


def names_model(text: str) -> bool:
    """Whether it is an ONNX file or a factory, and not a net file or a folder."""
    return text.lower().endswith(".onnx") or (
        ":" in text and not Path(text).exists() and text.split(":")[-1].isidentifier()
    )


def files_read(model: str, *paths: Path | None) -> list[Path]:
    """What a page must not overwrite: the model's file, and all but earlier pages in the folders."""
    named = [Path(model), Path(model.rpartition(":")[0] or model), *filter(None, paths)]
    return named + [file for path in named if path.is_dir() for file in path.rglob("*") if file.suffix != ".html"]
