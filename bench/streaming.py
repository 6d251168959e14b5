"""The memory that deltas take, and the speed and memory of `tensors` and `sync`, for one GiB."""

import collections
import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from bench.contenders import Ours
from bench.crew import Crew
from bench.harness import (
    GIB,
    MIB,
    PROGRAMS,
    TCP_ONLY,
    Row,
    Sample,
    Server,
    State,
    clear,
    interleave,
    scratch,
    timed,
    weights,
)
from bench.memory import forget_peak, mib

import shardkeep

BUFFER_MIB = 256  # What the memory suite allows any save or load to add.
SAVES = 3
WATCH_SECONDS = 0.005


def one_gib() -> State:
    return weights(64, (2048, 4096))


def consume(store: shardkeep.Store, verb: str) -> None:
    """Takes each tensor and drops it, as an engine does once it has made its own copy."""
    collections.deque(getattr(store, verb)("run/1"), maxlen=0)


class NewProcess:
    """Says how many MiB some work adds to a process that has no buffers left from other work."""

    def __init__(self, _rank: int, address: str) -> None:
        self._store = shardkeep.connect(address)

    def saving(self, verb: str, delta: bool) -> float:
        state = one_gib()

        def publish() -> None:
            for step in range(SAVES):
                for tensor in state.values():
                    tensor.view(torch.int16).view(-1)[step::100].add_(1)
                getattr(self._store, verb)(f"saves/{step}", state, delta=delta)
                self._store.wait()

        added = self._added_by(publish)
        clear(self._store, "saves")
        return added

    def reading(self, verb: str) -> float:
        return self._added_by(partial(consume, self._store, verb))

    def _added_by(self, work: Callable[[], None]) -> float:
        forget_peak(os.getpid())
        before = mib(os.getpid(), "VmRSS")
        work()
        return mib(os.getpid(), "VmHWM") - before


def added_mib(server: Server, *call: Any) -> float:
    with Crew(1, NewProcess, server.address) as crew:
        return crew.call(*call)[0]


def trainer_memory(server: Server) -> Iterator[Row]:
    size_mib = GIB / MIB
    for verb in "save", "async_save":
        work = f"{verb} 1 GiB, 1% changed"
        plain, delta = (added_mib(server, "saving", verb, it) for it in (False, True))
        yield Row(work, "the client adds", "MiB", [plain])
        yield Row(work, "with deltas, the client adds", "MiB", [delta])
        extra, limit = (delta - plain) / size_mib, 1 + BUFFER_MIB / size_mib
        yield Row(work, "the difference, to its shards", "x", [extra], at_most=limit)


def tensors(ours: Ours, rounds: int) -> Iterator[Row]:
    work, verbs = "Stream 1 GiB", ("tensors", "read")
    contenders = {it: partial(timed, partial(consume, ours.store, it), ours.server) for it in verbs}
    results = interleave(work, rounds, contenders)
    yield from results.rates(GIB)
    yield results.speedup(*verbs)
    for verb in verbs:
        yield Row(work, f"{verb} adds", "MiB", [added_mib(ours.server, "reading", verb)])


def peak_mib_of(command: list[str]) -> float:
    """Watches the command, since the peak that wait4 gives includes that of this process."""
    peak = 0.0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(StopIteration):  # It has just exited.
                peak = mib(process.pid, "VmHWM")
            time.sleep(WATCH_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak


def sync(source: Server, destination: Ours, rounds: int) -> Iterator[Row]:
    work, peaks = "Sync 1 GiB", []
    urls = [f"shardkeep://{it.address}/run" for it in (source, destination.server)]
    command = [str(PROGRAMS / "shardkeep"), "sync", *urls]

    def copy() -> Sample:
        clear(destination.store, "run")
        return timed(lambda: peaks.append(peak_mib_of(command)))

    results = interleave(work, rounds, {"sync": copy, "save": destination.save})
    yield from (row for row in results.rates(GIB) if row.unit == "GB/s")
    yield results.speedup("sync", "save")
    yield Row(work, "the command's peak", "MiB", peaks[1:])


def run(rounds: int) -> Iterator[Row]:
    with scratch() as folder, Server(folder / "first", TCP_ONLY) as first:
        yield from trainer_memory(first)
        ours = Ours(first, one_gib())
        ours.save()
        yield from tensors(ours, rounds)
        with Server(folder / "second", TCP_ONLY) as second:
            yield from sync(first, Ours(second, ours.state), rounds)
