"""What ten times the bytes, the tensors or the ranks costs."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from bench.contenders import Ours
from bench.harness import (
    TCP_ONLY,
    Row,
    Sample,
    Server,
    interleave,
    process_figure,
    run_program,
    scratch,
    weights,
)


def tenfold(
    what: str, rounds: int, small: Callable[[], Sample], large: Callable[[], Sample]
) -> Row:
    results = interleave("", rounds, {"small": small, "large": large})
    return Row("Ten times as much", what, "x", results.speedup("small", "large").values, at_most=12)


def added_mib(work: Callable[[], object]) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    before = process_figure(os.getpid(), "status", "VmRSS")
    work()
    return (process_figure(os.getpid(), "status", "VmHWM") - before) / 1024


def run(rounds: int) -> Iterator[Row]:
    for what, count, shape in ("bytes", 16, (2048, 4096)), ("tensors", 4000, (512,)):
        with (
            scratch() as folder,
            Server(folder / "small", TCP_ONLY) as small_server,
            Server(folder / "large", TCP_ONLY) as large_server,
        ):
            small = Ours(small_server, weights(count, shape))
            large = Ours(large_server, weights(10 * count, shape))
            yield tenfold(f"{what}: time to save", rounds, small.save, large.save)
            yield tenfold(f"{what}: time to load", rounds, small.load, large.load)
            if what != "bytes":
                continue
            for size, ours in ("256 MiB", small), ("2.5 GiB", large):
                added = [max(added_mib(ours.save), added_mib(ours.load))]
                yield Row(f"Save and load {size}", "the client adds", "MiB", added)
                yield Row(
                    f"Save and load {size}", "the server's peak", "MiB", [ours.server.peak_mib()]
                )

    def planner(ranks: int) -> Callable[[], Sample]:
        return lambda: Sample(*run_program("bench-parts", "planner", ranks))

    yield tenfold("ranks: time to plan", rounds, planner(200), planner(2000))
