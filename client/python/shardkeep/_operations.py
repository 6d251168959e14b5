"""The methods of a Store that do what the `shardkeep` command does."""

import contextlib
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Literal

from typing_extensions import Unpack

from shardkeep import _core, _formats, admin
from shardkeep._calls.connection import Connection, checked_name
from shardkeep._calls.save import (
    Labels,
    checked_labels,
    fill_options,
    warn_of_rewind,
    warning_of_address,
)
from shardkeep._errors import InvalidArgumentError, warn
from shardkeep._formats import (
    ExportArguments,
    ExportReport,
    Format,
    ImportReport,
    StrPath,
    glob_list,
)
from shardkeep._results import CheckpointInfo


class _ClosedError(Exception):
    """Ends a sync that follows its run."""


class Operations:
    """None of these involves other ranks, so call each from one."""

    _connection: Connection
    _timeout: float

    @property
    def _client(self) -> _core.Client:
        return self._connection.client

    def inspect(
        self, name: str, *, keys: str | Iterable[str] | None = None, stats: bool = False
    ) -> list[admin.EntryInfo]:
        """The entries of RUN/NAME or RUN/latest. With `stats`, the server reads the tensors."""
        globs = glob_list(keys)
        return _core.inspect(self._client, checked_name(name), globs, stats, self._timeout)

    def diff(
        self,
        before: str,
        after: str,
        *,
        keys: str | Iterable[str] | None = None,
        values: bool = False,
    ) -> list[admin.Difference]:
        """Compares two checkpoints, however each was sharded. `values` adds `max_difference`."""
        names = checked_name(before), checked_name(after)
        differences, notes = _core.diff(
            self._client, *names, glob_list(keys), values, self._timeout
        )
        for note in notes:
            warn(note)
        return differences

    def verify(self, scope: str | None = None) -> admin.VerifyReport:
        """Reads every byte of a checkpoint, a run or the store. Finding damage is not an error."""
        return _core.verify(
            self._client, "" if scope is None else checked_name(scope), self._timeout
        )

    def copy(self, source: str, destination: str, *, overwrite: bool = False) -> CheckpointInfo:
        """Copies a checkpoint, instantly within a project. The copy becomes its run's latest."""
        names = checked_name(source), checked_name(destination)
        with warning_of_address(self._client, destination, self._timeout):
            copy = _core.copy(self._client, *names, overwrite, self._timeout)
        warn_of_rewind(copy)
        return copy

    def sync(
        self,
        source: str,
        to: "Operations",
        destination: str | None = None,
        *,
        overwrite: bool = False,
        compress: bool = False,
        follow: bool = False,
    ) -> admin.SyncReport:
        """Gives the store `to` what it lacks of a run or a checkpoint, with order, labels and tags.

        Args:
            destination: The run to copy into. By default, the same name as here.
            overwrite: Replace a checkpoint that has the same name and other contents.
            compress: Send and store the copies compressed.
            follow: Go on copying the run as it changes, until either store is closed.
        """
        if not isinstance(to, Operations):
            raise InvalidArgumentError(f"{to!r} is not a store; give what `connect` returns")
        report = admin.SyncReport([], [], [])

        def note(change: str, info: CheckpointInfo) -> None:
            getattr(report, change).append(info.name)
            if change == "copied":
                warn_of_rewind(info)

        def end_if_closed(_done_bytes: int) -> None:
            if follow and (self._connection.is_closed or to._connection.is_closed):
                raise _ClosedError

        there = checked_name(source if destination is None else destination)
        ends = self._client, checked_name(source), to._client, there
        flags = bool(overwrite), bool(compress), bool(follow)
        with contextlib.suppress(_ClosedError):
            _core.sync(*ends, *flags, note, end_if_closed, self._timeout)
        return report

    def label(
        self, name: str | CheckpointInfo, labels: Mapping[str, str | int | float | None]
    ) -> CheckpointInfo:
        """Sets labels, and removes those that are None. The run's order stays as it is.

        Given a CheckpointInfo, it raises AbortedError if the name has been overwritten since.
        """
        name, version = (name.name, name.version) if isinstance(name, CheckpointInfo) else (name, 0)
        is_mapping = isinstance(labels, Mapping)
        removed = {key: "" for key in labels if labels[key] is None} if is_mapping else {}
        checked = checked_labels({**labels, **removed} if is_mapping else labels)
        kept = {key: value for key, value in checked.items() if key not in removed}
        return _core.label(
            self._client, checked_name(name), kept, list(removed), version, self._timeout
        )

    def tag(self, name: str, tag: str) -> CheckpointInfo:
        """Makes RUN/TAG mean this checkpoint, in one step. A tagged checkpoint is kept."""
        return _core.tag(self._client, checked_name(name), checked_name(tag), self._timeout)

    def untag(self, tag: str) -> CheckpointInfo:
        """Removes RUN/TAG, and describes the checkpoint that had it."""
        return _core.untag(self._client, checked_name(tag), self._timeout)

    def pin(self, name: str) -> CheckpointInfo:
        """Protects a checkpoint from deletion, overwriting and retention."""
        return _core.set_pinned(self._client, checked_name(name), True, self._timeout)

    def unpin(self, name: str) -> CheckpointInfo:
        """Ends the protection of `pin`."""
        return _core.set_pinned(self._client, checked_name(name), False, self._timeout)

    def set_retention(
        self,
        run: str,
        *,
        keep_last: int = 0,
        keep_every_steps: int = 0,
        keep_best: int = 0,
        best_label: str = "",
        best_is_highest: bool = False,
        keep_within: timedelta = timedelta(),
        keep_unscored: bool = False,
        dry_run: bool = False,
    ) -> admin.RetentionReport:
        """Replaces a run's rules, which the server applies now and after each commit.

        It keeps what any rule keeps, pinned and tagged checkpoints, and the latest. With no rule,
        it keeps all.

        Args:
            keep_last: The last so many, in commit order.
            keep_every_steps: Those whose step is a multiple of this.
            keep_best: So many with the lowest, or highest, number in the label `best_label`.
            keep_within: Those younger than this.
            keep_unscored: With `keep_best`, those that do not have `best_label` yet.
        """
        rules = keep_last, keep_every_steps, keep_best, best_label, best_is_highest
        seconds = keep_within.total_seconds()
        return _core.set_retention(
            self._client, checked_name(run), *rules, seconds, keep_unscored, dry_run, self._timeout
        )

    def retention(self, run: str) -> admin.Retention:
        """A run's rules."""
        return _core.get_retention(self._client, checked_name(run), self._timeout)

    def gc(self, *, dry_run: bool = False) -> admin.GcReport:
        """Reclaims space now. A server that has just started first waits for interrupted jobs."""
        return _core.collect(self._client, dry_run, self._timeout)

    def status(self) -> admin.ServerStatus:
        """The server's space, and its open saves and loads."""
        return _core.status(self._client, self._timeout)

    def abort(self, operation_id: int) -> None:
        """Ends a save or load that `status` lists. Each of its ranks raises AbortedError."""
        _core.abort(self._client, operation_id, self._timeout)

    def import_(
        self,
        path: StrPath,
        name: str,
        *,
        format: Literal["files"] | None = None,
        add_prefix: str = "",
        overwrite: bool = False,
        step: int | None = None,
        labels: Labels | None = None,
        allow_pickle: bool = False,
    ) -> ImportReport:
        """Makes RUN/NAME from safetensors, Hugging Face, torch.save, DCP or .npz files.

        A folder's other files are attached, so that an export gives the folder back.

        Args:
            format: "files" stores every file as it is, and reads no weights.
            add_prefix: Goes before every key. "model." gives what saving {"model": state} would.
            allow_pickle: Unpickle anything, which runs any code in the files.
        """
        options = _core.SaveOptions()
        fill_options(options, overwrite=overwrite, step=step, base=None, labels=labels)
        found = _formats.survey(path, format)
        with warning_of_address(self._client, checked_name(name), self._timeout):
            report = _formats.import_(
                self._client, found, name, options, add_prefix, allow_pickle, self._timeout
            )
        _formats.warn_about(report)
        warn_of_rewind(report.checkpoint)
        return report

    def export(
        self,
        name: str,
        path: StrPath,
        format: Format | None = None,
        *,
        allow_pickle: bool = False,
        **arguments: Unpack[ExportArguments],
    ) -> ExportReport:
        """Writes RUN/NAME or RUN/latest to `path`, which appears only once it is complete.

        `format` is needed unless the path's extension implies it.
        """
        options = _formats.export_options(path, format, **arguments)
        report = _formats.export(
            self._client, checked_name(name), path, options, allow_pickle, self._timeout
        )
        _formats.warn_about(report)
        return report
