"""Arguments that several commands share."""

import re
from pathlib import Path
from typing import Annotated

import typer

from qemu_tidl.errors import TidlError
from qemu_tidl.targets import Eve, Target

Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of the report.")]
Model = Annotated[
    str,
    typer.Argument(help="A function that builds the model, as file.py:name or package.module:name; or an ONNX file."),
]
Checkpoint = Annotated[Path | None, typer.Option(help="A state_dict of the float or the fine-tuned model.")]
InputShape = Annotated[
    list[str] | None, typer.Option("--input-shape", help="One frame, as CxHxW. Repeat it for several inputs.")
]
TargetName = Annotated[str, typer.Option("--target", help="The device: eve.")]
Bits = Annotated[int, typer.Option("--weight-bits", "--bits", help="4 to 12.")]
Host = Annotated[list[str] | None, typer.Option(help="A module to keep in float on the host.")]
CutAfter = Annotated[list[str] | None, typer.Option(help="A module whose output is the device's.")]


def target_of(name: str, bits: int) -> Target:
    if name.lower() != Eve.name:
        raise TidlError(f"--target is '{name}'; it must be eve.")
    return Eve(weight_bits=bits)


def shape_of(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[xX,\s]\s*", text.strip())
    if not all(size.isdecimal() and int(size) for size in sizes) or len(sizes) not in (1, 3, 4):
        raise TidlError(f"--input-shape is '{text}'; write one frame as CxHxW, such as 3x224x224.")
    return tuple(map(int, sizes[-3:]))
