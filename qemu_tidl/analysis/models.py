"""Any model that a user brings, as one made of device layers. The user's own is never changed."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qemu_tidl.errors import TidlError
from qemu_tidl.files import PathLike
from qemu_tidl.frontends.from_torch.prepare import convert
from qemu_tidl.frontends.from_torch.prepared import Prepared
from qemu_tidl.frontends.loading import is_quantized, load_model
from qemu_tidl.nn.base import Refusal
from qemu_tidl.nn.recording import Recording, as_arguments, record, unwrapped
from qemu_tidl.runtime.frames import read_samples
from qemu_tidl.runtime.intake import Intake
from qemu_tidl.targets.base import Target
from qemu_tidl.tuning.calibrate import calibrate
from qemu_tidl.tuning.samples import chunks

Chunks = Iterator[tuple[Tensor, ...]]

_FRAMES_PER_BATCH = 16
_CALIBRATION_FRAMES = 128
_CALIBRATION_VALUES = 1 << 26


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    frame: tuple[Tensor, ...]
    """The model's arguments, as a batch of one."""
    in_float: Recording
    is_copy: bool
    samples: Chunks
    """The user's batches, if there were any. They can be read once."""

    @property
    def is_calibrated(self) -> bool:
        return not any(node.state.is_unset for node in self.in_float.nodes)

    def with_noise(self) -> "Subject":
        """With one made-up frame as its samples. The example may be constant, which leaves layers dead."""
        generator = torch.Generator().manual_seed(0)
        noise = tuple(x + torch.rand(x.shape, generator=generator).to(x) for x in self.frame)
        return replace(self, samples=iter([noise]))

    def first_samples(self) -> list[tuple[Tensor, ...]]:
        """As many as are enough to calibrate on."""
        head, frames, values = [], 0, 0
        for chunk in self.samples:
            head.append(tuple(argument.clone() for argument in chunk))  # a loader may reuse its buffer
            frames, values = frames + len(chunk[0]), values + chunk[0].numel()
            if frames >= _CALIBRATION_FRAMES or values >= _CALIBRATION_VALUES:
                break
        return head

    def calibrated(self, **options: Any) -> tuple["Subject", int]:
        """A copy that is calibrated on the first samples, which it still offers; and how many frames those are."""
        head = self.first_samples()
        frames = sum(len(chunk[0]) for chunk in head)
        model = calibrate(self.model if self.is_copy else copy.deepcopy(self.model), head, max_frames=frames, **options)
        in_float = record(model, self.frame)
        return Subject(model, self.frame, in_float, True, chain(head, self.samples)), frames


def subject_of(
    model: nn.Module | PathLike,
    example: Any,
    batches: Iterable[Any] | None,
    target: Target | None,
    host: Sequence[str],
    cut_after: Sequence[str],
) -> Subject:
    """Without an example, the first frame of `batches` is one, or else an ONNX file's own input shape."""
    frame = None if example is None else as_arguments(example)
    samples: Chunks = iter(())
    if not isinstance(model, nn.Module):
        model, own_frame = _from_onnx(model, frame)
        frame = own_frame if frame is None and batches is None else frame
    if batches is not None:
        samples = chunks(model, batches)
        first = next(samples)
        samples, frame = chain([first], samples), frame or first
    if frame is None:
        raise TidlError(
            "A torch model does not know its input's size. Pass an example, such as torch.ones(1, 3, 8, 8)."
        )
    frame = tuple(argument[:1] for argument in frame)
    # A prepared model has its cuts already.
    if isinstance(unwrapped(model), Prepared) or (is_quantized(model) and not (host or cut_after)):
        try:
            in_float = record(model, frame)
        except Refusal:  # drop-ins stop at the first, whereas tracing them lists all
            if isinstance(unwrapped(model), Prepared):
                raise
        else:
            if target not in (None, in_float.target):
                raise TidlError(f"The model was built for {in_float.target}. For {target}, pass the float model.")
            return Subject(model, frame, in_float, False, samples)
    prepared, in_float = convert(model, frame, target=target, host=host, cut_after=cut_after)
    return Subject(prepared, frame, in_float, True, samples)


def read_batches(paths: Sequence[PathLike], example: Sequence[Tensor], intake: Intake) -> Chunks:
    """The sample frames in files and folders, at the example's size."""
    frames = read_samples(paths, [tuple(x.shape[1:]) for x in example], intake)
    while batch := list(islice(frames, _FRAMES_PER_BATCH)):
        yield tuple(torch.from_numpy(np.stack(parts)) for parts in zip(*batch, strict=True))


def _from_onnx(path: Any, frame: Sequence[Tensor] | None) -> tuple[nn.Module, tuple[Tensor, ...]]:
    if not str(path).lower().endswith(".onnx"):
        raise TidlError(f"This needs a torch.nn.Module or the path of an .onnx file, and got {path!r:.80}.")
    loaded = load_model(str(path), shapes=[argument.shape[1:] for argument in frame or ()])
    return loaded.model, loaded.example
