"""What saves cost in memory, in the client and the server. `python -m bench.memory`

Needs about 5 GiB of memory, and as much disk in $TMPDIR. Exits with status 1 if a bound is passed.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import shardkeep
from shardkeep._private_server import find_program

MIB = 1 << 20
HUGE_BYTES = 4352 * MIB
CLIENT_BOUND_MIB, SERVER_BOUND_MIB = 256, 512
ASYNC_SAVES, WARM_UP_SAVES, GROWTH_BOUND = 200, 50, 1.25


def status(pid: int, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def huge_tensor(store: shardkeep.Store, server: int) -> bool:
    client, within = os.getpid(), True
    state = {"t": torch.arange(HUGE_BYTES // 8)}
    print(f"One tensor of {HUGE_BYTES // MIB} MiB")
    for call in store.save, store.load:
        for pid in client, server:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # Starts the peak afresh.
        before = status(client, "VmRSS")
        call("memory/huge", state)
        added, peak = (status(client, "VmHWM") - before) / 1024, status(server, "VmHWM") / 1024
        print(
            f"  {call.__name__}: the client adds {added:.0f} MiB "
            f"({added * MIB / HUGE_BYTES:.1%} of the tensor); the server peaks at {peak:.0f} MiB"
        )
        within &= added < CLIENT_BOUND_MIB and peak < SERVER_BOUND_MIB
    return within


def many_async_saves(store: shardkeep.Store, server: int) -> bool:
    state = {f"w{i}": torch.rand(MIB // 4) for i in range(16)}

    def usage_after(saves: int) -> dict[str, float]:
        for step in range(saves):
            torch._foreach_add_(list(state.values()), 1)
            store.async_save(f"memory/{step % 3}", state, overwrite=True)
        store.wait()
        usage = {}
        for side, pid in ("client", os.getpid()), ("server", server):
            usage[f"{side} MiB"] = status(pid, "VmRSS") / 1024
            usage[f"{side} threads"] = status(pid, "Threads")
            usage[f"{side} descriptors"] = len(os.listdir(f"/proc/{pid}/fd"))
        return usage

    before, after = usage_after(WARM_UP_SAVES), usage_after(ASYNC_SAVES)
    print(f"{ASYNC_SAVES} async saves of 16 MiB, after {WARM_UP_SAVES} to warm up")
    for what, start in before.items():
        print(f"  {what:20}{start:6.0f} ->{after[what]:6.0f}  {after[what] / start:.2f}x")
    return all(after[what] < before[what] * GROWTH_BOUND for what in before if "MiB" in what)


def main(folder: Path) -> bool:
    ready = folder / "address"
    command = [find_program("shardkeep-server"), "--data-dir", folder / "data"]
    command += ["--listen", "127.0.0.1:0", "--address-file", ready]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            while not ready.exists() and server.poll() is None:
                time.sleep(0.01)
            with shardkeep.connect(ready.read_text().strip()) as store:
                return huge_tensor(store, server.pid) & many_async_saves(store, server.pid)
        finally:
            server.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="shardkeep-bench-") as temporary:
        sys.exit(0 if main(Path(temporary)) else "A bound was passed.")
