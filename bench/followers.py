"""How soon 1,000 idle followers hear of a commit. Each is a thread with its own connection."""

import contextlib
import os
import resource
import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from bench.crew import Crew
from bench.harness import PROGRAMS, TCP_ONLY, Row, Server, process_figure, scratch

import shardkeep

FOLLOWERS, PYTHON_PROCESSES = 1000, 4
IDLE_SECONDS = 1


class Crowd(NamedTuple):
    """Followers in their places. `delays` waits for them to end, and gives a list a commit."""

    pids: list[int]
    delays: Callable[[], list[list[float]]]


@contextlib.contextmanager
def cpp_crowd(address: str, commits: int) -> Iterator[Crowd]:
    command = [str(it) for it in (PROGRAMS / "bench-followers", address, FOLLOWERS, commits)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            output = process.stdout
            if not output or not output.readline():
                raise RuntimeError("the followers did not start")
            yield Crowd([process.pid], lambda: [list(map(float, it.split())) for it in output])
        finally:
            process.kill()


class PythonFollowers:
    def __init__(self, _rank: int, address: str, commits: int) -> None:
        self._delays: list[list[float]] = [[] for _ in range(commits)]
        self._threads = [
            threading.Thread(target=self._listen, args=[shardkeep.connect(address).follow("run")])
            for _ in range(FOLLOWERS // PYTHON_PROCESSES)
        ]

    def start(self) -> int:
        for thread in self._threads:
            thread.start()
        return os.getpid()

    def delays(self) -> list[list[float]]:
        for thread in self._threads:
            thread.join()
        return self._delays

    def _listen(self, follower: Iterator[shardkeep.CheckpointInfo]) -> None:
        for index, info in enumerate(islice(follower, len(self._delays))):
            self._delays[index].append(time.time() - info.commit_time.timestamp())


@contextlib.contextmanager
def python_crowd(address: str, commits: int) -> Iterator[Crowd]:
    def delays() -> list[list[float]]:
        by_commit = zip(*crew.call("delays"), strict=True)
        return [[it for part in parts for it in part] for parts in by_commit]

    with Crew(PYTHON_PROCESSES, PythonFollowers, address, commits) as crew:
        yield Crowd(crew.call("start"), delays)


def busy_cores(pids: list[int]) -> float:
    """How much CPU these processes use during the next IDLE_SECONDS."""

    def used() -> float:
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)  # As in Server.cpu_seconds.

    before = used()
    time.sleep(IDLE_SECONDS)
    return (used() - before) / IDLE_SECONDS


def measure(language: str, rounds: int) -> Iterator[Row]:
    """Leaves out the first commit, which warms up, and the last, which ends the followers."""
    gather = {"C++": cpp_crowd, "Python": python_crowd}[language]
    idle, served = [], []
    with (
        scratch() as folder,
        Server(folder / "data", TCP_ONLY) as server,
        shardkeep.connect(server.address) as store,
        gather(server.address, rounds + 2) as crowd,
    ):
        for step in range(rounds + 1):
            os.sync()
            idle.append(busy_cores(crowd.pids))
            before = server.cpu_seconds()
            store.save(f"run/{step}", {"step": step})
            time.sleep(IDLE_SECONDS)
            served.append(1000 * (server.cpu_seconds() - before))
        threads = process_figure(server.pid, "status", "Threads")
        store.save("run/last", {})
        commits = [[1000 * it for it in delays] for delays in crowd.delays()[1:-1]]
    if [len(it) for it in commits] != [FOLLOWERS] * rounds:
        raise RuntimeError("a follower missed a commit")
    work = f"{FOLLOWERS:,} followers in {language}"
    medians = [statistics.median(it) for it in commits]
    yield Row(work, "the median one hears after", "ms", medians, at_most=100)
    yield Row(work, "the last one hears after", "ms", [max(it) for it in commits])
    yield Row(work, "the server's CPU for a commit", "ms", served[1:])
    yield Row(work, "the followers' CPU while idle", "cores", idle[1:])
    yield Row(work, "the server's threads", "", [threads])


def run(rounds: int) -> Iterator[Row]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for language in "C++", "Python":
        yield from measure(language, rounds)
