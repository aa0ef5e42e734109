"""Write a model's export folder, after proving that its files compute what the model does."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

from qemu_tidl.deploy.destination import write_export
from qemu_tidl.deploy.fidelity import fidelity
from qemu_tidl.deploy.host_input import host_input_file
from qemu_tidl.deploy.ports import port_names
from qemu_tidl.deploy.verification import fault, verified
from qemu_tidl.engine.fixed_tensor import FixedTensor
from qemu_tidl.engine.readback import on_host
from qemu_tidl.errors import TidlError, warn
from qemu_tidl.files import PathLike
from qemu_tidl.graph import ops
from qemu_tidl.graph.share import HostShare
from qemu_tidl.nn.recording import Recording, as_arguments, is_chaotic, record, without_tf32
from qemu_tidl.runtime.intake import HOST_FILE, Intake, described_preprocessing
from qemu_tidl.runtime.pictures import Preprocessing
from qemu_tidl.targets.base import ONNX_FILE, Evidence, Finding, Network, Parameters, Target, refuse_errors
from qemu_tidl.targets.folder import GOLDEN_INPUT, MANIFEST, TRACES, manifest
from qemu_tidl.targets.onnx_writer import to_onnx

_ONNX_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Export:
    folder: Path
    files: tuple[str, ...]
    values_checked: int
    """How many values of the model's tensors the binaries reproduced. It is all of them, or the export fails."""
    onnx_error: float
    """onnxruntime's distance from the model, relative to the outputs' size: from the float model if the ONNX file
    is that one, as for `eve`, and otherwise from `eval()`."""
    evidence: Evidence
    """The weakest rule that any output passes through."""
    warnings: tuple[Finding, ...]
    target: Target
    host: HostShare
    float_db: float | None
    """Signal to noise of the device's worst output against the float model's, on the example. None without samples."""
    float_frames: int
    """On how many frames."""
    notes: tuple[str, ...] = ()
    """What the command did to the model first."""


def export(
    model: nn.Module,
    example: Any,
    folder: PathLike,
    *,
    preprocessing: Preprocessing | dict[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> Export:
    """Write a calibrated or trained model's binaries, ONNX file, golden traces and configs into `folder`.

    Args:
        example: a batch of the deployed size, or a tuple of one per input. Its first frame is the golden input, and
            up to 16 show how far the device is from the float model.
        preprocessing: how pictures become the model's input, for `qemu-tidl run` and the application's author.
            Anything else that JSON can hold is kept in the manifest as it is.
        input_names, output_names: for the ONNX file. By default they are those of the ONNX file that the model came
            from, or the keys of a dict that it returns, or else its layers'.

    Nothing is written unless every check passes. Files in `folder` that no export wrote are left alone.
    """
    if isinstance(preprocessing, Preprocessing):
        intake, note = Intake(preprocessing, takes_arrays=True), None
    else:
        intake, note = Intake(known := described_preprocessing(preprocessing), takes_arrays=bool(known)), preprocessing
    result = write_folder(model, example, folder, intake, note=note, names=(input_names, output_names))
    for code in dict.fromkeys(finding.code for finding in result.warnings):
        first, *others = (finding for finding in result.warnings if finding.code == code)
        warn(f"{first}" + f" {len(others)} more have this warning." * bool(others))
    return result


def write_folder(
    model: nn.Module,
    example: Any,
    folder: PathLike,
    intake: Intake,
    *,
    note: Any = None,
    names: tuple[Sequence[str] | None, Sequence[str] | None] = (None, None),
    are_samples: bool = True,
) -> Export:
    """`are_samples` says whether the example is real data."""
    samples = as_arguments(example)
    arguments = [argument[:1] for argument in samples]
    with without_tf32():
        in_float = record(model, arguments)
    refuse_errors(in_float.violations())
    findings = _placed(in_float)
    exact = in_float.exact()
    target = exact.target
    network = replace(exact.network, file_names=port_names(model, exact, *names))
    findings += in_float.provenance.located(target.violations(network.graph) + target.hazards(network))
    refuse_errors(findings)

    files, operators = target.write(network), set()
    trace, values_checked = verified(files, network, exact)
    stored = trace.network
    if ONNX_FILE in files:
        onnx_error = _onnx_error(files[ONNX_FILE], exact)
    else:
        onnx_model = _float_onnx(in_float, port_names(model, in_float, *names))
        files[ONNX_FILE], operators = onnx_model.SerializeToString(), {node.op_type for node in onnx_model.graph.node}
        onnx_error = _onnx_error(files[ONNX_FILE], in_float)
        if not onnx_error <= _ONNX_TOLERANCE and not is_chaotic(partial(record, model), arguments):
            raise fault(f"onnxruntime's result differs from the float model's by {onnx_error:.2%}")

    deployed = stored if stored.is_compiled else network
    files |= target.companions(deployed, operators)
    files[GOLDEN_INPUT] = b"".join(trace[data_id].values.tobytes() for data_id in network.graph.inputs)
    files["output.bin"] = trace.output_bytes()
    files |= {f"{TRACES}/{name}": content for name, content in trace.files().items()}
    intake = intake if intake.preprocessing else Intake(evident_preprocessing(in_float, samples))
    if len(in_float.entered) < len(in_float.graph.inputs):
        intake = replace(intake, shapes=[argument.shape[1:] for argument in arguments])
        if host_input := host_input_file(model, in_float, arguments):
            files[HOST_FILE] = host_input
    decibels, frames, far = fidelity(model, samples, in_float.graph) if are_samples else (None, 0, [])
    findings += [*_rescaled_ends(network), *far]
    share = in_float.provenance.host
    entries = {
        "preprocessing": _description(intake) if note is None else note,
        "intake": intake.to_json(),
        "host": asdict(share),
    }
    try:
        files[MANIFEST] = manifest(deployed, files, **entries)
    except (TypeError, ValueError) as error:
        raise TidlError(
            f"The manifest cannot hold this preprocessing ({error}). Give plain numbers and lists."
        ) from None
    folder = Path(folder)
    write_export(folder, files)
    evidence = min(tensor.evidence for tensor in trace.outputs)
    return Export(
        folder, tuple(files), values_checked, onnx_error, evidence, tuple(findings), target, share, decibels, frames
    )


def evident_preprocessing(recording: Recording, samples: Sequence[torch.Tensor]) -> Preprocessing | None:
    """For a model whose one input spans pixels, as they are or over 255. Of any other, nothing is known."""
    state = recording.nodes[0].state
    if len(samples) > 1 or state.range is None:
        return None
    ends = state.range * (1 if state.unit is None else state.unit) if recording.entered else samples[0].aminmax()
    low, high = map(float, ends)
    if low >= 0 and 0.5 < high <= 1.001:
        return Preprocessing()
    return Preprocessing(scale=(1.0,)) if low >= 0 and 127 < high <= 255 else None


def _description(intake: Intake) -> dict[str, Any]:
    if (steps := intake.preprocessing) is None:
        return {}
    mean, scale = steps.terms
    return {"mean": mean, "scale": scale, "real": f"(pixel - mean) * scale, {steps.order}"}


def _rescaled_ends(network: Network) -> list[Finding]:
    """An application that takes the scales from TI's files would miss the factor."""
    graph, fix = network.graph, "Take its scale from manifest.json, which includes that factor"
    return [
        Finding(
            "warning",
            graph.tensor_name(i),
            "unit",
            f"its values are beyond the device's scales, so TI's files hold them times {1 / unit:g}",
            fix,
        )
        for i in dict.fromkeys((*graph.inputs, *graph.outputs))
        if (unit := network.units.get(i))
    ]


def _placed(recording: Recording) -> list[Finding]:
    """Tell the layers of a model that was neither prepared nor calibrated how the device treats them."""

    def misled() -> list[str]:
        return [node.layer.name for node, state, placement in recording.placements() if state.placement != placement]

    if not (changed := misled()):
        return []
    recording.place()
    if shared := misled():
        raise TidlError(
            f"Layer '{shared[0]}' is called in several places, which the device quantizes in different ways. "
            "Use a module for each place, or pass the model through qt.prepare."
        )
    problem = (
        f"{len(changed)} layers, from this one on, ran without knowing their neighbours, which the device's arithmetic "
        "depends on. Now they know them, so eval() has changed slightly and equals the export"
    )
    return [Finding("warning", changed[0], "respecialized", problem, "Call qt.calibrate before training")]


def _float_onnx(recording: Recording, ports: dict[int, str]) -> onnx.ModelProto:
    with torch.no_grad():
        parameters = [Parameters(*on_host(own)) for own in recording.model.float_parameters(recording.device)]
    graph, taken = recording.graph, set(ports.values())
    names = {i: ports.get(i) or graph.tensor_name(i) + "~" * (graph.tensor_name(i) in taken) for i in graph.shapes}
    return to_onnx(graph, parameters, names)


def _in_own_unit(x: FixedTensor) -> np.ndarray:
    return x.real().numpy(force=True) / np.float32(x.format.unit)


def _onnx_error(serialized: bytes, recording: Recording) -> float:
    graph, options = recording.graph, onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.intra_op_num_threads = 1  # one frame does not repay starting a pool
    session = onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
    feed = {
        port.name: _in_own_unit(recording.tensors[i]).astype(np.uint8 if "uint8" in port.type else np.float32)
        for i, port in zip(graph.inputs, session.get_inputs(), strict=True)
    }
    worst = 0.0
    for data_id, actual in zip(graph.outputs, session.run(None, feed), strict=True):
        if not isinstance(graph.producers[data_id].op, ops.ArgMax):  # where near-ties may fall either way
            expected = _in_own_unit(recording.tensors[data_id]).astype(np.float64)
            worst = float(np.maximum(worst, np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 0.1)))
    return worst
