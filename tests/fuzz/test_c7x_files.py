"""Damaged or odd files for TI's compiler, and from it, load and run, or raise `TidlError`."""

import json
from contextlib import suppress
from math import prod

import numpy as np
import onnx
import pytest
from hypothesis import event, given
from hypothesis import strategies as st

import qemu_tidl as qt
from qemu_tidl.analysis.inspect import inspect
from qemu_tidl.targets import C7x
from qemu_tidl.targets.c7x import net_reader
from qemu_tidl.targets.c7x.stand_in import compile_files
from tests.c7x_artifacts import FIRST, SIZE, TENSOR, TYPE, exported, image_of
from tests.fuzz.test_net_files import BYTE_EDITS, JSON, WORDS, with_bytes
from tests.test_c7x_stand_in import CONSTANTS, NETWORK, OPTIONS, node, onnx_of, prototxt_of

FIELDS = [*range(0, 144, 4), *range(1544, 1564, 4), *range(TYPE, TYPE + 24, 4), *range(TENSOR, TENSOR + 116, 4), 1832]
KEYS = [*OPTIONS, "tensor_bits", "c7x_firmware_version", "prequantized_model", "output_feature_16bit_names_list"]
STEPS = [
    ("Conv", "{},w,v", {"pads": [1] * 4}), ("Conv", "{},w", {}), ("Conv", "{},point,v", {"pads": [1] * 4}),
    ("Conv", "{},point", {}), ("BatchNormalization", "{},v,v,v,v", {}), ("Relu", "{}", {}), ("Clip", "{},zero,six", {}),
    ("LeakyRelu", "{}", {}), ("PRelu", "{},column", {}), ("Add", "{},{}", {}), ("Mul", "{},{}", {}),
    ("Concat", "{},{}", {"axis": 1}), ("Concat", "{},{}", {"axis": 3}), ("Pad", "{},even", {}), ("Identity", "{}", {}),
    ("MaxPool", "{}", {"kernel_shape": [3, 3]}), ("AveragePool", "{}", {"kernel_shape": [3, 3], "pads": [1] * 4}),
    ("GlobalAveragePool", "{}", {}), ("Resize", "{},,twice", {}), ("Flatten", "{}", {}), ("Gemm", "{},matrix", {}),
    ("MatMul", "{},matrix", {}), ("Transpose", "{}", {"perm": [0, 2, 3, 1]}), ("Sub", "{},six", {}),
    ("ArgMax", "{}", {"axis": 1, "keepdims": 1}),
]  # fmt: skip
SETTINGS = st.sampled_from([("tda4vm", 0), ("tda4vm", 1), ("am68a", 4), ("am62a", 0)])


def use(network):
    json.dumps(inspect(network).to_dict(), allow_nan=False)
    network.target.hazards(network)
    shapes = network.graph.shapes
    if max(map(prod, shapes.values())) < 1 << 22:
        frames = [np.resize(np.arange(100), shapes[data_id]) for data_id in network.graph.inputs]
        trace = qt.Program(network).run(frames if len(frames) > 1 else frames[0])
        assert {data_id: x.values.shape for data_id, x in trace.items()} == shapes
        event("ran")


def files_of(nodes, options=()):
    return {
        "model.onnx": onnx_of(nodes).SerializeToString(),
        "ranges.prototxt": prototxt_of(nodes).encode(),
        "compile_options.json": json.dumps(OPTIONS | dict(options)).encode(),
    }


def compile_and_use(files, soc="am68a"):
    with suppress(qt.TidlError):
        use(compile_files(lambda name: files.get(name, b""), soc))


@pytest.fixture(scope="module")
def files():
    return files_of(NETWORK)


@given(st.sampled_from(["model.onnx", "model.onnx", "ranges.prototxt", "compile_options.json"]), BYTE_EDITS)
def test_damaged_bytes(files, name, edits):
    compile_and_use(files | {name: with_bytes(files[name], edits)})


@given(
    st.dictionaries(st.sampled_from(KEYS), JSON | st.sampled_from([0, 1, 4, 16, "side,", "pool", "10_00"]), max_size=3)
)
def test_odd_options(files, options):
    compile_and_use(files | {"compile_options.json": json.dumps(OPTIONS | options).encode()})


@given(st.floats(width=32), st.floats(width=32), SETTINGS)
def test_odd_ranges(files, low, high, setting):
    options = json.dumps(OPTIONS | {"advanced_options:quantization_scale_type": setting[1]}).encode()
    ranges = files["ranges.prototxt"].replace(b"-4 max: 4", f"{low} max: {high}".encode())
    compile_and_use(files | {"ranges.prototxt": ranges, "compile_options.json": options}, setting[0])


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 4)), min_size=1, max_size=6), SETTINGS, st.booleans())
def test_any_chain_of_nodes(steps, setting, is_wide):
    nodes, names = [], ["x"]
    for (kind, inputs, attributes), back in steps:
        new = node(kind, inputs.format(names[-1], names[-min(back, len(names))]), f"t{len(names)}", **attributes)
        if onnx_of([*nodes, new]).graph.output[0].type.tensor_type.HasField("shape"):
            nodes, names = [*nodes, new], [*names, new.output[0]]
    if nodes:
        options = {"advanced_options:quantization_scale_type": setting[1], "tensor_bits": 8 << is_wide}
        compile_and_use(files_of(nodes, options), setting[0])


@given(st.integers(0, len(NETWORK) - 1), st.integers(0, 4), st.sampled_from([*CONSTANTS, "", "x", "relu", "y"]))
def test_any_other_operand(files, index, slot, name):
    model = onnx_of(NETWORK)
    model.graph.initializer.extend(onnx_of([node("Sum", "wide,grouped,thrice,uneven", "y")]).graph.initializer)
    model.graph.node[index].input[slot : slot + 1] = [name]
    compile_and_use(files | {"model.onnx": onnx.shape_inference.infer_shapes(model).SerializeToString()})


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folders = {soc: exported(tmp_path_factory.mktemp("export"), C7x(soc)) for soc in ("am68a", "tda4vm")}
    return [image_of(qt.load(folder, soc=soc).network) for soc, folder in folders.items()]


@given(
    st.integers(0, 1), st.lists(st.tuples(st.integers(0, 10), st.sampled_from(FIELDS), WORDS), min_size=1, max_size=3)
)
def test_damaged_net_files(images, choice, edits):
    image = bytearray(images[choice])
    for layer, field, value in edits:
        image[FIRST + layer * SIZE + field : FIRST + layer * SIZE + field + 4] = np.int32(value).tobytes()
    with suppress(qt.TidlError):
        use(net_reader.decode(bytes(image), {}, {}))
