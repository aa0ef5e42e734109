"""A quantized network, ready to run frames as the device does."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.files import PathLike
from qemu_tidl.fixed.format import Format
from qemu_tidl.fixed.sums import without_autocast
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Layer
from qemu_tidl.runtime.frames import quantized
from qemu_tidl.runtime.integer_layer import CPU, IntegerLayer
from qemu_tidl.runtime.trace import Trace, TracedTensor
from qemu_tidl.targets.base import History, Network, Operand, Record, operands_of
from qemu_tidl.targets.folder import read_network, write_outputs

Frame = Any
"""An integer array of C x H x W; for a network with several inputs, a list of them in order."""

_Ran = tuple[IntegerLayer, Tensor | None]


class Program:
    def __init__(self, network: Network) -> None:
        self.network, self.graph = network, network.graph

    @cached_property
    def _layers(self) -> list[IntegerLayer]:
        network = self.network
        return [IntegerLayer(layer, formula, network.operands(layer, network.formats)) for layer, formula in network]

    def run(self, frame: Frame) -> Trace:
        """Run one frame with the stored ranges, as a device runs its first."""
        with torch.inference_mode():
            entering = self._inputs(frame)
            values = self.graph.walk(
                self._layers, lambda x, inputs: x(inputs) if inputs else [entering[x.layer.outputs[0]]]
            )
            return self._trace(values, self.network.formats, {})

    def quantize(self, real: Any) -> Frame:
        """The frame that the device makes of real values, such as the float model takes."""
        frames = [
            self.network.fit_frame(data_id, quantized(np.asarray(x), self.network.input_formula(data_id)))
            for data_id, x in self._by_input(real).items()
        ]
        return frames if len(frames) > 1 else frames[0]

    def run_layer(self, layer: Layer, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """One layer's outputs on inputs of the caller's choice, such as a device's own dumps."""
        bound = self._layers[self.graph.layers.index(layer)]
        with torch.inference_mode():
            return [_array(output, bound.formula.output) for output in bound([_tensor(x) for x in inputs])]

    def stream(self, history: History | None = None) -> "Stream":
        """Run frames in sequence. `History(20, 5, 0)` is TI's default; without one the ranges stay frozen."""
        return Stream(self, history or History())

    def calibrate(self, frame: Frame) -> "Program":
        """A program whose ranges are those of this frame's accumulators, as TI's import tool stores them."""
        target, records, layers = self.network.target, [], []

        def run_layer(item: tuple[Layer, Record], operands: list[Operand], inputs: list[Tensor]) -> _Ran:
            (layer, record), weights, sums = item, None, None
            with blame(f"layer '{layer.name}'"):
                if layer.op.accumulates:
                    record = target.calibrated(layer, operands, record, None)
                    probe = IntegerLayer(layer, target.formula(layer, operands, record), operands)
                    weights, sums = probe.weights, probe.accumulate(inputs, wide=True)
                    record = target.calibrated(layer, operands, record, probe.extremes(sums))
                layers.append(IntegerLayer(layer, target.formula(layer, operands, record), operands, weights=weights))
            records.append(record)
            return layers[-1], sums

        self._run_with_new_formats(frame, zip(self.graph.layers, self.network.records, strict=True), run_layer)
        program = Program(replace(self.network, records=tuple(records)))
        program._layers = layers  # their weights are prepared already
        return program

    def _run_with_new_formats(
        self, frame: Frame, items: Iterable[Any], bind: Callable[[Any, list[Operand], list[Tensor]], _Ran]
    ) -> tuple[dict[int, Tensor], dict[int, Format]]:
        """`bind` gives each item's layer for inputs of these formats, and its accumulators if it has any."""

        def visit(pair: tuple[Layer, Any], given: list[tuple[Tensor, Format]]) -> list[tuple[Tensor, Format]]:
            (layer, item), inputs = pair, [x for x, _ in given]
            bound, sums = bind(item, operands_of(self.graph, layer, [format for _, format in given]), inputs)
            if sums is not None:
                return [(bound.finish(sums), bound.formula.output)]
            return [(x, bound.formula.output) for x in (bound(inputs) if inputs else [entering[layer.outputs[0]]])]

        with torch.inference_mode(), without_autocast(CPU):
            entering = self._inputs(frame)
            found = self.graph.walk(zip(self.graph.layers, items, strict=True), visit)
        return {i: values for i, (values, _) in found.items()}, {i: format for i, (_, format) in found.items()}

    def save(self, *paths: PathLike) -> None:
        """Write the network's files: for `eve`, the net file and then the parameter file."""
        files = self.network.target.write(self.network)
        if len(paths) != len(files):
            raise TidlError(f"save needs {len(files)} paths, for {' and '.join(files)}; it got {len(paths)}.")
        if len(set(map(os.path.realpath, paths))) < len(paths):
            raise TidlError(f"{paths[0]}: {' and '.join(files)} would be one file. Name two.")
        write_outputs(dict(zip(map(Path, paths), files.values(), strict=True)))

    def _by_input(self, frame: Any) -> dict[int, Any]:
        ids = self.graph.inputs
        frames = list(frame) if len(ids) > 1 and isinstance(frame, list | tuple) else [frame]
        if len(frames) != len(ids):
            raise TidlError(
                f"The network has {len(ids)} inputs and got {len(frames)}. Pass a list with one array each."
            )
        return dict(zip(ids, frames, strict=True))

    def _inputs(self, frame: Frame) -> dict[int, Tensor]:
        given = {data_id: _tensor(self.network.fit_frame(data_id, x)) for data_id, x in self._by_input(frame).items()}
        return given | {data_id: _tensor(values) for data_id, values in self._constants.items()}

    @cached_property
    def _constants(self) -> dict[int, Any]:
        network = self.network
        return {
            layer.outputs[0]: network.target.formula(layer, [], record).table
            for layer, record in zip(self.graph.layers, network.records, strict=True)
            if isinstance(layer.op, ops.Constant)
        }

    def _trace(
        self, values: Mapping[int, Tensor], formats: Mapping[int, Format], saturated: Mapping[int, int]
    ) -> Trace:
        name, evidence = self.graph.tensor_name, self.network.evidence
        formats = {**formats, **{i: replace(formats[i], unit=unit) for i, unit in self.network.units.items()}}
        tensors = {
            i: TracedTensor(name(i), _array(values[i], formats[i]), formats[i], evidence[i], saturated.get(i))
            for i in self.graph.shapes
        }
        return Trace(self.network, tensors)


class Stream:
    """A device between frames: its ranges follow the frames that it has seen."""

    def __init__(self, program: Program, history: History) -> None:
        self.program, self.history = program, history
        self.reset()

    def reset(self) -> None:
        """Go back to the stored ranges, as a device does when it is set up again."""
        self.frames_seen = 0
        self._records = list(self.program.network.records)

    @property
    def network(self) -> Network:
        """With the ranges as they stand now."""
        return replace(self.program.network, records=tuple(self._records))

    def run(self, frame: Frame) -> Trace:
        program, target, moving = self.program, self.program.network.target, self.history != History()
        saturated, records = {}, list(self._records)

        def run_layer(index: int, operands: list[Operand], inputs: list[Tensor]) -> _Ran:
            bound, layer = program._layers[index], program.graph.layers[index]
            if moving:
                bound = IntegerLayer(
                    layer, target.formula(layer, operands, records[index]), operands, weights=bound.weights
                )
            if not layer.op.accumulates:
                return bound, None
            seen = bound.extremes(sums := bound.accumulate(inputs, wide=moving))
            saturated[layer.outputs[0]] = bound.count_saturated(sums, seen)
            if moving:
                records[index] = target.after_frame(layer, records[index], seen, self.history, self.frames_seen)
            return bound, sums

        values, formats = program._run_with_new_formats(frame, range(len(records)), run_layer)
        self._records, self.frames_seen = records, self.frames_seen + 1
        return program._trace(values, formats, dict.fromkeys(values, 0) | saturated)


def load(net: PathLike, params: PathLike | None = None, *, soc: str | None = None) -> Program:
    """Load an export folder, TIDL 1.x's net and parameter files, or TIDL-RT's net file or artifacts folder.

    With `soc`, `net` is a folder with `model.onnx`, `compile_options.json` and any prototxt that those options name.
    The program is then what TI's compiler would make of them for that SoC, under the compiler's own layer names.
    """
    return Program(read_network(net, params, soc=soc, to_run=True))


def _tensor(values: np.ndarray) -> Tensor:
    """A copy, so that no trace shares memory with the caller's array."""
    dtype = np.float32 if values.itemsize > 1 else None
    if len(values) <= 4:  # a picture's few planes interleave three times faster one by one
        pixels = np.stack(list(values), -1, dtype=dtype)
    else:
        pixels = np.array(values.transpose(1, 2, 0), dtype, order="C")
    return torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)


def _array(values: Tensor, format: Format) -> np.ndarray:
    array = values.numpy()[0]
    # Through int32, so that a type of the other sign wraps, as it does in the device's buffer.
    return array if array.dtype == format.dtype else array.astype(np.int32).astype(format.dtype)
