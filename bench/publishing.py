"""New weights on their way from a trainer to readers, over a slow link, which needs root."""

import contextlib
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from bench import followers, streaming
from bench.crew import Crew
from bench.file_server import file_server
from bench.harness import Results, Row, Sample, Server, scratch
from bench.links import FAR, MODEL, far_server
from bench.rl_job import COMPRESSED, DELTAS, FULL, HTTP, RANKS, READERS, Reader, Trainer
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

# A burst passes at once, so one of megabytes would let most of a delta escape the limit.
LINK = "tbf rate 1gbit burst 128kb latency 20ms"
FEW_BYTES_PERCENT, SPEEDUP = 2.5, 10
SETTLE_SECONDS = 0.2


@dataclass
class Update:
    """What one version cost, from the publish call until the last reader held it."""

    seconds: float
    publish_seconds: float
    percent: dict[str, float]  # Of the model's bytes, by direction.
    cpu_seconds: dict[str, float]


class Job:
    """A trainer and readers on this side of the link, and their servers on the other."""

    def __init__(self, server: Server, trainer: Crew, readers: Crew, elements: int) -> None:
        self._server, self._trainer, self._readers = server, trainer, readers
        self._elements = elements
        self._versions = itertools.count()
        self._expected: list[dict[str, bytes]] = []

    def change(self, method: str, *arguments: object) -> float:
        """Has the trainer change its weights. Returns the percentage of elements that differ."""
        changed = sum(self._trainer.call(method, *arguments))
        by_rank = self._trainer.call("digests")
        self._expected = [by_rank[reader % RANKS][reader] for reader in range(READERS)]
        return 100 * changed / self._elements

    def update(self, way: str) -> Update:
        """Publishes the weights, and then checks every bit that the readers hold."""
        version = next(self._versions)
        os.sync()
        self._readers.start("update", way, version)
        time.sleep(SETTLE_SECONDS)  # The readers are then waiting, as idle ones would be.
        before, served = self._link_bytes(), self._server.cpu_seconds()
        ranks, readers = self._trainer.call("publish", way, version), self._readers.finish()
        after, served = self._link_bytes(), self._server.cpu_seconds() - served
        if self._readers.call("digests", way) != self._expected:
            raise RuntimeError(f"{way}/{version}: a reader's weights differ from the trainer's")
        model_bytes = self._elements * torch.bfloat16.itemsize
        start = min(it.start for it in ranks)
        return Update(
            max(it.end for it in readers) - start,
            max(it.end for it in ranks) - start,
            {side: 100 * (after[side] - before[side]) / model_bytes for side in after},
            {
                "the trainer": sum(it.cpu_seconds for it in ranks),
                "the server": served,
                "the readers": sum(it.cpu_seconds for it in readers),
            },
        )

    def _link_bytes(self) -> dict[str, int]:
        """By the kernel's count at the far end, with headers and acknowledgements."""
        lines = Path(f"/proc/{self._server.pid}/net/dev").read_text().splitlines()
        (counts,) = (it.split(":")[1].split() for it in lines if it.strip().startswith("far:"))
        return {"up": int(counts[0]), "down": int(counts[8])}


@contextlib.contextmanager
def far_job() -> Iterator[Job]:
    patterns = ["config.json", "model.safetensors", "tokenizer*"]
    model = Path(snapshot_download(MODEL, allow_patterns=patterns))
    shapes = {key: it.shape for key, it in load_file(model / "model.safetensors").items()}
    with (
        scratch() as folder,
        far_server(LINK) as server,
        file_server(folder / "files", FAR, ["nsenter", f"--net=/proc/{server.pid}/ns/net"]) as http,
        Crew(RANKS, Trainer, model, folder, server.address, http) as trainer,
        Crew(READERS, Reader, shapes, server.address, http) as readers,
    ):
        yield Job(server, trainer, readers, sum(it.numel() for it in shapes.values()))


def byte_rows(work: str, way: str, updates: list[Update], limit: float | None) -> Iterator[Row]:
    for side in "up", "down":
        shares = [it.percent[side] for it in updates]
        yield Row(work, f"{way}: bytes {side}, of the model's", "%", shares, at_most=limit)


def real_steps(job: Job, rounds: int) -> Iterator[Row]:
    """The first version, which has no base, warms up. The order of the ways rotates."""
    work, ways = "AdamW at 1e-6, 1 Gbit/s", [DELTAS, FULL, HTTP]
    changed: list[float] = []
    updates: dict[str, list[Update]] = {way: [] for way in ways}
    for turn in range(rounds + 1):
        changed.append(job.change("train"))
        for way in ways[turn % len(ways) :] + ways[: turn % len(ways)]:
            updates[way].append(job.update(way))
    updates = {way: it[1:] for way, it in updates.items()}

    yield Row(work, "elements changed", "%", changed[1:])
    for way in ways:
        yield from byte_rows(work, way, updates[way], FEW_BYTES_PERCENT if way == DELTAS else None)
    results = Results(work, {way: [Sample(it.seconds) for it in updates[way]] for way in ways})
    yield from results.times()
    yield results.speedup(DELTAS, FULL, SPEEDUP)
    yield results.speedup(DELTAS, HTTP, SPEEDUP)
    calls = [1000 * it.publish_seconds for it in updates[DELTAS]]
    yield Row(work, f"{DELTAS}: the publish call alone", "ms", calls)
    for who in updates[DELTAS][0].cpu_seconds:
        used = [it.cpu_seconds[who] for it in updates[DELTAS]]
        yield Row(work, f"{DELTAS}: CPU of {who}", "s", used)


def nudged(share: float, tensor: torch.Tensor) -> torch.Tensor:
    """Moves random elements to the next number, up or down, as a small step does."""
    bits, draw = tensor.view(torch.int16), torch.rand(tensor.shape)
    return (bits + (draw < share / 2) - (draw > 1 - share / 2).short()).view(tensor.dtype)


def replaced(share: float, tensor: torch.Tensor) -> torch.Tensor:
    """Gives random elements unrelated values of the same distribution."""
    return torch.where(torch.rand(tensor.shape) < share, tensor.roll(tensor.numel() // 3), tensor)


def sparse_changes(job: Job, rounds: int) -> Iterator[Row]:
    for change, share in itertools.product((nudged, replaced), (0.01, 0.05)):
        work, changed, updates = f"{share:.0%} {change.__name__}, 1 Gbit/s", [], []
        for _ in range(rounds):
            changed.append(job.change("alter", partial(change, share)))
            updates.append(job.update(DELTAS))
        yield Row(work, "elements changed", "%", changed)
        yield from byte_rows(work, DELTAS, updates, FEW_BYTES_PERCENT if share <= 0.01 else None)
        yield Row(work, DELTAS, "ms", [1000 * it.seconds for it in updates])


def dense_changes(job: Job) -> Iterator[Row]:
    for change in nudged, replaced:
        work = f"All {change.__name__}, 1 Gbit/s"
        yield Row(work, "elements changed", "%", [job.change("alter", partial(change, 1))])
        updates = {way: job.update(way) for way in (DELTAS, COMPRESSED)}
        for way, update in updates.items():
            yield from byte_rows(work, way, [update], None)
            yield Row(work, way, "ms", [1000 * update.seconds])
        for side in "up", "down":
            ratio = updates[DELTAS].percent[side] / updates[COMPRESSED].percent[side]
            what = f"{DELTAS}: bytes {side}, beyond {COMPRESSED}"
            yield Row(work, what, "%", [100 * (ratio - 1)], at_most=0)


def run(rounds: int) -> Iterator[Row]:
    try:
        with far_job() as job:
            yield from real_steps(job, rounds)
            yield from sparse_changes(job, min(rounds, 2))
            yield from dense_changes(job)
    except subprocess.CalledProcessError as error:
        print(f"Skipped a link: {' '.join(error.cmd)}: {error.stderr!r}", file=sys.stderr)
    yield from followers.run(rounds)
    yield from streaming.run(min(rounds, 3))
