"""Whether a layer did its job with other parameters: its output is then still linear in its input."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qemu_tidl.analysis.compare.case import Case, inside
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Layer

_MAX_UNKNOWNS = 1200
_MAX_CHANNELS = 4
_SPARE_VALUES = 6
"""How many more values than unknowns make a fit mean something."""


def follows_per_channel(case: Case) -> bool:
    """Whether each channel is the expected one with a gain and an offset of its own."""
    verdicts = []
    for channel in _busiest(case):
        usable = case.unclipped[channel]
        expected, actual = case.expected[channel][usable], case.actual[channel][usable]
        verdicts.append(_is_linear(expected[:, None], actual, 2 * case.step))
    return _agree(verdicts)


def follows_input(case: Case, layer: Layer, source: np.ndarray, zero_point: int) -> bool:
    """Whether some weights and biases make the layer give the actual values from `source`."""
    op = layer.op
    if layer.pool or not isinstance(op, ops.Filter | ops.Scale) or np.prod(op.weight_shape[1:]) > _MAX_UNKNOWNS:
        return False
    usable = inside(case.actual)
    if layer.activation is Activation.PRELU:
        usable &= case.actual > case.zero_point
    verdicts = []
    for channel in _busiest(case, usable):
        patches = _patches(op, source, zero_point, channel)
        rows, columns = np.nonzero(usable[channel])
        keep = slice(None, None, max(1, len(rows) // (2 * patches[0, 0].size + 64)))
        rows, columns = rows[keep], columns[keep]
        features = patches[rows, columns].reshape(len(rows), patches[0, 0].size)
        verdicts.append(_is_linear(features, case.actual[channel, rows, columns], case.step))
    return _agree(verdicts)


def _busiest(case: Case, usable: np.ndarray | bool = True) -> np.ndarray:
    counts = (case.wrong & usable).sum((1, 2))
    return np.argsort(-counts)[: min(_MAX_CHANNELS, np.count_nonzero(counts))]


def _agree(verdicts: list[bool | None]) -> bool:
    return True in verdicts and False not in verdicts


def _patches(op: ops.Filter | ops.Scale, source: np.ndarray, zero_point: int, channel: int) -> np.ndarray:
    """For each output position, the input values that one output channel is made from."""
    if isinstance(op, ops.Scale):
        return source[channel, :, :, None]
    per_group, window = op.weight_shape[1], op.window
    first = channel // (op.out_channels // op.groups) * per_group
    planes, stride = source[first : first + per_group].astype(np.float32) - zero_point, window.stride
    if isinstance(op, ops.Deconv):  # a convolution of the input with zeros between its values
        size = [(length - 1) * step + 1 for length, step in zip(planes.shape[1:], stride, strict=True)]
        spread = np.zeros((per_group, *size), np.float32)
        spread[:, :: stride[0], :: stride[1]] = planes
        padded = np.pad(spread, [(0, 0), *((extent - 1,) * 2 for extent in window.extent)])
        padded, stride = padded[:, window.padding[0] :, window.padding[1] :], (1, 1)
    else:
        left, right, top, bottom = window.borders(planes.shape[1:])
        padded = np.pad(planes, [(0, 0), (top, bottom), (left, right)])
    views = sliding_window_view(padded, window.extent, (1, 2))
    return views[:, :: stride[0], :: stride[1], :: window.dilation[0], :: window.dilation[1]].transpose(1, 2, 0, 3, 4)


def _is_linear(features: np.ndarray, values: np.ndarray, tolerance: float) -> bool | None:
    """None if there are too few values to tell."""
    if len(values) < features.shape[1] + _SPARE_VALUES or np.ptp(values.astype(np.float64)) < 4 * tolerance:
        return None
    matrix = np.column_stack([features, np.ones(len(values))])
    residual = matrix @ np.linalg.lstsq(matrix, values.astype(np.float64))[0] - values
    # Rounding alone leaves a variance of 1/12.
    return bool(residual @ residual / (len(values) - matrix.shape[1]) <= 0.25 * tolerance**2)
