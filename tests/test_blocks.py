"""Table activations, gates, rearrangements and attention on C7x: from `prepare` to the compiler's stand-in."""

import copy
import random
import warnings

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import helper
from onnx.reference import ReferenceEvaluator
from torch import nn

import qemu_tidl as qt
from qemu_tidl.targets import C7x, Eve
from tests.blocks import BLOCKS, Block, conv, tokens
from tests.dumps import causes, write_board
from tests.networks import Function
from tests.test_c7x_exactness import EVERY_SETTING, TARGETS
from tests.test_compare_c7x import NEW
from tests.test_near_float import decibels
from tests.trainees import outputs


def network(*names):
    return nn.Sequential(conv(3, 8, 3), *(BLOCKS[name]() for name in names), conv(8, 4)).eval()


def calibrated(model, frames, target, **options):
    return qt.calibrate(qt.prepare(model, frames[:1], target=target), [frames], progress=False, **options)


def assert_exports_exactly(prepared, frames, folder):
    with warnings.catch_warnings(action="ignore"):
        result = qt.export(prepared, frames[:1], folder)
    assert not [x for x in result.warnings if x.code.startswith("table")]
    program, expected = qt.load(folder), outputs(prepared, frames)[-1]
    assert np.array_equal(program.run(program.quantize(frames[-1])).outputs[0].real.ravel(), expected.ravel())
    return result


def gradients(model, frames, direction):
    found = torch.autograd.grad((model(frames) * direction).sum(), list(model.parameters()), materialize_grads=True)
    return torch.cat([x.flatten() for x in found])


@pytest.mark.parametrize("soc", ["am68a", "tda4vm"])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_is_near_float_exports_exactly_and_trains(name, soc, tmp_path):
    model, frames = network(name), torch.randn(8, 3, 8, 8)
    prepared = calibrated(model, frames, C7x(soc), methods=())
    assert decibels(outputs(prepared, frames), outputs(model, frames)) > 22
    assert assert_exports_exactly(prepared, frames, tmp_path).onnx_error < 0.1
    qt.freeze(prepared)
    assert torch.equal(prepared.train()(frames), outputs(prepared, frames))
    direction = torch.randn(8, 4, 8, 8)
    expected = gradients(model, frames, direction)
    for is_training in True, False:
        assert decibels(gradients(prepared.train(is_training), frames, direction), expected) > 12


@pytest.mark.parametrize("seed", range(42))
def test_random_chains_of_blocks_under_every_setting(seed, tmp_path):
    targets = EVERY_SETTING + [x for x in TARGETS if x.firmware > "10_01"] + [C7x(firmware="11_00_06_00")]
    torch.manual_seed(seed)
    names = random.Random(seed // len(BLOCKS)).sample(list(BLOCKS), len(BLOCKS)) * 2
    model, frames = network(*names[3 * seed % len(BLOCKS) :][:3]), torch.randn(8, 3, 8, 8)
    prepared = calibrated(model, frames, targets[seed % len(targets)], **{"methods": ()} if seed % 3 else {})
    assert decibels(outputs(prepared, frames), outputs(model, frames)) > 12
    prepared.train()(frames).square().mean().backward()
    assert all(x.grad is None or x.grad.isfinite().all() for x in prepared.parameters())
    assert_exports_exactly(prepared.eval(), frames * (1 + seed % 2), tmp_path)
    fresh = qt.prepare(model, frames, target=targets[seed % len(targets)])
    fresh.load_state_dict(copy.deepcopy(prepared.state_dict()))
    assert torch.equal(outputs(fresh, frames), outputs(prepared, frames))


def mixed(*names):
    return network(*names or ("SiLU", "hard gate", "pixel shuffles", "class token", "attention", "convnext"))


# torch cannot export these two.
@pytest.mark.parametrize("name", [x for x in BLOCKS if x not in ("pyramid", "channel shuffle")])
def test_a_block_is_read_from_onnx(name, tmp_path):
    model, frames = network(name), torch.randn(8, 3, 8, 8)
    for opset in (14, 20) if name in ("GELU", "Mish", "layer norm", "convnext") else (20,):
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, (frames[:1],), tmp_path / "model.onnx", opset_version=opset, dynamo=False)
        module, _ = qt.read_onnx(tmp_path / "model.onnx")
        torch.testing.assert_close(outputs(module, frames), outputs(model, frames), atol=1e-4, rtol=1e-4)
        assert decibels(outputs(calibrated(module, frames, C7x(), methods=()), frames), outputs(model, frames)) > 22


@pytest.mark.parametrize(
    "operator, options", [("DepthToSpace", {"mode": x}) for x in ("DCR", "CRD")] + [("SpaceToDepth", {})]
)
def test_onnx_shuffles_keep_their_order(operator, options, tmp_path):
    declared = (helper.make_tensor_value_info(name, 1, shape) for name, shape in (("x", [1, 12, 4, 6]), ("y", None)))
    graph = helper.make_graph([helper.make_node(operator, ["x"], ["y"], blocksize=2, **options)], "g", *zip(declared))
    onnx.save(file := helper.make_model(graph), tmp_path / "model.onnx")
    x = torch.randn(1, 12, 4, 6)
    expected = ReferenceEvaluator(file).run(None, {"x": x.numpy()})[0]
    assert np.array_equal(qt.read_onnx(tmp_path / "model.onnx")[0](x), expected)


def test_an_export_is_read_back(tmp_path):
    model, frames = mixed(), torch.randn(8, 3, 8, 8)
    assert_exports_exactly(prepared := calibrated(model, frames, C7x(), methods=()), frames, tmp_path)
    module, _ = qt.read_onnx(next(tmp_path.glob("*.onnx")))
    assert decibels(outputs(module, frames), outputs(prepared, frames)) > 20
    assert qt.check(module, frames, target=C7x()).ok


DROP_INS = {
    **dict.fromkeys(("SiLU", "Sigmoid", "Hardswish", "Hardsigmoid", "GELU", "Tanh", "Mish"), ()),
    **dict.fromkeys(("ELU", "PixelShuffle", "PixelUnshuffle", "ChannelShuffle"), (2,)),
    "LayerNorm": (8,),
    "ZeroPad2d": ((0, 1, 2, 0),),
}
WITHOUT_TWIN = [
    (lambda x: x.permute(0, 3, 1, 2), lambda: qt.nn.Permute((0, 3, 1, 2))),
    (lambda x: x.reshape(len(x), 2, -1, 4).relu(), lambda: nn.Sequential(qt.nn.Reshape(2, -1, 4), qt.nn.ReLU())),
    (lambda x: x @ x, lambda: Block(lambda own, x: own.join(x, x), join=qt.nn.MatMul())),
    (
        lambda x: x.minimum(x.mT),
        lambda: Block(lambda own, x: own.join(x, own.turn(x)), join=qt.nn.Minimum(), turn=qt.nn.Permute((0, 1, 3, 2))),
    ),
]


@pytest.mark.parametrize("case", [*DROP_INS, *WITHOUT_TWIN])
def test_a_drop_in_follows_torch(case, tmp_path):
    if case in DROP_INS:
        expected, layer = (getattr(space, case)(*DROP_INS[case]) for space in (nn, qt.nn))
    else:
        expected, layer = case[0], case[1]()
    model, frames = nn.Sequential(qt.nn.Input(target=C7x()), layer, qt.nn.Output()), torch.randn(8, 8, 8, 8)
    qt.calibrate(model, [frames], progress=False)
    assert decibels(outputs(model, frames), expected(frames)) > 22
    assert_exports_exactly(model, frames, tmp_path)
    own, wanted = (
        torch.autograd.grad(x(frames.requires_grad_()).sin().sum(), frames)[0] for x in (model.train(), expected)
    )
    assert decibels(own, wanted) > 10


def test_analyze_and_mixed_precision_know_every_layer(tmp_path):
    model, frames = mixed(), torch.randn(8, 3, 8, 8)
    plain = calibrated(model, frames, C7x(), methods=())
    analysis = qt.analyze(plain, [frames], progress=False)
    assert analysis["1.2"].op == "Table silu" and analysis["1.2"].own_db > 30
    assert analysis["5.matmul"].macs == 2 * 64 * 64 * 4
    names = [x.name for x in analysis.layers if x.op.startswith(("Conv", "Eltwise", "Scale"))]
    for chosen in names[::4], names[1::3], names:
        prepared = calibrated(model, frames, C7x(layers_16bit=chosen), methods=())
        assert decibels(outputs(prepared, frames), outputs(model, frames)) > 18
        assert_exports_exactly(prepared, frames, tmp_path)


def test_analyze_does_not_count_what_a_table_ignores():
    model, frames = network("Hardswish"), 10 * torch.randn(8, 3, 8, 8)
    before = qt.analyze(model, [frames], target=C7x(), methods=(), progress=False)["1.0"]
    assert before.stored["min"] > -4 and before.own_db > 30 and before.cause != "clipping"


def test_compare_finds_a_fault_in_each_new_layer(tmp_path):
    frames = torch.randn(8, 3, 8, 8)
    prepared = calibrated(mixed("SiLU", "attention"), frames, C7x(), methods=())
    assert_exports_exactly(prepared, frames, export := tmp_path / "export")
    program = qt.load(export)
    trace = program.run(program.quantize(frames[0]))
    clean = {data_id: x.values for data_id, x in trace.items()}
    assert qt.compare(export, write_board(tmp_path / "clean", clean, NEW + ".y")).match
    for data_id in list(clean)[1:]:
        board = write_board(tmp_path / str(data_id), clean | {data_id: clean[data_id] ^ 16}, NEW + ".y")
        assert min(causes(qt.compare(export, board))) == data_id


@pytest.mark.parametrize("padding", [0, 1])
def test_a_strided_1x1_convolution_of_three_channels_trains(padding):
    """As in RepVGG's stem. torch's own routine for it corrupts the heap."""
    model, frames = nn.Sequential(conv(3, 48, stride=2, padding=padding)), torch.randn(4, 3, 64, 64)
    prepared, direction = calibrated(model, frames, C7x(), methods=()), torch.randn_like(model(frames))
    for is_training in (True, False) * 5:
        own = gradients(prepared.train(is_training), frames, direction)
        assert decibels(own, gradients(model, frames, direction)) > 20


@pytest.mark.parametrize("batch", [1, 2])
def test_an_onnx_transformer_takes_any_batch(batch, tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    model, frames = nn.Sequential(conv(3, 8), Function(tokens), layer).eval(), torch.randn(5, 3, 8, 8)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (frames[:batch],), tmp_path / "model.onnx", opset_version=17, dynamo=False)
    module, _ = qt.read_onnx(tmp_path / "model.onnx")
    assert decibels(outputs(module, frames), outputs(model, frames)) > 80
    assert decibels(outputs(calibrated(module, frames, C7x(), methods=()), frames), outputs(model, frames)) > 22


@pytest.mark.parametrize("depth", [-1e4, -torch.inf])
def test_a_mask_leaves_the_scores_their_levels(depth):
    mask, frames = torch.full((64, 64), depth).triu(1), torch.randn(8, 3, 8, 8)
    for attend in (
        lambda y: F.scaled_dot_product_attention(y, y, y, attn_mask=mask),
        lambda y: (y @ y.mT / 3 + mask).view(-1, 1, 64, 64).softmax(-1) @ y,
    ):
        model = nn.Sequential(conv(3, 8), Function(lambda x, attend=attend: attend(tokens(x)[:, None]))).eval()
        assert decibels(outputs(calibrated(model, frames, C7x(), methods=()), frames), outputs(model, frames)) > 22


@pytest.mark.parametrize(
    "body, cause",
    [
        (lambda own, y: y.transpose(0, 1).sigmoid(), "Put the batch first"),
        (lambda own, y: own.heads(y, y, y)[1], "attention's weights"),
        (lambda own, y: own.heads(own.query.expand(y.size(0), -1, -1), y, y)[0], "takes a constant"),
    ],
)
def test_what_an_export_could_not_return_is_refused(body, cause):
    block = Block(body, heads=nn.MultiheadAttention(8, 2, batch_first=True), query=torch.randn(1, 3, 8))
    with pytest.raises(qt.TidlError, match=cause):
        qt.prepare(nn.Sequential(conv(), Function(tokens), block), torch.randn(2, 8, 8, 8), target=C7x())


def test_substitute_swaps_methods_and_keeps_running_statistics():
    instance = nn.InstanceNorm2d(8, track_running_stats=True)
    model, frames = nn.Sequential(conv(), instance).eval(), torch.randn(8, 8, 8, 8) + 2
    torch.testing.assert_close(qt.substitute(model, frames).model(frames), model(frames))
    changed, _ = qt.substitute(nn.Sequential(conv(), Function(lambda x: x * x.sigmoid() + x.tanh())), frames)
    assert decibels(outputs(calibrated(changed, frames, Eve(), methods=()), frames), outputs(changed, frames)) > 22


def test_torch_compile_changes_no_value():
    frames = torch.randn(8, 3, 8, 8)
    model = calibrated(mixed(), frames, C7x(), methods=()).train()
    compiled = torch.compile(copy.deepcopy(model), backend="eager")
    assert torch.equal(compiled(frames), model(frames))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Block(
            lambda own, x: own.conv(torch.cat([x[..., i::2, j::2] for j in (0, 1) for i in (0, 1)], 1)),
            conv=conv(32, 8, 3),
        ),
        lambda: nn.Sequential(conv(8, 1200), conv(1200, 1200, 3, groups=1200), conv(1200, 8)),
        lambda: Block(lambda own, x: x * own.conv(x.mean((2, 3), True)).relu(), conv=conv()),
        BLOCKS["stack"],
        BLOCKS["pooled"],
    ],
    ids=["focus", "groups", "gate", "stack", "pooled"],
)
def test_rewrites_keep_the_function_on_eve(make, tmp_path):
    model, frames = nn.Sequential(conv(3, 8, 3), make(), conv(8, 4)).eval(), torch.randn(8, 3, 8, 8) + 1
    prepared = calibrated(model, frames, Eve(), methods=())
    assert decibels(outputs(prepared, frames), outputs(model, frames)) > 22
    assert_exports_exactly(prepared, frames, tmp_path)


@pytest.mark.parametrize("target", [Eve(), C7x("am68a"), C7x("tda4vm")], ids=str)
@pytest.mark.parametrize("factor", [3, 8, 16])
def test_a_large_resize_is_near_float(factor, target, tmp_path):
    mode, factor = ("nearest", factor + factor % 2) if target == Eve() else ("bilinear", factor)
    model, frames = nn.Sequential(conv(3, 4, 3), nn.Upsample(scale_factor=factor, mode=mode)), torch.randn(8, 3, 4, 4)
    prepared = calibrated(model, frames, target, methods=())
    assert decibels(outputs(prepared, frames), outputs(model, frames)) > 16
    assert_exports_exactly(prepared, frames, tmp_path)


@pytest.mark.parametrize("target, count", [(Eve(), 5), (C7x(), 2)], ids=str)
def test_substitute_swaps_only_what_the_target_lacks(target, count, tmp_path):
    aligned = Function(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True))
    parts = conv(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(inplace=True), BLOCKS["gate"](), aligned, conv(8, 4)
    model, frames = nn.Sequential(*parts).eval(), torch.randn(8, 3, 8, 8)
    before = outputs(model, frames)
    with pytest.raises(qt.TidlError, match=r"qt\.substitute"):
        qt.prepare(model, frames, target=target)
    changed, swaps = qt.substitute(model, frames, target=target)
    assert len(swaps) == count and str(swaps[0]) == "1: GroupNorm -> BatchNorm2d"
    assert torch.equal(outputs(model, frames), before)
    assert [*dict(changed.named_parameters())] == [*dict(model.named_parameters())]
    assert decibels(outputs(changed, frames), before) > 1
    prepared = calibrated(changed, frames, target, methods=())
    assert decibels(outputs(prepared, frames), outputs(changed, frames)) > 22
    assert_exports_exactly(prepared, frames, tmp_path)
