"""An export folder's manifest, and reading a network from a folder or from TI's files."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Any

from qemu_tidl.errors import TidlError, blame
from qemu_tidl.files import PathLike, read_bytes, write_files
from qemu_tidl.graph.graph import Graph
from qemu_tidl.targets.base import ONNX_FILE, Network, Target
from qemu_tidl.targets.c7x import C7x
from qemu_tidl.targets.c7x import folders as c7x_folders
from qemu_tidl.targets.eve.target import Eve, read_files

MANIFEST = "manifest.json"
TRACES = "traces"
GOLDEN_INPUT = "input.bin"
FORMAT_VERSIONS = (1, 2)
TARGETS: dict[str, type[Target]] = {target.name: target for target in (Eve, C7x)}

_MAX_MANIFEST_BYTES = 1 << 24
_UP, _AWAY = "floor(real * multiplier + 0.5)", "sign(real) * floor(abs(real) * multiplier + 0.5)"


def target_to_json(target: Target) -> dict[str, Any]:
    """As manifests and checkpoints store it."""
    return {"name": target.name, **asdict(target)}  # type: ignore[call-overload]


def target_from_json(stored: Any) -> Target:
    settings = dict(stored)
    return TARGETS[settings.pop("name")](**settings)


def manifest(network: Network, files: dict[str, bytes], **entries: Any) -> bytes:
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
        | ({"unit": formula.output.unit} if formula.output.unit != 1 else {})
        | ({"compiled_name": network.file_name(data_id)} if network.is_compiled else {})
        for layer, formula in network
        for data_id in layer.outputs
    ]
    inputs = [
        {
            "id": data_id,
            "layout": "planar C x H x W" + (", second plane zeros" if network.has_spare_plane(data_id) else ""),
            "rule": f"integer = clamp({_AWAY if formula.ties_away else _UP} + zero_point, low, high)",
            "multiplier": formula.gains[0] if formula.gains else format.multiplier,
            "zero_point": format.zero_point,
            "low": format.low,
            "high": format.high,
        }
        for data_id in graph.inputs
        for formula in [network.input_formula(data_id)]
        for format in [formula.output]
    ]
    content = {
        "format_version": network.target.folder_version,
        "target": target_to_json(network.target),
        "inputs": inputs,
        **entries,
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
            content["units"] = {int(x["id"]): _unit(x["unit"]) for x in content["tensors"] if "unit" in x}
            content["ids"] = {str(x["compiled_name"]): int(x["id"]) for x in content["tensors"] if "compiled_name" in x}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise TidlError(f"{path}: not the manifest of an export ({error!r}). Export the model again.") from None
    if version not in FORMAT_VERSIONS:
        raise TidlError(
            f"{path}: its format version is {version!r}, and this release reads up to {FORMAT_VERSIONS[-1]}. "
            "Upgrade qemu_tidl."
        )
    return content


def _unit(stored: Any) -> float:
    if not 2.0**-126 < float(stored) < 2.0**126:
        raise ValueError(f"a unit of {stored}")
    return float(stored)


def sealed_file(folder: Path, manifest: Mapping[str, Any], name: str) -> bytes:
    content = read_bytes(folder / name)
    if sha256(content).hexdigest() != manifest["files"].get(name):
        raise TidlError(f"it is not the file that {MANIFEST} describes. Export the model again")
    return content


def export_of(path: Path) -> Path | None:
    """The export folder that holds this file among its own, or among its traces."""
    path = path.resolve()
    folder = path.parents[1] if path.parent.name == TRACES else path.parent
    try:
        listed = read_manifest(folder)["files"]
    except TidlError:  # a manifest beside TI's files may be anyone's
        return None
    return folder if path.parent != folder or path.name in (MANIFEST, *listed) else None


def write_outputs(files: Mapping[Path, Any], **options: Any) -> None:
    """`write_files` for all but an export, whose files no other command may change."""
    owners = {folder: export_of(folder / MANIFEST) for folder in {path.parent for path in files}}
    inputs = {Path(path).resolve() for path in options.get("inputs", ())}  # which `write_files` refuses as that
    for path, content in files.items():
        is_golden = path.resolve().parent.name == TRACES
        is_same = not is_golden and path.is_file() and owners[path.parent] and read_bytes(path) == content
        if (
            (owners[path.parent] or is_golden)
            and not is_same
            and path.resolve() not in inputs
            and (folder := export_of(path))
        ):
            raise TidlError(f"{path}: this would change the export in {folder}. Choose another name or folder.")
    write_files(files, **options)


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
    if path.suffix.lower() in (".prototxt", ".caffemodel"):
        raise TidlError(f"{net}: this is a Caffe model, which qemu_tidl does not read. Convert it to ONNX.")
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
    """The layers take their names and units from the net file's own manifest, if that is beside it."""
    network = read_files(net, params)
    try:
        content = read_manifest(Path(net).parent)
    except TidlError:  # the names are a convenience, and a manifest beside TI's files may be anyone's
        return network
    is_its_own = network.image is not None and sha256(network.image).hexdigest() in content["files"].values()
    return _described(network, content) if is_its_own else network


def _described(network: Network, content: Mapping[str, Any]) -> Network:
    units = {data_id: unit for data_id, unit in content["units"].items() if data_id in network.graph.shapes}
    return replace(with_names(network, content["names"]), units=units)


def _read_folder(folder: Path) -> Network:
    content = read_manifest(folder)
    target, file = content["target"], partial(sealed_file, folder, content)
    with blame(folder):
        if content["format_version"] < target.folder_version:
            from qemu_tidl.targets.c7x import format_1  # onnx is slow to import

            return with_names(format_1.read(target, file, content), content["names"])
        network = target.read(file)
        ids = {
            i: content["ids"][name] for i in network.graph.shapes if (name := network.file_name(i)) in content["ids"]
        }
        return _described(with_ids(network, ids, max(content["names"]) + 1) if ids else network, content)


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
