"""The geometry of an ONNX convolution or pool."""

from typing import Any

import numpy as np

from qemu_tidl.graph.onnx_node import OnnxNode
from qemu_tidl.graph.window import Pair, Window

SAME = ("SAME_UPPER", "SAME_LOWER")


def filter_of(node: OnnxNode) -> np.ndarray:
    weight = node.constant(1)
    if weight is None or weight.ndim != 4 or not weight.size or node.attribute("group", 1) < 1:
        raise node.invalid("it needs weights with four axes, and at least one group")
    if tuple(node.attribute("kernel_shape", weight.shape[2:])) != weight.shape[2:]:
        raise node.invalid("its kernel_shape is not that of its weights")
    return weight


def window_of(node: OnnxNode, kernel: Any) -> Window:
    node.require("auto_pad", "NOTSET", "VALID", *SAME)
    if min(node.attribute("pads", [0])) < 0:
        raise node.invalid("its pads are negative")
    if node.attribute("auto_pad", "NOTSET") != "NOTSET" and any(node.attribute("pads", [])):
        raise node.invalid("it has both auto_pad and pads")
    stride, dilation = (as_pair(node.attribute(name, (1, 1))) for name in ("strides", "dilations"))
    return Window(as_pair(kernel), stride, dilation=dilation)


def pads_of(node: OnnxNode, window: Window, size: Pair) -> tuple[Pair, Pair]:
    """Top and left, then bottom and right."""
    mode, pads = node.attribute("auto_pad"), node.attribute("pads", (0, 0, 0, 0))
    if mode not in SAME:
        return as_pair(pads[:2]), as_pair(pads[2:])
    total = np.maximum(np.subtract(size, 1) // window.stride * window.stride + window.extent - size, 0)
    less, more = as_pair(total // 2), as_pair(total - total // 2)
    return (less, more) if mode == "SAME_UPPER" else (more, less)


def as_pair(values: Any) -> Pair:
    first, second = map(int, values)
    return first, second
