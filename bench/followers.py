"""How soon 1,000 idle followers hear of a commit. Each is a Python thread with its own store."""

import os
import queue
import resource
import statistics
import threading
import time
from collections.abc import Iterator

from bench.crew import ANSWER_SECONDS, Crew
from bench.harness import TCP_ONLY, Row, Server, process_figure, scratch

import shardkeep

PROCESSES, THREADS = 4, 250
IDLE_SECONDS = 1


class Followers:
    def __init__(self, _rank: int, address: str) -> None:
        self._delays: queue.SimpleQueue[float] = queue.SimpleQueue()
        for _ in range(THREADS):
            commits = shardkeep.connect(address).follow("run")
            threading.Thread(target=self._listen, args=(commits,), daemon=True).start()

    def delays(self) -> list[float]:
        """The seconds that each took to hear of the next commit, from the time stamped on it."""
        return [self._delays.get(timeout=ANSWER_SECONDS) for _ in range(THREADS)]

    def _listen(self, commits: Iterator[shardkeep.CheckpointInfo]) -> None:
        for info in commits:
            self._delays.put(time.time() - info.commit_time.timestamp())


def run(rounds: int) -> Iterator[Row]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with (
        scratch() as folder,
        Server(folder / "data", TCP_ONLY) as server,
        shardkeep.connect(server.address) as store,
        Crew(PROCESSES, Followers, server.address) as crew,
    ):
        store.save("run/0", {"step": 0})
        crew.call("delays")
        commits, threads = [], []
        for step in range(1, rounds + 1):
            os.sync()
            time.sleep(IDLE_SECONDS)
            threads.append(process_figure(server.pid, "status", "Threads"))
            store.save(f"run/{step}", {"step": step})
            time.sleep(IDLE_SECONDS)  # Collecting sooner would take a core from the followers.
            commits.append([1000 * it for delays in crew.call("delays") for it in delays])
        descriptors = len(os.listdir(f"/proc/{server.pid}/fd"))
    work = f"{PROCESSES * THREADS:,} idle followers"
    medians = [statistics.median(it) for it in commits]
    yield Row(work, "the median one hears after", "ms", medians, at_most=100)
    yield Row(work, "the last one hears after", "ms", [max(it) for it in commits])
    yield Row(work, "the server's threads", "", threads)
    yield Row(work, "the server's descriptors", "", [descriptors])
