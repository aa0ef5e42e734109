"""The preprocessing that a model leaves on the host, as an ONNX file, so that an export can run on pictures."""

import io
import warnings
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from qemu_tidl.nn.recording import Recording, evaluating
from qemu_tidl.runtime.intake import onnx_host

_OPSET = 17


class _HostInput(nn.Module):
    def __init__(self, model: nn.Module, recording: Recording, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.tensors = nn.ParameterList(model.parameters())  # the exporter must know those that it meets
        self.front, self.types = recording.front, [argument.dtype for argument in arguments]

    def forward(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        # `add` keeps an argument that goes straight to the device from sharing its name with the output.
        return tuple(
            x.float().add(0) for x in self.front([x.to(kind) for x, kind in zip(arguments, self.types, strict=True)])
        )


def host_input_file(model: nn.Module, recording: Recording, arguments: Sequence[Tensor]) -> bytes | None:
    """From float32 arguments to the device's real inputs. None if torch cannot export that code faithfully."""
    module, file = _HostInput(model, recording, arguments).eval(), io.BytesIO()
    frame = tuple(argument.to(recording.device).float() for argument in arguments)
    other = [x.flip(-1) + (x != x.flip(-1)).any().logical_not() for x in frame]  # on which a baked value would show
    with evaluating(model), warnings.catch_warnings(action="ignore"), suppress(Exception):
        torch.onnx.export(module, frame, file, dynamo=False, opset_version=_OPSET)  # type: ignore[arg-type]
        actual = onnx_host(file.getvalue())([x[0].numpy(force=True) for x in other])
        pairs = zip(actual, (x[0].numpy(force=True) for x in module(*other)), strict=True)
        if all(np.linalg.norm(got - wanted) <= 1e-4 * np.linalg.norm(wanted) for got, wanted in pairs):
            return file.getvalue()
    return None
