"""A link with delay, and compression on slow links, which need root."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from bench.contenders import Ours
from bench.delay_line import DelayLine
from bench.harness import (
    MIB,
    TCP_ONLY,
    Row,
    Server,
    State,
    interleave,
    run_program,
    scratch,
    weights,
)
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import shardkeep

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEAR, FAR = "198.18.77.1", "198.18.77.2"  # Set aside for benchmarks by RFC 2544.


def shell(command: str) -> None:
    subprocess.run(command.split(), check=True, capture_output=True)


def size_of(state: State) -> int:
    return sum(tensor.nbytes for tensor in state.values())


@contextlib.contextmanager
def far_server(shaping: str) -> Iterator[Server]:
    """A server in a namespace of its own, with a queueing discipline on both ends of its link."""
    name = f"sk{os.getpid()}"
    shell(f"ip netns add {name}")
    try:
        shell(f"ip link add {name} mtu 9000 type veth peer name far mtu 9000 netns {name}")
        for where, device, address in ("", name, NEAR), (f"-n {name}", "far", FAR):
            shell(f"ip {where} address add {address}/30 dev {device}")
            shell(f"ip {where} link set {device} up")
            shell(f"tc {where} qdisc add dev {device} root {shaping}")
        there = ["ip", "netns", "exec", name]
        with (
            scratch() as folder,
            Server(folder / "far", "--insecure", host=FAR, under=there) as server,
        ):
            yield server
    finally:
        subprocess.run(["ip", "link", "delete", name], check=False)
        shell(f"ip netns delete {name}")


def delay(folder: Path, rounds: int) -> Iterator[Row]:
    state = weights(64, (2048, 4096))
    with (
        Server(folder / "delay", TCP_ONLY) as server,
        DelayLine(server.address, 0.01) as long_line,
        DelayLine(server.address, 0) as short_line,
    ):
        far = Ours(server, state, shardkeep.connect(long_line.address))
        near = Ours(server, state, shardkeep.connect(short_line.address))
        for work, a, b in ("Save", far.save, near.save), ("Load", far.load, near.load):
            contenders = {"10 ms": a, "no delay": b}
            results = interleave(f"{work} 1 GiB through a relay", rounds, contenders)
            yield from (row for row in results.rates(size_of(state)) if row.unit == "GB/s")
            yield results.speedup(*contenders)


def codec(folder: Path, state: State, rounds: int) -> Iterator[Row]:
    flat = torch.cat([tensor.flatten() for tensor in state.values()]).view(torch.uint8)
    size = len(flat) // (2 * MIB) * 2 * MIB
    flat[:size].numpy().tofile(folder / "weights")
    runs = [run_program("bench-parts", "codec", folder / "weights") for _ in range(rounds)]
    work = "Compress real bf16 weights"
    yield Row(work, "size left", "%", [100 * runs[0][2] / size], at_most=68)
    yield Row(work, "compress, one core", "GB/s", [size / 1e9 / it[0] for it in runs], at_least=1)
    yield Row(work, "decode and check, one core", "GB/s", [size / 1e9 / it[1] for it in runs], 1)


def slow_links(state: State, rounds: int) -> Iterator[Row]:
    for gigabits in 1, 4, 16:
        with far_server(f"tbf rate {gigabits}gbit burst 2mb latency 20ms") as server:
            ours = Ours(server, state)
            contenders = {"compressed": partial(ours.save, compress=True), "plain": ours.save}
            results = interleave(f"Save over {gigabits} Gbit/s", min(rounds, 3), contenders)
            yield results.speedup("compressed", "plain")


def run(rounds: int) -> Iterator[Row]:
    model = load_file(hf_hub_download(MODEL, "model.safetensors"))
    model = {key: tensor.bfloat16().clone() for key, tensor in model.items()}
    with scratch() as folder:
        yield from codec(folder, model, rounds)
        yield from delay(folder, rounds)
        try:
            yield from slow_links(model, rounds)
        except subprocess.CalledProcessError as error:
            print(f"Skipped a link: {' '.join(error.cmd)}: {error.stderr!r}", file=sys.stderr)
