"""One rank's part in one save, whichever interface asked for it."""

import contextlib
import numbers
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shardkeep import _core
from shardkeep._calls import lineage
from shardkeep._calls.connection import Connection, checked_name
from shardkeep._calls.outgoing import Outgoing
from shardkeep._errors import Error, InvalidArgumentError, first_few, warn
from shardkeep._results import CheckpointInfo, SaveReport
from shardkeep._state.keys import as_utf8, is_member_list, is_valid_key

Labels = Mapping[str, str | int | float]


class Save:
    def __init__(
        self, connection: Connection, name: str, member: _core.Member, timeout: float
    ) -> None:
        self._client = connection.client
        self.outgoing = Outgoing(self._client, timeout)
        self.rank, self.world_size = member.rank, member.world_size
        self._name = name
        self._timeout = timeout
        self._options = _core.SaveOptions()
        self._options.member = member
        self._options.parent = lineage.parent_for(connection.server, name)

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Passes a failure on to the other ranks, which would otherwise wait for their timeout."""
        try:
            yield
        except BaseException as error:
            if self.world_size > 1:
                why = as_utf8(f"{type(error).__name__}: {error}")
                with contextlib.suppress(Error):
                    self._client.abandon_save(self._name, why, self._options, self._timeout)
            raise

    def set_options(
        self,
        *,
        overwrite: bool,
        step: int | None,
        base: str | None,
        labels: Labels | None,
        compress: bool,
        delta: bool,
    ) -> None:
        self._options.delta = bool(delta)
        self._options.compress = bool(compress)
        fill_options(self._options, overwrite=overwrite, step=step, base=base, labels=labels)

    def send(self, on_progress: Callable[[int], None] | None = None) -> SaveReport:
        with warning_of_address(self._client, self._name, self._timeout):
            report = self._client.save(
                self._name, self.outgoing.state, self._options, self._timeout, on_progress
            )
        warn_of_rewind(report.checkpoint)
        if differing := [repr(key) for key in report.differing_keys if not is_member_list(key)]:
            warn(
                f"ranks hold different values for {first_few(differing)}. Each rank's was kept, "
                "but another world size will load the lowest rank's; "
                "shardkeep.PerRank declares such state"
            )
        return report


@contextlib.contextmanager
def warning_of_address(client: _core.Client, name: str, timeout: float) -> Iterator[None]:
    """Warns after a write that began a run with a name such as HOST:PORT/llama."""
    warning = _core.address_warning(client, name, timeout)
    yield
    if warning:
        warn(warning)


def warn_of_rewind(committed: CheckpointInfo) -> None:
    if committed.rewound_from:
        warn(_core.rewind_warning(committed.name, committed.rewound_from))


def fill_options(
    options: _core.SaveOptions,
    *,
    overwrite: bool,
    step: int | None,
    base: str | None,
    labels: Labels | None,
) -> None:
    options.overwrite = bool(overwrite)
    options.base = "" if base is None else checked_name(base)
    try:
        options.step = None if step is None else operator.index(step)
    except TypeError:
        raise InvalidArgumentError(f"step must be a 64-bit integer, not {step!r}") from None
    options.labels = checked_labels(labels or {})


def checked_labels(labels: object) -> dict[str, str]:
    if not isinstance(labels, Mapping):
        raise InvalidArgumentError("labels must map text to text or a number")
    labels = {name: _plain(value) for name, value in labels.items()}
    for name, value in labels.items():
        typed = isinstance(name, str) and isinstance(value, str | numbers.Real)
        if not typed or not is_valid_key(f"{name}={value}"):
            raise InvalidArgumentError(f"label {name!r} must map text to text or a number")
    return {name: str(value) for name, value in labels.items()}


def _plain(value: Any) -> Any:
    """A loss or a score is usually a tensor of one number."""
    is_scalar_array = getattr(value, "ndim", None) == 0 and not isinstance(value, numbers.Real)
    return value.item() if is_scalar_array else value
