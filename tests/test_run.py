import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import qemu_tidl as qt
from qemu_tidl.errors import TidlError
from qemu_tidl.runtime.frames import read_frames, read_samples
from qemu_tidl.runtime.intake import Intake
from qemu_tidl.targets.base import History
from tests.test_import import command

FILES = ("run", "out/net.bin", "out/params.bin")
CONFIG = "netBinFile = out/net.bin\nparamsBinFile = out\\params.bin\ninData = frames.y\noutData = result.bin\n"


def export(folder, channels=3, input_range=(0, 1), tail=(), **options):
    model = nn.Sequential(nn.Conv2d(channels, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 1), *tail)
    model[0].weight.data *= 10
    x = torch.rand(2, channels, 8, 6) / 2
    model = qt.prepare(model, x, input_range=input_range)
    qt.calibrate(model, [x], methods=(), progress=False)
    qt.export(model, x, folder, **options)
    return qt.load(folder)


@pytest.fixture
def frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export("out")
    values = np.random.default_rng(0).integers(0, 256, (12, 3, 8, 6), np.uint8)
    values.tofile("frames.y")
    return values


def expected(frames, history=None):
    stream = qt.load("out").stream(history)
    return [stream.run(frame) for frame in frames]


def output_of(traces):
    return b"".join(trace.output_bytes() for trace in traces)


def test_an_export_gives_its_golden_files(frames):
    for arguments in (FILES, ("run", "out")):
        command(*arguments, "--input", "out/input.bin", "--output", "result.bin", "--traces", "traces")
        assert Path("result.bin").read_bytes() == Path("out/output.bin").read_bytes()
        for golden in Path("out/traces").iterdir():
            assert Path("traces", golden.name).read_bytes() == golden.read_bytes()


def test_ranges_stay_frozen_unless_history_is_given(frames):
    for options, history in (((), None), (("--history", 20, 5, 0), History(20, 5, 0))):
        result = command(*FILES, "--input", "frames.y", "--frames", 12, "--output", "result.bin", "--json", *options)
        traces = expected(frames, history)
        assert Path("result.bin").read_bytes() == output_of(traces)
        counts = [{x.name: x.saturated for x in trace.values() if x.saturated} for trace in traces]
        assert any(counts) and [frame["saturated"] for frame in result["frames"]] == counts
        assert bool(result["guesses"]) == bool(history)
    assert "Saturated values" in command(*FILES, "--input", "frames.y", "--frames", 0)


def test_a_guessed_rule_is_named(frames):
    export("pooled", tail=[nn.AvgPool2d(3, 1)])
    assert "only guesses: layer '3'" in command("run", "pooled", "--input", "pooled/input.bin")


@pytest.mark.parametrize(
    "options, message",
    [
        (("--input", "frames.y"), "--frames 12"),
        (("--input", "frames.y", "--frames", 13), "13 frames were asked for, and it holds 12"),
        (("--input", "out/params.bin"), "a raw frame of 3x8x6 has 144"),
        (("--input", "gone.y"), "no such file"),
        (("--input", "out/input.bin", "--mean", "1"), "are for pictures"),
        (("--input", "out/input.bin", "--history", 200, 5, 0), "percentages"),
        ((), "--input"),
    ],
)
def test_refusals_leave_the_output_alone(frames, options, message):
    Path("result.bin").write_bytes(b"earlier")
    assert message in command(*FILES, *options, "--output", "result.bin", status=2)
    assert Path("result.bin").read_bytes() == b"earlier"


def test_no_input_is_overwritten(frames):
    for target in ("frames.y", "out/net.bin"):
        assert "overwrite an input" in command(
            *FILES, "--input", "frames.y", "--frames", 1, "--output", target, status=2
        )


def test_every_file_type_gives_the_same_frames(frames):
    Path("pictures").mkdir()
    for index, frame in enumerate(frames):
        Image.fromarray(frame.transpose(1, 2, 0)).save(f"pictures/{index}.PNG")
    np.save("planar.npy", frames)
    np.save("interleaved.npy", frames.transpose(0, 2, 3, 1))
    np.save("real.npy", frames / 255)
    np.save("first.npy", frames[0].astype(np.float32))
    np.savez("rest.npz", frames[1:].astype(np.int64))
    for names in (["pictures"], ["planar.npy"], ["interleaved.npy"], ["real.npy"], ["first.npy", "rest.npz"]):
        command(*FILES, *(word for name in names for word in ("--input", name)), "--output", "result.npy")
        assert np.array_equal(np.load("result.npy"), [trace.outputs[0].values for trace in expected(frames)])


def test_pictures_for_a_signed_input_need_their_preprocessing(frames):
    program = export("signed", input_range=(-1, 127 / 128))
    Image.fromarray(frames[0].transpose(1, 2, 0)).save("frame.png")
    arguments = ("--input", "frame.png", "--output", "result.bin")
    wanted = program.run(frames[0].astype(int) - 128).output_bytes()
    assert "--mean and --scale" in command("run", "signed", *arguments, status=2)
    for options in (("--mean", 128, "--scale", 1 / 128), ("--preproc-type", 5)):
        command("run", "signed", *arguments, *options)
        assert Path("result.bin").read_bytes() == wanted
    program = export("signed", input_range=(-1, 127 / 128), preprocessing={"mean": [128], "scale": [1 / 128]})
    command("run", "signed", *arguments)
    assert Path("result.bin").read_bytes() == program.run(frames[0].astype(int) - 128).output_bytes()


def test_a_spare_plane_may_be_left_out(frames):
    network, grey = export("grey", channels=1).network, frames[:4, :1]
    padded = np.concatenate([grey, np.zeros_like(grey)], axis=1)
    for stored in (grey, padded):
        for count, frames_stored in ((None, 1), (4, 4), (0, 4), (2, 4)):
            stored[:frames_stored].tofile("grey.y")
            assert np.array_equal(
                [x for (x,) in read_frames(network, ["grey.y"], count)], padded[: count or frames_stored]
            )
    grey[:2].tofile("grey.y")
    with pytest.raises(TidlError, match="--frames 2"):
        list(read_frames(network, ["grey.y"]))


def test_memory_does_not_grow_with_the_file(frames):
    network = qt.load("out").network
    np.zeros((10_000, 3, 8, 6), np.uint8).tofile("long.y")
    tracemalloc.start()
    count = sum(1 for _ in read_frames(network, ["long.y"], 0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10_000 and peak < 10_000 * 144 / 4


def test_samples_are_real_values(frames):
    shape, real = (3, 8, 6), np.float32(frames / 255)
    Image.fromarray(frames[0].transpose(1, 2, 0)).save("frame.png")
    np.savez("pair.npz", real, real[:, 0, 0])
    np.testing.assert_allclose([x for (x,) in read_samples(["frames.y", "frame.png"], [shape])], [*real, real[0]], 1e-6)
    ((normalized,),) = read_samples(["frame.png"], [shape], Intake.of_samples(qt.Preprocessing([1, 2, 3], 0.5)))
    assert np.array_equal(normalized, (frames[0] - np.reshape([1, 2, 3], (3, 1, 1))) / 2)
    maps, vectors = zip(*read_samples(["pair.npz"], [shape, (6,)]), strict=True)
    assert np.array_equal(maps, real) and np.array_equal(vectors, real[:, 0, 0])


def test_sixteen_bit_and_rotated_pictures(tmp_path):
    Image.fromarray(np.full((2, 2), 0x8000, np.uint16)).save(tmp_path / "deep.png")
    assert (qt.Preprocessing(real=False).read(tmp_path / "deep.png", (1, 2, 2)) == 128).all()
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    Image.fromarray(np.uint8([[0, 1], [2, 3]])).save(tmp_path / "turned.png", exif=exif)
    assert qt.Preprocessing(scale=1).read(tmp_path / "turned.png", (1, 2, 2)).tolist() == [[[3, 2], [1, 0]]]


@pytest.mark.parametrize(
    "array, message",
    [(np.full((3, 8, 6), np.nan), "NaN"), (np.zeros((3, 6, 8)), "needs to be 3x8x6"), (np.array([{}]), "numpy.save")],
)
def test_bad_arrays(tmp_path, array, message):
    np.save(tmp_path / "bad.npy", array)
    with pytest.raises(TidlError, match=f"bad.npy.*{message}"):
        list(read_samples([tmp_path / "bad.npy"], [(3, 8, 6)]))


def test_frames_need_no_torch():
    code = "import sys; sys.modules['torch'] = None; import qemu_tidl.runtime.frames"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_tidl_api_config(frames):
    size = "inWidth = 6\ninHeight = 8\ninNumChannels = 3\n"
    Path("config.txt").write_text(
        f"{CONFIG}{size}enableTrace = TRUE\nlayerIndex2LayerGroupId = {{ {{1, 2}},\n{{2, 2}} }}"
    )
    assert command("run", "config.txt", "--json")["notes"][0].startswith("layerIndex2LayerGroupId has no effect")
    traces = expected(frames, History(20, 5, 0))
    assert Path("result.bin").read_bytes() == output_of(traces)
    assert Path("trace_dump_2_4x6.bin").read_bytes() == traces[-1][2].values.tobytes()
    command("run", "config.txt", "--frames", 3, "--history", 0, 0, 0)
    assert Path("result.bin").read_bytes() == output_of(expected(frames[:3]))
    Path("config.txt").write_text(CONFIG + size.replace("6", "8"))
    assert "line 5: inWidth is '8'; the network's input is 3x8x6" in command("run", "config.txt", status=2)


def test_a_test_bench_config_and_its_list(frames):
    lines = "rawImage = 1\nnumFrames = 1\nwriteQ = 1\ntraceDumpBaseName = dump/t\n"
    Path("config.txt").write_text(f"{CONFIG}{lines}updateNetWithStats = 1\noutputNetBinFile = new.bin")
    Path("list.txt").write_text("2 skipped.txt\n1 .\\config.txt\n0\n1 never.txt")
    command("run", "list.txt")
    trace = qt.load("out").calibrate(frames[0]).run(frames[0])
    assert Path("result.bin").read_bytes() == trace.output_bytes() + struct.pack("<i", round(256 / trace[2].scale))
    assert Path("dump/t_2_4x6.y").read_bytes() == trace.files()["trace_dump_2_4x6.y"]
    assert qt.load("new.bin", "out/params.bin").run(frames[0]).output_bytes() == trace.output_bytes()


def test_paths_start_from_the_working_directory_and_then_from_the_config(frames, monkeypatch):
    Path("elsewhere").mkdir()
    for config in (Path("config.txt"), Path("elsewhere/config.txt")):
        config.write_text(CONFIG + "numFrames = 1")
    command("run", "elsewhere/config.txt")
    Path("result.bin").unlink()
    monkeypatch.chdir("elsewhere")
    command("run", "../config.txt")
    assert Path("../result.bin").read_bytes() == qt.load("../out").run(frames[0]).output_bytes()


@pytest.mark.vectors
def test_tis_own_config(ti, tmp_path, monkeypatch):
    text = (ti / "configs/tidl_config_j11_v2_lg2.txt").read_text()
    for theirs, ours in (("net_imagenet_jacintonet11v2", "j11_net"), ("param_imagenet_jacintonet11v2", "j11_param")):
        text = text.replace(f"../test/testvecs/config/tidl_models/tidl_{theirs}", f"{ti}/nets/{ours}")
    monkeypatch.chdir(tmp_path)
    Path("config.txt").write_text(text.replace("../test/testvecs/input", f"{ti}/inputs"))
    command("run", "config.txt")
    assert Path("stats_tool_out.bin").read_bytes() == (ti / "references/j11_ref.bin").read_bytes()


@pytest.mark.vectors
def test_tis_own_frames(ti):
    mnist, cifar = ((ti / f"nets/{name}_net.bin", ti / f"nets/{name}_param.bin") for name in ("mnist", "cifar"))
    result = command("run", *mnist, "--input", ti / "inputs/digits10_images_28x28.y", "--frames", 10, "--json")
    assert [frame["top"] for frame in result["frames"]] == [[digit] for digit in range(10)]
    assert "--frames 49" in command("run", *cifar, "--input", ti / "inputs/preproc_0_224x224.y", status=2)


@pytest.mark.parametrize("target", [qt.targets.Eve(), qt.targets.C7x(), qt.targets.C7x("tda4vm")], ids=str)
def test_real_frames_round_as_the_models_input_does(target, tmp_path):
    x = torch.randn(1, 2, 8, 8)
    model = qt.calibrate(qt.prepare(nn.Conv2d(2, 2, 1), x, target=target), [x], progress=False)
    network = qt.load(qt.export(model, x, tmp_path).folder).network
    halves = (torch.arange(-64, 64).view_as(x) + 0.5) * network.input_format(0).scale
    qt.export(model, halves, tmp_path)
    np.save(tmp_path / "halves.npy", halves.numpy())
    ((frame,),) = read_frames(network, [tmp_path / "halves.npy"])
    assert frame.tobytes() == (tmp_path / "input.bin").read_bytes()
