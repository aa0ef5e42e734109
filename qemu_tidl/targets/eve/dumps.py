"""The layer dumps of TIDL 1.x: the import tool's, the test bench's and tidl-api's."""

import re

from qemu_tidl.errors import TidlError
from qemu_tidl.targets.dumps import DumpName, Family, TensorNote

FAMILY = Family(
    border=4,
    has_zero_points=False,
    renumbers=False,
    gain_advice="The device moves its ranges from frame to frame. Set quantHistoryParam1, quantHistoryParam2 and "
    "quantMargin to 0, or dump its first frame. If the gain stays, the two net files were calibrated differently.",
    dilation_advice="TI's dense kernel does not support dilation, and the import tool picks it for small maps without "
    "checking. Import again with conv2dKernelType = 0 for every layer.",
    unknown_advice="Run this layer on the other core (layersGroupId), and a convolution with the sparse kernel "
    "(conv2dKernelType = 0), to see whether the fault follows it.",
)

_NAME = re.compile(r"(?:trace|dump)\D*(\d{1,9})(?:_(\d{1,9})x(\d{1,9}))?\.(y|bin|y_float\.bin)$", re.IGNORECASE)
_DATA_Q = re.compile(r"dataQ\s*:\s*(\d{1,20})\s*$", re.IGNORECASE | re.MULTILINE)


def parse_name(name: str) -> DumpName | None:
    """`trace_dump_<id>_<W>x<H>` with `.y`, `.bin` or `.y_float.bin`; a raw buffer's name has no size."""
    if not (match := _NAME.search(name)):
        return None
    data_id, width, height, suffix = match.groups()
    size = (int(height), int(width)) if width else None
    return DumpName(FAMILY, int(data_id), size, real="_" in suffix, offset=suffix.lower() == "y")


def parse_info(text: str) -> TensorNote:
    """The `.info` file that tidl-api writes beside a dump."""
    if not (match := _DATA_Q.search(text)):
        raise TidlError("it has no line `dataQ: <number>`. Dump it again, or remove the file")
    return TensorNote(inverse_scale=int(match[1]) / 256 or None)
