"""One probe for each rule that is unproven, or proven only for the library from before February 2019.

Each comes with the rules that a device might follow instead.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qemu_tidl.eve_tools.probes.bench import CHANNELS, PROBED, SIDE, Bench, Probe, Rival, Site
from qemu_tidl.fixed.rounding import divide_rounded, round_shift
from qemu_tidl.graph import ops
from qemu_tidl.graph.window import Window
from qemu_tidl.targets.base import History
from qemu_tidl.targets.eve.arithmetic import SHIFT, q_of

Rivals = dict[str, tuple[str, Rival]]

_CONV = ops.Conv(CHANNELS, CHANNELS, Window((3, 3), padding=(1, 1)))
_TRUNCATED: Rivals = {
    "truncated": (
        "the output is floored, not rounded",
        lambda site: site.with_values(site.sums() * site.formula.multiplier >> SHIFT),
    )
}


def _probe(bench: Bench, rule: str, rivals: Rivals, frame: np.ndarray | None = None) -> Probe:
    frame = bench.noise() if frame is None else frame
    return Probe(rule, bench.calibrated(frame), [frame], rivals)


def _qs(site: Site) -> list[int]:
    return [q_of(operand.format) for operand in site.operands]


def _with_accumulator_q(site: Site, q: int) -> Site:
    return site.with_q(divide_rounded(q, divide_rounded(256 * site.record.range[1], site.formula.output.high)))


def _joined(kind: ops.Op) -> Bench:
    """Two branches whose scales differ by a ratio that no gain hits exactly."""
    bench = Bench()
    wide = bench.add("wide", _CONV, 0, weights=(-20, 50), relu=True)
    narrow = bench.add("narrow", _CONV, 0, weights=(-17, 29), relu=True)
    bench.witness(bench.add(PROBED, kind, wide, narrow, relu=True))
    return bench


def average_pool() -> Probe:
    bench, window = Bench(), Window((5, 5), (2, 2), (2, 2))
    bench.witness(bench.add(PROBED, ops.Pool("average", window), 0))
    inside = np.minimum(np.arange(0, SIDE, 2) + 3, SIDE) - np.maximum(np.arange(0, SIDE, 2) - 2, 0)

    def plain_mean(site: Site) -> Site:
        return site.with_values(divide_rounded(site.with_formula(gains=(1,)).sums(), 25)).with_q(_qs(site)[0])

    rivals: Rivals = {
        "rounded-gain": ("the gain is round(4096 / N)", lambda site: site.with_formula(gains=(164,))),
        "no-padding": (
            "N counts only the pixels inside the map",
            lambda site: site.with_formula(gains=(4096 // np.outer(inside, inside),)),
        ),
        "plain-mean": ("the output is the rounded mean, and keeps its input's Q", plain_mean),
    }
    rule = "A windowed average is sum * (4096 // N), padding included, followed by the output stage."
    return _probe(bench, rule, rivals | _TRUNCATED)


def eltwise_sum() -> Probe:
    def rounded_apart(site: Site) -> Site:
        pairs = zip(site.inputs, site.formula.gains, strict=True)
        parts = [round_shift(x.astype(np.int64) * gain * site.formula.multiplier, SHIFT) for x, gain in pairs]
        return site.with_values(np.sum(parts, axis=0))

    rivals: Rivals = {
        "rounded-gains": (
            "the gains are rounded, not floored",
            lambda site: site.with_formula(gains=tuple(divide_rounded(256 * max(_qs(site)), q) for q in _qs(site))),
        ),
        "rounded-apart": ("each input is rounded to the output's scale before the sum", rounded_apart),
        "smaller-q": ("the scale is Qmin * 65536", lambda site: _with_accumulator_q(site, min(_qs(site)) << 16)),
    }
    rule = "An EltWise sum has the gains 256 * Qmax // Q, and the accumulator scale Qmax * 65536."
    return _probe(_joined(ops.Eltwise("sum")), rule, rivals | _TRUNCATED)


def eltwise_max() -> Probe:
    rivals: Rivals = {
        "no-gains": ("the integers are compared as they are", lambda site: site.with_values(np.maximum(*site.inputs)))
    }
    return _probe(_joined(ops.Eltwise("max")), "An EltWise max has the gains of a sum.", rivals | _TRUNCATED)


def eltwise_product() -> Probe:
    rivals: Rivals = {
        "true-scale": ("the scale is Q1 * Q2", lambda site: _with_accumulator_q(site, _qs(site)[0] * _qs(site)[1])),
        "larger-q": ("the scale is Qmax * 65536", lambda site: _with_accumulator_q(site, max(_qs(site)) << 16)),
    }
    rule = "An EltWise product has the accumulator scale (Q1 + Q2) * 65536."
    return _probe(_joined(ops.Eltwise("product")), rule, rivals | _TRUNCATED)


def deconv() -> Probe:
    bench = Bench()
    bench.witness(bench.add(PROBED, ops.Deconv(CHANNELS, CHANNELS, Window((4, 4), (2, 2), (1, 1)), CHANNELS), 0))

    def toward_zero(site: Site) -> Site:
        return site.with_values(np.trunc(site.sums() * site.formula.gain))

    rivals: Rivals = {
        "flipped": (
            "the kernel is turned by half a turn",
            lambda site: site.with_formula(weight=site.formula.weight[..., ::-1, ::-1].copy()),
        ),
        "transposed": (
            "the kernel's rows and columns are swapped",
            lambda site: site.with_formula(weight=site.formula.weight.swapaxes(2, 3).copy()),
        ),
        "toward-zero": ("the output is cut toward zero, not rounded", toward_zero),
    }
    return _probe(bench, "A Deconv2D is Caffe's, with the output stage of a convolution.", rivals | _TRUNCATED)


def argmax_ties() -> Probe:
    bench = Bench()
    bench.add(PROBED, ops.ArgMax(), 0)
    rivals: Rivals = {"first": ("the first of equal channels wins", lambda site: site.with_formula(last_wins=False))}
    return _probe(bench, "ArgMax picks the last of equal channels.", rivals, bench.noise(2) * 50)


def crop() -> Probe:
    bench = Bench()
    features = bench.add("features", _CONV, 0, weights=(-20, 50), relu=True)
    size = bench.add("size", ops.Pool("max", Window((2, 2), (2, 2))), features)
    bench.witness(bench.add(PROBED, ops.Crop((3, 5), (SIDE // 2, SIDE // 2)), features, size))
    rivals: Rivals = {
        "q-lost": ("Q is lost, so the next layer's bias vanishes", lambda site: site.with_q(1)),
        "q-256": ("Q becomes 256", lambda site: site.with_q(256)),
    }
    return _probe(bench, "A Crop keeps its input's Q.", rivals)


def flatten() -> Probe:
    bench = Bench()
    bench.add(PROBED, ops.Flatten(), 0)
    rivals: Rivals = {
        "interleaved": (
            "the order is height, width, channel",
            lambda site: site.with_values(site.inputs[0].transpose(1, 2, 0).reshape(1, 1, -1)),
        )
    }
    return _probe(bench, "Flatten keeps the order channel, height, width.", rivals)


def centred_stride() -> Probe:
    bench, window = Bench(), Window((3, 3), (2, 2), (1, 1))
    bench.add(PROBED, replace(_CONV, window=replace(window, centred=True)), 0)
    rivals: Rivals = {
        "top-left": ("the setting is ignored", lambda site: site.with_layer(op=replace(_CONV, window=window)))
    }
    return _probe(bench, "With strideOffsetMethod 1, windows lie where TensorFlow's SAME puts them.", rivals)


def dead_layer() -> Probe:
    bench = Bench()
    bench.add(PROBED, _CONV, 0, relu=True)
    rivals: Rivals = {
        "zeros": ("its multiplier is 0", lambda site: site.with_formula(multiplier=0)),
        "smallest-multiplier": ("its multiplier is 1", lambda site: site.with_formula(multiplier=1)),
    }
    probe = _probe(bench, "A layer whose stored range is 0 to 0 runs as if the range reached 1.", rivals)
    source, probed = probe.network.records
    return replace(probe, network=replace(probe.network, records=(source, replace(probed, range=(0, 0)))))


def _sequence(rule: str, history: History, rivals: Rivals) -> Probe:
    """Calibrated on a bright frame, it sees ten dim ones, three bright ones and a last dim one."""
    bench = Bench()
    bench.witness(bench.add(PROBED, _CONV, 0, weights=(-20, 50), relu=True))
    network = bench.calibrated(bench.noise())
    return Probe(rule, network, [bench.noise(peak) for peak in [100] * 10 + [200] * 3 + [100]], rivals, history)


def range_history() -> Probe:
    rivals: Rivals = {
        "old-weighted": ("the percentages weigh the old range, not the new frame", History(80, 95)),
        "always-first": ("the first percentage never gives way to the second", History(20, 20)),
        "always-second": ("only the second percentage counts", History(5, 5)),
        "frozen": ("the ranges never move", History()),
    }
    rule = "After each frame, range = (new * p + range * (100 - p)) // 100, with p = 20 for ten frames and then 5."
    return _sequence(rule, History(20, 5), rivals)


def range_margin() -> Probe:
    rivals: Rivals = {"ignored": ("the margin does nothing", History(20, 5))}
    rule = "quantMargin widens the range that a frame uses, and not the range that history keeps."
    return _sequence(rule, History(20, 5, 25), rivals)


_MAKERS = (
    *(average_pool, eltwise_sum, eltwise_max, eltwise_product, deconv, argmax_ties),
    *(crop, flatten, centred_stride, range_history, range_margin, dead_layer),
)
PROBES: dict[str, Callable[[], Probe]] = {make.__name__.replace("_", "-"): make for make in _MAKERS}
