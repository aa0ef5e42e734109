"""What the C7x runs. The compiler would put anything else on the Arm core, in float."""

from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING, Literal

import numpy as np

from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Graph, Layer
from qemu_tidl.targets.base import Evidence, Finding, Network
from qemu_tidl.targets.c7x import shift_path
from qemu_tidl.targets.c7x.record import C7xRecord

if TYPE_CHECKING:
    from qemu_tidl.targets.c7x.target import C7x

_Breach = tuple[Literal["error", "warning"], str, str, str]
"""Severity, code, problem, fix."""

_CUT = "Leave it on the host, with qt.prepare(..., host=[...]) or cut_after=[...]"
_SMALL_SOCS = ("am62a", "am67a")
_DEPTHWISE = {(3, 3): (1, 2), (5, 5): (1, 2), (7, 7): (1, 2), (1, 3): (1,)}
_GROUPED_DECONV_FROM = "11_02_00_00"


def violations(target: "C7x", graph: Graph) -> list[Finding]:
    findings = [
        Finding(severity, layer.name, code, problem, fix)
        for layer, role in zip(graph.layers, target.roles(graph), strict=True)
        for severity, code, problem, fix in _layer(target, layer, graph, role.bits)
    ]
    known = {name for layer in graph.layers for name in (layer.name, *layer.sources)}
    for name in target.layers_16bit:
        if name not in known:
            fix = "Use the names that qt.analyze or `qemu-tidl inspect` shows"
            findings.append(
                Finding("error", name, "unknown-layer", "layers_16bit names it, but no layer has that name", fix)
            )
    return findings


def deconv_fits(op: ops.Deconv) -> bool:
    """A 3x3 kernel is left out: the compiler rewrites it in a way whose integers are not known."""
    return op.window.kernel in ((2, 2), (4, 4)) and (op.window.stride, op.window.dilation) == ((2, 2), (1, 1))


def _layer(target: "C7x", layer: Layer, graph: Graph, bits: int) -> Iterator[_Breach]:
    inputs = graph.input_shapes(layer)
    match layer.op:
        case ops.Unsupported() as op:
            yield "error", "unsupported", op.problem, op.fix
        case ops.Softmax() | ops.Detection():
            yield "error", "not-established", f"the integers of the device's {layer.op} are not known", _CUT
        case ops.Eltwise(kind="max"):
            yield "error", "not-established", "the integers of the device's element-wise maximum are not known", _CUT
        case ops.ArgMax():
            yield (
                "warning",
                "not-established",
                "which of several equal values the device's ArgMax picks is not known",
                _CUT,
            )
        case ops.Conv() as op:
            yield from _conv(target, op)
        case ops.Deconv() as op:
            yield from _deconv(target, op, bits)
        case ops.Pool() as op:
            yield from _pool(op, inputs[0])
        case ops.GlobalPool(kind="average") if prod(inputs[0][1:]) > 1024:
            problem = f"it averages a {ops.shape_text(inputs[0][1:])} map, and the limit is 1024 pixels"
            yield "error", "global-pool-size", problem, "Put a 2x2 pool in front of it"
        case ops.Resize(factor=factor) if factor.bit_count() != 1:
            yield "error", "resize-factor", f"it resizes by {factor}", "Use a power of two"
        case ops.Resize(mode="bilinear", factor=factor) if factor > 4:
            problem = f"the integers of a bilinear resize by {factor} are not known"
            yield "error", "resize-factor", problem, "Stack resizes by 2 or 4"


def _conv(target: "C7x", op: ops.Conv) -> Iterator[_Breach]:
    kernel, (stride, across) = op.window.kernel, op.window.stride
    if stride != across:
        yield "error", "conv-stride", f"its strides are {stride} and {across}", "Use one stride for both axes"
    elif op.depthwise and op.groups > 1:
        if stride not in _DEPTHWISE.get(kernel, ()):
            fix = "Use 3x3, 5x5 or 7x7 with stride 1 or 2, or 1x3 with stride 1"
            yield "error", "depthwise-kernel", f"it is depthwise with a window of {op.window}", fix
    elif (stride == 2 and max(kernel) > 7) or (stride == 4 and kernel != (11, 11)):
        fix = "Use at most 7x7 with stride 2 and 11x11 with stride 4, or two layers"
        yield "error", "conv-stride", f"its window is {op.window}", fix
    elif stride == 3 and kernel == (3, 3) and target.soc in _SMALL_SOCS:
        yield "error", "conv-stride", f"{target.soc.upper()} has no 3x3 convolution with stride 3", "Use stride 1 or 2"


def _deconv(target: "C7x", op: ops.Deconv, bits: int) -> Iterator[_Breach]:
    if not deconv_fits(op):
        yield "error", "deconv-kernel", f"its window is {op.window}", "Use 2x2 or 4x4 with stride 2 and no dilation"
    if op.groups > 1 and target.firmware < _GROUPED_DECONV_FROM:
        problem = f"it needs a grouped deconvolution, which firmware {target.firmware} lacks"
        yield (
            "error",
            "deconv-groups",
            problem,
            "Use a 2x2 or 4x4 kernel with groups=1, or an Upsample and a convolution",
        )
    if bits == 16 and target.soc in _SMALL_SOCS:
        problem = f"{target.soc.upper()} has no 16-bit deconvolution"
        yield "error", "deconv-bits", problem, "Keep it at 8 bits, or use an Upsample and a convolution"


def _pool(op: ops.Pool, shape: ops.Shape) -> Iterator[_Breach]:
    window = op.window
    if max(window.kernel) > 3 or max(window.stride) > 2 or (window.kernel, window.stride) == ((2, 2), (1, 1)):
        problem = f"its window is {window}; TI validates up to 3x3 with stride 1 or 2, except 2x2 with stride 1"
        yield "warning", "pool-kernel", problem, "Stack smaller pools to be safe"
    if op.kind == "average" and (shift_path.counted_areas(window, shape[1:]) != window.areas(shape[1:])).any():
        problem = "the device's average leaves out the padding below and to the right, which the float model counts"
        yield "warning", "pool-padding", problem, "Fine-tune, or pool without padding"


def hazards(network: Network) -> list[Finding]:
    return [
        Finding(severity, layer.name, code, problem, fix)
        for layer, record in zip(network.graph.layers, network.records, strict=True)
        for severity, code, problem, fix in _hazards(network, layer, record)
    ]


def _hazards(network: Network, layer: Layer, record: C7xRecord) -> Iterator[_Breach]:
    kernel, formats = record.kernel, [network.formats[data_id] for data_id in layer.inputs]
    if kernel.evidence is Evidence.GUESS and ops.accumulates(layer.op):
        problem = "it changes width on the multiplier path, where the device's integers are not known"
        yield "warning", "mixed-precision", problem, "Use scale_type=1, or one width for all layers"
    if not record.multiplies and ops.accumulates(layer.op) and any(format.zero_point for format in formats):
        problem = "its input has a zero point, which a Concat took over from its own inputs and this layer cannot read"
        yield "error", "zero-point", problem, "Put a convolution between them, or use scale_type=1"
    if layer.activation is Activation.RELU6 and kernel.output.span[1] > 8.1:
        problem = f"its input is so coarse that its ReLU6 cuts off at {kernel.output.span[1]:.3g}"
        yield "warning", "relu6-bound", problem, "Scale its input down, or use a ReLU"
    elif layer.activation is Activation.RELU6 and kernel.output.span[1] > 6.1:
        problem = "its ReLU6 cuts off at 8, since an add, a concat or an output reads it and scales are powers of two"
        yield "warning", "relu6-bound", problem, "Fine-tune, so that the model learns that bound, or use scale_type=0"
    if "bias_scale" in record.stored and kernel.bias is not None:
        bits = max(kernel.output.bits, formats[0].bits)
        most = shift_path.bias_unit(bits, formats[0].signed) << bits - 1
        wanted = float(np.abs(record.given.bias).max()) * kernel.accumulator_scale * kernel.output.drift
        if (lost := (wanted - most) * kernel.gain) > 1 and wanted > 1.02 * most:
            problem = (
                f"its bias is {wanted / most:.3g} times what the device can add, an error of up to {lost:.0f} levels"
            )
            # Only a convolution's weights give way to its bias, and only where the scales are not kept.
            other_type = "" if isinstance(layer.op, ops.Scale) else ", or use scale_type=0"
            yield "warning", "bias-saturates", problem, f"Fine-tune after qt.freeze{other_type}"
