"""Matches each leaf of the caller's state to a stored entry, and asks for its bytes.

The walk changes nothing. It returns a `Finish`, which after the transfer puts the values where they
belong and calls `load_state_dict`. docs/values.md has the rules.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from shardkeep._calls.additions import gained, holds_shards, was_loose
from shardkeep._calls.claims import MISSING, Claims, Finish
from shardkeep._calls.handover import Handover
from shardkeep._calls.receiver import Leeway, Receiver, Site
from shardkeep._core import StoredEntry
from shardkeep._per_rank import PerRank, adopt
from shardkeep._state import configs, frameworks, numpy_values
from shardkeep._state.edits import ABSENT, as_saved, updated
from shardkeep._state.flatten import children, is_container, is_mapping, is_plain_data, is_stateful
from shardkeep._state.frameworks import Differences, Framework, Taken, Views
from shardkeep._state.listing import Stored
from shardkeep._state.nesting import SEQUENCE_KINDS, Branch, Path

_Changes = dict[Hashable, Callable[[], Any]]


class Outermost(NamedTuple):
    """A Stateful object that no other holds, with its handover and those of what it holds."""

    node: Any
    key: str
    path: Path
    handovers: list[Handover]


class Walk:
    """The walks of one load. Each object's template is made once, however often it is walked."""

    def __init__(self, claims: Claims, views: Views | None, cast: bool) -> None:
        self.outermost: dict[Path, Outermost] = {}
        # The paths of Stateful objects to pass over, because they have been loaded.
        self.done: set[Path] = set()
        self._claims = claims
        self._incoming, self._listing = claims.incoming, claims.listing
        self._selection = claims.selection
        self._views = views
        self._cast = cast
        self._plain_arrays = frameworks.of_plain_arrays()
        self._short_cuts: dict[type, Callable[[StoredEntry, Any], bool]] = {}
        self._handovers: dict[Path, Handover] = {}
        self._inside: list[Handover] = []
        self._refilled: set[int] = set()
        # The keys whose arrays share memory with another's. Only a walk of everything can tell.
        self._shared: set[str] = set()
        self._taken: Taken = tuple
        # What can be decided only once every array that must be filled in place is known.
        self._later_fills: list[Callable[[], None]] = []
        self._later_loose: list[Callable[[], None]] = []
        self._later_misses: list[Callable[[], None]] = []

    def run(self, node: Any, key: str = "", path: Path = ()) -> Finish:
        self._taken = functools.cache(self._incoming.addresses)
        if self._selection.is_everything:
            self._short_cuts = {
                cls: self._incoming.targets(framework.targets).fill_if_ordinary
                for cls, framework in self._plain_arrays.items()
            }
        finish = self._visit(node, key, path, Leeway.NONE)
        for step in (*self._later_fills, *self._later_loose, *self._later_misses):
            step()
        self._later_fills, self._later_loose, self._later_misses = [], [], []
        return finish

    def _visit(self, node: Any, key: str, path: Path, leeway: Leeway) -> Finish:
        if framework := self._plain_arrays.get(type(node)) or frameworks.of_array(node):
            return self._visit_array(node, key, path, leeway, framework)
        if isinstance(node, PerRank):
            return self._visit_per_rank(node, key, path)
        if is_stateful(node):
            return self._visit_stateful(node, key, path)
        if not path:
            return self._visit_container(node, key, path, lambda _: leeway)
        entry = self._listing.entry(key, path)
        if not is_container(node) or (not is_mapping(node) and is_plain_data(node)):
            return self._visit_value(node, key, path, entry)
        if not is_mapping(node) and is_plain_data(node, loose_arrays=True):
            leeway = Leeway.FREE if entry or self._listing.has_keys_below(key) else leeway
        stored = self._listing.own_branch(path)
        if entry and not stored and self._stands_for(entry, node):
            return self._take_into(node, entry)
        if self._may_change(leeway) and (other := self._unlike(node, key, stored or entry)):
            self._doubt(path, node, leeway, MISSING)
            return self._claims.take(other)
        return self._visit_container(node, key, path, lambda _: leeway)

    # Arrays.

    def _visit_array(
        self, node: Any, key: str, path: Path, leeway: Leeway, framework: Framework
    ) -> Finish:
        if key not in self._selection:
            return None
        entry = self._listing.entry(key, path)
        if framework.is_loose(node) and (not entry or was_loose(entry) or not node.size):
            stored = entry or self._listing.own_branch(path)
            leeway = Leeway.FREE if stored else leeway
        if entry is None:
            if leeway is not Leeway.NONE and (branch := self._listing.own_branch(path)):
                self._doubt(path, node, leeway, MISSING)
                return self._claims.take(branch)
            return self._miss_array(node, key, path, Leeway.NONE, framework)
        if not framework.is_dense(node) and (not entry.is_tensor or leeway is not Leeway.NONE):
            return self._take_into(node, entry)
        if leeway is not Leeway.NONE and not framework.is_sharded(node):
            return self._fill_or_replace(node, path, leeway, framework, entry)
        if not self._claims.claim(entry):
            return None
        real = self._incoming.targets(framework.targets).fill(entry, node, self._cast)
        return None if real is node else lambda: real

    def _fill_or_replace(
        self, node: Any, path: Path, leeway: Leeway, framework: Framework, entry: StoredEntry
    ) -> Finish:
        """An unsharded array whose memory is used if it suits the entry."""
        if not entry.is_tensor:
            self._doubt(path, node, leeway, "is a dense tensor on one side only")
            return self._take_into(node, entry)
        found = Differences()
        stored_dtype = framework.dtype(entry.dtype)
        cast = self._cast and not (framework.is_loose(node) and was_loose(entry))
        if not found.check(entry, node.shape, stored_dtype, node.dtype, cast, True):
            only_dtype = entry if entry.shape == node.shape else None
            self._doubt(path, node, leeway, found.mismatches[entry.key], only_dtype)
            is_same_kind = frameworks.for_new_array(entry) is framework
            return self._claims.take(entry, like=node if is_same_kind else None)
        if not self._claims.claim(entry):
            return None
        handover = self._inside[-1] if self._inside else None
        result: list[Callable[[], Any]] = []

        def decide() -> None:
            targets = self._incoming.targets(framework.targets)
            is_free = entry.key not in self._shared
            real = targets.fill_if_free(entry, node, cast, self._taken) if is_free else None
            if real is None:
                self._shared.add(entry.key)
            result.append(self._incoming.fetch(entry, node) if real is None else lambda: real)
            if handover and real is node:
                handover.watch(path, entry, node, framework)

        (self._later_loose if framework.is_loose(node) else self._later_fills).append(decide)
        return lambda: result[0]()

    def _miss_array(
        self, node: Any, key: str, path: Path, leeway: Leeway, framework: Framework
    ) -> Finish:
        """An array that was not saved, unless under the name of one that it is tied to."""
        handover = self._inside[-1] if self._inside else None
        result = [node]

        def decide() -> None:
            if (tied := self._incoming.targets(framework.targets).filled_as(node)) is not None:
                result[0] = tied
            elif leeway is Leeway.NONE:
                self._claims.miss(key)
            else:
                result[0] = ABSENT
                if handover:
                    handover.doubt(path, node, MISSING)

        self._later_misses.append(decide)
        return lambda: result[0]

    # Objects.

    def _visit_per_rank(self, node: PerRank, key: str, path: Path) -> Finish:
        entry, old = self._listing.entry(key, path), node.value
        if entry is None or not entry.per_rank:
            finish = self._visit(old, key, path, Leeway.NONE)  # It was saved without the wrapper.
        elif (framework := frameworks.of_array(old)) and framework.fits(old, entry):
            finish = self._visit_array(old, key, path, Leeway.NONE, framework)
        else:
            finish = self._take_into(old, entry)
        if finish is None:
            return None

        def set_value() -> PerRank:
            node.value = finish()
            return node

        return set_value

    def _visit_stateful(self, node: Any, key: str, path: Path) -> Finish:
        handover = None if path in self.done else self._handover(node, key, path)
        if handover is None:
            return None
        state, receiver = handover.template, handover.receiver
        is_saved = not path or self._listing.entry(key, path) or self._listing.has_keys_below(key)
        leeway = receiver.leeway if is_saved else lambda _: Leeway.NONE
        used_before = len(self._claims.used)
        self._inside.append(handover)
        # Often one rank saves for all, and the others put None or an empty dict in its place.
        if is_mapping(state) and state and (not path or self._listing.has_keys_below(key)):
            finish = self._visit_container(state, key, path, leeway)
        else:
            finish = self._visit(state, key, path, leeway(None))
        self._inside.pop()
        if len(self._claims.used) == used_before:
            self._later_misses.append(lambda: self._refuse(handover))
            return None

        def load_state_dict() -> Any:
            handover.give(finish() if finish else state)
            return node

        return load_state_dict

    def _handover(self, node: Any, key: str, path: Path) -> Handover | None:
        # A Stateful object's state may itself be a Stateful object, at the same path.
        slot = (*path, len(self._inside))
        if slot not in self._handovers:
            receiver = self._views.receiver(node, self._cast) if self._views else Receiver(node)
            site = Site(self._claims, _prefix(key, path), path)
            if not receiver.wants(site):
                return None
            self._handovers[slot] = Handover(receiver, site)
            top = self._inside[0].site.path if self._inside else path
            outermost = self.outermost.setdefault(top, Outermost(node, key, path, []))
            outermost.handovers.append(self._handovers[slot])
        self._handovers[slot].start_afresh()
        return self._handovers[slot]

    def _refuse(self, handover: Handover) -> None:
        """There is no point in a trial of an object that would be given nothing."""
        for key, problem in handover.problems().items():
            self._claims.miss(key, problem)
        handover.start_afresh()

    def _doubt(
        self, path: Path, node: Any, leeway: Leeway, problem: str, entry: StoredEntry | None = None
    ) -> None:
        if leeway is Leeway.TRIAL:
            self._inside[-1].doubt(path, node, problem, entry)

    def _may_change(self, leeway: Leeway) -> bool:
        """Whether a part that was not saved is taken out. `allow_missing` asks to keep it."""
        return leeway is Leeway.FREE or (leeway is Leeway.TRIAL and not self._claims.allow_missing)

    # Values.

    def _visit_value(self, node: Any, key: str, path: Path, entry: StoredEntry | None) -> Finish:
        """Plain data, which is replaced by whatever was saved in its place."""
        if stored := self._listing.own_branch(path) or entry:
            finish = self._claims.take(stored)
            return (lambda: self._refill(node, finish(), key)) if finish else None
        if key not in self._selection:
            return None
        if self._listing.has_keys_below(key):
            self._claims.miss(
                key, "was saved with another nesting, so the state must name its keys"
            )
        elif not _is_dropped_by_dcp(node):
            self._claims.miss(key)
        return None

    def _take_into(self, node: Any, entry: StoredEntry) -> Finish:
        finish = self._claims.take(entry)
        return (lambda: self._refill(node, adopt(node, finish()), entry.key)) if finish else None

    def _refill(self, old: Any, new: Any, key: str) -> Any:
        """Keeps the caller's own object where it can: it may have other names, or be a subclass."""
        if new is old or type(old) in (int, float, str) or id(old) in self._refilled:
            return new
        if any(isinstance(old, kind) and isinstance(new, kind) for kind in (list, set, dict)):
            old.clear()
            (old.extend if isinstance(old, list) else old.update)(new)
        elif (kept := configs.refill(old, new, self._claims.allow_missing)) is not None:
            self._claims.missing += [f"{key}.{name}" for name in kept]
        elif not numpy_values.refill(old, new):
            return new
        self._refilled.add(id(old))
        return old

    # Containers.

    def _stands_for(self, entry: StoredEntry, container: Any) -> bool:
        """Whether a whole container was saved as one entry, as DCP saves a tuple of tensors."""
        if entry.per_rank or is_plain_data(container, loose_arrays=True):
            return True
        return not entry.is_tensor and not is_plain_data(self._incoming.read_values([entry])[0])

    def _unlike(self, node: Any, key: str, stored: Stored | None) -> Stored | None:
        """What was saved in a container's place, if that is another kind of thing."""
        if isinstance(stored, Branch):
            is_other_kind = is_mapping(node) == (stored.kind in SEQUENCE_KINDS)
            # Dotted keys make no difference between the item 0 of a list and "0" of a dict.
            names = node if is_mapping(node) else stored
            is_numbered = any(isinstance(name, str) and name.isdecimal() for name in names)
            if not is_other_kind or is_numbered or holds_shards(node):
                return None
        elif self._listing.has_keys_below(key):
            return None
        return stored if key in self._selection else None

    def _visit_container(
        self, node: Any, key: str, path: Path, leeway_of: Callable[[Hashable], Leeway]
    ) -> Finish:
        prefix = _prefix(key, path)
        changes: _Changes = {}
        short_cuts, entry_at, used = (
            self._short_cuts,
            self._listing.unambiguous.get,
            self._claims.used,
        )
        for name, item in children(node):
            leeway, inner_key = leeway_of(name), prefix + str(name)
            # A state may have tens of thousands of arrays that are just as they were stored.
            if leeway is Leeway.NONE and (fill := short_cuts.get(type(item))):
                entry = entry_at(inner_key)
                if entry and inner_key not in used and fill(entry, item):
                    used.add(inner_key)
                    continue
            inner_path = (*path, name)
            if leeway is not Leeway.NONE and self._is_gone(item, inner_key, inner_path, leeway):
                finish = self._remove(item, inner_key, inner_path, leeway)
            else:
                finish = self._visit(item, inner_key, inner_path, leeway)
            if finish:
                changes[name] = finish
        leeway = leeway_of(None)
        if path or leeway is not Leeway.NONE:
            changes |= self._additions(node, path, leeway)
        if not changes:
            return None
        stored = self._listing.own_branch(path) if leeway is not Leeway.NONE else None
        if stored:
            return lambda: as_saved(updated(node, changes), stored)
        return lambda: updated(node, changes)

    def _is_gone(self, node: Any, key: str, path: Path, leeway: Leeway) -> bool:
        """Whether an item is to be taken out of its container, because it was not saved."""
        if type(path[-1]) is int and self._may_change(leeway) and key in self._selection:
            # Another rank's list may have been longer.
            siblings = self._listing.own_branch(path[:-1])
            if siblings and siblings.kind in SEQUENCE_KINDS and path[-1] >= siblings.length:
                return not _is_dropped_by_dcp(node)
        if self._listing.entry(key, path) or self._listing.has_keys_below(key):
            return False
        is_whole = not self._claims.allow_missing and key in self._selection
        return is_whole and not _is_dropped_by_dcp(node)

    def _remove(self, node: Any, key: str, path: Path, leeway: Leeway) -> Finish:
        # Only in a module's state do two names for one array mean that they are tied for good.
        is_of_module = leeway is Leeway.TRIAL and (
            "." in str(path[-1]) or not self._inside[-1].receiver.is_opaque
        )
        if is_of_module and (framework := frameworks.of_array(node)):
            return self._miss_array(node, key, path, leeway, framework)
        if is_stateful(node):
            return self._visit(node, key, path, leeway)
        self._doubt(path, node, leeway, MISSING)
        return lambda: ABSENT

    def _additions(self, node: Any, path: Path, leeway: Leeway) -> _Changes:
        names, are_extras = gained(node, path, leeway, self._claims)
        added = {name: f for name, item in names.items() if (f := self._claims.take(item))}
        for name in added if are_extras else ():
            self._inside[-1].note_extra((*path, name))
        return added


def _prefix(key: str, path: Path) -> str:
    return f"{key}." if path else ""


def _is_dropped_by_dcp(node: Any) -> bool:
    """Its planners store nothing for an empty dict, or for a list that holds only those."""
    if isinstance(node, list):
        return bool(node) and all(map(_is_dropped_by_dcp, node))
    return isinstance(node, Mapping) and not node
