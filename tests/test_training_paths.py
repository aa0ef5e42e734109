"""Training's fast paths, against the plain ones that `eval()` takes with gradients on."""

import copy

import pytest
import torch
from torch import nn

import qemu_tidl as qt
from benchmarks import models
from qemu_tidl.fixed import arrays
from qemu_tidl.fixed.byte_sums import int8_is_exact
from qemu_tidl.nn import convolution
from qemu_tidl.nn.readback import Readback
from qemu_tidl.targets import C7x, Eve
from tests.trainees import Residual

each_target = pytest.mark.parametrize("target", [Eve(), Eve(10, "ti"), C7x(), C7x(soc="tda4vm")], ids=str)


class Branches(nn.Module):
    """Its first tensor goes to a sum and to a convolution, and its sum has two equal gains."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU())
        self.block = nn.Sequential(
            nn.Conv2d(8, 16, 3, padding=2, dilation=2, groups=2, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU6(),
            nn.Conv2d(16, 8, 1),
            nn.BatchNorm2d(8),
        )
        self.head = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1))
        self.stem[0].weight.data += 0.1  # so that its integers do not fit int8 as they are

    def forward(self, x):
        x = self.stem(x)
        y = x + self.block(x)
        return self.head(y + y)


@pytest.fixture(params=["float32", "int8"])
def kernels(request, monkeypatch):
    if request.param == "int8":
        if not int8_is_exact():
            pytest.skip("this CPU has no exact int8 kernels")
        for cost in ("_CALL_COST", "_WEIGHT_COST", "_INPUT_COST"):
            monkeypatch.setattr(convolution, cost, 0)


def calibrated(model, target):
    data = torch.randn(8, 3, 16, 16)
    torch.optim.swa_utils.update_bn([data], model)
    return qt.calibrate(qt.prepare(model, data, target=target), [data], progress=False), data


def gradients(model, data, order=1):
    data = data.clone().requires_grad_()
    outputs = model(data)
    loss = outputs.square().sum()
    if order == 2:  # a gradient penalty
        loss = torch.autograd.grad(loss, data, create_graph=True)[0].square().sum()
    return outputs, torch.autograd.grad(loss, [data, *model.parameters()])


def assert_close(actual, expected, tolerance):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got - wanted).norm() <= tolerance * wanted.norm()


@each_target
@pytest.mark.parametrize("order", [1, 2])
def test_frozen_training_has_the_values_and_gradients_of_eval(target, order, kernels):
    model, data = calibrated(Branches(), target)
    expected, wanted = gradients(model.eval(), data, order)
    qt.freeze(model)
    outputs, got = gradients(model.train(), data, order)
    assert torch.equal(outputs, expected)
    assert_close(got, wanted, 1e-4)


@each_target
@pytest.mark.parametrize("bias", [False, True])
def test_a_live_batch_norm_sees_the_same_sums_on_either_kernel(target, bias, monkeypatch):
    model, data = calibrated(nn.Sequential(nn.Conv2d(3, 8, 3, bias=bias), nn.BatchNorm2d(8), nn.ReLU()), target)
    other = copy.deepcopy(model)
    expected, wanted = gradients(other.train(), data)
    for cost in ("_CALL_COST", "_WEIGHT_COST", "_INPUT_COST"):
        monkeypatch.setattr(convolution, cost, 0)
    outputs, got = gradients(model.train(), data)
    assert (outputs != expected).float().mean() < 1e-3
    assert_close(got[:2], wanted[:2], 1e-2)
    assert_close([model[1].running_mean, model[1].running_var], [other[1].running_mean, other[1].running_var], 1e-5)


@each_target
@pytest.mark.parametrize("live", [False, True])
def test_tensors_give_what_their_numpy_views_do(target, live, monkeypatch):
    """A GPU has no such views."""
    model, data = calibrated(Branches(), target)
    qt.freeze(model, batch_norm=not live, ranges=False)
    other = copy.deepcopy(model)
    expected, wanted = gradients(other.train(), data)
    monkeypatch.setattr(arrays, "_HANDY_SIZE", 0)
    outputs, got = gradients(model.train(), data)
    assert torch.equal(outputs, expected)
    assert all(map(torch.equal, got, wanted))
    torch.testing.assert_close(model.state_dict(), other.state_dict())


@pytest.mark.parametrize("lowest", [-1.0, 1.0])
def test_a_range_follows_the_lowest_value_of_any_frame(lowest):
    model = nn.Sequential(qt.nn.Input((-8, 8)), qt.nn.ConvReLU2d(2, 2, 1, bias=False)).train()
    model[1].weight.data = torch.eye(2).view(2, 2, 1, 1)
    model[1].stage.range.copy_(torch.tensor([2.0, 6.0]))
    model(torch.tensor([3.0, lowest]).view(2, 1, 1, 1).expand(2, 2, 4, 4))
    assert model[1].stage.range[0].item() == pytest.approx(2 + 0.05 * (max(lowest, 0) - 2), abs=0.005)


@each_target
@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("build", [Residual, models.unet, models.mobilenet_v2])
def test_a_step_reads_nothing_from_its_device_but_the_statistics(build, live, target, monkeypatch):
    """Stands in for a GPU: torch's meta device has no values to read, and its tensors do not mix with the CPU's."""
    data, model = torch.randn(4, 3, 32, 32), build()
    torch.optim.swa_utils.update_bn([data], model)
    model = qt.calibrate(qt.prepare(model, data, target=target), [data], methods=("equalization",), progress=False)
    qt.freeze(model, batch_norm=not live, ranges=False)
    on_meta, read, answers = copy.deepcopy(model).to("meta"), Readback.__call__, []
    monkeypatch.setattr(Readback, "__call__", lambda *args: answers.append(read(*args)) or answers[-1])
    model.train()(data)
    monkeypatch.setattr(Readback, "__call__", lambda *_: answers.pop(0))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)  # which knows no meta device
    monkeypatch.setattr("qemu_tidl.fixed.gradients._HALF", torch.empty((), device="meta"))  # a GPU takes the CPU's
    on_meta.train()(data.to("meta")).sum().backward()
    assert not answers
    assert all(parameter.grad.is_meta for parameter in on_meta.parameters())
