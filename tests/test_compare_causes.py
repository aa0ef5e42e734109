"""Where `compare` says that errors start, and why."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import qemu_tidl as qt
from benchmarks import faults, faulty_board
from benchmarks.faulty_board import FAULTS, noise, one_tile, other_weights
from qemu_tidl.analysis.compare import Cause, Status
from tests.dumps import Bench, causes, write_board


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("export"))


def test_two_faulty_convolutions_among_66_tensors(tmp_path):
    runpy.run_path(str(Path(__file__).parents[1] / "examples/compare_dumps.py"))["write_dumps"](tmp_path, 96)
    pc, board, net = tmp_path / "import", tmp_path / "board", tmp_path / "net.bin"
    unaided, with_net = qt.compare(pc, board), qt.compare(pc, board, net=net)
    replayed = qt.compare(pc, board, net=net, params=tmp_path / "params.bin")
    for comparison in (unaided, with_net, replayed):
        assert comparison.origins == [47, 63]
        assert [tensor.id for tensor in comparison.having(Status.INHERITED)] == [*range(48, 54), 64, 65, 66]
        assert comparison.counts["equal"] == 55 and "+128" in comparison[43].note and comparison[54].constant
    assert causes(with_net) == causes(replayed) == {47: Cause.DENSE_KERNEL, 63: Cause.DENSE_KERNEL}
    assert "conv2dKernelType = 0" in with_net[47].diagnosis.next_step


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_each_cause_is_named_whichever_side_comes_first(bench, tmp_path, fault):
    place = 0 if fault in (faulty_board.other_frame, faulty_board.bgr) else 2
    board = write_board(tmp_path, bench.tensors({place: fault}))
    assert causes(qt.compare(bench.export, board)) == causes(qt.compare(board, bench.export)) == {place: FAULTS[fault]}


def test_replay_finds_a_second_fault_behind_the_first(bench, tmp_path):
    pc, board = bench.pc(tmp_path / "pc"), write_board(tmp_path / "board", bench.tensors({1: noise, 3: one_tile}))
    without = qt.compare(pc, board, **bench.net)
    assert without.origins == [1] and "may hide a second fault" in without.assumptions[-1]
    comparison = qt.compare(pc, board, **bench.binaries)
    assert causes(comparison) == {1: Cause.UNKNOWN, 3: Cause.TILE}
    assert comparison[3].own_difference.count < comparison[3].difference.count
    assert comparison[4].origins == (1, 3) and comparison[7].origins == (1,)


def test_replay_tells_which_of_two_boards_is_wrong(bench, tmp_path):
    bad, good = write_board(tmp_path / "bad", bench.tensors({2: faulty_board.all_zeros})), tmp_path / "good"
    comparison = qt.compare(bad, write_board(good, bench.tensors()), **bench.binaries)
    assert comparison.origins == [2] and comparison[2].diagnosis.finding == "A is all zeros."


def test_replay_bridges_tensors_that_were_not_dumped(bench, tmp_path):
    for planted, origins in (({1: noise}, [1]), ({1: noise, 3: noise}, [1, 4])):
        tensors = bench.tensors(planted)
        comparison = qt.compare(bench.export, write_board(tmp_path, {i: tensors[i] for i in (1, 4, 7)}))
        assert comparison.origins == origins
    assert "not compared: 2, 3" in comparison[4].diagnosis.finding


def test_bgr_is_found_without_a_dump_of_the_input(bench, tmp_path):
    tensors = bench.tensors({0: faulty_board.bgr})
    del tensors[0]
    assert causes(qt.compare(bench.export, write_board(tmp_path, tensors))) == {1: Cause.CHANNEL_ORDER}


def test_another_frame_is_suspected_without_a_dump_of_the_input(bench, tmp_path):
    for planted, cause in (({0: faulty_board.other_frame}, Cause.FRAME), ({1: noise}, Cause.UNKNOWN)):
        tensors = bench.tensors(planted)
        del tensors[0]
        assert causes(qt.compare(bench.export, write_board(tmp_path, tensors))) == {1: cause}


def test_another_parameter_file(bench, tmp_path):
    board = write_board(tmp_path, bench.tensors(dict.fromkeys(range(8), other_weights)))
    comparison = qt.compare(bench.export, board)
    assert set(causes(comparison).values()) == {Cause.PARAMETERS} and comparison[6].status is Status.INHERITED


def test_binaries_that_made_neither_side_are_not_trusted(bench, tmp_path):
    stranger = Bench(tmp_path / "stranger", seed=1)
    pc, board = bench.pc(tmp_path / "pc"), write_board(tmp_path / "board", bench.tensors({2: noise}))
    comparison = qt.compare(pc, board, **stranger.binaries)
    assert comparison.origins == [2] and "reproduce neither side" in comparison.assumptions[0]


def test_a_board_that_gives_mostly_zeros_for_a_frame_without_padding(bench, tmp_path):
    """The application copies a plain frame to the start of a padded buffer."""
    buffer = np.zeros((3, 28, 32), np.uint8)
    buffer.ravel()[: bench.frame.size] = bench.frame.ravel()
    board = write_board(tmp_path, bench.tensors({0: lambda site: buffer[:, 4:-4, 4:-4]}))
    assert causes(qt.compare(bench.export, board)) == {0: Cause.PADDING}


def test_signed_traces_take_their_sign_from_the_network(bench, tmp_path):
    """Convolutions without a ReLU only seem wrong to a script that reads every trace as unsigned."""
    board = write_board(tmp_path, bench.tensors())
    assert (board / "trace_dump_2_24x20.bin").read_bytes() != (
        bench.export / "traces/trace_dump_2_24x20.y"
    ).read_bytes()
    comparison = qt.compare(bench.export, board)
    assert comparison.match and comparison["side"].note == "+128 offset undone" and not comparison.assumptions


def test_a_layer_that_reads_its_input_with_the_wrong_sign(bench, tmp_path):
    network = bench.program.network
    signed_input = qt.Program(
        replace(network, records=(replace(network.records[0], signed=True), *network.records[1:]))
    )
    tensors = {i: tensor.values for i, tensor in signed_input.run(bench.frame.view(np.int8)).items()}
    comparison = qt.compare(bench.export, write_board(tmp_path, tensors))
    assert (
        causes(comparison) == {1: Cause.SIGN} and "tensor 0, which is uint8, as int8" in comparison[1].diagnosis.finding
    )


def test_a_bright_frame_after_dark_ones_shows_range_history(bench):
    stream = bench.program.stream(qt.History(20, 5, 0))
    for frame in (bench.frame // 4, bench.frame // 4):
        stream.run(frame)
    later = stream.run(bench.frame)
    comparison = qt.compare(bench.trace, later)
    diagnosis = comparison[1].diagnosis
    assert causes(comparison) == {1: Cause.GAIN} and "quantHistoryParam1" in diagnosis.next_step
    factor = float(diagnosis.finding.split("times ")[1].split(". ")[0])
    assert factor == pytest.approx(bench.trace[1].scale / later[1].scale, rel=0.005)


def test_the_difference_map_is_small_and_shows_where(tmp_path):
    values = np.zeros((2, 200, 130), np.uint8)
    write_board(tmp_path / "a", {3: values})
    values[1, 199, 0] = 7
    difference = qt.compare(tmp_path / "a", write_board(tmp_path / "b", {3: values}))[3].difference
    assert max(difference.map.shape) <= 64 and difference.map[-1, 0] == difference.map.sum() == difference.largest == 7


@pytest.mark.parametrize("target", ["eve", "c7x"])
def test_a_slice_of_the_fault_benchmark(target):
    trials = [trial for seed in range(4) for trial in faults.trials(target, seed)]
    assert len({trial.kind for trial in trials}) > 16
    assert not any(trial.found for trial in trials if trial.kind == faults.CLEAN)
    assert np.mean([trial.origin_is_right for trial in trials]) >= 0.99
    assert np.mean([trial.cause_is_right for trial in trials]) >= 0.9
