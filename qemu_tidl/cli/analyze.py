from typing import Annotated

import typer

from qemu_tidl.cli import options
from qemu_tidl.cli.check import Html, files_read, names_model
from qemu_tidl.errors import TidlError
from qemu_tidl.files import write_files


def analyze(
    model: options.Model,
    data: options.Data = None,
    checkpoint: options.Checkpoint = None,
    input_shape: options.InputShape = None,
    mean: options.Mean = None,
    scale: options.Scale = None,
    target: options.TargetName = None,
    bits: options.Bits = None,
    host: options.Host = None,
    cut_after: options.CutAfter = None,
    every_layer: Annotated[bool, typer.Option("--all", help="List every layer, not only the costliest.")] = False,
    html: Html = None,
    as_json: options.Json = False,
) -> None:
    """Measure each layer's error against float on --data, and rank the layers by what they cost the outputs.

    A float model is calibrated on the first frames. A fine-tuned one keeps its ranges.
    """
    if not names_model(model):
        raise TidlError(
            f"'{model}' names no float model to measure against. Give file.py:function with any weights in "
            "--checkpoint, or an .onnx file, such as an export folder's model.onnx."
        )
    if not data:
        raise TidlError("analyze needs sample frames. Give --data with pictures, .npy files or a folder of them.")
    from qemu_tidl.analysis.analyze import analyze
    from qemu_tidl.analysis.models import read_batches
    from qemu_tidl.frontends.loading import load_model
    from qemu_tidl.reports.analyzing import show_analysis
    from qemu_tidl.reports.terminal import show_json

    device, on_host, cuts = options.target_of(target, bits, checkpoint), host or (), cut_after or ()
    shapes = [options.shape_of(text) for text in input_shape or ()]
    loaded = load_model(model, checkpoint, shapes, target=device, host=on_host, cut_after=cuts)
    batches = read_batches(data, loaded.example, loaded.intake(mean, scale))
    result = analyze(loaded.model, batches, target=device, host=on_host, cut_after=cuts)
    if html:
        from qemu_tidl.reports.html import analysis_page

        write_files({html: analysis_page(result).encode()}, inputs=files_read(model, checkpoint, *data))
    show_json(result.to_dict()) if as_json else show_analysis(result, every_layer)
