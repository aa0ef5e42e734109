"""What `compare` reads: every kind of dump, log and folder, whole or damaged."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import qemu_tidl as qt
from benchmarks.faulty_board import noise
from qemu_tidl.analysis.compare import Cause, Status
from qemu_tidl.cli import main
from tests.dumps import Bench, causes, write_board
from tests.networks import random_network

CAFFE_LOG = """Num of Layer Detected :   5
  0, TIDL_DataLayer        , data              0,  -1 ,  1 ,   x ,  x ,  x ,  x ,  x ,  x ,  x ,  x ,  0 ,  0 , 0 , 0 ,
  1, TIDL_ConvolutionLayer , conv 1            1,   1 ,  1 ,   0 ,  x ,  x ,  x ,  x ,  x ,  x ,  x ,  1 ,  1 , 3 , 20 ,
  2, TIDL_ConvolutionLayer , [red]left         1,   1 ,  1 ,   1 ,  x ,  x ,  x ,  x ,  x ,  x ,  x ,  2 ,  1 , 6 , 20 ,
  3, TIDL_ConvolutionLayer , <script>          1,   1 ,  1 ,   1 ,  x ,  x ,  x ,  x ,  x ,  x ,  x ,  5 ,  1 , 6 , 20 ,
  4, TIDL_EltWiseLayer     , sum               1,   2 ,  1 ,   1 ,  5 ,  x ,  x ,  x ,  x ,  x ,  x ,  6 ,  1 , 6 , 20 ,
  1, TIDL_ConvolutionLayer ,  1,   1 ,  1 ,  0 ,  x ,  x ,  x ,  x ,  x ,  x ,  x ,  1 ,    1 ,    3 ,   20 ,   24 ,
  5, TIDL_DataLayer        ,  0,   1 , -1 ,  6 ,  x ,  x ,  x ,  x ,  x ,  x ,  x ,  0 ,    1 ,    6 ,   20 ,   24 ,
"""


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("export"))


@pytest.fixture
def pc(bench, tmp_path):
    return bench.pc(tmp_path / "pc")


@pytest.fixture
def board(bench, tmp_path):
    return write_board(tmp_path / "board", bench.tensors())


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["compare", *map(str, arguments)])
    printed = capsys.readouterr()
    return stop.value.code, printed.out + printed.err


def test_any_two_sources_match(bench, pc, board):
    sources = [bench.export, bench.export / "traces", bench.trace, pc, board]
    for index, a in enumerate(sources):
        for b in sources[:index] + sources[index + 1 :]:
            comparison = qt.compare(a, b)
            assert comparison.match and comparison.counts["equal"] == 8


def test_the_traces_folder_finds_its_manifest_and_binaries(bench, tmp_path):
    comparison = qt.compare(bench.export / "traces", write_board(tmp_path, bench.tensors({2: noise, 4: noise})))
    assert comparison.origins == [2, 4] and comparison["norm"].id == 4


def test_without_a_net_file_the_offset_is_undone_and_stated(pc, board):
    comparison = qt.compare(pc, board)
    assert comparison.match and comparison[2].note == "+128 offset assumed" and not comparison[1].note
    assert "+128" in comparison.assumptions[0]


@pytest.mark.parametrize("data_id", [1, 2], ids=["offset on unsigned", "no offset on signed"])
def test_with_the_net_file_a_wrong_offset_is_a_difference(bench, pc, tmp_path, data_id):
    tensors = bench.tensors()
    tensors[data_id] = tensors[data_id].view(np.uint8) ^ 128
    board = write_board(tmp_path / "board", tensors)
    assert causes(qt.compare(pc, board, **bench.net)) == {data_id: Cause.OFFSET}


def test_an_offset_between_files_of_one_kind_is_a_difference(bench, board, tmp_path):
    tensors = bench.tensors()
    tensors[2] = tensors[2].view(np.uint8) ^ 128
    assert causes(qt.compare(board, write_board(tmp_path / "other", tensors))) == {2: Cause.OFFSET}


@pytest.mark.parametrize("data_id", range(8))
@pytest.mark.parametrize("bit", [1, 128])
def test_one_wrong_bit_is_never_explained_away(bench, pc, tmp_path, data_id, bit):
    tensors = bench.tensors()
    tensors[data_id] = tensors[data_id].view(np.uint8).copy()
    tensors[data_id][1, 7, 5] ^= bit
    board = write_board(tmp_path / "board", tensors)
    for comparison in (qt.compare(pc, board), qt.compare(bench.export, board)):
        assert comparison.origins == [data_id] and comparison[data_id].difference.count == 1


def test_letter_case_and_missing_tensors(bench, pc, tmp_path):
    tensors = {i: values for i, values in bench.tensors().items() if i != 3}
    comparison = qt.compare(pc, write_board(tmp_path / "board", tensors, "Trace_Dump_{id}_{w}X{h}.BIN"))
    assert comparison.match and comparison[3].status is Status.MISSING and comparison[3].note == "only in A"


def test_both_sets_may_share_a_folder(bench, pc, board):
    write_board(pc, bench.tensors({7: noise}))
    assert qt.compare(pc, pc).origins == [7]
    with pytest.raises(qt.TidlError, match="both hold tensor 0"):
        qt.compare(pc, board)
    with pytest.raises(qt.TidlError, match="both A and B"):
        qt.compare(board, board)


@pytest.mark.parametrize("name", ["trace_dump_{id}.bin", "trace_dump_{id}_{w}x{h}.bin"])
def test_padded_buffers_lose_their_border(bench, pc, tmp_path, name):
    padded = {i: np.pad(x, [(0, 0), (4, 4), (4, 4)], constant_values=9) for i, x in bench.tensors().items()}
    board = write_board(tmp_path / "board", padded, name)
    for comparison in (qt.compare(pc, board), qt.compare(board, pc), qt.compare(bench.export, board)):
        assert comparison.match and "padding removed" in comparison[1].note


def test_float_traces_are_turned_into_levels(bench, pc, tmp_path):
    real = {i: tensor.real for i, tensor in bench.trace.items()}
    board = write_board(tmp_path / "float", real, "trace_dump_{id}_{w}x{h}.y_float.bin")
    assert qt.compare(bench.export, board).match
    unaided = qt.compare(pc, board)
    assert unaided.match and "fitted scale" in unaided.assumptions[0]
    real[2][0, 0, 0] += 0.3 * bench.trace[2].scale
    real[7][0, 0, 0] = np.nan
    write_board(board, real, "trace_dump_{id}_{w}x{h}.y_float.bin")
    assert qt.compare(bench.export, board).origins == qt.compare(pc, board).origins == [2, 7]


def test_info_files_give_the_boards_scale(bench, board):
    q = int(bench.trace[1].format.inverse_scale * 256)
    (board / "trace_dump_1_24x20.info").write_bytes(b"\xef\xbb\xbfdataQ: %d\r\nminValue: 0\r\nmaxValue: 9\r\n" % q)
    assert not qt.compare(bench.export, board).assumptions
    (board / "trace_dump_1_24x20.info").write_text(f"dataQ: {2 * q}\n")
    assert qt.compare(bench.export, board)[1].note == "scales differ"
    (board / "trace_dump_1_24x20.info").write_text("dataQ:")
    with pytest.raises(qt.TidlError, match=r"24x20\.info: it has no line"):
        qt.compare(bench.export, board)


def test_an_import_log_gives_names_and_branches(bench, pc, tmp_path, capsys):
    tensors = bench.tensors({2: noise, 5: noise})
    board = write_board(tmp_path / "board", {i: tensors[i] for i in (0, 1, 2, 5, 6)})
    assert qt.compare(pc, board).origins == [2]
    log = tmp_path / "import.txt"
    log.write_text(CAFFE_LOG, "utf-8-sig", newline="\r\n")
    comparison = qt.compare(pc, board, logs=log)
    assert comparison.origins == [2, 5] and comparison["conv 1"].id == 1 and comparison[6].inputs == (1, 5)
    _, printed = command(capsys, pc, board, "--log", log)
    assert "2 [red]left (Convolution):" in printed and "5 <script> (Convolution):" in printed


def test_the_import_tools_folder_is_found_with_the_log_beside_it(bench, board, tmp_path):
    bench.pc(tmp_path / "work/tempDir")
    for folder in (tmp_path / "work", board):
        (folder / "import.log").write_text(CAFFE_LOG.replace("<script>", "conv 1"))  # names need not be unique
    (board / "._trace_dump_1_24x20.bin").write_text("left by macOS")
    comparison = qt.compare(tmp_path / "work", board)
    assert comparison.counts["equal"] == 8 and comparison[6].name == "sum"


def test_the_net_file_of_another_network_is_refused(pc, board, tmp_path):
    model, data = random_network(0, qt.targets.Eve())
    with pytest.raises(qt.TidlError, match="any net file is theirs"):
        qt.compare(pc, board, net=qt.export(model, data, tmp_path / "other").folder / "net.bin")


def test_a_truncated_dump_is_named_and_the_rest_compared(bench, pc, board):
    path = board / "trace_dump_2_24x20.bin"
    path.write_bytes(path.read_bytes()[:-5])
    for comparison in (qt.compare(pc, board), qt.compare(board, pc), qt.compare(bench.export, board)):
        assert causes(comparison) == {2: Cause.SIZE} and comparison.counts["equal"] == 7
        assert str(path) in comparison[2].diagnosis.finding


def test_rows_of_another_pitch_are_padding(bench, tmp_path):
    board = write_board(tmp_path, bench.tensors())
    np.pad(bench.trace[1].values, [(0, 0), (0, 0), (0, 8)]).tofile(board / "trace_dump_1_24x20.bin")
    assert causes(qt.compare(bench.export, board)) == {1: Cause.PADDING}


def test_an_export_without_its_binaries_still_serves(bench, tmp_path):
    export = shutil.copytree(bench.export, tmp_path / "export")
    (export / "params.bin").unlink()
    comparison = qt.compare(export, write_board(tmp_path / "board", bench.tensors({2: noise, 5: noise})))
    assert comparison.origins == [2, 5] and not comparison.replayed and "params.bin" in comparison.assumptions[0]


def test_nothing_to_compare_is_never_a_match(bench, pc, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    strangers = write_board(tmp_path / "strangers", {99: bench.frame})
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "trace_dump_1_24x20.bin").touch()
    for arguments, message in [
        ((pc, tmp_path / "empty"), "holds no layer dumps"),
        ((pc, tmp_path / "absent"), "no such folder"),
        ((pc, bench.export / "net.bin"), "this is a file"),
        ((pc, strangers), "no tensor in common"),
        ((tmp_path / "a", tmp_path / "b"), "has 0 bytes"),
        ((pc, strangers, "--params", bench.export / "params.bin"), "without its net file"),
        ((pc, strangers, "--log", bench.export / "input.bin"), "not an import log"),
    ]:
        status, printed = command(capsys, *arguments)
        assert status == 2 and message in printed


def test_the_command_reports_as_text_json_and_html(bench, board, tmp_path, capsys):
    status, printed = command(capsys, bench.export, board)
    assert status == 0 and "Match: 8 of 8" in printed
    write_board(board, bench.tensors({2: noise}))
    status, printed = command(capsys, bench.export, board, "--json", "--html", tmp_path / "page.html")
    report = json.loads(printed)
    assert (status, report["match"], report["origins"]) == (1, False, [2])
    assert report["tensors"][3]["status"] == "inherited" and "side" in (tmp_path / "page.html").read_text("utf-8")
    for victim in (board / "trace_dump_1_24x20.bin", bench.export / "net.bin"):
        status, printed = command(capsys, bench.export, board, "--html", victim)
        assert status == 2 and "overwrite an input" in printed


def test_torch_is_imported_only_to_replay(bench, pc, board, tmp_path):
    faulty = write_board(tmp_path / "faulty", bench.tensors({2: noise}))
    runs = [[bench.export, board], [pc, faulty, "--net", bench.net["net"]], [bench.export, faulty, "--no-replay"]]
    script = f"""
import sys
from qemu_tidl.cli import main
for run in {[list(map(str, run)) for run in runs]}:
    try:
        main(["compare", *run])
    except SystemExit as stop:
        print("status", stop.code, "torch" in sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    statuses = [line for line in printed.splitlines() if line.startswith("status")]
    assert statuses == ["status 0 False", "status 1 False", "status 1 False"]
