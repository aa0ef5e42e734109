"""The state of one device layer in a model, and the way from its float parameters to its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.gradients import straight_through
from qemu_tidl.fixed.sums import centred, without_autocast
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Layer
from qemu_tidl.nn.fixed_tensor import REAL, FixedTensor
from qemu_tidl.nn.folding import Source, along_outputs
from qemu_tidl.nn.readback import Readback
from qemu_tidl.nn.snapshot import Snapshot
from qemu_tidl.nn.tape import Call, active_tape
from qemu_tidl.runtime.operations import activate, float_sums, linear, per_channel, run_in_float
from qemu_tidl.runtime.step import Step
from qemu_tidl.targets.base import Kernel, Operand, Parameters, Record, Span, Target

CHECKPOINT_VERSION = 1
RANGE_MOMENTUM = 0.05
UNSET = (1.0, -1.0)
"""A range whose ends are swapped. NaN would spoil averaging and comparing checkpoints."""

_ADJUSTMENTS = ("input_gain", "output_gain", "weight_shift", "bias_shift", "keep")
_NO_SOURCE = Source()


@dataclass
class _Scratch:
    """What a stage keeps between calls, and neither copies nor saves."""

    readback: Readback = field(default_factory=Readback)
    compiled: tuple[Snapshot, Record, Step] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Scratch, ()


class Stage(nn.Module):
    """One layer on the device.

    Buffers, all of which `qt.calibrate` may set:
        range: the lowest and highest real output. Without one, the output covers what the input does.
        clip: the share of a batch's extremes that training moves the range toward.
        input_gain, output_gain: per-channel factors that cancel between neighbouring layers.
        weight_shift, bias_shift: small corrections of the rounding. The user's parameters stay as they are.
        keep: which weights survive pruning.
    """

    range: Tensor | None
    clip: Tensor
    input_gain: Tensor | None
    output_gain: Tensor | None
    weight_shift: Tensor | None
    bias_shift: Tensor | None
    keep: Tensor | None

    def __init__(self, ranged: bool = True, device: Any = None) -> None:
        super().__init__()
        self.register_buffer("range", torch.tensor(UNSET, dtype=torch.float32, device=device) if ranged else None)
        if ranged:
            self.register_buffer("clip", torch.ones((), dtype=torch.float32, device=device))
            self.register_buffer("version", torch.tensor(CHECKPOINT_VERSION, device=device))
        for name in _ADJUSTMENTS:
            self.register_buffer(name, None)
        self.frozen = False
        self.target: Target | None = None
        """The target as it applies to this layer, if that differs from the model's."""
        self._scratch = _Scratch()

    def run(
        self, layer: Layer, inputs: Sequence[FixedTensor], source: Source = _NO_SOURCE, span: Span | None = None
    ) -> list[FixedTensor]:
        tape, first, record = active_tape.get(), inputs[0], None
        values, format = [x.values for x in inputs], REAL
        whole = all(x.whole for x in inputs)
        with without_autocast(first.values.device):
            if tape and tape.in_float:
                layer.output_shapes([x.frame_shape for x in inputs])
                results = run_in_float(layer, self.float_parameters(layer, source, first.values.device), values)
            elif self.training or source.live or not whole:
                results, format = self._train(layer, inputs, source, span)
            else:
                record, step = self._bound(layer, inputs, source, span)
                results, format = step(values), step.kernel.output
        flat = isinstance(layer.op, ops.Dense | ops.Flatten) or getattr(layer.op, "flat", False)
        rank, whole = 2 if flat else first.rank, whole or ops.accumulates(layer.op)
        outputs = [FixedTensor(x, format, first.target, rank, first.contiguous, whole=whole) for x in results]
        if tape:
            tape.add(Call(layer, self, source, span, record), inputs, outputs)
        return outputs

    def _bound(
        self, layer: Layer, inputs: Sequence[FixedTensor], source: Source, span: Span | None
    ) -> tuple[Record, Step]:
        """The layer as the device stores it and as it runs there, kept until anything behind it changes."""
        device, operands = inputs[0].values.device, [x.operand for x in inputs]
        target = self.target or inputs[0].target
        drifts = [operand.format.drift for operand in operands]
        state = [
            layer,
            target,
            operands,
            drifts,
            span,
            torch.is_inference_mode_enabled(),
            *source.state(),
            *self._buffers.values(),
        ]
        wants_gradients = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in state)
        reusable, compiled = device.type == "cpu" and not wants_gradients, self._scratch.compiled
        if reusable and compiled and compiled[0].matches(state):
            return compiled[1:]
        parameters = self.parameters_of(layer, source, device)
        summary, own_span = self._statistics(layer, target, parameters, may_lag=False)
        if own_span and own_span[0] > own_span[1]:
            raise uncalibrated(layer.name)
        record, kernel = self._quantize(layer, target, operands, parameters, summary, span or own_span)
        step = Step(layer, _with_gradients(kernel, parameters, operands), operands)
        self._scratch.compiled = (Snapshot(state), record, step) if reusable else None
        return record, step

    def float_parameters(self, layer: Layer, source: Source, device: torch.device) -> Parameters:
        """The float model's own parameters, folded and pruned."""
        weight, bias, slope = source.folded(layer.op, device)[0]
        return Parameters(weight if weight is None or self.keep is None else weight * self.keep, bias, slope)

    def parameters_of(self, layer: Layer, source: Source, device: torch.device, corrected: bool = True) -> Parameters:
        """The float parameters that get quantized; if not `corrected`, those of the equal float layer."""
        return self._adjusted(layer, source.folded(layer.op, device)[0], corrected)

    def _adjusted(self, layer: Layer, parameters: Parameters, corrected: bool = True) -> Parameters:
        weight, bias, slope = parameters
        if weight is None:
            return parameters
        weight = self._on_inputs(layer, weight)
        if self.output_gain is not None:
            weight = weight * along_outputs(self.output_gain, weight)
            bias = None if bias is None else bias * self.output_gain
        if corrected and self.weight_shift is not None:
            weight = weight + (self.weight_shift if self.keep is None else self.weight_shift * self.keep)
        if corrected and self.bias_shift is not None:
            bias = self.bias_shift if bias is None else bias + self.bias_shift
        return Parameters(weight, bias, slope)

    def _on_inputs(self, layer: Layer, weight: Tensor) -> Tensor:
        """The weight pruned, and with the gains of the layer before it divided out."""
        if self.keep is not None:
            weight = weight * self.keep
        if self.input_gain is None:
            return weight
        groups = layer.op.groups if isinstance(layer.op, ops.Filter) else len(weight) if weight.dim() == 1 else 1
        grouped = weight.reshape(groups, len(weight) // groups, len(self.input_gain) // groups, -1)
        return (grouped / self.input_gain.view(groups, 1, -1, 1)).reshape(weight.shape)

    def _statistics(
        self, layer: Layer, target: Target, parameters: Parameters, may_lag: bool
    ) -> tuple[np.ndarray, Span | None]:
        with torch.no_grad():
            parts = target.summarize(parameters) + ([] if self.range is None else [self.range.float()])
            values = self._scratch.readback(torch.hstack(parts), may_lag) if parts else np.zeros(0)
        if not np.isfinite(values).all():
            raise TidlError(
                f"Layer '{layer.name}' has a NaN or infinite weight, bias, statistic or range. "
                "Load an earlier checkpoint, or lower the learning rate."
            )
        return (values, None) if self.range is None else (values[:-2], (float(values[-2]), float(values[-1])))

    def _quantize(
        self,
        layer: Layer,
        target: Target,
        operands: list[Operand],
        parameters: Parameters,
        summary: np.ndarray,
        span: Span | None,
    ) -> tuple[Record, Kernel]:
        layer.output_shapes([operand.shape for operand in operands])
        if span is None and isinstance(layer.op, ops.Weighted):
            span = operands[0].format.span
        with torch.no_grad(), blame(f"layer '{layer.name}'"):
            record = target.quantize(layer, operands, parameters, summary, span)
            return record, target.kernel(layer, operands, record)

    def _train(
        self, layer: Layer, inputs: Sequence[FixedTensor], source: Source, span: Span | None
    ) -> tuple[tuple[Tensor, ...], Format]:
        device, operands, live = inputs[0].values.device, [x.operand for x in inputs], source.live
        target = self.target or inputs[0].target
        self._scratch.compiled = None
        with torch.set_grad_enabled(torch.is_grad_enabled() and not live):
            if live and self.bias_shift is not None:  # the running mean takes that correction over
                self.bias_shift.zero_()
            folded, factor = source.folded(layer.op, device)
            parameters = self._adjusted(layer, folded)
        summary, own_span = self._statistics(layer, target, parameters, may_lag=True)
        if own_span and own_span[0] > own_span[1]:
            self._take_range_from(layer, inputs, source, parameters)
            summary, own_span = self._statistics(layer, target, parameters, may_lag=False)
        _, kernel = self._quantize(layer, target, operands, parameters, summary, span or own_span)
        tracks = self.training and self.range is not None and not self.frozen

        def observe(levels: Tensor) -> None:
            extremes = torch.stack([levels.amin(), levels.amax()]) - kernel.output.zero_point
            self._track(extremes * kernel.output.true_scale, layer.activation, RANGE_MOMENTUM)

        if live:
            assert factor is not None
            sums = self._live_sums(layer, inputs[0], source, kernel, factor)
            step = Step(layer, kernel, operands, exact=False)
            return (step.finish(sums, observe if tracks else None, gain=1.0),), kernel.output
        step = Step(layer, _with_gradients(kernel, parameters, operands), operands, exact=False)
        return step([x.values for x in inputs], observe if tracks else None), kernel.output

    def _live_sums(self, layer: Layer, x: FixedTensor, source: Source, kernel: Kernel, factor: Tensor) -> Tensor:
        """In output levels, with the weights rounded as the device rounds them and a real BatchNorm behind.

        The BatchNorm's scale is folded in before rounding, and divided out of the weights again afterwards.
        """
        assert isinstance(layer.op, ops.Weighted)
        values, step = centred(x.values, x.format), x.format.true_scale
        own = self._on_inputs(layer, source.own_weight(layer.op, values.device))
        output_gain = 1.0 if self.output_gain is None else self.output_gain
        units = _like(kernel.accumulator_scale, own) * output_gain * factor
        gain = _like(kernel.accumulator_scale * kernel.gain, own) * output_gain
        # A channel whose scale is zero keeps its float weights, so that the scale still gets a gradient.
        silent = units == 0
        rounded = kernel.weight * along_outputs(units.reciprocal().masked_fill_(silent, 0), own)
        rounded.addcmul_(own.detach(), along_outputs(silent * step, own))
        if isinstance(layer.op, ops.Scale):  # normalizing would cancel a per-channel rounding error
            sums = source.unfolded(linear(layer.op, values, own * step, source.bias), gain, kernel.output.zero_point)
            sums = torch.addcmul(sums, values, per_channel((rounded - own.detach() * step) * factor * gain))
        else:
            sums = linear(layer.op, values, straight_through(rounded, own, step), source.bias)
            sums = source.unfolded(sums, gain, kernel.output.zero_point)
        if kernel.slope is None:
            return sums
        slope = source.slope.expand(len(own)) if isinstance(source.slope, Tensor) else None
        return F.prelu(sums, straight_through(kernel.slope.float(), slope))

    @torch.no_grad()
    def _take_range_from(
        self, layer: Layer, inputs: Sequence[FixedTensor], source: Source, parameters: Parameters
    ) -> None:
        """Start an uncalibrated layer off with this batch's range."""
        real = [centred(x.values, x.format) * x.format.true_scale for x in inputs]
        if source.live:
            assert isinstance(layer.op, ops.Weighted)
            own = self._on_inputs(layer, source.own_weight(layer.op, real[0].device))
            gain = 1.0 if self.output_gain is None else self.output_gain
            sums = source.unfolded(linear(layer.op, real[0], own, source.bias), gain, track=False)
        else:
            sums = float_sums(layer, parameters, real)
        self._track(torch.stack(activate(layer, parameters, sums).aminmax()), layer.activation, 1.0)

    def _track(self, extremes: Tensor, activation: Activation, momentum: float) -> None:
        assert self.range is not None
        extremes = across_ranks(extremes.to(self.range)) * self.clip
        if activation.rectifies:
            extremes.clamp_(*activation.bounds)
        self.range.lerp_(extremes, momentum)

    def forget_calibration(self) -> None:
        """The gains stay: they cancel between layers whatever the weights are."""
        if self.range is not None:
            self.range.copy_(self.range.new_tensor(UNSET))
            self.clip.fill_(1)
        self.weight_shift = self.bias_shift = None
        self._scratch = _Scratch()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if self.range is None:
            return
        if prefix + "range" not in state_dict:  # a float checkpoint: other weights need other ranges
            self.forget_calibration()
            return
        version = int(state_dict.get(prefix + "version", CHECKPOINT_VERSION))
        if version > CHECKPOINT_VERSION:
            raise TidlError(f"The checkpoint has format version {version}, from a later release. Upgrade qemu_tidl.")
        for name in _ADJUSTMENTS:
            stored = state_dict.get(prefix + name)
            setattr(self, name, None if stored is None else torch.empty_like(stored, device=self.range.device))
        self._scratch = _Scratch()
        super()._load_from_state_dict(state_dict, prefix, *args)


def uncalibrated(name: str) -> TidlError:
    return TidlError(f"Layer '{name}' has no range yet. Call qt.calibrate(model, batches), or train the model, first.")


def across_ranks(extremes: Tensor) -> Tensor:
    """The widest (low, high) that any process of a distributed run has seen."""
    if dist.is_available() and dist.is_initialized():
        extremes[0].neg_()
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        extremes[0].neg_()
    return extremes


def _like(values: Any, tensor: Tensor) -> Any:
    return torch.from_numpy(values).to(tensor, non_blocking=True) if isinstance(values, np.ndarray) else values


def _with_gradients(kernel: Kernel, parameters: Parameters, operands: Sequence[Operand]) -> Kernel:
    """The same integers, differentiable as if rounding were the identity."""
    weight, bias, slope = parameters
    if weight is None or not torch.is_grad_enabled():
        return kernel
    scale = _like(kernel.accumulator_scale, weight)
    weight_scale = scale * operands[0].format.true_scale
    return replace(
        kernel,
        weight=straight_through(
            kernel.weight, weight, along_outputs(weight_scale, weight) if isinstance(scale, Tensor) else weight_scale
        ),
        bias=None if kernel.bias is None else straight_through(kernel.bias, bias, scale),
        slope=None if kernel.slope is None else straight_through(kernel.slope, slope),
    )
