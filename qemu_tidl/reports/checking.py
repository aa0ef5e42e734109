from collections.abc import Iterable

from qemu_tidl.analysis.check import Check
from qemu_tidl.reports.terminal import say
from qemu_tidl.targets.base import Finding

_WARNINGS_PER_KIND = 3


def show_check(check: Check) -> None:
    """Every error, and the first few warnings of each kind."""
    for (severity, code, fix), findings in grouped(check.findings).items():
        is_error = severity == "error"
        shown = findings if is_error else findings[:_WARNINGS_PER_KIND]
        say(f"{severity}: {code}", "bold red" if is_error else "yellow")
        for finding in shown:
            say(f"  {finding.layer}: {finding.problem}.")
        if len(findings) > len(shown):
            say(f"  ... and {len(findings) - len(shown)} more; --json and --html list them all.", "dim")
        say(f"  Fix: {fix}.\n")
    for note in notes(check):
        say(note, "dim")
    say(f"{verdict(check)} {len(check.graph.layers)} layers, for {check.target}.", "green" if check.ok else "bold red")


def grouped(findings: Iterable[Finding]) -> dict[tuple[str, str, str], list[Finding]]:
    """By severity, code and fix."""
    groups: dict[tuple[str, str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.severity, finding.code, finding.fix), []).append(finding)
    return groups


def verdict(check: Check) -> str:
    counts = f"{counted(len(check.errors), 'error')}, {counted(len(check.warnings), 'warning')}"
    host = f" {check.host}" if check.host.layers else ""
    return f"The device {'can' if check.ok else 'cannot'} run this model: {counts}.{host}"


def notes(check: Check) -> list[str]:
    guessed = [f"The device's rule is only a guess for: {', '.join(check.guesses)}."] if check.guesses else []
    return [*check.unchecked, *guessed]


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
