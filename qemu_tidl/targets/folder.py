"""An export folder's manifest, and reading a network from a folder or from TI's files."""

import json
from dataclasses import asdict, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.files import PathLike, read_bytes
from qemu_tidl.graph.graph import Graph
from qemu_tidl.targets.base import Network, Target
from qemu_tidl.targets.c7x import C7x
from qemu_tidl.targets.eve.target import Eve, read_files

MANIFEST = "manifest.json"
TRACES = "traces"
FORMAT_VERSION = 1
TARGETS: dict[str, type[Target]] = {target.name: target for target in (Eve, C7x)}

_MAX_MANIFEST_BYTES = 1 << 24


def target_to_json(target: Target) -> dict[str, Any]:
    """As manifests and checkpoints store it."""
    return {"name": target.name, **asdict(target)}  # type: ignore[call-overload]


def target_from_json(stored: Any) -> Target:
    settings = dict(stored)
    return TARGETS[settings.pop("name")](**settings)


def manifest(network: Network, files: dict[str, bytes], preprocessing: dict[str, Any] | None = None) -> bytes:
    """Names, signs and scales, which TI's files lack, and a checksum of each file that goes with them."""
    graph = network.graph
    tensors = [
        {
            "id": data_id,
            "name": graph.tensor_name(data_id),
            "layer": layer.name,
            "op": layer.description,
            "sources": layer.sources,
            "inputs": layer.inputs,
            "shape": graph.shapes[data_id],
            "signed": kernel.output.signed,
            "bits": kernel.output.bits,
            "scale": kernel.output.scale,
            "zero_point": kernel.output.zero_point,
            "evidence": str(network.evidence[data_id]),
        }
        for layer, kernel in network
        for data_id in layer.outputs
    ]
    inputs = [
        {
            "id": data_id,
            "layout": "planar C x H x W" + (", second plane zeros" if network.has_spare_plane(data_id) else ""),
            "rule": "integer = clamp(floor(real * multiplier + 0.5) + zero_point, low, high)",
            "multiplier": format.inverse_scale,
            "zero_point": format.zero_point,
            "low": format.low,
            "high": format.high,
        }
        for data_id in graph.inputs
        for format in [network.formats[data_id]]
    ]
    content = {
        "format_version": FORMAT_VERSION,
        "target": target_to_json(network.target),
        "inputs": inputs,
        "preprocessing": preprocessing or {},
        "outputs": graph.outputs,
        "tensors": tensors,
        "files": {name: sha256(content).hexdigest() for name, content in files.items()},
    }
    return (json.dumps(content, indent=1) + "\n").encode()


def read_manifest(folder: PathLike) -> dict[str, Any]:
    path = Path(folder, MANIFEST)
    raw = read_bytes(path, _MAX_MANIFEST_BYTES)
    try:
        content = json.loads(raw)
        version = content["format_version"]
        if version == FORMAT_VERSION:
            content["files"] = {name: str(checksum) for name, checksum in content["files"].items()}
            content["target"] = target_from_json(content["target"])
            content["names"] = {
                int(tensor["id"]): (str(tensor["layer"]), tuple(map(str, tensor["sources"])))
                for tensor in content["tensors"]
            }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise TidlError(f"{path}: not the manifest of an export ({error!r}). Export the model again.") from None
    if version != FORMAT_VERSION:
        raise TidlError(
            f"{path}: its format version is {version!r}, and this release reads {FORMAT_VERSION}. Upgrade qemu_tidl."
        )
    return content


def read_network(net: PathLike, params: PathLike | None = None) -> Network:
    """From an export folder, or from a net file, which takes its names from its own manifest if that is beside it."""
    if Path(net).is_dir():
        return _read_folder(Path(net))
    network = read_files(net, params)
    try:
        content = read_manifest(Path(net).parent)
    except TidlError:  # the names are a convenience, and a manifest beside TI's files may be anyone's
        return network
    is_its_own = network.image is not None and sha256(network.image).hexdigest() in content["files"].values()
    return with_names(network, content["names"]) if is_its_own else network


def _read_folder(folder: Path) -> Network:
    content = read_manifest(folder)

    def file(name: str) -> bytes:
        data = read_bytes(folder / name)
        if sha256(data).hexdigest() != content["files"].get(name):
            raise TidlError(f"it is not the file that {MANIFEST} describes. Export the model again")
        return data

    with blame(folder):
        return with_names(content["target"].read(file), content["names"])


def with_names(network: Network, names: dict[int, tuple[str, tuple[str, ...]]]) -> Network:
    """`names` gives, by data id, the name of the layer that writes it and that layer's sources."""
    layers = []
    for layer in network.graph.layers:
        name, sources = names.get(layer.outputs[0], (layer.name, layer.sources))
        layers.append(replace(layer, name=name, sources=sources))
    return replace(network, graph=Graph(tuple(layers), network.graph.outputs))
