"""What all drop-in layers share."""

import inspect
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch import Tensor, nn

from qemu_tidl.engine.device_model import DeviceModel, ModelsBySize
from qemu_tidl.engine.fixed_tensor import FixedTensor
from qemu_tidl.engine.node import NO_SOURCE, Builder, Node, Symbol
from qemu_tidl.engine.pruned import zero_pruned_weights
from qemu_tidl.engine.source import Affine, Lookup, Source, lookup
from qemu_tidl.engine.state import LayerState
from qemu_tidl.engine.uncompiled import uncompiled
from qemu_tidl.errors import TidlError
from qemu_tidl.graph import ops
from qemu_tidl.graph.forms import Form
from qemu_tidl.graph.graph import Activation, Layer
from qemu_tidl.nn.boundary import Input
from qemu_tidl.nn.carrier import Carrier
from qemu_tidl.nn.tape import active_tape, run_alone
from qemu_tidl.targets.base import Span, Target, refuse_errors


def torch_class(kind: type) -> Any:
    """The one of torch's that a drop-in stands for."""
    return next(base for base in kind.__mro__ if base.__module__.startswith("torch.nn.modules."))


class DeviceModule(nn.Module):
    """A module that stands for one or a few device layers, which `expand` adds to a graph.

    It goes first among a class's bases, and passes torch's constructor arguments on to the torch module behind
    it. Called with tensors it returns real values; called with `FixedTensor`s, it returns those.
    """

    __signature__: inspect.Signature

    ranged = True
    """Whether its output has a range of its own."""
    returns_tuple = False

    # What is merged into it: set by the merged forms, and by `qt.prepare`.
    affines: tuple[Affine, ...] = ()
    activation = Activation.NONE
    merged_pool: ops.Pool | None = None
    sources: tuple[str, ...] = ()
    lookups: Mapping[str, Lookup] = MappingProxyType({})
    """Where `qt.prepare` found the tensors that it uses in place of its own."""
    ends_in_weights = False
    """Whether only weights read its output. A drop-in cannot know."""
    weight_owner: nn.Module | None = None

    revision = 0
    """It counts the changes after which its layers may be other ones."""

    def __init_subclass__(cls) -> None:
        """Show torch's signature in `help` and in editors, in place of `*args, **kwargs`."""
        super().__init_subclass__()
        original = torch_class(cls)
        if original is not nn.Module:
            keyword = inspect.Parameter("target", inspect.Parameter.KEYWORD_ONLY, default=None)
            own = (x for x in inspect.signature(original).parameters.values() if x.kind is not x.VAR_KEYWORD)
            cls.__signature__ = inspect.Signature([*own, keyword])

    def __init__(self, *args: Any, target: Target | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.name, self.target = type(self).__name__, target
        self.stage = LayerState(self.ranged, kwargs.get("device"))
        self.input: Input | None = Input(target=target, device=kwargs.get("device"))
        self._helpers: dict[str, LayerState] = {}
        self._models = ModelsBySize()

    @property
    def version(self) -> tuple[int, bool]:
        return self.revision, self._modules["stage"].as_filter  # type: ignore[union-attr, return-value]

    def __setattr__(self, name: str, value: Any) -> None:
        before = getattr(self, name, self)
        is_same = before is value or (isinstance(value, str) and before == value)
        if not (is_same or name == "training" or (isinstance(before, Tensor) and isinstance(value, Tensor))):
            vars(self)["revision"] = self.revision + 1
        super().__setattr__(name, value)

    def _save_to_state_dict(self, *args: Any) -> None:
        if self.stage.keep is not None:
            zero_pruned_weights([node for model in self._models.latest() for node in model.nodes])
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if self.input is not None:  # before any of its tensors has changed
            self.input.refuse_other_target(state_dict, f"{prefix}input.", {})
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.revision += 1

    @uncompiled
    def forward(self, *inputs: Any) -> Any:
        if len(inputs) == 1 and isinstance(inputs[0], list | tuple):
            inputs = tuple(inputs[0])
        fixed = inputs if isinstance(inputs[0], FixedTensor) else [*map(self._fixed, inputs)]
        # A replica, as DataParallel makes them, shares this module's attributes and has other parameters.
        version, sizes = (id(self), self.version, fixed[0].target), tuple((x.frame_shape, x.rank) for x in fixed)
        model = self._models.get(version, sizes, lambda: self.alone(fixed[0].target, sizes))
        if not active_tape.get():  # a tape takes all layers, so that one report can list their faults
            refuse_errors(model.refusals)
        outputs: list[Any] = run_alone(model, fixed)
        outputs = outputs if fixed is inputs else [*map(Carrier.of, outputs)]
        return tuple(outputs) if self.returns_tuple or len(outputs) > 1 else outputs[0]

    def alone(self, target: Target, sizes: Sequence[tuple[ops.Shape, int]]) -> DeviceModel:
        """Its layers as a model of their own, given each input's shape and rank."""
        builder = Builder(target)
        result = self.expand(*(builder.enter(*size) for size in sizes))
        return DeviceModel(target, builder.nodes, [x.data_id for x in (result if type(result) is tuple else [result])])

    def expand(self, *inputs: Any) -> Any:
        """Add its layers to the graph that the input symbols belong to, and return its output symbol or symbols."""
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

    def _own_source(self) -> Source:
        weight, bias = (self.lookups.get(name) or lookup(self, name) for name in ("weight", "bias"))
        return Source(weight, bias, self.affines)

    def _add(
        self, layer: Layer, inputs: Sequence[Symbol], source: Source = NO_SOURCE, state: LayerState | None = None
    ) -> list[Symbol]:
        """A layer with the module's own range, unless another state is given."""
        outputs = inputs[0].builder.add(Node(layer, state or self.stage, source, self), inputs)
        if self.ends_in_weights or not inputs[0].target.drifts(layer, inputs[0].frame_shape):
            return outputs
        return [self._add_helper("rescale", ops.Scale(outputs[0].frame_shape[0]), outputs)]

    def _add_helper(
        self,
        role: str,
        op: ops.Op,
        inputs: Sequence[Symbol],
        source: Source = NO_SOURCE,
        gain: float = 1.0,
        span: Span | None = None,
        activation: Activation = Activation.NONE,
    ) -> Symbol:
        """A layer without a range: its output covers `span`, or else `gain` times what its inputs do."""
        state = self._helpers.get(role) or self._helpers.setdefault(role, LayerState(ranged=False).eval())
        layer = Layer(f"{self.name}.{role}", op, activation=Activation.PRELU if source.slope else activation)
        return inputs[0].builder.add(Node(layer, state, source, self, gain, span), inputs)[0]

    def add_form(self, form: Form, own: int, x: Symbol, sources: Mapping[int, Source]) -> Symbol:
        """The piece at index `own` is the module's own layer, with its range. `sources` go by index too."""
        for index, (op, _, gain) in enumerate(form):
            source = sources.get(index, NO_SOURCE)
            if index == own:
                (x,) = self._add(self._layer(op), [x], source)
            else:
                x = self._add_helper(f"part{index}", op, [x], source, gain)
        return x

    def _refuse(self, problem: str, fix: str) -> "Refusal":
        return Refusal(self.name, problem, fix)


class Refusal(TidlError):
    """Something that cannot run on the device. `prepare` collects these, to report them all at once."""

    def __init__(self, *name_problem_fix: str) -> None:
        super().__init__(*name_problem_fix)
        self.name, self.problem, self.fix = name_problem_fix

    def __str__(self) -> str:
        return f"{self.name}: {self.problem}. {self.fix}."
