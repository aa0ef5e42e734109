"""Range history: a stream's ranges follow its frames. A one-weight network keeps the expected values by hand."""

import numpy as np
import pytest

import qemu_tidl as qt
from qemu_tidl.errors import TidlError
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph, Layer
from qemu_tidl.targets import Eve
from qemu_tidl.targets.base import Network
from qemu_tidl.targets.eve.record import Codes, EveRecord

WEIGHT, STORED = 100, (-3000, 10000)
TI = qt.History(20, 5, 0)
DARK, BRIGHT = np.array([[[-3, 0, 7, 10]]]), np.array([[[-30, 20, 80, 100]]])


@pytest.fixture
def program():
    layers = Layer("input", ops.Input((1, 1, 4)), (), (0,)), Layer("gain", ops.Scale(1), (0,), (1,))
    weight, bias = Codes(np.array([WEIGHT], np.float32), 256 * WEIGHT), Codes(np.zeros(1), 256)
    records = EveRecord(True, input_q=256), EveRecord(True, STORED, weight=weight, bias=bias)
    return qt.Program(Network(Eve(), Graph(layers, (1,)), records))


def by_hand(frames, history):
    """For each frame, the output's values and how many of them saturate."""
    (low, high), margin = STORED, 0
    for index, frame in enumerate(frames):
        reach, sums = max(-low, high) * (100 + margin) // 100, [WEIGHT * int(x) for x in frame.flat]
        multiplier = (127 * 65536 + reach // 2) // reach
        levels = [(value * multiplier + 32768) >> 16 for value in sums]
        yield [min(max(level, -128), 127) for level in levels], sum(not -128 <= level <= 127 for level in levels)
        share, margin = history.early if index < 10 else history.late, history.margin
        low, high = (min(sums) * share + low * (100 - share)) // 100, (max(sums) * share + high * (100 - share)) // 100


def results(stream, frames):
    return [(x.values.ravel().tolist(), x.saturated) for x in (stream.run(frame)["gain"] for frame in frames)]


@pytest.mark.parametrize("history", [(20, 5, 0), (20, 5, 25), (100, 0, 0), (0, 100, 0), (0, 0, 50), (0, 0, 0)])
def test_the_ranges_follow_the_formula(program, history):
    generator, history = np.random.default_rng(0), qt.History(*history)
    frames = [generator.integers(-peak, peak, (1, 1, 4)) for peak in generator.integers(10, 128, 25)]
    assert results(program.stream(history), frames) == list(by_hand(frames, history))


def test_the_second_weight_takes_over_after_ten_frames(program):
    stream = program.stream(qt.History(0, 100, 0))
    scales = [stream.run(DARK)["gain"].scale for _ in range(12)]
    assert scales[:11] == [scales[0]] * 11 and scales[11] == pytest.approx(scales[0] / 10, rel=0.01)


def test_a_margin_widens_every_range_but_the_first_and_does_not_pile_up(program):
    stream = program.stream(qt.History(20, 5, 100))
    assert [stream.run(BRIGHT)["gain"].values.max() for _ in range(4)] == [127, 63, 63, 63]


def test_a_bright_frame_saturates_behind_dark_ones_and_not_alone(program):
    stream = program.stream(TI)
    assert results(stream, [DARK, DARK, BRIGHT])[2] == ([-56, 38, 127, 127], 2)
    stream.reset()
    assert stream.frames_seen == 0 and results(stream, [BRIGHT]) == [([-38, 25, 102, 127], 0)]
    assert program.run(BRIGHT)["gain"].values.ravel().tolist() == [-38, 25, 102, 127]


def test_without_history_no_frame_depends_on_another(program):
    assert results(program.stream(), [DARK, DARK, BRIGHT])[2:] == results(program.stream(), [BRIGHT])


def test_a_refused_frame_leaves_the_stream_as_it_was(program):
    stream = program.stream(TI)
    stream.run(DARK)
    with pytest.raises(TidlError, match="needs 1x1x4"):
        stream.run(np.zeros((1, 1, 5), int))
    assert results(stream, [BRIGHT]) == list(by_hand([DARK, BRIGHT], TI))[1:]


@pytest.mark.parametrize("history", [(101, 0, 0), (0, -1, 0), (0, 0, 101)])
def test_history_is_percentages(history):
    with pytest.raises(TidlError, match="three percentages"):
        qt.History(*history)
