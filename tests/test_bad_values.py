"""Values that are not finite, all zero, huge or tiny: the export is exact, or it is refused by name."""

import numpy as np
import pytest
import torch
from torch import nn

import qemu_tidl as qt
from qemu_tidl.errors import TidlError
from qemu_tidl.targets import C7x, Eve
from qemu_tidl.targets.eve.quantizer import Request
from tests.networks import Join

TARGETS = pytest.mark.parametrize("target", [Eve(), Eve(12, quantizer="ti"), C7x()], ids=["tuned", "ti", "c7x"])
NOT_FINITE = pytest.mark.parametrize("value", [torch.nan, torch.inf])


def network(weight=1.0, bias=1.0):
    body = nn.Conv2d(3, 3, 3, padding=1)
    body.weight.data *= weight
    body.bias.data.abs_().mul_(bias)
    model = nn.Sequential()
    model.add_module("block", Join(nn.Sequential(body, nn.ReLU()), nn.Identity(), torch.add))
    model.add_module("head", nn.Conv2d(3, 2, 1))
    return model.eval()


def calibrated(model, x, target):
    return qt.calibrate(qt.prepare(model, x, target=target), [x], progress=False).eval()


@pytest.fixture
def x():
    return torch.rand(4, 3, 6, 6)


@TARGETS
@NOT_FINITE
@pytest.mark.parametrize("parameter", ["weight", "bias"])
def test_parameters_that_are_not_finite(target, value, parameter, x, tmp_path):
    model, name = calibrated(network(), x, target), f"block.left.0.{parameter}"
    model.get_parameter(name).data.view(-1)[0] = value
    for use in (model, lambda x: qt.export(model, x, tmp_path), lambda x: qt.calibrate(model, [x], progress=False)):
        with pytest.raises(TidlError, match=r"block\.left\.0.*NaN"):
            use(x)
    assert not any(tmp_path.iterdir())


@TARGETS
@NOT_FINITE
def test_inputs_that_are_not_finite(target, value, x, tmp_path):
    model = calibrated(network(), x, target)
    x[0, 0, 0, 0] = value
    for use in (model, lambda x: qt.export(model, x, tmp_path), lambda x: qt.calibrate(model, [x], progress=False)):
        with pytest.raises(TidlError, match="NaN"):
            use(x)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("value", [np.nan, np.inf, 0.5, 256, -1])
def test_a_frame_that_is_no_input_integers(value, x, tmp_path):
    program = qt.load(qt.export(calibrated(network(), x, Eve()), x, tmp_path).folder)
    with pytest.raises(TidlError, match=r"input '.*': got .*, needs"), np.errstate(invalid="ignore"):
        program.run(np.full((3, 6, 6), value))


@TARGETS
def test_a_model_without_ranges(target, x, tmp_path):
    model = qt.prepare(network(), x, target=target).eval()
    with pytest.raises(TidlError, match="There are no sample frames"):
        qt.calibrate(model, [], progress=False)
    for use in (model, lambda x: qt.export(model, x, tmp_path)):
        with pytest.raises(TidlError, match="calibrate"):
            use(x)
    assert not any(tmp_path.iterdir())


def assert_exact(model, x, folder):
    program = qt.load(qt.export(model, x, folder).folder)
    frame = np.fromfile(folder / "input.bin", program.network.input_format(0).dtype).reshape(x.shape[1:])
    assert np.array_equal(program.run(frame).outputs[0].real.astype(np.float32), model(x)[0].detach())


@TARGETS
@pytest.mark.parametrize(("weight", "bias", "inputs"), [(0, 0, 1), (0, 1, 1), (1, 0, 0), (0, 0, 0), (1, -1e3, 1)])
def test_zeros_and_dead_layers(target, weight, bias, inputs, x, tmp_path):
    source = network(weight, bias)
    model = calibrated(source, x * inputs, target)
    assert_exact(model, x * inputs, tmp_path)
    expected = source(x * inputs)
    torch.testing.assert_close(model(x * inputs), expected, atol=0.05 * float(expected.detach().abs().max()), rtol=0)


@TARGETS
@pytest.mark.parametrize("size", [1e-42, 1e-12, 1e-5, 1e5, 1e12, 1e37])
@pytest.mark.parametrize("what", ["weight", "bias", "inputs", "all"])
def test_huge_and_tiny_values(target, size, what, x, tmp_path):
    weight, bias, inputs = (size if what in (name, "all") else 1.0 for name in ("weight", "bias", "inputs"))
    source, x = network(weight, bias), x * inputs
    try:
        model = calibrated(source, x, target)
        result = qt.export(model, x, tmp_path)
    except TidlError as error:
        assert any(name in str(error) for name in ("block", "head", "input", "add", "float model returns NaN")), error
        assert "fault in qemu_tidl" not in str(error) and not any(tmp_path.iterdir())
    else:
        assert_exact(model, x, tmp_path)
        expected = source(x).detach().double()
        assert result.warnings or (model(x) - expected).abs().max() < 0.1 * expected.abs().max()


@pytest.mark.parametrize("slopes", [[1e20] * 3, [0, 1, 1000]])
def test_slopes_that_no_scale_holds(slopes, x):
    model = nn.Sequential(nn.BatchNorm2d(3), nn.PReLU(3)).eval()
    model[1].weight.data.copy_(torch.tensor(slopes))
    with pytest.raises(TidlError, match=r"'0'.*its PReLU slopes span"):
        calibrated(model, x, Eve())


def test_an_all_zero_range_stays_within_32_bits():
    assert Request(None, [], None, (0.0, 0.0), 8).accumulator_range(2**40) == (0, 2**31 - 1)
