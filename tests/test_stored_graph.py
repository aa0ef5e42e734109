"""A prepared model owns its graph, and `eval()` reuses its integers while nothing changes."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import qemu_tidl as qt
from benchmarks.timing import peak_bytes
from qemu_tidl.nn.recording import record
from tests.networks import Function
from tests.trainees import TARGETS, batch, outputs, twins


@pytest.fixture(params=TARGETS.values(), ids=TARGETS)
def model(request):
    return twins("prepared", request.param)[1].eval()


@pytest.fixture
def frames():
    return batch()[0]


def test_a_second_call_works_nothing_out_again(model, frames, monkeypatch):
    expected = outputs(copy.deepcopy(model), frames)
    assert torch.equal(outputs(model, frames), expected)
    for target in TARGETS.values():
        monkeypatch.setattr(type(target), "plan", None)
    assert torch.equal(outputs(model, frames), expected)
    assert torch.equal(outputs(model, frames[:3]), expected[:3])


CHANGES = {
    "a write through .data": lambda m: m.stem[0].weight.data.neg_(),
    "a write through NumPy": lambda m: m.fc.bias.detach().numpy().fill(1),
    "new data": lambda m: setattr(m.fc.weight, "data", m.fc.weight.data.flip(0)),
    "other strides": lambda m: setattr(m.stem[0].weight, "data", m.stem[0].weight.data.mT),
    "a new parameter": lambda m: setattr(m.fc, "weight", nn.Parameter(-m.fc.weight)),
    "a statistic": lambda m: m.stem[1].running_mean.data.add_(1),
    "an attribute": lambda m: setattr(m.stem[1], "eps", 1.0),
    "a new BatchNorm": lambda m: m.stem.__setitem__(1, nn.BatchNorm2d(8).eval()),
    "one BatchNorm in training": lambda m: m.stem[1].train(),
    "a range": lambda m: m.fc.stage.range.mul_(3),
    "pruning": lambda m: qt.prune(m, 0.7, batch()[0]),
    "torch's pruning": lambda m: prune.l1_unstructured(m.fc, "weight", 0.7),
    "a checkpoint": lambda m: m.load_state_dict(twins("prepared", m.tidl.input.model_target)[1].state_dict()),
    "a layer's setting": lambda m: setattr(m.up[0], "padding", (0, 0)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_eval_sees_every_change(model, frames, change):
    other, before = copy.deepcopy(model), outputs(model, frames)
    for changed in (model, other):
        torch.manual_seed(1)
        change(changed)
    with torch.no_grad():
        assert torch.equal(after := model(frames), other(frames))
    assert not torch.equal(after, before)


def test_eval_follows_a_parametrization(model, frames):
    parametrize.register_parametrization(model.fc, "weight", nn.Tanh())
    before = outputs(model, frames)
    model.fc.parametrizations.weight.original.data.neg_()
    assert not torch.equal(outputs(model, frames), before)


def test_eval_follows_the_frames_size_and_layout(model, frames):
    other = copy.deepcopy(model)
    for data in (frames, frames[..., :6, :4], frames.contiguous(memory_format=torch.channels_last)):
        assert torch.equal(outputs(model, data), outputs(other, data))


def test_gradients_come_back_after_a_call_without(model, frames):
    outputs(model, frames)
    model.requires_grad_(False)(frames)
    model.requires_grad_()(frames).sum().backward()
    assert model.stem[0].weight.grad.any()


def test_a_used_model_pickles(model, frames):
    expected = outputs(model, frames)
    assert torch.equal(outputs(pickle.loads(pickle.dumps(model)), frames), expected)


def test_its_tools_call_none_of_its_layers(model, frames, tmp_path, monkeypatch):
    monkeypatch.setattr("qemu_tidl.nn.base.DeviceModule.forward", None)
    assert record(model, [frames]).model is record(model, [frames]).model
    qt.prune(qt.calibrate(model, [frames], progress=False), 0.5, frames)
    assert qt.check(model, frames).ok
    assert qt.analyze(model, [frames], progress=False).frames == len(frames)
    assert qt.export(model, frames, tmp_path).values_checked


def test_a_pinned_plan_keeps_its_scales_and_takes_the_new_weights(model, frames):
    recording = record(model, [frames])
    stored, device = recording.model, recording.device
    plan, before = stored.plan(device), stored.exact(device)
    model.fc.weight.data *= 0.5
    model.fc.stage.range.mul_(4)
    pinned = stored.exact(device, plan=plan)
    assert pinned.formats == before.formats != stored.exact(device).formats
    assert abs(2 * pinned.layers[-1].formula.weight - before.layers[-1].formula.weight).max() == 1


def test_a_branch_that_only_lends_its_size_needs_no_range(frames, tmp_path):
    class Sized(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.measured = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 3)
            self.after = Function(lambda x, size: x[..., :size].sigmoid())

        def forward(self, x):
            return self.after(self.used(x), self.measured(x).shape[3])

    model = qt.calibrate(qt.prepare(Sized(), frames, host=["after"]), [frames], progress=False)
    assert outputs(model, frames).shape == model.train()(frames).shape == (16, 4, 8, 6)
    qt.export(model, frames, tmp_path)
    assert [layer.name for layer in qt.load(tmp_path).graph.layers] == ["input", "used"]


def test_memory_in_eval_does_not_grow_with_the_depth():
    frames, peaks = torch.randn(8, 4, 32, 32), []
    for depth in 3, 24:
        model = qt.prepare(nn.Sequential(*(nn.Conv2d(4, 4, 1) for _ in range(depth))), frames)
        outputs(qt.calibrate(model, [frames], methods=(), progress=False), frames)
        peaks.append(peak_bytes(lambda model=model: outputs(model, frames)))
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("prepared", [False, True])
def test_a_table_among_drop_ins_trains_and_exports(prepared, frames, tmp_path):
    in_float = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ELU(0.3), nn.Conv2d(8, 4, 1))
    first, last = qt.nn.Conv2d(3, 8, 3, target=TARGETS["am68a"]), qt.nn.Conv2d(8, 4, 1)
    model = nn.Sequential(first, qt.nn.ELU(0.3), last)
    model.load_state_dict(in_float.state_dict())
    model = qt.prepare(model, frames) if prepared else model
    for each in in_float, model, qt.calibrate(copy.deepcopy(model), [frames], methods=(), progress=False).eval():
        each(frames).square().sum().backward()
        assert (each[0].weight.grad - in_float[0].weight.grad).norm() < 0.1 * in_float[0].weight.grad.norm()
    qt.freeze(qt.calibrate(model, [frames], progress=False))
    assert torch.equal(model.train()(frames), outputs(model, frames))
    assert qt.analyze(model, [frames], progress=False)["1"].own_db > 30
    assert qt.export(model, frames, tmp_path).values_checked
