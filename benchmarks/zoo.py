"""Third-party architectures as their own packages build them, with random weights."""

from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from importlib import import_module
from importlib.resources import files
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Entry(NamedTuple):
    build: Callable[[], nn.Module]
    side: int = 64
    cuts: tuple[str, ...] = ()
    """Patterns for the names of a detector's last convolutions."""

    def cut_after(self, model: nn.Module) -> list[str]:
        names = (name for name, _ in model.named_modules())
        return [x for x in names if any(fnmatch(x, cut) and x.count(".") == cut.count(".") for cut in self.cuts)]


def declare_nms() -> None:
    """torchvision's wheel imports beside torch's CPU build only once these exist."""
    for name in ("nms", "qnms"):
        with suppress(RuntimeError):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


class Heads(nn.Module):
    """One of torchvision's detectors without its resizing and its decoding."""

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.backbone, self.head = detector.backbone, detector.head

    def forward(self, x: Tensor) -> Any:
        return self.head(list(self.backbone(x).values()))


class YoloMaps(nn.Module):
    """One of ultralytics' detectors without its decoding. It returns one tensor, for a benchmark's loss."""

    def __init__(self, detector: Any) -> None:
        super().__init__()
        *layers, head = detector.model
        self.layers, self.boxes, self.scores, self.levels = nn.ModuleList(layers), head.cv2, head.cv3, head.f
        self.sources = [layer.f for layer in layers]

    def forward(self, x: Tensor) -> Tensor:
        maps = [x]
        for layer, sources in zip(self.layers, self.sources, strict=True):
            maps.append(layer(maps[-1] if sources == -1 else [maps[i + (i >= 0)] for i in sources]))
        heads = zip(self.levels, self.boxes, self.scores, strict=True)
        return torch.cat([part(maps[i + 1]).flatten(1) for i, *parts in heads for part in parts], 1)


def torchvision(name: str, **options: Any) -> nn.Module:
    return import_module("torchvision.models").get_model(name, **options)


def on_resnet18(detector: str) -> nn.Module:
    package = import_module("torchvision.models.detection")
    backbone = package.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=nn.BatchNorm2d
    )
    return Heads(getattr(package, detector)(backbone, 5))


def timm(name: str, **options: Any) -> nn.Module:
    return import_module("timm").create_model(name, **options)


def segmentation(name: str) -> nn.Module:
    return getattr(import_module("segmentation_models_pytorch"), name)("mobilenet_v2", encoder_weights=None, classes=5)


def transformers(name: str) -> nn.Module:
    package = import_module("transformers")
    return getattr(package, f"{name}ForSemanticSegmentation")(getattr(package, f"{name}Config")(num_labels=5))


def ultralytics(name: str, task: str = "Detection") -> nn.Module:
    return getattr(import_module("ultralytics.nn.tasks"), f"{task}Model")(f"{name}.yaml", verbose=False)


def yolox(name: str, activation: str = "silu") -> nn.Module:
    experiment = import_module(f"yolox.exp.default.yolox_{name}").Exp()
    experiment.act = activation
    return experiment.get_model()


def rtmdet(decodes: bool) -> nn.Module:
    settings = import_module("yaml").safe_load(
        next(x for x in files("rtmdet.config").joinpath("defaults").iterdir() if "tiny" in x.name).read_text()
    )
    model = import_module("rtmdet").RTMDet(import_module("rtmdet.config").RTMDetConfig(**settings | {"img_size": 64}))
    return model if decodes else nn.Sequential(model.backbone, model.neck, model.bbox_head)


def effdet(name: str) -> nn.Module:
    return import_module("effdet").create_model(name, pretrained_backbone=False, image_size=(128, 128), num_classes=5)


_CLASSIFIERS = """resnet18 mobilenet_v2 regnet_x_400mf squeezenet1_1 mnasnet0_5 mobilenet_v3_small regnet_y_400mf
    efficientnet_b0 shufflenet_v2_x1_0 convnext_tiny swin_t"""
_TIMM = """mobilenetv1_100 efficientnet_lite0 efficientnet_es mobilenetv4_conv_small repvgg_a0 tf_efficientnet_lite0
    tf_mobilenetv3_small_minimal_100 ghostnet_100 fastvit_t8 mobilevit_xxs"""
_YOLO_HEADS = ("model.[12]?.cv[234].[012]", "model.[12]?.proto")
_YOLOX_HEADS = ("head.*_preds.*",)

ZOO = {
    **{name: Entry(partial(torchvision, name)) for name in _CLASSIFIERS.split()},
    "googlenet": Entry(partial(torchvision, "googlenet", init_weights=False), 128),
    **{
        name: Entry(partial(torchvision, name, weights_backbone=None))
        for name in ("lraspp_mobilenet_v3_large", "deeplabv3_mobilenet_v3_large", "fcn_resnet50")
    },
    "ssdlite320": Entry(lambda: Heads(torchvision("ssdlite320_mobilenet_v3_large", weights_backbone=None)), 128),
    "retinanet": Entry(partial(on_resnet18, "RetinaNet")),
    "fcos": Entry(partial(on_resnet18, "FCOS")),
    **{name: Entry(partial(timm, name)) for name in _TIMM.split()},
    **{name: Entry(partial(timm, name, img_size=128), 128) for name in ("deit_tiny_patch16_224", "levit_128s")},
    **{
        name: Entry(partial(segmentation, name), 128)
        for name in ("Unet", "Linknet", "FPN", "DeepLabV3Plus", "PSPNet", "PAN")
    },
    "segformer_b0": Entry(partial(transformers, "Segformer")),
    "mobilenet_v2_deeplabv3": Entry(partial(transformers, "MobileNetV2")),
    **{
        name: Entry(partial(ultralytics, name), cuts=_YOLO_HEADS)
        for name in ("yolov3-tiny", "yolov5n", "yolov6n", "yolov8n", "yolov9t", "yolo11n")
    },
    "yolov8n-pose": Entry(partial(ultralytics, "yolov8n-pose", "Pose"), cuts=_YOLO_HEADS),
    "yolov8n-seg": Entry(partial(ultralytics, "yolov8n-seg", "Segmentation"), cuts=_YOLO_HEADS),
    "yolox_nano": Entry(partial(yolox, "nano"), cuts=_YOLOX_HEADS),
    "yolox_tiny_relu": Entry(partial(yolox, "tiny", "relu"), cuts=_YOLOX_HEADS),
    "rtmdet_tiny": Entry(partial(rtmdet, False)),
    "rtmdet_tiny_decoded": Entry(partial(rtmdet, True), cuts=("bbox_head",)),
    **{name: Entry(partial(effdet, name), 128) for name in ("tf_efficientdet_lite0", "efficientdet_d0")},
}
