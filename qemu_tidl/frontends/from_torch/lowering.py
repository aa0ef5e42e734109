"""Each torch function that the device can do, as small steps of a graph that is not yet merged.

A method `torch_name` has the signature of the torch function that it stands for. Those for layers with weights, pools
and attention are here, and the others in the base classes.
"""

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from math import prod
from typing import Any

from torch import Tensor, nn

from qemu_tidl import nn as device_nn
from qemu_tidl.engine.source import Norm
from qemu_tidl.engine.state import LayerState
from qemu_tidl.frontends.from_torch.arithmetic import SWAP_FIX
from qemu_tidl.frontends.from_torch.constants import Constant, ConstantAffine
from qemu_tidl.frontends.from_torch.moves import Moves
from qemu_tidl.frontends.from_torch.sketch import Activations
from qemu_tidl.graph import ops
from qemu_tidl.nn.carrier import pair
from qemu_tidl.nn.joins import Elementwise
from qemu_tidl.nn.linear import ChannelLinear
from qemu_tidl.targets.base import HOST_FIX

_ALIASES = {
    **dict.fromkeys(("view", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"), "reshape"),
    **dict.fromkeys(("clone", "float", "to", "type_as", "type"), "contiguous"),
    **dict.fromkeys(("truediv", "true_divide", "divide", "itruediv"), "div"),
    "multiply": "mul", "subtract": "sub", "iadd": "add", "isub": "sub", "imul": "mul", "expand_as": "expand",
    "clip": "clamp", "clamp_min": "clamp", "concat": "cat", "concatenate": "cat", "maximum": "max", "minimum": "min",
    "chunk": "split", "split_with_sizes": "split", "bmm": "matmul",
}  # fmt: skip
_FAMILIES = {
    **dict.fromkeys(("silu", "sigmoid", "hardswish", "hardsigmoid", "gelu", "tanh", "mish", "elu", "erf"), "table"),
    **dict.fromkeys(("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t"), "permute"),
    **dict.fromkeys(("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"), "shuffle"),
}
"""Functions that share a method, which gets their name first."""
_FIXES = {
    "group_norm": f"{SWAP_FIX}, which finds it as an nn.GroupNorm",
    "instance_norm": SWAP_FIX,
    "log_softmax": "Move it into the loss",
}


class Lowering(Moves):
    def lower(self, function: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        family = "permute" if function == "getattr" and args[1] in ("T", "mT") else _FAMILIES.get(function)
        own = getattr(self, "torch_" + _ALIASES.get(function, function), None)
        if not (method := partial(getattr(self, family), function) if family else own):
            self._refuse(self.sketch.target.lacks(function, f"'{function}'"), _FIXES.get(function, HOST_FIX))
        try:
            inspect.signature(method).bind(*args, **kwargs)
        except TypeError:
            self._refuse(f"qemu_tidl has no '{function}' with these arguments")
        return method(*args, **kwargs)

    # Layers with weights.

    def _sharing(self, kind: Callable[..., Any], weight: Any, bias: Any, *args: Any, **kwargs: Any) -> Any:
        """A `qt.nn` layer that reads the model's own parameters, or what the model computes of them."""
        module = kind(*args, bias=bias is not None, device="meta", **kwargs)
        for name, child in list(module.named_children()):
            setattr(module, name, LayerState() if type(child) is LayerState else None)
        given = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
        module.lookups = {name: self._parameter(value).lookup for name, value in given.items()}
        vars(module)["weight_owner"] = weight.owner
        return module

    def _parameter(self, value: Any) -> Constant:
        if not isinstance(value, Constant):
            self._refuse("its weights depend on the frame, and qemu_tidl needs fixed ones")
        return value

    def torch_conv2d(
        self,
        input: Activations,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        outputs, inputs, *kernel = self._parameter(weight)().shape
        geometry = (
            tuple(kernel),
            pair(stride),
            padding if isinstance(padding, str) else pair(padding),
            pair(dilation),
            groups,
        )
        conv = self._sharing(device_nn.Conv2d, weight, bias, inputs * groups, outputs, *geometry)
        conv.widen_borders(input.borders)
        return self._place(conv, input, op=conv.op)

    def torch_conv_transpose2d(
        self,
        input: Activations,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Any:
        inputs, outputs, *kernel = self._parameter(weight)().shape
        geometry = (tuple(kernel), pair(stride), pair(padding), pair(output_padding), groups)
        deconv = self._sharing(
            device_nn.ConvTranspose2d, weight, bias, inputs, outputs * groups, *geometry, dilation=pair(dilation)
        )
        return self._place(deconv, input, op=deconv.op)

    def torch_linear(self, input: Activations, weight: Any, bias: Any = None) -> Any:
        """On tokens it is a 1x1 convolution, which has a bias and a ReLU of its own on every device."""
        (outputs, inputs), owner = self._parameter(weight)().shape, weight.owner
        if input.norm:
            bias = Constant(_bias_behind_norm, (weight, bias, input.norm[1]))
            weight = Constant(operator.mul, (weight, input.norm[0]))
        is_flat = input.shape == (input.view.stored[0], inputs)
        if not (is_flat or self._rearranges):
            self._refuse("it is applied to the last axis of a map", "Flatten its input, or use a 1x1 convolution")
        module = self._sharing(device_nn.Linear if is_flat else ChannelLinear, weight, bias, inputs, outputs)
        vars(module)["weight_owner"] = owner
        if is_flat:
            return self._place(module, input, op=ops.Dense(inputs, outputs))
        aligned = self._aligned(input, -1, 0)
        return aligned.restore(self._place(module, aligned.map, op=module.op))

    def torch_batch_norm(
        self,
        input: Activations,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Any:
        if training or not isinstance(running_mean, Constant):
            self._refuse("it always normalizes by the batch's statistics", "Let it track running statistics")
        scale = Constant(_norm_scale, (running_var, weight, eps))
        affine: Any = ConstantAffine(scale, Constant(_norm_shift, (running_mean, scale, bias)))
        if isinstance(running_mean.owner, nn.modules.batchnorm._BatchNorm):
            affine = Norm(running_mean.owner)
        if self._has_channels_ready(input):
            return self.sketch.affine(self.name, affine, input)
        aligned = self._aligned(input, 1, 0)
        return aligned.restore(self.sketch.affine(self.name, affine, aligned.map))

    # Attention.

    def torch_layer_norm(
        self, input: Activations, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Any:
        self._require(ops.LayerNorm(eps), "layer_norm", "Use BatchNorm2d, and fine-tune")
        count = 1 if isinstance(normalized_shape, int) else len(normalized_shape)
        rows = self._aligned(input.reshaped((*input.shape[:-count], prod(input.shape[-count:]))), -1, 2)
        result = rows.restore(self._place(Elementwise(ops.LayerNorm(eps)), rows.map)).reshaped(input.shape)
        if weight is not None and count == 1 and self.readers == {"linear"}:
            return replace(result, norm=(weight, bias))
        return self._part("scale")._affine(result, 1.0 if weight is None else weight, 0.0 if bias is None else bias)

    def torch_softmax(self, input: Activations, dim: int | None = None, _stacklevel: Any = 3, dtype: Any = None) -> Any:
        if not self.sketch.target.has(ops.AxisSoftmax()):
            return self._place(device_nn.Softmax(dim), input)
        # Over the height, the compiler adds no layers of its own.
        aligned = self._aligned(input, int(len(input.shape) not in (1, 3)) if dim is None else dim, 1)
        return aligned.restore(self._place(Elementwise(ops.AxisSoftmax()), aligned.map))

    def torch_matmul(self, input: Any, other: Any) -> Any:
        if isinstance(other, Constant) and other().dim() == 2:
            return self.torch_linear(input, Constant(Tensor.t, (other,)))
        self._require(ops.MatrixProduct(), "bmm")
        if isinstance(input, Constant) and input().dim() == 2 and len(other.shape) > 2:
            return self._swapped(self.torch_linear(self._swapped(other), input))
        if not (isinstance(input, Activations) and isinstance(other, Activations)) or len(input.shape) < 3:
            self._refuse("it multiplies by a constant that is not one matrix, or across the frames of the batch")
        if input.shape[:-2] != other.shape[:-2] or prod(input.shape[:-2]) % input.view.stored[0]:
            self._refuse("its inputs differ in their leading axes, or those do not hold the batch")
        count = prod(input.shape[:-2]) // input.view.stored[0]
        matrices = (self._stored_as(x, (count, *x.shape[-2:])).stored for x in (input, other))
        return self._place(device_nn.MatMul(), *matrices).reshaped((*input.shape[:-1], other.shape[-1]))

    def _swapped(self, x: Activations) -> Activations:
        return self._permuted(x, [*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2])

    def torch_scaled_dot_product_attention(
        self,
        query: Activations,
        key: Activations,
        value: Activations,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
    ) -> Any:
        self._require_activations(query, key, value)
        if is_causal or dropout_p or (isinstance(attn_mask, Constant) and not attn_mask().is_floating_point()):
            self._refuse("qemu_tidl's attention has no dropout and no boolean mask", "Give a float attn_mask")
        query = self._scaled(query, query.shape[-1] ** -0.5 if scale is None else scale)
        # With the keys first, the scores lie as the softmax needs them.
        scores = self._swapped(self._part("scores").torch_matmul(key, self._swapped(query)))
        scores = (
            scores
            if attn_mask is None
            else replace(self._part("mask"), feeds_softmax=True).torch_add(scores, attn_mask)
        )
        shares = self._part("softmax").torch_softmax(scores, -1)
        return self._swapped(self.torch_matmul(self._swapped(value), self._swapped(shares)))

    def torch_multi_head_attention_forward(self, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(nn.functional.multi_head_attention_forward).bind(*args, **kwargs).arguments
        self._require_activations(given["query"], given["key"], given["value"])
        extras = ("bias_k", "add_zero_attn", "key_padding_mask", "attn_mask", "use_separate_proj_weight", "static_k")
        if any(map(given.get, extras)) or len(given["query"].shape) != 3:
            self._refuse("qemu_tidl's MultiheadAttention takes a batch, with no mask and no further keys")
        (length, batch, width), heads, parts = given["query"].shape, given["num_heads"], []
        for index, role in enumerate(("query", "key", "value")):
            rows = slice(index * width, (index + 1) * width)
            own = (
                x and Constant(operator.getitem, (x, rows)) for x in (given["in_proj_weight"], given["in_proj_bias"])
            )
            x = self._part(role).torch_linear(given[role], *own)
            parts.append(self._permuted(x.reshaped((*x.shape[:2], heads, width // heads)), (1, 2, 0, 3)))
        mixed = self._part("mix").torch_scaled_dot_product_attention(*parts)
        mixed = self._permuted(mixed, (2, 0, 1, 3)).reshaped((length, batch, width))
        return self.torch_linear(mixed, given["out_proj_weight"], given["out_proj_bias"]), None

    # Pools.

    def _pool(self, module: Any, x: Activations) -> Any:
        if len(x.shape) != 4:
            self._refuse("it pools a flat tensor")
        return self._place(module, x, op=module.op(x.shape[2:]))

    def torch_max_pool2d(
        self,
        input: Activations,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        if is_padded := any(input.borders):  # with minus infinity, so that a partial last window does the same
            padding, ceil_mode = (pair(padding)[0] + input.borders[2], pair(padding)[1] + input.borders[0]), True
        pool = device_nn.MaxPool2d(kernel_size, stride or None, padding, dilation, return_indices, ceil_mode)
        result = self._pool(pool, input)
        if is_padded and result.shape != self.expected.shape:
            self._refuse("the padding in front of it is not one that a pool can have", "Use the pool's own padding")
        return result

    def torch_avg_pool2d(
        self, input: Activations, kernel_size: Any, stride: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        return self._pool(device_nn.AvgPool2d(kernel_size, stride or None, *args, **kwargs), input)

    def torch_adaptive_avg_pool2d(self, input: Activations, output_size: Any) -> Any:
        pool = device_nn.AdaptiveAvgPool2d(output_size)
        return (
            self._pool(pool, input)
            if len(input.shape) != 4 or pool.divides(input.shape[2:])
            else self._place(pool, input)
        )

    def torch_adaptive_max_pool2d(self, input: Activations, output_size: Any, return_indices: bool = False) -> Any:
        return self._pool(device_nn.AdaptiveMaxPool2d(output_size, return_indices), input)

    def torch_adaptive_avg_pool1d(self, input: Activations, output_size: Any) -> Any:
        if self.expected.shape[-1] != 1:
            self._refuse("qemu_tidl's pool over one axis has one output")
        return self.torch_mean(input, -1, keepdim=True)

    def _reduce(self, function: str, pool: Any, x: Activations, dim: Any, keepdim: bool) -> Any:
        if x.half_reduced:
            if dim not in (2, -1) or keepdim:
                self._refuse("qemu_tidl reduces only over height and width at once")
            x, dim = replace(x, half_reduced=False), (2, 3)
        elif dim in (2, 3, -1, -2) and not keepdim and self.readers == {function} and len(x.shape) == 4:
            return replace(x, half_reduced=True)
        merged, _ = self._merged(x, sorted(axis % len(x.shape) for axis in ([dim] if isinstance(dim, int) else dim)))
        count, stored = merged.shape[-1], x.view.stored[1:]
        is_ready = merged.view.is_in_order and len(stored) == 3 and prod(stored[1:]) == count
        if not (is_ready or self._rearranges):
            self._refuse("qemu_tidl reduces only over height and width at once")
        if prod(merged.shape[:-1]) % x.view.stored[0]:
            self._refuse("it works across the frames of the batch", "The device runs one frame: move it into the loss")
        rows = max(side for side in range(1, int(count**0.5) + 1) if count % side == 0)
        as_map = x if is_ready else self._stored_as(merged, (prod(stored) // count, rows, count // rows))
        return self._part("flatten")._reshaped(self._pool(pool, as_map.stored), tuple(self.expected.shape))

    def _sum_of_stack(self, x: Activations, dim: Any, keepdim: bool) -> Activations:
        assert x.stack
        if keepdim or not isinstance(dim, int) or dim % (len(x.shape) + 1) != x.stack[0]:
            self._refuse("it reduces a stack over another axis than the new one", "Add its tensors one by one")
        return reduce(self.torch_add, x.stack[1])

    def torch_mean(self, input: Activations, dim: Any, keepdim: bool = False) -> Any:
        if input.stack:
            return self._scaled(self._sum_of_stack(input, dim, keepdim), 1 / len(input.stack[1]))
        return self._reduce("mean", device_nn.AdaptiveAvgPool2d(1), input, dim, keepdim)

    def torch_sum(self, input: Activations, dim: Any, keepdim: bool = False) -> Any:
        if input.stack:
            return self._sum_of_stack(input, dim, keepdim)
        mean = self._reduce("", device_nn.AdaptiveAvgPool2d(1), input, dim, keepdim)
        return self._scaled(mean, prod(input.shape) / self.expected.numel())

    def torch_amax(self, input: Activations, dim: Any, keepdim: bool = False) -> Any:
        return self._reduce("amax", device_nn.AdaptiveMaxPool2d(1), input, dim, keepdim)

    def torch_interpolate(
        self,
        input: Activations,
        size: Any = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
        antialias: bool = False,
    ) -> Any:
        wanted = tuple(self.expected.shape[2:])
        factors = pair(scale_factor) if scale_factor and not recompute_scale_factor and len(wanted) == 2 else None
        if factors and any(n * factor % 1 for n, factor in zip(input.shape[2:], factors, strict=True)):
            self._refuse("its scale_factor gives no whole size", "State the size")
        if antialias and min(map(operator.sub, wanted, input.shape[2:])) < 0:
            self._refuse("it shrinks with antialias", "Use an average pool")
        return self._place(device_nn.Upsample(wanted, None, mode, align_corners), input)

    def torch_argmax(self, input: Activations, dim: int, keepdim: bool = False) -> Any:
        return self._place(device_nn.ArgMax(dim, keepdim), input)


def _norm_scale(variance: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return (variance + eps).rsqrt() * (1 if weight is None else weight)


def _norm_shift(mean: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    return (0 if bias is None else bias) - mean * scale


def _bias_behind_norm(weight: Tensor, bias: Tensor | None, shift: Tensor | None) -> Tensor:
    moved = weight.new_zeros(len(weight)) if shift is None else (weight * shift).sum(1)
    return moved if bias is None else moved + bias
