"""TI's compiler and kernels for a C7x export folder, slowly, in plain integers. It shares no code with the package.

It reads the three files that the compiler reads, and treats every ONNX node as the compiler would.
"""

import json
import math
import re
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import helper, numpy_helper

F = np.float32
MOVES = {"Reshape", "Slice", "MaxPool", "nearest"}


def rnd(value):
    return int(math.copysign(math.floor(abs(Fraction(float(value))) + Fraction(1, 2)), value))


def log2_up(value):
    return math.ceil(math.log(value) / math.log(2))


def each(function, *arrays):
    return np.frompyfunc(function, len(arrays), 1)(*arrays)


def limits(bits, signed):
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)


def sat(value, bits, signed=True):
    low, high = limits(bits, signed)
    return max(low, min(high, value))


def rs(value, n):
    return (value + (1 << n - 1)) >> n if n > 0 else value


def quantized(values, scale, bits):
    return each(lambda value: sat(rnd(value), bits), values * F(scale))


def fit(ratio, most=40):
    pairs = [(m, max(0, min(most, rnd(math.log2(m / float(ratio)))))) for m in range(1, 256)]
    return min(pairs, key=lambda pair: abs(ratio - F(pair[0] / 2 ** pair[1])))


def windows(x, node, fill):
    """For each tap, what it sees at each output position."""
    kernel, stride, pad, dilation = (node.get(key, (1, 1)) for key in ("kernel_shape", "strides", "pads", "dilations"))
    far = pad[2:] or pad
    sizes = []
    for axis in (0, 1):
        travel = x.shape[axis + 1] + pad[axis] + far[axis] - dilation[axis] * (kernel[axis] - 1) - 1
        count = (-(-travel // stride[axis]) if node.get("ceil_mode") else travel // stride[axis]) + 1
        sizes.append(count - (node.get("ceil_mode", 0) and (count - 1) * stride[axis] >= x.shape[axis + 1] + pad[axis]))
    padded = np.pad(x, [(0, 0), *((pad[axis], far[axis] + stride[axis]) for axis in (0, 1))], constant_values=fill)
    for i, j in np.ndindex(*kernel):
        seen = padded[:, i * dilation[0] :: stride[0], j * dilation[1] :: stride[1]]
        yield (i, j), seen[:, : sizes[0], : sizes[1]]


def weighted_sums(layer, x, weight, zero):
    node, groups, weight = layer.node, layer.node.get("group", 1), weight.astype(np.int64)
    if layer.kind == "BatchNormalization":
        return x * weight[:, None, None]
    if layer.kind == "ConvTranspose":
        spread = np.zeros((len(x), 2 * x.shape[1] - 1, 2 * x.shape[2] - 1), np.int64)
        spread[:, ::2, ::2] = x
        x, kernel, crop = spread, node["kernel_shape"], node["pads"]
        weight = np.concatenate([part.swapaxes(0, 1) for part in np.split(weight, groups)])[..., ::-1, ::-1]
        node = {"kernel_shape": kernel, "pads": [kernel[axis] - 1 - crop[axis] for axis in (0, 1)]}
    return sum(
        np.concatenate(
            [
                np.tensordot(w[..., i, j], part, 1)
                for w, part in zip(np.split(weight, groups), np.split(seen, groups), strict=True)
            ]
        )
        for (i, j), seen in windows(x, node, zero)
    )


def moved(layer, x):
    constants = layer.constants
    match layer.kind:
        case "Reshape":
            return [x.reshape(layer.shape)]
        case "Slice":
            return [x.take(range(constants[0][0], constants[1][0]), constants[2][0] - 1)]
        case "MaxPool":
            return [np.max([seen for _, seen in windows(x, layer.node, -(1 << 20))], 0)]
        case "ArgMax":
            return [x.argmax(0)[None]]
    factor = int(constants[0][2])
    if layer.kind == "nearest":
        return [x.repeat(factor, 1).repeat(factor, 2)]
    for axis in (1, 2):
        left, share = np.divmod(2 * np.arange(x.shape[axis] * factor) + 1 - factor, 2 * factor)
        share = share.reshape(-1, *[1] * (2 - axis))
        x = x.take(left, axis, mode="clip") * (2 * factor - share) + x.take(left + 1, axis, mode="clip") * share
    return [x // (2 * factor) ** 2]


def gets_pad(layer):
    if layer.kind != "Conv":
        return False
    grows = any(new > old for new, old in zip(layer.shape[1:], layer.inputs[0][0].shape[1:], strict=True))
    return grows or (layer.node["kernel_shape"] == [1, 1] and any(layer.node["pads"]))


def direct_readers(layer, shape):
    """Once the reshapes that end in the shape they began with have vanished."""
    for reader in layer.readers:
        if reader.kind == "Reshape":
            yield from direct_readers(reader, shape)
        elif layer.shape == shape and not gets_pad(reader):
            yield reader


class Reference:
    def __init__(self, folder, soc):
        self.soc = soc
        options = json.loads((folder / "compile_options.json").read_text())
        options = {key.removeprefix("advanced_options:"): value for key, value in options.items()}
        self.type, self.firmware = options["quantization_scale_type"], options["c7x_firmware_version"]
        self.keep, self.prequantized = options["accuracy_level"] == 0 and self.type != 4, options["prequantized_model"]
        self.bits, self.wide = options["tensor_bits"], options.get("output_feature_16bit_names_list", "").split(",")
        text = (folder / options["quant_params_proto_path"]).read_text()
        stated = re.findall(r'layer_name: "(.*?)".* min: (\S+) max: (\S+)', text)
        self.ranges = {name: (F(low), F(high)) for name, low, high in reversed(stated)}
        self.parse(onnx.load(folder / "model.onnx").graph)

    def parse(self, graph):
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.layers, self.source = [], {}
        declared = [*graph.input, *graph.value_info, *graph.output]
        shapes = {x.name: tuple([1, 1, *(n.dim_value for n in x.type.tensor_type.shape.dim)][-3:]) for x in declared}

        def add(kind, inputs, outputs, node, parameters):
            layer = SimpleNamespace(kind=kind, node=node, constants=parameters, names=list(outputs), clip=None)
            layer.is_cast = False
            layer.inputs, layer.slope, layer.readers = [self.source[name] for name in inputs], None, []
            layer.shape = shapes[outputs[0]]
            for producer, _ in layer.inputs:
                producer.readers.append(layer)
            self.layers.append(layer)
            self.source.update({name: (layer, index) for index, name in enumerate(outputs)})

        for value in graph.input:
            add("Input", [], [value.name], {}, [])
        for node in graph.node:
            kind, attributes = node.op_type, {a.name: helper.get_attribute_value(a) for a in node.attribute}
            inputs, given = (
                [n for n in node.input if n in self.source],
                [constants[n] for n in node.input if n in constants],
            )
            if kind == "PRelu":
                add("BatchNormalization", inputs, node.output, {}, [np.ones(len(given[0]), F)])
                self.layers[-1].slope = given[0].ravel()
            elif kind in ("Clip", "Cast"):
                producer = self.source[inputs[0]][0]
                producer.clip, producer.is_cast = (F(given[0]), F(given[1])) if given else None, kind == "Cast"
                producer.names.append(node.output[0])
                self.source[node.output[0]] = producer, 0
            else:
                add(attributes["mode"].decode() if kind == "Resize" else kind, inputs, node.output, attributes, given)
        for value in graph.output:
            self.source[value.name][0].readers.append(
                SimpleNamespace(kind="Output", constants=[], inputs=[], shape=None)
            )

    def width(self, layer):
        return 16 if set(layer.names) & set(self.wide) else self.bits

    def multiplies(self, layer):
        if self.type != 4 or layer.kind == "Output":
            return False
        widths = {self.width(layer), *(self.width(producer) for producer, _ in layer.inputs)}
        if layer.kind in MOVES:
            return self.firmware >= "10_01_04_00" and self.is_free(layer)
        if len(widths) > 1 and (layer.kind != "Conv" or layer.node["group"] > 1):
            return False
        first = {"Conv": "", "Add": "10_01_04_00", "Concat": "10_01_04_00", "Mul": "11_01_06_00"}.get(layer.kind)
        return first is not None and (
            layer.kind != "Mul" and self.firmware >= "11_00_08_00" if 16 in widths else self.firmware >= first
        )

    def borders_are_virtual(self):
        return self.soc in ("am62a", "am67a") or not any(
            (x.kind == "ConvTranspose" and self.width(x) == 16)
            or (x.kind == "Conv" and x.node["strides"][0] > 2)
            or (x.kind == "Conv" and x.constants[0].shape[1] > 1 and x.node["pads"][1] > x.inputs[0][0].shape[2])
            for x in self.layers
        )

    def is_free(self, layer):
        """Whether every reader takes a zero point, those that the compiler adds included."""
        if layer.kind == "Conv" and self.firmware < "10_01_04_00" and layer.node["strides"] == [1, 1]:
            node = layer.node
            if self.borders_are_virtual() and any(
                node["kernel_shape"][axis] > 1 and not any(node["pads"][axis::2]) for axis in (0, 1)
            ):
                return False
        return all(self.multiplies(reader) and not gets_pad(reader) for reader in layer.readers)

    def run(self, *frames):
        """From real inputs, each tensor by name as (integers, scale, zero point, signed)."""
        frames = list(frames)
        for layer in self.layers:
            inputs = [producer.results[index] for producer, index in layer.inputs]
            layer.bits, layer.range = self.width(layer), layer.clip
            if layer.kind in MOVES or layer.kind in ("linear", "ArgMax"):
                form = (F(1), 0, False) if layer.kind == "ArgMax" else inputs[0][1:]
                layer.results = [(values, *form) for values in moved(layer, inputs[0][0])]
                continue
            layer.range = layer.clip or next(self.ranges[name] for name in layer.names if name in self.ranges)
            if layer.kind == "Input":
                values, *form = self.converter(layer, frames.pop(0))
            else:
                values, *form = (self.path_p if self.multiplies(layer) else self.path_t)(layer, inputs)
            layer.results = [(each(lambda value: sat(value, layer.bits, form[2]), values).astype(np.int64), *form)]  # noqa: B023
        return {name: layer.results[index] for name, (layer, index) in self.source.items()}

    def converter(self, layer, frame):
        low, high = layer.range
        if layer.is_cast:
            return each(rnd, frame), F(1), 0, False
        if self.type == 4:
            signed = not (low > 0 or (low == 0 and layer.bits == 8 and self.is_free(layer)))
            scale = F(limits(layer.bits, signed)[1]) / max(-low, high)
        else:
            units = 128 if layer.bits == 8 else 2.0 ** rnd(math.log2(F(32767) / max(-low, high)))
            signed, (_, scale) = True, self.shift(layer, F(units), layer.bits, True)
        return each(rnd, frame * scale), scale, 0, signed

    def smax(self, values, bits):
        peak = np.abs(values).max()
        return None if peak < 1e-15 else F(1 << bits - 1) / (F(2.0 ** log2_up(peak)) if self.type == 1 else peak)

    def pinned(self, layer, bits):
        if layer.clip and layer.clip[0] in (0, -layer.clip[1]):
            return F(1 << bits - bool(layer.clip[0])) / layer.clip[1]

    def shift(self, layer, units, bits, signed):
        low, high = layer.range
        m = max(
            abs(low * units), abs(high * F(1.25 if layer.kind == "GlobalAveragePool" and not layer.clip else 1) * units)
        )
        d = (m - F(signed and m == 2.0 ** log2_up(m))) / F(1 << bits - signed)
        r = log2_up(d) if d >= 1 else 0
        r -= int(r > 0 and 2.0**r >= 2 * d)
        scale, wanted = units / F(2.0**r), self.pinned(layer, bits)
        if r == 0 or "Pool" in layer.kind or self.keep or (wanted and layer.constants):
            return r, scale
        if wanted:
            while r > 0 and F(2.0**r) * wanted >= units:
                r -= 1
            return r, wanted
        readers = [
            reader.constants[:2]
            for reader in direct_readers(layer, layer.shape)
            if reader.kind in ("Conv", "ConvTranspose", "BatchNormalization")
        ]
        scales = [[self.smax(values, bits) for values in pair] for pair in readers if len(pair) == 2]
        g = max([F(1 / 256)] + [weight / bias for weight, bias in scales if weight and bias])
        all_wide = bits == 16 or all(x.kind != "Output" and self.width(x) == 16 for x in layer.readers)
        e = next(e for e in range(200) if scale / F(2.0**e) * g <= (32768 if all_wide else 256) >> signed)
        return r + (e + 1) // 2, scale / F(2.0 ** ((e + 1) // 2))

    def path_t(self, layer, inputs):
        assert not any(zero for _, _, zero, _ in inputs)
        bits = max(layer.bits, *(producer.bits for producer, _ in layer.inputs))
        (x, sx, _, x_signed), scales = inputs[0], [scale for _, scale, _, _ in inputs]
        signed = bool(layer.clip[0] < 0) if layer.clip else x_signed or bool(layer.constants)
        if layer.constants:
            acc, units = self.weighted_t(layer, x, sx, x_signed, bits)
        elif layer.kind == "Mul":
            acc, units = x * inputs[1][0], scales[0] * scales[1]
        elif layer.kind == "GlobalAveragePool":
            acc, units = x.sum((1, 2), keepdims=True) * rnd(4096 / x[0].size), sx * F(4096)
        elif layer.kind == "AveragePool":
            node = layer.node
            one = 256 if bits == 8 and node["kernel_shape"] in ([2, 2], [3, 3]) and node["strides"] == [2, 2] else 4096
            counted = np.ones((1, x.shape[1] + node["pads"][0], x.shape[2] + node["pads"][1]), np.int64)
            total = sum(seen for _, seen in windows(x, node, 0))
            counted = np.pad(counted, [(0, 0), (0, 9), (0, 9)])
            count = sum(seen for _, seen in windows(counted, node | {"pads": (0, 0)}, 0))
            acc, units = total * (one // count[:, : total.shape[1], : total.shape[2]]), sx * F(one)
        else:
            units = min(scales) * F(1 << bits - (2 if layer.kind == "Add" else 1))
        r, scale = self.shift(layer, units, bits, signed)
        if layer.kind in ("Add", "Concat"):
            parts = [values * int(scale * F(2.0**r) / own) for values, own, _, _ in inputs]
            acc = sum(parts) if layer.kind == "Add" else np.concatenate(parts, layer.node["axis"] - 1)
        levels = each(lambda value: sat(rs(int(value), r), bits, signed), acc)
        return (levels, scale, 0, signed) if bits == layer.bits else (levels // 256, scale / F(256), 0, signed)

    def weighted_t(self, layer, x, sx, x_signed, bits):
        weight, bias = layer.constants[0], layer.constants[1] if len(layer.constants) > 1 else np.zeros(1, F)
        sw, sb = self.smax(weight, bits) or F(1), self.smax(bias, bits)
        if sb and layer.kind != "BatchNormalization" and not self.keep:
            sw = min(sw, F(2.0 ** (2 * bits - 1 - x_signed)) / np.abs(bias).max() / sx)
        if wanted := self.pinned(layer, bits):
            sw = wanted * F(2.0 ** math.floor(math.log2(sx * sw / wanted))) / sx
        acc = weighted_sums(layer, x, quantized(weight, sw, bits), 0).astype(object)
        if sb:
            k, most = sw * sx / sb, limits(bits, x_signed)[1]

            def effective(code):
                if k > most:
                    return most * sat(int(Fraction(sat(int(F(code) * k), 2 * bits), most)), bits)
                return int(F(code) * k) if k <= 1 else code * int(k)

            acc = acc + each(effective, quantized(bias, sb, bits))[:, None, None]
        if layer.slope is not None:
            ss = self.smax(layer.slope, bits)
            u = each(lambda code: int(F(256 * code) / ss * F(1 << bits - 8)), quantized(layer.slope, ss, bits))
            acc = np.where(acc < 0, acc * u[:, None, None] // (1 << bits), acc)
        return acc, sw * sx

    def path_p(self, layer, inputs):
        (low, high), bits = layer.range, layer.bits
        signed = bool(low < 0) and (layer.kind not in ("Add", "Mul") or any(signed for *_, signed in inputs))
        least, most = limits(bits, signed)
        scale, zero = F(most) / max(-low, high), 0
        if self.is_free(layer):
            scale = F(most - least) / (high - low)
            zero = sat(rnd(F(most) - scale * high), bits, signed)
        xs, scales, zeros, _ = zip(*inputs, strict=True)
        xs = [x.astype(object) for x in xs]
        if layer.kind == "Conv":
            return self.conv_p(layer, *inputs[0][:3], scale, zero), scale, zero, signed
        if layer.kind == "Concat":
            if len({form[1:] for form in inputs}) == 1:
                scale, zero, signed = inputs[0][1:]
            parts = []
            for x, own, own_zero in zip(xs, scales, zeros, strict=True):
                m, n = fit(scale / own)
                parts.append(rs((x + int(F(zero) * (own / scale) - F(own_zero))) * m, n))
            return np.concatenate(parts, layer.node["axis"] - 1), scale, zero, signed
        if layer.kind == "Mul":
            m, n = fit(scale * (F(1) / scales[0]) * (F(1) / scales[1]))
            acc = (xs[0] - zeros[0]) * (xs[1] - zeros[1]) + rnd(F(zero) / scale * scales[0] * scales[1])
        else:
            rho = [scale / own for own in scales]
            t = float(max(rho)) / (1 << bits - 2)
            n = max(n for n in range(41) if t * 2**n <= 255)
            m = rnd(t * 2**n)
            acc = sum(x * rnd(min(ratio / F(m / 2**n), (1 << bits - 1) - 1)) for x, ratio in zip(xs, rho, strict=True))
            acc = acc + rnd((F(zero) - F(zeros[0]) * rho[0] - F(zeros[1]) * rho[1]) * (F(1) / F(m / 2**n)))
        return rs(acc * m, n), scale, zero, signed

    def conv_p(self, layer, x, sx, zx, sy, zy):
        weights, bits = layer.constants[0], max(layer.bits, layer.inputs[0][0].bits)
        biases = layer.constants[1] if len(layer.constants) > 1 else np.zeros(len(weights), F)
        room, most = (30, 40) if bits == 8 else (53, 64)
        channels = []
        for weight, bias in zip(weights, biases, strict=True):
            sw = F((1 << bits - 1) - 1) / np.abs(weight).max() if weight.any() else F(127000)
            t = max(math.ceil(math.log2(abs(sw * sx * end))) + bool(end < 0) for end in layer.range if end)
            sw /= F(2.0 ** max(t - room, 0))
            ratio = sy / (sw * sx)
            if bits == 8 and not 2.14e-8 <= ratio <= 255:
                ratio = min(max(ratio, F(2.14e-8)), F(255))
                sw = sy / (ratio * sx)
            m, n = fit(ratio, most)
            other = sy / (F(m / 2**n) * sx)
            if not self.prequantized and abs(ratio - F(m / 2**n)) / ratio > 0.001 and abs(other - sw) / sw < 0.02:
                sw = other
            while True:
                codes, units = quantized(weight, sw, bits), float(sx) * float(sw)
                beta = float(bias) * float(sx) * float(sw) + (zy * (units / float(sy)) - zx * codes.sum())
                if abs(beta) < 2**room - 1:
                    break
                sw /= F(2)
            channels.append((codes, rnd(beta), *fit(sy / (sw * sx), most)))
        sums = weighted_sums(layer, x, np.array([codes for codes, *_ in channels]), zx).astype(object)
        return np.array([rs((plane + bias) * m, n) for plane, (_, bias, m, n) in zip(sums, channels, strict=True)])
