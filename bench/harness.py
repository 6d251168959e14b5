"""Servers to measure against, and the way that contenders are timed side by side."""

import contextlib
import os
import statistics
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

import shardkeep

PROGRAMS = Path(__file__).parent.parent / "build/release/bin"
SERVER = Path(sysconfig.get_path("scripts"), "shardkeep-server")
MIB, GIB = 1 << 20, 1 << 30
TCP_ONLY = "--no-same-host"

State = dict[str, torch.Tensor]


@dataclass
class Sample:
    seconds: float
    cpu_seconds: float | None = None
    server_cpu_seconds: float | None = None


@dataclass
class Row:
    """One figure. `values` has one for each round, and a ratio's are taken round by round."""

    work: str
    what: str
    unit: str
    values: Sequence[float]
    at_least: float | None = None
    at_most: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.values)


@dataclass
class Results:
    """What `interleave` measured, as rows."""

    work: str
    samples: dict[str, list[Sample]] = field(default_factory=dict)

    def seconds(self, name: str) -> list[float]:
        return [sample.seconds for sample in self.samples[name]]

    def times(self) -> Iterator[Row]:
        for name in self.samples:
            yield Row(self.work, name, "ms", [1000 * seconds for seconds in self.seconds(name)])

    def rates(self, size_bytes: int) -> Iterator[Row]:
        for name, samples in self.samples.items():
            yield Row(self.work, name, "GB/s", [size_bytes / 1e9 / it.seconds for it in samples])
            if cpu := [it.cpu_seconds * 1e9 / size_bytes for it in samples if it.cpu_seconds]:
                yield Row(self.work, name, "CPU s/GB", cpu)

    def speedup(self, ours: str, theirs: str, at_least: float | None = None) -> Row:
        ratios = [b / a for a, b in zip(self.seconds(ours), self.seconds(theirs), strict=True)]
        return Row(self.work, f"{ours} against {theirs}", "x", ratios, at_least)

    def server_cpu(self, name: str, size_bytes: int, at_most: float | None = None) -> Row:
        used = [(it.server_cpu_seconds or 0) * 1e9 / size_bytes for it in self.samples[name]]
        return Row(self.work, f"{name}: the server alone", "CPU s/GB", used, at_most=at_most)

    def cpu_ratio(self, ours: str, theirs: str, at_most: float | None = None) -> Row:
        pairs = zip(self.samples[ours], self.samples[theirs], strict=True)
        ratios = [
            a.cpu_seconds / b.cpu_seconds for a, b in pairs if a.cpu_seconds and b.cpu_seconds
        ]
        return Row(self.work, f"{ours}: CPU to that of {theirs}", "x", ratios, at_most=at_most)

    def pick(self, choose: Callable[..., str], *names: str) -> str:
        """The contender whose median time `choose`, min or max, prefers."""
        return choose(names, key=lambda name: statistics.median(self.seconds(name)))


def interleave(work: str, rounds: int, contenders: Mapping[str, Callable[[], Sample]]) -> Results:
    """Runs each contender once a round, after a round that warms up. The order rotates."""
    results = Results(work, {name: [] for name in contenders})
    names = list(contenders)
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            os.sync()
            sample = contenders[name]()
            if turn > 0:
                results.samples[name].append(sample)
    return results


def process_figure(pid: int, file: str, name: str) -> int:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def timed(work: Callable[[], object], server: "Server | None" = None) -> Sample:
    """The CPU time is this process's and the server's together."""

    def server_cpu() -> float:
        return server.cpu_seconds() if server else 0

    def wait_for_gpu() -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    wait_for_gpu()
    own, served, start = time.process_time(), server_cpu(), time.perf_counter()
    work()
    wait_for_gpu()
    seconds, served = time.perf_counter() - start, server_cpu() - served
    return Sample(seconds, time.process_time() - own + served, served)


def run_program(name: str, *arguments: object) -> list[float]:
    output = subprocess.check_output([PROGRAMS / name, *map(str, arguments)])
    return [float(word) for word in output.split()]


def drop_cache(folder: Path) -> None:
    for path in folder.rglob("*"):
        with contextlib.suppress(IsADirectoryError, FileNotFoundError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="shardkeep-bench-") as folder:
        yield Path(folder)


def weights(count: int, shape: Sequence[int]) -> State:
    first = (torch.randn(shape) * 0.02).bfloat16()
    return {f"layers.{i}.weight": first.roll(i) for i in range(count)}


def refresh(state: State) -> None:
    """Changes every element, so that no piece can be reused."""
    for tensor in state.values():
        tensor.view(torch.int16).add_(1)


class Server(contextlib.AbstractContextManager["Server"]):
    """A server process with its data in `folder`. `under` is a command to run it with."""

    def __init__(
        self, folder: Path, *flags: object, host: str = "127.0.0.1", under: Sequence[str] = ()
    ) -> None:
        self.folder = folder
        ready = folder.with_suffix(".address")
        ready.unlink(missing_ok=True)
        command = [*under, SERVER, "--data-dir", folder, *flags]
        command += ["--listen", f"{host}:0", "--address-file", ready, "--log-level", "error"]
        self._process = subprocess.Popen([str(word) for word in command])
        self.pid = self._process.pid
        while not ready.exists():
            if self._process.poll() is not None:
                raise RuntimeError("the server did not start")
            time.sleep(0.001)
        self.address = ready.read_text().strip()

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.wait()

    def cpu_seconds(self) -> float:
        """By the process's CPU clock, whose id is made as clock_getcpuclockid makes it."""
        return time.clock_gettime(~self.pid << 3 | 2)

    def peak_mib(self) -> float:
        return process_figure(self.pid, "status", "VmHWM") / 1024


def clear(store: shardkeep.Store, run: str) -> None:
    for checkpoint in store.list(run):
        store.delete(checkpoint.name)
    store.gc()
