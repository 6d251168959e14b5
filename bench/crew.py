"""Processes that each hold an object, and whose methods are called together."""

import contextlib
import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

ANSWER_SECONDS = 300


def _serve(pipe: Connection, make: Callable[..., object], *arguments: object) -> None:
    torch.set_num_threads(1)
    member = make(*arguments)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(member, method)(*arguments))


class Crew(contextlib.AbstractContextManager["Crew"]):
    """`size` processes, each with its own `make(rank, *arguments)`."""

    def __init__(self, size: int, make: Callable[..., object], *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            given = (theirs, make, rank, *arguments)
            process = context.Process(target=_serve, args=given, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()

    def start(self, method: str, *arguments: object) -> None:
        for pipe in self._pipes:
            pipe.send((method, arguments))

    def finish(self) -> list[Any]:
        """Each member's result of the call that was started."""
        if not all(pipe.poll(ANSWER_SECONDS) for pipe in self._pipes):
            raise TimeoutError("a process of the benchmark does not answer")
        return [pipe.recv() for pipe in self._pipes]

    def call(self, method: str, *arguments: object) -> list[Any]:
        self.start(method, *arguments)
        return self.finish()
