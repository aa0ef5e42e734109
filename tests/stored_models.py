"""The models behind `samples/format_1_models.zip`. Never change them: the stored checkpoints must keep fitting."""

import torch
import torch.nn.functional as F
from torch import nn

import qemu_tidl as qt

SHAPE = (3, 16, 16)


def block(inputs, outputs, activation, **options):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, bias=False, **options), nn.BatchNorm2d(outputs), activation)


class Segmenter(nn.Module):
    """Uneven padding, deconvolutions with tails, joins that need added layers, a split and a crop."""

    def __init__(self):
        super().__init__()
        self.stem = block(3, 8, nn.ReLU6(), stride=2)
        self.depthwise = block(8, 8, nn.ReLU(), padding=1, groups=8)
        self.project = nn.Conv2d(8, 8, 1)
        self.norm, self.prelu = nn.BatchNorm2d(8), nn.PReLU(8)
        self.up = nn.Sequential(nn.ConvTranspose2d(8, 8, 4, 2, 1, groups=8), nn.BatchNorm2d(8), nn.ReLU())
        self.grouped = nn.ConvTranspose2d(8, 4, 2, 2, groups=2)
        self.odd = nn.ConvTranspose2d(8, 4, 3, 2, 1, 1)
        self.head = nn.Conv2d(16, 4, 3)

    def forward(self, x):
        x = self.stem(F.pad(x, (0, 1, 0, 1)))
        x = self.prelu(self.norm(x + self.project(self.depthwise(x))))
        first, second = self.up(x).split([3, 5], 1)
        x = torch.cat([second, self.grouped(x), first, self.odd(x)], 1)
        return self.head(x)[:, :, 1:13, 2:14]


class Classifier(nn.Module):
    """Large pools, a product, both global pools and linear layers."""

    def __init__(self):
        super().__init__()
        self.stem = block(3, 8, nn.ReLU(), padding=1)
        self.spread, self.shrink = nn.MaxPool2d(5, 1, 2), nn.AvgPool2d(4)
        self.left, self.right = block(8, 8, nn.ReLU(), padding=1), nn.Conv2d(8, 8, 1)
        self.head = nn.Sequential(nn.Linear(16, 12), nn.ReLU(), nn.Linear(12, 5))

    def forward(self, x):
        x = self.shrink(self.spread(self.stem(x)))
        x = F.relu(self.left(x) * self.right(x))
        return self.head(torch.cat([x.mean((2, 3)), x.amax((2, 3))], 1))


class DropIns(nn.Module):
    def __init__(self, target):
        super().__init__()
        self.stem = qt.nn.ConvBnReLU2d(3, 8, 3, 2, 1, target=target)
        self.body, self.add = qt.nn.ConvBn2d(8, 8, 3, padding=1), qt.nn.AddReLU()
        self.up = qt.nn.ConvTransposeBnReLU2d(8, 8, 4, 2, 1, groups=8)
        self.pool, self.flatten, self.fc = qt.nn.AdaptiveAvgPool2d(1), qt.nn.Flatten(), qt.nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(x)
        return self.fc(self.flatten(self.pool(self.up(self.add(x, self.body(x))))))


def plain():
    """What `imported.onnx` was exported from."""
    layers = block(3, 8, nn.ReLU(), padding=1), nn.MaxPool2d(2), block(8, 8, nn.LeakyReLU(0.1), stride=2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(72, 5))
