"""Gives a loaded state to a Stateful object, and checks what the object made of it."""

import copy
from typing import Any, NamedTuple

from shardkeep._calls.claims import MISSING, Claims
from shardkeep._calls.receiver import Receiver, Site
from shardkeep._core import StoredEntry
from shardkeep._errors import first_few, warn
from shardkeep._state import frameworks
from shardkeep._state.edits import ABSENT, item_at, leaves_in, with_item
from shardkeep._state.flatten import SCALAR_TYPES
from shardkeep._state.frameworks import Framework, Snapshot
from shardkeep._state.listing import Stored, child, entries_in
from shardkeep._state.nesting import Path, dotted
from shardkeep._state.statefuls import copy_containers


class Doubt(NamedTuple):
    """A leaf of the template that is missing from the checkpoint, or is another thing there."""

    path: Path
    node: Any
    problem: str
    # Set if the dtype is what differs. The object must then take that of the entry.
    entry: StoredEntry | None = None


class Handover:
    """One Stateful object in one load. Paths count from the top of its own state."""

    def __init__(self, receiver: Receiver, site: Site) -> None:
        self.receiver = receiver
        self.site = site
        self.template = receiver.template(site)
        self.start_afresh()
        self._backup: Any = ABSENT
        self._snapshots: dict[Path, Snapshot] = {}

    def start_afresh(self) -> None:
        """Forgets what a walk of the template noted."""
        self.doubts: list[Doubt] = []
        self._extras: list[Path] = [(name,) for name in self.receiver.offered]
        self._watched: list[tuple[Path, StoredEntry, Any, Framework]] = []

    def doubt(self, path: Path, node: Any, problem: str, entry: StoredEntry | None = None) -> None:
        """Notes every leaf of `node`. Here and below, `path` counts from the top of the state."""
        leaves = leaves_in(node, path[len(self.site.path) :])
        self.doubts += [Doubt(inner, leaf, problem, entry) for inner, leaf in leaves]

    def note_extra(self, path: Path) -> None:
        """Notes an item that was added beside the object's tensors, and that it may refuse."""
        self._extras.append(path[len(self.site.path) :])

    def watch(self, path: Path, entry: StoredEntry, array: Any, framework: Framework) -> None:
        """Notes an array that is filled in place, and that the object may clear as it loads."""
        if self.receiver.is_opaque:
            self._watched.append((path[len(self.site.path) :], entry, array, framework))

    def problems(self) -> dict[str, str]:
        return {self._key(doubt.path): doubt.problem for doubt in self.doubts}

    def give(self, state: Any) -> None:
        if not self._extras and not self._watched:
            self._load(state)
            return
        try:
            self._load(copy_containers(state))
        except Exception as error:
            if not self._extras:
                raise
            state = self._without_extras(state)
            self._load(copy_containers(state))
            keys = first_few([repr(self._key(path)) for path in self._extras])
            warn(f"load_state_dict raised {type(error).__name__} until {keys} were left out")
            self._extras = []
        if wiped := self._wiped():
            # It may have kept the other arrays by now, and would clear those too.
            for path, leaf in list(leaves_in(state)):
                if (owner := frameworks.of_array(leaf)) and not owner.is_sharded(leaf):
                    state = with_item(
                        state, path, wiped[path] if path in wiped else copy.deepcopy(leaf)
                    )
            self._load(state)

    def _wiped(self) -> dict[Path, Any]:
        """New arrays for those that it cleared, before it copied from what it took for others."""
        incoming = self._claims.incoming
        suspects = [
            (path, array, incoming.fetch(entry, array))
            for path, entry, array, framework in self._watched
            if framework.looks_cleared(array) and framework.fits(array, entry)
        ]
        incoming.transfer()
        return {path: result() for path, array, result in suspects if not (result() == array).all()}

    def back_up(self) -> None:
        self._backup = copy_containers(self.receiver.state_dict())
        self._snapshots = {
            path: framework.snapshot(leaf)
            for path, leaf in leaves_in(self._backup)
            if (framework := frameworks.of_array(leaf))
        }

    def roll_back(self) -> None:
        for snapshot in self._snapshots.values():
            snapshot.restore()
        self.receiver.load_state_dict(self._backup)

    def unresolved(self) -> dict[str, str]:
        """After `back_up` and `give`: the doubtful arrays that the object has left as they were.

        Plain values that it has left are only reported, since many objects have defaults for them.
        """
        after = self.receiver.state_dict() if self.doubts else None
        problems, kept = {}, []
        for path, node, problem, entry in self.doubts:
            now, framework = item_at(after, path), frameworks.of_array(node)
            if now is ABSENT:
                continue
            if not framework:
                if now is node or (type(now) in SCALAR_TYPES and now == node):
                    kept.append(self._key(path))
            elif frameworks.of_array(now) is framework and path in self._snapshots:
                snapshot = self._snapshots[path]
                took_it = snapshot.was_written(now, node) or self._is_excused(
                    node, problem, snapshot
                )
                if not took_it or (entry and now.dtype != framework.dtype(entry.dtype)):
                    problems[self._key(path)] = problem
        if kept and not problems:
            self._claims.missing += kept
            name = self._claims.incoming.info.name
            warn(f"{name} lacks {first_few(list(map(repr, kept)))}, which stay as they were")
        return problems

    def _is_excused(self, node: Any, problem: str, snapshot: Snapshot) -> bool:
        """For an array that has its old contents. Were those what the object meant it to have?

        So it seems if it wrote them, and had something else to take them from. Otherwise it only
        copied the array onto itself, which is how a module gives a buffer its default.
        """
        is_buffer = not self.receiver.is_opaque and not getattr(node, "requires_grad", False)
        return snapshot.was_touched() and bool(self._extras or problem != MISSING or is_buffer)

    @property
    def _claims(self) -> Claims:
        return self.site.claims

    def _key(self, path: Path) -> str:
        return self.site.prefix + dotted(path) if path else self.site.prefix[:-1]

    def _load(self, state: Any) -> None:
        for name in self.receiver.load_state_dict(state):
            self._disclaim((name,))

    def _without_extras(self, state: Any) -> Any:
        for path in self._extras:
            if item_at(state, path) is not ABSENT:
                state = with_item(state, path, ABSENT)
            self._disclaim(path)
        return state

    def _disclaim(self, path: Path) -> None:
        stored: Stored | None = self.site.stored
        for name in path:
            stored = child(stored, name)
        keys = [entry.key for entry in entries_in(stored)] if stored else [self._key(path)]
        self._claims.used.difference_update(keys)
