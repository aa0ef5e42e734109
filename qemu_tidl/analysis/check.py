"""Every limit that a model breaks, and every hazard in its integers. Checking TI's files imports no torch."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qemu_tidl.errors import TidlError
from qemu_tidl.files import PathLike
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph
from qemu_tidl.graph.share import HostShare
from qemu_tidl.targets.base import Evidence, Finding, Network, Target
from qemu_tidl.targets.folder import MANIFEST, read_network

if TYPE_CHECKING:
    from qemu_tidl.analysis.models import Subject

_HAZARDS = "Hazards in the integers, such as a vanishing bias or a starved concat input, were not checked"


@dataclass(frozen=True)
class Check:
    target: str
    findings: tuple[Finding, ...]
    """Errors first, each kind in running order."""
    unchecked: tuple[str, ...]
    """Sentences on what could not be checked, and why."""
    guesses: tuple[str, ...]
    """The layers whose rule on the device is only a guess."""
    graph: Graph = field(repr=False)
    host: HostShare = field(default_factory=HostShare)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "warning"]

    @property
    def ok(self) -> bool:
        """Whether the device can run it. Warnings do not count."""
        return not self.errors

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "target": self.target,
            "layers": len(self.graph.layers),
            "host": asdict(self.host),
            "findings": [asdict(finding) for finding in self.findings],
            "unchecked": list(self.unchecked),
            "guesses": list(self.guesses),
        }


def check(
    model: Any,
    example: Any = None,
    *,
    params: PathLike | None = None,
    batches: Iterable[Any] | None = None,
    target: Target | None = None,
    host: Sequence[str] = (),
    cut_after: Sequence[str] = (),
) -> Check:
    """List everything that the device cannot run, or runs at a cost in accuracy. The model is left as it is.

    Args:
        model: a torch model (float, prepared or built from `qt.nn`), a `Program`, or the path of an ONNX file,
            a net file or an export folder.
        example: for a torch model, a batch that it accepts, or a tuple of one per input.
        params: a net file's parameter file, which may also take the place of `example`.
        batches: sample data. With it a copy of an uncalibrated model is calibrated, so that hazards show too.
        target, host, cut_after: as for `qt.prepare`.
    """
    is_stored = isinstance(model, str | os.PathLike) and Path(model).suffix.lower() != ".onnx"
    if is_stored or isinstance(getattr(model, "network", None), Network):
        if is_stored and isinstance(example, str | os.PathLike):
            params = example
        is_for_compiler = is_stored and not Path(model, MANIFEST).exists()
        soc = getattr(target, "soc", None) if is_for_compiler and not params else None
        network = read_network(model, params, soc=soc) if is_stored else model.network
        if host or cut_after or batches is not None or (target and target.name != network.target.name):
            raise TidlError(
                f"This network is already built for {network.target.name}, so another target, cuts and sample data "
                "do not apply. Leave them out, or check the float model."
            )
        lacks_values = is_stored and params is None and not (Path(model).is_dir() or network.is_compiled)
        unchecked = ["Without the parameter file, biases are estimated and dead weights are not seen."] * lacks_values
        return _of_network(network.target.name, network, [], unchecked)  # files do not say which quantizer made them
    if params is not None:
        raise TidlError(f"{params}: a parameter file only goes with a net file. Leave it out.")
    from qemu_tidl.analysis.models import subject_of
    from qemu_tidl.nn.base import Refusal

    try:
        subject = subject_of(model, example, batches, target, host, cut_after)
    except Refusal as refusal:
        finding = Finding("error", refusal.name, "unsupported", refusal.problem, refusal.fix)
        note = "The model's layers cannot be listed until this is mended, so nothing else was checked."
        return Check(repr(target) if target else "any target", (finding,), (note,), (), Graph((), ()))
    result, provenance = _of_model(subject, has_samples=batches is not None), subject.in_float.provenance
    return replace(result, findings=tuple(provenance.located(result.findings)), host=provenance.host)


def _of_model(subject: "Subject", has_samples: bool) -> Check:
    target, graph = subject.in_float.target, subject.in_float.graph
    limits = _result(repr(target), graph, subject.in_float.violations(), [f"{_HAZARDS}: fix the errors first."])
    if not limits.ok:
        return limits
    has_ranges = subject.is_calibrated or has_samples
    if not subject.is_calibrated:
        # Only a model with ranges shows the layers that convert a join's inputs, which count toward the limits.
        subject, _ = (subject if has_samples else subject.with_noise()).calibrated(methods=(), progress=False)
    exact = subject.in_float.exact()
    if not has_ranges:
        network = exact.network
        structural = [finding for finding in target.hazards(network) if finding.code == "requantization"]
        note = f"{_HAZARDS}: they need ranges. Calibrate the model, or give sample data (batches=, or --data)."
        return _result(
            repr(target), network.graph, target.violations(network.graph) + structural, [note], _guesses(network)
        )
    # The files of a layer that calibration never saw active look like any other's.
    problem, fix = (
        "it gave only zeros in calibration",
        "Calibrate on real frames; if it stays dead, retrain or remove it",
    )
    silent = [
        Finding("warning", node.layer.name, "dead-layer", problem, fix)
        for node in exact.nodes
        if isinstance(node.layer.op, ops.Weighted) and node.state.range is not None and not node.state.range.any()
    ]
    return _of_network(repr(target), exact.network, silent, [])


def _of_network(label: str, network: Network, extra: Sequence[Finding], unchecked: Sequence[str]) -> Check:
    target, graph = network.target, network.graph
    findings = ([] if network.is_compiled else target.violations(graph)) + target.hazards(network)
    known = {(finding.layer, finding.code) for finding in findings}
    findings += [finding for finding in extra if (finding.layer, finding.code) not in known]
    try:
        guesses = _guesses(network)
    except TidlError:  # the findings say why it has no scales
        return _result(label, graph, findings, [f"{_HAZARDS}: the network has no scales."])
    return _result(label, graph, findings, unchecked, guesses)


def _guesses(network: Network) -> list[str]:
    return [layer.name for layer, formula in network if formula.evidence is Evidence.GUESS]


def _result(
    target: str, graph: Graph, findings: Iterable[Finding], unchecked: Sequence[str], guesses: Sequence[str] = ()
) -> Check:
    position = {layer.name: index for index, layer in enumerate(graph.layers)}
    ordered = sorted(findings, key=lambda finding: (finding.severity != "error", position.get(finding.layer, -1)))
    return Check(target, tuple(ordered), tuple(unchecked), tuple(guesses), graph)
