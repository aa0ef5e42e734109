"""Made-up arguments to trace a model on, and the check that the trace computes what the model does."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from qemu_tidl.errors import TidlError
from qemu_tidl.frontends.from_torch.assumptions import fields_of
from qemu_tidl.frontends.from_torch.calls import PLAIN, Call
from qemu_tidl.nn.base import Refusal

_FEW_FRAMES = 2
"""With one, a trace could not tell which axis is the batch."""


class Signature(NamedTuple):
    """All of an argument that a trace may depend on."""

    batch: int
    frame: torch.Size
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(argument: Any) -> "Signature":
        if not isinstance(argument, Tensor) or not argument.numel():
            got = f"a tensor of {tuple(argument.shape)}" if isinstance(argument, Tensor) else type(argument).__name__
            raise TidlError(f"The model got {got}, and needs a batch of N x C x H x W or of N x features.")
        dtype = torch.float32 if argument.is_floating_point() else argument.dtype
        return Signature(len(argument) if argument.dim() else 1, argument.shape[1:], dtype, argument.device)

    def zeros(self, device: torch.device) -> Tensor:
        return torch.zeros((), dtype=self.dtype, device=device).expand(self.batch, *self.frame)


def probes(
    given: Sequence[Signature], example_batch: int, arguments: Sequence[Tensor], keeps_batch: bool = False
) -> Iterator[list[Tensor]]:
    """Noise, since an example of zeros would hide any fault. Then what models that fail on it may take."""
    batch = given[0].batch
    counts = dict.fromkeys([_FEW_FRAMES, batch, example_batch, 1])
    for draw in (torch.randn, torch.rand):
        for count in counts if all(x.batch == batch for x in given) and not keeps_batch else [batch]:
            generator = torch.Generator().manual_seed(0)
            yield [_noise(x, count if x.shape[:1] == (batch,) else None, draw, generator) for x in arguments]
    yield [x.detach().float() if x.is_floating_point() else x.clone() for x in arguments]
    if not all(x.is_floating_point() for x in arguments):  # the device takes bytes where the float model would not
        yield [x.detach().float() for x in arguments]


def _noise(like: Tensor, count: int | None, draw: Any, generator: torch.Generator) -> Tensor:
    shape = like.shape if count is None else (count, *like.shape[1:])
    if like.is_floating_point():
        return draw(shape, generator=generator, dtype=torch.float32, device="cpu").to(like.device)
    if like.dtype == torch.uint8:
        return torch.randint(256, shape, generator=generator, dtype=like.dtype, device="cpu").to(like.device)
    return like[:1].expand(shape).clone() if like.dim() else like.clone()  # indices, say, of unknown limits


def float_result(model: nn.Module, arguments: Sequence[Tensor], call: Call = PLAIN, extras: Sequence[Any] = ()) -> Any:
    try:
        result = call.made(model, copied(arguments), copied(extras))
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        shapes = ", ".join(str(tuple(argument.shape)) for argument in arguments)
        raise TidlError(
            f"The float model fails on an example of {shapes}: {error}. Check the example's shape."
        ) from None
    # A node of an ONNX file that nothing here computes gives NaN, and is refused by name.
    if not hasattr(model, "output_names") and not all(x.isfinite().all() for x in _tensors(result)):
        raise TidlError(
            "The float model returns NaN or infinite values on the example. Check its weights and the example."
        )
    return result


def copied(arguments: Sequence[Any]) -> list[Any]:
    """A model may write to its arguments."""
    return list(tree_map_only(Tensor, lambda x: x.detach().clone(), list(arguments)))


def are_close(expected: Any, actual: Any, tolerance: float) -> bool:
    """Of integers, such as an argmax gives, ten times that share may differ."""
    wanted, got = _tensors(expected), _tensors(actual)
    return [x.shape for x in wanted] == [x.shape for x in got] and not any(
        (before - after).norm() > tolerance * before.norm() + 1e-12
        if before.is_floating_point()
        else (before != after).float().mean() > 10 * tolerance
        for before, after in zip(wanted, got, strict=True)
    )


def refuse_other_function() -> NoReturn:
    """Tracing cannot see everything, such as a test of a tensor's type."""
    raise Refusal(
        "model",
        "the traced model computes something else than the float one. It may test a tensor's type, keep a state "
        "from call to call, or be random in eval()",
        "Rewrite that code, or keep its module on the host with host=[...]",
    )


def _tensors(result: Any) -> list[Tensor]:
    leaves = tree_leaves(result)
    inner = (x for leaf in leaves if (fields := fields_of(leaf)) for x in tree_leaves(fields))
    return [x for x in (*leaves, *inner) if isinstance(x, Tensor)]
