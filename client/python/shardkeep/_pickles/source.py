"""One model on disk that is being described for a save."""

from collections.abc import Callable, Collection
from typing import TypeAlias

from shardkeep import _core
from shardkeep._calls.outgoing import Outgoing

# Takes the bytes done and the bytes in all.
Progress: TypeAlias = Callable[[int, int], None]


class Source:
    """What the importers fill in.

    Attributes:
        reserved: The names of attached files, which no key may have.
        on_checked: Takes a count of bytes whose checksum has been verified.
    """

    def __init__(
        self,
        model: _core.Model,
        outgoing: Outgoing,
        allow_pickle: bool,
        reserved: Collection[str],
        on_checked: Callable[[int], None],
    ) -> None:
        self.model = model
        self.outgoing = outgoing
        self.allow_pickle = allow_pickle
        self.reserved = reserved
        self.on_checked = on_checked
        self.notes: list[str] = []


class TwoPasses:
    """The progress of an import. Pickles are read twice: for their checksums, then to be saved."""

    def __init__(self, survey: _core.Survey, progress: Progress | None) -> None:
        self._progress = progress
        self._checked_bytes = 0
        self._pickled_bytes = 0
        self._all_bytes = sum(survey.attachments.values())
        for model in survey.models:
            size = sum(_core.InputFile(path).size for path in model.weight_files)
            self._all_bytes += size
            self._pickled_bytes += size if model.is_left_to_python else 0

    def on_checked(self, count: int) -> None:
        self._checked_bytes += count
        self.on_saved(0, 0)

    def on_saved(self, done_bytes: int, _total_bytes: int) -> None:
        if self._progress:
            work = max(self._pickled_bytes + self._all_bytes, 1)
            done = min(self._checked_bytes + done_bytes, work)
            self._progress(self._all_bytes * done // work, self._all_bytes)
