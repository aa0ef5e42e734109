"""Compare two sets of layer dumps, and say where and why they differ."""

from qemu_tidl.analysis.compare.comparing import compare
from qemu_tidl.analysis.compare.results import Cause, Comparison, Diagnosis, Difference, Status, TensorComparison

__all__ = ["Cause", "Comparison", "Diagnosis", "Difference", "Status", "TensorComparison", "compare"]
