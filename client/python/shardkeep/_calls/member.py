"""Works out who makes a call, so that the right ranks meet at the server. Uses no collective."""

from dataclasses import dataclass
from typing import Any

from shardkeep import _core
from shardkeep._errors import InvalidArgumentError
from shardkeep._state import frameworks
from shardkeep._state.frameworks import Ranks
from shardkeep._state.keys import is_valid_key

_MAX_RANKS = 1 << 20


@dataclass(frozen=True)
class Caller:
    """The arguments by which a caller says who it is. By default, a rank of the default group."""

    group: Any = None
    alone: bool = False
    rank: int | None = None
    world_size: int | None = None
    job_id: str | None = None

    def begin(self, kind: str, name: str) -> _core.Member:
        """Numbers this rank's next call of a kind on a name.

        Do this in the calling thread, and before anything else can fail: a rank that skipped a
        number would pair its next call with the other ranks' previous one.
        """
        self._check()
        ranks = self._ranks()
        member = self._identify(ranks)
        if member.world_size > 1:
            # Under a fixed id, the ranks of a process group need not leave it to the server to
            # guess which loads are of one attempt. They count from a number that is its own.
            is_fixed = kind == "load" and self.job_id
            first = int(ranks.attempt_id()[:15], 16) if ranks and is_fixed else 0
            member.number_call(kind, name, first)
        return member

    @property
    def _is_explicit(self) -> bool:
        return self.rank is not None or self.world_size is not None

    def _check(self) -> None:
        if self.job_id and not (isinstance(self.job_id, str) and is_valid_key(self.job_id)):
            raise InvalidArgumentError(f"job_id must be text, not {self.job_id!r}")
        if sum([self.alone, self._is_explicit, self.group is not None]) > 1:
            raise InvalidArgumentError("give only one of alone, group, and rank with world_size")

    def _ranks(self) -> Ranks | None:
        if self.alone or self._is_explicit:
            return None
        found = (framework.ranks(self.group) for framework in frameworks.in_use())
        return next(filter(None, found), None)

    def _identify(self, ranks: Ranks | None) -> _core.Member:
        member = _core.Member()
        if self._is_explicit:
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
        elif ranks:
            member.rank, member.world_size = ranks.rank, ranks.world_size
            member.job = self.job_id or ranks.attempt_id()
            member.group = ranks.group_id
        return member
