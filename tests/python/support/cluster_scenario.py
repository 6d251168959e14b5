"""Usage: cluster_scenario.py FOLDER. test_cluster_hosts.py runs it in a network of its own.

A catalog, three data servers and SeaweedFS, each on a host, carry 4-rank saves and 3-rank loads.
Each fault strikes once in the middle of a save, and once in the middle of a load.
"""

import contextlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import shardkeep
from hosts import Host, make_switch
from ranks import Ranks
from seaweed import Seaweed, environment
from servers import Server, wait_until

MIB = 1 << 20
SHAPE, TENSORS = (2048, 4096), 6  # 192 MiB.
CATALOG = "10.0.0.2:7070"


def sharded(seed, dimension):
    mesh = init_device_mesh("cpu", [dist.get_world_size()])
    first = torch.rand(SHAPE, generator=torch.Generator().manual_seed(seed))
    return {
        f"w{i}": distribute_tensor(first + i, mesh, [Shard(dimension)], src_data_rank=None)
        for i in range(TENSORS)
    }


def save(step):
    shardkeep.connect(CATALOG, timeout=90).save(f"run/step-{step}", sharded(step, 0))


def load(step):
    state = sharded(0, 1)
    shardkeep.connect(CATALOG, timeout=90).load(f"run/step-{step}", state)
    for key, expected in sharded(step, 1).items():
        assert torch.equal(state[key].to_local(), expected.to_local()), key


class Cluster:
    def __init__(self, folder, cleanup):
        self._folder, self._cleanup, self._disks = folder, cleanup, 0
        host = Host(1)
        seaweed = Seaweed(folder / "seaweed", host.ip, host.under)
        self._bucket = cleanup.enter_context(seaweed).new_prefix()
        self._start_catalog()
        # Slow links make a transfer last long enough to be interrupted.
        self.hosts = [Host(number, "400mbit") for number in (3, 4, 5)]
        self._data = [self._start_data_server(host) for host in self.hosts]

    def _start(self, host, *flags):
        """Always on an empty disk."""
        self._disks += 1
        root, flags = self._folder / f"disk-{self._disks}", (*self._bucket.flags(), *flags)
        listen = f"{host.ip}:7070"
        server = Server(
            root, "--insecure", *flags, under=host.under, env=environment(), listen=listen
        )
        self._cleanup.callback(server.kill)
        return server

    def _start_catalog(self):
        self._catalog_host = Host(2)
        self._start(self._catalog_host, "--role", "catalog")

    def _start_data_server(self, host):
        return self._start(host, "--role", "data", "--catalog", CATALOG)

    @contextlib.contextmanager
    def kill_a_data_server(self, which):
        self._data[which].kill()
        yield
        self._data[which] = self._start_data_server(self.hosts[which])

    @contextlib.contextmanager
    def cut_off_a_data_server(self, which):
        self.hosts[which].cut_off()
        yield
        self.hosts[which].reconnect()

    @contextlib.contextmanager
    def replace_the_catalog(self, _):
        """The old one runs on, unreachable, and a new host takes its address."""
        self._catalog_host.cut_off()
        self._start_catalog()
        yield


def strike(cluster, ranks, fault, world_size, work, step):
    store = shardkeep.connect(CATALOG)
    wait_until(lambda: len(store.status().data_servers) == 3, "all have registered")
    before, started = [host.traffic_bytes() for host in cluster.hosts], time.monotonic()

    def moved():
        return [host.traffic_bytes() - it for host, it in zip(cluster.hosts, before, strict=True)]

    with ThreadPoolExecutor() as pool:
        job = pool.submit(ranks.run, world_size, work, step, seconds=240)
        wait_until(lambda: max(moved()) > 16 * MIB or job.done(), "bytes are moving", 120)
        assert store.status().operations, f"the fault came too late: {job.result()}"
        with fault(max(range(3), key=moved().__getitem__)):
            job.result()
    print(f"{work.__name__} survived {fault.__name__} in {time.monotonic() - started:.0f} s")


def main(folder):
    make_switch()
    with contextlib.ExitStack() as cleanup:
        cluster = Cluster(folder, cleanup)
        ranks = cleanup.enter_context(contextlib.closing(Ranks()))
        faults = cluster.kill_a_data_server, cluster.cut_off_a_data_server
        for step, fault in enumerate([*faults, cluster.replace_the_catalog], start=1):
            for world_size, work in (4, save), (3, load):
                strike(cluster, ranks, fault, world_size, work, step)
                ranks.close()  # New ranks bear no grudge against the server that failed.
        store = shardkeep.connect(CATALOG)
        assert [it.step for it in store.list("run")] == [1, 2, 3]
        assert store.verify().damage == []
        ranks.run(3, load, 1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
