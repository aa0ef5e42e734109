"""A layer's work on activations in a training step, once its integers are known."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from qemu_tidl.errors import TidlError
from qemu_tidl.fixed.gradients import Mask, Observer, straight_through
from qemu_tidl.graph import ops
from qemu_tidl.graph.graph import Layer
from qemu_tidl.nn.convolution import device_sums
from qemu_tidl.nn.fixed_tensor import FixedTensor
from qemu_tidl.nn.folding import Folded, along_outputs
from qemu_tidl.nn.live import on_device
from qemu_tidl.nn.schedule import Work
from qemu_tidl.runtime.step import Step
from qemu_tidl.targets.base import Kernel


def folded_work(
    layer: Layer, inputs: Sequence[FixedTensor], folded: Folded, kernel: Kernel, mask: Mask, observe: Observer | None
) -> Work:
    """As the device computes it. It uses the kernel's weight up."""
    operands = [x.operand for x in inputs]
    if not isinstance(layer.op, ops.Conv):
        step = Step(layer, with_gradients(kernel, folded, inputs[0]), operands, exact=False, mask=mask)
        return partial(step, observe=observe)
    step = Step(layer, kernel, operands, exact=False, mask=mask)
    scale, gain = (on_device(values, kernel.weight) for values in (kernel.accumulator_scale, kernel.gain))
    sums = device_sums(layer.op, inputs[0], folded, kernel.weight, step.bias, scale, gain)
    return lambda values: [step.finish(sums(values[0]), observe, gain_in_gradient=False)]


def with_gradients(kernel: Kernel, folded: Folded, x: FixedTensor) -> Kernel:
    """The same integers, differentiable as if rounding were the identity."""
    if folded.own is None or not torch.is_grad_enabled():
        return kernel
    (weight, bias, slope), scale = folded.parameters(), on_device(kernel.accumulator_scale, folded.own)
    return replace(
        kernel,
        weight=straight_through(kernel.weight, weight, along_outputs(scale, folded.own) * x.format.true_scale),
        bias=None if kernel.bias is None else straight_through(torch.as_tensor(kernel.bias), bias, scale),
        slope=None if kernel.slope is None else straight_through(torch.as_tensor(kernel.slope), slope),
    )


def refuse_recomputation(name: str) -> None:
    """Such a checkpoint joins the first pass's scales to the second's tensors, and the first has moved the scales."""
    is_in_backward = torch._C._current_graph_task_id() != -1
    if is_in_backward and torch._C._autograd._top_saved_tensors_default_hooks(True):
        raise TidlError(
            f"Layer '{name}' runs a second time for torch.utils.checkpoint, but its scales have moved, so the "
            "gradients would be wrong. Pass use_reentrant=True, or call qt.freeze(model)."
        )
