"""All that saves and loads ask of a framework, such as PyTorch or NumPy.

A state can hold a framework's objects only if the program has imported that framework. So its
support is loaded only then, and a program that does not use it never pays for the import.
"""

import functools
import importlib
import importlib.util
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

from shardkeep._core import LoadTargets, SaveState, StoredEntry, dtype_name
from shardkeep._errors import FailedPreconditionError

# For each framework's own module, the module that has our `FRAMEWORK` for it.
_SUPPORT = {"torch": "shardkeep._torch.framework", "numpy": "shardkeep._numpy.framework"}

# Gives the ascending addresses at which the arrays of other frameworks are being filled.
Taken = Callable[[], Sequence[int]]


class StagingBuffer(NamedTuple):
    """Memory for an async save's copy of its arrays. It lasts as long as `owner`."""

    owner: Any
    address: int
    size_bytes: int
    is_pinned: bool


class Sources(ABC):
    """Describes one framework's arrays to the state of one save, and keeps their memory alive."""

    def __init__(self, state: SaveState, server_has: Callable[[str], bool]) -> None:
        self._state = state
        self._server_has = server_has

    @abstractmethod
    def add_if_ordinary(self, key: str, nesting: bytes, array: Any) -> bool:
        """The short cut for a whole, contiguous array. The caller keeps that array alive."""

    @abstractmethod
    def add(self, key: str, nesting: bytes, array: Any, per_rank: bool) -> None:
        """Adds the boxes that this rank holds of a dense array."""

    def follow_caller(self) -> None:
        """Has the copies from accelerators start after the work that the caller has queued."""

    def pinned(self, buffer: StagingBuffer) -> StagingBuffer:
        """The staging buffer, made fit for copies from the accelerators of this save."""
        return buffer

    def copy_threads(self) -> int:
        """How many threads the program lets a copy use."""
        return 1

    def stage(self, buffer: StagingBuffer, offsets: list[int]) -> None:
        """Copies the shards that were added without an address.

        `offsets` has the place of each such shard of the save, by the number that
        `SaveState.add_fetched_shard` gave it.
        """


@dataclass
class Differences:
    """How the caller's state differs from the checkpoint."""

    mismatches: dict[str, str] = field(default_factory=dict)
    cast_keys: list[str] = field(default_factory=list)

    def check(
        self,
        entry: StoredEntry,
        shape: Sequence[int],
        stored_dtype: object,
        dtype: object,
        cast: bool,
        can_convert: bool,
    ) -> bool:
        """Whether a stored tensor goes into an array of this shape and dtype. Notes why not."""
        if not entry.is_tensor:
            problem = "is a dense tensor on one side only"
        elif entry.shape != tuple(shape):
            problem = f"has shape {list(entry.shape)}, not {list(shape)}"
        elif str(stored_dtype) == str(dtype):
            return True
        elif cast and can_convert:
            self.cast_keys.append(entry.key)
            return True
        else:
            hint = " (cast=True converts it)" if can_convert else ""
            problem = f"is {stored_dtype}, not {dtype}{hint}"
        self.mismatches[entry.key] = problem
        return False


class Targets(ABC):
    """Says where one transfer puts the elements of one framework's arrays."""

    def __init__(self, wanted: LoadTargets, differences: Differences) -> None:
        self._wanted = wanted
        self._differences = differences

    def fill_if_ordinary(self, entry: StoredEntry, array: Any) -> bool:
        """The short cut for a whole, untied array that is just as it was stored."""
        return False

    @abstractmethod
    def fill(self, entry: StoredEntry, array: Any, cast: bool) -> Any:
        """Asks for the boxes that an array holds. Returns it, or what must take its place."""

    @abstractmethod
    def fill_if_free(self, entry: StoredEntry, array: Any, cast: bool, taken: Taken) -> Any:
        """Like `fill`, for an unsharded array. None if its memory cannot be used for this entry."""

    @abstractmethod
    def new_array(self, entry: StoredEntry, like: Any = None) -> Callable[[], Any]:
        """Asks for a whole stored tensor, in a new array on the device of `like` or on the host.

        The result gives the array after the transfer.
        """

    def filled_as(self, array: Any) -> Any:
        """What `fill` returned for another name of the same array, or None if there was none."""
        return None

    def addresses(self) -> Iterable[int]:
        """Where the arrays that are being filled start, if another framework's can share them."""
        return ()

    def begin(self) -> None:
        """Called just before the first byte is written."""

    def wait(self) -> None:
        """Returns once nothing is being written, whether the transfer succeeded or not."""

    def finish(self) -> None:
        """Called after the last byte has arrived."""


class Views(ABC):
    """One framework's Stateful objects in one state."""

    @abstractmethod
    def state_to_save(self, node: Any, world_size: int) -> Any:
        """What to store for a Stateful object: by default, its `state_dict()`."""

    @abstractmethod
    def receiver(self, node: Any, cast: bool) -> Any:
        """The `Receiver` through which a Stateful object is loaded."""


class Snapshot(ABC):
    """A copy, in the host's memory, of the elements that this rank holds of an array."""

    @abstractmethod
    def restore(self) -> None:
        """Puts them back in that array."""

    @abstractmethod
    def was_written(self, now: Any, earlier: Any) -> bool:
        """Whether an object has changed the array since, given what its state has there `now`.

        `earlier` is what its state had there before the snapshot, which shows if it gives copies.
        """

    def was_touched(self) -> bool:
        """Whether the array has been written to since, if only with what it held."""
        return False


class Ranks(NamedTuple):
    """This process's place in a group of ranks.

    Attributes:
        group_id: Tells apart the groups of one job.
        attempt_id: Gives text that all the ranks of this start of the job agree on.
    """

    rank: int
    world_size: int
    group_id: str
    attempt_id: Callable[[], str]


class Framework(ABC):
    """A kind of array, with the Stateful objects and the groups of ranks that come with it."""

    # The exact types of its usual arrays. A state may have tens of thousands of these.
    plain_arrays: tuple[type, ...]
    sources: type[Sources]
    targets: type[Targets]

    dtype_class: type

    @abstractmethod
    def dtype(self, number: int) -> Any:
        """The framework's dtype for a stored one, or None if it has none."""

    @abstractmethod
    def convert(self, key: str, array: Any, dtype: int) -> Any:
        """An array on the host in another stored dtype, or an error if that cannot hold it."""

    @abstractmethod
    def is_array(self, node: object) -> bool: ...

    @abstractmethod
    def is_dense(self, array: Any) -> bool:
        """Whether an array is stored as a tensor, and not as a value."""

    def is_loose(self, array: Any) -> bool:
        """Whether a load treats an array as a value, which takes whatever was saved."""
        return False

    @abstractmethod
    def is_sharded(self, array: Any) -> bool: ...

    @abstractmethod
    def fits(self, array: Any, entry: StoredEntry) -> bool:
        """Whether an array is unsharded, and has a stored tensor's shape and dtype."""

    @abstractmethod
    def snapshot(self, array: Any) -> Snapshot: ...

    @abstractmethod
    def looks_cleared(self, array: Any) -> bool:
        """Whether an unsharded array is zero, or has several elements that are all the same."""

    @abstractmethod
    def adopt(self, old: Any, new: Any) -> Any:
        """Returns `new`, but living in the array `old` if it fits there."""

    @abstractmethod
    def as_shard(self, array: Any) -> Any:
        """A view of an array for a `Shard` to keep, or None if it cannot be one."""

    def new_container(self, cls: type, shape: Sequence[int], dtype: Any) -> Any:
        """A blank instance of `Shard` or of one of its relatives."""
        return object.__new__(cls)

    def views(self, state: Any) -> Views | None:
        return None

    def records(self, state: Any) -> dict[str, bytes]:
        """Files of Shardkeep's own that say more about a state. Only one rank is asked."""
        return {}

    def ranks(self, group: Any) -> Ranks | None:
        """None if the program has set up no ranks. `group` is None for all of them."""
        return None


def in_use() -> list[Framework]:
    return [_support_for(name) for name in _SUPPORT if sys.modules.get(name)]


def of_plain_arrays() -> dict[type, Framework]:
    return {cls: framework for framework in in_use() for cls in framework.plain_arrays}


def of_array(node: object) -> Framework | None:
    """None if `node` is not an array."""
    for framework in in_use():
        if framework.is_array(node):
            return framework
    return None


def of_dtype(dtype: object) -> Framework:
    return next(it for it in in_use() if isinstance(dtype, it.dtype_class))


def for_new_array(entry: StoredEntry) -> Framework:
    """The framework in which a stored tensor comes back when the caller has no array for it."""
    return _support_for("numpy") if entry.from_numpy else _preferred()


def dtype_of(number: int) -> Any:
    """A stored dtype for the caller to look at. The extension calls this."""
    dtype = _preferred().dtype(number)
    return dtype_name(number) if dtype is None else dtype


@functools.cache
def _preferred() -> Framework:
    return _support_for("torch" if has_torch() else "numpy")


def has_torch() -> bool:
    return bool(sys.modules.get("torch") or importlib.util.find_spec("torch"))


def import_torch(what: str) -> ModuleType:
    """PyTorch, or an error that says what needs it."""
    if not has_torch():
        raise FailedPreconditionError(f"{what} needs PyTorch, which is not installed")
    return importlib.import_module("torch")


@functools.cache
def _support_for(name: str) -> Framework:
    framework: Framework = importlib.import_module(_SUPPORT[name]).FRAMEWORK
    return framework
