from collections import defaultdict

from qemu_tidl.deploy.runner import Run
from qemu_tidl.graph.ops import shape_text
from qemu_tidl.reports.terminal import say, show_table
from qemu_tidl.targets.base import History

_FRAMES_SHOWN = 10


def show_run(run: Run) -> None:
    count, history = len(run.frames), run.history
    ranges = (
        "frozen ranges" if history == History() else f"range history {history.early} {history.late} {history.margin}"
    )
    say(f"Ran {count:,} frame{'s' * (count > 1)} with {ranges}.")
    show_table(
        [">id", "output", "shape", "type", ">scale", "evidence", "largest value at"],
        (
            [x.id, x.name, shape_text(x.shape), x.type, f"{run.frames[-1].scales[i]:.6g}", x.evidence, _tops(run, i)]
            for i, x in enumerate(run.outputs)
        ),
    )
    _show_saturation(run)
    if run.guesses:
        say(f"The result passed through rules that are only guesses: {'; '.join(run.guesses)}.", "yellow")
    for note in run.notes:
        say(f"note: {note}", "yellow")
    if run.written:
        say(f"Wrote {', '.join(run.written)}.", "green")


def _tops(run: Run, output: int) -> str:
    tops = [str(frame.top[output]) for frame in run.frames[:_FRAMES_SHOWN] if frame.top[output] is not None]
    return " ".join(tops) + " ..." * (bool(tops) and len(run.frames) > _FRAMES_SHOWN)


def _show_saturation(run: Run) -> None:
    layers: dict[str, dict[int, int]] = defaultdict(dict)
    for index, frame in enumerate(run.frames):
        for name, count in frame.saturated.items():
            layers[name][index] = count
    if not layers:
        say("No value saturated.")
        return
    is_long = len(run.frames) > _FRAMES_SHOWN
    say("Saturated values, by layer and frame" + " (--json has every frame)" * is_long + ":")
    if is_long:
        show_table(
            ["layer", ">total", ">frames", ">most", ">in frame"],
            (
                [name, f"{sum(counts.values()):,}", len(counts), counts[worst], worst]
                for name, counts in layers.items()
                for worst in [max(counts, key=counts.__getitem__)]
            ),
        )
    else:
        frames = range(len(run.frames))
        rows = ([name, *(counts.get(index, 0) for index in frames)] for name, counts in layers.items())
        show_table(["layer", *(f">{index}" for index in frames)], rows)
