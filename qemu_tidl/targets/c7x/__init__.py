"""TIDL-RT on the C7x and its matrix accelerator: TDA4, AM62A, AM67A, AM68A and AM69A."""

from qemu_tidl.targets.c7x.target import C7x

__all__ = ["C7x"]
