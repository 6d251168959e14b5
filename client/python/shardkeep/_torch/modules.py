"""Modules in a state. Keys leave out wrappers' names, so that any wrapping loads any other."""

import functools
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, cast

import torch
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from shardkeep._state.flatten import children, is_container
from shardkeep._state.metadata import item_for

# Their hooks only tend to their own wrappers, and take nothing but what the module gives.
_WRAPPING_PACKAGES = ("torch.distributed.", "torch._dynamo.")


class ModuleState:
    """A module's state, under keys that leave out its wrappers.

    Attributes:
        wrapped_keys: The module's own key for each key of the last `state_dict()`.
        metadata: The `_metadata` of that state.
    """

    def __init__(self, module: Module) -> None:
        self.module = module
        self.wrapped_keys: dict[str, str] = {}
        self.metadata: dict[str, Any] = {}

    @functools.cached_property
    def is_fsdp1(self) -> bool:
        """FSDP1 keeps flat parameters, and only its own collectives can undo that."""
        fsdp = sys.modules.get("torch.distributed.fsdp")
        return fsdp is not None and any(
            isinstance(part, fsdp.FullyShardedDataParallel) for _, part in self.parts
        )

    @functools.cached_property
    def parts(self) -> list[tuple[str, Module]]:
        """Each module inside it, with the prefix of its keys. Outer ones come first."""
        # Activation checkpointing takes its own name out of the keys.
        return [
            (f"{name}.".replace("_checkpoint_wrapped_module.", "") if name else "", part)
            for name, part in self.module.named_modules(remove_duplicate=False)
        ]

    def state_dict(self) -> dict[str, Any]:
        if self.is_fsdp1:
            from torch.distributed.checkpoint.state_dict import get_model_state_dict

            return get_model_state_dict(self.module)
        # The parameters themselves: detaching them is slow, and would hide ties on the meta device.
        wrapped = call_with(self.module.state_dict, keep_vars=True)
        self.metadata = getattr(wrapped, "_metadata", None) or {}
        self.wrapped_keys = {self.unwrap(key): key for key in wrapped}
        return OrderedDict(zip(self.wrapped_keys, wrapped.values(), strict=True))

    def state_to_save(self) -> dict[str, Any]:
        """The state, with the versions of the parts that may need them. torch.nn's do not."""
        state = self.state_dict()
        for prefix, part in self.parts:
            if part._version != 1 and not type(part)._load_from_state_dict.__module__.startswith(
                "torch.nn."
            ):
                path = self.unwrap(prefix)[:-1]
                state.update([item_for(path, {path: {"version": part._version}})])
        return state

    def hooked_parameters(self) -> Iterator[torch.Tensor]:
        """The parameters that a load hook may take from other keys than their own."""
        for _, part in self.parts:
            if loads_its_own_way(part):
                yield from part.parameters()

    def keep_wrappers(self) -> None:
        """From now on, the keys are the module's own."""
        self._wrappers = []

    def unwrap(self, key: str) -> str:
        for prefix, inner in self._wrappers:
            if key.startswith(prefix + inner):
                key = prefix + key.removeprefix(prefix + inner)
        return key

    def wrap(self, key: str) -> str:
        for prefix, inner in reversed(self._wrappers):
            if key.startswith(prefix):
                key = prefix + inner + key.removeprefix(prefix)
        return key

    @functools.cached_property
    def _wrappers(self) -> list[tuple[str, str]]:
        """Each wrapper's key prefix and its name for what it wraps, innermost first."""
        found = []
        for prefix, part in reversed(self.parts):
            if isinstance(part, DistributedDataParallel | DataParallel):
                found.append((prefix, "module."))
            elif "_orig_mod" in part._modules:  # From torch.compile.
                found.append((prefix, "_orig_mod."))
        return found


def loads_its_own_way(part: Module) -> bool:
    """Whether a module may take other keys and shapes than those of its own `state_dict()`."""
    if _overrides_loading(cast(Hashable, type(part))):
        return True
    hooks = part._load_state_dict_pre_hooks
    return bool(hooks) and not all(_is_of_wrapper(getattr(it, "hook", it)) for it in hooks.values())


@functools.lru_cache(maxsize=1024)
def _overrides_loading(cls: Any) -> bool:
    return any(
        getattr(cls, name) is not getattr(Module, name) and not _is_of_wrapper(getattr(cls, name))
        for name in ("_load_from_state_dict", "load_state_dict")
    )


def _is_of_wrapper(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith(_WRAPPING_PACKAGES)


def call_with(method: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Passes the options that a method takes. A module's override may take none."""
    parameters = inspect.signature(method).parameters
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        options = {name: value for name, value in options.items() if name in parameters}
    return method(*args, **options)


def modules_in(node: Any, path: tuple[Hashable, ...] = ()) -> Iterator[tuple[str, ModuleState]]:
    """Each module that a state holds directly, with its key prefix."""
    if isinstance(node, Module):
        yield "".join(f"{name!s}." for name in path), ModuleState(node)
    elif is_container(node):
        for name, item in children(node):
            if not isinstance(item, torch.Tensor):
                yield from modules_in(item, (*path, name))
