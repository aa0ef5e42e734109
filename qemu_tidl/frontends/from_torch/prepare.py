"""From an unmodified float model to one that computes what the device does."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qemu_tidl.engine.device_model import DeviceModel
from qemu_tidl.errors import TidlError
from qemu_tidl.files import PathLike
from qemu_tidl.frontends.from_torch.assembly import Options
from qemu_tidl.frontends.from_torch.prepared import Prepared
from qemu_tidl.graph.graph import Graph
from qemu_tidl.nn.base import DeviceModule
from qemu_tidl.nn.recording import Recording, as_arguments, record
from qemu_tidl.targets import Eve
from qemu_tidl.targets.base import Span, Target, refuse_errors

_FEW_LAYERS = 100  # too few to reach a device's limit, whatever is added


def prepare(
    model: nn.Module | PathLike,
    example: Tensor | Sequence[Tensor] | None = None,
    *,
    target: Target | None = None,
    host: Sequence[str] = (),
    cut_after: Sequence[str] = (),
    input_range: Span | None = None,
) -> Prepared:
    """A copy of `model` that computes what the device does. Calibrate or train it next.

    Args:
        model: a torch module, or the path of an ONNX file, which needs no example.
        example: a batch that the model accepts, or a tuple of one per input. Only its shape counts.
        target: the device; `Eve()` by default.
        host: names of modules to keep in float on the host. One that reads only the model's inputs is
            preprocessing. Any other takes along all that depends on it: name each further layer with weights too,
            or give `cut_after`.
        cut_after: names of modules whose outputs are the device's. What they do not need stays on the host.
        input_range: the real values of the lowest and highest input integer, such as (0, 1) for 8-bit
            pixels divided by 255. By default calibration finds it.

    Raises:
        TidlError: naming every layer that the device cannot run, and what to do about each.
    """
    if isinstance(model, str | os.PathLike):
        from qemu_tidl.frontends.from_onnx.reader import read_onnx  # onnx takes a while to import

        model, example = read_onnx(model, [] if example is None else [x.shape[1:] for x in as_arguments(example)])
    prepared, recording = convert(
        model, example, target=target, host=host, cut_after=cut_after, input_range=input_range
    )
    refuse_errors(recording.violations())
    if len(recording.graph.layers) > _FEW_LAYERS:
        refuse_errors(recording.target.violations(_with_conversions(recording)))
    return prepared


@torch.inference_mode(False)  # so that the result can be trained
def convert(
    model: nn.Module,
    example: Tensor | Sequence[Tensor] | None,
    *,
    target: Target | None = None,
    host: Sequence[str] = (),
    cut_after: Sequence[str] = (),
    input_range: Span | None = None,
) -> tuple[Prepared, Recording]:
    """`prepare` without its verdict: what the device cannot do shows in the float recording as `Unsupported`."""
    if not isinstance(model, nn.Module) or isinstance(model, Prepared | torch.jit.ScriptModule):
        raise TidlError(f"prepare needs the float model, as an eager torch.nn.Module; it got a {type(model).__name__}.")
    if target is not None and not isinstance(target, Target):
        raise TidlError(f"target must be a value such as qt.targets.Eve(); got {target!r}.")
    host, cut_after = ([names] if isinstance(names, str) else list(names) for names in (host, cut_after))
    # A model from an ONNX file also answers to its nodes' names, which are the ones that messages show.
    paths = {getattr(module, "source_name", path): path for path, module in model.named_modules()}
    host, cut_after = ([paths.get(name, name) for name in names] for names in (host, cut_after))
    model = _float32_copy(model)
    if isinstance(model, DeviceModule | nn.modules.batchnorm._BatchNorm):
        model = nn.Sequential(model).train(model.training)
    own_targets = (layer.target for layer in model.modules() if isinstance(layer, DeviceModule) and layer.target)
    tensors = [*model.parameters(), *model.buffers()]
    arguments = [argument.to(tensors[0].device) if tensors else argument for argument in as_arguments(example)]
    arguments = [argument.float() if argument.is_floating_point() else argument.clone() for argument in arguments]
    prepared = Prepared(model, arguments, Options(target or next(own_targets, Eve()), host, cut_after, input_range))
    return prepared, record(prepared, arguments)


def _float32_copy(model: nn.Module) -> nn.Module:
    """A tensor that the last pass left in an attribute is copied without its history, which torch would refuse."""
    attributes = tree_leaves([list(vars(module).values()) for module in model.modules()])
    memo = {id(x): x.detach().clone() for x in attributes if isinstance(x, Tensor) and not x.is_leaf}
    try:
        return copy.deepcopy(model, memo).float()
    except (RuntimeError, TypeError) as error:
        raise TidlError(
            f"The model cannot be copied ({str(error).splitlines()[0].rstrip('.')}). "
            "Delete the attribute that holds such an object."
        ) from None


def _with_conversions(in_float: Recording) -> Graph:
    """The graph with the layers that convert between element types, which only a plan adds."""
    nodes = [
        replace(node, span=(0.0 if node.layer.activation.rectifies else -1.0, 1.0)) if node.state.is_unset else node
        for node in in_float.nodes
    ]
    return DeviceModel(in_float.target, nodes, in_float.graph.outputs).exact(in_float.device).graph
