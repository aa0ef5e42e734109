"""Between the model's device and the host, where scales are worked out in plain numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def uploaded(values: Any, device: torch.device, dtype: Any = np.float32) -> Tensor:
    """Without waiting for the device."""
    return torch.from_numpy(np.array(values, dtype, order="C")).to(device, non_blocking=True)


def on_host(values: Sequence[Any]) -> list[Any]:
    """With each tensor as a NumPy array, in one wait for a GPU. Those of the CPU share their memory."""
    remote = [x for x in values if isinstance(x, Tensor) and not x.is_cpu]
    if remote:
        flat = _fetched(torch.cat([x.detach().flatten() for x in remote]))
        copies = iter(flat.split([x.numel() for x in remote]))
        values = [next(copies).view(x.shape) if isinstance(x, Tensor) and not x.is_cpu else x for x in values]
    return [x.numpy(force=True) if isinstance(x, Tensor) else x for x in values]


def _fetched(values: Tensor) -> Tensor:
    return values.cpu()


class LaggingReadback:
    """On a GPU it answers with the previous call's values, since asking for this call's would drain the queue."""

    def __init__(self) -> None:
        self._pending: tuple[Tensor, torch.cuda.Event] | None = None

    def __call__(self, values: Tensor) -> np.ndarray:
        if not values.is_cuda:
            return on_host([values])[0]
        previous, arrived = self._pending, torch.cuda.Event()
        self._pending = values.to("cpu", non_blocking=True), arrived
        arrived.record(torch.cuda.current_stream(values.device))
        copy, arrived = previous or self._pending
        if not arrived.query():
            arrived.synchronize()
        return copy.numpy()
