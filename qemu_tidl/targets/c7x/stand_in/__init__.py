"""A stand-in for the front end of TI's compiler, release 11.02.04: from the files that it reads to its integers.

`reading` applies the allow-lists, `rewrites` and `composites` the compiler's passes, `ranges` the prototxt, and
`quantizing` the arithmetic that training uses too.
"""

from collections.abc import Callable
from pathlib import Path

from qemu_tidl.errors import blame
from qemu_tidl.targets.base import ONNX_FILE, Network
from qemu_tidl.targets.c7x import settings
from qemu_tidl.targets.c7x.stand_in import composites, quantizing, ranges, reading, rewrites
from qemu_tidl.targets.c7x.target import C7x


def compile_files(file: Callable[[str], bytes], soc: str, folder: Path | None = None) -> Network:
    """`file` gives each file's contents by name. `folder` is where the model's external data may be."""
    content = file(settings.FILE)
    with blame(settings.FILE):
        chosen = settings.parse(content, soc)
        target = C7x(soc, chosen.bits, chosen.options.scale_type, chosen.firmware)
    content = file(ONNX_FILE)
    with blame(ONNX_FILE):
        draft = reading.read(content, folder, target, chosen)
        for rewrite in rewrites.IN_ORDER:
            rewrite(draft)
    if chosen.prototxt:
        content = file(chosen.prototxt)
        with blame(chosen.prototxt):
            ranges.from_prototxt(draft, content)
    with blame(ONNX_FILE):
        ranges.complete(draft)
        composites.add_late_transposes(draft)
        rewrites.add_late_copies(draft)
        return quantizing.network_of(draft)
