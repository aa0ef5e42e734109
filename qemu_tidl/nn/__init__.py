"""Drop-in layers that compute what the device computes.

Each takes torch's constructor arguments and loads torch's `state_dict`. Each is one layer on the device, with
its own rounding, so prefer the merged forms, or let `qt.prepare` merge a float model.
"""

from qemu_tidl.nn.boundary import Input, Output
from qemu_tidl.nn.conv import (
    Conv2d,
    ConvBn2d,
    ConvBnReLU2d,
    ConvReLU2d,
    ConvTranspose2d,
    ConvTransposeBn2d,
    ConvTransposeBnReLU2d,
)
from qemu_tidl.nn.joins import Add, AddReLU, Concat, MatMul, Maximum, Minimum, Multiply
from qemu_tidl.nn.linear import ArgMax, LayerNorm, Linear, LinearReLU, Softmax
from qemu_tidl.nn.pools import AdaptiveAvgPool2d, AdaptiveMaxPool2d, AvgPool2d, MaxPool2d
from qemu_tidl.nn.rearranging import ChannelShuffle, Permute, PixelShuffle, PixelUnshuffle, Reshape, ZeroPad2d
from qemu_tidl.nn.reshaping import Crop, Dropout, Dropout2d, Flatten, Slice, Upsample
from qemu_tidl.nn.scale import BatchNorm2d, BnReLU2d, LeakyReLU, PReLU, ReLU, ReLU6
from qemu_tidl.nn.tables import ELU, GELU, Hardsigmoid, Hardswish, Mish, Sigmoid, SiLU, Tanh

__all__ = [
    "ELU",
    "GELU",
    "AdaptiveAvgPool2d",
    "AdaptiveMaxPool2d",
    "Add",
    "AddReLU",
    "ArgMax",
    "AvgPool2d",
    "BatchNorm2d",
    "BnReLU2d",
    "ChannelShuffle",
    "Concat",
    "Conv2d",
    "ConvBn2d",
    "ConvBnReLU2d",
    "ConvReLU2d",
    "ConvTranspose2d",
    "ConvTransposeBn2d",
    "ConvTransposeBnReLU2d",
    "Crop",
    "Dropout",
    "Dropout2d",
    "Flatten",
    "Hardsigmoid",
    "Hardswish",
    "Input",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LinearReLU",
    "MatMul",
    "MaxPool2d",
    "Maximum",
    "Minimum",
    "Mish",
    "Multiply",
    "Output",
    "PReLU",
    "Permute",
    "PixelShuffle",
    "PixelUnshuffle",
    "ReLU",
    "ReLU6",
    "Reshape",
    "SiLU",
    "Sigmoid",
    "Slice",
    "Softmax",
    "Tanh",
    "Upsample",
    "ZeroPad2d",
]
