import copy
import pickle
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import qemu_tidl as qt
from qemu_tidl.errors import TidlError
from qemu_tidl.frontends.from_onnx.reader import read_onnx
from qemu_tidl.frontends.from_torch.prepare import convert

node = helper.make_node


def onnx_model(nodes, shape=(1, 2, 8, 8), opset=13, **weights):
    """From the input `x` to the last node's output."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(values), name) for name, values in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def random(*shape):
    return torch.randn(shape).numpy()


@pytest.fixture
def saved(tmp_path):
    def save(*args, **kwargs):
        (path := tmp_path / "model.onnx").write_bytes(onnx_model(*args, **kwargs).SerializeToString())
        return path

    return save


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU6())
        self.side = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(4, 4, 2, groups=2), nn.PReLU(4))
        self.norm, self.up = nn.BatchNorm2d(8), nn.ConvTranspose2d(8, 8, 4, 2, 1, groups=8)
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(8 * 4, 16), nn.ReLU(), nn.Linear(16, 5, bias=False))
        self.norm.running_mean.normal_()

    def forward(self, x):
        a, b = self.stem(x).split(4, 1)
        x = self.norm(torch.cat([F.leaky_relu(a, 0.1), self.side(b) + a], 1))
        x = F.avg_pool2d(F.max_pool2d(x, 3, 2, 1), 3, 1, 1)
        x = torch.maximum(self.up(x), F.interpolate(x, scale_factor=2))
        small = F.adaptive_avg_pool2d(x, 2)
        return self.head(small.view(small.size(0), -1)).softmax(1), x[:, 2:6, 1:].mean((2, 3))


def layers_of(model, example):
    graph = convert(model, example)[1].graph
    return sorted(layer.description for layer in graph.layers)


@pytest.mark.parametrize("opset, dynamo", [(9, False), (11, False), (13, False), (20, False), (None, True)])
def test_what_torch_exports_becomes_the_same_device_layers(tmp_path, opset, dynamo):
    model, x, path = Everything().eval(), torch.randn(3, 3, 16, 16), tmp_path / "model.onnx"
    batch = {"dynamic_shapes": [{0: "batch"}]} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x[:2],), path, input_names=["x"], opset_version=opset, dynamo=dynamo, **batch)
    module, example = read_onnx(path)
    assert [tuple(frame.shape) for frame in example] == [(1, 3, 16, 16)]
    torch.testing.assert_close(module(x), model(x))
    assert layers_of(module, example) == layers_of(model, x)


def test_it_trains_and_survives_copying(saved):
    path = saved(
        [node("Conv", ["x", "w"], ["c"]), node("Flatten", ["c"], ["f"]), node("MatMul", ["f", "m"], ["p"]),
         node("Add", ["p", "b"], ["y"])],
        w=random(2, 2, 7, 7), m=random(8, 3), b=random(3),
    )  # fmt: skip
    module, example = read_onnx(path)
    module, x = pickle.loads(pickle.dumps(copy.deepcopy(module))), torch.randn(4, 2, 8, 8)
    prepared = qt.prepare(module, example).train()
    prepared(x).square().sum().backward()
    assert [bool(parameter.grad.any()) for parameter in prepared.parameters()] == [True] * 3


def test_our_own_export_reads_back_as_the_same_layers(tmp_path):
    pools = nn.MaxPool2d(3, 2, ceil_mode=True), nn.AvgPool2d(3, 2, ceil_mode=True)
    model = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(4), *pools).eval()
    x = torch.randn(2, 2, 16, 16)
    prepared = qt.prepare(model, x)
    qt.calibrate(prepared, [x], methods=(), progress=False)
    qt.export(prepared, x, tmp_path)
    module, example = read_onnx(tmp_path / "model.onnx")
    torch.testing.assert_close(module.train()(x), model(x))
    assert layers_of(module, example) == layers_of(model, x)


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Conv", ["x", "w"], ["y"], auto_pad="SAME_LOWER", strides=[2, 2])],
        [node("Conv", ["x", "w"], ["y"], pads=[0, 1, 2, 0])],
        [node("ConvTranspose", ["x", "w"], ["y"], auto_pad="SAME_UPPER", strides=[2, 2])],
        [node("MaxPool", ["x"], ["y", "unused"], kernel_shape=[3, 3], auto_pad="SAME_UPPER", strides=[2, 2])],
        [node("MaxPool", ["x"], ["y"], kernel_shape=[2, 2], pads=[1, 1, 1, 1], strides=[3, 3], ceil_mode=1)],
        [node("Pad", ["x", "pads"], ["p"]), node("AveragePool", ["p"], ["y"], kernel_shape=[3, 3])],
        [node("Sum", ["x", "x", "x"], ["s"]), node("Sub", ["c", "s"], ["y"])],
    ],
)
def test_forms_that_torch_lacks_match_onnxruntime(saved, nodes):
    path = saved(nodes, w=random(2, 2, 3, 3), c=random(2, 1, 1), pads=np.array([0, 0, 1, 1] * 2))
    module, example = read_onnx(path)
    x = random(1, 2, 8, 8)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    (expected,) = onnxruntime.InferenceSession(path, options).run(None, {"x": x})
    torch.testing.assert_close(module(torch.tensor(x)), torch.tensor(expected))
    assert not convert(module, example)[1].has_refusals


def test_a_final_softmax_of_a_pooled_map_is_flat(saved):
    path = saved([node("GlobalAveragePool", ["x"], ["g"]), node("Softmax", ["g"], ["y"])], opset=9)
    (module, example), x = read_onnx(path), torch.randn(3, 2, 8, 8)
    torch.testing.assert_close(module(x), x.mean((2, 3)).softmax(1))
    assert layers_of(module, example) == ["GlobalAveragePool", "Input", "Softmax"]


def test_every_offender_is_named_at_once(saved):
    path = saved(
        [
            node("LRN", ["x"], ["a"], "stage.1/norm", size=3),
            node("Mystery", ["a"], ["b"], "custom", domain="com.example"),
            node("Conv", ["b", "w"], ["c"], "wide", strides=[3, 3]),
            node("ArgMax", ["c"], ["d"], "last", axis=1, select_last_index=1),
            node("Cast", ["d"], ["e"], "cast", to=TensorProto.FLOAT),
            node("Sigmoid", ["e"], ["y"], "gate"),
        ],
        w=random(2, 2, 1, 1),
    )
    with pytest.raises(TidlError) as error:
        qt.prepare(*read_onnx(path))
    for text in ("stage.1/norm: ", "'LRN'", "com.example.Mystery", "wide: ", "select_last_index = 1", "gate: "):
        assert text in str(error.value)


def test_an_operator_without_a_torch_form_runs_on_the_host(saved):
    path = saved([node("Conv", ["x", "w"], ["c"]), node("Sin", ["c"], ["y"], "sine")], w=random(2, 2, 1, 1))
    (module, example), x = read_onnx(path), torch.randn(3, 2, 8, 8)
    prepared = qt.prepare(module, example, host=["sine"])
    qt.calibrate(prepared, [x], methods=(), progress=False)
    assert (prepared.eval()(x) - module.c(x).sin()).abs().max() < 0.1
    with pytest.raises(TidlError, match=r"'sine'.*no gradient"):
        module(x).sum().backward()


def test_shapes_fill_in_and_override(saved):
    path = saved([node("Relu", ["x"], ["y"])], shape=("N", 3, "H", "W"))
    assert read_onnx(path, [(3, 5, 7)])[1][0].shape == (1, 3, 5, 7)
    with pytest.raises(TidlError, match=r"'x' open.*--input-shape"):
        read_onnx(path)
    with pytest.raises(TidlError, match=r"node 'first' \(Conv\).*take 2 channels"):
        read_onnx(saved([node("Conv", ["x", "w"], ["y"], "first")], w=random(2, 2, 1, 1)), [(3, 8, 8)])


@pytest.mark.parametrize(
    "nodes, message",
    [
        ([node("Add", ["x", "y"], ["a"], "loop"), node("Relu", ["a"], ["y"])], "cycle.*'loop'"),
        ([node("Add", ["x", "ghost"], ["y"])], "'ghost', which nothing provides"),
        ([node("Relu", ["x"], ["y"], slope=2)], "slope"),
        ([node("Conv", ["x", "nan"], ["y"], "bad")], "'bad' has NaN"),
        ([node("ConstantOfShape", ["huge"], ["c"]), node("Add", ["x", "c"], ["y"])], "a tensor holds 1 to"),
    ],
)
def test_bad_graphs(saved, nodes, message):
    with pytest.raises(TidlError, match=message):
        read_onnx(saved(nodes, nan=random(2, 2, 1, 1) * np.nan, huge=np.array([2**20, 2**20])))


def test_too_much_memory_is_refused_before_it_is_used(saved):
    path = saved([node("Relu", ["x"], ["a"]), node("Neg", ["a"], ["y"])], shape=(1, 2, 2**14, 2**14))
    with pytest.raises(TidlError, match="values in all"):
        read_onnx(path)


def test_nodes_out_of_order(saved):
    module, _ = read_onnx(saved([node("Relu", ["a"], ["b"]), node("Neg", ["x"], ["a"]), node("Neg", ["b"], ["y"])]))
    x = torch.randn(2, 2, 8, 8)
    assert torch.equal(module(x), x.clamp(max=0))


@pytest.mark.parametrize("route", ["relative", "absolute", "link"])
def test_external_data_stays_in_the_folder(tmp_path, route):
    weight, path = random(2, 2, 1, 1), tmp_path / "inner" / "model.onnx"
    model = onnx_model([node("Conv", ["x", "w"], ["y"])], w=weight)
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="w.data", size_threshold=0)
    assert np.array_equal(read_onnx(path)[0].y.weight.detach(), weight)
    outside = (path.parent / "w.data").rename(tmp_path / "w.data")
    with pytest.raises(TidlError, match=r"tensor 'w'.*beside the model"):
        read_onnx(path)
    if route == "link":
        (path.parent / "w.data").symlink_to(outside)
    locations = {"relative": "../w.data", "absolute": str(outside), "link": "w.data"}
    model.graph.initializer[0].external_data[0].value = locations[route]
    path.write_bytes(model.SerializeToString())
    with pytest.raises(TidlError, match="outside the model's folder"):
        read_onnx(path)
