"""The C++ client. Calls release the GIL, honour Ctrl-C and raise subclasses of shardkeep.Error.

Memory is passed by address, with strides in elements; no strides means dense. Nothing here can
check an address or keep its memory alive: the caller does both.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from shardkeep._results import CheckpointInfo, SaveReport

_Dims: TypeAlias = Sequence[int]
# Copies a region of a shard, given by offsets and sizes, to or from dense memory at an address.
# Several of the client's threads call it at once. What it raises, the save or load raises.
_CopyRegion: TypeAlias = Callable[[list[int], list[int], int], None]

def dtype_number(name: str, /) -> int: ...
def dtype_name(number: int, /) -> str: ...
def fail_at_exit() -> None:
    """Makes the process exit with status 1 once the interpreter has shut down."""

class Member:
    job: str
    group: str
    rank: int
    world_size: int
    call: int | None
    incarnation: int | None

class SaveOptions:
    member: Member
    overwrite: bool
    step: int | None
    base: str
    labels: dict[str, str]

class SaveState:
    """One rank's entries. Shards are added to the last tensor."""

    def __len__(self) -> int: ...
    def add_value(self, key: str, nesting: bytes, data: bytes, per_rank: bool, /) -> None: ...
    def add_file(self, name: str, data: bytes, /) -> None: ...
    def add_tensor(
        self, key: str, nesting: bytes, dtype: int, shape: _Dims, per_rank: bool, /
    ) -> None: ...
    def add_tied(self, key: str, nesting: bytes, origin: int, /) -> None:
        """Adds a second name for the tensor at index `origin`."""
    def add_shard(self, offsets: _Dims, sizes: _Dims, address: int, strides: _Dims, /) -> None: ...
    def add_fetched_shard(self, offsets: _Dims, sizes: _Dims, fetch: _CopyRegion, /) -> None: ...
    def staging_bytes(self) -> int: ...
    def stage(self, address: int, threads: int, /) -> list[int]:
        """Copies the shards to a buffer of `staging_bytes()`, and saves from there from now on.

        The caller must copy the fetched ones. Returns their offsets in the buffer, in order.
        """

class StoredEntry:
    """An entry of an open checkpoint. A value or a file is a uint8 vector."""

    @property
    def key(self) -> str: ...
    @property
    def is_tensor(self) -> bool: ...
    @property
    def is_file(self) -> bool: ...
    @property
    def dtype(self) -> int: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def nesting(self) -> bytes: ...
    @property
    def tied_to(self) -> str: ...
    @property
    def per_rank(self) -> bool: ...
    @property
    def owner(self) -> int | None: ...
    @property
    def replicas_differ(self) -> bool: ...

class LoadTargets:
    """Boxes of stored entries, and where to put them."""

    def __len__(self) -> int: ...
    def add(
        self, entry: StoredEntry, offsets: _Dims, sizes: _Dims, address: int, strides: _Dims, /
    ) -> None: ...
    def add_delivered(
        self, entry: StoredEntry, offsets: _Dims, sizes: _Dims, deliver: _CopyRegion, /
    ) -> None: ...

class Checkpoint:
    """One version of a checkpoint, which stays loadable until closed. For one thread at a time."""

    def info(self) -> CheckpointInfo: ...
    def entries(self) -> list[StoredEntry]: ...
    def load(self, targets: LoadTargets, timeout: float, /) -> int:
        """Fills every target, and returns the bytes received."""
    def close(self) -> None: ...

class Client:
    def __init__(self, address: str, /) -> None: ...
    def ping(self, timeout: float, /) -> None: ...
    def save(
        self,
        name: str,
        state: SaveState,
        options: SaveOptions,
        timeout: float,
        on_progress: Callable[[int], None] | None,
    ) -> SaveReport:
        """`on_progress` gets the bytes done about every 50 ms. Raising from it ends the save."""
    def abandon_save(
        self, name: str, why: str, options: SaveOptions, timeout: float, /
    ) -> None: ...
    def open(self, name: str, member: Member, all_ranks: bool, timeout: float, /) -> Checkpoint: ...
    def get(self, name: str, timeout: float, /) -> CheckpointInfo: ...
    def checkpoints(self, run: str, timeout: float, /) -> list[CheckpointInfo]: ...
    def runs(self, timeout: float, /) -> list[str]: ...
    def delete(self, name: str, timeout: float, /) -> None: ...
