"""An export folder's manifest, and reading a network from a folder or from TI's files."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Any

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.files import PathLike, read_bytes
from qemu_tidl.graph.graph import Graph
from qemu_tidl.targets.base import ONNX_FILE, Network, Target
from qemu_tidl.targets.c7x import C7x
from qemu_tidl.targets.c7x import folders as c7x_folders
from qemu_tidl.targets.eve.target import Eve, read_files

MANIFEST = "manifest.json"
TRACES = "traces"
FORMAT_VERSIONS = (1, 2)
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
            "signed": formula.output.signed,
            "bits": formula.output.bits,
            "scale": formula.output.scale,
            "zero_point": formula.output.zero_point,
            "evidence": str(network.evidence[data_id]),
        }
        | ({"compiled_name": network.file_name(data_id)} if network.is_compiled else {})
        for layer, formula in network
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
        "format_version": network.target.folder_version,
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
        if version in FORMAT_VERSIONS:
            content["files"] = {name: str(checksum) for name, checksum in content["files"].items()}
            content["target"] = target_from_json(content["target"])
            content["names"] = {
                int(tensor["id"]): (str(tensor["layer"]), tuple(map(str, tensor["sources"])))
                for tensor in content["tensors"]
            }
            content["ids"] = {str(x["compiled_name"]): int(x["id"]) for x in content["tensors"] if "compiled_name" in x}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise TidlError(f"{path}: not the manifest of an export ({error!r}). Export the model again.") from None
    if version not in FORMAT_VERSIONS:
        raise TidlError(
            f"{path}: its format version is {version!r}, and this release reads up to {FORMAT_VERSIONS[-1]}. "
            "Upgrade qemu_tidl."
        )
    return content


def read_network(
    net: PathLike, params: PathLike | None = None, *, soc: str | None = None, to_run: bool = False
) -> Network:
    """From an export folder, from what TIDL-RT's compiler reads or writes, or from the files of TIDL 1.x.

    Args:
        soc: read a folder as TI's compiler for this SoC would, even if it is an export.
        to_run: refuse a TIDL 1.x net file without its parameters.
    """
    path = Path(net)
    if path.is_dir() and (path / MANIFEST).exists() and not soc:
        return _read_folder(path)
    if c7x_folders.holds_model(path):
        return c7x_folders.read_model(path, soc)
    if compiled := c7x_folders.net_file(path):
        return c7x_folders.read_net(compiled, soc)
    if soc:
        raise TidlError(
            f"{net}: a SoC goes with a folder of {ONNX_FILE} and compile_options.json, or with TIDL-RT's net file, "
            "and this is neither. Check the path, or leave the SoC out."
        )
    if path.is_dir():
        raise TidlError(
            f"{net}: it has no {MANIFEST}, compile_options.json or *_tidl_net.bin. "
            "Name an export folder, a folder for TI's compiler, or that compiler's artifacts."
        )
    if to_run and params is None:
        raise TidlError(f"{net}: not an export folder. To load a TIDL 1.x net file, name its parameter file too.")
    return _read_pair(net, params)


def _read_pair(net: PathLike, params: PathLike | None) -> Network:
    """The layers take their names from the net file's own manifest, if that is beside it."""
    network = read_files(net, params)
    try:
        content = read_manifest(Path(net).parent)
    except TidlError:  # the names are a convenience, and a manifest beside TI's files may be anyone's
        return network
    is_its_own = network.image is not None and sha256(network.image).hexdigest() in content["files"].values()
    return with_names(network, content["names"]) if is_its_own else network


def _read_folder(folder: Path) -> Network:
    content = read_manifest(folder)
    target = content["target"]

    def file(name: str) -> bytes:
        data = read_bytes(folder / name)
        if sha256(data).hexdigest() != content["files"].get(name):
            raise TidlError(f"it is not the file that {MANIFEST} describes. Export the model again")
        return data

    with blame(folder):
        if content["format_version"] < target.folder_version:
            from qemu_tidl.targets.c7x import format_1  # onnx is slow to import

            return with_names(format_1.read(target, file, content), content["names"])
        network = target.read(file)
        ids = {
            i: content["ids"][name] for i in network.graph.shapes if (name := network.file_name(i)) in content["ids"]
        }
        return with_names(with_ids(network, ids, max(content["names"]) + 1) if ids else network, content["names"])


def with_ids(network: Network, ids: Mapping[int, int], first_spare: int) -> Network:
    """The tensors that `ids` leaves out are numbered from `first_spare`."""
    graph, spare = network.graph, count(first_spare)
    new = {data_id: ids[data_id] if data_id in ids else next(spare) for data_id in graph.shapes}
    layers = (
        replace(layer, inputs=tuple(new[i] for i in layer.inputs), outputs=tuple(new[i] for i in layer.outputs))
        for layer in graph.layers
    )
    names = {new[data_id]: network.file_name(data_id) for data_id in graph.shapes}
    return replace(network, graph=Graph(tuple(layers), tuple(new[i] for i in graph.outputs)), file_names=names)


def with_names(network: Network, names: Mapping[int, tuple[str, tuple[str, ...]]]) -> Network:
    """`names` gives, by data id, the name of the layer that writes it and that layer's sources."""
    layers = []
    for layer in network.graph.layers:
        name, sources = names.get(layer.outputs[0], (layer.name, layer.sources))
        layers.append(replace(layer, name=name, sources=sources))
    return replace(network, graph=Graph(tuple(layers), network.graph.outputs))
