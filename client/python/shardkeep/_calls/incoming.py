"""Collects what one rank wants of an open checkpoint, then transfers it."""

import copy
import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from shardkeep import _core
from shardkeep._core import StoredEntry
from shardkeep._errors import StateMismatchError, first_few
from shardkeep._state import frameworks, metadata, packed
from shardkeep._state.frameworks import Differences, Targets
from shardkeep._state.listing import Listing
from shardkeep._state.values import decode, is_empty_dict

_Targets = TypeVar("_Targets", bound=Targets)


class Incoming:
    """One load. No destination is touched until `transfer`, which first reports every mismatch."""

    def __init__(self, checkpoint: _core.Checkpoint, timeout: float, allow_pickle: bool) -> None:
        self.info = checkpoint.info()
        self.entries = checkpoint.entries()
        self.differences = Differences()
        self.received_bytes = 0
        self.decode: Callable[[str, bytes], Any] = functools.partial(
            decode, allow_pickle=allow_pickle
        )
        self._checkpoint = checkpoint
        self._timeout = timeout
        self._wanted = _core.LoadTargets()
        self._wanted_values: list[tuple[StoredEntry, list[Any]]] = []
        self._targets: dict[type[Targets], Targets] = {}
        self._new_arrays: dict[tuple[str, int | None], Callable[[], Any]] = {}
        self.has_metadata = checkpoint.has_key_ending(metadata.SUFFIX)
        if checkpoint.has_key_ending(packed.MARKER) and frameworks.has_torch():
            self.entries = packed.gather(self.entries, self.read_now)

    def close(self) -> None:
        self._checkpoint.close()

    def mismatch(self, key: str, problem: str) -> None:
        self.differences.mismatches[key] = problem

    def targets(self, cls: type[_Targets]) -> _Targets:
        """One framework's part of the next transfer."""
        if cls not in self._targets:
            self._targets[cls] = cls(self._wanted, self.differences)
        return self._targets[cls]  # type: ignore[return-value]

    def addresses(self) -> list[int]:
        return sorted(address for it in self._targets.values() for address in it.addresses())

    def fetch(self, entry: StoredEntry, like: Any = None) -> Callable[[], Any]:
        """Asks for a whole entry as a new object, which the result gives after the transfer.

        A tensor comes in the framework, and on the device, of the array `like`.
        """
        if not entry.is_tensor:
            slot: list[Any] = []
            self._wanted_values.append((entry, slot))
            return slot.pop
        origin = (entry.tied_to or entry.key, entry.owner)
        if origin not in self._new_arrays:
            framework = frameworks.of_array(like) or frameworks.for_new_array(entry)
            first = len(self._wanted)
            self._new_arrays[origin] = self.targets(framework.targets).new_array(entry, like)
            self._wanted.mark_blank(first)
        return self._new_arrays[origin]

    def read_now(self, entries: list[StoredEntry]) -> list[Any]:
        """Reads whole entries as new objects, apart from what is waiting for the transfer."""
        aside = copy.copy(self)
        aside.differences, aside.received_bytes = Differences(), 0
        aside.start_afresh()
        results = [aside.fetch(entry) for entry in entries]
        aside.transfer()
        self.received_bytes += aside.received_bytes
        return [result() for result in results]

    def start_afresh(self) -> None:
        """Forgets what has been asked for."""
        self._wanted, self._wanted_values = _core.LoadTargets(), []
        self._targets, self._new_arrays = {}, {}

    def read_bytes(self, entries: list[StoredEntry]) -> list[bytes]:
        """Reads values or files at once, undecoded."""
        wanted = _core.LoadTargets()
        buffers = [bytearray(entry.shape[0]) for entry in entries]
        for entry, buffer in zip(entries, buffers, strict=True):
            if buffer:
                wanted.add_whole(entry, ctypes.addressof(ctypes.c_char.from_buffer(buffer)))
        self._load(wanted)
        return [bytes(buffer) for buffer in buffers]

    def read_values(self, entries: list[StoredEntry]) -> list[Any]:
        return [
            self.decode(entry.key, data)
            for entry, data in zip(entries, self.read_bytes(entries), strict=True)
        ]

    def transfer(self) -> None:
        """Fetches what was asked for since the last transfer."""
        self.raise_mismatches()
        # Values first, so that one that is refused leaves the tensors as they were.
        values = self.read_values([entry for entry, _ in self._wanted_values])
        for (_, slot), value in zip(self._wanted_values, values, strict=True):
            slot.append(value)
        for targets in self._targets.values():
            targets.begin()
        try:
            self._load(self._wanted)
        finally:
            for targets in self._targets.values():
                targets.wait()
        for targets in self._targets.values():
            targets.finish()
        self.raise_mismatches()
        self.start_afresh()

    def _load(self, wanted: _core.LoadTargets) -> None:
        if len(wanted):
            self.received_bytes += self._checkpoint.load(wanted, self._timeout)

    def raise_mismatches(self) -> None:
        if self.differences.mismatches:
            raise self.mismatch_error(self.differences.mismatches)

    def mismatch_error(self, mismatches: dict[str, str], more: str = "") -> StateMismatchError:
        problems = [f"{key!r} {problem}" for key, problem in mismatches.items()]
        return StateMismatchError(
            f"{self.info.name} does not fit the state: {first_few(problems, '; ')}{more}",
            reason="state_mismatch",
            keys=mismatches,
        )


def without_placeholders(incoming: Incoming) -> list[StoredEntry]:
    """The entries, less each empty dict in which another rank saved something."""
    of_some_ranks = Listing(entry for entry in incoming.entries if entry.holder is not None)
    values = [
        entry
        for key, entry in of_some_ranks.entries.items()
        if not entry.is_tensor and not entry.per_rank and of_some_ranks.has_keys_below(key)
    ]
    contents = zip(values, incoming.read_bytes(values), strict=True)
    empty = {entry.key for entry, data in contents if is_empty_dict(data)}
    return [it for it in incoming.entries if it.key not in empty] if empty else incoming.entries
