"""Interleaved timing, so that every variant meets the same state of the machine."""

import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

Job = Callable[[], object]


def fastest(jobs: dict[str, Job], seconds: float, warm_up: int = 2) -> dict[str, float]:
    """Each job's shortest run, in seconds, over as many turns as fit `seconds`, and three at least.

    A job runs twice in its turn, as in a user's loop. Otherwise it would find the caches as its neighbour left them.
    """
    for job in [*jobs.values()] * warm_up:
        job()
    best, deadline, turns = dict.fromkeys(jobs, float("inf")), time.perf_counter() + seconds, 0
    while turns < 3 or time.perf_counter() < deadline:
        for name, job in jobs.items():
            best[name] = min(best[name], _timed(job), _timed(job))
        turns += 1
    return best


def _timed(job: Job) -> float:
    _wait_for_gpu()
    start = time.perf_counter()
    job()
    _wait_for_gpu()
    return time.perf_counter() - start


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def peak_bytes(job: Job) -> int:
    """The high point of torch's allocator during the job, above what was held before it."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        job()
    assert profiler.profiler is not None
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


def operations(job: Job, runs: int = 40) -> float:
    """How many operations torch dispatches in an average run, without views. One on a list of tensors counts once."""
    with _Counter() as counter:
        for _ in range(runs):
            job()
    return counter.count / runs


def repeated(job: Job, runs: int) -> Job:
    """Several runs as one, so that what only some of them do is timed too."""
    return lambda: [job() for _ in range(runs)]


def report(title: str, figures: dict[str, float], unit: str = "ms", factor: float = 1e3) -> None:
    """The first figure in full, and the others as ratios to it."""
    (name, baseline), *others = figures.items()
    ratios = "  ".join(f"{other} {value / baseline:.2f}x" for other, value in others)
    print(f"{title:34} {name} {baseline * factor:.3g} {unit}  {ratios}", flush=True)


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    processor = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.processor())
    return f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}"
