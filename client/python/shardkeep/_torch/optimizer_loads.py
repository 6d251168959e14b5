"""Loads optimizers.

A fresh optimizer has no state to load into. Its template comes from the checkpoint's listing, with
each slot sharded like its parameter.
"""

import contextlib
from collections.abc import Collection, Hashable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from shardkeep._calls.incoming import Incoming
from shardkeep._calls.receiver import Leeway, Receiver, Site
from shardkeep._core import StoredEntry
from shardkeep._errors import invalid
from shardkeep._state.edits import leaves_in
from shardkeep._state.flatten import children, is_container, is_stateful
from shardkeep._state.keys import MEMBER_LISTS, Selection
from shardkeep._state.listing import Stored, child, entries_in
from shardkeep._state.nesting import Branch
from shardkeep._state.packed import Packed
from shardkeep._state.statefuls import copy_containers
from shardkeep._torch.layouts import is_dense, is_lazy, is_sharded
from shardkeep._torch.loaders import left_unstarted
from shardkeep._torch.memory import dtype_number, torch_dtype
from shardkeep._torch.modules import ModuleState
from shardkeep._torch.optimizers import (
    OTHER_STATE,
    is_stock_optimizer,
    name_parameters,
    named_state,
    other_state,
    parameters_of,
)
from shardkeep._torch.subclasses import has_inner_tensors
from shardkeep._torch.zero import ZeroShare

# The names of each stored group's parameters, by its number.
_Members = dict[Hashable, list[Hashable]]


def is_usual_state(state: Any, optimizer: Optimizer) -> bool:
    """Whether an optimizer with a `state_dict` of its own keeps to PyTorch's structure."""
    try:
        numbers = [i for group in state["param_groups"] for i in group["params"]]
        return isinstance(state["state"], dict) and numbers == list(
            range(len(parameters_of(optimizer)))
        )
    except (AttributeError, KeyError, TypeError):
        return False


class OptimizerReceiver(Receiver):
    """An optimizer whose state has PyTorch's structure."""

    is_opaque = False

    def __init__(
        self,
        optimizer: Any,
        current: dict[str, Any],
        modules: list[tuple[str, ModuleState]],
        cast: bool,
    ) -> None:
        """`current` is its `state_dict()`. That may be a collective, so it is called only once."""
        super().__init__(optimizer)
        self._current = current
        self._optimizer = optimizer
        self._params = parameters_of(optimizer)
        self._names = name_parameters(self._params, modules)
        self._modules = modules
        self._cast = cast
        self._partly_loaded: set[Hashable] = set()

    def wants(self, site: Site) -> bool:
        stored = site.stored
        return not stored or _is_selected(stored, site.claims.selection)

    def leeway(self, name: Hashable) -> Leeway:
        is_known = name in (None, "state", "param_groups", OTHER_STATE)
        return Leeway.NONE if is_known else Leeway.TRIAL

    def state_dict(self) -> dict[str, Any]:
        return named_state(copy_containers(self._optimizer.state_dict()), self._names)

    def template(self, site: Site) -> dict[str, Any]:
        prefix, stored, selection = site.prefix, site.stored, site.claims.selection
        if any(not is_lazy(param) and param.is_meta for param in self._params):
            raise invalid(prefix[:-1], "optimizes parameters on the meta device; load those first")
        current = self._current
        groups = child(stored, "param_groups")
        if not stored or not isinstance(groups, Branch):
            return self._template_by_keys(site)
        members = _stored_members(groups, site.claims.incoming)
        if problem := self._match(groups, members, site.claims.same_world):
            site.claims.incoming.mismatch(f"{prefix}param_groups", problem)
            return {}
        self._follow_renames(site, groups, members)

        template = {name: None for name in stored if f"{prefix}{name}" in selection}
        template |= {n: copy_containers(it) for n, it in current.items() if n != "state"}
        was_empty = not child(stored, OTHER_STATE) and prefix + OTHER_STATE in selection
        return template | {  # type: ignore[return-value]
            OTHER_STATE: {} if was_empty else None,
            "state": self._state_template(site, current, members),
            # The groups are a dict, since a list would gain those of other pipeline stages.
            "param_groups": {
                number: {
                    name: _blank_setting(item, group.get(name))
                    for name, item in groups[number].items()
                    if name not in MEMBER_LISTS and _is_selected(item, selection)
                }
                for number, group in enumerate(current["param_groups"])
            },
        }

    def _template_by_keys(self, site: Site) -> dict[str, Any]:
        """For a checkpoint of flat keys, which the optimizer's own state must then name."""
        if not is_stock_optimizer(self._optimizer):
            self._names = list(range(len(self._params)))
        return named_state(copy_containers(self._current), self._names)

    def _state_template(
        self, site: Site, current: dict[str, Any], members: _Members
    ) -> dict[Hashable, Any]:
        prefix, selection = f"{site.prefix}state.", site.claims.selection
        states = child(site.stored, "state")
        group_of = {name: number for number, names in members.items() for name in names}
        template: dict[Hashable, Any] = {}
        # The optimizer's own `state_dict()` has the state of no parameter beside the numbers.
        if isinstance(states, Branch) and members and _are_numbers(self._names):
            others = (name for name in states if not str(name).isdecimal())
            template = {name: None for name in others if f"{prefix}{name}" in selection}
        for number, group in enumerate(current["param_groups"]):
            for i in group["params"]:
                name, slots = self._names[i], child(states, self._names[i])
                if isinstance(self._optimizer, ZeroShare) and i not in self._optimizer.owned:
                    site.claims.used.update(it.key for it in entries_in(slots or Branch()))
                    continue
                if group_of.get(name, number) != number:
                    problem = f"was in group {group_of[name]}, not {number}"
                    site.claims.incoming.mismatch(f"{prefix}{name}", problem)
                if f"{prefix}{name}" not in selection:
                    self._partly_loaded.add(name)
                if isinstance(slots, Branch):
                    own = current["state"].get(i) or _quantized_slots(
                        self._optimizer, self._params[i], slots
                    )
                    template[name] = _blank_slots(self._params[i], slots, own, selection) or None
                elif slots or name not in group_of or name in self._partly_loaded:
                    template[name] = None
        return template

    def load_state_dict(self, loaded: dict[str, Any]) -> Collection[Hashable]:
        state = copy_containers(self._current)
        if (others := loaded.pop(OTHER_STATE, None)) is not None:
            for name in other_state(state, len(self._params)):
                del state["state"][name]
            state["state"] |= others
        own_names = set(self._names)
        state["state"] |= {k: item for k, item in loaded["state"].items() if k not in own_names}
        for i, name in enumerate(self._names):
            slots = loaded["state"].get(name, {})
            if slots == {}:
                state["state"].pop(i, None)
            elif slots:
                kept = state["state"].get(i, {}) if name in self._partly_loaded else {}
                state["state"][i] = {**kept, **slots}
        for number, group in enumerate(state["param_groups"]):
            for name, value in loaded["param_groups"][number].items():
                if name not in MEMBER_LISTS and (value is not None or name in group):
                    group[name] = value
        loaded |= {"state": state["state"], "param_groups": state["param_groups"]}
        given = copy_containers(state["state"])
        self._optimizer.load_state_dict(loaded)
        if not self._cast and type(self._optimizer).load_state_dict is Optimizer.load_state_dict:
            self._restore_dtypes(given)
        return ()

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

    def _follow_renames(self, site: Site, groups: Branch, members: _Members) -> None:
        """Gives a parameter that a load hook renames the stored name in its place in the group.

        The group must be the same apart from such names. Only a load of everything shows that the
        module has a source for each parameter. In any other, an unknown name may be a new one's.
        """
        states, claims = child(site.stored, "state"), site.claims
        unknown = {i for i, name in enumerate(self._names) if child(states, name) is None}
        is_whole = claims.selection.is_everything and not claims.allow_missing
        if not unknown or not is_whole or _are_numbers(self._names):
            return
        if not claims.same_world and any(
            it.replicas_differ for it in _member_lists(groups).values()
        ):
            return
        hooked = {id(it) for _, module in self._modules for it in module.hooked_parameters()}
        own_names = set(self._names)
        for number, group in enumerate(self._current["param_groups"]):
            if len(names := members.get(number, [])) != len(group["params"]):
                continue
            pairs = zip(group["params"], names, strict=True)
            changed = {i: name for i, name in pairs if name != self._names[i]}
            if all(
                i in unknown and id(self._params[i]) in hooked and name not in own_names
                for i, name in changed.items()
            ):
                for i, name in changed.items():
                    self._names[i] = name


class HolderReceiver(Receiver):
    """Any other Stateful object. It may pass on the states of optimizers and loaders in its own."""

    def __init__(self, stateful: Any, marked: Any) -> None:
        super().__init__(stateful)
        self._marked = marked

    def template(self, site: Site) -> Any:
        return _with_blank_slots(copy_containers(self._marked), site.stored, site.claims.selection)

    def state_dict(self) -> Any:
        with left_unstarted(self._stateful):
            return super().state_dict()


def marked_state(stateful: Any, optimizers: list[Optimizer]) -> Any:
    """Its `state_dict()`, in which the slots of these optimizers can be recognised."""
    with left_unstarted(stateful), contextlib.ExitStack() as hooks:
        for optimizer in optimizers:
            hooks.enter_context(optimizer.register_state_dict_post_hook(_mark_slots))
        return stateful.state_dict()


class _Slots(dict[Hashable, Any]):
    """An optimizer's "state", which can be told wherever in another object's state it ends up."""

    params: Any  # A function, which not even a deep copy copies.


def _mark_slots(optimizer: Optimizer, state: dict[str, Any]) -> None:
    state["state"] = _Slots(state["state"])
    state["state"].params = lambda: parameters_of(optimizer)


def _with_blank_slots(node: Any, stored: Stored | None, selection: Selection) -> Any:
    if isinstance(node, _Slots):
        params, slots = node.params(), dict(node)
        for name, item in stored.items() if isinstance(stored, Branch) else ():
            number = int(name) if str(name).isdecimal() else len(params)  # type: ignore[call-overload]
            if number < len(params) and isinstance(item, Branch):
                own = slots.get(number, {})
                if blanks := _blank_slots(params[number], item, own, selection):
                    slots[number] = own | blanks
        return slots
    if isinstance(node, dict | list) and is_container(node):
        for name, item in children(node):
            if isinstance(item, dict | list):
                node[name] = _with_blank_slots(item, child(stored, name), selection)  # type: ignore[call-overload]
    return node


def _are_numbers(names: Iterable[Hashable]) -> bool:
    return all(type(name) is int for name in names)


def _member_lists(groups: Branch) -> dict[Hashable, StoredEntry]:
    lists = {number: child(group, "params") for number, group in groups.items()}
    return {number: entry for number, entry in lists.items() if isinstance(entry, StoredEntry)}


def _stored_members(groups: Branch, incoming: Incoming) -> _Members:
    lists = _member_lists(groups)
    return dict(zip(lists, incoming.read_values(list(lists.values())), strict=True))


def _quantized_slots(optimizer: Any, param: torch.Tensor, stored: Branch) -> dict[Hashable, Any]:
    """A fresh torchao optimizer would otherwise never quantize moments that were stored dense."""
    if not hasattr(optimizer, "_subclass_zeros"):
        return {}
    return {
        slot: optimizer._new_buffer(param, slot == "exp_avg")
        for slot, it in stored.items()
        if isinstance(it, StoredEntry)
        and it.is_tensor_of(dtype_number(param.dtype), param.shape)
        and "exp_avg" in str(slot)
    }


def _is_selected(stored: Stored, selection: Selection) -> bool:
    return any(entry.key in selection for entry in entries_in(stored))


def _blank_setting(stored: Stored, own: Any) -> Any:
    """For a setting of a group, such as its rate. Groups may start out sharing one tensor."""
    if isinstance(own, torch.Tensor):
        is_alike = (
            isinstance(stored, StoredEntry) and stored.is_tensor and stored.shape == own.shape
        )
        return own.detach().clone() if is_alike else None
    return copy_containers(own)


def _blank_slots(
    param: torch.Tensor, stored: Branch, own: Any, selection: Selection
) -> dict[Hashable, Any]:
    """What to load the selected slots of a parameter's state into."""
    own = own if isinstance(own, dict) else {}
    return {
        slot: _blank(param, slot, item, own.get(slot), selection)
        for slot, item in stored.items()
        if _is_selected(item, selection)
    }


def _blank(
    param: torch.Tensor, slot: Hashable, stored: Stored, own: Any, selection: Selection
) -> Any:
    """A tensor for one slot, sharded as the optimizer would. None takes whatever was saved."""
    leaves = [leaf for _, leaf in leaves_in(own)] if not isinstance(own, torch.Tensor) else ()
    if any(is_stateful(it) or is_sharded(it) for it in leaves):
        return copy_containers(own)
    if isinstance(stored, Branch):
        if not is_sharded(param):
            return None
        own = dict(children(own)) if is_container(own) else {}
        return stored.build(_blank_slots(param, stored, own, selection))
    if not stored.is_tensor or is_lazy(param):
        return None
    dtype, is_packed = torch_dtype(stored.dtype), isinstance(stored, Packed)
    has_room = (
        isinstance(own, torch.Tensor)
        and is_dense(own)
        and getattr(own, "global_shape", own.shape) == stored.shape
    )
    if has_room and (not is_packed or has_inner_tensors(getattr(own, "_local_tensor", own))):
        return own
    is_like_param = stored.shape == param.shape and slot != "step"
    if is_packed:  # A meta tensor gives way to one of the stored class.
        return (
            torch.empty_like(param.detach(), dtype=dtype, device="meta")
            if is_like_param and is_sharded(param)
            else None
        )
    if is_like_param and (is_sharded(param) or not has_inner_tensors(param)):
        return torch.empty_like(param.detach(), dtype=dtype)
    if stored.shape == ():
        return torch.empty((), dtype=dtype, device="cpu")
    if is_sharded(param):
        return param.detach().new_empty(stored.shape, dtype=dtype)
    return torch.empty(stored.shape, dtype=dtype, device=param.device)
