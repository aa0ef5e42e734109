"""The options for TI's compiler, and the names of the tensors in an export's traces."""

import json
from typing import TYPE_CHECKING, Any

from qemu_tidl.graph import ops
from qemu_tidl.targets.base import Network
from qemu_tidl.targets.c7x import naming, prototxt
from qemu_tidl.targets.c7x.dumps import INTEGER_SIDE

if TYPE_CHECKING:
    from qemu_tidl.targets.c7x.target import C7x

OPTIONS_FILE = "compile_options.json"
LAYER_INFO_FILE = "layer_info.txt"

_WIDE_OUTPUTS = "output_feature_16bit_names_list"
_CALIBRATION_FLAGS = ("activation_clipping", "weight_clipping", "bias_clipping", "channel_wise_quantization")


def compile_options(target: "C7x", network: Network) -> bytes:
    """For the TIDL provider of onnxruntime. The paths of the tools and of the artifacts are the user's to add."""
    options = target.options
    content: dict[str, Any] = {"tensor_bits": target.bits, "accuracy_level": 0}
    advanced: dict[str, Any] = {
        "quantization_scale_type": options.scale_type,
        "prequantized_model": int(options.prequantized),
        "bias_calibration": 0,
        "pre_batchnorm_fold": 0,
        "c7x_firmware_version": target.firmware,
    }
    if options.scale_type == 0:  # level 0 would keep the scales, and so cut large biases off
        content["accuracy_level"] = 9
        advanced |= dict.fromkeys(_CALIBRATION_FLAGS, 0)
    if any(record.given.bounds is not None and not record.given.range.clips for record in network.records):
        advanced["quant_params_proto_path"] = prototxt.FILE
    flat = naming.flat_tensors(network.graph)
    wide = {
        layer.name + naming.MAP * naming.works_on_a_map(layer, flat): layer.op
        for (layer, kernel), record in zip(network, network.records, strict=True)
        if kernel.output.bits > target.bits and record.given.bounds is not None
    }
    if wide:
        advanced[_WIDE_OUTPUTS] = ",".join(wide)
        advanced["params_16bit_names_list"] = ",".join(name for name in wide if isinstance(wide[name], ops.Weighted))
    content |= {f"advanced_options:{key}": value for key, value in advanced.items()}
    return (json.dumps(content, indent=1) + "\n").encode()


def wide_layers(options: bytes) -> list[str]:
    names = json.loads(options).get(f"advanced_options:{_WIDE_OUTPUTS}", "")
    return [name.removesuffix(naming.MAP) for name in names.split(",") if name]


def layer_info(network: Network) -> bytes:
    """The export's own data ids, in the form of TI's file. The compiler numbers the tensors anew."""
    graph = network.graph
    outer = {*graph.inputs, *graph.outputs}
    return "".join(f"{i} {i} {graph.tensor_name(i)}{INTEGER_SIDE * (i in outer)} \n" for i in graph.shapes).encode()
