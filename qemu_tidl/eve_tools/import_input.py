"""From an import config to a network's input: its sign, its Q, and the preprocessing of the sample.

Each choice that the config left open, or got wrong, is noted in it.
"""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from qemu_tidl.errors import blame
from qemu_tidl.fixed.format import Format
from qemu_tidl.runtime.frames import holds_real_values, list_files, read_samples
from qemu_tidl.runtime.pictures import TI_TYPES, Preprocessing, is_picture
from qemu_tidl.targets.base import Span
from qemu_tidl.targets.eve.import_config import MEAN_AND_SCALE, ImportConfig
from qemu_tidl.targets.eve.quantizer import input_record

_CAFFE_Q = 255
_TENSORFLOW_Q = {True: 32640, False: 65280}  # by sign
_TENSORFLOW_TYPES = (2, 5)
_PREPROCESSING_KEYS = ("inMean", "inScale", "preProcType")


class ImportInput(NamedTuple):
    q: int
    signed: bool
    preprocessing: Preprocessing | None = None
    """None unless the sample is a picture."""

    @property
    def format(self) -> Format:
        return Format(self.q / 256, self.signed)


def import_inputs(settings: ImportConfig, shapes: Sequence[Sequence[int]]) -> list[ImportInput]:
    config, files = settings.config, list_files([settings.sample])
    has_pictures = any(map(is_picture, files))
    if "rawSampleInData" in config and config.flag("rawSampleInData", False) == has_pictures:
        config.override("rawSampleInData", int(not has_pictures), "the sample's file type decides")
    for key, values in (("inQuantFactor", settings.input_q), ("inElementType", settings.signed)):
        if len(values) not in (0, 1, len(shapes)):
            raise config.error(key, f"it must be one value, or one for each of the model's {len(shapes)} inputs")
    entries = []
    for index, shape in enumerate(shapes):
        q, signed = (values[index % len(values)] if values else None for values in (settings.input_q, settings.signed))
        wanted = None if signed is None else bool(signed)
        if has_pictures:
            entries.append(_for_pictures(settings, shape[0], q, wanted))
        elif holds_real_values(files[0]):
            _ignore_preprocessing(settings, "the sample holds the model's real values")
            frames = islice(read_samples(files, shapes), settings.sample_frames)
            extremes = np.array([(frame[index].min(), frame[index].max()) for frame in frames])
            entries.append(_fitted(settings, (float(extremes.min()), float(extremes.max())), q, wanted))
        else:
            entries.append(_for_integers(settings, shape[0], q, wanted))
    return entries


def _for_pictures(settings: ImportConfig, channels: int, q: int | None, signed: bool | None) -> ImportInput:
    steps = _preprocessing(settings)
    span = _span(settings, steps, channels)
    if steps.real:
        return _fitted(settings, span, q, signed)._replace(preprocessing=steps)
    _note_sign(settings, span[0] < 0, signed, span)
    if not q and settings.preproc_type in _TENSORFLOW_TYPES:
        q = _chosen_q(settings, _TENSORFLOW_Q[span[0] < 0], "as in TI's TensorFlow imports")
    return ImportInput(q or _chosen_q(settings, _CAFFE_Q, "as in TI's Caffe imports"), span[0] < 0, steps)


def _for_integers(settings: ImportConfig, channels: int, q: int | None, signed: bool | None) -> ImportInput:
    if not q and (steps := _preprocessing(settings)).real:
        span = _span(settings, steps, channels)
        if span[0] < 0 and signed is False:
            raise settings.config.error(
                "inElementType",
                "a raw sample is not preprocessed, and with this mean it would be signed. Use a picture as the "
                "sample, or subtract the mean from its bytes and set this key to 1",
            )
        settings.config.notes.append("A raw sample counts as preprocessed, so the mean and scale only set its Q.")
        return _fitted(settings, span, q, signed)
    _ignore_preprocessing(settings, "the sample holds the device's integers")
    if signed is None:
        settings.config.override("inElementType", 1, "that is TI's default, so the sample's bytes are read as signed")
    return ImportInput(q or _chosen_q(settings, _CAFFE_Q, "as in TI's Caffe imports"), signed is not False)


def _fitted(settings: ImportConfig, span: Span, q: int | None, wanted: bool | None) -> ImportInput:
    """For real values within `span`."""
    low, high = span
    signed = low < 0 or bool(wanted)
    _note_sign(settings, signed, wanted, span)
    fitting = input_record((min(low, -1e-30) if signed else low, high), limit_q=False).input_q
    if q and q > fitting * 1.02:
        settings.config.notes.append(f"inQuantFactor = {q} cuts off inputs from {low:g} to {high:g}; {fitting} fits.")
    return ImportInput(q or _chosen_q(settings, fitting, f"that fits inputs from {low:g} to {high:g}"), signed)


def _preprocessing(settings: ImportConfig) -> Preprocessing:
    config = settings.config
    if settings.preproc_type != MEAN_AND_SCALE:
        for key in ("inMean", "inScale"):
            config.ignore(key, f"preProcType is {settings.preproc_type}, and only {MEAN_AND_SCALE} uses it")
        return TI_TYPES[settings.preproc_type]
    if "preProcType" not in config:
        config.override("preProcType", MEAN_AND_SCALE, "only that type uses inMean and inScale")
    with blame(config.file):
        return Preprocessing(settings.mean, settings.scale or (1.0,))


def _ignore_preprocessing(settings: ImportConfig, reason: str) -> None:
    for key in _PREPROCESSING_KEYS:
        settings.config.ignore(key, reason)


def _span(settings: ImportConfig, steps: Preprocessing, channels: int) -> Span:
    with blame(settings.config.file):
        extremes = steps.values(np.tile([0, 255], (channels, 1)))
    return float(extremes.min()), float(extremes.max())


def _note_sign(settings: ImportConfig, signed: bool, wanted: bool | None, span: Span) -> None:
    if signed != (wanted is not False):  # TI's default is signed, whatever the values are
        settings.config.override("inElementType", int(signed), f"the inputs run from {span[0]:g} to {span[1]:g}")


def _chosen_q(settings: ImportConfig, q: int, reason: str) -> int:
    settings.config.override("inQuantFactor", q, f"{reason}; the model gets integer * 256 / {q}")
    return q
