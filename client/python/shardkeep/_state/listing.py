"""Finds the stored entries that a path in the caller's state stands for."""

import bisect
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator

from shardkeep._core import StoredEntry
from shardkeep._state.nesting import (
    RENAME_MARK,
    SEQUENCE_KINDS,
    Branch,
    Path,
    arrange,
    dotted,
    path_of,
)

Stored = Branch | StoredEntry


class Listing:
    """The entries of a checkpoint's state, by key and as a tree.

    Args:
        rank: The reader's, if it has the world size that saved.

    Attributes:
        unambiguous: The entries, less those whose paths gave one key.
    """

    def __init__(self, entries: Iterable[StoredEntry], rank: int | None = None) -> None:
        self._rank = rank
        self.entries = {entry.key: entry for entry in entries if not entry.is_file}
        self.unambiguous = dict(self.entries)
        # Where paths collided, only the exact path tells the entries apart.
        self._collided: dict[str, dict[Path, StoredEntry]] = {}
        for key, entry in self.entries.items():
            if RENAME_MARK in key and dotted(path := path_of(key, entry.nesting)) != key:
                self._collided.setdefault(dotted(path), {})[path] = self.unambiguous.pop(key)
        for key, by_path in self._collided.items():
            if first := self.unambiguous.pop(key, None):
                by_path[path_of(key, first.nesting)] = first

    def entry(self, key: str, path: Path) -> StoredEntry | None:
        """The entry for a leaf. The dotted key decides, so flat and nested states both load."""
        return self.unambiguous.get(key) or self._collided.get(key, {}).get(path)

    def branch(self, path: Path) -> Branch | None:
        """The container at a path, with what every rank saved in it."""
        node = _descend(self._tree, path)
        return node if isinstance(node, Branch) else None

    def own_branch(self, path: Path) -> Branch | None:
        """The container at a path as one rank saved it, so that ranks' lists never blend."""
        node = _descend(self._own_tree, path) or _descend(self._tree, path)
        return node if isinstance(node, Branch) else None

    def has_keys_below(self, key: str) -> bool:
        keys, prefix = self._sorted_keys, f"{key}."
        at = bisect.bisect(keys, prefix)
        return at < len(keys) and keys[at].startswith(prefix)

    def keys_below(self, prefix: str) -> list[str]:
        keys = self._sorted_keys
        after = keys[bisect.bisect_left(keys, prefix) :]
        return list(itertools.takewhile(lambda key: key.startswith(prefix), after))

    def top_names(self) -> list[Hashable]:
        return list(self._tree)

    @functools.cached_property
    def _sorted_keys(self) -> list[str]:
        return sorted(self.entries)

    @functools.cached_property
    def _tree(self) -> Branch:
        return _tree_of(self.entries.values())

    @functools.cached_property
    def _own_tree(self) -> Stored:
        """The reader's own entries, or on another world size rank 0's."""
        own = [entry for entry in self.entries.values() if entry.holder in (None, self._rank or 0)]
        if len(own) == len(self.entries):
            return self._tree
        tree = _tree_of(own)
        return _with_all_keys(tree, self._tree) if self._rank is None else tree


def _tree_of(entries: Iterable[StoredEntry]) -> Branch:
    return arrange((entry.key, entry.nesting, entry) for entry in entries)[0]


def _with_all_keys(own: Stored | None, every: Stored) -> Stored:
    """Fills rank 0's dicts with the other ranks' keys, such as those of other pipeline stages."""
    if not isinstance(own, Branch) or not isinstance(every, Branch):
        return own or every
    names = own if own.kind in SEQUENCE_KINDS else every
    merged = Branch(own.kind)
    merged.update({name: _with_all_keys(own.get(name), every[name]) for name in names})
    return merged


def _descend(node: Stored | None, path: Path) -> Stored | None:
    for name in path:
        node = child(node, name)
    return node


def child(node: Stored | None, name: Hashable) -> Stored | None:
    """Looks one step down. DCP's planners turn every key of a dict into a string."""
    if not isinstance(node, Branch):
        return None
    found: Stored | None = node.get(name) or node.get(str(name))
    return found


def entries_in(node: Stored) -> Iterator[StoredEntry]:
    if isinstance(node, Branch):
        for item in node.values():
            yield from entries_in(item)
    else:
        yield node
