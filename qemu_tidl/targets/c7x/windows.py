"""The convolutions and pools that TI's compiler takes, and what it does around them."""

from collections.abc import Iterable
from math import prod

from qemu_tidl.graph import ops
from qemu_tidl.graph.window import Pair, Window

SMALL_SOCS = ("am62a", "am67a")
MOST_AVERAGED_PIXELS = 1024

_SQUARES = {(1, 1), (2, 2), (3, 3), (5, 5), (7, 7)}
# Kernels by stride.
_DENSE = {1: _SQUARES | {pair for n in (3, 5, 7) for pair in ((1, n), (n, 1))}, 2: _SQUARES, 3: {(3, 3)}}
_DEPTHWISE = {1: _SQUARES - {(2, 2)} | {(1, 3)}, 2: _SQUARES - {(1, 1), (2, 2)}}
# Kernel and stride.
_POOLS = {((k, k), (s, s)) for k, s in ((1, 1), (1, 2), (2, 2), (3, 1), (3, 2))}
_MAX_POOLS = _POOLS | {(kernel, step) for step in ((1, 2), (2, 1), (1, 3), (3, 1)) for kernel in (step, (1, 1))}
# Kernel, stride and padding. The compiler turns the odd kernels into a convolution.
_DECONVS = {(2, 2, 0), (4, 2, 1), (3, 2, 0), (3, 2, 1), (5, 4, 1)}

Refusal = tuple[str, str, str]
"""Code, problem, fix."""


def refusal(op: ops.Op, shape: ops.Shape, soc: str, bits: int) -> Refusal | None:
    """Why the compiler would leave a layer on the Arm core, given its input's shape."""
    match op:
        case ops.Conv():
            return _conv(op, shape, soc, bits)
        case ops.Deconv(window=window):
            form = window.kernel[0], window.stride[0], window.padding[0]
            is_square = all(a == b for a, b in (window.kernel, window.stride, window.padding))
            if form not in _DECONVS or not is_square or window.dilation != (1, 1):
                fix = "Use at most 7x7 with stride 1 or 2 and no dilation, or an Upsample and a convolution"
                return "deconv-kernel", f"the compiler takes no deconvolution of {window}", fix
            if bits == 16 and soc in SMALL_SOCS:
                problem = f"{soc.upper()} has no 16-bit deconvolution"
                return "deconv-bits", problem, "Keep it at 8 bits, or use an Upsample and a convolution"
        case ops.Pool(window=window):
            known = _MAX_POOLS if op.kind == "max" else _POOLS
            if (window.kernel, window.stride) not in known or window.dilation != (1, 1):
                fix = "Use 2x2 with stride 2, or 3x3 with stride 1 or 2"
                return "pool-kernel", f"the compiler takes no {op.kind} pool of {window}", fix
        case ops.GlobalPool(kind="max"):
            return "pool-kernel", "the compiler takes no global max pool", "Stack 3x3 max pools with stride 2"
        case ops.GlobalPool() if prod(shape[1:]) > MOST_AVERAGED_PIXELS:
            problem = f"it averages a {ops.shape_text(shape[1:])} map, and the limit is {MOST_AVERAGED_PIXELS} pixels"
            return "global-pool-size", problem, "Put a 2x2 pool in front of it"
    return None


def _conv(op: ops.Conv, shape: ops.Shape, soc: str, bits: int) -> Refusal | None:
    window, (stride, across) = op.window, op.window.stride
    columns = max(window.padding[1], window.far_padding[1])
    if stride != across:
        return "conv-stride", f"its strides are {stride} and {across}", "Use one stride for both axes"
    if stride > 1 and window.extent != window.kernel:
        return "conv-stride", "it has both a stride and a dilation", "Use two layers"
    if op.depthwise:
        if window.kernel not in _DEPTHWISE.get(stride, ()):
            fix = "Use 3x3, 5x5 or 7x7 with stride 1 or 2"
            return "depthwise-kernel", f"the compiler takes no depthwise convolution of {window}", fix
        if columns > (most := 64 >> (soc in SMALL_SOCS) + (bits == 16)):
            return "conv-padding", f"it pads by {columns} columns, and the limit is {most}", "Use less dilation"
    elif window.kernel not in _DENSE.get(stride, ()) and not cuts_patches(op, shape):
        fix = "Use at most 7x7 with stride 1 or 2, in several layers if need be"
        return "conv-kernel", f"the compiler takes no convolution of {window}", fix
    if soc in SMALL_SOCS and stride == 3:
        return "conv-stride", f"{soc.upper()} has no convolution with stride 3", "Use stride 1 or 2"
    if soc in SMALL_SOCS and columns > shape[2]:
        problem = f"it pads a map of {shape[2]} columns by {columns}, which {soc.upper()} cannot"
        return "conv-padding", problem, "Use less dilation, or a larger input"
    return None


def cuts_patches(op: ops.Op, shape: ops.Shape) -> bool:
    """Whether it is a patch embedding, which stays a convolution only under `prequantized_model`."""
    if not isinstance(op, ops.Conv) or op.groups > 1 or (side := op.window.stride[0]) < 4:
        return False
    return op.window == Window((side, side), (side, side)) and shape[1] % side == shape[2] % side == 0


def misplaces(op: ops.Conv | ops.Pool, shape: ops.Shape) -> bool:
    """Whether the compiler would, or might, put uneven padding elsewhere than the file does.

    It keeps only the larger side of each axis, and one flag for both axes that centres the windows.
    """
    window = op.window
    if window.is_even:
        return False
    is_centred = window.extra == (1, 1) and max(window.stride) <= 2 and window.dilation == (1, 1)
    return gets_pad(op, shape) or not (is_centred or (isinstance(op, ops.Conv) and max(window.extra) < 0))


def overhangs(window: Window, size: Pair) -> bool:
    """Whether it keeps a last, partial window, and so needs `ceil_mode`."""
    padded = (length + near + far for length, near, far in zip(size, window.padding, window.far_padding, strict=True))
    reach = (
        (n - 1) * step + k for n, step, k in zip(window.output_size(size), window.stride, window.extent, strict=True)
    )
    return any(needed > there for needed, there in zip(reach, padded, strict=True))


def gets_pad(op: ops.Op, shape: ops.Shape) -> bool:
    """Whether the compiler puts a Pad layer in front of it."""
    if not isinstance(op, ops.Conv):
        return False
    window, size = op.window, shape[1:]
    is_padded_point = window.kernel == (1, 1) and any(window.padding + window.far_padding)
    return is_padded_point or any(new > old for new, old in zip(window.output_size(size), size, strict=True))


def unpadded_axes(op: ops.Op) -> Pair:
    """Where borders are virtual, the compiler pads a convolution on the axes marked 1, and crops its output."""
    if not isinstance(op, ops.Conv) or op.window.stride != (1, 1):
        return 0, 0
    sides = zip(op.window.kernel, op.window.padding, op.window.far_padding, strict=True)
    rows, columns = (int(kernel > 1 and near == far == 0) for kernel, near, far in sides)
    return rows, columns


def borders_are_virtual(soc: str, layers: Iterable[tuple[ops.Op, ops.Shape, int]]) -> bool:
    """Whether tensors are stored without their padding. `layers` gives each op, its input's shape and its width."""

    def needs_borders(op: ops.Op, shape: ops.Shape, bits: int) -> bool:
        if isinstance(op, ops.Conv):
            return op.window.stride[0] > 2 or (not op.depthwise and op.window.padding[1] > shape[2])
        return isinstance(op, ops.Deconv) and bits == 16

    return soc in SMALL_SOCS or (soc != "tda4vm" and not any(needs_borders(*layer) for layer in layers))
