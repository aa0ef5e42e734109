"""Our speed beside float's and the peers', as ratios within one run.

python -m benchmarks.speed [training] [frames] [wide] ... [--target eve|SOC] [--device cuda]
"""

import argparse
import copy
import os
import tempfile
import warnings
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse
from torch.fx.proxy import TraceError

import qemu_tidl as qt
from benchmarks import models, zoo
from benchmarks.jobs import Builder, Size, calibrated, chain, channels_last, frame, settled, step, target_of
from benchmarks.peers import freeze_observers, peers
from benchmarks.timing import fastest, machine, operations, peak_bytes, repeated, report
from benchmarks.tools import commands, functions, long_runs
from qemu_tidl.cpu.byte_sums import int8_is_exact

TI_NETS = Path(os.environ.get("QEMU_TIDL_SHARED", "../shared"), "ti-vectors/nets")
_RUNS = 32  # as many steps as a plan is held for


def trainees(build: Builder, size: Size, options: argparse.Namespace) -> dict[str, tuple[nn.Module, Tensor]]:
    """Ours gets the model and the batch as users have them, in NCHW, and the default calibration."""
    plain = torch.randn(size, device=options.device)
    data, model = plain.contiguous(memory_format=torch.channels_last), settled(build, plain)
    live = calibrated(model, plain[:8], target_of(options), ("equalization", "clipping", "rounding", "bias"))
    frozen = copy.deepcopy(live)
    qt.freeze(frozen)
    return {"float": (channels_last(model), data), "ours": (live, plain), "frozen": (frozen, plain)}


def time_training(name: str, build: Builder, size: Size, options: argparse.Namespace) -> None:
    variants = trainees(build, size, options)
    model, data = variants["float"]
    wrap: Any = torch.compile if options.compile else lambda module: module
    torch.compiler.reset()
    jobs = {label: step(wrap(module), batch, options.autocast) for label, (module, batch) in variants.items()}
    jobs |= {peer: step(module, data) for peer, module in peers(model, data).items()} if options.peers else {}
    report(f"step, {name}", fastest(jobs, options.seconds))
    report(f"its memory, {name}", {label: peak_bytes(job) for label, job in jobs.items()}, "MiB", 2**-20)


def folded(model: nn.Module) -> nn.Module:
    """A copy with each BatchNorm in its convolution. What torch.fx cannot trace is folded part by part."""
    if not any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        return model
    try:
        return fuse(model)
    except (TraceError, NotImplementedError):
        model = copy.deepcopy(model)
        for name, child in model.named_children():
            setattr(model, name, folded(child))
        return model


def time_frames(name: str, build: Builder, size: Size, options: argparse.Namespace, ti_net: str = "") -> None:
    samples = torch.rand(2, *size)
    plain, data = samples[:1], samples[:1].contiguous(memory_format=torch.channels_last)
    model, pixels = settled(build, samples).eval(), np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    jobs = {"float": frame(channels_last(folded(model)), data)}

    def add(label: str, program: qt.Program) -> None:
        jobs[label] = lambda: program.run(pixels)

    targets = {"": target_of(options)} | ({" 12 bits": qt.targets.Eve(12)} if options.target == "eve" else {})
    for suffix, target in targets.items():
        ours = calibrated(model, samples, target)
        jobs[f"eval{suffix}"] = frame(ours, plain)
        with tempfile.TemporaryDirectory() as folder:
            qt.export(ours, samples, folder)
            program = qt.load(folder)
        pixels = pixels.astype(program.network.input_format(0).dtype)
        add(f"run{suffix}", program)
    if ti_net and TI_NETS.is_dir() and options.target == "eve":
        add(f"run TI's {ti_net}", qt.load(TI_NETS / f"{ti_net}_net.bin", TI_NETS / f"{ti_net}_param.bin"))
    if options.peers:
        jobs |= {peer: frame(freeze_observers(module), data) for peer, module in peers(model, samples).items()}
    report(f"frame, {name}", fastest(jobs, options.seconds))


def training(options: argparse.Namespace) -> None:
    for build in (models.jacintonet11, models.resnet18, models.mobilenet_v2):
        time_training(build.__name__, build, (options.batch, 3, 224, 224), options)


def host_work(options: argparse.Namespace) -> None:
    """What a step costs the host, which on a GPU is what it costs at a small batch."""
    chain_of_40 = trainees(lambda: chain([3] + [16] * 40), (4, 3, 16, 16), options)
    jobs = {label: repeated(step(*variant), _RUNS) for label, variant in chain_of_40.items()}
    report("step, 40 convolutions", fastest(jobs, options.seconds, warm_up=1), factor=1e3 / _RUNS)
    for build in (models.jacintonet11, models.resnet18, models.mobilenet_v2):
        variants = trainees(build, (4, 3, 32, 32), options)
        for title, update in (("operations", False), ("with SGD", True)):
            counts = {label: operations(step(*variant, update=update)) for label, variant in variants.items()}
            report(f"{title}, {build.__name__}", counts, "", 1)


def frames(options: argparse.Namespace) -> None:
    time_frames("jacintonet11", models.jacintonet11, (3, 224, 224), options, "j11")
    time_frames("jsegnet21", models.jsegnet21, (3, 512, 1024), options, "jseg21")
    time_frames("mobilenet_v2", models.mobilenet_v2, (3, 224, 224), options)


def wide(options: argparse.Namespace) -> None:
    """Shapes that nothing was tuned to."""
    cases: dict[str, tuple[Builder, Size]] = {
        "32x32, 4 layers": (lambda: chain([3, 16, 32, 32, 16]), (3, 32, 32)),
        "odd channels": (lambda: chain([3, 19, 37, 53, 11]), (3, 97, 131)),
        "dilated": (lambda: chain([3, 48, 48, 48], dilation=4), (3, 96, 96)),
        "250 layers": (lambda: chain([3] + [16] * 250), (3, 32, 32)),
        "unet": (models.unet, (3, 128, 128)),
    }
    for name, (build, size) in cases.items():
        time_frames(name, build, size, options)
        time_training(name, build, (32 if size[1] == 32 and "250" not in name else 8, *size), options)
    time_frames("2048x1024", models.jsegnet21, (3, 1024, 2048), options)


def todays_networks(options: argparse.Namespace) -> None:
    """It needs the census's packages and a C7x target, and runs only when it is named."""
    zoo.declare_nms()
    for name, build, side in (
        ("mobilenet_v3_large", partial(zoo.torchvision, "mobilenet_v3_large"), 224),
        ("yolov8n", lambda: zoo.YoloMaps(zoo.ultralytics("yolov8n")), 320),
    ):
        time_frames(name, build, (3, side, side), options)
        time_training(name, build, (options.batch, 3, side, side), options)


def drop_ins(options: argparse.Namespace) -> None:
    """One network written with the merged drop-ins, and with a drop-in for each of torch's layers."""
    channels, plain, layers = [3, 32, 64, 64, 128, 128], torch.randn(8, 3, 64, 64), qt.nn
    data, model = plain.contiguous(memory_format=torch.channels_last), settled(lambda: chain(channels), plain)
    merged = [layers.ConvBnReLU2d(a, b, 3, padding=1) for a, b in pairwise(channels)]
    forms = {"merged": nn.Sequential(*merged), "one by one": chain(channels, layers)}
    forms = {name: nn.Sequential(layers.Input(target=target_of(options)), form) for name, form in forms.items()}
    forms = {name: qt.calibrate(form, [plain], methods=(), progress=False) for name, form in forms.items()}
    jobs = {"float": step(channels_last(model), data)} | {name: step(form, plain) for name, form in forms.items()}
    report("step, drop-ins", fastest(jobs, options.seconds))
    jobs = {"float": frame(channels_last(fuse(model.eval())), data[:1])}
    jobs |= {name: frame(form, plain[:1]) for name, form in forms.items()}
    report("frame, drop-ins", fastest(jobs, options.seconds))


def main() -> None:
    parts = {
        part.__name__: part for part in (training, host_work, frames, wide, drop_ins, commands, functions, long_runs)
    }
    usual, parts = list(parts), parts | {"todays_networks": todays_networks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all but the last by default")
    parser.add_argument("--target", default="eve", help="eve, or a C7x device such as am68a")
    parser.add_argument("--device", default="cpu", help="where to train")
    parser.add_argument("--compile", action="store_true", help="train under torch.compile, float too")
    parser.add_argument("--autocast", action="store_true", help="train under autocast, float too")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=6, help="how long to time each row")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    print(f"{machine()}, int8 routines {'on' if int8_is_exact() else 'off'}, target {options.target}")
    for name in options.parts or usual:
        parts[name](options)


if __name__ == "__main__":
    main()
