"""Magnitude pruning, for devices whose convolutions skip zero weights."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qemu_tidl.engine.node import Node
from qemu_tidl.errors import TidlError
from qemu_tidl.graph import ops
from qemu_tidl.nn.recording import as_arguments, record


def prune(model: nn.Module, sparsity: float, example: Any, *, layers: Sequence[str] | None = None) -> list[str]:
    """Zero the smallest weights of each layer, as the device sees them with BatchNorm folded in.

    The zeros are a mask beside the parameters, so no optimizer disturbs them. `state_dict()` writes them into
    the parameters too.
    Call it again with a larger share to prune gradually. In a distributed run, call it on every rank.

    Args:
        sparsity: the share of each layer's weights to zero, such as 0.8.
        example: a batch that the model accepts, or a tuple of one per input. Only its shape counts.
        layers: names of the modules to prune, each with the convolutions and linear layers inside it. By
            default, every convolution but the depthwise ones, which have few weights and none to spare.

    Returns:
        The names of the pruned layers.
    """
    if not 0 <= sparsity < 1:
        raise TidlError(f"sparsity is {sparsity}; give the share of weights to zero, from 0 to below 1, such as 0.8.")
    recording = record(model, [argument[:1] for argument in as_arguments(example)])
    nodes = _chosen(recording.nodes, [layers] if isinstance(layers, str) else layers)
    masks: dict[Any, Tensor] = {}
    for node in nodes:
        with torch.inference_mode(False), torch.no_grad():  # a mask made in inference mode could not be trained with
            weight = recording.model.float_parameters(recording.device, [node])[0].weight
            assert weight is not None
            assert node.source.weight
            # The layers that share a weight share its zeros.
            keep = masks.setdefault((node.source.weight(), weight.shape), _largest(weight, node.state.keep, sparsity))
            node.state.keep = keep.clone()
    return [node.layer.name for node in nodes]


def _chosen(nodes: Sequence[Node], names: Sequence[str] | None) -> list[Node]:
    # Layers that only copy or upsample values have weights too, but none of the user's.
    learned = [
        node for node in nodes if isinstance(node.layer.op, ops.Conv | ops.Dense) and node.source.weight is not None
    ]
    if names is None:
        chosen = [node for node in learned if isinstance(op := node.layer.op, ops.Conv) and not op.depthwise]
        if not chosen:
            raise TidlError("The model has no convolution but depthwise ones. Name what to prune in layers=[...].")
        return chosen
    for name in names:
        if not any(_is_inside(node, name) for node in learned):
            raise TidlError(f"'{name}' holds no convolution or linear layer. Use a name from model.named_modules().")
    return [node for node in learned if any(_is_inside(node, name) for name in names)]


def _is_inside(node: Node, name: str) -> bool:
    return any(f"{source}.".startswith(f"{name}.") for source in node.layer.sources)


def _largest(weight: Tensor, kept_so_far: Tensor | None, sparsity: float) -> Tensor:
    """What was pruned before goes first: training has since learned to do without it.

    Each channel's largest goes last. A channel without weights gets no gradient through, and is lost for good.
    """
    magnitude = weight.abs().flatten(1)
    magnitude.scatter_add_(1, magnitude.argmax(1, keepdim=True), magnitude.max() * magnitude.amax(1, True).sign())
    if kept_so_far is not None:
        magnitude.masked_fill_(~kept_so_far.flatten(1), -1)
    keep = torch.ones(weight.numel(), dtype=torch.bool, device=weight.device)
    keep[magnitude.flatten().topk(round(sparsity * weight.numel()), largest=False, sorted=False).indices] = False
    if dist.is_available() and dist.is_initialized():
        dist.broadcast(keep, 0)  # each rank has BatchNorm statistics of its own, and so its own ranking
    return keep.view(weight.shape)
