"""An ONNX file as an ordinary float torch module, which `prepare` then traces and merges like any other."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from onnx import AttributeProto, TensorProto
from torch import Tensor, nn

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.files import PathLike, read_bytes
from qemu_tidl.frontends.from_onnx.batches import batch_behind
from qemu_tidl.frontends.from_onnx.modules import Foreign, FunctionModule, OnnxModel
from qemu_tidl.frontends.from_onnx.operators import CONVERTERS, softmax_axis
from qemu_tidl.graph.graph import MAX_TENSOR_VALUES
from qemu_tidl.graph.onnx_file import FLOAT_TYPES, STANDARD_DOMAINS, array_of, in_running_order, parse
from qemu_tidl.graph.onnx_node import BatchPlace, OnnxNode, UnknownForm, Value, declared, run_alone

_RANDOM = ("Random", "Bernoulli", "Multinomial")


def read_onnx(path: PathLike, shapes: Sequence[Sequence[int]] = ()) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """The model in `eval()`, which takes any batch, and an example of one frame per input.

    Args:
        shapes: one frame of each input, as C x H x W, where the file leaves a size open or has another.

    An operator that no device has is read too, so that `prepare` and `check` can name all of them at once.
    """
    content = read_bytes(path)
    with blame(path):
        model, opset = parse(content)
        reader = _Reader(Path(path).parent, opset)
        arguments = reader.enter(model.graph, shapes)
        results = reader.read(model.graph)
        module, weights = reader.assemble(arguments, results), {tensor.name for tensor in model.graph.initializer}
        module.input_names = [str(entry.name) for entry in model.graph.input if entry.name not in weights]
        types = {entry.type.tensor_type.elem_type for entry in model.graph.input if entry.name not in weights}
        module.takes_integers = types.isdisjoint(FLOAT_TYPES)
        module.output_names = [str(entry.name) for entry in model.graph.output]
        return module.eval(), tuple(torch.ones(1, *x.shape[1:]) for x in arguments)


class _Built(NamedTuple):
    name: str
    module: nn.Module
    inputs: list[Value]
    outputs: list[Value]


class _Reader:
    """Goes through the nodes once. Every shape is known, so all that does not depend on the frame is folded."""

    def __init__(self, folder: Path, opset: int) -> None:
        self.folder, self.opset = folder, opset
        self.values: dict[str, Value] = {}
        self.declared: dict[str, Value | None] = {}
        self.used: set[str] = set()
        self.steps: list[_Built] = []
        self.constant_values = 0

    def enter(self, graph: onnx.GraphProto, shapes: Sequence[Sequence[int]]) -> list[Value]:
        weights = {tensor.name for tensor in graph.initializer}
        inputs = [entry for entry in graph.input if entry.name not in weights]
        if not inputs or len(shapes) not in (0, len(inputs)):
            raise TidlError(f"it has {len(inputs)} inputs, and {len(shapes)} shapes were given. Give one for each")
        for index, entry in enumerate(inputs):
            tensor = entry.type.tensor_type
            is_cast = all(node.op_type == "Cast" for node in graph.node if entry.name in node.input)
            if tensor.elem_type not in FLOAT_TYPES and not is_cast:
                raise TidlError(f"its input '{entry.name}' is not a float tensor. Export the float model")
            batch, *frame = [max(size.dim_value, 0) for size in tensor.shape.dim] or [1, 0]
            if shapes:
                frame = [prod(shapes[index])] if len(tensor.shape.dim) == 2 else list(shapes[index])
            if not all(frame):
                raise TidlError(
                    f"it leaves the size of its input '{entry.name}' open. Give it as --input-shape CxHxW, "
                    "or as inNumChannels, inHeight and inWidth in an import config"
                )
            self._define(entry.name, Value((batch or 1, *frame), batch=BatchPlace(batch or 1)))
        if not shapes:
            self.declared = {entry.name: declared(entry.type) for entry in [*graph.value_info, *graph.output]}
        return [self.values[entry.name] for entry in inputs]

    def read(self, graph: onnx.GraphProto) -> list[Value]:
        if graph.sparse_initializer:
            raise TidlError("it has sparse initializers. Save them as dense tensors")
        for tensor in graph.initializer:
            self._define(tensor.name, Value.of(array_of(tensor, self.folder)))
        self.used |= {name for node in graph.node for name in node.input} | {entry.name for entry in graph.output}
        for proto in in_running_order(graph.node, self.values):
            if any(isinstance(text, bytes) for text in (proto.op_type, proto.domain, *proto.input, *proto.output)):
                raise TidlError("a name in it is not text, so the file is damaged. Export it again")
            while (
                len(proto.output) > 1 and proto.op_type in ("Dropout", "MaxPool") and proto.output[-1] not in self.used
            ):
                proto.output.pop()
            node = OnnxNode(proto, self.opset, [self.values[name] if name else None for name in proto.input])
            names, outputs = [name for name in proto.output if name], self._outputs(node)
            if len(names) != len(outputs):
                raise node.invalid(f"it names {len(names)} outputs and has {len(outputs)}")
            for name, value in zip(names, outputs, strict=True):
                self._define(name, value)
        if missing := [entry.name for entry in graph.output if entry.name not in self.values]:
            raise TidlError(f"no node writes its output '{missing[0]}'. Export the model again")
        return [self.values[entry.name] for entry in graph.output]

    def assemble(self, arguments: Sequence[Value], results: Sequence[Value]) -> OnnxModel:
        if any(value.constant is not None for value in results):
            raise TidlError("one of its outputs is a constant. Remove it, with onnx.utils.extract_model")
        needed, steps = set(results), []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
                needed.update(step.inputs)
                steps.append(step)
        if sum(prod(value.shape[1:]) for value in needed) > 2 * MAX_TENSOR_VALUES:
            raise TidlError(f"a frame's tensors hold over {2 * MAX_TENSOR_VALUES:,} values in all. Use a smaller input")
        model, numbers = OnnxModel(), {value: number for number, value in enumerate(arguments)}
        for name, module, inputs, outputs in _with_flat_scores(steps[::-1]):
            new = [numbers.setdefault(value, len(numbers)) for value in outputs]
            model.append(name, module, [numbers[value] for value in inputs], new)
        model.finish([numbers[value] for value in results])
        return model

    def _define(self, name: str, value: Value) -> None:
        _check_size(name, value)
        self.values[name] = value

    def _outputs(self, node: OnnxNode) -> list[Value]:
        first = node.operands[0] if node.operands else None
        if node.kind == "If" and first and first.constant is not None and first.constant.size == 1:
            branch = node.attribute("then_branch" if first.constant else "else_branch")
            if isinstance(branch, onnx.GraphProto):
                return self.read(branch)
        if any(attribute.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS) for attribute in node.proto.attribute):
            raise node.invalid("it branches or loops at run time, and the device runs one fixed graph")
        if node.kind == "Constant" and isinstance(tensor := node.attribute("value"), TensorProto):
            return [Value.of(array_of(tensor, self.folder))]
        _narrow_floats(node, self.folder)
        outputs = node.infer() if node.proto.domain in STANDARD_DOMAINS else None
        for value in outputs or ():
            _check_size(node.name, value)
        if first and node.kind in ("Shape", "Size"):
            sizes = first.shape[node.attribute("start", 0) : node.attribute("end")]
            return [Value.of(np.array(sizes if node.kind == "Shape" else prod(sizes), np.int64))]
        if first and node.kind == "CastLike" and first.dtype == node.operands[1].dtype:
            return [first]
        if first and node.kind == "Identity":
            return [first]
        self._count_constants(node, outputs or [])
        if all(value.constant is not None for value in node.operands):
            return self._fold(node)
        try:
            return self._convert(node, outputs)
        except UnknownForm as detail:
            return self._foreign(node, str(detail), outputs)

    def _count_constants(self, node: OnnxNode, outputs: Sequence[Value]) -> None:
        """A small file can use one tensor, or ask for a large one, many times over."""
        constants = [value for value in node.operands if value.constant is not None]
        made = outputs if len(constants) == len(node.operands) else constants
        self.constant_values += sum(prod(value.shape) for value in made)
        if self.constant_values > MAX_TENSOR_VALUES:
            raise TidlError(f"its weights and constants are over the limit of {MAX_TENSOR_VALUES:,} values")

    def _fold(self, node: OnnxNode) -> list[Value]:
        if node.kind.startswith(_RANDOM):
            raise node.invalid("it is random, and the device runs one fixed graph")
        with blame(f"node '{node.name}' ({node.kind})"):
            return list(map(Value.of, run_alone(node.alone(), [np.asarray(x.constant) for x in node.operands])))

    def _convert(self, node: OnnxNode, outputs: list[Value] | None) -> list[Value]:
        if node.kind not in CONVERTERS:
            raise UnknownForm("")
        if outputs is None:
            raise UnknownForm("whose output's size depends on the frame")
        if any(value.dtype != np.float32 for value in _variables(node)):
            raise UnknownForm("on integers")
        if len(outputs) > 1 and node.kind != "Split":
            raise UnknownForm(f"with {len(outputs)} outputs")
        node.shapes = [value.shape for value in outputs]
        try:
            module = CONVERTERS[node.kind](node)
        finally:
            outputs[:] = (replace(value, shape=shape) for value, shape in zip(outputs, node.shapes, strict=True))
        if node.unread:
            raise UnknownForm(f"with the attribute {min(node.unread, key=str)}")
        if module is None:
            return node.operands[:1]
        return self._add(node, module, [replace(x, batch=batch_behind(node, x.shape)) for x in outputs])

    def _foreign(self, node: OnnxNode, detail: str, outputs: list[Value] | None) -> list[Value]:
        trial = [np.ones(x.shape, x.dtype) if x.constant is None else x.constant for x in node.operands]
        try:
            results, computable = run_alone(node.alone(), trial), True
            outputs = [Value(result.shape, result.dtype) for result in results]
        except TidlError:  # such as a custom operator, which most likely keeps the shape if the file does not say
            guessed = [Value((self.declared.get(name) or node).shape) for name in node.proto.output if name]
            outputs, computable = outputs or guessed, False
        call = FunctionModule(Foreign(node, detail, outputs, computable), [None] * len(_variables(node)))
        batch = BatchPlace(_variables(node)[0].batch.size)
        return self._add(node, call, [replace(x, batch=batch) for x in outputs])

    def _add(self, node: OnnxNode, module: nn.Module, outputs: Sequence[Value]) -> list[Value]:
        made = [replace(value, producer=node) for value in outputs]
        self.steps.append(_Built(node.name, module, _variables(node), made))
        return made


def _with_flat_scores(steps: Sequence[_Built]) -> Iterator[_Built]:
    """A final Softmax of N x C x 1 x 1 returns N x C, since a device's SoftMax needs a flat input."""
    read = {value for step in steps for value in step.inputs}
    for step in steps:
        scores = step.outputs[0]
        node = scores.producer
        is_final = node and node.kind == "Softmax" and scores not in read and scores.shape[2:] == (1, 1)
        if node and is_final and softmax_axis(node) == 1:
            flat = Value(scores.shape[:2])
            yield _Built(f"{step.name}.flatten", nn.Flatten(), step.inputs, [flat])
            step = step._replace(inputs=[flat])
        yield step


def _variables(node: OnnxNode) -> list[Value]:
    return [value for value in node.operands if value.constant is None]


def _check_size(name: str, value: Value) -> None:
    if prod(value.shape) > MAX_TENSOR_VALUES or min(value.shape, default=0) < 0:
        raise TidlError(
            f"'{name}' would be {list(value.shape)}, and a tensor holds 1 to {MAX_TENSOR_VALUES:,} values. "
            "Check the input's size"
        )


def _narrow_floats(node: OnnxNode, folder: Path) -> None:
    """All tensors are read as float32, so the node's own types and tensors must follow."""
    for attribute in node.proto.attribute:
        if attribute.name == "to" and attribute.i in FLOAT_TYPES:
            attribute.i = TensorProto.FLOAT
        elif attribute.HasField("t"):
            attribute.t.CopyFrom(onnx.numpy_helper.from_array(array_of(attribute.t, folder)))
