"""What a Store's methods for operators return."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class EntryType:
    """Only a tensor has a dtype and a shape.

    Where there is no PyTorch, the dtype is NumPy's, or only a name if NumPy has no such dtype.
    """

    kind: Literal["tensor", "value", "file"]
    dtype: "torch.dtype | None"
    shape: tuple[int, ...] | None
    bytes: int


@dataclass(frozen=True)
class StoredShard:
    """One box of an entry, and the rank that wrote it."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    rank: int


@dataclass(frozen=True)
class TensorStats:
    """`min`, `max` and `mean` are of the finite numbers, and None if there are none."""

    min: float | None
    max: float | None
    mean: float | None
    nans: int
    infinities: int


@dataclass(frozen=True)
class EntryInfo:
    """One key of a checkpoint.

    Attributes:
        rank: For a `PerRank`, whose copy this is.
        replicas_differ: Ranks held different data under this key. This is the lowest rank's.
    """

    key: str
    type: EntryType
    tied_to: str | None
    rank: int | None
    replicas_differ: bool
    shards: list[StoredShard]
    stats: TensorStats | None


@dataclass(frozen=True)
class Difference:
    """How one key differs between two checkpoints. For a `PerRank`, `rank` says whose copy."""

    key: str
    rank: int | None
    change: Literal["added", "removed", "reshaped", "retyped", "changed"]
    before: EntryType | None
    after: EntryType | None
    max_difference: float | None


@dataclass(frozen=True)
class Damage:
    """A checkpoint that cannot be loaded whole, with the first 100 of its damaged keys."""

    name: str
    keys: list[str]
    key_count: int
    problem: str


@dataclass(frozen=True)
class VerifyReport:
    """`damage` includes checkpoints outside the scope that share a damaged piece."""

    checkpoints: int
    verified_bytes: int
    damage: list[Damage]


@dataclass(frozen=True)
class Retention:
    """A run's rules, as `Store.set_retention` describes them. One that is 0 is off."""

    keep_last: int
    keep_every_steps: int
    keep_best: int
    best_label: str
    best_is_highest: bool
    keep_within: timedelta
    keep_unscored: bool = False


@dataclass(frozen=True)
class RetentionReport:
    """What new rules deleted, or would. `deleted_names` has the first 1,000."""

    deleted_names: list[str]
    deleted: int
    deleted_bytes: int
    kept: int


@dataclass(frozen=True)
class SyncReport:
    """The destination's checkpoints that a sync changed, by name.

    Attributes:
        updated: Those that were there, and took the source's labels, tags or place in the order.
        passed_over: The source's names of those that were not sent, because they are old enough
            for the destination's retention to have deleted them.
    """

    copied: list[str]
    updated: list[str]
    passed_over: list[str]


@dataclass(frozen=True)
class GcReport:
    """What a collection did, or would. `moved_bytes` are live ones that compaction rewrote."""

    freed_bytes: int
    deleted_packs: int
    moved_bytes: int


@dataclass(frozen=True)
class RankProgress:
    """One rank that has joined a save or load."""

    rank: int
    done_bytes: int
    total_bytes: int
    connected: bool


@dataclass(frozen=True)
class Operation:
    """An open save or load.

    Attributes:
        phase: "joining", "planning", "writing" or "committing" for a save; "loading" for a load.
        idle: The time since any rank made progress.
        waiting_for: The ranks that a save is waiting for.
    """

    id: int
    name: str
    job: str
    phase: str
    world_size: int
    age: timedelta
    idle: timedelta
    ranks: list[RankProgress]
    waiting_for: list[int]


@dataclass(frozen=True)
class ServerStatus:
    """Sizes and counts are 0 unless the caller may read every project.

    Attributes:
        read_only_reason: Why the server has stopped writing. Empty if it has not.
        reused_bytes: The part of `logical_bytes` that reuse or compression did not have to store.
        pack_bytes: The disk in use, with what has not been collected yet.
        data_servers: HOST:PORT of each data server that has registered.
    """

    version: str
    start_time: datetime
    read_only_reason: str
    capacity_bytes: int
    free_bytes: int
    checkpoints: int
    logical_bytes: int
    reused_bytes: int
    pack_bytes: int
    damaged_pieces: int
    operations: list[Operation]
    data_servers: list[str]
    open_descriptors: int = 0
    descriptor_limit: int = 0
    refused_connections: int = 0
