"""A stand-in for TI's import tool, on ONNX models."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.eve_tools.import_input import ImportInput, import_inputs
from qemu_tidl.files import read_bytes
from qemu_tidl.frontends.from_onnx.reader import read_onnx
from qemu_tidl.frontends.from_torch.prepare import convert
from qemu_tidl.runtime.frames import Frames, as_argument, list_files, read_frames
from qemu_tidl.runtime.intake import Intake
from qemu_tidl.runtime.program import Program
from qemu_tidl.runtime.trace import Trace
from qemu_tidl.targets.base import Finding, Network, refuse_errors
from qemu_tidl.targets.eve.import_config import ImportConfig, ImportTool, configured
from qemu_tidl.targets.eve.inference_config import TI_HISTORY
from qemu_tidl.targets.folder import write_outputs

TEMP_DIR = "tempDir"
_WRITTEN = "files.txt"
"""What the last import put in `tempDir`, so that the next removes those files and no others."""


@dataclass(frozen=True)
class Import:
    network: Network
    net: Path
    params: Path
    traces: Path
    frames: int
    preprocessing: str | None
    """What was done to a sample picture, and so what the application must do."""
    notes: tuple[str, ...]
    warnings: tuple[Finding, ...]


def import_model(settings: ImportConfig) -> Import:
    """Write the net file and the parameter file that the config names, and the sample's traces in `tempDir`."""
    model, example = read_onnx(settings.model, [settings.shape] if settings.shape else ())
    shapes = [tuple(x.shape[1:]) for x in example]
    if any(len(shape) not in (1, 3) for shape in shapes):
        raise TidlError(f"{settings.model}: each input needs to be N x C x H x W or N x features. Export it so.")
    entries = import_inputs(settings, shapes)
    with blame(settings.model):
        network = _quantized(model, example, settings, entries)
    nodes = {getattr(module, "source_name", None) for module in model.modules()}
    added = [layer.name for layer in network.graph.layers if layer.inputs and nodes.isdisjoint(layer.sources)]
    if added:
        settings.config.notes.append(
            f"To meet the device's limits, {len(added)} layers were added that TI's tool would not add, "
            f"so later data ids differ from its. The first is '{added[0]}'."
        )
    network = configured(network, settings, [entry.q for entry in entries], bool(added))
    frames = read_frames(network, [settings.sample], settings.sample_frames, Intake(entries[0].preprocessing))
    program, trace, count = _calibrated(Program(network), frames)
    if dead := [x.name for x in trace.values() if not x.values.any()]:
        settings.config.notes.append(
            f"{len(dead)} tensors are all zero on the sample, first '{dead[0]}', so their ranges are arbitrary. "
            "Calibrate on a typical frame."
        )
    if count > 1:
        settings.config.notes.append(
            f"The ranges of {count} frames were blended by TI's range history, whose formula is a guess."
        )
    network, folder = program.network, settings.config.folder / TEMP_DIR
    findings = network.target.violations(network.graph) + network.target.hazards(network)
    refuse_errors(findings)
    _write(settings, trace, folder)
    preprocessing = str(entries[0].preprocessing) if entries[0].preprocessing else None
    notes = tuple(dict.fromkeys(settings.config.notes))
    return Import(network, settings.net, settings.params, folder, count, preprocessing, notes, tuple(findings))


def _quantized(
    model: nn.Module, example: Sequence[Tensor], settings: ImportConfig, entries: Sequence[ImportInput]
) -> Network:
    """TI's weights and biases, which depend on no range. Only a layer that the sample leaves dead keeps this one."""
    _, in_float = convert(model, example, target=ImportTool(**asdict(settings.target)))
    refuse_errors(settings.target.violations(in_float.graph))
    if len(in_float.graph.inputs) != len(entries):
        raise TidlError("it never reads one of its inputs. Remove that input")
    spans = {data_id: entry.format.span for data_id, entry in zip(in_float.graph.inputs, entries, strict=True)}
    for node, state in in_float.states():
        state.range = torch.tensor(spans.get(node.layer.outputs[0], (0.0, 1.0)))
    return replace(in_float.model.exact(in_float.device).network, target=settings.target)


def _calibrated(program: Program, frames: Frames) -> tuple[Program, Trace, int]:
    """The program with the ranges that the last frame leaves, its trace of that frame, and the number of frames."""
    arguments = map(as_argument, frames)
    first = last = next(arguments)
    program = program.calibrate(first)
    stream = program.stream(TI_HISTORY)
    for last in arguments:
        if not stream.frames_seen:
            stream.run(first)
        stream.run(last)
    if stream.frames_seen:
        program = Program(stream.network)
    return program, program.run(last), max(stream.frames_seen, 1)


def _write(settings: ImportConfig, trace: Trace, folder: Path) -> None:
    network, graph = trace.network, trace.network.graph
    names = "".join(f"{data_id} {graph.tensor_name(data_id)}\n" for data_id in graph.shapes)
    scratch = trace.files() | {"stats_tool_out.bin": trace.output_bytes(), "layer_info.txt": names.encode()}
    scratch[_WRITTEN] = "".join(f"{name}\n" for name in scratch).encode()
    listed = read_bytes(folder / _WRITTEN).decode(errors="replace").split() if (folder / _WRITTEN).is_file() else []
    files = {folder / name: content for name, content in scratch.items()}
    files |= zip((settings.net, settings.params), network.target.write(network).values(), strict=True)
    write_outputs(
        files,
        stale=[path for path in folder.glob("trace_dump_*") if path.name in listed],
        inputs=[settings.config.file, settings.model, *list_files([settings.sample])],
    )
