"""The stand-in for TI's compiler, and the reader of its files, against what that compiler did."""

import json
import re
from zipfile import ZipFile

import numpy as np
import pytest

import qemu_tidl as qt
from qemu_tidl.analysis.inspect import inspect
from qemu_tidl.graph import ops
from qemu_tidl.targets.c7x.dumps import parse_name
from qemu_tidl.targets.c7x.naming import layer_type

pytestmark = pytest.mark.vectors

# What TI's compiler takes and then computes wrongly, with the words of our refusal.
MISCOMPUTED = {
    r"dcg2\.": "misplaces the weights of its groups",
    r"split\.q8$": "would compute nonsense",
    r"plain\.q8\+noconverters": "without a converter",
    r"linear_columns": "along the first axis",
    r"bilinear_corners": "ignores align_corners",
    r"pad_max2|pad_max3_same|same_padnode": "puts it on the wrong side",
    r"same_(dw|maxpool_)?mixed3?\.": "uneven padding",
    r"(gelu|gelu_wide)\.q8": "doubles a GELU",
    r"gelu_half_first\.q8": "would compute nonsense",
    r"silu_fw1100(_inner)?\.q8": "drop the negative values",
    r"convnext_(conv.n8|unguarded.f8)\+ortbasic": "LayerNorm over the last axis",
    r"se(_1225_matmul|_1225_two|_1600_halved)?\.q16": "pins a scale",
    r"relu_under_signed_grid|ort_static_.*_symmetric|patch4_inner\.n8": "loses its ReLU",
}
OUTCOMES = {
    "refused": "on the Arm core",
    "aborted": "abort|without a converter",
    "error": "the compiler stops",
    "failed": "inference fails",
    "ran": "calibrat|without a converter",
}


@pytest.fixture(scope="module")
def vectors(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    for name in ("exports", "forms", "behaviour", "binaries"):
        with ZipFile(shared / f"c7x-vectors/compiler-vectors/{name}.zip") as archive:
            archive.extractall(folder / name)
    return folder


def is_emulated(case):
    return "object_detection" not in (case / "compile_options.json").read_text()


def opened(case):
    """With the options under the name that an export gives them."""
    (case / "compile_options.json").write_bytes((case / "options.json").read_bytes())
    return json.loads((case / "expected.json").read_text())


def integer_layers(expected):
    """By position in TI's list. A uint8 input counts only if no converter follows, and a last softmax in float too."""
    converted = {x["inputs"][0] for x in expected["layers"] if x["type"] == "TIDL_DataConvertLayer"}
    return {
        index: x
        for index, x in enumerate(expected["layers"])
        if (x.get("dtype", "float32") != "float32" or x["type"] == "TIDL_SoftMaxLayer")
        and not (x["type"] == "TIDL_DataLayer" and x["id"] in converted)
    }


def assert_equals_the_compiler(program, expected, case):
    network, layers = program.network, integer_layers(expected)
    graph, formulas = (
        network.graph,
        {layer.name: (layer, record) for layer, record in zip(network.graph.layers, network.records, strict=True)},
    )
    assert sorted(formulas) == sorted(x["name"] for x in layers.values())
    arrays = dict(np.load(case / "arrays.npz"))
    theirs = {x["name"]: (index, x) for index, x in layers.items()}
    names = {x["id"]: x["name"] for x in layers.values()}
    frames = [arrays.get(f"l{theirs[graph.tensor_name(i)][0]}.y", arrays["input0"]) for i in graph.inputs]
    reals = [arrays[f"input{index}"] for index in range(len(frames))]
    quantized = program.quantize(reals) if len(reals) > 1 else [program.quantize(reals[0])]
    assert all(np.array_equal(x.ravel(), y.ravel()) for x, y in zip(quantized, frames, strict=True))
    trace = program.run(frames if len(frames) > 1 else frames[0])
    for name, (layer, record) in formulas.items():
        (index, wanted), formula, stored = theirs[name], record.formula, record.stored
        assert wanted["type"] == "TIDL_DataLayer" or wanted["type"] == f"TIDL_{layer_type(layer.op)}Layer", name
        assert layer.outputs == (wanted["id"],), name
        assert [graph.tensor_name(i) for i in layer.inputs] == [names[i] for i in wanted["inputs"] if i in names], name
        assert graph.shapes[layer.outputs[0]] == ops.as_shape(wanted["shape"]), name
        assert (formula.output.dtype.name, formula.output.zero_point) == (wanted["dtype"], wanted["z"]), name
        assert formula.output.inverse_scale == wanted["S"], name
        ours = {
            "y": trace[name].values,
            "w": formula.weight,
            "b": stored.get("bias", 0),
            "m": stored.get("multiplier", formula.multiplier),
            "n": stored.get("shift", formula.shift),
            "slope": stored.get("slope"),
        }
        if isinstance(layer.op, ops.Gemm) and arrays[f"l{index}.w"].shape != formula.weight.shape:
            ours["w"] = formula.weight.T
        for field, values in ours.items():
            if (recorded := arrays.get(f"l{index}.{field}", wanted.get(field))) is not None:
                assert np.all(np.ravel(values) == np.ravel(recorded)), f"{name}: {field}"


def assert_gets_the_verdict(case):
    expected = opened(case)
    outcome = next(
        (x for x in (expected["status"], expected["inference"], expected["calibration"]) if x in OUTCOMES), None
    )
    reason = (
        OUTCOMES[outcome]
        if outcome
        else next((text for name, text in MISCOMPUTED.items() if re.match(name, case.name)), None)
    )
    if case.name == "argmax.q8":  # calibration runs, but finds no range that matters
        reason = None
    if not is_emulated(case):
        with pytest.raises(qt.TidlError, match="option object_detection"):
            qt.load(case, soc=expected["soc"])
        return "not emulated"
    if reason:
        with pytest.raises(qt.TidlError, match=reason) as refusal:
            qt.load(case, soc=expected["soc"])
        if outcome == "refused":
            assert set(re.findall(r"- node '(.*?)' \(", str(refusal.value))) == {
                x["name"] for x in expected["refused_nodes"]
            }
        return outcome or "miscomputed"
    program = qt.load(case, soc=expected["soc"])
    if expected["status"] == "no_artifacts":  # the same files compile, given enough frames
        return "too few frames"
    assert_equals_the_compiler(program, expected, case)
    if expected.get("float_error", 0) > 0.1:
        assert [finding.code for finding in qt.check(program).warnings] == ["pad-before-max"]
    return "equal"


@pytest.mark.parametrize("group", ["exports", "forms", "behaviour"])
def test_every_vector_gets_the_compilers_verdict_names_and_integers(vectors, group):
    outcomes, failures = [], []
    for case in sorted((vectors / group).iterdir()):
        try:
            outcomes.append(assert_gets_the_verdict(case))
        except (Exception, pytest.fail.Exception) as error:
            failures.append(f"{case.name}: {error!r:.300}")
    assert not failures, "\n".join(failures)
    assert outcomes.count("equal") > 25


def test_the_built_binaries_run_to_their_traces(vectors):
    whole = []
    for folder in sorted((vectors / "binaries/built").iterdir()):
        program = qt.load(folder)
        graph, formats = program.graph, program.network.formats
        traces = {parse_name(path.name).id: path for path in (folder / "traces").glob("*.y")}
        values = {
            i: np.fromfile(traces[i], formats[i].dtype).reshape(graph.shapes[i]) for i in graph.shapes if i in traces
        }
        values |= {
            layer.outputs[0]: formula.table for layer, formula in program.network if isinstance(layer.op, ops.Constant)
        }
        emulated = [layer for layer in graph.layers if not isinstance(layer.op, ops.Unsupported)]
        for layer in filter(lambda layer: layer.inputs, emulated):
            (output,) = program.run_layer(layer, [values[i] for i in layer.inputs])
            assert np.array_equal(output, values[layer.outputs[0]]), f"{folder.name}: {layer}"
        frames = [values[i] for i in graph.inputs]
        if len(emulated) == len(graph.layers):
            trace = program.run(frames if len(frames) > 1 else frames[0])
            assert all(np.array_equal(tensor.values, values[i]) for i, tensor in trace.items()), folder.name
            assert qt.compare(trace, folder / "traces").match
            whole.append(folder.name)
        else:
            with pytest.raises(qt.TidlError, match=r"Layer '.*' cannot run: qemu_tidl does not emulate"):
                program.run(frames[0])
    assert len(whole) == 13


def test_a_built_binary_has_the_integers_that_the_stand_in_predicts(vectors):
    compared = 0
    for folder in sorted((vectors / "binaries/built").iterdir()):
        case = next(path for group in ("exports", "forms") if (path := vectors / group / folder.name).is_dir())
        soc = opened(case)["soc"]
        if is_emulated(case):
            comparison = qt.compare(qt.load(case, soc=soc), folder)
            assert comparison.match and comparison.of_parameters, folder.name
            compared += 1
    assert compared == 13


def test_the_released_compilers_files_open(vectors, shared):
    folder = vectors / "binaries/real/east-mobilenet-simplified-no-norm"
    rows = inspect(qt.load(folder).network).layers
    assert [(row.name, row.op, row.shapes[0]) for row in rows] == [
        ("onnx::Concat_616_netFormat", "Input", (4, 176, 320)),
        ("onnx::Concat_624_netFormat", "Input", (1, 176, 320)),
        ("625_netFormat", "Concat", (5, 176, 320)),
    ]
    program = qt.load(shared / "c7x-vectors/tda4vm_conv1")
    assert [layer.description for layer in program.graph.layers] == [
        "Input",
        "Conv 2x2 + ReLU",
        "Reshape",
        "Unsupported",
    ]


def test_without_a_layer_list_the_io_file_names_the_ends(vectors, tmp_path):
    for name in ("built/two_inputs.q8", "real/east-mobilenet-simplified-no-norm"):
        folder, bare = vectors / "binaries" / name, tmp_path / name
        bare.mkdir(parents=True)
        for path in folder.glob("*.bin"):
            (bare / path.name).write_bytes(path.read_bytes())
        listed, unlisted = (qt.load(path).graph for path in (folder, bare))
        assert [unlisted.tensor_name(i) for i in unlisted.outputs] == [listed.tensor_name(i) for i in listed.outputs]
        assert all(unlisted.tensor_name(i).endswith("_netFormat") for i in unlisted.inputs)
