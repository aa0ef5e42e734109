"""Train, export, run and debug CNNs in the exact arithmetic of Texas Instruments' TIDL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qemu_tidl import nn, targets
    from qemu_tidl.analysis.analyze import analyze
    from qemu_tidl.analysis.check import check
    from qemu_tidl.analysis.compare import compare
    from qemu_tidl.analysis.mixing import choose_16bit
    from qemu_tidl.deploy.export import export
    from qemu_tidl.errors import TidlError, TidlWarning
    from qemu_tidl.frontends.from_onnx.reader import read_onnx
    from qemu_tidl.frontends.from_torch.prepare import prepare
    from qemu_tidl.frontends.loading import load_model
    from qemu_tidl.frontends.substitution import substitute
    from qemu_tidl.nn.controls import freeze
    from qemu_tidl.runtime.pictures import Preprocessing
    from qemu_tidl.runtime.program import Program, load
    from qemu_tidl.targets.base import History
    from qemu_tidl.tuning.calibrate import calibrate
    from qemu_tidl.tuning.distill import distill
    from qemu_tidl.tuning.sparsity import prune

# Names resolve on first use, so that commands which need no torch do not import it.
_HOMES = {
    "History": "targets.base",
    "Program": "runtime.program",
    "TidlError": "errors",
    "TidlWarning": "errors",
    "Preprocessing": "runtime.pictures",
    "analyze": "analysis.analyze",
    "check": "analysis.check",
    "choose_16bit": "analysis.mixing",
    "compare": "analysis.compare",
    "prune": "tuning.sparsity",
    "calibrate": "tuning.calibrate",
    "distill": "tuning.distill",
    "export": "deploy.export",
    "freeze": "nn.controls",
    "load": "runtime.program",
    "load_model": "frontends.loading",
    "read_onnx": "frontends.from_onnx.reader",
    "prepare": "frontends.from_torch.prepare",
    "substitute": "frontends.substitution",
}

__all__ = [
    "History", "Preprocessing", "Program", "TidlError", "TidlWarning", "analyze", "calibrate", "check", "choose_16bit",
    "compare", "distill", "export", "freeze", "load", "load_model", "nn", "prepare", "prune", "read_onnx",
    "substitute", "targets",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
