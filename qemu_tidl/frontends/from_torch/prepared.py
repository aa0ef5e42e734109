"""The module that `prepare` returns."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from torch import Tensor, nn

from qemu_tidl.engine.pruned import zero_pruned_weights
from qemu_tidl.engine.state import LayerState
from qemu_tidl.engine.uncompiled import uncompiled
from qemu_tidl.errors import TidlError
from qemu_tidl.frontends.from_torch import hooks
from qemu_tidl.frontends.from_torch.assembly import Options
from qemu_tidl.frontends.from_torch.assumptions import Backup
from qemu_tidl.frontends.from_torch.calls import Call
from qemu_tidl.frontends.from_torch.probing import are_close, float_result, probes
from qemu_tidl.frontends.from_torch.repertoire import Repertoire
from qemu_tidl.frontends.from_torch.script import Script
from qemu_tidl.nn.boundary import Input
from qemu_tidl.nn.recording import Recording, evaluating
from qemu_tidl.nn.tape import active_tape


class Prepared(nn.Module):
    """The float model's own modules and attributes, run as the device runs them.

    Each device layer's range and calibration lie under the module that it stands for, as `stage`. Those that stand
    for none, such as the sum of a residual block, lie under `tidl`. So the float model's checkpoints load, and
    `named_parameters` is unchanged.
    """

    def __init__(self, model: nn.Module, example: Sequence[Tensor], options: Options) -> None:
        super().__init__()
        vars(self).update({name: x for name, x in vars(model).items() if name not in (*hooks.TABLES, "forward")})
        self._modules, added = dict(model._modules), "tidl"
        while hasattr(model, added):
            added += "_"
        self.add_module(added, nn.ModuleDict().train(model.training))
        self._repertoire = Repertoire(model, added, options, example)
        self.register_load_state_dict_post_hook(_after_loading)
        if hooks.hook_ids(model):
            self._sort_hooks(example)

    def _sort_hooks(self, example: Sequence[Tensor]) -> None:
        """Hooks that shape the result become part of the graph. Those that only watch are called in every run."""
        repertoire, model = self._repertoire, self._repertoire.model
        probe, every = next(probes(repertoire.example, len(example[0]), example)), hooks.hook_ids(model)

        def result(traced: set[int]) -> Any:
            backup, found = Backup(model), None
            with evaluating(model), hooks.only_traced_hooks(model, traced), suppress(Exception):
                found = float_result(model, probe)
            backup.restore()
            return found

        expected = result(every)
        if not are_close(expected, result(set()), 0.0):
            repertoire.traced_hooks = {
                key for key in every if not are_close(expected, result(every - {key}), 0.0)
            } or every
        for name in hooks.TABLES:  # the model's own are called by torch
            if isinstance(table := vars(model)[name], dict):
                vars(self)[name].update({key: x for key, x in table.items() if key not in repertoire.traced_hooks})

    def __getattr__(self, name: str) -> Any:
        """The float model's own methods and properties work on the prepared model."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            kind = type(vars(self)["_repertoire"].model) if "_repertoire" in vars(self) else object
            if name.startswith("__") or not hasattr(kind, name):
                raise
        found = inspect.getattr_static(kind, name)
        return found.__get__(self, kind) if hasattr(found, "__get__") else found

    @property
    def argument_count(self) -> int:
        return len(self._repertoire.example)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if type(model := self._repertoire.model).train is not nn.Module.train:  # it may keep its BatchNorms in `eval()`
            self._repertoire.synchronize(self)
            model.train(mode)
        return self

    def __getitem__(self, index: int) -> nn.Module:
        """A prepared `Sequential` keeps its positions."""
        if isinstance(index, slice):
            raise TidlError("A prepared model cannot be sliced. Slice the float model, and prepare that.")
        return self.get_submodule(self._positions()[index])

    def __iter__(self) -> Iterator[nn.Module]:
        return map(self.get_submodule, self._positions())

    def __setitem__(self, index: int, module: nn.Module) -> None:
        self.add_module(self._positions()[index], module)

    def _positions(self) -> list[str]:
        return [name for name in self._modules if name != self._repertoire.added]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """It takes what the float model takes. The first parameters are the frames, as many as the example has."""
        if args and isinstance(args[0], Mapping):
            return self._take_batch(args, kwargs)
        script, arguments = self._script(args, kwargs)
        return script(arguments)

    def _take_batch(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A model that takes either frames or a whole batch picks the frames out, and calls itself on them."""
        try:
            return type(self._repertoire.model).forward(self, *args, **kwargs)
        except (TypeError, AttributeError) as error:
            raise TidlError(f"The model's forward fails on a dict ({error}). Pass the frames as a tensor.") from error

    @uncompiled
    def _script(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Script, Sequence[Any]]:
        """With the arguments that it takes."""
        count = self.argument_count
        if kwargs or len(args) > count:
            try:
                bound = inspect.signature(self._repertoire.model.forward).bind(*args, **kwargs)
            except TypeError as error:
                raise TidlError(f"The model's forward does not take these arguments: {error}.") from None
            args, kwargs = bound.args, bound.kwargs
        frames, (call, extras) = args[:count], Call.of(args[count:], kwargs)
        script = self._repertoire.script(self, frames, call, extras, quiet=active_tape.get() is not None)
        return script, [*frames, *extras]

    def own_recording(self, arguments: Sequence[Tensor]) -> Recording:
        return self._repertoire.record(self, arguments)

    def _save_to_state_dict(self, *args: Any) -> None:
        if any(isinstance(state, LayerState) and state.keep is not None for state in self.modules()):
            zero_pruned_weights(self._repertoire.nodes(self))
        self._repertoire.synchronize(self)
        self._repertoire.model._save_to_state_dict(*args)  # which may have an extra state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for path, module in self.named_modules():
            if isinstance(module, Input):
                module.refuse_other_target(
                    state_dict, f"{prefix}{path}.", getattr(state_dict, "_metadata", {}).get(prefix + path, {})
                )
        # Checkpoints of format 1 repeat the parameters of a module that runs as several layers.
        for key in self.get_submodule(added := self._repertoire.added)._modules:
            for name in ("weight", "bias"):
                state_dict.pop(f"{prefix}{added}.{key}.{name}", None)
        for key in state_dict:
            if key.startswith(prefix) and key.endswith((".stage.range", ".bare.range")):
                self._make_room(*key.removeprefix(prefix).rsplit(".", 2)[:2])
        if (extra := prefix + "_extra_state") in state_dict:
            type(self._repertoire.model).set_extra_state(self, state_dict.pop(extra))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _make_room(self, path: str, name: str) -> None:
        """For the state of a layer that runs only at another size, or with other settings."""
        parent, _, key = path.rpartition(".")
        if parent == self._repertoire.added and key not in (added := self.get_submodule(parent))._modules:
            added.add_module(key, nn.Module())
        with suppress(AttributeError):  # a key of another model's, which torch then reports
            if name not in (home := self.get_submodule(path))._modules and not isinstance(home, LayerState):
                home.add_module(name, LayerState(device=next(self.buffers()).device).train(self.training))


def _after_loading(module: nn.Module, keys: Any) -> None:
    if isinstance(module, Prepared):
        module._repertoire.rebuild_graphs()
