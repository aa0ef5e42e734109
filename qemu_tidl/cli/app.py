"""The commands, by name."""

import typer

from qemu_tidl.cli import analyze, check, compare, export, importing, inspect, probes, run

app = typer.Typer(
    help="Run, export and debug CNNs in the exact arithmetic of TI's TIDL. "
    "Exit status: 0 fine, 1 a difference or a violation found, 2 could not run.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("run")(run.run)
app.command("import")(importing.import_model)
app.command("export")(export.export)
app.command("inspect")(inspect.inspect)
app.command("check")(check.check)
app.command("analyze")(analyze.analyze)
app.command("compare")(compare.compare)
app.command("probes")(probes.probes)
