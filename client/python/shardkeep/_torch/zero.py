"""PyTorch's ZeroRedundancyOptimizer, in which each parameter's state is on one rank.

Each rank saves its own share, with no collective, under the numbers that the whole optimizer gives
its parameters. So the checkpoint is that of a plain optimizer, and loads on any number of ranks.
"""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from shardkeep._errors import InvalidArgumentError
from shardkeep._torch.memory import same_bits
from shardkeep._torch.optimizers import parameters_of


def is_zero(node: object) -> bool:
    module = sys.modules.get("torch.distributed.optim")
    return bool(
        module and isinstance(node, module.ZeroRedundancyOptimizer) and not node._overlap_with_ddp
    )


class ZeroShare:
    """This rank's share of the optimizer, with as much of an optimizer's interface as loads use."""

    def __init__(self, zero: Any) -> None:
        self._zero = zero
        self.param_groups = zero.param_groups
        self.state = zero.optim.state
        own = set(map(id, parameters_of(zero.optim)))
        self.owned = {i: param for i, param in enumerate(parameters_of(zero)) if id(param) in own}

    def state_dict(self) -> dict[str, Any]:
        slots = {i: self.state[param] for i, param in self.owned.items() if param in self.state}
        return Optimizer.state_dict(self._zero) | {"state": slots}

    def state_to_save(self, world_size: int) -> dict[str, Any]:
        """After `consolidate_state_dict`, one rank has all the shares, and may save alone."""
        share = self.state_dict()
        if self._zero._all_state_dicts:
            whole: dict[str, Any] = self._zero.state_dict()
            if _is_current(whole["state"], share["state"]):
                return whole
        if world_size < self._zero.world_size:
            raise InvalidArgumentError(
                "a ZeroRedundancyOptimizer is saved by all of its ranks, or by one of them "
                "straight after consolidate_state_dict"
            )
        return share

    def load_state_dict(self, state: dict[str, Any]) -> None:
        zero = self._zero
        Optimizer.load_state_dict(zero, state)  # It moves each slot to its parameter's device.
        self.state.clear()
        self.state.update(zero.state)
        zero.state.clear()
        zero._sync_param_groups(zero.param_groups, zero.optim.param_groups)
        zero._all_state_dicts = []


def _is_current(whole: dict[int, Any], own: dict[int, Any]) -> bool:
    """On the CPU, the copy of this rank's own share is no copy, so only step counts can tell."""

    def last_step(numbers: Iterable[int]) -> float | None:
        return max((float(whole[i]["step"]) for i in numbers if "step" in whole[i]), default=None)

    if not all(_are_equal(whole.get(i), slots) for i, slots in own.items()):
        return False
    ours, theirs = last_step(own), last_step(whole.keys() - own.keys())
    return ours is None or theirs is None or ours <= theirs


def _are_equal(a: Any, b: dict[str, Any]) -> bool:
    def is_same(x: Any, y: Any) -> bool:
        both = isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)
        return same_bits(x, y) if both else type(x) is type(y) and bool(x == y)

    return a is not None and a.keys() == b.keys() and all(is_same(a[n], b[n]) for n in b)
