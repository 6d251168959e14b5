"""Works on the caller's nested state, which DCP's load planner holds beside the flat one."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from shardkeep._core import StoredEntry
from shardkeep._flatten import children, is_container
from shardkeep._per_rank import PerRank, adopt


def put(state: Any, path: Sequence[Hashable], value: Any, per_rank: bool) -> None:
    """Sets an element as DCP's planner does, but under the state's own keys, such as 0 for "0"."""
    for name in path[:-1]:
        state = state[_own_name(state, name)]
    name = _own_name(state, path[-1])
    old = state[name]
    state[name] = PerRank(value) if per_rank and old is None else adopt(old, value)


def _own_name(container: Any, name: Hashable) -> Hashable:
    if isinstance(container, Mapping) and name not in container:
        return next(own for own in container if str(own) == name)  # type: ignore[no-any-return]
    return name


def left_short(state: Mapping[str, Any], unused: Iterable[StoredEntry]) -> list[str]:
    """The empty dicts and the lists of a state that have less room than what was saved there."""
    stored: set[str] = set()
    for entry in unused:
        parts = entry.key.split(".")
        stored.update(".".join(parts[:end]) + "." for end in range(1, len(parts)))
        if entry.is_tensor:
            stored.add(entry.key)
    return [key for key, beyond in _ends(state, "") if not stored.isdisjoint(beyond)]


def _ends(container: Any, prefix: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each container that could have grown, with the keys or prefixes that would show it."""
    for name, node in children(container):
        key = f"{prefix}{name}"
        if isinstance(node, Mapping) and not node:
            yield key, (f"{key}.",)
        elif is_container(node):
            if isinstance(node, list):
                yield key, (f"{key}.{len(node)}", f"{key}.{len(node)}.")
            yield from _ends(node, f"{key}.")
