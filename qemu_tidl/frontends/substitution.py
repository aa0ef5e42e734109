"""Swap what a target lacks for the nearest thing that it has. This changes the model's function."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qemu_tidl.errors import TidlError
from qemu_tidl.graph import ops
from qemu_tidl.nn.recording import as_arguments, evaluating
from qemu_tidl.targets import Eve
from qemu_tidl.targets.base import Target


@dataclass(frozen=True)
class Swap:
    module: str
    """The one that was replaced, or whose code makes the call."""
    old: str
    new: str

    def __str__(self) -> str:
        return f"{self.module or 'model'}: {self.old} -> {self.new}"


class Substituted(NamedTuple):
    model: nn.Module
    swaps: list[Swap]


def substitute(model: nn.Module, example: Tensor | Sequence[Tensor], *, target: Target | None = None) -> Substituted:
    """A float copy of `model` in which what the target lacks is replaced by the nearest thing that it has.

    These swaps change the function, so fine-tune the copy. The parameters keep their names.

    Args:
        example: a batch of real frames, or a tuple of one per input. A new BatchNorm takes its statistics from it.
    """
    if not isinstance(model, nn.Module) or hasattr(type(model), "own_recording"):
        raise TidlError(f"substitute needs the float model, and got a {type(model).__name__}.")
    model, target = copy.deepcopy(nn.Sequential(model) if _as_batch_norm(model) else model), target or Eve()
    swaps, norms, callers = [], [], []  # type: list[Swap], list[nn.BatchNorm2d], list[str]
    replacement = cache(_as_batch_norm)  # a module that is used twice stays one
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if norm := replacement(module):
            model.set_submodule(name, norm)
            swaps.append(Swap(name, type(module).__name__, "BatchNorm2d"))
            norms += [norm] * (getattr(module, "running_mean", None) is None)
    calls: list[Swap] = []
    with evaluating(model), ExitStack() as hooks, _Swapping(target, lambda *x: calls.append(Swap(callers[-1], *x))):
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(_note_entry, callers, name)))
            hooks.enter_context(module.register_forward_hook(partial(_note_exit, callers)))
        for norm in norms:
            vars(norm).update(training=True, momentum=None)
        try:
            model(*(x.clone() for x in as_arguments(example)))
        except (RuntimeError, ValueError) as error:
            raise TidlError(
                f"The model fails in '{callers[-1]}' ({error}). Check the example's shape. Only a norm of "
                "N x C x H x W can become a BatchNorm2d."
            ) from None
    for norm in norms:
        vars(norm)["momentum"] = 0.1
    for name in {swap.module for swap in calls}:
        module = model.get_submodule(name)
        vars(module)["forward"] = _SwappingForward(module, target)
    return Substituted(model, swaps + list(dict.fromkeys(calls)))


def _note_entry(callers: list[str], name: str, *_: Any) -> None:
    callers.append(name)


def _note_exit(callers: list[str], *_: Any) -> None:
    callers.pop()


def _as_batch_norm(module: nn.Module) -> nn.BatchNorm2d | None:
    if not isinstance(module, nn.GroupNorm | nn.InstanceNorm2d):
        return None
    count = module.num_channels if isinstance(module, nn.GroupNorm) else module.num_features
    norm = nn.BatchNorm2d(count, module.eps, affine=module.affine, device=getattr(module.weight, "device", None))
    norm.weight, norm.bias = module.weight, module.bias
    if isinstance(module, nn.InstanceNorm2d) and module.track_running_stats:
        norm.running_mean, norm.running_var = module.running_mean, module.running_var
    return norm.train(module.training)


@dataclass(eq=False)
class _SwappingForward:
    """For a module whose own code makes a call that is swapped."""

    module: nn.Module
    target: Target

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Swapping(self.target):
            return type(self.module).forward(self.module, *args, **kwargs)


class _Swapping(TorchFunctionMode):
    def __init__(self, target: Target, note: Callable[[str, str], None] = lambda old, new: None) -> None:
        super().__init__()
        self._target, self._note = target, note

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if name == "interpolate":
            kwargs = self._resize_options(kwargs)
        elif name in _ACTIVATIONS and not self._target.has(ops.Pointwise(name)):
            self._note(name, _ACTIVATIONS[name][0])
            result, is_in_place = _ACTIVATIONS[name][1](args[0]), func.__name__.endswith("_") or kwargs.get("inplace")
            return args[0].copy_(result) if is_in_place and isinstance(args[0], Tensor) else result
        return func(*args, **kwargs)

    def _resize_options(self, given: dict[str, Any]) -> dict[str, Any]:
        mode = given.get("mode")
        if mode in ("bilinear", "bicubic"):
            nearest = "bilinear" if self._target.has(ops.Resize("bilinear", 2)) else "nearest"
            if mode != nearest or given.get("align_corners"):
                self._note(mode + " with align_corners" * bool(given.get("align_corners")), nearest)
                return given | {"mode": nearest, "align_corners": None}
        return given


def _hard_sigmoid(x: Tensor, slope: float = 1 / 6) -> Tensor:
    return F.relu6(x * (6 * slope) + 3) / 6


_ACTIVATIONS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    **dict.fromkeys(("silu", "hardswish", "gelu", "mish", "elu"), ("relu", torch.relu)),
    "hardsigmoid": ("relu6", _hard_sigmoid),
    "sigmoid": ("relu6", partial(_hard_sigmoid, slope=0.2)),
    "tanh": ("relu6", partial(torch.clamp, min=-1, max=1)),
}
