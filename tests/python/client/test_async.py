"""Background saves."""

import concurrent.futures
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardkeep
from compare import assert_same
from interruptions import interruptible
from layouts import LAYOUTS, WIDTH, local_contents
from servers import wait_until
from shardkeep._calls import background


@pytest.fixture
def who(run):
    """Rank 0 of two. Its saves stay pending until the test lets rank 1 arrive."""
    return {"rank": 0, "world_size": 2, "job_id": run}


def arrive(server, name, who):
    """Saves as rank 1. It gets a queue of its own, as it would in a process of its own."""
    store = shardkeep.connect(server.address, timeout=10)
    store._queue = background.SaveQueue()
    store.save(name, {}, **who | {"rank": 1})


def test_later_changes_never_reach_the_checkpoint(server, store, name, who):
    def make_state():
        whole = torch.arange(12.0).view(3, 4)
        return {
            "large": torch.arange(10_000_000),  # Copied in parts, by several threads.
            "strided": whole.t()[1:],
            "tied": [whole, whole],
            "conjugate": interruptible(1j),
            "log": [1, 2],
        }

    state = make_state()
    future = store.async_save(name, state, **who)
    for tensor in state["large"], state["tied"][0], state["conjugate"]:
        tensor.zero_()
    state["log"].append(3)
    assert not future.done()
    arrive(server, name, who)
    assert future.result().checkpoint.name == name
    assert_same(store.read(name), make_state())


def test_saves_commit_in_order(store, run):
    for step in range(6):
        store.async_save(f"{run}/{step}", {"w": torch.rand(1 if step % 2 else 2_000_000)})
    store.save(f"{run}/6", {})
    assert [info.step for info in store.list(run)] == list(range(7))


def test_a_third_save_waits_for_the_first(server, store, run, who):
    first = store.async_save(f"{run}/1", {"w": torch.ones(1)}, **who)
    store.async_save(f"{run}/2", {"w": torch.ones(1)}, **who)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        third = pool.submit(store.async_save, f"{run}/3", {"w": torch.ones(1)}, **who)
        assert not concurrent.futures.wait([third], timeout=0.3).done
        arrive(server, f"{run}/1", who)
        third.result()
    assert first.result().checkpoint.step == 1
    for step in 2, 3:
        arrive(server, f"{run}/{step}", who)
    store.wait()
    assert len(store.list(run)) == 3


def test_a_failure_that_was_looked_at_is_not_raised_again(store, run, name):
    store.save(name, {})
    with pytest.raises(shardkeep.AlreadyExistsError):
        store.async_save(name, {}).result()
    assert store.save(f"{run}/next", {}).checkpoint.name == f"{run}/next"


@pytest.mark.parametrize("call", ["save", "async_save", "wait", "close"])
def test_a_failure_that_nobody_looked_at_is_raised_by_the_next_call(store, run, name, call):
    store.save(name, {})
    concurrent.futures.wait([store.async_save(name, {})])
    with pytest.raises(shardkeep.AlreadyExistsError, match=name):
        getattr(store, call)(*((f"{run}/next", {}) if "save" in call else ()))


EXITS_AT_ONCE = """
import sys, torch, shardkeep
store = shardkeep.connect(sys.argv[1])
store.async_save(sys.argv[2], {"w": torch.ones(20_000_000)})
"""


def test_exit_waits_for_saves_and_reports_a_failure(store, name):
    command = [sys.executable, "-c", EXITS_AT_ONCE, store.address, name]
    subprocess.run(command, check=True)
    assert store.info(name).logical_bytes == 80_000_000
    again = subprocess.run(command, capture_output=True, text=True)
    assert again.returncode == 1
    assert f"{name!r} was not saved" in again.stderr


def test_200_saves_leave_no_threads_descriptors_or_buffers_behind(own_server, run, monkeypatch):
    def usage():
        pids = os.getpid(), own_server.process.pid
        return [
            len(os.listdir(Path("/proc", str(p), kind))) for p in pids for kind in ("task", "fd")
        ]

    def save(steps):
        for step in steps:
            store.async_save(f"{run}/{step % 3}", {"w": state.add_(1)}, overwrite=True)
        store.wait()

    allocate, allocations = background._allocate, []
    monkeypatch.setattr(
        background,
        "_allocate",
        lambda *args: allocations.append(args) or allocate(*args),
    )
    store, state = shardkeep.connect(own_server.address), torch.zeros(100_000)
    save(range(20))
    before = usage()
    save(range(20, 220))
    # gRPC's pools breathe. A leak would add one or more for each save.
    wait_until(
        lambda: all(now <= then + 8 for now, then in zip(usage(), before, strict=True)),
        f"usage is back to {before}",
        seconds=20,
    )
    assert len(allocations) <= 2
    assert_same(store.read(f"{run}/latest"), {"w": torch.full([100_000], 220.0)})


def train_while_saving(address, run):
    store, job, snapshots = shardkeep.connect(address, timeout=60), LAYOUTS["fsdp2"](seed=0), []
    for step in range(12):
        job.native["model"](torch.randn(3, WIDTH)).sum().backward()
        # Ranks save on different sides of a collective.
        if (step + dist.get_rank()) % 2:
            dist.all_reduce(torch.ones(1))
        store.async_save(f"{run}/{step}", job.native)
        if not (step + dist.get_rank()) % 2:
            dist.all_reduce(torch.ones(1))
        snapshots.append(local_contents(job.for_dcp()))
        job.native["optimizer"].step()
    store.wait()
    for step in 0, 5, 11:
        store.load(f"{run}/{step}", job.native)
        assert_same(local_contents(job.for_dcp()), snapshots[step])


def test_saves_interleave_with_the_collectives_of_training(ranks, store, run):
    ranks.run(3, train_while_saving, store.address, run)
    assert [info.step for info in store.list(run)] == list(range(12))


def test_a_data_loader_may_fork_its_workers_while_saves_are_pending(store, run):
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
    state = {"w": torch.zeros(2_000_000)}
    for step in range(3):
        store.async_save(f"{run}/{step}", state)
        state["w"] += sum(loader)
    store.wait()
    for step in range(3):
        assert_same(store.read(f"{run}/{step}"), {"w": torch.full([2_000_000], 6.0 * step)})
