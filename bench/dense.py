"""One GiB of bf16 in 64 tensors, beside DCP and the machine's own limits."""

import contextlib
import dataclasses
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
    State,
    interleave,
    run_program,
    scratch,
    timed,
    weights,
)
from safetensors.torch import load_file, save_file

import shardkeep

PLAIN = "plain sockets"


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


def sockets(mode: str, folder: Path) -> Sample:
    if mode == "save":
        for path in folder.glob("sockets?"):
            path.unlink()
    elif mode == "cold":
        sockets("save", folder)  # As for the others, the disk has just been given these bytes.
    return Sample(*run_program("bench-sockets", mode, folder / "sockets"))


def safetensors_load(path: Path, state: State) -> Sample:
    if not path.exists():
        save_file(state, path)
    return timed(lambda: [state[key].copy_(tensor) for key, tensor in load_file(path).items()])


@contextlib.contextmanager
def every_path(folder: Path, state: State) -> Iterator[dict[str, Ours]]:
    """A server and a client for each way that bytes can travel."""
    key, cert = folder / "key.pem", folder / "cert.pem"
    command = f"openssl req -x509 -newkey rsa:2048 -nodes -keyout {key} -out {cert} -subj /CN=bench"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), check=True, capture_output=True)
    with (
        Server(folder / "tcp", TCP_ONLY) as tcp,
        Server(folder / "grpc", TCP_ONLY, "--no-direct") as grpc,
        Server(folder / "tls", TCP_ONLY, "--tls-cert", cert, "--tls-key", key) as tls,
        Server(folder / "host") as host,
    ):
        yield {
            "TCP": Ours(tcp, state),
            "gRPC alone": Ours(grpc, state),
            "TLS": Ours(tls, state, shardkeep.connect(tls.address, ca_cert=cert)),
            "same host": Ours(host, state),
        }


def run(rounds: int) -> Iterator[Row]:
    state = weights(64, (2048, 4096))
    with scratch() as folder, every_path(folder, state) as ours, bare_grpc_server() as grpc_port:
        default = Dcp(folder / "dcp", state)
        threaded = {f"DCP, {n} threads": Dcp(folder / "threads", state, n).save for n in (2, 4, 8)}
        saves = interleave(
            "Save 1 GiB",
            rounds,
            {name: it.save for name, it in ours.items()}
            | {"DCP": default.save}
            | threaded
            | {"raw disk": lambda: raw_write(folder), PLAIN: lambda: sockets("save", folder)},
        )
        yield from saves.rates(GIB)
        yield saves.speedup("TCP", PLAIN, 0.95)
        yield saves.cpu_ratio("TCP", PLAIN, 1.15)
        yield saves.speedup("TCP", "raw disk", 0.8)
        yield saves.speedup("TCP", "DCP", 1.3)
        yield saves.speedup("same host", "raw disk", 0.9)
        for name in "TCP", "same host":
            best = saves.speedup(name, saves.pick(min, "DCP", *threaded), 1)
            yield dataclasses.replace(best, what=f"{name} against DCP's best")

        cold = interleave(
            "Load 1 GiB, cold",
            rounds,
            {name: it.load_cold for name, it in ours.items()}
            | {"DCP": default.load_cold, "raw disk": lambda: raw("disk-read", folder / "raw")}
            | {PLAIN: lambda: sockets("cold", folder)},
        )
        yield from cold.rates(GIB)
        yield cold.speedup("TCP", PLAIN, 0.9)
        yield cold.speedup("TCP", "DCP", 1)
        yield cold.speedup("TCP", "raw disk", 0.5)

        warm = interleave(
            "Load 1 GiB, warm",
            rounds,
            {name: it.load for name, it in ours.items()}
            | {"DCP": default.load, "bare gRPC": lambda: raw("grpc-pull", grpc_port)}
            | {"safetensors": lambda: safetensors_load(folder / "model.safetensors", state)}
            | {PLAIN: lambda: sockets("warm", folder)},
        )
        yield from warm.rates(GIB)
        yield warm.speedup("TCP", PLAIN, 0.85)
        yield warm.speedup("TCP", "DCP", 1.5)
        yield warm.server_cpu("TCP", GIB, 0.15)
        yield warm.server_cpu("gRPC alone", GIB)
        yield warm.server_cpu(PLAIN, GIB)
        yield warm.speedup("TLS", PLAIN, 0.35)
        yield warm.speedup("gRPC alone", "bare gRPC", 0.85)
        yield warm.speedup("same host", "DCP", 1.5)
        yield warm.speedup("same host", "safetensors")
        for name, it in ours.items():
            peak = [it.server.peak_mib()]
            yield Row("Save and load 1 GiB", f"{name}: the server's peak", "MiB", peak)
