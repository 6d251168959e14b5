"""Export and import of 4 GiB in 2-D tiles, beside DCP's consolidation and a plain save.

It needs memory for the checkpoint, and disk for four copies.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from bench.contenders import Ours
from bench.harness import (
    MIB,
    PROGRAMS,
    Row,
    Sample,
    Server,
    State,
    clear,
    interleave,
    scratch,
    timed,
    weights,
)
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files

import shardkeep

SIDE = 8192
TENSORS = 32
TENSOR_MIB = 2 * SIDE * SIDE // MIB
MOST_ROUNDS = 3

# A child's peak memory starts from its parent's, so a small process stands in between.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


class Command:
    """Runs `shardkeep`, and remembers the peak memory of each run."""

    def __init__(self, server: Server) -> None:
        self._words = [PROGRAMS / "shardkeep", "--server", server.address]
        self.peaks_mib: list[float] = []

    def __call__(self, *words: object) -> Sample:
        launch = [sys.executable, "-c", _LAUNCHER, *self._words, *map(str, words)]
        output = subprocess.check_output(
            launch, env=os.environ | {"SHARDKEEP_PYTHON": sys.executable}
        )
        seconds, peak_mib = map(float, output.split())
        self.peaks_mib.append(peak_mib)
        return Sample(seconds)


def tiled(tensor: torch.Tensor) -> torch.Tensor:
    half = SIDE // 2
    return shardkeep.LocalShardsContainer(
        shardkeep.Shard(tensor[row : row + half, col : col + half], tensor.shape, (row, col))
        for row in (0, half)
        for col in (0, half)
    )


def exports(rounds: int, server: Server, state: State, hf: Path) -> Iterator[Row]:
    """Leaves an export in `hf`."""
    store, command = shardkeep.connect(server.address), Command(server)
    store.save("run/tiles", {key: tiled(tensor) for key, tensor in state.items()})
    parts, out = hf.with_name("parts"), hf.with_name("consolidated")
    store.export("run/tiles", parts, "hf", sharded=True)

    def ours() -> Sample:
        shutil.rmtree(hf, ignore_errors=True)
        return command("export", "run/tiles", hf, "--format=hf", "--max-shard-size=1GiB")

    def theirs(sync: bool = False) -> Sample:
        """Into the same files as ours, with a thread for each core. Only we sync by default."""
        weight_map = json.loads((hf / "model.safetensors.index.json").read_text())["weight_map"]
        numbers = {key: int(name.split("-")[1]) for key, name in weight_map.items()}
        threads = len(os.sched_getaffinity(0))
        out.mkdir()
        sample = timed(
            lambda: consolidate_safetensors_files(str(parts), str(out), numbers, threads)
        )
        if sync:
            sample = Sample(sample.seconds + timed(os.sync).seconds)
        shutil.rmtree(out)
        return sample

    contenders = {"Shardkeep": ours, "DCP": theirs, "DCP and a sync": lambda: theirs(sync=True)}
    results = interleave("Export 4 GiB as hf", rounds, contenders)
    shutil.rmtree(parts)
    yield from results.rates(TENSORS * TENSOR_MIB * MIB)
    yield results.speedup("Shardkeep", "DCP", at_least=2)
    yield results.speedup("Shardkeep", "DCP and a sync")
    yield Row(results.work, "peak memory of the command", "MiB", command.peaks_mib, at_most=512)


def imports(rounds: int, server: Server, state: State, hf: Path) -> Iterator[Row]:
    saver, command = Ours(server, state), Command(server)

    def import_() -> Sample:
        clear(saver.store, "run")
        return command("import", hf, "run/1")

    results = interleave("Import 4 GiB of hf", rounds, {"import": import_, "save": saver.save})
    yield from results.rates(TENSORS * TENSOR_MIB * MIB)
    yield results.speedup("import", "save", at_least=0.7)


def pickles(server: Server, state: State, folder: Path) -> Iterator[Row]:
    store = shardkeep.connect(server.address)
    writers = {"torch": torch.save, "dcp": lambda what, path: dcp.save(what, checkpoint_id=path)}
    for name, write in writers.items():
        command = Command(server)
        for what in ({"w": torch.ones(1)}, state):
            clear(store, "run")
            folder.mkdir()
            write(what, folder / "saved")
            command("import", folder / "saved", "run/1")
            shutil.rmtree(folder)
        added = (command.peaks_mib[1] - command.peaks_mib[0]) / TENSOR_MIB
        yield Row(
            f"Import 4 GiB of {name}", "memory over a 4-byte import", "tensors", [added], at_most=1
        )


def run(rounds: int) -> Iterator[Row]:
    state, rounds = weights(TENSORS, (SIDE, SIDE)), min(rounds, MOST_ROUNDS)
    # Space can be reclaimed one lease after the start.
    with scratch() as folder, Server(folder / "store", "--lease-seconds", 10) as server:
        yield from exports(rounds, server, state, folder / "hf")
        yield from imports(rounds, server, state, folder / "hf")
        shutil.rmtree(folder / "hf")
        yield from pickles(server, state, folder / "pickles")
