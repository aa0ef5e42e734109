"""Where a network's stored integers lose accuracy, or leave the ground that TI's own files cover."""

from collections.abc import Iterator

import numpy as np

from qemu_tidl.errors import TidlError
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Layer
from qemu_tidl.targets.base import Finding, Formula, Network
from qemu_tidl.targets.eve import settings
from qemu_tidl.targets.eve.arithmetic import (
    SHIFT,
    Accumulation,
    accumulation,
    average_error,
    bias_factor,
    q_of,
    top_of,
)
from qemu_tidl.targets.eve.limits import Breach, located
from qemu_tidl.targets.eve.record import (
    HIGHEST_KNOWN_BIAS_FACTOR,
    LOWEST_KNOWN_Q,
    MAX_ELTWISE_GAIN,
    MAX_MULTIPLIER,
    MAX_Q,
    EveRecord,
)

_GAIN_TOLERANCE = 0.01
_BIAS_TOLERANCE = 1.0
"""In output levels."""
_FEW_LEVELS = 16
_ZERO_BIAS_Q = 2**31 - 256
"""The biasQ that TI's tool stores for a bias of zeros."""

_TUNED = "Export it with qt.prepare and qt.export, whose default quantizer avoids this"


def hazards(network: Network) -> list[Finding]:
    findings = settings.findings(network)
    try:
        survey = _Tally(network)
    except TidlError as error:
        problem, _, fix = str(error).rpartition(". ")
        return [*findings, Finding("error", "network", "scales", problem, fix)]
    for layer in network.graph.layers:
        findings += located(layer.name, survey.breaches(layer))
    return findings


def _reach(record: EveRecord) -> int:
    return max(map(abs, record.range))


class _Tally:
    def __init__(self, network: Network) -> None:
        self.network, self.graph, self.formats = network, network.graph, network.formats
        self.formulas: dict[Layer, Formula] = dict(network)
        self.records: dict[Layer, EveRecord] = dict(zip(self.graph.layers, network.records, strict=True))
        # No file says which quantizer made it, but only the tuned one makes every range a multiple of the top level.
        weighted = [record for record in network.records if record.weight]
        self.is_tuned = all(_reach(record) % top_of(record.signed) == 0 for record in weighted)
        # The tensors in which a wrong gain does no harm: every reader ignores it, or was scaled to undo it.
        self.absorbed: set[int] = set()
        for data_id in reversed(self.graph.shapes):
            if data_id not in self.graph.outputs and all(map(self._absorbs_gain, self.graph.consumers[data_id])):
                self.absorbed.add(data_id)

    def breaches(self, layer: Layer) -> Iterator[Breach]:
        record = self.records[layer]
        if isinstance(layer.op, ops.Input):
            yield from _beyond({"Q": (record.input_q, LOWEST_KNOWN_Q, MAX_Q)})
        if not layer.op.accumulates:
            return
        if self._is_dead(layer):
            problem = "it is dead: its range or its weights are all zero"
            yield "warning", "dead-layer", problem, "Calibrate on real frames; if it stays dead, retrain or remove it"
            return
        operands = self.network.operands(layer, self.formats)
        sums = accumulation(layer.op, operands, record.weight.q if record.weight else 0)
        yield from self._bias(layer, sums)
        if layer.outputs[0] not in self.absorbed:
            yield from self._gain_errors(layer, sums)
        yield from self._extremes(layer, sums)
        yield from self._starved_inputs(layer)
        yield from self._requantization(layer)

    def _is_dead(self, layer: Layer) -> bool:
        weight = self.formulas[layer].weight
        return _reach(self.records[layer]) == 0 or (weight is not None and not weight.any())

    def _bias(self, layer: Layer, sums: Accumulation) -> Iterator[Breach]:
        bias = self.records[layer].bias
        if bias is None:
            return
        # Without the parameter file: TI's tool stretches the largest bias to full scale.
        peak = 32767 * (bias.q < _ZERO_BIAS_Q) if bias.values is None else float(np.abs(bias.values).max())
        factor = bias_factor(sums.q, bias.q)
        share = 1 - factor * bias.q / sums.q
        lost = share * peak * sums.q / (256 * bias.q) * self.formulas[layer].gain
        if factor == 0 and lost:
            problem = f"its bias vanishes: the device multiplies it by k = 0, and loses up to {lost:.2g} output levels"
            yield "warning", "bias-vanishes", problem, _TUNED
        elif lost >= _BIAS_TOLERANCE and not self.is_tuned:
            problem = f"its bias factor is floored to k = {factor}, which loses {share:.1%}: {lost:.1f} output levels"
            yield "warning", "coarse-bias", problem, _TUNED

    def _absorbs_gain(self, reader: Layer) -> bool:
        match reader.op:
            case ops.Weighted():
                return self.is_tuned
            case ops.ArgMax():
                return True
            case ops.Pool() | ops.GlobalPool() | ops.Slice() | ops.Flatten() | ops.Eltwise(kind="product"):
                return self.absorbed.issuperset(reader.outputs)
        return False

    def _gain_errors(self, layer: Layer, sums: Accumulation) -> Iterator[Breach]:
        """The three roundings that leave the data off the scale that Q declares."""
        op, formula, record = layer.op, self.formulas[layer], self.records[layer]
        top = top_of(record.signed)
        reach = top * max(sums.gains) if isinstance(op, ops.Concat) else _reach(record)
        ideal, q = top / reach, q_of(formula.output)
        error = formula.gain / ideal - 1
        if abs(error) > _GAIN_TOLERANCE:
            problem = f"its multiplier {ideal * 2**SHIFT:.2f} is rounded to {formula.multiplier}, so {_off(error)}"
            yield "warning", "coarse-multiplier", problem, f"Use fewer weight bits. Or: {_lower(_TUNED)}"
        error = sums.q * ideal / 256 / q - 1
        if abs(error) > _GAIN_TOLERANCE:
            problem = f"its scale Q is only {q} and a whole number, so {_off(error)}"
            yield "warning", "small-q", problem, "Scale the input down, such as pixels to 0..1, so that Q grows"
        if isinstance(op, ops.Pooling):
            (shape,) = self.graph.input_shapes(layer)
            count, error = ops.averaged_count(op, shape), average_error(op, shape)
            if abs(error) > _GAIN_TOLERANCE:
                problem = f"it averages {count} values with the floored gain 4096 // {count}, so {_off(error)}"
                fix = f"Average a power of two of values. Or: {_lower(_TUNED)}"
                yield "warning", "pool-floor", problem, fix

    def _extremes(self, layer: Layer, sums: Accumulation) -> Iterator[Breach]:
        formula, bias = self.formulas[layer], self.records[layer].bias
        values = {"multiplier": (formula.multiplier, 1, MAX_MULTIPLIER)}
        if not isinstance(layer.op, ops.Concat):  # whose Q is that of an input
            values["Q"] = (q_of(formula.output), LOWEST_KNOWN_Q, MAX_Q)
        if bias and (bias.values is None or bias.values.any()):
            values["bias factor k"] = (bias_factor(sums.q, bias.q), 0, HIGHEST_KNOWN_BIAS_FACTOR)
        if isinstance(layer.op, ops.Eltwise):
            values["input gain"] = (max(sums.gains), 1, MAX_ELTWISE_GAIN)
        return _beyond(values)

    def _starved_inputs(self, layer: Layer) -> Iterator[Breach]:
        if not isinstance(layer.op, ops.Concat | ops.Eltwise) or layer.op == ops.Eltwise("product"):
            return
        formula = self.formulas[layer]
        for data_id, gain in zip(layer.inputs, formula.gains, strict=True):
            source = self._before_copy(data_id)
            shrink = self.formats[source].true_scale / self.formats[data_id].true_scale
            levels = top_of(self.formats[source].signed) * min(shrink, 1.0) * gain * formula.gain
            if levels < _FEW_LEVELS and not self._is_dead(self.graph.producers[source]):
                problem = (
                    f"its input '{self.graph.tensor_name(source)}' keeps only {levels:.1f} of "
                    f"{formula.output.high} levels, since it shares one scale with much larger values"
                )
                fix = "Bring the inputs to similar ranges, or make them separate outputs and join them on the host"
                yield "warning", "few-levels", problem, fix

    def _before_copy(self, data_id: int) -> int:
        """The tensor that a scale layer only converted to another range or sign, as a join may need."""
        layer = self.graph.producers[data_id]
        formula, record = self.formulas[layer], self.records[layer]
        if not isinstance(layer.op, ops.Scale) or formula.weight is None or formula.slope is not None:
            return data_id
        assert record.weight
        is_one = np.allclose(formula.weight * 256 / record.weight.q, self.formats[layer.inputs[0]].drift, rtol=0.1)
        rectifies = layer.activation.rectifies and self.formats[layer.inputs[0]].signed
        return layer.inputs[0] if is_one and not rectifies and not np.any(formula.bias) else data_id

    def _requantization(self, layer: Layer) -> Iterator[Breach]:
        if not isinstance(layer.op, ops.Scale) or not self.graph.sole_reader(layer.inputs[0]):
            return
        before, reader = self.graph.producers[layer.inputs[0]], self.graph.sole_reader(layer.outputs[0])
        hosts = ops.Scale if layer.activation is Activation.PRELU else ops.Conv | ops.Dense | ops.Scale
        if not isinstance(before.op, hosts) or before.activation is not Activation.NONE or before.pool:
            return
        if reader and isinstance(reader.op, ops.Eltwise) and self._before_copy(layer.outputs[0]) == layer.inputs[0]:
            return  # it keeps the sum's gains in bounds
        if self._only_copies(before):
            return
        problem = f"it rounds the output of '{before.name}' to 8 bits a second time"
        fix = "Merge the two: qt.prepare does, and qt.nn has merged layers such as ConvBnReLU2d"
        yield "warning", "requantization", problem, fix

    def _only_copies(self, layer: Layer) -> bool:
        """Whether it is one of the layers that stand in for a crop or follow a product, and can take nothing in."""
        formula, op = self.formulas[layer], layer.op
        is_channelwise = isinstance(op, ops.Scale) or (isinstance(op, ops.Conv) and op.depthwise)
        if not is_channelwise or formula.weight is None or np.any(formula.bias):
            return False
        return len(np.unique(formula.weight[formula.weight != 0])) == 1


def _beyond(values: dict[str, tuple[int, int, int]]) -> Iterator[Breach]:
    for name, (value, low, high) in values.items():
        if not low <= value <= high:
            problem = f"its {name} is {value}, and TI's files only show {low} to {high}"
            fix = "Scale the input so that activations stay near 1, or confirm this layer on a board"
            yield "warning", "beyond-known", problem, fix


def _off(error: float) -> str:
    return f"its values are {abs(error):.1%} too {'large' if error > 0 else 'small'}"


def _lower(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]
