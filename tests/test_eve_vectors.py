"""TI's own networks, ranges and device outputs."""

from dataclasses import replace

import numpy as np
import pytest

import qemu_tidl as qt
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Graph
from qemu_tidl.targets.eve import layout, net_writer
from qemu_tidl.targets.eve.target import read_files
from qemu_tidl.targets.eve.ti_quantizer import quantize_bias, weight_grid
from tests.eve_reference import Reference

pytestmark = pytest.mark.vectors

FRAMES = {
    "cifar": "preproc_3_32x32.y",
    "control": "preproc_3_32x32.y",
    "j11": "preproc_0_224x224.y",
    "squeezenet": "preproc_1_227x227.y",
    "jdetnet": "preproc_0_768x320.y",
}


def paths(ti, name):
    return ti / f"nets/{name}_net.bin", ti / f"nets/{name.removesuffix('_layoutA')}_param.bin"


def load(ti, name):
    program = qt.load(*paths(ti, name))
    frame = np.fromfile(ti / "inputs" / FRAMES[name.split("_")[0]], program.network.input_format(0).dtype)
    return program, frame.reshape(program.graph.shapes[0])


def ranges(program):
    layers = zip(program.graph.layers, program.network.records, strict=True)
    return [record.range for layer, record in layers if layer.op.accumulates]


def without_ranges(program):
    layers = zip(program.graph.layers, program.network.records, strict=True)
    measured = [
        replace(record, range=(1, 0)) if layer.op.accumulates and not isinstance(layer.op, ops.Concat) else record
        for layer, record in layers
    ]
    return qt.Program(replace(program.network, records=tuple(measured)))


def old_softmax(logits):
    return np.floor(255 * np.exp((logits.astype(int) - logits.max()) / 255)).astype(np.uint8).tobytes()


@pytest.mark.parametrize("name", ["cifar", "cifar_layoutA", "j11", "j11_prelu", "squeezenet_2019"])
def test_device_output(ti, name):
    program, frame = load(ti, name)
    expected = (ti / f"references/{name.removesuffix('_layoutA')}_ref.bin").read_bytes()
    assert program.run(frame).output_bytes() == expected


@pytest.mark.parametrize("name", ["cifar", "cifar_layoutA", "j11"])
def test_every_logit(ti, name):
    program, frame = load(ti, name)
    logits = program.run(frame)[program.graph.layers[-1].inputs[0]].values
    assert old_softmax(logits) == (ti / f"references/{name.removesuffix('_layoutA')}_ref_2018.bin").read_bytes()


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("cifar", 13),
        ("cifar_layoutA", 13),
        ("j11", 13),
        ("j11_prelu", 23),
        ("squeezenet_2018", 35),
        ("squeezenet_2018_layoutA", 35),
        ("jdetnet", 28),
    ],
)
def test_calibration_reproduces_the_stored_ranges(ti, name, count):
    program, frame = load(ti, name)
    assert len(ranges(program)) == count
    assert ranges(without_ranges(program).calibrate(frame)) == ranges(program)


def test_control_network_up_to_its_crop(ti):
    program, frame = load(ti, "control")
    calibrated = without_ranges(program).calibrate(frame)
    assert [r.range for r in calibrated.network.records[:15]] == [r.range for r in program.network.records[:15]]


def test_control_network_behind_its_crop(ti):
    """TI's Crop ruins the Concat behind it. From that ruined tensor on, everything follows from the rules."""
    program, frame = load(ti, "control")
    trace, graph = program.run(frame), program.graph
    ruined = (np.concatenate([trace[17].values, trace[16].values]) >= 129).astype(np.uint8)
    source = replace(graph.layers[0], op=ops.Input(ruined.shape), outputs=(18,))
    records = (replace(program.network.records[0], input_q=1), *program.network.records[17:])
    rest = qt.Program(
        replace(program.network, graph=Graph((source, *graph.layers[17:]), graph.outputs), records=records)
    )
    assert ranges(without_ranges(rest).calibrate(ruined)) == ranges(rest)
    assert rest.run(ruined).output_bytes() == (ti / "references/control_ref.bin").read_bytes()
    assert old_softmax(rest.run(ruined)[29].values) == (ti / "references/control_ref_2018.bin").read_bytes()


def test_mnist_reads_its_digits(ti):
    program = qt.load(*paths(ti, "mnist"))
    frames = np.fromfile(ti / "inputs/digits10_images_28x28.y", np.uint8).reshape(10, 1, 28, 28)
    digits = bytes(int(program.run(frame).outputs[0].values.argmax()) for frame in frames)
    assert digits == (ti / "inputs/digits10_labels_10x1.y").read_bytes()


def run_on(ti, name, frame):
    program = qt.load(*paths(ti, name))
    return program.run(np.fromfile(ti / "inputs" / frame, np.uint8).reshape(program.graph.shapes[0])).outputs[0]


def test_segmentation_gives_the_mask_of_ti_s_picture(ti):
    mask = run_on(ti, "jseg21", "road_1024x512_bgr.y")
    assert mask.values.tobytes() == (ti / "references/jseg21_road_mask.bin").read_bytes()
    assert str(mask.evidence) == "exact"


def test_detection_gives_the_boxes_of_ti_s_picture(ti):
    rows = run_on(ti, "jdetnet", "street_768x320_bgr.y").values.view(np.float32).reshape(20, 7)
    boxes = np.column_stack([rows[:, 1], rows[:, 3:] * np.float32([768, 320, 768, 320])]).astype(int)
    assert boxes.tolist() == np.loadtxt(ti / "references/jdetnet_street_boxes.txt", int).tolist()


def test_classification_gives_the_scores_of_ti_s_cat(ti):
    scores = run_on(ti, "j11", "cat_224x224_bgr.y").values.ravel()
    assert [(label, scores[label]) for label in scores.argsort()[:-4:-1]] == [(281, 134), (285, 54), (282, 45)]


def test_relu6_caps_follow_from_the_q_chain(ti):
    network = read_files(ti / "nets/mobilenet_v2_12bit_net.bin")
    capped = [
        (record.range[1], formula.cap)
        for (layer, formula), record in zip(network, network.records, strict=True)
        if layer.activation is Activation.RELU6
    ]
    assert len(capped) == 35
    assert all(stored <= cap for stored, cap in capped)
    assert [stored for stored, cap in capped if stored > 0.999 * cap] == [
        cap for stored, cap in capped if stored > 0.999 * cap
    ]
    assert sum(stored == cap for stored, cap in capped) >= 30


@pytest.mark.parametrize(("year", "rounding"), [(2018, 0.25), (2019, 0.5)])
def test_quantizer_gives_the_import_tools_bytes(ti, year, rounding):
    floats = np.load(ti / "nets/squeezenet_float_convs.npz")
    records = read_files(*paths(ti, f"squeezenet_{year}")).records
    names = [name.removesuffix("_weight") for name in floats if name.endswith("_weight")]
    assert len(names) == 25
    for name in names:
        record = records[int(name.removeprefix("layer"))]
        weight, bias = (floats[f"{name}_{part}"] for part in ("weight", "bias"))
        grid = weight_grid((float(weight.min()), float(weight.max())), 8, rounding)
        assert (int(256 * grid.scale), -grid.low) == (record.weight.q, record.weight.zero)
        assert np.array_equal(grid.codes(weight), record.weight.values)
        codes = quantize_bias(bias, float(abs(bias).max()), rounding)
        assert (codes.q, codes.zero) == (record.bias.q, record.bias.zero)
        assert np.array_equal(codes.values, record.bias.values)


def test_every_file_is_written_back_byte_for_byte(ti):
    nets = [net for net in sorted((ti / "nets").glob("*_net.bin")) if net.name != "truncated_net.bin"]
    assert len(nets) >= 14
    for net in nets:
        params = paths(ti, net.name.removesuffix("_net.bin"))[1]
        network = read_files(net, params if params.exists() else None)
        target = network.target
        assert net_writer.encode(network, target.weight_bits, target.layout) == net.read_bytes(), net.name
        if params.exists():
            assert target.write(network)["params.bin"] == params.read_bytes(), net.name


@pytest.mark.parametrize("name", ["cifar", "j11", "jseg21", "squeezenet_2019"])
def test_a_net_written_from_scratch_is_ti_s_but_for_the_weight_width(ti, name):
    net = paths(ti, name)[0]
    network = replace(read_files(net), image=None)
    ours, theirs = (layout.parse(image) for image in (net_writer.encode(network, 8, "B"), net.read_bytes()))
    ours["layers"]["weightsElementSizeInBits"] = 0  # which TI's Caffe importer leaves out
    count = theirs["numLayers"]
    assert ours["numLayers"] == count
    assert ours["layers"][:count].tobytes() == theirs["layers"][:count].tobytes()


def test_layouts_convert_into_each_other(ti):
    a, b = (paths(ti, name)[0] for name in ("cifar_layoutA", "cifar"))
    assert net_writer.encode(read_files(a), 8, "B") == b.read_bytes()
    assert net_writer.encode(read_files(b), 8, "A") == a.read_bytes()


def test_defective_pair_is_refused(ti):
    with pytest.raises(qt.TidlError, match=r"truncated_param.bin: it has 1,041,488 bytes.*need 1,041,512"):
        qt.load(*paths(ti, "truncated"))


def test_the_tests_own_reference_gives_the_device_output(ti):
    reference = Reference(*(path.read_bytes() for path in paths(ti, "cifar")))
    values, _ = reference.run(load(ti, "cifar")[1])
    assert values[16].astype(np.uint8).tobytes() == (ti / "references/cifar_ref.bin").read_bytes()
