"""The native interface."""

import builtins
import contextlib
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypedDict

from typing_extensions import Self, Unpack

from shardkeep import _core
from shardkeep._calls import background, follow, lineage, load, read, stream
from shardkeep._calls.connection import (
    DEFAULT_TIMEOUT,
    Connection,
    Target,
    checked_name,
    checked_timeout,
    shared_connection,
    split_url,
)
from shardkeep._calls.credentials import Credentials
from shardkeep._calls.incoming import Incoming
from shardkeep._calls.member import Caller
from shardkeep._calls.save import Labels, Save
from shardkeep._errors import InvalidArgumentError, NotFoundError
from shardkeep._formats import select_options
from shardkeep._operations import Operations
from shardkeep._results import CheckpointInfo, LoadReport, SaveReport
from shardkeep._state import frameworks
from shardkeep._state.keys import Selection
from shardkeep._state.statefuls import leaves_of

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup


class CallerArguments(TypedDict, total=False):
    """Who takes part in a save or load. By default, every rank of the default process group.

    Attributes:
        group: Another process group.
        alone: This rank makes the call by itself.
        rank, world_size, job_id: For jobs without a process group. `job_id` is any text that the
            ranks of this job share and no other job uses.
    """

    group: "ProcessGroup | None"
    alone: bool
    rank: int | None
    world_size: int | None
    job_id: str | None


def connect(
    server: Target = None, *, timeout: float = DEFAULT_TIMEOUT, **credentials: Unpack[Credentials]
) -> "Store":
    """Connects to a server, or raises UnavailableError.

    Args:
        server: "HOST:PORT" or "unix:PATH"; by default, $SHARDKEEP_SERVER. Given a directory, such
            as "./ckpts", it starts a private server there. The processes of this host share that
            server, and it exits when the last of them has closed its store or ended.
        timeout: The seconds that a call may go without progress, unless it is given its own.
    """
    connection = Connection(server, checked_timeout(timeout), **credentials)
    try:
        connection.client.ping(timeout)
    except BaseException:
        connection.close()
        raise
    return Store(connection, timeout)


def store_at(url: str | os.PathLike[str], timeout: float = DEFAULT_TIMEOUT) -> tuple["Store", str]:
    """The store and the name that a URL stands for. The store is shared: do not close it."""
    server, name = split_url(url)
    return Store(shared_connection(server, timeout), timeout), name.rstrip("/")


class Store(Operations):
    """The checkpoints of one server. Made by `connect`. Thread-safe; does not survive fork()."""

    def __init__(self, connection: Connection, timeout: float) -> None:
        self._connection = connection
        self._timeout = timeout
        self._queue = background.SaveQueue.of(connection.server)

    @property
    def address(self) -> str:
        """Where the server listens, in the form that `connect` and the command line take."""
        return self._connection.address

    def save(
        self,
        name: str,
        state: Any,
        *,
        overwrite: bool = False,
        step: int | None = None,
        labels: Labels | None = None,
        base: str | None = None,
        compress: bool = False,
        delta: bool = False,
        files: Mapping[str, bytes] | None = None,
        timeout: float | None = None,
        **caller: Unpack[CallerArguments],
    ) -> SaveReport:
        """Saves this rank's share of RUN/NAME, and returns once the whole checkpoint is durable.

        It commits after any pending `async_save`. If it fails on one rank, it fails on all.

        Args:
            state: Nested dicts, lists and tuples of tensors, modules, optimizers, other Stateful
                objects and values; or one Stateful object.
            overwrite: Replace a checkpoint of this name, atomically.
            step: By default, the digits that end the name.
            labels: Notes to show in listings.
            base: The checkpoint to reuse unchanged pieces from. By default, the run's latest.
            compress: Compress losslessly, for a slow link or a small disk. Loads need not be told.
            delta: Send only how each piece differs from the base's. For that, the store keeps a
                copy of this rank's shards until it is closed. The checkpoint is stored whole.
            files: Files to attach, by name. `read_files` gives them back.
            timeout: The seconds that the save may go without progress.
        """
        save = self._begin_save(name, _caller(caller), timeout)
        with save.preparing():
            save.set_options(
                overwrite=overwrite,
                step=step,
                base=base,
                labels=labels,
                compress=compress,
                delta=delta,
            )
            self.wait()
            _describe(save, state, files or {})
        return save.send()

    def async_save(
        self,
        name: str,
        state: Any,
        *,
        overwrite: bool = False,
        step: int | None = None,
        labels: Labels | None = None,
        base: str | None = None,
        compress: bool = False,
        delta: bool = False,
        files: Mapping[str, bytes] | None = None,
        timeout: float | None = None,
        **caller: Unpack[CallerArguments],
    ) -> Future[SaveReport]:
        """Like `save`, but returns as soon as the state has been copied.

        Saves commit in order, and the process waits for them at exit. With two pending, this call
        waits for the older one. A failure that nobody has taken from its future is raised by the
        next `save`, `async_save`, `wait` or `close`, or else makes the process exit with status 1.
        """
        save = self._begin_save(name, _caller(caller), timeout)
        with save.preparing():
            save.set_options(
                overwrite=overwrite,
                step=step,
                base=base,
                labels=labels,
                compress=compress,
                delta=delta,
            )
            self._queue.raise_unseen_failure()
            _describe(save, state, files or {})
            return self._queue.submit(name, save.outgoing, lambda: self._send_staged(save))

    def wait(self) -> None:
        """Waits for pending async saves, and raises a failure that nobody has looked at."""
        self._queue.wait()
        self._queue.raise_unseen_failure()

    def load(
        self,
        name: str,
        state: Any,
        *,
        keys: str | Iterable[str] | None = None,
        since: str | None = None,
        cast: bool = False,
        allow_missing: bool = False,
        allow_pickle: bool = False,
        timeout: float | None = None,
        **caller: Unpack[CallerArguments],
    ) -> LoadReport:
        """Loads RUN/NAME, RUN/TAG or RUN/latest into `state` in place, resharding as needed.

        It waits for no other rank, yet all the ranks of the call read the same checkpoint. Missing
        keys and wrong shapes or dtypes raise StateMismatchError and leave the state as it was,
        unless a Stateful object's own `load_state_dict` deals with them.
        After a failure in mid-transfer, the tensors' contents are undefined.

        Args:
            keys: Load only the keys that these globs name, and those below them.
            since: The checkpoint that the state holds now, so that only differences need to come.
                Whatever the state does not hold of it comes whole.
            cast: Convert dtypes that differ. A value that the new dtype cannot hold is an error.
            allow_missing: Leave alone what the checkpoint lacks, and list it in the report.
            allow_pickle: Load arbitrary pickled objects, which can run code.
        """
        started = time.monotonic()
        member = _caller(caller).begin("load", checked_name(name))
        selection = Selection(keys)
        with self._open(name, member, timeout, allow_pickle, since) as incoming:
            return load.load(
                state,
                incoming,
                selection,
                member=member,
                cast=cast,
                allow_missing=allow_missing,
                started=started,
            )

    def read(
        self,
        name: str,
        *,
        keys: str | Iterable[str] | None = None,
        allow_pickle: bool = False,
        timeout: float | None = None,
    ) -> dict[Any, Any]:
        """Returns a checkpoint's state, with whole CPU tensors in the nesting that was saved.

        No other rank takes part. A `PerRank` comes back as a dict from rank to value.
        """
        selection = Selection(keys)
        with self._open(name, None, timeout, allow_pickle=allow_pickle) as incoming:
            state = read.read(incoming, selection)
        if selection.is_everything:
            lineage.note_load(self._connection.server, incoming.info.name)
        return state

    def tensors(
        self,
        name: str,
        *,
        keys: str | Iterable[str] | None = None,
        strip_prefix: str = "",
        dtype: "torch.dtype | str | None" = None,
        timeout: float | None = None,
    ) -> Iterator[tuple[str, Any]]:
        """Yields each key with its whole CPU tensor, as an inference engine's `load_weights` takes.

        The next 64 MiB load while the caller deals with these. No other rank takes part.

        Args:
            keys: Only the stored keys that these globs name, and those below them.
            strip_prefix: Removed from the keys that start with it.
            dtype: For floating-point tensors, except quantized ones and their scales.
        """
        options = select_options(keys, strip_prefix, dtype)
        timeout = self._timeout_or_default(timeout)
        checkpoint = self._client.open(checked_name(name), _core.Member(), False, timeout)
        return stream.tensors(Incoming(checkpoint, timeout, allow_pickle=False), options)

    def follow(
        self,
        run: str,
        after: str | CheckpointInfo | None = None,
        *,
        after_version: int | None = None,
        newest: bool = False,
        wait: float | None = None,
    ) -> Iterator[CheckpointInfo]:
        """Yields the run's checkpoints in order, as they are committed, until the store is closed.

        Args:
            after: Begin after this checkpoint. By default, begin with the latest, if there is one.
            after_version: Begin after this `version`, even if its name has been overwritten since.
            newest: Skip each checkpoint that is no longer the latest when its turn comes.
            wait: End after so many seconds without a new checkpoint.
        """
        return follow.follow(
            self._connection, run, after, after_version, newest, wait, self._timeout
        )

    def read_files(self, name: str, *, timeout: float | None = None) -> dict[str, bytes]:
        """Returns a checkpoint's attached files, by name."""
        with self._open(name, None, timeout) as incoming:
            files = [entry for entry in incoming.entries if entry.is_file]
            return dict(zip((f.key for f in files), incoming.read_bytes(files), strict=True))

    def info(self, name: str) -> CheckpointInfo:
        """Describes RUN/NAME, RUN/TAG or RUN/latest, or raises NotFoundError."""
        return self._client.get(checked_name(name), self._timeout)

    def latest(self, run: str) -> CheckpointInfo | None:
        """The run's last committed checkpoint, or None if it has none."""
        try:
            return self.info(f"{checked_name(run)}/latest")
        except NotFoundError:
            if run.endswith("/latest"):  # None would make a job start again from nothing.
                raise InvalidArgumentError(f"{run!r} names a checkpoint; give its run") from None
            return None

    def list(self, run: str) -> builtins.list[CheckpointInfo]:
        """The run's checkpoints, oldest commit first."""
        return self._client.checkpoints(checked_name(run), self._timeout)

    def runs(self) -> builtins.list[str]:
        """The names of the runs that have a checkpoint."""
        return self._client.runs(self._timeout)

    def delete(self, name: str) -> None:
        """Deletes RUN/NAME. Call it from one rank. Loads in progress finish."""
        self._client.delete(checked_name(name), self._timeout)

    def close(self) -> None:
        """Waits for pending saves, then frees their staging memory and disconnects."""
        self._queue.wait()
        self._queue.release_memory()
        self._connection.close()
        self._queue.raise_unseen_failure()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<shardkeep.Store {self._connection.server}>"

    def _timeout_or_default(self, timeout: float | None) -> float:
        return self._timeout if timeout is None else checked_timeout(timeout)

    def _begin_save(self, name: str, caller: Caller, timeout: float | None) -> Save:
        member = caller.begin("save", checked_name(name))
        return Save(self._connection, name, member, self._timeout_or_default(timeout))

    def _send_staged(self, save: Save) -> SaveReport:
        """A method, so that a pending save keeps this store, and so its private server, alive."""
        return save.send(background.stop_if_exiting)

    @contextlib.contextmanager
    def _open(
        self,
        name: str,
        member: _core.Member | None,
        timeout: float | None,
        allow_pickle: bool = False,
        since: str | None = None,
    ) -> Iterator[Incoming]:
        """Opens a checkpoint for a rank or, with no member, alone and with every rank's entries."""
        timeout = self._timeout_or_default(timeout)
        all_ranks = member is None
        held = "" if since is None else checked_name(since)
        checkpoint = self._client.open(
            checked_name(name), member or _core.Member(), all_ranks, timeout, held
        )
        with contextlib.closing(checkpoint):
            incoming = Incoming(checkpoint, timeout, allow_pickle)
            yield incoming
        if member:
            lineage.note_load(self._connection.server, incoming.info.name)


def _caller(arguments: CallerArguments) -> Caller:
    if unknown := sorted(arguments.keys() - CallerArguments.__annotations__.keys()):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    return Caller(**arguments)


def _describe(save: Save, state: Any, files: Mapping[str, bytes]) -> None:
    save.outgoing.add_files(files)
    save.outgoing.add_leaves(leaves_of(state, save.world_size, reserved=files))
    for framework in frameworks.in_use() if save.rank == 0 else ():
        save.outgoing.add_files(
            {k: v for k, v in framework.records(state).items() if k not in files}
        )
    save.outgoing.follow_caller()
