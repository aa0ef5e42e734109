import copy
from itertools import pairwise

import pytest
import torch
from torch import nn

import qemu_tidl as qt
from qemu_tidl.targets import C7x, Eve
from tests.trainees import Residual, batch, fit, outputs, twins, zeros_in_file


def stored_weights(model, frames, folder):
    qt.export(model, frames, folder)
    return {layer.name: formula.weight for layer, formula in qt.load(folder).network}


@pytest.mark.parametrize("target", [Eve(), Eve(4), Eve(12), Eve(quantizer="ti"), C7x(), C7x("tda4vm")], ids=str)
def test_zeros_stay_exact_through_calibration_and_training(target, tmp_path):
    frames = batch(64)[0]
    model = qt.prepare(Residual(), frames, target=target)
    steps = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0.1)
    fit(model, 3, steps)  # momentum from before pruning goes on moving the pruned weights
    names = qt.prune(model, 0.75, frames)
    assert names[:2] == ["stem.0", "branch.2"] and "branch.0" not in names
    fit(qt.calibrate(model, [frames], progress=False), 5, steps)
    weights = stored_weights(model, frames, tmp_path)
    for name in names:
        keep = model.get_submodule(name).stage.keep
        assert keep.float().mean() == 0.25
        if target == C7x():  # a channel without any weight has one of no effect, which pins its scale
            weights[name][~keep.flatten(1).any(1), 0, 0, 0] = 0
        assert not weights[name][~keep].any() and weights[name][keep].any()


def test_weights_are_ranked_with_batch_norm_folded_in():
    original, frames = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)), torch.rand(1, 2, 4, 4)
    original[0].weight.data = torch.tensor([[1.0, -2.0], [3.0, 4.0]]).view(2, 2, 1, 1)
    original[1].weight.data = torch.tensor([1.0, 0.1])
    model = qt.prepare(original, frames)
    qt.prune(model, 0.25, frames)
    assert model.get_submodule("0").stage.keep.flatten().tolist() == [True, True, False, True]


@pytest.mark.parametrize("kind", ["prepared", "drop-in"])
def test_a_schedule_only_adds_zeros_and_the_model_still_learns(kind, tmp_path):
    model, (frames, labels) = twins(kind)[1], batch(64)
    masks = []
    for sparsity in 0, 0.3, 0.5, 0.6:
        with torch.inference_mode():  # as from a validation hook
            names = qt.prune(model, sparsity, frames)
        masks.append(model.get_submodule(names[0]).stage.keep)
        fit(model, 15)
    assert masks[0].all()
    assert all((later <= earlier).all() for earlier, later in pairwise(masks))
    assert (outputs(model, frames).argmax(1) == labels).float().mean() > 0.9
    qt.export(model, frames, tmp_path)
    assert all(zeros_in_file(tmp_path)[name] >= 0.59 for name in names)


def test_masks_travel_in_the_state_dict(tmp_path):
    model, frames = twins("prepared")[1], batch()[0]
    dense = copy.deepcopy(model)
    qt.prune(model, 0.8, frames)
    assert not torch.equal(outputs(dense, frames), outputs(model, frames))
    torch.save(model.state_dict(), tmp_path / "pruned.pt")
    dense.load_state_dict(torch.load(tmp_path / "pruned.pt", weights_only=True))
    assert torch.equal(outputs(dense, frames), outputs(model, frames))


def test_zero_restores_the_dense_model():
    model, frames = twins("prepared")[1], batch()[0]
    before = outputs(model, frames)
    qt.prune(model, 0.8, frames)
    qt.prune(model, 0, frames)
    assert torch.equal(outputs(model, frames), before)


def test_names_choose_layers_and_leave_the_others():
    model, frames = twins("prepared")[1], batch()[0]
    assert qt.prune(model, 0.5, frames, layers=["branch", "fc"]) == ["branch.0", "branch.2", "fc"]
    assert model.stem[0].stage.keep is None


def test_upsampling_is_not_pruned():
    frames = batch()[0]
    model = qt.prepare(nn.Sequential(nn.Conv2d(3, 4, 1), nn.Upsample(scale_factor=2, mode="nearest")), frames)
    assert qt.prune(model, 0.9, frames) == ["0"]


@pytest.mark.parametrize(
    ("sparsity", "layers", "message"),
    [(80, None, "such as 0.8"), (1, None, "below 1"), (float("nan"), None, "nan"), (0.5, ["ste"], "'ste' holds no")],
)
def test_bad_arguments_are_refused(sparsity, layers, message):
    with pytest.raises(qt.TidlError, match=message):
        qt.prune(qt.prepare(Residual(), batch()[0]), sparsity, batch()[0], layers=layers)


def test_a_float_model_is_refused():
    with pytest.raises(qt.TidlError, match=r"qt\.prepare"):
        qt.prune(Residual(), 0.5, batch()[0])
