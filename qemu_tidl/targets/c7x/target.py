"""The `c7x` target: the wiring of its rules to the shared interface."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Graph, Layer
from qemu_tidl.targets.base import (
    HOST_FIX,
    ONNX_FILE,
    Finding,
    Formula,
    LayerPlan,
    Network,
    Operand,
    Span,
    Statistics,
    Target,
    unlisted,
)
from qemu_tidl.targets.c7x import compiler, limits, shift_path, steering, stretching, tables
from qemu_tidl.targets.c7x.device import Device
from qemu_tidl.targets.c7x.record import C7xRecord, Coded, Declared, Job, Peaks, Role, as_convolution, f32

_PIXELS = (0, 255)


@dataclass(frozen=True)
class C7x(Device, Target):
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

    @property
    def offers_mixed_precision(self) -> bool:
        return self.bits == 8

    def widths(self, graph: Graph) -> dict[int, int]:
        return {
            i: role.bits for layer, role in zip(graph.layers, self.roles(graph), strict=True) for i in layer.outputs
        }

    def with_16_bits(self, layers: Sequence[str]) -> "C7x":
        return replace(self, layers_16bit=(*self.layers_16bit, *layers))

    @property
    def merges_slope(self) -> bool:
        return False

    @property
    def most_joined(self) -> int:
        return limits.MOST_JOINED

    def usable_peaks(self, op: ops.Op) -> Span:
        """On the shift path, an input's scale is at most 128."""
        is_coarse = isinstance(op, ops.Input) and self.scale_type != 4 and self.bits == 8
        return 0.125 if is_coarse else 2.0**-10, 2.0**20

    def rounds_like(self, other: Target) -> bool:
        return isinstance(other, C7x) and (other.bits, other.scale_type, other.layers_16bit) == (
            self.bits,
            self.scale_type,
            self.layers_16bit,
        )

    def has(self, op: ops.Op) -> bool:
        return not unlisted(op, limits.LISTED)

    def lacks(self, operation: str, description: str) -> str:
        """TIDL-RT has most operators, and gains more with each release."""
        return f"qemu_tidl emulates no {description} for this device"

    def supports(self, op: ops.Op, shape: ops.Shape) -> bool:
        return limits.supports(self, op, shape)

    def merges_pool(self, layer: Layer, pool: ops.Pool, shape: ops.Shape) -> bool:
        return False

    def needs_tail(self, op: ops.Op, has_extras: bool) -> bool:
        return False

    def drifts(self, layer: Layer, shape: ops.Shape) -> bool:
        is_stretched = self.scale_type == 1 and layer.activation is Activation.RELU6
        return is_stretched or shift_path.average_drift(layer.op, shape, self.bits) != 1

    def conversions(self, op: ops.Op, inputs: Sequence[Format]) -> Sequence[Span | None]:
        return [None] * len(inputs)

    def violations(self, graph: Graph) -> list[Finding]:
        return limits.violations(self, graph)

    def hazards(self, network: Network) -> list[Finding]:
        return limits.hazards(network)

    def placements(self, graph: Graph) -> list[Role | None]:
        pairs = zip(graph.layers, self.roles(graph), strict=True)
        return [role if layer.op.has_range and role != self.lone_role(layer) else None for layer, role in pairs]

    def plan(
        self, layer: Layer, placement: Role | None, inputs: Sequence[Operand], statistics: Statistics, span: Span | None
    ) -> LayerPlan:
        if cause := unlisted(layer.op, (*limits.LISTED, ops.Dropout, ops.Detach, ops.Detour)):
            raise TidlError(f"{cause}. {HOST_FIX}")
        (lowest, highest, bias, slope), role, peaks = statistics, Role(*placement or self.lone_role(layer)), Peaks()
        if lowest is not None:
            peaks = Peaks(np.maximum(-lowest, highest), *(f32(0 if x is None else abs(x).max()) for x in (bias, slope)))
        job = Job(as_convolution(layer.op), inputs, Declared(None, None, bias, slope), peaks, role, self.options)
        drift, factor, changes = 1.0, 1.0, {}  # type: float, float, steering.Changes
        if isinstance(layer.op, ops.Input) and span == _PIXELS and not role.shares_converters:
            job = replace(job, declared=Declared(arrives=Format(1, False, job.bits)))
        elif layer.op.has_range:
            if isinstance(layer.op, ops.Pointwise):
                span = tables.covered(layer.op, inputs[0].format)
            elif isinstance(layer.op, ops.AxisSoftmax):
                span = span or (0.0, 1.0)
            elif span is None:  # a PReLU without a range of its own
                reach = max(map(abs, inputs[0].format.span)) * max(1.0, float(peaks.slope))
                span = -reach, reach
            low, high = max(span[0], layer.activation.bounds[0]), min(span[1], layer.activation.bounds[1])
            drift = stretching.drift_of(job, (low, high))
            job, factor = stretching.in_declared_units(job, drift)
            job, changes = steering.arranged(job, (low / drift, high / drift), layer.activation.bounds[1])
        record = stretching.in_true_units(compiler.derive(job), drift)
        grid = record.grid and replace(record.grid, **changes | {"factor": factor * changes.get("factor", 1.0)})
        return LayerPlan(record.formula, grid, (job, drift, record))

    def encode(self, plan: LayerPlan, weight: np.ndarray | None) -> C7xRecord:
        """The compiler's own rules run once more, now on the weights that the files will hold."""
        job, drift, record = plan.notes
        if plan.grid is None or weight is None:
            return record
        written = plan.grid.moved(weight) if job.step is None else Coded(plan.grid.codes(weight), job.step)
        return stretching.in_true_units(
            compiler.derive(replace(job, declared=replace(job.declared, weight=written))), drift
        )

    def formula(self, layer: Layer, inputs: Sequence[Operand], record: C7xRecord) -> Formula:
        return record.formula

    def describe(self, layer: Layer, record: C7xRecord, formula: Formula | None) -> dict[str, Any]:
        output, shift = record.formula.output, record.formula.shift
        settings: dict[str, Any] = {"tensorScale": float(f"{output.inverse_scale:.6g}"), "zeroPoint": output.zero_point}
        if record.declared.bounds is not None:
            low, high, _ = record.declared.range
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
