"""The C++ client. Calls release the GIL, honour Ctrl-C and raise subclasses of shardkeep.Error.

Memory is passed by address, with strides in elements; no strides means dense. Nothing here can
check an address or keep its memory alive: the caller does both.
"""

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from shardkeep import admin
from shardkeep._results import CheckpointInfo, SaveReport

_Dims: TypeAlias = Sequence[int]
# Copies a region of a shard, given by offsets and sizes, to or from dense memory at an address.
# Several of the client's threads call it at once. What it raises, the save or load raises.
_CopyRegion: TypeAlias = Callable[[list[int], list[int], int], None]

def dtype_number(name: str, /) -> int: ...
def dtype_name(number: int, /) -> str: ...
def dtype_bytes(number: int, /) -> int: ...
def fail_at_exit() -> None:
    """Makes the process exit with status 1 once the interpreter has shut down."""

class Member:
    job: str
    group: str
    rank: int
    world_size: int
    def number_call(self, kind: str, name: str, first: int, /) -> None:
        """Takes the number of this rank's next call of a kind on a name, counting from `first`."""

class SaveOptions:
    member: Member
    overwrite: bool
    compress: bool
    delta: bool
    parent: str
    step: int | None
    base: str
    labels: dict[str, str]

class SaveState:
    """One rank's entries. Shards are added to the last tensor."""

    def __len__(self) -> int: ...
    def reserve(self, more_entries: int, /) -> None: ...
    def add_value(self, key: str, nesting: bytes, data: bytes, per_rank: bool, /) -> None: ...
    def add_file(self, name: str, data: bytes, /) -> None: ...
    def add_tensor(
        self, key: str, nesting: bytes, dtype: int, shape: _Dims, per_rank: bool, /
    ) -> None: ...
    def add_whole(
        self, key: str, nesting: bytes, dtype: int, shape: _Dims, address: int, /
    ) -> None:
        """Adds a dense tensor with its one shard."""
    def add_tied(self, key: str, nesting: bytes, origin: int, /) -> None:
        """Adds a second name for the tensor at index `origin`."""
    def mark_numpy(self, may_differ: bool, /) -> None: ...
    def add_shard(self, offsets: _Dims, sizes: _Dims, address: int, strides: _Dims, /) -> None: ...
    def add_fetched_shard(self, offsets: _Dims, sizes: _Dims, fetch: _CopyRegion, /) -> int:
        """Returns how many fetched shards there were before."""
    def staging_bytes(self) -> int: ...
    def stage(self, address: int, threads: int, /) -> list[int]:
        """Copies the shards to a buffer of `staging_bytes()`, and saves from there from now on.

        The caller must copy the fetched ones. Returns their offsets in the buffer, in order.
        """

class StoredEntry:
    """An entry of an open checkpoint. A value or a file is a uint8 vector."""

    def __init__(
        self, like: StoredEntry, key: str, nesting: bytes, dtype: int, shape: _Dims, /
    ) -> None:
        """Describes a tensor that the ranks of `like` held, and that is stored under other keys."""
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
    def from_numpy(self) -> bool: ...
    @property
    def may_differ(self) -> bool: ...
    @property
    def owner(self) -> int | None: ...
    @property
    def holder(self) -> int | None: ...
    @property
    def replicas_differ(self) -> bool: ...
    def is_tensor_of(self, dtype: int, shape: _Dims, /) -> bool: ...

class KeyFilter:
    """The keys that globs pick. With no globs, every key."""

    def __init__(self, globs: list[str], /) -> None: ...
    def picks(self, key: str, /) -> bool: ...
    def unmatched(self, keys: list[str], /) -> list[str]: ...

class LoadTargets:
    """Boxes of stored entries, and where to put them."""

    def __len__(self) -> int: ...
    def add(
        self, entry: StoredEntry, offsets: _Dims, sizes: _Dims, address: int, strides: _Dims, /
    ) -> None: ...
    def add_whole(self, entry: StoredEntry, address: int, /) -> None: ...
    def add_delivered(
        self,
        entry: StoredEntry,
        offsets: _Dims,
        sizes: _Dims,
        deliver: _CopyRegion,
        fetch: _CopyRegion | None,
        /,
    ) -> None:
        """`fetch` gives what the target holds, in the stored dtype, for a delta to change."""
    def mark_blank(self, first: int, /) -> None:
        """The targets from this index on hold nothing yet, and so need no deltas."""

class Checkpoint:
    """One version of a checkpoint, which stays loadable until closed. For one thread at a time."""

    def info(self) -> CheckpointInfo: ...
    def entries(self) -> list[StoredEntry]: ...
    def has_key_ending(self, suffix: str, /) -> bool: ...
    def load(self, targets: LoadTargets, timeout: float, /) -> int:
        """Fills every target, and returns the bytes received."""
    def close(self) -> None: ...

class Follower:
    def next(self, wait: float, timeout: float, /) -> CheckpointInfo | None:
        """None after `wait` seconds with no commit, or once it has been stopped."""
    def stop(self) -> None:
        """For any thread."""

class Client:
    def __init__(
        self,
        address: str,
        token: str = "",
        tls: bool = False,
        ca_cert: str = "",
        client_cert: str = "",
        client_key: str = "",
    ) -> None: ...
    def ping(self, timeout: float, /) -> None: ...
    def supports(self, feature: str, timeout: float, /) -> bool: ...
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
    def open(
        self, name: str, member: Member, all_ranks: bool, timeout: float, since: str = ""
    ) -> Checkpoint: ...
    def follow(
        self, run: str, after: str, after_version: int | None, newest: bool, timeout: float
    ) -> Follower: ...
    def get(self, name: str, timeout: float, /) -> CheckpointInfo: ...
    def checkpoints(self, run: str, timeout: float, /) -> list[CheckpointInfo]: ...
    def runs(self, timeout: float, /) -> list[str]: ...
    def delete(self, name: str, timeout: float, /) -> None: ...

# Import and export. client/formats documents these.

_Path: TypeAlias = str | PathLike[str]
# Takes the bytes done and the bytes in all.
_Progress: TypeAlias = Callable[[int, int], None] | None

class Model:
    """One set of weights on disk."""

    @property
    def packing(self) -> str: ...
    @property
    def is_left_to_python(self) -> bool: ...
    @property
    def path(self) -> Path: ...
    @property
    def weight_files(self) -> list[Path]: ...
    @property
    def subfolder(self) -> str: ...
    def check_index(self, file_of: dict[str, Path], /) -> list[str]:
        """Returns the notes."""

class Survey:
    """All that an import of a path would store."""

    def __init__(self, path: _Path, as_files: bool, /) -> None: ...
    @property
    def format(self) -> str: ...
    @property
    def models(self) -> list[Model]: ...
    @property
    def attachments(self) -> dict[str, int]:
        """Their sizes, by name."""

class InputFile:
    """A file whose reads fail once it has changed."""

    def __init__(self, path: _Path, /) -> None: ...
    @property
    def path(self) -> Path: ...
    @property
    def size(self) -> int: ...
    def read(self, offset: int, max_bytes: int, /) -> bytes: ...

def validate_file_name(name: str, /) -> None: ...
def add_file_shard(
    state: SaveState, offsets: _Dims, sizes: _Dims, file: InputFile, at: int, strides: _Dims, /
) -> None: ...
def unmap(state: SaveState, file: InputFile, address: int, /) -> None:
    """Has the shards that lie in a mapping of `file` at `address` read from the file instead."""

def import_files(
    client: Client,
    survey: Survey,
    name: str,
    options: SaveOptions,
    add_prefix: str,
    unpickled: list[SaveState],
    timeout: float,
    progress: _Progress,
    /,
) -> tuple[CheckpointInfo, list[str]]:
    """Returns the checkpoint and the notes."""

class SelectOptions:
    def __init__(self, keys: list[str], strip_prefix: str, dtype: str | None) -> None: ...
    @property
    def strip_prefix(self) -> str: ...

class ExportOptions:
    def __init__(
        self,
        *,
        path: _Path,
        format: str | None,
        select: SelectOptions,
        max_shard_size: str | None,
        index: _Path | None,
        sharded: bool,
        model_only: bool,
        drop_tied: bool,
        force: bool,
    ) -> None: ...
    @property
    def format(self) -> str: ...
    @property
    def select(self) -> SelectOptions: ...

class Staging:
    """Files that appear under their final names only once published."""

    def __init__(self, path: _Path, names: list[str], options: ExportOptions, /) -> None: ...
    def path_of(self, name: str, /) -> Path: ...
    def publish(self) -> None: ...
    def close(self) -> None: ...

def select(
    entries: list[StoredEntry], options: SelectOptions, /
) -> tuple[list[tuple[str, str, int]], list[str]]:
    """Returns each selected entry's key, new key and new dtype; and the notes."""

def correct_config(
    config: bytes, entries: list[StoredEntry], options: ExportOptions, /
) -> tuple[bytes, list[str]]:
    """Returns a config.json that states a dtype which the export has, and the notes."""

def stream(
    checkpoint: Checkpoint,
    items: list[tuple[StoredEntry, int]],
    consume: Callable[[int, list[int], list[int], bytearray], None],
    timeout: float,
    progress: _Progress,
    /,
) -> list[str]:
    """Passes on each entry, converted to its dtype, in bounded boxes. Returns the notes."""

def export_files(
    client: Client,
    name: str,
    path: _Path,
    options: ExportOptions,
    timeout: float,
    progress: _Progress,
    /,
) -> tuple[str, list[str], int, dict[str, str], list[str]] | None:
    """Returns the checkpoint's name, the files, their size, what was left out, and the notes.

    None means that nothing was written, because the export needs new pickles.
    """

class PrivateServer:
    """A hold on the server of a directory, until it is released or dropped."""

    def __init__(self, directory: _Path, program: _Path, timeout: float, /) -> None: ...
    @property
    def address(self) -> str: ...
    def connect(self) -> Client:
        """A client whose calls start the server again if it has gone."""

    def check_in_place(self) -> None:
        """Raises FailedPreconditionError once the directory has been removed or replaced."""

    def release(self) -> None: ...

def address_warning(client: Client, name: str, timeout: float, /) -> str:
    """Empty, unless writing to `name` would begin a run that looks like a server's address."""

def rewind_warning(name: str, rewound_from: str, /) -> str: ...

# The operator's calls. `_operations` documents these.

def inspect(
    client: Client, name: str, keys: list[str], stats: bool, timeout: float, /
) -> list[admin.EntryInfo]: ...
def diff(
    client: Client, before: str, after: str, keys: list[str], values: bool, timeout: float, /
) -> tuple[list[admin.Difference], list[str]]:
    """Returns the differences and the notes."""

def verify(client: Client, scope: str, timeout: float, /) -> admin.VerifyReport: ...
def copy(
    client: Client, source: str, destination: str, overwrite: bool, timeout: float, /
) -> CheckpointInfo: ...
def set_pinned(client: Client, name: str, pinned: bool, timeout: float, /) -> CheckpointInfo: ...
def label(
    client: Client,
    name: str,
    set: dict[str, str],
    remove: list[str],
    version: int,
    timeout: float,
    /,
) -> CheckpointInfo: ...
def tag(client: Client, name: str, tag: str, timeout: float, /) -> CheckpointInfo: ...
def untag(client: Client, tag: str, timeout: float, /) -> CheckpointInfo: ...
def sync(
    client: Client,
    source: str,
    to: Client,
    destination: str,
    overwrite: bool,
    compress: bool,
    follow: bool,
    on_change: Callable[[str, CheckpointInfo], None],
    on_progress: Callable[[int], None],
    timeout: float,
    /,
) -> None:
    """`on_change` hears of each checkpoint, with the field of `SyncReport` that it belongs in."""

def set_retention(
    client: Client,
    run: str,
    keep_last: int,
    keep_every_steps: int,
    keep_best: int,
    best_label: str,
    best_is_highest: bool,
    within_seconds: float,
    keep_unscored: bool,
    dry_run: bool,
    timeout: float,
    /,
) -> admin.RetentionReport: ...
def get_retention(client: Client, run: str, timeout: float, /) -> admin.Retention: ...
def collect(client: Client, dry_run: bool, timeout: float, /) -> admin.GcReport: ...
def status(client: Client, timeout: float, /) -> admin.ServerStatus: ...
def abort(client: Client, operation_id: int, timeout: float, /) -> None: ...
