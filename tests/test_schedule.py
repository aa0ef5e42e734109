"""A prepared model works its integers out ahead of its layers, and `eval()` reuses them while nothing changes."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import qemu_tidl as qt
from qemu_tidl.nn.schedule import Schedule
from qemu_tidl.nn.stage import Stage
from tests.trainees import batch, outputs, same_state, twins


@pytest.fixture
def model():
    return twins("prepared")[1].eval()


@pytest.fixture
def frames():
    return batch()[0]


def layer_by_layer(model):
    """A copy with a hook, which makes each layer run as it is called."""
    other = copy.deepcopy(model)
    other.fc.register_forward_hook(lambda *_: None)
    return other


def test_a_second_call_works_nothing_out_again(model, frames, monkeypatch):
    expected = outputs(layer_by_layer(model), frames)
    assert torch.equal(outputs(model, frames), expected)
    monkeypatch.delattr(Stage, "run")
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
    "a checkpoint": lambda m: m.load_state_dict(twins("prepared")[1].state_dict()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_eval_sees_every_change(model, frames, change):
    other, before = layer_by_layer(model), outputs(model, frames)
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
    other = layer_by_layer(model)
    for data in (frames, frames[..., :6, :4], frames.contiguous(memory_format=torch.channels_last)):
        assert torch.equal(outputs(model, data), outputs(other, data))


def test_gradients_come_back_after_a_call_without(model, frames):
    outputs(model, frames)
    model.requires_grad_(False)(frames)
    model.requires_grad_()(frames).sum().backward()
    assert model.stem[0].weight.grad.any()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("everywhere", [False, True])
def test_a_late_hook_sees_the_integers(model, frames, training, everywhere):
    outputs(model, frames)
    seen, register = (
        {},
        nn.modules.module.register_module_forward_hook if everywhere else model.fc.register_forward_hook,
    )
    with register(lambda module, _, output: seen.update({module: output})), torch.no_grad():
        scores = model.train(training)(frames)
    assert torch.equal(seen[model.fc].real(), scores)


@pytest.mark.parametrize("frozen", [False, True])
def test_training_is_the_same_ahead_of_the_layers(model, frames, frozen):
    qt.freeze(model, batch_norm=frozen, ranges=False)
    other = layer_by_layer(model)
    for each in (model, other):
        each.train()(frames).square().sum().backward()
    assert same_state(model.state_dict(), other.state_dict())
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), other.parameters(), strict=True))


def test_a_used_model_pickles(model, frames):
    expected = outputs(model, frames)
    assert torch.equal(outputs(pickle.loads(pickle.dumps(model)), frames), expected)


def test_a_tensor_is_freed_after_its_last_use():
    x, made, alive = torch.ones(1, 1, 1, 1), [], []

    def double(inputs):
        alive.append(sum(reference() is not None for reference in made))
        made.append(weakref.ref(result := inputs[0] * 2))
        return [result]

    schedule = Schedule([x])
    tensors = schedule.inputs
    for _ in range(4):
        tensors = schedule.add(double, tensors, [(1, 1, 1)], state=[])
    schedule.close(tensors)
    assert schedule.run([x])[0].item() == 16
    assert alive == [0, 1, 1, 1]


def test_a_wrapped_forward_sees_every_calls_values(model, frames):
    seen, forward = [], model.fc.forward
    model.fc.forward = lambda x: seen.append(x.values.any()) or forward(x)
    assert torch.equal(outputs(model, frames), outputs(model, frames))
    assert seen == [True, True]
