"""Settings that only TI's importers write, read from net files that are built here by byte offset."""

from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import qemu_tidl as qt
from qemu_tidl.errors import TidlError
from qemu_tidl.targets.base import Evidence

DATA, CONVOLUTION, POOLING, RELU, CROP = 0, 1, 2, 3, 15


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def entry(kind, block, inputs, output, shape, *, group=1, centred=0):
    """A layer record of layout B. Its output is uint8, with the range that makes the multiplier 1."""
    words = np.zeros(473, "<i4")
    words[list(block)] = list(block.values())
    words[50:53] = kind, len(inputs) or -1, -1 if output is None else 1
    words[53 : 53 + 13 * len(inputs) : 13] = inputs
    if output is not None:
        words[261:274] = output, 0, 4, 256 * (kind == DATA), 0, 255, 0, 0, 0, 1, *shape
    words[469:] = group, group, 8, centred
    return words


def load(size, *layers, params=b"", layout="B"):
    """One input of 1 x size x size with data id 0, then `layers`, whose last is the output."""
    first, last = entry(DATA, {}, [], 0, (1, size, size), group=0), entry(DATA, {}, [len(layers)], None, (), group=0)
    records = np.zeros((256, 473), "<i4")
    records[: len(layers) + 2] = first, *layers, last
    descriptors = {words[261]: words[261:274] for words in (first, *layers)}
    for words in records[1 : len(layers) + 2]:  # a first input repeats its producer's descriptor
        words[53:66] = descriptors.get(words[53], words[53:66])
    header = [len(layers) + 2, 1, 1, 2, 1, 4, 1]
    parts = [header, [0], records] if layout == "B" else [header, [records[:, -1].max(), 0], records[:, :-1]]
    Path("net.bin").write_bytes(b"".join(np.array(part, "<i4").tobytes() for part in parts))
    Path("params.bin").write_bytes(params)
    return qt.load("net.bin", "params.bin")


def max_pool(kernel, stride, pad, size, source=0, output=1, **options):
    block = dict(enumerate([1, 0, kernel, kernel, stride, stride, pad, pad]))
    return entry(POOLING, block, [source], output, (1, size, size), **options)


def frame_of(size):
    return np.random.default_rng(size).integers(1, 28, (1, size, size))


def windows(frame, kernel, stride, before, count):
    padded = np.pad(frame[0], (before, kernel + stride))
    return sliding_window_view(padded, (kernel, kernel))[::stride, ::stride][None, :count, :count]


@pytest.mark.parametrize(
    ("size", "window", "count", "rounding"),
    [
        (6, (3, 2, 0), 2, "floor"),
        (6, (3, 2, 0), 3, "ceil"),
        (2, (3, 2, 0), 1, "ceil"),
        (5, (2, 2, 1), 3, "floor"),
        (5, (2, 2, 1), 4, "caffe"),  # the last window holds only padding
    ],
)
def test_the_stored_shape_tells_how_a_pool_rounds(size, window, count, rounding):
    program, frame = load(size, max_pool(*window, count)), frame_of(size)
    assert program.graph.layers[1].op.window.rounding == rounding
    assert np.array_equal(program.run(frame)[1].values, windows(frame, *window, count).max((3, 4)))


@pytest.mark.parametrize("layout", "AB")
@pytest.mark.parametrize(("size", "centred", "before"), [(6, 0, 1), (6, 1, 0), (7, 0, 1), (7, 1, 1)])
def test_both_stride_offset_methods(size, centred, before, layout):
    frame, count = frame_of(size), (size + 1) // 2
    expected = windows(frame, 3, 2, before, count)
    pool = load(size, max_pool(3, 2, 1, count, centred=centred), layout=layout)
    assert np.array_equal(pool.run(frame)[1].values, expected.max((3, 4)))

    block = dict(enumerate([1, 1, 1, 3, 3, 2, 2, 1, 1, 1, 1, 256, 0, 1], start=9))
    conv = entry(CONVOLUTION, block, [0], 1, (1, count, count), centred=centred)
    output = load(size, conv, params=bytes([1] * 9), layout=layout).run(frame)[1]
    assert np.array_equal(output.values, expected.sum((3, 4)))
    assert output.evidence is (Evidence.GUESS if centred else Evidence.EXACT)


def test_layer_groups_are_kept_and_change_no_value():
    frame, outputs = frame_of(8), []
    for groups in ([1, 1], [1, 2]):
        program = load(8, max_pool(2, 2, 0, 4, group=groups[0]), max_pool(2, 2, 0, 2, 1, 2, group=groups[1]))
        outputs.append(program.run(frame).output_bytes())
        program.save("saved_net.bin", "saved_params.bin")
        assert [record.group for record in qt.load("saved_net.bin", "saved_params.bin").network.records] == [0, *groups]
    assert outputs == [windows(frame, 4, 4, 0, 2).max((3, 4)).astype(np.uint8).tobytes()] * 2


@pytest.mark.parametrize("inputs", [[0], [0, 1]])
def test_crop(inputs):
    frame = frame_of(8)
    trace = load(8, max_pool(2, 2, 0, 4), entry(CROP, {3: 3, 4: 1}, inputs, 2, (1, 4, 4))).run(frame)
    assert np.array_equal(trace[2].values, frame[:, 1:5, 3:7])
    assert trace[2].scale == trace[0].scale and trace[2].evidence is Evidence.GUESS


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([max_pool(1, 1, 0, 8, 2, 1), max_pool(1, 1, 0, 8, 1, 2)], "reads tensor 2, .* has a cycle"),
        ([max_pool(1, 1, 0, 8, 1, 1)], "reads tensor 1, .* has a cycle"),
        ([max_pool(1, 1, 0, 8, 0, 0)], "needs 1 new data ids"),
        ([max_pool(1, 1, 0, 8, 0, 5)], "no layer writes the output tensor 1"),
        ([max_pool(2, 2, 0, 7)], "stores the output shape 1x7x7, and its settings give 1x4x4"),
        ([max_pool(2, 0, 0, 4)], "must be positive"),
        ([max_pool(2, 2, 2**30, 4)], "is corrupt"),
        ([entry(CROP, {3: 5}, [0], 1, (1, 4, 4))], r"needs a map that holds 4x4 at offset \(0, 5\)"),
        ([entry(RELU, {}, [0], 1, (1, 8, 8))], "a ReLU layer, so it is not emulated"),
        ([entry(DATA, {}, [], 1, (2**31 - 1,) * 3)], "must hold 1 to 536,870,912 values"),
    ],
)
def test_a_defective_file_is_named(layers, message):
    with pytest.raises(TidlError, match=rf"^net\.bin: .*{message}"):
        load(8, *layers)
