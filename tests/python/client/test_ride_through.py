"""Saves and loads finish across broken connections and restarts, and repeat no durable work."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardkeep
from interruptions import interruptible, while_sending
from proxy import Proxy
from servers import wait_until
from wire import digest

pytestmark = pytest.mark.usefixtures("either_channel")

MIB = 1 << 20
SIZE = 64 * MIB
STATE = {
    key: torch.randn(SIZE // 8, generator=torch.Generator().manual_seed(seed))
    for seed, key in enumerate("ab")
}


@pytest.fixture
def proxy(own_server):
    proxy = Proxy(own_server)
    yield proxy
    proxy.close()
    assert proxy.faults == [], "a fault never happened"


@pytest.fixture
def store(proxy):
    return shardkeep.connect(proxy.address, timeout=60)


@pytest.fixture
def direct(own_server):
    return shardkeep.connect(own_server.address, timeout=60)


@pytest.fixture(params=["reset", "kill", "sigterm"])
def interrupt(request, proxy, own_server):
    def action(_chunk):
        proxy.reset()
        if request.param != "reset":
            own_server.kill() if request.param == "kill" else own_server.stop()
            own_server.start()

    return action


def assert_whole(store, name="run/a"):
    torch.testing.assert_close(store.read(name), STATE, rtol=0, atol=0)


def report_begins():
    """A piece's digest goes up twice: with the piece, and then in the report."""
    marker = digest(STATE["a"].numpy().tobytes()[: 2 * MIB])
    seen = []
    return lambda chunk: marker in chunk and (seen.append(None) or len(seen) == 2)


def something_was_logged(server):
    before = set(server.data_dir.glob("log/*"))
    return lambda _: set(server.data_dir.glob("log/*")) != before


def test_a_save_finishes_however_often_it_is_interrupted(proxy, store, direct, interrupt):
    for mark in 100, 5 * MIB, 40 * MIB:
        proxy.after_bytes("up", mark, interrupt)
    store.save("run/a", STATE)
    assert_whole(direct)


def test_sealed_packs_are_not_sent_again(proxy, store, direct, interrupt):
    proxy.once("up", report_begins(), interrupt)
    store.save("run/a", STATE)
    assert SIZE < proxy.passed_bytes["up"] < SIZE + MIB
    assert_whole(direct)


def test_only_a_sealed_pack_that_the_server_lost_is_sent_again(proxy, store, direct, own_server):
    lost_bytes = []

    def lose_a_pack(_chunk):
        proxy.reset()
        pack = min(own_server.data_dir.glob("packs/*"), key=lambda it: it.stat().st_size)
        lost_bytes.append(pack.stat().st_size)
        pack.unlink()

    proxy.once("up", report_begins(), lose_a_pack)
    store.save("run/a", STATE)
    assert proxy.passed_bytes["up"] == pytest.approx(SIZE + lost_bytes[0], abs=MIB)
    assert_whole(direct)


def test_a_lost_reply_is_resolved_by_asking_again(proxy, store, own_server, interrupt):
    proxy.once("down", something_was_logged(own_server), interrupt)
    store.save("run/a", STATE)
    assert proxy.passed_bytes["up"] < SIZE + MIB
    proxy.once("down", something_was_logged(own_server), interrupt)
    store.copy("run/a", "run/b")
    proxy.once("down", something_was_logged(own_server), interrupt)
    store.delete("run/a")
    assert [it.name for it in store.list("run")] == ["run/b"]
    assert_whole(store, "run/b")


def test_a_rank_that_had_finished_sends_nothing_more_after_a_restart(proxy, own_server, direct):
    slow_proxy = Proxy(own_server)
    slow_proxy.after_bytes("up", MIB, lambda _: slow_proxy.flowing.clear())

    def save(rank, via):
        store = shardkeep.connect(via.address, timeout=60)
        return store.save("run/a", STATE, rank=rank, world_size=2, job_id="job")

    def waiting_for():
        return [it.waiting_for for it in direct.status().operations if it.phase == "writing"]

    with ThreadPoolExecutor() as pool:
        saves = [pool.submit(save, 0, proxy), pool.submit(save, 1, slow_proxy)]
        wait_until(lambda: waiting_for() == [[1]], "rank 0 has reported")
        own_server.kill()
        own_server.start()
        slow_proxy.flowing.set()
        for future in saves:
            future.result()
    slow_proxy.close()
    assert SIZE / 2 < proxy.passed_bytes["up"] < SIZE / 2 + MIB
    assert_whole(direct)


def test_a_load_carries_on_with_the_version_that_it_began(proxy, store, direct, interrupt):
    direct.save("run/a", STATE)

    def replace_and_interrupt(chunk):
        direct.save("run/a", {"other": 1}, overwrite=True)
        interrupt(chunk)

    proxy.after_bytes("down", SIZE * 3 // 4, replace_and_interrupt)
    assert_whole(store)
    # Starting afresh would make it 1.75 times the size. Only replies in flight are lost.
    assert proxy.passed_bytes["down"] < 1.5 * SIZE


def test_delay_and_a_stall_shorter_than_the_timeout_cost_no_bytes(proxy, store):
    def stall(_chunk):
        proxy.flowing.clear()
        threading.Timer(0.5, proxy.flowing.set).start()

    proxy.delay_seconds = 0.005
    proxy.after_bytes("up", SIZE // 2, stall)
    proxy.after_bytes("down", SIZE // 2, stall)
    store.save("run/a", STATE)
    assert_whole(store)
    assert max(proxy.passed_bytes.values()) < SIZE + MIB


def test_a_rank_that_waits_for_a_slower_one_outlasts_resets_that_are_far_apart(
    proxy, store, direct
):
    job, done = {"world_size": 2, "job_id": "job", "timeout": 3}, threading.Event()
    slow = {f"t{i}": interruptible(i, 1 << 18) for i in range(160)}
    with while_sending(lambda: done.wait(0.5)), ThreadPoolExecutor() as pool:
        saves = [
            pool.submit(store.save, "run/a", {"x": torch.ones(4)}, rank=0, **job),
            pool.submit(direct.save, "run/a", slow, rank=1, **job),
        ]
        wait_until(
            lambda: [it.waiting_for for it in direct.status().operations] == [[1]], "it waits"
        )
        for pause in 1, 7:
            time.sleep(pause)
            proxy.reset()
        done.set()
    assert [save.result().checkpoint.name for save in saves] == ["run/a"] * 2


def test_a_stall_longer_than_the_timeout_fails_and_publishes_nothing(proxy, store, direct):
    proxy.after_bytes("up", SIZE // 2, lambda _: proxy.flowing.clear())
    with pytest.raises(shardkeep.DeadlineExceededError, match=proxy.address):
        store.save("run/a", STATE, timeout=5)
    proxy.flowing.set()
    wait_until(lambda: not direct.status().operations, "the server gives the save up")
    assert direct.list("run") == []


def test_a_bit_that_flips_on_the_way_is_sent_again(proxy, store):
    state = {"w": torch.full([MIB], ord("x"), dtype=torch.uint8)}

    def flip(chunk):
        chunk[chunk.index(b"x" * 64)] ^= 1

    for direction in "up", "down":
        proxy.once(direction, lambda chunk: b"x" * 64 in chunk, flip)
    store.save("run/a", state)
    assert torch.equal(store.read("run/a")["w"], state["w"])
    assert min(proxy.passed_bytes.values()) > 2 * MIB
