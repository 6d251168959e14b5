"""Works on the caller's nested state, which DCP holds beside the flat one."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from shardkeep._core import StoredEntry
from shardkeep._per_rank import PerRank, adopt
from shardkeep._state.flatten import Leaf, children, is_container
from shardkeep._state.nesting import Branch, Path, Place, dotted, kind_of, nesting_of
from shardkeep._torch.layouts import PLAIN_TENSORS


class Nestings:
    """Gives DCP's paths the names and kinds of containers that its flattening took from them."""

    def __init__(self, state: object) -> None:
        self._containers: dict[Path, _Container] = {(): _Container(state, Place())}

    def of(self, key: str, path: Path) -> bytes:
        parent = self._container(path[:-1])
        if path[-1] not in parent.items:  # A custom planner made this path up.
            return nesting_of(key, path)
        name = parent.items[path[-1]][0]
        return parent.place.nesting if type(name) is str else parent.place.spell_out(name)

    def empty_dicts(self, path: Path = ()) -> Iterator[Leaf]:
        """The leaves that DCP dropped. An object may need them in its state."""
        for name, (_, node) in self._container(path).items.items():
            if type(node) in PLAIN_TENSORS:
                continue
            below = (*path, name)
            if isinstance(node, Mapping) and not node:
                empty = Branch(kind_of(node)).build({})
                yield dotted(below), self.of(dotted(below), below), empty
            elif isinstance(node, dict | list) and is_container(node):
                yield from self.empty_dicts(below)

    def _container(self, path: Path) -> "_Container":
        if path not in self._containers:
            parent = self._container(path[:-1])
            name, node = parent.items.get(path[-1], (path[-1], None))
            self._containers[path] = _Container(node, parent.place.enter(name, kind_of(node)))
        return self._containers[path]


class _Container:
    def __init__(self, node: object, place: Place) -> None:
        self.place = place
        # Each child's own name and the child, by DCP's name for it.
        self.items: dict[Hashable, tuple[Hashable, Any]] = {}
        if isinstance(node, Mapping):
            self.items = {str(item[0]): item for item in node.items()}
        elif isinstance(node, list):
            self.items = {item[0]: item for item in enumerate(node)}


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
