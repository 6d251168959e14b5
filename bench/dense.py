"""One GiB of bf16 in 64 tensors, beside DCP and the machine's own limits."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from bench.contenders import Dcp, Ours
from bench.harness import (
    GIB,
    PROGRAMS,
    TCP_ONLY,
    Row,
    Sample,
    Server,
    interleave,
    run_program,
    scratch,
    weights,
)


def raw(*arguments: object) -> Sample:
    return Sample(*run_program("bench-raw", *arguments))


def raw_write(folder: Path) -> Sample:
    for path in folder.glob("raw?"):
        path.unlink()
    return raw("disk-write", folder / "raw")


@contextlib.contextmanager
def bare_grpc_server() -> Iterator[int]:
    """It has the server's allocator. Its client has the C library's, as a trainer does."""
    environment = os.environ | {
        "LD_PRELOAD": "libjemalloc.so.2",
        "MALLOC_CONF": "oversize_threshold:0,narenas:1,lg_extent_max_active_fit:20",
    }
    command = [PROGRAMS / "bench-raw", "grpc-serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            assert process.stdout
            yield int(process.stdout.readline())
        finally:
            process.kill()


def run(rounds: int) -> Iterator[Row]:
    state = weights(64, (2048, 4096))
    with (
        scratch() as folder,
        Server(folder / "tcp", TCP_ONLY) as tcp_server,
        Server(folder / "host") as host_server,
        bare_grpc_server() as grpc_port,
    ):
        tcp, host = Ours(tcp_server, state), Ours(host_server, state)
        default = Dcp(folder / "dcp", state)
        threaded = {f"DCP, {n} threads": Dcp(folder / "threads", state, n).save for n in (2, 4, 8)}
        saves = interleave(
            "Save 1 GiB",
            rounds,
            {"TCP": tcp.save, "same host": host.save, "DCP": default.save}
            | threaded
            | {"raw disk": lambda: raw_write(folder), "raw TCP": lambda: raw("tcp")},
        )
        yield from saves.rates(GIB)
        yield saves.speedup("TCP", saves.pick(max, "raw disk", "raw TCP"), 0.8)
        yield saves.speedup("TCP", "DCP", 1.3)
        yield saves.speedup("same host", "raw disk", 0.9)
        yield saves.speedup("same host", saves.pick(min, "DCP", *threaded), 1)

        cold = interleave(
            "Load 1 GiB, cold",
            rounds,
            {"TCP": tcp.load_cold, "same host": host.load_cold, "DCP": default.load_cold}
            | {"raw disk": lambda: raw("disk-read", folder / "raw"), "raw TCP": lambda: raw("tcp")},
        )
        yield from cold.rates(GIB)
        yield cold.speedup("TCP", "DCP", 1)
        yield cold.speedup("TCP", cold.pick(max, "raw disk", "raw TCP"), 0.5)

        warm = interleave(
            "Load 1 GiB, warm",
            rounds,
            {"TCP": tcp.load, "same host": host.load, "DCP": default.load}
            | {"bare gRPC": lambda: raw("grpc-pull", grpc_port)},
        )
        yield from warm.rates(GIB)
        yield warm.speedup("TCP", "bare gRPC", 0.85)
        yield warm.speedup("same host", "DCP", 1.5)
        for name, server in ("TCP", tcp_server), ("same host", host_server):
            yield Row(
                "Save and load 1 GiB", f"{name}: the server's peak", "MiB", [server.peak_mib()]
            )
