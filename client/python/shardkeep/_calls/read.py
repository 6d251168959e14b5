"""Reads a checkpoint into a new state."""

from typing import Any

from shardkeep._calls.incoming import Incoming
from shardkeep._state.keys import Selection
from shardkeep._state.nesting import unflatten


def read(incoming: Incoming, selection: Selection) -> dict[Any, Any]:
    """Builds a new state. A per-rank entry becomes a dict from rank to value."""
    entries = [entry for entry in incoming.entries if not entry.is_file and entry.key in selection]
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
