"""Straight-through gradients for many tensors in one autograd node.

A tensor that the loss does not depend on gets no gradient, as in the float model. Zeros would let weight decay move it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qemu_tidl.engine.folding import picked, present

Gradients = Sequence[Tensor | None]
Rule = Callable[[Gradients], Gradients]
"""From the gradients of the values to those of their sources."""


class _Linked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *sources: Tensor) -> tuple[Tensor, ...]:
        values, are_wanted, ctx.rule, read_later = settings
        ctx.save_for_backward(*read_later)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(value for value, is_wanted in zip(values, are_wanted, strict=True) if not is_wanted)
        )
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # autograd then checks that nothing has changed them
        return None, *ctx.rule(gradients)


def linked(
    values: Sequence[Tensor],
    are_wanted: Sequence[bool],
    sources: Sequence[Tensor],
    rule: Rule,
    read_later: Sequence[Tensor] = (),
) -> Sequence[Tensor]:
    """The values as they are. Those that are wanted take gradients, and `rule` passes them on to the sources.

    `read_later` are the tensors that the rule reads.
    """
    return (
        _Linked.apply((values, are_wanted, rule, read_later), *sources)
        if torch.is_grad_enabled() and any(are_wanted)
        else values
    )


def times(slopes: Sequence[Tensor], gradients: Gradients) -> list[Tensor | None]:
    """Each product takes its slope's memory layout."""
    found = present(gradients)
    products = iter(torch._foreach_mul(picked(slopes, found), picked(gradients, found)) if found else ())
    return [None if gradient is None else next(products) for gradient in gradients]


def joined(parts: list[Tensor], are_used: Sequence[bool]) -> Tensor:
    """`torch.cat`. The backward pass of its readers fills `are_used` in, and the other parts get no gradient."""
    if not (torch.is_grad_enabled() and any(part.requires_grad for part in parts)):
        return torch.cat(parts)
    sizes = [len(part) for part in parts]

    def rule(gradients: Gradients) -> Gradients:
        assert gradients[0] is not None
        return [x if is_used else None for x, is_used in zip(gradients[0].split(sizes), are_used, strict=True)]

    with torch.no_grad():
        flat = torch.cat(parts)
    return linked([flat], [True], parts, rule)[0]
