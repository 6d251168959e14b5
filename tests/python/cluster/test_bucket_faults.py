"""A bucket that throttles, loses replies or goes away costs retries or a clear error, not data."""

import base64
import dataclasses
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import shardkeep
from observations import events, http_status, scrape
from random_weights import assert_holds, weights
from ranks import results
from s3_proxy import Reply, error
from seaweed import environment, free_ports
from servers import wait_until
from wire import Code, Wire, reason

A, B = weights(4, seed=1), weights(4, seed=2)
IMPATIENT = "--s3-retry-seconds", "0.1"


@pytest.fixture
def names_in_the_bucket(start_on_bucket):
    """What a server with an empty disk finds, once it has checked every byte."""

    def names():
        store = shardkeep.connect(start_on_bucket(name="empty").address)
        assert store.verify().damage == []
        return [it.name for it in store.list("run")]

    return names


def connect(server):
    return shardkeep.connect(server.address, timeout=60)


def assert_fails_clearly(call, *arguments):
    with pytest.raises(shardkeep.UnavailableError, match="object store") as raised:
        call(*arguments)
    assert raised.value.reason == "object_store"


@pytest.mark.parametrize(
    "reply",
    [
        error(503, "SlowDown"),
        error(409, "ConditionalRequestConflict"),
        error(400, "RequestTimeout"),
        Reply(502, b"<html><h1>Bad Gateway</h1>"),
    ],
    ids=lambda reply: reply.status,
)
def test_a_passing_refusal_is_retried_by_the_server(start_on_bucket, s3_proxy, reply):
    server = start_on_bucket(via=s3_proxy)
    for folder in "packs/", "manifests/", "log/", "log/":
        s3_proxy.once("PUT", folder, lambda _: reply)
    connect(server).save("run/a", A)
    figures = scrape(server)
    assert (figures["object_store_retries_total"], figures["object_store_failures_total"]) == (4, 0)
    assert figures["received_bytes_total"] == sum(it.nbytes for it in A.values())

    for folder in "packs/", "manifests/", "log/":
        s3_proxy.once("GET", folder, lambda _: reply)
    assert_holds(connect(start_on_bucket(name="empty", via=s3_proxy)), "run/a", A)


@pytest.mark.usefixtures("either_channel")
def test_a_reply_that_breaks_off_is_not_taken_for_damage(start_on_bucket, s3_proxy):
    def break_off(request):
        reply = s3_proxy.forward(request)
        if len(reply.body) > 1 << 20:
            s3_proxy.come_back()
            reply.body, reply.headers["connection"] = reply.body[:1000], "close"
        return reply

    connect(start_on_bucket()).save("run/a", A)
    server = start_on_bucket(name="empty", via=s3_proxy)
    s3_proxy.usual = break_off
    assert_holds(connect(server), "run/a", A)
    figures = scrape(server)
    assert figures["object_store_retries_total"] > 0 == figures["damaged_pieces"]


def test_a_pack_that_fails_the_buckets_checksum_is_sent_again(
    start_on_bucket, s3_proxy, names_in_the_bucket
):
    def check(request):
        """As S3 does. SeaweedFS does not check it."""
        crc = base64.b64encode(zlib.crc32(request.body).to_bytes(4, "big")).decode()
        if request.matches("PUT", "packs/") and request.headers["x-amz-checksum-crc32"] != crc:
            return error(400, "BadDigest")
        return s3_proxy.forward(request)

    def flip(request):
        request.body = bytes([request.body[0] ^ 1]) + request.body[1:]
        return check(request)

    s3_proxy.usual = check
    s3_proxy.once("PUT", "packs/", flip)
    connect(start_on_bucket(via=s3_proxy)).save("run/a", A)
    assert [it.status for it in s3_proxy.requests].count(400) == 1
    assert names_in_the_bucket() == ["run/a"]


@pytest.mark.parametrize("folder", ["packs/", "manifests/", "log/"])
def test_a_put_whose_reply_is_lost_is_known_for_the_servers_own(
    start_on_bucket, s3_proxy, names_in_the_bucket, folder
):
    server = start_on_bucket(via=s3_proxy)
    store = connect(server)
    s3_proxy.once("PUT", folder, s3_proxy.lose_reply)
    store.save("run/a", A)
    assert 412 in [it.status for it in s3_proxy.seen("PUT", folder)]
    assert scrape(server)["received_bytes_total"] == sum(it.nbytes for it in A.values())
    store.save("run/b", B)
    assert names_in_the_bucket() == ["run/a", "run/b"]


@pytest.mark.parametrize("sent_bytes", [0, 10])
@pytest.mark.parametrize("folder", ["packs/", "manifests/", "log/"])
def test_an_upload_that_breaks_off_is_never_taken_for_whole(
    start_on_bucket, s3_proxy, names_in_the_bucket, folder, sent_bytes
):
    """SeaweedFS would keep what it got, unless the upload has an MD5."""
    store = connect(start_on_bucket(via=s3_proxy))
    s3_proxy.once("PUT", folder, lambda request: s3_proxy.break_off(request, sent_bytes))
    store.save("run/a", A)
    assert s3_proxy.faults == []
    assert names_in_the_bucket() == ["run/a"]


@pytest.mark.parametrize("fate", ["landed", "lost", "lands late"])
def test_a_record_left_in_doubt_by_an_outage_is_settled(
    start_on_bucket, s3_proxy, names_in_the_bucket, fate
):
    """The save may have happened or not, but the server and the bucket must agree on which."""
    held = []

    def go_down(request):
        s3_proxy.go_down()
        held.append(dataclasses.replace(request))
        if fate == "landed":
            s3_proxy.forward(request)

    store = connect(start_on_bucket(*IMPATIENT, "--lease-seconds", "0.01", via=s3_proxy))
    s3_proxy.once("PUT", "log/", go_down)
    assert_fails_clearly(store.save, "run/a", A)
    s3_proxy.come_back()
    store.gc()
    if fate == "lands late":
        s3_proxy.forward(held[0])
    store.save("run/b", B)
    names = [it.name for it in store.list("run")]
    assert names == ["run/a", "run/b"] or (fate != "landed" and names == ["run/b"])
    assert store.status().read_only_reason == ""
    assert names_in_the_bucket() == names


def test_a_save_does_not_commit_a_pack_whose_condemnation_is_in_doubt(
    start_on_bucket, s3_proxy, names_in_the_bucket
):
    array, request = np.arange(12, dtype=np.int32), {"request_id": 7}
    first = start_on_bucket(name="first")
    wire = Wire(first.address)
    save, task = wire.assigned("run/a", array, **request)
    report = wire.fulfil(task, [array])
    first.kill()

    condemned = threading.Event()

    def lose_the_condemnation(request):
        if request.matches("PUT", "log/") and b"packs/" in request.body:
            s3_proxy.forward(request)
            s3_proxy.go_down()
            return condemned.set()
        return s3_proxy.forward(request)

    s3_proxy.usual = lose_the_condemnation
    server = start_on_bucket(*IMPATIENT, "--lease-seconds", "0.5", via=s3_proxy)
    assert condemned.wait(60)
    wait_until(lambda: events(server, "cannot collect"), "it has given up")
    wire = Wire(server.address)
    with pytest.raises(grpc.RpcError, match="object store"):
        wire.assigned("run/a", array, **request)
    s3_proxy.come_back()
    save, _ = wire.assigned("run/a", array, **request)
    save.send({"report": report})
    again = next(save.pages("assignment"))
    assert again.lost_packs == [report.pieces[0].pack_id]
    wire.finish(save, again, array)
    wire.ask("Collect")
    assert names_in_the_bucket() == ["run/a"]


def test_a_server_is_alive_but_not_ready_while_it_reads_the_log(bucket, start_server, s3_proxy):
    (port,), release = free_ports("127.0.0.1", 1), threading.Event()
    s3_proxy.usual = lambda request: release.wait(60) and s3_proxy.forward(request)
    flags = *bucket.flags(s3_proxy.endpoint), "--metrics-listen", f"127.0.0.1:{port}"
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(start_server, *flags, env=environment())
        try:
            wait_until(lambda: s3_proxy.requests, "it asks the bucket")
            assert (http_status(port, "/metrics"), http_status(port, "/ready")) == (200, 404)
        finally:
            release.set()
    starting.result()
    wait_until(lambda: http_status(port, "/ready") == 200, "it is ready")


def test_listing_works_while_many_saves_wait_for_the_bucket(start_on_bucket, s3_proxy):
    server = start_on_bucket(via=s3_proxy)
    store, held, release = connect(server), [], threading.Event()
    store.save("run/a", {"step": 0})

    def stall_commits(request):
        if not request.matches("PUT", "packs/"):
            held.append(request)
            release.wait(60)
        return s3_proxy.forward(request)

    s3_proxy.usual = stall_commits
    with ThreadPoolExecutor(24) as pool:
        saves = [pool.submit(store.save, f"other/{i}", {"step": i}) for i in range(24)]
        try:
            wait_until(lambda: len(held) >= 16, "they hold every thread that plans")
            listed = shardkeep.connect(server.address, timeout=10).list("run")
        finally:
            release.set()
    assert [it.name for it in listed] == ["run/a"]
    assert len(results(saves)) == len(store.list("other")) == 24


@pytest.mark.usefixtures("either_channel")
def test_an_outage_fails_calls_clearly_and_loses_nothing(
    start_on_bucket, s3_proxy, names_in_the_bucket
):
    connect(start_on_bucket(name="first")).save("run/a", A)
    server = start_on_bucket(*IMPATIENT, via=s3_proxy)
    store, wire = connect(server), Wire(server.address)
    store.inspect("run/a")
    s3_proxy.go_down()
    with ThreadPoolExecutor() as pool:
        calls = (store.save, "run/b", B), (store.read, "run/a")
        for failing in [pool.submit(assert_fails_clearly, *call) for call in calls]:
            failing.result()
    refusal = wire.refusal("Verify", [{}])
    assert (refusal.code(), reason(refusal)) == (Code.UNAVAILABLE, "REASON_OBJECT_STORE")
    assert [it.name for it in store.list("run")] == ["run/a"]
    figures = scrape(server)
    assert figures["object_store_failures_total"] > 0
    assert figures["damaged_pieces"] == figures["read_only"] == 0

    s3_proxy.come_back()
    assert_holds(store, "run/a", A)
    assert store.save("run/b", A).sent_bytes == 0
    store.save("run/c", B)
    assert names_in_the_bucket() == ["run/a", "run/b", "run/c"]


def test_a_bucket_that_denies_reads_for_a_while_has_nothing_marked_as_damaged(
    start_on_bucket, s3_proxy
):
    connect(start_on_bucket(name="first")).save("run/a", A)
    server = start_on_bucket(*IMPATIENT, via=s3_proxy)
    store = connect(server)
    store.inspect("run/a")
    s3_proxy.usual = lambda _: error(403, "AccessDenied")
    assert "AccessDenied" in Wire(server.address).refusal("Verify", [{}]).details()
    s3_proxy.come_back()
    assert store.status().damaged_pieces == 0
    assert_holds(store, "run/a", A)


def test_a_bucket_that_ignores_conditions_is_refused(refusal, bucket, s3_proxy):
    s3_proxy.usual = lambda request: s3_proxy.forward_changed(request, without="if-none-match")
    assert "conditional" in refusal(*bucket.flags(s3_proxy.endpoint), env=environment())
    assert list(bucket.sizes()) == ["probe"]


def test_a_server_does_not_start_on_a_bucket_that_it_cannot_reach(refusal, bucket, s3_proxy):
    s3_proxy.go_down()
    said = refusal(*bucket.flags(s3_proxy.endpoint), *IMPATIENT, env=environment())
    assert "object store" in said


def test_a_missing_bucket_is_named(refusal, s3_proxy):
    # SeaweedFS would make the bucket for an administrator, where S3 answers this.
    s3_proxy.usual = lambda _: error(404, "NoSuchBucket")
    flags = "--object-store", "s3://mistyped/store", "--s3-endpoint", s3_proxy.endpoint
    said = refusal(*flags, env=environment())
    assert "NoSuchBucket" in said and "mistyped" in said


@pytest.mark.parametrize("url", ["bucket/x", "s3://", "s3://b?x/a", "s3://b/a\nb", "gs://../c"])
def test_a_malformed_url_is_refused_before_any_request(refusal, s3_proxy, url):
    flags = "--object-store", url, "--s3-endpoint", s3_proxy.endpoint
    assert "s3://BUCKET" in refusal(*flags, env=environment())
    assert s3_proxy.requests == []
