"""Every tensor of one frame."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qemu_tidl.files import PathLike
from qemu_tidl.fixed.format import Format
from qemu_tidl.targets.base import Evidence, Network
from qemu_tidl.targets.folder import write_outputs


@dataclass(frozen=True, eq=False)
class TracedTensor:
    name: str
    values: np.ndarray
    """Integers, C x H x W."""
    format: Format
    evidence: Evidence
    """The weakest rule that these values have passed through."""
    saturated: int | None = None
    """How many values the layer's range cut off. Only streams count them."""

    @property
    def scale(self) -> float:
        """`real = (values - format.zero_point) * scale`."""
        return self.format.scale

    @property
    def real(self) -> np.ndarray:
        return self.format.to_real(self.values)


class Trace(Mapping[int, TracedTensor]):
    """Tensors by data id. Indexing also takes a layer's name, or that of a module or node that merged into it."""

    def __init__(self, network: Network, tensors: dict[int, TracedTensor]) -> None:
        self.network, self._tensors = network, tensors

    def __getitem__(self, key: int | str) -> TracedTensor:
        if isinstance(key, str):
            layers = (layer for layer in self.network.graph.layers if layer.outputs[0] in self._tensors)
            by_source = {source: self._tensors[layer.outputs[0]] for layer in layers for source in layer.sources}
            return (by_source | {tensor.name: tensor for tensor in self._tensors.values()})[key]
        return self._tensors[key]

    def __iter__(self) -> Iterator[int]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    @property
    def outputs(self) -> list[TracedTensor]:
        return [self[data_id] for data_id in self.network.graph.outputs if data_id in self._tensors]

    def output_bytes(self) -> bytes:
        """The outputs back to back, as TI's tools write them."""
        return b"".join(tensor.values.tobytes() for tensor in self.outputs)

    def files(self) -> dict[str, bytes]:
        """One file per tensor, named and encoded as TI's tools dump it on a PC."""
        return dict(self.network.target.trace_file(data_id, tensor.values) for data_id, tensor in self.items())

    def save(self, folder: PathLike) -> None:
        write_outputs({Path(folder, name): content for name, content in self.files().items()})
