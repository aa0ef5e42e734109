"""TI's quantizer and reference kernels, and files from its released compiler, against our derivation."""

import json

import numpy as np
import pytest
import torch

from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Graph, Layer
from qemu_tidl.graph.window import Window
from qemu_tidl.runtime.integer_layer import IntegerLayer, quantize_input
from qemu_tidl.targets.base import Operand
from qemu_tidl.targets.c7x import compiler, shift_path
from qemu_tidl.targets.c7x.record import Declared, Job, Options, Peaks, Range, Role, f32
from qemu_tidl.targets.c7x.roles import Paths

pytestmark = pytest.mark.vectors

ACTIVATIONS = {"relu": Activation.RELU, "relu6": Activation.RELU6, "prelu": Activation.PRELU}


def op_of(spec, arrays, weight):
    kernel, stride, pad, dilation = (
        (spec.get(key, default),) * 2 for key, default in (("kernel", 1), ("stride", 1), ("pad", 0), ("dilation", 1))
    )
    match spec["op"]:
        case "input":
            return ops.Input(arrays["y"].shape)
        case "conv":
            groups = spec["groups"]
            return ops.Conv(weight.shape[1] * groups, len(weight), Window(kernel, stride, pad, dilation), groups)
        case "fc":
            return ops.MatMul(*weight.shape[::-1])
        case "bn":
            return ops.Scale(len(weight))
        case "maxpool" | "avgpool":
            return ops.Pool("max" if spec["op"] == "maxpool" else "average", Window(kernel, stride, pad))
        case "nearest" | "bilinear":
            return ops.Resize(spec["op"], spec["stride"])
    return {
        "add": ops.Eltwise("sum"),
        "mul": ops.Eltwise("product"),
        "concat": ops.Concat(),
        "globalavgpool": ops.GlobalPool("average"),
    }[spec["op"]]


def network_of(specs, arrays):
    """The graph, and by layer number what the compiler was given. A constant joins the MatMul that reads it."""
    layers, declarations = [], {}
    for number, spec in enumerate(specs):
        if spec["op"] == "const":
            continue
        own, inputs, weight = arrays[number], spec["inputs"], arrays[number].get("float_w")
        if spec["op"] == "fc":
            inputs, constant = inputs[:1], arrays[inputs[1]]
            weight, own["wq"] = constant["float_w"].T, constant["wq"].T
            own.setdefault("Sw", constant["S"])
        if spec["act"] == "prelu" and weight is None:
            weight = np.ones_like(own["float_slope"])
        ends = (0, 6) if spec["act"] == "relu6" else (spec["lo"], spec["hi"])
        bounds = Range(*map(f32, ends), clips=spec["act"] in ("clip", "relu6"))
        activation = ACTIVATIONS.get(spec["act"], Activation.NONE)
        layers.append(Layer(str(number), op_of(spec, own, weight), tuple(inputs), (number,), activation))
        declarations[number] = Declared(bounds, weight, own.get("float_b"), own.get("float_slope"))
    return Graph(tuple(layers), (len(specs) - 1,)), declarations


def derived_fields(record):
    formula, stored = record.formula, record.stored
    return {
        "S": formula.output.inverse_scale,
        "z": formula.output.zero_point,
        "r": formula.shift,
        "Sw": stored.get("weight_scale"),
        "Sb": stored.get("bias_scale"),
        "Ss": stored.get("slope_scale"),
        "wq": formula.weight,
        "bq": stored.get("bias", 0),
        "slopeq": stored.get("slope"),
        "m": stored.get("multiplier", formula.multiplier),
        "n": stored.get("shift", formula.shift),
        "c": formula.gains,
    }


def differences(settings, specs, arrays):
    graph, declarations = network_of(specs, arrays)
    options = Options(settings["scale_type"], bool(settings["calibration_flags"] & 64), bool(settings["prequantized"]))
    roles = Paths("am68a", settings["scale_type"], "11_02_04_00").roles(
        graph, graph.shapes if settings["bits"] == 16 else ()
    )
    known = {
        i: Format(float(arrays[i]["S"]), specs[i]["dtype"][0] == "i", settings["bits"], int(arrays[i]["z"]))
        for i in graph.inputs
    }
    records = compiler.compile_graph(graph, list(declarations.values()), roles, options, known)
    formats = {layer.outputs[0]: record.formula.output for layer, record in zip(graph.layers, records, strict=True)}
    values = {i: torch.from_numpy(arrays[i]["y"].astype(f32))[None] for i in graph.inputs}
    for layer, record, role in zip(graph.layers, records, roles, strict=True):
        if not layer.inputs:
            continue
        (number,), operands = layer.outputs, [Operand(formats[i], graph.shapes[i]) for i in layer.inputs]
        (values[number],) = IntegerLayer(layer, record.formula, operands)([values[i] for i in layer.inputs])
        ours = derived_fields(record) | {"y": values[number][0].numpy(), "dtype": formats[number].dtype.name}
        expected = arrays[number] | {"dtype": specs[number]["dtype"]}
        if layer.op.has_range:
            ours |= {"path": "P" if role.multiplies else "T", "asymmetric": role.asymmetric}
            expected |= {key: specs[number][key] for key in ("path", "asymmetric")}
        for field, wanted in expected.items():
            if not field.startswith("float_") and not np.all(np.ravel(ours[field]) == np.ravel(wanted)):
                yield f"layer {number} ({specs[number]['op']}): {field}"


def networks_of(path):
    """The arrays of each layer of each network."""
    networks = [[{} for _ in specs] for specs in json.loads(path.read_text())["networks"]]
    with np.load(path.with_suffix(".npz")) as stored:
        for key in stored:
            network, layer, field = key.split(".")
            networks[int(network[1:])][int(layer[1:])][field] = stored[key]
    return networks


def test_c7x_reference_vectors_match_in_every_integer(shared):
    paths = sorted((shared / "c7x-vectors" / "reference_vectors").glob("*.json"))
    assert paths
    failures = []
    for path in paths:
        settings = json.loads(path.read_text())
        networks = networks_of(path)
        assert networks
        for number, (specs, arrays) in enumerate(zip(settings["networks"], networks, strict=True)):
            failures += [f"{path.stem}, network {number}, {text}" for text in differences(settings, specs, arrays)]
    assert not failures, "\n".join(failures[:40])


def test_c7x_reproduces_a_subgraph_compiled_for_tda4vm(shared):
    folder = shared / "c7x-vectors" / "tda4vm_conv1"

    def read(pattern, dtype):
        return np.fromfile(next(folder.glob(pattern)), dtype)

    net = read("*_net.bin", np.uint8)

    def field(layer, offset, dtype="<i4"):
        return np.frombuffer(net, dtype, 1, 160 + 1800 * layer + offset)[0]

    def derived(layer, op, inputs, declared, peaks, **more):
        bounds = Range(field(layer, 1696, "<f4"), field(layer, 1700, "<f4"), clips=False)
        record = compiler.derive(Job(op, inputs, Declared(bounds, *declared), peaks, Role(), Options(0), **more))
        assert (record.formula.output.inverse_scale, record.stored.get("shift", record.formula.shift)) == (
            field(layer, 1704, "<f4"),
            field(layer, 1740),
        )
        return record

    # The file holds only integers and their scales. Each scale is 128 over its parameter's largest magnitude.
    op, weight_scale, bias_scale = ops.Conv(512, 512, Window((2, 2))), field(2, 104, "<f4"), field(2, 108, "<f4")
    weight = np.frombuffer(net, np.int8, 512 * 512 * 4, field(2, 0)).reshape(op.weight_shape)
    bias = np.frombuffer(net, "<i2", 512, field(2, 4)).astype(f32)
    peaks = Peaks(np.array([128 / weight_scale]), 128 / bias_scale)
    shape = (512, 2, 25)
    finest = shift_path.finest_scale(Role(), [(peaks, Role())], 0)
    converter = derived(1, ops.Input(shape), [], (), Peaks(), finest_scale=finest).formula
    operands = [Operand(converter.output, shape)]
    frames = quantize_input(torch.from_numpy(read("*raw_data.bin", "<f4")).view(3, *shape), converter)
    expected = read("*stats_tool_out.bin", "<f4").reshape(3, 24, 1, 512).transpose(0, 3, 2, 1)

    def share_that_matches(offsets):
        conv = derived(2, op, operands, (weight / weight_scale, (bias + offsets) / bias_scale), peaks, rectifies=True)
        assert np.array_equal(conv.formula.weight, weight)
        (levels,) = IntegerLayer(Layer("conv", op), conv.formula, operands)([frames])
        return (conv.formula.output.to_real(levels.numpy()) == expected).mean()

    # The outputs date from one bias update before the file was written.
    assert round(share_that_matches(0), 3) == 0.991
    assert share_that_matches(np.array(json.loads((folder / "fitted_bias_offsets.json").read_text())["2"], f32)) == 1
