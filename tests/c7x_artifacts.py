"""Artifacts as release 11.02 of TI's compiler lays them out, for an 8-bit network of convolutions, adds and pools."""

import struct

import numpy as np
import torch
from torch import nn

import qemu_tidl as qt
from qemu_tidl.graph import ops
from tests.networks import Function, Join

NET = "subgraph_0_tidl_net.bin"
FIRST, SIZE, TYPE = 176, 1848, 1588
TENSOR = TYPE + 112
DATA, CONVOLUTION, POOLING, ELTWISE, CONVERTER = 0, 1, 2, 5, 29


def exported(folder, target, seed=0, dilation=1):
    torch.manual_seed(seed)
    branches = nn.Conv2d(4, 4, 3, padding=dilation, dilation=dilation), nn.Conv2d(4, 4, 3, padding=1)
    float_model = nn.Sequential(
        nn.Conv2d(3, 4, 3, 2, 1),
        nn.ReLU(),
        Join(*branches, Function(torch.add)),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 5, 1),
        nn.AdaptiveAvgPool2d(1),
    )
    data = torch.randn(2, 3, 12, 16)
    model = qt.calibrate(qt.prepare(float_model, data, target=target), [data], methods=(), progress=False)
    return qt.export(model, data, folder).folder


def write_artifacts(folder, network):
    """`network` has the compiler's data ids, as `qt.load(export, soc=...)` gives them."""
    folder.mkdir(exist_ok=True)
    (folder / NET).write_bytes(image_of(network))
    lines = (f"{i} {i} {network.graph.tensor_name(i)} \n" for i in network.graph.shapes)
    (folder / f"{NET}.layer_info.txt").write_text("".join(lines))
    return folder


def image_of(network):
    graph, scale_type = network.graph, network.target.scale_type
    count = len(graph.layers) + 3
    image = bytearray(-(-(FIRST + count * SIZE) // 64) * 64)
    struct.pack_into("<4i", image, 0, 0x20251208, 0, count, 1)
    struct.pack_into("<i", image, 32, {0: 2, 1: 3, 4: 6}[scale_type])
    struct.pack_into("<i", image, FIRST - 64, len(image))
    starts = iter(range(FIRST, len(image), SIZE))

    def entry(kind, inputs, data_id, shape, element_type):
        start = next(starts)

        def put(offset, code, *values):
            struct.pack_into(f"<{len(values)}{code}", image, start + offset, *values)

        put(TYPE, "i", kind, 0, len(inputs) or -1, -1 if kind == DATA and inputs else 1, *inputs)
        put(TENSOR, "i", data_id, element_type)
        put(TENSOR + 92, "i", 1, 1, 1, *shape)
        return put

    def appended(values, dtype):
        image.extend(content := np.asarray(values).astype(dtype).tobytes())
        return len(image) - len(content)

    entry(DATA, (), 0, graph.shapes[1], 6)
    for layer, record in zip(graph.layers, network.records, strict=True):
        op, formula, stored, (data_id,) = layer.op, record.formula, record.stored, layer.outputs
        kind = {ops.Input: CONVERTER, ops.Conv: CONVOLUTION, ops.Eltwise: ELTWISE}.get(type(op), POOLING)
        put = entry(kind, layer.inputs or (0,), data_id, graph.shapes[data_id], int(formula.output.signed))
        put(TYPE + 4, "i", not record.multiplies)
        put(TENSOR + 32, "f", formula.output.inverse_scale)
        put(TENSOR + 36, "i", formula.output.zero_point)
        if not record.multiplies and op.accumulates:
            put(TENSOR + 68, "i", int(np.ravel(formula.shift)[0]))
        if kind == CONVOLUTION:
            window = op.window
            put(0, "i", appended(formula.weight, "i1"))
            put(44, "i", op.in_channels, op.out_channels, op.groups)
            put(56, "i", *window.kernel, *window.stride, *window.dilation, *window.padding)
            if record.multiplies:
                parts = (stored["bias"], "<i4"), (formula.multiplier, "u1"), (formula.shift, "u1")
                put(24, "i", *(appended(*part) for part in parts))
            else:
                put(4, "i", appended(stored["bias"], "<i2"))
                put(104, "f", stored["weight_scale"], stored["bias_scale"])
                put(140, "i", 1)
        elif kind == ELTWISE:
            put(8, "i", 1)
            if record.multiplies:
                put(120, "B", int(stored["multiplier"]), int(stored["shift"]))
                put(124, "i", int(stored["bias"]))
                put(136, "i", appended(stored["gains"], "i1"))
        elif kind == POOLING:
            put(4, "i", op.kind == "average", *(op.window.kernel + op.window.stride if op.kind == "max" else ()))
    (output,), last = graph.outputs, max(graph.shapes) + 1
    entry(CONVERTER, (output,), last, graph.shapes[output], 6)
    entry(DATA, (last,), 0, (0, 0, 0), 0)
    return bytes(image)
