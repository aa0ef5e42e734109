"""Other libraries' quantization-aware models, in their default 8-bit settings. Neither is exact for TIDL."""

import copy
import warnings
from importlib.util import find_spec

import torch
from torch import Tensor, nn


def peers(model: nn.Module, example: Tensor) -> dict[str, nn.Module]:
    """Those that are installed, after a few batches have set their ranges."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        models = {"torch.ao": _torch_ao(copy.deepcopy(model).train(), example)}
        if find_spec("brevitas"):
            models["Brevitas"] = _brevitas(copy.deepcopy(model))
        for peer in models.values():
            peer.to(example.device, memory_format=torch.channels_last).train()(example)  # type: ignore[call-overload]
    return models


def freeze_observers(peer: nn.Module) -> nn.Module:
    from torch.ao.quantization import disable_observer

    return peer.apply(disable_observer)


def _torch_ao(model: nn.Module, example: Tensor) -> nn.Module:
    from torch.ao.quantization import get_default_qat_qconfig_mapping
    from torch.ao.quantization.quantize_fx import prepare_qat_fx

    # Per-tensor weights are what the device has, and the fastest of torch's settings.
    return prepare_qat_fx(model, get_default_qat_qconfig_mapping("qnnpack"), (example,))


def _brevitas(model: nn.Module) -> nn.Module:
    from brevitas.graph.quantize import layerwise_quantize

    quantized = layerwise_quantize(model)
    for module in quantized.modules():
        if hasattr(module, "collect_stats_steps"):  # skip the first 300 steps, which are slower
            module.collect_stats_steps = 1
    return quantized
