"""One device layer in a model: the way from its float parameters and its range to its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.fixed.gradients import Mask
from qemu_tidl.fixed.sums import centred, without_autocast
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Layer
from qemu_tidl.nn.fixed_tensor import REAL, FixedTensor
from qemu_tidl.nn.folding import Folded, Source
from qemu_tidl.nn.live import live_float_sums, live_levels
from qemu_tidl.nn.ranges import Ranged, uncalibrated
from qemu_tidl.nn.readback import Readback
from qemu_tidl.nn.schedule import NeedsValues, Work, active_schedule, perform
from qemu_tidl.nn.snapshot import Snapshot
from qemu_tidl.nn.tape import Call, active_tape
from qemu_tidl.nn.training import folded_work, refuse_recomputation, with_gradients
from qemu_tidl.runtime.operations import activate, float_sums, run_in_float
from qemu_tidl.runtime.step import Step
from qemu_tidl.targets.base import Kernel, Parameters, Record, Span, Target

_NO_SOURCE = Source()


class _Statistics(NamedTuple):
    summary: np.ndarray
    span: Span | None

    @property
    def unset(self) -> bool:
        return self.span is not None and self.span[0] > self.span[1]


@dataclass
class _Scratch:
    """What a stage keeps between calls, and neither copies nor saves."""

    readback: Readback = field(default_factory=Readback)
    bound: tuple[Snapshot, Record, Step] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Scratch, ()


class Stage(Ranged):
    def __init__(self, ranged: bool = True, device: Any = None) -> None:
        super().__init__(ranged, device)
        self.target: Target | None = None
        """The target as it applies to this layer, once its neighbours are known."""
        self.mask = Mask.OUTPUT if ranged else Mask.NONE
        self._scratch = _Scratch()

    def run(
        self, layer: Layer, inputs: Sequence[FixedTensor], source: Source = _NO_SOURCE, span: Span | None = None
    ) -> list[FixedTensor]:
        """`span`, if given, replaces the stage's own range."""
        tape, first, record, kernel = active_tape.get(), inputs[0], None, None
        values, whole = [x.values for x in inputs], all(x.whole for x in inputs)
        frames = [x.frame_shape for x in inputs]
        self.fit(layer, source.upgrade)
        with without_autocast(first.values.device):
            if tape and tape.in_float:
                layer.output_shapes(frames)
                results: Sequence[Tensor] = run_in_float(
                    layer, self.float_parameters(layer, source, first.values.device), values
                )
            elif self.training or source.live or not whole:
                shapes = layer.output_shapes(frames)
                work, kernel = self._train(layer, inputs, source, span)
                results = perform(work, values, shapes, state=None)
            else:
                record, step = self.bound(layer, inputs, source, span)
                kernel, kept = step.kernel, self._scratch.bound
                results = perform(step, values, step.output_shapes, kept[0].tensors if kept else None)
        flat = isinstance(layer.op, ops.Dense | ops.Flatten) or getattr(layer.op, "flat", False)
        format, rank = kernel.output if kernel else REAL, 2 if flat else first.rank
        whole = whole or ops.accumulates(layer.op)
        outputs = [FixedTensor(x, format, first.target, rank, first.contiguous, whole=whole) for x in results]
        if tape:
            tape.add(Call(layer, self, source, span, record, kernel), inputs, outputs)
        return outputs

    def bound(
        self, layer: Layer, inputs: Sequence[FixedTensor], source: Source, span: Span | None
    ) -> tuple[Record, Step]:
        """The layer as the device stores it and as it runs there, kept until anything behind it changes."""
        device, operands, tensors = inputs[0].values.device, [x.operand for x in inputs], source.state()
        settings = (layer, self.target or inputs[0].target, operands, [x.format.drift for x in inputs], span)
        state = [settings, torch.is_inference_mode_enabled(), *tensors, *self._buffers.values()]
        wants_gradients = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in tensors)
        reusable, earlier = device.type == "cpu" and not wants_gradients, self._scratch.bound
        if reusable and earlier and earlier[0].matches(state):
            return earlier[1:]
        layer.output_shapes([operand.shape for operand in operands])
        folded = self._folded(layer, source, device)
        parameters = self.corrected(folded)
        statistics = self._statistics(layer, inputs, parameters, may_lag=False)
        if statistics.unset:
            raise uncalibrated(layer.name)
        record, kernel = self._quantize(layer, inputs, parameters, statistics, span)
        step = Step(layer, with_gradients(kernel, folded, inputs[0]) if wants_gradients else kernel, operands)
        self._scratch.bound = (Snapshot(state), record, step) if reusable else None
        return record, step

    def float_parameters(self, layer: Layer, source: Source, device: torch.device) -> Parameters:
        """The float model's own parameters, folded and pruned."""
        weight, bias, slope = source.fold(layer.op, device).parameters()
        return Parameters(None if weight is None else self.pruned(weight), bias, slope)

    def parameters_of(self, layer: Layer, source: Source, device: torch.device, corrected: bool = True) -> Parameters:
        """The float parameters that get quantized; if not `corrected`, those of the equal float layer."""
        folded = self._folded(layer, source, device)
        return self.corrected(folded) if corrected else folded.parameters()

    def forget_calibration(self) -> None:
        super().forget_calibration()
        self._scratch = _Scratch()

    def _folded(self, layer: Layer, source: Source, device: torch.device) -> Folded:
        drop_dead = self.target is None or self.target.drops_dead_channels
        return self.equalized(layer.op, source.fold(layer.op, device, drop_dead))

    def _statistics(
        self, layer: Layer, inputs: Sequence[FixedTensor], parameters: Parameters, may_lag: bool
    ) -> _Statistics:
        span = self.range
        parts = (self.target or inputs[0].target).summarize(parameters) + ([] if span is None else [span])
        values = self._scratch.readback(parts, may_lag) if parts else np.zeros(0)
        if not np.isfinite(values).all():
            raise TidlError(
                f"Layer '{layer.name}' has a NaN or infinite weight, bias, statistic or range. "
                "Load an earlier checkpoint, or lower the learning rate."
            )
        return _Statistics(values, None) if span is None else _Statistics(values[:-2], tuple(values[-2:].tolist()))

    def _quantize(
        self,
        layer: Layer,
        inputs: Sequence[FixedTensor],
        parameters: Parameters,
        statistics: _Statistics,
        span: Span | None,
    ) -> tuple[Record, Kernel]:
        target, operands, span = self.target or inputs[0].target, [x.operand for x in inputs], span or statistics.span
        if span is None and isinstance(layer.op, ops.Weighted | ops.Pool) and parameters.slope is None:
            span = operands[0].format.span if ops.accumulates(layer.op) else None
        with blame(f"layer '{layer.name}'"):
            record = target.quantize(layer, operands, parameters, statistics.summary, span)
            return record, target.kernel(layer, operands, record)

    def _train(
        self, layer: Layer, inputs: Sequence[FixedTensor], source: Source, span: Span | None
    ) -> tuple[Work, Kernel]:
        live, moves_range = source.live, self.training and not self.frozen and self.range is not None
        if live or moves_range:
            refuse_recomputation(layer.name)
        self._scratch.bound = None
        if live and self.bias_shift is not None:  # the running mean takes that correction over
            self.bias_shift.zero_()
        folded = self._folded(layer, source, inputs[0].values.device)
        parameters = self.corrected(folded)
        statistics = self._statistics(layer, inputs, parameters, may_lag=True)
        if statistics.unset:
            if active_schedule.get():
                raise NeedsValues
            self._take_range_from(layer, inputs, source, folded)
            statistics = self._statistics(layer, inputs, parameters, may_lag=False)
        _, kernel = self._quantize(layer, inputs, parameters, statistics, span)
        observe = partial(self.observe, kernel.output, layer.activation) if moves_range else None
        if not live:
            return folded_work(layer, inputs, folded, kernel, self.mask, observe), kernel
        assert isinstance(layer.op, ops.Weighted)
        step = Step(layer, kernel, [x.operand for x in inputs], exact=False, mask=self.mask)
        levels = live_levels(layer.op, inputs[0], source, kernel, folded, self.output_gain)
        return lambda values: [step.finish_levels(levels(values[0]), observe)], kernel

    @torch.no_grad()
    def _take_range_from(self, layer: Layer, inputs: Sequence[FixedTensor], source: Source, folded: Folded) -> None:
        """Start an uncalibrated layer off with this batch's range."""
        real = [centred(x.values, x.format) * x.format.true_scale for x in inputs]
        parameters = folded.parameters()
        if source.live:
            sums = live_float_sums(layer.op, real[0], source, folded, self.output_gain)
        else:
            sums = float_sums(layer, parameters, real)
        self.track(torch.stack(activate(layer, parameters, sums).aminmax()), layer.activation, restart=True)
