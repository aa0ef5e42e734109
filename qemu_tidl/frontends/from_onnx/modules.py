"""The torch modules that an ONNX graph is built from, beside torch's own."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.graph.onnx_node import OnnxNode, Value, run_alone


class Wiring(NamedTuple):
    child: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    """Tensors are numbered, starting with the model's arguments."""


class OnnxModel(nn.Module):
    """One child per ONNX node, under the node's name with underscores for dots."""

    def __init__(self) -> None:
        super().__init__()
        self._wiring: list[Wiring] = []
        self._results: tuple[int, ...] = ()
        self.input_names: list[str] = []
        self.output_names: list[str] = []
        """As the file has them. An export keeps them."""
        self.takes_integers = False
        """Whether the file declares integer inputs, which are then pixels as they are."""

    def append(self, name: str, module: nn.Module, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        child = base = name.replace(".", "_")
        while hasattr(self, child):
            child = f"{base}_{len(self._wiring)}" if child == base else f"{child}_"
        for part in module.modules():
            vars(part)["source_name"] = name
        self.add_module(child, module)
        self._wiring.append(Wiring(child, tuple(inputs), tuple(outputs)))

    def finish(self, results: Sequence[int]) -> None:
        self._results = tuple(results)

    def forward(self, *arguments: Tensor) -> Any:
        tensors = dict(enumerate(arguments))
        last_reader = {number: step for step in self._wiring for number in step.inputs}
        for step in self._wiring:
            result = getattr(self, step.child)(*(tensors[number] for number in step.inputs))
            tensors.update(zip(step.outputs, result if len(step.outputs) > 1 else [result], strict=True))
            for number in set(step.inputs) - set(self._results):
                if last_reader[number] is step:
                    del tensors[number]
        results = tuple(tensors[number] for number in self._results)
        return results if len(results) > 1 else results[0]


class FunctionModule(nn.Module):
    """A function of the module's inputs and of constants. In `operands`, None stands for the next input."""

    def __init__(
        self, function: Callable[..., Any], operands: Sequence[np.ndarray | nn.Parameter | None] = (None,)
    ) -> None:
        super().__init__()
        self.function = function
        self.names = [None if operand is None else f"operand{index}" for index, operand in enumerate(operands)]
        for name, operand in zip(self.names, operands, strict=True):
            if name and isinstance(operand, nn.Parameter):
                self.register_parameter(name, operand)
            elif name:
                self.register_buffer(name, torch.tensor(operand))

    def forward(self, *inputs: Tensor) -> Any:
        given = iter(inputs)
        return self.function(*(getattr(self, name) if name else next(given) for name in self.names))


class Foreign:
    """A node without a torch form. Tracing sees one call named after it, so that `prepare` can refuse it by name.

    onnxruntime computes it, for when it is left on the host. If that cannot either, its outputs are NaN.
    """

    def __init__(self, node: OnnxNode, detail: str, outputs: Sequence[Value], computable: bool) -> None:
        self.__name__ = f"{node.kind} {detail}".strip()
        self.name, self.model = node.name, node.alone() if computable else None
        self.constants = [value.constant for value in node.operands]
        self.shapes = [value.shape for value in outputs]

    def __call__(self, *inputs: Any) -> Any:
        if has_torch_function(inputs):
            return handle_torch_function(self, inputs, *inputs)
        results = _WithoutGradient.apply(self, *inputs)
        return results if len(results) > 1 else results[0]

    def compute(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        first = inputs[0]
        if self.model is None:
            return tuple(
                first.new_full((*first.shape[:1], *shape[1:]), torch.nan, dtype=torch.float32) for shape in self.shapes
            )
        given = (x.numpy(force=True) for x in inputs)
        with blame(f"node '{self.name}'"):
            results = run_alone(self.model, [next(given) if known is None else known for known in self.constants])
        return tuple(torch.tensor(result, device=first.device) for result in results)


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: Foreign, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.node = node
        return node.compute(inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise TidlError(f"Node '{ctx.node.name}' ({ctx.node.__name__}) has no gradient. Cut it off the model to train.")


def parameter(node: OnnxNode, values: np.ndarray) -> nn.Parameter:
    if not np.isfinite(values).all():
        raise TidlError(f"node '{node.name}' has NaN or infinite weights. Export an earlier checkpoint")
    return nn.Parameter(torch.from_numpy(np.array(values, np.float32, order="C")))


def with_weights(
    node: OnnxNode, module: nn.Module, weight: np.ndarray, bias: np.ndarray | None, outputs: int
) -> nn.Module:
    """`module` was made on the meta device, which spares its random start."""
    if bias is not None and bias.shape != (outputs,):
        raise node.invalid(f"its bias needs {outputs} values")
    module.weight = parameter(node, weight)
    module.register_parameter("bias", None if bias is None else parameter(node, bias))
    return module
