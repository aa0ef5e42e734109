"""What TI's compiler lacks is rewritten into a form that it takes, and that computes the same function."""

import json
import random

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qemu_tidl as qt
from qemu_tidl.nn.recording import record
from qemu_tidl.targets import C7x
from tests.networks import Function, Join
from tests.test_c7x_exactness import assert_all_agree, calibrated

SOCS = [C7x("am68a"), C7x("tda4vm"), C7x("am62a", firmware="10_00")]


def padded(borders, *layers):
    return nn.Sequential(nn.ZeroPad2d(borders), *layers)


FORMS = {
    "SAME": (padded((0, 1, 0, 1), nn.Conv2d(4, 4, 3, 2)), ["Conv 3x3 stride 2 pad 0+1"]),
    "SAME depthwise": (padded((1, 2, 1, 2), nn.Conv2d(4, 4, 5, 2, groups=4)), ["Conv 5x5 stride 2 pad 1+2 groups 4"]),
    "SAME on one axis": (padded((1, 1, 0, 1), nn.Conv2d(4, 4, 3, 2)), ["Conv 5x5 stride 2 pad 2"]),
    "SAME_LOWER": (padded((1, 0, 1, 0), nn.Conv2d(4, 4, 3, 2)), ["Conv 3x3 stride 2 pad 1"]),
    "4x4": (nn.Conv2d(4, 4, 4, 2, 1), ["Conv 5x5 stride 2 pad 1+2"]),
    "6x6": (nn.Conv2d(4, 4, 6, 2, 2), ["Conv 7x7 stride 2 pad 2+3"]),
    "3x5": (nn.Conv2d(4, 4, (3, 5), 1, (1, 2)), ["Conv 5x5 pad 2"]),
    "1x1 depthwise": (nn.Conv2d(4, 4, 1, groups=4), ["Conv 1x3 pad 0x1 groups 4"]),
    "unequal strides": (nn.Conv2d(4, 4, 3, (1, 2), 1), ["Conv 3x3 pad 1", "MaxPool 1x1 stride 1x2"]),
    "stride and dilation": (nn.Conv2d(4, 4, 3, 2, 2, 2), ["Conv 3x3 pad 2 dilation 2", "MaxPool 1x1 stride 2"]),
    "excess padding": (nn.Conv2d(4, 4, 3, padding=2), ["Conv 3x3 pad 2"]),
    "grouped deconvolution": (nn.ConvTranspose2d(4, 6, 4, 2, 1, groups=2), ["Deconv 4x4 stride 2 pad 1"]),
    "SPP": (nn.MaxPool2d(9, 1, 4), ["MaxPool 3x3 pad 1"] * 4),
    "max of 4": (nn.MaxPool2d(4), ["MaxPool 2x2 stride 2"] * 2),
    "max of 2 with stride 1": (nn.MaxPool2d(2, 1), ["Resize nearest x2", "MaxPool 3x3 stride 2"]),
    "global max": (nn.AdaptiveMaxPool2d(1), ["MaxPool 3x3 stride 2 pad 1"] * 4),
    "average of 4": (nn.AvgPool2d(4), ["AveragePool 2x2 stride 2"] * 2),
    "average of 5": (nn.AvgPool2d(5, 1, 2), ["Conv 5x5 pad 2 groups 4"]),
    "average of 9": (nn.AvgPool2d(9), ["Conv 3x3 groups 4", "MaxPool 1x1 stride 3x1", "MaxPool 1x1 stride 1x3"] * 2),
    "odd mean": (
        nn.Sequential(nn.Upsample(scale_factor=8), Function(lambda x: x[:, :, :65, :90]), nn.AdaptiveAvgPool2d(1)),
        ["Resize nearest x8", "Crop", *["Conv 3x3 stride 2 pad 1 groups 4"] * 2, "GlobalAveragePool", "Scale"],
    ),
    "large mean": (
        nn.Sequential(nn.Upsample(scale_factor=4), nn.AdaptiveAvgPool2d(1)),
        ["Resize nearest x4", "AveragePool 2x2 stride 2", "GlobalAveragePool"],
    ),
    "BatchNorm and PReLU": (
        nn.Sequential(nn.MaxPool2d(2), nn.BatchNorm2d(4), nn.PReLU(4)),
        ["MaxPool 2x2 stride 2", "Scale", "Scale + PReLU"],
    ),
    "30 inputs": (Function(lambda x: torch.cat([x] * 30, 1)), ["Concat", "Concat"]),
}


def assert_is_the_same_function(layer, target, size, folder):
    """Returns the layers that stand for `layer`."""
    float_model, data = nn.Sequential(nn.Conv2d(3, 4, 1), layer, Function(lambda x: x)).eval(), torch.randn(4, 3, *size)
    model, expected = calibrated(float_model, data, target), float_model(data)
    in_float = record(model, [data])
    torch.testing.assert_close(in_float.result, expected, atol=1e-5, rtol=1e-4)
    assert_all_agree(model, data[:1], folder)
    assert (model(data) - expected).norm() < 0.08 * expected.norm()
    return [layer.description for layer in in_float.graph.layers[2:]]


@pytest.mark.parametrize("target", SOCS, ids=lambda target: target.soc)
@pytest.mark.parametrize("name", FORMS)
def test_the_usual_forms(name, target, tmp_path):
    layer, layers = FORMS[name]
    assert assert_is_the_same_function(layer, target, (16, 16), tmp_path) == layers


def random_window(chance):
    def sides(choices):
        return (chance.choice(choices),) * 2 if chance.random() < 0.7 else tuple(chance.choices(choices, k=2))

    kernel, stride, kind = (
        sides(range(1, 8)),
        sides([1, 1, 2, 2, 3, 4]),
        chance.choice(["conv", "conv", "max", "average", "deconv"]),
    )
    padding, groups = tuple(chance.randint(0, side // 2) for side in kernel), chance.choice([1, 2, 4])
    if kind == "conv":
        return padded(
            chance.choice([(0,) * 4, (0, 1, 0, 1), tuple(chance.choices(range(3), k=4))]),
            nn.Conv2d(4, 4, kernel, stride, padding, groups=groups),
        )
    if kind == "deconv":
        stride = chance.choice([1, 2, 2])
        return nn.ConvTranspose2d(4, 4, min(kernel[0], 5), stride, min(padding[0], 2), chance.randrange(stride), groups)
    if kind == "max":
        return nn.MaxPool2d(kernel, stride, padding, ceil_mode=chance.random() < 0.3)
    return nn.AvgPool2d(kernel, stride, padding if max(kernel) > 3 else 0)


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_random_windows_keep_their_function_or_are_refused_by_prepare(first, tmp_path):
    rewritten = 0
    for seed in range(first, first + 20):
        chance, target = random.Random(seed), SOCS[seed % 3]
        layer, size = random_window(chance), (chance.randint(12, 17), chance.randint(12, 17))
        if qt.check(nn.Sequential(nn.Conv2d(3, 4, 1), layer), torch.rand(1, 3, *size), target=target).ok:
            rewritten += bool(assert_is_the_same_function(layer, target, size, tmp_path))
    assert rewritten >= 12


@pytest.mark.parametrize("name", FORMS)
def test_a_form_trains_as_it_evaluates(name):
    float_model, data = nn.Sequential(nn.Conv2d(3, 4, 1), FORMS[name][0]).eval(), torch.randn(4, 3, 16, 16)
    model = qt.calibrate(qt.prepare(float_model, data, target=C7x()), [data], progress=False)
    gradients = []
    for mode in (False, True):
        qt.freeze(model.train(mode))
        output = model(data)
        gradients.append((output, *torch.autograd.grad(output.square().sum(), list(model.parameters()))))
    assert torch.equal(gradients[0][0], gradients[1][0])
    torch.testing.assert_close(gradients[0], gradients[1], atol=1e-2, rtol=1e-3)


def test_uneven_padding_trains_behind_a_live_batchnorm():
    float_model = nn.Sequential(nn.Conv2d(3, 4, 1), padded((0, 1, 0, 1), nn.Conv2d(4, 4, 3, 2), nn.BatchNorm2d(4)))
    data = torch.randn(8, 3, 16, 16) + 1
    model = qt.prepare(float_model, data, target=C7x()).train()
    assert (model(data) - float_model(data)).norm() < 0.05 * float_model(data).norm()


@pytest.mark.parametrize("target", [C7x(), C7x("tda4vm"), C7x("tda4vm", 16, 1)], ids=str)
def test_a_patch_embedding_stays_a_convolution(target, tmp_path):
    assert assert_is_the_same_function(nn.Conv2d(4, 6, 8, 8), target, (16, 16), tmp_path) == ["Conv 8x8 stride 8"]
    assert json.loads((tmp_path / "compile_options.json").read_text())["advanced_options:prequantized_model"] == 1


@pytest.mark.parametrize("flattens", [False, True])
def test_a_classifier_stays_on_the_multiplier_path(flattens, tmp_path):
    head = [nn.Flatten(), nn.Linear(4, 5)] if flattens else [nn.Conv2d(4, 5, 1), nn.Flatten()]
    assert_is_the_same_function(nn.Sequential(nn.AdaptiveAvgPool2d(1), *head), C7x(), (8, 8), tmp_path)
    network = qt.load(tmp_path, soc="am68a").network
    assert [record.multiplies for record in network.records if record.formula.weight is not None] == [True, True]


def test_calibration_leaves_a_prelu_one_layer(tmp_path):
    float_model, data = (
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.LeakyReLU(0.1), nn.Conv2d(8, 4, 1)),
        torch.randn(8, 3, 9, 9),
    )
    model = qt.calibrate(qt.prepare(float_model, data, target=C7x("tda4vm")), [data], progress=False).eval()
    assert len(assert_all_agree(model, data[:1], tmp_path)[1]) == 4


def test_several_deconvolutions_on_one_tensor_find_their_ranges(tmp_path):
    def up():
        return nn.ConvTranspose2d(4, 4, 2, 2)

    three = Join(Join(up(), up(), Function(torch.add)), up(), Function(torch.add))
    assert_is_the_same_function(nn.Sequential(three, up(), up()), C7x(), (4, 4), tmp_path)


class Twins(nn.Module):
    """Several heads that each repeat one operation on the same tensors, and then need it in another format."""

    def __init__(self, operation, count):
        super().__init__()
        self.left, self.right, self.operation = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 1), operation
        channels = operation(*torch.ones(2, 1, 4, 4, 4)).shape[1]
        lone = [nn.BatchNorm2d(channels), nn.Conv2d(channels, channels, 1), nn.ReLU()]
        self.heads = nn.ModuleList(lone + [nn.Conv2d(channels, channels, 1) for _ in range(count - 3)])

    def forward(self, x):
        left, right = self.left(x), self.right(x)
        return torch.cat([head(self.operation(left, right)) for head in self.heads], 1)


@pytest.mark.parametrize("target", [C7x(), C7x("tda4vm"), C7x("tda4vm", layers_16bit=["heads.1"])], ids=str)
@pytest.mark.parametrize(
    "operation",
    [
        torch.add,
        torch.mul,
        lambda a, b: torch.cat([a, b], 1),
        lambda a, b: F.max_pool2d(a, 2) + F.max_pool2d(b, 2),
        lambda a, b: F.adaptive_avg_pool2d(a + b, 1),
        lambda a, b: F.leaky_relu(a, 0.1) + F.avg_pool2d(b, 3, 1, 1),
    ],
)
def test_layers_that_onnxruntime_would_merge_keep_their_own_integers(operation, target, tmp_path):
    data = torch.randn(2, 3, 4, 4)
    assert_all_agree(calibrated(Twins(operation, 8).eval(), data, target), data[:1], tmp_path)


def quadrants(x):
    return torch.cat([x[:, :, top : top + 4, left : left + 4] for top in (0, 4) for left in (0, 4)], 1)


def fan(count):
    up = nn.ConvTranspose2d(4, 4, 2, 2)
    return up if count == 1 else Join(up, fan(count - 1), Function(torch.add))


@pytest.mark.parametrize("target", SOCS, ids=lambda target: target.soc)
@pytest.mark.parametrize(
    "layer",
    [
        Function(quadrants),
        Function(lambda x: x[:, :, 1:7][:, :, :, 2:6]),
        Function(lambda x: x[:, :, :, 1:7][:, :, 1:5, 1:5]),
        Join(nn.ConvTranspose2d(4, 4, 3, 2, 1), nn.ConvTranspose2d(4, 4, 3, 2, 1), Function(torch.add)),
        nn.Sequential(nn.Flatten(), nn.Linear(256, 1), nn.Linear(1, 1), nn.Linear(1, 3)),
        fan(7),
    ],
    ids=["quadrants", "crops", "crop of a crop", "equal spreads", "one weight", "seven deconvolutions"],
)
def test_layers_that_the_compiler_merges_or_renames(layer, target, tmp_path):
    float_model, data = nn.Sequential(nn.Conv2d(3, 4, 1), layer), torch.randn(4, 3, 8, 8)
    model = qt.calibrate(qt.prepare(float_model, data, target=target), [data], progress=False).eval()
    qt.export(model, data, tmp_path)
    program = qt.load(tmp_path, soc=target.soc)
    actual, expected = program.run(program.quantize(data[1])).outputs[0].real.ravel(), float_model(data).detach()
    assert np.array_equal(actual, model(data)[1].detach().ravel())
    assert (model(data) - expected).norm() < 0.08 * expected.norm()
    assert qt.compare(qt.load(tmp_path), program).match


@pytest.mark.parametrize("target", SOCS, ids=lambda target: target.soc)
@pytest.mark.parametrize("features", [1, 6])
def test_flat_tensors_keep_their_scale_before_large_biases(features, target, tmp_path):
    float_model = nn.Sequential(nn.Linear(features, features), nn.LeakyReLU(), nn.Linear(features, features))
    for layer in float_model[::2]:
        nn.init.constant_(layer.weight, 1e-3), nn.init.constant_(layer.bias, 30)
    model = calibrated(float_model, data := torch.randn(8, features), target)
    qt.export(model, data, tmp_path)
    program = qt.load(tmp_path, soc=target.soc)
    assert np.array_equal(program.run(program.quantize(data[1])).outputs[0].real.ravel(), model(data)[1].detach())
    assert (model(data) - float_model(data)).norm() < 0.02 * float_model(data).norm()


@pytest.mark.parametrize("target", SOCS, ids=lambda target: target.soc)
def test_a_map_of_one_pixel_keeps_its_scale_before_a_large_bias(target, tmp_path):
    float_model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(3, 4, 1), nn.LeakyReLU(), nn.Conv2d(4, 4, 1))
    nn.init.constant_(float_model[3].bias, 3000)
    data = torch.randn(8, 3, 4, 4)
    assert assert_all_agree(calibrated(float_model, data, target), data[:1], tmp_path)[1]["2.copy"].values.any()


def test_a_deconvolution_without_a_form_is_refused_as_one():
    with pytest.raises(qt.TidlError, match="no deconvolution of 8x8 stride 2"):
        qt.prepare(nn.ConvTranspose2d(3, 4, 8, 2, 3), torch.rand(1, 3, 8, 8), target=C7x())


def test_names_that_tis_tools_cannot_hold(tmp_path):
    model = calibrated(nn.Conv2d(3, 4, 1), data := torch.randn(2, 3, 4, 4), C7x())
    qt.export(model, data, tmp_path, input_names=["left, raw"], output_names=["y" * 300])
    assert ports(tmp_path) == ["left__raw", "y" * 300]
    with pytest.raises(qt.TidlError, match="over 400 bytes"):
        qt.export(model, data, tmp_path, output_names=["y" * 500])


def test_a_network_beyond_one_subgraphs_default_raises_that_limit(tmp_path):
    data = torch.rand(1, 2, 4, 4)
    qt.export(
        calibrated(nn.Sequential(*(nn.MaxPool2d(3, 1, 1) for _ in range(870))), data, C7x("tda4vm")), data, tmp_path
    )
    assert json.loads((tmp_path / "compile_options.json").read_text())["advanced_options:max_num_subgraph_nodes"] > 870


@pytest.mark.parametrize("target", [C7x(), C7x("tda4vm"), C7x("tda4vm", 16, 1), C7x(bits=16)], ids=str)
def test_pixels_enter_as_they_are(target, tmp_path):
    pixels = torch.randint(256, (4, 3, 8, 8)).float()
    _, trace = assert_all_agree(calibrated(nn.Conv2d(3, 4, 3, padding=1), pixels, target), pixels[:1], tmp_path)
    assert np.array_equal(trace[0].values, pixels[0])
    assert onnx.load(tmp_path / "model.onnx").graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
    assert json.loads((tmp_path / "compile_options.json").read_text())["advanced_options:add_data_convert_ops"] == 2


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.boxes, self.up, self.up_1 = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1), nn.ConvTranspose2d(4, 2, 2, 2)

    def forward(self, image):
        features = self.boxes(image)
        return {"class scores": self.up_1(self.up(features)), "boxes": [features]}


def ports(folder):
    graph = onnx.load(folder / "model.onnx").graph
    return [value.name for value in [*graph.input, *graph.output]]


@pytest.mark.parametrize("target", [C7x(), qt.targets.Eve()], ids=lambda target: target.name)
def test_the_users_names_stay(target, tmp_path):
    data = torch.randn(2, 3, 8, 8)
    model = calibrated(TwoHeads(), data, target)
    qt.export(model, data, tmp_path / "keys")
    assert ports(tmp_path / "keys") == ["input", "class_scores" if target.name == "c7x" else "class scores", "boxes.0"]

    names = ['camera/"front":0', "boxes", "up"]  # the last two are also other layers' names
    qt.export(model, data, tmp_path / "given", input_names=names[:1], output_names=names[1:])
    assert ports(tmp_path / "given") == names
    with pytest.raises(qt.TidlError, match=r"output_names is .* has 2"):
        qt.export(model, data, tmp_path / "given", output_names=["one"])

    qt.export(calibrated(TwoHeads(), data, qt.targets.Eve()), data, tmp_path, input_names="x", output_names=["y", "z"])
    qt.export(calibrated(tmp_path / "model.onnx", data, target), data, tmp_path / "again")
    assert ports(tmp_path / "again") == ["x", "y", "z"]
