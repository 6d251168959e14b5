"""Optimizers in a state.

PyTorch numbers an optimizer's parameters, and pipeline stages would all start at 0. So a parameter
goes by its key in a module of the same state, as in DCP's `get_optimizer_state_dict`, and by its
number only if there is no such module.

A fresh optimizer has no state to load into. Its template comes from the checkpoint's listing.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from shardkeep._calls.incoming import Incoming
from shardkeep._calls.load import ListedState
from shardkeep._core import StoredEntry
from shardkeep._errors import invalid
from shardkeep._state.keys import MEMBER_LISTS, Selection
from shardkeep._state.listing import Stored, child, entries_in
from shardkeep._state.nesting import Branch
from shardkeep._torch.memory import torch_dtype
from shardkeep._torch.modules import ModuleState

# Holds what an optimizer keeps in its `state` under other keys than parameters, if anything.
_OTHER_STATE = "other_state"

# The names of each stored group's parameters, by its number.
_Members = dict[Hashable, list[Hashable]]


def is_stock_optimizer(node: object) -> bool:
    """Whether `node` is an optimizer whose state has PyTorch's usual structure."""
    return isinstance(node, Optimizer) and type(node).state_dict is Optimizer.state_dict


class Fsdp1OptimizerState:
    """A Stateful view of the optimizer of an FSDP1 module."""

    def __init__(self, optimizer: Optimizer, module: torch.nn.Module) -> None:
        self._optimizer = optimizer
        self._module = module

    def state_dict(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        return get_optimizer_state_dict(self._module, self._optimizer)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict

        set_optimizer_state_dict(self._module, self._optimizer, state)


class OptimizerState(ListedState):
    """A Stateful view of an optimizer, with its parameters named."""

    def __init__(
        self, optimizer: Optimizer, modules: list[tuple[str, ModuleState]], cast: bool
    ) -> None:
        self._optimizer = optimizer
        self._params = [param for group in optimizer.param_groups for param in group["params"]]
        self._names = _name_parameters(self._params, modules)
        self._cast = cast

    def state_dict(self) -> dict[str, Any]:
        state = self._optimizer.state_dict()
        if others := self._other_state(state):
            state[_OTHER_STATE] = others
        # An empty dict tells a parameter that has no state from one that was not there.
        state["state"] = {name: state["state"].get(i, {}) for i, name in enumerate(self._names)}
        for group in state["param_groups"]:
            group["params"] = [self._names[i] for i in group["params"]]
        return state

    def template(
        self,
        prefix: str,
        stored: Branch | None,
        incoming: Incoming,
        selection: Selection,
        same_world: bool,
    ) -> dict[str, Any]:
        if any(param.is_meta for param in self._params):
            raise invalid(prefix[:-1], "optimizes parameters on the meta device; load those first")
        current = self._optimizer.state_dict()
        groups = child(stored, "param_groups")
        if not isinstance(groups, Branch):
            return self.state_dict()
        members = _stored_members(groups, incoming)
        if problem := self._match(groups, members, same_world):
            incoming.mismatch(f"{prefix}param_groups", problem)
            return {}
        group_of = {name: number for number, names in members.items() for name in names}

        template = {name: value for name, value in current.items() if name != "state"}
        # The groups are a dict, since a list would gain those of other pipeline stages.
        template["state"], template["param_groups"] = {}, {}
        was_empty = not child(stored, _OTHER_STATE) and prefix + _OTHER_STATE in selection
        template[_OTHER_STATE] = {} if was_empty else None
        # The optimizer's own `state_dict()`, as in an imported file, has them beside the numbers.
        states = child(stored, "state")
        if isinstance(states, Branch) and members and _are_numbers(self._names):
            template["state"] = {
                name: None
                for name in states
                if not str(name).isdecimal() and f"{prefix}state.{name}" in selection
            }
        for number, group in enumerate(current["param_groups"]):
            template["param_groups"][number] = {
                name: group.get(name) for name in groups[number] if name not in MEMBER_LISTS
            }
            for i in group["params"]:
                name = self._names[i]
                if group_of.get(name, number) != number:
                    incoming.mismatch(
                        f"{prefix}state.{name}", f"was in group {group_of[name]}, not {number}"
                    )
                slots = child(states, name)
                if isinstance(slots, Branch):
                    template["state"][name] = {
                        slot: _blank(self._params[i], slot, item, current["state"].get(i, {}))
                        for slot, item in slots.items()
                        if any(entry.key in selection for entry in entries_in(item))
                    } or None
                elif slots or name not in group_of or f"{prefix}state.{name}" not in selection:
                    template["state"][name] = None
        return template

    def load_state_dict(self, loaded: dict[str, Any]) -> None:
        """Takes the result of `template`, once it has been filled."""
        state = self._optimizer.state_dict()
        if (others := loaded.pop(_OTHER_STATE, None)) is not None:
            for name in self._other_state(state):
                del state["state"][name]
            state["state"] |= others
        own_names = set(self._names)
        state["state"] |= {k: item for k, item in loaded["state"].items() if k not in own_names}
        for i, name in enumerate(self._names):
            slots = loaded["state"].get(name, {})
            if slots == {}:
                state["state"].pop(i, None)
            elif slots:
                state["state"][i] = {**state["state"].get(i, {}), **slots}
        for number, group in enumerate(state["param_groups"]):
            for name, value in loaded["param_groups"][number].items():
                if name not in MEMBER_LISTS and (value is not None or name in group):
                    group[name] = value
        extras = {name: loaded[name] for name in loaded.keys() - {"state", "param_groups"}}
        self._optimizer.load_state_dict(state | extras)
        if not self._cast and type(self._optimizer).load_state_dict is Optimizer.load_state_dict:
            self._restore_dtypes(state["state"])

    def _other_state(self, state: dict[str, Any]) -> dict[Hashable, Any]:
        numbers = range(len(self._params))
        return {name: item for name, item in state["state"].items() if name not in numbers}

    def _restore_dtypes(self, given: dict[int, dict[Hashable, Any]]) -> None:
        """PyTorch casts a parameter's state to its dtype, which rounds off fp32 master weights."""
        for i, param in enumerate(self._params):
            for slot, value in given.get(i, {}).items():
                taken = self._optimizer.state[param].get(slot)
                both = isinstance(value, torch.Tensor) and isinstance(taken, torch.Tensor)
                if both and slot != "step" and taken.dtype != value.dtype:
                    self._optimizer.state[param][slot] = value.to(taken.device)

    def _match(self, groups: Branch, members: _Members, same_world: bool) -> str | None:
        """Pairs the parameters with the stored ones, or says why that would be a guess.

        If only one of the save and the load had the module, they match by position.
        """
        own = [len(group["params"]) for group in self._optimizer.param_groups]
        stored_names = [name for names in members.values() for name in names]
        unnamed = _are_numbers(stored_names) or _are_numbers(self._names)
        by_position = unnamed or any(type(name) is int for name in self._names)
        if len(groups) < len(own) or (by_position and len(groups) > len(own)):
            return f"has {len(groups)} groups, not {len(own)}"
        if not by_position or not members:
            return None
        advice = "; to match them by name, save and load the module beside its optimizer"
        if (sizes := [len(names) for names in members.values()]) != own:
            return f"has groups of {sizes} parameters, not {own}{advice}"
        if not same_world and any(it.replicas_differ for it in _member_lists(groups).values()):
            return f"lists other parameters on each rank{advice}"
        if unnamed:
            self._names = stored_names
        return None


def _name_parameters(
    params: list[torch.Tensor], modules: list[tuple[str, ModuleState]]
) -> list[Hashable]:
    keys: dict[int, tuple[str, str]] = {}
    for prefix, module in modules:
        for key, value in module.state_dict().items():
            keys.setdefault(id(value), (prefix, key))
    found = [keys.get(id(param)) for param in params]
    uses = Counter(place[1] for place in found if place)
    # Two modules under one optimizer may use the same key.
    return [
        i if place is None else place[1] if uses[place[1]] == 1 else "".join(place)
        for i, place in enumerate(found)
    ]


def _are_numbers(names: Iterable[Hashable]) -> bool:
    return all(type(name) is int for name in names)


def _member_lists(groups: Branch) -> dict[Hashable, StoredEntry]:
    lists = {number: child(group, "params") for number, group in groups.items()}
    return {number: entry for number, entry in lists.items() if isinstance(entry, StoredEntry)}


def _stored_members(groups: Branch, incoming: Incoming) -> _Members:
    lists = _member_lists(groups)
    return dict(zip(lists, incoming.read_values(list(lists.values())), strict=True))


def _blank(param: torch.Tensor, slot: Hashable, stored: Stored, current: dict[Any, Any]) -> Any:
    """A tensor to load one slot of a parameter's state into, sharded as the optimizer would."""
    if isinstance(stored, Branch) or not stored.is_tensor:
        return current.get(slot)
    dtype, existing = torch_dtype(stored.dtype), current.get(slot)
    if isinstance(existing, torch.Tensor) and existing.shape == stored.shape:
        return existing
    if stored.shape == param.shape and slot != "step":
        return torch.empty_like(param.detach(), dtype=dtype)
    if stored.shape == ():
        return torch.empty((), dtype=dtype, device="cpu")
    return param.detach().new_empty(stored.shape, dtype=dtype)
