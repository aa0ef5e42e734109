import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qemu_tidl as qt
from qemu_tidl.nn.recording import record
from qemu_tidl.targets import C7x, Eve
from qemu_tidl.targets.eve import record as bounds
from qemu_tidl.targets.eve.arithmetic import q_of
from qemu_tidl.tuning.calibrate import METHODS
from tests.networks import random_network
from tests.test_exactness import assert_all_agree


def pictures(count):
    """Smooth, as photographs are."""
    return F.interpolate(torch.rand(count, 3, 4, 4), size=16, mode="bilinear")


def uneven_model():
    """Channels of very different size, as in a trained depthwise network."""
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, groups=16), nn.BatchNorm2d(16, momentum=1.0), nn.ReLU()),
        nn.Conv2d(16, 8, 3),
    )
    model[1].weight.data = torch.logspace(-1, 1, 16)
    model[1].bias.data = model[1].weight.data.clone()
    model(pictures(32))
    return model.eval()


@torch.no_grad()
def decibels(model, target, methods):
    torch.manual_seed(1)
    samples, unseen = pictures(64), pictures(32)
    prepared = qt.calibrate(qt.prepare(model, samples, target=target), samples.split(16), methods=methods)
    return float(20 * torch.log10(model(unseen).norm() / (prepared(unseen) - model(unseen)).norm()))


@pytest.mark.parametrize(("method", "gain"), [("equalization", 10), ("rounding", 1), ("bias", 3)])
def test_each_method_pays(method, gain):
    model = uneven_model()
    assert decibels(model, Eve(), [method]) > decibels(model, Eve(), ()) + gain


def test_the_default_halves_the_error_of_ti_s_rules_and_more_bits_help():
    model = uneven_model()
    by_bits = [decibels(model, Eve(bits), METHODS) for bits in (4, 6, 8, 12)]
    assert by_bits == sorted(by_bits)
    assert by_bits[2] > decibels(model, Eve(quantizer="ti"), ()) + 6


def test_clipping_cuts_an_outlier_inside_but_never_an_output():
    data = torch.randn(64, 2, 64, 64)
    data[[0, -1], :, 0, 0] = 12
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1))
    plain, clipped = (qt.calibrate(qt.prepare(model, data), [data], methods=m) for m in ((), ["clipping"]))
    inner, last = (
        clipped.get_submodule(name).stage.range.abs().max() / plain.get_submodule(name).stage.range.abs().max()
        for name in "01"
    )
    assert inner < 0.95
    assert last >= 1


def test_calibrating_again_starts_afresh():
    data = pictures(16)
    model = qt.calibrate(qt.prepare(uneven_model(), data), [data])
    first = copy.deepcopy(model.state_dict())
    qt.calibrate(qt.calibrate(model, [3 * data]), [data])
    assert all(torch.equal(value, first[key]) for key, value in model.state_dict().items())


@pytest.mark.parametrize(
    "batches",
    [
        lambda data: data,
        lambda data: [(batch, torch.zeros(4)) for batch in data.split(4)],
        lambda data: ([batch.numpy(), "labels"] for batch in data.split(4)),
        lambda data: torch.utils.data.DataLoader(torch.utils.data.TensorDataset(data, torch.zeros(8)), 4),
    ],
)
def test_batches_come_in_many_forms(batches):
    data = pictures(8)
    layer = qt.calibrate(qt.nn.Conv2d(3, 2, 1), batches(data), methods=())
    assert layer.input.range.tolist() == [data.min(), data.max()]


def test_frames_may_differ_in_size_and_never_end():
    def endless():
        while True:
            yield from (torch.rand(4, 3, 8, 8), torch.rand(4, 3, 12, 6) * 2)

    assert qt.calibrate(qt.nn.Conv2d(3, 2, 3), endless(), max_frames=20).input.range[1] > 1.9


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no sample frames"),
        ([{"image": torch.ones(1, 3, 4, 4)}], "A batch is a dict"),
        ([torch.ones(3, 4, 4)], "needs a batch of N x C x H x W"),
        ([torch.ones(1, 3, 4, 4), torch.full((1, 3, 4, 4), torch.nan)], "NaN or infinite"),
    ],
)
def test_bad_samples_leave_the_earlier_calibration(batches, message):
    data = pictures(4)
    layer = qt.calibrate(qt.nn.Conv2d(3, 2, 1), [data]).eval()
    before = layer(data)
    with pytest.raises(qt.TidlError, match=message):
        qt.calibrate(layer, batches)
    assert torch.equal(layer(data), before)


def test_a_float_model_is_told_to_be_prepared():
    with pytest.raises(qt.TidlError, match=r"qt\.prepare"):
        qt.calibrate(nn.Conv2d(3, 2, 1), [pictures(1)])


def test_a_dead_batch_norm_channel_costs_the_others_nothing():
    model = nn.Sequential(nn.Conv2d(3, 3, 3, groups=3, bias=False), nn.BatchNorm2d(3)).eval()
    model[1].running_var[0] = 0
    data = pictures(8) * torch.tensor([0, 1, 1]).view(3, 1, 1)
    prepared = qt.calibrate(qt.prepare(model, data), [data], methods=())
    assert (prepared(data) - model(data)).norm() < 0.02 * model(data).norm()


@pytest.mark.parametrize("drop_in", [False, True], ids=["prepared", "drop-in"])
@pytest.mark.parametrize("seed", range(400, 412))
def test_tuned_networks_are_exact_and_stay_within_ti_s_values(seed, drop_in, tmp_path):
    model, data = random_network(seed, Eve(4 + seed % 9), drop_in=drop_in, calibrate=False)
    assert_all_agree(qt.calibrate(model, [data]), data[:1], tmp_path)
    network = record(model, [data]).exact().network
    for (layer, formula), stored in zip(network, network.records, strict=True):
        assert q_of(formula.output) <= bounds.MAX_Q
        assert formula.multiplier <= bounds.MAX_MULTIPLIER
        if stored.weight and stored.bias:
            assert q_of(network.formats[layer.inputs[0]]) * stored.weight.q // stored.bias.q <= bounds.MAX_BIAS_FACTOR
        if stored.weight:  # every known way of rounding Q agrees on a whole divisor
            assert max(map(abs, stored.range)) % formula.output.high == 0


@pytest.mark.parametrize("target", [Eve(), C7x(soc="am68a"), C7x(soc="tda4vm")], ids=["eve", "am68a", "tda4vm"])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.Identity])
def test_the_default_is_never_much_worse_than_plain_ranges(activation, target):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, momentum=1.0), activation(), nn.Conv2d(8, 4, 3))
    model(pictures(32))
    assert decibels(model.eval(), target, METHODS) > decibels(model, target, ()) - 1


def test_a_faint_tensor_is_lifted_with_or_without_equalization():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.Conv2d(8, 4, 3)).eval()
    model[0].weight.data /= 50
    model[1].weight.data *= 200
    assert decibels(model, Eve(), ["equalization"]) > decibels(model, Eve(), ()) > 33
