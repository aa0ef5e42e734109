"""The settings of a C7x target, and what follows from them alone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from qemu_tidl.errors import TidlError
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph, Layer
from qemu_tidl.targets.c7x.record import Options, Role
from qemu_tidl.targets.c7x.roles import Paths, keeps_width, kind_of, wide_tensors

SOCS = {
    "tda4vm": ("j721e", "am68pa"),
    "am62a": (),
    "am67a": ("j722s",),
    "am68a": ("j721s2",),
    "am69a": ("j784s4",),
}
"""Each SoC's other names."""


def soc_named(name: str) -> str | None:
    name = name.strip().lower()
    return next((soc for soc, aliases in SOCS.items() if name in (soc, *aliases)), None)


@dataclass(frozen=True)
class Device:
    soc: str = "am68a"
    bits: int = 8
    scale_type: int | None = None
    firmware: str = "11_02_04_00"
    layers_16bit: Sequence[str] = ()

    def __post_init__(self) -> None:
        soc, version = soc_named(str(self.soc)), re.split(r"[._]", str(self.firmware).strip())
        if soc is None:
            raise TidlError(f"C7x's soc is {self.soc!r}; it must be one of {', '.join(SOCS)}.")
        if self.bits not in (8, 16):
            raise TidlError(f"C7x's bits is {self.bits!r}; it must be 8 or 16.")
        scale_types = (0, 1) if soc == "tda4vm" else (4, 0, 1)
        if self.scale_type not in (None, *scale_types):
            raise TidlError(f"C7x's scale_type is {self.scale_type!r}; on {soc} it must be one of {scale_types}.")
        if not (2 <= len(version) <= 4 and all(re.fullmatch("[0-9]{1,2}", part) for part in version)):
            raise TidlError(f"C7x's firmware is {self.firmware!r}; it must be a version such as '11_02_04_00'.")
        names = [self.layers_16bit] if isinstance(self.layers_16bit, str) else self.layers_16bit
        settled = {
            "soc": soc,
            "bits": int(self.bits),
            "scale_type": int(scale_types[0] if self.scale_type is None else self.scale_type),
            "firmware": "_".join(part.zfill(2) for part in [*version, "0", "0"][:4]),
            "layers_16bit": tuple(sorted(set(map(str, names)))),
        }
        for key, value in settled.items():
            object.__setattr__(self, key, value)

    @cached_property
    def options(self) -> Options:
        """Those of an export. Under type 4 no accuracy level keeps the scales."""
        assert self.scale_type is not None
        prequantized = self.scale_type == 4 and self.bits == 8 and not self.layers_16bit
        return Options(self.scale_type, self.scale_type == 1, prequantized, self.soc)

    @cached_property
    def paths(self) -> Paths:
        return Paths(self.soc, self.options.scale_type, self.firmware)

    def roles(self, graph: Graph) -> list[Role]:
        def ties(layer: Layer) -> bool:  # TI's inference fails on a signed average from 16 bits to 8
            return keeps_width(layer) or isinstance(layer.op, ops.Pool)

        named = (data_id for layer in graph.layers if self.is_wide(layer) for data_id in layer.outputs)
        roles = self.paths.roles(graph, wide_tensors(graph, named, ties))
        of_inputs = {"asymmetric": False, "centred": False, "shares_converters": len(graph.inputs) > 1}
        return [role if x.inputs else role._replace(**of_inputs) for x, role in zip(graph.layers, roles, strict=True)]

    def is_wide(self, layer: Layer) -> bool:
        """Whether the user asked for it at 16 bits."""
        return self.bits == 16 or not {layer.name, *layer.sources}.isdisjoint(self.layers_16bit)

    def lone_role(self, layer: Layer) -> Role:
        """For a layer whose neighbours are not known."""
        bits = 16 if self.is_wide(layer) else 8
        return Role(bits, self.paths.can_multiply(kind_of(layer.op), bits))
