"""The direct channel: when it is used, what it refuses, and how a client does without it."""

import contextlib
import socket
import ssl
import subprocess
import threading
import time

import numpy as np
import pytest
import torch

import shardkeep
from certificates import identity, serving
from direct import PREFACE, Direct, call, frame, prefix, request
from observations import WATCHED, scrape
from proxy import Proxy
from servers import wait_until
from token_files import line
from wire import Code, Wire, digest, message

STATE = {"w": torch.randn(5, 1 << 20)}
ARRAY = np.arange(50_000, dtype=np.float32)
READ, WRITE = "DataService/Read", "DataService/Write"
START = request("WriteRequest", start={"project": "run", "save_id": 1})


def assert_round_trip(store, name="run/a"):
    store.save(name, STATE)
    assert torch.equal(store.read(name)["w"], STATE["w"])


def stored_read(server, token=None):
    wire = Wire(server.address, token)
    wire.put("run/stored", ARRAY)
    return request("ReadRequest", project="run", reads=[wire.first_read("run/stored")])


@pytest.fixture
def server(start_server):
    return start_server(*WATCHED)


@pytest.mark.parametrize("security", ["plain", "TLS", "mutual TLS"])
@pytest.mark.parametrize("flags", [(), ("--no-direct",)])
def test_it_carries_saves_and_loads_unless_it_is_turned_off(start_server, pki, security, flags):
    trusting = {"ca_cert": pki / "ca.pem"}
    more_flags, credentials = {
        "plain": ((), {}),
        "TLS": (serving(pki), trusting),
        "mutual TLS": (
            (*serving(pki), "--tls-client-ca", pki / "ca.pem"),
            trusting | identity(pki, "client"),
        ),
    }[security]
    server = start_server(*WATCHED, *flags, *more_flags)
    store = shardkeep.connect(server.address, **credentials)
    store.save("run/a", STATE)
    saving = scrape(server)["direct_calls_total"]
    assert torch.equal(store.read("run/a")["w"], STATE["w"])
    assert (0 < saving < scrape(server)["direct_calls_total"]) == (not flags)


def test_a_host_name_with_several_addresses_is_reached(server):
    assert_round_trip(shardkeep.connect(server.address.replace("127.0.0.1", "localhost")))
    assert scrape(server)["direct_calls_total"] > 0


def test_one_connection_carries_one_call_after_another(server):
    read, piece = stored_read(server), b"some bytes"
    pieces = [{"length_bytes": len(piece), "digest": digest(piece)}]
    with Direct(server.address) as direct:
        for _ in range(2):
            direct.send(call(READ), read, frame(b"E"))
            assert direct.reply("ReadResponse")[1] == ARRAY.tobytes()
            assert direct.outcome() == (Code.OK, "")
            direct.send(
                call(WRITE), START, request("WriteRequest", piece, pieces=pieces, seal=True)
            )
            direct.send(frame(b"E"))
            assert direct.reply("WriteResponse")[0].ready
            assert len(direct.reply("WriteResponse")[0].pack_id) == 16
            assert direct.outcome() == (Code.OK, "")


@pytest.mark.parametrize("pieces", range(1, 9))
def test_a_large_payload_begins_on_a_cache_line_of_its_frame(server, pieces):
    wire = Wire(server.address)
    wire.put("run/stored", ARRAY)
    read = request("ReadRequest", project="run", reads=[wire.first_read("run/stored")] * pieces)
    with Direct(server.address) as direct:
        direct.send(call(READ), read)
        kind, head, payload = direct.receive()
    assert len(prefix(kind, len(head)) + head) % 64 == 0
    assert payload == ARRAY.tobytes() * pieces


def test_a_payload_field_in_the_head_is_only_padding(server):
    piece = b"some bytes"
    pieces = [{"length_bytes": len(piece), "digest": digest(piece)}]
    head = message("WriteRequest", pieces=pieces, seal=True, payload=b"padding").SerializeToString()
    with Direct(server.address) as direct:
        direct.send(call(WRITE), START, frame(b"M", head, piece), frame(b"E"))
        assert direct.outcome() == (Code.OK, "")


class Picky(Proxy):
    """Passes gRPC on. Any other connection it refuses, ignores, or cuts after its first bytes."""

    def __init__(self, server, manner):
        self.turned_away, self._manner = 0, manner
        super().__init__(server)

    def _connect(self, client):
        if client.recv(1, socket.MSG_PEEK) != PREFACE[:1]:
            return super()._connect(client)
        self.turned_away += 1
        self._sockets.append(client)
        if self._manner == "cuts":
            client.sendall(frame(b"W"))
        return None if self._manner == "ignores" else client.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("manner", ["refuses", "ignores", "cuts"])
def test_where_it_does_not_get_through_a_client_uses_grpc_and_remembers(server, manner):
    with contextlib.closing(Picky(server, manner)) as proxy:
        store = shardkeep.connect(proxy.address, timeout=20)
        for i in range(10):
            assert_round_trip(store, f"run{i}/a")
    assert 0 < proxy.turned_away < 20
    assert scrape(server)["direct_calls_total"] == 0


def test_an_authority_in_openssls_trusted_form_works(start_server, pki, tmp_path):
    trusted = tmp_path / "ca.pem"
    subprocess.run(
        ["openssl", "x509", "-trustout", "-in", pki / "ca.pem", "-out", trusted], check=True
    )
    server = start_server(*WATCHED, *serving(pki), "--tls-client-ca", trusted)
    assert_round_trip(shardkeep.connect(server.address, ca_cert=trusted, **identity(pki, "client")))
    assert scrape(server)["direct_calls_total"] > 0


def test_it_is_used_again_after_a_restart_of_the_server(server):
    store = shardkeep.connect(server.address)
    assert_round_trip(store)
    server.kill()
    threading.Timer(0.3, server.start).start()
    assert_round_trip(store, "other/a")
    assert scrape(server)["direct_calls_total"] > 0


def test_rights_are_checked_on_every_request(start_server, tmp_path):
    tokens, others = tmp_path / "tokens", line("writer", "write run") + line("guest", "write else")
    tokens.write_text(others + line("reader", "read run"))
    server = start_server("--token-file", tokens)
    read = stored_read(server, "writer")
    for frames, code in [
        ((call(READ), read), Code.UNAUTHENTICATED),
        ((call(READ, "nobody"), read), Code.UNAUTHENTICATED),
        ((call(READ, "guest"), read), Code.PERMISSION_DENIED),
        ((call(WRITE, "reader"), START), Code.PERMISSION_DENIED),
    ]:
        with Direct(server.address) as direct:
            direct.send(*frames)
            assert direct.receive()[0] == b"E"
        with Direct(server.address) as direct:
            direct.send(*frames)
            assert direct.outcome()[0] == code

    with Direct(server.address) as direct:
        direct.send(call(READ, "reader"), read)
        assert direct.reply("ReadResponse")[1] == ARRAY.tobytes()
        tokens.write_text(others)
        wait_until(lambda: direct.send(read) or direct.receive()[0] == b"E", "it is revoked")


def test_a_server_with_tls_has_no_plain_channel_and_checks_certificates(start_server, pki):
    server = start_server(*WATCHED, *serving(pki), "--tls-client-ca", pki / "ca.pem")

    def outcome_as(name):
        tls = ssl.create_default_context(cafile=pki / "ca.pem")
        if name:
            tls.load_cert_chain(pki / f"{name}.pem", pki / f"{name}.key")
        with Direct(server.address, tls) as direct:
            direct.send(call(READ), frame(b"E"))
            return direct.outcome()

    with Direct(server.address) as direct:
        direct.send(call(READ))
        assert frame(b"W") not in direct.rest()
    for name in None, "stranger":
        with pytest.raises((OSError, AssertionError)):
            outcome_as(name)
    assert scrape(server)["direct_calls_total"] == 0
    assert outcome_as("client") == (Code.OK, "")


@pytest.mark.parametrize("certificate", ["misnamed", "stranger"])
def test_a_client_tells_nothing_to_an_impostor_on_the_same_address(start_server, pki, certificate):
    real = start_server(*serving(pki))
    impostor = start_server(*WATCHED, *serving(pki, certificate), name="impostor")

    class Diverting(Proxy):
        def _connect(self, client):
            is_direct = client.recv(1, socket.MSG_PEEK) == PREFACE[:1]
            self.point_at(impostor if is_direct else real)
            super()._connect(client)

    with contextlib.closing(Diverting(real)) as proxy:
        assert_round_trip(shardkeep.connect(proxy.address, ca_cert=pki / "ca.pem"))
    assert scrape(impostor)["direct_calls_total"] == 0


def test_bad_and_idle_connections_are_dropped_and_others_are_served(server):
    openings = [
        b"Shardkeep direct 2\r\n\r\n\r\n",
        PREFACE[:5],
        PREFACE,
        PREFACE + b"C\0\0",
        PREFACE + prefix(b"C", 10),
        PREFACE + prefix(b"C", 1 << 20),
        PREFACE + prefix(b"C", 0, 1),
        PREFACE + frame(b"C", b"\xff"),
        PREFACE + frame(b"M"),
        PREFACE + frame(b"E"),
        PREFACE + frame(b"?"),
    ]
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(Direct(server.address, preface=it)) for it in openings]
        assert_round_trip(shardkeep.connect(server.address))
        assert {it.rest() for it in held} <= {b"", frame(b"W")}


@pytest.mark.parametrize(
    ("frames", "code", "text"),
    [
        ([call("AdminService/Collect")], Code.UNIMPLEMENTED, "no method"),
        ([call(READ), prefix(b"M", (4 << 20) + 1)], Code.UNAVAILABLE, "too long"),
        ([call(WRITE), START, prefix(b"M", 0, (4 << 20) + 1)], Code.UNAVAILABLE, "too long"),
        ([call(READ), call(READ)], Code.INVALID_ARGUMENT, "out of place"),
        ([call(READ), frame(b"M", b"\xff")], Code.INVALID_ARGUMENT, "malformed"),
        ([call(READ), request("ReadRequest", b"x", project="run")], Code.UNAVAILABLE, "payload"),
        ([call(WRITE), START, frame(b"M", b"", b"x" * (3 << 20))], Code.INVALID_ARGUMENT, "longer"),
        ([call(WRITE), START, frame(b"E")], Code.INVALID_ARGUMENT, "not sealed"),
    ],
    ids=range(8),
)
def test_a_bad_call_is_told_why_and_leaves_nothing(server, frames, code, text):
    with Direct(server.address) as direct:
        direct.send(*frames)
        given, said = direct.outcome()
        assert (given, text in said, direct.rest()) == (code, True, b"")
    assert [*server.data_dir.glob("packs/*"), *server.data_dir.glob("tmp/*")] == []


def test_a_client_that_goes_away_in_mid_reply_does_not_stop_the_server(server):
    wire = Wire(server.address)
    wire.put("run/stored", ARRAY)
    reads = [wire.first_read("run/stored")] * 15
    for _ in range(20):
        with Direct(server.address) as direct:
            direct.send(
                call(READ),
                *[request("ReadRequest", project="run", reads=reads, unchecked=True)] * 20,
            )
            direct.reply("ReadResponse")
    assert_round_trip(shardkeep.connect(server.address))


@pytest.mark.parametrize("holder", ["gRPC", "direct"])
def test_both_channels_wait_in_one_queue_which_a_client_can_leave(start_server, holder):
    server = start_server(*WATCHED, "--max-streams", "1")
    read = stored_read(server)
    if holder == "gRPC":
        writing = Wire(server.address).stream("Write", {"start": {"project": "run", "save_id": 1}})
        assert next(writing.replies).ready
    else:
        (writing := Direct(server.address)).send(call(WRITE), START)
        assert writing.reply("WriteResponse")[0].ready
    calls = scrape(server)["direct_calls_total"]
    before = scrape(server)["open_descriptors"]
    for _ in range(20):
        with Direct(server.address) as direct:
            direct.send(call(READ, heartbeat_ms=50))
    wait_until(lambda: scrape(server)["direct_calls_total"] == calls + 20, "they have come")
    wait_until(lambda: scrape(server)["open_descriptors"] < before + 5, "they have left the queue")
    with Direct(server.address) as direct:
        direct.send(call(READ), read)
        wait_until(lambda: scrape(server)["direct_calls_total"] == calls + 21, "it is in the queue")
        assert scrape(server)["sent_bytes_total"] == 0
        writing.close()
        assert direct.reply("ReadResponse")[1] == ARRAY.tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("stalled", [b"", prefix(b"M", 100)], ids=["between frames", "in a frame"])
def test_a_stalled_client_loses_its_place_to_one_that_waits(start_server, stalled):
    server = start_server("--max-streams", "1")
    with Direct(server.address) as direct:
        direct.send(call(WRITE), START, stalled)
        assert direct.reply("WriteResponse")[0].ready
        assert_round_trip(shardkeep.connect(server.address))


@pytest.mark.slow
def test_a_frame_may_take_any_time_while_it_keeps_coming(server):
    piece = bytes(35)
    pieces = [{"length_bytes": len(piece), "digest": digest(piece)}]
    with Direct(server.address) as direct:
        direct.send(
            call(WRITE), START, request("WriteRequest", piece, pieces=pieces, seal=True)[:-35]
        )
        for _ in piece:
            time.sleep(1)
            direct.send(b"\0")
        assert direct.outcome() == (Code.OK, "")
