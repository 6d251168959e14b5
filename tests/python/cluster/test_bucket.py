"""A server whose store is a real bucket, and whose disk is only a cache."""

import json
import os
import shlex
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardkeep
from compare import assert_same
from namespaces import unshare
from observations import scrape
from random_weights import MIB, assert_holds, weights
from seaweed import ROOT, environment
from servers import program, wait_until

SHORT_LEASE = "--lease-seconds", "0.01"


def connect(server):
    return shardkeep.connect(server.address, timeout=60)


def test_the_contract_of_a_blob_store_holds_for_a_bucket(bucket, tmp_path):
    def outcomes(**variables):
        report = tmp_path / "report.json"
        command = [ROOT / "build/release/bin/blob_store_test", f"--gtest_output=json:{report}"]
        ended = subprocess.run(
            command, env=environment() | variables, capture_output=True, text=True, timeout=300
        )
        assert ended.returncode == 0, ended.stdout[-4000:] + ended.stderr[-4000:]
        suites = json.loads(report.read_text())["testsuites"]
        return {(s["name"], it["name"]): it["result"] for s in suites for it in s["testsuite"]}

    without = outcomes(SHARDKEEP_TEST_BUCKET="")
    given = outcomes(
        SHARDKEEP_TEST_BUCKET=bucket.url, SHARDKEEP_TEST_S3_ENDPOINT=bucket.store.endpoint
    )
    assert set(given.values()) == {"COMPLETED"}
    assert [case for case in given if without.get(case) != "COMPLETED"], "no case needs a bucket"


def test_a_commit_is_in_the_bucket_and_not_on_the_disk(start_on_bucket, bucket):
    server = start_on_bucket(same_host=True)
    store, state = connect(server), weights(48)
    store.save("run/a", state)
    server.kill()
    assert sum(bucket.sizes("packs/").values()) == pytest.approx(48 * MIB, rel=0.001)
    assert {it.partition("/")[0] for it in bucket.sizes()} == {"log", "manifests", "packs", "probe"}
    assert [it for name in ("log", "packs") for it in server.data_dir.glob(f"{name}/*")] == []
    server.start()
    assert_holds(store, "run/a", state)


def test_an_empty_disk_rebuilds_with_deletes_pins_and_retention(start_on_bucket, s3_proxy):
    def state_of(step):
        return {"frozen": torch.arange(100_000), "w": torch.full([100_000], step), "step": step}

    def describe(store):
        return {run: (store.list(run), store.retention(run)) for run in store.runs()}

    def in_short_pages(request):
        if "list-type=2" in request.target:
            path, _, query = request.target.partition("?")
            kept = [it for it in query.split("&") if not it.startswith("max-keys=")]
            request.target = f"{path}?{'&'.join([*kept, 'max-keys=3'])}"
        return s3_proxy.forward_changed(request)

    first = start_on_bucket(*SHORT_LEASE)
    store = connect(first)
    for step in range(1, 7):
        store.save(f"run/step-{step}", state_of(step), labels={"loss": 1 / step})
    store.pin("run/step-1")
    store.copy("run/step-2", "run/best/copy")
    store.delete("run/step-6")
    store.set_retention("run", keep_last=2)
    store.gc()
    description = describe(store)
    first.kill()

    s3_proxy.usual = in_short_pages
    store = connect(start_on_bucket(*SHORT_LEASE, name="empty", via=s3_proxy))
    assert any("start-after=" in it.target for it in s3_proxy.requests)
    store.gc()
    assert describe(store) == description
    kept = {"run/step-1": 1, "run/step-4": 4, "run/step-5": 5, "run/best/copy": 2}
    assert {it.name for run in store.runs() for it in store.list(run)} == set(kept)
    for name, step in kept.items():
        assert_same(store.read(name), state_of(step))
    assert store.save("run/step-7", state_of(7)).sent_bytes < 1.1 * state_of(7)["w"].nbytes
    assert [it.step for it in store.list("run")] == [1, 5, 7]
    assert store.verify().damage == []


def test_a_disk_that_fell_behind_the_bucket_catches_up(start_on_bucket):
    first = start_on_bucket()
    connect(first).save("run/a", {"step": 1})
    first.kill()
    second = start_on_bucket(name="second")
    connect(second).save("run/b", {"step": 2})
    connect(second).delete("run/a")
    second.stop()
    first.start()
    assert [it.name for it in connect(first).list("run")] == ["run/b"]


def test_the_disk_of_another_bucket_is_refused_until_it_is_rebuilt(
    start_on_bucket, start_server, refusal, bucket
):
    ours = start_on_bucket(name="first")
    theirs = start_server(*bucket.store.new_prefix().flags(), env=environment())
    for server, name in (ours, "ours/a"), (theirs, "theirs/a"):
        connect(server).save(name, {"step": 1})
        server.stop()
    assert "made from another log" in refusal(*bucket.flags(), env=environment())
    command = [program("shardkeep-server"), "rebuild", "--data-dir", theirs.data_dir]
    said = subprocess.check_output([*command, *bucket.flags()], env=environment(), text=True)
    assert said == "Rebuilt the catalog. Checkpoints: 1.\n"
    assert connect(start_on_bucket()).runs() == ["ours"]


def test_a_cache_is_not_taken_for_an_empty_local_store(start_on_bucket, refusal):
    server = start_on_bucket()
    connect(server).save("run/a", {"step": 1})
    server.stop()
    assert "cache of a bucket" in refusal()
    server.start()
    assert connect(server).read("run/a") == {"step": 1}


def test_a_folder_named_cache_is_no_sign_of_a_bucket(start_server, tmp_path):
    (tmp_path / "server/data/cache").mkdir(parents=True)
    assert connect(start_server()).runs() == []


def test_a_directory_that_holds_a_local_store_is_not_taken_for_a_cache(own_server, refusal, bucket):
    connect(own_server).save("run/a", {"step": 1})
    own_server.stop()
    assert "--object-store" in refusal(*bucket.flags(), env=environment())
    assert bucket.sizes("log/") == {}
    own_server.start()
    assert connect(own_server).read("run/a") == {"step": 1}


def test_the_cache_stays_under_its_cap(start_on_bucket, bucket):
    server = start_on_bucket("--max-streams", "1", "--disk-cache-mib", "80")
    store, state = connect(server), weights(128)
    store.save("run/a", state)
    assert_holds(store, "run/a", state)
    assert max(bucket.sizes("packs/").values()) < 40 * MIB
    used = {it.name: it.stat().st_blocks * 512 for it in server.data_dir.rglob("*")}
    assert 40 * MIB < used["cache"] <= 80 * MIB + 65536  # The file system's own blocks count too.
    assert sum(used.values()) < 100 * MIB
    assert scrape(server)["disk_cache_lookups_total miss"] > 0


def test_a_disk_smaller_than_the_cap_evicts_and_goes_on(start_on_bucket, tmp_path):
    (data := tmp_path / "server/data").mkdir(parents=True)
    small = unshare("--mount", f"mount -t tmpfs -o size=64m tmpfs {shlex.quote(str(data))}")
    store = connect(start_on_bucket(under=small))
    for step in range(6):
        store.save(f"run/step-{step}", weights(16, seed=step))
    for step in range(6):
        assert_holds(store, f"run/step-{step}", weights(16, seed=step))


def test_the_cache_serves_what_was_written_and_what_was_read_before(start_on_bucket, s3_proxy):
    server = start_on_bucket(via=s3_proxy)
    store, state = connect(server), weights(16)

    def blocks_fetched_by_a_load():
        s3_proxy.requests.clear()
        assert_holds(store, "run/a", state)
        ranges = [it.headers["range"] for it in s3_proxy.seen("GET", "packs/")]
        return [it for it in ranges if not it.startswith("bytes=-")]

    store.save("run/a", state)
    assert blocks_fetched_by_a_load() == []
    server.kill()
    server.start()
    assert blocks_fetched_by_a_load() != []
    cold = scrape(server)
    assert blocks_fetched_by_a_load() == []
    warm = scrape(server)
    assert warm["disk_cache_lookups_total miss"] == cold["disk_cache_lookups_total miss"] > 0
    assert warm["disk_cache_lookups_total hit"] > cold["disk_cache_lookups_total hit"]


def test_blocks_are_fetched_ahead_of_their_reader_and_only_once(start_on_bucket, s3_proxy):
    server = start_on_bucket(via=s3_proxy)
    store, state = connect(server), weights(6)  # Few enough pieces for one stream and one pack.
    store.save("run/a", state)
    server.kill()
    server.start()
    together = threading.Barrier(2, timeout=30)

    def answer(request):
        if request.matches("GET", "packs/") and not request.headers["range"].startswith("bytes=-"):
            starts.append(request.headers["range"].partition("-")[0])
            together.wait()
        return s3_proxy.forward(request)

    starts, s3_proxy.usual = [], answer
    assert_holds(store, "run/a", state)
    assert sorted(starts) == ["bytes=0", f"bytes={4 * MIB}"]


@pytest.mark.parametrize("damage", ["overwritten", "cut short"])
def test_a_damaged_cache_still_gives_the_right_data(start_on_bucket, damage):
    server = start_on_bucket()
    store, state = connect(server), weights(16)
    store.save("run/a", state)
    with (server.data_dir / "cache").open("r+b", buffering=0) as cache:
        if damage == "cut short":
            cache.truncate(0)
        else:
            for offset in range(0, os.fstat(cache.fileno()).st_size, MIB):
                os.pwrite(cache.fileno(), b"rot", offset)
    assert_holds(store, "run/a", state)
    assert scrape(server)["disk_cache_lookups_total miss"] > 0
    assert store.status().damaged_pieces == 0


def test_a_cache_that_keeps_failing_is_not_taken_for_damage(start_on_bucket):
    server = start_on_bucket()
    store = connect(server)
    store.save("run/a", weights(16))
    with ThreadPoolExecutor() as pool:
        verifying = pool.submit(lambda: [store.verify().damage for _ in range(5)])
        while not verifying.done():
            os.truncate(server.data_dir / "cache", 0)
            time.sleep(0.0002)
    assert verifying.result() == [[]] * 5
    assert store.status().damaged_pieces == 0


@pytest.mark.parametrize("damage", ["flipped", "gone"])
def test_verify_looks_at_the_bucket_though_the_cache_is_sound(start_on_bucket, bucket, damage):
    store = connect(start_on_bucket())
    store.save("run/a", weights(2))
    (pack,) = bucket.sizes("packs/")
    if damage == "gone":
        bucket.delete(pack)
    else:
        content = bytearray(bucket.get(pack))
        content[MIB] ^= 1
        bucket.put(pack, content)
    assert [(it.name, it.keys) for it in store.verify().damage] == [("run/a", ["w0"])]


def test_collection_compacts_and_then_empties_the_bucket(start_on_bucket, bucket):
    store, state = connect(start_on_bucket(*SHORT_LEASE)), weights(32)
    half = dict(list(state.items())[::2])
    bucket.put("notes.txt", b"Not the server's.")
    store.save("run/a", state)
    store.save("run/b", half)
    store.delete("run/a")
    store.gc()
    assert 16 * MIB < sum(bucket.sizes("packs/").values()) <= 1.25 * 16 * MIB
    assert_holds(store, "run/b", half)

    store.delete("run/b")
    wait_until(lambda: store.gc() and not bucket.sizes("packs/"), "the packs are gone")
    assert {it for it in bucket.sizes() if not it.startswith("log/")} == {"probe", "notes.txt"}
