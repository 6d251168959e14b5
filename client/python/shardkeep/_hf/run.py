"""The `checkpoint-N` of one run: saves them in the background, and rotates them."""

import concurrent.futures
import contextlib
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from shardkeep._calls.connection import is_url, split_url
from shardkeep._calls.save import Labels
from shardkeep._errors import Error, NotFoundError, warn
from shardkeep._results import CheckpointInfo, SaveReport
from shardkeep._store import store_at


class Run:
    """Checkpoints of other names, such as a copy called "best", are the user's.

    Those of steps that the job has not reached are never deleted. They are all that is left of an
    earlier job if this one forgot to resume, and a save may be about to reuse their names.
    """

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.store, self.name = store_at(self.url)
        self._rotator = ThreadPoolExecutor(1, "shardkeep-rotate")
        self._rotations: list[Future[None]] = []

    def url_of(self, step: int) -> str:
        return f"{self.url}/checkpoint-{step}"

    def checkpoints(self) -> list[CheckpointInfo]:
        """Oldest commit first."""
        pattern = re.escape(self.name) + r"/checkpoint-\d+"
        return [it for it in self.store.list(self.name) if re.fullmatch(pattern, it.name)]

    def save(
        self,
        step: int,
        state: dict[str, Any],
        files: Mapping[str, bytes],
        labels: Labels,
        *,
        limit: int,
        best_url: str | None,
    ) -> None:
        """Returns once the state is copied. After the commit, keeps `limit` checkpoints, or all."""
        name = f"{self.name}/checkpoint-{step}"
        save = self.store.async_save(name, state, overwrite=True, labels=labels, files=files)
        self._rotations = [it for it in self._rotations if not it.done()]
        self._rotations.append(self._rotator.submit(self._rotate, step, save, limit, best_url))

    def wait(self) -> None:
        """Waits for saves and their rotations, and raises a save's failure."""
        concurrent.futures.wait(self._rotations)
        self.store._queue.release_memory()
        self.store.wait()

    def keep_only(self, url: str, step: int) -> None:
        """Up to `step`. Deletes nothing unless `url` is one of this run's checkpoints."""
        with self._only_warning():
            checkpoints = [it for it in self.checkpoints() if _step_of(it) <= step]
            if any(_is_at(it, url) for it in checkpoints):
                self._delete([it for it in checkpoints if not _is_at(it, url)])

    def _rotate(self, step: int, save: Future[SaveReport], limit: int, best: str | None) -> None:
        # The save's own `exception` would mark a failure as seen, and then nothing would raise it.
        has_failed = Future.exception(save)
        if limit > 0 and not has_failed:
            with self._only_warning():
                older = [it for it in self.checkpoints() if _step_of(it) < step]
                others = [it for it in older if not _is_at(it, best)]
                room = max(0, limit - 1 - (len(older) - len(others)))
                self._delete(others[:-room] if room else others)

    def _delete(self, checkpoints: list[CheckpointInfo]) -> None:
        for it in checkpoints:
            with contextlib.suppress(NotFoundError):
                if not it.pinned and not it.tags:
                    self.store.delete(it.name)

    @contextlib.contextmanager
    def _only_warning(self) -> Iterator[None]:
        """A checkpoint too many is no reason to end the training."""
        try:
            yield
        except Error as error:
            warn(f"older checkpoints of {self.name} were not deleted: {error}")


def _step_of(checkpoint: CheckpointInfo) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def _is_at(checkpoint: CheckpointInfo, url: str | None) -> bool:
    """By name alone, since one server may have several addresses."""
    return url is not None and is_url(url) and split_url(url)[1] == checkpoint.name
