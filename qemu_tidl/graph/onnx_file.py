"""An ONNX file's contents, checked: its opset, its tensors, and its nodes in running order."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import TensorProto, external_data_helper, numpy_helper

from qemu_tidl.errors import TidlError

OLDEST_OPSET = 7
MAX_NODES = 20_000
STANDARD_DOMAINS = ("", "ai.onnx")
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
"""All of them are read as float32."""


def parse(content: bytes) -> tuple[onnx.ModelProto, int]:
    """The model and its opset."""
    try:
        model = onnx.load_model_from_string(content)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
    except (DecodeError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        raise TidlError(f"not an ONNX model, or a damaged one ({error}). Export it again") from None
    opset = next((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), None)
    if opset is None or not model.graph.node or not model.graph.output:
        raise TidlError("not an ONNX model, or an empty one. Export it again")
    if opset < OLDEST_OPSET:
        raise TidlError(f"its opset is {opset}. Convert it to 9 or later, with onnx.version_converter")
    if opset > onnx.defs.onnx_opset_version():
        raise TidlError(f"its opset is {opset}, which onnx {onnx.__version__} does not know. Upgrade onnx")
    if len(model.graph.node) > MAX_NODES:
        raise TidlError(f"it has {len(model.graph.node):,} nodes, and the limit is {MAX_NODES:,}. Cut the model")
    return model, opset


def array_of(tensor: TensorProto, folder: Path) -> np.ndarray:
    """`folder` is the model's, and the only place where external data may be."""
    try:
        if external_data_helper.uses_external_data(tensor):
            for location in (entry.value for entry in tensor.external_data if entry.key == "location"):
                if not (folder / location).resolve().is_relative_to(folder.resolve()):
                    raise ValueError(f"its data file '{location}' is outside the model's folder")
        values = numpy_helper.to_array(tensor, str(folder))
    except (OSError, ValueError, TypeError, KeyError, RuntimeError, onnx.checker.ValidationError) as error:
        raise TidlError(
            f"cannot read the tensor '{tensor.name}': {error}. Keep any data file beside the model, or export it again"
        ) from None
    with np.errstate(over="ignore"):
        return values.astype(np.float32, copy=False) if tensor.data_type in FLOAT_TYPES else values


def name_of(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), "") or node.op_type)


def in_running_order(nodes: Sequence[onnx.NodeProto], known: Collection[str]) -> Iterator[onnx.NodeProto]:
    """In the file's order, as far as that runs. `known` are the tensors that exist beforehand."""
    waits = [{name for name in node.input if name and name not in known} for node in nodes]
    readers = defaultdict(list)
    for index, names in enumerate(waits):
        for name in names:
            readers[name].append(index)
    ready = [index for index, names in enumerate(waits) if not names]
    while ready:
        yield (node := nodes[heapq.heappop(ready)])
        for name in node.output:
            for index in readers.pop(name, ()):
                waits[index].remove(name)
                if not waits[index]:
                    heapq.heappush(ready, index)
    if missing := readers.keys() - {name for node in nodes for name in node.output}:
        name = min(missing, key=str)
        reader = name_of(nodes[readers[name][0]])
        raise TidlError(f"node '{reader}' reads '{name}', which nothing provides. Export the model again")
    if stuck := [name_of(node) for node, names in zip(nodes, waits, strict=True) if names]:
        raise TidlError(f"the graph has a cycle, so node '{stuck[0]}' can never run. Remove the feedback")
