"""Each ONNX operator that we read, as the torch module that computes it.

A converter returns a module of the node's inputs that depend on the frame, or None if the node changes nothing.
Whether the device can run the module is for `prepare` to say.
"""

from collections.abc import Callable
from functools import partial, reduce
from math import prod
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qemu_tidl.frontends.from_onnx import norms, windows
from qemu_tidl.frontends.from_onnx.batches import batch_behind
from qemu_tidl.frontends.from_onnx.modules import FunctionModule, parameter, with_weights
from qemu_tidl.graph.onnx_file import FLOAT_TYPES
from qemu_tidl.graph.onnx_node import OnnxNode, UnknownForm

_NO_EPSILON = 1e-30  # torch refuses zero, and this vanishes when added to any variance


def _batch_norm(node: OnnxNode) -> nn.Module:
    node.require("spatial", 1)
    node.require("training_mode", 0)
    epsilon, momentum = node.attribute("epsilon", 1e-5), node.attribute("momentum", 0.9)
    weight, bias, mean, variance = arrays = [np.asarray(node.constant(index)) for index in range(1, 5)]
    if len(node.shape) not in (2, 4):
        raise UnknownForm(f"on {len(node.shape)} axes")
    if any(array.shape != node.shape[1:2] for array in arrays) or epsilon < 0 or not (variance + epsilon > 0).all():
        raise node.invalid("it needs one value per channel in each tensor, and positive variances")
    if not epsilon and not mean.any() and (variance == 1).all():  # a plain scale, with no statistics to track
        scale = partial(F.batch_norm, eps=_NO_EPSILON)
        return FunctionModule(scale, [None, mean, variance, parameter(node, weight), parameter(node, bias)])
    norm = (nn.BatchNorm2d if len(node.shape) == 4 else nn.BatchNorm1d)(len(mean), epsilon or _NO_EPSILON, 1 - momentum)
    norm.running_mean, norm.running_var = parameter(node, mean).data, parameter(node, variance).data
    return with_weights(node, norm, weight, bias, len(mean))


def _linear(node: OnnxNode, weight: np.ndarray, bias: np.ndarray | None) -> nn.Module:
    if weight.ndim != 2 or len(node.shape) < 2:
        raise UnknownForm(f"of {len(node.shape)} axes by {weight.ndim}")
    if weight.shape[1] != node.shape[-1]:
        raise node.invalid(f"its weights take {weight.shape[1]} features")
    return with_weights(node, nn.Linear(weight.shape[1], len(weight), device="meta"), weight, bias, len(weight))


def _gemm(node: OnnxNode) -> nn.Module:
    node.require("transA", 0)
    alpha, beta = np.float32(node.attribute("alpha", 1)), np.float32(node.attribute("beta", 1))
    weight, bias = np.asarray(node.constant(1)), node.constant(2)
    weight = weight if node.attribute("transB", 0) else weight.T
    if bias is not None:
        if prod(bias.shape[:-1]) != 1 or bias.size not in (1, len(weight)):
            raise UnknownForm(f"with a bias of {list(bias.shape)}")
        bias = np.broadcast_to(bias.ravel() * beta, len(weight))
    return _linear(node, weight * alpha, bias)


def _matmul(node: OnnxNode) -> nn.Module:
    first, second = (value.constant for value in node.operands)
    if second is not None:
        return _linear(node, second.T, None)
    return FunctionModule(torch.matmul, [None if first is None else parameter(node, first), None])


def _hard_sigmoid(node: OnnxNode) -> nn.Module:
    slope, offset = node.attribute("alpha", 0.2), node.attribute("beta", 0.5)
    if np.allclose([slope, offset], [1 / 6, 0.5], 1e-4):
        return nn.Hardsigmoid()
    return FunctionModule(partial(_stretched_hard_sigmoid, 6 * slope, 6 * offset - 3))


def _stretched_hard_sigmoid(scale: float, shift: float, x: Tensor) -> Tensor:
    return F.hardsigmoid(x * scale + shift)


def _depth_to_space(node: OnnxNode) -> nn.Module:
    node.require("mode", "DCR", "CRD")
    node.map_size()
    shuffle = nn.PixelShuffle(size := node.attribute("blocksize"))
    return shuffle if node.attribute("mode") == "CRD" else nn.Sequential(nn.ChannelShuffle(size**2), shuffle)


def _space_to_depth(node: OnnxNode) -> nn.Module:
    if any(side % node.attribute("blocksize") for side in node.map_size()):
        raise node.invalid("its blocks do not fill the map")
    return nn.Sequential(nn.PixelUnshuffle(node.attribute("blocksize")), nn.ChannelShuffle(node.shape[1]))


def _gather(node: OnnxNode) -> nn.Module:
    axis, index = node.attribute("axis", 0), np.asarray(node.constant(1))
    if index.ndim:
        raise UnknownForm("of several places")
    if not -node.shape[axis] <= index < node.shape[axis]:
        raise node.invalid(f"it has no place {index}")
    return FunctionModule(methodcaller("select", axis, index.item()))


def _clip(node: OnnxNode) -> nn.Module | None:
    low, high = (np.ravel(node.setting(*where)) for where in (("min", 1, -np.inf), ("max", 2, np.inf)))
    if low.size != 1 or high.size != 1:
        raise node.invalid("its bounds must be single values")
    limit = float(np.finfo(np.float32).max)
    bounds = {"min": low.item() if low > -limit else None, "max": high.item() if high < limit else None}
    return FunctionModule(partial(torch.clamp, **bounds)) if set(bounds.values()) != {None} else None


def _prelu(node: OnnxNode) -> nn.Module:
    slope = np.asarray(node.constant(1))
    sizes = (1,) * (len(node.shape) - slope.ndim) + slope.shape
    if slope.size != 1 and not (len(sizes) == len(node.shape) > 1 and slope.size == sizes[1] == node.shape[1]):
        raise UnknownForm("whose slope varies over the map")
    module = nn.PReLU(slope.size)
    module.weight = parameter(node, slope.ravel())
    return module


def _elementwise(function: Callable[..., Tensor], node: OnnxNode) -> nn.Module | None:
    if node.kind == "Mul" and (pool := windows.corrected_average(node)):
        return pool
    if node.kind == "Mul" and _is_spelled_mish(node):
        node.inputs = node.inputs[:1]
        return nn.Mish()
    if node.kind == "Div" and (norm := norms.spelled_layer_norm(node)):
        return norm
    operands: list[Any] = [value.constant for value in node.operands]
    if node.kind == "Add" and any(
        value.producer and value.producer.kind in ("Conv", "MatMul") for value in node.operands
    ):
        operands = [None if bias is None else parameter(node, bias) for bias in operands]
    return FunctionModule(partial(_folded, function), operands) if len(operands) > 1 else None


def _is_spelled_mish(node: OnnxNode) -> bool:
    tanh = node.operands[1].producer
    softplus = tanh.operands[0].producer if tanh and tanh.kind == "Tanh" else None
    return softplus is not None and softplus.kind == "Softplus" and softplus.operands[0] is node.operands[0]


def _folded(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    return reduce(function, operands)


def _concat(node: OnnxNode) -> nn.Module:
    axis, constants = node.attribute("axis"), [value.constant for value in node.operands]
    shared = [x is not None and len(x) == 1 and axis % x.ndim != 0 for x in constants]
    return FunctionModule(partial(_joined, axis, shared), constants)


def _joined(axis: int, shared: list[bool], *tensors: Tensor) -> Tensor:
    """Each frame gets a constant that is `shared`, such as a class token."""
    pairs, frames = zip(tensors, shared, strict=True), tensors[shared.index(False)]
    return torch.cat([x.expand(frames.size(0), *x.shape[1:]) if is_shared else x for x, is_shared in pairs], axis)


def _expand(node: OnnxNode) -> nn.Module:
    (shape,) = node.shapes
    if node.constant(1) is None or len(shape) != len(node.shape) or shape[:1] != node.shape[:1]:
        raise UnknownForm("that repeats frames")
    return FunctionModule(methodcaller("expand", (-1, *shape[1:])))


def _split(node: OnnxNode) -> nn.Module | None:
    node.setting("split", 1), node.attribute("num_outputs")  # the outputs' shapes follow from these
    axis = node.attribute("axis", 0)
    sizes = [shape[axis] for shape in node.shapes]
    return FunctionModule(methodcaller("split", sizes, axis)) if len(sizes) > 1 else None


def _slice(node: OnnxNode) -> nn.Module:
    starts, ends = node.setting("starts", 1), node.setting("ends", 2)
    axes, steps = node.setting("axes", 3, range(len(starts))), node.setting("steps", 4, [1] * len(starts))
    index = [slice(None)] * len(node.shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 1:
            raise UnknownForm("that runs backwards")
        if len(kept := range(node.shape[axis])[start:end:step]) != node.shape[axis]:
            index[axis] = slice(kept.start, kept.stop, step)
    return FunctionModule(itemgetter(tuple(index)))


def _reshape(node: OnnxNode) -> nn.Module | None:
    """Whatever its operator and settings, the output's shape says it all."""
    node.setting("axes", 1), node.attribute("axis"), node.attribute("allowzero")
    (shape,) = node.shapes
    if prod(shape) != prod(node.shape):
        raise node.invalid(f"it reshapes to {list(shape)}")
    open_axis = batch_behind(node, shape).axis  # so that any batch fits
    sizes = tuple(-1 if axis == open_axis else size for axis, size in enumerate(shape))
    return FunctionModule(methodcaller("reshape", sizes)) if shape != node.shape else None


def _reduce(method: str, node: OnnxNode) -> nn.Module | None:
    axes, keep = node.setting("axes", 1), bool(node.attribute("keepdims", 1))
    if node.attribute("noop_with_empty_axes", 0) and not axes:
        return None
    return FunctionModule(methodcaller(method, tuple(axes or range(len(node.shape))), keep))


def softmax_axis(node: OnnxNode) -> int:
    axis = node.attribute("axis", 1 if node.opset < 13 else -1)
    if not -len(node.shape) <= axis < len(node.shape):
        raise node.invalid(f"it has no axis {axis}")
    return int(axis % len(node.shape))


def _softmax(method: str, node: OnnxNode) -> nn.Module:
    axis = softmax_axis(node)
    if node.opset < 13 and prod(node.shape[axis + 1 :]) > 1:
        raise UnknownForm("over several axes at once")
    return FunctionModule(methodcaller(method, axis))


def _argmax(node: OnnxNode) -> nn.Module:
    node.require("select_last_index", 0)
    return FunctionModule(methodcaller("argmax", node.attribute("axis", 0), bool(node.attribute("keepdims", 1))))


def _dropout(node: OnnxNode) -> nn.Module:
    node.attribute("seed")  # training draws from torch's generator
    ratio = np.ravel(node.setting("ratio", 1, 0.5))
    if ratio.size != 1 or not 0 <= ratio < 1:
        raise node.invalid(f"its ratio is {ratio}")
    if np.any(node.constant(2)):
        raise UnknownForm("in training mode")
    return nn.Dropout(ratio.item())


def _cast(node: OnnxNode) -> None:
    node.require("to", *FLOAT_TYPES)
    node.attribute("saturate"), node.attribute("round_mode")  # they concern 8-bit floats only


def _pad(node: OnnxNode) -> nn.Module | None:
    mode, pads, rank = node.attribute("mode", "constant"), node.setting("pads", 1), len(node.shape)
    widths = [(0, 0)] * rank
    for index, axis in enumerate(axes := node.setting("axes", 3, range(rank))):
        widths[axis] = pads[index], pads[index + len(axes)]
    value = np.ravel(node.setting("value", 2, 0.0))
    if mode != "constant" and any(pads):
        raise UnknownForm(f"with mode = {mode}")
    if value.size > 1:
        raise node.invalid("its value must be a single one")
    pad = [width for pair in reversed(widths) for width in pair]
    return FunctionModule(partial(F.pad, pad=pad, value=float(value.sum()))) if any(pads) else None


def _resize(node: OnnxNode) -> nn.Module:
    size, wanted = node.map_size(), node.shapes[0]
    factors = [new / old for new, old in zip(wanted, node.shape, strict=True)]
    scales = node.setting("scales", 1 if node.opset < 11 else 2)
    node.constant(1), node.constant(3), node.attribute("axes")
    node.require("keep_aspect_ratio_policy", "stretch")
    mode, is_early = node.attribute("mode", "nearest"), node.opset < 11
    # With fractional `scales`, ONNX maps coordinates by those and not by the ratio of the sizes.
    must_be_whole = [*(scales or []), *(factors if mode == "nearest" else [])]
    if factors[:2] != [1, 1] or min(factors) < 1 or any(factor % 1 for factor in must_be_whole):
        raise UnknownForm(f"by {scales or factors}")
    # These concern shrinking, cubic weights and cropping, none of which gets past here.
    for name in ("cubic_coeff_a", "exclude_outside", "extrapolation_value", "antialias"):
        node.attribute(name)
    grid = node.attribute("coordinate_transformation_mode", "asymmetric" if is_early else "half_pixel")
    rounding = node.attribute("nearest_mode", "floor" if is_early else "round_prefer_floor")
    is_centred = grid in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
    repeats = is_centred and rounding.startswith("round")
    repeats |= rounding == "floor" and grid in ("asymmetric", "tf_half_pixel_for_nn")
    repeats |= (grid, rounding) == ("asymmetric", "round_prefer_floor") and max(factors) <= 2
    if mode == "nearest" and repeats:
        return nn.Upsample(scale_factor=(factors[2], factors[3]))
    if mode == "linear" and (is_centred or grid == "align_corners"):
        return nn.Upsample(wanted[2:], mode="bilinear", align_corners=not is_centred)
    raise UnknownForm(f"of {size[0]}x{size[1]} in mode {mode}, {grid}" + f", {rounding}" * (mode == "nearest"))


def _global_pool(kind: Callable[[int], nn.Module], node: OnnxNode) -> nn.Module:
    node.map_size()
    return kind(1)


CONVERTERS: dict[str, Callable[[OnnxNode], nn.Module | None]] = {
    "Add": partial(_elementwise, torch.add),
    "ArgMax": _argmax,
    "AveragePool": windows.average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": _clip,
    "Concat": _concat,
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transpose,
    "DepthToSpace": _depth_to_space,
    "Div": partial(_elementwise, torch.div),
    "Dropout": _dropout,
    "Elu": lambda node: nn.ELU(node.attribute("alpha", 1.0)),
    "Erf": lambda node: FunctionModule(torch.erf),
    "Expand": _expand,
    "Flatten": _reshape,
    "Gather": _gather,
    "Gelu": lambda node: nn.GELU("tanh" if node.attribute("approximate") == "tanh" else "none"),
    "Gemm": _gemm,
    "GlobalAveragePool": partial(_global_pool, nn.AdaptiveAvgPool2d),
    "GlobalMaxPool": partial(_global_pool, nn.AdaptiveMaxPool2d),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda node: nn.Hardswish(),
    "LayerNormalization": norms.layer_norm,
    "LeakyRelu": lambda node: nn.LeakyReLU(node.attribute("alpha", 0.01)),
    "MatMul": _matmul,
    "Max": partial(_elementwise, torch.maximum),
    "MaxPool": windows.max_pool,
    "Min": partial(_elementwise, torch.minimum),
    "Mish": lambda node: nn.Mish(),
    "Mul": partial(_elementwise, torch.mul),
    "Neg": lambda node: FunctionModule(torch.neg),
    "Pad": _pad,
    "PRelu": _prelu,
    "ReduceMax": partial(_reduce, "amax"),
    "ReduceMean": partial(_reduce, "mean"),
    "ReduceSum": partial(_reduce, "sum"),
    "Relu": lambda node: nn.ReLU(),
    "Reshape": _reshape,
    "Resize": _resize,
    "Sigmoid": lambda node: nn.Sigmoid(),
    "Slice": _slice,
    "Softmax": partial(_softmax, "softmax"),
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _reshape,
    "Sub": partial(_elementwise, torch.sub),
    "Sum": partial(_elementwise, torch.add),
    "Tanh": lambda node: nn.Tanh(),
    "Transpose": lambda node: FunctionModule(
        methodcaller("permute", node.attribute("perm", [*range(len(node.shape))][::-1]))
    ),
    "Unsqueeze": _reshape,
    "Upsample": _resize,
    # No target has these. They are common in a head that stays on the host, which training needs gradients through.
    "Exp": lambda node: FunctionModule(torch.exp),
    "LogSoftmax": partial(_softmax, "log_softmax"),
}
