"""Each op's shape rule, and its message when the shapes do not fit."""

from dataclasses import dataclass
from itertools import product

import pytest
import torch

from qemu_tidl.errors import TidlError
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph, Layer
from qemu_tidl.graph.window import Window
from qemu_tidl.targets import C7x, Eve

MAP, SMALL = (4, 6, 8), (4, 2, 2)
DETECTION = ops.Detection(2, 0, 2, 0.1, 0.5, 1.0, 10, 5, True, False)
# An op, inputs that fit and the shapes that follow; then inputs that do not, and the message.
RULES = [
    (ops.Input(MAP), [], [MAP], [MAP], "got 4x6x8, needs no input"),
    (ops.Conv(4, 2, Window((3, 3))), [MAP], [(2, 4, 6)], [(3, 6, 8)], "got 3x6x8, needs 4x6x8"),
    (ops.Conv(4, 2, Window((3, 1), dilation=(2, 2))), [MAP], [(2, 2, 8)], [SMALL], "got a 2x2 map, needs at least 5x1"),
    (ops.Deconv(4, 4, Window((2, 2), (2, 2), (2, 2))), [MAP], [(4, 8, 12)], [SMALL], "outgrows the padding"),
    (ops.Dense(192, 5), [MAP], [(1, 1, 5)], [SMALL], "got 4x2x2, needs 1x1x192"),
    (ops.Scale(4), [MAP], [MAP], [(3, 6, 8)], "got 3x6x8, needs 4x6x8"),
    (ops.Pool("max", Window((3, 3), (2, 2))), [MAP], [(4, 2, 3)], [SMALL], "got a 2x2 map, needs at least 3x3"),
    (ops.GlobalPool("average"), [MAP], [(4, 1, 1)], [], "got no input, needs one input"),
    (ops.GlobalPool("max", flat=True), [MAP], [(1, 1, 4)], [MAP, MAP], "needs one input"),
    (ops.Eltwise("sum"), [MAP, MAP], [MAP], [MAP, SMALL], "got 4x6x8 and 4x2x2, needs two inputs of one shape"),
    (ops.Concat(), [MAP, (1, 6, 8)], [(5, 6, 8)], [MAP, SMALL], "differ only in channels"),
    (ops.Concat(2), [(1, 1, 3), (1, 1, 4)], [(1, 1, 7)], [MAP, SMALL], "differ only in width"),
    (ops.Slice((1, 3)), [MAP], [(1, 6, 8), (3, 6, 8)], [(3, 6, 8)], "needs one input of 4 channels"),
    (ops.Crop((1, 2), (5, 6)), [MAP], [(4, 5, 6)], [(4, 6, 7)], "needs a map that holds 5x6"),
    (ops.Resize("nearest", 2), [MAP], [(4, 12, 16)], [(2, 2**14, 2**14)], "must hold 1 to 536,870,912 values"),
    (ops.Flatten(), [MAP], [(1, 1, 192)], [MAP, MAP], "needs one input"),
    (ops.Softmax((5, 1, 1)), [(1, 1, 5)], [(5, 1, 1)], [], "needs one input"),
    (ops.ArgMax(), [MAP], [(1, 6, 8)], [], "needs one input"),
    (DETECTION, [MAP, MAP], [(1, 1, 140)], [MAP], "needs locations and scores"),
]


@pytest.mark.parametrize(("op", "fitting", "shapes", "unfit", "message"), RULES, ids=[str(rule[0]) for rule in RULES])
def test_shape_rules(op, fitting, shapes, unfit, message):
    layer = Layer("stem.0", op)
    assert list(layer.output_shapes(fitting)) == shapes
    with pytest.raises(TidlError, match=rf"^layer 'stem\.0' \({op}\): .*{message}"):
        layer.output_shapes(unfit)


def test_groups_must_divide_the_channels():
    with pytest.raises(TidlError, match="3 groups do not divide 6 and 4 channels"):
        ops.Conv(6, 4, Window((1, 1)), 3)


@pytest.mark.parametrize("rounding", ["floor", "ceil"])
def test_windows_count_as_torchs_do(rounding):
    for size, kernel, stride, padding in product(range(3, 10), (2, 3), (1, 2, 3), (0, 1)):
        pooled = torch.max_pool2d(torch.zeros(1, size, 9), kernel, stride, padding, ceil_mode=rounding == "ceil")
        window = Window((kernel,) * 2, (stride,) * 2, (padding,) * 2, rounding=rounding)
        assert window.output_size((size, 9)) == pooled.shape[1:]


@dataclass(frozen=True)
class Novel(ops.Op):
    pass


@pytest.mark.parametrize(
    ("op", "inputs", "target"),
    [(Novel(), (0,), Eve()), (Novel(), (0,), C7x()), (ops.Eltwise("product", broadcasts=True), (0, 0), Eve())],
)
def test_a_target_refuses_what_it_does_not_list(op, inputs, target):
    graph = Graph((Layer("input", ops.Input((4, 8, 8)), (), (0,)), Layer("new", op, inputs, (1,))), (1,))
    assert [(finding.severity, finding.layer) for finding in target.violations(graph)] == [("error", "new")]
    assert op.rounds and not op.passes_gains


def test_a_walk_drops_each_value_after_its_last_use():
    first = Layer("input", ops.Input((4, 8, 8)), (), (0,))
    rest = Layer("flat", ops.Flatten(), (0,), (1,)), Layer("sum", ops.Eltwise("sum"), (1, 1), (2,))
    graph = Graph((first, *rest), (2,))
    assert graph.ranks == {0: 4, 1: 2, 2: 2}
    assert graph.walk([1, 10, 100], lambda own, inputs: [own + sum(inputs)]) == {0: 1, 1: 11, 2: 122}
    assert graph.walk([1, 10, 100], lambda own, inputs: [own + sum(inputs)], keep_all=False) == {2: 122}
