"""A catalog and its data servers, on loopback and over a real bucket."""

import itertools
import queue
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc

import shardkeep
from certificates import identity, serving
from command_line import CommandLine
from drift import bytes_of, drifted, publish, same_bits
from observations import events, http_status, scrape
from random_weights import MIB, assert_holds, weights
from ranks import load_as_ranks, results, save_as_ranks
from s3_proxy import S3Proxy
from seaweed import environment
from servers import wait_until
from token_files import line
from wire import Code, Wire, frame

SMALL, LARGE = weights(4), weights(72)


class Cluster:
    def __init__(self, start, *flags, **credentials):
        self._start, self._numbers = start, itertools.count()
        self.catalog = start("--role", "catalog", *flags, name="catalog")
        self.store = shardkeep.connect(self.catalog.address, timeout=60, **credentials)

    def start(self, *flags, **options):
        flags = "--role", "data", "--catalog", self.catalog.address, *flags
        return self._start(*flags, name=f"data-{next(self._numbers)}", **options)

    def add(self, *flags, **options):
        server = self.start(*flags, **options)
        wait_until(lambda: server.address in self.members(), "it has registered")
        return server

    def members(self):
        return self.store.status().data_servers

    def refusal_of(self, *flags, **options):
        server = self.start(*flags, **options)
        wait_until(lambda: events(server, "cannot register"), "it is refused")
        assert server.address not in self.members()
        time.sleep(1.5)  # It looks once a second whether it is ready.
        assert http_status(events(server, "serving metrics")[0]["port"], "/ready") == 404
        return events(server, "cannot register")[0]["error"]


@pytest.fixture
def cluster(start_on_bucket):
    return Cluster(start_on_bucket)


def counts(servers, metric):
    return [scrape(server)[metric] for server in servers]


def test_bytes_are_spread_over_the_data_servers_and_avoid_the_catalog(cluster):
    servers = [cluster.add() for _ in range(3)]
    assert CommandLine(cluster.catalog.address).json("status")["data_servers"] == cluster.members()
    full = torch.stack(list(LARGE.values()))

    def shards(tensor, count):
        rows = len(tensor) // count
        return [
            {"w": shardkeep.Shard(part, tensor.shape, [rank * rows, 0])}
            for rank, part in enumerate(tensor.split(rows))
        ]

    results(save_as_ranks(cluster.store, "run/a", shards(full, 4)))
    loaded = torch.zeros_like(full)
    results(load_as_ranks(cluster.store, "run/a", shards(loaded, 3)))
    assert torch.equal(loaded, full)

    for metric in "received_bytes_total", "sent_bytes_total":
        assert sum(counts(servers, metric)) == full.nbytes
        assert counts([cluster.catalog], metric) == [0]
    assert min(counts(servers, "received_bytes_total")) > full.nbytes / 10
    assert counts([cluster.catalog], "data_servers") == [3]


def test_a_piece_is_always_read_from_the_server_that_wrote_it(cluster):
    servers = [cluster.add() for _ in range(3)]
    # A server learns of the others as it registers, which it does at its start.
    for server in servers[:2]:
        server.kill()
        server.start()
        wait_until(lambda s=server: len(events(s, "registered")) == 2, "it knows the others")
    cluster.store.save("run/a", LARGE)
    received = counts(servers, "received_bytes_total")
    assert min(received) > 0

    assert_holds(cluster.store, "run/a", LARGE)
    other = shardkeep.connect(cluster.catalog.address)
    for key in reversed(LARGE):
        other.read("run/a", keys=key)
    assert counts(servers, "sent_bytes_total") == [2 * it for it in received]
    assert counts(servers, "disk_cache_lookups_total miss") == [0, 0, 0]


@pytest.mark.parametrize("change", ["lost", "stopped", "added", "replaced"])
@pytest.mark.parametrize("during", ["save", "load"])
@pytest.mark.usefixtures("either_channel")
def test_a_change_of_servers_in_mid_transfer_costs_a_retry(cluster, object_store, during, change):
    state = weights(24)
    if during == "load":
        writer = cluster.add()
        cluster.store.save("run/a", state)
        writer.kill()
    busy, release = queue.SimpleQueue(), threading.Event()

    def add_held(proxy):
        def hold(request):
            busy.put(server)
            release.wait(60)
            return proxy.forward(request)

        server = cluster.add(via=proxy)
        proxy.once({"save": "PUT", "load": "GET"}[during], "packs/", hold)

    with (
        S3Proxy(object_store) as first,
        S3Proxy(object_store) as second,
        ThreadPoolExecutor() as pool,
    ):
        add_held(first)
        if change in ("lost", "stopped"):
            add_held(second)
        work = cluster.store.save if during == "save" else partial(assert_holds, cluster.store)
        transfer = pool.submit(work, "run/a", state)
        victim = busy.get(timeout=60)
        if change != "added":
            victim.process.terminate() if change == "stopped" else victim.kill()
        if change in ("added", "replaced"):
            cluster.add()
        release.set()
        transfer.result()
        assert_holds(cluster.store, "run/a", state)
    assert cluster.store.status().damaged_pieces == 0


def test_a_save_waits_for_the_first_data_server(cluster):
    with pytest.raises(shardkeep.Error, match="no data server"):
        cluster.store.save("run/a", SMALL, timeout=0.5)
    with ThreadPoolExecutor() as pool:
        saving = pool.submit(cluster.store.save, "run/b", SMALL)
        cluster.add()
        saving.result()
    assert [it.name for it in cluster.store.list("run")] == ["run/b"]


def test_a_server_leaves_the_list_when_it_stops(cluster):
    leaving, staying = cluster.add(), cluster.add()
    leaving.stop()
    assert cluster.members() == [staying.address]


@pytest.mark.slow
def test_a_frozen_server_is_passed_over_and_returns_when_it_wakes(cluster):
    frozen, other = cluster.add(), cluster.add()
    cluster.store.save("run/a", LARGE)
    frozen.process.send_signal(signal.SIGSTOP)
    assert_holds(cluster.store, "run/a", LARGE)
    wait_until(lambda: cluster.members() == [other.address], "it is dropped")
    frozen.process.send_signal(signal.SIGCONT)
    wait_until(lambda: frozen.address in cluster.members(), "it is back")


def test_data_servers_find_a_catalog_that_starts_again_with_an_empty_disk(cluster, start_on_bucket):
    server = cluster.add()
    cluster.store.save("run/a", SMALL)
    cluster.catalog.kill()
    start_on_bucket("--role", "catalog", name="empty", listen=cluster.catalog.address)
    assert_holds(cluster.store, "run/a", SMALL)
    assert cluster.members() == [server.address]


def test_each_role_refuses_the_calls_of_the_other(cluster):
    server = cluster.add()
    cluster.store.save("run/a", {"w": torch.ones(9)})
    catalog, data = Wire(cluster.catalog.address), Wire(server.address)
    read = {"project": "run", "reads": [catalog.first_read("run/a")]}
    write = {"start": {"project": "run"}, **frame(b"x", seal=True)}
    refused = [catalog.refusal("Read", [read]), catalog.refusal("Write", [write])]
    refused += [data.refusal(name, [{}]) for name in ("Save", "ListRuns", "Collect", "Register")]
    assert {it.code() for it in refused} <= {Code.UNIMPLEMENTED, Code.FAILED_PRECONDITION}

    CommandLine(server.address)("ping")
    health = health_pb2_grpc.HealthStub(data.channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING


@pytest.mark.parametrize("damage", ["flipped", "gone"])
@pytest.mark.usefixtures("either_channel")
def test_damage_that_a_data_server_finds_is_recorded_by_the_catalog(cluster, bucket, damage):
    server, state = cluster.add(), weights(2)
    cluster.store.save("run/a", state)
    (pack,) = bucket.sizes("packs/")
    if damage == "gone":
        bucket.delete(pack)
    else:
        content = bytearray(bucket.get(pack))
        content[MIB] ^= 1
        bucket.put(pack, content)
    server.kill()
    server.start()
    with pytest.raises(shardkeep.DataLossError) as raised:
        cluster.store.read("run/a")
    assert raised.value.keys == ["w0"]
    wait_until(lambda: cluster.store.status().damaged_pieces == 1, "the catalog knows")
    assert cluster.store.save("run/b", state).sent_bytes == 2 * MIB
    assert_holds(cluster.store, "run/b", state)


def test_a_false_report_of_damage_marks_nothing(cluster, bucket):
    cluster.add()
    cluster.store.save("run/a", weights(2))
    (pack,) = bucket.sizes("packs/")
    for pack_id in bytes.fromhex(pack.rpartition("-")[2]), bytes(range(16)):
        Wire(cluster.catalog.address).ask("ReportDamage", project="run", pack_id=pack_id)
    assert cluster.store.status().damaged_pieces == 0


def test_a_data_server_of_another_bucket_is_refused(cluster, start_server, object_store):
    flags = "--role", "data", "--catalog", cluster.catalog.address, "--log-json"
    other = object_store.new_prefix()
    server = start_server(*flags, *other.flags(), env=environment())
    wait_until(lambda: events(server, "cannot register"), "it is refused")
    assert other.url in events(server, "cannot register")[0]["error"]
    assert cluster.members() == []


def test_a_data_server_of_a_namesake_on_another_endpoint_is_refused(cluster, bucket, s3_proxy):
    names = [it.prefix.rpartition("/")[2] for it in (bucket, bucket.store.new_prefix())]

    def divert(request):
        request.target = request.target.replace(*names)
        return s3_proxy.forward_changed(request)

    s3_proxy.usual = divert
    assert "--s3-endpoint" in cluster.refusal_of(via=s3_proxy)


def test_a_role_without_what_it_needs_does_not_start(refusal, bucket, cluster):
    catalog = "--catalog", cluster.catalog.address
    assert "--object-store" in refusal("--role", "catalog")
    assert "--object-store" in refusal("--role", "data", *catalog)
    data = "--role", "data", *bucket.flags()
    assert "--catalog" in refusal(*data, env=environment())


@pytest.fixture
def tokens(tmp_path):
    grants = {"root": "admin *", "writer": "write ours", "reader": "read ours", "other": "admin b"}
    (tmp_path / "tokens").write_text("".join(line(*grant) for grant in grants.items()))
    for token in grants:
        (tmp_path / token).write_text(f"{token}\n")
    return "--token-file", tmp_path / "tokens"


@pytest.mark.usefixtures("either_channel")
def test_rights_hold_on_data_servers(start_on_bucket, tokens, tmp_path):
    cluster = Cluster(start_on_bucket, *tokens, token="root")
    server = cluster.add(*tokens, "--catalog-token-file", tmp_path / "root")
    shardkeep.connect(cluster.catalog.address, token="writer").save("ours/a", {"w": torch.ones(9)})
    read = {
        "project": "ours",
        "reads": [Wire(cluster.catalog.address, "root").first_read("ours/a")],
    }
    write = {"start": {"project": "ours"}, **frame(b"x", seal=True)}

    def outcome(token, method, request):
        try:
            Wire(server.address, token).call(method, [request])
        except grpc.RpcError as error:
            return error.code()
        return Code.OK

    expected = {
        None: (Code.UNAUTHENTICATED, Code.UNAUTHENTICATED),
        "wrong": (Code.UNAUTHENTICATED, Code.UNAUTHENTICATED),
        "other": (Code.PERMISSION_DENIED, Code.PERMISSION_DENIED),
        "reader": (Code.OK, Code.PERMISSION_DENIED),
        "writer": (Code.OK, Code.OK),
    }
    assert {
        token: (outcome(token, "Read", read), outcome(token, "Write", write)) for token in expected
    } == expected
    assert Wire(server.address, "other").ask("Read", **read | {"project": "b"}).payload == b""


def test_a_catalog_with_tokens_takes_only_trusted_and_guarded_servers(
    start_on_bucket, tokens, tmp_path
):
    cluster = Cluster(start_on_bucket, *tokens, token="root")
    assert "token" in cluster.refusal_of(*tokens)
    assert "no admin right" in cluster.refusal_of(
        *tokens, "--catalog-token-file", tmp_path / "other"
    )
    assert "--token-file" in cluster.refusal_of("--catalog-token-file", tmp_path / "root")


@pytest.mark.usefixtures("either_channel")
def test_a_cluster_works_over_mutual_tls(start_on_bucket, pki):
    mutual = *serving(pki), "--tls-client-ca", pki / "ca.pem"
    to_catalog = "--catalog-tls-ca", pki / "ca.pem"
    cluster = Cluster(start_on_bucket, *mutual, ca_cert=pki / "ca.pem", **identity(pki, "client"))
    assert "--tls-client-ca" in cluster.refusal_of(*serving(pki), *to_catalog)
    # Its certificate names the catalog's host, and not its own.
    server = cluster.add(*mutual, *to_catalog, listen="127.0.0.2:0")
    cluster.store.save("run/a", SMALL)
    assert_holds(cluster.store, "run/a", SMALL)
    assert scrape(server)["sent_bytes_total"] == 4 * MIB
    assert Wire(server.address).refusal("Ping", [{}]).code() == Code.UNAVAILABLE


def test_a_catalog_with_tls_offers_no_plain_server_and_trainers_trust_no_stranger(
    start_on_bucket, pki
):
    to_catalog = "--catalog-tls-ca", pki / "ca.pem"
    cluster = Cluster(start_on_bucket, *serving(pki), ca_cert=pki / "ca.pem")
    assert "both use TLS" in cluster.refusal_of(*to_catalog)
    stranger = cluster.add(*serving(pki, "stranger"), *to_catalog)
    with pytest.raises(shardkeep.Error, match=stranger.address):
        cluster.store.save("run/a", SMALL, timeout=1)
    assert scrape(stranger)["received_bytes_total"] == 0


def test_deltas_pass_through_any_data_server(cluster):
    servers = [cluster.add(), cluster.add()]
    versions = publish(cluster.store, "run", 2, rows=12_000)
    cluster.add()
    versions.append(drifted(versions[1]))
    saved = cluster.store.save("run/step-2", versions[2], delta=True)
    servers[0].kill()
    loaded = cluster.store.load("run/step-2", versions[0], since="run/step-0")
    assert same_bits(versions[0], versions[2])
    assert max(saved.sent_bytes, loaded.bytes) < 0.025 * bytes_of(versions[2])
    assert cluster.store.verify().damage == []
