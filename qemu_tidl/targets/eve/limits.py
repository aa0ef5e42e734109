"""What EVE and the DSP can run. A limit that TI's manual states but other evidence exceeds is a warning."""

from collections.abc import Iterable, Iterator
from math import prod
from typing import Literal

from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph, Layer
from qemu_tidl.targets.base import HOST_FIX, Finding, unlisted
from qemu_tidl.targets.eve.layout import MAX_LAYERS, MAX_TENSORS_PER_LAYER
from qemu_tidl.targets.eve.legalize import can_widen, narrow_groups

Breach = tuple[Literal["error", "warning"], str, str, str]
"""Severity, code, problem, fix."""

_LISTED = (
    ops.Input, ops.Conv, ops.Deconv, ops.Dense, ops.Scale, ops.Pool, ops.GlobalPool, ops.Eltwise, ops.Concat, ops.Slice,
    ops.Crop, ops.Flatten, ops.Softmax, ops.ArgMax, ops.Detection,
)  # fmt: skip
MOST_GROUPS = 1024
_BORDER = 4
_CENTRE_SIZE = 2

ABSENT = {
    "sigmoid", "hardsigmoid", "tanh", "silu", "hardswish", "gelu", "mish", "elu", "selu", "softplus", "exp", "log",
    "sqrt", "erf", "pow", "div", "logsoftmax", "groupnorm", "layernorm", "instancenorm", "groupnormalization",
    "layernormalization", "instancenormalization", "lrn", "bmm", "gridsample", "topk", "broadcast",
}  # fmt: skip
"""torch's functions and ONNX's operators that none of TIDL 1.x's layers can compute."""


def absence(op: ops.Op) -> str | None:
    if isinstance(op, ops.Eltwise) and (op.broadcasts or op.kind == "min"):
        return f"qemu_tidl has no {op}{' that broadcasts' * op.broadcasts} for this device"
    return unlisted(op, _LISTED)


def located(name: str, breaches: Iterable[Breach]) -> list[Finding]:
    return [Finding(severity, name, code, problem, fix) for severity, code, problem, fix in breaches]


def violations(graph: Graph) -> list[Finding]:
    findings = [
        found for layer in graph.layers for found in located(layer.name, _layer(layer, graph.input_shapes(layer)))
    ]
    for layer, group in narrow_groups(graph):
        if not can_widen(graph, group):
            problem = "its input has one channel, the device needs two, and other readers forbid adding one"
            findings.append(Finding("error", layer.name, "one-channel", problem, "Give that tensor two channels"))
    return findings + located("network", _network(graph))


def _network(graph: Graph) -> Iterator[Breach]:
    counts = {
        "layers": (len(graph.layers) + len(graph.outputs), MAX_LAYERS),
        "tensors": (len(graph.shapes), MAX_LAYERS),
        "inputs": (len(graph.inputs), MAX_TENSORS_PER_LAYER),
        "outputs": (len(graph.outputs), MAX_TENSORS_PER_LAYER),
    }
    for what, (count, limit) in counts.items():
        if count > limit:
            yield (
                "error",
                "network-size",
                f"it has {count} {what}, and the limit is {limit}",
                "Make the model shallower, or split it in two with cut_after=[...]",
            )


def _layer(layer: Layer, inputs: tuple[ops.Shape, ...]) -> Iterator[Breach]:
    op = layer.op
    if (count := max(len(layer.inputs), len(layer.outputs))) > MAX_TENSORS_PER_LAYER:
        problem = f"it joins or makes {count} tensors, and the limit is {MAX_TENSORS_PER_LAYER}"
        yield "error", "fan-in", problem, "Do it in two steps"
    if isinstance(op, ops.Filter | ops.Pool) and max(op.window.padding) > _BORDER:
        problem = f"its padding {op.window.padding} is wider than the buffers' border of {_BORDER}"
        yield "error", "padding", problem, "Use less padding, a smaller kernel or less dilation"
    match op:
        case ops.Unsupported():
            yield "error", "unsupported", op.problem, op.fix
        case ops.Resize():
            problem = f"the device has no {op.mode} resize by {op.factor}"
            yield "error", "unsupported", problem, "Use nearest upsampling by 2, 4 or 8, or a stride-2 ConvTranspose2d"
        case _ if cause := absence(op):
            yield "error", "unsupported", cause, HOST_FIX
        case ops.Conv():
            yield from _conv(op)
        case ops.Deconv():
            yield from _deconv(op)
        case ops.Pool():
            yield from _pool(op)
        case ops.GlobalPool():
            yield from _global_pool(inputs[0])
        case ops.Dense():
            yield from _dense(op, inputs[0])
        case ops.Softmax() if inputs[0][:2] != (1, 1):
            problem = f"SoftMax got a {ops.shape_text(inputs[0])} map, and the device's needs a flat input"
            yield "error", "softmax-shape", problem, f"Use argmax, which it does not change. Or: {HOST_FIX.lower()}"
        case ops.ArgMax() if inputs[0][0] > 15:
            yield "error", "argmax-channels", f"ArgMax over {inputs[0][0]} channels; EVE allows 15, the DSP 6", HOST_FIX
        case ops.ArgMax() if inputs[0][0] > 6:
            problem = f"ArgMax over {inputs[0][0]} channels runs on EVE, but the DSP allows 6"
            yield "warning", "argmax-channels", problem, "Keep this layer in an EVE group"
        case ops.Concat() if op.axis != 0 and (op.axis != 2 or inputs[0][:2] != (1, 1)):
            yield "error", "concat-axis", "it joins along height or width", "Join channels or flat tensors"
        case ops.Detection() if not op.share_location:
            yield "error", "detection", "it has locations per class", "Train with shared locations"
        case ops.Detection() if op.code_type != _CENTRE_SIZE:
            problem = f"its codeType is {op.code_type}, and TI only tested centre and size"
            yield "warning", "detection", problem, "Train with CENTER_SIZE coding to be safe"


def _conv(op: ops.Conv) -> Iterator[Breach]:
    window, channels = op.window, max(op.in_channels, op.out_channels)
    if max(window.extent) > 9:
        problem = f"its kernel covers {ops.shape_text(window.extent)} pixels, and the limit is 9x9"
        yield "error", "conv-kernel", problem, "Stack smaller kernels, or use less dilation"
    elif max(window.kernel) > 7:
        problem = f"its kernel is {ops.shape_text(window.kernel)}; TI's manual allows 7x7 and its TVM rules 9x9"
        yield "warning", "conv-kernel", problem, "Stack smaller kernels to be safe"
    if max(window.stride) > 2:
        yield (
            "error",
            "conv-stride",
            f"its stride is {window.stride}, and the device has 1 and 2",
            "Split the stride over two layers",
        )
    if not set(window.dilation) <= {1, 2, 4}:
        yield (
            "error",
            "conv-dilation",
            f"its dilation is {window.dilation}, and the device has 1, 2 and 4",
            "Use the nearest of those, and fine-tune",
        )
    if channels > 2048 or op.groups > MOST_GROUPS:
        problem = f"it has {channels} channels in {op.groups} groups, and the limits are 2048 and {MOST_GROUPS}"
        yield "error", "conv-channels", problem, "Narrow the layer, or split it and concatenate"
    elif channels > 1280:
        problem = f"it has {channels} channels; TI's manual allows 1024, its own files have 1280, its TVM rules 2048"
        yield "warning", "conv-channels", problem, "Narrow the layer to be safe"


def _deconv(op: ops.Deconv) -> Iterator[Breach]:
    window = op.window
    if not op.depthwise:
        problem = "a Deconv2D needs as many groups as input and output channels"
        yield "error", "deconv-groups", problem, "Make it depthwise, or use stride 2 without dilation"
    if window.stride != (2, 2):
        yield "error", "deconv-stride", f"its stride is {window.stride}, and a Deconv2D has 2", "Stack stride-2 layers"
    if window.kernel[0] != window.kernel[1] or window.dilation != (1, 1):
        yield "error", "deconv-kernel", f"its window is {window}", "Use a square kernel without dilation"
    elif (window.kernel, window.padding) != ((4, 4), (1, 1)):
        problem = f"its window is {window}, and TI's files only show 4x4 with pad 1"
        yield "warning", "deconv-kernel", problem, "Use that form to be safe"


def _pool(op: ops.Pool) -> Iterator[Breach]:
    window = op.window
    if max(window.kernel) > 9:
        problem = f"its window is {ops.shape_text(window.kernel)}, and the limit is 9x9"
        yield "error", "pool-kernel", problem, "Stack smaller pools, or pool globally"
    if max(window.stride) > 4:
        yield "error", "pool-stride", f"its stride is {window.stride}", "Use 1, 2 or 4, or stack pools"
    elif 3 in window.stride:
        yield "warning", "pool-stride", f"its stride is {window.stride}, which TI's manual omits", "Use 1, 2 or 4"


def _global_pool(shape: ops.Shape) -> Iterator[Breach]:
    if prod(shape[1:]) > 4096:
        problem = f"it pools a {ops.shape_text(shape[1:])} map, and the limit is 4096 pixels"
        yield "error", "global-pool-size", problem, "Put a 2x2 pool in front of it"
    elif max(shape[1:]) > 64:
        problem = f"it pools a {ops.shape_text(shape[1:])} map; TI's manual allows 64x64, its TVM rules 4096 pixels"
        yield "warning", "global-pool-size", problem, "Put a 2x2 pool in front of it to be safe"


def _dense(op: ops.Dense, shape: ops.Shape) -> Iterator[Breach]:
    size = f"it has {op.in_features} inputs and {op.out_features} outputs"
    if (1, 1) not in (shape[:2], shape[1:]):  # TI's own suite runs one on C x 1 x 1
        yield "error", "dense-shape", f"it got a {ops.shape_text(shape)} map", "Flatten its input"
    if op.in_features > 65536 or op.out_features > 16384 or prod(op.weight_shape) > 2**26:
        yield "error", "dense-size", f"{size}; the limits are 65536, 16384 and 2^26 weights", "Pool before it"
    elif max(op.weight_shape) > 4096:
        yield "warning", "dense-size", f"{size}; TI's manual allows 4096, its TVM rules more", "Pool first to be safe"
    if op.in_features % 8:
        problem = f"its {op.in_features} inputs run on EVE, but the DSP needs a multiple of 8"
        yield "warning", "dense-multiple", problem, "Keep it in an EVE group, or round the layer before it up"
