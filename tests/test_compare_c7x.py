"""`compare` on the traces of TIDL-RT."""

import numpy as np
import pytest

import qemu_tidl as qt
from benchmarks.faulty_board import noise, one_tile
from qemu_tidl.analysis.compare import Cause
from qemu_tidl.analysis.compare.notes import of_logs
from qemu_tidl.targets.c7x.dumps import parse_name, parse_prototxt
from qemu_tidl.targets.dumps import parse_layer_info
from tests.dumps import Bench, causes, write_board

OLD = "tidl_trace_{id:04}_00001_{c:05}_{w:05}x{h:05}"
NEW = "tidl_trace_subgraph_0_{id:04}_0001_0001_00001_{c:05}_{w:05}x{h:05}"
PROTOTXT = """num_layers: 1
layers {
  layer_index: 0 layer_name: "conv}" # a comment {
  weights { element_type: "int8" scale: 9 }
  outputs { element_type: "int16" scale: [100.5] zero_point: -3 is_symmetric: false }
}
"""


@pytest.fixture(scope="module", params=[("am68a", 8), ("tda4vm", 16)], ids=str)
def bench(request, tmp_path_factory):
    soc, bits = request.param
    return Bench(tmp_path_factory.mktemp("export"), qt.targets.C7x(soc=soc, bits=bits))


@pytest.mark.parametrize("name", [OLD, NEW, "C7x_1_" + NEW.replace("}x{", "}X{")])
def test_c7x_names_of_both_generations(name):
    says = parse_name(name.format(id=12, c=3, h=20, w=24) + ".y")
    assert (says.id, says.channels, says.size, says.real) == (12, 3, (20, 24), False)
    assert parse_name(name.format(id=12, c=3, h=20, w=24) + "_float.bin").real
    assert parse_name(name.format(id=12, c=3, h=20, w=24) + "_paded.y") is None


def test_c7x_layer_lists_and_the_later_prototxt():
    for text in ("0 in\n7 conv\n", "0 0 in \r\n1 7 conv \r\n2 0 conv \r\n", "0 0 2 in\n1 7 2 conv\n"):
        assert {i: note.name for i, note in parse_layer_info(text).items()} == {0: "in", 7: "conv"}
    note = parse_prototxt(PROTOTXT)["conv}"]
    assert (note.dtype, note.inverse_scale, note.zero_point) == (np.int16, 100.5, -3)
    with pytest.raises(qt.TidlError, match="middle of a layer"):
        parse_prototxt(PROTOTXT[:-3])


@pytest.mark.parametrize("name", [OLD, NEW])
def test_c7x_integer_and_float_traces_match_their_export(bench, tmp_path, name):
    integers = write_board(tmp_path / "integers", bench.tensors(), name + ".y")
    floats = write_board(tmp_path / "floats", {i: x.real for i, x in bench.trace.items()}, name + "_float.bin")
    for a, b in ((bench.export, integers), (bench.trace, floats), (integers, floats)):
        comparison = qt.compare(a, b)
        assert comparison.match and comparison.counts["missing"] == 0


def test_c7x_tensors_are_paired_by_name_when_the_ids_are_permuted(bench, tmp_path):
    """The compiler also adds a converter behind the float input."""
    tensors = bench.tensors({2: noise, 3: one_tile})
    ids = {old: len(tensors) - old for old in tensors}
    write_board(tmp_path, {ids[old]: values for old, values in tensors.items()}, NEW + ".y")
    write_board(tmp_path, {0: bench.trace[0].real + 0.001}, NEW + "_float.bin")
    names = {0: "input"} | {ids[i]: bench.program.network.file_name(i) for i in bench.trace}
    unpaired = qt.compare(bench.export, tmp_path)
    assert not unpaired.match and "layer_info.txt" in unpaired.assumptions[0]
    lines = [f"{index} {data_id} {name} \n" for index, (data_id, name) in enumerate(names.items())]
    (tmp_path / "subgraph_0_tidl_net.bin.layer_info.txt").write_text("".join(lines))
    comparison = qt.compare(bench.export, tmp_path)
    assert causes(comparison) == {2: Cause.UNKNOWN, 3: Cause.TILE}
    assert [comparison[i].name for i in comparison.origins] == ["side", "deconv"]
    assert comparison.assumptions == ("B has other data ids, so its tensors were paired by name.",)


def test_c7x_scales_come_from_the_prototxt(tmp_path):
    values = np.arange(-600, 600, dtype=np.int16).reshape(2, 20, 30)
    integers = write_board(tmp_path / "integers", {7: values}, NEW + ".y")
    (tmp_path / "q.prototxt").write_text(PROTOTXT)
    (tmp_path / "names.txt").write_text("1 7 conv} \n")
    logs = [tmp_path / "q.prototxt", tmp_path / "names.txt"]
    for scale, expected in ((100.5, {}), (80, {7: Cause.GAIN})):
        floats = write_board(tmp_path / "floats", {7: ((values + 3) / scale).astype(np.float32)}, NEW + "_float.bin")
        assert causes(qt.compare(integers, floats, logs=logs)) == expected
    with pytest.raises(qt.TidlError, match=r"layer_info\.txt"):
        qt.compare(integers, floats, logs=logs[0])


def test_c7x_traces_of_two_widths_differ(tmp_path):
    values = np.arange(100).reshape(1, 10, 10)
    narrow, wide = (write_board(tmp_path / kind, {1: values.astype(kind)}, OLD + ".y") for kind in ("int8", "int16"))
    assert qt.compare(narrow, wide)[1].diagnosis.finding == "A has 8 bits a value, and B has 16."


@pytest.mark.vectors
def test_c7x_files_of_a_real_compilation_parse(shared):
    notes = of_logs(sorted((shared / "c7x-vectors/am62a_yolox_16bit").glob("*t*xt")))
    assert sorted(notes) == list(range(120))
    assert all(note.name and note.op and note.dtype and note.inverse_scale for note in notes.values())
    assert (notes[0].name, notes[0].dtype) == ("input", np.float32)
    assert (notes[1].name, notes[1].dtype, notes[1].inverse_scale) == ("input_netFormat", np.int16, 128)
    assert (notes[3].dtype, notes[3].inverse_scale) == (np.uint16, 879.65313720703125)
    assert (notes[116].name, notes[116].op, notes[116].inputs) == ("194", "Concat", (114, 115, 111))
    assert (notes[118].name, notes[118].dtype) == ("dets", np.float32)
