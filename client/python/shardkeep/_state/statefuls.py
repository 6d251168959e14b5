"""Chooses how each Stateful object of a state is saved and loaded."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim.lr_scheduler import LRScheduler

from shardkeep._errors import InvalidArgumentError
from shardkeep._per_rank import PerRank
from shardkeep._state.flatten import SCALAR_TYPES, Leaves, children, flatten, is_stateful
from shardkeep._torch.modules import ModuleState, modules_in
from shardkeep._torch.optimizers import Fsdp1OptimizerState, OptimizerState, is_stock_optimizer


class Statefuls:
    """The Stateful objects of one state."""

    def __init__(self, state: Any, cast: bool = False) -> None:
        if isinstance(state, PerRank) or not (isinstance(state, Mapping) or is_stateful(state)):
            raise InvalidArgumentError(
                f"a state is a dict or has state_dict and load_state_dict; got {type(state)}"
            )
        self._state = state
        self._cast = cast

    def view(self, node: Any) -> Any:
        """The object whose `state_dict` and `load_state_dict` to use for `node`."""
        if isinstance(node, Module):
            return ModuleState(node)
        if not is_stock_optimizer(node):
            return node
        params = {id(param) for group in node.param_groups for param in group["params"]}
        for _, owner in self._modules:
            if owner.is_fsdp1 and not params.isdisjoint(map(id, owner.module.parameters())):
                return Fsdp1OptimizerState(node, owner.module)
        modules = [found for found in self._modules if not found[1].is_fsdp1]
        return OptimizerState(node, modules, self._cast)

    def leaves(self, reserved: Mapping[str, object]) -> Leaves:
        top = self._expand(self._state)
        if not isinstance(top, Mapping):
            raise InvalidArgumentError(f"the state's state_dict() gave {type(top)}, not a dict")
        return flatten(top, expand=self._expand, reserved=reserved)

    def _expand(self, node: Any) -> Any:
        while is_stateful(node):
            if isinstance(node, PerRank):
                return node.state_dict()
            node = self.view(node).state_dict()
        return node

    @functools.cached_property
    def _modules(self) -> list[tuple[str, ModuleState]]:
        return list(modules_in(self._state))


def template_of(view: Any) -> Any:
    """A state to load into. It has its own containers, since the object may clear its own."""
    state = view.state_dict()
    if isinstance(view, ModuleState):
        return state
    # Chained schedulers start out with one tensor for rates that later differ.
    return _copy_containers(state, clone_tensors=isinstance(view, LRScheduler))


def _copy_containers(node: Any, clone_tensors: bool) -> Any:
    if isinstance(node, torch.Tensor):
        return node.clone() if clone_tensors else node
    if not isinstance(node, dict | list | set):
        return node
    result: Any = copy.copy(node)
    for name, item in () if isinstance(node, set) else children(node):
        if type(item) not in SCALAR_TYPES:
            result[name] = _copy_containers(item, clone_tensors)
    return result
