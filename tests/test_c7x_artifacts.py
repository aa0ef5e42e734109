"""What TI's compiler writes: the script that runs it, and `load`, `run`, `inspect` and `compare` on its result."""

import runpy
import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

import qemu_tidl as qt
from qemu_tidl.analysis.compare import Cause
from qemu_tidl.targets import C7x
from qemu_tidl.targets.c7x.export_files import after_onnxruntime
from tests.c7x_artifacts import FIRST, NET, SIZE, TENSOR, TYPE, exported, write_artifacts
from tests.dumps import causes, write_board
from tests.test_compare_c7x import NEW
from tests.test_import import command


@pytest.fixture(params=["am68a", "tda4vm"])
def soc(request, tmp_path, monkeypatch):
    """A working directory with an export in `out`, and what the compiler makes of it in `artifacts`."""
    monkeypatch.chdir(tmp_path)
    write_artifacts(Path("artifacts"), qt.load(exported("out", C7x(request.param)), soc=request.param).network)
    return request.param


def edit(layer, offset, code, change):
    """`offset` is from the layer's record; in a list, it is that of a pointer to follow."""
    image, start = bytearray(Path("artifacts", NET).read_bytes()), FIRST + layer * SIZE
    place = struct.unpack_from("<i", image, start + offset[0])[0] if isinstance(offset, list) else start + offset
    struct.pack_into(code, image, place, change(*struct.unpack_from(code, image, place)))
    Path("artifacts", NET).write_bytes(image)


@pytest.mark.parametrize("path", ["artifacts", f"artifacts/{NET}"])
def test_the_compiled_network_runs_to_the_exports_output(soc, path):
    command("run", path, "--input", "out/input.bin", "--output", "output.bin")
    assert Path("output.bin").read_bytes() == Path("out/output.bin").read_bytes()
    assert qt.load(path).network.target.soc == soc
    assert [x["name"] for x in command("inspect", path, "--json")["layers"]][:2] == ["input_netFormat", "0"]
    assert command("check", path, "--json")["ok"]


def test_a_net_file_needs_no_list_of_names(soc):
    Path("artifacts", f"{NET}.layer_info.txt").unlink()
    assert qt.load("artifacts").graph.layers[1].name == "Convolution_2"
    assert qt.compare("out", "artifacts").match


def test_the_models_integers_match_from_either_side(soc):
    Path("artifacts").rename("out/artifacts")
    for a, b in (("out", "out/artifacts"), ("out/artifacts", "out"), (qt.load("out"), f"out/artifacts/{NET}")):
        comparison = qt.compare(a, b)
        assert comparison.match and comparison.of_parameters and comparison.counts["equal"] == 8
    assert "every scale, weight and bias" in " ".join(command("compare", "out", "out/artifacts").split())


def test_one_other_weight_is_found(soc):
    edit(3, [0], "b", lambda weight: weight ^ 1)
    comparison = qt.compare("out", "artifacts")
    (origin,) = comparison.origins
    assert causes(comparison) == {origin: Cause.COMPILED} and "1 of 144 weights" in comparison[origin].diagnosis.finding
    command("compare", "out", "artifacts", "--html", "report.html", status=1)
    assert "1 of 144 weights" in Path("report.html").read_text()


def test_one_other_bias_is_found(soc):
    edit(2, *(([24], "<i") if soc == "am68a" else ([4], "<h")), lambda bias: bias + 1)
    assert qt.compare("out", "artifacts")[1].diagnosis.finding == "They differ in 1 of 4 biases."


def test_another_scale_is_one_origin(soc):
    edit(2, TENSOR + 32, "<f", lambda scale: 2 * scale)
    comparison = qt.compare("out", "artifacts")
    assert list(comparison.origins) == [1] and "levels per unit" in comparison[1].diagnosis.finding


def test_another_window_is_found_although_the_integers_are_equal(soc):
    for offset in (72, 76, 80, 84):
        edit(3, offset, "<i", lambda one: 2)
    comparison = qt.compare("out", "artifacts")
    assert "another window" in comparison[comparison.origins[0]].diagnosis.finding


def test_the_artifacts_of_an_earlier_export_differ(soc):
    exported("out", C7x(soc), seed=1)
    assert not qt.compare("out", "artifacts").match


def test_a_layer_that_is_not_emulated_opens_but_neither_runs_nor_matches(soc):
    edit(6, TYPE, "<i", lambda _: 7)
    assert len(command("inspect", "artifacts", "--json")["layers"]) == 8
    assert "does not emulate a SoftMax" in command("run", "artifacts", "--input", "out/input.bin", status=2)
    assert not qt.compare("out", "artifacts").match


def test_what_is_not_one_whole_network_is_refused(soc):
    net = Path("artifacts", NET)
    Path("artifacts/subgraph_1_tidl_net.bin").write_bytes(image := net.read_bytes())
    with pytest.raises(qt.TidlError, match="2 subgraphs, so some nodes stayed on the Arm"):
        qt.compare("out", "artifacts")
    for length in (20, 5000, len(image) - 1):
        net.write_bytes(image[:length])
        with pytest.raises(qt.TidlError, match=r"cut short|whole"):
            qt.load(net)


def test_a_global_pools_stale_trace_is_no_fault(soc):
    trace = qt.load("out").run(np.fromfile("out/input.bin", np.int8).reshape(3, 12, 16))
    tensors, pool = {i: x.values.copy() for i, x in trace.items()}, max(trace)
    tensors[pool][1:] = 0
    comparison = qt.compare("out", write_board(Path("host"), tensors, NEW + ".y"))
    assert comparison.match and "first channel" in comparison[pool].note
    tensors[pool][0] += 1
    assert list(qt.compare("out", write_board(Path("host"), tensors, NEW + ".y")).origins) == [pool]


@pytest.fixture
def compiler(soc, monkeypatch):
    """onnxruntime with a TIDL provider that leaves the files which TI's does."""
    plain, tool = onnxruntime.InferenceSession, SimpleNamespace(subgraphs=1, on_arm=0, calibrates=False, writes=True)

    def session(path, *arguments, providers, provider_options=None):
        if provider_options:
            tool.options, artifacts = provider_options[0], Path(provider_options[0]["artifacts_folder"])
            Path(tool.options["advanced_options:quant_params_proto_path"]).write_text("overwritten")
            offered = onnx.load_from_string(after_onnxruntime(Path(path).read_bytes()))
            (artifacts / "allowedNode.txt").write_text(
                f"{tool.subgraphs}\n{len(offered.graph.node) - tool.on_arm}\n0\n"
            )
            (artifacts / "tempDir").mkdir()
            if tool.calibrates:
                (artifacts / "tempDir/subgraph_0_tidl_io_.qunat_stats_config.txt_stats_tool_out.bin").touch()
            if tool.writes:
                write_artifacts(artifacts, qt.load("out", soc=soc).network)
        return plain(path, *arguments, providers=["CPUExecutionProvider"])

    monkeypatch.setenv("TIDL_TOOLS_PATH", ".")
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["TIDLCompilationProvider"])
    return tool


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def compile_export():
    runpy.run_path("out/compile.py", run_name="__main__")


def test_the_script_compiles_and_leaves_the_export_whole(compiler):
    before = contents(Path("out"))
    for _ in range(2):
        compile_export()
    assert before.items() <= contents(Path("out")).items() and not list(Path("out").glob(".*"))
    assert compiler.options["tensor_bits"] == 8 and compiler.options["tidl_tools_path"] == "."
    assert qt.compare("out", "out/artifacts").match


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"on_arm": 1}, "stayed on the Arm"),
        ({"subgraphs": 2}, "2 subgraphs"),
        ({"subgraphs": 0}, "stayed on the Arm"),
        ({"calibrates": True}, "calibration ran"),
        ({"writes": False}, "wrote no network"),
    ],
)
def test_the_script_fails_loudly_and_keeps_earlier_artifacts(compiler, fault, words):
    compile_export()
    before = contents(Path("out/artifacts"))
    vars(compiler).update(fault)
    with pytest.raises(SystemExit, match=words):
        compile_export()
    assert contents(Path("out/artifacts")) == before and Path("out/artifacts_rejected/allowedNode.txt").is_file()


def test_the_script_names_what_it_lacks(soc, monkeypatch):
    with pytest.raises(SystemExit, match="no TIDL provider"):
        compile_export()
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["TIDLCompilationProvider"])
    monkeypatch.delenv("TIDL_TOOLS_PATH", raising=False)
    with pytest.raises(SystemExit, match="TIDL_TOOLS_PATH"):
        compile_export()
    assert not list(Path("out").glob("*artifacts*"))
