"""Modules in a state. Keys leave out wrappers' names, so that any wrapping loads any other."""

import functools
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from shardkeep._errors import StateMismatchError, first_few
from shardkeep._state.flatten import children, is_container


class ModuleState:
    """A Stateful view of a module."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._wrapped_keys: dict[str, str] = {}
        self._metadata: Any = None
        self._on_meta = False

    @functools.cached_property
    def is_fsdp1(self) -> bool:
        """FSDP1 keeps flat parameters, and only its own collectives can undo that."""
        fsdp = sys.modules.get("torch.distributed.fsdp")
        return fsdp is not None and any(
            isinstance(part, fsdp.FullyShardedDataParallel) for _, part in self._parts
        )

    def state_dict(self) -> dict[str, Any]:
        if self.is_fsdp1:
            from torch.distributed.checkpoint.state_dict import get_model_state_dict

            return get_model_state_dict(self.module)
        # The parameters themselves: detaching them is slow, and would hide ties on the meta device.
        wrapped = _call(self.module.state_dict, keep_vars=True)
        self._metadata = getattr(wrapped, "_metadata", None)
        self._on_meta = any(isinstance(v, torch.Tensor) and v.is_meta for v in wrapped.values())
        self._wrapped_keys = {self._unwrap(key): key for key in wrapped}
        return OrderedDict(zip(self._wrapped_keys, wrapped.values(), strict=True))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back the result of `state_dict`, once it has been filled."""
        if self.is_fsdp1:
            from torch.distributed.checkpoint.state_dict import set_model_state_dict

            set_model_state_dict(self.module, state)
            return
        wrapped: Any = OrderedDict((key, state[name]) for name, key in self._wrapped_keys.items())
        wrapped._metadata = self._metadata
        # Not strict, since a module may leave parts, such as frozen weights, out of its own state.
        options = {"strict": False} | ({"assign": True} if self._on_meta else {})
        result = _call(self.module.load_state_dict, wrapped, **options)
        if refused := getattr(result, "unexpected_keys", None):
            raise StateMismatchError(
                f"{type(self.module).__name__}.load_state_dict does not take what its state_dict "
                f"gives: {first_few(refused)}",
                reason="state_mismatch",
                keys=refused,
            )

    def _unwrap(self, key: str) -> str:
        for prefix, inner in self._wrappers:
            if key.startswith(prefix + inner):
                key = prefix + key.removeprefix(prefix + inner)
        return key

    @functools.cached_property
    def _parts(self) -> list[tuple[str, Module]]:
        return list(self.module.named_modules(remove_duplicate=False))

    @functools.cached_property
    def _wrappers(self) -> list[tuple[str, str]]:
        """Each wrapper's key prefix and its name for what it wraps, innermost first."""
        found = []
        for name, part in reversed(self._parts):
            # Activation checkpointing takes its own name out of the keys.
            prefix = f"{name}.".replace("_checkpoint_wrapped_module.", "") if name else ""
            if isinstance(part, DistributedDataParallel | DataParallel):
                found.append((prefix, "module."))
            elif "_orig_mod" in part._modules:  # From torch.compile.
                found.append((prefix, "_orig_mod."))
        return found


def _call(method: Callable[..., Any], *args: Any, **options: Any) -> Any:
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
