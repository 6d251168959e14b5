"""Loads a module.

Most modules take exactly the keys and shapes of their own state, so any other is an error at once.
One with a load hook, or with its own way of loading, is given what was saved and put on trial.
"""

import contextlib
import itertools
import math
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import torch
from torch.nn import Module

from shardkeep._calls.receiver import Leeway, Receiver, Site
from shardkeep._core import StoredEntry
from shardkeep._errors import StateMismatchError, first_few
from shardkeep._state.listing import Stored
from shardkeep._state.metadata import is_metadata
from shardkeep._state.nesting import path_of
from shardkeep._torch.layouts import is_dense, is_lazy, is_meta, is_sharded
from shardkeep._torch.memory import same_bits
from shardkeep._torch.modules import ModuleState, call_with, loads_its_own_way

# A hook may want tensors for modules that it has yet to make. But they may as well be those of the
# other pipeline stages, so they are fetched only up to this many elements, or as many as its own.
_MOST_STRAY_ELEMENTS = 1 << 26


class FixedReceiver(Receiver):
    """FSDP1's states come from collectives, so no rank may ask for one more than the others do."""

    is_opaque = False

    def leeway(self, name: Hashable) -> Leeway:
        return Leeway.NONE


class Fsdp1Receiver(FixedReceiver):
    def load_state_dict(self, state: Any) -> Collection[Hashable]:
        from torch.distributed.checkpoint.state_dict import set_model_state_dict

        set_model_state_dict(self._stateful.module, state)
        return ()


class ModuleReceiver(Receiver):
    is_opaque = False

    def __init__(self, view: ModuleState) -> None:
        super().__init__(view)
        self._view = view
        self._leeways: dict[Hashable, Leeway] = {}
        self._on_meta: dict[str, torch.Tensor] = {}
        # What the checkpoint says of the parts' versions, by their paths.
        self._versions: dict[str, Any] = {}
        self._tied_to_stored: set[str] = set()
        self._lacks_keys = False  # Some that a hook could supply are not in the checkpoint.

    def template(self, site: Site) -> Any:
        state = self._view.state_dict()
        if self._was_saved_wrapped(site):
            self._view.keep_wrappers()
            state = self._view.state_dict()
        hooked = {self._view.unwrap(at) for at, part in self._view.parts if loads_its_own_way(part)}
        if hooked:
            entries = site.claims.listing.entries
            stored = {id(node) for name, node in state.items() if site.prefix + name in entries}
            self._tied_to_stored = {name for name, node in state.items() if id(node) in stored}
        for name, node in state.items():
            if isinstance(node, torch.Tensor) and not is_lazy(node) and is_meta(node):
                self._on_meta[name] = node
            if name.endswith("_extra_state") or (hooked and not hooked.isdisjoint(_prefixes(name))):
                self._leeways[name] = self._leeway_for(name, node, site, hooked)
        if hooked:
            self._read_versions(site)
            self.offered = self._others_to_offer(state, site, hooked)
            state.update(dict.fromkeys(self.offered))
        return state

    def leeway(self, name: Hashable) -> Leeway:
        return self._leeways.get(name, Leeway.NONE)

    def load_state_dict(self, state: Any) -> Collection[Hashable]:
        view = self._view
        # A tie survives even if only one of its names was loaded.
        real = {
            id(old): state[n] for n, old in self._on_meta.items() if state.get(n, old) is not old
        }
        state.update({n: real[id(old)] for n, old in self._on_meta.items() if id(old) in real})
        keys = {view.wrapped_keys.get(name) or view.wrap(name): name for name in state}
        wrapped: Any = OrderedDict(zip(keys, state.values(), strict=True))
        wrapped._metadata = self._metadata()
        # Not strict, since a module may leave parts, such as frozen weights, out of its own state.
        options = {"strict": False} | ({"assign": True} if self._on_meta else {})
        with self._sharding_what_hooks_supply():
            result = call_with(view.module.load_state_dict, wrapped, **options)
        refused = [keys.get(key, key) for key in getattr(result, "unexpected_keys", ())]
        self._check_restored([name for name in refused if name in view.wrapped_keys], state)
        return [name for name in refused if name in self.offered]

    def left_on_meta(self) -> list[str]:
        if not self._on_meta:
            return []
        return [
            self._view.unwrap(prefix + name)
            for prefix, part in self._view.parts
            for name, tensor in itertools.chain(part._parameters.items(), part._buffers.items())
            if tensor is not None and is_meta(tensor)
        ]

    def _was_saved_wrapped(self, site: Site) -> bool:
        """Whether the stored keys name its wrappers, as those of its own `state_dict()` do."""
        entries, prefix = site.claims.listing.entries, site.prefix
        keys = {name: own for name, own in self._view.wrapped_keys.items() if name != own}
        return not any(prefix + name in entries for name in keys) and any(
            prefix + own in entries for own in keys.values()
        )

    def _leeway_for(self, name: str, node: Any, site: Site, hooked: set[str]) -> Leeway:
        listing, key = site.claims.listing, site.prefix + name
        entry = listing.entry(key, (*site.path, name))
        if (entry or listing.has_keys_below(key)) and (
            name.endswith("_extra_state") or is_lazy(node)
        ):
            return Leeway.FREE
        if (
            entry
            and entry.is_tensor
            and is_dense(node)
            and (is_sharded(node) or entry.shape == node.shape)
        ):
            return Leeway.NONE
        owners = [prefix for prefix in _prefixes(name) if prefix in hooked]
        is_absent = not entry and not listing.has_keys_below(key) and key in site.claims.selection
        if is_absent and name not in self._tied_to_stored:
            # Unless the checkpoint says otherwise, it is from before these parts had a version.
            if not site.claims.allow_missing:
                self._versions |= {prefix[:-1]: {} for prefix in owners}
            self._lacks_keys |= bool(owners)
        return Leeway.TRIAL if owners else Leeway.NONE

    def _read_versions(self, site: Site) -> None:
        claims = site.claims
        keys = claims.listing.keys_below(site.prefix) if claims.incoming.has_metadata else ()
        entries = [claims.listing.entries[key] for key in keys if is_metadata(key)]
        for entry, pairs in zip(entries, claims.incoming.read_values(entries), strict=True):
            self._versions.update(pairs if _is_in_own_dict(entry, site) else ())

    def _metadata(self) -> dict[str, Any]:
        own = self._view.metadata
        if not self._versions:
            return own
        paths = {path: self._view.unwrap(f"{path}.")[:-1] if path else "" for path in own}
        return {path: dict(self._versions.get(paths[path], own[path])) for path in own}

    def _others_to_offer(self, state: dict[str, Any], site: Site, hooked: set[str]) -> list[str]:
        """The stored keys that the module does not have, and that a hook may be looking for."""
        claims = site.claims
        branch = claims.listing.own_branch(site.path)
        stored: dict[str, Stored] = (
            {name: item for name, item in branch.items() if isinstance(name, str)}
            if branch
            else {
                key.removeprefix(site.prefix): claims.listing.entries[key]
                for key in claims.listing.keys_below(site.prefix)
            }
        )
        others = {
            name: item
            for name, item in stored.items()
            if name not in state
            and not is_metadata(name)
            and site.prefix + name in claims.selection
            and not hooked.isdisjoint(prefixes := list(_prefixes(name)))
            and not any(
                prefix[:-1] in state and not is_dense(state[prefix[:-1]]) for prefix in prefixes
            )
        }
        if self._lacks_keys or not others:
            return list(others)
        sizes = {
            n: math.prod(it.shape)
            for n, it in others.items()
            if isinstance(it, StoredEntry) and it.is_tensor
        }
        strays = {name for name in sizes if list(_prefixes(name))[-1] not in hooked}
        own_size = sum(it.numel() for it in state.values() if is_dense(it) and not is_sharded(it))
        are_few = sum(sizes[name] for name in strays) <= max(own_size, _MOST_STRAY_ELEMENTS)
        return [name for name in sizes if are_few or name not in strays]

    @contextlib.contextmanager
    def _sharding_what_hooks_supply(self) -> Iterator[None]:
        """A tensor under an old name comes whole, since nothing said where its shards go."""
        with contextlib.ExitStack() as hooks:
            for _, part in self._view.parts if self.offered else ():
                if any(hasattr(it, "device_mesh") for it in part._parameters.values()):
                    hooks.enter_context(part.register_load_state_dict_pre_hook(_shard_like_own))
            yield

    def _check_restored(self, names: list[str], given: dict[str, Any]) -> None:
        """A module may refuse keys of its own state, such as scales that were filled in place."""
        now = self._view.state_dict() if names else {}
        if lost := [name for name in names if not _is_same(now.get(name), given[name])]:
            raise StateMismatchError(
                f"{type(self._view.module).__name__}.load_state_dict does not take what its "
                f"state_dict gives: {first_few(lost)}",
                reason="state_mismatch",
                keys=lost,
            )


def _prefixes(name: str) -> Iterator[str]:
    """Those of the modules that a key may belong to: "", "a." and "a.b." for "a.b.c"."""
    return itertools.accumulate((f"{step}." for step in name.split(".")[:-1]), initial="")


def _is_in_own_dict(entry: StoredEntry, site: Site) -> bool:
    return len(path_of(entry.key, entry.nesting)) == len(site.path) + 1


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a is b or (not is_sharded(a) and is_dense(a) and is_dense(b) and same_bits(a, b))
    return type(a) is type(b) and type(a) in (int, float, str, bool, bytes) and a == b


def _shard_like_own(part: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    from torch.distributed.tensor import DTensor, distribute_tensor

    for name, own in part._parameters.items():
        given = state.get(prefix + name)
        is_whole = isinstance(given, torch.Tensor) and not is_sharded(given)
        if isinstance(own, DTensor) and is_whole and given.shape == own.shape:
            state[prefix + name] = distribute_tensor(
                given,
                own.device_mesh,
                own.placements,
                src_data_rank=None,
            )
