"""The module that `prepare` returns."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from typing import Any, Self

from torch import Tensor, nn

from qemu_tidl.engine.pruned import zero_pruned_weights
from qemu_tidl.engine.state import LayerState
from qemu_tidl.engine.uncompiled import uncompiled
from qemu_tidl.frontends.from_torch import hooks
from qemu_tidl.frontends.from_torch.assembly import Options
from qemu_tidl.frontends.from_torch.assumptions import Backup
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
        repertoire, model, results = self._repertoire, self._repertoire.model, []
        probe = next(probes(repertoire.example, len(example[0]), example))
        for traced in (hooks.hook_ids(model), ()):
            backup = Backup(model)
            with evaluating(model), hooks.only_traced_hooks(model, traced), suppress(Exception):
                results.append(float_result(model, probe))
            backup.restore()
        if len(results) < 2 or not are_close(results[0], results[1], 0.0):
            repertoire.traced_hooks = hooks.hook_ids(model)
        else:
            vars(self).update({name: copy(vars(model)[name]) for name in hooks.TABLES})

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
        return self.get_submodule(self._positions()[index])

    def __setitem__(self, index: int, module: nn.Module) -> None:
        self.add_module(self._positions()[index], module)

    def _positions(self) -> list[str]:
        return [name for name in self._modules if name != self._repertoire.added]

    def forward(self, *arguments: Any) -> Any:
        return self._script(arguments)(arguments)

    @uncompiled
    def _script(self, arguments: Sequence[Any]) -> Script:
        return self._repertoire.script(self, arguments, quiet=active_tape.get() is not None)

    def own_recording(self, arguments: Sequence[Tensor]) -> Recording:
        return self._repertoire.record(self, arguments)

    def _save_to_state_dict(self, *args: Any) -> None:
        if any(isinstance(state, LayerState) and state.keep is not None for state in self.modules()):
            zero_pruned_weights(self._repertoire.nodes(self))
        super()._save_to_state_dict(*args)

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
        super()._load_from_state_dict(state_dict, prefix, *args)


def _after_loading(module: nn.Module, keys: Any) -> None:
    if isinstance(module, Prepared):
        module._repertoire.rebuild_graphs()
