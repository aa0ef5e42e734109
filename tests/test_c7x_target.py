"""The C7x target's settings, limits, files and closed forms."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import qemu_tidl as qt
from benchmarks import models
from qemu_tidl.cli.options import target_of
from qemu_tidl.fixed.arrays import rounded_away
from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.grid import Grid
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Layer
from qemu_tidl.runtime.integer_layer import IntegerLayer
from qemu_tidl.targets import C7x, Eve
from qemu_tidl.targets.base import Formula, Operand
from qemu_tidl.targets.c7x.multiplier_path import fit
from tests import c7x_reference
from tests.networks import Function
from tests.test_c7x_exactness import assert_all_agree, calibrated, every_layer


def test_each_soc_has_its_own_default_and_takes_its_other_names():
    assert [C7x(soc).scale_type for soc in ("tda4vm", "am62a", "am67a", "am68a", "am69a")] == [0, 4, 4, 4, 4]
    assert C7x(" J721E ", firmware="11.1") == C7x("tda4vm", firmware="11_01_00_00")
    assert [target_of("AM62A", 16), target_of("eve", None), target_of(None, None)] == [C7x("am62a", 16), Eve(), None]


@pytest.mark.parametrize(
    "settings", [{"soc": "tda2"}, {"bits": 12}, {"scale_type": 4, "soc": "tda4vm"}, {"firmware": "latest"}]
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(qt.TidlError, match=f"C7x's {next(iter(settings))} is"):
        C7x(**settings)


@pytest.mark.parametrize(
    ("layer", "target", "message"),
    [
        (nn.Conv2d(4, 4, 3, (1, 5)), C7x(), "strides are 1 and 5"),
        (nn.Conv2d(4, 4, 9), C7x(), "at most 7x7"),
        (nn.Conv2d(4, 4, 11, 4), C7x(), "no convolution of 11x11 stride 4"),
        (nn.Conv2d(4, 4, 12, 12), C7x(bits=16), "takes a patch embedding apart"),
        (nn.Conv2d(4, 4, 9, groups=4), C7x(), "depthwise"),
        (nn.Conv2d(4, 4, 3, padding=40, dilation=40), C7x("am62a"), "pads a map of 36 columns by 40"),
        (nn.Conv2d(4, 4, 3, padding=65, dilation=65, groups=4), C7x(), "the limit is 64"),
        (nn.ConvTranspose2d(4, 4, 3, 3), C7x(), "no deconvolution of 3x3 stride 3"),
        (nn.ConvTranspose2d(4, 4, 2, 2), C7x("am67a", 16), "no 16-bit deconvolution"),
        (nn.AvgPool2d(11), C7x(), "no average pool of 11x11"),
        (nn.MaxPool2d(5), C7x(), "no max pool of 5x5 stride 5"),
        (nn.Upsample(scale_factor=9), C7x(), "power of two"),
        (nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True), C7x(), "align_corners"),
        (nn.Sequential(nn.Conv2d(4, 300, 1), Function(lambda x: x.argmax(1))), C7x(), "300 indices do not fit"),
        (nn.ReLU(), C7x(layers_16bit="input"), "input: layers_16bit needs it at 16 bits"),
        (nn.ReLU(), C7x(layers_16bit="stem"), "stem: layers_16bit names it"),
    ],
)
def test_what_the_device_cannot_run_is_refused(layer, target, message):
    with pytest.raises(qt.TidlError, match=message):
        qt.prepare(nn.Sequential(nn.Conv2d(3, 4, 1), layer), torch.rand(1, 3, 36, 36), target=target)


def test_the_closed_form_equals_the_search_for_a_multiplier():
    halfway = [(m + 0.5) / 2**n for m in (1, 128, 129, 254, 255) for n in (0, 9, 40)]
    ratios = np.array([*halfway, 1, 2**-21, 2**-45, 300, *2 ** np.random.default_rng(0).uniform(-36, 8, 100)], "f4")
    assert list(zip(*fit(ratios), strict=True)) == [c7x_reference.fit(ratio) for ratio in ratios]


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_rounding_away_from_zero_at_its_edges(wrap):
    values = np.array([0.49999997, 0.5, 1.5, 2.5, 8388609, 0], np.float32)
    for sign in (1, -1):
        assert rounded_away(wrap(values * sign)).tolist() == [sign * n for n in (0, 1, 2, 3, 8388609, 0)]


def test_a_product_beyond_float64_is_exact():
    tie = -(-(2**52 + 2**44) // 255)  # the first accumulator that rounds up to 129
    formula = Formula(Format(1, True, 16), gains=(1, 1), bias=np.array([tie * 128.0]), multiplier=255, shift=52)
    operands = [Operand(Format(1, True, 16), (1, 1, 400))] * 2
    x = torch.arange(-300.0, 100).view(1, 1, 1, -1)
    (levels,) = IntegerLayer(Layer("sum", ops.Eltwise("sum")), formula, operands)([x, x * 0])
    assert levels.ravel().tolist() == [c7x_reference.rs((tie * 128 + n) * 255, 52) for n in range(-300, 100)]
    assert len(levels.unique()) == 2


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (C7x("tda4vm", scale_type=1), {"quantization_scale_type": 1, "prequantized_model": 0}),
        (C7x("am68a"), {"quantization_scale_type": 4, "prequantized_model": 1}),
        (C7x("am68a", 16), {"quantization_scale_type": 4, "prequantized_model": 0}),
        (C7x("am68a", layers_16bit=["3"]), {"output_feature_16bit_names_list": "3:map,3,"}),
    ],
)
def test_the_folder_holds_what_the_compiler_needs(target, options, tmp_path):
    data = torch.randn(2, 3, 8, 6)
    float_model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(96, 5))
    qt.export(calibrated(float_model, data, target), data, tmp_path)
    onnx.checker.check_model(model := onnx.load(tmp_path / "model.onnx"), full_check=True)
    assert {node.op_type for node in model.graph.node} == {"Conv", "Clip", "Reshape"}
    assert {x.name for x in [*model.graph.value_info, *model.graph.output]} == {x.output[0] for x in model.graph.node}
    written = json.loads((tmp_path / "compile_options.json").read_text())
    assert (written["tensor_bits"], written["accuracy_level"]) == (target.bits, 0)
    options |= {"add_data_convert_ops": 3, "calibration_frames": 1, "quant_params_proto_path": "qparams.prototxt"}
    assert {key: written[f"advanced_options:{key}"] for key in options} == options
    trace = tmp_path / "traces" / "tidl_trace_0001_0001_0001_00001_00004_00004x00006.y"
    assert trace.stat().st_size == 4 * 4 * 6 * target.bits // 8
    assert qt.load(tmp_path).network.target == target


def test_snapped_weights_leave_the_multiplier_no_error(tmp_path):
    data = torch.randn(2, 3, 8, 8)
    qt.export(calibrated(nn.Conv2d(3, 64, 3), data, C7x()), data, tmp_path)
    formula = qt.load(tmp_path).network.formulas[1]
    assert (np.abs(formula.weight).max((1, 2, 3)) == 127).all()
    assert np.allclose(formula.gain * formula.accumulator_scale, formula.output.inverse_scale, rtol=1e-6)


def test_export_notices_when_the_compiler_would_derive_other_integers(tmp_path, monkeypatch):
    float_model, data = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 8, 8)
    model = calibrated(float_model, data, C7x())
    # Weights that stop short of 127, which the compiler stretches again.
    codes = Grid.codes
    monkeypatch.setattr(Grid, "codes", lambda grid, x: codes(grid, x * 0.8 if grid.round_add is None else x))
    with pytest.raises(qt.TidlError, match=r"differ from layer .* weights"):
        qt.export(model, data, tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_large_bias_survives_on_tda4vm(tmp_path):
    float_model, data = nn.Conv2d(64, 8, 3), torch.rand(2, 64, 6, 6)
    float_model.bias.data = torch.linspace(-0.25, 0.25, 8)  # four times the largest weight times the largest input
    model = calibrated(float_model, data, C7x("tda4vm", scale_type=1))
    result, _ = assert_all_agree(model, data[:1], tmp_path)
    assert not result.warnings
    assert (model(data) - float_model(data)).norm() < 0.1 * float_model(data).norm()
    float_model.bias.data *= 30
    result = qt.export(calibrated(float_model, data, C7x("tda4vm", scale_type=1)), data, tmp_path)
    assert [finding.code for finding in result.warnings] == ["bias-saturates", "far-from-float"]


def test_a_detection_heads_prior_survives_on_tda4vm_by_default(tmp_path):
    float_model, data = nn.Conv2d(16, 4, 3), torch.rand(4, 16, 8, 8)
    nn.init.normal_(float_model.weight, std=0.01)
    nn.init.constant_(float_model.bias, -4.6)
    model = calibrated(float_model, data, C7x("tda4vm"))
    assert_all_agree(model, data[:1], tmp_path)
    assert abs(model(data).mean() - float_model(data).mean()) < 0.05


@pytest.mark.parametrize("bias", [0.5, 1e5])
def test_a_prelu_keeps_its_scale_before_a_large_bias(bias, tmp_path):
    float_model, data = nn.Sequential(nn.Conv2d(3, 4, 1), nn.PReLU(), nn.Conv2d(4, 4, 1)), torch.rand(2, 3, 6, 6)
    float_model[2].bias.data.fill_(bias)
    _, trace = assert_all_agree(calibrated(float_model, data, C7x()), data[:1], tmp_path)
    # A narrower range undoes the compiler's headroom as far as it can. Beyond that, a copy hides the bias.
    assert ("1.copy" in [tensor.name for tensor in trace.values()]) == (bias > 100)
    assert bias > 100 or trace.network.records[2].declared.range.high < trace["1"].real.max()


def test_drop_ins_that_never_met_their_neighbours_export_what_eval_then_computes(tmp_path):
    model = nn.Sequential(qt.nn.Conv2d(3, 4, 3, target=C7x()), qt.nn.Conv2d(4, 4, 1))
    data = torch.rand(4, 3, 8, 8)
    model(data)
    with pytest.warns(UserWarning, match="without knowing their neighbours"):
        result, trace = assert_all_agree(model.eval(), data[:1], tmp_path)
    assert [finding.code for finding in result.warnings] == ["respecialized"]
    assert trace["0"].format.zero_point


def test_a_drop_in_with_two_different_places_is_refused(tmp_path):
    shared, data = qt.nn.Conv2d(3, 3, 1), torch.randn(2, 3, 4, 4)
    model = qt.calibrate(nn.Sequential(qt.nn.Input(target=C7x()), shared, shared), [data], methods=(), progress=False)
    with pytest.raises(qt.TidlError, match="is called in several places"):
        qt.export(model, data, tmp_path)


def test_a_folder_is_read_without_torch(tmp_path):
    data = torch.randn(2, 3, 12, 12)
    qt.export(calibrated(every_layer(), data, C7x()), data, tmp_path)
    code = "import sys; from qemu_tidl.targets.folder import read_network as read; read(sys.argv[1]).formulas"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules", tmp_path], check=True)


@pytest.mark.parametrize(("name", "soc"), [("resnet18", "tda4vm"), ("mobilenet_v2", "am68a")])
def test_unmodified_classifiers_train_and_export(name, soc, tmp_path):
    data = torch.randn(4, 3, 64, 64)
    model = qt.prepare(getattr(models, name)(10), data, target=C7x(soc)).train()
    nn.functional.cross_entropy(model(data), torch.arange(4)).backward()
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in model.parameters())
    torch.optim.SGD(model.parameters(), 1e-3).step()
    qt.export(model, data, tmp_path)
    program = qt.load(tmp_path)
    frame = np.fromfile(tmp_path / "input.bin", np.int8).reshape(3, 64, 64)
    with torch.no_grad():
        assert np.array_equal(program.run(frame).outputs[0].real.ravel(), model.eval()(data[:1]).numpy().ravel())


@pytest.mark.parametrize("soc", ["am68a", "tda4vm"])
def test_what_an_activation_cuts_off_does_not_count_as_saturated(soc, tmp_path):
    data = torch.randn(1, 3, 8, 8)
    qt.export(calibrated(nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU()), data, C7x(soc)), data, tmp_path)
    frame, stream = np.fromfile(tmp_path / "input.bin", np.int8).reshape(3, 8, 8), qt.load(tmp_path).stream()
    assert stream.run(frame)[1].saturated <= 1
    assert stream.run(np.where(frame > 0, 127, -128))[1].saturated > 10


def test_the_input_keeps_its_scale_before_a_large_bias(tmp_path):
    float_model, data = nn.Conv2d(3, 4, 1), 12 * torch.rand(2, 3, 6, 6)
    float_model.bias.data.fill_(20)
    _, trace = assert_all_agree(calibrated(float_model, data, C7x("tda4vm", scale_type=0)), data[:1], tmp_path)
    assert trace[0].format.inverse_scale == 8
    assert trace.network.records[0].declared.range.high < 8
