"""The quantization-parameter prototxt, which states a range for each of the compiler's layers."""

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

from qemu_tidl.errors import TidlError
from qemu_tidl.targets.c7x.record import Range

FILE = "qparams.prototxt"
MAX_BYTES = 1 << 26

_SCHEMA = """
name: "qparams.proto"
enum_type { name: "Symmetry" value { name: "SYMMETRIC" number: 0 } value { name: "ASYMMETRIC" number: 1 } }
enum_type { name: "Grain" value { name: "PERTENSOR" number: 0 } value { name: "PERCHANNEL" number: 1 } }
message_type {
  name: "Tensor"
  field { name: "min" number: 1 type: TYPE_FLOAT }
  field { name: "max" number: 2 type: TYPE_FLOAT }
  field { name: "size" number: 3 type: TYPE_INT64 }
  field { name: "element_type" number: 4 type: TYPE_STRING }
  field { name: "is_symmetric" number: 5 type: TYPE_BOOL }
  field { name: "scale" number: 6 type: TYPE_DOUBLE label: LABEL_REPEATED }
  field { name: "zero_point" number: 7 type: TYPE_INT32 label: LABEL_REPEATED }
  field { name: "value" number: 8 type: TYPE_FLOAT label: LABEL_REPEATED }
}
message_type {
  name: "Layer"
  field { name: "layer_index" number: 1 type: TYPE_INT64 }
  field { name: "layer_name" number: 2 type: TYPE_STRING }
  field { name: "layer_type" number: 3 type: TYPE_STRING }
  field { name: "bit_depth" number: 4 type: TYPE_INT64 }
  field { name: "outputs" number: 5 type_name: "Tensor" label: LABEL_REPEATED }
  field { name: "weights" number: 6 type_name: "Tensor" label: LABEL_REPEATED }
  field { name: "bias" number: 7 type_name: "Tensor" label: LABEL_REPEATED }
  field { name: "slope" number: 8 type_name: "Tensor" label: LABEL_REPEATED }
}
message_type {
  name: "Network"
  field { name: "num_layers" number: 1 type: TYPE_INT64 }
  field { name: "quant_type" number: 2 type_name: "Symmetry" }
  field { name: "calib_type" number: 3 type_name: "Grain" }
  field { name: "layers" number: 4 type_name: "Layer" label: LABEL_REPEATED }
}
"""


class Entry(NamedTuple):
    name: str
    type: str
    range: Range
    wide_type: str = ""
    """The element type of a 16-bit output in an 8-bit network."""


def encode(entries: Iterable[Entry]) -> bytes:
    """With only the fields that all releases share, apart from an element type."""
    from google.protobuf.text_encoding import CEscape

    lines = [
        f'layers {{ layer_name: "{CEscape(name, as_utf8=False)}" layer_type: "TIDL_{kind}Layer" outputs {{ '
        + f'element_type: "{wide_type}" ' * bool(wide_type)
        + f"min: {low:.9g} max: {high:.9g} }} }}\n"
        for name, kind, (low, high, _), wide_type in entries
    ]
    return f"num_layers: {len(lines)}\n{''.join(lines)}".encode()


def parse(content: bytes) -> Any:
    """The file as a protobuf message, if the tools of 11.02 would read it."""
    from google.protobuf import text_format

    try:
        return text_format.Parse(content.decode("utf-8-sig"), _message_class()())
    except (text_format.ParseError, ValueError) as error:
        raise TidlError(
            f"it does not parse ({error!s:.200}), so the compiler would ignore it and calibrate. Mend that line. "
            "If tools before 11.02 wrote the file, delete its element_type lines"
        ) from None


@cache
def _message_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Network"))
