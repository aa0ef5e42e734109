"""TI's quantizer and reference kernels on activations, broadcasting, attention and data movement."""

import json

import numpy as np
import pytest
import torch

from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Graph, Layer
from qemu_tidl.graph.window import Window
from qemu_tidl.runtime.integer_layer import IntegerLayer
from qemu_tidl.targets.base import Evidence, Operand
from qemu_tidl.targets.c7x import compiler, tables
from qemu_tidl.targets.c7x.record import Declared, Options, Range, f32
from qemu_tidl.targets.c7x.roles import Paths
from tests.test_c7x_vectors import ACTIVATIONS, derived_fields, networks_of, op_of

pytestmark = pytest.mark.vectors

MOVES = ("slice", "reshape", "transpose", "copy")


def new_op(spec, sources, arrays, weight, settings):
    shape, shapes = ops.as_shape(spec["shape"]), [ops.as_shape(x["shape"]) for x in sources]
    match spec["op"]:
        case "table":
            return ops.Pointwise(spec["fn"], spec.get("alpha", 0.0), spec.get("beta", 0.0))
        case "add" | "mul" | "max" | "min" as kind:
            return ops.Eltwise({"add": "sum", "mul": "product"}.get(kind, kind), shapes[0] != shapes[1])
        case "deconv":
            window = Window(*((spec[key],) * 2 for key in ("kernel", "stride", "pad")))
            return ops.Deconv(shapes[0][0], shape[0], window, spec["groups"])
        case "softmax":
            lanes = (8 if settings["soc"] in ("am62a", "am67a") else 16) * (spec["dtype"] == "float32")
            return ops.AxisSoftmax(spec["axis"] + 3, spec["transpose_output"], lanes)
        case "globalavgpool":
            return ops.GlobalPool("average", flat=shape != (shapes[0][0], 1, 1))
        case "transpose":
            return ops.Transpose((1,) * (6 - len(sources[0]["shape"])) + (*sources[0]["shape"],), (*spec["perm"],))
        case "pad":
            top, left, bottom, right = spec["pads"]
            return ops.Pad((left, right, top, bottom))
    makers = {
        "const": lambda: ops.Constant(shape),
        "gemm": lambda: ops.Gemm(*weight.shape[::-1]),
        "matmul": lambda: ops.MatrixProduct(spec["transpose_b"]),
        "layernorm": lambda: ops.LayerNorm(spec["epsilon"]),
        "reducemax": lambda: ops.ColumnExtreme("max"),
        "reducemin": lambda: ops.ColumnExtreme("min"),
        "zeroinsert": lambda: ops.Spacing(spec["stride"], spec["offset"]),
        "concat": lambda: ops.Concat(spec["axis"] + 3),
        "slice": lambda: ops.Part(spec["axis"] + 3, spec["start"], spec["stop"]),
        "reshape": lambda: ops.Reshape(shape),
        "widen": lambda: ops.Copy(settings["firmware"] >= "11_02_00_00", widens=True),
        "copy": ops.Copy,
        "argmax": ops.ArgMax,
    }
    return makers[spec["op"]]() if spec["op"] in makers else op_of(spec, arrays, weight)


def stated_range(number, specs):
    """A layer that only slices read gets their ranges. Calibrated vectors have that in already."""

    def readers(index):
        for at, spec in enumerate(specs):
            if index in spec["inputs"]:
                yield from readers(at) if spec["op"] in MOVES[1:] and not spec.get("output") else [spec]

    spec, last = specs[number], list(readers(number))
    low, high, clips = spec["lo"], spec["hi"], spec["act"] == "clip" or spec["op"] == "const"
    if spec["path"] == "P" and low >= 0 and spec["declared_dtype"][0] == "i":  # a cut of calibration's keeps the sign
        clips = False
    if last and all(x["op"] == "slice" for x in last):
        ends = min(x["lo"] for x in last), max(x["hi"] for x in last)
        low, high = np.clip([low, high], *ends) if clips else ends
        clips |= spec["act"] == "none" and spec["op"] != "table"
    return Range(f32(0), f32(6)) if spec["act"] == "relu6" else Range(f32(low), f32(high), clips)


def network_of(settings, specs, arrays):
    layers, declarations = [], []
    held = {spec["inputs"][1] for spec in specs if spec["op"] == "fc"}
    for number, (spec, own) in enumerate(zip(specs, arrays, strict=True)):
        inputs, weight = spec["inputs"], own.get("float_w")
        if number in held:
            continue
        if spec["op"] == "fc":
            inputs, constant = inputs[:1], arrays[inputs[1]]
            weight, own["wq"] = (constant[key].reshape(constant[key].shape[-2:]).T for key in ("float_w", "wq"))
            own.setdefault("Sw", constant["S"])
            own |= {key: own[key][: len(weight)] for key in own.keys() & {"float_b"}}  # one has stray memory behind it
        if spec["op"] == "gemm" and not spec["transpose_b"]:
            weight, own["wq"] = weight.T, own["wq"].T
        if spec["act"] == "prelu" and weight is None:
            weight = np.ones_like(own["float_slope"])
        op = new_op(spec, [specs[i] for i in inputs], own, weight, settings)
        bounds, activation = stated_range(number, specs), ACTIVATIONS.get(spec["act"], Activation.NONE)
        if spec["op"] == "const":
            weight = weight.reshape(op.shape)
        layers.append(Layer(str(number), op, tuple(inputs), (number,), activation))
        declarations.append(
            Declared(bounds, weight, own.get("float_b"), own.get("float_slope"), last_wins=spec.get("last", False))
        )
    return Graph(tuple(layers), tuple(i for i, spec in enumerate(specs) if spec.get("output"))), declarations


def differences(settings, specs, arrays):
    graph, declarations = network_of(settings, specs, arrays)
    scale_type, soc = settings["scale_type"], settings["soc"]
    options = Options(scale_type, bool(settings["calibration_flags"] & 64), bool(settings["prequantized"]), soc)
    wide = {
        i for i, spec in enumerate(specs) if "16" in spec["dtype"] or (spec["dtype"], spec["bits"]) == ("float32", 16)
    }
    wide_weights = {i for i, spec in enumerate(specs) if spec.get("named_16bit") == "params"}
    roles = Paths(soc, scale_type, settings["firmware"]).roles(graph, wide, wide_weights)
    records = compiler.compile_graph(graph, declarations, roles, options)
    formats = {layer.outputs[0]: record.formula.output for layer, record in zip(graph.layers, records, strict=True)}

    def recorded(number, field="y"):
        return torch.from_numpy(arrays[number][field].astype(f32)).reshape(1, *graph.shapes[number])

    for layer, record in zip(graph.layers, records, strict=True):
        (number,), formula, spec = layer.outputs, record.formula, specs[layer.outputs[0]]
        bound = IntegerLayer(layer, formula, [Operand(formats[i], graph.shapes[i]) for i in layer.inputs])
        inputs = [recorded(i) for i in layer.inputs] or [recorded(number, "float_x" if number == 0 else "y")]
        values = formula.table if spec["op"] == "const" else bound(inputs)[0].numpy()
        ours = derived_fields(record) | {"y": values, "dtype": formula.output.dtype.name, "table": formula.table}
        ours |= {"r": record.stored.get("shift", formula.shift), "beff": record.stored.get("exact_bias")}
        ours |= {"wq": values} if spec["op"] == "const" else {}
        expected = arrays[number] | {"dtype": spec["dtype"]}
        if spec["op"] == "table":
            ours["method"], expected["method"] = tables.method_of(layer.op, soc, spec["bits"]), spec["method"]
        if layer.op.has_range and layer.inputs:
            ours["path"], expected["path"] = "P" if record.multiplies else "T", spec["path"]
        for field in expected.keys() - {"slopes", "offsets", "f1", "f2"}:  # the terms behind an interpolated table
            if not field.startswith("float_") and not np.all(np.ravel(ours[field]) == np.ravel(expected[field])):
                yield f"layer {number} ({spec.get('fn', spec['op'])}): {field}"
        if spec["op"] in ("softmax", "layernorm") and spec["dtype"] != "float32":
            assert formula.evidence < Evidence.EXACT


def test_every_operator_vector_matches_in_every_integer(shared):
    failures, count = [], 0
    for path in sorted((shared / "c7x-vectors/operator_vectors").glob("*.json")):
        settings = json.loads(path.read_text())
        for number, (specs, arrays) in enumerate(zip(settings["networks"], networks_of(path), strict=True)):
            try:
                failures += [f"{path.stem}, network {number}, {text}" for text in differences(settings, specs, arrays)]
            except Exception as error:
                failures.append(f"{path.stem}, network {number}: {error!r}")
            count += 1
    assert count == 140 and not failures, "\n".join(failures[:60])
