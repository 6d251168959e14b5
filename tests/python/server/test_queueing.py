"""Calls that wait for a busy server's streams are not late, and not stuck behind another job."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardkeep
from interruptions import interruptible, while_sending
from random_weights import MIB
from servers import wait_until

pytestmark = pytest.mark.usefixtures("either_channel")


@pytest.fixture
def store(start_server):
    return shardkeep.connect(start_server("--max-streams", "1").address, timeout=60)


def piece(value):
    """One whole piece that is read through Python."""
    return interruptible(value, size=2 * MIB // 8)


def slow_state(rank, pieces):
    return {f"rank{rank}.{i}": piece(100 * rank + i) for i in range(pieces)}


def wait_until_it_writes(store):
    def ranks():
        return [rank for save in store.status().operations for rank in save.ranks]

    wait_until(lambda: any(rank.done_bytes for rank in ranks()), "it writes")


def test_a_small_load_does_not_wait_for_all_of_a_large_save(store):
    def save(rank):
        store.save("big/a", slow_state(rank, 3), rank=rank, world_size=8, job_id="big")

    store.save("small/a", {"w": torch.ones(1000)})
    with ThreadPoolExecutor(8) as pool, while_sending(lambda: time.sleep(0.3)):
        ranks = pool.map(save, range(8))
        wait_until_it_writes(store)
        time.sleep(0.3)  # Every rank has queued.
        assert torch.equal(store.read("small/a")["w"], torch.ones(1000))
        awaited = [rank for it in store.status().operations for rank in it.waiting_for]
        list(ranks)
    assert len(awaited) >= 4


@pytest.mark.parametrize("kind", ["save", "load"])
def test_waiting_in_a_queue_that_moves_is_progress(store, kind):
    state = {"w": torch.rand(1000)}
    store.save("small/a", state)
    with ThreadPoolExecutor() as pool, while_sending(lambda: time.sleep(0.1)):
        ahead = pool.submit(store.save, "big/a", slow_state(0, 50))  # One turn of five seconds.
        wait_until_it_writes(store)
        if kind == "save":
            assert store.save("other/a", state, timeout=1).sent_bytes == 4000
        else:
            assert torch.equal(store.read("small/a", timeout=1)["w"], state["w"])
        ahead.result()
