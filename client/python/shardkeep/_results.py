"""What calls return."""

from dataclasses import dataclass, field
from datetime import datetime


@dataclass(frozen=True)
class CheckpointInfo:
    """One committed version of a checkpoint.

    Attributes:
        name: RUN/NAME, never "latest".
        version: Grows with commit order. An overwrite makes a new version.
        world_size: How many ranks saved it.
        entries: How many tensors, values and files it holds.
        logical_bytes: The size of the state, with replicas and tied tensors counted once.
        stored_bytes: What it added to the store: the pieces that it did not reuse.
        tags: Its other names, as the TAG of RUN/TAG.
        parent: The checkpoint that the saving process had loaded, if any. It may be gone.
        rewound_from: The run's latest until this commit, if that had a higher step.
    """

    name: str
    version: int
    step: int | None
    labels: dict[str, str]
    commit_time: datetime
    world_size: int
    entries: int
    logical_bytes: int
    stored_bytes: int
    pinned: bool
    tags: list[str] = field(default_factory=list)
    parent: str | None = None
    rewound_from: str | None = None


@dataclass(frozen=True)
class SaveReport:
    """What one rank's save did.

    Attributes:
        sent_bytes: What this rank sent over the network.
        reused_bytes: What it did not send, because the server had it unchanged.
        plan_cached: Whether the server knew this rank's layout from an earlier save.
        differing_keys: Up to 100 small replicated entries on which the ranks differed, so that each
            rank's copy was kept.
    """

    checkpoint: CheckpointInfo
    sent_bytes: int
    reused_bytes: int
    plan_cached: bool
    differing_keys: list[str]


@dataclass(frozen=True)
class LoadReport:
    """What one rank's load did.

    Attributes:
        missing: Keys of the state that were left as they were. Without `allow_missing`, only
            plain values that a Stateful object did without.
        unused: Keys of the checkpoint that this rank's state has no place for.
        cast: Keys whose dtype was converted.
        per_rank_fallbacks: Keys on which the saving ranks differed, and which got the lowest rank's
            copy because the world size has changed.
        bytes: What this rank received over the network.
        left_on_meta: Modules' buffers and parameters that are still on the meta device.
    """

    checkpoint: CheckpointInfo
    missing: list[str]
    unused: list[str]
    cast: list[str]
    per_rank_fallbacks: list[str]
    bytes: int
    seconds: float
    left_on_meta: list[str] = field(default_factory=list)
