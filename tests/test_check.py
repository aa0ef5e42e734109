"""`check`: limits of models, hazards in their integers, and settings in net files."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import qemu_tidl as qt
from qemu_tidl.cli import main
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph
from qemu_tidl.graph.window import Window
from qemu_tidl.reports.html import check_page
from qemu_tidl.targets import Eve
from qemu_tidl.targets.eve import layout
from tests.networks import Function, Join, cat, random_network

FRAME = torch.ones(1, 4, 16, 16)


def found(check, severity=None):
    return {(each.layer, each.code) for each in check.findings if severity in (None, each.severity)}


def codes(check):
    return {each.code for each in check.findings}


def calibrated(model, data, target=None):
    return qt.calibrate(qt.prepare(model, data, target=target), [data], methods=(), progress=False).eval()


def exported(model, folder, data=None):
    data = torch.rand(4, 4, 16, 16) if data is None else data
    qt.export(calibrated(model, data), data, folder)
    return qt.load(folder)


def with_record(program, index, **changes):
    records = list(program.network.records)
    records[index] = replace(records[index], **changes)
    return qt.Program(replace(program.network, records=tuple(records)))


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(["check", *map(str, arguments)])
    return exit.value.code, capsys.readouterr()


def faulty():
    layers = {"wide": nn.Conv2d(4, 4, 11, padding=4), "gate": nn.Sigmoid(), "leap": nn.Conv2d(4, 4, 3, stride=3)}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model


def test_every_violation_shows_at_once_under_its_module_name():
    check = qt.check(faulty(), FRAME)
    assert found(check) == {("wide", "conv-kernel"), ("gate", "unsupported"), ("leap", "conv-stride")}
    assert not check.ok
    assert all(finding.fix for finding in check.findings)
    assert "fix the errors first" in check.unchecked[0]
    assert qt.check(faulty()[1:], FRAME, host=["gate"]).errors[0].layer == "leap"


@pytest.mark.parametrize(
    ("layers", "shape", "severity", "code"),
    [
        ([nn.Conv2d(2, 2, 7)], (2, 9, 9), None, None),
        ([nn.Conv2d(2, 2, 9)], (2, 9, 9), "warning", "conv-kernel"),
        ([nn.Conv2d(2, 2, 3, dilation=3)], (2, 9, 9), "error", "conv-dilation"),
        ([nn.Conv2d(2, 2, 3, padding=5)], (2, 9, 9), "error", "padding"),
        ([nn.Conv2d(2, 1281, 1)], (2, 2, 2), "warning", "conv-channels"),
        ([nn.Conv2d(2, 2049, 1)], (2, 2, 2), "error", "conv-channels"),
        ([nn.ConvTranspose2d(2, 2, 4, 4, 1, groups=2)], (2, 4, 4), "error", "deconv-stride"),
        ([nn.MaxPool2d(10, 2)], (2, 16, 16), "error", "pool-kernel"),
        ([nn.MaxPool2d(5)], (2, 16, 16), "error", "pool-stride"),
        ([nn.MaxPool2d(3)], (2, 16, 16), "warning", "pool-stride"),
        ([nn.AdaptiveAvgPool2d(1)], (2, 64, 64), None, None),
        ([nn.AdaptiveAvgPool2d(1)], (2, 32, 128), "warning", "global-pool-size"),
        ([nn.AdaptiveAvgPool2d(1)], (2, 64, 65), "error", "global-pool-size"),
        ([nn.Linear(12, 2)], (12,), "warning", "dense-multiple"),
        ([nn.Linear(4104, 2)], (4104,), "warning", "dense-size"),
        ([Function(lambda x: x.argmax(1))], (6, 2, 2), None, None),
        ([Function(lambda x: x.argmax(1))], (7, 2, 2), "warning", "argmax-channels"),
        ([Function(lambda x: x.argmax(1))], (16, 2, 2), "error", "argmax-channels"),
    ],
)
def test_limits(layers, shape, severity, code):
    check = qt.check(nn.Sequential(*layers), torch.ones(1, *shape))
    assert {(each.severity, each.code) for each in check.findings} == ({(severity, code)} if code else set())
    assert check.ok == (severity != "error")


def test_an_uncalibrated_model_says_what_was_not_checked_and_is_left_alone():
    model, data = nn.Sequential(qt.nn.Conv2d(4, 4, 3), qt.nn.BatchNorm2d(4)), torch.rand(4, 4, 16, 16)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    check = qt.check(model, torch.zeros_like(data))
    assert found(check) == {("1", "requantization")}
    assert "need ranges" in check.unchecked[0]
    check = qt.check(model, batches=[(data, torch.zeros(4))])
    assert (found(check), check.unchecked) == ({("1", "requantization")}, ())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert not qt.check(nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)), batches=[data]).findings


def test_the_layers_that_convert_a_sums_inputs_count_before_training():
    """200 layers as written. Each sum joins a signed and an unsigned tensor, which takes one more."""
    blocks = [Join(nn.Conv2d(2, 2, 1), nn.Identity(), Function(lambda a, b: (a + b).relu())) for _ in range(100)]
    check = qt.check(nn.Sequential(*blocks), torch.ones(1, 2, 2, 2))
    assert found(check, "error") == {("network", "network-size")}


def test_a_drop_in_that_refuses_to_run_is_a_finding():
    model = nn.Sequential(qt.nn.Conv2d(4, 4, 3), qt.nn.MaxPool2d(2, dilation=2), qt.nn.AdaptiveAvgPool2d(4))
    check = qt.check(model, FRAME)
    assert found(check, "error") == {("1", "unsupported"), ("2", "unsupported")}
    assert "no dilation" in check_page(check)


def raw_pixel_case():
    return nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU()), torch.randint(256, (4, 4, 16, 16)).float()


def wide_sums_case():
    model = nn.Sequential(nn.Conv2d(48, 2, 3, bias=False))
    nn.init.uniform_(model[0].weight, -0.3, 1)
    return model, torch.rand(2, 48, 4, 4)


def large_values_case():
    model, data = raw_pixel_case()
    model[0].weight.data *= 17
    model[0].bias = None
    return model, data


def large_bias_case():
    model = nn.Sequential(nn.Conv2d(4, 4, 1))
    nn.init.constant_(model[0].bias, 30)
    return model, torch.randint(256, (4, 4, 16, 16)).float()


def pooled_case():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 4, 1, bias=False)), torch.rand(4, 4, 14, 14)


@pytest.mark.parametrize(
    ("case", "bits", "code"),
    [
        (raw_pixel_case, 8, "bias-vanishes"),
        (large_bias_case, 4, "coarse-bias"),
        (wide_sums_case, 12, "coarse-multiplier"),
        (large_values_case, 8, "small-q"),
        (pooled_case, 8, "pool-floor"),
    ],
)
def test_what_tis_quantizer_loses_is_flagged_and_what_ours_avoids_is_not(case, bits, code, tmp_path):
    model, data = case()
    for quantizer, expected in [("ti", True), ("tuned", False)]:
        prepared = calibrated(model, data, Eve(bits, quantizer))
        assert (code in codes(qt.check(prepared, data))) == expected
        assert (code in {each.code for each in qt.export(prepared, data, tmp_path).warnings}) == expected
        assert (code in codes(qt.check(tmp_path / "net.bin", tmp_path / "params.bin"))) == expected


def test_a_pool_floor_that_reaches_the_output_is_flagged_at_its_true_size(monkeypatch):
    model, data = nn.Sequential(nn.AdaptiveAvgPool2d(1)), torch.rand(4, 4, 14, 14)
    assert not qt.check(calibrated(model, data), data).findings
    assert float((calibrated(model, data)(data) / model(data)).mean()) == pytest.approx(1, abs=0.004)
    monkeypatch.setattr(Eve, "drifts", lambda *_: False)  # as in a net file from elsewhere
    prepared = calibrated(model, data)
    (finding,) = qt.check(prepared, data).findings
    assert "4.3% too small" in finding.problem
    assert float((prepared(data) / model(data)).mean()) == pytest.approx(1 - 0.043, abs=0.004)


@pytest.mark.parametrize("join", [cat, torch.add])
def test_a_join_input_that_keeps_few_levels(join):
    """As with pixel coordinates beside probabilities, which then all read zero."""
    data, boxes, scores = torch.rand(4, 4, 8, 8), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
    model = Join(boxes, scores, Function(join))
    assert not qt.check(model, batches=[data]).findings
    boxes.weight.data *= 600
    (finding,) = qt.check(model, batches=[data]).findings
    assert finding.code == "few-levels"
    assert "its input 'right' keeps only 0." in finding.problem


@pytest.mark.parametrize("bias", [0.0, -50.0])
def test_a_dead_layer(bias):
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU())
    nn.init.constant_(model[0].bias, bias)
    model[0].weight.data *= bool(bias)
    assert [(each.layer, each.code) for each in qt.check(model, batches=[FRAME]).findings] == [("0", "dead-layer")]


def test_values_beyond_those_in_tis_files():
    model = nn.Sequential(nn.Conv2d(4, 4, 1))
    assert ("input", "beyond-known") in found(
        qt.check(model, batches=[torch.rand(2, 4, 8, 8) * 20000], target=Eve(quantizer="ti"))
    )


@pytest.mark.parametrize("seed", range(12))
def test_no_false_alarm_on_our_own_exports(seed):
    model, data = random_network(seed, Eve(4 + seed % 9), calibrate=False)
    check = qt.check(model, batches=[data / data.abs().max()])
    assert check.ok
    assert codes(check) <= {"dead-layer", "dense-multiple", "deconv-kernel", "pool-stride"}


@pytest.mark.parametrize(("options", "ok"), [({}, True), ({"dilation": 2}, False), ({"stride": 2}, False)])
def test_a_dense_kernel_on_a_dilated_layer(options, ok, tmp_path):
    """The likeliest cause of two convolutions that differ between the import tool and an EVE."""
    program = with_record(exported(nn.Sequential(nn.Conv2d(4, 4, 3, **options)), tmp_path), 1, dense_kernel=True)
    program.save(tmp_path / "dense.bin", tmp_path / "dense_params.bin")
    assert codes(qt.check(program)) == codes(qt.check(tmp_path / "dense.bin")) == (set() if ok else {"dense-kernel"})
    assert qt.check(program).ok == ok


def test_a_crop_and_mixed_types_in_a_net_file(tmp_path):
    program = exported(Join(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), Function(torch.add)), tmp_path)
    assert codes(qt.check(with_record(program, 1, signed=False))) == {"mixed-types"}
    network = exported(nn.Sequential(nn.MaxPool2d(2)), tmp_path).network
    first, last = network.graph.layers
    assert last.op == ops.Pool("max", Window((2, 2), (2, 2)))
    graph = Graph((first, replace(last, op=ops.Crop((1, 1), (8, 8)))), network.graph.outputs)
    check = qt.check(qt.Program(replace(network, graph=graph)))
    assert (found(check, "warning"), check.guesses) == ({("0", "crop")}, ("0",))


def test_a_deconvolution_with_a_relu_in_a_net_file(tmp_path):
    network = exported(nn.Sequential(nn.ConvTranspose2d(4, 4, 4, 2, 1, groups=4), nn.ReLU()), tmp_path).network
    source, deconv, scale = network.graph.layers
    graph = Graph((source, replace(deconv, activation=scale.activation), scale), network.graph.outputs)
    assert not qt.check(qt.Program(network)).findings
    assert "deconv-extras" in codes(qt.check(qt.Program(replace(network, graph=graph))))


def test_too_many_tensors_between_groups(tmp_path):
    program = exported(nn.Sequential(*(nn.Conv2d(4, 4, 1) for _ in range(34))), tmp_path)
    for index in range(2, 35, 2):
        assert qt.check(program).ok or index > 32
        program = with_record(program, index, group=2)
    assert codes(qt.check(program)) == {"group-size"}


def test_what_a_failed_import_leaves_behind(tmp_path):
    """quantizationStyle = 0 passes TI's validation, and a failed calibration leaves no ranges."""
    program = with_record(exported(nn.Sequential(nn.Conv2d(4, 4, 3)), tmp_path), 1, range=(1, 0))
    net = layout.parse(program.network.target.write(program.network)["net.bin"])
    net["quantizationStyle"] = 0
    (tmp_path / "failed.bin").write_bytes(layout.serialize(net, "B"))
    check = qt.check(tmp_path / "failed.bin")
    assert found(check, "error") == {("network", "quantization-style"), ("network", "scales")}
    assert "never calibrated" in str(check.findings[1])


def test_a_deconvolution_is_judged_before_any_calibration():
    """TI's compiler refuses a 3x3 one late. Here stride 2 is rewritten, and stride 3 refused by name."""
    example = torch.ones(1, 8, 8, 8)
    assert qt.check(nn.Sequential(nn.ConvTranspose2d(8, 8, 3, stride=2)), example).ok
    assert ("0", "deconv-stride") in found(qt.check(nn.Sequential(nn.ConvTranspose2d(8, 8, 3, stride=3)), example))


def test_a_view_with_an_open_size_is_resolved():
    model = nn.Sequential(nn.Conv2d(4, 2, 1), Function(lambda x: x.view(x.size(0), -1)), nn.Linear(512, 8))
    check = qt.check(model, FRAME)
    assert (check.findings, check.graph.shapes[2]) == ((), (1, 1, 512))


def test_post_processing_left_in_an_onnx_file(tmp_path):
    from onnx import TensorProto, helper, numpy_helper, save

    nodes = [
        helper.make_node("Conv", ["x", "w"], ["head"], name="head"),
        helper.make_node("Sigmoid", ["head"], ["scores"], name="scores"),
        helper.make_node("Exp", ["head"], ["sizes"], name="sizes"),
    ]
    x, *outputs = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, 4, 8, 8]) for n in ("x", "scores", "sizes"))
    weight = numpy_helper.from_array(np.ones((4, 4, 1, 1), np.float32), "w")
    graph = helper.make_graph(nodes, "detector", [x], outputs, [weight])
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)]), tmp_path / "detector.onnx")
    assert found(qt.check(tmp_path / "detector.onnx")) == {("scores", "unsupported"), ("sizes", "unsupported")}
    assert qt.check(tmp_path / "detector.onnx", cut_after=["head"]).ok


def test_the_other_target(tmp_path):
    model, target = nn.Sequential(nn.Conv2d(4, 4, 3, padding=3, dilation=3)), qt.targets.C7x()
    assert not qt.check(model, FRAME).ok
    assert qt.check(model, FRAME, target=target).ok
    qt.export(calibrated(model, FRAME, target), FRAME, tmp_path)
    assert (qt.check(tmp_path).ok, qt.check(tmp_path).target) == (True, target.name)


def test_arguments_that_do_not_apply_are_refused(tmp_path):
    model = nn.Sequential(nn.Conv2d(4, 4, 3))
    exported(model, tmp_path)
    for message, arguments, options in [
        ("Pass an example", [model], {}),
        ("needs a torch.nn.Module", [model.state_dict()], {}),
        ("only goes with a net file", [model, FRAME], {"params": "params.bin"}),
        ("already built", [tmp_path], {"cut_after": ["0"]}),
        ("pass the float model", [qt.prepare(model, FRAME), FRAME], {"target": Eve(12)}),
    ]:
        with pytest.raises(qt.TidlError, match=message):
            qt.check(*arguments, **options)


def test_the_command_exits_with_1_for_errors_only(tmp_path, capsys):
    status, printed = command(capsys, "tests.test_check:faulty", "--input-shape", "4x16x16", "--json")
    report = json.loads(printed.out)
    assert (status, report["ok"], [each["layer"] for each in report["findings"]]) == (
        1,
        False,
        ["wide", "gate", "leap"],
    )
    exported(nn.Sequential(nn.Conv2d(4, 4, 9)), tmp_path)
    for model in (tmp_path, tmp_path / "net.bin", tmp_path / "model.onnx"):
        status, printed = command(capsys, model, "--html", tmp_path / "check.html")
        assert status == 0
        assert "0 errors, 1 warning" in printed.out
        assert "conv-kernel" in (tmp_path / "check.html").read_text("utf-8")


def test_the_command_says_why_it_cannot_run(tmp_path, capsys):
    exported(nn.Sequential(nn.Conv2d(4, 4, 3)), tmp_path)
    (tmp_path / "short.bin").write_bytes((tmp_path / "net.bin").read_bytes()[:-16])
    for message, *arguments in [
        ("truncated", tmp_path / "short.bin"),
        ("cannot read", tmp_path / "absent.bin"),
        ("--checkpoint", "weights.pt"),
        ("overwrite an input", tmp_path, "--html", tmp_path / "params.bin"),
    ]:
        status, printed = command(capsys, *arguments)
        assert status == 2
        assert message in printed.err


def test_checking_a_net_file_imports_no_torch(tmp_path):
    exported(nn.Sequential(nn.Conv2d(4, 4, 3)), tmp_path)
    code = "import sys; sys.modules['torch'] = None; from qemu_tidl.cli import main; main()"
    subprocess.run([sys.executable, "-c", code, "check", "net.bin", "--html", "a.html"], cwd=tmp_path, check=True)
    assert (tmp_path / "a.html").exists()


@pytest.mark.vectors
def test_tis_own_networks(ti):
    checks = {}
    for net in set(ti.glob("nets/*_net.bin")) - {ti / "nets/truncated_net.bin"}:
        params = net.with_name(net.name.replace("_net", "_param"))
        checks[net.name.removesuffix("_net.bin")] = qt.check(net, params if params.exists() else None)
    assert all(check.ok for check in checks.values())
    # The ranges behind the control network's Crop are those of a lost Q, and small_roi has no reference output.
    assert {name for name, check in checks.items() if "beyond-known" in codes(check)} == {"control", "small_roi"}
    assert not any(each.code == "coarse-multiplier" and "Concat" in each.layer for each in checks["jdetnet"].findings)
    assert not checks["cifar"].findings and not checks["j11"].findings
    assert sum(each.code == "bias-vanishes" for each in checks["squeezenet_2018"].findings) == 23
    assert any("multiplier 2.44 is rounded to 2" in each.problem for each in checks["jseg21_12bit"].findings)
    assert ("Crop_15", "crop") in found(checks["control"])
