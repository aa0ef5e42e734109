"""From an ONNX file to a draft with one layer for each node, if the compiler takes every node."""

from collections.abc import Collection
from itertools import count
from math import prod
from pathlib import Path

import numpy as np
import onnx

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import MAX_TENSOR_VALUES
from qemu_tidl.graph.onnx_file import array_of, in_running_order, parse
from qemu_tidl.graph.onnx_node import OnnxNode, UnknownForm, Value, declared, run_alone
from qemu_tidl.targets.c7x.settings import Settings
from qemu_tidl.targets.c7x.stand_in import operators
from qemu_tidl.targets.c7x.stand_in.draft import Data, Draft, Item
from qemu_tidl.targets.c7x.stand_in.operators import LeftOnArm, Miscomputed
from qemu_tidl.targets.c7x.target import C7x

_HEADINGS = {
    LeftOnArm: "TI's compiler would leave these nodes on the Arm core, in float",
    Miscomputed: "TI's compiler would take these nodes, and compute something else",
    UnknownForm: "qemu_tidl cannot predict what TI's compiler makes of these nodes",
}
_MOST_AXES = 6


def read(content: bytes, folder: Path | None, target: C7x, settings: Settings) -> Draft:
    model, opset = parse(content)
    ports = {entry.name for entry in [*model.graph.input, *model.graph.output]}
    return _Reader(model.graph, opset, folder, Draft(target, settings, ports)).read()


class _Reader:
    def __init__(self, graph: onnx.GraphProto, opset: int, folder: Path | None, draft: Draft) -> None:
        self.graph, self.opset, self.folder, self.draft = graph, opset, folder or Path(), draft
        self.values = {tensor.name: Value.of(array_of(tensor, self.folder)) for tensor in graph.initializer}
        self.stated = {entry.name: declared(entry.type) for entry in [*graph.input, *graph.value_info, *graph.output]}
        self.items: dict[str, Item] = {}
        self.problems: dict[type[Exception], list[str]] = {kind: [] for kind in _HEADINGS}
        self.inputs = [entry.name for entry in graph.input if entry.name not in self.values]
        self.nodes = [node for node in graph.node if node.op_type != "Constant"]  # onnxruntime makes those initializers
        self.constant_numbers = count(len(self.inputs) + len(graph.output) + sum(len(x.output) for x in self.nodes))
        self.constant_values = 0

    def read(self) -> Draft:
        graph, draft = self.graph, self.draft
        names = [
            name for node in graph.node for name in (node.op_type, node.domain, node.name, *node.input, *node.output)
        ]
        if not all(isinstance(name, str) for name in [*names, *self.stated]):
            raise TidlError("a name in it is not text, so the file is damaged. Export it again")
        if len(self.nodes) > draft.settings.most_nodes:
            raise TidlError(
                f"it has {len(self.nodes):,} nodes, and the compiler cuts a network after "
                f"{draft.settings.most_nodes:,}. Raise the option advanced_options:max_num_subgraph_nodes"
            )
        for name in self.inputs:
            self._input(name)
        for proto in in_running_order(graph.node, self.values):
            self._node(OnnxNode(proto, self.opset, [self.values[name] if name else None for name in proto.input]))
        for kind, problems in self.problems.items():
            if problems:
                raise TidlError("\n- ".join([f"{_HEADINGS[kind]}:", *problems]))
        for name in (entry.name for entry in graph.output):
            if name not in self.items or name in self.inputs:
                raise TidlError(f"no node computes its output '{name}' from the frame. Remove that output")
            source = self.items[name]
            draft.outputs.append(draft.add(Item(name, Data(self.values[name].dtype), source.dimensions, [source], [])))
        self._drop_unread(draft.outputs)
        return draft

    def _input(self, name: str) -> None:
        if (
            not (value := self.stated[name])
            or not 0 < prod(value.shape) <= MAX_TENSOR_VALUES
            or min(value.shape, default=0) < 1
        ):
            raise TidlError(
                f"its input '{name}' needs a static shape of 1 to {MAX_TENSOR_VALUES:,} values, or the compiler leaves "
                "its readers on the Arm core. Export it at the deployed size"
            )
        if not 2 <= len(value.shape) <= _MOST_AXES or value.shape[0] != 1:
            raise TidlError(f"its input '{name}' is {ops.shape_text(value.shape)}. Export it with a batch of 1")
        self.values[name] = value
        self.items[name] = self.draft.add(Item(name, Data(value.dtype), value.shape, [], []))

    def _node(self, node: OnnxNode) -> None:
        names = [name for name in node.proto.output if name]
        if twice := [name for name in names if name in self.values]:
            raise node.invalid(f"it writes '{twice[0]}', which exists already")
        if node.kind == "Constant" and isinstance(tensor := node.attribute("value"), onnx.TensorProto) and names:
            self.values[names[0]] = Value.of(array_of(tensor, self.folder))
            return
        outputs = self._outputs(node, names)
        self.values.update(zip(names, outputs, strict=True))
        node.shapes = [value.shape for value in outputs]
        try:
            if node.kind != "DequantizeLinear" and self._folded(node, names):
                return
            if node.kind == "DequantizeLinear" and node.operands[0].constant is not None:
                self._count(outputs)
                self.values[names[0]] = Value.of(operators.dequantized(node, self.draft))
                return
            if missing := [x for x in [*node.proto.input, *names] if x and not self._has_shape(x)]:
                raise LeftOnArm(f"the file states no shape for '{missing[0]}'. Run onnx.shape_inference on it")
            if max(map(len, node.shapes), default=0) > _MOST_AXES:
                raise LeftOnArm(f"its output has over {_MOST_AXES} axes. Merge some")
            items = operators.items_of(node, self.draft, lambda index: self._operand(node, index))
            self.items.update(zip(names, items, strict=False))
        except (LeftOnArm, Miscomputed, UnknownForm) as problem:
            text = f"qemu_tidl does not emulate one {problem}".strip() if type(problem) is UnknownForm else problem
            self.problems[type(problem)].append(f"node '{node.name}' ({node.kind}): {text}.")

    def _outputs(self, node: OnnxNode, names: list[str]) -> list[Value]:
        inferred = node.infer() if node.kind == node.proto.op_type else None
        # What ONNX's rules leave open, such as the size behind an operator of another domain.
        outputs = inferred or [self.stated.get(name) or Value(node.shape if node.operands else ()) for name in names]
        if not names or any(prod(x.shape) > MAX_TENSOR_VALUES or min(x.shape, default=1) < 0 for x in outputs):
            raise node.invalid(f"it needs an output, of at most {MAX_TENSOR_VALUES:,} values")
        return outputs

    def _has_shape(self, name: str) -> bool:
        return bool(self.stated.get(name)) or self.values[name].constant is not None

    def _folded(self, node: OnnxNode, names: list[str]) -> bool:
        """onnxruntime works out whatever does not depend on the frame."""
        if node.kind == "Shape":
            results = [np.array(node.shape[node.attribute("start", 0) : node.attribute("end")], np.int64)]
        elif all(value.constant is not None for value in node.operands) and node.kind in operators.FOLDED:
            self._count([self.values[name] for name in names])
            with blame(f"node '{node.name}' ({node.kind})"):
                results = run_alone(node.alone(), [np.asarray(value.constant) for value in node.operands])
        else:
            return False
        self.values.update(zip(names, map(Value.of, results), strict=True))
        return True

    def _count(self, made: list[Value]) -> None:
        """A small file can ask for a large constant many times over."""
        self.constant_values += sum(prod(value.shape) for value in made)
        if self.constant_values > MAX_TENSOR_VALUES:
            raise TidlError(f"its weights and constants are over the limit of {MAX_TENSOR_VALUES:,} values")

    def _operand(self, node: OnnxNode, index: int) -> Item:
        """The layer that writes one of a node's inputs. A constant gets a layer of its own for each use."""
        name = node.proto.input[index]
        value = self.values[name]
        if value.constant is None:
            # Behind a refused node, a stand-in lets the later nodes be judged too.
            return self.items.get(name) or Item(name, ops.Op(), value.shape, [], [])
        self._count([value])
        return self.draft.constant(f"{name}_{next(self.constant_numbers)}", operators.finite(node, value.constant))

    def _drop_unread(self, outputs: Collection[Item]) -> None:
        for item in reversed(list(self.draft)):
            if not item.readers and item not in outputs and not isinstance(item.op, Data):
                self.draft.discard(item)
