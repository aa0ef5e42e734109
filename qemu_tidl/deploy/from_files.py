"""Export a model that is given as files: a factory and a checkpoint or an ONNX file, and sample frames."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from qemu_tidl.analysis.models import read_batches
from qemu_tidl.deploy.destination import refuse_own_inputs
from qemu_tidl.deploy.export import Export, write_folder
from qemu_tidl.errors import TidlError, warn
from qemu_tidl.files import PathLike
from qemu_tidl.frontends.from_torch.prepare import prepare
from qemu_tidl.frontends.loading import is_quantized, load_model
from qemu_tidl.nn.recording import record
from qemu_tidl.runtime.frames import is_raw, list_files
from qemu_tidl.runtime.intake import Intake
from qemu_tidl.targets import Target
from qemu_tidl.tuning.calibrate import calibrate


def export_from_files(
    name: str,
    folder: PathLike,
    *,
    checkpoint: PathLike | None,
    shapes: Sequence[Sequence[int]],
    data: Sequence[PathLike],
    mean: Sequence[float] | None,
    scale: Sequence[float] | None,
    target: Target | None,
    host: Sequence[str],
    cut_after: Sequence[str],
) -> Export:
    refuse_own_inputs(Path(folder), [name, *list_files(data)])
    loaded = load_model(name, checkpoint, shapes, target=target, host=host, cut_after=cut_after)
    model, calibrated = loaded.model, loaded.calibrated or _has_ranges(loaded.model)
    if not is_quantized(model):
        model = prepare(model, loaded.example, target=target, host=host, cut_after=cut_after)
    elif target and record(model, loaded.example).target != target:
        raise TidlError(f"{name} builds its layers for another target than {target}. Drop --target and --bits.")
    if not calibrated and not data:
        raise TidlError("The model has no ranges. Give sample frames with --data, or a fine-tuned --checkpoint.")

    intake = replace(loaded.intake(mean, scale), takes_raw=any(map(is_raw, list_files(data))))
    if target and loaded.trained_for and calibrated and not loaded.trained_for.rounds_like(target):
        calibrated = not data
        if calibrated:
            warn(f"{checkpoint} is for {loaded.trained_for}, so only its ranges serve. Give --data to calibrate anew.")
    if not calibrated:
        calibrate(model, read_batches(data, loaded.example, intake))
    if data:
        return write_folder(model, next(read_batches(data, loaded.example, intake)), folder, intake)
    # Without frames or options, nothing says that the model takes pixels over 255.
    known = intake if intake.preprocessing and intake.preprocessing.is_stated else Intake()
    return write_folder(model, _noise(model, loaded.example), folder, known, are_samples=False)


def _has_ranges(model: torch.nn.Module) -> bool:
    """A factory may return a model that it has calibrated itself."""
    ranges = [value for key, value in model.named_buffers() if key.endswith("stage.range")]
    return any(low <= high for low, high in ranges)


def _noise(model: torch.nn.Module, example: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """A golden frame that uses every input level, where a constant one would hide most faults."""
    recording, generator = record(model, example).exact(), torch.Generator().manual_seed(0)
    formats = [recording.tensors[data_id].format for data_id in recording.graph.inputs]
    spans = [(format.span[0] * format.unit, format.span[1] * format.unit) for format in formats]
    spans = spans if len(spans) == len(example) else spans[:1] * len(example)
    return tuple(
        torch.empty_like(x).uniform_(*span, generator=generator) for x, span in zip(example, spans, strict=True)
    )
