"""What one huge tensor and many async saves cost in memory. Needs 5 GiB of it, and of disk."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch
from bench.harness import MIB, TCP_ONLY, Row, Server, clear, process_figure, scratch

import shardkeep

HUGE_BYTES = 4352 * MIB
WARM_UP_SAVES, ASYNC_SAVES = 50, 200


def mib(pid: int, field: str) -> float:
    return process_figure(pid, "status", field) / 1024


def huge_tensor(server: Server, path: str, state: dict[str, torch.Tensor]) -> Iterator[Row]:
    client, store = os.getpid(), shardkeep.connect(server.address)
    for call in store.save, store.load:
        for pid in client, server.pid:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # Starts the peak afresh.
        before = mib(client, "VmRSS")
        call("run/huge", state)
        work = f"{call.__name__.title()} 4.25 GiB, {path}"
        yield Row(work, "the client adds", "MiB", [mib(client, "VmHWM") - before], at_most=256)
        yield Row(work, "the server's peak", "MiB", [server.peak_mib()], at_most=512)
    clear(store, "run")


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
    with scratch() as folder:
        with Server(folder / "async", TCP_ONLY) as server:
            yield from many_async_saves(server)
        state = {"t": torch.arange(HUGE_BYTES // 8)}
        for path, flags in ("TCP", [TCP_ONLY]), ("same host", []):
            with Server(folder / path, *flags) as server:
                yield from huge_tensor(server, path, state)
