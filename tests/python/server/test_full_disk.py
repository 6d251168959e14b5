"""On a file system that is really full, saves fail clearly and the way out stays open."""

import contextlib
import itertools
import shlex
import subprocess
from pathlib import Path

import pytest
import torch

import shardkeep
from namespaces import beside, unshare

pytestmark = pytest.mark.usefixtures("either_channel")


def state_of(step):
    return {"w": torch.full([4 << 20], step, dtype=torch.int32)}


@pytest.fixture
def small_disk(tmp_path):
    """A process in whose mount namespace the data directory is a file system of 128 MiB."""
    (data := tmp_path / "server/data").mkdir(parents=True)
    mounted = unshare("--mount", f"mount -t tmpfs -o size=128m tmpfs {shlex.quote(str(data))}")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*mounted, "sh", "-c", "echo; read _"], **pipes) as holder:
        holder.stdout.readline()
        yield holder


def fill(path):
    with contextlib.suppress(OSError), path.open("ab", buffering=0) as filler:
        for _ in range(129):
            filler.write(bytes(1 << 20))


@pytest.mark.parametrize("by_another_program", [False, True])
def test_loads_rm_and_gc_work_on_a_full_disk(start_server, small_disk, by_another_program):
    server = start_server("--lease-seconds", "0.01", under=beside(small_disk, "--mount"))
    store = shardkeep.connect(server.address, timeout=30)
    with pytest.raises(shardkeep.ResourceExhaustedError, match=r"disk is full.*shardkeep gc"):
        for steps in itertools.count():
            store.save(f"run/step-{steps}", state_of(steps))
            assert steps < 8
    if by_another_program:
        store.gc()
        fill(Path(f"/proc/{small_disk.pid}/root{server.data_dir}/filler"))
        assert store.status().free_bytes == 0
    with pytest.raises(shardkeep.ResourceExhaustedError):
        store.save("run/step-0", state_of(100), overwrite=True)

    server.kill()
    server.start()
    assert [it.step for it in store.list("run")] == list(range(steps))
    for step in range(steps):
        assert torch.equal(store.read(f"run/step-{step}")["w"], state_of(step)["w"])
    for step in 0, 1, 2:
        store.delete(f"run/step-{step}")
    store.gc()
    store.save("run/step-100", state_of(100))
    assert torch.equal(store.read("run/latest")["w"], state_of(100)["w"])
    assert store.status().read_only_reason == ""
    server.stop()
