"""`qt.load(folder, soc=...)` on files that qemu_tidl did not write."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import qemu_tidl as qt
from tests.test_import import command

_random = np.random.default_rng(0)
CONSTANTS = {
    "w": _random.normal(0, 0.2, (4, 4, 3, 3)),
    "point": _random.normal(0, 0.4, (4, 4, 1, 1)),
    "wide": _random.normal(0, 0.1, (4, 4, 9, 9)),
    "grouped": _random.normal(0, 0.2, (4, 2, 2, 2)),
    "up": np.full((4, 4, 2, 2), 0.1),
    "v": _random.uniform(0.5, 1, 4),
    "column": _random.uniform(0.5, 1, (4, 1, 1)),
    "matrix": _random.normal(0, 0.4, (4, 3)),
    "zero": 0.0,
    "six": 6.0,
    "twice": [1.0, 1, 2, 2],
    "thrice": [1.0, 1, 3, 3],
    "even": [0, 0, 1, 1] * 2,
    "uneven": [0, 0, 0, 0, 0, 0, 1, 1],
}
OPTIONS = {
    "accuracy_level": 0,
    "advanced_options:quantization_scale_type": 1,
    "advanced_options:add_data_convert_ops": 3,
    "advanced_options:quant_params_proto_path": "ranges.prototxt",
}
TYPES = [
    "Data", "DataConvert", "Convolution", "BatchNorm", "Pooling", "EltWise", "Concat", "Resize", "Reshape",
    "InnerProduct", "Crop", "Pad", "Deconv2D",
]  # fmt: skip
FRAME = _random.uniform(-2, 2, (4, 8, 8)).astype(np.float32)


def node(kind, inputs, output, **attributes):
    return helper.make_node(kind, inputs.split(","), [output], f"node_{output}", **attributes)


CONV = node("Conv", "x,w,v", "a", pads=[1] * 4)
NETWORK = [
    node("Pad", "x,even", "padded"),
    node("Conv", "padded,w", "conv"),
    node("BatchNormalization", "conv,v,v,v,v", "norm"),
    node("Relu", "norm", "relu"),
    node("Conv", "relu,point,v", "side"),
    node("Add", "relu,side", "sum"),
    node("Clip", "sum,zero,six", "clip"),
    node("MaxPool", "clip", "pool", kernel_shape=[2, 2], strides=[2, 2]),
    node("Mul", "pool,column", "scaled"),
    node("Resize", "scaled,,twice", "large", mode="linear"),
    node("GlobalAveragePool", "large", "mean"),
    node("Flatten", "mean", "flat"),
    node("Gemm", "flat,matrix", "y"),
]


def onnx_of(nodes):
    used = {name for each in nodes for name in each.input}
    arrays = {name: np.array(value) for name, value in CONSTANTS.items() if name in used}
    constants = [numpy_helper.from_array(x.astype("f" if x.dtype.kind == "f" else "q"), k) for k, x in arrays.items()]
    source = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, (1, 4, 8, 8))
    graph = helper.make_graph(nodes, "graph", [source], [onnx.ValueInfoProto(name=nodes[-1].output[0])], constants)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    return onnx.shape_inference.infer_shapes(model)


def prototxt_of(nodes, without=None):
    """The same range under every name and type."""
    names = [name + end for name in ["x", *(each.output[0] for each in nodes)] for end in ("", "_netFormat")]
    lines = [
        f'layers {{\n  layer_name: "{name}"\n  layer_type: "TIDL_{kind}Layer"\n  outputs {{ min: {low} max: 4 }}\n}}\n'
        for name in names
        for low in [0 if name == "relu" else -4]
        for kind in TYPES
        if name != without
    ]
    return f"num_layers: {len(lines)}\n{''.join(lines)}"


def write_folder(folder, nodes, **options):
    folder.mkdir(exist_ok=True)
    onnx.save(onnx_of(nodes), folder / "model.onnx")
    (folder / "ranges.prototxt").write_text(prototxt_of(nodes))
    declared = OPTIONS | {f"advanced_options:{key}": value for key, value in options.items()}
    (folder / "compile_options.json").write_text(json.dumps(declared, indent=1))
    return folder


def output_of(folder, soc="am68a"):
    program = qt.load(folder, soc=soc)
    return program.run(program.quantize(FRAME)).outputs[0]


@pytest.mark.parametrize(("soc", "scale_type"), [("tda4vm", 0), ("tda4vm", 1), ("am68a", 4), ("am62a", 4)])
def test_layers_take_the_compilers_names_and_compute_the_files_function(soc, scale_type, tmp_path):
    write_folder(tmp_path, NETWORK, quantization_scale_type=scale_type)
    names = [layer.name for layer in qt.load(tmp_path, soc=soc).graph.layers]
    assert names == ["x_netFormat", "relu", "side", "clip", "pool", "scaled", "large", "mean", "flat", "y_netFormat"]
    (expected,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": FRAME[None]})
    assert np.abs(output_of(tmp_path, soc).real.ravel() - expected).max() < 0.15 * np.abs(expected).max()


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ([node("Conv", "x,wide", "y", pads=[4] * 4)], "Arm core.*\n- node 'node_y' .*9x9"),
        ([CONV, node("Conv", "a,w", "y", strides=[1, 2])], "Arm core.*\n- node 'node_y' .*strides"),
        ([CONV, node("MaxPool", "a", "y", kernel_shape=[5, 5])], "Arm core.*\n- node 'node_y'"),
        ([node("Resize", "x,,thrice", "a"), node("GlobalMaxPool", "a", "y")], "node_a.*power of two.*\n.*node_y"),
        ([CONV, node("ArgMax", "a", "y", axis=1, keepdims=0)], "node_y.*keepdims"),
        ([CONV, node("Clip", "a,six,six", "y")], "node_y.*min <= 0 < max"),
        ([node("ConvTranspose", "x,grouped", "y", group=2, strides=[2, 2])], "something else.*\n.*node_y.*groups"),
        ([node("Conv", "x,w", "y", pads=[0, 1, 1, 1], strides=[2, 2])], "something else.*\n.*node_y.*uneven"),
        ([node("Pad", "x,uneven", "a"), node("Conv", "a,w", "y", strides=[2, 2])], "node_a.*wrong side"),
        ([node("Resize", "x,,twice", "y", coordinate_transformation_mode="align_corners")], "node_y.*align_corners"),
        ([CONV, node("Softsign", "a", "y")], "cannot predict.*\n- node 'node_y'"),
        ([node("Flatten", "x", "y")], "only reshapes"),
    ],
)
def test_refusals_name_the_node(nodes, words, tmp_path):
    with pytest.raises(qt.TidlError, match=words):
        qt.load(write_folder(tmp_path, nodes), soc="am68a")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"add_data_convert_ops": 0}, "without a converter"),
        ({"quant_params_proto_path": ""}, "calibration frames"),
        ({"quant_params_proto_path": "other.prototxt"}, "'other.prototxt', which is not in the folder"),
        ({"quantization_scale_type": 3}, "quantization_scale_type is 3"),
        ({"quantization_scale_type": 4}, "on tda4vm it must be"),
        ({"mixed_precision_factor": 1.2}, "does not emulate the option"),
        ({"max_num_subgraph_nodes": 5}, "cuts a network after 5"),
    ],
)
def test_options_under_which_the_integers_would_be_others_are_refused(options, words, tmp_path):
    with pytest.raises(qt.TidlError, match=words):
        qt.load(write_folder(tmp_path, NETWORK, **options), soc="tda4vm")


def test_a_deconvolution_behind_a_16_bit_layer_ends_virtual_borders(tmp_path):
    nodes = [CONV, node("ConvTranspose", "a,up", "y", strides=[2, 2])]
    network = qt.load(write_folder(tmp_path, nodes, output_feature_16bit_names_list="a,"), soc="am68a").network
    widths = {layer.name: formula.output.bits for layer, formula in network}
    assert widths == {"x_netFormat": 8, "a": 16, "y_netFormat": 16}


def test_a_tensor_without_a_stated_shape_stays_on_the_arm(tmp_path):
    model = onnx_of(NETWORK)
    del model.graph.value_info[3]
    onnx.save(model, write_folder(tmp_path, NETWORK) / "model.onnx")
    with pytest.raises(qt.TidlError, match="no shape for 'relu'"):
        qt.load(tmp_path, soc="am68a")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (prototxt_of(NETWORK, without="pool"), "node_pool.*would abort.*'pool' of type TIDL_PoolingLayer"),
        (prototxt_of(NETWORK).replace("num_layers: ", "num_layers: 1"), "num_layers is .* aborts"),
        (prototxt_of(NETWORK).replace("min:", "least:", 1), "does not parse .5:"),
        (prototxt_of(NETWORK).replace("max: 4", "max: nan"), "node_relu.*range is 0 to nan"),
    ],
    ids=["missing entry", "count", "unknown field", "NaN"],
)
def test_a_prototxt_that_the_compiler_would_not_use_is_refused(text, words, tmp_path):
    (write_folder(tmp_path, NETWORK) / "ranges.prototxt").write_text(text)
    with pytest.raises(qt.TidlError, match=words):
        qt.load(tmp_path, soc="am68a")


def test_files_saved_on_windows_give_the_same_integers(tmp_path):
    expected = output_of(write_folder(tmp_path, NETWORK)).values
    write_folder(tmp_path, NETWORK, quant_params_proto_path=r"C:\work\ranges.prototxt", add_data_convert_ops=" 3.0")
    for path in (tmp_path / "compile_options.json", tmp_path / "ranges.prototxt"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert np.array_equal(output_of(tmp_path, "J721S2").values, expected)


def test_the_commands_take_such_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write_folder(tmp_path, NETWORK))
    np.save("frame.npy", FRAME)
    command("run", ".", "--soc", "am68a", "--input", "frame.npy", "--output", "output.bin")
    assert Path("output.bin").read_bytes() == output_of(tmp_path).values.tobytes()
    assert len(command("inspect", ".", "--soc", "am68a", "--json")["layers"]) == 10
    assert command("check", ".", "--target", "am68a", "--json")["ok"]
    assert "--soc" in command("inspect", ".", status=2)
