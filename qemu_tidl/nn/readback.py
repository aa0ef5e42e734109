"""Bring a layer's few statistics to the host, where its scales are worked out in plain integers."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qemu_tidl.fixed.arrays import Array, on_host


class Readback:
    """During training on a GPU it answers with the previous call's values, which have long arrived.

    Asking for this call's would drain the GPU's queue at every layer. Scales that are one step old do no
    harm: a weight that has outgrown its grid is clamped to it.
    """

    def __init__(self) -> None:
        self._pending: tuple[Tensor, torch.cuda.Event] | None = None

    def __call__(self, parts: Sequence[Array], may_lag: bool) -> np.ndarray:
        """The parts end to end."""
        previous, self._pending = self._pending, None
        if not any(getattr(part, "is_cuda", False) for part in parts):
            return np.concatenate([on_host(part) for part in parts], axis=None)
        values = torch.hstack(list(parts))
        if not may_lag:
            return on_host(values)
        arrived = torch.cuda.Event()
        self._pending = values.to("cpu", non_blocking=True), arrived
        arrived.record(torch.cuda.current_stream(values.device))
        copy, arrived = previous if previous and previous[0].shape == values.shape else self._pending
        if not arrived.query():
            arrived.synchronize()
        return copy.numpy()
