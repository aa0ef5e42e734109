"""Models that are called as detection trainers call them: with labels, keywords or a whole batch."""

import copy

import pytest
import torch
import torch.fx
import torch.nn.functional as F
from torch import nn

import qemu_tidl as qt
from qemu_tidl.targets import C7x, Eve
from tests.blocks import conv
from tests.networks import Function
from tests.test_near_float import decibels


class Head(nn.Module):
    """Like YOLOX's: in training it returns losses, and those branch on the labels."""

    def __init__(self):
        super().__init__()
        self.scores, self.weight = conv(8, 2), 1.0

    def forward(self, features, labels=None):
        scores = self.scores(features)
        return self.losses(scores, labels) if self.training else scores.sigmoid()

    def losses(self, scores, labels):
        wanted, count = torch.zeros_like(scores), 0
        for frame, own in enumerate(labels):
            for kind, row, column in own.tolist():
                wanted[frame, kind, row, column], count = 1, count + 1
        return self.weight * F.binary_cross_entropy_with_logits(scores, wanted), count


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Sequential(conv(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()), Head()

    def forward(self, x, labels=None, doubled=False):
        if isinstance(x, dict):  # as in ultralytics' models
            return self.loss(x)
        result = self.head(self.backbone(x), labels)
        if not self.training:
            return result
        loss, count = result
        return {"loss": 2 * loss if doubled else loss, "count": count}

    def loss(self, batch):
        return self.forward(batch["frames"], batch["labels"])["loss"]


def labels_of(*counts):
    return [torch.cat([torch.randint(2, (n, 1)), torch.randint(8, (n, 2))], 1) for n in counts]


@pytest.fixture(params=[Eve(), C7x("am68a"), C7x("tda4vm")], ids=str)
def pair(request):
    model, frames = Detector(), torch.randn(3, 3, 8, 8)
    prepared = qt.prepare(model, frames, target=request.param, cut_after=["head.scores"])
    for _ in range(20):
        prepared(frames, labels_of(1, 1, 1))
    return model, prepared, frames


def test_each_call_gets_the_loss_of_its_own_labels(pair):
    model, prepared, frames = pair
    for counts in (1, 2, 3), (40,), (1, 2, 3), (30, 0, 20):
        x, labels = frames[: len(counts)], labels_of(*counts)
        own, expected = prepared(x, labels), model(x, labels)
        assert own["count"] == sum(counts)
        assert own["loss"] != expected["loss"] and own["loss"].item() == pytest.approx(expected["loss"].item(), 0.02)
    weights = (x.head.scores.weight for x in (prepared, model))
    assert decibels(*(torch.autograd.grad(x["loss"], y)[0] for x, y in zip((own, expected), weights, strict=True))) > 12


def test_keywords_settings_and_whole_batches(pair):
    _, prepared, frames = pair
    qt.freeze(prepared)
    batch = {"frames": frames, "labels": (labels := labels_of(3, 1, 2))}
    loss = prepared(frames, labels)["loss"]
    assert prepared(labels=labels, x=frames)["loss"] == prepared(batch) == prepared.loss(batch) == loss
    assert prepared(frames, labels, doubled=True)["loss"] == 2 * loss
    prepared.head.weight = 4.0
    assert copy.deepcopy(prepared)(frames, labels)["loss"] == prepared(frames, labels)["loss"] == 4 * loss
    assert torch.equal(prepared.eval()(frames, labels), prepared(x=frames))
    with pytest.raises(qt.TidlError, match="unexpected keyword argument 'boxes'"):
        prepared(frames, boxes=labels)


def test_it_learns_and_exports(pair, tmp_path):
    _, prepared, frames = pair
    labels, optimizer, losses = labels_of(3, 1, 2), torch.optim.Adam(prepared.parameters(), 0.01), []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append(prepared(frames, labels)["loss"])
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    qt.export(qt.calibrate(prepared, [frames], progress=False), frames, tmp_path)
    program = qt.load(tmp_path)
    scores = torch.from_numpy(program.run(program.quantize(frames[0])).outputs[0].real)
    assert torch.equal(scores.float().sigmoid().flatten(), prepared.eval()(frames[:1]).flatten())


def test_a_model_that_takes_no_dict_says_so():
    prepared = qt.prepare(nn.Sequential(nn.ReLU(), conv()), x := torch.randn(2, 8, 8, 8))
    with pytest.raises(qt.TidlError, match="Pass the frames as a tensor"):
        prepared({"frames": x})


@torch.fx.wrap
def wrapped(x):
    return x + x.relu()


def test_a_function_that_is_wrapped_for_fx_is_traced():
    model, x = nn.Sequential(conv(), Function(lambda x: wrapped(x))).eval(), torch.randn(4, 8, 8, 8)
    assert decibels(qt.calibrate(qt.prepare(model, x), [x], progress=False)(x), model(x)) > 25


class Picky(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = conv()

    def forward(self, x, labels=None):
        scores = self.conv(x)
        if labels is None:
            return scores
        return self.loss(scores, labels["own"]) + (0 if labels.get("bonus") is None else 100)

    def loss(self, scores, own):
        return scores.mean() + (10 if isinstance(own, list) else 20 if own.dtype == torch.long else 30)


def test_a_branch_on_the_form_of_the_labels_is_followed():
    model, x = Picky().eval(), torch.randn(4, 8, 8, 8)
    prepared = qt.calibrate(qt.prepare(model, x), [x], progress=False)
    for labels in [{"own": x}, {"own": x.long()}, {"own": [x]}, {"own": x, "bonus": x}, {"own": x, "bonus": None}] * 2:
        assert prepared(x, labels).item() == pytest.approx(model(x, labels).item(), abs=0.1)
