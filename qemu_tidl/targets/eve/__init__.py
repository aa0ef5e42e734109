"""TIDL 1.x, on the EVE and C66x cores of TDA2 and AM57x."""

from qemu_tidl.targets.eve.target import Eve

__all__ = ["Eve"]
