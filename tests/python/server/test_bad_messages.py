"""Messages that are out of order or malformed get a clear error, and harm nothing."""

import grpc
import numpy as np
import pytest

from wire import ALONE, METHODS, Code, Wire, digest, frame, join, message, plan, reason

W = np.arange(12, dtype=np.int32).reshape(3, 4)
TENSOR = {"key": "w", "kind": "ENTRY_KIND_TENSOR", "dtype": "DTYPE_INT32", "shape": [3, 4]}
BOX = {"offsets": [0, 0], "sizes": [3, 4]}
OPEN = {"open": {"name": "bad/old", "member": ALONE}}
START = {"start": {"project": "bad", "save_id": 1}}
PIECE = {"length_bytes": 4, "digest": digest(b"1234")}
READ = {"pack_id": bytes(16), "piece": PIECE}


def planned(entry=(), box=BOX, shard=()):
    shards = [{"box": box, **dict(shard)}]
    return [
        join("bad/new"),
        {"plan": {"entries": [{**TENSOR, **dict(entry)}], "shards": shards, "last": True}},
    ]


def wanted(**want):
    return [OPEN, {"wants": {"wants": [want]}}]


def read(**changes):
    return [{"project": "bad", "reads": [{**READ, **changes}]}]


def held(part=(), **changes):
    parts = [{"read": READ, "box": {"offsets": [0], "sizes": [1]}, **dict(part)}]
    asked = {**READ, "held": {"sizes": [1], "word_bytes": 4, "parts": parts, **changes}}
    return [{"project": "bad", "reads": [asked], "accepted_codecs": ["CODEC_SPLIT_ZSTD"]}]


def delta(**changes):
    deltas = [{"length_bytes": 1, "base": READ, **changes}]
    return [{**START, "pieces": [PIECE], "deltas": deltas, "payload": b"\4"}]


CASES = [
    ("Read", held(word_bytes=3), "does not fit what it wants"),
    ("Read", held(sizes=[3]), "does not fit what it wants"),
    ("Read", held(sizes=[0]), "does not fit what it wants"),
    ("Read", held(sizes=[2]), "does not fit what it wants"),
    ("Read", held({"box": {"offsets": [1], "sizes": [1]}}), "does not fit in shape"),
    ("Write", delta(piece=1), "does not fit its piece"),
    ("Write", delta(length_bytes=0), "does not fit its piece"),
    ("Write", delta(length_bytes=5), "does not fit its piece"),
    ("Write", delta(length_bytes=2), "shorter than its pieces"),
    ("Load", [{"open": {**OPEN["open"], "since": "bad/../x"}}], "'..'"),
    ("Save", [join("bad/new", parent="bad/latest")], "reserved"),
    ("SetTag", [{"name": "bad/old", "tag": "a/b"}], "cannot be a tag"),
    ("EditLabels", [{"name": "bad/old", "set": {"": "x"}}], "label has no name"),
    ("Save", [], "begins with `join`"),
    ("Save", [plan(w=W)], "first message"),
    ("Save", [{"report": {"last": True}}], "first message"),
    ("Save", [join("bad/new"), join("bad/new")], "first message"),
    ("Save", [join("bad/new"), {}], "no step"),
    ("Save", [join("bad/new"), b"\xff"], "malformed"),
    ("Save", [join("bad/new"), {"report": {"last": True}}], "nothing to report on"),
    ("Save", [join("bad/new"), plan(w=W), plan(w=W)], "plan is known already"),
    ("Save", [join("bad/short")], "before its last plan page"),
    ("Save", [join("bad/short"), plan(w=W)], "before its last report page"),
    ("Save", [b"\x0a\x03\x0a\x01\xff"], "not UTF-8"),
    ("Save", [join("bad/new", request_id=0)], "needs a request id"),
    ("Save", [join("bad/new", member={})], "no rank 0 in a world size of 0"),
    ("Save", [join("bad/new", member={"world_size": 2})], "needs a job id"),
    ("Save", [join("bad/new", labels={"": "x"})], "label has no name"),
    ("Save", [join("bad/new", base="other/a")], "in another project"),
    ("Save", [join("bad/latest")], "reserved"),
    ("Save", [join("bad/../x")], "'..'"),
    ("Save", [join("bad/a\nb")], "control character"),
    ("Save", [join("")], "empty"),
    ("Save", planned({"key": ""}), "empty key"),
    ("Save", planned({"kind": 0}), "entry kind 0"),
    ("Save", planned({"kind": 257}), "entry kind 257"),
    ("Save", planned({"dtype": 0}), "dtype"),
    ("Save", planned({"dtype": 268}), "dtype"),
    ("Save", planned({"shape": [3, -4]}), "negative size"),
    ("Save", planned({"shape": [2**62, 4]}), "more than 2^63 bytes"),
    ("Save", planned({"tied_to": "w"}), "is tied to"),
    ("Save", planned({"kind": "ENTRY_KIND_VALUE"}), "a value or a file no shape"),
    ("Save", planned(shard={"entry": 1}), "names entry 1 of 1"),
    ("Save", planned(box={"offsets": [0], "sizes": [3, 4]}), "does not fit"),
    ("Save", planned(box={"offsets": [2**63 - 1, 0], "sizes": [3, 4]}), "does not fit"),
    ("Save", planned(box={"offsets": [0, 0], "sizes": [2, 4]}), "[2:3, 0:4]"),
    (
        "Save",
        [join("bad/new"), {"plan": {"entries": [TENSOR, TENSOR], "last": True}}],
        "appears twice",
    ),
    ("Load", [], "begins with `open`"),
    ("Load", [{"wants": {}}], "first message"),
    ("Load", [{"close": True}], "first message"),
    ("Load", [OPEN, OPEN], "first message"),
    ("Load", [OPEN, {}], "no step"),
    ("Load", [OPEN, b"\xff"], "malformed"),
    ("Load", [{"open": {"name": "bad/old"}}], "no rank 0"),
    ("Load", [{"open": {"name": "bad", "member": ALONE}}], "not a checkpoint name"),
    ("Load", wanted(entry_id=1, box=BOX), "no entry 1"),
    ("Load", wanted(), "does not fit"),
    ("Load", wanted(box={"offsets": [-1, 0], "sizes": [3, 4]}), "does not fit"),
    ("Load", wanted(box={"offsets": [0, 1], "sizes": [3, 4]}), "does not fit"),
    ("Write", [], "not sealed"),
    ("Write", [frame(b"1234")], "first message"),
    ("Write", [START, START], "first message"),
    ("Write", [START, frame(b"1234")], "not sealed"),
    ("Write", [START, b"\x7a\x7f"], "malformed"),
    ("Write", [{"start": {"project": "../bad"}}], "not a project"),
    ("Write", [START, {"pieces": [PIECE], "payload": b"123"}], "shorter than its pieces"),
    ("Write", [START, {"pieces": [PIECE], "payload": b"12345"}], "longer than its pieces"),
    ("Write", [START, {"pieces": [{"length_bytes": 1}], "payload": b"1"}], "digest"),
    ("Write", [START, frame(b"")], "no bytes"),
    ("Write", [START, {"pieces": [PIECE], "window_offset_bytes": 0}], "not inside a window"),
    ("Write", [START, frame(b"1234", window_offset_bytes=0)], "both a payload and a window"),
    ("Write", [START, {"pieces": [{**PIECE, "codec": 1}], "payload": b"1234"}], "piece"),
    ("LendPack", [{"project": "bad", "pack_id": b"../../lock"}], "pack id"),
    ("Read", [{}], "empty"),
    ("Read", [{"project": "../bad"}], "not a project"),
    ("Read", [{"project": "bad"}, {"project": "other"}], "one project"),
    ("Read", read(pack_id=b"../../lock"), "pack id"),
    ("Read", read(piece={"length_bytes": 4}), "digest"),
    ("Read", read(region=BOX), "does not fit"),
    ("Read", read(region=BOX, piece_sizes=[3, 4]), "do not fit its piece"),
    ("Read", read(region={"offsets": [0], "sizes": [0]}, piece_sizes=[0]), "do not fit its piece"),
    ("Verify", [{"scope": "bad//"}], "empty"),
    ("GetTensorStats", [{"name": "bad"}], "not a checkpoint name"),
    ("ListCheckpoints", [{"run": "bad", "page_token": b"x"}], "page token"),
    ("SetRetention", [{"run": "bad", "retention": {"keep_best": 1}}], "label"),
    *((name, [b"\xff\xff"], "malformed") for name in METHODS),
    *((name, [], "needs a request") for name, it in METHODS.items() if not it.client_streaming),
]


@pytest.fixture(scope="module")
def connected(server):
    wire = Wire(server.address)
    wire.put("bad/old", W)
    return wire


@pytest.fixture
def wire(connected):
    yield connected
    assert connected.names("bad") == ["bad/old"]
    assert np.array_equal(connected.get("bad/old", W), W)
    statuses = connected.call("GetStatus", [{}])
    assert not [it for it in statuses if it.operation.name == "bad/new"]


@pytest.mark.parametrize(
    ("method", "requests", "words"), CASES, ids=[f"{it[0]}: {it[2]}" for it in CASES]
)
def test_a_bad_request_is_an_invalid_argument(wire, method, requests, words):
    error = wire.refusal(method, requests)
    assert error.code() == Code.INVALID_ARGUMENT
    assert words in error.details()


@pytest.mark.parametrize("piece", [PIECE, {**PIECE, "codec": 1, "decoded_bytes": 2 << 20}])
def test_a_piece_that_changed_on_its_way_is_to_be_retried(wire, piece):
    error = wire.refusal("Write", [START, {"pieces": [piece], "payload": b"1235", "seal": True}])
    assert (error.code(), reason(error)) == (Code.UNAVAILABLE, "REASON_DAMAGED_IN_TRANSIT")


def test_an_unknown_codec_is_not_taken_for_raw_bytes(wire):
    piece = {**PIECE, "codec": 99}
    written = [START, {"pieces": [piece], "payload": b"1234"}]
    for error in wire.refusal("Write", written), wire.refusal("Read", read(piece=piece)):
        assert error.code() == Code.UNIMPLEMENTED
        assert "codec 99" in error.details()


def test_a_false_read_gets_no_bytes_and_marks_nothing_as_damaged(wire):
    true = wire.first_read("bad/old")
    for change, outcome in [
        ({"pack_id": bytes(16)}, 2),
        ({"offset_bytes": 1}, 3),
        ({"offset_bytes": 2**29}, 3),
        ({"piece": {"digest": digest(b"")}}, 3),
    ]:
        false = message("PieceRead")
        false.CopyFrom(true)
        false.MergeFrom(message("PieceRead", **change))
        reply = wire.ask("Read", project="bad", reads=[false])
        assert (reply.results[0].outcome, reply.payload) == (outcome, b"")
    assert wire.ask("GetStatus").server.damaged_pieces == 0


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda report: report.pieces.pop(), "lacks a piece"),
        (lambda report: report.pieces.append(report.pieces[0]), "wrong lengths"),
        (lambda report: setattr(report.pieces[0], "shard", 9), "lacks a piece"),
        (lambda report: setattr(report.pieces[0], "slot", 9), "not where it says"),
        (lambda report: setattr(report.pieces[0], "digest", digest(b"")), "not where it says"),
        (lambda report: setattr(report.pieces[0], "pack_id", b""), "not where it says"),
        (lambda report: setattr(report.pieces[0], "pack_id", bytes(16)), "another save's pack"),
        (lambda report: report.value_lengths.add(), "wrong lengths"),
        (lambda report: report.replica_digests.append(digest(b"")), "too long"),
    ],
)
def test_a_false_report_publishes_nothing(wire, spoil, words):
    save, task = wire.assigned("bad/new", W + 1)
    report = wire.fulfil(task, [W + 1])
    spoil(report)
    save.send({"report": report})
    with pytest.raises(grpc.RpcError) as caught:
        save.receive()
    assert caught.value.code() == Code.INVALID_ARGUMENT
    assert words in caught.value.details()
