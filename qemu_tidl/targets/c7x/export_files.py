"""The files of an export: what TI's compiler reads, and the script that runs it."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from importlib.resources import files
from itertools import chain, combinations, islice
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from qemu_tidl.errors import TidlError
from qemu_tidl.graph import ops
from qemu_tidl.targets.base import ONNX_FILE, Network
from qemu_tidl.targets.c7x import compile_script, headroom, naming, prototxt, settings, windows
from qemu_tidl.targets.c7x.device import Device
from qemu_tidl.targets.c7x.onnx_writer import Writer, Written

SCRIPT = "compile.py"
LAYER_INFO_FILE = "layer_info.txt"

_CALIBRATION_FLAGS = ("activation_clipping", "weight_clipping", "bias_clipping", "channel_wise_quantization")
# What the compiler or the writer may put behind a name.
_SUFFIXES = re.compile(rf"({naming.INTEGER_SIDE}|{naming.BEFORE_CROP}|{naming.RESIZE_STAGE}\d+|__?\d+|:\w+)+$")
_MOST_NESTED_NAMES = 10_000
_LONGEST_NAME = 400


def write(target: Device, network: Network) -> dict[str, bytes]:
    if network.is_compiled:
        raise TidlError("A compiled TIDL-RT network cannot be written again. Copy the folder that it came from.")
    network = headroom.with_scales_kept(network, target.options)
    writer = Writer(network, _tensor_names(network))
    entries = {(entry.name, entry.type): entry for entry in reversed([*_entries(writer, target)])}
    return {
        ONNX_FILE: writer.serialized(),
        prototxt.FILE: prototxt.encode(reversed(entries.values())),
        settings.FILE: _compile_options(target, network, writer),
    }


def _tensor_names(network: Network) -> dict[int, str]:
    """Lists of names in the options cannot hold a space or a comma, and no name may be one that the compiler makes."""
    graph, names = network.graph, {}
    ports = dict.fromkeys(graph.inputs + graph.outputs)
    taken: set[str] = set()
    stems: set[str] = set()
    for data_id in ports | graph.shapes:
        name = re.sub(r"[\s,]", "_", network.file_name(data_id))
        if data_id in ports and len(name.encode()) > _LONGEST_NAME:
            raise TidlError(
                f"The name '{name:.40}...' is over {_LONGEST_NAME} bytes long, which TI's tools have no room for. "
                "Give a shorter one in input_names or output_names."
            )
        name = name.encode()[-_LONGEST_NAME:].decode(errors="ignore")
        while name in taken or (data_id not in ports and (name in stems or _SUFFIXES.sub("", name) in taken)):
            name += "~"
        names[data_id] = name
        taken.add(name)
        stems.add(_SUFFIXES.sub("", name))
    return names


def _entries(writer: Writer, target: Device) -> Iterator[prototxt.Entry]:
    """Under every name and type that a layer may get. A missing entry aborts the compiler; a spare one is harmless.

    The counters in some names depend on the order of the nodes, which onnxruntime changes.
    """
    graph = writer.graph
    ports = {writer.names[data_id] for data_id in graph.inputs + graph.outputs}
    padded = {x.name for op, x in writer.filter_inputs if windows.gets_pad(op, ops.as_shape(x.dimensions))}
    copies = Counter(x.name for op, x in writer.filter_inputs if isinstance(op, ops.Deconv))
    counters = range(2 * (copies.total() + sum(x.name in padded for _, x in writer.filter_inputs)))

    def entries(x: Written, name: str, *others: str) -> Iterator[prototxt.Entry]:
        wide_type = x.format.dtype.name if x.format.bits > target.bits else ""
        yield from (prototxt.Entry(name, kind, x.range, wide_type) for kind in x.types)
        yield from (prototxt.Entry(name, kind, x.range) for kind in others)

    spellings = [
        (x, name) for x in writer.written for name in [x.name, x.name + naming.INTEGER_SIDE][: 1 + (x.name in ports)]
    ]
    for x, name in spellings:
        yield from entries(x, name, "Crop", "DataConvert", "Data")
    for x, name in spellings:
        if "Convolution" in x.types:
            yield from entries(x, name + naming.BEFORE_CROP)
        if "Resize" in x.types:
            for stage in range(max(x.dimensions).bit_length() // 2):
                yield from entries(x, f"{name}{naming.RESIZE_STAGE}{stage}")
        if x.name in padded:
            for k in counters:
                yield from (prototxt.Entry(pad, "Pad", x.range) for pad in (f"{name}__{k}", f"{name}__{k}__{k + 1}"))
        if target.soc != "tda4vm" and (depth := max(copies[x.name], "Deconv2D" in x.types)):
            for stem in _names_behind_copies(name, depth, counters):
                yield from entries(x, stem, "Crop", "DataConvert", "Data")


def _names_behind_copies(name: str, copies: int, counters: range) -> list[str]:
    """Each copy in front of a deconvolution takes over its input's name, and adds a counter to that input's.

    A deconvolution uses two counters, so those of one name are all even or all odd.
    """
    series = (combinations(counters[start::2], depth) for depth in range(1, copies + 1) for start in (0, 1))
    names = ["_".join([name, *map(str, x)]) for x in islice(chain.from_iterable(series), _MOST_NESTED_NAMES + 1)]
    if len(names) > _MOST_NESTED_NAMES:
        raise TidlError(
            f"{copies} deconvolutions read '{name}', and TI's compiler has too many names for it to list. "
            "Use one deconvolution for all their channels, and split its output."
        )
    return names


def _compile_options(target: Device, network: Network, writer: Writer) -> bytes:
    graph, options = network.graph, target.options
    has_patches = any(windows.cuts_patches(x.op, graph.shapes[x.inputs[0]]) for x in graph.layers if x.inputs)
    content: dict[str, Any] = {"tensor_bits": target.bits, "accuracy_level": 0}
    advanced: dict[str, Any] = {
        "quantization_scale_type": options.scale_type,
        "prequantized_model": int(options.prequantized or has_patches),
        "add_data_convert_ops": 2 if network.records[0].declared.arrives else 3,
        "bias_calibration": 0,
        "pre_batchnorm_fold": 0,
        "calibration_frames": 1,
        "calibration_iterations": 1,
        "c7x_firmware_version": target.firmware,
        "quant_params_proto_path": prototxt.FILE,
    }
    if options.scale_type == 0:  # level 0 would keep the scales, and so cut large biases off
        content["accuracy_level"] = 9
        advanced |= dict.fromkeys(_CALIBRATION_FLAGS, 0)
    if wide := [x.name for x in writer.written if x.format.bits > target.bits]:
        # One of the compiler's passes sees a name only if a comma follows it.
        advanced["output_feature_16bit_names_list"] = "".join(f"{name}," for name in wide)
    if writer.node_count > settings.most_nodes(bool(advanced["prequantized_model"])):
        advanced["max_num_subgraph_nodes"] = writer.node_count + 1
    content |= {f"advanced_options:{key}": value for key, value in advanced.items()}
    return (json.dumps(content, indent=1) + "\n").encode()


def counterparts(network: Network, stored: Network) -> dict[int, int]:
    """By the nodes that each compiled layer came from. A part that nothing reads has no counterpart."""
    graph, compiled = network.graph, stored.graph
    holders: dict[tuple[str, int], int] = {}
    for layer in compiled.layers:
        for node in layer.sources:
            holders.setdefault((node, prod(compiled.shapes[layer.outputs[0]])), layer.outputs[0])
    found = dict(zip(graph.inputs, compiled.inputs, strict=True))
    for data_id, name in _tensor_names(network).items():
        size = prod(graph.shapes[data_id])
        if holder := holders.get((name, size)) or holders.get((f"{name}:map", size)):
            found.setdefault(data_id, holder)
    for layer in graph.layers:
        if isinstance(layer.op, ops.Flatten | ops.Reshape) and layer.inputs[0] in found:
            found.setdefault(layer.outputs[0], found[layer.inputs[0]])
    return {data_id: found[data_id] for data_id in graph.shapes if data_id in found}


def after_onnxruntime(model: bytes) -> bytes:
    """The graph as onnxruntime hands it to TI's provider, unless an application turns optimization off."""
    import onnxruntime

    model = compile_script.renamed(model, compile_script.STAND_INS)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.add_session_config_entry("session.disable_prepacking", "1")
    with TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(path := Path(folder, ONNX_FILE))
        onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        return compile_script.renamed(path.read_bytes(), {new: old for old, new in compile_script.STAND_INS.items()})


def companions(network: Network) -> dict[str, bytes]:
    """The layer list has the export's own data ids, beside the compiler's names."""
    lines = (f"{index} {data_id} {network.file_name(data_id)} \n" for index, data_id in enumerate(network.graph.shapes))
    script = files(__package__).joinpath("compile_script.py").read_bytes()
    return {SCRIPT: script, LAYER_INFO_FILE: "".join(lines).encode()}
