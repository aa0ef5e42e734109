"""What all drop-in layers share."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from qemu_tidl.errors import TidlError
from qemu_tidl.graph import ops
from qemu_tidl.graph.forms import Form
from qemu_tidl.graph.graph import Activation, Layer
from qemu_tidl.nn.boundary import Input
from qemu_tidl.nn.carrier import Carrier
from qemu_tidl.nn.fixed_tensor import FixedTensor
from qemu_tidl.nn.folding import Affine, Source
from qemu_tidl.nn.stage import Stage
from qemu_tidl.nn.tape import active_tape
from qemu_tidl.nn.uncompiled import uncompiled
from qemu_tidl.targets.base import Span, Target


class DeviceModule(nn.Module):
    """A module that runs as one or a few device layers.

    It goes first among a class's bases, and passes torch's constructor arguments on to the torch module behind
    it. Given tensors it returns real values; given `FixedTensor`s, as in a prepared model, it returns those.
    """

    __signature__: inspect.Signature

    ranged = True
    """Whether its output has a range of its own."""

    # What is merged into it: set by the merged forms, and by `qt.prepare`.
    steps: tuple[Affine, ...] = ()
    activation = Activation.NONE
    merged_pool: ops.Pool | None = None
    sources: tuple[str, ...] = ()

    def __init_subclass__(cls) -> None:
        """Show torch's signature in `help` and in editors, in place of `*args, **kwargs`."""
        super().__init_subclass__()
        original = next(base for base in cls.__mro__ if base.__module__.startswith("torch.nn.modules."))
        if original is not nn.Module:
            keyword = inspect.Parameter("target", inspect.Parameter.KEYWORD_ONLY, default=None)
            cls.__signature__ = inspect.Signature([*inspect.signature(original).parameters.values(), keyword])

    def __init__(self, *args: Any, target: Target | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.name, self.target = type(self).__name__, target
        self.stage = Stage(self.ranged, kwargs.get("device"))
        self.input: Input | None = Input(target=target, device=kwargs.get("device"))
        self._helpers: dict[str, Stage] = {}

    @uncompiled
    def forward(self, *inputs: Any) -> Any:
        if len(inputs) == 1 and isinstance(inputs[0], list | tuple):
            inputs = tuple(inputs[0])
        if isinstance(inputs[0], FixedTensor):
            return self.compute(*inputs)
        result = self.compute(*map(self._fixed, inputs))
        return Carrier.of(result) if isinstance(result, FixedTensor) else tuple(map(Carrier.of, result))

    def compute(self, *inputs: Any) -> Any:
        raise NotImplementedError

    def _fixed(self, x: Tensor) -> FixedTensor:
        if isinstance(x, Carrier) and (fixed := x.fixed):
            if self.target and self.target != fixed.target:
                raise TidlError(
                    f"Layer '{self.name}' is for {self.target}, and its input comes from a layer for "
                    f"{fixed.target}. Give the first layer the target; the others follow it."
                )
            return fixed
        tape = active_tape.get()
        if self.input is None:
            raise TidlError(f"Layer '{self.name}' belongs to a prepared model. Call that model, not its parts.")
        if tape and not any(x is argument for argument in tape.arguments):
            cause = f"'{tape.last_float_op}'" if tape.last_float_op else "an operation"
            raise TidlError(
                f"Layer '{self.name}' reads a tensor that {cause} computed in float, outside qt.nn. Use the qt.nn "
                "layer for it, pass the model through qt.prepare, or put qt.nn.Input behind code meant for the host."
            )
        return self.input.enter(x)

    def _layer(self, op: ops.Op) -> Layer:
        return Layer(self.name, op, activation=self.activation, pool=self.merged_pool, sources=self.sources)

    def _helper(
        self, role: str, op: ops.Op, inputs: Sequence[FixedTensor], source: Source, span: Span | None = None
    ) -> FixedTensor:
        """Run a layer that needs no state, since its range follows its input's."""
        stage = self._helpers.get(role) or self._helpers.setdefault(role, Stage(ranged=False))
        stage.training = self.training
        # ReLU keeps an unsigned tensor unsigned, and so keeps its eighth bit.
        keeps_sign = (span[0] < 0 if span else inputs[0].format.signed) or not isinstance(op, ops.Conv | ops.Scale)
        activation = (
            Activation.PRELU if source.slope is not None else Activation.NONE if keeps_sign else Activation.RELU
        )
        return stage.run(Layer(f"{self.name}.{role}", op, activation=activation), inputs, source, span)[0]

    def run_form(self, form: Form, own: int, x: FixedTensor, sources: Mapping[int, Source]) -> FixedTensor:
        """The piece at index `own` is the module's own layer, with its range. `sources` go by index too."""
        for index, (op, _, gain) in enumerate(form):
            source = sources.get(index, Source())
            if index == own:
                (x,) = self.stage.run(self._layer(op), [x], source)
            else:
                span = None if gain == 1 else (gain * x.format.span[0], gain * x.format.span[1])
                x = self._helper(f"part{index}", op, [x], source, span)
        return x

    def _converted(self, op: ops.Op, inputs: Sequence[FixedTensor]) -> list[FixedTensor]:
        """The inputs, each requantized first if the device cannot join it as it is."""
        spans = inputs[0].target.conversions(op, [x.format for x in inputs])
        return [
            x if span is None else self._helper(f"convert{index}", ops.Scale(x.frame_shape[0]), [x], Source(), span)
            for index, (x, span) in enumerate(zip(inputs, spans, strict=True))
        ]

    def _refuse(self, problem: str, fix: str) -> "Refusal":
        return Refusal(self.name, problem, fix)


class Refusal(TidlError):
    """Something that no device does. `prepare` collects these, to report them all at once."""

    def __init__(self, *name_problem_fix: str) -> None:
        super().__init__(*name_problem_fix)
        self.name, self.problem, self.fix = name_problem_fix

    def __str__(self) -> str:
        return f"{self.name}: {self.problem}. {self.fix}."
