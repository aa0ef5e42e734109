"""The `eve` target: its settings, and the wiring of its rules to the shared interface."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.files import PathLike, read_bytes, refuse_torn
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph, Layer
from qemu_tidl.graph.window import Window
from qemu_tidl.targets.base import Finding, Formula, History, LayerPlan, Network, Operand, Span, Statistics, Target
from qemu_tidl.targets.eve import (
    arithmetic,
    companions,
    hazards,
    layout,
    limits,
    net_reader,
    net_writer,
    param_file,
    quantizer,
    ti_quantizer,
    tuned_quantizer,
)
from qemu_tidl.targets.eve.legalize import has_spare_plane, legalize
from qemu_tidl.targets.eve.record import MAX_ELTWISE_GAIN, EveRecord

_MERGEABLE_POOL = Window((2, 2), (2, 2))
_MAX_NET_BYTES = 1 << 28


@dataclass(frozen=True)
class Eve(Target):
    """TIDL 1.x on TDA2 and AM57x.

    Args:
        weight_bits: 4 to 12. Activations always have 8 bits.
        quantizer: "tuned" picks scales that the device applies accurately; "ti" is TI's import tool's.
        round_add: TI's `quantRoundAdd`, for the "ti" quantizer.
        layout: the net file's layout: "B" for TIDL 01.02 and tidl-api 1.3 on, "A" for earlier releases.
    """

    name: ClassVar[str] = "eve"

    weight_bits: int = 8
    quantizer: Literal["tuned", "ti"] = "tuned"
    round_add: int = 50
    layout: Literal["A", "B"] = "B"

    def __post_init__(self) -> None:
        allowed: dict[str, tuple[Sequence[object], str]] = {
            "weight_bits": (range(4, 13), "4 to 12"),
            "quantizer": (("tuned", "ti"), '"tuned" or "ti"'),
            "round_add": (range(101), "0 to 100"),
            "layout": (("A", "B"), '"A" or "B"'),
        }
        for name, (values, text) in allowed.items():
            if getattr(self, name) not in values:
                raise TidlError(f"Eve's {name} is {getattr(self, name)!r}; it must be {text}.")

    @property
    def drops_dead_channels(self) -> bool:
        return self.quantizer == "tuned"

    @property
    def has_coarse_weights(self) -> bool:
        return self.weight_bits < 8

    @property
    def has_symmetric_weights(self) -> bool:
        return False

    def usable_peaks(self, op: ops.Op) -> Span:
        """From the largest and the smallest Q that TI's files show."""
        return (0.125, 1024.0) if self.quantizer == "tuned" else super().usable_peaks(op)

    def rounds_like(self, other: Target) -> bool:
        return isinstance(other, Eve) and replace(other, layout=self.layout) == self

    @property
    def most_groups(self) -> int:
        return limits.MOST_GROUPS

    def has(self, op: ops.Op) -> bool:
        return not limits.absence(op)

    def lacks(self, operation: str, description: str) -> str:
        is_absent = operation.lower().replace("_", "").partition(" ")[0] in limits.ABSENT
        return (
            f"the device has no {description}"
            if is_absent
            else f"qemu_tidl has no form of {description} for this device"
        )

    def supports(self, op: ops.Op, shape: ops.Shape) -> bool:
        match op:
            case ops.Conv():
                return op.window.is_even
            case ops.Deconv():
                return op.depthwise and op.window.stride == (2, 2)
        # TI's library was seen to lose Q in a Crop, which ruins every layer behind it.
        return not isinstance(op, ops.Crop | ops.Resize)

    def merges_pool(self, layer: Layer, pool: ops.Pool, shape: ops.Shape) -> bool:
        is_even = shape[1] % 2 == shape[2] % 2 == 0
        return isinstance(layer.op, ops.Conv) and is_even and replace(pool.window, rounding="floor") == _MERGEABLE_POOL

    def needs_tail(self, op: ops.Op, has_extras: bool) -> bool:
        # No file of TI's has a Deconv2D with a bias or a ReLU. A product's Q is not its true scale.
        return (isinstance(op, ops.Deconv) and has_extras) or op == ops.Eltwise("product")

    def drifts(self, layer: Layer, shape: ops.Shape) -> bool:
        is_average = isinstance(layer.op, ops.Pooling) and layer.op.accumulates
        return is_average and self.quantizer == "tuned" and abs(arithmetic.average_error(layer.op, shape)) > 0.01

    def conversions(self, op: ops.Op, inputs: Sequence[Format]) -> Sequence[Span | None]:
        """Element-wise and Concat inputs must share an element type, and a sum's gains must stay in bounds."""
        signed = any(format.signed for format in inputs)
        reaches = [format.span[1] for format in inputs]
        least = 0.0
        if isinstance(op, ops.Eltwise) and op.kind != "product":
            margin = 1.02 + 2 / min(map(arithmetic.q_of, inputs))  # for drift, and for the flooring of a small Q
            least = max(reaches) * 256 / MAX_ELTWISE_GAIN * margin
        return [
            None if format.signed == signed and reach >= least else (-max(reach, least) * signed, max(reach, least))
            for format, reach in zip(inputs, reaches, strict=True)
        ]

    def violations(self, graph: Graph) -> list[Finding]:
        return limits.violations(graph)

    def hazards(self, network: Network) -> list[Finding]:
        return hazards.hazards(network)

    def plan(
        self, layer: Layer, placement: None, inputs: Sequence[Operand], statistics: Statistics, span: Span | None
    ) -> LayerPlan:
        if span is None or isinstance(layer.op, ops.Concat):
            record, grid = quantizer.record_without_range(layer.op, inputs), None
        elif isinstance(layer.op, ops.Input):
            record, grid = quantizer.input_record(span, limit_q=self.quantizer == "tuned"), None
        else:
            request = quantizer.Request(layer, inputs, statistics, span, self.weight_bits)
            is_ti = self.quantizer == "ti"
            record, grid = (
                ti_quantizer.quantize(request, self.round_add) if is_ti else tuned_quantizer.quantize(request)
            )
        return LayerPlan(arithmetic.formula(layer, inputs, record), grid, record)

    def encode(self, plan: LayerPlan, weight: np.ndarray | None) -> EveRecord:
        record = plan.notes
        if plan.grid is None or weight is None:
            return record
        return replace(record, weight=replace(record.weight, values=plan.grid.codes(weight)))

    def formula(self, layer: Layer, inputs: Sequence[Operand], record: EveRecord) -> Formula:
        return arithmetic.formula(layer, inputs, record)

    def calibrated(
        self, layer: Layer, inputs: Sequence[Operand], record: EveRecord, seen: tuple[int, int] | None
    ) -> EveRecord:
        return arithmetic.calibrated(layer, inputs, record, seen)

    def after_frame(
        self, layer: Layer, record: EveRecord, seen: tuple[int, int], history: History, frame: int
    ) -> EveRecord:
        return arithmetic.after_frame(layer, record, seen, history, frame)

    def describe(self, layer: Layer, record: EveRecord, formula: Formula | None) -> dict[str, Any]:
        settings: dict[str, Any] = {"Q": arithmetic.q_of(formula.output)} if formula else {}
        settings["group"] = record.group
        if layer.op.accumulates and record.range[0] <= record.range[1]:
            settings |= {"min": record.range[0], "max": record.range[1]}
        if isinstance(layer.op, ops.Conv):
            settings["kernel"] = "dense" if record.dense_kernel else "sparse"
        return settings

    def legalize(self, network: Network) -> Network:
        return legalize(network)

    def has_spare_plane(self, network: Network, data_id: int) -> bool:
        return has_spare_plane(network, data_id)

    def write(self, network: Network) -> dict[str, bytes]:
        return {
            "net.bin": net_writer.encode(network, self.weight_bits, self.layout),
            "params.bin": param_file.encode(network, self.weight_bits),
        }

    def read(self, file: Callable[[str], bytes]) -> Network:
        with blame("net.bin"):
            network = decode_net(file("net.bin"))
        with blame("params.bin"):
            return with_parameters(network, file("params.bin"))

    def companions(self, network: Network, onnx_operators: set[str]) -> dict[str, bytes]:
        return companions.configs(network, self.weight_bits, onnx_operators)

    def trace_file(self, data_id: int, values: np.ndarray) -> tuple[str, bytes]:
        """The import tool adds 128 to signed values."""
        stored = values.view(np.uint8) ^ np.uint8(128) if values.dtype == np.int8 else values
        return f"trace_dump_{data_id}_{values.shape[2]}x{values.shape[1]}.y", stored.tobytes()


def decode_net(image: bytes) -> Network:
    graph, records, weight_bits = net_reader.decode(image)
    return Network(Eve(weight_bits, layout=layout.layout_of(image) or "B"), graph, records, image)


def with_parameters(network: Network, content: bytes) -> Network:
    assert isinstance(network.target, Eve)
    return replace(network, records=param_file.decode(network, network.target.weight_bits, content))


def read_files(net: PathLike, params: PathLike | None = None) -> Network:
    """TI's pair of files. Without `params`, the network knows its graph and scales but cannot run."""
    image, content = read_bytes(net, _MAX_NET_BYTES), None if params is None else read_bytes(params)
    refuse_torn([Path(path) for path in (net, params) if path])
    with blame(net):
        if content is not None and layout.layout_of(content) and not layout.layout_of(image):
            raise TidlError(f"this is not a net file, and {params} is one. Swap the two: the net file comes first")
        network = decode_net(image)
    with blame(params):
        return network if content is None else with_parameters(network, content)
