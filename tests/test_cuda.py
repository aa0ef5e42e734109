import copy

import pytest
import torch

import qemu_tidl as qt
from benchmarks import models
from qemu_tidl.nn.recording import record
from qemu_tidl.targets import C7x, Eve

pytestmark = pytest.mark.cuda

TARGETS = [Eve(), Eve(12), C7x(soc="am68a"), C7x(soc="tda4vm")]


@pytest.fixture(params=[models.resnet18, models.mobilenet_v2, models.unet])
def model_and_data(request):
    data, model = torch.randn(8, 3, 64, 64, device="cuda"), request.param().cuda()
    torch.optim.swa_utils.update_bn([data], model)
    return model, data


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_calibrate_train_and_export_on_the_gpu(model_and_data, target, tmp_path):
    model, data = model_and_data
    prepared = qt.calibrate(qt.prepare(model, data, target=target), [data.cpu()])
    optimizer, losses = torch.optim.Adam(prepared.parameters(), 1e-4), []
    for _ in range(8):
        with torch.autocast("cuda"):
            losses.append(prepared(data).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]
    on_cpu = record(copy.deepcopy(prepared).cpu(), [data]).exact().tensors
    for data_id, tensor in record(prepared, [data]).exact().tensors.items():
        assert torch.equal(tensor.values.cpu().float(), on_cpu[data_id].values.float())
    assert qt.export(prepared, data, tmp_path).values_checked


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_a_step_under_a_held_plan_never_drains_the_gpu(model_and_data, target, frozen):
    model, data = model_and_data
    prepared = qt.calibrate(qt.prepare(model, data, target=target), [data], methods=())
    qt.freeze(prepared, batch_norm=frozen, ranges=frozen)
    prepared(data).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        prepared(data).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.grad.isfinite().all() for parameter in prepared.parameters())


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("target", TARGETS[2:], ids=str)
def test_a_frozen_step_is_close_to_eval(model_and_data, target, autocast):
    """Only close, since cuDNN may sum through a transform."""
    model, data = model_and_data
    prepared = qt.calibrate(qt.prepare(model, data, target=target), [data], methods=())
    expected = prepared.eval()(data)
    qt.freeze(prepared)
    for module in prepared.modules():
        module.training = not isinstance(module, torch.nn.Dropout)
    with torch.autocast("cuda", enabled=autocast):
        assert (prepared(data) - expected).norm() <= 0.05 * expected.norm()
