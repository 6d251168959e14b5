"""Works out who makes a call, so that the right ranks meet at the server. Uses no collective."""

import hashlib
import os
import secrets
import threading
import weakref
from collections import Counter
from dataclasses import dataclass

import torch.distributed as dist

from shardkeep import _core
from shardkeep._errors import InvalidArgumentError
from shardkeep._state.flatten import is_valid_key

_MAX_RANKS = 1 << 20


@dataclass(frozen=True)
class Caller:
    """The arguments by which a caller says who it is. By default, a rank of the default group."""

    group: dist.ProcessGroup | None = None
    alone: bool = False
    rank: int | None = None
    world_size: int | None = None
    job_id: str | None = None

    def begin(self, kind: str, name: str) -> _core.Member:
        """Numbers this rank's next call of a kind on a name.

        Do this in the calling thread, and before anything else can fail: a rank that skipped a
        number would pair its next call with the other ranks' previous one.
        """
        member = self._identify()
        if member.world_size > 1:
            # Under a fixed id, the ranks of a process group need not leave it to the server to
            # guess which loads are of one attempt. They count from a number that is its own.
            is_fixed = kind == "load" and self.job_id and self.rank is None
            first = int(_process.job_id()[:15], 16) if is_fixed else 0
            call = kind, name, member.job, member.group, member.rank, first
            member.call = first + _process.count(call)
            member.incarnation = _process.incarnation
        return member

    def _identify(self) -> _core.Member:
        member = _core.Member()
        if self.job_id and not (isinstance(self.job_id, str) and is_valid_key(self.job_id)):
            raise InvalidArgumentError(f"job_id must be text, not {self.job_id!r}")
        explicit = self.rank is not None or self.world_size is not None
        if sum([self.alone, explicit, self.group is not None]) > 1:
            raise InvalidArgumentError("give only one of alone, group, and rank with world_size")
        if explicit:
            if not isinstance(self.rank, int) or not isinstance(self.world_size, int):
                raise InvalidArgumentError("give both rank and world_size, as integers, or neither")
            if not 0 <= self.rank < self.world_size <= _MAX_RANKS:
                raise InvalidArgumentError(
                    f"rank {self.rank} of {self.world_size} is not within "
                    f"0 <= rank < world_size <= {_MAX_RANKS}"
                )
            if self.world_size > 1 and not self.job_id:
                raise InvalidArgumentError("rank and world_size need a job_id that all ranks share")
            member.rank, member.world_size = self.rank, self.world_size
            member.job = self.job_id or ""
        elif not self.alone and dist.is_initialized():
            member.rank = dist.get_rank(self.group)
            member.world_size = dist.get_world_size(self.group)
            if member.rank < 0:
                raise InvalidArgumentError(f"rank {dist.get_rank()} is not in the given group")
            member.job = self.job_id or _process.job_id()
            member.group = _group_id(self.group)
        return member


class _Process:
    """What all the calls of this process share."""

    def __init__(self) -> None:
        self.incarnation = secrets.randbits(63) + 1
        self._lock = threading.Lock()
        self._calls: Counter[tuple[object, ...]] = Counter()
        self._job_ids: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()

    def count(self, call: tuple[object, ...]) -> int:
        with self._lock:
            self._calls[call] += 1
            return self._calls[call] - 1

    def job_id(self) -> str:
        """The first id that any rank proposes in the default group's key-value store."""
        world = dist.group.WORLD
        if world not in self._job_ids:
            store = dist.distributed_c10d._get_default_store()
            key = f"shardkeep/job/{_attempt()}"
            self._job_ids[world] = store.compare_set(key, "", secrets.token_hex(16)).decode()
        return self._job_ids[world]


def _attempt() -> str:
    """Tells restarts apart, since torchrun's store can outlive them.

    Each of torchrun's agents keeps its own count, so only ranks under one agent are sure to agree.
    Elsewhere the server tells attempts apart by incarnation.
    """
    one_agent = os.environ.get("GROUP_WORLD_SIZE") == "1"
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "") if one_agent else ""


def _group_id(group: dist.ProcessGroup | None) -> str:
    if group is None or group is dist.group.WORLD:
        return ""
    # Disjoint groups can share a name, and two groups can have the same ranks.
    identity = repr((group.group_name, dist.get_process_group_ranks(group)))
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def _start_afresh() -> None:
    global _process
    _process = _Process()


_process = _Process()
os.register_at_fork(after_in_child=_start_afresh)
