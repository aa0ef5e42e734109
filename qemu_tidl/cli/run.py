from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qemu_tidl.cli.options import Json, Mean, Scale, Soc
from qemu_tidl.errors import TidlError

if TYPE_CHECKING:
    from qemu_tidl.runtime.pictures import Preprocessing


def run(
    net: Annotated[
        Path, typer.Argument(help="A net file, an export or artifacts folder, or one of TI's inference configs.")
    ],
    params: Annotated[Path | None, typer.Argument(help="A TIDL 1.x net file's parameter file.")] = None,
    inputs: Annotated[
        list[Path] | None,
        typer.Option("--input", help="Raw frames, .npy, JPEG, PNG or a folder. Repeat it for more frames or inputs."),
    ] = None,
    output: Annotated[Path | None, typer.Option(help="Write every frame's outputs here, raw or as .npy.")] = None,
    traces: Annotated[Path | None, typer.Option(help="Write the last frame's tensors into this folder.")] = None,
    frames: Annotated[
        int | None, typer.Option(min=0, help="How many frames to run; 0 for all. Needed if a raw file has several.")
    ] = None,
    history: Annotated[
        tuple[int, int, int] | None,
        typer.Option(help="Let ranges follow the frames, as TI's default 20 5 0 does. Without it they stay frozen."),
    ] = None,
    mean: Mean = None,
    scale: Scale = None,
    preproc_type: Annotated[int | None, typer.Option(help="Read pictures by TI's preProcType: 0 to 6, or 256.")] = None,
    soc: Soc = None,
    as_json: Json = False,
) -> None:
    """Run a network on frames, in the device's exact arithmetic. Options take precedence over a config."""
    from qemu_tidl.deploy import runner
    from qemu_tidl.reports.running import show_run
    from qemu_tidl.reports.terminal import show_json
    from qemu_tidl.targets.base import History
    from qemu_tidl.targets.c7x.folders import net_file
    from qemu_tidl.targets.eve.inference_config import listed_configs

    options: dict[str, Any] = {
        "inputs": tuple(inputs) if inputs else None,
        "output": output,
        "traces": traces,
        "frames": frames,
        "history": History(*history) if history else None,
    }
    steps = _preprocessing(mean, scale, preproc_type, inputs)
    given = {name: value for name, value in options.items() if value is not None}
    if params or soc or net.is_dir() or net_file(net):
        if not inputs:
            raise TidlError("Name the frames to run with --input FILE.")
        jobs = iter([runner.job_from_files(net, params, soc)])
    elif net.suffix.lower() == ".bin":
        raise TidlError(f"{net}: a net file needs its parameter file too: qemu-tidl run NET PARAMS --input FILE.")
    else:
        jobs = map(runner.job_from_config, listed_configs(net))
    runs = [runner.run(replace(job, **given, intake=job.intake.told(steps) if steps else job.intake)) for job in jobs]
    if as_json:
        show_json(runs[0].to_dict() if len(runs) == 1 else [result.to_dict() for result in runs])
    else:
        for result in runs:
            show_run(result)


def _preprocessing(
    mean: list[float] | None, scale: list[float] | None, preproc_type: int | None, inputs: list[Path] | None
) -> "Preprocessing | None":
    from qemu_tidl.runtime.frames import is_raw, list_files
    from qemu_tidl.runtime.pictures import TI_TYPES, Preprocessing, is_picture
    from qemu_tidl.targets.eve.import_config import MEAN_AND_SCALE

    if not (mean or scale) and preproc_type is None:
        return None
    files = list_files(inputs or ())
    if preproc_type in TI_TYPES:
        if mean or scale:
            raise TidlError("--preproc-type has its own mean and scale. Give either it, or --mean and --scale.")
        if files and not any(map(is_picture, files)):
            raise TidlError("--preproc-type is for pictures, and no input is one. Leave it out.")
        return TI_TYPES[preproc_type]
    if preproc_type not in (None, MEAN_AND_SCALE):
        raise TidlError(f"--preproc-type is {preproc_type}; it must be 0 to 6, or {MEAN_AND_SCALE}.")
    if files and all(map(is_raw, files)):
        raise TidlError("--mean and --scale are for pictures and arrays, and no input is one. Leave them out.")
    return Preprocessing(mean or (), scale or (() if preproc_type is None else (1.0,)))
