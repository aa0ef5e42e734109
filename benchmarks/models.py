"""Float networks in plain torch, written as their authors write them. Nothing here knows about the device."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
"""The pretrained models take RGB pixels in 0..1, less the mean and divided by this."""


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = None
        if stride != 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        narrow = outputs // 4
        self.conv1, self.bn1 = nn.Conv2d(inputs, narrow, 1, bias=False), nn.BatchNorm2d(narrow)
        self.conv2, self.bn2 = nn.Conv2d(narrow, narrow, 3, stride, 1, bias=False), nn.BatchNorm2d(narrow)
        self.conv3, self.bn3 = nn.Conv2d(narrow, outputs, 1, bias=False), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None
        if inputs != outputs:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        out = self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))))
        out = self.bn3(self.conv3(out))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class ResNet(nn.Module):
    def __init__(self, classes: int, block: type[BasicBlock | Bottleneck], depths: Sequence[int], width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        widths = [64, *(width << stage for stage in range(4))]
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(block(inputs, outputs, stride), *(block(outputs, outputs) for _ in range(depth - 1)))
            for inputs, outputs, stride, depth in zip(widths, widths[1:], (1, 2, 2, 2), depths, strict=False)
        )
        self.avgpool = nn.AdaptiveAvgPool2d((1, 1))
        self.fc = nn.Linear(widths[-1], classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(torch.flatten(self.avgpool(x), 1))


class Separable(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv_dw = nn.Conv2d(inputs, inputs, 3, 1, 1, groups=inputs, bias=False)
        self.bn1 = nn.BatchNorm2d(inputs)
        self.act = nn.ReLU6(inplace=True)
        self.conv_pw = nn.Conv2d(inputs, outputs, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv_pw(self.act(self.bn1(self.conv_dw(x)))))


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, kernel: int) -> None:
        super().__init__()
        wide = 6 * inputs
        self.conv_pw = nn.Conv2d(inputs, wide, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(wide)
        self.conv_dw = nn.Conv2d(wide, wide, kernel, stride, kernel // 2, groups=wide, bias=False)
        self.bn2 = nn.BatchNorm2d(wide)
        self.conv_pwl = nn.Conv2d(wide, outputs, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(outputs)
        self.act = nn.ReLU6(inplace=True)
        self.has_skip = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        out = self.act(self.bn1(self.conv_pw(x)))
        out = self.act(self.bn2(self.conv_dw(out)))
        out = self.bn3(self.conv_pwl(out))
        return out + x if self.has_skip else out


class MobileNet(nn.Module):
    """MobileNetV2 and its kin. Each stage is its channels, its blocks, its stride and its kernel."""

    def __init__(self, classes: int, stages: Sequence[tuple[int, int, int, int]]) -> None:
        super().__init__()
        self.conv_stem = nn.Conv2d(3, 32, 3, 2, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(32)
        self.blocks = nn.Sequential(nn.Sequential(Separable(32, 16)))
        inputs = 16
        for outputs, count, stride, kernel in stages:
            repeats = [InvertedResidual(outputs, outputs, 1, kernel) for _ in range(count - 1)]
            self.blocks.append(nn.Sequential(InvertedResidual(inputs, outputs, stride, kernel), *repeats))
            inputs = outputs
        self.conv_head = nn.Conv2d(inputs, 1280, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(1280)
        self.dropout = nn.Dropout(0.2)
        self.classifier = nn.Linear(1280, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(F.relu6(self.bn1(self.conv_stem(x))))
        x = F.adaptive_avg_pool2d(F.relu6(self.bn2(self.conv_head(x))), 1)
        return self.classifier(self.dropout(x.view(x.size(0), -1)))


def conv_bn_relu(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, dilation: int = 1, groups: int = 1
) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2 * dilation, dilation, groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _jacinto_pair(inputs: int, outputs: int, dilation: int = 1) -> list[nn.Module]:
    return [
        conv_bn_relu(inputs, outputs, dilation=dilation),
        conv_bn_relu(outputs, outputs, dilation=dilation, groups=4),
    ]


def _jacinto_stem() -> list[nn.Module]:
    """Down to an eighth of the frame's size."""
    first = [nn.BatchNorm2d(3), conv_bn_relu(3, 32, 5, 2), conv_bn_relu(32, 32, groups=4)]
    return [*first, nn.MaxPool2d(2), *_jacinto_pair(32, 64), nn.MaxPool2d(2), *_jacinto_pair(64, 128)]


def _bilinear_deconv(channels: int) -> nn.ConvTranspose2d:
    deconv = nn.ConvTranspose2d(channels, channels, 4, 2, 1, groups=channels, bias=False)
    taps = torch.tensor([0.25, 0.75, 0.75, 0.25])
    with torch.no_grad():
        deconv.weight.copy_(taps.outer(taps))
    return deconv


class JSegNet21(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.shallow = nn.Sequential(*_jacinto_stem())
        self.deep = nn.Sequential(nn.MaxPool2d(2), *_jacinto_pair(128, 256), *_jacinto_pair(256, 512, dilation=2))
        self.from_deep = nn.Sequential(conv_bn_relu(512, 64, dilation=4, groups=2), _bilinear_deconv(64))
        self.from_shallow = conv_bn_relu(128, 64, groups=2)
        self.context = nn.Sequential(*(conv_bn_relu(64, 64, dilation=dilation) for dilation in (1, 4, 4, 4)))
        self.scores = nn.Sequential(nn.Conv2d(64, classes, 3, padding=1), nn.ReLU(inplace=True))
        self.upsample = nn.Sequential(*(_bilinear_deconv(classes) for _ in range(3)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.shallow(x)
        x = self.from_deep(self.deep(x)) + self.from_shallow(x)
        return self.upsample(self.scores(self.context(x)))


class UNet(nn.Module):
    def __init__(self, classes: int, width: int, depth: int) -> None:
        super().__init__()

        def twice(inputs: int, outputs: int) -> nn.Sequential:
            return nn.Sequential(conv_bn_relu(inputs, outputs), conv_bn_relu(outputs, outputs))

        widths = [width << level for level in range(depth)]
        self.first = twice(3, width)
        self.down = nn.ModuleList(twice(w, 2 * w) for w in widths)
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, stride=2) for w in reversed(widths))
        self.merge = nn.ModuleList(twice(2 * w, w) for w in reversed(widths))
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.first(x), []
        for down in self.down:
            skips.append(x)
            x = down(F.max_pool2d(x, 2))
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], dim=1))
        return self.head(x)


def _with_weights(model: nn.Module, repository: str) -> nn.Module:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model.load_state_dict(load_file(hf_hub_download(repository, "model.safetensors")))
    return model.eval()


def resnet18(classes: int = 1000, *, pretrained: bool = False) -> nn.Module:
    model = ResNet(classes, BasicBlock, (2, 2, 2, 2), 64)
    return _with_weights(model, "timm/resnet18.a1_in1k") if pretrained else model


def resnet50(classes: int = 1000, *, pretrained: bool = False) -> nn.Module:
    model = ResNet(classes, Bottleneck, (3, 4, 6, 3), 256)
    return _with_weights(model, "timm/resnet50.a1_in1k") if pretrained else model


def efficientnet_lite0(classes: int = 1000, *, pretrained: bool = False) -> nn.Module:
    model = MobileNet(
        classes, [(24, 2, 2, 3), (40, 2, 2, 5), (80, 3, 2, 3), (112, 3, 1, 5), (192, 4, 2, 5), (320, 1, 1, 3)]
    )
    return _with_weights(model, "timm/efficientnet_lite0.ra_in1k") if pretrained else model


def mobilenet_v2(classes: int = 1000, *, pretrained: bool = False) -> nn.Module:
    model = MobileNet(
        classes, [(24, 2, 2, 3), (32, 3, 2, 3), (64, 4, 2, 3), (96, 3, 1, 3), (160, 3, 2, 3), (320, 1, 1, 3)]
    )
    return _with_weights(model, "timm/mobilenetv2_100.ra_in1k") if pretrained else model


def jacintonet11(classes: int = 1000) -> nn.Module:
    """TI's classifier, for 3x224x224, up to its logits."""
    deep = [nn.MaxPool2d(2), *_jacinto_pair(128, 256), nn.MaxPool2d(2), *_jacinto_pair(256, 512)]
    return nn.Sequential(*_jacinto_stem(), *deep, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes))


def jsegnet21(classes: int = 8) -> nn.Module:
    """TI's segmentation network, for 3x512x1024 or other multiples of 16, up to its scores."""
    return JSegNet21(classes)


def unet(classes: int = 8, width: int = 16, depth: int = 3) -> nn.Module:
    """For frames whose sides are multiples of 2**depth."""
    return UNet(classes, width, depth)
