"""What a load costs after thousands of saves that each changed little, against one after ten."""

import contextlib
import os
import random
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

from bench.harness import TCP_ONLY, Row, Server, scratch, weights
from tests.python.support.seaweed import MISSING, Seaweed, environment, find_weed, free_ports

import shardkeep

YOUNG, OLD = 10, 3000
TENSORS, CHANGED = 2000, 2
LOADS_PER_SAMPLE = 200
# Longer than the collector sleeps.
QUIET_SECONDS = 2.5
# Merging goes on soon after a restart. But the collector also sweeps the whole store every six
# seconds instead of every half hour, which would pass for the CPU time of loads.
SHORT_LEASE = "--lease-seconds", 1


class Run(contextlib.ExitStack):
    """A server of its own, with one run that keeps its last so many checkpoints, or all for 0."""

    def __init__(self, folder: Path, keep_last: int, *flags: object) -> None:
        super().__init__()
        (self._port,) = free_ports("127.0.0.1", 1)
        metrics = "--metrics-listen", f"127.0.0.1:{self._port}"
        self.keep_last = keep_last
        self._start = lambda: Server(folder, TCP_ONLY, *metrics, *flags)
        self._state, self._random, self._saves = weights(TENSORS, (2048,)), random.Random(0), 0
        self.restart()
        self._store.set_retention("run", keep_last=keep_last)

    def restart(self) -> None:
        self.close()
        self._server = self.enter_context(self._start())
        self._store = shardkeep.connect(self._server.address)

    def save_until(self, saves: int) -> None:
        for step in range(self._saves, saves):
            for tensor in self._random.sample(list(self._state.values()), CHANGED):
                tensor.normal_()
            self._store.save(f"run/{step}", self._state)
        self._saves = saves

    def load_cpu_ms(self) -> float:
        time.sleep(QUIET_SECONDS)
        before = self._server.cpu_seconds()
        for _ in range(LOADS_PER_SAMPLE):
            self._store.load("run/latest", self._state)
        return (self._server.cpu_seconds() - before) * 1000 / LOADS_PER_SAMPLE

    def warm_load_requests(self) -> float:
        self._load_requests()
        return self._load_requests()

    def _load_requests(self) -> float:
        before = None
        while before != (before := self._requests()):
            time.sleep(QUIET_SECONDS)
        self._store.load("run/latest", self._state)
        return self._requests() - before

    def cold_load_requests(self) -> float:
        self.restart()
        return self._load_requests()

    def _requests(self) -> float:
        with urllib.request.urlopen(f"http://127.0.0.1:{self._port}/metrics") as page:
            name = b"shardkeep_object_store_requests_total "
            return next(float(line.split()[1]) for line in page if line.startswith(name))


def compare(
    young: Run, old: Run, rounds: int, costs: dict[tuple[str, str], Callable[[Run], float]]
) -> Iterator[Row]:
    """Each round follows one of the last saves, since merging comes and goes."""
    young.save_until(YOUNG)
    found: dict[tuple[str, str], list[tuple[float, float]]] = {label: [] for label in costs}
    for saves in range(OLD - rounds + 1, OLD + 1):
        old.save_until(saves)
        for label, cost in costs.items():
            found[label].append((cost(young), cost(old)))
    work = f"Load after {OLD:,}, keeping {old.keep_last or 'all'}"
    for (what, unit), pairs in found.items():
        yield Row(work, what, unit, [late for _, late in pairs])
        ratios = [late / max(early, 1e-9) for early, late in pairs]  # A warm load may make none.
        yield Row(work, f"{what}, to that after {YOUNG}", "x", ratios, at_most=2)


def run(rounds: int) -> Iterator[Row]:
    for keep_last in 2, 0:
        yield from age(rounds, keep_last)


def age(rounds: int, keep_last: int) -> Iterator[Row]:
    with (
        scratch() as folder,
        Run(folder / "young", keep_last) as young,
        Run(folder / "old", keep_last) as old,
    ):
        yield from compare(young, old, rounds, {("server CPU", "ms"): Run.load_cpu_ms})
    if not find_weed():
        print(f"Skipped the bucket: it {MISSING}", file=sys.stderr)
        return
    with (
        mock.patch.dict(os.environ, environment(), clear=True),
        scratch() as folder,
        Seaweed(folder / "seaweed") as seaweed,
        Run(folder / "young", keep_last, *SHORT_LEASE, *seaweed.new_prefix().flags()) as young,
        Run(folder / "old", keep_last, *SHORT_LEASE, *seaweed.new_prefix().flags()) as old,
    ):
        costs = {
            ("bucket requests, warm", ""): Run.warm_load_requests,
            ("bucket requests, cold", ""): Run.cold_load_requests,
        }
        yield from compare(young, old, rounds, costs)
