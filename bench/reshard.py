"""Four ranks save rows, and three load columns."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing
from bench.harness import (
    GIB,
    TCP_ONLY,
    Row,
    Sample,
    Server,
    drop_cache,
    interleave,
    process_figure,
    scratch,
    timed,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, ones

import shardkeep

WORK = "4 ranks of rows to 3 of columns"


def sharded(dim: int) -> dict[str, torch.Tensor]:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {
        f"w{i}": ones(2048, 4096, dtype=torch.bfloat16, device_mesh=mesh, placements=[Shard(dim)])
        for i in range(64)
    }


def save(folder: Path, addresses: dict[str, str], _: int, __: int) -> None:
    state = sharded(0)
    for address in addresses.values():
        shardkeep.connect(address).save("run/1", state)
    dcp.save(state, checkpoint_id=folder / "dcp")


def load(folder: Path, addresses: dict[str, str], server_pid: int, rounds: int) -> None:
    state = sharded(1)
    stores = {name: shardkeep.connect(address) for name, address in addresses.items()}

    def together(work: Callable[[], object]) -> Callable[[], Sample]:
        def contender() -> Sample:
            dist.barrier()
            return timed(lambda: (work(), dist.barrier()))

        return contender

    results = interleave(
        WORK,
        rounds,
        {
            "TCP": together(lambda: stores["TCP"].load("run/1", state)),
            "same host": together(lambda: stores["same host"].load("run/1", state)),
            "DCP": together(lambda: dcp.load(state, checkpoint_id=folder / "dcp")),
        },
    )
    drop_cache(folder / "tcp")
    before = process_figure(server_pid, "io", "read_bytes")
    dist.barrier()
    received = torch.tensor(stores["TCP"].load("run/1", state).bytes)
    dist.all_reduce(received)
    read = process_figure(server_pid, "io", "read_bytes") - before
    rows = [
        *results.times(),
        results.speedup("TCP", "DCP", 2),
        results.speedup("same host", "DCP", 2),
    ]
    rows.append(
        Row(WORK, "bytes on the wire to those wanted", "x", [int(received) / GIB], None, 1.05)
    )
    rows.append(Row(WORK, "cold: bytes from disk to those wanted", "x", [read / GIB]))
    if dist.get_rank() == 0:
        torch.save(rows, folder / "rows")


def as_rank(rank: int, size: int, work: Callable[..., None], folder: Path, *rest: object) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/group{size}", world_size=size, rank=rank)
    work(folder, *rest)
    dist.destroy_process_group()


def run(rounds: int) -> Iterator[Row]:
    with (
        scratch() as folder,
        Server(folder / "tcp", TCP_ONLY) as tcp,
        Server(folder / "host") as host,
    ):
        addresses = {"TCP": tcp.address, "same host": host.address}
        for size, work in (4, save), (3, load):
            torch.multiprocessing.spawn(
                as_rank, (size, work, folder, addresses, tcp.pid, rounds), size
            )
        with torch.serialization.safe_globals([Row]):
            yield from torch.load(folder / "rows")
