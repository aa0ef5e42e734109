"""Run a network's files on frames from disk, as `qemu-tidl run` does."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO

import numpy as np

from qemu_tidl.errors import TidlError
from qemu_tidl.files import PathLike
from qemu_tidl.graph import ops
from qemu_tidl.progress import progress_bar
from qemu_tidl.runtime.frames import as_argument, list_files, read_frames
from qemu_tidl.runtime.intake import Intake, recorded_intake
from qemu_tidl.runtime.pictures import TI_TYPES, Preprocessing, is_picture
from qemu_tidl.runtime.program import Program
from qemu_tidl.runtime.trace import Trace
from qemu_tidl.targets.base import Evidence, History, Network
from qemu_tidl.targets.eve.inference_config import q_bytes, read_inference_config
from qemu_tidl.targets.folder import MANIFEST, export_of, read_manifest, read_network, write_outputs


@dataclass(frozen=True)
class RunRequest:
    network: Network
    sources: tuple[Path, ...]
    """The files that the job came from, which no output may overwrite."""
    inputs: tuple[Path, ...] = ()
    frames: int | None = None
    intake: Intake = field(default_factory=Intake)
    history: History = field(default_factory=History)
    output: Path | None = None
    traces: Path | None = None
    trace_stem: str = "trace_dump"
    device_traces: Path | None = None
    writes_q: bool = False
    calibrated_net: Path | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Output:
    id: int
    name: str
    shape: ops.Shape
    type: str
    evidence: str


@dataclass(frozen=True, slots=True)
class FrameResult:
    scales: tuple[float, ...]
    top: tuple[int | None, ...]
    """For each output, its scale, and the index of its largest value if it is flat."""
    saturated: dict[str, int]
    """By layer, how many values its range cut off. Layers with none are left out."""


@dataclass(frozen=True)
class Run:
    outputs: tuple[Output, ...]
    frames: tuple[FrameResult, ...]
    history: History
    guesses: tuple[str, ...]
    """The rules behind the outputs that are only guesses."""
    written: tuple[str, ...]
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def job_from_files(net: Path, params: Path | None, soc: str | None = None) -> RunRequest:
    """For whatever `qt.load` takes. An export's manifest may say how to read pictures."""
    network = read_network(net, params, soc=soc, to_run=True)
    if not (net / MANIFEST).is_file():
        kept = ("*.onnx", "*.json", "*.prototxt", "*_net.bin", "*_io_1.bin")
        sources = (net, *filter(None, [params]), *(path for pattern in kept for path in net.glob(pattern)))
        return RunRequest(network, sources, intake=_intake_beside(net, network) or Intake())
    manifest = read_manifest(net)
    sources = (net / MANIFEST, *(net / name for name in manifest["files"] if "\0" not in name))
    return RunRequest(network, sources, intake=Intake() if soc and manifest["units"] else recorded_intake(net))


def _intake_beside(net: Path, network: Network) -> Intake | None:
    """That of the export whose net file this is."""
    folder = export_of(net) if net.is_file() else None
    is_its_own = folder and sha256(network.image or b"").hexdigest() in read_manifest(folder)["files"].values()
    return recorded_intake(folder) if folder and is_its_own else None


def job_from_config(path: PathLike) -> RunRequest:
    settings = read_inference_config(path)
    network = read_network(settings.net, settings.params)
    settings.check(network)
    config, base = settings.config, settings.host_traces
    has_pictures = any(map(is_picture, list_files([settings.input])))
    if "rawImage" in config and config.flag("rawImage", True) == has_pictures:
        config.override("rawImage", int(not has_pictures), f"the input is {'a' if has_pictures else 'no'} picture")
    intake = _intake_beside(settings.net, network) if settings.preproc_type is None else None
    return RunRequest(
        network,
        (config.file, settings.net, settings.params),
        (settings.input,),
        settings.frames,
        intake or Intake(TI_TYPES[settings.preproc_type or 0]),
        settings.history,
        settings.output,
        base and base.parent,
        base.name if base else RunRequest.trace_stem,
        settings.device_traces,
        settings.writes_q,
        settings.calibrated_net,
        tuple(config.notes),
    )


def run(job: RunRequest) -> Run:
    """Outputs are appended frame by frame, and traces are those of the last frame, as with TI's tools."""
    network, inputs = job.network, list_files(job.inputs)
    if job.output and job.output.suffix.lower() == ".npy" and len(network.graph.outputs) > 1:
        raise TidlError(f"{job.output}: a .npy file holds one output, and there are several. Name a .bin file.")
    frames = map(as_argument, read_frames(network, job.inputs, job.frames, job.intake))
    program, first, results = Program(network), next(frames), []
    if job.calibrated_net:
        program = program.calibrate(first)
    stream = program.stream(job.history)
    is_array = job.output is not None and job.output.suffix.lower() == ".npy" and not job.writes_q
    with TemporaryFile() as spool:  # the outputs of a long video need not fit in memory
        for frame in progress_bar(chain([first], frames), "Running"):
            trace = stream.run(frame)
            results.append(_result(trace))
            if is_array and len(results) == 1:
                _write_header(spool, trace.outputs[0].values, 0)
            if job.output:
                spool.write(trace.output_bytes())
                spool.writelines(q_bytes(tensor.format) for tensor in trace.outputs if job.writes_q)
        files: dict[Path, Any] = _trace_files(job, trace)
        if job.output and (job.output in files or job.output == job.calibrated_net):
            raise TidlError(f"{job.output}: two outputs would be this one file. Give each a name of its own.")
        written = [str(folder) for folder in (job.traces, job.device_traces) if folder]
        if job.calibrated_net:
            files[job.calibrated_net] = next(iter(network.target.write(program.network).values()))
            written.append(str(job.calibrated_net))
        if job.output:
            if is_array:
                _write_header(spool, trace.outputs[0].values, len(results))
            spool.seek(0)
            files[job.output] = spool
            written.append(str(job.output))
        write_outputs(files, inputs=[*job.sources, *inputs])
    outputs = tuple(
        Output(data_id, x.name, network.graph.shapes[data_id], x.values.dtype.name, str(x.evidence))
        for data_id, x in zip(network.graph.outputs, trace.outputs, strict=True)
    )
    notes = (*job.notes, *_notes(job, inputs, files))
    return Run(
        outputs,
        tuple(results),
        job.history,
        _guesses(program.network, job.history, len(results)),
        tuple(written),
        notes,
    )


def _result(trace: Trace) -> FrameResult:
    producers = trace.network.graph.producers
    is_vector = [
        x.values.size in x.values.shape and not isinstance(producers[data_id].op, ops.Detection | ops.ArgMax)
        for data_id, x in zip(trace.network.graph.outputs, trace.outputs, strict=True)
    ]
    return FrameResult(
        tuple(x.scale for x in trace.outputs),
        tuple(int(x.values.argmax()) if flat else None for x, flat in zip(trace.outputs, is_vector, strict=True)),
        {x.name: x.saturated for x in trace.values() if x.saturated},
    )


def _trace_files(job: RunRequest, trace: Trace) -> dict[Path, bytes]:
    files = {}
    if job.traces:
        for name, content in trace.files().items():
            files[job.traces / name.replace(RunRequest.trace_stem, job.trace_stem, 1)] = content
    if job.device_traces:
        for data_id, x in trace.items():  # a device does not add 128 to signed values
            files[job.device_traces / f"trace_dump_{data_id}_{x.values.shape[2]}x{x.values.shape[1]}.bin"] = (
                x.values.tobytes()
            )
    return files


def _write_header(file: BinaryIO, frame: np.ndarray, count: int) -> None:
    """NumPy pads the header of a .npy file, so that it can be written again with any count."""
    file.seek(0)
    header = {"descr": frame.dtype.str, "fortran_order": False, "shape": (count, *frame.shape)}
    np.lib.format.write_array_header_1_0(file, header)


def _guesses(network: Network, history: History, frames: int) -> tuple[str, ...]:
    layers = [str(layer) for layer, formula in network if formula.evidence is Evidence.GUESS]
    return (*layers, *(["range history after the first frame"] if frames > 1 and history != History() else []))


def _notes(job: RunRequest, inputs: Sequence[Path], files: dict[Path, Any]) -> Iterator[str]:
    if any(map(is_picture, inputs)):
        yield f"Pictures were read as {job.intake.preprocessing or Preprocessing(real=False)}."
    if job.traces and (others := set(job.traces.glob("trace_dump_*.y")) - set(files)):
        yield f"{job.traces} holds {len(others)} traces that this run did not write, such as {min(others).name}."
