"""What saves and loads cost in memory. Needs 14 GiB of it, for DCP's sake, and 5 of disk."""

import multiprocessing
import os
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from bench.harness import (
    MIB,
    TCP_ONLY,
    Row,
    Server,
    State,
    process_figure,
    scratch,
    weights,
)

import shardkeep

DENSE, HUGE = "1 GiB", "4.25 GiB"
HUGE_BYTES = 4352 * MIB
WARM_UP_SAVES, ASYNC_SAVES = 50, 200


def mib(pid: int, field: str) -> float:
    return process_figure(pid, "status", field) / 1024


def forget_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def make_state(size: str) -> State:
    return weights(64, (2048, 4096)) if size == DENSE else {"t": torch.arange(HUGE_BYTES // 8)}


def _added_mib(size: str, verb: str, place: str | Path) -> float:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    state = make_state(size)
    if isinstance(place, Path):
        work = partial(getattr(dcp, verb), state, checkpoint_id=place, no_dist=True)
    else:
        work = partial(getattr(shardkeep.connect(place), verb), "run/1", state)
    forget_peak(os.getpid())
    before = mib(os.getpid(), "VmRSS")
    work()
    return mib(os.getpid(), "VmHWM") - before


def added_mib(size: str, verb: str, place: str | Path) -> list[float]:
    """What a save or load adds to a new process, which has no buffers left from other work.

    `place` is our server's address, or DCP's folder.
    """
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return [pool.apply(_added_mib, (size, verb, place))]


def peaks(size: str) -> Iterator[Row]:
    for path, flags in ("TCP", [TCP_ONLY]), ("same host", []):
        with scratch() as folder, Server(folder / "store", *flags) as server:
            for verb in "save", "load":
                forget_peak(server.pid)
                work = f"{verb.title()} {size}, {path}"
                added = added_mib(size, verb, server.address)
                yield Row(work, "the client adds", "MiB", added, at_most=256)
                yield Row(work, "the server's peak", "MiB", [server.peak_mib()], at_most=512)
    with scratch() as folder:
        for verb in "save", "load":
            yield Row(f"{verb.title()} {size}", "DCP adds", "MiB", added_mib(size, verb, folder))


def many_async_saves(server: Server) -> Iterator[Row]:
    store = shardkeep.connect(server.address)
    state = {f"w{i}": torch.rand(MIB // 4) for i in range(16)}

    def usage_after(saves: int) -> dict[str, float]:
        for step in range(saves):
            torch._foreach_add_(list(state.values()), 1)
            store.async_save(f"run/{step % 3}", state, overwrite=True)
        store.wait()
        usage = {}
        for side, pid in ("client", os.getpid()), ("server", server.pid):
            usage[f"{side} memory"] = mib(pid, "VmRSS")
            usage[f"{side} threads"] = process_figure(pid, "status", "Threads")
            usage[f"{side} descriptors"] = len(os.listdir(f"/proc/{pid}/fd"))
        return usage

    before, after = usage_after(WARM_UP_SAVES), usage_after(ASYNC_SAVES)
    for what, start in before.items():
        work = f"{ASYNC_SAVES} async saves of 16 MiB"
        yield Row(work, f"{what}, after against before", "x", [after[what] / start], at_most=1.25)


def run(_rounds: int) -> Iterator[Row]:
    with scratch() as folder, Server(folder / "async", TCP_ONLY) as server:
        yield from many_async_saves(server)
    yield from peaks(DENSE)
    yield from peaks(HUGE)
