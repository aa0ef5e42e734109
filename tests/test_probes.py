"""The probes: a board that follows the emulated rule confirms each, and one that follows a rival is told apart."""

import json
from itertools import combinations

import numpy as np
import pytest

import qemu_tidl as qt
from qemu_tidl.cli import main
from qemu_tidl.eve_tools.probes.catalog import PROBES
from qemu_tidl.eve_tools.probes.folders import write_probes
from qemu_tidl.targets.eve.target import read_files
from tests.eve_reference import Reference


@pytest.fixture(scope="module")
def probes(tmp_path_factory):
    write_probes(folder := tmp_path_factory.mktemp("probes"))
    return folder


def command(*arguments):
    with pytest.raises(SystemExit) as exit:
        main([str(argument) for argument in arguments])
    return exit.value.code


def as_board_dump(traces, probe, folder):
    """Under a board's names, and in two's complement."""
    formats = qt.load(probe).network.formats
    folder.mkdir()
    for path in traces.iterdir():
        offset = 128 * formats[int(path.name.split("_")[2])].signed
        (np.fromfile(path, np.uint8) ^ offset).tofile(folder / f"{path.stem}.bin")
    return folder


@pytest.mark.parametrize("name", PROBES)
def test_any_two_rules_differ_in_many_values(name):
    probe = PROBES[name]()
    outcomes = [probe.traces(rival)[-1] for rival in [None, *(rival for _, rival in probe.rivals.values())]]
    assert len(outcomes) > 1
    for one, other in combinations(outcomes, 2):
        assert max((one[data_id] != other[data_id]).mean() for data_id in one) > 0.1


@pytest.mark.parametrize("name", PROBES)
def test_the_config_gives_the_expected_output_and_traces(name, probes, tmp_path, monkeypatch):
    monkeypatch.chdir(probes / name)
    assert qt.check(".").ok
    assert command("run", "infer_config.txt", "--traces", tmp_path) == 0
    assert (probes / name / "device_output.bin").read_bytes() == (probes / name / "output.bin").read_bytes()
    assert qt.compare("traces", tmp_path).match


@pytest.mark.parametrize("name", PROBES)
def test_compare_tells_which_rule_a_board_follows(name, probes, tmp_path):
    probe = probes / name
    assert command("compare", probe, as_board_dump(probe / "traces", probe, tmp_path / "board")) == 0
    for rival in (probe / "rivals").iterdir():
        board = as_board_dump(rival, probe, tmp_path / rival.name)
        assert command("compare", probe, board) == 1
        assert command("compare", rival, board, "--net", probe / "net.bin") == 0


@pytest.mark.parametrize("name", ["average-pool", "eltwise-sum", "eltwise-product", "deconv", "argmax-ties"])
def test_an_independent_reader_of_the_files_agrees(name, probes):
    net, params, frame, output = (
        (probes / name / f"{file}.bin").read_bytes() for file in ("net", "params", "input", "output")
    )
    values, _ = Reference(net, params).run(np.frombuffer(frame, np.uint8).reshape(4, 32, 32))
    assert values[max(values)].astype(np.uint8).tobytes() == output


def test_the_command_writes_the_older_layout(tmp_path, capsys):
    assert command("probes", "--out", tmp_path, "--layout", "a", "--json") == 0
    assert [probe["name"] for probe in json.loads(capsys.readouterr().out)["probes"]] == list(PROBES)
    network = read_files(tmp_path / "centred-stride/net.bin")
    assert (network.target.layout, network.graph.layers[1].op.window.centred) == ("A", True)
    assert command("probes", "--out", tmp_path) == 0


def test_another_network_is_not_overwritten(tmp_path):
    (tmp_path / "crop").mkdir()
    (tmp_path / "crop/net.bin").write_bytes(b"mine")
    assert command("probes", "--out", tmp_path) == 2
    assert [path.read_bytes() for path in tmp_path.rglob("*.*")] == [b"mine"]
