"""The configs that let TI's own tools take an export folder."""

from qemu_tidl.graph import ops
from qemu_tidl.targets.base import Network

_IMPORTABLE = {
    "Add", "ArgMax", "AveragePool", "BatchNormalization", "Concat", "Conv", "Dropout", "Gemm",
    "GlobalAveragePool", "MaxPool", "Relu", "Reshape", "Softmax", "Sum", "Transpose",
}  # fmt: skip


def configs(network: Network, weight_bits: int, onnx_operators: set[str]) -> dict[str, bytes]:
    """TI's parser needs blanks around `=`, no comment behind a value, and no slash in an output path."""
    graph = network.graph
    inputs = [record for layer, record in zip(graph.layers, network.records, strict=True) if not layer.inputs]
    units = [network.units.get(data_id, 1.0) for data_id in graph.inputs]
    channels, height, width = graph.shapes[graph.inputs[0]]
    size = {"inWidth": width, "inHeight": height}
    unlisted = ", ".join(sorted(onnx_operators - _IMPORTABLE))
    import_notes = [
        "Imports model.onnx with TI's quantizer. The result differs from net.bin and params.bin,",
        "which are the files that the model was trained for. Run it from this folder.",
        *([f"TI's ONNX importer does not list {unlisted}; qemu-tidl import reads them."] if unlisted else []),
    ]
    import_keys = {
        "modelType": 2,
        "inputNetFile": '"model.onnx"',
        "outputNetFile": '"imported_net.bin"',
        "outputParamsFile": '"imported_params.bin"',
        "numParamBits": weight_bits,
        "quantizationStyle": 1,
        "inElementType": " ".join(str(int(record.signed)) for record in inputs),
        "inQuantFactor": " ".join(
            str(max(1, round(record.input_q / unit))) for record, unit in zip(inputs, units, strict=True)
        ),
        "sampleInData": '"input.bin"',
        "rawSampleInData": 1,
        "numSampleInData": 1,
        "tidlStatsTool": '"eve_test_dl_algo.out.exe"',
    }
    if len(inputs) == 1:
        import_keys |= size | {"inNumChannels": 1 if network.has_spare_plane(graph.inputs[0]) else channels}
    else:
        import_notes.append("TI's tool takes one value per key; qemu-tidl import takes one per input.")
    if any(isinstance(layer.op, ops.Conv) and layer.op.window.dilation != (1, 1) for layer in graph.layers):
        import_notes.append("Left to itself, TI's tool may give a dilated layer the dense kernel, which cannot run it.")
        import_keys["conv2dKernelType"] = " ".join("0" * (len(graph.layers) + len(graph.outputs)))
    inference_notes = [
        "For tidl-api. Run it from this folder.",
        "History 0, 0, 0 freezes the ranges, so that every frame gives what the model's eval() gives.",
    ]
    inference_keys = {
        "numFrames": 1,
        "inData": '"input.bin"',
        "outData": '"device_output.bin"',
        "netBinFile": '"net.bin"',
        "paramsBinFile": '"params.bin"',
        **size,
        "inNumChannels": channels,
        "quantHistoryParam1": 0,
        "quantHistoryParam2": 0,
        "quantMargin": 0,
    }
    return {
        "import_config.txt": _text(import_notes, import_keys),
        "infer_config.txt": _text(inference_notes, inference_keys),
    }


def _text(notes: list[str], keys: dict[str, object]) -> bytes:
    lines = [*(f"# {note}" for note in notes), *(f"{key} = {value}" for key, value in keys.items())]
    return "".join(f"{line}\n" for line in lines).encode()
