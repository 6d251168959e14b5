"""What saves and loads cost in memory. Needs 14 GiB of it, for DCP's sake, and 10 of disk."""

import ctypes
import os
import shutil
from collections.abc import Callable, Iterator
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
    clear,
    process_figure,
    scratch,
    weights,
)

import shardkeep

HUGE_BYTES = 4352 * MIB
WARM_UP_SAVES, ASYNC_SAVES = 50, 200


def mib(pid: int, field: str) -> float:
    return process_figure(pid, "status", field) / 1024


def forget_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def added_mib(work: Callable[[], object]) -> list[float]:
    """What `work` adds to this process at its peak."""
    ctypes.CDLL(None).malloc_trim(0)  # Or it would reuse what earlier work freed.
    forget_peak(os.getpid())
    before = mib(os.getpid(), "VmRSS")
    work()
    return [mib(os.getpid(), "VmHWM") - before]


def our_peaks(server: Server, what: str, state: State) -> Iterator[Row]:
    store = shardkeep.connect(server.address)
    for call in store.save, store.load:
        forget_peak(server.pid)
        work = f"{call.__name__.title()} {what}"
        added = added_mib(partial(call, "run/1", state))
        yield Row(work, "the client adds", "MiB", added, at_most=256)
        yield Row(work, "the server's peak", "MiB", [server.peak_mib()], at_most=512)
    clear(store, "run")


def dcp_peaks(folder: Path, what: str, state: State) -> Iterator[Row]:
    for name, call in ("Save", dcp.save), ("Load", dcp.load):
        added = added_mib(partial(call, state, checkpoint_id=folder))
        yield Row(f"{name} {what}", "DCP adds", "MiB", added)
    shutil.rmtree(folder)


def peaks(what: str, state: State) -> Iterator[Row]:
    with scratch() as folder:
        for path, flags in ("TCP", [TCP_ONLY]), ("same host", []):
            with Server(folder / path, *flags) as server:
                yield from our_peaks(server, f"{what}, {path}", state)
        yield from dcp_peaks(folder / "dcp", what, state)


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
    yield from peaks("1 GiB", weights(64, (2048, 4096)))
    yield from peaks("4.25 GiB", {"t": torch.arange(HUGE_BYTES // 8)})
