"""The options of TI's compiler, as `compile_options.json` holds them."""

import json
import re
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from qemu_tidl.errors import TidlError
from qemu_tidl.targets.c7x.record import Options

FILE = "compile_options.json"

# With any of these the compiler cuts the network, or quantizes it, in a way that is not emulated.
_NOT_EMULATED = ("deny_list", "allow_list", "object_detection", "channel_wise_quantization", "mixed_precision_factor")


def most_nodes(prequantized: bool) -> int:
    """In one subgraph, unless an option says otherwise."""
    return 2048 if prequantized else 864


@dataclass(frozen=True)
class Settings:
    bits: int
    firmware: str
    options: Options
    converts_inputs: bool
    converts_outputs: bool
    folds_into_next: bool
    """TI's `pre_batchnorm_fold`."""
    clips_weights: bool
    calibrates_biases: bool
    most_nodes: int
    prototxt: str
    """The name of the file in the model's folder, if the options name one."""
    wide_outputs: frozenset[str]
    wide_weights: frozenset[str]


def parse(content: bytes, soc: str) -> Settings:
    """What is left out has TI's default."""
    try:
        given = {key.removeprefix("advanced_options:"): value for key, value in json.loads(content).items()}
    except (ValueError, AttributeError, RecursionError) as error:
        raise TidlError(f"it is not a JSON object of options ({error}). Write it with json.dump") from None
    for key, value in given.items():
        if key.startswith(_NOT_EMULATED) and str(value).strip() not in ("", "0", "-1", "-1.0", "None", "False"):
            raise TidlError(f"qemu_tidl does not emulate the option {key}. Leave it out")

    def number(key: str, default: int, allowed: Any = (0, 1)) -> int:
        value = given.get(key, default)
        value = int(float(value)) if re.fullmatch(r"\s*[0-9]{1,9}(\.0*)?\s*", str(value)) else value
        if not isinstance(value, int) or value not in allowed:
            shown = f"up to {allowed[-1]:,}" if isinstance(allowed, range) else " or ".join(map(str, allowed))
            raise TidlError(f"its {key} is {value!r:.40}; qemu_tidl emulates {shown}")
        return int(value)

    def names(key: str) -> frozenset[str]:
        return frozenset(re.findall(r"[^\s,]+", str(given.get(key, ""))))

    level, scale_type = number("accuracy_level", 1, (0, 1, 2, 9)), number("quantization_scale_type", 0, (0, 1, 4))
    prequantized, converters = bool(number("prequantized_model", 0)), number("add_data_convert_ops", 0, (0, 1, 2, 3))
    by_option = level == 9 or (scale_type == 4 and level != 2)
    keeps_scales = scale_type != 4 and (level == 0 or (level == 9 and number("bias_clipping", 0) == 1))
    return Settings(
        number("tensor_bits", 8, (8, 16)),
        str(given.get("c7x_firmware_version") or "11_02_04_00"),
        Options(scale_type, keeps_scales, prequantized, soc),
        converts_inputs=bool(converters & 1),
        converts_outputs=bool(converters & 2),
        folds_into_next=scale_type != 4 and number("pre_batchnorm_fold", 1) == 1,
        clips_weights=scale_type != 4 and (level == 1 or (level == 9 and number("weight_clipping", 1) == 1)),
        calibrates_biases=number("bias_calibration", 1) == 1 if by_option else level != 0,
        most_nodes=number("max_num_subgraph_nodes", most_nodes(prequantized), range(10**9)),
        prototxt=PureWindowsPath(str(given.get("quant_params_proto_path") or "")).name,
        wide_outputs=names("output_feature_16bit_names_list"),
        wide_weights=names("params_16bit_names_list"),
    )
