"""Choose a range that cuts off a few large values, so that all the others get finer steps."""

import torch
from torch import Tensor

_BINS = 512
# Clipping errs in one direction on neighbouring pixels at once, which later layers do not average away.
_CLIPPING_PENALTY = 4.0


def best_share(magnitudes: Tensor, reach: float, levels: int, spread: float) -> float:
    """The multiple of `reach` to cover with `levels` steps, for the least squared error on data like this."""
    if reach <= 0:
        return 1.0
    flat = magnitudes.permute(0, 2, 3, 1).flatten()
    # The histogram leaves out zeros, which are exact under any step.
    counts = torch.histc(flat, _BINS, reach * 1e-6, reach).double().cpu()
    centres = (torch.arange(_BINS) + 0.5) / _BINS
    shares = 2 ** (torch.arange(-96, 49) / 32)
    # Other data will have larger and smaller peaks, so weigh the histogram at several stretches.
    deviations = torch.linspace(-1, 1, 5)
    stretched = centres * (deviations[:, None, None] * spread).exp()
    chances = (-2 * deviations.square()).softmax(0).double()
    clipped = chances @ ((stretched - shares[:, None]).clamp(min=0).double().square() @ counts)
    errors = _CLIPPING_PENALTY * clipped + counts.sum() * (shares / levels).square() / 12
    return float(shares[len(shares) - 1 - errors.flip(0).argmin()])
