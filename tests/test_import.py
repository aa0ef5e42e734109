import json
import re
import shutil
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

import qemu_tidl as qt
from qemu_tidl.cli import main
from qemu_tidl.graph import ops
from qemu_tidl.targets import Eve
from qemu_tidl.targets.folder import read_network
from tests.networks import random_network
from tests.test_onnx_reader import node, onnx_model, random

SAMPLES = Path(__file__).parents[1] / "export"

WINDOWS_USER = """modelType = 2
numParamBits = 12
quantizationStyle = 0
inputNetFile = "./models/model.onnx"
outputNetFile = "./out/net.bin"
outputParamsFile = "./out/params.bin"
inDataNorm = 1
inMean = 128
inScale = 0.0078125
inWidth = 64
inHeight = 128
inNumChannels = 3
sampleInData = "./sample.jpg"
tidlStatsTool = "./quantStatsTool/eve_test_dl_algo.out.exe"
postProcType = 0
"""
PLAIN = """modelType = 2
inputNetFile = models/model.onnx
outputNetFile = out/net.bin
outputParamsFile = out/params.bin
"""


def command(*arguments, status=0):
    """What `qemu-tidl` prints: its error if it is to fail, and parsed if it is JSON."""
    with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err, pytest.raises(SystemExit) as exit:
        main(list(map(str, arguments)))
    assert exit.value.code == status, err.getvalue()
    return err.getvalue() if status else json.loads(out.getvalue()) if "--json" in arguments else out.getvalue()


def imported(text, status=0):
    Path("config.txt").write_bytes(text.encode())
    return command("import", "config.txt", "--json", status=status)


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """A working directory with a model of one convolution, and a picture."""
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    weight, bias = random(32, 3, 3, 3) / 4, random(32) / 4
    nodes = [node("Conv", ["x", "w", "b"], ["c"], "conv"), node("Relu", ["c"], ["y"])]
    onnx.save(onnx_model(nodes, (1, 3, 128, 64), 9, w=weight, b=bias), "models/model.onnx")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (128, 64, 3), np.uint8)).save("sample.jpg")
    return torch.tensor(weight), torch.tensor(bias)


def outputs():
    return Path("out/net.bin").read_bytes(), Path("out/params.bin").read_bytes()


def test_the_config_that_ti_fails_on_under_windows(weights):
    result = imported(WINDOWS_USER)
    keys = [note.split()[0] for note in result["notes"]]
    assert sorted(keys) == sorted(
        ["quantizationStyle", "inDataNorm", "tidlStatsTool", "postProcType", "preProcType", "inQuantFactor"]
    )
    pixels = np.asarray(Image.open("sample.jpg")).transpose(2, 0, 1).astype(int)
    program = qt.load("out/net.bin", "out/params.bin")
    trace = program.run(pixels - 128)
    assert trace[0].scale == 1 / 128 and program.network.target.weight_bits == 12
    expected = torch.conv2d(torch.tensor((pixels - 128) / 128).float(), *weights).relu()
    # TI's quantizer leaves the output a little off its declared scale; `true_scale` counts that in.
    assert np.abs(trace[1].values - (expected.numpy() / trace[1].format.true_scale).clip(0, 255)).max() < 1
    assert program.calibrate(pixels - 128).network.records[1].range == program.network.records[1].range
    assert {name: Path("tempDir", name).read_bytes() for name in trace.files()} == trace.files()
    assert f"{32 * 126 * 62 * 27:,} MACs" in command("import", "config.txt")


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(" = ", "=").replace("/", "\\"),
        lambda text: text.replace(" = ", "\t=\xa0").replace("\n", "  # a = 1\n\n"),
        lambda text: text.replace('"', "").replace("\n", "; // note\n"),
        lambda text: text.replace('"', "'").replace("numParamBits", "NUMPARAMBITS").replace("inMean", "inmean"),
        lambda text: text.replace("128\ninScale", "128.0, 128, 128\ninScale"),
    ],
)
def test_any_way_of_typing_reads_alike(weights, retype):
    clean = imported(WINDOWS_USER), outputs()
    shutil.rmtree("out")
    assert (imported(retype(WINDOWS_USER)), outputs()) == clean


@pytest.mark.parametrize(
    "line, message",
    [
        ("numParamBit = 8", "line 16: there is no key 'numParamBit'. Did you mean numParamBits?"),
        ("numParamBits = 16", "from 4 to 12"),
        ("numParamBits 8", "is no setting"),
        ("inWidth = 64 inHeight = 3", "one setting a line"),
        ("inScale = 0,0078125", "Write decimals with a point"),
        ("inMean = 1 2", "2 values for 3 planes"),
        ("modelType = 0", "Caffe.*Convert the model to ONNX.*run and compare"),
        ("modelType = 1", "TensorFlow"),
        ("sampleInData = gone.jpg", "there is no .*gone.jpg"),
        ("outputNetFile = models/model.onnx", "would overwrite an input"),
        ("outputNetFile = out/params.bin", "the same file"),
        ("inNumChannels = 1", "node 'conv'"),
    ],
)
def test_a_bad_config_is_named_and_changes_nothing(weights, line, message):
    imported(WINDOWS_USER)
    before = outputs()
    assert re.search(message, imported(WINDOWS_USER + line, status=2))
    assert outputs() == before


@pytest.mark.parametrize(
    "lines, q, expected",
    [
        ("", 255, [30, 20, 10]),
        ("preProcType = 1", 255, [30 - 104, 20 - 117, 10 - 123]),
        ("preProcType = 2", 32640, [-118, -108, -98]),
        ("preProcType = 3\ninQuantFactor = 65280\ninElementType = 1", 65280, [10, 20, 30]),
        ("preProcType = 6", 12315, [-94, -81, -62]),
        ("inScale = 0.00392156862", 65280, [10, 20, 30]),
        ("inMean = 10 10 10\ninScale = 0.5\ninQuantFactor = 256", 256, [0, 5, 10]),
    ],
)
def test_preprocessing(weights, lines, q, expected):
    Image.new("RGB", (300, 200), (10, 20, 30)).save("flat.png")
    imported(f"{PLAIN}sampleInData = flat.png\n{lines}")
    format = read_network("out/net.bin").formats[0]
    frame = np.fromfile("tempDir/trace_dump_0_64x128.y", np.uint8).reshape(3, -1).astype(int) - 128 * format.signed
    assert (format.inverse_scale * 256, frame.min(1).tolist(), frame.max(1).tolist()) == (q, expected, expected)


def test_real_values_set_the_input_scale(weights):
    np.save("real.npy", np.linspace(-2, 1, 3 * 128 * 64).reshape(3, 128, 64))
    imported(f"{PLAIN}sampleInData = real.npy")
    assert read_network("out/net.bin").formats[0].inverse_scale == 64


def test_several_sample_frames(weights):
    frame = np.random.default_rng(0).integers(0, 100, (3, 128, 64), np.uint8)
    Path("frames.y").write_bytes(frame.tobytes() + (frame * 2).tobytes())
    config = f"{PLAIN}sampleInData = frames.y\ninElementType = 0\ninQuantFactor = 65280\n"
    assert "2 frames of that size" in imported(config, status=2)
    one, two = (imported(f"{config}numSampleInData = {n}")["layers"][1]["stored"]["max"] for n in (1, 2))
    assert one < two < 2 * one


def test_kernel_types_and_groups(weights):
    nodes = [
        node("Conv", ["x", "w"], ["a"], pads=[1] * 4),
        node("Conv", ["a", "w"], ["b"], pads=[2] * 4, dilations=[2, 2]),
        node("Conv", ["b", "w"], ["y"], strides=[2, 2]),
    ]
    onnx.save(onnx_model(nodes, (1, 3, 16, 16), w=random(3, 3, 3, 3)), "models/model.onnx")

    def records(lines):
        notes = imported(f"{PLAIN}sampleInData = sample.jpg\n{lines}")["notes"]
        return [(x.dense_kernel, x.group) for x in read_network("out/net.bin").records[1:]], " ".join(notes)

    assert records("")[0] == [(True, 1), (False, 1), (False, 1)]
    assert records("inWidth = 64\ninHeight = 64\ninNumChannels = 3")[0] == [(False, 1)] * 3
    chosen, notes = records("conv2dKernelType = 0 0 1 0 0\nlayersGroupId = 0 1 1 2 0")
    assert chosen == [(False, 1), (False, 1), (False, 2)] and "overridden by 0 for layer 2" in notes


def test_only_its_own_traces_are_removed(weights):
    imported(WINDOWS_USER)
    Path("tempDir/trace_dump_9_1x1.y").write_bytes(b"mine")
    imported(WINDOWS_USER + "inWidth = 32")
    names = sorted(path.name for path in Path("tempDir").glob("trace*"))
    assert names == ["trace_dump_0_32x128.y", "trace_dump_1_30x126.y", "trace_dump_9_1x1.y"]


def test_the_sample_configs(weights):
    Path("models/model.onnx").rename("model.onnx")
    Path("frames.bin").write_bytes(bytes(3 * 128 * 64))
    assert command("import", SAMPLES / "import_config.txt", "--json")["notes"][0].startswith("inQuantFactor")
    command("run", SAMPLES / "infer_config.txt")
    assert Path("outputs.bin").stat().st_size == 32 * 126 * 62


def assert_configs_work(model, data, folder):
    qt.export(model, data, folder)
    command("run", folder / "infer_config.txt")
    assert (folder / "device_output.bin").read_bytes() == (folder / "output.bin").read_bytes()
    command("import", folder / "import_config.txt")
    ours, theirs = read_network(folder), read_network(folder / "imported_net.bin", folder / "imported_params.bin")
    for mine, other in zip(ours.graph.inputs, theirs.graph.inputs, strict=True):
        assert (ours.formats[mine], ours.graph.shapes[mine]) == (theirs.formats[other], theirs.graph.shapes[other])
    assert [ours.graph.shapes[i] for i in ours.graph.outputs] == [theirs.graph.shapes[i] for i in theirs.graph.outputs]


@pytest.mark.parametrize("seed", range(12))
def test_an_exports_configs_work_from_anywhere(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for decoy in ("net.bin", "params.bin", "input.bin", "model.onnx"):
        Path(decoy).touch()
    assert_configs_work(*random_network(seed, Eve(weight_bits=8 + seed % 5)), tmp_path / "export")


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Conv2d(1, 4, 3), nn.Conv2d(2, 4, 3)

    def forward(self, grey, motion):
        return self.left(grey) + self.right(motion)


def test_an_export_with_two_inputs(tmp_path):
    data = torch.rand(2, 1, 8, 8), torch.randn(2, 2, 8, 8)
    model = qt.prepare(Pair(), data).train()
    model(*data)
    assert_configs_work(model.eval(), data, tmp_path)


@pytest.mark.vectors
@pytest.mark.parametrize("year, round_add", [(2018, 25), (2019, 50)])
def test_squeezenet_gets_the_bytes_of_tis_import(ti, tmp_path, monkeypatch, year, round_add):
    """The float weights of the last convolution are not at hand, so the model ends before it."""
    monkeypatch.chdir(tmp_path)
    floats = dict(np.load(ti / "nets/squeezenet_float_convs.npz"))
    theirs = read_network(*(ti / f"nets/squeezenet_{year}_{part}.bin" for part in ("net", "param")))
    nodes = []
    for index, layer in enumerate(theirs.graph.layers[1:37], 1):
        inputs, (output,) = ([f"t{i}" if i else "x" for i in ids] for ids in (layer.inputs, layer.outputs))
        if isinstance(layer.op, ops.Concat):
            nodes.append(node("Concat", inputs, [output], axis=1))
            continue
        window = layer.op.window
        geometry = {"kernel_shape": window.kernel, "strides": window.stride, "pads": window.padding * 2}
        if isinstance(layer.op, ops.Pool):
            nodes.append(node("MaxPool", inputs, [output], ceil_mode=1, **geometry))
        else:
            inputs += [f"layer{index:02}_weight", f"layer{index:02}_bias"]
            nodes += [node("Conv", inputs, [output + "c"], **geometry), node("Relu", [output + "c"], [output])]
    Path("models").mkdir()
    onnx.save(onnx_model(nodes, (1, 3, 227, 227), **floats), "models/model.onnx")
    sample = ti / "inputs/preproc_1_227x227.y"
    imported(f"{PLAIN}quantRoundAdd = {round_add}\nsampleInData = {sample}\nrawSampleInData = 1\ninQuantFactor = 255")
    params = outputs()[1]
    assert len(params) == 719552 + 2 * 2944 and (ti / f"nets/squeezenet_{year}_param.bin").read_bytes().startswith(
        params
    )
    ours = read_network("out/net.bin")
    for layer, mine, other in zip(ours.graph.layers, ours.records, theirs.records, strict=False):
        if isinstance(layer.op, ops.Conv):
            assert (mine.weight.q, mine.weight.zero, mine.bias.q) == (other.weight.q, other.weight.zero, other.bias.q)
        if year == 2018:  # the other import was calibrated on a frame that is not at hand
            assert mine.range == other.range, layer.name
