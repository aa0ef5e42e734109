"""What the C7x runs. The compiler would put anything else on the Arm core, in float."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Graph, Layer
from qemu_tidl.targets.base import HOST_FIX, Finding, Network, unlisted
from qemu_tidl.targets.c7x import shift_path, tables, windows
from qemu_tidl.targets.c7x.device import Device
from qemu_tidl.targets.c7x.record import C7xRecord, values_of
from qemu_tidl.targets.c7x.roles import kind_of

_Breach = tuple[Literal["error", "warning"], str, str, str]
"""Severity, code, problem, fix."""

LISTED = (
    ops.Input, ops.Conv, ops.Deconv, ops.Dense, ops.Scale, ops.Pool, ops.GlobalPool, ops.Eltwise, ops.Concat, ops.Slice,
    ops.Crop, ops.Resize, ops.Flatten, ops.ArgMax, ops.Pointwise, ops.Reshape, ops.Transpose, ops.Part, ops.Pad,
    ops.MatrixProduct, ops.AxisSoftmax, ops.LayerNorm,
)  # fmt: skip
GROUPED_DECONV_FROM = "11_02_00_00"
FIRST_FIRMWARE = {
    "silu": "11_00_07_00", **dict.fromkeys(("hardswish", "mish", "log"), "10_00_04_00"),
    **dict.fromkeys(("neg", "cos", "atan"), "10_01_06_00"),
}  # fmt: skip
"""That has a function as one table layer."""

MOST_JOINED = 24
"""The inputs that a compiled layer has room for."""


def supports(target: Device, op: ops.Op, shape: ops.Shape) -> bool:
    """Whether the compiler takes it, keeps it as it is, and computes it right."""
    if windows.refusal(op, shape, target.soc, 8) or _mishandled(target, op, shape):
        return False
    match op:
        case ops.Conv(window=window):
            is_scale = op.depthwise and window.kernel == (1, 1)  # which would leave the multiplier path
            # The compiler was seen to take a 2x2 kernel only unpadded, or padded on the far side with stride 1.
            is_unseen = window.kernel == (2, 2) and (any(window.padding) or window.extra[0] + window.stride[0] > 2)
            # Uneven padding was seen to be right only as ONNX's SAME_UPPER has it.
            return not (is_scale or is_unseen) and (window.is_even or window.extra == (1, 1))
        case ops.Dense():
            return op.weight_shape != (1, 1)  # as a convolution it would be a depthwise one
        case ops.Pool(window=window):
            return (window.kernel, window.stride) != ((1, 1), (1, 1))
        case ops.GlobalPool():
            return shape[1:] != (1, 1)
        case ops.Pointwise():  # where some layers have 16 bits, this one may come to have them too
            return not any(_table_fault(target, op, bits) for bits in {target.bits, *[16] * bool(target.layers_16bit)})
        case ops.Transpose(order=order):
            # It has six axes, the batch included, and cannot move the last one into the first two.
            return len(order) <= 4 or (len(order) == 5 and order[0] != 4 and target.firmware >= "10_01_04_00")
    return True


def violations(target: Device, graph: Graph) -> list[Finding]:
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


def _layer(target: Device, layer: Layer, graph: Graph, bits: int) -> Iterator[_Breach]:
    op, shape = layer.op, graph.shapes[(layer.inputs or layer.outputs)[0]]
    if refusal := windows.refusal(op, shape, target.soc, bits) or _mishandled(target, op, shape):
        yield "error", *refusal
        return
    match op:
        case ops.Unsupported():
            yield "error", "unsupported", op.problem, op.fix
        case _ if cause := unlisted(op, LISTED):
            yield "error", "not-emulated", cause, HOST_FIX
        case ops.Pointwise() if problem := _table_fault(target, op, bits):
            yield "error", "table-fault", problem, "Use another activation"
        case ops.Input() if bits > target.bits:
            problem = "layers_16bit needs it at 16 bits, and the compiler keeps an input at the network's width"
            yield "error", "input-bits", problem, "Name only layers behind the first convolution, or use bits=16"
        case ops.ArgMax() if shape[0] > 1 << bits:
            yield "error", "argmax-channels", f"its {shape[0]} indices do not fit {bits} bits", HOST_FIX
        case ops.Resize(factor=factor) if factor.bit_count() != 1:
            yield "error", "resize-factor", f"it resizes by {factor}", "Use a power of two"


def _table_fault(target: Device, op: ops.Pointwise, bits: int) -> str | None:
    if target.firmware < (first := FIRST_FIRMWARE.get(op.name, "")):
        return f"firmware before {first} has no {op.name}"
    if (op.name, bits, target.soc) == ("sigmoid", 8, "am62a"):
        return "AM62A's sigmoid is up to five levels off, and under scale type 4 it saturates nearly everywhere"
    return tables.fault(op, target.soc, bits, target.paths.can_multiply(kind_of(op), bits))


def _mishandled(target: Device, op: ops.Op, shape: ops.Shape) -> windows.Refusal | None:
    """What the compiler takes, but turns into something else."""
    if isinstance(op, ops.Conv | ops.Pool) and windows.misplaces(op, shape):
        return "uneven-padding", "the compiler would misplace its uneven padding", "Pad both sides alike"
    if windows.cuts_patches(op, shape) and target.scale_type == 4 and not target.options.prequantized:
        problem = "with 16-bit layers under scale type 4, the compiler takes a patch embedding apart"
        return "conv-kernel", problem, "Use 8 bits throughout, or scale_type=0"
    if isinstance(op, ops.Deconv):
        if op.window.kernel[0] % 2:
            return (
                "deconv-kernel",
                f"the compiler rewrites a deconvolution of {op.window}",
                "Use 2x2 or 4x4 with stride 2",
            )
        if op.groups > 1 and not (op.depthwise and target.firmware >= GROUPED_DECONV_FROM):
            return "deconv-groups", "the compiler misplaces the weights of its groups", "Use groups=1"
    if (
        isinstance(op, ops.Pool)
        and op.kind == "average"
        and (shift_path.counted_areas(op.window, shape[1:]) != op.window.areas(shape[1:])).any()
    ):
        problem = (
            "the device's average would leave out the padding below and to the right, which the float model counts"
        )
        return "pool-padding", problem, "Drop ceil_mode or the padding"
    if isinstance(op, ops.Pool) and op.window.rounding == "ceil":
        sizes = {replace(op.window, rounding=rounding).output_size(shape[1:]) for rounding in ("ceil", "caffe")}
        if len(sizes) > 1 and windows.overhangs(op.window, shape[1:]):
            problem = "with ceil_mode one of its windows starts in the padding, where ONNX and torch disagree"
            return "pool-kernel", problem, "Drop ceil_mode or the padding"
    return None


def hazards(network: Network) -> list[Finding]:
    return [
        Finding(severity, layer.name, code, problem, fix)
        for layer, record in zip(network.graph.layers, network.records, strict=True)
        for severity, code, problem, fix in _hazards(network, layer, record)
    ]


def _hazards(network: Network, layer: Layer, record: C7xRecord) -> Iterator[_Breach]:
    formula, formats = record.formula, [network.formats[data_id] for data_id in layer.inputs]
    if record.caveat:
        yield "warning", *record.caveat
    if not record.multiplies and layer.op.accumulates and any(format.zero_point for format in formats):
        problem = "its input has a zero point, which a Concat took over from its own inputs and this layer cannot read"
        yield "error", "zero-point", problem, "Put a convolution between them, or use scale_type=1"
    if layer.activation is Activation.RELU6 and formula.output.span[1] > 8.1:
        problem = f"its input is so coarse that its ReLU6 cuts off at {formula.output.span[1]:.3g}"
        yield "warning", "relu6-bound", problem, "Scale its input down, or use a ReLU"
    elif layer.activation is Activation.RELU6 and formula.output.span[1] > 6.1:
        problem = f"its ReLU6 cuts off at {formula.output.span[1]:.3g}, since its scale is a power of two"
        yield "warning", "relu6-bound", problem, "Export it again with qt.export, or use scale_type=0"
    if "bias_scale" in record.stored and record.declared.bias is not None:
        bits = max(formula.output.bits, formats[0].bits)
        most = shift_path.bias_unit(bits, formats[0].signed) << bits - 1
        wanted = float(np.abs(values_of(record.declared.bias)).max()) * formula.accumulator_scale * formula.output.drift
        if (lost := (wanted - most) * formula.gain) > 1 and wanted > 1.02 * most:
            problem = (
                f"its bias is {wanted / most:.3g} times what the device can add, an error of up to {lost:.0f} levels"
            )
            # Only a convolution's weights give way to its bias, and only where the scales are not kept.
            fix = (
                "Calibrate again, which makes it a convolution"
                if isinstance(layer.op, ops.Scale)
                else "Use scale_type=0, or fine-tune after qt.freeze"
            )
            yield "warning", "bias-saturates", problem, fix
