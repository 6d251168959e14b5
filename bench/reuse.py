"""Work that is not done twice: frozen weights in a save, and many readers of one checkpoint."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from bench.contenders import Dcp
from bench.harness import (
    GIB,
    TCP_ONLY,
    Row,
    Sample,
    Server,
    clear,
    drop_cache,
    interleave,
    process_figure,
    refresh,
    scratch,
    timed,
    weights,
)

import shardkeep

READERS = 8


def run(rounds: int) -> Iterator[Row]:
    frozen = weights(64, (2048, 4096))
    adapters = {f"lora.{key}": tensor for key, tensor in weights(128, (20, 4096)).items()}
    state = frozen | adapters
    changed = sum(tensor.nbytes for tensor in adapters.values())
    with scratch() as folder, Server(folder / "data", TCP_ONLY) as server:
        store, steps, reports = shardkeep.connect(server.address), itertools.count(), []
        store.save("run/base", state)
        peer = Dcp(folder / "dcp", state, changing=adapters)

        def save() -> Sample:
            refresh(adapters)
            return timed(lambda: reports.append(store.save(f"run/{next(steps)}", state)))

        results = interleave("Save with 98% frozen", rounds, {"TCP": save, "DCP": peer.save})
        yield from results.times()
        yield results.speedup("TCP", "DCP", 4)
        moved = [max(report.sent_bytes, report.checkpoint.stored_bytes) for report in reports]
        extra = [100 * (size - changed) / (GIB + changed) for size in moved]
        yield Row(results.work, "sent or stored beyond what changed", "%", extra, at_most=1)

        def read(_: int) -> None:
            shardkeep.connect(server.address).load("cold/1", frozen)

        def disk_reads() -> float:
            clear(store, "cold")
            store.save("cold/1", frozen)
            drop_cache(server.folder)
            before = process_figure(server.pid, "io", "read_bytes")
            with ThreadPoolExecutor(READERS) as pool:
                list(pool.map(read, range(READERS)))
            return (process_figure(server.pid, "io", "read_bytes") - before) / GIB

        times = [disk_reads() for _ in range(rounds)]
        yield Row(f"{READERS} cold readers", "times the disk is read", "x", times, at_most=1.1)
