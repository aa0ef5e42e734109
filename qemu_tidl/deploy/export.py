"""Write a model's export folder, after proving that its files compute what the model does."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

from qemu_tidl.deploy.destination import write_export
from qemu_tidl.deploy.ports import port_names
from qemu_tidl.deploy.verification import fault, verified
from qemu_tidl.engine.readback import on_host
from qemu_tidl.errors import TidlError
from qemu_tidl.files import PathLike
from qemu_tidl.graph import ops
from qemu_tidl.nn.recording import Recording, as_arguments, is_chaotic, record, without_tf32
from qemu_tidl.targets.base import ONNX_FILE, Evidence, Finding, Parameters, refuse_errors
from qemu_tidl.targets.folder import MANIFEST, TRACES, manifest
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


def export(
    model: nn.Module,
    example: Any,
    folder: PathLike,
    *,
    preprocessing: dict[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> Export:
    """Write a calibrated or trained model's binaries, ONNX file, golden traces and configs into `folder`.

    Args:
        example: a batch of the deployed size, or a tuple of one per input. Its first frame is the golden input.
        preprocessing: anything that JSON can hold, kept in the manifest for the application's author.
        input_names, output_names: for the ONNX file. By default they are those of the ONNX file that the model came
            from, or the keys of a dict that it returns, or else its layers'.

    Nothing is written unless every check passes. Files in `folder` that no export wrote are left alone.
    """
    arguments = [argument[:1] for argument in as_arguments(example)]
    with without_tf32():
        in_float = record(model, arguments)
    refuse_errors(in_float.target.violations(in_float.graph))
    findings = _placed(in_float)
    exact = in_float.exact()
    target = exact.target
    network = replace(exact.network, file_names=port_names(model, exact, input_names, output_names))
    findings += target.violations(network.graph) + target.hazards(network)
    refuse_errors(findings)

    files, operators = target.write(network), set()
    trace, values_checked = verified(files, network, exact)
    stored = trace.network
    if ONNX_FILE in files:
        onnx_error = _onnx_error(files[ONNX_FILE], exact)
    else:
        onnx_model = _float_onnx(in_float, port_names(model, in_float, input_names, output_names))
        files[ONNX_FILE], operators = onnx_model.SerializeToString(), {node.op_type for node in onnx_model.graph.node}
        onnx_error = _onnx_error(files[ONNX_FILE], in_float)
        if not onnx_error <= _ONNX_TOLERANCE and not is_chaotic(model, arguments):
            raise fault(f"onnxruntime's result differs from the float model's by {onnx_error:.2%}")

    deployed = stored if stored.is_compiled else network
    files |= target.companions(deployed, operators)
    files["input.bin"] = b"".join(trace[data_id].values.tobytes() for data_id in network.graph.inputs)
    files["output.bin"] = trace.output_bytes()
    files |= {f"{TRACES}/{name}": content for name, content in trace.files().items()}
    files[MANIFEST] = manifest(deployed, files, preprocessing)
    folder = Path(folder)
    write_export(folder, files)
    evidence = min(tensor.evidence for tensor in trace.outputs)
    return Export(folder, tuple(files), values_checked, onnx_error, evidence, tuple(findings))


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
    warnings.warn(f"{changed[0]}: {problem}.", stacklevel=3)
    return [Finding("warning", changed[0], "respecialized", problem, "Call qt.calibrate before training")]


def _float_onnx(recording: Recording, ports: dict[int, str]) -> onnx.ModelProto:
    with torch.no_grad():
        parameters = [Parameters(*on_host(own)) for own in recording.model.float_parameters(recording.device)]
    graph, taken = recording.graph, set(ports.values())
    names = {i: ports.get(i) or graph.tensor_name(i) + "~" * (graph.tensor_name(i) in taken) for i in graph.shapes}
    return to_onnx(graph, parameters, names)


def _onnx_error(serialized: bytes, recording: Recording) -> float:
    graph, options = recording.graph, onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.intra_op_num_threads = 1  # one frame does not repay starting a pool
    session = onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
    feed = {
        port.name: recording.tensors[i]
        .real()
        .numpy(force=True)
        .astype(np.uint8 if "uint8" in port.type else np.float32)
        for i, port in zip(graph.inputs, session.get_inputs(), strict=True)
    }
    worst = 0.0
    for data_id, actual in zip(graph.outputs, session.run(None, feed), strict=True):
        if not isinstance(graph.producers[data_id].op, ops.ArgMax):  # where near-ties may fall either way
            expected = recording.tensors[data_id].real().numpy(force=True)
            worst = float(np.maximum(worst, np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 0.1)))
    return worst
