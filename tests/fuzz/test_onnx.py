"""A damaged or odd ONNX file is read and checked, or raises `TidlError`."""

from contextlib import suppress
from unittest.mock import patch

import numpy as np
import onnx
from hypothesis import given
from hypothesis import strategies as st

from qemu_tidl.errors import TidlError
from qemu_tidl.frontends.from_onnx.operators import CONVERTERS
from qemu_tidl.frontends.from_onnx.reader import read_onnx
from qemu_tidl.frontends.from_torch.prepare import convert
from tests.test_onnx_reader import node, onnx_model

CONSTANTS = {
    "w": np.ones((2, 2, 3, 3), np.float32),
    "v": np.ones(2, np.float32),
    "m": np.ones((3, 2), np.float32),
    "scales": np.float32([1, 1, 2, 2]),
    "zero": np.float32(0),
    "pads": np.array([0, 0, 1, 1] * 2),
    "flat": np.array([1, -1]),
    "one": np.array([1]),
    "two": np.array([2]),
}
NODES = [
    node("Pad", ["x", "pads"], ["a"]),
    node("Conv", ["a", "w", "v"], ["b"], strides=[1, 1]),
    node("BatchNormalization", ["b", "v", "v", "v", "v"], ["c"]),
    node("Clip", ["c", "zero"], ["d"]),
    node("Split", ["d"], ["e", "f"], axis=1),
    node("Slice", ["d", "one", "two", "one"], ["g"]),
    node("Concat", ["g", "f"], ["h"], axis=1),
    node("ConvTranspose", ["h", "w"], ["i"], strides=[2, 2]),
    node("MaxPool", ["i"], ["j"], kernel_shape=[2, 2]),
    node("Resize", ["j", "", "scales"], ["k"]),
    node("AveragePool", ["k"], ["l"], kernel_shape=[2, 2]),
    node("ReduceMean", ["l"], ["n"], axes=[2, 3]),
    node("Reshape", ["n", "flat"], ["o"]),
    node("Gemm", ["o", "m"], ["p"], transB=1),
    node("Softmax", ["p"], ["y"]),
]
SMALL = st.integers(-3, 5)
ATTRIBUTES = st.one_of(
    st.tuples(st.sampled_from(["axis", "group", "ceil_mode", "keepdims", "count_include_pad", "transB", "to"]), SMALL),
    st.tuples(
        st.sampled_from(["pads", "strides", "dilations", "kernel_shape", "axes", "output_padding", "output_shape"]),
        st.lists(SMALL, min_size=1, max_size=4),
    ),
    st.tuples(st.sampled_from(["auto_pad", "mode"]), st.sampled_from(["SAME_UPPER", "VALID", "linear", "edge", ""])),
    st.tuples(st.sampled_from(["epsilon", "alpha", "momentum"]), st.floats(width=32)),
)
EDITS = st.one_of(
    st.sampled_from([*CONVERTERS, "Shape", "If", "Constant", "Expand", "Unknown"]),
    st.lists(st.sampled_from([*CONSTANTS, "x", "a", "d", "y", ""]), max_size=4),
    ATTRIBUTES,
)


def read(content, folder):
    (path := folder.getbasetemp() / "fuzzed.onnx").write_bytes(content)
    # One damaged byte can ask for a valid tensor of gigabytes.
    with patch("qemu_tidl.frontends.from_onnx.reader.MAX_TENSOR_VALUES", 1 << 16), suppress(TidlError):
        assert convert(*read_onnx(path))[1].graph.layers


def valid():
    return onnx_model(NODES, (1, 2, 4, 4), **CONSTANTS)


@given(
    edits=st.lists(st.tuples(st.integers(0, len(NODES) - 1), EDITS), max_size=2),
    opset=st.sampled_from([13, 13, 17, 11, 9]),
)
def test_edited_nodes(tmp_path_factory, edits, opset):
    model = valid()
    model.opset_import[0].version = opset
    for index, edit in edits:
        edited = model.graph.node[index]
        if isinstance(edit, str):
            edited.op_type = edit
            edited.ClearField("attribute")
        elif isinstance(edit, list):
            edited.input[: len(edit)] = edit
        else:
            others = [attribute for attribute in edited.attribute if attribute.name != edit[0]]
            edited.ClearField("attribute")
            edited.attribute.extend([*others, onnx.helper.make_attribute(*edit)])
    read(model.SerializeToString(), tmp_path_factory)


@given(changes=st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 255)), min_size=1, max_size=2))
def test_damaged_bytes(tmp_path_factory, changes):
    content = bytearray(valid().SerializeToString())
    for position, value in changes:
        content[position % len(content)] = value
    read(bytes(content), tmp_path_factory)
