"""The `c7x` target: its settings, and the wiring of its rules to the shared interface."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph, Layer
from qemu_tidl.targets.base import (
    ONNX_FILE,
    Finding,
    Kernel,
    LayerPlan,
    Network,
    Operand,
    Span,
    Statistics,
    Target,
    unlisted,
)
from qemu_tidl.targets.c7x import compiler, handover, limits, stretching
from qemu_tidl.targets.c7x.record import C7xRecord, Coded, Given, Job, Options, Peaks, Role, as_convolution, f32
from qemu_tidl.targets.c7x.roles import Paths, keeps_width, kind_of, wide_tensors

SOCS = {
    "tda4vm": ("j721e", "am68pa"),
    "am62a": (),
    "am67a": ("j722s",),
    "am68a": ("j721s2",),
    "am69a": ("j784s4",),
}
"""Each SoC's other names."""

_PIXELS = (0, 255)


def soc_named(name: str) -> str | None:
    name = name.strip().lower()
    return next((soc for soc, aliases in SOCS.items() if name in (soc, *aliases)), None)


@dataclass(frozen=True)
class C7x(Target):
    """TIDL-RT on TDA4VM, AM62A, AM67A, AM68A and AM69A.

    Args:
        soc: one of those, or its other name, such as J721E.
        bits: 8 or 16, for weights and activations.
        scale_type: TI's `quantization_scale_type`. 4 has zero points and a multiplier per channel, and is the default
            where it exists. 0 has free scales and a shift, and is the default on TDA4VM. 1 has power-of-two scales.
        firmware: TI's `c7x_firmware_version`, which decides the layers that type 4 applies to.
        layers_16bit: names of modules or layers to run at 16 bits in an 8-bit network.
    """

    name: ClassVar[str] = "c7x"
    folder_version: ClassVar[int] = 2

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

    @property
    def offers_mixed_precision(self) -> bool:
        return self.bits == 8

    def with_16_bits(self, layers: Sequence[str]) -> "C7x":
        return replace(self, layers_16bit=(*self.layers_16bit, *layers))

    @property
    def merges_slope(self) -> bool:
        return False

    @property
    def most_joined(self) -> int:
        return limits.MOST_JOINED

    @cached_property
    def options(self) -> Options:
        """Those of an export. Under type 4 no accuracy level keeps the scales."""
        assert self.scale_type is not None
        prequantized = self.scale_type == 4 and self.bits == 8 and not self.layers_16bit
        return Options(self.scale_type, self.scale_type == 1, prequantized, self.soc != "tda4vm")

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

    def _lone_role(self, layer: Layer) -> Role:
        """For a layer whose neighbours are not known."""
        bits = 16 if self.is_wide(layer) else 8
        return Role(bits, self.paths.can_multiply(kind_of(layer.op), bits))

    def supports(self, op: ops.Op, shape: ops.Shape) -> bool:
        return limits.supports(self, op, shape)

    def merges_pool(self, layer: Layer, pool: ops.Pool, shape: ops.Shape) -> bool:
        return False

    def needs_tail(self, op: ops.Op, has_extras: bool) -> bool:
        return False

    def conversions(self, op: ops.Op, inputs: Sequence[Format]) -> Sequence[Span | None]:
        return [None] * len(inputs)

    def violations(self, graph: Graph) -> list[Finding]:
        return limits.violations(self, graph)

    def hazards(self, network: Network) -> list[Finding]:
        return limits.hazards(network)

    def placements(self, graph: Graph) -> list[Role | None]:
        pairs = zip(graph.layers, self.roles(graph), strict=True)
        return [role if layer.op.has_range and role != self._lone_role(layer) else None for layer, role in pairs]

    def plan(
        self, layer: Layer, placement: Role | None, inputs: Sequence[Operand], statistics: Statistics, span: Span | None
    ) -> LayerPlan:
        if cause := unlisted(layer.op, (*limits.LISTED, ops.Dropout, ops.Detach)):
            raise TidlError(f"{cause}. {limits.CUT}")
        (lowest, highest, bias, slope), role, peaks = statistics, placement or self._lone_role(layer), Peaks()
        if lowest is not None:
            peaks = Peaks(np.maximum(-lowest, highest), *(f32(0 if x is None else abs(x).max()) for x in (bias, slope)))
        job = Job(as_convolution(layer.op), inputs, Given(None, None, bias, slope), peaks, role, self.options)
        drift, factor, changes = 1.0, 1.0, {}  # type: float, float, handover.Changes
        if isinstance(layer.op, ops.Input) and span == _PIXELS and not role.shares_converters:
            job = replace(job, given=Given(arrives=Format(1, False, job.bits)))
        elif layer.op.has_range:
            if span is None:  # a PReLU without a range of its own
                reach = max(map(abs, inputs[0].format.span)) * max(1.0, float(peaks.slope))
                span = -reach, reach
            low, high = max(span[0], layer.activation.bounds[0]), min(span[1], layer.activation.bounds[1])
            drift = stretching.drift_of(job, (low, high))
            job, factor = stretching.in_declared_units(job, drift)
            job, changes = handover.arranged(job, (low / drift, high / drift), layer.activation.bounds[1])
        record = stretching.in_true_units(compiler.derive(job), drift)
        grid = record.grid and replace(record.grid, **changes | {"factor": factor * changes.get("factor", 1.0)})
        return LayerPlan(record.kernel, grid, (job, drift, record))

    def encode(self, plan: LayerPlan, weight: np.ndarray | None) -> C7xRecord:
        """The compiler's own rules run once more, now on the weights that the files will hold."""
        job, drift, record = plan.notes
        if plan.grid is None or weight is None:
            return record
        written = plan.grid.moved(weight) if job.step is None else Coded(plan.grid.codes(weight), job.step)
        return stretching.in_true_units(compiler.derive(replace(job, given=replace(job.given, weight=written))), drift)

    def kernel(self, layer: Layer, inputs: Sequence[Operand], record: C7xRecord) -> Kernel:
        return record.kernel

    def describe(self, layer: Layer, record: C7xRecord, kernel: Kernel | None) -> dict[str, Any]:
        output, shift = record.kernel.output, record.kernel.shift
        settings: dict[str, Any] = {"tensorScale": float(f"{output.inverse_scale:.6g}"), "zeroPoint": output.zero_point}
        if record.given.bounds is not None:
            low, high, _ = record.given.range
            settings |= {"min": float(f"{low:.6g}"), "max": float(f"{high:.6g}")}
            settings["path"] = "multiplier" if record.multiplies else "shift"
            if not record.multiplies:
                settings["roundBits"] = record.stored.get("shift", shift)
        return settings

    # These import onnx, which is slow.

    def write(self, network: Network) -> dict[str, bytes]:
        from qemu_tidl.targets.c7x import export_files

        return export_files.write(self, network)

    def read(self, file: Callable[[str], bytes]) -> Network:
        from qemu_tidl.targets.c7x.stand_in import compile_files

        return replace(compile_files(file, self.soc), target=self)

    def counterparts(self, network: Network, stored: Network) -> dict[int, int]:
        from qemu_tidl.targets.c7x import export_files

        return export_files.counterparts(network, stored)

    def rewritten(self, files: dict[str, bytes]) -> Iterator[dict[str, bytes]]:
        from qemu_tidl.targets.c7x import export_files

        yield files | {ONNX_FILE: export_files.after_onnxruntime(files[ONNX_FILE])}

    def companions(self, network: Network, onnx_operators: set[str]) -> dict[str, bytes]:
        from qemu_tidl.targets.c7x import export_files

        return export_files.companions(network)

    def trace_file(self, data_id: int, values: np.ndarray) -> tuple[str, bytes]:
        channels, height, width = values.shape
        return f"tidl_trace_{data_id:04}_0001_0001_00001_{channels:05}_{width:05}x{height:05}.y", values.tobytes()
