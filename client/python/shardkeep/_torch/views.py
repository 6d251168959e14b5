"""Chooses how the modules and optimizers of a state are saved and loaded."""

import functools
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from shardkeep._calls.receiver import Receiver
from shardkeep._state.frameworks import Views
from shardkeep._torch.layouts import is_sharded
from shardkeep._torch.loaders import loaders_in
from shardkeep._torch.module_loads import FixedReceiver, Fsdp1Receiver, ModuleReceiver
from shardkeep._torch.modules import ModuleState, modules_in
from shardkeep._torch.optimizer_loads import (
    HolderReceiver,
    OptimizerReceiver,
    is_usual_state,
    marked_state,
)
from shardkeep._torch.optimizers import (
    Fsdp1OptimizerState,
    is_stock_optimizer,
    name_parameters,
    named_state,
    optimizers_in,
    parameters_of,
)
from shardkeep._torch.subclasses import keep_in_shards
from shardkeep._torch.zero import ZeroShare, is_zero


class TorchViews(Views):
    def __init__(self, state: Any) -> None:
        self._state = state

    def state_to_save(self, node: Any, world_size: int) -> Any:
        if isinstance(node, Module):
            return ModuleState(node).state_to_save()
        if is_zero(node):
            return ZeroShare(node).state_to_save(world_size)
        for optimizer in optimizers_in(node):
            _keep_uneven_slots_in_shards(optimizer)
        if not is_stock_optimizer(node):
            return node.state_dict()
        if view := self._fsdp1_view(node):
            return view.state_dict()
        return named_state(
            node.state_dict(), name_parameters(parameters_of(node), self._named_modules)
        )

    def receiver(self, node: Any, cast: bool) -> Receiver:
        if isinstance(node, Module):
            view = ModuleState(node)
            return Fsdp1Receiver(view) if view.is_fsdp1 else ModuleReceiver(view)
        if is_zero(node):
            share = ZeroShare(node)
            return OptimizerReceiver(share, share.state_dict(), self._named_modules, cast)
        if is_stock_optimizer(node) and (fsdp1_view := self._fsdp1_view(node)):
            return FixedReceiver(fsdp1_view)
        optimizers = list({id(it): it for it in optimizers_in(node)}.values())
        if not optimizers and not isinstance(node, Optimizer) and not loaders_in(node):
            return Receiver(node)
        state = marked_state(node, optimizers)
        if isinstance(node, Optimizer) and (
            is_stock_optimizer(node) or is_usual_state(state, node)
        ):
            unmarked = {**state, "state": dict(state["state"])}
            return OptimizerReceiver(node, unmarked, self._named_modules, cast)
        return HolderReceiver(node, state)

    def _fsdp1_view(self, optimizer: Optimizer) -> Fsdp1OptimizerState | None:
        params = set(map(id, parameters_of(optimizer)))
        for _, owner in self._modules:
            if owner.is_fsdp1 and not params.isdisjoint(map(id, owner.module.parameters())):
                return Fsdp1OptimizerState(optimizer, owner.module)
        return None

    @functools.cached_property
    def _modules(self) -> list[tuple[str, ModuleState]]:
        return list(modules_in(self._state))

    @property
    def _named_modules(self) -> list[tuple[str, ModuleState]]:
        return [found for found in self._modules if not found[1].is_fsdp1]


def _keep_uneven_slots_in_shards(optimizer: Optimizer) -> None:
    """torchao quantizes a slot only on the ranks whose shard has a size that suits it."""
    if not hasattr(optimizer, "_subclass_zeros"):
        return
    for slots in optimizer.state.values():
        for slot in slots.values():
            if isinstance(slot, torch.Tensor) and is_sharded(slot) and _is_uneven(slot):
                keep_in_shards(slot)


def _is_uneven(tensor: Any) -> bool:
    ranks = [1] * tensor.ndim
    for placement, size in zip(tensor.placements, tensor.device_mesh.shape, strict=True):
        if hasattr(placement, "dim"):
            ranks[placement.dim] *= size
    return any(size % count for size, count in zip(tensor.shape, ranks, strict=True))
