"""How often `compare` finds the origin and the cause of a fault put into a random layer of a random network.

python -m benchmarks.faults [--target eve|c7x] [--first-seed N] [--networks N] [--misses]

Every network is compared clean, with each kind of fault that one of its layers can have, and with two at once.
"""

import argparse
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import qemu_tidl as qt
from benchmarks.faulty_board import FAULTS, Fault, Tensors, other_weights, run_board
from qemu_tidl.analysis.compare import Cause, Comparison, Status
from qemu_tidl.progress import progress_bar
from qemu_tidl.reports.terminal import say, show_table
from qemu_tidl.targets import Target
from tests.networks import random_network

CLEAN = "clean"
_PLACES_TRIED = 12


@dataclass(frozen=True)
class Trial:
    seed: int
    kind: str
    planted: dict[int, Cause]
    found: dict[int, Cause]

    @property
    def origin_is_right(self) -> bool:
        """All of the planted origins, and no other."""
        return self.planted.keys() == self.found.keys()

    @property
    def cause_is_right(self) -> bool:
        return self.planted == self.found


def target_for(name: str, seed: int) -> Target:
    if name == "eve":
        return qt.targets.Eve(weight_bits=(8, 8, 12)[seed % 3])
    return qt.targets.C7x(soc=("am68a", "tda4vm")[seed % 2], bits=(8, 8, 16)[seed % 3])


def trials(target: str, seed: int) -> Iterator[Trial]:
    """Nothing if the device cannot run this seed's network."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            model, data = random_network(seed, target_for(target, seed), calibrate=False)
            qt.calibrate(model, [data], methods=(), progress=False)
            export = qt.export(model.eval(), data[:1], Path(scratch, "export")).folder
        except qt.TidlError:
            return
        program = qt.load(export)
        frame = np.fromfile(export / "input.bin", program.network.formats[0].dtype).reshape(program.graph.shapes[0])
        for index, (kind, tensors, planted) in enumerate(_boards(program, frame, seed, target == "eve")):
            board = Path(scratch, str(index))
            board.mkdir()
            (_dump_as_tidl_api if target == "eve" else _dump_as_tidl_rt)(program, tensors, board, seed)
            yield Trial(seed, kind, planted, _causes(qt.compare(export, board)))


def _causes(comparison: Comparison) -> dict[int, Cause]:
    assert all("global pool" in tensor.note for tensor in comparison.having(Status.MISSING))
    return {tensor.id: tensor.diagnosis.cause for tensor in comparison.tensors if tensor.diagnosis}


def _boards(
    program: qt.Program, frame: np.ndarray, seed: int, has_history: bool
) -> Iterator[tuple[str, Tensors, dict[int, Cause]]]:
    chance = random.Random(seed)
    golden, _ = run_board(program, frame, {}, seed)
    places = [layer.outputs[0] for layer in program.graph.layers]
    yield CLEAN, golden, {}

    def board(faults: dict[int, Fault]) -> tuple[Tensors, dict[int, Cause]]:
        tensors, changed = run_board(program, frame, faults, seed)
        return tensors, {i: FAULTS[faults[i]] for i in changed if not np.array_equal(tensors[i], golden[i])}

    planted: list[tuple[int, Fault]] = []
    for fault in FAULTS:
        for place in chance.sample(places, len(places)):
            tensors, causes = board({place: fault})
            if causes:
                planted.append((place, fault))
                yield fault.__name__.replace("_", " "), tensors, causes
                break
    for _ in range(_PLACES_TRIED):
        tensors, causes = board(dict(chance.sample(planted, 2)))
        if len(causes) == 2:
            yield "two faults", tensors, causes
            break
    tensors, causes = board(dict.fromkeys(places, other_weights))
    if causes:
        yield "other parameter file", tensors, causes
    if has_history:
        yield from _after_another_scene(program, frame, golden, chance)


def _after_another_scene(
    program: qt.Program, frame: np.ndarray, golden: Tensors, chance: random.Random
) -> Iterator[tuple[str, Tensors, dict[int, Cause]]]:
    """With TI's default history every range moves. The origins are the first tensors of each branch to show it."""
    stream = program.stream(qt.History(20, 5, 0))
    for _ in range(chance.randint(1, 4)):
        stream.run(frame // 2)
    tensors = {data_id: tensor.values for data_id, tensor in stream.run(frame).items()}
    differing = {i for i in tensors if not np.array_equal(tensors[i], golden[i])}
    if firsts := [i for i in differing if differing.isdisjoint(program.graph.producers[i].inputs)]:
        yield "range history", tensors, dict.fromkeys(firsts, Cause.GAIN)


def _dump_as_tidl_api(program: qt.Program, tensors: Tensors, folder: Path, seed: int) -> None:
    """Two's complement; for odd seeds, the raw buffers with their padding."""
    for data_id, values in tensors.items():
        if seed % 2:
            np.pad(values, [(0, 0), (4, 4), (4, 4)]).tofile(folder / f"trace_dump_{data_id}.bin")
        else:
            values.tofile(folder / f"trace_dump_{data_id}_{values.shape[2]}x{values.shape[1]}.bin")


def _dump_as_tidl_rt(program: qt.Program, tensors: Tensors, folder: Path, seed: int) -> None:
    """Under other data ids, as TI's compiler would choose."""
    lines = []
    for new_id, data_id in enumerate(random.Random(seed).sample(list(tensors), len(tensors))):
        channels, height, width = tensors[data_id].shape
        name = f"tidl_trace_subgraph_0_{new_id:04}_0001_0001_00001_{channels:05}_{width:05}x{height:05}.y"
        tensors[data_id].tofile(folder / name)
        lines.append(f"{new_id} {new_id} {program.network.file_name(data_id)} \n")
    (folder / "subgraph_0_tidl_net.bin.layer_info.txt").write_text("".join(lines))


def report(results: list[Trial]) -> None:
    by_kind = defaultdict(list)
    for trial in results:
        by_kind[trial.kind].append(trial)
    clean = by_kind.pop(CLEAN)
    by_kind["all"] = [trial for trial in results if trial.kind != CLEAN]
    rows = [
        [
            kind,
            len(group),
            f"{np.mean([t.origin_is_right for t in group]):.1%}",
            f"{np.mean([t.cause_is_right for t in group]):.1%}",
        ]
        for kind, group in by_kind.items()
    ]
    show_table(["fault", ">cases", ">origin right", ">cause right"], rows)
    say(f"False alarms on clean dumps: {sum(bool(trial.found) for trial in clean)} of {len(clean)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", choices=["eve", "c7x"], default="eve")
    parser.add_argument("--first-seed", type=int, default=50_000)
    parser.add_argument("--networks", type=int, default=200, help="how many seeds to try")
    parser.add_argument("--misses", action="store_true", help="list each case that it gets wrong")
    options = parser.parse_args()
    torch.set_num_threads(1)  # the networks are tiny
    seeds = range(options.first_seed, options.first_seed + options.networks)
    results = [trial for seed in progress_bar(seeds, "Networks") for trial in trials(options.target, seed)]
    for trial in results:
        if options.misses and not trial.cause_is_right:
            planted, found = ({i: str(cause) for i, cause in causes.items()} for causes in (trial.planted, trial.found))
            say(f"seed {trial.seed}, {trial.kind}: planted {planted}, found {found}")
    report(results)


if __name__ == "__main__":
    main()
