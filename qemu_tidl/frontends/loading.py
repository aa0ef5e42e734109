"""A user's model from what a command line can name: a factory and a checkpoint, or an ONNX file."""

import importlib
import pickle
import runpy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import torch
from torch import Tensor, nn

from qemu_tidl.engine.state import LayerState
from qemu_tidl.errors import TidlError, blame, warn
from qemu_tidl.files import PathLike
from qemu_tidl.frontends.from_torch.prepare import prepare
from qemu_tidl.graph.graph import MAX_TENSOR_VALUES
from qemu_tidl.graph.ops import shape_text
from qemu_tidl.nn.boundary import stored_target
from qemu_tidl.nn.recording import record
from qemu_tidl.runtime.intake import Intake
from qemu_tidl.runtime.pictures import Preprocessing
from qemu_tidl.targets import Eve, Target

_OF_ONE_TARGET = (".own_shift", ".weight_shift", ".bias_shift", ".target")
_NESTS = ("model", "state_dict", "model_state_dict")
_WRAPPERS = ("module.", "_orig_mod.")  # what DistributedDataParallel and torch.compile put in front of each key


@dataclass(frozen=True)
class Loaded:
    model: nn.Module
    example: tuple[Tensor, ...]
    """One frame per input, of the right shape and arbitrary values."""
    calibrated: bool
    """Whether `model` is made of device layers that have their ranges. If not, it may still be a float model."""
    trained_for: Target | None = None
    """The target that the checkpoint names."""

    def intake(self, mean: Sequence[float] | None, scale: Sequence[float] | None) -> Intake:
        """For its samples, given a command's options."""
        if getattr(self.model, "takes_integers", False) and not (mean or scale):
            return Intake.of_samples(Preprocessing(scale=(1.0,)), is_told=False)
        return Intake.of_samples(Preprocessing(mean or (), scale or ()))


def load_model(
    name: str,
    checkpoint: PathLike | None = None,
    shapes: Sequence[Sequence[int]] = (),
    *,
    target: Target | None = None,
    host: Sequence[str] = (),
    cut_after: Sequence[str] = (),
) -> Loaded:
    """A float model stays one, unless its checkpoint was saved after `prepare`: then it is prepared to fit."""
    for shape in shapes:
        if prod(shape) > MAX_TENSOR_VALUES:
            raise TidlError(
                f"An input of {shape_text(shape)} is over the limit of {MAX_TENSOR_VALUES:,} values. "
                "Check --input-shape."
            )
    if name.lower().endswith(".onnx"):
        from qemu_tidl.frontends.from_onnx.reader import read_onnx

        model, example = read_onnx(name, shapes)
    elif shapes:
        model, example = build(name), tuple(torch.ones(1, *shape) for shape in shapes)
    else:
        raise TidlError("A torch model does not know its input's size. Give it as --input-shape CxHxW.")
    if checkpoint is None:
        return Loaded(model, example, calibrated=False)
    state, trained_for = read_checkpoint(checkpoint)
    calibrated = any(key.endswith("stage.range") for key in state)
    if calibrated and not (target or trained_for or is_quantized(model)):
        warn(f"{checkpoint} does not say what it was trained for, so it is taken for {Eve()}. Name any other target.")
    if calibrated and target and trained_for and not trained_for.rounds_like(target):
        state = _carried_over(checkpoint, state, trained_for, target)
    if calibrated and not is_quantized(model):
        model = prepare(model, example, target=target or trained_for, host=host, cut_after=cut_after)
    try:
        with blame(checkpoint):
            model.load_state_dict(state)
    except RuntimeError as error:
        raise TidlError(
            f"{checkpoint} does not fit {name}. Use the factory, and the cuts, that it was trained with. {error}"
        ) from None
    if calibrated:
        recording = record(model, example)
        unset = [node.layer.name for node, own in recording.states() if own.is_unset]
        if 0 < len(unset) < len(list(recording.states())):
            raise TidlError(
                f"{checkpoint} has no range for layer '{unset[0]}'. Give the --host, --cut-after and --input-shape "
                "that it was trained with."
            )
        recording.place()
    return Loaded(model, example, calibrated, trained_for)


def _carried_over(path: PathLike, state: dict[str, Tensor], old: Target, new: Target) -> dict[str, Tensor]:
    """The weights and ranges serve another width of the same device. The corrections of the rounding do not."""
    if old.name != new.name:
        raise TidlError(
            f"{path} is for {old}, not for {new}. To carry the weights over, call "
            "float_model.load_state_dict(state, strict=False), and export that model's checkpoint with --data."
        )
    return {key: x for key, x in state.items() if not key.endswith(_OF_ONE_TARGET)}


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(module, LayerState) for module in model.modules())


def build(factory: str) -> nn.Module:
    """Call `file.py:function` or `package.module:function` without arguments."""
    home, _, function = factory.rpartition(":")
    if not home or not function.isidentifier():
        raise TidlError(
            f"'{factory}' names no model. Give file.py:function, package.module:function or an .onnx file; "
            "weights go in --checkpoint."
        )
    is_file = home.lower().endswith(".py")
    sys.path.insert(0, str(Path(home).resolve().parent if is_file else Path.cwd()))
    try:
        names = runpy.run_path(home) if is_file else vars(importlib.import_module(home))
        model = names[function]() if function in names else None
    except Exception as error:  # the user's own code
        raise TidlError(
            f"{factory} failed with {type(error).__name__}: {error}. Check the name and the code."
        ) from None
    if not isinstance(model, nn.Module):
        raise TidlError(f"{home} has no '{function}' that returns a torch.nn.Module. Check the name.")
    return model


def read_checkpoint(path: PathLike) -> tuple[dict[str, Tensor], Target | None]:
    """The model's `state_dict`, bare or nested, and the target that it was trained for. No code in the file runs."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, pickle.UnpicklingError, RuntimeError, EOFError, KeyError, ValueError, IndexError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is damaged, or holds more than tensors"
        raise TidlError(
            f"{path}: cannot load it ({cause}). Save it with torch.save(model.state_dict(), ...)."
        ) from None
    if isinstance(state, Mapping):
        state = next((state[nest] for nest in _NESTS if isinstance(state.get(nest), Mapping)), state)
    if not isinstance(state, Mapping) or not state or not all(isinstance(value, Tensor) for value in state.values()):
        raise TidlError(f"{path} holds no state_dict, bare or under {' or '.join(_NESTS)}. Save model.state_dict().")
    with blame(path):
        target = _first_target(state)
    for wrapper in _WRAPPERS:
        if all(key.startswith(wrapper) for key in state):
            state = {key.removeprefix(wrapper): value for key, value in state.items()}
    return dict(state), target


def _first_target(state: Mapping[str, Tensor]) -> Target | None:
    """Drop-ins that follow their input's target record the default, so the first layer decides."""
    metadata = getattr(state, "_metadata", None)
    metadata = metadata if isinstance(metadata, Mapping) else {}
    paths = (key.removesuffix(".range") for key in state if key.endswith(".range"))
    return next(filter(None, (stored_target(state, f"{path}.", metadata.get(path, {})) for path in paths)), None)
