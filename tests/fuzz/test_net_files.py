"""A damaged net file, parameter file or manifest loads and runs, or raises `TidlError`."""

import contextlib
import json
from math import prod

import numpy as np
import pytest
from hypothesis import event, given
from hypothesis import strategies as st

import qemu_tidl as qt
from qemu_tidl.analysis.inspect import inspect
from qemu_tidl.deploy.runner import job_from_files
from qemu_tidl.targets import C7x, Eve
from qemu_tidl.targets.eve import layout
from qemu_tidl.targets.eve.target import decode_net, with_parameters
from qemu_tidl.targets.folder import read_network
from tests.networks import random_network

HEADER_WORDS, LAYER_WORDS = 8, 473
# The parameter block, the type and counts, two inputs' ids, two outputs' descriptors, and the closing words.
FIELDS = [*range(53), 53, 66, *range(261, 267), 271, 272, 273, 274, 284, 470, 471, 472]
WORDS = st.sampled_from([*range(-1, 21), 255, 256, 257, 2**16, 2**31 - 1, -(2**31)]) | st.integers(-(2**31), 2**31 - 1)
PLACES = st.tuples(st.integers(0, 63), st.sampled_from(FIELDS)) | st.tuples(st.integers(0, 63), st.integers(8, 29))
NET_EDITS = st.lists(st.tuples(PLACES, WORDS), min_size=1, max_size=3)
BYTE_EDITS = st.lists(st.tuples(st.integers(0, 2**16), st.integers(0, 255)), max_size=6)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=6)
    | st.sampled_from(["eve", "c7x", "../net.bin", "a\0", "\ud800", 8.0, 12]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    cases = [(9, Eve()), (1, Eve(12)), (2, Eve(4)), (3, Eve(quantizer="ti")), (4, Eve())]
    networks = [random_network(seed, target, depth=6) for seed, target in cases]
    folders = [qt.export(*network, tmp_path_factory.mktemp("export")).folder for network in networks]
    return [((folder / "net.bin").read_bytes(), (folder / "params.bin").read_bytes()) for folder in folders]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    networks = [random_network(0, target, depth=0) for target in (Eve(), C7x())]
    options = {"preprocessing": {"mean": [1.0], "scale": [0.5]}}
    folders = [qt.export(*network, tmp_path_factory.mktemp("export"), **options).folder for network in networks]
    return [(folder, (folder / "manifest.json").read_bytes()) for folder in folders]


def use(network):
    json.dumps(inspect(network).to_dict(), allow_nan=False)
    shapes = [network.graph.shapes[data_id] for data_id in network.graph.inputs]
    assert max(map(prod, network.graph.shapes.values())) < 1 << 22, "a few damaged words made a huge tensor"
    frames = [np.resize(np.arange(100), shape) for shape in shapes]
    program, frame = qt.Program(network), frames if len(frames) > 1 else frames[0]
    stream = program.stream(qt.History(20, 5, 10))
    for trace in (program.run(frame), stream.run(frame), stream.run(frame)):
        assert {data_id: x.values.shape for data_id, x in trace.items()} == network.graph.shapes
    event("ran")


def with_bytes(content, edits):
    damaged = bytearray(content)
    for place, value in edits:
        damaged[place % len(damaged)] = value
    return bytes(damaged)


@given(st.integers(0, 4), NET_EDITS)
def test_damaged_layers(exports, choice, edits):
    net, params = exports[choice]
    words = np.frombuffer(net, "<i4").copy()
    for (layer, field), value in edits:
        words[HEADER_WORDS + layer % words[0] * LAYER_WORDS + field] = value
    with contextlib.suppress(qt.TidlError):
        use(with_parameters(decode_net(words.tobytes()), params))


@given(st.integers(0, 4), st.sampled_from("AB"), st.integers(0, HEADER_WORDS), WORDS)
def test_damaged_headers(exports, choice, file_layout, field, value):
    net, params = exports[choice]
    words = np.frombuffer(layout.serialize(layout.parse(net), file_layout), "<i4").copy()
    words[field] = value
    with contextlib.suppress(qt.TidlError):
        inspect(with_parameters(decode_net(words.tobytes()), params))


@given(st.integers(0, 4), BYTE_EDITS, st.none() | st.integers(0, 2**13))
def test_damaged_parameter_files(exports, choice, edits, length):
    net, params = exports[choice]
    network, damaged = decode_net(net), with_bytes(params, edits)[:length]
    if len(damaged) == len(params):
        use(with_parameters(network, damaged))
    else:
        with pytest.raises(qt.TidlError, match="truncated"):
            with_parameters(network, damaged)


def read(folder, manifest):
    (folder / "manifest.json").write_bytes(manifest)
    with contextlib.suppress(qt.TidlError):
        json.dumps(inspect(job_from_files(folder, None).network).to_dict(), allow_nan=False)
    if (folder / "net.bin").exists():  # a manifest beside TI's files never stands in their way
        read_network(folder / "net.bin")


@given(st.integers(0, 1), st.lists(st.integers(0, 15), min_size=1, max_size=4), st.just(...) | JSON)
def test_manifests_with_a_wrong_or_missing_value(folders, choice, route, value):
    folder, text = folders[choice]
    node = manifest = json.loads(text)
    for turn in route:
        if isinstance(node, dict | list) and node:
            keys = list(node) if isinstance(node, dict) else range(len(node))
            parent, key = node, keys[turn % len(keys)]
            node = parent[key]
    if value is ...:
        del parent[key]
    else:
        parent[key] = value
    read(folder, json.dumps(manifest).encode())


@given(st.integers(0, 1), BYTE_EDITS, st.none() | st.integers(0, 2**11))
def test_manifests_with_damaged_bytes(folders, choice, edits, length):
    folder, text = folders[choice]
    read(folder, with_bytes(text, edits)[:length])
