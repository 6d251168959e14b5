"""Three data servers against one, each behind a slow link to the trainer. It needs root.

The catalog and SeaweedFS share a host, which has a switch that the others reach at full speed.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from bench.contenders import Ours
from bench.harness import MIB, TCP_ONLY, Row, Server, State, interleave, scratch, weights
from bench.links import shell
from tests.python.support.seaweed import MISSING, Prefix, Seaweed, environment, find_weed

# Slow enough that three links, and not the processors or SeaweedFS, are the limit.
MEGABITS = 200
BACK, FRONT = "198.18.78", "198.18.79"  # Set aside for benchmarks by RFC 2544.
STORE_IP = f"{BACK}.1"


class Network(contextlib.ExitStack):
    """The trainer is this process. A host is the command that runs its arguments there."""

    def add_store_host(self) -> list[str]:
        self._store = self._namespace("s")
        shell(f"ip -n {self._store} link add switch mtu 9000 type bridge")
        self._address(f"-n {self._store}", "switch", f"{STORE_IP}/24")
        self._link_from_here(self._store, "trainer", f"{BACK}.254/24")
        shell(f"ip -n {self._store} link set trainer master switch up")
        return ["ip", "netns", "exec", self._store]

    def add_data_host(self, number: int) -> tuple[list[str], str]:
        """Also returns its address on the slow link."""
        name, ip = self._namespace(str(number)), f"{FRONT}.{4 * number + 2}"
        port = f"port{number} mtu 9000 netns {self._store}"
        shell(f"ip -n {name} link add back mtu 9000 type veth peer name {port}")
        shell(f"ip -n {self._store} link set port{number} master switch up")
        self._address(f"-n {name}", "back", f"{BACK}.{number + 2}/24")
        self._link_from_here(name, "front", f"{FRONT}.{4 * number + 1}/30")
        self._address(f"-n {name}", "front", f"{ip}/30")
        for where in f"qdisc add dev {name}", f"-n {name} qdisc add dev front":
            shell(f"tc {where} root tbf rate {MEGABITS}mbit burst 2mb latency 20ms")
        return ["ip", "netns", "exec", name], ip

    def _namespace(self, suffix: str) -> str:
        name = f"sk{os.getpid()}c{suffix}"
        shell(f"ip netns add {name}")
        self.callback(shell, f"ip netns delete {name}")
        shell(f"ip -n {name} link set lo up")
        return name

    def _link_from_here(self, name: str, peer: str, address: str) -> None:
        shell(f"ip link add {name} mtu 9000 type veth peer name {peer} mtu 9000 netns {name}")
        self.callback(shell, f"ip link delete {name}")
        self._address("", name, address)

    @staticmethod
    def _address(where: str, device: str, address: str) -> None:
        shell(f"ip {where} address add {address} dev {device}")
        shell(f"ip {where} link set {device} up")


@contextlib.contextmanager
def cluster(
    folder: Path,
    prefix: Prefix,
    store_host: list[str],
    data_hosts: list[tuple[list[str], str]],
    state: State,
) -> Iterator[Ours]:
    folder.mkdir()
    flags = "--insecure", TCP_ONLY, *prefix.flags()
    with contextlib.ExitStack() as servers:
        catalog = servers.enter_context(
            Server(folder / "catalog", *flags, "--role", "catalog", host=STORE_IP, under=store_host)
        )
        role = "--role", "data", "--catalog", catalog.address
        for i, (host, ip) in enumerate(data_hosts):
            servers.enter_context(Server(folder / f"data{i}", *flags, *role, host=ip, under=host))
        ours = Ours(catalog, state)
        time.sleep(2)  # Two heartbeats, by which each knows of the others.
        if len(ours.store.status().data_servers) != len(data_hosts):
            raise RuntimeError("a data server did not register")
        yield ours


def compare(folder: Path, rounds: int) -> Iterator[Row]:
    state = weights(32, (2048, 4096))
    with Network() as network:
        store_host = network.add_store_host()
        hosts = [network.add_data_host(number) for number in range(4)]
        with (
            Seaweed(folder / "seaweed", STORE_IP, store_host) as seaweed,
            cluster(folder / "one", seaweed.new_prefix(), store_host, hosts[:1], state) as one,
            cluster(folder / "three", seaweed.new_prefix(), store_host, hosts[1:], state) as three,
        ):
            for work, a, b in ("Save", three.save, one.save), ("Load", three.load, one.load):
                contenders = {"3 data servers": a, "1 data server": b}
                results = interleave(f"{work} 512 MiB, {MEGABITS} Mbit/s", rounds, contenders)
                yield from (row for row in results.rates(512 * MIB) if row.unit == "GB/s")
                yield results.speedup(*contenders, 2.5)


def run(rounds: int) -> Iterator[Row]:
    if not find_weed():
        print(f"Skipped the cluster: it {MISSING}", file=sys.stderr)
        return
    with mock.patch.dict(os.environ, environment(), clear=True), scratch() as folder:
        try:
            yield from compare(folder, min(rounds, 3))
        except subprocess.CalledProcessError as error:
            print(f"Skipped the cluster: {' '.join(error.cmd)}: {error.stderr!r}", file=sys.stderr)
