"""The `c7x` target: its settings, and the wiring of its rules to the shared interface."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar

import numpy as np

from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.arrays import Array, rows
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph, Layer
from qemu_tidl.targets.base import ONNX_FILE, Finding, Kernel, Network, Operand, Parameters, Span, Target
from qemu_tidl.targets.c7x import compiler, handover, limits, stretching
from qemu_tidl.targets.c7x.record import C7xRecord, Given, Job, Options, Peaks, Role, as_convolution, f32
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
        return list(_roles(self, graph).values())

    def is_wide(self, layer: Layer) -> bool:
        """Whether the user asked for it at 16 bits."""
        return self.bits == 16 or not {layer.name, *layer.sources}.isdisjoint(self.layers_16bit)

    def _role(self, layer: Layer) -> Role:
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

    def for_layer(self, graph: Graph, layer: Layer) -> "C7x":
        role = _roles(self, graph)[layer.outputs]
        if not compiler.has_range(layer.op) or role == self._role(layer):
            return self
        return _Cast(self.soc, self.bits, self.scale_type, self.firmware, self.layers_16bit, role)

    def summarize(self, parameters: Parameters) -> list[Array]:
        """The largest magnitude of each output channel's weights, then of the bias and the slope that there are."""
        weight, *others = parameters
        if weight is None:
            return []
        return [rows(weight).abs().amax(1), *(abs(values).max() for values in others if values is not None)]

    def quantize(
        self, layer: Layer, inputs: Sequence[Operand], parameters: Parameters, summary: np.ndarray, span: Span | None
    ) -> C7xRecord:
        given, peaks = Given(None, *parameters), Peaks()
        if given.weight is not None:
            others = iter(summary[len(given.weight) :])
            bias, slope = (f32(0) if values is None else next(others) for values in (given.bias, given.slope))
            peaks = Peaks(summary[: len(given.weight)], bias, slope)
        job = Job(as_convolution(layer.op), inputs, given, peaks, self._role(layer), self.options)
        if not compiler.has_range(layer.op):
            return compiler.derive(job)
        if isinstance(layer.op, ops.Input) and span == _PIXELS and not job.role.shares_converters:
            return compiler.derive(replace(job, given=Given(arrives=Format(1, False, job.bits))))
        if span is None:  # a PReLU without a range of its own
            reach = max(map(abs, inputs[0].format.span)) * max(1.0, float(peaks.slope))
            span = -reach, reach
        low, high = max(span[0], layer.activation.bounds[0]), min(span[1], layer.activation.bounds[1])
        drift = stretching.drift_of(job, (low, high))
        job = stretching.in_declared_units(job, drift)
        job = handover.arranged(job, (low / drift, high / drift), layer.activation.bounds[1])
        return stretching.in_true_units(compiler.derive(job), drift)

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

    def legalize(self, network: Network) -> Network:
        return replace(network, records=tuple(record.on_host() for record in network.records))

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


@dataclass(frozen=True)
class _Cast(C7x):
    """The target for one layer whose neighbours matter."""

    role: Role = field(default_factory=Role)

    def _role(self, layer: Layer) -> Role:
        return self.role


@lru_cache(maxsize=2)
def _roles(target: C7x, graph: Graph) -> dict[tuple[int, ...], Role]:
    """By each layer's outputs."""

    def ties(layer: Layer) -> bool:  # TI's inference fails on a signed average from 16 bits to 8
        return keeps_width(layer) or isinstance(layer.op, ops.Pool)

    named = (data_id for layer in graph.layers if target.is_wide(layer) for data_id in layer.outputs)
    roles = target.paths.roles(graph, wide_tensors(graph, named, ties))
    for_inputs = {"asymmetric": False, "centred": False, "shares_converters": len(graph.inputs) > 1}
    return {
        layer.outputs: role if layer.inputs else role._replace(**for_inputs)
        for layer, role in zip(graph.layers, roles, strict=True)
    }
