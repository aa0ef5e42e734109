"""From the user's batches to the model's arguments."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qemu_tidl.errors import TidlError
from qemu_tidl.frontends.from_torch.prepared import Prepared
from qemu_tidl.nn.recording import record, unwrapped

_VALUES_PER_CHUNK = 1 << 20


def chunks(model: nn.Module, batches: Iterable[Any], max_frames: int | None = None) -> Iterator[tuple[Tensor, ...]]:
    """Each batch's inputs without its labels, in pieces small enough to keep every layer's output of."""
    count, frames = _argument_count(unwrapped(model)), 0
    for batch in [batches] if isinstance(batches, Tensor | np.ndarray) else batches:
        arguments = _arguments(batch, count)
        if max_frames is not None:
            arguments = [argument[: max_frames - frames] for argument in arguments]
        frames += len(arguments[0])
        if len(arguments[0]):
            size = max(1, _VALUES_PER_CHUNK // max(1, arguments[0][0].numel()))
            yield from zip(*(argument.split(size) for argument in arguments), strict=True)
        if frames == max_frames:
            break
    if not frames:
        raise TidlError("There are no sample frames. Pass at least one batch; a generator can be used only once.")


def _argument_count(model: nn.Module) -> int:
    if isinstance(model, Prepared):
        return model.argument_count
    parameters = inspect.signature(model.forward).parameters.values()
    return max(1, sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters))


def _arguments(batch: Any, count: int) -> list[Tensor]:
    parts = list(batch) if isinstance(batch, tuple | list) else [batch]
    if parts and isinstance(parts[0], tuple | list):
        parts = list(parts[0])
    if len(parts) < count or not all(isinstance(part, Tensor | np.ndarray) and part.ndim for part in parts[:count]):
        raise TidlError(
            f"A batch is a {type(batch).__name__}, and must be the model's {count} input tensor(s), "
            "optionally followed by labels. Pick the inputs out, as in (batch['image'] for batch in loader)."
        )
    return [torch.as_tensor(part) for part in parts[:count]]


def entering(model: nn.Module, frames: Sequence[Tensor]) -> list[Tensor]:
    """As the device gets them, behind any preprocessing on the host."""
    first = record(model, [argument[:1] for argument in frames])
    if len(first.entered) == len(first.graph.inputs):
        positions = {data_id: index for index, data_id in first.entered.items()}
        return [frames[positions[data_id]].to(first.device) for data_id in first.graph.inputs]
    recordings = (record(model, chunk) for chunk in chunks(model, [frames]))
    reals = [[recording.tensors[data_id].real() for data_id in recording.graph.inputs] for recording in recordings]
    return [torch.cat(parts) for parts in zip(*reals, strict=True)]
