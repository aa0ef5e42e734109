"""Frames from raw files, NumPy files, pictures and folders of those, one at a time. Nothing here imports torch."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.files import MAX_FILE_BYTES, PathLike
from qemu_tidl.fixed.arrays import rounded_away
from qemu_tidl.graph.ops import shape_text
from qemu_tidl.runtime import pictures
from qemu_tidl.runtime.intake import Intake
from qemu_tidl.runtime.pictures import Preprocessing, is_picture
from qemu_tidl.targets.base import Formula, Network
from qemu_tidl.targets.folder import GOLDEN_INPUT

Shapes = Sequence[Sequence[int]]
Frames = Iterator[tuple[np.ndarray, ...]]
"""Each frame is one array per input."""

_ARRAY_SUFFIXES = (".npy", ".npz")
_FOLDER_SUFFIXES = (*pictures.SUFFIXES, *_ARRAY_SUFFIXES, ".y", ".bin", ".raw")
_UNKNOWN, _SAMPLES = Intake(), Intake.of_samples(Preprocessing())


class _Real(NamedTuple):
    """One of the model's arguments, as opposed to the device's integers."""

    values: np.ndarray


def read_frames(
    network: Network, paths: Sequence[PathLike], count: int | None = None, intake: Intake = _UNKNOWN
) -> Frames:
    """The network's input integers.

    Args:
        paths: files and folders, in the order of their frames. A network with several inputs takes one path
            per input, or raw or .npz files that hold all inputs.
        count: how many frames to read; 0 for all. Without it a raw file must hold exactly one, since a frame
            of the wrong size can pass for several.
    """
    ids, found = network.graph.inputs, 0
    ports = [
        _InputPort(network.input_formula(i), shape, (1, *shape[1:]) if network.has_spare_plane(i) else shape)
        for i in ids
        for shape in [network.graph.shapes[i]]
    ]
    shapes = intake.shapes or [port.bare for port in ports]
    groups = (
        [([path], slice(i, i + 1)) for i, path in enumerate(paths)]
        if len(paths) == len(shapes) > 1
        else [(paths, slice(None))]
    )
    streams = [_named_parts(list_files(group), ports[part], shapes[part], count, intake) for group, part in groups]
    for named in islice(_in_step(streams), count or None):
        found += 1
        with blame(", ".join(str(path) for path, _ in named)):
            parts = [part for _, own in named for part in own]
            frame = tuple(map(network.fit_frame, ids, _integers(parts, ports, intake)))
        yield frame
    if count and found < count:
        raise TidlError(f"{', '.join(map(str, paths))}: {count} frames were asked for, and it holds {found}.")


def read_samples(paths: Sequence[PathLike], shapes: Shapes, intake: Intake = _SAMPLES) -> Frames:
    """A float model's inputs as float32, one array of each of `shapes` per frame."""
    for path in list_files(paths):
        with blame(path):
            yield from _reals(path, shapes, intake)


def as_argument(frame: tuple[np.ndarray, ...]) -> np.ndarray | tuple[np.ndarray, ...]:
    """As `Program.run` takes it."""
    return frame if len(frame) > 1 else frame[0]


def list_files(paths: Iterable[PathLike]) -> list[Path]:
    """Each folder is replaced by the frame files below it, with frame_2 before frame_10."""
    files = []
    for path in map(Path, paths):
        if path.is_dir():
            below = (file for file in path.rglob("*") if file.suffix.lower() in _FOLDER_SUFFIXES and file.is_file())
            visible = [file for file in below if not any(part[0] == "." for part in file.relative_to(path).parts)]
            if not visible:
                raise TidlError(f"{path}: this folder holds no frames. They end in {', '.join(_FOLDER_SUFFIXES)}.")
            files += sorted(visible, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), file.as_posix()))
        elif path.is_file():
            files.append(path)
        else:
            raise TidlError(f"{path}: there is no such file or folder. Check the path.")
    return files


def is_raw(path: Path) -> bool:
    return not is_picture(path) and path.suffix.lower() not in _ARRAY_SUFFIXES


def holds_bytes(path: Path) -> bool:
    """Whether it holds pixels even without a mean or a scale."""
    with blame(path):
        return path.suffix.lower() not in _ARRAY_SUFFIXES or any(x.dtype == np.uint8 for x in _arrays(path))


def holds_real_values(path: Path) -> bool:
    with blame(path):
        return path.suffix.lower() in _ARRAY_SUFFIXES and any(map(_is_real, _arrays(path)))


def _is_real(array: np.ndarray) -> bool:
    """Floats that are all whole numbers are integers that passed through a float type."""
    return array.dtype.kind == "f" and any((_finite(part) % 1).any() for part in np.atleast_2d(array))


class _InputPort(NamedTuple):
    """One input of a network."""

    formula: Formula
    shape: tuple[int, ...]
    bare: tuple[int, ...]
    """The shape without a spare plane."""


def _integers(parts: Sequence[Any], ports: Sequence[_InputPort], intake: Intake) -> list[np.ndarray]:
    if intake.host and any(isinstance(part, _Real) for part in parts):
        if not all(isinstance(part, _Real) for part in parts):
            raise TidlError("the host preprocesses this model's inputs, so give all or none as the device's integers")
        parts = [*map(_Real, intake.host([part.values for part in parts]))]
    if len(parts) != len(ports):
        raise TidlError(f"it gives {len(parts)} inputs, and the device has {len(ports)}. Put them all in one raw file")
    pairs = zip(parts, ports, strict=True)
    return [quantized(x.values.reshape(port.bare), port.formula) if isinstance(x, _Real) else x for x, port in pairs]


def _named_parts(
    files: Sequence[Path], ports: Sequence[_InputPort], shapes: Shapes, count: int | None, intake: Intake
) -> Iterator[tuple[Path, Sequence[Any]]]:
    for path in files:
        with blame(path):
            yield from ((path, frame) for frame in _parts(path, ports, shapes, count, intake))


def _parts(
    path: Path, ports: Sequence[_InputPort], shapes: Shapes, count: int | None, intake: Intake
) -> Iterable[Sequence[Any]]:
    """For each frame, each input as the device's integers or as a `_Real`."""
    types, steps = [port.formula.output.dtype for port in ports], intake.preprocessing
    if is_raw(path) and not (intake.takes_raw and path.name != GOLDEN_INPUT):
        return _raw(path, _raw_shapes(path, ports, count), types, count is None)
    if is_picture(path) and steps is None:
        if intake.is_recorded or any(port.formula.output.signed and not port.formula.gains for port in ports):
            raise TidlError(
                "the network's input is not plain pixels, so they need the preprocessing that it was trained with. "
                "Give --mean and --scale, or TI's --preproc-type"
            )
        steps = Preprocessing(real=False)
    if is_picture(path) and steps and not steps.real:
        frames = _reals(path, [port.bare for port in ports], Intake(steps))
        return (
            [quantized(x, port.formula, real=False) for x, port in zip(frame, ports, strict=True)] for frame in frames
        )
    if not is_raw(path) and not is_picture(path):
        arrays = _arrays(path)
        # No camera gives signed bytes.
        are_integers = [
            not _is_real(x) and (not intake.takes_arrays or (x.dtype.kind == "i" and x.dtype in types)) for x in arrays
        ]
        if all(are_integers) or (not intake.host and not intake.takes_arrays):
            return _device_arrays(path, ports)
    return ([*map(_Real, frame)] for frame in _reals(path, shapes, intake, count is None))


def _device_arrays(path: Path, ports: Sequence[_InputPort]) -> Iterator[list[np.ndarray]]:
    batches = [
        _as_batch(array, port.bare if _holds(array, port.bare) and not _holds(array, port.shape) else port.shape)
        for array, port in zip(_arrays(path, len(ports)), ports, strict=True)
    ]
    real = list(map(_is_real, batches))
    for frame in _in_step(batches):
        yield [
            quantized(x, port.formula) if is_real else x for x, port, is_real in zip(frame, ports, real, strict=True)
        ]


def _reals(path: Path, shapes: Shapes, intake: Intake, single: bool = False) -> Frames:
    """The one way from a file to a model's inputs.

    Bytes are pixels. So are other whole numbers, if there is a mean or a scale for them. All else is real already.
    """
    steps = intake.preprocessing or Preprocessing()
    if is_picture(path):
        if len(shapes) > 1:
            raise TidlError(
                f"a picture fills one input, and there are {len(shapes)}. Use a .npz file with an array each"
            )
        yield (_finite(steps.read(path, shapes[0])),)
        return
    if is_raw(path):
        frames, are_pixels = _raw(path, shapes, single=single), [True] * len(shapes)
    else:
        batches = [_as_batch(array, shape) for array, shape in zip(_arrays(path, len(shapes)), shapes, strict=True)]
        frames, are_pixels = _in_step(batches), [not _is_real(x) and intake.are_pixels(x) for x in batches]
        if intake.is_told and not any(are_pixels):
            raise TidlError(
                "it has fractions, so it holds the model's real values, which get no mean and no scale. "
                "Leave those options out, or save the pixels as whole numbers"
            )
    for frame in frames:
        with np.errstate(over="ignore"):  # what overflows is refused below
            reals = [steps.values(x) if own else x.astype(np.float32) for x, own in zip(frame, are_pixels, strict=True)]
        yield tuple(map(_finite, reals))


def _raw_shapes(path: Path, ports: Sequence[_InputPort], count: int | None) -> Shapes:
    """A file has the spare planes if its size allows it and they are zeros. Otherwise they are further frames."""
    full, bare = [port.shape for port in ports], [port.bare for port in ports]
    size = path.stat().st_size
    if full == bare or size % sum(map(prod, full)) or size == (count or 1) * sum(map(prod, bare)):
        return bare
    spare = (x[port.bare[0] :] for frame in _raw(path, full) for x, port in zip(frame, ports, strict=True))
    return bare if any(plane.any() for plane in spare) else full


def _raw(path: Path, shapes: Shapes, types: Sequence[np.dtype] = (), single: bool = False) -> Frames:
    types = types or [np.dtype(np.uint8)] * len(shapes)
    lengths = [prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, types, strict=True)]
    size, sizes = path.stat().st_size, " and ".join(map(shape_text, shapes))
    count, rest = divmod(size, sum(lengths))
    problem = f"it has {size:,} bytes, and a raw frame of {sizes} has {sum(lengths):,}"
    if rest or not count:
        raise TidlError(f"{problem}. Check the frame's size; raw frames are planar, without a header")
    if single and count > 1:
        raise TidlError(
            f"{problem}. If it really holds {count} frames of that size, say how many to read, "
            f"with --frames {count} or in the config"
        )
    with path.open("rb") as file:
        for _ in range(count):
            parts = zip(lengths, types, shapes, strict=True)
            yield tuple(np.frombuffer(file.read(length), dtype).reshape(shape) for length, dtype, shape in parts)


def _arrays(path: Path, inputs: int | None = None) -> list[np.ndarray]:
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            arrays = [content]
        else:
            with content:
                if sum(member.file_size for member in content.zip.infolist()) > MAX_FILE_BYTES:
                    raise ValueError(f"it unpacks to over {MAX_FILE_BYTES:,} bytes")
                arrays = [np.asarray(array) for array in content.values()]
    except Exception as error:  # a damaged file fails in NumPy, zipfile, zlib or tokenize, each in its own way
        raise TidlError(f"cannot read it as NumPy arrays ({error}). Write it with numpy.save") from None
    if inputs and len(arrays) != inputs:
        raise TidlError(f"it holds {len(arrays)} arrays for {inputs} inputs. Use a .npz file with one each, in order")
    if kinds := [array.dtype for array in arrays if array.dtype.kind not in "iuf"]:
        raise TidlError(f"it holds {kinds[0]} values, and frames are integers or floats")
    return arrays


def _holds(array: np.ndarray, shape: Sequence[int]) -> bool:
    """Whether it is one frame or a batch, leaving axes of length 1 aside."""
    given, wanted = ([size for size in sizes if size != 1] for sizes in (array.shape, shape))
    return bool(array.size) and wanted in (given, given[1:])


def _as_batch(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    if _holds(array, shape):
        return np.asarray(array).reshape(-1, *shape)
    if len(shape) == 3 and _holds(array, interleaved := (*shape[1:], shape[0])):
        return np.asarray(array).reshape(-1, *interleaved).transpose(0, 3, 1, 2)
    raise TidlError(f"its array is {shape_text(array.shape)}, and needs to be {shape_text(shape)} or a batch of that")


def _in_step(streams: Sequence[Iterable]) -> Iterator[tuple]:
    for parts in zip_longest(*streams):
        if any(part is None for part in parts):
            raise TidlError("the inputs have different numbers of frames. Give each the same number")
        yield parts


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise TidlError("it holds NaN or infinite values. Remove those frames")
    return values


def quantized(values: np.ndarray, formula: Formula, real: bool = True) -> np.ndarray:
    """In float32, as a prepared model quantizes its input."""
    format, levels = formula.output, _finite(values)
    if formula.gains:
        levels = values.astype(np.float32) * np.float32(formula.gains[0])
    elif real:
        levels = values.astype(np.float32) * np.float32(format.multiplier)
        levels = (rounded_away(levels) if formula.ties_away else levels) + format.zero_point
    return np.floor(levels + np.float32(0.5)).clip(format.low, format.high).astype(format.dtype)
