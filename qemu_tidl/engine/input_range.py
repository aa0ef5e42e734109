"""Whether the input range that the user has stated fits the data."""

from torch import Tensor

from qemu_tidl.errors import TidlError
from qemu_tidl.targets.base import Span

_MOST_CLIPPED = 0.1
_FEWEST_LEVELS = 8


def share_outside(values: Tensor, span: Span) -> float:
    """Of the values, by more than a level."""
    level = (span[1] - span[0]) / 255
    return int(((values < span[0] - level) | (values > span[1] + level)).sum()) / values.numel()


def refuse_misfit_range(name: str, span: Span, seen: Span, outside: float) -> None:
    """`seen` are the data's extremes, and `outside` the share of them that `span` cuts off."""
    levels = (seen[1] - seen[0]) / (span[1] - span[0]) * 255
    if outside > _MOST_CLIPPED or 0 < levels < _FEWEST_LEVELS:
        effect = (
            f"cuts off {outside:.0%} of them" if outside > _MOST_CLIPPED else f"leaves them {levels + 1:.0f} levels"
        )
        raise TidlError(
            f"The data for input '{name}' span {seen[0]:.3g} to {seen[1]:.3g}, and its stated range {span} {effect}. "
            "State the range of the values that the model gets, or leave input_range out."
        )
