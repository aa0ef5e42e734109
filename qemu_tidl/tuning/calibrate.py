"""Set every layer's range from sample data."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from qemu_tidl.errors import TidlError
from qemu_tidl.nn.recording import record


def calibrate(
    model: nn.Module, batches: Iterable[Any], *, methods: Iterable[str] = (), progress: bool = True
) -> nn.Module:
    extremes: dict[Any, torch.Tensor] = {}
    for batch in batches:
        recording = record(model, [batch[0] if isinstance(batch, tuple | list) else batch], in_float=True)
        for call in recording.calls:
            x = recording.tensors[call.layer.outputs[0]].values
            for stage in recording.inputs.get(call.layer.outputs[0], [call.stage]):
                if stage.range is not None:
                    old = extremes.get(stage, torch.stack(x.aminmax()))
                    extremes[stage] = torch.stack([old[0].minimum(x.amin()), old[1].maximum(x.amax())])
    if not extremes:
        raise TidlError("Calibration got no frames.")
    for stage, values in extremes.items():
        stage.range.copy_(values)
    return model
