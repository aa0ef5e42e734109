"""What a drop-in layer returns: real values that still know the integers behind them."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qemu_tidl.engine.device_model import DeviceModel
from qemu_tidl.engine.fixed_tensor import FixedTensor
from qemu_tidl.engine.node import Builder, Node
from qemu_tidl.fixed.sums import centred
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Layer
from qemu_tidl.graph.window import Pair, Window
from qemu_tidl.nn.tape import active_tape
from qemu_tidl.runtime.operations import dropped, move

RESHAPES = {"flatten", "view", "reshape", "squeeze"}


class Carrier(Tensor):
    """An ordinary tensor to all of torch, whose results are plain tensors.

    Only the few calls that need no state of their own stay on the device: flattening, max pooling, dropout.
    """

    _origin: tuple[FixedTensor, int] | None = None

    @staticmethod
    def of(fixed: FixedTensor) -> "Carrier":
        # Tensors made in inference mode do not count their changes.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            real = fixed.real()
            carrier = real.as_subclass(Carrier)
        carrier._origin = fixed, real._version
        return carrier

    @property
    def fixed(self) -> FixedTensor | None:
        """None once the values have been changed in place."""
        with torch._C.DisableTorchFunctionSubclass():
            return self._origin[0] if self._origin and self._origin[1] == self._version else None

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        first = args[0] if args and isinstance(args[0], Carrier) else None
        fixed = None if first is None else first.fixed
        if fixed and (kept := _kept_on_device(name, fixed, func, args[1:], kwargs)):
            return Carrier.of(kept)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
        is_untouched = first is not None and result is first and first.fixed is fixed
        if (tape := active_tape.get()) and isinstance(result, Tensor) and not is_untouched:
            tape.last_float_op = name.strip("_")
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))


def _kept_on_device(name: str, x: FixedTensor, func: Callable[..., Any], args: Any, kwargs: Any) -> FixedTensor | None:
    if name in ("dropout", "dropout2d"):
        return _dropped(x, name == "dropout2d", *args, **kwargs)
    if name in RESHAPES and not x.is_index and not any(isinstance(arg, torch.dtype) for arg in args):
        shape = func(torch.empty(x.shape, device="meta"), *args, **kwargs).shape
        is_flat = shape == (x.shape[0], x.shape[1:].numel())
        return None if not is_flat else x if x.rank == 2 else _moved(Layer(name, ops.Flatten()), x)
    if name == "max_pool2d" and x.rank == 4 and (window := max_pool_window(*args, **kwargs)):
        return _moved(Layer(name, ops.Pool("max", window)), x)
    return None


def _moved(layer: Layer, x: FixedTensor) -> FixedTensor:
    """Through a layer that keeps its input's format, and so needs no plan."""
    builder = Builder(x.target)
    (output,) = builder.add(Node(layer), [builder.enter(x.frame_shape, x.rank)])
    if tape := active_tape.get():
        return tape.run(DeviceModel(x.target, builder.nodes, [output.data_id]), {0: x})[output.data_id]
    return replace(x, values=move(layer.op, x.values, x.format.low)[0], rank=output.rank)


def _dropped(
    x: FixedTensor, whole_channels: bool, p: float = 0.5, training: bool = True, inplace: bool = False
) -> FixedTensor:
    if not (training and p) or active_tape.get():
        return x
    values = dropped(ops.Dropout(p, whole_channels), centred(x.values, x.format))
    return replace(x, values=values + x.format.zero_point, whole=False)


def pair(value: Any) -> Pair:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values[0], values[-1]


def max_pool_window(
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Window | None:
    """From the arguments of torch's `max_pool2d`; None if they ask for what qemu_tidl cannot do."""
    if pair(dilation) != (1, 1) or return_indices:
        return None
    return Window(
        pair(kernel_size), pair(stride or kernel_size), pair(padding), rounding="ceil" if ceil_mode else "floor"
    )
