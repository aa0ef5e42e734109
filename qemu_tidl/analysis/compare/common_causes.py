"""Single causes that make many layers miss their replay at once."""

from dataclasses import replace

from qemu_tidl.analysis.compare.diagnosis import PARAMETERS_ADVICE
from qemu_tidl.analysis.compare.results import Cause, Diagnosis, Status, TensorComparison
from qemu_tidl.graph import ops

Tensors = dict[int, TensorComparison]

FOLLOWS_SCALE = "its scale has moved too"

_LIKE_A_SCALE = {Cause.GAIN, Cause.ROUNDING, Cause.SATURATION}
_LIKE_PARAMETERS = {Cause.PARAMETERS, Cause.UNKNOWN, Cause.FRAME}


def _causes(tensors: Tensors) -> dict[int, Cause]:
    return {data_id: tensor.diagnosis.cause for data_id, tensor in tensors.items() if tensor.diagnosis}


def with_moved_scales(tensors: Tensors, replayed: dict[int, ops.Op]) -> Tensors:
    """A tensor's scale enters the biases and gains of all layers behind it, so those inherit its error.

    If they mostly replay exactly, only the values have changed, and one that does not is a fault of its own.
    """
    causes, excused = _causes(tensors), set()
    vague = {i for i in replayed if causes.get(i) in _LIKE_A_SCALE | _LIKE_PARAMETERS | {Cause.CHANNEL}}
    for origin in (data_id for data_id, cause in causes.items() if cause is Cause.GAIN):
        behind = {i for i in replayed if origin in tensors[i].origins}
        missed, accumulating = behind & vague, sum(replayed[i].accumulates for i in behind)
        if len(missed) > 1:
            excused |= missed if 3 * len(missed) >= accumulating else set()
        elif 2 * len(missed) >= accumulating:
            excused |= {i for i in missed if causes[i] is not Cause.UNKNOWN}
    result = {}
    for data_id, tensor in tensors.items():
        if data_id in excused:
            tensor = replace(tensor, status=Status.INHERITED, diagnosis=None, own_difference=None, note=FOLLOWS_SCALE)
        result[data_id] = replace(tensor, origins=tuple(i for i in tensor.origins if i not in excused))
    return result


def with_other_parameter_file(tensors: Tensors, replayed: dict[int, ops.Op]) -> Tensors:
    """Faults in most layers that have parameters, and in no others, point to the parameter file."""
    causes = _causes(tensors)
    weighted = {data_id for data_id, op in replayed.items() if isinstance(op, ops.Weighted)}
    is_widespread = causes.keys() == weighted or len(causes) > max(2, len(weighted) / 2)
    pointing = sum(cause in _LIKE_PARAMETERS for cause in causes.values())
    if not (causes.keys() <= weighted and is_widespread and pointing >= max(2, len(causes) / 2)):
        return tensors
    finding = f"{len(causes)} of the {len(weighted)} replayed layers with parameters are wrong, and no other layer is."
    diagnosis = Diagnosis(Cause.PARAMETERS, finding, PARAMETERS_ADVICE)
    return tensors | {data_id: replace(tensors[data_id], diagnosis=diagnosis) for data_id in causes}
