"""Where a prepared model keeps each layer's state, and so what its keys in a `state_dict` are."""

from collections.abc import Collection

import torch
from torch import nn

from qemu_tidl.engine.state import LayerState
from qemu_tidl.frontends.from_torch.hooks import PartGuard
from qemu_tidl.nn.base import DeviceModule
from qemu_tidl.nn.boundary import Input

_TAKEN_KEYS = set(dir(nn.ModuleDict()))


class Homes:
    """A layer's state goes under the torch module that it stands for, and else into `added`.

    Layers are made anew for each trace, and take over the states that are there.
    """

    def __init__(self, model: nn.Module, added: nn.Module, host: Collection[str], device: torch.device) -> None:
        self._modules, self._added, self._device = dict(model.named_modules()), added, device
        self._own = set(self._modules.values())
        self._on_host = {part for name in host for part in self._modules[name].modules()}
        self._taken: set[nn.Module] = set()

    def settle(self, name: str, layer: nn.Module) -> nn.Module:
        """Returns the layer to run."""
        if layer in self._own:
            return layer
        if isinstance(layer, Input):
            return self._added_home(name, layer)
        assert isinstance(layer, DeviceModule)
        layer.eval()
        if states := {key: x for key, x in layer.named_children() if isinstance(x, LayerState) and x.range is not None}:
            home = self._torch_home(name, layer) or self._added_home(name, nn.Module())
            for key, state in states.items():
                if key not in home._modules:
                    home.add_module(key, state.to(self._device))
                layer._modules[key] = home._modules[key]
        return layer

    def vacate(self) -> None:
        """Drop the states that no layer has taken over."""
        for key, home in list(self._added.named_children()):
            if home not in self._taken:
                delattr(self._added, key)

    def _torch_home(self, name: str, layer: DeviceModule) -> nn.Module | None:
        for home in (layer.weight_owner, self._modules.get(name)):
            if home is None or home in self._taken or not type(home).__module__.startswith("torch.nn."):
                continue
            has_children = any(not isinstance(child, LayerState) for child in home.children())
            if home is self._modules[""] or (not layer.lookups and (home._parameters or home._buffers or has_children)):
                continue
            self._taken.add(home)
            is_guarded = any(isinstance(hook, PartGuard) for hook in home._forward_pre_hooks.values())
            if layer.lookups and not is_guarded and home not in self._on_host:
                home.register_forward_pre_hook(PartGuard(name))
            return home
        return None

    def _added_home(self, name: str, new: nn.Module) -> nn.Module:
        key = "".join(letter if letter.isalnum() else "_" for letter in name)
        while key in _TAKEN_KEYS or self._added._modules.get(key) in self._taken:
            key += "_"
        if key not in self._added._modules:
            self._added.add_module(key, new.to(self._device))
        self._taken.add(home := self._added.get_submodule(key))
        return home
