"""Accuracy does not collapse at odd scales, sizes or samples; and where it is low, the user is told why."""

import json
import random
import warnings
from math import log10

import numpy as np
import pytest
import torch
from torch import nn

import qemu_tidl as qt
from qemu_tidl.tuning import selection
from tests.networks import Builder, Function, Join
from tests.trainees import TARGETS, batch, fit, outputs, twins

EVERY_TARGET = TARGETS | {"type 1": qt.targets.C7x("tda4vm", scale_type=1)}


@pytest.fixture(params=TARGETS.values(), ids=TARGETS)
def target(request):
    return request.param


def decibels(actual, expected):
    return 20 * log10(float(expected.norm() / ((actual - expected).norm() + 1e-30)))


def calibrated(model, frames, target=None, **options):
    return qt.calibrate(qt.prepare(model.eval(), frames[:1], target=target), [frames], progress=False, **options)


def exported_decibels(model, prepared, frames, folder):
    """From the files, which must give what `eval()` does."""
    with warnings.catch_warnings(action="ignore"):
        qt.export(prepared, frames, folder)
    program, actual = qt.load(folder), outputs(prepared, frames)
    assert program.run(program.quantize(frames[-1])).outputs[0].real.ravel().tolist() == actual[-1].ravel().tolist()
    return decibels(actual, outputs(model, frames))


def conv(inputs=8, outputs=8, gain=1.0, **options):
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, **options)
    for parameter in layer.parameters():
        parameter.data *= gain
    return layer


def odd_network(seed):
    """A random network between two powers of ten, on a map of any size."""
    chance, builder = random.Random(seed), Builder(seed, drop_in=False)
    builder.height, builder.width = (chance.choice([7, 13, 23, 46, 61]) for _ in range(2))
    shape, blocks = (builder.channels, builder.height, builder.width), [builder.conv, builder.pool, builder.concat]
    blocks += [builder.scale, lambda: nn.Sequential(Join(builder.branch(), nn.Identity(), Function(torch.add)))]
    small, large = (10.0 ** chance.choice([-4, -2, 0, 0, 2, 4]) for _ in range(2))
    layers = [Function(lambda x: x / small), builder.conv(), *(chance.choice(blocks)() for _ in range(3))]
    layers += [nn.Conv2d(builder.channels, 4, 1), Function(lambda x: x * large)]
    layers += [nn.ReLU6() if large == 1 else nn.Identity(), nn.AdaptiveAvgPool2d(1)][: chance.randrange(3)]
    return nn.Sequential(*layers), chance.choice([torch.randn, torch.rand])(8, *shape) * small


@pytest.mark.parametrize("seed", range(25))
def test_random_networks_stay_within_25_db_of_float(seed, target, tmp_path):
    torch.manual_seed(seed)
    model, frames = odd_network(seed)
    prepared = calibrated(model, frames, target, **({"methods": ()} if seed % 2 else {}))
    assert exported_decibels(model, prepared, frames, tmp_path) > 25


CASES = {
    "ReLU6 before an add": lambda: (
        Join(nn.Sequential(conv(3, 3, 12), nn.ReLU6()), nn.Identity(), Function(torch.add)),
        8,
        1,
    ),
    "ReLU6 as the output": lambda: (nn.Sequential(conv(3, 8, 12), nn.ReLU6()), 8, 1),
    "a padded average": lambda: (nn.Sequential(conv(3), nn.ReLU(), nn.AvgPool2d(3, 1, 1)), 7, 1),
    "a large average": lambda: (nn.Sequential(conv(3), nn.ReLU(), nn.AdaptiveAvgPool2d(1)), 46, 1),
    "a large flat average": lambda: (nn.Sequential(conv(3), nn.ReLU(), Function(lambda x: x.mean((2, 3)))), 46, 1),
    "an average before an add": lambda: (Join(nn.AvgPool2d(3, 2), nn.AvgPool2d(3, 2), Function(torch.add)), 9, 1),
    "tiny outputs": lambda: (nn.Sequential(conv(3), nn.ReLU(), conv(gain=0.005)), 8, 1),
    "tiny inputs": lambda: (nn.Sequential(conv(3, bias=False, gain=100), nn.ReLU(), conv()), 8, 0.01),
    "tiny throughout": lambda: (
        nn.Sequential(conv(3, bias=False), nn.ReLU(), conv(bias=False), nn.MaxPool2d(2)),
        8,
        1e-4,
    ),
    "huge throughout": lambda: (nn.Sequential(conv(3), nn.ReLU(), conv()), 8, 1e5),
}


@pytest.mark.parametrize("name", EVERY_TARGET)
@pytest.mark.parametrize("case", CASES)
def test_layers_that_the_device_would_get_wrong_take_another_form(case, name, tmp_path):
    model, side, scale = CASES[case]()
    frames = torch.rand(16, 3, side, side) * scale
    prepared = calibrated(model, frames, EVERY_TARGET[name])
    assert exported_decibels(model, prepared, frames, tmp_path) > 30
    qt.freeze(prepared)
    assert torch.equal(prepared.train()(frames), outputs(prepared, frames))
    assert qt.analyze(prepared, [frames], progress=False).layers[-1].accumulated_db > 30


@pytest.mark.parametrize(
    "tail", [nn.Identity(), nn.LeakyReLU(), nn.Sequential(nn.Flatten(), Function(lambda x: x.relu() - 30))]
)
def test_a_lone_scale_keeps_a_large_bias(tail, target, tmp_path):
    model = nn.Sequential(conv(3), nn.ReLU(), nn.BatchNorm2d(8), tail)
    model[2].bias.data, frames = torch.linspace(-10, 10, 8), torch.rand(16, 3, 8, 8)
    prepared = calibrated(model, frames, target)
    assert exported_decibels(model, prepared, frames, tmp_path) > 30
    fresh = qt.prepare(model, frames, target=target)
    fresh.load_state_dict(prepared.state_dict())
    assert torch.equal(outputs(fresh, frames), outputs(prepared, frames))
    assert decibels(fresh.train()(frames).detach(), model.train()(frames).detach()) > 10


def test_drop_ins_take_those_forms_too(tmp_path):
    model = nn.Sequential(conv(3, gain=0.01), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    drop_ins = nn.Sequential(qt.nn.ConvReLU2d(3, 8, 3, padding=1), qt.nn.AdaptiveAvgPool2d(1))
    drop_ins.load_state_dict(model.state_dict())
    frames = torch.rand(8, 3, 46, 46) / 100
    assert exported_decibels(model, qt.calibrate(drop_ins, [frames]), frames, tmp_path) > 30


def test_a_unit_is_announced_and_in_the_manifest(tmp_path):
    model, frames = nn.Sequential(conv(3, bias=False)), torch.rand(8, 3, 8, 8) / 100
    with pytest.warns(qt.TidlWarning, match="TI's files hold them times 128"):
        qt.export(calibrated(model, frames), frames, tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    stored = np.fromfile(tmp_path / "output.bin", np.int8) * manifest["tensors"][-1]["scale"]
    assert decibels(torch.tensor(stored), outputs(model, frames)[0].flatten()) > 30
    pair = qt.load(tmp_path / "net.bin", tmp_path / "params.bin")
    assert pair.quantize(frames[0]).tobytes() == (tmp_path / "input.bin").read_bytes()


def uneven_network():
    """Its channels differ in size, so that it needs calibration's methods."""
    model = nn.Sequential(conv(3, 16), nn.ReLU(), conv(16, 16, groups=16), nn.ReLU(), nn.Conv2d(16, 4, 1))
    gains = torch.logspace(-1, 1, 16)
    model[0].weight.data *= gains.view(-1, 1, 1, 1)
    model[0].bias.data *= gains
    model[2].weight.data /= gains.view(-1, 1, 1, 1)
    return model


@pytest.mark.parametrize("takes_crops", [False, True])
def test_the_methods_run_on_frames_beyond_the_budget(takes_crops, monkeypatch):
    model, frames = uneven_network(), torch.randn(8, 3, 128, 160)
    model = model if takes_crops else nn.Sequential(model, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(4 * 32 * 40, 16))
    plain, whole = (
        decibels(outputs(calibrated(model, frames, **x), frames), outputs(model, frames)) for x in ({"methods": ()}, {})
    )
    monkeypatch.setattr(selection, "KEPT_VALUES", 2 * 16 * 128 * 160)
    assert decibels(outputs(calibrated(model, frames), frames), outputs(model, frames)) > whole - 2 > plain + 6


@pytest.mark.parametrize("sizes", [[(8, 8)] + [(16, 16)] * 31, [(16 + index, 16) for index in range(32)]])
def test_the_methods_run_on_frames_of_several_sizes(sizes):
    model, frames = uneven_network().eval(), torch.randn(32, 3, 16, 16)
    prepared = qt.calibrate(qt.prepare(model, frames), [torch.randn(1, 3, *size) for size in sizes])
    whole = decibels(outputs(calibrated(model, frames), frames), outputs(model, frames))
    assert decibels(outputs(prepared, frames), outputs(model, frames)) > whole - 2


def test_too_few_frames_for_the_methods_are_announced():
    with pytest.warns(qt.TidlWarning, match="got 2 frames"):
        calibrated(uneven_network(), torch.randn(2, 3, 8, 8))


@pytest.mark.parametrize(("span", "effect"), [((0, 1), "cuts off 6"), ((0, 4000), "leaves them")])
def test_an_input_range_that_does_not_fit_the_data_is_refused(span, effect, target):
    frames = torch.randn(8, 3, 8, 8) if span[1] == 1 else torch.rand(8, 3, 8, 8)
    for use in (lambda model: qt.calibrate(model, [frames])), lambda model: model.train()(frames):
        with pytest.raises(qt.TidlError, match=effect):
            use(qt.prepare(uneven_network(), frames, input_range=span, target=target))


@pytest.mark.parametrize("part", [(5, 0, 0, 0), 5], ids=["a value", "a frame"])
def test_a_stray_frame_does_not_spoil_calibration(part, target):
    model, frames = uneven_network(), torch.rand(32, 3, 8, 8)
    spoilt = frames.clone()
    spoilt[part] = 255
    with pytest.warns(qt.TidlWarning, match="left out 1 of 32 frames, such as number 5"):
        prepared = calibrated(model, spoilt, target)
    clean = calibrated(model, torch.cat([frames[:5], frames[6:]]), target)
    assert torch.equal(outputs(prepared, frames), outputs(clean, frames))


def test_several_strays_are_left_out_and_bright_frames_are_not():
    model, frames = uneven_network(), torch.rand(40, 3, 8, 8)
    clean, bright = calibrated(model, frames[4:]), 5 * frames[:4]
    with pytest.warns(qt.TidlWarning, match="left out 4 of 40"):
        prepared = calibrated(model, torch.cat([255 * frames[:4], frames[4:]]))
    assert torch.equal(outputs(prepared, frames), outputs(clean, frames))
    prepared, expected = calibrated(model, torch.cat([bright, frames[4:]])), outputs(model, bright)
    assert decibels(outputs(prepared, bright), expected) > decibels(outputs(clean, bright), expected) + 10


def input_peak(model):
    return float(next(x for name, x in model.named_buffers() if name.endswith("input.range")).abs().max())


@pytest.mark.parametrize("kind", ["prepared", "drop-in"])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_stray_batch_does_no_lasting_harm(kind, is_first, target):
    model, (frames, labels) = twins(kind, target, calibrated=not is_first)[1], batch(64)
    spoilt = frames.clone()
    spoilt[0, 0, 0, 0] = 2550
    model.train()(spoilt)
    assert is_first or input_peak(model) < 8
    assert (outputs(fit(model, 150), frames).argmax(1) == labels).float().mean() > 0.9
    assert input_peak(model) < 8


def test_an_input_s_range_follows_data_of_another_scale(target):
    model, frames = twins("prepared", target)[1].train(), batch(64)[0] * 100
    for _ in range(10):
        model(frames)
    assert input_peak(model) == pytest.approx(float(frames.abs().max()))


def test_export_says_how_far_the_device_is_and_which_layer_is_to_blame(target, tmp_path):
    model, frames = uneven_network(), torch.randn(8, 3, 8, 8) * 20
    prepared = calibrated(model, frames, target)
    with warnings.catch_warnings(action="error"):
        result = qt.export(prepared, frames, tmp_path)
    assert result.float_db == pytest.approx(decibels(outputs(prepared, frames), outputs(model, frames)), abs=0.01)
    prepared[2].stage.range.mul_(0.02)
    with pytest.warns(
        qt.TidlWarning, match=r"^2: it causes \d+% of the error by which output '4' is \d+% off"
    ) as caught:
        assert qt.export(prepared, frames, tmp_path).float_db < 18
    assert caught[0].filename == __file__
