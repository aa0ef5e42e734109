"""Find the graph of a model that is built from drop-ins, by running it in float. So any control flow works."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch import Tensor

from qemu_tidl.engine.device_model import DeviceModel
from qemu_tidl.engine.fixed_tensor import REAL, FixedTensor
from qemu_tidl.engine.node import Node
from qemu_tidl.nn.work import WorkCounter


@dataclass
class Tape:
    arguments: Sequence[Tensor] = ()
    """What the model itself was called with."""
    nodes: list[Node] = field(default_factory=list)
    tensors: list[FixedTensor] = field(default_factory=list)
    """By data id."""
    entries: dict[int, Tensor] = field(default_factory=dict)
    """For each input of the device, the real tensor that it came from."""
    exits: list[tuple[FixedTensor, Tensor]] = field(default_factory=list)
    """What `qt.nn.Output` handed to the host, and as which real tensor."""
    last_float_op: str = ""
    on_device: WorkCounter = field(default_factory=WorkCounter)

    def run(self, model: DeviceModel, inputs: dict[int, FixedTensor]) -> dict[int, FixedTensor]:
        """Run one module's layers in float, and note them. Returns its tensors by its own data ids."""
        with self.on_device:
            values = model.in_float({data_id: x.values for data_id, x in inputs.items()})
        numbers = {data_id: x.data_id for data_id, x in inputs.items() if x.data_id >= 0}
        for node in model.nodes:
            if node.layer.outputs[0] not in numbers:
                for data_id in node.layer.outputs:
                    tensor = model.tensor(data_id, values[data_id], REAL, inputs)
                    numbers[data_id] = tensor.data_id = len(self.tensors)
                    self.tensors.append(tensor)
                self.nodes.append(node.rewired(numbers))
        return {data_id: self.tensors[number] for data_id, number in numbers.items()}


active_tape: ContextVar[Tape | None] = ContextVar("active_tape", default=None)


@contextmanager
def taping(tape: Tape | None) -> Iterator[None]:
    token = active_tape.set(tape)
    try:
        yield
    finally:
        active_tape.reset(token)


def run_alone(model: DeviceModel, inputs: Sequence[FixedTensor]) -> list[FixedTensor]:
    """Run the few layers of one module."""
    tape, by_id = active_tape.get(), dict(zip(model.graph.inputs, inputs, strict=True))
    return [*map(tape.run(model, by_id).__getitem__, model.graph.outputs)] if tape else model(by_id)
