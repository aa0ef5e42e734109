"""The prepared model is the user's model: at any size, in either mode, after an edit, and with hooks."""

import copy
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qemu_tidl as qt
from tests.networks import Function
from tests.test_exactness import assert_all_agree
from tests.test_prepare import Model, conv, relative_error
from tests.trainees import TARGETS, Residual, batch, fit, outputs, twins


@pytest.fixture(params=TARGETS.values(), ids=TARGETS)
def target(request):
    return request.param


@pytest.fixture
def data():
    return torch.randn(32, 3, 16, 16)


def calibrated(model, data, **options):
    return qt.calibrate(qt.prepare(model, data[:2], **options), [data], progress=False)


def assert_close(actual, expected, tolerance=0.06):
    assert actual.shape == expected.shape
    assert relative_error(actual.detach(), expected.detach()) < tolerance


class Anchors(nn.Module):
    """It keeps a grid for the last shape that it saw, as YOLOv8's head does."""

    shape = None

    def forward(self, x):
        if self.shape != x.shape:
            self.grid, self.shape = torch.arange(x.shape[3]).float(), x.shape
        return x.sigmoid() + self.grid


SIZED = {
    "adaptive pool": lambda m, x: m.conv(F.adaptive_avg_pool2d(x.relu(), 8)),
    "whole crop": lambda m, x: x[:, :, :16, :16],
    "half crop": lambda m, x: x[..., : x.shape[3] // 2],
    "border crop": lambda m, x: x[:, :, 1:-1, 2:],
    "branch": lambda m, x: F.max_pool2d(x, 2) if x.shape[2] > 16 else x,
    "window": lambda m, x: F.avg_pool2d(x + 1, x.shape[2:]),
    "fixed resize": lambda m, x: F.interpolate(x, size=(32, 32)),
    "resize back": lambda m, x: F.interpolate(F.max_pool2d(x, 2), size=x.shape[2:]),
    "factor": lambda m, x: x * (16 / x.shape[2]),
}


@pytest.mark.parametrize("body", SIZED.values(), ids=SIZED)
def test_another_input_size_means_what_it_does_in_float(body, data, target, tmp_path):
    model, larger = Model(body, conv=conv(1)).eval(), torch.randn(32, 3, 32, 32)
    prepared = qt.calibrate(qt.prepare(model, data, target=target), [larger], methods=(), progress=False)
    assert_close(prepared(larger), model(larger))
    qt.export(prepared, larger, tmp_path)
    program = qt.load(tmp_path)
    assert (
        program.run(program.quantize(larger[0])).outputs[0].real.ravel().tolist()
        == prepared(larger)[0].ravel().tolist()
    )


def test_a_cached_grid_follows_the_size_and_the_batch(data):
    model = Model(lambda m, x: m.head(x), head=Anchors()).eval()
    prepared = calibrated(model, data, cut_after=["stem"])
    for frames in data, torch.randn(3, 3, 32, 32), data[:1]:
        assert (prepared(frames) - model(frames)).abs().max() < 0.1


@pytest.mark.parametrize(
    "body", [lambda m, x: x.reshape(len(x), -1, 4), lambda m, x: x.sigmoid() if x.shape[0] == 1 else x.tanh()]
)
def test_the_batch_s_size_is_never_baked_in(body, data):
    model = Model(body).eval()
    prepared = calibrated(model, data, cut_after=["stem"])
    for count in 1, 5:
        assert_close(prepared(data[:count]), model(data[:count]))


def test_a_layer_that_only_another_size_runs_asks_for_calibration(data):
    model = Model(
        lambda m, x: m.large(x.relu()) if x.shape[2] > 16 else m.small(x.relu()), small=conv(1), large=conv(1)
    )
    prepared, larger = calibrated(model.eval(), data), torch.randn(16, 3, 32, 32)
    with pytest.raises(qt.TidlError, match=r"'large'.*qt\.calibrate"):
        prepared(larger)
    assert_close(prepared(data), model(data))
    assert_close(qt.calibrate(prepared, [larger])(larger), model(larger))


EDITS = {
    "a new head": lambda m: setattr(m, "fc", nn.Linear(8, 3)),
    "set_submodule": lambda m: m.set_submodule("branch.2", nn.Conv2d(8, 8, 3, padding=1)),
    "no activation": lambda m: m.stem.__setitem__(2, nn.Identity()),
    "one more layer": lambda m: m.up.append(nn.Conv2d(8, 8, 1)),
    "a stride": lambda m: setattr(m.stem[0], "stride", (1, 1)),
}


@pytest.mark.filterwarnings("ignore::qemu_tidl.TidlWarning")
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_takes_effect(edit, target, tmp_path):
    original, model = twins("prepared", target, calibrated=False)
    frames = batch(64)[0]
    outputs(qt.calibrate(model, [frames], progress=False), frames)
    for each in original, model:
        torch.manual_seed(1)
        edit(each)
    assert_close(outputs(qt.calibrate(model, [frames], progress=False), frames), outputs(original, frames), 0.1)
    assert qt.export(model, frames, tmp_path).values_checked
    fresh = qt.prepare(original, frames, target=target)
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(outputs(fresh, frames), outputs(model, frames))


def test_a_new_head_trains_without_the_old_one_s_calibration():
    model, (frames, labels) = twins("prepared", calibrated=False)[1], batch(64)
    qt.calibrate(model, [frames], progress=False).fc = nn.Linear(8, 4)
    with (
        pytest.warns(qt.TidlWarning, match="calibration is dropped"),
        pytest.raises(qt.TidlError, match="no range yet"),
    ):
        outputs(model, frames)
    assert (outputs(fit(model, 60), frames).argmax(1) == labels).float().mean() > 0.9


@pytest.mark.parametrize(
    ("body", "change"),
    [
        (lambda m, x: x * m.factor, lambda m: setattr(m, "factor", -1.0)),
        (lambda m, x: x * m.config.factor, lambda m: setattr(m.config, "factor", -1.0)),
        (lambda m, x: x * m.config.head["factor"], lambda m: m.config.head.update(factor=-1.0)),
        (lambda m, x: x * (m.plain * 2), lambda m: m.plain.neg_()),
        (lambda m, x: x * m.factors[0], lambda m: m.factors.reverse()),
        (lambda m, x: m.same(x), lambda m: setattr(m.same, "forward", torch.neg)),
        (lambda m, x: x * m.gain.item(), lambda m: m.gain.data.neg_()),
        (lambda m, x: x if m.gain > 0 else -x, lambda m: m.gain.data.neg_()),
    ],
)
def test_a_setting_that_the_code_reads_takes_effect(body, change, data):
    settings = {
        "factor": 1.0,
        "config": SimpleNamespace(factor=1.0, head={"factor": 1.0}),
        "factors": [1.0, -1.0],
        "same": nn.Identity(),
    }
    model = Model(body, gain=nn.Parameter(torch.ones(())), plain=torch.ones(1), **settings).eval()
    prepared = calibrated(model, data)
    before = prepared(data)
    change(prepared)
    assert_close(prepared(data), -before)


def test_a_setting_that_the_code_does_not_read_costs_no_trace(data, monkeypatch):
    prepared = calibrated(Model(lambda m, x: x), data)
    qt.freeze(prepared)
    expected = outputs(prepared, data), prepared.train()(data)
    monkeypatch.setattr("qemu_tidl.frontends.from_torch.repertoire.trace", None)
    prepared.epoch = 3
    assert torch.equal(outputs(prepared, data[:5]), expected[0][:5])
    assert_close(prepared.train()(data), expected[1])


class DropPath(nn.Module):
    def forward(self, x):
        return x * x.new_empty((x.shape[0], 1, 1, 1)).bernoulli_(0.5).div_(0.5) if self.training else x


class Coin(nn.Module):
    def forward(self, x):
        return -x if self.training and random.random() < 0.5 else x


def with_side_head(m, x):
    x = x.relu()
    return torch.cat([m.conv(x), m.other(x)]) if m.training else m.conv(x)


MODED = {
    "softmax in eval": lambda m, x: x.mean((2, 3)) if m.training else x.mean((2, 3)).softmax(1),
    "merged relu in eval": lambda m, x: m.conv(x) if m.training else m.conv(x).relu(),
    "idle dropout": lambda m, x: m.conv(F.dropout(x, training=False)),
    "side head": with_side_head,
    "stochastic depth": lambda m, x: m.other(x + m.path(m.conv(x.relu()))),
    "noise on one reader": lambda m, x: m.conv(x + torch.randn_like(x) if m.training else x) + x,
    "python's random": lambda m, x: m.conv(m.coin(x)),
    "other dropouts": lambda m, x: m.conv(F.feature_alpha_dropout(x, 0.2, m.training)),
}


@pytest.mark.parametrize("body", MODED.values(), ids=MODED)
def test_train_computes_what_the_float_model_s_does(body, data, target, tmp_path):
    model = Model(body, conv=conv(1), other=conv(1), path=DropPath(), coin=Coin())
    prepared = (
        calibrated(model, data, target=target) if body is not MODED["softmax in eval"] else calibrated(model, data)
    )
    qt.freeze(prepared)
    for seed in range(3):
        results = []
        for each in prepared, model:
            torch.manual_seed(seed), random.seed(seed)
            results.append(each.train()(data))
            results[-1].square().sum().backward()
        assert_close(*results, 0.08)
    for (name, ours), theirs in zip(prepared.named_parameters(), model.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
    assert_close(prepared.stem.weight.grad, model.stem.weight.grad, 0.15)
    assert qt.export(prepared, data, tmp_path).values_checked


def test_the_input_may_be_augmented_in_training(data):
    model = nn.Sequential(Coin(), nn.Conv2d(3, 4, 1))
    prepared = calibrated(model, data)
    for seed in range(4):
        expected, actual = (random.seed(seed) or each(data) for each in (model, prepared))
        assert_close(actual, expected)


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.conv(x.flip(2)[..., 1:] if m.training else x),
        lambda m, x: m.conv(m.path(x).relu()),
    ],
)
def test_training_that_the_device_s_layers_cannot_follow_is_refused_by_line(body, data):
    prepared = calibrated(Model(body, conv=conv(1), path=DropPath()), data)
    with pytest.raises(qt.TidlError, match=r"train\(\) differs from eval\(\) here, at test_same_model.py:\d+"):
        prepared.train()(data)
    prepared.training = prepared.path.training = False
    assert prepared(data).requires_grad


@pytest.mark.parametrize("fill", [torch.zeros, torch.ones, torch.randn])
def test_the_self_check_does_not_depend_on_the_example(fill):
    model = nn.Sequential(Function(lambda x: x * 2 if isinstance(x, torch.Tensor) else x), nn.Conv2d(3, 4, 1))
    with pytest.raises(qt.TidlError, match="computes something else"):
        qt.prepare(model, fill(2, 3, 8, 8))
    assert qt.prepare(model, fill(2, 3, 8, 8), host=["0"]).argument_count == 1


@pytest.mark.parametrize("body", [lambda m, x: x if x.max().item() > 0 else -x, lambda m, x: x * len(x[x > 0])])
def test_a_number_taken_from_the_frame_is_never_baked_in(body, data):
    with pytest.raises(qt.TidlError, match="depends on a tensor's values"):
        qt.prepare(Model(body), data)


def hooked(model, when=None):
    """What each call of each module got and gave."""
    calls = []
    for name, module in model.named_modules():
        if name in (when or dict(Residual().named_modules())):
            module.register_forward_hook(
                lambda _, args, output, name=name: calls.append((name, args[0] + 0, output + 0))
            )
    return calls


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("early", [False, True])
def test_hooks_fire_as_in_float(training, early, target):
    original, frames = twins("prepared", target, calibrated=False)[0], batch(64)[0]
    source = copy.deepcopy(original)
    calls = hooked(source) if early else None
    model = qt.calibrate(qt.prepare(source, frames, target=target), [frames], progress=False)
    before, expected, calls = outputs(model, frames), hooked(original), calls if early else hooked(model)
    assert torch.equal(outputs(model, frames), before)
    calls.clear()
    for each in original, model:
        each.train(training)(frames)
    assert [name for name, *_ in calls] == [name for name, *_ in expected]
    for ours, theirs in zip(calls, expected, strict=True):
        assert type(ours[2]) is torch.Tensor
        assert_close(ours[1], theirs[1], 0.15), assert_close(ours[2], theirs[2], 0.15)
    calls[3][2].square().sum().backward()
    assert model.norm.weight.grad.any()
    assert torch.equal(model.stem[1].num_batches_tracked, original.stem[1].num_batches_tracked)


def test_hooks_fire_on_the_host_and_for_each_use_of_a_module(data):
    model = Model(lambda m, x: m.gate(m.conv(m.conv(x))).exp(), conv=conv(1), gate=nn.Sequential(nn.Sigmoid()))
    prepared = calibrated(model, data, host=["gate"]).eval()
    calls = hooked(prepared, ["conv", "gate", "gate.0"])
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: calls.append((module,))):
        prepared(data)
    assert [call[0] for call in calls if len(call) == 3] == ["conv", "conv", "gate.0", "gate"]
    assert [call[0] for call in calls].count(prepared.conv) == 2


@pytest.mark.parametrize(
    "hook", [lambda _, __, output: output * 2, lambda _, __, output: output.mul_(2).sum() and None]
)
def test_a_late_hook_that_changes_values_is_refused_and_an_early_one_deployed(hook, data):
    model = Model(lambda m, x: m.conv(x), conv=conv(1)).eval()
    prepared = calibrated(model, data)
    with prepared.stem.register_forward_hook(hook), pytest.raises(qt.TidlError, match="hook on module 'stem'"):
        prepared(data)
    assert_close(prepared(data), model(data))
    model.stem.register_forward_hook(lambda _, __, output: output * 2)
    assert_close(calibrated(model, data)(data), model(data))


def test_a_backward_hook_is_refused_and_so_is_a_call_of_a_part(data):
    prepared = calibrated(Model(lambda m, x: x), data)
    with pytest.raises(qt.TidlError, match="Call that model, not its parts"):
        prepared.stem(data)
    prepared.stem.register_full_backward_hook(lambda *_: None)
    with pytest.raises(qt.TidlError, match="'stem' has a backward hook"):
        prepared(data)


def test_an_attribute_or_a_buffer_that_forward_sets_is_set(data):
    def body(m, x):
        m.calls.add_(1)
        m.features = x.relu()
        return m.conv(m.features)

    model = Model(body, conv=conv(1))
    model.register_buffer("calls", torch.zeros(()))
    model(data).sum().backward()
    prepared = calibrated(model, data)
    prepared(data[:5]), model(data[:5])
    assert_close(prepared.features, model.features)
    assert prepared.calls == model.calls == 2


def test_weights_that_forward_computes_train_and_export(data, target, tmp_path):
    model = Model(lambda m, x: m.conv(x.relu()), conv=nn.utils.parametrizations.weight_norm(conv(3)))
    prepared = calibrated(model, data, target=target)
    for each in model, prepared:
        each(data).square().sum().backward()
    for ours, theirs in zip(prepared.parameters(), model.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, 0.1)
    assert qt.export(prepared, data, tmp_path).values_checked


def gated_blocks():
    def block():
        return nn.Sequential(conv(1), nn.ReLU(), Function(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()))

    return nn.Sequential(nn.Conv2d(3, 8, 1), block(), block(), block())


def test_a_cut_that_takes_more_along_needs_the_user_s_word(data, tmp_path):
    model, gates = gated_blocks(), ["1.2", "2.2", "3.2"]
    with pytest.raises(
        qt.TidlError, match=r"1\.2: on the host, it takes along '2.0', '3.0'.*2 of 4.*cut_after=\['1.1'\]"
    ):
        qt.prepare(model, data, host=gates)
    assert [finding.code for finding in qt.check(model, data, host=gates).errors] == ["taken-along"]
    for cut in {"host": gates, "cut_after": ["1.1"]}, {"host": ["1.2", "2", "3"]}:
        prepared = calibrated(model, data, **cut)
        for report in qt.check(model, data, **cut), qt.analyze(prepared, [data]), qt.export(prepared, data, tmp_path):
            assert vars(report.host) == {"layers": 2, "all_layers": 4, "macs": 2 * 64 * 256, "all_macs": 216 * 256}


def test_cut_after_gives_the_named_outputs_and_what_the_host_reads(data, tmp_path):
    def body(m, x):
        features = x.relu()
        boxes = m.boxes(features).sigmoid() + torch.ones(1).type(features.type()) + features.new_zeros(features.size(3))
        return boxes, m.scores(features), features

    model = Model(body, boxes=conv(1), scores=conv(1)).eval()
    prepared = calibrated(model, data, cut_after=["boxes", "scores"])
    for ours, theirs in zip(prepared(data), model(data), strict=True):
        assert_close(ours, theirs)
    qt.export(prepared, data, tmp_path)
    graph = qt.load(tmp_path).graph
    assert [graph.tensor_name(data_id) for data_id in graph.outputs] == ["boxes", "scores"]


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: x * m.gain.to(dtype=x.dtype)[0],
        lambda m, x: x * m.gain.type_as(x)[1] + x.new_ones(1, x.size(1), 1, 1),
        lambda m, x: x * m.gain[:1].expand_as(x) + torch.zeros_like(x),
    ],
)
def test_a_constant_may_take_a_tensor_s_type_or_size(body, data, tmp_path):
    model = Model(body, gain=nn.Parameter(torch.tensor([2.0, 3.0]))).eval()
    prepared = calibrated(model, data)
    assert_close(prepared(data), model(data))
    assert len(assert_all_agree(prepared, data[:1], tmp_path)) == 2


def test_the_host_may_write_through_a_view(data):
    def body(m, x):
        left = x[..., :8]
        x[:, :4].clamp_(0, 0.5)
        left += 1
        return x

    model = Model(body).eval()
    assert_close(calibrated(model, data, cut_after=["stem"])(data), model(data))


@pytest.mark.parametrize("name", ["tidl", 'a"b', "a,b", "a b", "stage"])
def test_a_module_may_have_any_name(name, data, target, tmp_path):
    model = Model(lambda m, x: getattr(m, name)(x.relu()) + x, **{name: conv(1)}).eval()
    prepared = calibrated(model, data, target=target)
    assert_close(prepared(data), model(data))
    assert qt.export(prepared, data, tmp_path).values_checked
    assert qt.load(tmp_path).run(torch.zeros(3, 16, 16))[name].values.shape == (8, 16, 16)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def test_a_custom_backward_pass_runs_on_the_host_and_is_refused_on_the_device(data):
    model = Model(lambda m, x: m.conv(m.reverse(x)), conv=conv(1), reverse=Function(Reversal.apply))
    with pytest.raises(qt.TidlError, match=r"reverse.*autograd\.Function"):
        qt.prepare(model, data)
    prepared = calibrated(model, data, cut_after=["stem"])
    for each in model, prepared:
        each(data).square().sum().backward()
    assert_close(prepared.stem.weight.grad, model.stem.weight.grad)


def smoothed(m, x):
    result, m.last = x if m.last is None else x + m.last / 2, x.detach()
    return result


def warming_up(m, x):
    m.last = m.last + 1
    return x * min(1, m.last / 100)


@pytest.mark.parametrize(("body", "start"), [(smoothed, None), (warming_up, 0)])
def test_a_state_from_call_to_call_is_refused(body, start, data):
    with pytest.raises(qt.TidlError, match="keeps a state from call to call, in 'last'"):
        qt.prepare(Model(body, last=start), data)


def test_the_self_check_covers_integers_and_training(data):
    with pytest.raises(qt.TidlError, match="computes something else"):
        qt.prepare(Model(lambda m, x: (x if torch.is_tensor(x) else -x).argmax(1)), data)
    prepared = calibrated(Model(lambda m, x: x * 2 if m.training and torch.is_tensor(x) else x), data)
    with pytest.raises(qt.TidlError, match="computes something else"):
        prepared.train()(data)


def test_a_hook_that_asks_for_a_gradient_is_refused(data):
    prepared = calibrated(Model(lambda m, x: m.conv(x), conv=conv(1)), data)
    prepared.stem.register_forward_hook(lambda _, __, output: output.retain_grad())
    with pytest.raises(qt.TidlError, match="asks for its gradient"):
        prepared(data)


def test_a_watching_hook_fires_beside_one_that_is_deployed(data):
    model = Model(lambda m, x: m.conv(x), conv=conv(1)).eval()
    model.stem.register_forward_hook(lambda _, __, output: output * 2)
    calls = hooked(model, ["conv"])
    prepared = calibrated(model, data)
    calls.clear()
    assert torch.equal(prepared(data), calls[0][2])


def test_objects_and_containers_get_real_tensors(data):
    def body(m, x):
        m.context.first, m.maps["last"] = x, m.conv(x)
        return SimpleNamespace(scores=m.maps["last"] * {16: 2, 32: 3}[x.shape[-1]])

    model = Model(body, conv=conv(1), context=SimpleNamespace(), maps={}).eval()
    prepared = calibrated(model, data)
    assert_close(prepared(data[:3]).scores, model(data[:3]).scores)
    assert_close(prepared.context.first, model.context.first), assert_close(prepared.maps["last"], model.maps["last"])


def test_a_checkpoint_holds_the_layers_of_another_size(data):
    model, larger = Model(SIZED["adaptive pool"], conv=conv(1)).eval(), torch.randn(8, 3, 32, 32)
    model.body = lambda m, x: m.conv(F.avg_pool2d(x.relu(), 4)) if x.shape[2] > 16 else x
    prepared, fresh = qt.calibrate(qt.prepare(model, data), [larger]), qt.prepare(model, data)
    fresh.load_state_dict(prepared.state_dict())
    assert torch.equal(fresh(larger), prepared(larger))


def test_the_model_s_own_methods_and_extra_state_work(data):
    class Headed(Model):
        def reset_head(self, classes):
            self.head = nn.Conv2d(8, classes, 1)

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, state):
            self.note = state

    prepared = qt.prepare(Headed(lambda m, x: m.head(x), head=conv(1), note="old"), data)
    prepared.reset_head(3)
    assert prepared(data).shape[1] == 3
    prepared.load_state_dict(prepared.state_dict() | {"_extra_state": "new"})
    assert prepared.state_dict()["_extra_state"] == "new"
