"""Chooses how the modules, optimizers and schedulers of a state are saved and loaded."""

import functools
from typing import Any

import torch
from torch.nn import Module
from torch.optim.lr_scheduler import LRScheduler

from shardkeep._state.frameworks import Views
from shardkeep._state.statefuls import copy_containers
from shardkeep._torch.modules import ModuleState, modules_in
from shardkeep._torch.optimizers import Fsdp1OptimizerState, OptimizerState, is_stock_optimizer


class TorchViews(Views):
    def __init__(self, state: Any, cast: bool) -> None:
        self._state = state
        self._cast = cast

    def view(self, node: Any) -> Any:
        if isinstance(node, Module):
            return ModuleState(node)
        if not is_stock_optimizer(node):
            return None
        params = {id(param) for group in node.param_groups for param in group["params"]}
        for _, owner in self._modules:
            if owner.is_fsdp1 and not params.isdisjoint(map(id, owner.module.parameters())):
                return Fsdp1OptimizerState(node, owner.module)
        modules = [found for found in self._modules if not found[1].is_fsdp1]
        return OptimizerState(node, modules, self._cast)

    def template_of(self, view: Any) -> Any:
        if isinstance(view, ModuleState):
            return view.state_dict()
        if isinstance(view, LRScheduler):
            # Chained schedulers start out with one tensor for rates that later differ.
            return copy_containers(view.state_dict(), _cloned)
        return None

    @functools.cached_property
    def _modules(self) -> list[tuple[str, ModuleState]]:
        return list(modules_in(self._state))


def _cloned(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf
