"""A checkpoint on disk that is being described for a save."""

from collections.abc import Callable
from typing import TypeAlias

from shardkeep import _core
from shardkeep._calls.outgoing import Outgoing

# Takes the bytes done and the bytes in all.
Progress: TypeAlias = Callable[[int, int], None]


class Source:
    """What the importers fill in."""

    def __init__(
        self, located: _core.Located, outgoing: Outgoing, allow_pickle: bool, progress: Progress
    ) -> None:
        self.located = located
        self.allow_pickle = allow_pickle
        self.survey = _core.FolderSurvey(located)
        self.attachments = self.survey.attachments
        self.outgoing = outgoing
        self.notes: list[str] = []
        self._progress = progress
        self._checked_bytes = 0
        self._file_bytes = sum(_core.InputFile(path).size for path in self.survey.weight_files)

    def on_checked(self, count: int) -> None:
        """The files are read twice: to verify their checksums, then to save them."""
        self._checked_bytes += count
        self.on_saved(0)

    def on_saved(self, done_bytes: int) -> None:
        self._progress((self._checked_bytes + done_bytes) // 2, self._file_bytes)
