"""Finds a server from what the user typed, and holds the client for it."""

import contextlib
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import unquote

from typing_extensions import Unpack

from shardkeep import _core
from shardkeep._calls.credentials import Credentials, client_for
from shardkeep._calls.private_server import join
from shardkeep._errors import FailedPreconditionError, InvalidArgumentError
from shardkeep._state.keys import is_valid_key

DEFAULT_TIMEOUT = 300.0

# HOST:PORT, unix:PATH, a directory, or None for $SHARDKEEP_SERVER.
Target = str | os.PathLike[str] | None

# Frameworks pass names through pathlib, which leaves one slash after the scheme.
_URL = re.compile(r"shardkeep://?(?P<server>[^/]*)(?:/(?P<name>.*))?", re.DOTALL)


def is_url(text: object) -> bool:
    return isinstance(text, str | os.PathLike) and _URL.fullmatch(os.fspath(text)) is not None


def split_url(url: str | os.PathLike[str]) -> tuple[str | None, str]:
    """The server and the name in shardkeep://SERVER/NAME. Only the server is percent-encoded."""
    match = _URL.fullmatch(os.fspath(url))
    if not match:
        raise InvalidArgumentError(f"{url!r} is not of the form shardkeep://HOST:PORT/RUN/NAME")
    return unquote(match["server"]) or None, match["name"] or ""


def checked_name(name: object) -> str:
    """Makes sure that a name can be handed to the client, which checks the rest."""
    if not isinstance(name, str) or not is_valid_key(name):
        given = repr(name) if isinstance(name, str) else f"a {type(name).__name__}"
        raise InvalidArgumentError(f"{given} is not a name: give text, such as 'llama/step-900'")
    if name.startswith("shardkeep://"):
        raise InvalidArgumentError(f"{name!r} is a URL; connect to its server, and give RUN/NAME")
    return name


def checked_timeout(seconds: object) -> float:
    if not isinstance(seconds, int | float) or not seconds > 0:
        raise InvalidArgumentError(f"timeout must be a positive number of seconds, not {seconds!r}")
    return seconds


class Connection:
    """A client, and for a directory a hold on its server. That lasts as long as this object."""

    def __init__(self, target: Target, timeout: float, **credentials: Unpack[Credentials]) -> None:
        location = _locate(target)
        self.server = str(location)
        # The child has none of gRPC's threads, and would wait for one to look the host up.
        is_tcp = isinstance(location, str) and not location.startswith("unix:")
        others = (ref() for ref in _open_connections.valuerefs())  # Other threads may add to it.
        if is_tcp and any(it and it._pid != os.getpid() for it in others):
            raise FailedPreconditionError(
                "this process was forked from one with an open store, and so cannot connect; "
                "start it with 'spawn' or 'forkserver'"
            )
        self._private = join(location, timeout) if isinstance(location, Path) else None
        self.address = self._private.address if self._private else self.server
        self._client: _core.Client | None = (
            self._private.connect() if self._private else client_for(self.address, **credentials)
        )
        self._pid: int = os.getpid()
        self._on_close: set[Callable[[], None]] = set()
        _open_connections[id(self)] = self

    @property
    def is_closed(self) -> bool:
        return self._client is None

    @contextlib.contextmanager
    def until_closed(self, stop: Callable[[], None]) -> Iterator[None]:
        """Has `close` call `stop`, to end a wait that would otherwise go on for ever."""
        self._on_close.add(stop)
        try:
            yield
        finally:
            self._on_close.discard(stop)

    @property
    def client(self) -> _core.Client:
        if self._client is None:
            raise FailedPreconditionError(f"the connection to {self.server} is closed")
        if self._pid != os.getpid():
            raise FailedPreconditionError(
                "a connection does not survive fork(); start the process with 'spawn'"
            )
        if self._private:
            self._private.check_in_place()
        return self._client

    def has_lost_directory(self) -> bool:
        try:
            if self._private:
                self._private.check_in_place()
        except FailedPreconditionError:
            return True
        return False

    def close(self) -> None:
        self._client = None
        for stop in list(self._on_close):
            stop()
        _open_connections.pop(id(self), None)
        if self._private:
            self._private.release()


def shared_connection(target: Target, timeout: float) -> Connection:
    """The process's own lasting connection, for plug-ins that are made anew for each call.

    A client that lasts keeps its plan known to the server, and waits out a restart of the server.
    """
    location = _locate(target)
    with _shared.lock:
        if (
            location not in _shared.connections
            or _shared.connections[location].has_lost_directory()
        ):
            _shared.connections[location] = Connection(location, timeout)
        return _shared.connections[location]


class _Shared:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.connections: dict[str | Path, Connection] = {}


_shared = _Shared()
_open_connections: weakref.WeakValueDictionary[int, Connection] = weakref.WeakValueDictionary()


def _locate(target: Target) -> str | Path:
    """An address, or the absolute path of a directory."""
    if target is None:
        target = os.environ.get("SHARDKEEP_SERVER")
        if not target:
            raise InvalidArgumentError("name a server or a directory, or set SHARDKEEP_SERVER")
    if not isinstance(target, str | os.PathLike):
        raise InvalidArgumentError(f"{target!r} is neither HOST:PORT nor a directory")
    if is_url(target):
        server, name = split_url(target)
        if name:
            raise InvalidArgumentError(f"{target!r} names a checkpoint; connect to its server")
        return _locate(server)
    if isinstance(target, str):
        if target.startswith("unix:") or re.fullmatch(r"[^/]+:\d+", target):
            return target
        # A host without its port must not quietly become a local directory.
        if "://" in target:
            raise InvalidArgumentError(
                f"{target!r} is not a Shardkeep server; a bucket is served by shardkeep-server"
            )
        if not ("/" in target or target.startswith((".", "~"))):
            raise InvalidArgumentError(
                f"{target!r} is neither HOST:PORT nor a path with a slash, such as './ckpts'"
            )
    return Path(target).expanduser().resolve()
