"""Export a model that is given as files: a factory and a checkpoint or an ONNX file, and sample frames."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from qemu_tidl.analysis.mixing import choose_16bit
from qemu_tidl.analysis.models import read_batches
from qemu_tidl.deploy.destination import refuse_own_inputs
from qemu_tidl.deploy.export import Export, evident_preprocessing, write_folder
from qemu_tidl.errors import TidlError, warn
from qemu_tidl.files import PathLike
from qemu_tidl.frontends.from_torch.prepare import prepare
from qemu_tidl.frontends.loading import is_quantized, load_model
from qemu_tidl.nn.recording import record
from qemu_tidl.runtime.frames import holds_bytes, is_raw, list_files
from qemu_tidl.runtime.intake import Intake
from qemu_tidl.targets import Eve, Target
from qemu_tidl.tuning.calibrate import calibrate
from qemu_tidl.tuning.distill import distill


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
    distills: bool = False,
    budget_16bit: float | None = None,
) -> Export:
    refuse_own_inputs(Path(folder), [name, *list_files(data)])
    loaded = load_model(name, checkpoint, shapes, target=target, host=host, cut_after=cut_after)
    model, calibrated = loaded.model, loaded.calibrated or _has_ranges(loaded.model)
    if not data and (not calibrated or distills):
        cause = "--distill needs frames" if calibrated else "The model has no ranges"
        raise TidlError(
            f"{cause}. Give sample frames with --data{'' if calibrated else ', or a fine-tuned --checkpoint'}."
        )
    intake, files, notes = loaded.intake(mean, scale), list_files(data), []
    if budget_16bit is not None:
        batches = read_batches(data, loaded.example, intake)
        mixed = choose_16bit(
            model, batches, budget_16bit, target=target or loaded.trained_for or Eve(), host=host, cut_after=cut_after
        )
        target = mixed.target
        notes.append(
            f"{mixed.macs:.0%} of the MACs run at 16 bits: {mixed.before_db:.1f} dB became {mixed.after_db:.1f}."
        )
    if not is_quantized(model):
        model = prepare(model, loaded.example, target=target, host=host, cut_after=cut_after)
    elif target and record(model, loaded.example).target != target:
        raise TidlError(f"{name} builds its layers for another target than {target}. Drop --target and --bits.")

    assert intake.preprocessing
    has_pixels = intake.preprocessing.is_stated or any(map(holds_bytes, files))
    if calibrated and has_pixels and not intake.preprocessing.is_stated:
        intake = _for_trained_range(intake, model, loaded.example)
    if target and loaded.trained_for and calibrated and not loaded.trained_for.rounds_like(target):
        calibrated = not data
        if calibrated:
            warn(f"{checkpoint} is for {loaded.trained_for}, so only its ranges serve. Give --data to calibrate anew.")
    if not calibrated:
        calibrate(model, read_batches(data, loaded.example, intake))
    if distills:
        gain = distill(model, read_batches(data, loaded.example, intake))
        notes.append(
            f"Distilled: on {gain.held_out} frames held out, {gain.before_db:.1f} dB became {gain.after_db:.1f}."
        )
    example = next(read_batches(data, loaded.example, intake)) if data else _noise(model, loaded.example)
    # What was applied to no file is not recorded.
    applied = replace(intake, takes_raw=any(map(is_raw, files))) if has_pixels else Intake()
    return replace(write_folder(model, example, folder, applied, are_samples=bool(data)), notes=tuple(notes))


def _for_trained_range(intake: Intake, model: torch.nn.Module, example: Sequence[Tensor]) -> Intake:
    """A checkpoint's input range says whether it takes pixels as they are, over 255, or neither."""
    recording = record(model, example)
    if len(example) > 1 or not recording.entered:
        return intake
    if (evident := evident_preprocessing(recording, example)) is None:
        raise TidlError(
            "The checkpoint's input is no plain pixels, so --data needs the preprocessing that it was trained with. "
            "Give --mean and --scale."
        )
    return replace(intake, preprocessing=evident)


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
