"""The compiler's rewrites that make one layer of several nodes, or several layers of one."""

from dataclasses import replace
from math import prod, sqrt

import numpy as np

from qemu_tidl.graph import ops
from qemu_tidl.targets.c7x import limits
from qemu_tidl.targets.c7x.record import Range, f32
from qemu_tidl.targets.c7x.stand_in.draft import AffineNorm, Blocks, Divide, Draft, Item, Mean, Subtract, ToFloat
from qemu_tidl.targets.c7x.windows import SMALL_SOCS

_SWAP = (0, 2, 1)


def _chain(last: Item, *kinds: object) -> list[Item]:
    """The layers in front of `last`, nearest first, if each is of its kind, is read once and has no range."""
    found = []
    for kind in kinds:
        matches = isinstance(last.op, kind) if isinstance(kind, type) else getattr(last.op, "name", None) == kind
        if not matches or last.range or len(last.readers) != 1:
            return []
        found.append(last)
        last = last.source
    return found


def _fuse(draft: Draft, item: Item, op: ops.Op, source: Item, inner: list[Item]) -> None:
    """`inner` comes last reader first."""
    draft.rewire(item, [source])
    item.op, item.weight, item.bias, item.rectifies = op, None, None, False
    item.range = item.range and item.range._replace(clips=False)
    for part in inner:
        item.nodes += part.nodes
        draft.discard(part)


def fuse_layer_norms(draft: Draft) -> None:
    for item in draft.of(Divide):
        centred, spread = item.source, _chain(item.inputs[1], "sqrt", ops.Scale, Mean, "pow")
        if not (spread and isinstance(centred.op, Subtract) and spread[-1].source is centred):
            continue
        mean = _chain(centred.inputs[1], Mean)
        if not mean or mean[0].source is not centred.source or len(centred.readers) != 2:
            continue
        if any(x.op != Mean(2) for x in (mean[0], spread[2])):
            problem = "the compiler takes this for a LayerNorm over the last axis, which it is not"
            raise item.refusal(problem, "Put a Reshape between it and the Transpose in front of it")
        _fuse(draft, item, ops.LayerNorm(float(spread[1].bias[0])), centred.source, [*spread, centred, *mean])
        item.range = None  # that of a Q/DQ pair is lost


def fuse_activations(draft: Draft) -> None:
    for item in draft.of(ops.Eltwise):
        for x, other in (item.inputs, item.inputs[::-1]) if ops.is_eltwise(item.op, "product") else ():
            if (gate := _chain(other, "sigmoid")) and gate[0].source is x:
                if draft.target.firmware >= limits.FIRST_FIRMWARE["silu"]:
                    _fuse(draft, item, ops.Pointwise("silu"), x, gate)
            elif (inner := _chain(other, ops.Scale, "erf", ops.Scale)) and inner[-1].source is x:
                _fuse_gelu(draft, item, x, inner)


def _fuse_gelu(draft: Draft, product: Item, x: Item, inner: list[Item]) -> None:
    if not (_chain(product, ops.Eltwise) and isinstance((last := product.readers[0]).op, ops.Scale)):
        return
    terms = [(part.weight, part.bias) for part in (inner[-1], inner[0], last)]
    if not np.allclose(terms, np.array([(sqrt(0.5), 0), (1, 1), (0.5, 0)])[..., None], 1e-3):
        raise last.refusal("the compiler takes this for a GELU, whatever its constants", "Order it otherwise")
    if not draft.settings.prototxt and draft.settings.options.prequantized and last.range:
        problem = "without calibration or a prototxt, the compiler doubles a GELU"
        raise last.refusal(problem, "Name a prototxt in advanced_options:quant_params_proto_path")
    _fuse(draft, last, ops.Pointwise("gelu"), x, [product, *inner])


def split_layer_norms(draft: Draft) -> None:
    """The weight and the bias become constant operands. Under scale type 4 they wait for `fold_layer_norms`."""
    for item in draft.of(AffineNorm):
        assert isinstance(item.op, AffineNorm)
        names = [f"{item.name}__{next(draft.counter)}" for _ in range(2)] + [f"_{next(draft.counter)}" for _ in "bw"]
        norm = draft.before(item, names[0], ops.LayerNorm(item.op.epsilon), item.dimensions)
        norm.range, norm.nodes = item.range, list(item.nodes)
        if draft.target.scale_type != 4:
            bias, weight = draft.constant(names[2], item.bias), draft.constant(names[3], item.weight)
            scaled = draft.before(item, names[1], ops.Eltwise("product", True), item.dimensions)
            draft.rewire(scaled, [norm, weight])
            draft.rewire(item, [scaled, bias])
            item.op, item.weight, item.bias = ops.Eltwise("sum", True), None, None


def fold_layer_norms(draft: Draft) -> None:
    """Into the one MatMul that reads it. Otherwise its weight becomes a diagonal matrix."""
    for item in draft.of(AffineNorm):
        reader = item.readers[0]
        if len(item.readers) == 1 and isinstance(reader.op, ops.MatMul):
            shift = (reader.weight * item.bias).cumsum(1, dtype=f32)[:, -1]
            reader.weight, reader.bias = (
                reader.weight * item.weight,
                shift + (0 if reader.bias is None else reader.bias),
            )
            reader.nodes += item.nodes
            reader.inputs[1].weight = reader.weight.T[None]
            reader.inputs[1].range = Range(reader.weight.min(), reader.weight.max())
            draft.bypass(item)
        else:
            next(draft.counter)
            item.op, item.weight = ops.MatMul(len(item.weight), len(item.weight)), np.diag(item.weight)
            draft.rewire(item, [item.source, draft.constant(f"_{next(draft.counter)}", item.weight)])


def split_means(draft: Draft) -> None:
    """Into a product with a constant vector, between two reshapes."""
    for item in draft.of(Mean):
        assert isinstance(item.op, Mean)
        axis, (channels, height, width) = item.op.axis, item.source.shape
        if (axis == 1 and channels > 1) or prod(item.source.dimensions[:-3]) > 1:
            raise item.unpredictable("this reduction", "Reshape the axis to a map, and use GlobalAveragePool")
        count = item.source.shape[axis]
        terms = np.full((1, count) if axis < 2 else (count, 1), 1 if item.op.sums else 1 / count, f32)
        vector = draft.constant(f"_{next(draft.counter)}", terms)
        rows = (1, channels, height * width) if axis == 0 else (1, channels * height, width)
        flat = draft.before(item, f"{item.source.name}__{next(draft.counter)}", ops.Reshape(rows), rows)
        inputs = [vector, flat] if axis < 2 else [flat, vector]
        (shape,) = ops.MatrixProduct().output_shapes([x.shape for x in inputs])
        product = draft.before(item, f"{item.name}__{next(draft.counter)}", ops.MatrixProduct(), shape)
        draft.rewire(product, inputs)
        product.range, product.rectifies, item.op = item.range, item.rectifies, ops.Reshape(item.shape)


def split_rearrangements(draft: Draft) -> None:
    for item in draft.of(Blocks):
        op = item.op
        assert isinstance(op, Blocks)
        moved = [op.dimensions[axis] for axis in op.order]
        for stage, dimensions in (
            (ops.Reshape(ops.as_shape(op.dimensions)), op.dimensions),
            (ops.Transpose(op.dimensions, op.order), moved),
        ):
            draft.before(item, f"{item.name}__{next(draft.counter)}", stage, dimensions).range = item.range
        item.op = ops.Reshape(item.shape)


def split_inverse_operations(draft: Draft) -> None:
    """A quotient is a product with a reciprocal, and a difference is a sum with a negation."""
    for kind, table, join in (Divide, "reciprocal", "product"), (Subtract, "neg", "sum"):
        for item in draft.of(kind):
            first, second = item.inputs
            name = f"{second.name}__{next(draft.counter)}"
            inverse = draft.add(Item(name, ops.Pointwise(table), second.dimensions, [second], []))
            draft.rewire(item, [first, inverse])
            item.op = ops.Eltwise(join, first.shape != second.shape)  # type: ignore[arg-type]


def merge_leading_axes(draft: Draft) -> None:
    """A MatMul by a constant runs on one matrix, with the Add of its bias."""
    for item in draft.of(ops.MatMul):
        if item.shape[0] == 1:
            continue
        (_, _, width), reader = item.source.shape, item.readers[0]
        adds_bias = ops.is_eltwise(reader.op, "sum") and any(x.shape == (1, 1, item.shape[2]) for x in reader.inputs)
        last = reader if len(item.readers) == 1 and adds_bias else item
        name, dimensions, rows = last.name, last.dimensions, prod(item.shape[:2])
        flat = draft.before(item, f"{item.source.name}__{next(draft.counter)}", ops.Reshape((1, rows, width)), ())
        flat.dimensions, flat.range = (1, rows, width), flat.source.range
        item.dimensions = last.dimensions = (1, rows, item.shape[2])
        last.name = f"{name}__{next(draft.counter)}"
        draft.behind(last, name, ops.Reshape(ops.as_shape(dimensions)), dimensions).range = last.range


def turn_softmaxes(draft: Draft) -> None:
    """One row in front of an output converter stays in float. Several rows are turned into columns."""
    for item in draft.of(ops.AxisSoftmax):
        if item.op != ops.AxisSoftmax(2):
            continue
        (channels, height, width), name, dimensions = item.shape, item.name, item.dimensions
        if channels * height == 1:
            if len(item.readers) == 1 and isinstance(item.readers[0].op, ToFloat):
                item.op = ops.AxisSoftmax(2, lanes=8 if draft.target.soc in SMALL_SOCS else 16)
                draft.merge(item.readers[0])
            continue
        rows, columns = (1, channels * height, width), (1, width, channels * height)
        for op, shape in (ops.Reshape(rows), rows), (ops.Transpose(rows, _SWAP), columns):
            stage = draft.before(item, f"{item.source.name}__{next(draft.counter)}", op, shape)
            stage.range = stage.source.range
        turns_back, last = draft.target.soc != "tda4vm", item
        item.op, item.dimensions = ops.AxisSoftmax(1, turns_back), rows if turns_back else columns
        item.name = f"{name}__{next(draft.counter)}"
        if not turns_back:
            last = draft.behind(item, f"{name}__{next(draft.counter)}", ops.Transpose(columns, _SWAP), rows)
        draft.behind(last, name, ops.Reshape(ops.as_shape(dimensions)), dimensions).range = last.range = item.range


def absorb_transposes(draft: Draft) -> None:
    """Off TDA4VM, a product swaps the last two axes of its second operand itself."""
    for item in draft.of(ops.MatrixProduct) if draft.target.soc != "tda4vm" else ():
        second = item.inputs[1]
        if isinstance(op := second.op, ops.Transpose) and len(second.readers) == 1:
            *leading, rows, columns = range(len(op.order))
            if op.order == (*leading, columns, rows):
                item.op = ops.MatrixProduct(transposes=True)
                draft.bypass(second)


def add_late_transposes(draft: Draft) -> None:
    """A 16-bit softmax leaves its transposition to a layer that needs no range."""
    for item in draft.of(ops.AxisSoftmax):
        if isinstance(op := item.op, ops.AxisSoftmax) and op.transposes and (item.is_wide or draft.target.bits == 16):
            rows, columns = item.dimensions, item.source.dimensions
            draft.behind(item, item.name, ops.Transpose(columns, _SWAP), rows)
            item.op, item.dimensions = replace(op, transposes=False), columns
            item.name = f"{item.name}__{next(draft.counter)}"
