"""A captured model as small steps, and the `qt.nn` layers that they merge into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from qemu_tidl.engine.node import Symbol, user_sizes
from qemu_tidl.engine.source import Affine
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Graph, Layer
from qemu_tidl.graph.merge import merge
from qemu_tidl.graph.window import Borders, Pair
from qemu_tidl.nn.base import DeviceModule
from qemu_tidl.nn.boundary import Input
from qemu_tidl.nn.reshaping import Crop
from qemu_tidl.nn.scale import Scale
from qemu_tidl.targets.base import Target


@dataclass(frozen=True, eq=False)
class Activations:
    """A tensor that is computed on the device."""

    data_id: int
    example: Tensor
    """Only its shape and type count."""
    borders: Borders = (0, 0, 0, 0)
    """Zero padding that the convolution which reads it has yet to take over."""
    half_reduced: bool = False
    """Whether it is on its way to a global pool that the model spells in two steps."""


class Detach(DeviceModule):
    ranged = False

    def expand(self, x: Symbol) -> Symbol:
        return self._add(self._layer(ops.Detach()), [x])[0]


class SliceCrop(Crop):
    """`x[:, :, rows, columns]`, at whatever size `x` has."""

    def __init__(self, rows: slice, columns: slice) -> None:
        super().__init__(0, 1)
        self.slices = rows, columns

    def op(self, size: Pair) -> ops.Crop:
        rows, columns = (range(length)[part] for length, part in zip(size, self.slices, strict=True))
        return ops.Crop((rows.start, columns.start), (len(rows), len(columns)))


class Refused(DeviceModule):
    """Stands in for what the device cannot do, so that the layers behind it get checked too."""

    ranged = False

    def __init__(self, op: ops.Unsupported) -> None:
        super().__init__()
        self.op = op

    def expand(self, *inputs: Symbol) -> Any:
        outputs = self._add(self._layer(self.op), inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def frame_shape(example: Tensor) -> ops.Shape:
    sizes = example.shape[1:]
    return (sizes[0], sizes[1], sizes[2]) if len(sizes) == 3 else (1, prod(sizes[:-1]), prod(sizes[-1:]))


class Sketch:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._layers: list[Layer] = []
        self._modules: dict[str, nn.Module] = {}
        self._affines: dict[str, Affine] = {}
        self._slopes: dict[str, Callable[[], Any]] = {}
        self._examples: list[Tensor] = []
        self._names: set[str] = set()

    def enter(self, name: str, module: Input, example: Tensor) -> Activations:
        return self._add(name, ops.Input(frame_shape(example)), [], [example], self._modules, module)[0]

    def place(self, name: str, module: DeviceModule, inputs: Sequence[Activations], op: ops.Op | None = None) -> Any:
        """Add a `qt.nn` layer. Only one whose `op` is given can take its followers in."""
        if op is None:
            alone, example = (
                module.alone(self.target, [(frame_shape(x.example), x.example.dim()) for x in inputs]),
                inputs[0].example,
            )
            graph = alone.graph
            zeros = (
                example.new_zeros((), dtype=torch.long if alone.is_index(i) else torch.float32) for i in graph.outputs
            )
            sizes = (user_sizes(graph.shapes[i], graph.ranks[i]) for i in graph.outputs)
            examples = [zero.expand(len(example), *size) for zero, size in zip(zeros, sizes, strict=True)]
            op = ops.Opaque(tuple(graph.shapes[i] for i in graph.outputs))
            outputs = self._add(name, op, inputs, examples, self._modules, module)
            return outputs if module.returns_tuple else outputs[0]
        first = inputs[0].example
        (shape,) = op.output_shapes([frame_shape(x.example) for x in inputs])
        is_flat = first.dim() == 2 or isinstance(op, ops.Flatten)
        example = first.new_zeros(()).float().expand(len(first), *(shape[2:] if is_flat else shape))
        return self._add(name, op, inputs, [example], self._modules, module)[0]

    def refuse(
        self, name: str, problem: str, fix: str, inputs: Sequence[Activations], examples: Sequence[Tensor]
    ) -> tuple[Activations, ...]:
        op = ops.Unsupported(tuple(map(frame_shape, examples)), problem, fix, all(x.dim() == 2 for x in examples))
        return self._add(name, op, inputs, examples, self._modules, Refused(op))

    def affine(self, name: str, affine: Affine, x: Activations) -> Activations:
        return self._add(name, ops.Scale(frame_shape(x.example)[0]), [x], [x.example], self._affines, affine)[0]

    def activate(
        self, name: str, kind: Activation, x: Activations, slope: Callable[[], Any] | None = None
    ) -> Activations:
        return self._add(name, ops.Activate(), [x], [x.example], self._slopes, slope, kind)[0]

    def _add(
        self,
        name: str,
        op: ops.Op,
        inputs: Sequence[Activations],
        examples: Sequence[Tensor],
        table: dict[str, Any],
        part: Any,
        activation: Activation = Activation.NONE,
    ) -> tuple[Activations, ...]:
        unique, count = name, 1
        while unique in self._names:
            unique, count = f"{name}#{count + 1}", count + 1
        self._names.add(unique)
        outputs = tuple(Activations(len(self._examples) + index, example) for index, example in enumerate(examples))
        self._examples += examples
        if part is not None:
            table[unique] = part
        ids = (tuple(x.data_id for x in tensors) for tensors in (inputs, outputs))
        self._layers.append(Layer(unique, op, next(ids), next(ids), activation, sources=(unique,)))
        return outputs

    def merged(self, outputs: Sequence[int]) -> list[tuple[Layer, nn.Module]]:
        """The device's layers, each with the module that runs it."""
        graph = merge(Graph(tuple(self._layers), tuple(outputs)), self.target.merges_pool)
        return [(layer, self._module(layer)) for layer in graph.layers]

    def _module(self, layer: Layer) -> nn.Module:
        module = self._modules[layer.name] if layer.name in self._modules else Scale()
        affines = tuple(self._affines[source] for source in layer.sources if source in self._affines)
        if isinstance(layer.op, ops.Scale) and any(
            torch.as_tensor(term).numel() > layer.op.channels for affine in affines for term in affine.terms()
        ):
            problem = "it scales each feature of a flat tensor, and no Linear layer before it can take that in"
            op = ops.Unsupported(
                (frame_shape(self._examples[layer.outputs[0]]),),
                problem,
                "Move it right behind a Linear layer, or before the flatten",
                flat=True,
            )
            module = Refused(op)
        if isinstance(module, DeviceModule):
            module.name, module.sources, module.input = layer.name, layer.sources, None
            if not isinstance(layer.op, ops.Opaque):
                module.affines, module.activation, module.merged_pool = affines, layer.activation, layer.pool
        if type(module) is Scale:
            module.merged_slope = next(
                (self._slopes[source] for source in layer.sources if source in self._slopes), None
            )
        return module
