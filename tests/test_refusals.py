"""A refusal names the user's module or line, says what is true of the device, and hides no other finding."""

import re

import onnx
import pytest
import torch
from onnx import helper
from torch import nn

import qemu_tidl as qt
from tests.networks import Function
from tests.test_prepare import Model, conv
from tests.trainees import TARGETS

EXAMPLE = torch.ones(2, 3, 8, 8)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_check_lists_every_finding_with_its_module_or_line(target):
    def body(m, x):
        maps = [m.gate(x), m.picky(m.conv(x))]
        return torch.cat([each.flatten(2).cumsum(2) for each in maps], 2).flip(1).transpose(1, 2)

    model = Model(body, gate=nn.Softplus(), picky=Function(lambda x: x if x.sum() > 0 else -x), conv=conv(3, 2))
    errors = qt.check(model, EXAMPLE, target=target).errors
    on_eve = ["gate", "picky", "flatten", "cumsum", "flatten#2", "cumsum#2", "cat", "flip", "transpose"]
    elsewhere = ["gate", "picky", "cumsum", "cumsum#2", "flip"]
    assert [error.layer for error in errors] == (on_eve if target.name == "eve" else elsewhere)
    assert all(re.search(r"test_refusals.py:\d+", error.problem) for error in errors[1:])
    assert qt.check(model, EXAMPLE, target=target, cut_after=["conv"]).ok


def test_check_lists_every_finding_of_drop_ins():
    layers = qt.nn.Conv2d(3, 4, 1), qt.nn.AdaptiveAvgPool2d(3), qt.nn.Upsample(scale_factor=2, mode="bicubic")
    assert [error.layer for error in qt.check(nn.Sequential(*layers), EXAMPLE).errors] == ["1", "2"]


def test_check_gives_a_finding_for_code_that_cannot_be_traced():
    (error,) = qt.check(Model(lambda m, x: x if x.sum() > 0 else -x), EXAMPLE).errors
    assert re.search(r"test_refusals.py:\d+", error.problem)


BODIES = [
    lambda m, x: x.sigmoid(),
    lambda m, x: x @ x,
    lambda m, x: x.clamp(-1, 1),
    lambda m, x: x / (x.relu() + 1),
    lambda m, x: x.view(-1, 4, 16, 8),
    lambda m, x: x.softmax(1),
    lambda m, x: x[:, :, ::2],
    lambda m, x: x + torch.rand(8, 8, generator=torch.Generator().manual_seed(0)),
]


@pytest.mark.parametrize("body", BODIES)
def test_what_tidl_rt_has_is_not_blamed_on_the_device(body):
    for error in qt.check(Model(body), EXAMPLE, target=TARGETS["am68a"]).errors:
        assert "qemu_tidl" in error.problem and "the device" not in error.problem


def test_what_tidl_1_lacks_is_blamed_on_the_device():
    problems = [qt.check(Model(body), EXAMPLE).errors[0].problem for body in BODIES[:2]]
    assert "the device has no 'sigmoid'" in problems[0] and "the device has no 'bmm'" in problems[1]


def test_an_onnx_operator_that_tidl_rt_has(tmp_path):
    ports = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (1, 3, 8, 8))] for name in "xy"]
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s"], ["q"], "quantize"),
        helper.make_node("DequantizeLinear", ["q", "s"], ["y"], "back"),
    ]
    graph = helper.make_graph(nodes, "g", *ports, [helper.make_tensor("s", onnx.TensorProto.FLOAT, (), [0.1])])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), tmp_path / "m.onnx")
    errors = qt.check(tmp_path / "m.onnx", target=TARGETS["am68a"]).errors
    assert errors[0].layer == "quantize" and errors[0].problem.startswith("qemu_tidl emulates no 'QuantizeLinear")


@pytest.mark.parametrize(
    ("build", "target", "problem"),
    [
        (lambda **own: qt.nn.Upsample(scale_factor=2, mode="bilinear", **own), "eve", "no bilinear resize"),
        (lambda **own: qt.nn.Conv2d(3, 4, 3, stride=3, **own), "eve", "its stride is"),
        (lambda **own: qt.nn.Conv2d(3, 4, 9, padding=4, **own), "am68a", "takes no convolution"),
    ],
)
def test_a_drop_in_that_cannot_be_exported_is_refused_at_its_first_call(build, target, problem):
    with pytest.raises(qt.TidlError, match=problem):
        build(target=TARGETS[target])(EXAMPLE)


@pytest.mark.parametrize("target", [TARGETS["am68a"], TARGETS["tda4vm"], qt.targets.C7x(bits=16)], ids=str)
def test_an_argmax_over_300_channels_works_or_is_refused(target, tmp_path):
    model, frames = nn.Sequential(nn.Conv2d(3, 300, 1), Function(lambda x: x.argmax(1))), torch.randn(8, 3, 4, 4)
    if target.bits == 8:
        with pytest.raises(qt.TidlError, match="300 indices do not fit 8 bits"):
            qt.prepare(model, frames, target=target)
    else:
        prepared = qt.calibrate(qt.prepare(model, frames, target=target), [frames]).eval()
        assert (prepared(frames) == model(frames)).float().mean() > 0.95
        assert qt.export(prepared, frames, tmp_path).values_checked


@pytest.mark.parametrize(
    "call",
    [
        lambda p: qt.export(p, EXAMPLE, "again"),
        lambda p: qt.calibrate(p, [EXAMPLE]),
        qt.freeze,
        lambda p: qt.prune(p, 0.5, EXAMPLE),
    ],
)
def test_a_program_is_no_model(call, tmp_path):
    frames = torch.rand(8, 3, 8, 8)
    qt.export(qt.calibrate(qt.prepare(Model(lambda m, x: x), frames), [frames]), frames, tmp_path)
    with pytest.raises(qt.TidlError, match=r"torch model.*got a Program"):
        call(qt.load(tmp_path))
