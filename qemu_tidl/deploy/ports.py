"""The names of an export's inputs and outputs."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.utils._pytree import tree_flatten_with_path

from qemu_tidl.errors import TidlError
from qemu_tidl.nn.recording import Recording, unwrapped


def port_names(
    model: nn.Module, recording: Recording, inputs: Sequence[str] | None, outputs: Sequence[str] | None
) -> dict[int, str]:
    """By data id: those that the caller gives, or an ONNX file's, or the keys of a dict that the model returns."""
    graph, model = recording.graph, unwrapped(model)
    paths = [path for path, _ in tree_flatten_with_path(recording.result)[0]]
    own_inputs, own_outputs = getattr(model, "input_names", []), getattr(model, "output_names", [])
    own_outputs = own_outputs if len(own_outputs) == len(paths) else [*map(_key_name, paths)]
    names = {data_id: own_outputs[index] for index, data_id in reversed(recording.returned.items())}
    names |= {data_id: own_inputs[index] for index, data_id in recording.entered.items() if index < len(own_inputs)}
    for argument, given, ids in (("input_names", inputs, graph.inputs), ("output_names", outputs, graph.outputs)):
        if given is not None:
            given = [given] if isinstance(given, str) else list(given)
            if len(given) != len(ids) or not all(isinstance(name, str) and name for name in given):
                raise TidlError(f"{argument} is {given!r}, and the device's part has {len(ids)}. Give a name for each.")
            names |= zip(ids, given, strict=True)
    names = {data_id: name for data_id, name in names.items() if name}
    if len(set(names.values())) < len(names):
        raise TidlError(f"The inputs and outputs are named {list(names.values())}. Give each a name of its own.")
    return names


def _key_name(path: Sequence[Any]) -> str:
    """Such as `boxes.0` for a list in a dict. Positions alone are no name."""
    keys = [getattr(step, "key", getattr(step, "name", getattr(step, "idx", ""))) for step in path]
    return ".".join(map(str, keys)) if any(isinstance(key, str) for key in keys) else ""
