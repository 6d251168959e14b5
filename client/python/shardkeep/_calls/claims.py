"""Keeps count of the stored entries that a load uses, and of the keys that it misses."""

from collections.abc import Callable
from typing import Any

from shardkeep._calls.incoming import Incoming, without_placeholders
from shardkeep._core import Member, StoredEntry
from shardkeep._per_rank import needs_its_world
from shardkeep._state.keys import Selection
from shardkeep._state.listing import Listing, Stored
from shardkeep._state.nesting import Branch

# Gives the object to put in a node's place, after the transfer. None if the node stays.
Finish = Callable[[], Any] | None

MISSING = "is missing"


class Claims:
    """One rank's view of an open checkpoint, during one load."""

    def __init__(
        self, incoming: Incoming, selection: Selection, member: Member, allow_missing: bool
    ) -> None:
        self.incoming = incoming
        self.selection = selection
        self.allow_missing = allow_missing
        self.same_world = member.world_size == incoming.info.world_size
        self.listing = (
            Listing(incoming.entries, member.rank)
            if self.same_world
            else Listing(without_placeholders(incoming))
        )
        self.used: set[str] = set()
        self.missing: list[str] = []

    def claim(self, entry: StoredEntry) -> bool:
        """Notes that an entry is loaded, unless it cannot be."""
        key = entry.key
        if entry.per_rank and not self.same_world:
            self.miss(key, needs_its_world(self.incoming.info.world_size))
            return False
        if key in self.used:
            self.incoming.mismatch(key, "is one entry, but two paths in the state lead to it")
        self.used.add(key)
        return True

    def miss(self, key: str, problem: str = MISSING) -> None:
        self.missing.append(key)
        if not self.allow_missing:
            self.incoming.mismatch(key, problem)

    def take(self, stored: Stored, like: Any = None) -> Finish:
        """Loads an entry, or all that is below a path, as new objects."""
        if isinstance(stored, Branch):
            taken = {name: f for name, item in stored.items() if (f := self.take(item))}
            return (lambda: stored.build({n: f() for n, f in taken.items()})) if taken else None
        if stored.key in self.selection and self.claim(stored):
            return self.incoming.fetch(stored, like)
        return None

    def start_afresh(self) -> None:
        """Forgets a walk whose transfer will not take place."""
        self.used, self.missing = set(), []
        self.incoming.differences.cast_keys.clear()
        self.incoming.start_afresh()
