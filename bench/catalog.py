"""A catalog of 10,000 checkpoints beside one of 100."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from bench.harness import Row, Sample, Server, interleave, scratch, timed

import shardkeep

PAGE, CALLS = 100, 200


def fill(folder: Path, checkpoints: int) -> None:
    """Real saves: one page of them in one run, and the rest in another."""
    with Server(folder) as server, shardkeep.connect(server.address) as store:
        for step in range(checkpoints):
            store.save(f"{'page' if step < PAGE else 'run'}/{step}", {"w": torch.tensor([step])})


def run(rounds: int) -> Iterator[Row]:
    with scratch() as folder, contextlib.ExitStack() as servers:
        fill(folder / "few", PAGE)
        fill(folder / "many", 10_000)
        starts = []
        for _ in range(rounds):
            began = time.perf_counter()
            with Server(folder / "many"):
                starts.append(time.perf_counter() - began)
        yield Row("10,000 checkpoints", "start-up", "s", starts, at_most=2)

        few, many = (
            shardkeep.connect(servers.enter_context(Server(folder / name)).address)
            for name in ("few", "many")
        )

        def repeated(call: Callable[[str], object], run: str) -> Callable[[], Sample]:
            return lambda: timed(lambda: [call(run) for _ in range(CALLS)])

        for what, small, large in (
            ("latest", repeated(few.latest, "page"), repeated(many.latest, "run")),
            ("a page of ls", repeated(few.list, "page"), repeated(many.list, "page")),
        ):
            ratios = interleave("", rounds, {"few": small, "many": large}).speedup("few", "many")
            yield Row("10,000 checkpoints", f"{what}: time to that with 100", "x", ratios.values)

        steps = itertools.count(10_000)

        def retained(store: shardkeep.Store, run: str) -> Callable[[], Sample]:
            """Under a policy that keeps all that is there, and only the last of what follows."""
            store.set_retention(run, keep_last=1, keep_every_steps=1)
            state = {"w": torch.ones(1)}
            return repeated(lambda _: store.save(f"{run}/{next(steps)}-new", state), run)

        contenders = {"few": retained(few, "page"), "many": retained(many, "run")}
        ratios = interleave("", rounds, contenders).speedup("few", "many").values
        yield Row(
            "10,000 checkpoints", "a save under retention: time to that with 100", "x", ratios
        )
