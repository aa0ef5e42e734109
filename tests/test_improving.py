"""Calibration's rounding, `distill`, `choose_16bit`, and training that keeps what they reached."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qemu_tidl as qt
from benchmarks.models import conv_bn_relu
from qemu_tidl.targets import C7x, Eve
from qemu_tidl.tuning import refinement
from tests.test_calibration import pictures
from tests.test_near_float import decibels
from tests.test_state import command
from tests.trainees import TARGETS, outputs, same_state

WITH_FEW_BITS = TARGETS | {"4 bits": Eve(4), "5 bits": Eve(5)}


@pytest.fixture(params=WITH_FEW_BITS.values(), ids=WITH_FEW_BITS)
def target(request):
    return request.param


def separable():
    """With heavy tails in its weights, as trained networks have."""
    torch.manual_seed(0)
    layers = [conv_bn_relu(3, 16), conv_bn_relu(16, 16, stride=2, groups=16), conv_bn_relu(16, 48, 1)]
    model = nn.Sequential(*layers, conv_bn_relu(48, 48, stride=2), nn.Conv2d(48, 8, 1))
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data *= (0.7 * torch.randn_like(module.weight)).exp()
    torch.optim.swa_utils.update_bn([pictures(512)], model)
    return model.eval()


def calibrated(model, frames, target, **options):
    return qt.calibrate(qt.prepare(model, frames, target=target), [frames], progress=False, **options)


def closeness(prepared, model):
    unseen = F.interpolate(
        torch.rand(64, 3, 4, 4, generator=torch.Generator().manual_seed(1)), size=16, mode="bilinear"
    )
    return decibels(outputs(prepared, unseen), outputs(model, unseen))


def test_rounding_wins_a_bit_at_four():
    model, frames = separable(), pictures(128)
    without = calibrated(model, frames, Eve(4), methods=("equalization", "clipping", "bias"))
    assert closeness(calibrated(model, frames, Eve(4)), model) > closeness(without, model) + 6


def test_frames_that_catch_up_give_what_they_would_have_from_the_start(monkeypatch):
    model, frames = separable(), pictures(128)
    whole = closeness(calibrated(model, frames, Eve(4)), model)
    monkeypatch.setattr(refinement, "KEPT_VALUES", 16 * 16 * 16 * 24)
    assert closeness(calibrated(model, frames, Eve(4)), model) == pytest.approx(whole, abs=1.5)


def test_the_first_training_pass_starts_from_what_calibration_reached(target):
    model = separable()
    prepared, frames = calibrated(model, pictures(128), target), pictures(16)
    for module in prepared.modules():
        module.momentum = 0.0
    before = outputs(prepared, frames)
    qt.freeze(prepared, batch_norm=False)
    prepared.train()(frames)
    assert decibels(outputs(prepared, frames), before) > 45


@pytest.mark.parametrize("frozen", [False, True])
def test_fine_tuning_does_no_more_harm_than_it_does_in_float(frozen, target):
    model = separable()
    prepared, twin = calibrated(model, pictures(128), target), copy.deepcopy(model)
    before, batches = closeness(prepared, model), pictures(40 * 32).split(32)
    if frozen:
        qt.freeze(prepared)
    for each in prepared.train(), twin.train(not frozen):
        optimizer = torch.optim.AdamW(each.parameters(), 1e-5)
        for frames in batches:
            optimizer.zero_grad()
            F.mse_loss(each(frames), outputs(model, frames)).backward()
            optimizer.step()
    allowed = -10 * np.log10(10 ** (-before / 10) + 10 ** (-closeness(twin, model) / 10))
    assert closeness(prepared, model) > allowed - 3


def test_coarse_weights_keep_their_rounding_until_the_user_asks_for_new_statistics():
    model, frames = separable(), pictures(16)
    stored = calibrated(model, pictures(128), Eve(4)).state_dict()
    asks = [
        lambda prepared: None,
        lambda prepared: qt.freeze(prepared, batch_norm=False),
        lambda prepared: prepared[0][1].reset_running_stats(),
    ]
    for ask in asks:
        prepared = qt.prepare(model, frames, target=Eve(4))
        prepared.load_state_dict(stored)
        ask(prepared)
        before = prepared[0][1].running_var.clone()
        prepared.train()(frames)
        assert torch.equal(prepared[0][1].running_var, before) == (ask is asks[0])


def test_a_channel_that_dies_in_training_does_not_take_the_levels_of_the_others():
    model, frames = separable(), pictures(32)
    prepared = qt.prepare(model, frames, target=Eve(6))
    for each in prepared, model:
        each[0][1].bias.data[0] = -100
    for _ in range(60):
        got, expected = prepared.train()(frames), model.train()(frames)
    assert prepared[1][1].running_var[0] == 0 and decibels(got.detach(), expected.detach()) > 8


def test_pruning_leaves_no_channel_constant():
    prepared = qt.prepare(separable(), pictures(1))
    prepared[0][1].weight.data[:4] *= 1e-3
    qt.prune(prepared, 0.9, pictures(1))
    weight = prepared.state_dict()["0.0.weight"]
    assert weight.flatten(1).any(1).all() and int((weight == 0).sum()) == round(0.9 * weight.numel())


def test_distill_improves_a_model_that_had_few_frames_and_changes_no_parameter(tmp_path):
    model = separable()
    prepared = calibrated(model, pictures(8), Eve(4))
    before, result = closeness(prepared, model), qt.distill(prepared, pictures(64).split(16), views=256)
    assert (result.held_out, result.fitted_on) == (8, 56) and result.after_db > result.before_db
    assert closeness(prepared, model) > before + 1
    assert all(torch.equal(x, prepared.state_dict()[key]) for key, x in model.state_dict().items())
    assert qt.export(prepared, pictures(1), tmp_path).values_checked


def test_distill_never_returns_a_worse_model(target, monkeypatch):
    prepared = calibrated(separable(), pictures(64), target)
    before = copy.deepcopy(prepared.state_dict())
    monkeypatch.setattr(
        "qemu_tidl.tuning.refinement._bias_shift", lambda bound, *_: torch.ones(len(bound.formula.weight))
    )
    result = qt.distill(prepared, [pictures(32)], views=32)
    assert result.after_db == result.before_db and same_state(prepared.state_dict(), before)


def test_distill_says_what_it_needs():
    with pytest.raises(qt.TidlError, match=r"qt\.calibrate"):
        qt.distill(qt.prepare(separable(), pictures(1)), [pictures(16)])
    with pytest.raises(qt.TidlError, match="got 4 frames"):
        qt.distill(calibrated(separable(), pictures(8), Eve()), [pictures(4)])


def with_a_delicate_layer():
    """The output is a small difference between the large channels of layer 2, which is cheap."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 32, 5), nn.ReLU(), nn.Conv2d(32, 2, 1), nn.Conv2d(2, 1, 1))
    model[2].weight.data[1] = model[2].weight.data[0] + 0.002 * torch.randn(32, 1, 1)
    model[2].bias.data.zero_()
    model[3].weight.data, model[3].bias.data = torch.tensor([20.0, -20.0]).view(1, 2, 1, 1), torch.zeros(1)
    return model.eval()


@pytest.mark.parametrize("soc", ["am68a", "tda4vm"])
def test_16_bits_go_where_they_pay_within_the_budget(soc):
    model, frames = with_a_delicate_layer(), pictures(64)
    mixed = qt.choose_16bit(model, [frames], 0.1, target=C7x(soc))
    assert "2" in mixed.target.layers_16bit and "0" not in mixed.target.layers_16bit and 0 < mixed.macs <= 0.1
    wide, narrow = (closeness(calibrated(model, frames, each), model) for each in (mixed.target, C7x(soc)))
    assert mixed.after_db > mixed.before_db and wide > narrow + 6
    assert qt.choose_16bit(model, [frames], 0, target=C7x(soc)).target == C7x(soc)
    with pytest.raises(qt.TidlError, match="one width for all layers"):
        qt.choose_16bit(model, [frames], 0.1, target=Eve())


def test_export_offers_both(tmp_path, capsys):
    np.save(tmp_path / "frames.npy", pictures(32))
    arguments = "--input-shape", "3x16x16", "--data", tmp_path / "frames.npy", "--out", tmp_path / "out"
    options = "--target", "am68a", "--budget-16bit", "0.1", "--distill"
    assert command("export", f"{__name__}:with_a_delicate_layer", *arguments, *options) == 0
    assert "run at 16 bits" in (printed := capsys.readouterr().out) and "Distilled" in printed
    assert "2" in qt.load(tmp_path / "out").network.target.layers_16bit
