"""A captured model as small steps, and the `qt.nn` layers that they merge into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from qemu_tidl.engine.node import Symbol, user_sizes
from qemu_tidl.engine.source import Affine
from qemu_tidl.frontends.from_torch.views import View
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Graph, Layer
from qemu_tidl.graph.merge import merge
from qemu_tidl.graph.window import Borders
from qemu_tidl.nn.base import DeviceModule, Refusal
from qemu_tidl.nn.boundary import Input
from qemu_tidl.nn.scale import Scale
from qemu_tidl.targets.base import HOST_FIX, Target


class Curve(NamedTuple):
    """A tensor as a fixed function of each value of an earlier one."""

    origin: "Activations"
    values: Tensor
    """Of that function, at a few points."""
    has_table: bool


@dataclass(frozen=True, eq=False)
class Activations:
    """A tensor that is computed on the device."""

    data_id: int
    example: Tensor
    """As the device stores it. Only its shape and type count."""
    own_view: View | None = None
    curve: Curve | None = None
    # What its readers have yet to take over.
    borders: Borders = (0, 0, 0, 0)
    """Padding, for a convolution or a max pool."""
    half_reduced: bool = False
    """Whether it is on its way to a global pool that the model spells in two steps."""
    is_expanded: bool = False
    stack: tuple[int, tuple["Activations", ...]] | None = None
    """The new axis and all the tensors, for a sum."""
    norm: tuple[Any, Any] | None = None
    """A LayerNorm's weight and bias, for a Linear."""

    @property
    def view(self) -> View:
        return self.own_view or View.of(self.example.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """As the model has it."""
        return self.view.shape

    @property
    def stored(self) -> "Activations":
        return Activations(self.data_id, self.example) if self.own_view else self

    def seen_as(self, view: View) -> "Activations":
        return Activations(self.data_id, self.example, None if view.is_plain else view)

    def reshaped(self, shape: Sequence[int]) -> "Activations":
        return self.seen_as(self.view.reshaped(shape))

    def shows(self, value: Tensor) -> bool:
        """Whether its view is the model's `value`, and does not wait for a later step to become it."""
        waits = any(self.borders) or self.half_reduced or self.is_expanded or self.stack or self.norm
        return self.shape == value.shape and self.view.keeps_frames_apart and not waits


class Passage(DeviceModule):
    """An op that only moves values, or that only training runs."""

    ranged = False

    def __init__(self, op: ops.Move, name: str = "") -> None:
        super().__init__()
        self.op, self.name = op, name
        self.eval()

    def expand(self, x: Symbol) -> Symbol:
        return self._add(self._layer(self.op), [x])[0]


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


def _as_stored(example: Tensor, batch: int) -> Tensor:
    if (
        (example.dim() in (2, 4) and len(example) == batch)
        or example.numel() % batch
        or not example.is_floating_point()
    ):
        return example
    return example.new_zeros(()).expand(batch, 1, 1, example.numel() // batch)


class Sketch:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._layers: list[Layer] = []
        self._modules: dict[str, nn.Module] = {}
        self._affines: dict[str, Affine] = {}
        self._slopes: dict[str, Callable[[], Any]] = {}
        self._inner: dict[str, ops.Op] = {}
        """For each module that merges with nothing and is one layer, that layer's op."""
        self._examples: list[Tensor] = []
        self._names: dict[str, int] = {}
        """Each step's last data id."""
        self._droppable: set[str] = set()

    @property
    def names(self) -> list[str]:
        """Of the steps so far."""
        return list(self._names)

    def may_drop(self) -> None:
        """The last step is left out if nothing comes to read it."""
        self._droppable.add(self._layers[-1].name)

    def enter(self, name: str, module: Input, example: Tensor) -> Activations:
        return self._add(name, ops.Input(frame_shape(example)), [], [example], self._modules, module)[0]

    def place(self, name: str, module: DeviceModule, inputs: Sequence[Activations], op: ops.Op | None = None) -> Any:
        """Add a `qt.nn` layer. Only one whose `op` is given can take its followers in."""
        if odd := [x.example for x in inputs if x.example.dim() not in (2, 4) and not isinstance(module, Passage)]:
            sizes = ops.shape_text(("N", *odd[0].shape[1:]))
            raise Refusal(name, f"it reads {sizes}, and qemu_tidl's layers take maps and flat tensors", HOST_FIX)
        if op is None:
            module.name = name
            alone, example = (
                module.alone(self.target, [(frame_shape(x.example), x.example.dim()) for x in inputs]),
                inputs[0].example,
            )
            graph = alone.graph
            zeros = (
                example.new_zeros((), dtype=torch.long if alone.is_index(i) else torch.float32) for i in graph.outputs
            )
            frames = (user_sizes(graph.shapes[i], graph.ranks[i]) for i in graph.outputs)
            examples = [zero.expand(len(example), *size) for zero, size in zip(zeros, frames, strict=True)]
            op = ops.Opaque(tuple(graph.shapes[i] for i in graph.outputs))
            outputs = self._add(name, op, inputs, examples, self._modules, module)
            if (
                len(own := graph.layers[len(inputs) :]) == 1
                and own[0].activation is not Activation.PRELU
                and not own[0].pool
            ):
                self._inner[self.names[-1]] = own[0].op
            return outputs if module.returns_tuple else outputs[0]
        first = inputs[0].example
        (shape,) = op.output_shapes([frame_shape(x.example) for x in inputs])
        is_flat = first.dim() == 2 or isinstance(op, ops.Flatten)
        example = first.new_zeros(()).float().expand(len(first), *(shape[2:] if is_flat else shape))
        return self._add(name, op, inputs, [example], self._modules, module)[0]

    def refuse(self, name: str, problem: str, fix: str, inputs: Sequence[Activations], value: Any) -> Any:
        """Returns `value` with a tensor of the device's in the place of each of its own."""
        examples = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
        stored = [_as_stored(x, len(inputs[0].example)) for x in examples]
        op = ops.Unsupported(tuple(map(frame_shape, stored)), problem, fix, all(x.dim() == 2 for x in stored))
        outputs = iter(self._add(name, op, inputs, stored, self._modules, Refused(op)))

        def seen(x: Tensor) -> Activations:
            output = next(outputs)
            return output.reshaped(x.shape) if output.example.numel() == x.numel() else output

        return tree_map_only(Tensor, seen, value)

    def takes_affine(self, x: Activations) -> bool:
        """Whether a value per entry of axis 1 fits: a flat tensor has one channel, unless a Linear layer made it."""
        data_id = x.data_id
        for layer in reversed(self._layers) if len(x.shape) == 2 else ():
            if data_id in layer.outputs:
                if not isinstance(op := self._inner.get(layer.name, layer.op), ops.Scale | ops.Dropout):
                    return isinstance(op, ops.Dense)
                data_id = layer.inputs[0]
        return len(x.shape) != 2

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
        self._names[unique] = len(self._examples) + len(examples) - 1
        outputs = tuple(Activations(len(self._examples) + index, example) for index, example in enumerate(examples))
        self._examples += examples
        if part is not None:
            table[unique] = part
        ids = (tuple(x.data_id for x in tensors) for tensors in (inputs, outputs))
        self._layers.append(Layer(unique, op, next(ids), next(ids), activation, sources=(unique,)))
        return outputs

    def merged(self, outputs: Sequence[int], kept: Sequence[int]) -> tuple[Graph, dict[str, nn.Module]]:
        """The device's layers, and by name the module that runs each. Nothing merges across a `kept` tensor."""
        layers, read = [], {*outputs, *kept}
        for layer in reversed(self._layers):
            if layer.name not in self._droppable or read.intersection(layer.outputs):
                layers.append(layer)
                read.update(layer.inputs)
        graph = merge(Graph(tuple(layers[::-1]), (*outputs, *kept)), self.target.merges_pool)
        graph = Graph(graph.layers, tuple(outputs))
        # The layers of one module count as what they are, where their readers are concerned.
        opened = Graph(tuple(replace(x, op=self._inner.get(x.name, x.op)) for x in graph.layers), graph.outputs)
        return graph, {x.name: self._module(x, opened.ends_in_weights(x.outputs[0])) for x in graph.layers}

    def intact(self, merged: Graph) -> set[int]:
        """The tensors that still hold what their step made, since no later step has moved in front of them."""

        def latest(layer: Layer, inputs: list[int]) -> list[int]:
            return [max([*inputs, *map(self._names.__getitem__, layer.sources)])] * len(layer.outputs)

        steps = merged.walk(merged.layers, latest)
        return {data_id for layer in merged.layers for data_id in layer.outputs if steps[data_id] <= max(layer.outputs)}

    def _module(self, layer: Layer, ends_in_weights: bool) -> nn.Module:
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
            module.ends_in_weights = ends_in_weights
            if not isinstance(layer.op, ops.Opaque):
                module.affines, module.activation, module.merged_pool = affines, layer.activation, layer.pool
        if type(module) is Scale:
            module.merged_slope = next(
                (self._slopes[source] for source in layer.sources if source in self._slopes), None
            )
        return module
