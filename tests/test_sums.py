"""Each fast way of summing, against float64, on the values that would expose it."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from qemu_tidl.cpu.byte_sums import byte_sum, int8_is_exact
from qemu_tidl.cpu.fused_stage import fused_stage
from qemu_tidl.cpu.geometry import Geometry
from qemu_tidl.cpu.packed_sums import packed_is_exact, packed_sum
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.window import Window
from qemu_tidl.runtime.operations import argmax, linear
from qemu_tidl.runtime.weights import Weights


def random_conv(chance):
    def pair(*choices):
        return chance.choice(choices), chance.choice(choices)

    groups = chance.choice([1, 1, 2, 8])
    window = Window(pair(1, 2, 3, 5), pair(1, 2), pair(0, 1, 4), pair(1, 2))
    return ops.Conv(groups * chance.choice([1, 3, 40]), groups * chance.choice([1, 5, 16]), window, groups)


def weights_of(kind, shape):
    low, high = {"int8": (-128, 127), "outliers": (-90, 127), "shifted": (-127, 128), "one-sided": (0, 255)}.get(
        kind, (-1500, 2595)
    )
    weight = torch.randint(2, shape).float() * (high - low) + low
    if kind == "outliers":
        weight.view(-1)[torch.randint(weight.numel(), (6,))] = 165
    return weight


@pytest.mark.parametrize("kind", ["int8", "outliers", "shifted", "one-sided", "12 bits"])
def test_sums_are_exact(kind):
    chance = random.Random(kind)
    for op in [random_conv(chance) for _ in range(30)] + [ops.Dense(1024, 512)]:
        format = Format(1, chance.random() < 0.5, zero_point=chance.choice([0, 0, 7]))
        shape = (2, op.in_channels, 11, 13) if isinstance(op, ops.Conv) else (2, 1, 1, 1024)
        x = torch.randint(2, shape).float() * (format.high - format.low) + format.low
        weight, bias = weights_of(kind, op.weight_shape), torch.randint(-9999, 9999, op.weight_shape[:1]).float()
        expected = linear(op, x.double() - format.zero_point, weight.double(), bias.double())
        for values in (x, x.to(torch.int8 if format.signed else torch.uint8)):
            assert torch.equal(Weights(op, weight, format).sums(values, bias, 9999, True).double(), expected), op


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("peak", [20, 100, 250, 450])
def test_float_sums_in_parts_are_exact_where_halves_cancel(peak, groups):
    if not packed_is_exact():
        pytest.skip("this torch has no packed float routines")
    weight = torch.randint(peak - 9, peak, (8, 240, 3, 3)).float()
    weight[:, 120:] *= -1
    weight[0].abs_()  # so that one channel's sums pass 2^24
    x, bias = torch.randint(250, 256, (2, 240 * groups, 5, 5), dtype=torch.uint8), torch.arange(8.0)
    expected = torch.conv2d(x.double(), weight.double(), bias.double(), groups=groups)
    kernel = packed_sum(weight, Geometry((1, 1), (0, 0), (1, 1), groups), Format(1, False))
    assert torch.equal(kernel(x, bias, 8, wide=True).double(), expected)
    assert torch.equal(kernel(x, bias, 8, wide=False), expected.float())


@pytest.mark.parametrize("isa", ["AVX2", "AVX512_CORE"])
def test_sums_are_exact_on_a_cpu_without_vnni(isa):
    """oneDNN's int8 routines are silently wrong there, so the self-test must turn them off."""
    script = (
        "from qemu_tidl.cpu.byte_sums import int8_is_exact; from tests.test_sums import test_sums_are_exact as run;"
        "assert not int8_is_exact(); run('int8'); run('12 bits')"
    )
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": isa, "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("channels", [4, 200])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_argmax_takes_the_first_or_the_last_of_equals(dtype, channels):
    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min, limits.max, 5], dtype=dtype)[torch.randint(3, (2, channels, 16, 16))]
    assert argmax(x)[:, 0].tolist() == x.numpy().argmax(1).tolist()
    assert argmax(x, last_wins=True)[:, 0].tolist() == (channels - 1 - x.numpy()[:, ::-1].argmax(1)).tolist()


@pytest.mark.parametrize("groups", [1, 16], ids=["dense", "depthwise"])
@pytest.mark.parametrize("signed", [False, True])
def test_the_fused_output_stage_is_exact_on_every_sum(signed, groups):
    if not int8_is_exact():
        pytest.skip("this CPU has no exact int8 routines")
    chance, output, fused = random.Random(signed), Format(1, signed), 0
    x = torch.cartesian_prod(torch.arange(256), torch.arange(127)).view(1, 1, -1, 2).repeat(1, 16, 1, 1)
    weight = torch.zeros(16, 16 // groups, 1, 2)
    weight[:, 0, 0] = torch.tensor([127.0, 1.0])  # so that every sum from 0 to 32,511 occurs
    sums = (127 * x[..., :1] + x[..., 1:]).long()
    kernel = byte_sum(weight, Geometry((1, 1), (0, 0), (1, 1), groups), Format(1, False))
    for multiplier in [256, 512, 24504, *(chance.randrange(200, 9000) for _ in range(60))]:
        bias = torch.randint(-(200 << 16) // multiplier, (50 << 16) // multiplier, (16,))
        if stage := fused_stage(bias.numpy(), multiplier, 16, output):
            expected = ((sums + bias.view(-1, 1, 1)) * multiplier + 32768 >> 16).clamp(output.low, output.high)
            assert torch.equal(kernel.fused(x.to(torch.uint8), stage).long(), expected), multiplier
            fused += 1
    assert 30 < fused < 63
    multiplier, shift = torch.randint(128, 256, (16,)), torch.arange(16) % 4 + 12
    bias = (torch.randint(-200, 50, (16,)) << shift) // multiplier
    stage = fused_stage(bias.numpy(), multiplier.numpy(), shift.numpy(), output)
    bias, multiplier, shift = (values.view(-1, 1, 1) for values in (bias, multiplier, shift))
    expected = ((sums + bias) * multiplier + (1 << shift - 1) >> shift).clamp(output.low, output.high)
    assert torch.equal(kernel.fused(x.to(torch.uint8), stage).long(), expected)
