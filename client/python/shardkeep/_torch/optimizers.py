"""Optimizers in a state.

PyTorch numbers an optimizer's parameters, and pipeline stages would all start at 0. So a parameter
goes by its key in a module of the same state, as in DCP's `get_optimizer_state_dict`, and by its
number only if there is no such module. An optimizer with a `state_dict` of its own is saved as that
has it.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from shardkeep._torch.holders import held_by
from shardkeep._torch.modules import ModuleState

# Holds what an optimizer keeps in its `state` under other keys than parameters, if anything.
OTHER_STATE = "other_state"


def is_stock_optimizer(node: object) -> bool:
    """Whether `node` is an optimizer whose state has PyTorch's usual structure."""
    return isinstance(node, Optimizer) and type(node).state_dict is Optimizer.state_dict


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def optimizers_in(node: Any) -> Iterator[Optimizer]:
    """The optimizers that an object is or holds."""
    for it in held_by(node):
        if isinstance(it, Optimizer) and "_optimizer_state_dict_post_hooks" in vars(it):
            yield it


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


def named_state(state: dict[str, Any], names: list[Hashable]) -> dict[str, Any]:
    """Changes an optimizer's `state_dict()` to have names in place of the parameters' numbers."""
    if others := other_state(state, len(names)):
        state[OTHER_STATE] = others
    # An empty dict tells a parameter that has no state from one that was not there.
    state["state"] = {name: state["state"].get(i, {}) for i, name in enumerate(names)}
    for group in state["param_groups"]:
        group["params"] = [names[i] for i in group["params"]]
    return state


def other_state(state: dict[str, Any], parameter_count: int) -> dict[Hashable, Any]:
    numbers = range(parameter_count)
    return {name: item for name, item in state["state"].items() if name not in numbers}


def name_parameters(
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
