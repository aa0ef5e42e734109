"""Find two faulty layers among 66 pairs of dumps: the import tool's .y files against an EVE's .bin files.

The board is simulated. It ignores the dilation of two convolutions that the net file sets to the dense kernel.
A plain binary diff of the two folders would flag every signed tensor as well.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

import qemu_tidl as qt
from qemu_tidl.analysis.compare.replay import without_dilation
from qemu_tidl.reports.comparison import show_comparison

FAULTY = (47, 63)


class Block(nn.Module):
    """MobileNetV2's inverted residual."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1, expansion: int = 6) -> None:
        super().__init__()
        hidden = inputs * expansion
        self.body = nn.Sequential(
            *([qt.nn.ConvBnReLU2d(inputs, hidden, 1)] if expansion > 1 else []),
            qt.nn.ConvBnReLU2d(hidden, hidden, 3, stride, 1, groups=hidden),
            qt.nn.ConvBn2d(hidden, outputs, 1),
        )
        self.add = qt.nn.Add() if stride == 1 else None

    def forward(self, x: Tensor) -> Tensor:
        return self.add(x, self.body(x)) if self.add else self.body(x)


def decoder_stage(conv: nn.Module, channels: int) -> nn.Sequential:
    """As TI imports it from Caffe: Deconvolution, BatchNorm, Scale and ReLU stay four layers."""
    deconv = qt.nn.ConvTranspose2d(channels, channels, 4, 2, 1, groups=channels, bias=False)
    return nn.Sequential(conv, deconv, qt.nn.BatchNorm2d(channels), qt.nn.BatchNorm2d(channels), qt.nn.ReLU())


class Network(nn.Module):
    """A trunk (tensors 1 to 41), a decoder (42 to 62) and a second head (63 to 66)."""

    def __init__(self) -> None:
        super().__init__()
        self.input = qt.nn.Input(range=(0, 1))
        self.trunk = nn.Sequential(
            qt.nn.ConvBn2d(3, 8, 3, 2, 1),
            Block(8, 8, expansion=1),
            *(Block(8, 16, 2), Block(16, 16)),
            *(Block(16, 24, 2), Block(24, 24), Block(24, 24)),
            *(Block(24, 32, 2), Block(32, 32), Block(32, 32), Block(32, 32), Block(32, 32)),
        )
        self.decoder = nn.Sequential(
            decoder_stage(qt.nn.ConvBnReLU2d(32, 32, 1), 32),
            decoder_stage(qt.nn.ConvBnReLU2d(32, 24, 3, padding=2, dilation=2), 24),
            decoder_stage(qt.nn.ConvBnReLU2d(24, 16, 3, padding=1), 16),
            decoder_stage(qt.nn.ConvBnReLU2d(16, 8, 3, padding=1), 8),
            qt.nn.Conv2d(8, 2, 3, padding=1),
        )
        self.head = nn.Sequential(
            qt.nn.ConvBnReLU2d(32, 32, 3, padding=2, dilation=2),
            qt.nn.ConvBnReLU2d(32, 32, 1),
            qt.nn.ConvBnReLU2d(32, 16, 1),
            qt.nn.Conv2d(16, 4, 1),
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features = self.trunk(self.input(x))
        return self.decoder(features), self.head(features)


def write_dumps(folder: Path, size: int) -> None:
    """Write `net.bin` and `params.bin`, the PC's dumps into `import`, and the board's into `board`."""
    torch.manual_seed(0)
    frames, model = torch.rand(2, 3, size, size), Network()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(frames)  # gives the BatchNorms their statistics
        # A BatchNorm with no weights hides the first error from the output, which then matches and proves nothing.
        scale = model.get_submodule("decoder.2.2")
        scale.get_parameter("weight").zero_()
        scale.get_parameter("bias").fill_(1)
    qt.calibrate(model, [frames], methods=(), progress=False)
    network = qt.load(qt.export(model.eval(), frames, folder / "export").folder).network

    layers = zip(network.graph.layers, network.records, strict=True)
    records = tuple(replace(record, dense_kernel=layer.outputs[0] in FAULTY) for layer, record in layers)
    pc = qt.Program(replace(network, records=records))
    pc.save(folder / "net.bin", folder / "params.bin")
    frame = (frames[0] * 255).round().numpy()
    pc.run(frame).save(folder / "import")

    for data_id in FAULTY:
        network = without_dilation(network, network.graph.producers[data_id])
    (folder / "board").mkdir(exist_ok=True)
    for data_id, tensor in qt.Program(network).run(frame).items():
        _, height, width = tensor.values.shape
        if data_id:  # the board does not dump its input
            tensor.values.tofile(folder / "board" / f"trace_dump_{data_id}_{width}x{height}.bin")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="out/compare_dumps")
    parser.add_argument("--size", type=int, default=320, help="the frame's side, a multiple of 16")
    options = parser.parse_args()
    out = options.out
    write_dumps(out, options.size)
    print(f"qemu-tidl compare {out / 'import'} {out / 'board'} --net {out / 'net.bin'} --params {out / 'params.bin'}\n")
    show_comparison(qt.compare(out / "import", out / "board", net=out / "net.bin", params=out / "params.bin"))


if __name__ == "__main__":
    main()
