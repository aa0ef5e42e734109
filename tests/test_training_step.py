"""A training step, against what `eval()` computes with gradients on, and what it may cost."""

import copy

import pytest
import torch
from torch import nn

import qemu_tidl as qt
from benchmarks import jobs, models
from benchmarks.timing import operations
from qemu_tidl.cpu import byte_sums, shortcuts
from qemu_tidl.engine import readback
from qemu_tidl.engine.device_model import DeviceModel
from qemu_tidl.frontends.from_torch.assumptions import Assumptions
from qemu_tidl.frontends.from_torch.probing import Signature
from qemu_tidl.nn.recording import record
from qemu_tidl.targets import C7x, Eve
from tests.networks import random_network
from tests.trainees import TARGETS, Residual, batch, fit, outputs, twins

ALL_TARGETS = [
    *TARGETS.values(), Eve(10, "ti"), Eve(6, "ti", round_add=25), C7x("tda4vm", scale_type=1), C7x(firmware="10_00"),
]  # fmt: skip
each_target = pytest.mark.parametrize("target", ALL_TARGETS, ids=str)
main_targets = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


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


@pytest.fixture
def in_bytes(monkeypatch):
    """A target, and what makes its convolutions take the int8 routines. Without VNNI those are exact on six bits."""
    target, calls, original = Eve(8 if byte_sums.int8_is_exact() else 6), [], shortcuts.byte_sum
    if not hasattr(torch.ops.onednn, "qconv_pointwise"):
        pytest.skip("this torch has no int8 routines")

    def switch_on():
        for cost in ("_CALL_COST", "_WEIGHT_COST", "_INPUT_COST"):
            monkeypatch.setattr(shortcuts, cost, 0)
        for module in shortcuts, byte_sums:
            monkeypatch.setattr(module, "int8_is_exact", lambda: True)
        monkeypatch.setattr(shortcuts, "byte_sum", lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))

    yield target, switch_on
    assert calls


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
def test_frozen_training_has_the_values_and_gradients_of_eval(target, order):
    model, data = calibrated(Branches(), target)
    expected, wanted = gradients(model.eval(), data, order)
    qt.freeze(model)
    outputs, got = gradients(model.train(), data, order)
    assert torch.equal(outputs, expected)
    assert_close(got, wanted, 1e-4)


def test_frozen_training_is_the_same_on_the_int8_routines(in_bytes):
    target, switch_on = in_bytes
    model, data = calibrated(Branches(), target)
    expected, wanted = gradients(model.eval(), data)
    qt.freeze(model)
    switch_on()
    scores, got = gradients(model.train(), data)
    assert torch.equal(scores, expected)
    assert_close(got, wanted, 1e-4)


@pytest.mark.parametrize("bias", [False, True])
def test_a_live_batch_norm_sees_the_same_sums_on_the_int8_routines(bias, in_bytes):
    target, switch_on = in_bytes
    model, data = calibrated(nn.Sequential(nn.Conv2d(3, 8, 3, bias=bias), nn.BatchNorm2d(8), nn.ReLU()), target)
    other = copy.deepcopy(model)
    expected, wanted = gradients(other.train(), data)
    switch_on()
    scores, got = gradients(model.train(), data)
    assert (scores != expected).float().mean() < 1e-3
    assert_close(got[:2], wanted[:2], 1e-2)
    assert_close([model[1].running_mean, model[1].running_var], [other[1].running_mean, other[1].running_var], 1e-5)


@pytest.mark.parametrize("seed", range(42))
def test_a_frozen_model_equals_eval_after_every_update(seed):
    target = ALL_TARGETS[seed % len(ALL_TARGETS)]
    for attempt in range(400 + seed, 4000, 100):  # C7x refuses some of the networks
        try:
            model, data = random_network(attempt, target, drop_in=seed % 3 == 2)
            qt.calibrate(model, [data], progress=False)(data)
            break
        except qt.TidlError:
            assert isinstance(target, C7x)
    qt.freeze(model)
    for module in model.train().modules():
        module.training &= not isinstance(module, nn.Dropout)
    for _ in range(3):
        assert torch.equal(model(data), outputs(copy.deepcopy(model), data))
        for parameter in model.parameters():
            parameter.data *= 1 + 0.05 * torch.randn_like(parameter)


@pytest.mark.parametrize("target", [C7x(), C7x("tda4vm", scale_type=1)], ids=["faint channel", "stretched weight"])
def test_weights_that_the_export_changes_are_changed_in_training_too(target):
    conv, data = nn.Conv2d(64, 8, 3), torch.rand(2, 64, 6, 6)
    conv.bias.data, conv.weight.data[0] = torch.linspace(-0.25, 0.25, 8), conv.weight.data[0] * 1e-7
    model = qt.calibrate(qt.prepare(conv, data, target=target), [data], progress=False)
    grid = record(model, [data]).model.plan(data.device)[1].plan.grid
    assert grid.peak or grid.faint.any()
    qt.freeze(model)
    assert torch.equal(model.train()(data), outputs(model, data))


def test_multipliers_beyond_float32_round_as_the_device_does():
    """A few values in a million lie within float32's error of a step."""
    conv, data = nn.Conv2d(64, 64, 1, bias=False), torch.rand(16, 64, 64, 64)
    conv.weight.data = 1 + 0.3 * torch.rand_like(conv.weight)
    model = qt.calibrate(qt.prepare(conv, data, target=C7x()), [data], methods=(), progress=False)
    qt.freeze(model)
    assert torch.equal(model.train()(data), outputs(model, data))


@pytest.mark.parametrize("lowest", [-1.0, 1.0])
def test_a_range_follows_the_lowest_value_of_any_frame(lowest):
    model = nn.Sequential(qt.nn.Input((-8, 8)), qt.nn.ConvReLU2d(2, 2, 1, bias=False)).train()
    model[1].weight.data = torch.eye(2).view(2, 2, 1, 1)
    model[1].stage.range.copy_(torch.tensor([2.0, 6.0]))
    model(torch.tensor([3.0, lowest]).view(2, 1, 1, 1).expand(2, 2, 4, 4))
    assert model[1].stage.range[0].item() == pytest.approx((2 + max(lowest, 0)) / 2, abs=0.02)


@pytest.fixture
def plans(monkeypatch):
    """It grows by one for each plan of a model on `eve`."""
    made, plan = [], Eve.plan

    def counted(target, layer, *args):
        made.extend([layer] if layer.name == "input" else [])
        return plan(target, layer, *args)

    monkeypatch.setattr(Eve, "plan", counted)
    return made


def test_a_plan_is_held_until_it_is_old_or_outgrown(plans):
    model, frames = twins("prepared")[1].train(), batch(64)[0]
    for _ in range(32):  # until the ranges fit the live BatchNorms
        model(frames)
    plans.clear()
    for _ in range(64):
        model(frames)
    assert len(plans) == 2
    model.fc.weight.data *= 2
    model(frames)
    assert len(plans) == 3


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(twins("prepared")[1].state_dict()),
        lambda model: qt.prune(model, 0.5, batch()[0]),
        lambda model: qt.calibrate(model, [batch()[0]], progress=False),
        lambda model: qt.freeze(model, ranges=False),
        lambda model: model.eval().train(),
        lambda model: model.stem[1].eval(),
    ],
)
def test_no_plan_outlives_a_change_of_the_model(change):
    model, frames = fit(twins("prepared")[1], 3), batch()[0]
    change(model)
    assert torch.equal(copy.deepcopy(model)(frames), model(frames))


@main_targets
@pytest.mark.parametrize("frozen", [False, True])
def test_parameters_that_the_loss_does_not_reach_get_no_gradient(frozen, target):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            blocks = (nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU()) for _ in range(4))
            self.detached, self.fixed, self.used, self.unused = blocks

        def forward(self, x):
            x = self.fixed(self.detached(x).detach())
            return self.used(x), self.unused(x)

    model, data = calibrated(Heads(), target)
    model.fixed.requires_grad_(False)
    qt.freeze(model, batch_norm=frozen, ranges=frozen)
    model.train()(data)[0].square().sum().backward()
    reached = {name for name, parameter in model.named_parameters() if parameter.grad is not None}
    assert reached == {name for name, _ in model.used.named_parameters("used")}


@main_targets
@pytest.mark.parametrize("build", [models.resnet18, models.mobilenet_v2])
def test_a_step_dispatches_under_twice_the_operations_of_float(build, target):
    data = torch.randn(4, 3, 32, 32)
    model = jobs.settled(lambda: build(classes=10), data)
    ours = jobs.calibrated(model, data, target, ("equalization",))
    in_float = operations(jobs.step(model, data, update=False), 1)
    assert operations(jobs.step(ours, data, update=False), 16) < 2 * in_float
    qt.freeze(ours)
    assert operations(jobs.step(ours, data, update=False), 4) < 2 * in_float


@main_targets
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("build", [Residual, models.unet])
def test_a_step_reads_nothing_from_its_device_but_its_statistics(build, frozen, target, monkeypatch):
    """Stands in for a GPU: torch's meta device has no values to read, and its tensors do not mix with the CPU's."""
    data, model = torch.randn(4, 3, 32, 32), build()
    torch.optim.swa_utils.update_bn([data], model)
    model = qt.calibrate(qt.prepare(model, data, target=target), [data], methods=("equalization",), progress=False)
    qt.freeze(model, batch_norm=frozen, ranges=frozen)
    model.train()(data)
    # Tracing and checking the gains read values, but only once for each device.
    monkeypatch.setattr(Signature, "of", lambda x, of=Signature.of: of(x)._replace(device=data.device))
    monkeypatch.setattr(Assumptions, "hold", lambda _: True)
    monkeypatch.setattr(DeviceModel, "misfit_gains", lambda _: None)
    on_meta, reads = model.to("meta").train(), []
    # Every statistic reads as rising from left to right, which gives usable ranges and weights.
    monkeypatch.setattr(readback, "_fetched", lambda flat: reads.append(1) or torch.linspace(1, 1.05, len(flat)))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)  # which knows no meta device
    monkeypatch.setattr("qemu_tidl.fixed.gradients._HALF", torch.empty((), device="meta"))  # a GPU takes the CPU's
    for _ in range(2):
        reads.clear()
        on_meta(data.to("meta")).sum().backward()
    assert len(reads) == 1
    assert all(parameter.grad.is_meta for parameter in on_meta.parameters())


@main_targets
def test_a_frozen_model_follows_buffers_that_change_in_place_or_are_swapped(target):
    (model, data), (other, _) = calibrated(Branches(), target), calibrated(Branches(), target)
    for each, share in (model, 0.2), (other, 0.6):
        qt.prune(each, share, data)
        qt.freeze(each.train())
    theirs, own, expected = other.state_dict(), model.state_dict(), outputs(copy.deepcopy(model), data)
    assert torch.equal(torch.func.functional_call(model, theirs, data), outputs(other, data))
    assert torch.equal(model(data), expected)
    for name, value in theirs.items():
        own[name].data.copy_(value)
    assert torch.equal(model(data), outputs(other, data))


@main_targets
@pytest.mark.parametrize(
    "change",
    [
        lambda m: m[0].weight[0, 0, 0, 0].fill_(-1.5),
        lambda m: m[1].weight.mul_(0.02),
        lambda m: m[1].weight[0].add_(1e-3),
    ],
)
def test_a_held_plan_neither_clamps_weights_nor_outlives_their_scale(change, target):
    in_float = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1, bias=False))
    in_float[1].weight.data[0] = 1e-4
    model, data = calibrated(in_float, target)
    qt.freeze(model, ranges=False)
    model.train()(data)
    with torch.no_grad():
        change(model)
    fresh = copy.deepcopy(model)(data)
    assert (model(data) - fresh).norm() < 0.1 * fresh.norm()


def test_a_weight_that_turns_nan_is_refused_before_it_spoils_a_buffer():
    model, frames = fit(twins("prepared")[1], 3), batch()[0]
    model.stem[0].weight.data[0, 0, 0, 0] = torch.nan
    with pytest.raises(qt.TidlError, match=r"'stem.0' has a NaN"):
        model(frames)
    assert all(buffer.isfinite().all() for buffer in model.buffers())


def test_changing_a_weight_before_the_backward_pass_is_an_error_as_in_float():
    model, data = calibrated(Branches(), Eve())
    qt.freeze(model)
    loss = model.train()(data).sum()
    with torch.no_grad():
        model.stem[0].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_live_layers_with_coarse_weights_get_a_plan_in_every_step(plans):
    model, frames = twins("prepared", Eve(4))[1].train(), batch()[0]
    plans.clear()
    for _ in range(5):
        model(frames)
    assert len(plans) == 5
