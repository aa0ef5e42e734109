"""How files become a model's inputs, as a command is told or as an export has recorded it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qemu_tidl.errors import TidlError
from qemu_tidl.runtime.pictures import Preprocessing
from qemu_tidl.targets.folder import MANIFEST, read_manifest, sealed_file

HOST_FILE = "host_input.onnx"

Host = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


@dataclass(frozen=True)
class Intake:
    preprocessing: Preprocessing | None = None
    """None if nothing is known of the pixels."""
    takes_arrays: bool = False
    """Whether whole numbers in a NumPy file go the way of pixels, and are not the device's integers."""
    takes_raw: bool = False
    """The same for raw files, but for an export's own `input.bin`."""
    is_told: bool = False
    """Whether this very command was given a mean or a scale, which must then apply to every file."""
    is_recorded: bool = False
    shapes: Sequence[Sequence[int]] = ()
    """Of the model's arguments, if the host computes the device's inputs from those."""
    host: Host | None = None

    @staticmethod
    def of_samples(preprocessing: Preprocessing, is_told: bool = True) -> "Intake":
        """For a model's samples, of which no file holds the device's integers."""
        return Intake(preprocessing, takes_arrays=True, takes_raw=True, is_told=is_told and preprocessing.is_stated)

    def told(self, preprocessing: Preprocessing) -> "Intake":
        """With a command's own preprocessing, in the place of any that is recorded."""
        if not preprocessing.real or preprocessing.square or preprocessing.middle < 1:
            return Intake(preprocessing)
        own = self.preprocessing if self.is_recorded and self.preprocessing else preprocessing
        own = replace(own, mean=preprocessing.mean or own.mean, scale=preprocessing.scale or own.scale)
        return replace(self, preprocessing=own, takes_arrays=True, is_told=True)

    def are_pixels(self, array: np.ndarray) -> bool:
        """For whole numbers. Where an export took pixels, so are those of any type that only pixels would be."""
        if array.dtype == np.uint8 or not (self.takes_arrays and self.preprocessing):
            return array.dtype == np.uint8
        return self.preprocessing.is_stated or (self.is_recorded and 1 < array.max() <= 255)

    def to_json(self) -> dict[str, Any]:
        return {
            "preprocessing": self.preprocessing and asdict(self.preprocessing),
            "takes_arrays": self.takes_arrays,
            "takes_raw": self.takes_raw,
            "shapes": [list(shape) for shape in self.shapes],
        }


def recorded_intake(folder: Path) -> Intake:
    manifest = read_manifest(folder)
    if "intake" not in manifest:
        return Intake(described_preprocessing(manifest.get("preprocessing")))
    try:
        stored = manifest["intake"]
        preprocessing = Preprocessing(**stored["preprocessing"]) if stored["preprocessing"] else None
        shapes = [tuple(map(int, shape)) for shape in stored["shapes"]]
        intake = Intake(preprocessing, bool(stored["takes_arrays"]), bool(stored["takes_raw"]), False, True, shapes)
    except (ValueError, KeyError, TypeError, ArithmeticError) as error:
        raise TidlError(f"{folder / MANIFEST}: its intake is damaged ({error!r}). Export the model again.") from None
    return replace(intake, host=_StoredHost(folder, manifest)) if shapes else intake


def described_preprocessing(description: Any) -> Preprocessing | None:
    """From a manifest's free-form entry, if the export command or the training scripts wrote that."""
    try:
        if description.keys() - {"keeps_aspect"} == {"pixels", "divisor", "mean", "std"}:
            mean, deviation = (255 * np.array(description[key], float) for key in ("mean", "std"))
            return Preprocessing(mean.tolist(), (1 / deviation).tolist(), bool(description.get("keeps_aspect")))
        is_known = description.keys() in ({"mean", "scale"}, {"mean", "scale", "real"})
        return Preprocessing(description["mean"], description["scale"]) if is_known else None
    except (AttributeError, TypeError, ValueError):
        return None


class _StoredHost:
    def __init__(self, folder: Path, manifest: Mapping[str, Any]) -> None:
        self._folder, self._manifest, self._run = folder, manifest, None  # type: Path, Any, Host | None

    def __call__(self, arguments: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        if HOST_FILE not in self._manifest["files"]:
            raise TidlError(
                f"{self._folder}: its model preprocesses on the host, with code that ONNX cannot hold. "
                "Run that code yourself, and give the device's integers in a raw file"
            )
        self._run = self._run or onnx_host(sealed_file(self._folder, self._manifest, HOST_FILE))
        return self._run(arguments)


def onnx_host(serialized: bytes) -> Host:
    """It takes and gives one frame of each tensor, without the batch's axis."""
    from qemu_tidl.graph.onnx_node import run_alone  # onnx is slow to import

    return partial(_on_one_frame, partial(run_alone, serialized))


def _on_one_frame(run: Host, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [result[0] for result in run([np.asarray(x, np.float32)[None] for x in arguments])]
