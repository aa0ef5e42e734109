"""Whatever a folder of dumps and logs holds, `compare` gives a report or a `TidlError`."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qemu_tidl as qt
from qemu_tidl.analysis.compare.notes import of_manifest
from qemu_tidl.analysis.compare.sources import parse_name
from qemu_tidl.targets.c7x.dumps import parse_prototxt
from qemu_tidl.targets.dumps import parse_layer_info, parse_layer_table
from qemu_tidl.targets.eve.dumps import parse_info

pytestmark = pytest.mark.filterwarnings("error")

SAMPLES = {
    parse_name: "tidl_trace_ 0001 _ 00001 _ 00003 _ 00004 x 00004 .y",
    parse_info: "dataQ : 255 \n minValue : 0",
    parse_layer_info: "0\t 0\t in \n 1\t 1\t conv \n",
    parse_layer_table: "1 | TIDL_ConvolutionLayer | conv | 0 | 1 | 1 | 0\t x\t x\t x\t x\t x\t x\t x | 1 |",
    parse_prototxt: 'layers { layer_name: "conv" outputs { element_type: 3 \n scale: 2.5 \n zero_point: 0 } }',
}
WORDS = st.sampled_from([*"{}|,:x\n", "", "-1", "9" * 5000, "nan", "1e999", "²", "٣"]) | st.text(max_size=4)


@st.composite
def damaged(draw, sample):
    words = sample.split(" ")
    for _ in range(draw(st.integers(0, 3))):
        words[draw(st.integers(0, len(words) - 1))] = draw(WORDS)
    return "".join(words)


@pytest.mark.parametrize("parser", SAMPLES, ids=lambda parser: parser.__name__)
@settings(derandomize=True, deadline=None)
@given(data=st.data())
def test_text_parsers(parser, data):
    assert parser(SAMPLES[parser].replace(" ", ""))
    with suppress(qt.TidlError):
        parser(data.draw(damaged(SAMPLES[parser])))


@settings(derandomize=True, deadline=None)
@given(st.data())
def test_manifest_entries(data):
    tensor = {"id": 0, "name": "a", "layer": "a", "op": "Input", "sources": [], "inputs": [], "shape": [1, 2, 2]}
    tensor |= {"signed": False, "bits": 8, "scale": 0.5, "zero_point": 0}
    scalars = st.none() | st.integers() | st.floats() | st.text(max_size=3)
    tensor[data.draw(st.sampled_from(list(tensor)))] = data.draw(scalars | st.lists(scalars, max_size=3))
    manifest = {"format_version": 1, "target": {"name": "eve"}, "files": {}, "tensors": [tensor]}
    with tempfile.TemporaryDirectory() as folder, suppress(qt.TidlError):
        Path(folder, "manifest.json").write_text(json.dumps(manifest))
        assert len(of_manifest(Path(folder))) == 1


@st.composite
def dump_pairs(draw):
    """Two files that mostly agree on their shape, with names of any kind."""
    channels, height, width = draw(st.tuples(*[st.sampled_from([1, 1, 2, 3, 6, 0])] * 3))
    eve, c7x = f"trace_dump_1_{width}x{height}", f"tidl_trace_0001_00001_{channels:05}_{width:05}x{height:05}"
    kinds = [(eve + ".y", 1), (eve + ".bin", 1), (eve + ".y_float.bin", 4), ("trace_dump_1.bin", 1)]
    kinds += [(c7x + ".y", size) for size in (1, 2, 4, 8)] + [(c7x + "_float.bin", 4)]
    files = []
    for name, size in draw(st.tuples(*[st.sampled_from(kinds)] * 2) | st.sampled_from(kinds).map(lambda x: (x, x))):
        length = channels * height * width * size + draw(st.sampled_from([0] * 7 + [1]))
        files.append((name, draw(st.binary(min_size=length, max_size=length))))
    return files


@settings(derandomize=True, deadline=None)
@given(dump_pairs())
def test_dumps(files):
    with tempfile.TemporaryDirectory() as a, tempfile.TemporaryDirectory() as b, suppress(qt.TidlError):
        for folder, (name, content) in zip((a, b), files, strict=True):
            Path(folder, name).write_bytes(content)
        comparison = qt.compare(a, b)
        json.dumps(comparison.to_dict(), allow_nan=False)
        if files[0][0] == files[1][0] and "float" not in files[0][0]:
            assert comparison.match == (files[0][1] == files[1][1])
