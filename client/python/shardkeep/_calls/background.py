"""Runs saves in the background, in order, from a bounded pool of staging buffers."""

import atexit
import concurrent.futures
import contextlib
import ctypes
import logging
import mmap
import multiprocessing
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from shardkeep import _core
from shardkeep._calls.outgoing import Outgoing
from shardkeep._errors import AbortedError
from shardkeep._results import SaveReport
from shardkeep._state.frameworks import StagingBuffer

# One save can be on the wire while the next is staged. A third waits for the first.
MAX_STAGED_SAVES = 2

_MADV_WIPEONFORK = 18  # From Linux's mman-common.h. Python has no name for it.

_WORKER, _WATCHER = "shardkeep-save", "shardkeep-exit"

_log = logging.getLogger("shardkeep")


class SaveFuture(concurrent.futures.Future[SaveReport]):
    """A future that knows whether anybody has looked at its failure."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.set_running_or_notify_cancel()  # The other ranks count on it: it cannot be cancelled.

    def result(self, timeout: float | None = None) -> SaveReport:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _unseen_failures.pop(self, None)
        return error


class SaveQueue:
    """The background saves of this process to one server."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(MAX_STAGED_SAVES)
        self._free_buffers: list[StagingBuffer] = []
        self._pending: deque[tuple[SaveFuture, StagingBuffer, Callable[[], SaveReport]]] = deque()
        self._last: SaveFuture | None = None
        self._working = False

    @staticmethod
    def of(server: str) -> "SaveQueue":
        """Stores of one server share a queue, so that order and the memory cap hold across them."""
        return _queues.setdefault(server, SaveQueue())

    def submit(self, name: str, outgoing: Outgoing, send: Callable[[], SaveReport]) -> SaveFuture:
        """Stages `outgoing`, waiting for a buffer if need be, and has `send` called in its turn."""
        if _only_saves_keep_the_process_alive():  # A daemon thread could keep that up for ever.
            raise AbortedError(f"{name!r} is not saved, because the process is exiting")
        self._slots.acquire()
        try:
            buffer = self._take_buffer(outgoing)
            outgoing.stage(buffer)
        except BaseException:
            self._slots.release()
            raise
        future = SaveFuture(name)
        with self._lock:
            self._pending.append((future, buffer, send))
            self._last = future
            if not self._working:
                # Not a daemon, even if the caller is one: the interpreter waits for it at exit.
                threading.Thread(target=self._work, name=_WORKER, daemon=False).start()
                self._working = True
        return future

    def wait(self) -> None:
        """Returns when every save submitted so far has ended."""
        if self._last:
            concurrent.futures.wait([self._last])

    def raise_unseen_failure(self) -> None:
        for future, queue in list(_unseen_failures.items()):
            if queue is self:
                future.result()

    def release_memory(self) -> None:
        with self._lock:
            self._free_buffers.clear()

    def _take_buffer(self, outgoing: Outgoing) -> StagingBuffer:
        size_bytes = outgoing.state.staging_bytes()
        with self._lock:
            buffer = self._free_buffers.pop() if self._free_buffers else None
        if not buffer or buffer.size_bytes < size_bytes:
            del buffer  # Before its replacement takes as much again.
            buffer = _allocate(size_bytes)
        return outgoing.pinned(buffer)

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._lock:
            self._working = bool(self._pending)
            if not self._pending:
                return False
            future, buffer, send = self._pending.popleft()
        outcome: Any
        try:
            outcome, settle = send(), future.set_result
        except BaseException as error:
            _log.error("the background save of %r failed: %s", future.name, error)
            _unseen_failures[future] = self
            _watch_exit_of_forked_child()
            # The traceback's frames would pin the staging buffer for as long as the future lives.
            outcome, settle = error.with_traceback(None), future.set_exception  # type: ignore[assignment]
        with self._lock:
            self._free_buffers.append(buffer)
        del buffer, send
        self._slots.release()
        settle(outcome)
        return True


def _allocate(size_bytes: int) -> StagingBuffer:
    memory = mmap.mmap(-1, max(size_bytes, 1), flags=mmap.MAP_PRIVATE)
    # Huge pages speed up the first copy. And if a data loader's forked workers shared the buffer,
    # the next copy would duplicate every page.
    for hint in mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK:
        with contextlib.suppress(OSError):
            memory.madvise(hint)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    return StagingBuffer(memory, address, len(memory), is_pinned=False)


def _only_saves_keep_the_process_alive() -> bool:
    return threading.current_thread().daemon and not any(
        thread.is_alive() and not thread.daemon and thread.name not in (_WORKER, _WATCHER)
        for thread in threading.enumerate()
    )


def stop_if_exiting(_done_bytes: int) -> None:
    """The progress callback of a background save."""
    if _exiting.is_set():
        raise AbortedError("the process was interrupted while it waited for this save")


def _at_exit() -> None:
    # The interpreter has already waited for the workers, unless Ctrl-C cut that short.
    _exiting.set()
    if _report_unseen_failures():
        _core.fail_at_exit()


def _report_unseen_failures() -> bool:
    for queue in list(_queues.values()):
        queue.wait()
    failed = list(_unseen_failures)
    for future in failed:
        _log.critical(
            "exiting with status 1: %r was not saved: %s", future.name, future.exception()
        )
    return bool(failed)


def _watch_exit_of_forked_child() -> None:
    """multiprocessing ends the children that it forks with os._exit, which skips `_at_exit`.

    But it waits for their threads first, so one that outlasts the others has the last word.
    """

    def outlast_the_others() -> None:
        threading.main_thread().join()
        while others := [
            thread
            for thread in threading.enumerate()
            if thread is not watcher and not thread.daemon and thread.is_alive()
        ]:
            others[0].join()
        if _report_unseen_failures():
            for stream in sys.stdout, sys.stderr:
                with contextlib.suppress(AttributeError, OSError, ValueError):
                    stream.flush()
            os._exit(1)

    is_forked = multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn"
    if is_forked and _watching.acquire(blocking=False):
        watcher = threading.Thread(target=outlast_the_others, name=_WATCHER, daemon=False)
        watcher.start()


def _forget_parent() -> None:
    global _watching
    _watching = threading.Lock()
    _queues.clear()
    _unseen_failures.clear()


_queues: weakref.WeakValueDictionary[str, SaveQueue] = weakref.WeakValueDictionary()
_unseen_failures: dict[SaveFuture, SaveQueue] = {}
_exiting = threading.Event()
_watching = threading.Lock()  # Taken once: two watchers would wait for each other.
atexit.register(_at_exit)
os.register_at_fork(after_in_child=_forget_parent)
