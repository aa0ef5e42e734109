"""What TI's two files store for one layer, beyond its op."""

from dataclasses import dataclass

import numpy as np

from qemu_tidl.targets.base import Array

INT32_MAX = 2**31 - 1
UNCALIBRATED = (INT32_MAX, -INT32_MAX - 1)

# What an export stays within, as TI's own files do. The widths of the device's registers are unknown.
MIN_Q, MAX_Q = 15, 65280
MAX_MULTIPLIER = 24504
MAX_BIAS_FACTOR = 8160
MAX_ELTWISE_GAIN = 1163
# Three layers of TI's go further.
LOWEST_KNOWN_Q, HIGHEST_KNOWN_BIAS_FACTOR = 12, 12616


@dataclass(frozen=True)
class Codes:
    """One parameter tensor. The file holds `values + zero`, and `q` is TI's scale for it."""

    values: Array
    """None in a plan, and if the parameter file was not given."""
    q: int
    zero: int = 0


@dataclass(frozen=True)
class EveRecord:
    signed: bool
    """The element type of the output."""
    range: tuple[int, int] = UNCALIBRATED
    """The smallest and the largest accumulator."""
    margin: int = 0
    """The percentage by which range history widens `range`. No file stores it."""
    input_q: int = 0
    weight: Codes | None = None
    bias: Codes | None = None
    slope: Codes | None = None
    priors: np.ndarray | None = None
    prior_count: int = 0
    group: int = 1
    """The layer group, which picks the core: by convention 1 is EVE and 2 the DSP."""
    dense_kernel: bool = False
