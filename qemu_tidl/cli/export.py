from pathlib import Path
from typing import Annotated

import typer

from qemu_tidl.cli import options


def export(
    model: options.Model,
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    checkpoint: options.Checkpoint = None,
    input_shape: options.InputShape = None,
    data: options.Data = None,
    mean: options.Mean = None,
    scale: options.Scale = None,
    target: options.TargetName = None,
    bits: options.Bits = None,
    host: options.Host = None,
    cut_after: options.CutAfter = None,
    distill: Annotated[
        bool, typer.Option(help="Fit each layer to the float model on --data. It takes minutes.")
    ] = False,
    budget_16bit: Annotated[
        float | None, typer.Option(min=0, max=1, help="On C7x, the share of the MACs that may run at 16 bits.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write a model's binaries, ONNX file, golden traces and configs.

    A float model is calibrated on --data. A fine-tuned one keeps its ranges and its target, and --data only gives
    the golden frame.
    """
    from qemu_tidl.deploy.from_files import export_from_files
    from qemu_tidl.reports.export import export_summary, show_export
    from qemu_tidl.reports.terminal import show_json

    result = export_from_files(
        model,
        out,
        checkpoint=checkpoint,
        shapes=[options.shape_of(text) for text in input_shape or []],
        data=data or [],
        mean=mean,
        scale=scale,
        target=options.target_of(target, bits, checkpoint),
        host=host or [],
        cut_after=cut_after or [],
        distills=distill,
        budget_16bit=budget_16bit,
    )
    show_json(export_summary(result)) if as_json else show_export(result)
