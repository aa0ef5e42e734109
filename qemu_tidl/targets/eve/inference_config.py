"""The inference configs of TI's test bench, of tidl-api and of Vision SDK. They share one reader."""

import re
import struct
from dataclasses import astuple, dataclass
from pathlib import Path

from qemu_tidl.errors import TidlError
from qemu_tidl.files import PathLike
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph.ops import shape_text
from qemu_tidl.targets.base import History, Network
from qemu_tidl.targets.eve.arithmetic import q_of
from qemu_tidl.targets.eve.config_text import Config, read_lines
from qemu_tidl.targets.eve.import_config import FRAME_COUNTS, SIZE_KEYS, SIZES
from qemu_tidl.targets.eve.record import INT32_MAX

TI_HISTORY = History(20, 5, 0)

_HISTORY_KEYS = dict(zip(("quantHistoryParam1", "quantHistoryParam2", "quantMargin"), astuple(TI_HISTORY), strict=True))
_KEYS = (
    "netBinFile", "paramsBinFile", "inData", "outData", "numFrames", "preProcType", *SIZE_KEYS, *_HISTORY_KEYS,
    "enableTrace", "traceDumpBaseName", "rawImage", "randInput", "randParams", "writeOutput", "writeQ", "readQ",
    "updateNetWithStats", "outputNetBinFile", "runFullNet", "layersGroupId",
)  # fmt: skip
_CONVERSIONS = (side + key for side in ("in", "out") for key in ("ConvType", "IsSigned", "ScaleF2Q", "IsNCHW"))
_INERT = {
    "layerIndex2LayerGroupId": "all layer groups run, and EVE and the DSP compute alike",
    "noZeroCoeffsPercentage": "it concerns random weights",
    **dict.fromkeys(("testCaseName", "testCaseDesc", "performanceTestcase"), "it only labels a test"),
    "compareRef": "use qemu-tidl compare",
    "writeInput": "the input is trace 0",
    **dict.fromkeys(_CONVERSIONS, "frames are read and written as the device's integers"),
}
_VISION_SDK = {
    "inputWidth": "inWidth", "inputHeight": "inHeight", "inputFile": "inData", "outputFile": "outData",
    "netFileName": "netBinFile", "paramFileName": "paramsBinFile",
}  # fmt: skip
_UNAVAILABLE = {
    "randInput": "random frames cannot be compared with anything",
    "randParams": "random weights cannot be compared with anything",
    "readQ": "the input's scale comes from the net file",
}


@dataclass(frozen=True)
class InferenceConfig:
    config: Config
    net: Path
    params: Path
    input: Path
    output: Path | None
    frames: int | None
    """0 for all that the input holds; None if nothing says how many it holds."""
    preproc_type: int | None
    history: History
    writes_q: bool
    host_traces: Path | None
    """The start of each trace's name, for the test bench's files."""
    device_traces: Path | None
    """The folder for tidl-api's."""
    calibrated_net: Path | None

    def check(self, network: Network) -> None:
        config, first = self.config, network.graph.inputs[0]
        shape = network.graph.shapes[first]
        for key, size in zip(SIZE_KEYS, shape, strict=True):
            given = config.integer(key, size, SIZES)
            if given != size and not (key == "inNumChannels" and given == 1 and network.has_spare_plane(first)):
                raise config.error(key, f"the network's input is {shape_text(shape)} (channels, height, width)")
        groups = {record.group for record in network.records} - {0}
        if not config.flag("runFullNet", False) and groups != {config.integer("layersGroupId", 1, range(256))}:
            config.ignore("layersGroupId", "all layer groups run")


def read_inference_config(path: PathLike) -> InferenceConfig:
    config = Config(path, _KEYS, _INERT, _VISION_SDK)
    if "inputNetFile" in config:
        raise TidlError(f"{path}: this is an import config. Use qemu-tidl import.")
    for key, reason in _UNAVAILABLE.items():
        if config.flag(key, False):
            raise config.error(key, f"{reason}. Set it to 0")
    config.locate("netBinFile", "paramsBinFile", "inData")
    calibrates = config.flag("updateNetWithStats", False)
    if not calibrates:
        config.ignore("outputNetBinFile", "updateNetWithStats is not 1")
    # A config that states the frame's size leaves no doubt about how many frames a raw file holds.
    is_counted = "numFrames" in config or "inWidth" in config
    return InferenceConfig(
        config,
        config.path("netBinFile"),
        config.path("paramsBinFile"),
        config.path("inData"),
        config.path("outData") if config.flag("writeOutput", True) and config.text("outData") else None,
        config.integer("numFrames", 0, FRAME_COUNTS) if is_counted else None,
        config.integer("preProcType", 0, range(7)) if "preProcType" in config else None,
        History(*(config.integer(key, default, range(101)) for key, default in _HISTORY_KEYS.items())),
        config.flag("writeQ", False),
        config.path("traceDumpBaseName") if config.text("traceDumpBaseName") else None,
        config.folder if config.flag("enableTrace", False) else None,
        config.path("outputNetBinFile") if calibrates else None,
    )


def listed_configs(path: PathLike) -> list[Path]:
    """The configs that a list file of the test bench runs, or else the file itself."""
    lines = [line.strip() for line in read_lines(path) if line.strip() and not line.lstrip().startswith("#")]
    if not lines or not re.match(r"[012](\s|$)", lines[0]):
        return [Path(path)]
    configs = []
    for line in lines:
        action, name = line[0], line[1:].strip().strip('"').replace("\\", "/")
        if action == "0":
            break
        if action not in "12" or not name or not line[1].isspace():
            raise TidlError(f"{path}: '{line[:60]}' is no entry of a list. Write 1 FILE to run, 2 FILE to skip.")
        if action == "1":
            configs.append(Path(name) if Path(name).exists() else Path(path).parent / name)
    if not configs:
        raise TidlError(f"{path}: this list runs no config. Put 1 in front of one.")
    return configs


def q_bytes(format: Format) -> bytes:
    """As `writeQ` appends it to a frame."""
    return struct.pack("<i", min(q_of(format), INT32_MAX))
