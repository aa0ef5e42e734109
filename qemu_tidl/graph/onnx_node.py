"""One ONNX node with what is known about its tensors, and the ways to compute it without torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qemu_tidl.errors import TidlError
from qemu_tidl.graph.onnx_file import STANDARD_DOMAINS, name_of

_LARGEST_SHAPE_OPERAND = 64
_IR_VERSION = 10


class BatchPlace(NamedTuple):
    """The file's own batch, in one tensor."""

    size: int = 1
    axis: int = 0
    inner: int = 1
    """How many places of that axis lie between one frame and the next."""


@dataclass(frozen=True, eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: np.dtype = field(default=np.dtype(np.float32))
    constant: np.ndarray | None = None
    """None if it depends on the frame."""
    producer: "OnnxNode | None" = None
    batch: BatchPlace = field(default=BatchPlace())

    @staticmethod
    def of(constant: np.ndarray) -> "Value":
        return Value(constant.shape, constant.dtype, constant)


class UnknownForm(Exception):
    """A node that is valid ONNX, in a form that its reader does not take. The text completes the operator's name."""


class OnnxNode:
    def __init__(self, proto: onnx.NodeProto, opset: int, inputs: Sequence[Value | None]) -> None:
        self.proto, self.opset, self.inputs = proto, opset, list(inputs)
        self.name, self.kind = name_of(proto), str(proto.op_type)
        if proto.domain not in STANDARD_DOMAINS:
            self.kind = f"{proto.domain}.{self.kind}"
        self.unread = {attribute.name for attribute in proto.attribute}
        """A node with an attribute that its converter never asked for is not converted."""
        self.shapes: list[tuple[int, ...]] = []
        """Of the outputs."""

    def attribute(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        value = next((helper.get_attribute_value(a) for a in self.proto.attribute if a.name == name), default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def require(self, name: str, *allowed: Any) -> None:
        """The first of `allowed` is the attribute's default."""
        if (value := self.attribute(name, allowed[0])) not in allowed:
            raise UnknownForm(f"with {name} = {value}")

    def constant(self, index: int) -> np.ndarray | None:
        """None for an optional input that is left out."""
        value = self.inputs[index] if index < len(self.inputs) else None
        if value and value.constant is None:
            raise UnknownForm(f"whose input {index} depends on the frame")
        return value.constant if value else None

    def setting(self, name: str, index: int, default: Any = None) -> Any:
        """What early opsets have as an attribute and later ones as a constant input, in Python's numbers."""
        constant = self.constant(index)
        return self.attribute(name, default) if constant is None else constant.tolist()

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the first input."""
        return self.operands[0].shape

    @property
    def operands(self) -> list[Value]:
        return [value for value in self.inputs if value]

    def map_size(self) -> tuple[int, int]:
        if len(self.shape) != 4:
            raise UnknownForm(f"on {len(self.shape)} axes")
        return self.shape[2], self.shape[3]

    def infer(self) -> list[Value] | None:
        """The outputs by ONNX's own checks and shape rules; None if those leave a size open."""
        named = {name: value for name, value in zip(self.proto.input, self.inputs, strict=True) if value}
        small = {
            name: numpy_helper.from_array(value.constant, name)
            for name, value in named.items()
            if value.constant is not None and prod(value.shape) <= _LARGEST_SHAPE_OPERAND
        }
        try:
            types = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(self.proto.op_type, self.opset),
                self.proto,
                {name: _type(value, value.shape) for name, value in named.items()},
                small,
                opset_imports=[helper.make_opsetid("", self.opset)],
            )
        except Exception as error:  # ONNX's C++ errors share no narrower base
            raise self.invalid(str(error).strip()) from None
        outputs = [declared(types.get(name)) for name in self.proto.output if name]
        return [value for value in outputs if value] if all(outputs) else None

    def invalid(self, cause: str) -> TidlError:
        shapes = ", ".join(str(list(value.shape)) for value in self.operands)
        return TidlError(f"node '{self.name}' ({self.kind}) on {shapes}: {cause}. Check the input's size and the model")

    def alone(self) -> bytes:
        """A model of this node only, with an input for each operand, that takes any batch."""
        node = onnx.NodeProto()
        node.CopyFrom(self.proto)
        node.input[:] = [f"in{index}" if value else "" for index, value in enumerate(self.inputs)]
        inputs = [
            helper.make_value_info(name, _type(value, None))
            for name, value in zip(node.input, self.inputs, strict=True)
            if value
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        if self.proto.domain in STANDARD_DOMAINS:  # onnxruntime may know the operator and not yet the opset
            opsets = [helper.make_opsetid("", onnx.defs.get_schema(node.op_type, self.opset).since_version)]
        else:
            opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(node.domain, 1)]
        graph = helper.make_graph([node], "node", inputs, outputs)
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString()


def run_alone(model: bytes, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    import onnxruntime  # most models never need it

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        names = (argument.name for argument in session.get_inputs())
        return [np.asarray(result) for result in session.run(None, dict(zip(names, operands, strict=True)))]
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise TidlError(f"onnxruntime cannot compute it ({str(error).strip()})") from None


def declared(kind: onnx.TypeProto | None) -> Value | None:
    """None unless it is a tensor type with all its sizes."""
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    tensor = kind.tensor_type
    if tensor.elem_type not in helper.get_all_tensor_dtypes() or not all(
        d.HasField("dim_value") for d in tensor.shape.dim
    ):
        return None
    return Value(tuple(d.dim_value for d in tensor.shape.dim), helper.tensor_dtype_to_np_dtype(tensor.elem_type))


def _type(value: Value, shape: Sequence[int] | None) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)
