"""Chooses how each Stateful object of a state is saved and loaded."""

import copy
from collections.abc import Mapping
from typing import Any

from shardkeep._errors import InvalidArgumentError
from shardkeep._per_rank import PerRank
from shardkeep._state import frameworks
from shardkeep._state.flatten import SCALAR_TYPES, Leaves, children, flatten, is_stateful
from shardkeep._state.frameworks import Views


def views_of(state: Any) -> Views | None:
    """What the framework in use knows of the state's Stateful objects."""
    if isinstance(state, PerRank) or not (isinstance(state, Mapping) or is_stateful(state)):
        raise InvalidArgumentError(
            f"a state is a dict or has state_dict and load_state_dict; got {type(state)}"
        )
    return next(filter(None, (it.views(state) for it in frameworks.in_use())), None)


def leaves_of(state: Any, world_size: int, reserved: Mapping[str, object]) -> Leaves:
    """What one rank of `world_size` saves, under other keys than the `reserved` ones."""
    views = views_of(state)

    def expand(node: Any) -> Any:
        while is_stateful(node):
            if isinstance(node, PerRank):
                return node.state_dict()
            node = views.state_to_save(node, world_size) if views else node.state_dict()
        return node

    top = expand(state)
    if not isinstance(top, Mapping):
        raise InvalidArgumentError(f"the state's state_dict() gave {type(top)}, not a dict")
    return flatten(top, expand=expand, reserved=reserved)


def copy_containers(node: Any) -> Any:
    """A state with containers of its own, around the same arrays and objects."""
    if type(node) is tuple:
        return (
            node if SCALAR_TYPES.issuperset(map(type, node)) else tuple(map(copy_containers, node))
        )
    if not isinstance(node, dict | list | set):
        return node
    result: Any = copy.copy(node)
    for name, item in () if isinstance(node, set) else children(node):
        if isinstance(item, dict | list | set | tuple):
            result[name] = copy_containers(item)
    return result
