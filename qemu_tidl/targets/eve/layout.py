"""The C structures of TI's net file, as NumPy dtypes. docs/formats.md describes them."""

from enum import IntEnum
from typing import Any, Literal

import numpy as np

Layout = Literal["A", "B"]
"""A is TIDL 01.01.03 and earlier; B, which has a stride offset per layer, is 01.02."""

MAX_LAYERS = 256
MAX_TENSORS_PER_LAYER = 16


class Kind(IntEnum):
    Data = 0
    Convolution = 1
    Pooling = 2
    ReLU = 3
    PReLU = 4
    EltWise = 5
    InnerProduct = 6
    SoftMax = 7
    BatchNorm = 8
    Bias = 9
    Scale = 10
    Deconv2D = 11
    Concat = 12
    Split = 13
    Slice = 14
    Crop = 15
    Flatten = 16
    DropOut = 17
    ArgMax = 18
    DetectionOutput = 19


def _words(*fields: str | tuple[Any, ...]) -> np.dtype:
    """A structure of int32 fields, given as blank-separated names, and of NumPy field specifications."""
    expanded = [[(name, "<i4") for name in field.split()] if isinstance(field, str) else [field] for field in fields]
    return np.dtype([field for group in expanded for field in group])


def _buffer(name: str) -> tuple[Any, ...]:
    return name, "<i4", 4


_RELU = _words(_buffer("slope"), "numChannels inDataQ outDataQ slopeQ zeroSlopeValue reluType")
_POOL = _words("numChannels poolingType kernelW kernelH strideW strideH padW padH inDataQ outDataQ")
_CONVOLUTION = _words(
    _buffer("weights"),
    _buffer("bias"),
    "convolutionType numInChannels numOutChannels numGroups kernelW kernelH strideW strideH dilationW dilationH",
    "padW padH weightsQ zeroWeightValue biasQ inDataQ outDataQ interDataQ",
    "enableBias enablePooling enableRelU kernelType",
    ("pool", _POOL),
    ("relu", _RELU),
)
BLOCKS = {
    Kind.Convolution: _CONVOLUTION,
    Kind.Deconv2D: _CONVOLUTION,
    Kind.Pooling: _POOL,
    Kind.InnerProduct: _words(
        _buffer("weights"),
        _buffer("bias"),
        "activationType numInNodes numOutNodes weightsQ zeroWeightValue biasQ inDataQ outDataQ interDataQ enableRelU",
        ("relu", _RELU),
    ),
    Kind.BatchNorm: _words(
        _buffer("weights"),
        _buffer("bias"),
        "numChannels biasQ inDataQ outDataQ weightsQ zeroWeightValue enableRelU",
        ("relu", _RELU),
    ),
    Kind.EltWise: _words(
        _buffer("bias"),
        "numChannels eltWiseType numInData biasQ",
        ("inDataQ", "<i4", MAX_TENSORS_PER_LAYER),
        "outDataQ enableRelU",
        ("relu", _RELU),
    ),
    Kind.Concat: _words("axis outDataQ"),
    Kind.Crop: _words("numChannels inDataQ outDataQ offsetW offsetH"),
    Kind.ArgMax: _words("numChannels inDataQ outDataQ"),
    Kind.DetectionOutput: _words(
        _buffer("priorBox"),
        "priorBoxSize numClasses backgroundLabelId codeType",
        *((name, "<f4") for name in ("confThreshold", "nmsThreshold", "eta")),
        "topK keepTopK shareLocation varianceEncoded",
    ),
}

# What the small integer fields enumerate, in order.
POOL_KINDS = ("max", "average")
ELTWISE_KINDS = ("product", "sum", "max")
CONCAT_AXES = (0, 2)
RELU, PRELU, RELU6 = range(3)

_TENSOR = _words("dataId elementType numDim dataQ minValue maxValue", ("pitch", "<i4", 3), "batch", ("shape", "<i4", 3))
_HEADER = (
    "numLayers weightsElementSize slopeElementSize biasElementSize dataElementSize interElementSize quantizationStyle"
)
_RECORD = (
    ("block", "<i4", 50),
    "layerType numInBufs numOutBufs",
    ("inData", _TENSOR, MAX_TENSORS_PER_LAYER),
    ("outData", _TENSOR, MAX_TENSORS_PER_LAYER),
    "coreID layersGroupId weightsElementSizeInBits",
)
NET = {
    "A": _words(_HEADER, "strideOffsetMethod reserved", ("layers", _words(*_RECORD), MAX_LAYERS)),
    "B": _words(_HEADER, "reserved", ("layers", _words(*_RECORD, "strideOffsetMethod"), MAX_LAYERS)),
}


def layout_of(image: bytes) -> Layout | None:
    """The file has no version field: only its size tells."""
    return "A" if len(image) == NET["A"].itemsize else "B" if len(image) == NET["B"].itemsize else None


def block_of(entry: Any) -> Any:
    """A writable view of a layer record's parameter block, with the fields of its layer type."""
    fields = BLOCKS.get(Kind(entry["layerType"]))
    return None if fields is None else entry["block"][: fields.itemsize // 4].view(fields)[0]


def parse(image: bytes) -> Any:
    """A writable copy of a file of either layout, in layout B."""
    layout = layout_of(image)
    assert layout
    return _converted(np.frombuffer(image, NET[layout])[0], "B")


def serialize(net: Any, layout: Layout) -> bytes:
    return bytes(_converted(net, layout).tobytes())


def _converted(net: Any, layout: Layout) -> Any:
    result = np.zeros(1, NET[layout])[0]
    for name in [*_HEADER.split(), "reserved"]:
        result[name] = net[name]
    for name in _words(*_RECORD).names or ():
        result["layers"][name] = net["layers"][name]
    method = (net if net.dtype == NET["A"] else net["layers"])["strideOffsetMethod"]
    if layout == "A":
        result["strideOffsetMethod"] = np.max(method)
    else:
        result["layers"]["strideOffsetMethod"] = method
    return result
