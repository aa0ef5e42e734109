"""What users' own training loops do to a model."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import jacobian
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, update_bn
from torch.utils.checkpoint import checkpoint

import qemu_tidl as qt
from benchmarks import models
from qemu_tidl.graph import ops
from qemu_tidl.nn.recording import record
from tests.trainees import TARGETS, Residual, batch, chain, fit, outputs, same_state, twins

both_ways = pytest.mark.parametrize("kind", ["prepared", "drop-in"])


@pytest.fixture(params=TARGETS.values(), ids=TARGETS)
def target(request):
    return request.param


def gradients(model, frames, labels):
    model.zero_grad()
    F.cross_entropy(model(frames), labels).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def loss(model, frames, labels):
    return F.cross_entropy(outputs(model, frames), labels)


def saved_and_loaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def buffers(model, suffix):
    return {name: buffer.clone() for name, buffer in model.named_buffers() if name.endswith(suffix)}


@both_ways
@pytest.mark.parametrize("mode", ["live", "frozen", "eval"])
def test_every_parameter_gets_the_float_models_gradient(kind, mode, target):
    data = batch(64)
    original, model = twins(kind, target, calibrated=False)
    qt.calibrate(model, [data], methods=(), progress=False)
    if mode == "frozen":
        qt.freeze(model)
    expected, actual = gradients(original.train(mode == "live"), *data), gradients(model.train(mode != "eval"), *data)
    assert actual.keys() == expected.keys()
    for name, gradient in actual.items():
        assert F.cosine_similarity(gradient.flatten(), expected[name].flatten(), dim=0) > 0.9, name
        assert 0.7 < gradient.norm() / expected[name].norm() < 1.4, name


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4}),
        (torch.optim.AdamW, {"lr": 0.02, "fused": True}),
        (torch.optim.RMSprop, {"lr": 0.01, "foreach": True}),
    ],
)
def test_any_optimizer_lowers_the_loss(optimizer, settings, target):
    model, data = twins("prepared", target)[1], batch(64)
    before = loss(model, *data)
    assert loss(fit(model, 25, optimizer(model.parameters(), **settings)), *data) < before / 2


@both_ways
def test_training_from_scratch_needs_no_calibration(kind, tmp_path, target):
    frames, labels = batch(64)
    model = fit(
        qt.prepare(Residual(), frames, target=target) if kind == "prepared" else chain(qt.nn, target=target), 80
    )
    assert (outputs(model, frames).argmax(1) == labels).float().mean() > 0.9
    assert qt.export(model, frames, tmp_path).values_checked


@both_ways
@pytest.mark.parametrize("frozen", [False, True])
def test_autocast_keeps_bytes_in_bfloat16_and_changes_no_frozen_value(kind, frozen, target):
    model, data = twins(kind, target)[1], batch(64)
    qt.freeze(model, batch_norm=frozen, ranges=frozen)
    other, kept, expected = copy.deepcopy(model), [], outputs(model, data[0])
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(outputs(other, data[0]), expected)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            scores = other.train()(data[0])
    assert scores.dtype == torch.float32
    assert not frozen or torch.equal(scores, expected)
    activations = [x for x in kept if x.dim() == 4 and len(x) == 64]
    assert sum(x.dtype == torch.float32 for x in activations) < len(activations) / 2
    F.cross_entropy(scores, data[1]).backward()
    for name, wanted in gradients(model.train(), *data).items():
        assert F.cosine_similarity(wanted.flatten(), other.get_parameter(name).grad.flatten(), dim=0) > 0.95, name


@both_ways
def test_gradients_accumulate_over_two_forward_passes(kind, target):
    model, batches = twins(kind, target)[1].train(), [batch(), batch()]
    other = copy.deepcopy(model)
    sum(F.cross_entropy(model(frames), labels) for frames, labels in batches).backward()
    for frames, labels in batches:
        F.cross_entropy(other(frames), labels).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in other.parameters()])


@both_ways
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_equal_and_independent(kind, clone, target):
    model, frames = fit(twins(kind, target)[1], 2), batch()[0]
    before = outputs(model, frames)
    other = clone(model)
    assert torch.equal(outputs(other, frames), before)
    assert not torch.equal(outputs(fit(other, 2), frames), before)
    assert torch.equal(outputs(model, frames), before)


@both_ways
def test_an_average_written_through_data_shows_in_eval(kind, target):
    model, frames = twins(kind, target)[1], batch()[0]
    average = copy.deepcopy(model)
    before = outputs(average, frames)
    for ours, theirs in zip(average.state_dict().values(), fit(model, 3).state_dict().values(), strict=True):
        ours.data.copy_(0.5 * ours + 0.5 * theirs)
    model.load_state_dict(average.state_dict())
    assert not torch.equal(outputs(average, frames), before)
    assert torch.equal(outputs(average, frames), outputs(model, frames))


@both_ways
@pytest.mark.parametrize("use_buffers", [False, True])
def test_torchs_averaged_model_learns_and_exports(kind, use_buffers, tmp_path, target):
    model, data = twins(kind, target)[1], batch(64)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=use_buffers)
    before, optimizer = loss(average, *data), torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(25):
        average.update_parameters(fit(model, 1, optimizer))
    update_bn([data], average)
    assert loss(average, *data) < before * 0.7
    assert qt.export(average, data[0], tmp_path).values_checked


@both_ways
def test_a_checkpoint_resumes_to_the_same_bits(kind, target):
    model, frames = twins(kind, target, calibrated=False)[1], batch(64)[0]
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    fit(qt.calibrate(model, [frames], progress=False), 3, optimizer)
    resumed = twins(kind, target, calibrated=False)[1]
    its_optimizer = torch.optim.Adam(resumed.parameters())
    resumed.load_state_dict(saved_and_loaded(model.state_dict()))
    its_optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    for each, steps in (model, optimizer), (resumed, its_optimizer):
        torch.manual_seed(1)
        fit(each, 3, steps)
    assert same_state(model.state_dict(), resumed.state_dict())
    assert torch.equal(outputs(resumed, frames), outputs(model, frames))


def test_a_float_checkpoint_loads_before_or_after_prepare(target):
    state, frames = fit(Residual(), 3).state_dict(), batch()[0]
    original = Residual()
    original.load_state_dict(state)
    early, late = qt.prepare(original, frames, target=target), twins("prepared", target)[1]
    late.load_state_dict(state)
    with pytest.raises(qt.TidlError, match="no range yet"):
        outputs(late, frames)
    for model in early, late:
        qt.calibrate(model, [frames], methods=(), progress=False)
    assert torch.equal(outputs(early, frames), outputs(late, frames))


def test_fine_tuned_weights_load_back_into_the_float_model(target):
    original, model = twins("prepared", target)
    assert not original.load_state_dict(fit(model, 3).state_dict(), strict=False).missing_keys
    frames = batch()[0]
    qt.calibrate(model, [frames], methods=(), progress=False)
    assert (outputs(original, frames) - outputs(model, frames)).norm() < 0.1 * outputs(model, frames).norm()


@both_ways
@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("ranges", [False, True])
def test_freezing_holds_only_what_it_names(kind, batch_norm, ranges, target):
    model = twins(kind, target)[1]
    qt.freeze(model)
    qt.freeze(model, batch_norm=batch_norm, ranges=ranges)
    means, spans = buffers(model, "running_mean"), buffers(model, "range")
    fit(model, 2)
    assert same_state(means, buffers(model, "running_mean")) == batch_norm
    assert same_state(spans, buffers(model, "range")) == ranges


@both_ways
def test_a_frozen_training_pass_is_the_devices(kind, target):
    model, frames = fit(twins(kind, target)[1], 2), batch()[0]
    qt.freeze(model)
    assert torch.equal(model.train()(frames), outputs(model, frames))
    assert torch.equal(fit(model, 3)(frames), outputs(model, frames))


def test_batch_norms_swapped_for_synchronized_ones_take_over(target):
    model, frames = twins("prepared", target)[1], batch()[0]
    synchronized = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model).train())
    assert torch.equal(outputs(synchronized, frames), outputs(model, frames))
    qt.freeze(synchronized)
    assert same_state(buffers(fit(synchronized, 2), "running_mean"), buffers(model, "running_mean"))


def test_a_frozen_backbone_stays_as_it_is(target):
    original, frames = Residual(), batch()[0]
    original.stem.requires_grad_(False)
    model = qt.prepare(original, frames, target=target)
    fit(model, 3)
    assert torch.equal(model.stem[0].weight, original.stem[0].weight)
    assert not torch.equal(model.fc.weight, original.fc.weight)


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_batch_norm_that_starts_at_zero_comes_alive(calibrated, target):
    original, data = Residual(), batch(64)
    nn.init.zeros_(original.branch[3].weight)
    torch.optim.swa_utils.update_bn([data[0]], original)  # or the calibrated ranges would not fit the first step
    model = qt.prepare(original, data[0], target=target)
    if calibrated:
        qt.calibrate(model, [data], progress=False)
    expected, actual = (gradients(each.train(), *data)["branch.3.weight"] for each in (original, model))
    assert F.cosine_similarity(expected, actual, dim=0) > 0.9
    assert fit(model, 30).branch[3].weight.abs().mean() > fit(original, 30).branch[3].weight.abs().mean() / 2


@pytest.mark.parametrize(("gain", "calibrated"), [(1e-3, False), (1e-3, True), (1e-5, True)])
def test_a_faint_layer_before_a_bias_learns(gain, calibrated, target):
    original, frames = (
        nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 3, 3, padding=1)),
        batch()[0],
    )
    nn.init.constant_(original[1].weight, gain)
    model = qt.prepare(original, frames, target=target)
    if calibrated:
        qt.calibrate(model, [frames], progress=False)
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    for _ in range(150):
        optimizer.zero_grad()
        F.mse_loss(model(frames), frames).backward()
        optimizer.step()
    assert F.mse_loss(outputs(model, frames), frames) < 0.1 * frames.var()


def test_a_channel_that_dies_in_training_leaves_the_others_their_levels():
    original = nn.Sequential(nn.Conv2d(3, 3, 3, groups=3, bias=False), nn.BatchNorm2d(3, momentum=0.5))
    frames = batch()[0] * torch.tensor([1, 1, 0]).view(3, 1, 1)
    model = qt.prepare(original, frames, target=qt.targets.Eve(weight_bits=6))
    for _ in range(40):
        original(frames), model(frames)
    expected = outputs(original, frames)
    assert (outputs(model, frames) - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize(
    "build", [models.resnet18, models.mobilenet_v2, models.jacintonet11, models.jsegnet21, models.unet]
)
def test_unmodified_networks_prepare_train_and_export(build, tmp_path):
    frames = torch.rand(2, 3, 64, 64)
    model = qt.prepare(build(classes=5), frames)
    model(frames).square().mean().backward()
    assert [name for name, value in model.named_parameters() if not value.grad.any()] == []
    torch.optim.SGD(model.parameters(), 1e-3).step()
    qt.export(model, frames, tmp_path)
    program = qt.load(tmp_path)
    frame = torch.frombuffer(bytearray((tmp_path / "input.bin").read_bytes()), dtype=torch.uint8).view(3, 64, 64)
    assert program.run(frame.numpy()).outputs[0].real.ravel().tolist() == outputs(model, frames)[0].ravel().tolist()


def counting_backend(convolutions):
    def backend(graph, inputs):
        convolutions.append(sum("conv" in str(node.target) for node in graph.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    return backend


@pytest.mark.parametrize("frozen", [False, True])
def test_torch_compile_captures_all_layers_once_and_changes_no_value(frozen, target):
    model, (frames, labels), graphs = twins("prepared", target)[1].train(), batch(), []
    qt.freeze(model, batch_norm=frozen, ranges=frozen)
    compiled = torch.compile(other := copy.deepcopy(model), backend=counting_backend(graphs))
    assert torch.equal(compiled(frames), model(frames))
    for ours, theirs in zip(*(gradients(each, frames, labels).values() for each in (compiled, model)), strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()
    before = loss(compiled, frames, labels)
    assert loss(fit(compiled, 60), frames, labels) < before
    assert torch.equal(outputs(compiled, frames), outputs(other, frames))
    assert graphs == [sum(isinstance(layer.op, ops.Filter) for layer in record(other, [frames]).graph.layers)]


def test_torch_compile_leaves_drop_ins_as_they_are():
    model, data, graphs = twins("drop-in")[1].train(), batch(), []
    other = copy.deepcopy(model)
    gradients(torch.compile(other, backend=counting_backend(graphs)), *data)
    assert same_state(gradients(model, *data), {name: value.grad for name, value in other.named_parameters()})
    assert not any(graphs)


@both_ways
def test_activation_checkpointing_is_right_or_refused(kind, target):
    model, frames = twins(kind, target)[1].train(), batch()[0].requires_grad_()
    checkpoint(model, frames, use_reentrant=True).square().sum().backward()
    with pytest.raises(qt.TidlError, match="use_reentrant=True"):
        checkpoint(model, frames, use_reentrant=False).square().sum().backward()
    qt.freeze(model)
    outputs = model(frames), checkpoint(model, frames, use_reentrant=False)
    assert torch.equal(*(torch.autograd.grad(scores.square().sum(), frames)[0] for scores in outputs))


def test_a_jacobian_can_be_vectorized(target):
    model, frames = twins("prepared", target)[1].train(), batch(2)[0]
    qt.freeze(model)
    torch.testing.assert_close(*(jacobian(model, frames, vectorize=vectorize) for vectorize in (False, True)))
