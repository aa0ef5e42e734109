"""`analyze`, against errors planted in known layers and against sums worked out here."""

import json
import weakref
from math import log10

import numpy as np
import pytest
import torch
from torch import nn

import qemu_tidl as qt
from qemu_tidl.cli import main
from qemu_tidl.targets import Eve
from tests.networks import Function, random_network


def chain(depth=4):
    torch.manual_seed(0)
    convs = [nn.Conv2d(8, 8, 3, padding=1) for _ in range(depth)]
    for conv in convs:
        nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(*(layer for conv in convs for layer in (conv, nn.ReLU())))[:-1]


def calibrated(model, data, target=None, methods=()):
    return qt.calibrate(qt.prepare(model, data, target=target), [data], methods=methods, progress=False).eval()


def decibels(expected, actual):
    return 10 * log10(float(expected.square().sum() / (actual - expected).square().sum()))


@pytest.fixture
def data():
    return torch.randn(8, 8, 12, 12)


@pytest.mark.parametrize("methods", [(), ("equalization", "clipping", "rounding", "bias")], ids=["plain", "tuned"])
@torch.no_grad()
def test_the_accumulated_error_is_that_between_the_two_models(methods, data):
    float_model = chain()
    float_model[2].weight *= torch.logspace(-1, 1, 8).view(8, 1, 1, 1)  # something to equalize
    model = calibrated(float_model, data, methods=methods)
    analysis = qt.analyze(model, data.split(3))
    assert analysis["6"].accumulated_db == pytest.approx(decibels(float_model(data), model(data)), abs=0.1)
    assert analysis["6"].levels_used == len(model(data).unique())
    assert all(layer.own_db + 0.1 >= layer.accumulated_db > 20 for layer in analysis.layers)
    assert (analysis.frames, analysis.calibration_frames, analysis.outputs) == (8, 0, ("6",))


@pytest.mark.parametrize("planted", ["0", "2", "4", "6"])
@pytest.mark.parametrize(("factor", "cause"), [(0.25, "clipping"), (16, "rounding")])
def test_a_spoilt_range_ranks_first_with_its_cause(planted, factor, cause, data):
    model = calibrated(chain(), data)
    before = qt.analyze(model, [data])
    model.get_submodule(planted).stage.range.mul_(factor)
    analysis = qt.analyze(model, [data])
    worst = analysis.ranking[0]
    assert (worst.name, worst.cause, worst.clipped > 0.01) == (planted, cause, cause == "clipping")
    assert worst.cost > 0.8
    assert sum(layer.cost for layer in analysis.layers) == pytest.approx(1)
    if planted == "2":  # later layers inherit the error, and add no more of their own
        assert analysis["6"].accumulated_db < before["6"].accumulated_db - 10
        assert analysis["6"].own_db > 30


def test_few_weight_bits_show_as_the_parameters_error(data):
    assert qt.analyze(chain(), [data], target=Eve(4), methods=())["2"].parameters > 0.9
    assert qt.analyze(chain(), [data], target=Eve(12), methods=())["2"].rounding > 0.9


def test_a_large_error_that_the_outputs_do_not_see_costs_nothing(data):
    model = chain(3)
    model[0].weight.data[0] *= 0.0
    model[0].bias.data[0] = 30
    model[2].weight.data[:, 0] = 0
    prepared = calibrated(model, data)
    prepared.get_submodule("0").stage.range.copy_(torch.tensor([0.0, 7.0]))
    analysis = qt.analyze(prepared, [data])
    assert min(analysis.layers, key=lambda layer: layer.own_db).name == "0"
    assert analysis["0"].cost < 0.5 < 0.99 < analysis["0"].clipping


def test_a_regression_head_that_clips_rare_large_targets(data):
    """Boxes that shrink when they are large: clipping and rounding must show apart."""
    model = calibrated(nn.Sequential(nn.Conv2d(8, 4, 1)), data)
    model.get_submodule("0").stage.range.mul_(0.6)
    head = qt.analyze(model, [data])["0"]
    assert 0 < head.clipped < 0.05
    assert head.cause == "clipping"
    assert head.clipping + head.rounding + head.parameters == pytest.approx(1)


def test_sparsity_macs_and_kernel_type(data):
    """For a network that is slower than its share of zero weights promised."""
    model = chain(2)
    model[0].weight.data[:, :6] = 0
    analysis = qt.analyze(model, [data], methods=())
    assert analysis["0"].sparsity == pytest.approx(0.75, abs=0.01)
    assert analysis["2"].sparsity < 0.05
    assert (analysis["0"].macs, analysis.macs) == (8 * 8 * 9 * 144, 2 * 8 * 8 * 9 * 144)
    assert analysis["0"].stored["kernel"] == "sparse"


@torch.no_grad()
def test_an_argmax_reports_its_agreement(data):
    float_model = nn.Sequential(nn.Conv2d(8, 5, 1), Function(lambda x: x.argmax(1)))
    model = calibrated(float_model, data, Eve(4))
    last = qt.analyze(model, [data]).layers[-1]
    assert last.agreement == pytest.approx(float((model(data) == float_model(data)).double().mean()))
    assert last.agreement < 1


@pytest.mark.parametrize("seed", range(10))
def test_every_kind_of_layer_and_any_batching(seed):
    model, data = random_network(seed, Eve(), drop_in=seed % 2, calibrate=False)
    qt.calibrate(model, [data], methods=(), progress=False)
    whole, parts = (qt.analyze(model, batches) for batches in ([data], iter(data.split(1))))
    json.dumps(whole.to_dict(), allow_nan=False)
    for one, other in zip(whole.layers, parts.layers, strict=True):
        assert one.levels_used == other.levels_used
        assert one.cost == pytest.approx(other.cost, abs=0.01)
        assert one.own_db is None or one.own_db > 15


@pytest.mark.parametrize("kind", ["float", "prepared", "calibrated"])
def test_the_model_is_left_as_it_was(kind, data):
    model = {"float": lambda m, _: m, "prepared": qt.prepare, "calibrated": calibrated}[kind](chain(2), data).train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with torch.inference_mode():
        analysis = qt.analyze(model, [(data, torch.zeros(8))], methods=())
    assert analysis.calibration_frames == (0 if kind == "calibrated" else 8)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_batches_are_read_once_and_let_go():
    seen, most = [], 0

    def batches():
        nonlocal most
        for _ in range(20):
            batch = np.random.default_rng(0).random((32, 8, 2, 2), np.float32)
            seen.append(weakref.ref(batch))
            most = max(most, sum(ref() is not None for ref in seen))
            yield batch

    analysis = qt.analyze(chain(1), batches(), methods=())
    assert (analysis.frames, analysis.calibration_frames) == (640, 128)
    assert most <= 5


@torch.no_grad()
def test_several_inputs_and_outputs_with_a_part_on_the_host(data):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.boxes, self.scores = nn.Tanh(), nn.Conv2d(8, 4, 1), nn.Conv2d(8, 4, 1)

        def forward(self, a, b):
            return self.boxes(self.before(a)), self.scores(b)

    model = Heads()
    model.boxes.weight *= 100
    analysis = qt.analyze(model, [(data, data.flip(0), torch.zeros(8))], host=["before"], methods=())
    assert analysis.outputs == ("boxes", "scores")
    assert all(analysis[name].accumulated_db > 30 and analysis[name].cost > 0.1 for name in analysis.outputs)


def test_bad_samples_and_models_are_refused(data):
    for message, model, batches in [
        ("no sample frames", chain(1), []),
        ("differ in size", calibrated(chain(1), data), [data, data[..., :5]]),
        ("NaN", calibrated(chain(1), data), [data / 0]),
        ("cannot run this model", nn.Sequential(nn.Conv2d(8, 8, 3, stride=3)), [data]),
    ]:
        with pytest.raises(qt.TidlError, match=message):
            qt.analyze(model, batches)


def test_sixteen_bits_are_suggested_where_they_exist_and_help(data):
    model = chain()
    model[2].bias.data[0] = 100  # a wide range, which rounds the other channels coarsely
    model[4].weight.data[:, 0] = 0
    assert not qt.analyze(model, [data], methods=()).suggest_16bit
    before = qt.analyze(model, [data], target=qt.targets.C7x(), methods=())
    names = tuple(layer.name for layer in before.suggest_16bit)
    assert names[0] == "2"
    after = qt.analyze(model, [data], target=qt.targets.C7x(layers_16bit=names), methods=())
    assert after["6"].accumulated_db > before["6"].accumulated_db + 6
    assert "2" not in [layer.name for layer in after.suggest_16bit]


def test_no_layer_is_suggested_that_cannot_have_16_bits(data):
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1), nn.ConvTranspose2d(8, 8, 2, 2))
    for soc, names in (("am68a", {"0", "1", "2"}), ("am62a", {"0"})):  # a deconvolution has its input's width
        analysis = qt.analyze(model, [data], target=qt.targets.C7x(soc), methods=())
        assert {layer.name for layer in analysis.suggest_16bit} == names


def test_the_command(data, tmp_path, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["analyze", "tests.test_analyze:chain", "--input-shape", "8x12x12", *map(str, arguments)])
        return exit.value.code, capsys.readouterr()

    np.save(tmp_path / "frames.npy", data.numpy())
    model = calibrated(chain(), data)
    model.get_submodule("4").stage.range.mul_(0.25)
    torch.save(model.state_dict(), tmp_path / "tuned.pt")
    status, printed = run("--data", tmp_path / "frames.npy", "--checkpoint", tmp_path / "tuned.pt", "--json")
    assert (status, json.loads(printed.out)) == (0, json.loads(json.dumps(qt.analyze(model, [data]).to_dict())))
    status, printed = run("--data", tmp_path, "--all", "--html", tmp_path / "analysis.html")
    assert status == 0
    assert "calibrating a copy on the first 8" in printed.out
    assert "Signal to noise" in (tmp_path / "analysis.html").read_text("utf-8")
    status, printed = run()
    assert status == 2
    assert "--data" in printed.err
