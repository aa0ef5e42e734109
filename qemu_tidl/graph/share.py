"""How much of a model stays on the host."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HostShare:
    """Of the model's convolutions and linear layers, and of their MACs per frame."""

    layers: int = 0
    all_layers: int = 0
    macs: int = 0
    all_macs: int = 0

    def __str__(self) -> str:
        if not self.layers:
            return "No convolution or linear layer is left on the host."
        return (
            f"The host runs {self.layers} of {self.all_layers} convolutions and linear layers "
            f"({self.layers / self.all_layers:.0%}), and {self.macs / max(self.all_macs, 1):.0%} of the MACs."
        )
