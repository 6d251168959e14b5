"""The exceptions and the warning that Shardkeep raises."""

import sys
import warnings
from collections.abc import Iterable
from types import FrameType


class Error(Exception):
    """The base of every Shardkeep failure. Branch on the class and the fields, not the message.

    Attributes:
        reason: A finer cause than the class, such as "ranks_missing", or "" if there is none.
        keys: The keys at fault. The server cuts a long list to its first few.
        ranks: The ranks at fault, likewise.
    """

    def __init__(
        self, message: str, *, reason: str = "", keys: Iterable[str] = (), ranks: Iterable[int] = ()
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.keys = list(keys)
        self.ranks = list(ranks)


class InvalidArgumentError(Error, ValueError):
    """An argument or the state is malformed or past a limit, or the ranks disagree on it."""


class NotFoundError(Error):
    """There is no such checkpoint or attached file."""


class AlreadyExistsError(Error):
    """The name is taken, and `overwrite` was not set."""


class FailedPreconditionError(Error):
    """The store refuses in its present state: the checkpoint is pinned, for example."""


class StateMismatchError(FailedPreconditionError):
    """A load asked for keys, shapes or dtypes that the checkpoint does not hold."""


class UnsafeValueError(Error):
    """Loading a value could run code, and `allow_pickle` was not set."""


class DeadlineExceededError(Error):
    """The timeout passed with no progress: ranks never joined, died or stalled."""


class AbortedError(Error):
    """Another rank failed, the job restarted, or an overwrite lost a race."""


class UnavailableError(Error):
    """The server cannot be reached."""


class DataLossError(Error):
    """Stored bytes are gone or damaged."""


class PermissionDeniedError(Error):
    """The credentials are missing, wrong or not enough."""


class ResourceExhaustedError(Error):
    """The server is out of space or of another resource."""


class CheckpointWarning(UserWarning):
    """The call succeeded, but did something that its caller may not expect."""


_BY_CODE: dict[str, type[Error]] = {
    "ABORTED": AbortedError,
    "ALREADY_EXISTS": AlreadyExistsError,
    "CANCELLED": AbortedError,
    "DATA_LOSS": DataLossError,
    "DEADLINE_EXCEEDED": DeadlineExceededError,
    "FAILED_PRECONDITION": FailedPreconditionError,
    "INVALID_ARGUMENT": InvalidArgumentError,
    "NOT_FOUND": NotFoundError,
    "PERMISSION_DENIED": PermissionDeniedError,
    "RESOURCE_EXHAUSTED": ResourceExhaustedError,
    "UNAUTHENTICATED": PermissionDeniedError,
    "UNAVAILABLE": UnavailableError,
}


def from_status(code: str, message: str, reason: str, keys: list[str], ranks: list[int]) -> Error:
    """The exception for a status of the C++ client. The extension calls this."""
    cls = StateMismatchError if reason == "state_mismatch" else _BY_CODE.get(code, Error)
    return cls(message, reason=reason, keys=keys, ranks=ranks)


def invalid(key: str, problem: str) -> InvalidArgumentError:
    """The error for one entry of the caller's state."""
    return InvalidArgumentError(f"{key!r} {problem}", keys=[key])


def cannot_cast(key: str, source: object, target: object, element: object) -> StateMismatchError:
    return StateMismatchError(
        f"{key!r} cannot be cast from {source} to {target}: it holds {element}",
        reason="state_mismatch",
        keys=[key],
    )


def _is_ours(frame: FrameType) -> bool:
    names = frame.f_globals
    return names.get("__name__", "").partition(".")[0] in (__package__, "contextlib")


def warn(message: str) -> None:
    """Issues a CheckpointWarning that points at the nearest caller outside this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and _is_ours(frame):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, CheckpointWarning, stacklevel=level)


def first_few(items: list[str], separator: str = ", ", limit: int = 10) -> str:
    """Joins items for a message, counting those past the limit."""
    more = [f"and {len(items) - limit} more"] if len(items) > limit else []
    return separator.join(items[:limit] + more)
