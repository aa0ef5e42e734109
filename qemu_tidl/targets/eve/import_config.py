"""The config of TI's import tool, and the choices that it leaves in a net file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from qemu_tidl.errors import TidlError
from qemu_tidl.files import PathLike
from qemu_tidl.fixed.format import Format
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Graph, Layer
from qemu_tidl.targets.base import Network, Span
from qemu_tidl.targets.eve.config_text import Config
from qemu_tidl.targets.eve.record import INT32_MAX
from qemu_tidl.targets.eve.target import Eve

MEAN_AND_SCALE = 256
"""The `preProcType` that uses `inMean` and `inScale`."""
SIZE_KEYS = ("inNumChannels", "inHeight", "inWidth")
SIZES = range(1, 1 << 16)
FRAME_COUNTS = range(1, 1 << 31)

_KEYS = (
    "modelType", "inputNetFile", "outputNetFile", "outputParamsFile", "randParams", "quantizationStyle",
    "quantRoundAdd", "numParamBits", "foldBnInConv2D", "inElementType", "inQuantFactor", *SIZE_KEYS,
    "sampleInData", "rawSampleInData", "numSampleInData", "preProcType", "layersGroupId", "conv2dKernelType",
    "inMean", "inScale",
)  # fmt: skip
_JACINTO_7_KEYS = (
    "inDataNorm", "inFileFormat", "numFeatureBits", "postProcType", "inDataFormat", "inData", "numFrames",
    "resizeWidth", "resizeHeight", "inResizeType", "calibrationOption", "perfSimTool", "perfSimConfig",
    "inDataNamesList", "outDataNamesList", "debugTraceLevel", "writeTraceLevel", "outElementType",
)  # fmt: skip
_INERT = {
    "inputParamsFile": "an ONNX file holds its own weights",
    "tidlStatsTool": "calibration is built in",
    **dict.fromkeys(_JACINTO_7_KEYS, "it is a key of TIDL for Jacinto 7"),
}
_FRAMEWORKS = {0: "Caffe", 1: "TensorFlow", 2: "ONNX", 3: "TensorFlow Lite"}
_LARGEST_DENSE_SIDE = 63


class ImportTool(Eve):
    """For laying out an import's layers. As in TI's tool, they must not depend on the ranges."""

    def conversions(self, op: ops.Op, inputs: Sequence[Format]) -> Sequence[Span | None]:
        return super().conversions(op, [Format(1.0, format.signed) for format in inputs])


@dataclass(frozen=True)
class ImportConfig:
    config: Config
    target: Eve
    model: Path
    net: Path
    params: Path
    shape: ops.Shape | None
    sample: Path
    sample_frames: int | None
    preproc_type: int
    mean: tuple[float, ...]
    scale: tuple[float, ...]
    signed: tuple[int, ...]
    input_q: tuple[int, ...]
    """One value for all inputs or one for each; none where the config is silent."""
    groups: tuple[int, ...]
    dense: tuple[int, ...]
    """By layer index, the input first."""


def read_import_config(path: PathLike) -> ImportConfig:
    config = Config(path, _KEYS, _INERT)
    if keys := [key for key in _JACINTO_7_KEYS if key in config and _is_for_tidl_rt(config)]:
        raise TidlError(
            f"{path}: with {', '.join(keys[:3])} this is a config of TIDL-RT (TDA4, AM6xA), and import stands in for "
            "the tool of TIDL 1.x. Run qemu-tidl export MODEL.onnx --data FRAMES --target tda4vm --out DIR, with your "
            "SoC, and then DIR/compile.py."
        )
    _require_onnx(config)
    if config.flag("randParams", False):
        raise config.error("randParams", "only the model's own weights can be imported. Set it to 0")
    if config.integer("quantizationStyle", 1, (0, 1)) != 1:
        config.override("quantizationStyle", 1, "TIDL has only dynamic quantization")
    if not config.flag("foldBnInConv2D", True):
        config.override("foldBnInConv2D", 1, "a BatchNorm is always folded into the layer before it")
    bits, round_add = config.integer("numParamBits", 8, range(4, 13)), config.integer("quantRoundAdd", 50, range(101))
    config.locate("inputNetFile", "sampleInData")
    if config.path("outputNetFile").resolve() == config.path("outputParamsFile").resolve():
        raise config.error("outputParamsFile", "outputNetFile is the same file. Name two")
    mean, scale = config.numbers("inMean"), config.numbers("inScale")
    if 0 in scale:
        raise config.error("inScale", "a scale cannot be zero. Write decimals with a point")
    has_q = config.numbers("inQuantFactor") != (-1,)
    return ImportConfig(
        config,
        Eve(bits, "ti", round_add),
        model=config.path("inputNetFile"),
        net=config.path("outputNetFile"),
        params=config.path("outputParamsFile"),
        shape=_shape(config),
        sample=config.path("sampleInData"),
        sample_frames=config.integer("numSampleInData", 0, FRAME_COUNTS) or None,
        preproc_type=config.integer(
            "preProcType", MEAN_AND_SCALE if mean or scale else 0, (*range(7), MEAN_AND_SCALE), "0 to 6, or 256"
        ),
        mean=mean,
        scale=scale,
        signed=config.integers("inElementType", (0, 1)),
        input_q=config.integers("inQuantFactor", range(1, INT32_MAX + 1)) if has_q else (),
        groups=config.integers("layersGroupId", range(256)),
        dense=config.integers("conv2dKernelType", (0, 1)),
    )


def _is_for_tidl_rt(config: Config) -> bool:
    """A config for TIDL 1.x may have a stray key of its successor's, but not those for its sample or its planner."""
    return "sampleInData" not in config or "perfSimConfig" in config or "perfSimTool" in config


def _require_onnx(config: Config) -> None:
    kind = config.integer("modelType", 0, _FRAMEWORKS, "2, for ONNX")
    if "modelType" not in config and config.path("inputNetFile").suffix.lower() == ".onnx":
        config.override("modelType", 2, "the model is an ONNX file")
    elif kind != 2:
        raise config.error(
            "modelType",
            f"that means {_FRAMEWORKS[kind]}, and only ONNX models (2) can be imported. Convert the model to ONNX. "
            "If TI's tool has imported it already, qemu-tidl run and compare take those binaries as they are",
        )


def _shape(config: Config) -> ops.Shape | None:
    channels, height, width = sizes = [config.integer(key, -1, SIZES) for key in SIZE_KEYS]
    if min(sizes) > 0:
        return channels, height, width
    for key, size in zip(SIZE_KEYS, sizes, strict=True):
        if size > 0:
            config.ignore(key, f"the model's own size holds unless all of {', '.join(SIZE_KEYS)} are given")
    return None


def configured(network: Network, settings: ImportConfig, input_q: Sequence[int], has_added_layers: bool) -> Network:
    """With each input's exact Q, and each layer's group and kernel type."""
    graph, config, records = network.graph, settings.config, []
    for key, values in (("layersGroupId", settings.groups), ("conv2dKernelType", settings.dense)):
        if 0 < len(values) < len(graph.layers):
            if has_added_layers and len(set(values[1:])) > 1:
                raise config.error(
                    key,
                    f"the network has {len(graph.layers)} layers, some of them added to meet the device's limits. "
                    "Import once without this key, and give a value for each row of the table",
                )
            config.notes.append(f"{key} covers {len(values)} of {len(graph.layers)} layers; the rest get the default.")
    for index, (layer, record) in enumerate(zip(graph.layers, network.records, strict=True)):
        if isinstance(layer.op, ops.Input):
            records.append(replace(record, input_q=input_q[index]))
            continue
        # Where a list ends early, the sparse kernel is the one that can run every layer.
        wanted = any(settings.dense[index : index + 1]) if settings.dense else _is_small(graph, layer)
        dense = wanted and _has_dense_kernel(layer)
        if settings.dense and wanted and not dense and isinstance(layer.op, ops.Conv):
            config.notes.append(
                f"conv2dKernelType is overridden by 0 for layer {index}, '{layer.name}': "
                f"the dense kernel cannot run {layer.op.window}."
            )
        group = settings.groups[index] if index < len(settings.groups) else record.group
        records.append(replace(record, group=group, dense_kernel=dense))
    return replace(network, records=tuple(records))


def _has_dense_kernel(layer: Layer) -> bool:
    """TI's tool forgets the dilation here, and the device then computes wrong values."""
    if not isinstance(layer.op, ops.Conv):
        return False
    window = layer.op.window
    return window.stride == window.dilation == (1, 1) and (window.kernel == (3, 3) or window.kernel[1] == 1)


def _is_small(graph: Graph, layer: Layer) -> bool:
    return min(graph.shapes[layer.outputs[0]][1:]) <= _LARGEST_DENSE_SIDE
