"""A catalog that has been replaced can neither commit nor delete a live pack."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import shardkeep
from proxy import Proxy
from random_weights import assert_holds, weights
from seaweed import KEYS, environment
from servers import wait_until
from wire import Code, Wire

W = np.arange(12, dtype=np.int32)
OLD, NEW = weights(4, seed=1), weights(4, seed=2)
TAKEN_OVER = "another server has taken the store over"
# To the old catalog, the new one's packs look like the remains of a failed save.
CHANGES = {
    "commit": lambda wire: wire.put("run/late", W),
    "delete": lambda wire: wire.ask("DeleteCheckpoint", name="run/old"),
    "collect": lambda wire: wire.ask("Collect"),
}


@pytest.fixture
def old(start_on_bucket, s3_proxy):
    server = start_on_bucket("--lease-seconds", "0.01", via=s3_proxy)
    shardkeep.connect(server.address).save("run/old", OLD)
    return server


def replace(start_on_bucket):
    server = start_on_bucket(name="new")
    shardkeep.connect(server.address).save("run/new", NEW)
    return server


def assert_refused(change, server):
    with pytest.raises(grpc.RpcError) as raised:
        change(Wire(server.address))
    assert raised.value.code() == Code.UNAVAILABLE
    assert TAKEN_OVER in raised.value.details()


def assert_unharmed(start_on_bucket, s3_proxy):
    """Asks a third server, which has only the bucket to go by."""
    assert s3_proxy.seen("DELETE", "packs/") + s3_proxy.seen("DELETE", "manifests/") == []
    store = shardkeep.connect(start_on_bucket(name="third").address)
    assert [it.name for it in store.list("run")] == ["run/old", "run/new"]
    assert_holds(store, "run/old", OLD)
    assert_holds(store, "run/new", NEW)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_paused_catalog_changes_nothing_when_it_wakes(old, start_on_bucket, s3_proxy, change):
    old.process.send_signal(signal.SIGSTOP)
    new = replace(start_on_bucket)
    old.process.send_signal(signal.SIGCONT)
    assert_refused(change, old)
    shardkeep.connect(new.address).pin("run/new")
    assert_unharmed(start_on_bucket, s3_proxy)


def test_a_record_that_was_already_on_its_way_is_refused(old, start_on_bucket, s3_proxy):
    held, release = s3_proxy.hold("PUT", "log/")
    with ThreadPoolExecutor() as pool:
        committing = pool.submit(assert_refused, CHANGES["commit"], old)
        assert held.wait(60)
        replace(start_on_bucket)
        release.set()
        committing.result()
    assert s3_proxy.seen("PUT", "log/")[-1].status == 412
    assert_unharmed(start_on_bucket, s3_proxy)


def test_a_save_under_way_moves_to_the_successor(old, start_on_bucket, s3_proxy):
    held, release = s3_proxy.hold("PUT", "packs/")
    with contextlib.closing(Proxy(old)) as address, ThreadPoolExecutor() as pool:
        saving = pool.submit(shardkeep.connect(address.address, timeout=60).save, "run/new", NEW)
        assert held.wait(60)
        address.point_at(start_on_bucket(name="new"))
        release.set()
        saving.result()
    assert TAKEN_OVER in old.log.read_text()
    assert_unharmed(start_on_bucket, s3_proxy)


def test_a_start_that_fails_does_not_fence_the_running_catalog(start_on_bucket, refusal, bucket):
    running = start_on_bucket(name="running")
    log = bucket.sizes("log/")
    refusal(*bucket.flags(), listen=running.address, env=environment())
    refusal(*bucket.flags(), "--metrics-listen", running.address, env=environment())
    refusal(*bucket.flags(), "--tls-cert", "absent", "--tls-key", "absent", env=environment())
    assert bucket.sizes("log/") == log
    assert Wire(running.address).put("run/a", W).name == "run/a"


def test_a_private_server_ignores_the_bucket_of_the_environment(
    bucket, tmp_path, monkeypatch, s3_proxy
):
    variables = {"SHARDKEEP_OBJECT_STORE": bucket.url, "SHARDKEEP_S3_ENDPOINT": s3_proxy.endpoint}
    for name, value in environment(KEYS | variables).items():
        monkeypatch.setenv(name, value)
    with shardkeep.connect(tmp_path / "ckpts") as store:
        store.save("run/a", OLD)
    assert s3_proxy.requests == []
    assert list(tmp_path.glob("ckpts/packs/*"))


@pytest.mark.slow
def test_an_idle_catalog_notices_and_stops_answering(start_on_bucket):
    old = start_on_bucket()
    replace(start_on_bucket)
    wait_until(lambda: TAKEN_OVER in old.log.read_text(), "it notices")
    assert Wire(old.address).refusal("ListRuns", [{}]).code() == Code.UNAVAILABLE
    old.stop()


@pytest.mark.slow
def test_the_fence_outlasts_the_trimming_of_the_log(old, start_on_bucket, bucket, s3_proxy):
    old.process.send_signal(signal.SIGSTOP)
    fence = f"log/{len(bucket.sizes('log/')) + 1:020}"
    new = replace(start_on_bucket)
    wire = Wire(new.address)
    for snapshots in 1, 2:
        for turn in range(1002):
            wire.ask("SetPinned", name="run/new", pinned=turn % 2 == 0)
        wait_until(lambda n=snapshots: len(bucket.sizes("snapshots/")) == n, "it takes a snapshot")
    wait_until(lambda: len(bucket.sizes("log/")) < 1020, "it trims the log")
    assert sorted(bucket.sizes("log/"))[:2] == [f"log/{1:020}", fence]

    s3_proxy.requests.clear()
    old.process.send_signal(signal.SIGCONT)
    for change in CHANGES.values():
        assert_refused(change, old)
    assert {it.status for it in s3_proxy.seen("PUT", "log/")} <= {412}
    assert_unharmed(start_on_bucket, s3_proxy)
