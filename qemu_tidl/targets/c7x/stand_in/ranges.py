"""Where each layer's range comes from: a Clip, the prototxt, or the slices that read it."""

from collections.abc import Iterator

import numpy as np

from qemu_tidl.errors import TidlError
from qemu_tidl.graph import ops
from qemu_tidl.targets.c7x import prototxt
from qemu_tidl.targets.c7x.record import Range, f32
from qemu_tidl.targets.c7x.stand_in.draft import Data, Draft, Item, ToFloat

# Calibration is skipped although these have no Clip.
_EXEMPT = (
    Data
    | ToFloat
    | ops.Input
    | ops.Copy
    | ops.Constant
    | ops.Pad
    | ops.Scale
    | ops.Reshape
    | ops.Part
    | ops.Transpose
    | ops.Pointwise
)
_SEEN_THROUGH = ops.Reshape | ops.Transpose | ops.Crop | ops.Copy
_MOST_NAMED = 5


def from_prototxt(draft: Draft, content: bytes) -> None:
    """Entries match by name and type, and the first of two wins."""
    message = prototxt.parse(content)
    if message.num_layers != len(message.layers):
        raise TidlError(
            f"its num_layers is {message.num_layers} and it has {len(message.layers)} entries, which aborts the "
            "compiler. Correct num_layers"
        )
    entries = {(entry.layer_name, entry.layer_type): entry for entry in reversed(message.layers)}
    if missing := [item for item in draft.in_running_order() if (item.name, item.type) not in entries]:
        shown = ", ".join(f"'{item.name}' of type {item.type}" for item in missing[:_MOST_NAMED])
        more = f" and {len(missing) - _MOST_NAMED} more" * (len(missing) > _MOST_NAMED)
        outcome = "abort" if draft.target.bits == 8 else "ignore the file and calibrate"
        raise missing[0].refusal(
            f"the compiler would {outcome}, since there is no entry for {shown}{more}", "Add each one"
        )
    matched = {item: entries[item.name, item.type] for item in draft}
    for item, entry in matched.items():
        if not entry.outputs:
            raise item.refusal(f"the entry '{item.name}' has no outputs, which aborts the compiler", "State its range")
        clips = item.range is not None and item.range.clips
        if not isinstance(item.op, ops.Constant) and (not clips or draft.settings.options.prequantized):
            item.range = Range(f32(entry.outputs[0].min), f32(entry.outputs[0].max), clips)
        if item.weight is not None and (biases := [value for tensor in entry.bias for value in tensor.value]):
            if len(biases) != len(item.weight) or not np.isfinite(biases).all():
                raise item.refusal(f"the entry '{item.name}' needs {len(item.weight)} finite biases", "Leave them out")
            item.bias = np.array(biases, f32)
    wide = {item for item, entry in matched.items() if entry.outputs[0].element_type in ("int16", "uint16")}
    if wide:  # the file then replaces the options' lists
        for item in matched:
            item.is_wide, item.has_wide_weights = item in wide, False


def complete(draft: Draft) -> None:
    """Refuses a network whose integers would depend on the calibration frames."""
    for item in draft:
        if _needs_range(draft, item) and not item.range:
            if not draft.settings.prototxt and _calibrates(draft):
                problem = "nothing states its range, so the compiler would take that from the calibration frames"
            else:
                problem = "nothing states its range, and the compiler skips calibration, so it would compute nonsense"
            raise item.refusal(
                problem, "Name a prototxt with every layer's range in advanced_options:quant_params_proto_path"
            )
        if _needs_range(draft, item) and item.range and not -np.inf < item.range.low <= item.range.high < np.inf:
            raise item.refusal(f"its range is {item.range.low:g} to {item.range.high:g}", "State a finite min <= max")
    if not draft.settings.prototxt and _calibrates(draft) and draft.settings.calibrates_biases:
        raise TidlError(
            "the compiler would calibrate, and move the biases to suit its frames. Set accuracy_level and "
            "advanced_options:bias_calibration to 0"
        )
    for item in draft.of(ops.Weighted) if draft.settings.clips_weights else ():
        if np.abs(item.weight).max() > max((1 << draft.target.bits - 4) - 1, 16 * np.median(np.abs(item.weight))):
            raise item.refusal("the compiler may clip its largest weights", "Set accuracy_level to 0")
    for item in draft:
        _take_from_slices(item)


def _needs_range(draft: Draft, item: Item) -> bool:
    passes = item.arrives is not None and draft.target.scale_type == 4 and draft.target.bits == 8
    if isinstance(item.op, ops.Part):
        return _is_only_sliced(_producer(item))
    if isinstance(item.op, ops.AxisSoftmax) and item.op.lanes:
        return False
    return item.op.has_range and not passes


def _calibrates(draft: Draft) -> bool:
    return not (draft.settings.options.prequantized and all(x.range or isinstance(x.op, _EXEMPT) for x in draft))


def _take_from_slices(item: Item) -> None:
    """A layer that only slices read gets the union of their ranges."""
    if not (item.op.has_range and item.range and _is_only_sliced(item)) or isinstance(item.op, ops.Constant):
        return
    stated = [reader.range for reader in _final_readers(item) if reader.range]
    low, high = min(x.low for x in stated), max(np.finfo(f32).tiny, *(x.high for x in stated))
    if item.range.clips:
        item.range = Range(*(min(max(end, low), high) for end in item.range[:2]))  # type: ignore[arg-type]
    else:
        item.range = Range(low, high, clips=not item.has_activation)


def _is_only_sliced(item: Item) -> bool:
    return item.op.has_range and bool(item.readers) and all(isinstance(x.op, ops.Part) for x in _final_readers(item))


def _producer(item: Item) -> Item:
    while isinstance((item := item.source).op, _SEEN_THROUGH):
        pass
    return item


def _final_readers(item: Item) -> Iterator[Item]:
    pending = list(item.readers)
    while pending:
        if isinstance((reader := pending.pop()).op, _SEEN_THROUGH):
            pending += reader.readers
        else:
            yield reader
