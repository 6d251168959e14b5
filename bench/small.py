"""20,000 tensors of 8 KiB, and how long `async_save` keeps training waiting."""

from collections.abc import Iterator

import torch
from bench.contenders import Dcp, Ours
from bench.harness import (
    TCP_ONLY,
    Row,
    Server,
    interleave,
    scratch,
    timed,
    weights,
)


def run(rounds: int) -> Iterator[Row]:
    state = weights(20_000, (4096,))
    with scratch() as folder, Server(folder / "data", TCP_ONLY) as server:
        ours, theirs = Ours(server, state), Dcp(folder / "dcp", state)
        for work, native, drop_in, peer in (
            ("Save 20,000 x 8 KiB", ours.save, ours.drop_in_save, theirs.save),
            ("Load 20,000 x 8 KiB", ours.load, ours.drop_in_load, theirs.load),
        ):
            results = interleave(work, rounds, {"native": native, "drop-in": drop_in, "DCP": peer})
            yield from results.times()
            yield results.speedup("native", "DCP", 10)
            yield results.speedup("drop-in", "DCP", 2)

        stalls = interleave(
            "Stall, 20,000 x 8 KiB",
            rounds,
            {"native": ours.stall, "DCP": theirs.stall},
        )
        yield from stalls.times()
        yield stalls.speedup("native", "DCP", 5)

        dense = Ours(server, weights(64, (2048, 4096)))
        copies = [torch.zeros_like(tensor) for tensor in dense.state.values()]

        def copy() -> None:
            for target, tensor in zip(copies, dense.state.values(), strict=True):
                target.copy_(tensor)

        stalls = interleave(
            "Stall, 1 GiB",
            rounds,
            {
                "native": dense.stall,
                "DCP": Dcp(folder / "dcp", dense.state).stall,
                "memcpy": lambda: timed(copy),
            },
        )
        yield from stalls.times()
        yield stalls.speedup("native", "memcpy", round(1 / 1.2, 2))
