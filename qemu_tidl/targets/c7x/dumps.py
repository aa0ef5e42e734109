"""The traces of TIDL-RT, and the quantization prototxt that gives their types and scales."""

import re
from math import isfinite, prod

import numpy as np

from qemu_tidl.errors import TidlError
from qemu_tidl.targets.dumps import DumpName, Family, TensorNote

FAMILY = Family(
    border=0,
    has_zero_points=True,
    renumbers=True,
    gain_advice="The compiler chose another scale for this tensor. Compile with the options of the export, "
    "and look the tensor up in the prototxt that quant_params_proto_path names.",
    dilation_advice="Check that the model which was compiled gives this convolution its dilation.",
    unknown_advice="Run the same artifacts in TI's host emulation: if that differs from the board, report it to TI; "
    "if not, check the compile options and the firmware version.",
    traces_pools_in_part=True,
)

_ENDING = r"_(\d{5})x(\d{5})(\.y|_float\.bin)$"
# The later form first, since its last fields also read as the form of release 8.6.
_NAMES = [
    re.compile(r"(\d{4})_(\d{4}_\d{4}_\d{5}_\d{5})" + _ENDING, re.IGNORECASE),
    re.compile(r"(\d{4})_(\d{5}_\d{5})" + _ENDING, re.IGNORECASE),
]
ELEMENT_TYPES = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "uint64", "int64"]
_TYPES = {key: name for code, name in enumerate(ELEMENT_TYPES) for key in (str(code), name)} | {"float": "float32"}
_TOKEN = re.compile(r'#.*|\b(\w+)\s*(?:(?::\s*)?(\{)|:[\s\[]*(?:"([^"\n]*)"|([\w.+-]+)))|(\})')


def parse_name(name: str) -> DumpName | None:
    """`<id>_<N>_<C>_<W>x<H>`, from 9.0 with two more dimensions before C. All of those count as channels."""
    for pattern in _NAMES:
        if match := pattern.search(name):
            data_id, leading, width, height, suffix = match.groups()
            channels = prod(map(int, leading.split("_")))
            return DumpName(FAMILY, int(data_id), (int(height), int(width)), channels, real=suffix[0] == "_")
    return None


def parse_prototxt(text: str) -> dict[str, TensorNote]:
    """Each tensor's type and scale by name."""
    return {name: _note(layer) for name, layer in prototxt_layers(text).items() if "element_type" in layer}


def prototxt_layers(text: str) -> dict[str, dict[str, str]]:
    """By name, each layer's own fields and its first output's (`min`, `max`, `scale`, ...).

    Unlike `prototxt.parse`, which gives one release's verdict, it takes the file of any release.
    """
    layers: list[dict[str, str]] = []
    path: list[str] = []
    for token in _TOKEN.finditer(text):
        key, opens, quoted, bare, closes = token.groups()
        if opens:
            path.append(key)
            if path == ["layers"]:
                layers.append({})
        elif closes:
            del path[-1:]
        elif key and path in (["layers"], ["layers", "outputs"]):
            layers[-1].setdefault(key, bare or quoted)
    if layers and path:
        raise TidlError("it ends in the middle of a layer. Copy it again")
    # The first of a name wins, since an output layer repeats the name of its input.
    return {layer["layer_name"]: layer for layer in reversed(layers) if "layer_name" in layer}


def _note(layer: dict[str, str]) -> TensorNote:
    try:
        dtype = np.dtype(_TYPES[layer["element_type"].lower()])
        scale, zero_point = float(layer.get("scale", 0)), int(np.int32(layer.get("zero_point", 0)))
    except (ValueError, KeyError, OverflowError):
        raise TidlError(
            f"layer '{layer['layer_name']}' has an element_type, scale or zero_point that cannot be read. "
            "Use the file as the compiler wrote it"
        ) from None
    return TensorNote(
        dtype=dtype, inverse_scale=scale if isfinite(scale) and scale > 0 else None, zero_point=zero_point
    )
