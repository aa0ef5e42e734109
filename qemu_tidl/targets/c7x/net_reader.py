"""A network that TI's compiler has compiled, from its net file."""

from collections.abc import Mapping
from dataclasses import replace
from math import isfinite, prod
from typing import Any

import numpy as np

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Graph, Layer
from qemu_tidl.graph.window import Window
from qemu_tidl.targets.base import Evidence, Formula, Network, Operand
from qemu_tidl.targets.c7x import multiplier_path, net_layout, normalizing, shift_path, tables
from qemu_tidl.targets.c7x.naming import INTEGER_SIDE
from qemu_tidl.targets.c7x.net_layout import Entry
from qemu_tidl.targets.c7x.record import C7xRecord, Declared, Range, f32
from qemu_tidl.targets.c7x.target import C7x

_TYPES = {
    0: "Data", 1: "Convolution", 2: "Pooling", 5: "EltWise", 6: "InnerProduct", 7: "SoftMax", 8: "BatchNorm",
    11: "Deconv2D", 12: "Concat", 14: "Slice", 15: "Crop", 16: "Flatten", 18: "ArgOp", 19: "DetectionOutput",
    21: "Resize", 24: "DepthToSpace", 26: "Pad", 28: "OdOutputReformat", 29: "DataConvert", 32: "Reduce",
    38: "Reshape", 39: "ConstData", 41: "Transpose", 42: "LayerNorm",
}  # fmt: skip
_RELU, _PRELU, _RELU6, _CLIP = 1, 2, 3, 4
_TABLES = {5: "sigmoid", 6: "tanh", 9: "gelu", 10: "leakyrelu", 32: "silu"}
"""The activations whose numbers are known."""
_STORED_TABLE = 4
_JOINS: Any = "product", "sum", "max"
_SCALE_TYPES = {2: 0, 3: 1, 6: 4}
# Whose fields are known only from TI's headers, with no file to check them on.
_UNSEEN = ops.Part | ops.Crop | ops.Resize | ops.ArgMax


class _NotEmulated(Exception):
    pass


def decode(image: bytes, names: Mapping[int, str], port_names: Mapping[int, str], soc: str | None = None) -> Network:
    """The file has no names. By data id, `names` gives those of any layers, and `port_names` those of the ends."""
    entries, version, code = net_layout.entries(image), net_layout.word(image, 0), net_layout.word(image, 32)
    if code not in _SCALE_TYPES or net_layout.word(image, 12) not in (1, 2):
        raise TidlError("qemu_tidl emulates 8 and 16 bits under scale types 0, 1 and 4, and it has other settings")
    device = {0: "am68a" if code == 6 else "tda4vm", 4: "am62a"}.get(image[4], "am68a")
    target = C7x(soc or device, 8 * net_layout.word(image, 12), _SCALE_TYPES[code])
    reader = _Reader(target, entries, names, port_names)
    with np.errstate(all="ignore"):
        layers, records = zip(*reader.layers(), strict=True)
    if version not in net_layout.SEEN:
        problem = f"no file of its version {version:#x} has been seen, so its fields were found by their neighbours"
        first = replace(records[0].formula, evidence=Evidence.GUESS)
        records = (
            replace(records[0], formula=first, caveat=("release", problem, "Check it against traces")),
            *records[1:],
        )
    if not (graph := Graph(layers, reader.outputs)).inputs:
        raise TidlError("it has no input of 8 or 16 bits. Compile it with a float or an 8-bit input")
    return Network(target, graph, records, is_compiled=True)


class _Reader:
    def __init__(
        self, target: C7x, entries: list[Entry], names: Mapping[int, str], port_names: Mapping[int, str]
    ) -> None:
        self.target, self.names = target, {**port_names, **names}
        self.entries = {entry.id: entry for entry in entries if entry.counts[1] != -1}
        self.tensors: dict[int, Operand] = {}
        if unknown := {data_id for entry in entries for data_id in entry.inputs} - set(self.entries):
            raise TidlError(
                f"a layer reads tensor {min(unknown)}, which none writes: the file is damaged. Copy it again"
            )
        ends = [data_id for entry in entries if entry.counts[1] == -1 for data_id in entry.inputs]
        converters = [x for x in self.entries.values() if _TYPES.get(x.type) == "DataConvert" and x.inputs]
        # The emulator starts behind the input converters, and ends in front of the output converters.
        self.entering = {x.id: self.entries[x.inputs[0]] for x in converters if not self.entries[x.inputs[0]].inputs}
        leaving = {x.id: x.inputs[0] for x in converters if x.id in ends and x.id not in self.entering}
        self.outer = {*leaving, *(source.id for source in self.entering.values())}
        self.outputs = tuple(leaving.get(data_id, data_id) for data_id in ends)
        pairs = [*((source.id, data_id) for data_id, source in self.entering.items()), *leaving.items()]
        self.names = {
            inner: port_names[outer] + INTEGER_SIDE for outer, inner in pairs if outer in port_names
        } | self.names

    def layers(self) -> list[tuple[Layer, C7xRecord]]:
        return [self._layer(entry) for entry in self.entries.values() if entry.id not in self.outer]

    def _layer(self, entry: Entry) -> tuple[Layer, C7xRecord]:
        kind, shape = _TYPES.get(entry.type, f"Type{entry.type}"), ops.as_shape(entry.dimensions)
        name, inputs = self.names.get(entry.id, f"{kind}_{entry.id}"), () if entry.id in self.entering else entry.inputs
        activation = (
            _activation(entry)
            if kind in ("Convolution", "Deconv2D", "InnerProduct", "BatchNorm", "EltWise")
            else Activation.NONE
        )
        with blame(f"layer '{name}'"):
            if min(entry.dimensions) < 1 or not set(inputs) <= set(self.tensors):
                raise TidlError("its shape or its inputs make no sense: the file is damaged. Copy it again")
            try:
                output, operands = _format(entry), [self.tensors[data_id] for data_id in inputs]
                op = self._op(kind, entry, [x.shape for x in operands], shape)
                layer = Layer(name, op, inputs, (entry.id,), activation)
                if op.output_shapes([x.shape for x in operands]) != (shape,):
                    raise _NotEmulated(f"whose output is {ops.shape_text(entry.dimensions)}")
                record = self._record(layer, entry, operands, output)
            except _NotEmulated as detail:
                problem, fix = f"qemu_tidl does not emulate a {kind} layer {detail}".strip(), "Use TI's host emulation"
                layer = Layer(name, ops.Unsupported((shape,), problem, fix), inputs, (entry.id,))
                record = C7xRecord(
                    Declared(), Formula(_stated_format(entry), Evidence.GUESS), caveat=("not-emulated", problem, fix)
                )
        self.tensors[entry.id] = Operand(record.formula.output, shape)
        return layer, record

    def _op(self, kind: str, entry: Entry, inputs: list[ops.Shape], shape: ops.Shape) -> ops.Op:
        if not inputs:
            return ops.Constant(shape) if kind == "ConstData" else ops.Input(shape)
        source = inputs[0]
        changed = [axis for axis in range(3) if source[axis] != shape[axis]]
        if (code := entry.word(entry.activation_at)) not in range(_CLIP + 1):
            if kind != "BatchNorm":
                raise _NotEmulated("with a table activation")
            return ops.Pointwise(_TABLES.get(code, f"number {code}"))
        if prod(entry.dimensions[:-3]) > 1 and kind not in ("Reshape", "Transpose", "DataConvert", "EltWise"):
            raise _NotEmulated("on more than one map")
        match kind:
            case "Convolution" | "Deconv2D":
                return _filter(entry, kind == "Convolution", source, shape)
            case "BatchNorm":
                return ops.Scale(shape[0])
            case "InnerProduct" if len(inputs) == 1:
                return ops.Gemm(entry.word(48), entry.word(52))
            case "InnerProduct" if self._is_matrix(entry.inputs[1], source[2], shape[2]) and not entry.word(104):
                return ops.MatMul(source[2], shape[2])
            case "InnerProduct" if len(inputs) == 2:
                return ops.MatrixProduct(bool(entry.word(104)))
            case "EltWise" if entry.word(8) in (0, 1, 2) and len(inputs) == 2:
                return ops.Eltwise(_JOINS[entry.word(8)], broadcasts=inputs[0] != inputs[1])
            case "LayerNorm" if entry.word(0) == 5 and 0 <= entry.real(4) < 1:
                return ops.LayerNorm(float(entry.real(4)))
            case "SoftMax" if entry.word(12) in (4, 5):
                return ops.AxisSoftmax(entry.word(12) - 3, bool(entry.word(16)))
            case "Concat":
                return ops.Concat(changed[0] if changed else 0)
            case "Pooling":
                return _pool(entry, source, shape)
            case "Resize" if entry.word(0) in (0, 1):
                return ops.Resize("bilinear" if entry.word(0) else "nearest", shape[1] // source[1])
            case "Slice" if len(changed) == 1:
                return ops.Part(changed[0], entry.word(0), entry.word(4))
            case "Crop":
                return ops.Crop(entry.pair(12), shape[1:])
            case "Pad":
                rows, columns = ((shape[axis] - source[axis]) // 2 for axis in (1, 2))
                return ops.Pad((columns, columns, rows, rows))
            case "Reshape" | "Flatten":
                return ops.Reshape(shape)
            case "Transpose" if sorted(entry.words(4, 6)) == list(range(len(entry.dimensions))):
                return ops.Transpose(self.entries[entry.inputs[0]].dimensions, entry.words(4, 6))
            case "ArgOp":
                return ops.ArgMax()
            case "DataConvert" if entry.word(entry.tensor_at + 68) < 16 and not any(
                entry.words(4, 2)
            ):  # else it transposes
                return ops.Copy()
        raise _NotEmulated("")

    def _is_matrix(self, data_id: int, rows: int, columns: int) -> bool:
        return not self.entries[data_id].inputs and self.tensors[data_id].shape == (1, rows, columns)

    def _record(self, layer: Layer, entry: Entry, operands: list[Operand], output: Format) -> C7xRecord:
        op, shift = layer.op, entry.word(entry.tensor_at + 68)
        low, high = entry.real(entry.tensor_at + 24), entry.real(entry.tensor_at + 28)
        declared = Declared(Range(low, high, clips=False) if isfinite(low) and isfinite(high) else None)
        if not 0 <= shift < 64:
            raise TidlError(f"its shift is {shift}: the file is damaged. Copy it again")
        if isinstance(op, ops.Constant):
            return C7xRecord(
                declared, Formula(output, table=entry.pointed(0, output.dtype, prod(op.shape)).reshape(op.shape))
            )
        if isinstance(op, ops.Input):
            source = self.entering.get(entry.id)
            arrives = _format(source) if source and source.dtype.kind != "f" else None
            return C7xRecord(
                declared,
                shift_path.converter_formula(arrives, output, shift),
                {"shift": shift},
                self.target.scale_type == 4,
            )
        if op.has_range and not op.accumulates:
            return C7xRecord(declared, self._nonlinear(op, entry, operands[0], output, shift))
        if not op.accumulates:
            if not isinstance(op, ops.ArgMax) and replace(operands[0].format, bits=output.bits) != output:
                raise _NotEmulated("that changes the scale")
            # A Pad is taken to be even, as those are that the compiler adds.
            unseen = Evidence.GUESS if isinstance(op, ops.Pad) else Evidence.CONSISTENT
            return C7xRecord(
                Declared(), Formula(output, unseen if isinstance(op, _UNSEEN | ops.Pad) else Evidence.EXACT)
            )
        bits = max(output.bits, operands[0].format.bits, 16 if entry.word(entry.bits_at) == 16 else 8)
        can_multiply = isinstance(op, ops.Conv | ops.MatMul | ops.Eltwise | ops.Concat) and self.target.scale_type == 4
        multiplies = can_multiply and not entry.on_shift_path
        stored = self._parameters(layer, entry, bits) if isinstance(op, ops.Weighted) else {}
        if multiplies:
            stored |= _multipliers(op, entry, bits, len(operands))
            formula = multiplier_path.formula_of(op, operands, stored, output)
        else:
            stored |= self._scales(layer, entry, bits, stored["weight"]) if isinstance(op, ops.Weighted) else {}
            formula = shift_path.formula_of(op, operands, bits, stored, shift, output)
        return C7xRecord(declared, formula, stored, multiplies)

    def _nonlinear(self, op: ops.Op, entry: Entry, source: Operand, output: Format, shift: int) -> Formula:
        if isinstance(op, ops.AxisSoftmax):
            return normalizing.softmax_formula(op, self.target.soc, source.format, output)
        if isinstance(op, ops.LayerNorm):
            return normalizing.layer_norm_formula(op, source, output)
        assert isinstance(op, ops.Pointwise)
        at = entry.activation_at + 16
        if entry.type_at >= at + 12 and entry.words(at + 4, 2) == (256, _STORED_TABLE) and source.format.bits == 8:
            return Formula(output, table=entry.pointed(at, output.dtype, 256).astype(f32))
        if op.name not in _TABLES.values() or op.name == "leakyrelu" or source.format.bits != output.bits:
            raise _NotEmulated("with a table activation")
        return tables.formula_of(op, self.target.soc, source.format, output, shift)[0]

    def _parameters(self, layer: Layer, entry: Entry, bits: int) -> dict[str, Any]:
        op = layer.op
        assert isinstance(op, ops.Weighted)
        holder, shape = self.entries[entry.inputs[1]] if isinstance(op, ops.MatMul) else entry, op.weight_shape
        if min(shape) < 1:
            raise TidlError("it has no weights: the file is damaged. Copy it again")
        weight = holder.pointed(0, f"i{bits // 8}", prod(shape)).astype(f32)
        is_turned = isinstance(op, ops.Dense) and not entry.word(104)
        return {"weight": weight.reshape(shape[::-1]).T.copy() if is_turned else weight.reshape(shape)}

    def _scales(self, layer: Layer, entry: Entry, bits: int, weight: np.ndarray) -> dict[str, Any]:
        """Of a layer with weights on the shift path, with its bias and its slope."""
        op = layer.op
        if isinstance(op, ops.MatMul):
            return {"weight_scale": f32(self.tensors[entry.inputs[1]].format.inverse_scale)}
        at = 104 if isinstance(op, ops.Filter) else 64 if isinstance(op, ops.Dense) else 28
        stored: dict[str, Any] = {"weight_scale": _scale(entry, at)}
        if entry.word(140 if isinstance(op, ops.Filter) else 4):
            stored |= {"bias": entry.pointed(4, np.int16, len(weight)).astype(f32), "bias_scale": _scale(entry, at + 4)}
            is_plain = isinstance(op, ops.Scale) and not entry.word(entry.activation_at)
            if is_plain and not stored["bias"].any() and stored["bias_scale"] not in (1, np.finfo(f32).max):
                raise _NotEmulated("with one bias for all channels")  # which the file holds in an unknown place
        if layer.activation is Activation.PRELU:
            slope = entry.pointed(entry.activation_at - 16, f"i{bits // 8}", len(weight)).astype(f32)
            stored |= {"slope": slope, "slope_scale": _scale(entry, entry.activation_at - 12)}
        return stored


def _activation(entry: Entry) -> Activation:
    code, low, high = entry.word(entry.activation_at), *(entry.real(entry.activation_at - back) for back in (8, 4))
    if code == _CLIP and low == 0:
        code = _RELU6 if abs(high - 6) < 1e-5 else _RELU
    return {_RELU: Activation.RELU, _PRELU: Activation.PRELU, _RELU6: Activation.RELU6}.get(code, Activation.NONE)


def _scale(entry: Entry, offset: int) -> np.float32:
    if not (isfinite(scale := entry.real(offset)) and scale > 1e-30):
        raise TidlError(f"one of its scales is {scale}. Compile it again, with a range for every layer")
    return scale


def _stated_format(entry: Entry) -> Format:
    """Also for a layer that is not emulated, whose output may be in float."""
    return _format(entry) if entry.dtype.itemsize <= 2 else Format(1, True, 32)


def _format(entry: Entry) -> Format:
    if entry.dtype.itemsize > 2:
        raise _NotEmulated(f"that writes {entry.dtype}")
    format = Format(float(_scale(entry, entry.tensor_at + 32)), entry.dtype.kind == "i", 8 * entry.dtype.itemsize)
    if not format.low <= (zero_point := entry.word(entry.tensor_at + 36)) <= format.high:
        raise TidlError(f"its zero point is {zero_point}: the file is damaged. Copy it again")
    return replace(format, zero_point=zero_point)


def _window(entry: Entry, *offsets: int) -> Window:
    """From those of the kernel, the stride, the padding and any dilation."""
    pairs = [entry.pair(offset) for offset in offsets]
    if max(map(max, pairs)) > 4096:
        raise TidlError("its window makes no sense: the file is damaged. Copy it again")
    return Window(*pairs)  # type: ignore[arg-type]


def _filter(entry: Entry, is_conv: bool, source: ops.Shape, shape: ops.Shape) -> ops.Op:
    inputs, outputs, groups = entry.words(44, 3)
    window = _window(entry, 56, 64, 80, 72)
    if not is_conv:
        if groups > 1 and not inputs == outputs == groups:
            raise _NotEmulated("in groups")
        return ops.Deconv(inputs, outputs, window, groups)
    left, right, top, bottom = entry.words(88, 4)
    used = (
        window.padded((left, right, top, bottom))
        if 0 <= min(left, right, top, bottom) <= max(left, right, top, bottom) <= 4096
        else window
    )
    # A symmetric window whose last row of padding is never reached is the same, and runs faster.
    is_even = (top, left) == window.padding and window.output_size(source[1:]) == shape[1:]
    return ops.Conv(inputs, outputs, window if is_even or not (left or right or top or bottom) else used, groups)


def _pool(entry: Entry, source: ops.Shape, shape: ops.Shape) -> ops.Op:
    if entry.word(4) not in (0, 1):
        raise _NotEmulated("of this kind")
    kind: ops.PoolKind = "average" if entry.word(4) else "max"
    if entry.pair(8) == (0, 0):
        return ops.GlobalPool(kind, flat=shape != (source[0], 1, 1))
    window = _window(entry, 8, 16, 24)
    if any(window.padding) and entry.word(entry.bits_at + 4):
        raise _NotEmulated("whose padding may be uneven")
    return ops.Pool(kind, window if window.output_size(source[1:]) == shape[1:] else replace(window, rounding="caffe"))


def _multipliers(op: ops.Op, entry: Entry, bits: int, inputs: int) -> dict[str, Any]:
    """What a layer on the multiplier path stores besides its weights."""
    if isinstance(op, ops.Eltwise):
        multiplier, shift = net_layout.array(entry.image, entry.start + 120, np.uint8, 2).tolist()
        stored = {"multiplier": multiplier, "shift": shift, "bias": entry.word(124)}
        return stored | ({"gains": tuple(entry.pointed(136, f"i{bits // 8}", 2).tolist())} if op.kind == "sum" else {})
    at, count = (24, op.weight_shape[0]) if isinstance(op, ops.Weighted) else (8, inputs)
    multiplier, shift = (entry.pointed(at + offset, np.uint8, count).astype(np.int64) for offset in (4, 8))
    return {
        "multiplier": multiplier,
        "shift": shift,
        "bias": entry.pointed(at, f"i{bits // 2}", count).astype(np.float64),
    }
