"""Each torch function that the device can do, as one small step of a graph that is not yet merged.

A method of `Lowering` has the name and the signature of the torch function that it stands for.
"""

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from qemu_tidl import nn as device_nn
from qemu_tidl.engine.source import Norm
from qemu_tidl.engine.state import LayerState
from qemu_tidl.frontends.from_torch.constants import Constant, ConstantAffine, evaluated
from qemu_tidl.frontends.from_torch.sketch import Activations, Passage, Sketch
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation
from qemu_tidl.nn.base import DeviceModule, Refusal
from qemu_tidl.nn.carrier import RESHAPES, pair
from qemu_tidl.targets.base import HOST_FIX

_ALIASES = {
    "view": "reshape", "flatten": "reshape", "squeeze": "reshape", "unsqueeze": "reshape", "view_as": "reshape",
    "clone": "contiguous", "float": "contiguous", "to": "contiguous", "type_as": "contiguous",
    "truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub",
    "clip": "clamp", "clamp_min": "clamp", "concat": "cat", "concatenate": "cat", "maximum": "max",
    "iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "div", "type": "contiguous",
    "chunk": "split", "split_with_sizes": "split",
}  # fmt: skip
_FIXES = {
    **dict.fromkeys(("silu", "gelu", "hardswish", "mish", "elu"), "Use ReLU, ReLU6 or LeakyReLU, and fine-tune"),
    **dict.fromkeys(("group_norm", "layer_norm", "instance_norm"), "Use BatchNorm2d, and fine-tune"),
    "log_softmax": "Move it into the loss",
}


@dataclass(frozen=True)
class Lowering:
    sketch: Sketch
    name: str
    expected: Any
    """What the call returned on the example."""
    readers: set[str]
    """The functions that read its result."""

    def lower(self, function: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        method = getattr(self, "torch_" + _ALIASES.get(function, function), None)
        if method is None:
            self._refuse(self.sketch.target.lacks(function, f"'{function}'"), _FIXES.get(function, HOST_FIX))
        try:
            inspect.signature(method).bind(*args, **kwargs)
        except TypeError:
            self._refuse(f"qemu_tidl has no '{function}' with these arguments")
        return method(*args, **kwargs)

    def _refuse(self, problem: str, fix: str = HOST_FIX) -> NoReturn:
        raise Refusal(self.name, problem, fix)

    def _place(self, module: DeviceModule, *inputs: Any, op: ops.Op | None = None) -> Any:
        if not all(isinstance(x, Activations) for x in inputs):
            self._refuse("it takes a constant where qemu_tidl needs a tensor computed from the frame")
        return self.sketch.place(self.name, module, inputs, op)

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
        if self.expected.dim() != 2:
            self._refuse("it is applied to the last axis of a map", "Flatten its input, or use a 1x1 convolution")
        outputs, inputs = self._parameter(weight)().shape
        return self._place(
            self._sharing(device_nn.Linear, weight, bias, inputs, outputs), input, op=ops.Dense(inputs, outputs)
        )

    def torch_pad(
        self, input: Activations, pad: Sequence[int], mode: str = "constant", value: float | None = None
    ) -> Any:
        left, right, top, bottom, *others = [*pad, 0, 0, 0, 0]
        if any(pad) and (mode != "constant" or value or any(others) or self.readers != {"conv2d"}):
            self._refuse(
                f"it pads in mode '{mode}', and qemu_tidl pads only with zeros, inside a convolution",
                "Use the convolution's own zero padding",
            )
        return replace(input, borders=(left, right, top, bottom)) if any(pad) else input

    # Steps that merge into the layer before them.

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
        if isinstance(running_mean.owner, nn.modules.batchnorm._BatchNorm):
            return self.sketch.affine(self.name, Norm(running_mean.owner), input)
        scale = Constant(_norm_scale, (running_var, weight, eps))
        return self.sketch.affine(
            self.name, ConstantAffine(scale, Constant(_norm_shift, (running_mean, scale, bias))), input
        )

    def _affine(self, x: Activations, scale: Any = 1.0, shift: Any = 0.0) -> Any:
        scale, shift = _per_channel(scale), _per_channel(shift)
        for term in (scale, shift):
            sizes = (1,) * x.example.dim() + tuple(torch.as_tensor(evaluated(term)).shape)
            batch, _, *rest = sizes[-x.example.dim() :]
            if self.expected.shape != x.example.shape or max([batch, *rest]) > 1:
                self._refuse("its constant varies over the map, and qemu_tidl takes one value per channel")
        return x if (scale, shift) == (1, 0) else self.sketch.affine(self.name, ConstantAffine(scale, shift), x)

    def torch_relu(self, input: Activations, inplace: bool = False) -> Any:
        return self.sketch.activate(self.name, Activation.RELU, input)

    def torch_relu6(self, input: Activations, inplace: bool = False) -> Any:
        return self.sketch.activate(self.name, Activation.RELU6, input)

    def torch_hardtanh(
        self, input: Activations, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
    ) -> Any:
        return self.torch_clamp(input, min_val, max_val)

    def torch_clamp(self, input: Activations, min: Any = None, max: Any = None) -> Any:
        if min != 0 or max not in (None, 6, torch.inf):
            self._refuse(f"it clamps to {min}..{max}, and qemu_tidl has only ReLU and ReLU6")
        return self.torch_relu6(input) if max == 6 else self.torch_relu(input)

    def torch_leaky_relu(self, input: Activations, negative_slope: float = 0.01, inplace: bool = False) -> Any:
        return self.sketch.activate(self.name, Activation.PRELU, input, Constant(float, (negative_slope,)))

    def torch_prelu(self, input: Activations, weight: Constant) -> Any:
        if input.example.dim() == 2 and weight().numel() > 1:
            self._refuse("it has a slope per feature of a flat tensor", "Use one slope")
        return self.sketch.activate(self.name, Activation.PRELU, input, weight)

    # Element-wise arithmetic.

    def _join(self, module: Any, a: Activations, b: Activations) -> Any:
        if a.example.shape != b.example.shape:
            shapes = " and ".join(ops.shape_text(x.example.shape[1:]) for x in (a, b))
            self._refuse(f"it got {shapes}, and {self.sketch.target.lacks('broadcast', 'broadcast')}")
        return self._place(module, a, b, op=module.op)

    def _scaled(self, value: Any, factor: float) -> Any:
        if factor == 1:
            return value
        if isinstance(value, Activations):
            return self.sketch.affine(self.name + ".factor", ConstantAffine(factor), value)
        return Constant(operator.mul, (value, factor))

    def torch_add(self, input: Any, other: Any, alpha: float = 1) -> Any:
        a, b = sorted((input, self._scaled(other, alpha)), key=lambda x: not isinstance(x, Activations))
        return self._join(device_nn.Add(), a, b) if isinstance(b, Activations) else self._affine(a, shift=b)

    def torch_sub(self, input: Any, other: Any, alpha: float = 1) -> Any:
        return self.torch_add(input, other, -alpha)

    def torch_neg(self, input: Activations) -> Any:
        return self._affine(input, -1.0)

    def torch_mul(self, input: Any, other: Any) -> Any:
        a, b = sorted((input, other), key=lambda x: not isinstance(x, Activations))
        return self._join(device_nn.Multiply(), a, b) if isinstance(b, Activations) else self._affine(a, scale=b)

    def torch_div(self, input: Any, other: Any) -> Any:
        if isinstance(other, Activations):
            self._refuse(self.sketch.target.lacks("div", "division by a tensor"))
        return self._affine(input, Constant(operator.truediv, (1.0, other)))

    def torch_max(self, input: Any, other: Any) -> Any:
        if not (isinstance(input, Activations) and isinstance(other, Activations)):
            self._refuse("qemu_tidl's 'max' takes two tensors", "Use argmax, a max pool or ReLU")
        return self._join(device_nn.Maximum(), input, other)

    # Pools.

    def _pool(self, module: Any, x: Activations) -> Any:
        if x.example.dim() != 4:
            self._refuse("it pools a flat tensor")
        return self._place(module, x, op=module.op(tuple(x.example.shape[2:])))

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
        return self._pool(
            device_nn.MaxPool2d(kernel_size, stride or None, padding, dilation, return_indices, ceil_mode), input
        )

    def torch_avg_pool2d(
        self, input: Activations, kernel_size: Any, stride: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        return self._pool(device_nn.AvgPool2d(kernel_size, stride or None, *args, **kwargs), input)

    def torch_adaptive_avg_pool2d(self, input: Activations, output_size: Any) -> Any:
        return self._pool(device_nn.AdaptiveAvgPool2d(output_size), input)

    def torch_adaptive_max_pool2d(self, input: Activations, output_size: Any, return_indices: bool = False) -> Any:
        return self._pool(device_nn.AdaptiveMaxPool2d(output_size, return_indices), input)

    def _reduce(self, function: str, pool: Any, x: Activations, dim: Any, keepdim: bool) -> Any:
        if x.half_reduced and dim in (2, -1) and not keepdim:
            x, dim = replace(x, half_reduced=False), (2, 3)
        elif dim in (2, 3, -1, -2) and not keepdim and self.readers == {function} and x.example.dim() == 4:
            return replace(x, half_reduced=True)
        if x.half_reduced or not isinstance(dim, Sequence) or sorted(axis % 4 for axis in dim) != [2, 3]:
            self._refuse("qemu_tidl reduces only over height and width at once")
        pooled = self._pool(pool, x)
        return pooled if keepdim else replace(self, name=self.name + ".flatten").torch_reshape(pooled)

    def torch_mean(self, input: Activations, dim: Any, keepdim: bool = False) -> Any:
        return self._reduce("mean", device_nn.AdaptiveAvgPool2d(1), input, dim, keepdim)

    def torch_amax(self, input: Activations, dim: Any, keepdim: bool = False) -> Any:
        return self._reduce("amax", device_nn.AdaptiveMaxPool2d(1), input, dim, keepdim)

    # Layers that move values.

    def torch_contiguous(self, input: Activations, *args: Any, **kwargs: Any) -> Any:
        if self.expected.dtype != input.example.dtype and not self.expected.is_floating_point():
            self._refuse(f"it casts to {self.expected.dtype}")
        return input

    def torch_detach(self, input: Activations) -> Any:
        return self._place(Passage(ops.Detach()), input)

    def torch_dropout(self, input: Activations, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        return self._place(device_nn.Dropout(p), input, op=ops.Dropout()) if p else input

    def torch_dropout2d(self, input: Activations, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        return self._place(device_nn.Dropout2d(p), input, op=ops.Dropout()) if p else input

    def torch_reshape(self, input: Activations, *args: Any, **kwargs: Any) -> Any:
        before, after = input.example.shape, self.expected.shape
        if after == before:
            return input
        if len(before) == 4 and after == (*before[:2], before[2] * before[3]):  # N x C x pixels, on the way to N x C
            if self.readers in ({"mean"}, {"amax"}):
                return replace(input, half_reduced=True)
            if self.readers and self.readers <= RESHAPES:
                return input
        if after != (before[0], before[1:].numel()):
            self._refuse(f"it reshapes {ops.shape_text(before)} to {ops.shape_text(after)}; qemu_tidl only flattens")
        return self._place(device_nn.Flatten(), input, op=ops.Flatten())

    def torch_cat(self, tensors: Sequence[Activations], dim: int = 0) -> Any:
        return tensors[0] if len(tensors) == 1 else self._place(device_nn.Concat(dim), *tensors)

    def torch_split(self, input: Activations, *args: Any, **kwargs: Any) -> Any:
        channels = [part.shape[1] for part in self.expected]
        if input.example.dim() != 4 or sum(channels) != input.example.shape[1]:
            self._refuse("qemu_tidl splits only a map's channels")
        return self._place(device_nn.Slice(channels), input)

    def torch_getitem(self, input: Activations, index: Any) -> Any:
        shape, index = input.example.shape, list(index) if isinstance(index, tuple) else [index]
        if Ellipsis in index:
            at = index.index(Ellipsis)
            index[at : at + 1] = [slice(None)] * (len(shape) + 1 - len(index))
        if len(shape) != 4 or not all(isinstance(part, slice) and part.step in (None, 1) for part in index):
            self._refuse("qemu_tidl can only take a range of a map's channels, rows and columns")
        frames, channels, rows, columns = (
            range(n)[part] for n, part in zip(shape, index + [slice(None)] * 4, strict=False)
        )
        if len(frames) != shape[0]:
            self._refuse("it selects frames of the batch")
        if len(channels) != shape[1]:
            counts = [channels.start, len(channels), shape[1] - channels.stop]
            input = self._place(device_nn.Slice([count for count in counts if count]), input)[bool(channels.start)]
        if (len(rows), len(columns)) != shape[2:]:
            input = self._place(device_nn.Crop((rows.start, columns.start), (len(rows), len(columns))), input)
        return input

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
        return self._place(device_nn.Upsample(tuple(self.expected.shape[2:]), None, mode, align_corners), input)

    def torch_softmax(self, input: Activations, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Any:
        return self._place(device_nn.Softmax(dim), input)

    def torch_argmax(self, input: Activations, dim: int, keepdim: bool = False) -> Any:
        return self._place(device_nn.ArgMax(dim, keepdim), input)


def _per_channel(term: Any) -> Any:
    """Without the rows and columns of a constant that only repeats itself over them, as `expand_as` leaves it."""
    if not isinstance(term, Constant) or not isinstance(value := term(), Tensor) or value.dim() < 3:
        return term
    is_fixed = not any(isinstance(source, Tensor) for source in term.state())
    repeats = value.stride()[-2:] == (0, 0) or (is_fixed and bool((value == value[..., :1, :1]).all()))
    return (
        Constant(operator.getitem, (term, (..., slice(1), slice(1))))
        if repeats and value.shape[-2:] != (1, 1)
        else term
    )


def _norm_scale(variance: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return (variance + eps).rsqrt() * (1 if weight is None else weight)


def _norm_shift(mean: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    return (0 if bias is None else bias) - mean * scale
