"""A bucket whose writes hang stops nothing else, and is named in the errors."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardkeep
from observations import events, scrape
from random_weights import assert_holds, weights
from servers import wait_until

pytestmark = pytest.mark.usefixtures("either_channel")

STATE = weights(4)


@pytest.fixture
def hang(s3_proxy):
    """`hang(folder)` holds every PUT there until the test ends. Its event marks the first."""
    release = threading.Event()

    def hang(folder):
        held = threading.Event()

        def answer(request):
            if request.matches("PUT", folder):
                held.set()
                release.wait(120)
            return s3_proxy.forward(request)

        s3_proxy.usual = answer
        return held

    hang.release = release.set
    yield hang
    release.set()


@pytest.fixture
def server(start_on_bucket, s3_proxy):
    return start_on_bucket("--shutdown-seconds", "2", "--s3-retry-seconds", "1", via=s3_proxy)


@pytest.mark.parametrize("seconds", [0, pytest.param(30, marks=pytest.mark.slow)])
def test_all_else_goes_on_while_the_log_hangs(server, hang, seconds):
    store, patient = (shardkeep.connect(server.address, timeout=it) for it in (5, 120))
    for name in "run/a", "gone/a":
        store.save(name, STATE)
    store.delete("gone/a")
    held = hang("log/")
    assert held.wait(30)  # The collector is condemning it.
    end = time.monotonic() + seconds
    with ThreadPoolExecutor(40) as pool:
        # More of each than the server has threads.
        stuck = [pool.submit(patient.save, f"job{i}/a", {"step": i}) for i in range(20)]
        stuck += [pool.submit(patient.copy, "run/a", f"run/copy-{i}") for i in range(20)]
        wait_until(
            lambda: sum(it.phase == "committing" for it in store.status().operations) == 20,
            "they commit",
        )
        for attempt in range(100):
            assert_holds(store, "run/a", STATE)
            assert store.status().checkpoints == scrape(server)["checkpoints"] == 1
            with pytest.raises(shardkeep.DeadlineExceededError) as raised:
                store.save(f"pair/{attempt}", {}, rank=0, world_size=2, job_id="j", timeout=1)
            assert (raised.value.reason, raised.value.ranks) == ("ranks_missing", [1])
            if time.monotonic() > end:
                break
        hang.release()
    assert seconds or [it.exception() for it in stuck] == [None] * 40
    assert store.verify().damage == []


def test_a_record_in_doubt_stops_no_load_and_ties_up_no_threads(server, s3_proxy, hang):
    store = shardkeep.connect(server.address, timeout=5)
    store.save("run/a", STATE)
    s3_proxy.usual = lambda it: None if it.matches("PUT", "log/") else s3_proxy.forward(it)
    with pytest.raises(shardkeep.UnavailableError):
        store.copy("run/a", "run/b")
    held = hang("log/")
    with ThreadPoolExecutor(20) as pool:
        settling = pool.submit(store.pin, "run/a")
        assert held.wait(30)
        ranks = [
            pool.submit(store.save, "job/a", {}, rank=rank, world_size=18, job_id="j", timeout=1)
            for rank in range(18)
        ]
        assert_holds(store, "run/a", STATE)
        assert all("earlier change" in str(it.exception()) for it in ranks)
        hang.release()
        settling.exception()
    assert store.save("run/c", STATE).sent_bytes == 0


@pytest.mark.parametrize("folder", ["packs/", "manifests/", "log/"])
def test_a_save_that_times_out_names_the_bucket_and_no_rank(server, bucket, hang, folder):
    hang(folder)
    with pytest.raises(shardkeep.DeadlineExceededError, match="the object store s3://") as raised:
        shardkeep.connect(server.address).save("run/a", STATE, timeout=1)
    assert raised.value.ranks == []
    assert "rank" not in str(raised.value)


def test_a_catalog_names_the_bucket_that_its_data_server_waits_for(start_on_bucket, s3_proxy, hang):
    catalog = start_on_bucket("--role", "catalog", name="catalog")
    start_on_bucket("--role", "data", "--catalog", catalog.address, via=s3_proxy, name="data")
    hang("packs/")
    with pytest.raises(shardkeep.DeadlineExceededError, match="waiting for the object store"):
        shardkeep.connect(catalog.address).save("run/a", STATE, timeout=2)


@pytest.mark.parametrize("folder", ["packs/", "log/"])
def test_sigterm_does_not_wait_for_a_hung_bucket(server, hang, folder):
    store, held = shardkeep.connect(server.address, timeout=4), hang(folder)
    saving = store.async_save("run/a", STATE)
    assert held.wait(30)
    server.process.terminate()
    assert server.process.wait(timeout=12) == 0  # The request itself is given up after 15.
    assert "s3://" in events(server, "storage is not answering")[0]["waiting_for"]
    assert "the object store s3://" in str(saving.exception())


def test_readers_after_a_restart_fetch_the_manifest_once(server, s3_proxy):
    shardkeep.connect(server.address).save("run/a", STATE)
    server.kill()
    server.start()
    s3_proxy.requests.clear()
    store, (held, release) = shardkeep.connect(server.address), s3_proxy.hold("GET", "manifests/")
    with ThreadPoolExecutor(8) as pool:
        reads = [pool.submit(assert_holds, store, "run/a", STATE) for _ in range(8)]
        wait_until(lambda: held.is_set() and len(store.status().operations) == 8, "all have asked")
        release.set()
    assert [it.exception() for it in reads] == [None] * 8
    assert len(s3_proxy.seen("GET", "manifests/")) == 1
