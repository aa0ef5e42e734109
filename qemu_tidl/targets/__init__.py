"""The devices. A target is a frozen value that supplies arithmetic, limits and files."""

from qemu_tidl.targets.base import Target
from qemu_tidl.targets.c7x import C7x
from qemu_tidl.targets.eve import Eve

__all__ = ["C7x", "Eve", "Target"]
