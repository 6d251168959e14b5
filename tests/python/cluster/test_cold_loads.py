"""A load from a bucket, by a server that has nothing of it in its caches."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardkeep
from observations import scrape
from servers import wait_until

RANKS = 128
WHOLE = torch.randn(RANKS, 10_000)


@pytest.fixture
def saved(start_on_bucket, run):
    """Each rank's row is in a pack of its own."""
    server = start_on_bucket(name="saver")
    store = shardkeep.connect(server.address)

    def save(rank):
        state = {"w": shardkeep.Shard(WHOLE[rank : rank + 1], WHOLE.shape, (rank, 0))}
        store.save("run/a", state, rank=rank, world_size=RANKS, job_id=run)

    with ThreadPoolExecutor(RANKS) as pool:
        list(pool.map(save, range(RANKS)))
    server.stop()


def is_for_index(request):
    return request.matches("GET", "packs/") and request.headers["range"].startswith("bytes=-")


def is_for_pieces(request):
    return request.matches("GET", "packs/") and not is_for_index(request)


def test_a_saves_packs_are_spread_over_the_buckets_prefixes(saved, bucket):
    ids = [name.partition("-")[2] for name in bucket.sizes("packs/")]
    assert len(ids) == RANKS
    assert len({it[:2] for it in ids}) > RANKS // 2


@pytest.mark.parametrize("is_held", [is_for_index, is_for_pieces])
def test_at_least_32_requests_are_in_flight(saved, start_on_bucket, s3_proxy, is_held):
    server, held, release = start_on_bucket(via=s3_proxy), [], threading.Event()

    def hold(request):
        if is_held(request):
            held.append(request)
            release.wait(30)
        return s3_proxy.forward(request)

    s3_proxy.usual = hold
    with ThreadPoolExecutor() as pool:
        read = pool.submit(shardkeep.connect(server.address).read, "run/a")
        try:
            wait_until(lambda: len(held) >= 32, "32 are in flight", seconds=10)
        finally:
            release.set()
        assert torch.equal(read.result()["w"], WHOLE)
    assert len(s3_proxy.seen("GET", "packs/")) <= 2 * RANKS + 4


def test_bytes_move_before_the_plan_is_whole(saved, start_on_bucket, s3_proxy):
    server, asked, release = start_on_bucket(via=s3_proxy), set(), threading.Event()

    def hold_the_last(request):
        if is_for_index(request) and request.target not in asked:
            asked.add(request.target)
            if len(asked) == RANKS:
                release.wait(30)
        return s3_proxy.forward(request)

    s3_proxy.usual = hold_the_last
    with ThreadPoolExecutor() as pool:
        read = pool.submit(shardkeep.connect(server.address).read, "run/a")
        try:
            wait_until(lambda: scrape(server)["sent_bytes_total"] > 0, "bytes move", seconds=10)
            assert not read.done()
        finally:
            release.set()
        assert torch.equal(read.result()["w"], WHOLE)


def test_each_pack_is_fetched_about_once_although_the_cache_holds_few(start_on_bucket, run):
    """Every pack has a shard of every tensor, and the plan takes many pages."""
    state = {f"t{i}": torch.randn(RANKS, 64) for i in range(120)}
    saver = start_on_bucket(name="saver")
    store = shardkeep.connect(saver.address)

    def save(rank):
        rows = {
            key: shardkeep.Shard(it[rank : rank + 1], it.shape, (rank, 0))
            for key, it in state.items()
        }
        store.save("run/a", rows, rank=rank, world_size=RANKS, job_id=run)

    with ThreadPoolExecutor(RANKS) as pool:
        list(pool.map(save, range(RANKS)))
    saver.stop()
    server = start_on_bucket("--max-streams", "4", "--disk-cache-mib", "320")  # 80 blocks.
    torch.testing.assert_close(
        shardkeep.connect(server.address).read("run/a"), state, rtol=0, atol=0
    )
    assert scrape(server)["disk_cache_lookups_total miss"] < 1.5 * RANKS
