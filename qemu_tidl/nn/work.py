"""How much of a model's work is in convolutions and linear layers, and what share of that stays on the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.overrides import TorchFunctionMode

from qemu_tidl.graph.share import HostShare


@dataclass(frozen=True)
class Work:
    layers: int = 0
    macs: int = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.layers + other.layers, self.macs + other.macs)

    def __sub__(self, other: "Work") -> "Work":
        return Work(self.layers - other.layers, self.macs - other.macs)


class WorkCounter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.work = Work()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if (name.startswith("conv") and name.endswith("d")) or name == "linear":
            x, weight = (*args, *(kwargs[key] for key in ("input", "weight") if kwargs and key in kwargs))[:2]
            self.work += Work(1, (x if "transpose" in name else result).numel() * weight.shape[1:].numel())
        return result


def host_share(host: Work, whole: Work, frames: int) -> HostShare:
    return HostShare(host.layers, whole.layers, host.macs // frames, whole.macs // frames)
