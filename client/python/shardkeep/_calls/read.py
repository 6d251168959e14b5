"""Reads a checkpoint into a new state."""

from typing import Any

from shardkeep._calls.incoming import Incoming
from shardkeep._core import StoredEntry
from shardkeep._state.keys import Selection
from shardkeep._state.nesting import outermost_sequence, unflatten


def read(incoming: Incoming, selection: Selection) -> dict[Any, Any]:
    """Builds a new state. A per-rank entry becomes a dict from rank to value."""
    entries = [entry for entry in incoming.entries if not entry.is_file and entry.key in selection]
    entries = _without_later_ranks_arrays(entries)
    for glob in selection.unmatched(entry.key for entry in entries):
        incoming.mismatch(glob, "matches no key")
    results = [incoming.fetch(entry) for entry in entries]
    incoming.transfer()
    leaves: dict[str, tuple[str, bytes, Any]] = {}
    for entry, result in zip(entries, results, strict=True):
        key = entry.key
        if entry.per_rank:
            leaves.setdefault(key, (key, entry.nesting, {}))[2][entry.owner] = result()
        else:
            leaves[key] = (key, entry.nesting, result())
    return unflatten(leaves.values())


def _without_later_ranks_arrays(entries: list[StoredEntry]) -> list[StoredEntry]:
    """A list of NumPy arrays is like one value: the lowest rank's is read, and never a blend."""
    if not any(entry.may_differ and entry.holder for entry in entries):
        return entries
    lists = [outermost_sequence(entry.key, entry.nesting) for entry in entries]
    lowest: dict[str, int] = {}
    for entry, key in zip(entries, lists, strict=True):
        lowest[key] = min(entry.holder or 0, lowest.get(key, entry.holder or 0))
    return [
        entry
        for entry, key in zip(entries, lists, strict=True)
        if not entry.may_differ or (entry.holder or 0) == lowest[key]
    ]
