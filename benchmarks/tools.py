"""The speed of everything but a step and a frame: commands, the other public functions, and long runs."""

import argparse
import contextlib
import copy
import io
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import qemu_tidl as qt
from benchmarks import models
from benchmarks.jobs import Builder, Size, calibrated, chain, frame, settled, target_of
from benchmarks.timing import Job, fastest, report
from examples.compare_dumps import write_dumps
from qemu_tidl.cli.app import app

READER = "import sys, os, numpy; [numpy.fromfile(f.path, 'u1') for d in sys.argv[1:] for f in os.scandir(d)]"
PEAK_MEMORY = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "qemu_tidl", *sys.argv[1:]], capture_output=True, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def commands(options: argparse.Namespace) -> None:
    data = torch.rand(1, 3, 224, 224)
    model = settled(models.resnet18, torch.rand(2, 3, 224, 224)).eval()
    ours = calibrated(model, data, qt.targets.Eve())

    def process(*arguments: str) -> Job:
        return lambda: subprocess.run([sys.executable, *arguments], capture_output=True, check=False)

    with tempfile.TemporaryDirectory() as name:
        out = Path(name)
        jobs: dict[str, Job] = {
            "torch.onnx.export": lambda: torch.onnx.export(model, (data,), out / "float.onnx", verbose=False),
            "its old exporter": lambda: torch.onnx.export(model, (data,), out / "old.onnx", dynamo=False),
            "export": lambda: qt.export(copy.deepcopy(ours), data, out),
            "with prepare and calibrate": lambda: qt.export(calibrated(model, data, qt.targets.Eve()), data, out),
            "import": lambda: app(["import", str(out / "import_config.txt")], standalone_mode=False),
        }
        with contextlib.redirect_stdout(io.StringIO()):
            times = fastest(jobs, options.seconds, warm_up=1)
        report("resnet18", times)

    with tempfile.TemporaryDirectory() as name:
        write_dumps(Path(name), 320)
        folders = [str(Path(name, side)) for side in ("import", "board")]
        jobs = {
            "NumPy reads the files": process("-c", READER, *folders),
            "compare": process("-m", "qemu_tidl", "compare", *folders),
            "with the net file": process("-m", "qemu_tidl", "compare", *folders, "--net", str(Path(name, "net.bin"))),
        }
        report("66 pairs of dumps, whole process", fastest(jobs, options.seconds))


def functions(options: argparse.Namespace) -> None:
    """Each on 16 frames where it takes several, beside the float model's pass over those."""
    time_functions("32x32, 4 layers", lambda: chain([3, 16, 32, 32, 16]), (3, 32, 32), options)
    time_functions("250 layers", lambda: chain([3] + [16] * 250), (3, 32, 32), options)
    time_functions("mobilenet_v2", models.mobilenet_v2, (3, 224, 224), options)


def time_functions(name: str, build: Builder, size: Size, options: argparse.Namespace) -> None:
    data, target = torch.rand(16, *size), target_of(options)
    model = settled(build, data).eval()
    ours = calibrated(model, data, target)
    with tempfile.TemporaryDirectory() as folder:
        qt.export(ours, data[:1], folder)
        program = qt.load(folder)
        frames = (data * 255).numpy().astype(program.network.input_format(0).dtype)
        stream, first, second = program.stream(qt.History(20, 5, 0)), program.run(frames[0]), program.run(frames[1])
        jobs: dict[str, Job] = {
            "float": frame(model, data),
            "prepare": lambda: qt.prepare(model, data[:1], target=target),
            "calibrate": lambda: qt.calibrate(copy.deepcopy(ours), [data], progress=False),
            "prune": lambda: qt.prune(copy.deepcopy(ours), 0.5, data[:1]),
            "check": lambda: qt.check(ours, data[:1]),
            "analyze": lambda: qt.analyze(ours, [data]),
            "export": lambda: qt.export(copy.deepcopy(ours), data[:1], folder),
            "load and run": lambda: qt.load(folder).run(frames[0]),
            "stream": lambda: [stream.run(pixels).outputs for pixels in frames],
            "compare": lambda: qt.compare(first, second),
        }
        report(name, fastest(jobs, options.seconds, warm_up=0))


def long_runs(options: argparse.Namespace) -> None:
    """The peak memory of `qemu-tidl run`, as a whole process."""
    data = torch.rand(2, 3, 64, 64)
    ours = calibrated(settled(lambda: chain([3, 16, 32, 8]), data), data, target_of(options))
    with tempfile.TemporaryDirectory() as name:
        out, video = Path(name), Path(name, "video.y")
        qt.export(ours, data, out)
        np.random.default_rng(0).integers(256, size=(10_000, 3, 64, 64), dtype=np.uint8).tofile(video)
        command = [
            sys.executable,
            "-c",
            PEAK_MEMORY,
            "run",
            name,
            "--input",
            str(video),
            "--output",
            str(out / "result.bin"),
        ]
        peaks = {
            f"{count:,} frames": int(subprocess.check_output([*command, "--frames", str(count)]))
            for count in (100, 10_000)
        }
        report("memory of run", dict(peaks), "MiB", 2**-10)
