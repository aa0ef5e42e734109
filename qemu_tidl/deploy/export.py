"""Write a model's export folder, after proving that its files compute what the model does."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from qemu_tidl.deploy.destination import write_export
from qemu_tidl.errors import TidlError
from qemu_tidl.files import PathLike
from qemu_tidl.graph import ops
from qemu_tidl.nn.recording import Recording, as_arguments, is_chaotic, record, without_tf32
from qemu_tidl.runtime.program import Program
from qemu_tidl.runtime.trace import Trace
from qemu_tidl.targets.base import ONNX_FILE, Evidence, Finding, Kernel, Network, refuse_errors
from qemu_tidl.targets.folder import MANIFEST, TRACES, manifest, with_names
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


def export(model: nn.Module, example: Any, folder: PathLike, *, preprocessing: dict[str, Any] | None = None) -> Export:
    """Write a calibrated or trained model's binaries, ONNX file, golden traces and configs into `folder`.

    Args:
        example: a batch of the deployed size, or a tuple of one per input. Its first frame is the golden input.
        preprocessing: anything that JSON can hold, kept in the manifest for the application's author.

    Nothing is written unless every check passes. Files in `folder` that no export wrote are left alone.
    """
    arguments = [argument[:1] for argument in as_arguments(example)]
    with without_tf32():
        in_float = record(model, arguments, in_float=True)
    refuse_errors(in_float.target.violations(in_float.graph))
    findings = _specialized(in_float)
    exact = record(model, arguments)
    target, network = exact.target, exact.network
    findings += target.violations(network.graph) + target.hazards(network)
    refuse_errors(findings)

    files, operators = target.write(network), set()
    names = {layer.outputs[0]: (layer.name, layer.sources) for layer in network.graph.layers}
    stored = with_names(target.read(files.__getitem__), names)
    _check_integers(stored, network)
    trace = _replay(Program(stored), exact)
    if ONNX_FILE in files:
        onnx_error = _onnx_error(files[ONNX_FILE], exact)
    else:
        onnx_model = _float_onnx(in_float)
        files[ONNX_FILE], operators = onnx_model.SerializeToString(), {node.op_type for node in onnx_model.graph.node}
        onnx_error = _onnx_error(files[ONNX_FILE], in_float)
        if not onnx_error <= _ONNX_TOLERANCE and not is_chaotic(model, arguments):
            raise _fault(f"onnxruntime's result differs from the float model's by {onnx_error:.2%}")

    files |= target.companions(network, operators)
    files["input.bin"] = b"".join(trace[data_id].values.tobytes() for data_id in network.graph.inputs)
    files["output.bin"] = trace.output_bytes()
    files |= {f"{TRACES}/{name}": content for name, content in trace.files().items()}
    files[MANIFEST] = manifest(network, files, preprocessing)
    folder = Path(folder)
    write_export(folder, files)
    return Export(
        folder,
        tuple(files),
        sum(tensor.values.numel() for tensor in exact.tensors.values()),
        onnx_error,
        min(tensor.evidence for tensor in trace.outputs),
        tuple(findings),
    )


def _specialized(recording: Recording) -> list[Finding]:
    """Tell the layers of a model that was neither prepared nor calibrated how the device treats them."""

    def misled() -> list[str]:
        target = recording.target
        return [
            call.layer.name
            for call, stage in recording.stages()
            if (stage.target or target) != target.for_layer(recording.graph, call.layer)
        ]

    if not (changed := misled()):
        return []
    recording.specialize()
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


def _fault(problem: str) -> TidlError:
    return TidlError(
        f"{problem}, so nothing was written. This is a fault in qemu_tidl: please report it, with the model's settings."
    )


def _check_integers(stored: Network, network: Network) -> None:
    """One frame does not exercise every weight, so compare the integers themselves."""

    def values(kernel: Kernel, field: str) -> np.ndarray:
        array = np.ravel(getattr(kernel, field) if getattr(kernel, field) is not None else 0)
        return array if array.any() else np.zeros(1)

    kernels = {layer.outputs: kernel for layer, kernel in stored}
    for layer, kernel in network:
        for field in ("weight", "bias", "slope", "gains", "multiplier", "shift"):
            if not np.array_equal(values(kernel, field), values(kernels[layer.outputs], field)):
                raise _fault(f"The exported files give layer '{layer.name}' another {field}")


def _float_onnx(recording: Recording) -> onnx.ModelProto:
    with torch.no_grad():
        parameters = [
            call.stage.float_parameters(call.layer, call.source, recording.device) for call in recording.calls
        ]
    return to_onnx(recording.graph, parameters, {data_id: tensor.rank for data_id, tensor in recording.tensors.items()})


def _replay(program: Program, recording: Recording) -> Trace:
    """Run the binaries as they were read back, and compare every tensor with the model's."""
    frames = [_frame(recording.tensors[data_id].values) for data_id in program.graph.inputs]
    frames = [
        np.pad(x, [(0, program.graph.shapes[i][0] - len(x)), (0, 0), (0, 0)])
        for i, x in zip(program.graph.inputs, frames, strict=True)
    ]
    trace = program.run(frames if len(frames) > 1 else frames[0])
    for data_id, tensor in recording.tensors.items():
        expected, traced = _frame(tensor.values), trace[data_id]
        # The files may hold a spare second channel, which nothing reads.
        actual = traced.values if traced.values.size == expected.size else traced.values[:1]
        if traced.format != tensor.format or not np.array_equal(actual.ravel(), expected.ravel()):
            raise _fault(f"The exported files do not reproduce layer '{traced.name}'")
    return trace


def _frame(values: Tensor) -> np.ndarray:
    return values[0].numpy(force=True)


def _onnx_error(serialized: bytes, recording: Recording) -> float:
    graph, options = recording.graph, onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.intra_op_num_threads = 1  # one frame does not repay starting a pool
    session = onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
    feed = {graph.tensor_name(i): recording.tensors[i].real().numpy(force=True) for i in graph.inputs}
    worst = 0.0
    for data_id, actual in zip(graph.outputs, session.run(None, feed), strict=True):
        if not isinstance(graph.producers[data_id].op, ops.ArgMax):  # where near-ties may fall either way
            expected = recording.tensors[data_id].real().numpy(force=True)
            worst = float(np.maximum(worst, np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 0.1)))
    return worst
