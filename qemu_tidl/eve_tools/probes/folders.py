"""Each probe as a folder that looks like an export, with the traces of every rival rule beside its own."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from qemu_tidl.errors import TidlError
from qemu_tidl.eve_tools.probes.bench import Probe
from qemu_tidl.eve_tools.probes.catalog import PROBES
from qemu_tidl.files import PathLike, write_files
from qemu_tidl.targets import Eve
from qemu_tidl.targets.folder import MANIFEST, TRACES, manifest

_NOTES = "README.txt"


@dataclass(frozen=True)
class WrittenProbe:
    name: str
    rule: str
    frames: int
    rivals: dict[str, str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def write_probes(folder: PathLike, target: Eve | None = None) -> list[WrittenProbe]:
    """Write every probe into a folder of its own below `folder`. `target` picks the net files' layout."""
    files: dict[Path, bytes] = {}
    written = []
    for name, make in PROBES.items():
        probe, home = make(), Path(folder, name)
        if (home / "net.bin").exists() and not (home / _NOTES).exists():
            raise TidlError(f"{home}: this folder holds another network. Choose another --out.")
        probe = replace(probe, network=replace(probe.network, target=target or Eve()))
        rivals = {rival: words for rival, (words, _) in probe.rivals.items()}
        written.append(WrittenProbe(name, probe.rule, len(probe.frames), rivals))
        contents = _files(probe) | {_NOTES: _notes(written[-1])}
        contents[MANIFEST] = manifest(probe.network, contents)
        files |= {home / file: content for file, content in contents.items()}
    write_files(files)
    return written


def _files(probe: Probe) -> dict[str, bytes]:
    network, traces = probe.network, probe.traces()

    def dumped(folder: str, tensors: dict[int, np.ndarray]) -> dict[str, bytes]:
        named = (network.target.trace_file(data_id, values) for data_id, values in tensors.items())
        return {f"{folder}/{name}": content for name, content in named}

    files = network.target.write(network) | {"infer_config.txt": _config(probe)}
    files["input.bin"] = b"".join(frame.tobytes() for frame in probe.frames)
    files["output.bin"] = b"".join(trace[network.graph.outputs[0]].tobytes() for trace in traces)
    # Each frame overwrites a device's dumps, so the last one's remain.
    files |= dumped(TRACES, traces[-1])
    for name, (_, rival) in probe.rivals.items():
        files |= dumped(f"rivals/{name}", probe.traces(rival)[-1])
    return files


def _config(probe: Probe) -> bytes:
    """An export's inference config, with this probe's frames and history, and with traces on."""
    usual = probe.network.target.companions(probe.network, set())["infer_config.txt"].decode()
    keys = dict(line.split(" = ") for line in usual.splitlines() if not line.startswith("#"))
    own = {
        "numFrames": len(probe.frames),
        "quantHistoryParam1": probe.history.early,
        "quantHistoryParam2": probe.history.late,
        "quantMargin": probe.history.margin,
        "enableTrace": "true",
    }
    return "".join(f"{key} = {value}\n" for key, value in (keys | own).items()).encode()


def _notes(probe: WrittenProbe) -> bytes:
    lines = [
        f"The rule in question: {probe.rule}",
        "",
        "Run infer_config.txt on the board from this folder, and copy its trace_dump files to a folder named board.",
        "The rule holds if this reports a match:",
        "",
        "    qemu-tidl compare . board",
        "",
        "If it does not, put each of these folders in place of the dot, and add --net net.bin:",
        "",
        *(f"    rivals/{name}: {words}" for name, words in probe.rivals.items()),
    ]
    return "".join(f"{line}\n" for line in lines).encode()
