"""TIDL 1.x in plain 64-bit integers, straight from the two files. It shares no code with the package."""

import math
import struct
from itertools import product

import numpy as np

DATA, CONV, POOL, ELTWISE, INNER, SOFTMAX, SCALE = 0, 1, 2, 5, 6, 7, 8
DECONV, CONCAT, SLICE, CROP, FLATTEN, ARGMAX = 11, 12, 14, 15, 16, 18


def nearest(a, b):
    return (2 * a + b) // (2 * b)


def shift(a, bits):
    return (a + (1 << bits - 1)) >> bits


def windows(x, kernel, stride, pad, dilation, size, fill):
    """For each tap of the kernel, the pixels under it at every output position."""
    x = np.pad(x, [(0, 0), (pad[0], 32), (pad[1], 32)], constant_values=fill)
    for i, j in product(range(kernel[0]), range(kernel[1])):
        yield i, j, x[:, i * dilation[0] :: stride[0], j * dilation[1] :: stride[1]][:, : size[0], : size[1]]


class Reference:
    def __init__(self, net, params):
        assert len(net) == 484384
        words = struct.unpack(f"<{len(net) // 4}i", net)
        self.layers = [words[8 + 473 * i :][:473] for i in range(words[0])]
        self.code = "u1" if words[1] == 1 else "<u2"
        self.params = params

    def take(self, dtype, *shape):
        values = np.frombuffer(self.params, dtype, math.prod(shape), self.offset)
        self.offset += values.nbytes
        return values.astype(np.int64).reshape(shape)

    def run(self, *frames):
        """Values and Q by data id. `self.seen` then holds each layer's accumulator range."""
        self.offset, self.seen, frames = 0, {}, list(frames)
        values, qs = {}, {}
        for layer in self.layers:
            inputs = [layer[53 + 13 * i] for i in range(layer[51])]
            outputs = [layer[261 + 13 * i :][:13] for i in range(layer[52])]
            if layer[50] == DATA:
                if outputs:
                    values[outputs[0][0]], qs[outputs[0][0]] = frames.pop(0).astype(np.int64), outputs[0][3]
                continue
            results, q = self.layer(layer, [values[i] for i in inputs], [qs[i] for i in inputs], outputs)
            for output, result in zip(outputs, results, strict=True):
                values[output[0]], qs[output[0]] = result.reshape(output[10:]), q
        assert self.offset == len(self.params)
        return values, qs

    def layer(self, p, xs, qs, outputs):
        kind, x, out = p[50], xs[0], outputs[0]
        if kind == SLICE:
            return np.split(x, np.cumsum([output[10] for output in outputs])[:-1]), qs[0]
        if kind == FLATTEN:
            return [x], qs[0]
        if kind == CROP:
            return [x[:, p[4] :, p[3] :][:, : out[11], : out[12]]], qs[0]
        if kind == ARGMAX:
            return [len(x) - 1 - x[::-1].argmax(0)], 256
        if kind == SOFTMAX:
            odds = np.exp((x - x.max()) * (255 / qs[0]))
            return [np.floor(255 * odds / odds.sum()).astype(np.int64)], 65280
        if kind == POOL and p[1] == 0:
            if p[2] == 0:
                return [x.max((1, 2))], qs[0]
            taps = windows(x, (p[3], p[2]), (p[5], p[4]), (p[7], p[6]), (1, 1), out[11:], -128)
            return [np.max([pixels for _, _, pixels in taps], 0)], qs[0]

        acc, scale, relu = self.accumulate(p, xs, qs, out)
        if relu is not None:
            enabled, slope_q, zero, relu_kind = (p[relu], *p[relu + (19 if kind in (CONV, DECONV) else 8) :][:3])
            if relu_kind == 1:
                slope = np.trunc(256 * (self.take(self.code, len(acc), 1, 1) - zero) / slope_q).astype(np.int64)
                acc = np.where(acc < 0, acc * slope >> 8, acc)
            elif enabled:
                acc = acc.clip(0, -(-6 * scale // 65536) if relu_kind == 2 else None)
        self.seen[out[0]] = int(acc.min()), int(acc.max())
        low, top = (-128, 127) if out[1] else (0, 255)
        reach = max(-out[4], out[5], 1)
        if kind == CONCAT:
            reach = top * int(255 / ((min(qs) - 1) / min(qs) + 0.001))
        y = shift(acc * max(1, nearest(top * 65536, reach)), 16).clip(low, top)
        if kind == CONV and p[27]:
            taps = [pixels for _, _, pixels in windows(y, (2, 2), (2, 2), (0, 0), (1, 1), out[11:], 0)]
            y = shift(sum(taps), 2) if p[31] else np.max(taps, 0)
        return [y], max(1, nearest(scale, nearest(256 * reach, top)))

    def accumulate(self, p, xs, qs, out):
        """The accumulators, their scale, and the index of the word that enables ReLU."""
        kind, x = p[50], xs[0]
        if kind == POOL:
            return self.average(p, x, out), qs[0] << 20, None
        if kind == CONCAT:
            parts = [part * int(255 / ((q - 1) / min(qs) + 0.001)) for part, q in zip(xs, qs, strict=True)]
            return np.concatenate(parts, 2 * p[0]), min(qs) * 255 * 256, None
        if kind == ELTWISE:
            if p[5] == 0:
                return xs[0] * xs[1], sum(qs) << 16, 25
            a, b = (part * (256 * max(qs) // q) for part, q in zip(xs, qs, strict=True))
            return a + b if p[5] == 1 else np.maximum(a, b), max(qs) << 16, 25
        if kind == INNER:
            acc = (self.take(self.code, p[10], p[9]) - p[12]) @ x.reshape(-1, 1)
            acc, weight_q, bias_q, relu = acc[..., None], p[11], p[13], 17
        elif kind == SCALE:
            acc, weight_q, bias_q, relu = x * (self.take(self.code, p[8], 1, 1) - p[13]), p[12], p[9], 14
        else:
            acc, weight_q, bias_q, relu = self.convolve(p, x), p[20], p[22] * p[26], 28
        if bias_q:
            acc = acc + shift(self.take("<i2", len(acc), 1, 1) * (qs[0] * weight_q // bias_q), 8)
        return acc, qs[0] * weight_q, relu

    def convolve(self, p, x):
        groups, kernel, stride, dilation, pad = (p[11], (p[13], p[12]), (p[15], p[14]), (p[17], p[16]), (p[19], p[18]))
        weight = self.take(self.code, groups, p[10] // groups, p[9] // groups, *kernel) - p[21]
        if p[50] == DECONV:
            full = np.zeros((len(x), 2 * x.shape[1] + kernel[0] - 2, 2 * x.shape[2] + kernel[1] - 2), np.int64)
            for i, j in product(range(kernel[0]), range(kernel[1])):
                full[:, i::2, j::2][:, : x.shape[1], : x.shape[2]] += x * weight[..., i, j]
            return full[:, pad[0] : full.shape[1] - pad[0], pad[1] : full.shape[2] - pad[1]]
        size = [(x.shape[1 + a] + 2 * pad[a] - dilation[a] * (kernel[a] - 1) - 1) // stride[a] + 1 for a in (0, 1)]
        taps = windows(x, kernel, stride, pad, dilation, size, 0)
        acc = sum(weight[..., i, j] @ pixels.reshape(groups, p[9] // groups, -1) for i, j, pixels in taps)
        return acc.reshape(p[10], *size)

    def average(self, p, x, out):
        if p[2] == 0:
            return x.sum((1, 2)) * (4096 // x[0].size)
        geometry = (p[3], p[2]), (p[5], p[4])
        total = sum(pixels for _, _, pixels in windows(x, *geometry, (p[7], p[6]), (1, 1), out[11:], 0))
        padded = np.ones((1, x.shape[1] + 2 * p[7], x.shape[2] + 2 * p[6]), np.int64)
        return total * (4096 // sum(pixels for _, _, pixels in windows(padded, *geometry, (0, 0), (1, 1), out[11:], 0)))
