"""Loads that find nothing in the server's cache: many packs far away, and readers that overlap."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from bench.delay_line import DelayLine
from bench.harness import GIB, TCP_ONLY, Row, Sample, Server, interleave, scratch, timed, weights
from bench.job import phases
from tests.python.support.seaweed import MISSING, Prefix, Seaweed, environment, find_weed

import shardkeep

PACKS, READERS = 1000, 8


@contextlib.contextmanager
def cold_server(folder: Path, prefix: Prefix, line: DelayLine, *flags: object) -> Iterator[Server]:
    with Server(folder, TCP_ONLY, *prefix.flags(f"http://{line.address}"), *flags) as server:
        yield server
    shutil.rmtree(folder)


def many_packs(folder: Path, seaweed: Seaweed, rounds: int) -> Iterator[Row]:
    """Each of 1,000 ranks saves one pack of 192 KiB, and one rank loads them all."""
    prefix, row_bytes = seaweed.new_prefix(), 1 << 16
    state = {"model.layers.0.weight": torch.ones(3 * PACKS, row_bytes, dtype=torch.uint8)}

    def load(line: DelayLine) -> Sample:
        with (
            cold_server(folder, prefix, line) as server,
            shardkeep.connect(server.address) as store,
        ):
            return timed(lambda: store.load("job/1", state))

    with DelayLine(seaweed.address, 0) as near, DelayLine(seaweed.address, 0.025) as far:
        with cold_server(folder, prefix, near) as server:
            list(phases(server, PACKS, 1, row_bytes, 1, 0))
        assert len(prefix.sizes("packs/")) == PACKS
        contenders = {"25 ms": partial(load, far), "no delay": partial(load, near)}
        results = interleave("Load 1,000 cold packs", rounds, contenders)
    yield from results.times()
    pairs = list(zip(results.seconds("25 ms"), results.seconds("no delay"), strict=True))
    yield Row(results.work, "25 ms: time to that with no delay", "x", [a / b for a, b in pairs])
    yield Row(results.work, "25 ms: time added", "s", [a - b for a, b in pairs], at_most=3)


def column_readers(folder: Path, seaweed: Seaweed, rounds: int) -> Iterator[Row]:
    """Each of eight readers wants an eighth of every piece of a GiB, and the cache holds less."""
    prefix, state = seaweed.new_prefix(), weights(64, (2048, 4096))

    def load(address: str, reader: int) -> None:
        width = 4096 // READERS
        columns = {key: torch.empty(2048, width, dtype=torch.bfloat16) for key in state}
        offsets = 0, reader * width
        shards = {key: shardkeep.Shard(it, (2048, 4096), offsets) for key, it in columns.items()}
        with shardkeep.connect(address) as store:
            store.load("run/1", shards)

    with DelayLine(seaweed.address, 0) as line, ThreadPoolExecutor(READERS) as pool:
        with (
            cold_server(folder, prefix, line) as server,
            shardkeep.connect(server.address) as store,
        ):
            store.save("run/1", state)
        for streams in 2, 4, 8:
            flags, fetched = ("--max-streams", streams, "--disk-cache-mib", 80 * streams), []
            for _ in range(rounds):
                with cold_server(folder, prefix, line, *flags) as server:
                    before = line.passed_bytes
                    list(pool.map(partial(load, server.address), range(READERS)))
                    fetched.append((line.passed_bytes - before) / GIB)
            what = f"{80 * streams} MiB of cache: bytes fetched"
            yield Row("8 column readers of 1 GiB", what, "x", fetched, at_most=1.5)


def run(rounds: int) -> Iterator[Row]:
    if not find_weed():
        print(f"Skipped the cold bucket: it {MISSING}", file=sys.stderr)
        return
    with (
        mock.patch.dict(os.environ, environment(), clear=True),
        scratch() as folder,
        Seaweed(folder / "seaweed") as seaweed,
    ):
        yield from many_packs(folder / "server", seaweed, min(rounds, 3))
        yield from column_readers(folder / "server", seaweed, rounds)
