"""Walk the graph, and tell the tensors where an error starts from those that inherit one."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from qemu_tidl.analysis.compare import decoding, moved
from qemu_tidl.analysis.compare.case import Case, difference
from qemu_tidl.analysis.compare.decoding import Reading, Remark
from qemu_tidl.analysis.compare.diagnosis import DUMP_TESTS, Context, diagnose
from qemu_tidl.analysis.compare.pairing import LETTERS, Pairing
from qemu_tidl.analysis.compare.results import Cause, Diagnosis, Status, TensorComparison
from qemu_tidl.errors import TidlError
from qemu_tidl.graph.ops import Op, Unsupported
from qemu_tidl.targets.base import Evidence, Network

if TYPE_CHECKING:
    from qemu_tidl.analysis.compare.replay import Replay


class Walk:
    def __init__(self, pairing: Pairing, suspect: int, load: Callable[[], Network | None], may_replay: bool) -> None:
        """`suspect` is the side that takes the blame unless a replay shows otherwise."""
        self._pairing, self._suspect, self._load, self._may_replay = pairing, suspect, load, may_replay
        self.tensors: dict[int, TensorComparison] = {}
        self.remarks: set[Remark] = set()
        self.replayed: dict[int, Op] = {}
        self.not_reproduced: list[int] = []
        self._partial: set[int] = set()
        for data_id in pairing.notes:
            self.tensors[data_id] = self._visit(data_id)

    @cached_property
    def network(self) -> Network | None:
        return self._load()

    @cached_property
    def _replay(self) -> "Replay | None":
        if not (self._may_replay and self.network):
            return None
        from qemu_tidl.analysis.compare.replay import Replay

        return Replay(self.network, self._pairing.family, self._dumped)

    def _read(self, data_id: int) -> Reading:
        dumps = [side.get(data_id) for side in self._pairing.dumps]
        note = self._pairing.notes[data_id]
        return decoding.read(dumps, note) if any(dumps) else Reading(note.shape or (0, 0, 0), [None, None])

    def _dumped(self, side: int, data_id: int) -> np.ndarray | None:
        """Where no error has arrived, the other side's tensor stands in for a missing one."""
        if data_id in self._partial:
            return None
        values = self._read(data_id).values
        return values[1 - side] if values[side] is None and not self.tensors[data_id].origins else values[side]

    def _visit(self, data_id: int) -> TensorComparison:
        note, reading = self._pairing.notes[data_id], self._read(data_id)
        inputs = [self.tensors[source] for source in note.inputs or ()]
        reaching = {origin for tensor in inputs for origin in tensor.origins}
        reaching |= {tensor.id for tensor in inputs if tensor.status is Status.ORIGIN}
        tensor = TensorComparison(
            data_id,
            note.name or "",
            note.op or "",
            note.inputs or (),
            reading.shape,
            Status.MISSING,
            origins=tuple(sorted(reaching)),
        )
        having = [letter for letter, side in zip(LETTERS, self._pairing.dumps, strict=True) if data_id in side]
        if len(having) < 2:
            return replace(tensor, note=f"only in {having[0]}" if having else "on neither side")
        a, b = reading.values
        if a is None or b is None:
            return replace(tensor, status=Status.ORIGIN, diagnosis=self._misfit(data_id, reading))
        self.remarks.update(reading.remarks)
        tensor = replace(tensor, note=", ".join(dict.fromkeys(remark.value for remark in reading.remarks)))
        if np.array_equal(a, b):
            return replace(tensor, status=Status.EQUAL, origins=(), constant=a.size > 1 and bool(a.min() == a.max()))
        if self._is_traced_in_part(tensor, (a, b)):
            self._partial.add(data_id)
            return replace(tensor, note="as TI's host emulation traces only the first channel of a global pool")
        return self._judge(replace(tensor, status=Status.INHERITED, difference=difference(a, b)), (a, b))

    def _is_traced_in_part(self, tensor: TensorComparison, values: tuple[np.ndarray, np.ndarray]) -> bool:
        """Whether it may be a global pool's trace whose first channel is right and whose others are stale."""
        is_pool = tensor.op.startswith(("Global", "Pooling")) and tensor.shape[1:] == (1, 1)
        if not (is_pool and self._pairing.family.traces_pools_in_part):
            return False
        expected = self._replays(tensor)[self._suspect] if tensor.origins else values[1 - self._suspect]
        if expected is None:
            return True
        wrong = (expected != values[self._suspect]).ravel()
        return not wrong[0] and 2 * wrong.sum() > np.count_nonzero(expected[1:])

    def _misfit(self, data_id: int, reading: Reading) -> Diagnosis:
        if len(reading.misfits) == 2:
            raise TidlError(
                f"{reading.misfits[0]} The other side's file does not fit either. "
                "Check that the dumps are complete, and that any net file is theirs."
            )
        ((side, finding),) = reading.misfits.items()
        content, good = self._pairing.dumps[side][data_id].read(), reading.values[1 - side]
        assert good is not None
        channels = self._pairing.dumps[side][data_id].says.channels
        is_longer = len(content) > good.nbytes and not channels  # a name with a whole shape leaves no room for padding
        if is_longer and moved.has_zeros_let_in(np.frombuffer(content, np.uint8), good.ravel().view(np.uint8)):
            finding += " It has the right values, with zeros between them."
            return Diagnosis(Cause.PADDING, finding, moved.padding_advice(0))
        advice = "Check that the file is complete, holds one frame, and comes from the same network and settings."
        return Diagnosis(Cause.SIZE, finding, advice)

    def _judge(self, tensor: TensorComparison, values: tuple[np.ndarray, np.ndarray]) -> TensorComparison:
        """A differing tensor is an origin if its layer, given one side's inputs, does not give that side's values."""
        side, replays = self._suspect, self._replays(tensor)
        faithful = [
            replay is not None and np.array_equal(replay, own) for replay, own in zip(replays, values, strict=True)
        ]
        if faithful[side] and not faithful[1 - side] and replays[1 - side] is not None:
            side = 1 - side
        expected = replays[side]
        if expected is None or faithful[side] or not faithful[1 - side]:
            if expected is not None and not any(faithful):
                self.not_reproduced.append(tensor.id)
            return tensor if tensor.origins else self._origin(tensor, side, self._case(tensor, side, values))
        case = replace(self._case(tensor, side, values), expected=expected)
        tensor = replace(tensor, own_difference=difference(expected, case.actual))
        if tensor.origins:  # a fault in the dump code spoils the inputs' files, but not what the layer read
            direct = self._case(tensor, side, values)
            if diagnosis := next(filter(None, (test(direct) for test in DUMP_TESTS)), None):
                return replace(tensor, status=Status.ORIGIN, diagnosis=diagnosis)
        return self._origin(tensor, side, case)

    def _replays(self, tensor: TensorComparison) -> list[np.ndarray | None]:
        if not (tensor.inputs and self.network and tensor.id in self.network.graph.producers and self._replay):
            return [None, None]
        if isinstance(self.network.graph.producers[tensor.id].op, Unsupported):
            return [None, None]
        replays = [self._replay.output(side, tensor.id) for side in (0, 1)]
        if all(replay is not None and replay.shape == tensor.shape for replay in replays):
            self.replayed[tensor.id] = self.network.graph.producers[tensor.id].op
            return replays
        return [None, None]

    def _case(self, tensor: TensorComparison, side: int, values: tuple[np.ndarray, np.ndarray]) -> Case:
        zero_point = self._pairing.notes[tensor.id].zero_point or 0
        return Case(
            values[1 - side], values[side], LETTERS[side], self._pairing.family, self._is_input(tensor), zero_point
        )

    def _is_input(self, tensor: TensorComparison) -> bool:
        return not tensor.inputs if self._pairing.has_graph else tensor.id == 0

    def _origin(self, tensor: TensorComparison, side: int, case: Case) -> TensorComparison:
        unseen = self._unseen_before(tensor)
        frame_unseen = any(map(self._is_input, unseen)) or (tensor.id == 1 and not tensor.inputs)
        diagnosis = diagnose(case, replace(self._context(tensor, side, case), frame_unseen=frame_unseen))
        findings, stored = [diagnosis.finding], self._pairing.notes[tensor.id].inverse_scale
        scales = [dumps[tensor.id].note.inverse_scale or stored for dumps in self._pairing.dumps]
        if scales[0] and scales[1] and abs(scales[1] / scales[0] - 1) > 1e-6:
            findings.append(f"A states {scales[0]:.6g} levels per unit, and B {scales[1]:.6g}.")
        if unseen:
            ids = ", ".join(str(other.id) for other in unseen)
            findings.append(f"The error may start earlier, in a tensor that was not compared: {ids}.")
        if self.network and tensor.id in self.network.graph.producers:
            layer = self.network.graph.producers[tensor.id]
            if self.network.formulas[self.network.graph.layers.index(layer)].evidence is Evidence.GUESS:
                findings.append("The emulator's rule for this layer is only a guess, so the device may be right.")
        return replace(tensor, status=Status.ORIGIN, diagnosis=replace(diagnosis, finding=" ".join(findings)))

    def _unseen_before(self, tensor: TensorComparison) -> list[TensorComparison]:
        """The tensors between this one and the nearest that were compared."""
        unseen: dict[int, TensorComparison] = {}
        waiting = list(tensor.inputs)
        while waiting:
            other = self.tensors[waiting.pop()]
            if other.status is Status.MISSING and other.id not in unseen:
                unseen[other.id] = other
                waiting += other.inputs
        return [unseen[data_id] for data_id in sorted(unseen)]

    def _context(self, tensor: TensorComparison, side: int, case: Case) -> Context:
        network = self.network
        if not (network and tensor.inputs and network.graph.shapes.get(tensor.id) == tensor.shape):
            return Context()
        layer = network.graph.producers[tensor.id]
        settings = network.target.describe(layer, network.records[network.graph.layers.index(layer)], None)
        context = Context(
            layer,
            settings.get("kernel") == "dense",
            self._dumped(side, layer.inputs[0]),
            network.formats[layer.inputs[0]].zero_point,
        )
        if tensor.id in self.replayed and self._replay:
            return replace(context, explain=partial(self._replay.explain, side, tensor.id, case.actual))
        return context
