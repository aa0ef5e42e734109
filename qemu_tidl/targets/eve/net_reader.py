"""From TI's net file to a graph and its records, still without parameter values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar, get_args

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Activation, Graph, Layer
from qemu_tidl.graph.window import Pair, Rounding, Window
from qemu_tidl.targets.eve import layout
from qemu_tidl.targets.eve.layout import Kind
from qemu_tidl.targets.eve.record import Codes, EveRecord

Choice = TypeVar("Choice")

# Far above any device's limits, and low enough that a corrupt field cannot ask for much memory.
_MAX_WINDOW_FIELD = 256


def decode(image: bytes) -> tuple[Graph, tuple[EveRecord, ...], int]:
    """The graph, its records, and the width of its weights in bits."""
    if not layout.layout_of(image):
        raise TidlError(
            f"not a TIDL 1.x net file: it has {len(image):,} bytes, and a net file has "
            f"{layout.NET['A'].itemsize:,} or {layout.NET['B'].itemsize:,}. "
            "It may be truncated, swapped with the parameter file, or made for TIDL-RT"
        )
    net = layout.parse(image)
    _check_header(net)
    layers, records, outputs = [], [], []
    entries = net["layers"][: net["numLayers"]]
    for index, entry in enumerate(entries):
        with blame(f"layer {index}"):
            if is_output_marker(entry):
                outputs += _tensors(entry, "in")["dataId"].tolist()
            else:
                layers.append(_layer(index, entry))
                records.append(_record(entry, layers[-1]))
    if not layers or not outputs:
        raise TidlError("it has no input or no output Data layer, so it is corrupt. Import the model again")
    graph = Graph(tuple(layers), tuple(dict.fromkeys(outputs)))
    for layer, entry in zip(layers, [entry for entry in entries if not is_output_marker(entry)], strict=True):
        stored, computed = _shapes(entry, "out"), [graph.shapes[data_id] for data_id in layer.outputs]
        if stored != computed:
            raise TidlError(
                f"{layer} stores the output shape {ops.shape_text(stored[0])}, "
                f"and its settings give {ops.shape_text(computed[0])}. The file is corrupt: import it again"
            )
    wide = net["weightsElementSize"] == 2
    bits = int(entries["weightsElementSizeInBits"].max())
    return (graph, tuple(records), bits if bits in (range(9, 13) if wide else range(4, 9)) else 12 if wide else 8)


def is_output_marker(entry: Any) -> bool:
    return bool(entry["layerType"] == Kind.Data and entry["numInBufs"] > 0)


def _check_header(net: Any) -> None:
    if net["numLayers"] == 0:
        raise TidlError(
            "it holds no layers. TI's import tool leaves such a file when its calibration step fails, "
            "for example over forward slashes in outputNetFile. Import it again with `qemu-tidl import`"
        )
    allowed = {
        "numLayers": range(1, layout.MAX_LAYERS + 1),
        "weightsElementSize": (1, 2),
        "slopeElementSize": (net["weightsElementSize"],),
        "biasElementSize": (2,),
        "dataElementSize": (1,),
    }
    for name, values in allowed.items():
        if net[name] not in values:
            raise TidlError(f"{name} is {net[name]}, so this is not a net file or it is corrupt. Check the path")


def _pick(choices: Sequence[Choice], block: Any, field: str) -> Choice:
    if not 0 <= block[field] < len(choices):
        raise TidlError(f"{field} is {block[field]}, and only 0 to {len(choices) - 1} are known")
    return choices[block[field]]


def _positive(block: Any, field: str) -> int:
    if block[field] < 1:
        raise TidlError(f"{field} is {block[field]} and must be positive. The file is defective: import it again")
    return int(block[field])


def _tensors(entry: Any, side: str) -> Any:
    count = entry[f"num{side.title()}Bufs"]
    if side == "in" and entry["layerType"] == Kind.Data and count <= 0:
        count = 0
    elif not 1 <= count <= layout.MAX_TENSORS_PER_LAYER:
        raise TidlError(f"it has {count} {side}puts, and a layer has 1 to {layout.MAX_TENSORS_PER_LAYER}")
    return entry[f"{side}Data"][:count]


def _shapes(entry: Any, side: str) -> list[ops.Shape]:
    return [tuple(shape) for shape in _tensors(entry, side)["shape"].tolist()]


def _pair(block: Any, field: str) -> Pair:
    return int(block[f"{field}H"]), int(block[f"{field}W"])


def _window(block: Any, entry: Any, dilation: Pair = (1, 1)) -> Window:
    kernel, stride, padding = (_pair(block, field) for field in ("kernel", "stride", "pad"))
    if max(*kernel, *stride, *padding, *dilation) > _MAX_WINDOW_FIELD:
        raise TidlError(f"its kernel {kernel}, stride {stride}, pad {padding} or dilation {dilation} is corrupt")
    return Window(kernel, stride, padding, dilation, centred=_pick((False, True), entry, "strideOffsetMethod"))


def _layer(index: int, entry: Any) -> Layer:
    kind = _pick(list(Kind), entry, "layerType")
    block, pool = layout.block_of(entry), None
    if kind is Kind.Convolution and block["enablePooling"]:
        # The device merges only this one window, whatever the block says.
        pool = ops.Pool(_pick(layout.POOL_KINDS, block["pool"], "poolingType"), Window((2, 2), (2, 2)))  # type: ignore[arg-type]
    inputs, outputs = (tuple(_tensors(entry, side)["dataId"].tolist()) for side in ("in", "out"))
    if min(outputs) < 0:
        raise TidlError(f"its data id {min(outputs)} is negative, so the file is corrupt")
    return Layer(f"{kind.name}_{index}", _op(kind, block, entry), inputs, outputs, _activation(block), pool)


def _op(kind: Kind, block: Any, entry: Any) -> ops.Op:
    outputs = _shapes(entry, "out")
    match kind:
        case Kind.Data:
            return ops.Input(outputs[0])
        case Kind.Convolution | Kind.Deconv2D:
            return (ops.Conv if kind is Kind.Convolution else ops.Deconv)(
                int(block["numInChannels"]),
                int(block["numOutChannels"]),
                _window(block, entry, _pair(block, "dilation")),
                int(block["numGroups"]),
            )
        case Kind.Pooling:
            return _pool(block, entry, _shapes(entry, "in")[0], outputs[0])
        case Kind.InnerProduct:
            return ops.Dense(int(block["numInNodes"]), int(block["numOutNodes"]))
        case Kind.BatchNorm:
            return ops.Scale(int(block["numChannels"]))
        case Kind.EltWise:
            return ops.Eltwise(_pick(layout.ELTWISE_KINDS, block, "eltWiseType"))  # type: ignore[arg-type]
        case Kind.Concat:
            return ops.Concat(_pick(layout.CONCAT_AXES, block, "axis"))
        case Kind.Slice:
            return ops.Slice(tuple(shape[0] for shape in outputs))
        case Kind.Crop:
            return ops.Crop(_pair(block, "offset"), outputs[0][1:])
        case Kind.Flatten:
            return ops.Flatten()
        case Kind.SoftMax:
            return ops.Softmax(outputs[0])
        case Kind.ArgMax:
            return ops.ArgMax()
        case Kind.DetectionOutput:
            return ops.Detection(*block.item()[2:])
    raise TidlError(
        f"no public file shows how the device runs a {kind.name} layer, so it is not emulated. "
        "Import the model again with that layer merged into its neighbour"
    )


def _pool(block: Any, entry: Any, source: ops.Shape, result: ops.Shape) -> ops.Op:
    kind: Any = block["poolingType"]
    if kind not in (0, 1):
        raise TidlError(f"poolingType {kind} is stochastic or unknown. The device has max and average pooling")
    kind = layout.POOL_KINDS[kind]
    if _pair(block, "kernel") == (0, 0):
        return ops.GlobalPool(kind, flat=result[0] != source[0])
    # The file does not say which importer made it; the stored shape tells how that one rounded.
    windows = [replace(_window(block, entry), rounding=rounding) for rounding in get_args(Rounding)]
    for window in windows:
        try:
            if window.output_size(source[1:]) == result[1:]:
                return ops.Pool(kind, window)
        except TidlError:  # a map smaller than the window has an output only when rounding up
            continue
    return ops.Pool(kind, windows[0])


def _activation(block: Any) -> Activation:
    if block is None or "relu" not in block.dtype.names:
        return Activation.NONE
    activation = _pick((Activation.RELU, Activation.PRELU, Activation.RELU6), block["relu"], "reluType")
    if activation is Activation.PRELU and block.dtype != layout.BLOCKS[Kind.BatchNorm]:
        raise TidlError("it has a PReLU, which only a BatchNorm layer can carry")
    return activation if block["enableRelU"] or activation is Activation.PRELU else Activation.NONE


def _record(entry: Any, layer: Layer) -> EveRecord:
    block, output = layout.block_of(entry), entry["outData"][0]
    record = EveRecord(
        signed=_pick((False, True), output, "elementType"),
        range=(int(output["minValue"]), int(output["maxValue"])),
        input_q=_positive(output, "dataQ") if isinstance(layer.op, ops.Input) else 0,
        group=int(entry["layersGroupId"]),
        dense_kernel=isinstance(layer.op, ops.Filter) and bool(block["kernelType"]),
        prior_count=_positive(block, "priorBoxSize") if isinstance(layer.op, ops.Detection) else 0,
    )
    if not isinstance(layer.op, ops.Weighted):
        return record
    has_bias = not isinstance(layer.op, ops.Filter) or block["enableBias"]
    relu = block["relu"]
    return replace(
        record,
        weight=Codes(None, int(block["weightsQ"]), int(block["zeroWeightValue"])),
        bias=Codes(None, int(block["biasQ"])) if has_bias else None,
        slope=Codes(None, int(relu["slopeQ"]), int(relu["zeroSlopeValue"]))
        if layer.activation is Activation.PRELU
        else None,
    )
