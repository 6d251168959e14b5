"""The metadata of a large job: 1,024 ranks save 3,000 tiny shards each, and 768 ranks load them."""

import resource
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from bench.harness import MIB, PROGRAMS, TCP_ONLY, Row, Server, scratch

SAVERS, TENSORS, LOADERS = 1024, 3000, 768


def phases(
    server: Server, savers: int, tensors: int, row_bytes: int, saves: int, loaders: int
) -> Iterator[tuple[str, float]]:
    """Runs a job in the run "job", and gives each phase's seconds as it ends."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sizes = map(str, (savers, tensors, row_bytes, saves, loaders))
    command = [str(PROGRAMS / "bench-job"), server.address, *sizes]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout
        for line in job.stdout:
            name, seconds = line.split()
            yield name, float(seconds)
    if job.returncode:
        raise subprocess.CalledProcessError(job.returncode, command)


def run(rounds: int) -> Iterator[Row]:
    seconds, peaks, cpu = defaultdict(list), defaultdict(list), defaultdict(list)
    with scratch() as folder, Server(folder / "data", TCP_ONLY) as server:
        used = 0.0
        for name, taken in phases(server, SAVERS, TENSORS, 8, 1 + min(rounds, 3), LOADERS):
            seconds[name].append(taken)
            peaks[name].append(server.peak_mib())
            cpu[name].append(server.cpu_seconds() - used)
            used += cpu[name][-1]
            Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # Starts the peak afresh.
        manifests = [it.stat().st_size / MIB for it in (folder / "data/manifests").iterdir()]

    def rows(work: str, name: str, part: slice, limit: float | None = None) -> Iterator[Row]:
        work = f"1,024 x 3,000, {work}"
        yield Row(work, name, "s", seconds[name][part], at_most=limit)
        yield Row(work, f"{name}: the server's CPU", "s", cpu[name][part])
        yield Row(work, f"{name}: the server's peak", "MiB", peaks[name][part], at_most=1024)

    for name in "plan", "write", "commit":
        yield from rows("first save", name, slice(1))
    for name, limit in ("plan", 0.5), ("write", None), ("commit", 2):
        yield from rows("later saves", name, slice(1, None), limit)
    yield from rows("on 768 ranks", "load", slice(None))
    yield Row("1,024 x 3,000", "a manifest", "MiB", manifests)
