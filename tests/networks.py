"""Seeded random networks that hold every kind of layer, built from torch's modules or from the drop-ins."""

import random

import torch
from torch import nn

import qemu_tidl as qt


class Join(nn.Module):
    def __init__(self, left, right, join):
        super().__init__()
        self.left, self.right, self.join = left, right, join

    def forward(self, x):
        return self.join(self.left(x), self.right(x))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Swap(nn.Module):
    def __init__(self, split, join):
        super().__init__()
        self.split, self.join = split, join

    def forward(self, x):
        first, second = self.split(x)
        return self.join(second, first)


def cat(*parts):
    return torch.cat(parts, 1)


class Builder:
    def __init__(self, seed, drop_in):
        self.random = random.Random(seed)
        self.drop_in, self.nn = drop_in, qt.nn if drop_in else nn
        self.shape = self.random.choice([1, 2, 3]), self.random.randint(10, 16), self.random.randint(10, 16)
        self.channels, self.height, self.width = self.shape

    def either(self, drop_in, function):
        return drop_in if self.drop_in else Function(function)

    def activation(self):
        kinds = [self.nn.ReLU, self.nn.ReLU, self.nn.ReLU6, nn.Identity, nn.Identity]
        kinds += [lambda: self.nn.PReLU(self.channels), lambda: self.nn.LeakyReLU(0.1)]
        return self.random.choice(kinds)()

    def conv(self):
        pick = self.random.choice
        groups = pick([g for g in (1, 1, 2, self.channels) if self.channels % g == 0])
        kernel, dilation = pick([((1, 1), 1), ((3, 3), 1), ((3, 3), 2), ((5, 5), 1), ((1, 3), 1), ((3, 3), 4)])
        stride = pick([1, 1, 2]) if min(self.height, self.width) > 6 else 1
        inputs, self.channels = self.channels, groups * pick([2, 3, 4]) if groups < 3 else groups
        self.height, self.width = -(-self.height // stride), -(-self.width // stride)
        args = (
            inputs,
            self.channels,
            kernel,
            stride,
            tuple(dilation * (k // 2) for k in kernel),
            dilation,
            groups,
            pick([True, False]),
        )
        if pick([True, False]):
            return nn.Sequential(self.nn.Conv2d(*args), self.activation())
        if self.drop_in:
            return qt.nn.ConvBnReLU2d(*args)
        return nn.Sequential(nn.Conv2d(*args), nn.BatchNorm2d(self.channels), nn.ReLU())

    def dead(self):
        conv = self.nn.Conv2d(self.channels, self.channels, 1)
        nn.init.constant_(conv.bias, -1000 if self.random.random() < 0.5 else 0)
        nn.init.zeros_(conv.weight)
        return Join(nn.Sequential(conv, self.nn.ReLU()), nn.Identity(), self.either(qt.nn.Add(), torch.add))

    def deconv(self):
        if max(self.height, self.width) > 16:
            return self.pool()
        kernel, padding, extra = self.random.choice([(4, 1, 0), (4, 1, 0), (2, 0, 0), (3, 1, 1)])
        groups = self.random.choice([1, self.channels, self.channels])
        self.height, self.width = 2 * self.height, 2 * self.width
        deconv = self.nn.ConvTranspose2d(
            self.channels, self.channels, kernel, 2, padding, extra, groups, self.random.random() < 0.7
        )
        return self.random.choice([deconv, nn.Sequential(deconv, self.nn.BatchNorm2d(self.channels), self.nn.ReLU())])

    def upsample(self):
        if max(self.height, self.width) > 16:
            return self.pool()
        self.height, self.width = 2 * self.height, 2 * self.width
        return self.nn.Upsample(scale_factor=2)

    def scale(self):
        return nn.Sequential(self.nn.BatchNorm2d(self.channels), self.activation())

    def pool(self):
        if min(self.height, self.width) < 6:
            return self.scale()
        kind = self.random.choice(["MaxPool2d", "AvgPool2d"])
        window = self.random.choice([(2, 2, 0), (2, 2, 0), (3, 2, 1), (3, 2, 0), (3, 1, 1), ((2, 3), (1, 2), 0)])
        ceil_mode = self.random.random() < 0.4
        self.height, self.width = nn.MaxPool2d(*window, ceil_mode=ceil_mode)(
            torch.zeros(1, self.height, self.width)
        ).shape[1:]
        return getattr(self.nn, kind)(*window, ceil_mode=ceil_mode)

    def branch(self):
        return nn.Sequential(self.nn.Conv2d(self.channels, self.channels, 3, padding=1), self.activation())

    def eltwise(self):
        joins = [
            (qt.nn.Add(), torch.add),
            (qt.nn.Add(), torch.add),
            (qt.nn.Maximum(), torch.maximum),
            (qt.nn.Multiply(), torch.mul),
        ]
        other = self.branch() if self.random.random() < 0.5 else nn.Identity()
        return nn.Sequential(Join(self.branch(), other, self.either(*self.random.choice(joins))), self.activation())

    def concat(self):
        block = Join(self.branch(), nn.Identity(), self.either(qt.nn.Concat(), cat))
        self.channels *= 2
        return block

    def swap(self):
        sizes = [1, self.channels - 1]
        return Swap(self.either(qt.nn.Slice(sizes), lambda x: x.split(sizes, 1)), self.either(qt.nn.Concat(), cat))

    def crop(self):
        if min(self.height, self.width) < 8:
            return self.scale()
        height, width = self.height, self.width = max(4, self.height - 8), self.width - 3
        return self.either(qt.nn.Crop((2, 1), (height, width)), lambda x: x[:, :, 2 : 2 + height, 1 : 1 + width])

    def head(self):
        kind = self.random.choice(["map", "argmax", "pooled", "flat"])
        if kind == "map":
            return nn.Identity()
        if kind == "argmax":
            return nn.Sequential(
                self.nn.Conv2d(self.channels, 5, 1), self.either(qt.nn.ArgMax(), lambda x: x.argmax(1))
            )
        pool = (
            self.random.choice([self.nn.AdaptiveAvgPool2d, self.nn.AdaptiveMaxPool2d])(1)
            if kind == "pooled"
            else nn.Identity()
        )
        features = self.channels * (1 if kind == "pooled" else self.height * self.width)
        layers = [
            pool,
            self.nn.Flatten(),
            self.nn.Linear(features, 8),
            self.nn.ReLU(),
            self.nn.Dropout(),
            self.nn.Linear(8, 4),
        ]
        return nn.Sequential(*layers, self.nn.Softmax(1) if self.random.random() < 0.5 else nn.Identity())

    def build(self, depth):
        blocks = [self.conv, self.conv, self.deconv, self.upsample, self.scale, self.pool, self.pool]
        blocks += [self.eltwise, self.eltwise, self.concat, self.swap, self.crop, self.dead]
        first = [self.scale()] if self.random.random() < 0.2 else []
        return nn.Sequential(*first, self.conv(), *(self.random.choice(blocks)() for _ in range(depth)), self.head())


def random_network(seed, target, *, drop_in=False, depth=4, calibrate=True):
    """A calibrated model in `eval()`, and the batch it was calibrated on."""
    torch.manual_seed(seed)
    builder = Builder(seed, drop_in)
    model = builder.build(depth)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, -0.5, 3)
            nn.init.normal_(module.bias, 0, 0.5)
            nn.init.normal_(module.running_mean, 0, 0.2)
            nn.init.uniform_(module.running_var, 0.05, 1)
        elif isinstance(module, nn.PReLU):
            nn.init.uniform_(module.weight, -0.2, 0.8)
    data = builder.random.choice([torch.randn, torch.rand, lambda *shape: torch.randint(256, shape).float()])(
        4, *builder.shape
    )
    model = nn.Sequential(qt.nn.Input(target=target), model) if drop_in else qt.prepare(model, data, target=target)
    if calibrate:
        qt.calibrate(model, [data], methods=())
    return model.eval(), data
