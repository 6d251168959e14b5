"""JAX's saves and loads beside Orbax's, on one disk: 1 GiB in 64 arrays, and 5,000 small arrays.

JAX runs in a process of its own, with two CPU devices. Both sides load into `ShapeDtypeStruct`s.
Orbax compresses by default, so the large arrays are also timed with that turned off.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from bench.crew import Crew
from bench.harness import (
    TCP_ONLY,
    Row,
    Sample,
    Server,
    clear,
    drop_cache,
    interleave,
    scratch,
    timed,
)

import shardkeep

ORBAX, UNCOMPRESSED = "Orbax", "Orbax, uncompressed"
# How many arrays there are, and their shape.
DENSE, SMALL = (64, (2048, 4096)), (5000, (4096,))


class Trainer:
    """Holds a tree of bf16 arrays, and times a save or load of it by Orbax or by a server."""

    def __init__(self, _rank: int, folder: Path, addresses: dict[str, str]) -> None:
        os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
        import jax
        import orbax.checkpoint as ocp

        import shardkeep.jax

        self._jax, self._ocp, self._folder = jax, ocp, folder
        self._orbax = {
            who: ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=who == ORBAX))
            for who in (ORBAX, UNCOMPRESSED)
        }
        self._stores = {who: shardkeep.connect(address) for who, address in addresses.items()}

    def make(self, count: int, shape: tuple[int, ...]) -> None:
        jax = self._jax
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x"))
        normal = np.random.default_rng(0).standard_normal(shape, np.float32)
        first = (normal * 0.02).astype(jax.numpy.bfloat16)
        self._tree = {f"w{i}": jax.device_put(np.roll(first, i), rows) for i in range(count)}
        self._like = dict.fromkeys(
            self._tree, jax.ShapeDtypeStruct(shape, first.dtype, sharding=rows)
        )
        self._restore_args = self._ocp.checkpoint_utils.construct_restore_args(self._like)

    def save(self, who: str) -> Sample:
        """With no earlier checkpoint, so that no piece can be reused."""
        if who in self._orbax:
            shutil.rmtree(self._folder / who, ignore_errors=True)
            return timed(lambda: self._orbax[who].save(self._folder / who, self._tree))
        clear(self._stores[who], "run")
        return timed(lambda: shardkeep.jax.save(self._stores[who], "run/1", self._tree))

    def _load(self, who: str) -> Any:
        if who in self._orbax:
            arguments = self._ocp.args.PyTreeRestore(self._like, self._restore_args)
            return self._orbax[who].restore(self._folder / who, args=arguments)
        return shardkeep.jax.load(self._stores[who], "run/1", self._like)

    def load(self, who: str) -> Sample:
        # Every load fills new memory. A virtual machine gives idle memory back to its host, and
        # getting it again can take longer than the load. So use as much just before.
        np.ones(sum(it.nbytes for it in self._tree.values()), np.uint8)
        loaded = []
        sample = timed(lambda: loaded.append(self._jax.block_until_ready(self._load(who))))
        last = next(reversed(self._tree))
        if np.asarray(loaded[0][last]).tobytes() != np.asarray(self._tree[last]).tobytes():
            raise RuntimeError(f"{who} loaded something else")
        return sample

    def load_cold(self, who: str) -> Sample:
        """Of a new checkpoint, since the server remembers what has been read."""
        self.save(who)
        os.sync()
        drop_cache(self._folder / who)
        return self.load(who)


def run(rounds: int) -> Iterator[Row]:
    with (
        scratch() as folder,
        Server(folder / "TCP", TCP_ONLY) as tcp,
        Server(folder / "same host") as host,
    ):
        ours = {"TCP": tcp.address, "same host": host.address}
        with Crew(1, Trainer, folder, ours) as crew:

            def compare(
                work: str, method: str, theirs: list[str], target: float, rounds: int
            ) -> Iterator[Row]:
                contenders = {
                    who: lambda who=who: crew.call(method, who)[0] for who in (*ours, *theirs)
                }
                results = interleave(f"JAX: {work}", rounds, contenders)
                yield from results.times()
                for peer in theirs:
                    at_least = target if peer == ORBAX else None
                    yield from (results.speedup(who, peer, at_least) for who in ours)

            # Orbax takes seconds for each of these, so they get fewer rounds.
            both, some, few = [ORBAX, UNCOMPRESSED], min(rounds, 3), min(rounds, 2)
            crew.call("make", *DENSE)
            yield from compare("save 1 GiB", "save", both, 1.5, some)
            yield from compare("load 1 GiB, warm", "load", both, 1.5, some)
            yield from compare("load 1 GiB, cold", "load_cold", both, 1.5, some)
            crew.call("make", *SMALL)
            yield from compare("save 5,000 x 8 KiB", "save", [ORBAX], 5, few)
            yield from compare("load 5,000 x 8 KiB", "load", [ORBAX], 5, few)
