"""The layers of a prepared model that run on the device."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from qemu_tidl.graph.liveness import last_uses
from qemu_tidl.nn.fixed_tensor import FixedTensor
from qemu_tidl.nn.schedule import NeedsValues, Schedule, active_schedule
from qemu_tidl.nn.snapshot import Snapshot
from qemu_tidl.nn.tape import active_tape
from qemu_tidl.nn.uncompiled import uncompiled

_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")


class Wired(NamedTuple):
    """A module, with the data ids of its inputs and outputs."""

    module: nn.Module
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class DevicePart:
    def __init__(
        self, model: nn.Module, layers: Sequence[Wired], inputs: Sequence[int], outputs: Sequence[int]
    ) -> None:
        self._model, self._layers, self._inputs, self._outputs = model, layers, inputs, outputs
        self._frees = last_uses([layer.inputs for layer in layers], outputs)
        self._replay: _Replay | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_replay": None}

    @uncompiled
    def __call__(self, *inputs: FixedTensor) -> list[FixedTensor]:
        if active_tape.get() or _global_forward_hooks or _global_forward_pre_hooks:
            return self._call_modules(inputs)
        if (replay := self._replay) and replay.fits(inputs):
            return _run(replay.schedule, inputs, replay.outputs)
        self._replay = None
        if any(_is_watched(layer.module) for layer in self._layers):
            return self._call_modules(inputs)
        try:
            schedule, outputs = self._scheduled(inputs)
        except NeedsValues:
            return self._call_modules(inputs)
        if schedule.state is not None and not torch.is_grad_enabled():
            self._replay = _Replay.of(self._model, schedule, inputs, outputs)
        return _run(schedule, inputs, outputs)

    def _scheduled(self, inputs: Sequence[FixedTensor]) -> tuple[Schedule, list[FixedTensor]]:
        schedule = Schedule([x.values for x in inputs])
        token = active_schedule.set(schedule)
        try:
            outputs = self._call_modules(_with_values(inputs, schedule.inputs))
        finally:
            active_schedule.reset(token)
        schedule.close([x.values for x in outputs])
        return schedule, outputs

    def _call_modules(self, inputs: Sequence[FixedTensor]) -> list[FixedTensor]:
        tensors = dict(zip(self._inputs, inputs, strict=True))
        for layer, frees in zip(self._layers, self._frees, strict=True):
            result = layer.module(*[tensors[data_id] for data_id in layer.inputs])
            tensors.update(zip(layer.outputs, result if isinstance(result, tuple) else (result,), strict=True))
            for data_id in frees:
                del tensors[data_id]
        return [tensors[data_id] for data_id in self._outputs]


class _Replay:
    """The schedule of an `eval()` call without gradients. It serves later ones while nothing in the model changes."""

    def __init__(
        self, model: nn.Module, schedule: Schedule, inputs: Sequence[FixedTensor], outputs: list[FixedTensor]
    ) -> None:
        self.schedule, self.outputs, self._settings = schedule, outputs, _settings(inputs)
        attributes = [vars(module) for module in model.modules()]
        self._tables = attributes + [each[name] for each in attributes for name in _TABLES]
        self._contents = self._contents_now()
        self._tensors = schedule.state or []
        self._snapshot = Snapshot(self._tensors)

    @classmethod
    def of(cls, *arguments: Any) -> "_Replay | None":
        """None if a weight is computed anew on every use, as a parametrization does."""
        replay = cls(*arguments)
        return replay if {*map(id, replay._tensors)} <= {*map(id, replay._contents)} else None

    def fits(self, inputs: Sequence[FixedTensor]) -> bool:
        contents = self._contents_now()
        are_same = len(contents) == len(self._contents) and all(map(operator.is_, contents, self._contents))
        return are_same and self._settings == _settings(inputs) and self._snapshot.matches(self._tensors)

    def _contents_now(self) -> list[object]:
        return [*chain.from_iterable(map(dict.values, filter(None, self._tables)))]


def _is_watched(module: nn.Module) -> bool:
    """Whether the user's code runs with it, which must see values."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _settings(inputs: Sequence[FixedTensor]) -> list[object]:
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return [modes, *((x.operand, x.target, x.rank, x.contiguous, x.values.device) for x in inputs)]


def _run(schedule: Schedule, inputs: Sequence[FixedTensor], outputs: Sequence[FixedTensor]) -> list[FixedTensor]:
    return _with_values(outputs, schedule.run([x.values for x in inputs]))


def _with_values(tensors: Sequence[FixedTensor], values: Sequence[Tensor]) -> list[FixedTensor]:
    return [replace(x, values=new) for x, new in zip(tensors, values, strict=True)]
