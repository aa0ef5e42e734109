"""ONNX's convolutions and pools as torch modules."""

from dataclasses import replace
from operator import itemgetter

import numpy as np
from torch import nn

from qemu_tidl.frontends.from_onnx.modules import FunctionModule, with_weights
from qemu_tidl.graph.onnx_node import OnnxNode, UnknownForm
from qemu_tidl.graph.onnx_windows import SAME, as_pair, filter_of, pads_of, window_of
from qemu_tidl.graph.window import Pair, Window


def conv(node: OnnxNode) -> nn.Module:
    size, weight, groups = node.map_size(), filter_of(node), node.attribute("group", 1)
    if node.shape[1] != weight.shape[1] * groups or len(weight) % groups:
        raise node.invalid(f"its weights take {weight.shape[1]} channels in each of {groups} groups")
    window = window_of(node, weight.shape[2:])
    before, after = pads_of(node, window, size)
    padding = before if before == after else (0, 0)
    layer = nn.Conv2d(
        node.shape[1], len(weight), window.kernel, window.stride, padding, window.dilation, groups, device="meta"
    )
    with_weights(node, layer, weight, node.constant(2), len(weight))
    return layer if before == after else nn.Sequential(nn.ZeroPad2d((before[1], after[1], before[0], after[0])), layer)


def conv_transpose(node: OnnxNode) -> nn.Module:
    size, weight, groups = node.map_size(), filter_of(node), node.attribute("group", 1)
    if node.shape[1] != len(weight) or len(weight) % groups:
        raise node.invalid(f"its weights take {len(weight)} channels in {groups} groups")
    window, mode = window_of(node, weight.shape[2:]), node.attribute("auto_pad", "NOTSET")
    full = np.subtract(size, 1) * window.stride + window.extent
    longest = full + node.attribute("output_padding", (0, 0))
    pads = node.attribute("pads", (0, 0, 0, 0))
    before, wanted = np.array(pads[:2]), longest - pads[:2] - pads[2:]
    if (given := node.attribute("output_shape")) or mode in SAME:
        wanted = np.array(given[-2:]) if given else np.multiply(size, window.stride)
        total = np.maximum(longest - wanted, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    missing = wanted - (full - 2 * before)
    if (missing >= np.maximum(window.stride, window.dilation)).any() or (full <= 2 * before).any():
        raise UnknownForm(f"with an output of {wanted.tolist()}")
    outputs = weight.shape[1] * groups
    geometry = (window.kernel, window.stride, as_pair(before), as_pair(np.maximum(missing, 0)))
    layer = nn.ConvTranspose2d(len(weight), outputs, *geometry, groups, dilation=window.dilation, device="meta")
    with_weights(node, layer, weight, node.constant(2), outputs)
    rows, columns = as_pair(wanted)
    node.shapes = [(node.shape[0], outputs, rows, columns)]
    return (
        layer
        if (missing >= 0).all()
        else nn.Sequential(layer, FunctionModule(itemgetter((..., slice(rows), slice(columns)))))
    )


def max_pool(node: OnnxNode) -> nn.Module:
    node.attribute("storage_order")  # it only orders the indices, and a node that returns those is not converted
    window, _ = _pool_window(node)
    return nn.MaxPool2d(window.kernel, window.stride, window.padding, window.dilation, False, window.rounding == "ceil")


def average_pool(node: OnnxNode) -> nn.Module:
    window, after = _pool_window(node)
    counts_padding = bool(node.attribute("count_include_pad", 0))
    if window.dilation != (1, 1):
        raise UnknownForm(f"with dilations = {list(window.dilation)}")
    if counts_padding and after != window.padding and (_shortfall(node, window, after) != 1).any():
        raise UnknownForm("that counts uneven padding")
    if window.padding == (0, 0) == after and window.rounding == "floor" and (border := _zero_border(node)):
        pad = node.operands[0].producer
        if pad and all(2 * width <= side for width, side in zip(border, window.kernel, strict=True)):
            node.inputs[0], window, counts_padding = pad.inputs[0], replace(window, padding=border), True
    return _average(window, counts_padding)


def corrected_average(node: OnnxNode) -> nn.Module | None:
    """A Mul that turns the average before it into one with `ceil_mode`, which opset 9 lacks."""
    pool, factor = node.operands[0].producer, node.operands[1].constant
    if not pool or pool.kind != "AveragePool" or factor is None or not pool.attribute("count_include_pad"):
        return None
    try:
        window, after = _pool_window(pool)
    except UnknownForm:
        return None
    shortfall = _shortfall(pool, window, after)
    is_correction = factor.shape == shortfall.shape and (shortfall != 1).any() and np.allclose(factor, shortfall, 1e-6)
    if window.dilation != (1, 1) or not is_correction:
        return None
    node.name, node.inputs = pool.name, pool.inputs
    return _average(window, True)


def _average(window: Window, counts_padding: bool) -> nn.Module:
    return nn.AvgPool2d(window.kernel, window.stride, window.padding, window.rounding == "ceil", counts_padding)


def _shortfall(node: OnnxNode, window: Window, after: Pair) -> np.ndarray:
    """ONNX's divisor over torch's at each output position, when both count the padding."""
    size = node.map_size()
    lengths = [
        np.minimum(size[axis] + window.padding[axis] + after[axis] - starts, window.kernel[axis])
        for axis, count in enumerate(window.output_size(size))
        for starts in [np.arange(count) * window.stride[axis]]
    ]
    return np.outer(*lengths) / window.areas(size)


def _zero_border(node: OnnxNode) -> Pair | None:
    """What a Pad in front adds evenly to the map. Older exporters write a padded average so."""
    pad = node.operands[0].producer
    if not pad or pad.kind != "Pad" or pad.attribute("mode", "constant") != "constant":
        return None
    pads = pad.setting("pads", 1)
    is_even = len(pads) == 8 and pads[:4] == pads[4:] and pads[:2] == [0, 0] and min(pads) >= 0
    return as_pair(pads[2:4]) if is_even and pad.constant(3) is None and not np.any(pad.setting("value", 2)) else None


def _pool_window(node: OnnxNode) -> tuple[Window, Pair]:
    """The window of torch's that visits the same places, and ONNX's padding at the far edges."""
    size = node.map_size()
    window = window_of(node, node.attribute("kernel_shape"))
    before, after = pads_of(node, window, size)
    rounds_up = node.attribute("ceil_mode", 0) and node.attribute("auto_pad", "NOTSET") == "NOTSET"
    travel = np.add(size, before) + after - window.extent
    counts = (-(-travel // window.stride) if rounds_up else travel // window.stride) + 1
    if rounds_up:  # ONNX's shape rule keeps a window that starts in the padding before opset 22; no runtime does
        counts -= (counts - 1) * window.stride >= np.add(size, before)
    node.shapes = [(*node.shape[:2], *as_pair(counts))]
    if (2 * np.array(before) <= window.kernel).all():
        for rounding in ("floor", "ceil"):
            candidate = replace(window, padding=before, rounding=rounding)
            fits = rounding == "ceil" or (np.add(size, before) + before >= window.extent).all()
            if fits and candidate.output_size(size) == as_pair(counts):
                return candidate, after
    raise UnknownForm(f"with pads = {[*before, *after]}")
