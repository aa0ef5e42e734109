"""One way from a file to a frame: `run` on an export needs no options, and gives what `eval()` gave."""

import json
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import qemu_tidl as qt
from qemu_tidl.runtime.frames import read_samples
from qemu_tidl.runtime.intake import Intake
from tests.networks import Function
from tests.test_state import command
from tests.trainees import TARGETS

SHAPE = (3, 16, 16)
pytestmark = pytest.mark.filterwarnings("ignore::qemu_tidl.TidlWarning")


class Normalize(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1))

    def forward(self, x):
        return ((x - self.mean) / 0.25).flip(1)


def build():
    torch.manual_seed(0)
    return nn.Sequential(Normalize(), nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)).eval()


def plain():
    return build()[1:]


@pytest.fixture
def pixels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = np.random.default_rng(0).integers(0, 240, (6, *SHAPE), np.uint8)
    (tmp_path / "pictures").mkdir()
    for index, frame in enumerate(values):
        Image.fromarray(frame.transpose(1, 2, 0)).save(f"pictures/{index}.png")
    np.save("bytes.npy", values), np.save("floats.npy", values.astype(np.float32)), values.tofile("frames.y")
    return values


def run(*arguments):
    assert command("run", *arguments, "--output", "result.npy") == 0
    format = qt.load("out").network.formats[qt.load("out").graph.outputs[0]]
    return torch.from_numpy(format.to_real(np.load("result.npy")))


def export(factory, *options):
    return command("export", f"tests.test_intake:{factory}", "--input-shape", "3x16x16", "--out", "out", *options)


def evaluated(model, real, target, **options):
    with torch.no_grad():
        return qt.calibrate(qt.prepare(model, real, target=TARGETS[target], **options), [real]).eval()(real)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("data", ["pictures", "bytes.npy", "frames.y"])
@pytest.mark.parametrize("host", [False, True])
def test_run_gives_what_eval_gave(target, data, host, pixels):
    assert export("build" if host else "plain", "--data", data, "--target", target, *["--host", "0"] * host) == 0
    real = torch.from_numpy((pixels * (1 / 255)).astype(np.float32))
    expected = evaluated(build() if host else plain(), real, target, host=["0"] * host)
    assert torch.equal(run("out", "--input", data, "--frames", "0"), expected)
    assert torch.equal(run("out", "--input", "pictures"), expected)
    assert torch.equal(run("out", "--input", "out/input.bin"), expected[:1])
    np.save("real.npy", real)
    assert torch.equal(run("out", "--input", "real.npy"), expected)


@pytest.mark.parametrize("net", [["out/infer_config.txt", "--frames", "0"], ["out/net.bin", "out/params.bin"]])
def test_an_export_s_config_and_files_read_pictures_as_its_folder_does(net, pixels):
    assert export("plain", "--data", "pictures", "--mean", "100", "--scale", "0.02") == 0
    assert torch.equal(run(*net, "--input", "pictures"), run("out", "--input", "pictures"))


@pytest.mark.parametrize("data", ["floats.npy", "bytes.npy"])
def test_a_mean_and_a_scale_apply_to_whole_numbers_of_any_type(data, pixels):
    assert export("plain", "--data", data, "--mean", "100", "--scale", "0.02") == 0
    expected = evaluated(plain(), torch.from_numpy(((pixels - 100.0) * 0.02).astype(np.float32)), "eve")
    assert torch.equal(run("out", "--input", data), expected)


def test_only_what_was_applied_is_recorded(pixels, capsys):
    np.save("normalized.npy", (pixels - 100) / 50.0 - 1)
    assert export("plain", "--data", "normalized.npy") == 0
    assert command("run", "out", "--input", "pictures") == 2 and "--mean and --scale" in capsys.readouterr().err
    assert export("plain", "--data", "floats.npy") == 0
    assert torch.equal(run("out", "--input", "pictures"), run("out", "--input", "floats.npy"))
    assert export("plain", "--data", "pictures") == 0
    assert torch.equal(run("out", "--input", "pictures"), run("out", "--input", "floats.npy"))


def test_a_checkpoint_s_range_decides_how_its_pixels_are_read(pixels, capsys):
    for real, status in (torch.from_numpy(pixels - 100.0).float() / 50, 2), (torch.from_numpy(pixels).float(), 0):
        model = qt.calibrate(qt.prepare(plain(), real), [real]).eval()
        torch.save(model.state_dict(), "tuned.pt")
        assert export("plain", "--checkpoint", "tuned.pt", "--data", "pictures") == status
    assert "Give --mean and --scale" in capsys.readouterr().err
    assert torch.equal(run("out", "--input", "pictures"), model(real))


def test_a_scale_that_would_not_apply_is_refused(pixels, capsys):
    np.save("fractions.npy", pixels + 0.5)
    assert export("plain", "--data", "fractions.npy", "--scale", "0.02") == 2
    assert "it has fractions" in capsys.readouterr().err


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("scale", [1, 1 / 255])
def test_a_model_on_plain_pixels_needs_no_word_from_python(target, scale, pixels):
    real = torch.from_numpy((pixels * float(scale)).astype(np.float32))
    model = qt.calibrate(qt.prepare(plain(), real, target=TARGETS[target]), [real]).eval()
    qt.export(model, real, "out")
    assert torch.equal(run("out", "--input", "pictures"), model(real))


def test_other_preprocessing_is_recorded_or_asked_for(pixels, capsys):
    steps = qt.Preprocessing(scale=0.01, order="BGR", keeps_aspect=True)
    Image.fromarray(np.pad(pixels[0], [(0, 0), (0, 0), (4, 4)]).transpose(1, 2, 0)).save("wide.png")
    real = torch.from_numpy((pixels[:, ::-1] * 0.01).astype(np.float32))
    model = qt.calibrate(qt.prepare(plain(), real), [real]).eval()
    qt.export(model, real, "out")
    assert command("run", "out", "--input", "pictures") == 2 and "--mean and --scale" in capsys.readouterr().err
    qt.export(model, real, "out", preprocessing=steps)
    assert torch.equal(run("out", "--input", "wide.png"), model(real[:1]))


def test_drop_ins_keep_the_host_s_preprocessing_too(pixels):
    real = torch.from_numpy((pixels * (1 / 255)).astype(np.float32))
    model = qt.calibrate(nn.Sequential(Normalize(), qt.nn.Input(), qt.nn.Conv2d(3, 4, 1)), [real]).eval()
    qt.export(model, real, "out")
    assert torch.equal(run("out", "--input", "pictures"), model(real))


def test_preprocessing_that_onnx_cannot_hold_is_never_skipped(pixels, capsys):
    real = torch.from_numpy(pixels / np.float32(255))
    model = nn.Sequential(Function(lambda x: torch.from_numpy(np.sqrt(x.numpy() ** 2))), plain())
    qt.export(qt.calibrate(qt.prepare(model, real, host=["0"]), [real]), real, "out")
    assert command("run", "out", "--input", "pictures") == 2 and "preprocesses on the host" in capsys.readouterr().err
    assert command("run", "out", "--input", "out/input.bin") == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_onnx_file_with_a_uint8_input_gets_pixels(pixels):
    model = nn.Sequential(Function(lambda x: (x.float() + -120.0) * 0.017), plain())
    torch.onnx.export(model, (torch.from_numpy(pixels[:1]),), "model.onnx", dynamo=False)
    assert command("export", "model.onnx", "--data", "pictures", "--out", "out", "--target", "am68a") == 0
    expected = model(torch.from_numpy(pixels))
    assert (run("out", "--input", "pictures") - expected).norm() < 0.05 * expected.norm()


def save_wide_png(path, counts):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    rows = b"".join(b"\0" + row.tobytes() for row in counts.transpose(1, 2, 0).astype(">u2"))
    header = struct.pack(">IIBBBBB", counts.shape[2], counts.shape[1], 16, 2 if len(counts) == 3 else 0, 0, 0, 0)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("planes", [1, 3])
def test_16_bit_pictures_keep_their_counts(planes, tmp_path):
    counts = np.random.default_rng(0).integers(7000, 10000, (planes, 4, 6), np.uint16)
    save_wide_png(tmp_path / "counts.png", counts), np.save(tmp_path / "counts.npy", counts)
    intake = Intake.of_samples(qt.Preprocessing(7000, 0.0003))
    (from_array,), (from_picture,) = read_samples([tmp_path], [counts.shape], intake)
    assert np.array_equal(from_picture, from_array) and np.allclose(from_array, (counts - 7000.0) * 0.0003)
    assert np.allclose(qt.Preprocessing().read(tmp_path / "counts.png", counts.shape), counts / 65535, atol=0.004)


@pytest.mark.parametrize("suffix", [".tif", ".TIFF", ".webp", ".ppm"])
def test_a_folder_s_pictures_are_all_read(suffix, pixels):
    Image.fromarray(pixels[0].transpose(1, 2, 0)).save(f"pictures/9{suffix}", lossless=True)
    frames = [frame for (frame,) in read_samples(["pictures"], [SHAPE])]
    assert len(frames) == 7 and np.array_equal(frames[6], frames[0])


@pytest.mark.parametrize("name", ["pages.tif", "photo.heic"])
def test_a_picture_that_cannot_be_read_whole_is_refused(name, pixels):
    Image.new("RGB", (4, 4)).save(f"pictures/{name}", "TIFF", save_all=True, append_images=[Image.new("RGB", (4, 4))])
    with pytest.raises(qt.TidlError, match=name):
        list(read_samples(["pictures"], [SHAPE]))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("values", [[-255, -3, -1, 1, 5], [0, 1, 3, 200, 255], [0, 0.001, 0.004, 0.002, 0.003]])
def test_the_manifest_s_rule_gives_input_bin(target, values, tmp_path):
    real = torch.tensor(values).float().expand(4, 3, 1, 5)
    qt.export(qt.calibrate(qt.prepare(nn.Conv2d(3, 2, 1), real, target=TARGETS[target]), [real]), real, tmp_path)
    (entry,) = json.loads((tmp_path / "manifest.json").read_text())["inputs"]
    names = entry | {"real": real[0].numpy(), "clamp": np.clip, "floor": np.floor, "sign": np.sign}
    exec(entry["rule"], names)
    assert names["integer"].astype(np.int16).astype(np.uint8).tobytes() == (tmp_path / "input.bin").read_bytes()


def test_preproc_type_256_is_the_mean_and_the_scale(pixels):
    assert export("plain", "--data", "pictures", "--mean", "100", "--scale", "0.02") == 0
    options = "--input", "pictures", "--mean", "90", "--scale", "0.02"
    assert torch.equal(run("out", *options, "--preproc-type", "256"), run("out", *options))


def test_import_tells_a_config_of_tidl_rt(tmp_path, capsys):
    keys = {"modelType": 2, "inputNetFile": "m.onnx", "inDataNorm": 1, "perfSimConfig": "device.cfg", "inData": "a.txt"}
    (tmp_path / "import.txt").write_text("".join(f"{key} = {value}\n" for key, value in keys.items()))
    assert command("import", tmp_path / "import.txt") == 2
    assert "config of TIDL-RT" in (message := capsys.readouterr().err) and "qemu-tidl export" in message
