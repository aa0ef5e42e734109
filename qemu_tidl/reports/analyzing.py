from qemu_tidl.analysis.analyze import REMEDIES, Analysis, LayerAnalysis
from qemu_tidl.reports.checking import counted, percent
from qemu_tidl.reports.terminal import say, show_table

COLUMNS = [">cost", ">own dB", ">total dB", "mostly", ">clipped", ">levels", ">zeros", ">MACs"]
_TOP = 10


def show_analysis(analysis: Analysis, every_layer: bool = False) -> None:
    layers = analysis.layers if every_layer else analysis.ranking[:_TOP]
    show_table(["layer", *COLUMNS], ([layer.name, *cells(layer)] for layer in layers))
    if len(layers) < len(analysis.layers):
        say(f"The {len(layers)} costliest of {len(analysis.layers)} layers; --all lists every one.", "dim")
    say("cost: its share of the outputs' error. dB: signal to noise, against float; higher is better.\n", "dim")
    for line in outcomes(analysis):
        say(line, "bold")
    for layer in analysis.ranking[:1]:
        say(f"'{layer.name}' causes {layer.cost:.0%} of the error. {REMEDIES[layer.cause]}")
    if analysis.suggest_16bit:
        say(suggestion(analysis))
    say(basis(analysis), "dim")


def cells(layer: LayerAnalysis) -> list[str]:
    """One for each of `COLUMNS`."""
    has_error = layer.own_db is not None
    return [
        f"{layer.cost:.1%}" if has_error else "",
        f"{layer.own_db:.1f}" if has_error else "",
        "" if layer.accumulated_db is None else f"{layer.accumulated_db:.1f}",
        f"{layer.cause} {getattr(layer, layer.cause):.0%}" if has_error else "",
        percent(layer.clipped) if layer.clipped else "",
        f"{layer.levels_used}/{layer.levels}",
        "" if layer.sparsity is None else f"{layer.sparsity:.0%}",
        f"{layer.macs:,}" if layer.macs else "",
    ]


def outcomes(analysis: Analysis) -> list[str]:
    return [f"Output '{name}' {_outcome(analysis[name])}." for name in analysis.outputs]


def _outcome(layer: LayerAnalysis) -> str:
    if layer.agreement is not None:
        return f"picks the float model's class in {layer.agreement:.2%} of positions"
    if layer.accumulated_db is None:
        return "has no signal or no error"
    return f"is {10 ** (-layer.accumulated_db / 20):.2%} off the float model's ({layer.accumulated_db:.1f} dB)"


def suggestion(analysis: Analysis) -> str:
    layers = analysis.suggest_16bit
    return (
        f"Worth 16 bits: layers_16bit={tuple(layer.name for layer in layers)!r}. Their rounding causes "
        f"{min(sum(layer.gain for layer in layers), 1):.0%} of the error, in {sum(layer.macs for layer in layers):.0%} "
        "of the MACs."
    )


def basis(analysis: Analysis) -> str:
    frames = analysis.calibration_frames
    copy = f", after calibrating a copy on the first {frames:,}" if frames else ""
    guesses = [layer.name for layer in analysis.layers if layer.evidence == "guess"]
    guessed = f" The device's rule is only a guess for: {', '.join(guesses)}." if guesses else ""
    host = f" {analysis.host}" if analysis.host.layers else ""
    return f"Measured on {counted(analysis.frames, 'frame')}{copy}, for {analysis.target}.{guessed}{host}"
