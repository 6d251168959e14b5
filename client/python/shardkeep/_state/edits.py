"""Changes the containers of a state."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from shardkeep._state.flatten import children, is_container
from shardkeep._state.nesting import SEQUENCE_KINDS, Branch, Path

# In place of an item: there is none, or there is to be none.
ABSENT: Any = object()


def updated(container: Any, changes: Mapping[Any, Callable[[], Any]]) -> Any:
    """Applies changes in place, except to a tuple."""
    if isinstance(container, Mapping):
        for name, finish in changes.items():
            if (item := finish()) is ABSENT:
                del container[name]  # type: ignore[attr-defined]
            elif name not in container or container[name] is not item:
                container[name] = item  # type: ignore[index]
        return container
    items = [*container, *[None] * (max(changes) + 1 - len(container))]
    for index, finish in changes.items():
        items[index] = finish()
    items = [item for item in items if item is not ABSENT]
    if isinstance(container, list):
        container[:] = items
        return container
    is_named = hasattr(container, "_make") and len(items) == len(container)
    return container._make(items) if is_named else tuple(items)


def as_saved(container: Any, stored: Branch) -> Any:
    """Gives a dict the order that was saved, and makes a list or a tuple the one that was saved."""
    if type(container) in (list, tuple) and stored.kind in SEQUENCE_KINDS:
        kind = list if stored.kind == "list" else tuple
        return container if type(container) is kind else kind(container)
    if isinstance(container, dict):
        own, names = {str(name): name for name in container}, list(map(str, stored))
        if list(own) != names and len(own) == len(container) and own.keys() == set(names):
            for name in names:
                container[own[name]] = container.pop(own[name])
    return container


def item_at(node: Any, path: Path) -> Any:
    for name in path:
        if isinstance(node, Mapping):
            node = node.get(name, ABSENT)
        elif isinstance(node, list | tuple) and type(name) is int and name < len(node):
            node = node[name]
        else:
            return ABSENT
    return node


def with_item(node: Any, path: Path, item: Any) -> Any:
    """Sets or removes the item at a path."""
    if not path:
        return item
    return updated(node, {path[0]: lambda: with_item(item_at(node, path[:1]), path[1:], item)})


def leaves_in(node: Any, path: tuple[Hashable, ...] = ()) -> Iterator[tuple[Path, Any]]:
    if not is_container(node):
        yield path, node
        return
    for name, item in children(node):
        yield from leaves_in(item, (*path, name))
