"""Arguments that several commands share."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from qemu_tidl.errors import TidlError
from qemu_tidl.targets import C7x, Eve, Target
from qemu_tidl.targets.c7x.device import SOCS, soc_named

Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of the report.")]
Model = Annotated[
    str,
    typer.Argument(help="A function that builds the model, as file.py:name or package.module:name; or an ONNX file."),
]
Checkpoint = Annotated[Path | None, typer.Option(help="A state_dict of the float or the fine-tuned model.")]
InputShape = Annotated[
    list[str] | None, typer.Option("--input-shape", help="One frame, as CxHxW. Repeat it for several inputs.")
]
TargetName = Annotated[
    str | None,
    typer.Option("--target", help=f"The device: eve, {', '.join(SOCS)}. By default the checkpoint's, or eve."),
]
Soc = Annotated[
    str | None,
    typer.Option(
        help=f"Read a folder of model.onnx and compile_options.json as TI's compiler would for {', '.join(SOCS)}."
    ),
]
Bits = Annotated[
    int | None,
    typer.Option("--weight-bits", "--bits", help="4 to 12 on eve, else 8 or 16. By default the checkpoint's, or 8."),
]
Host = Annotated[list[str] | None, typer.Option(help="A module to keep in float on the host.")]
CutAfter = Annotated[list[str] | None, typer.Option(help="A module whose output is the device's.")]
Data = Annotated[list[Path] | None, typer.Option(help="Sample frames: pictures, a folder of them, or a .npy file.")]
Mean = Annotated[
    list[float] | None,
    typer.Option(help="Subtracted from each pixel or whole number. Give it once, or once per channel."),
]
Scale = Annotated[list[float] | None, typer.Option(help="The factor behind --mean. Give it once, or once per channel.")]


def target_of(name: str | None, bits: int | None, checkpoint: Path | None = None) -> Target | None:
    """The checkpoint's target, with only what the options name changed. None if they name nothing."""
    if name is None and bits is None:
        return None
    soc, own = soc_named(name or ""), None
    if name is not None and not soc and name.strip().lower() != Eve.name:
        raise TidlError(f"--target is '{name}'; it must be eve, or one of the SoCs {', '.join(SOCS)}.")
    if checkpoint:
        from qemu_tidl.frontends.loading import read_checkpoint

        _, own = read_checkpoint(checkpoint)
    if isinstance(own, C7x) and (soc or name is None):
        scale_type = None if soc == "tda4vm" and own.scale_type == 4 else own.scale_type  # which that SoC lacks
        return replace(own, soc=soc or own.soc, bits=own.bits if bits is None else bits, scale_type=scale_type)
    if soc:
        return C7x(soc, 8 if bits is None else bits)
    own = own if isinstance(own, Eve) else Eve()
    return own if bits is None else replace(own, weight_bits=bits)


def shape_of(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[xX,\s]\s*", text.strip())
    if not all(size.isdecimal() and int(size) for size in sizes) or len(sizes) not in (1, 3, 4):
        raise TidlError(f"--input-shape is '{text}'; write one frame as CxHxW, such as 3x224x224.")
    return tuple(map(int, sizes[-3:]))
