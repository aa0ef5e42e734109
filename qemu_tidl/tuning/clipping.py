"""Choose a range that cuts off a few large values, so that all the others get finer steps."""

import torch
from torch import Tensor

_BINS = 512
# Clipping errs in one direction on neighbouring pixels at once, which later layers do not average away.
_CLIPPING_PENALTY = 8.0


def best_share(magnitudes: Tensor, reach: float, levels: int) -> float:
    """The share of `reach` that has the least squared error, when it is covered by `levels` steps."""
    if reach <= 0:
        return 1.0
    flat = magnitudes.permute(0, 2, 3, 1).flatten()
    # The histogram leaves out zeros, which are exact under any step.
    counts = torch.histc(flat, _BINS, reach * 1e-6, reach).double().cpu()
    centres = (torch.arange(_BINS) + 0.5) / _BINS
    shares = torch.arange(_BINS // 8, _BINS + 1) / _BINS
    excess = (centres - shares[:, None]).clamp(min=0).double()
    errors = _CLIPPING_PENALTY * excess.square() @ counts + counts.sum() * (shares / levels).square() / 12
    return float(shares[len(shares) - 1 - errors.flip(0).argmin()])
