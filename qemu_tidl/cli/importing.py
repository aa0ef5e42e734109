from pathlib import Path
from typing import Annotated

import typer

from qemu_tidl.cli.options import Json


def import_model(
    config: Annotated[Path, typer.Argument(help="A config for TI's import tool, with an ONNX model.")],
    as_json: Json = False,
) -> None:
    """Do what TI's import tool does: write the net and parameter files, and traces in tempDir."""
    from qemu_tidl.targets.eve.import_config import read_import_config

    settings = read_import_config(config)  # before torch loads, so that a slip in the config is reported at once

    from qemu_tidl.eve_tools.importer import import_model
    from qemu_tidl.reports.importing import import_to_dict, show_import
    from qemu_tidl.reports.terminal import show_json

    result = import_model(settings)
    show_json(import_to_dict(result)) if as_json else show_import(result)
