"""Iterates over a run's commits."""

import math
from collections.abc import Iterator

from shardkeep._calls.connection import Connection, checked_name
from shardkeep._errors import InvalidArgumentError
from shardkeep._results import CheckpointInfo


def follow(
    connection: Connection,
    run: str,
    after: str | CheckpointInfo | None,
    version: int | None,
    newest: bool,
    wait: float | None,
    timeout: float,
) -> Iterator[CheckpointInfo]:
    """Takes its place in the run now, so that what is committed before the first `next` is seen."""
    if wait is not None and not (isinstance(wait, int | float) and wait >= 0):
        raise InvalidArgumentError(f"wait must be a number of seconds or None, not {wait!r}")
    if version is not None and (after or not isinstance(version, int) or version < 0):
        raise InvalidArgumentError("after_version is a checkpoint's version, in place of after")
    if isinstance(after, CheckpointInfo):
        if after.name.rpartition("/")[0] != run:
            raise InvalidArgumentError(f"{after.name} is not a checkpoint of {run}")
        version, after = after.version, None
    name = "" if after is None else checked_name(after)
    follower = connection.client.follow(checked_name(run), name, version, bool(newest), timeout)

    def next_commit() -> CheckpointInfo | None:
        with connection.until_closed(follower.stop):
            if connection.is_closed:
                return None
            _ = connection.client  # Raises after a fork.
            return follower.next(math.inf if wait is None else wait, timeout)

    return iter(next_commit, None)  # Unlike a generator, it carries on after an error or Ctrl-C.
