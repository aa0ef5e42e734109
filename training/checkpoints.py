"""A checkpoint file that is always whole: the last one saved, or the one before."""

import io
import os
import pickle
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch

from qemu_tidl import TidlError

FORMAT_VERSION = 1


def save(path: Path, state: dict[str, Any]) -> None:
    content, draft = io.BytesIO(), path.with_name(f"{path.name}.new")
    torch.save(state | {"format_version": FORMAT_VERSION}, content)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(content.getbuffer())
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise TidlError(
            f"{path}: cannot write it ({error.strerror}). Any earlier checkpoint is whole. "
            "Check the path and the free space, and run the same command to go on."
        ) from None


def of_model(model: torch.nn.Module) -> str:
    """A fingerprint of its layers and weights."""
    digest = sha256(repr([type(module).__name__ for module in model.modules()]).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.float().numpy(force=True).tobytes())
    return digest.hexdigest()


def of_files(paths: Sequence[Path], root: Path) -> str:
    """A fingerprint of their names and sizes, which a copy of the folder keeps."""
    return sha256(
        ascii([(path.relative_to(root).as_posix(), path.stat().st_size) for path in paths]).encode()
    ).hexdigest()


def load(path: Path, settings: dict[str, Any], contents: dict[str, str]) -> dict[str, Any]:
    """The state of an earlier run, which must have had the same settings, and files with the same `contents`."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        version, earlier = int(state["format_version"]), dict(state["settings"])
        fingerprints = contents | dict(state.get("contents", {}))  # which the first release did not store
    except (OSError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, ValueError):
        raise TidlError(f"{path} is no checkpoint of this script. Move it away, or choose another --out.") from None
    if version > FORMAT_VERSION:
        raise TidlError(f"{path} has format version {version}, from a later release. Resume it with that one.")
    changes = [f"{key} was {earlier.get(key)}, is {now}" for key, now in settings.items() if earlier.get(key) != now]
    changes += [f"{name} changed" for name, now in contents.items() if fingerprints[name] != now]
    if changes:
        raise TidlError(
            f"{path} is from a run with other settings ({'; '.join(changes)}). "
            "Use the same ones to resume, or another --out to start afresh."
        )
    return state
