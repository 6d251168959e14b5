"""State that belongs to one rank. Stored pickles name this module."""

from typing import Any

from shardkeep._state import frameworks
from shardkeep._state.flatten import is_mapping, is_plain_data, is_stateful


class PerRank:
    """Declares that each rank has its own `value` under this key, such as an RNG state.

    The value is a tensor, any other value, or a Stateful object, and its size and shape may differ
    between ranks. A load sets `value`, filling tensors in place where they fit. It needs the world
    size that saved.
    """

    def __init__(self, value: Any = None) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"

    # DCP's load planner replaces objects that it does not know with None. Being Stateful is how a
    # PerRank at the top of the state comes through that.

    def state_dict(self) -> "PerRank":
        return PerRank(self.value.state_dict() if is_stateful(self.value) else self.value)

    def load_state_dict(self, loaded: Any) -> None:
        if loaded is not None:
            self.value = adopt(self.value, loaded.value if isinstance(loaded, PerRank) else loaded)


def needs_its_world(world_size: int) -> str:
    return f"is per-rank state, and needs the world size that saved it, {world_size}"


def adopt(old: Any, new: Any) -> Any:
    """Returns `new`, but living in the tensors and Stateful objects of `old` wherever they fit."""
    if is_plain_data(old):
        return new
    if is_stateful(old):
        old.load_state_dict(new)
        return old
    if is_mapping(old) and isinstance(new, dict):
        for name in old.keys() & new.keys():
            new[name] = adopt(old[name], new[name])
    elif isinstance(old, list | tuple) and type(new) in (list, tuple):
        return type(new)([*map(adopt, old, new), *new[len(old) :]])
    elif framework := frameworks.of_array(old):
        return framework.adopt(old, new)
    return new
