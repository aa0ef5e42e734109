"""On C7x too, `eval()`, the export folder and an independent compiler agree in every tensor."""

import numpy as np
import pytest
import torch
from torch import nn

import qemu_tidl as qt
from qemu_tidl.graph import ops
from qemu_tidl.nn.recording import record
from qemu_tidl.targets import C7x
from qemu_tidl.targets.c7x.device import SOCS
from tests.c7x_reference import Reference
from tests.networks import Function, Join, Swap, cat, random_network

TARGETS = [
    C7x("am68a"),
    C7x("tda4vm", scale_type=1),
    C7x("am69a", 16),
    C7x("tda4vm", 16, 1),
    C7x("tda4vm"),
    C7x("am62a", firmware="10_00"),
    C7x("am68a", firmware="09_02"),
    C7x("am69a", 16, firmware="10_01_04_00"),
]
EVERY_SETTING = [
    C7x(soc, bits, scale_type)
    for soc in SOCS
    for scale_type in ((0, 1) if soc == "tda4vm" else (0, 1, 4))
    for bits in (8, 16)
]


def is_in_reference(layer):
    """TI's recorded layers and test_blocks.py cover what the tests' own compiler lacks."""
    op = layer.op
    if isinstance(op, ops.Eltwise):
        return op.kind in ("sum", "product") and not op.broadcasts
    return not isinstance(op, ops.AxisSoftmax | ops.Reshape | ops.Transpose | ops.Pad | ops.Part)


def calibrated(model, data, target):
    return qt.calibrate(qt.prepare(model, data, target=target), [data], methods=(), progress=False).eval()


def runnable_network(seed, target, **options):
    """The first random network from this seed on that holds nothing which the target refuses."""
    for attempt in range(seed, seed + 50_000, 1000):
        try:
            model, data = random_network(attempt, target, calibrate=False, **options)
        except qt.TidlError:
            continue
        graph = record(model, [data]).graph
        is_known = all(map(is_in_reference, graph.layers))
        if is_known and not any(finding.severity == "error" for finding in target.violations(graph)):
            return qt.calibrate(model, [data], methods=(), progress=False), data
    raise AssertionError("every network was refused")


def assert_all_agree(model, frame, folder):
    """`eval()`, the export, the stand-in for TI's compiler on the bare files, and the tests' own compiler."""
    result, recording = qt.export(model, frame, folder), record(model, [frame]).exact()
    program, soc = qt.load(folder), recording.target.soc
    integers = np.fromfile(folder / "input.bin", program.network.formats[0].dtype).reshape(program.graph.shapes[0])
    assert np.array_equal(program.quantize(frame), integers)
    trace, compiled = program.run(integers), qt.load(folder, soc=soc).run(integers)
    reference = Reference(folder, soc).run(frame[0].numpy())
    for data_id, tensor in recording.tensors.items():
        name, graph = recording.graph.tensor_name(data_id), recording.graph
        if not (graph.consumers[data_id] or data_id in graph.outputs):
            continue  # a part that nothing reads is not exported
        traced = trace[data_id if data_id in trace else name]
        assert np.array_equal(traced.values.ravel(), tensor.values[0].numpy().ravel()), name
        if not isinstance(graph.producers[data_id].op, ops.Flatten):
            values, *form = next(
                reference[x] for x in (name, f"{name}~", f"{name}:map", f"{name}~:map") if x in reference
            )
            assert [traced.format.inverse_scale, traced.format.zero_point, traced.format.signed] == form, name
            assert np.array_equal(traced.values.ravel(), values.ravel()), name
    for data_id, traced in trace.items():
        assert np.array_equal(compiled[program.network.file_name(data_id)].values, traced.values), traced.name
    # With gradients on, `eval()` takes other kernels to the same values.
    assert np.array_equal(model(frame).detach().numpy().ravel(), trace.outputs[0].real.ravel())
    return result, trace


@pytest.mark.parametrize("seed", range(112))
def test_random_networks(seed, tmp_path):
    targets = EVERY_SETTING + TARGETS
    model, data = runnable_network(seed, targets[seed % len(targets)], drop_in=seed % 2)
    assert_all_agree(model, data[:1] * (1 + seed % 3), tmp_path)  # larger frames saturate


def every_layer():
    def block(inputs, outputs, *rest, **options):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, **options), nn.BatchNorm2d(outputs), *rest)

    return nn.Sequential(
        block(3, 8, nn.ReLU6(), stride=2),
        Join(block(8, 8, groups=8), block(8, 8), Function(torch.add)),
        nn.MaxPool2d(3, 2, 1),
        nn.Upsample(scale_factor=2),
        Join(block(8, 8), block(8, 8, nn.ReLU()), Function(torch.mul)),
        Join(block(8, 4), block(8, 4, nn.ReLU()), Function(lambda a, b: torch.cat([a, b], 2))),
        block(4, 8),
        Swap(Function(lambda x: x.split([3, 5], 1)), Function(cat)),
        nn.Upsample(scale_factor=4, mode="bilinear"),
        nn.AvgPool2d(3, 2),
        nn.LeakyReLU(0.2),
        block(8, 8, nn.ReLU(), stride=2),
        nn.ConvTranspose2d(8, 4, 2, 2),
        block(4, 16, nn.ReLU()),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 5),
    ).eval()


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_every_layer_is_exact_and_close_to_float_and_to_onnxruntime(target, tmp_path):
    float_model, data = every_layer(), torch.randn(4, 3, 12, 12)
    model = calibrated(float_model, data, target)
    result, _ = assert_all_agree(model, data[:1], tmp_path)
    expected = float_model(data)
    assert (model(data) - expected).norm() < 0.04 * expected.norm()
    assert result.onnx_error < 0.03


@pytest.mark.parametrize(
    "names", [["0.0"], ["1.left.1", "14", "16"], ["2"], ["6.0", "10"], ["5.left.0", "12"]], ids=str
)
@pytest.mark.parametrize(("soc", "scale_type"), [("tda4vm", 0), ("tda4vm", 1), ("am68a", 4)])
def test_mixed_precision(names, soc, scale_type, tmp_path):
    float_model, data = every_layer(), torch.randn(4, 3, 12, 12)
    model = calibrated(float_model, data, C7x(soc, scale_type=scale_type, layers_16bit=names))
    _, trace = assert_all_agree(model, data[:1], tmp_path)
    assert {
        trace[layer.name].format.bits for layer in trace.network.graph.layers if set(names) & set(layer.sources)
    } == {16}
    assert {tensor.format.bits for tensor in trace.values()} == {8, 16}
    assert (model(data) - float_model(data)).norm() < 0.06 * float_model(data).norm()


@pytest.mark.parametrize(
    ("layer", "target", "evidence"),
    [
        (nn.ConvTranspose2d(4, 4, 2, 2), C7x(), "exact"),
        (nn.ConvTranspose2d(4, 4, 2, 2), C7x(bits=16), "consistent"),
        (nn.Conv2d(4, 4, 1), C7x("tda4vm", layers_16bit=["0"]), "exact"),
        (nn.Sequential(nn.MaxPool2d(2), nn.BatchNorm2d(4)), C7x("tda4vm", layers_16bit=["0"]), "consistent"),
    ],
)
def test_only_what_tis_records_show_is_called_exact(layer, target, evidence, tmp_path):
    data = torch.randn(2, 3, 4, 4)
    model = calibrated(nn.Sequential(nn.Conv2d(3, 4, 1), layer).eval(), data, target)
    assert str(qt.export(model, data, tmp_path).evidence) == evidence


@pytest.mark.parametrize(("weight", "bias"), [(0, 0), (0.01, -1000), (-1, -4)])
@pytest.mark.parametrize("scale_type", [0, 1])
def test_a_dead_layer_that_narrows_shifts_by_at_least_8(weight, bias, scale_type, tmp_path):
    float_model, data = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1), nn.ReLU()), torch.randn(2, 3, 4, 4)
    nn.init.constant_(float_model[1].weight, weight), nn.init.constant_(float_model[1].bias, bias)
    model = calibrated(float_model, data, C7x("tda4vm", scale_type=scale_type, layers_16bit=["0"]))
    assert assert_all_agree(model, data[:1], tmp_path)[1].network.records[2].formula.shift >= 8


@pytest.mark.parametrize("gain", [0, 1e-7, 1e-5, 1e-3])
@pytest.mark.parametrize("target", [C7x(), C7x("tda4vm"), C7x(bits=16)], ids=str)
def test_a_residual_branch_that_starts_at_zero_may_end_in_a_prelu(gain, target, tmp_path):
    branch, data = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.LeakyReLU()), torch.randn(2, 3, 4, 4)
    nn.init.constant_(branch[1].weight, gain)
    float_model = nn.Sequential(nn.Conv2d(3, 4, 1), Join(branch, nn.Identity(), Function(torch.add))).eval()
    model = calibrated(float_model, data, target)
    assert_all_agree(model, data[:1], tmp_path)
    assert (model(data) - float_model(data)).norm() < 0.04 * float_model(data).norm()


@pytest.mark.parametrize("join", [torch.add, lambda a, b: torch.cat([a, b], 1)])
def test_under_free_scales_a_join_keeps_the_gain_of_each_input(join, tmp_path):
    data = torch.randn(8, 3, 8, 8)
    for ratio in np.geomspace(1, 8, 12):
        left, right = nn.Conv2d(3, 4, 1, bias=False), nn.Conv2d(3, 4, 1, bias=False)
        right.weight.data *= ratio
        network = record(calibrated(Join(left, right, Function(join)), data, C7x("tda4vm")), [data]).exact().network
        layer, formula = list(network)[-1]
        for gain, data_id in zip(formula.gains, layer.inputs, strict=True):
            assert gain * network.formats[data_id].inverse_scale > 0.98 * formula.accumulator_scale


def test_a_relu6_behind_an_add_still_cuts_off_at_6(tmp_path):
    float_model = nn.Sequential(Join(nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 1), Function(torch.add)), nn.ReLU6())
    model = calibrated(float_model, data := 20 * torch.randn(8, 3, 8, 8), C7x("tda4vm"))
    assert 5.95 < model(data).max() <= 6


@pytest.mark.parametrize("size", [1, 0.1, 0.01])
def test_a_leaky_relu_that_sees_only_negative_values(size, tmp_path):
    float_model, data = nn.Sequential(nn.Conv2d(3, 4, 1), nn.LeakyReLU(), nn.Conv2d(4, 4, 1)), torch.rand(2, 3, 4, 4)
    nn.init.constant_(float_model[0].weight, -0.02 * size), nn.init.constant_(float_model[0].bias, -0.01 * size)
    assert_all_agree(calibrated(float_model, data, C7x()), data[:1], tmp_path)


def test_a_concat_that_takes_over_a_signed_format_gets_no_clip_from_zero(tmp_path):
    swap = Swap(Function(lambda x: x.split(2, 1)), Function(cat))
    float_model, data = nn.Sequential(nn.Conv2d(3, 4, 1), nn.PReLU(), swap, nn.Conv2d(4, 2, 1)), torch.rand(2, 3, 4, 4)
    nn.init.constant_(float_model[0].bias, 5)
    model = calibrated(float_model, data, C7x())
    assert_all_agree(model, -30 * data[:1].sign() * float_model[0].weight[0].sign().detach(), tmp_path)


@pytest.mark.parametrize("target", TARGETS[:5], ids=str)
def test_faint_and_empty_channels_keep_their_bias(target, tmp_path):
    float_model, data = nn.Sequential(nn.Conv2d(4, 6, 3), nn.Conv2d(6, 6, 1)), torch.randn(2, 4, 8, 8)
    float_model[0].weight.data *= torch.tensor([1, 1e-3, 1e-5, 1e-9, 1e-25, 0]).view(-1, 1, 1, 1)
    model = calibrated(float_model, data, target)
    assert_all_agree(model, data[:1], tmp_path)
    assert (model(data) - float_model(data)).norm() < 0.04 * float_model(data).norm()


@pytest.mark.parametrize("cancels", [True, False])
@pytest.mark.parametrize("target", TARGETS[:4], ids=str)
def test_sums_beyond_float32_stay_exact(target, cancels, tmp_path):
    conv, data = nn.Conv2d(256, 4, 3, padding=1), 0.97 + 0.03 * torch.rand(2, 256, 5, 5)
    conv.weight.data = 1 + 0.01 * torch.randn_like(conv.weight)
    conv.weight.data[:, 128:] *= -1 if cancels else 1
    assert_all_agree(calibrated(nn.Sequential(nn.ReLU(), conv), data, target), data[:1], tmp_path)


@pytest.mark.parametrize("target", TARGETS[:2], ids=str)
def test_the_tuned_calibration_and_training_stay_exact(target, tmp_path):
    data, layers = torch.randn(8, 3, 12, 12), every_layer()
    float_model = nn.Sequential(*layers[:2], nn.Conv2d(8, 16, 1), nn.ReLU(), *layers[-3:])
    model = qt.calibrate(qt.prepare(float_model, data, target=target), [data], progress=False)
    assert_all_agree(model.eval(), data[:1], tmp_path)
    optimizer, labels, losses = torch.optim.Adam(model.train().parameters(), 1e-2), torch.arange(8) % 2, []
    for _ in range(40):
        losses.append(nn.functional.cross_entropy(model(data), labels))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert_all_agree(model.eval(), data[:1], tmp_path)


def test_the_input_converter_rounds_halves_away_from_zero(tmp_path):
    frame = torch.tensor([-255.0, -3, -1, 1, 3, 255]).view(1, 1, 2, 3)
    _, trace = assert_all_agree(calibrated(nn.Conv2d(1, 1, 1), frame, C7x("tda4vm")), frame, tmp_path)
    assert trace[0].values.ravel().tolist() == [-128, -2, -1, 1, 2, 127]


@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(28))
def test_cuda_equals_the_cpu_in_every_tensor(seed):
    model, data = runnable_network(300 + seed, TARGETS[seed % len(TARGETS)], drop_in=seed % 2)
    expected = record(model, [data]).exact().tensors
    for data_id, tensor in record(model.cuda(), [data]).exact().tensors.items():
        assert tensor.format == expected[data_id].format
        assert torch.equal(tensor.values.cpu().float(), expected[data_id].values.float())
    assert model.train()(data.cuda()).isfinite().all()


@pytest.mark.parametrize("bits", [8, 16])
def test_relu6_cuts_off_at_six_with_power_of_two_scales(bits, tmp_path):
    layers = nn.Conv2d(3, 8, 3), nn.ReLU6(), nn.Conv2d(8, 8, 1), nn.ReLU6(), nn.AvgPool2d(2), nn.Conv2d(8, 4, 1)
    float_model, data = nn.Sequential(*layers), 10 * torch.randn(4, 3, 10, 10)
    layers[2].weight.data *= 4
    model = calibrated(float_model, data, C7x("tda4vm", bits, scale_type=1))
    assert_all_agree(model, data[:1], tmp_path)
    at_eight = nn.Sequential(*(nn.Hardtanh(0, 8) if isinstance(layer, nn.ReLU6) else layer for layer in layers))
    expected = float_model(data)
    assert (model(data) - expected).norm() < (at_eight(data) - expected).norm() / (5 if bits == 8 else 200)
