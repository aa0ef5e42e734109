"""The `c7x` target: its settings, and the wiring of its rules to the shared interface."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar

import numpy as np

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.fixed.arrays import Array, rows
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph, Layer
from qemu_tidl.targets.base import ONNX_FILE, Finding, Kernel, Network, Operand, Parameters, Span, Target
from qemu_tidl.targets.c7x import companions, compiler, handover, limits, prototxt, stretching
from qemu_tidl.targets.c7x.record import C7xRecord, Given, Job, Options, Peaks, Role, as_convolution, f32
from qemu_tidl.targets.c7x.roles import Casting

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
class C7x(Target):
    """TIDL-RT on TDA4VM, AM62A, AM67A, AM68A and AM69A.

    Args:
        soc: one of those, or its other name, such as J721E.
        bits: 8 or 16, for weights and activations.
        scale_type: TI's `quantization_scale_type`. 4 has zero points and a multiplier per channel, and is the default
            where it exists. 1 has power-of-two scales, and is the default on TDA4VM. 0 has free scales and a shift.
        firmware: TI's `c7x_firmware_version`, which decides the layers that type 4 applies to.
        layers_16bit: names of modules or layers to run at 16 bits in an 8-bit network.
    """

    name: ClassVar[str] = "c7x"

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
        scale_types = (1, 0) if soc == "tda4vm" else (4, 1, 0)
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

    @cached_property
    def options(self) -> Options:
        """QDQ files are for type 4 at 8 bits. Under type 4 no accuracy level keeps the scales."""
        assert self.scale_type is not None
        as_qdq = self.scale_type == 4 and self.bits == 8 and not self.layers_16bit
        return Options(self.scale_type, keep_scales=self.scale_type == 1, prequantized=as_qdq)

    def roles(self, graph: Graph) -> list[Role]:
        return list(_roles(self._casting, graph).values())

    @cached_property
    def _casting(self) -> Casting:
        return Casting(self.options.scale_type, self.firmware, self.bits, tuple(self.layers_16bit))

    def _role(self, layer: Layer) -> Role:
        return self._casting.alone(layer)

    def supports(self, op: ops.Op) -> bool:
        return not isinstance(op, ops.Deconv) or limits.deconv_fits(op)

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
        role = _roles(self._casting, graph)[layer.outputs]
        if not compiler.has_range(layer.op) or role == self._casting.alone(layer):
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
        assert span is not None
        low, high = max(span[0], layer.activation.bounds[0]), min(span[1], layer.activation.bounds[1])
        drift = stretching.drift_of(job, (low, high))
        job = handover.arranged(stretching.in_declared_units(job, drift), (low / drift, high / drift))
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
        records = tuple(record.on_host() for record in network.records)
        network = replace(network, records=records)
        return network if self.options.keep_scales else handover.against_headroom(network, self.options)

    def write(self, network: Network) -> dict[str, bytes]:
        from qemu_tidl.targets.c7x import onnx_writer  # onnx is slow to import

        return {
            ONNX_FILE: onnx_writer.encode(network, self.options.prequantized),
            prototxt.FILE: prototxt.encode(network, self.firmware, self.options.scale_type),
            companions.OPTIONS_FILE: companions.compile_options(self, network),
        }

    def read(self, file: Callable[[str], bytes]) -> Network:
        from qemu_tidl.targets.c7x import onnx_reader

        with blame(prototxt.FILE):
            ranges = prototxt.decode(file(prototxt.FILE))
        with blame(ONNX_FILE):
            graph, givens = onnx_reader.decode(file(ONNX_FILE), ranges)
        with blame(companions.OPTIONS_FILE):
            wide = companions.wide_layers(file(companions.OPTIONS_FILE))
        roles = replace(self, layers_16bit=wide).roles(graph)
        return Network(self, graph, tuple(compiler.compile_graph(graph, givens, roles, self.options)))

    def companions(self, network: Network, onnx_operators: set[str]) -> dict[str, bytes]:
        return {companions.LAYER_INFO_FILE: companions.layer_info(network)}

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
def _roles(casting: Casting, graph: Graph) -> dict[tuple[int, ...], Role]:
    """By each layer's outputs."""
    return {layer.outputs: role for layer, role in zip(graph.layers, casting.roles(graph), strict=True)}
