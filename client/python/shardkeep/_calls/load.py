"""Loads a checkpoint into the caller's state, or into a new one.

A load walks the state twice. The first walk changes nothing: it matches each leaf to a stored entry
and asks for its bytes. After the transfer, which fills the tensors in place, the `Finish` functions
that the walk returned put the values where they belong and call `load_state_dict`.

The state says which tensors to load, since a rank may want only its own. Plain data takes the
structure that was saved: docs/values.md has the rules.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from shardkeep._calls.incoming import Incoming, without_placeholders
from shardkeep._core import Member, StoredEntry
from shardkeep._errors import InvalidArgumentError
from shardkeep._per_rank import PerRank, adopt, needs_its_world
from shardkeep._results import LoadReport
from shardkeep._state import frameworks
from shardkeep._state.flatten import (
    children,
    is_container,
    is_plain_data,
    is_stateful,
)
from shardkeep._state.frameworks import Framework
from shardkeep._state.keys import Selection, is_member_list
from shardkeep._state.listing import Listing, Stored, entries_in
from shardkeep._state.nesting import SEQUENCE_KINDS, Branch, Path, unflatten
from shardkeep._state.statefuls import Statefuls

# Gives the object to put in a node's place. None if the node stays.
Finish = Callable[[], Any] | None


class ListedState(ABC):
    """A view of a Stateful object that has no state to load into while it is fresh."""

    @abstractmethod
    def template(
        self,
        prefix: str,
        stored: Branch | None,
        incoming: Incoming,
        selection: Selection,
        same_world: bool,
    ) -> dict[str, Any]:
        """A state to load into. None stands for whatever the checkpoint has there."""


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


class Loader:
    """One in-place load."""

    def __init__(
        self,
        state: Any,
        incoming: Incoming,
        selection: Selection,
        *,
        member: Member,
        cast: bool,
        allow_missing: bool,
    ) -> None:
        self._state = state
        self._statefuls = Statefuls(state, cast)
        self._incoming = incoming
        self._same_world = member.world_size == incoming.info.world_size
        self._listing = (
            Listing(incoming.entries, member.rank)
            if self._same_world
            else Listing(without_placeholders(incoming))
        )
        self._selection = selection
        self._cast = cast
        self._allow_missing = allow_missing
        self._used: set[str] = set()
        self._missing: list[str] = []
        self._inside_stateful = False
        self._refilled: set[int] = set()
        self._plain_arrays = frameworks.of_plain_arrays()

    def run(self, started: float) -> LoadReport:
        try:
            finish = self._visit(self._state, "", ())
        except RecursionError:
            raise InvalidArgumentError(
                "the state contains itself, or is nested too deeply"
            ) from None
        for glob in self._selection.unmatched([*self._used, *self._missing]):
            self._miss(glob, "matches no key of the state")
        self._incoming.transfer()
        if finish:
            finish()
        stored = self._listing.entries
        used = [] if self._same_world else [key for key in stored if key in self._used]
        return LoadReport(
            checkpoint=self._incoming.info,
            missing=self._missing,
            unused=[key for key in stored if key not in self._used and not is_member_list(key)],
            cast=self._incoming.differences.cast_keys,
            per_rank_fallbacks=[key for key in used if stored[key].replicas_differ],
            bytes=self._incoming.received_bytes,
            seconds=time.monotonic() - started,
        )

    def _visit(self, node: Any, key: str, path: Path) -> Finish:
        if framework := self._plain_arrays.get(type(node)) or frameworks.of_array(node):
            return self._visit_array(node, key, path, framework)
        if isinstance(node, PerRank):
            return self._visit_per_rank(node, key, path)
        if is_stateful(node):
            return self._visit_stateful(node, key, path)
        if not path:
            return self._visit_container(node, key, path)
        entry = self._listing.entry(key, path)
        if not is_container(node) or (not isinstance(node, Mapping) and is_plain_data(node)):
            return self._visit_value(node, key, path, entry)
        if entry and not self._listing.own_branch(path) and self._stands_for(entry, node):
            return self._take_into(node, entry)
        return self._visit_container(node, key, path)

    def _visit_array(self, node: Any, key: str, path: Path, framework: Framework) -> Finish:
        if key not in self._selection:
            return None
        entry = self._listing.entry(key, path)
        if entry is None:
            self._miss(key)
            return None
        if not entry.is_tensor and not framework.is_dense(node):
            return self._take_into(node, entry)
        if not self._claim(entry):
            return None
        real = self._incoming.targets(framework.targets).fill(entry, node, self._cast)
        return None if real is node else lambda: real

    def _visit_per_rank(self, node: PerRank, key: str, path: Path) -> Finish:
        entry, old = self._listing.entry(key, path), node.value
        if entry is None or not entry.per_rank:
            finish = self._visit(old, key, path)  # It was saved without the wrapper.
        elif (framework := frameworks.of_array(old)) and framework.fits(old, entry):
            finish = self._visit_array(old, key, path, framework)
        else:
            finish = self._take_into(old, entry)
        if finish is None:
            return None

        def set_value() -> PerRank:
            node.value = finish()
            return node

        return set_value

    def _visit_stateful(self, node: Any, key: str, path: Path) -> Finish:
        view = self._statefuls.view(node)
        if isinstance(view, ListedState):
            stored = self._listing.branch(path)
            if stored and not any(entry.key in self._selection for entry in entries_in(stored)):
                return None
            prefix = _prefix(key, path)
            state = view.template(prefix, stored, self._incoming, self._selection, self._same_world)
        else:
            state = self._statefuls.template_of(view)
        used_before, outer = len(self._used), self._inside_stateful
        self._inside_stateful = view is node
        # Often one rank saves for all, and the others put None or an empty dict in its place.
        was_saved = isinstance(state, Mapping) and state and self._listing.branch(path)
        finish = (self._visit_container if was_saved else self._visit)(state, key, path)
        self._inside_stateful = outer
        if len(self._used) == used_before:
            return None

        def load_state_dict() -> Any:
            view.load_state_dict(finish() if finish else state)
            return node

        return load_state_dict

    def _visit_value(self, node: Any, key: str, path: Path, entry: StoredEntry | None) -> Finish:
        """Plain data, which is replaced by whatever was saved in its place."""
        if stored := self._listing.own_branch(path) or entry:
            finish = self._take(stored)
            return (lambda: self._refill(node, finish())) if finish else None
        if key not in self._selection:
            return None
        if self._listing.has_keys_below(key):
            self._miss(key, "was saved with another nesting, so the state must name its keys")
        elif not _is_dropped_by_dcp(node):
            self._miss(key)
        return None

    def _refill(self, old: Any, new: Any) -> Any:
        """Keeps the caller's own list, set or dict: it may have other names, or be a subclass."""
        alike = any(isinstance(old, kind) and isinstance(new, kind) for kind in (list, set, dict))
        if not alike or new is old or id(old) in self._refilled:
            return new
        self._refilled.add(id(old))
        old.clear()
        (old.extend if isinstance(old, list) else old.update)(new)
        return old

    def _visit_container(self, node: Any, key: str, path: Path) -> Finish:
        prefix = _prefix(key, path)
        changes: dict[Hashable, Callable[[], Any]] = {}
        for name, item in children(node):
            if finish := self._visit(item, prefix + str(name), (*path, name)):
                changes[name] = finish
        if path or self._inside_stateful:
            changes |= self._additions(node, path)
        return (lambda: _updated(node, changes)) if changes else None

    def _additions(self, node: Any, path: Path) -> dict[Hashable, Callable[[], Any]]:
        """What a container has gained. A dict with tensors names all that its rank wants."""
        is_dict = isinstance(node, Mapping)
        if is_dict and not is_plain_data(node):
            return {}
        stored = self._listing.own_branch(path)
        if stored is None or is_dict == (stored.kind in SEQUENCE_KINDS):
            return {}
        present = {str(name) for name, _ in children(node)}
        # A Stateful object may make its tensors on first use, and expects them back.
        only_values = is_dict and not self._inside_stateful
        added = {
            name: self._take(item)
            for name, item in stored.items()
            if str(name) not in present
            and not any(
                e.key in self._used or (only_values and e.is_tensor) for e in entries_in(item)
            )
        }
        return {name: finish for name, finish in added.items() if finish}

    def _stands_for(self, entry: StoredEntry, container: Any) -> bool:
        """Whether a whole container was saved as one entry, as DCP saves a tuple of tensors."""
        if entry.per_rank or is_plain_data(container):
            return True
        return not entry.is_tensor and not is_plain_data(self._incoming.read_values([entry])[0])

    def _take(self, stored: Stored) -> Finish:
        """Loads an entry, or all that is below a path, as new objects."""
        if isinstance(stored, Branch):
            taken = {name: f for name, item in stored.items() if (f := self._take(item))}
            return (lambda: stored.build({n: f() for n, f in taken.items()})) if taken else None
        if stored.key in self._selection and self._claim(stored):
            return self._incoming.fetch(stored)
        return None

    def _take_into(self, node: Any, entry: StoredEntry) -> Finish:
        finish = self._take(entry)
        return (lambda: self._refill(node, adopt(node, finish()))) if finish else None

    def _claim(self, entry: StoredEntry) -> bool:
        key = entry.key
        if entry.per_rank and not self._same_world:
            self._miss(key, needs_its_world(self._incoming.info.world_size))
            return False
        if key in self._used:
            self._incoming.mismatch(key, "is one entry, but two paths in the state lead to it")
        self._used.add(key)
        return True

    def _miss(self, key: str, problem: str = "is missing") -> None:
        self._missing.append(key)
        if not self._allow_missing:
            self._incoming.mismatch(key, problem)


def _prefix(key: str, path: Path) -> str:
    return f"{key}." if path else ""


def _is_dropped_by_dcp(node: Any) -> bool:
    """Its planners store nothing for an empty dict, or for a list that holds only those."""
    if isinstance(node, list):
        return bool(node) and all(map(_is_dropped_by_dcp, node))
    return isinstance(node, Mapping) and not node


def _updated(container: Any, changes: dict[Any, Callable[[], Any]]) -> Any:
    """Applies changes in place, except to a tuple."""
    target = list(container) if isinstance(container, tuple) else container
    if isinstance(target, list):
        target += [None] * (max(changes) + 1 - len(target))
    for name, finish in changes.items():
        target[name] = finish()
    if not isinstance(container, tuple):
        return container
    return container._make(target) if hasattr(container, "_make") else tuple(target)
