"""The layers of `qt.nn`, against the torch layers that they stand in for."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qemu_tidl as qt
from tests.networks import Function
from tests.test_exactness import assert_all_agree

# Between them, every constructor argument that changes a result.
HONOURED = [
    ("Conv2d", (4, 6, (3, 2), (2, 1), (1, 0), (2, 1), 2, False), {}),
    ("Conv2d", (4, 6, 3), {"padding": "same", "dilation": 2, "dtype": torch.float32, "device": "cpu"}),
    ("Conv2d", (4, 6, 3), {"padding": "valid"}),
    ("ConvTranspose2d", (4, 4, 4, 2, 1), {"groups": 4}),
    ("ConvTranspose2d", (4, 4, 3, 2, 1, 1, 4, False), {}),
    ("ConvTranspose2d", (4, 6, (3, 4), 2, (1, 0), (0, 1), 2), {}),
    ("BatchNorm2d", (4, 0.5, None), {}),
    ("BatchNorm2d", (4,), {"affine": False}),
    ("ReLU", (True,), {}),
    ("ReLU6", (), {}),
    ("LeakyReLU", (0.3,), {}),
    ("PReLU", (4, 0.4), {}),
    ("PReLU", (), {}),
    ("MaxPool2d", ((3, 2), (2, 1), (1, 0)), {}),
    ("MaxPool2d", (3, 2), {"ceil_mode": True}),
    ("MaxPool2d", (2, 2, 1), {"ceil_mode": True}),
    ("AvgPool2d", (3, 2, 1, True), {}),
    ("AvgPool2d", (2,), {"count_include_pad": False, "divisor_override": 4}),
    ("AdaptiveAvgPool2d", ((4, None),), {}),
    ("AdaptiveMaxPool2d", (1,), {}),
    ("Upsample", (), {"size": (16, 16), "mode": "nearest-exact"}),
    ("Flatten", (1, 3), {}),
    ("Dropout", (0.3, True), {}),
]
REFUSED = [
    ("Conv2d", (4, 4, 3), {"padding": 1, "padding_mode": "reflect"}, "mode 'reflect'"),
    ("BatchNorm2d", (4,), {"track_running_stats": False}, "track_running_stats"),
    ("BatchNorm2d", (5,), {}, "got 4x8x8, needs 5x8x8"),
    ("Conv2d", (3, 4, 1), {}, r"layer '0' \(Conv 1x1\): got 4x8x8, needs 3x8x8"),
    ("Conv2d", (4, 4, 9), {}, "got a 8x8 map, needs at least 9x9"),
    ("MaxPool2d", (2,), {"dilation": 2}, "dilation"),
    ("MaxPool2d", (2,), {"return_indices": True}, "indices"),
    ("AvgPool2d", (3, 1, 1), {"count_include_pad": False}, "count_include_pad"),
    ("AvgPool2d", (2,), {"divisor_override": 3}, "divisor_override"),
    ("AdaptiveAvgPool2d", (3,), {}, "does not split"),
    ("Upsample", (), {"scale_factor": 1.5}, "whole factor"),
    ("Upsample", (), {"scale_factor": 2, "mode": "bicubic"}, "bicubic"),
    ("Flatten", (2,), {}, "whole frames"),
    ("Linear", (8, 2), {}, "Flatten its input"),
    ("Softmax", (1,), {}, "N x classes"),
]


@pytest.fixture
def data():
    return torch.randn(16, 4, 8, 8) * 3


@pytest.mark.parametrize(("name", "args", "kwargs"), HONOURED)
@torch.no_grad()
def test_same_arguments_same_weights_same_result(name, args, kwargs, data, tmp_path):
    theirs, ours = (getattr(package, name)(*args, **kwargs).eval() for package in (nn, qt.nn))
    assert isinstance(ours, type(theirs))
    ours.load_state_dict(theirs.state_dict())
    expected, actual = theirs(data.clone()), qt.calibrate(ours, [data], methods=())(data)
    assert actual.shape == expected.shape
    assert actual.is_contiguous()
    assert (actual - expected).norm() < 0.035 * expected.norm()
    if name != "Dropout":
        assert_all_agree(ours, data[:1], tmp_path)


@pytest.mark.parametrize(("name", "args", "kwargs", "message"), REFUSED)
def test_what_the_device_lacks_is_refused(name, args, kwargs, message, data):
    with pytest.raises(qt.TidlError, match=message):
        qt.calibrate(nn.Sequential(getattr(qt.nn, name)(*args, **kwargs)), [data])


@pytest.mark.parametrize("name", sorted({name for name, _, _ in HONOURED}))
def test_signatures_are_torch_s(name):
    ours, theirs = (list(inspect.signature(getattr(package, name)).parameters) for package in (qt.nn, nn))
    assert [parameter for parameter in ours if parameter != "target"] == theirs


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_is_a_real_one_in_training(momentum, data):
    theirs, ours = (package.BatchNorm2d(4, momentum=momentum) for package in (nn, qt.nn))
    for batch in (data + 2, data * 0.9 + 2):
        assert (ours(batch) - theirs(batch)).abs().mean() < 0.03
    assert ours.num_batches_tracked == 2
    assert torch.allclose(ours.running_mean, theirs.running_mean, atol=0.01)
    assert torch.allclose(ours.running_var, theirs.running_var, rtol=0.01)


def test_stateless_torch_calls_stay_on_the_device(data, tmp_path):
    glue = Function(lambda x: F.dropout(F.max_pool2d(x, 2), 0.5, False).contiguous().view(x.size(0), -1))
    model = nn.Sequential(qt.nn.ConvReLU2d(4, 4, 1), nn.MaxPool2d(2), glue, nn.Flatten(), qt.nn.Linear(16, 3))
    trace = assert_all_agree(qt.calibrate(model, [data]).eval(), data[:1], tmp_path)
    assert [tensor.name for tensor in trace.values()] == ["input", "0", "max_pool2d", "max_pool2d#2", "view", "4"]


def through_a_view(x):
    x[:, :2].mul_(3)
    return x


@pytest.mark.parametrize(
    "middle", [nn.Sigmoid(), nn.ReLU(inplace=True), Function(lambda x: x.add_(1)), Function(through_a_view)]
)
def test_float_code_between_layers_is_refused(middle, data):
    with pytest.raises(
        qt.TidlError, match=r"Layer '2' reads a tensor that '(sigmoid|relu|add|getitem)' computed in float"
    ):
        qt.calibrate(nn.Sequential(qt.nn.Conv2d(4, 4, 1), middle, qt.nn.Conv2d(4, 4, 1)), [data])
    with pytest.raises(qt.TidlError, match=r"returns a tensor that .* qt.nn.Output"):
        qt.calibrate(nn.Sequential(qt.nn.Conv2d(4, 4, 1), middle), [data])


def test_input_and_output_mark_the_host_s_parts(data, tmp_path):
    model = nn.Sequential(nn.Tanh(), qt.nn.Input((-1, 1)), qt.nn.Conv2d(4, 2, 1), qt.nn.Output(), nn.Sigmoid())
    qt.export(qt.calibrate(model, [data]), data, tmp_path)
    output = qt.load(tmp_path).run((data[0].tanh() * 127 + 0.5).floor()).outputs[0]
    assert torch.equal(model.eval()(data[:1])[0], torch.from_numpy(output.real).contiguous().sigmoid())


def test_a_layer_may_be_called_twice_and_an_input_read_twice(data, tmp_path):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.relu, self.add = qt.nn.Conv2d(4, 4, 1), qt.nn.ReLU(), qt.nn.Add()

        def forward(self, x):
            return self.relu(self.add(self.relu(self.conv(x)), x))

    assert_all_agree(qt.calibrate(Residual(), [data]).eval(), data[:1], tmp_path)


def test_results_behave_as_ordinary_tensors(data):
    result = qt.nn.Conv2d(4, 2, 1)(data).detach()
    assert type(result) is torch.Tensor
    with torch.no_grad():
        result = qt.nn.Conv2d(4, 2, 1)(data)
    assert type(result + 1) is torch.Tensor
    assert repr(result).startswith("tensor(")
    assert torch.equal(pickle.loads(pickle.dumps(result)), copy.deepcopy(result))
    assert result.view(-1).numpy().shape == (16 * 2 * 64,)


def test_eval_needs_ranges_and_finite_values(data):
    layer = qt.nn.Conv2d(4, 2, 1).eval()
    with pytest.raises(qt.TidlError, match=r"no range yet. Call qt.calibrate"):
        layer(data)
    qt.calibrate(layer, [data])
    with pytest.raises(qt.TidlError, match="NaN or infinite values"):
        layer(data / 0)
    layer.weight.data[0] = torch.nan
    with pytest.raises(qt.TidlError, match="NaN or infinite weight"):
        layer(data)


@pytest.mark.parametrize("channels", [2, 10_000])
@torch.no_grad()
def test_eval_sees_every_change_of_the_weights(channels, data):
    data = data[:4, :, :2, :2]
    layer = qt.calibrate(qt.nn.ConvBn2d(4, channels, 1, target=qt.targets.C7x()), [data], methods=()).eval()
    for change in (
        lambda: layer.weight.data.copy_(layer.weight.flip(1)),
        lambda: layer.bn.running_mean.data.add_(1),
        layer.weight.data[1].neg_,
    ):
        before = layer(data)
        change()
        assert not torch.equal(layer(data), before)
        assert torch.equal(layer(data), copy.deepcopy(layer)(data))


def test_the_target_follows_the_first_layer(data, tmp_path):
    model = nn.Sequential(qt.nn.Conv2d(4, 4, 1, target=qt.targets.Eve(4)), qt.nn.Conv2d(4, 4, 3))
    qt.export(qt.calibrate(model, [data]), data, tmp_path)
    assert max((tmp_path / "params.bin").read_bytes()[16 + 8 :][: 16 * 9]) == 15
    with pytest.raises(qt.TidlError, match="Give the first layer the target"):
        nn.Sequential(qt.nn.ReLU(), qt.nn.ReLU(target=qt.targets.Eve(4)))(data)


def test_a_checkpoint_from_a_later_release_is_refused():
    layer = qt.nn.ReLU()
    with pytest.raises(qt.TidlError, match="format version 2"):
        layer.load_state_dict(layer.state_dict() | {"stage.version": torch.tensor(2)})


def test_the_result_of_a_cropped_input_can_be_viewed(data):
    result = qt.nn.Conv2d(4, 3, 1)(data[..., 1:, 1:])
    assert result.sigmoid().view(len(data), -1).shape[1] == result[0].numel()


def test_parameters_may_be_bfloat16(data):
    layer = qt.calibrate(qt.nn.ConvBn2d(4, 3, 1, dtype=torch.bfloat16), [data], methods=()).eval()
    assert torch.equal(layer(data), copy.deepcopy(layer).float()(data))
