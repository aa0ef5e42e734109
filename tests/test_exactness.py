"""The promise: `eval()`, the exported binaries and an independent reference agree in every tensor."""

import numpy as np
import pytest
import torch
from torch import nn

import qemu_tidl as qt
from qemu_tidl.nn.recording import record
from qemu_tidl.targets import Eve
from tests.eve_reference import Reference
from tests.networks import random_network


def assert_all_agree(model, frame, folder):
    qt.export(model, frame, folder)
    program = qt.load(folder / "net.bin", folder / "params.bin")
    dtype, shape = program.network.formats[0].dtype, program.graph.shapes[0]
    integers = np.fromfile(folder / "input.bin", dtype).reshape(shape)
    trace = program.run(integers)
    values, qs = Reference((folder / "net.bin").read_bytes(), (folder / "params.bin").read_bytes()).run(integers)
    tensors = record(model, [frame]).exact().tensors
    assert set(trace) == set(values) == set(tensors)
    for data_id, traced in trace.items():
        own = tensors[data_id].values[0].numpy().ravel()
        assert np.array_equal(traced.values, values[data_id]), traced.name
        assert np.array_equal(traced.values.ravel()[: own.size], own), traced.name
        assert traced.format.inverse_scale * 256 == qs[data_id], traced.name
    # With gradients on, `eval()` takes other routines to the same values.
    assert np.array_equal(model(frame).detach().numpy().ravel(), trace.outputs[0].real.ravel())
    return trace


@pytest.mark.parametrize("drop_in", [False, True], ids=["prepared", "drop-in"])
@pytest.mark.parametrize("seed", range(72))
def test_random_networks(seed, drop_in, tmp_path):
    target = Eve(weight_bits=4 + seed % 9, quantizer="ti" if seed % 4 == 3 else "tuned")
    model, data = random_network(seed, target, drop_in=drop_in)
    assert_all_agree(model, data[:1] * (1 + seed % 3), tmp_path)  # larger frames saturate


@pytest.mark.parametrize("seed", range(12))
def test_a_frame_has_the_same_bits_in_any_batch(seed):
    model, data = random_network(100 + seed, Eve(weight_bits=8 + 4 * (seed % 2)))
    batch = torch.cat([data] * 5)
    with torch.no_grad():
        assert torch.equal(model(batch)[-4:], torch.cat([model(frame[None]) for frame in data]))


@pytest.mark.parametrize("seed", range(12))
def test_frozen_training_computes_what_the_device_does(seed):
    model, data = random_network(200 + seed, Eve())
    expected = model(data)
    qt.freeze(model)
    for module in model.modules():
        module.training = not isinstance(module, nn.Dropout)
    assert torch.equal(model(data), expected)


def test_ties_round_up_for_both_signs(tmp_path):
    model = nn.Sequential(qt.nn.Input((-128, 127), target=Eve(7)), qt.nn.Conv2d(2, 1, 1, bias=False)).eval()
    model[1].weight.data = torch.tensor([0.5, 0.5 - 127 / 128]).view(1, 2, 1, 1)
    model[1].stage.range.copy_(torch.tensor([-127.0, 127.0]))
    frame = torch.arange(-8.0, 8.0).view(1, 1, 4, 4) * torch.tensor([1, 0]).view(2, 1, 1)
    trace = assert_all_agree(model, frame, tmp_path)
    assert trace[1].values.ravel().tolist() == [(x + 1) // 2 for x in range(-8, 8)]


@pytest.mark.parametrize("channels", [64, 512])
def test_sums_beyond_float32_stay_exact(channels, tmp_path):
    """The large halves cancel, so that a rounded partial sum shows in the output."""
    conv = nn.Conv2d(channels, 8, 3, padding=1)
    conv.weight.data = 1 + 0.01 * torch.randn_like(conv.weight)
    conv.weight.data[:, channels // 2 :] *= -1
    data = 0.97 + 0.03 * torch.rand(2, channels, 6, 6)
    model = qt.calibrate(qt.prepare(conv, data, target=Eve(weight_bits=12, quantizer="ti")), [data]).eval()
    assert len(np.unique(assert_all_agree(model, data[:1], tmp_path).outputs[0].values)) > 50


@pytest.mark.parametrize("bits", [8, 12])
def test_torch_settings_that_break_float_sums_change_nothing(bits):
    data = torch.randn(16, 16, 12, 12)
    float_model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3), nn.Flatten(), nn.Linear(256, 10))
    model = qt.calibrate(qt.prepare(float_model, data, target=Eve(bits)), [data]).eval()
    expected = model(data)
    with torch.autocast("cpu"):
        assert torch.equal(model(data), expected)
    with torch.backends.mkldnn.flags(enabled=False):  # torch then picks NNPACK's Winograd routine
        assert torch.equal(model(data), expected)
    torch.set_float32_matmul_precision("medium")
    try:
        assert torch.equal(model(data), expected)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(36))
def test_cuda_equals_the_cpu_in_every_tensor(seed):
    model, data = random_network(300 + seed, Eve(weight_bits=4 + seed % 9), drop_in=seed % 2)
    expected = record(model, [data]).exact().tensors
    for data_id, tensor in record(model.cuda(), [data]).exact().tensors.items():
        assert tensor.values.is_cuda
        assert tensor.format == expected[data_id].format
        assert torch.equal(tensor.values.cpu().float(), expected[data_id].values.float())
