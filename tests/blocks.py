"""Blocks of today's networks, each from N x 8 x 8 x 8 to the same shape, so that they can be chained at random."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.networks import Function


class Block(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, x):
        return self.function(self, x)


def conv(inputs=8, outputs=8, kernel=1, **options):
    layer = nn.Conv2d(inputs, outputs, kernel, **{"padding": kernel // 2} | options)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return layer


def norm(width=8):
    layer = nn.LayerNorm(width)
    nn.init.uniform_(layer.weight, 0.5, 1.5), nn.init.normal_(layer.bias, 0, 0.3)
    return layer


def activated(activation):
    return lambda: nn.Sequential(conv(), nn.BatchNorm2d(8), activation)


def tokens(x):
    return x.flatten(2).transpose(1, 2)


def as_map(x):
    return x.transpose(1, 2).reshape(-1, 8, 8, 8)


def attention(own, x):
    query, key, value = own.qkv(own.norm(tokens(x))).reshape(-1, 64, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind()
    shares = (4 * query @ key.transpose(-2, -1) + own.bias).softmax(-1)
    return x + as_map(own.out((shares @ value).transpose(1, 2).flatten(2)))


def windowed_attention(own, x):
    windows = torch.roll(x.permute(0, 2, 3, 1), (-2, -2), (1, 2)).reshape(-1, 2, 4, 2, 4, 8)
    query, key, value = own.qkv(windows.transpose(2, 3).reshape(-1, 1, 16, 8)).chunk(3, -1)
    mixed = F.scaled_dot_product_attention(query, key, value).view(-1, 2, 2, 4, 4, 8).transpose(2, 3)
    return x + torch.roll(mixed.reshape(-1, 8, 8, 8), (2, 2), (1, 2)).permute(0, 3, 1, 2)


def with_class_token(own, x):
    sequence = torch.cat([own.token.expand(x.shape[0], -1, -1), tokens(x)], 1) + own.places
    return as_map(sequence[:, 1:] + sequence[:, :1])


def focus(own, x):
    return own.shuffle(own.conv(torch.cat([x[..., i::2, j::2] for j in (0, 1) for i in (0, 1)], 1)))


def spatial_gate(own, x):
    return x * own.conv(torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)).sigmoid()


def linear_gate(own, x):
    return x * own.linear(x.mean((2, 3))).sigmoid().view(-1, 8, 1, 1).expand_as(x)


def gate(activation):
    parts = nn.AdaptiveAvgPool2d(1), conv(8, 4), nn.SiLU(), conv(4, 8), activation
    return Block(lambda own, x: x * own.gate(x), gate=nn.Sequential(*parts))


BLOCKS = {
    **{
        kind.__name__: activated(kind())
        for kind in (nn.SiLU, nn.Sigmoid, nn.Hardswish, nn.Hardsigmoid, nn.GELU, nn.Tanh, nn.Mish, nn.ELU)
    },
    "spelled SiLU": activated(Function(lambda x: x * torch.sigmoid(x))),
    "spelled GELU": activated(Function(lambda x: 0.5 * x * (1 + torch.erf(x / 2**0.5)))),
    "quick GELU": activated(Function(lambda x: x * torch.sigmoid(1.702 * x))),
    "clamps": activated(Function(lambda x: x.clamp(-1, 0.5) + x.clamp(max=0.2) + x.clamp(min=-0.3))),
    "twins": activated(Function(lambda x: F.silu(x) + F.silu(x) + x.sigmoid() + F.gelu(x) + F.gelu(x))),
    "gate": lambda: gate(nn.Sigmoid()),
    "hard gate": lambda: gate(nn.Hardsigmoid()),
    "spatial gate": lambda: Block(spatial_gate, conv=conv(2, 1, 3)),
    "linear gate": lambda: Block(linear_gate, linear=nn.Linear(8, 8)),
    "flat norm": lambda: Block(
        lambda own, x: x + own.norm(x.mean((2, 3)))[..., None, None], norm=nn.BatchNorm1d(8, eps=0.5)
    ),
    "strips": lambda: Function(lambda x: x + (x.mean(3, keepdim=True) + x.mean(2, keepdim=True))),
    "extremes": lambda: Block(lambda own, x: torch.maximum(x, y := own.conv(x)) + 2 * torch.minimum(x, y), conv=conv()),
    "constant map": lambda: Block(lambda own, x: x * own.a + own.b, a=torch.rand(8) + 0.5, b=torch.randn(8, 8)),
    "channel shuffle": lambda: nn.Sequential(nn.ChannelShuffle(2), conv(kernel=3)),
    "pixel shuffles": lambda: nn.Sequential(nn.PixelUnshuffle(2), conv(32, 32), nn.PixelShuffle(2)),
    "focus": lambda: Block(focus, conv=conv(32, 32, 3), shuffle=nn.PixelShuffle(2)),
    "six axes": lambda: Function(
        lambda x: x.reshape(-1, 2, 4, 2, 4, 2, 4).permute(0, 6, 4, 2, 5, 3, 1).reshape(x.shape)
    ),
    "pad": lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.MaxPool2d(2, 1)),
    "same pool": lambda: Function(
        lambda x: F.interpolate(F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-torch.inf), 3, 2), scale_factor=2)
    ),
    "stack": lambda: Block(lambda own, x: torch.stack([x, own.conv(x), x], -1).sum(-1), conv=conv()),
    "pooled": lambda: Function(lambda x: x + F.interpolate(x.mean((2, 3), True), (8, 8), mode="bilinear")),
    "pyramid": lambda: Function(lambda x: x + F.interpolate(F.adaptive_avg_pool2d(x, 3), (8, 8), mode="bilinear")),
    "channel softmax": lambda: Function(lambda x: (2 * x).softmax(1)),
    "convnext": lambda: Block(
        lambda own, x: x + own.gain * own.mlp(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
        mlp=nn.Sequential(norm(), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)),
        gain=torch.rand(8, 1, 1),
    ),
    "layer norm": lambda: Block(lambda own, x: as_map(own.norm(tokens(x))), norm=norm()),
    "class token": lambda: Block(with_class_token, token=torch.randn(1, 1, 8), places=torch.randn(1, 65, 8)),
    "attention": lambda: Block(
        attention, norm=norm(), qkv=nn.Linear(8, 24), out=nn.Linear(8, 8), bias=torch.randn(2, 64, 64)
    ),
    "windows": lambda: Block(windowed_attention, qkv=nn.Linear(8, 24)),
    "multi-head": lambda: Block(
        lambda own, x: x + as_map(own.heads(y := tokens(x), y, y, need_weights=False)[0]),
        heads=nn.MultiheadAttention(8, 2, batch_first=True),
    ),
}
