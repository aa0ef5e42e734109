"""Prove that an export's files compute what the model does, by reading them as TI's tools would."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from qemu_tidl.analysis.compare.networks import compare_networks, unequal_fields
from qemu_tidl.errors import TidlError
from qemu_tidl.graph import ops
from qemu_tidl.nn.recording import Recording
from qemu_tidl.runtime.program import Program
from qemu_tidl.runtime.trace import Trace
from qemu_tidl.targets.base import Network
from qemu_tidl.targets.folder import with_ids, with_names


def verified(files: dict[str, bytes], network: Network, recording: Recording) -> tuple[Trace, int]:
    """The recorded frame's trace through the files, and how many of the model's values it reproduces."""
    stored = _read(network, files)
    counterparts = network.target.counterparts(network, stored)
    _check_integers(network, stored, counterparts)
    unlabelled, (stored, counterparts) = stored, _labelled(stored, network, counterparts)
    stored = replace(stored, units={counterparts[i]: unit for i, unit in network.units.items() if i in counterparts})
    trace, checked = _run(stored, recording), 0
    for variant in network.target.rewritten(files):
        _check_optimized(_read(network, variant), unlabelled, trace)
    for data_id, tensor in recording.tensors.items():
        if data_id not in counterparts:
            # The compiler may merge a layer that only moves values into the next, whose values are then checked.
            is_merged = isinstance(network.graph.producers[data_id].op, ops.Move)
            if not is_merged or data_id in network.graph.outputs:
                raise fault(f"The exported files lack layer '{network.graph.tensor_name(data_id)}'")
            continue
        expected, traced = _frame(tensor.values), trace[counterparts[data_id]]
        # The files may hold a spare second channel, which nothing reads.
        actual = traced.values if traced.values.size == expected.size else traced.values[:1]
        if traced.format != tensor.format or not np.array_equal(actual.ravel(), expected.ravel()):
            raise fault(f"The exported files do not reproduce layer '{traced.name}'")
        checked += expected.size
    return trace, checked


def fault(problem: str) -> TidlError:
    return TidlError(
        f"{problem}, so nothing was written. This is a fault in qemu_tidl: please report it, with the model's settings."
    )


def _read(network: Network, files: dict[str, bytes]) -> Network:
    try:
        return network.target.read(files.__getitem__)
    except TidlError as error:
        raise fault(f"TI's tools would not take the exported files ({error})") from None


def _check_integers(network: Network, stored: Network, counterparts: dict[int, int]) -> None:
    """One frame does not exercise every weight, so compare the integers themselves."""
    graph, formulas = stored.graph, {layer.outputs: formula for layer, formula in stored}
    for layer, formula in network:
        if layer.op.accumulates and layer.outputs[0] in counterparts:
            partner = graph.producers[counterparts[layer.outputs[0]]]
            while partner.inputs and not partner.op.accumulates:  # a crop or a reshape may finish the layer
                partner = graph.producers[partner.inputs[0]]
            if fields := list(unequal_fields(formula, formulas[partner.outputs])):
                raise fault(f"The exported files differ from layer '{layer.name}' in {', '.join(fields)}")


def _check_optimized(optimized: Network, stored: Network, trace: Trace) -> None:
    for verdict in compare_networks(stored, optimized)[0]:
        if verdict.diagnosis:
            finding = verdict.diagnosis.finding.removesuffix(".")
            raise fault(f"After onnxruntime's optimizations, layer '{verdict.name}' differs. {finding}")
    frames = [trace[data_id].values for data_id in trace.network.graph.inputs]
    if Program(optimized).run(frames if len(frames) > 1 else frames[0]).output_bytes() != trace.output_bytes():
        raise fault("After onnxruntime's optimizations, the exported files give other outputs")


def _labelled(stored: Network, network: Network, counterparts: dict[int, int]) -> tuple[Network, dict[int, int]]:
    """With the model's ids and names on its tensors. Where two have become one, the first gives both."""
    graph = network.graph
    if not stored.is_compiled:
        return with_names(stored, {x.outputs[0]: (x.name, x.sources) for x in graph.layers}), counterparts
    ids = {theirs: ours for ours, theirs in reversed(counterparts.items())}
    stored, taken = with_ids(stored, ids, first_spare=max(graph.shapes) + 1), set(map(graph.tensor_name, graph.shapes))
    names = {x.outputs[0]: (x.name + ":added" * (x.name in taken), ()) for x in stored.graph.layers}
    sources: dict[int, tuple[str, ...]] = {}
    for ours, theirs in counterparts.items():
        sources[ids[theirs]] = sources.get(ids[theirs], ()) + graph.producers[ours].sources
    labels = {data_id: (graph.tensor_name(data_id), merged) for data_id, merged in sources.items()}
    return with_names(stored, {**names, **labels}), {ours: ids[theirs] for ours, theirs in counterparts.items()}


def _run(stored: Network, recording: Recording) -> Trace:
    frames = [_frame(recording.tensors[data_id].values) for data_id in stored.graph.inputs]
    frames = [
        np.pad(x, [(0, stored.graph.shapes[i][0] - len(x)), (0, 0), (0, 0)])
        for i, x in zip(stored.graph.inputs, frames, strict=True)
    ]
    return Program(stored).run(frames if len(frames) > 1 else frames[0])


def _frame(values: Tensor) -> np.ndarray:
    return values[0].numpy(force=True)
