"""Tokens: who may make which call, in which project."""

import fcntl
import hashlib
import os
import re
import socket
import subprocess

import grpc
import numpy as np
import pytest

import shardkeep
from servers import Server, program, wait_until
from token_files import line
from wire import ALONE, METHODS, Code, Wire, frame, join, message

W = np.arange(12, dtype=np.int32)
GRANTS = {
    "reader": "read ours",
    "writer": "write ours",
    "admin": "admin ours",
    "root": "admin *",
    "auditor": "read *",
    "neighbour": "admin theirs,our,ours2",
}
ANY = set(GRANTS)
ROOT = {"root"}
ADMIN = {"admin", *ROOT}
WRITE = {"writer", *ADMIN}
READ = {"reader", "auditor", *WRITE}


def asks(method, **fields):
    return lambda wire, root, run: wire.ask(
        method, **{k: v.format(run=run) if isinstance(v, str) else v for k, v in fields.items()}
    )


def save(wire, root, run):
    wire.stream("Save", join(f"{run}/new"), {"plan": {"last": True}}).receive()


def load(wire, root, run):
    wire.ask("Load", open={"name": f"{run}/a", "member": ALONE})


def write(wire, root, run):
    wire.call("Write", [{"start": {"project": "ours"}, **frame(b"x", seal=True)}])


def read(wire, root, run):
    assert wire.ask("Read", project="ours", reads=[root.first_read(f"{run}/a")]).payload


def lend(wire, root, run):
    name, secret = os.urandom(16), os.urandom(16)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as mailbox:
        mailbox.bind(f"\0shardkeep-{name.hex()}")
        mailbox.listen()
        address = {"name": name, "secret": secret, "user_id": os.geteuid()}
        pack_id = root.first_read(f"{run}/a").pack_id
        assert wire.ask("LendPack", project="ours", pack_id=pack_id, mailbox=address).posted
        with mailbox.accept()[0] as sender:
            letter, (descriptor,), _, _ = socket.recv_fds(sender, 16, 1)
    with open(descriptor, "rb") as pack:
        assert (letter, pack.read(W.nbytes)) == (secret, W.tobytes())
        assert fcntl.fcntl(pack, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY


def abort(wire, root, run):
    stream, task = root.assigned(f"{run}/new", W)
    try:
        wire.ask("Abort", id=task.ticket.save_id)
    finally:
        stream.close()


def delete_tag(wire, root, run):
    root.ask("SetTag", name=f"{run}/a", tag="prod")
    try:
        wire.ask("DeleteTag", name=f"{run}/prod")
    except grpc.RpcError:
        root.ask("DeleteTag", name=f"{run}/prod")
        raise


def register(wire, root, run):
    """A local store takes no data servers, and says so only to a token that may register one."""
    refusal = wire.refusal("Register", [{"address": "127.0.0.1:1", "leaving": True}])
    if "has no --object-store" not in refusal.details():
        raise refusal


def report_damage(wire, root, run):
    wire.ask("ReportDamage", project="ours", pack_id=root.first_read(f"{run}/a").pack_id)


# Each method, the tokens that may call it, and a call that succeeds for those.
TABLE = [
    ("Save", WRITE, save),
    ("Load", READ, load),
    ("Write", WRITE, write),
    ("Read", READ, read),
    ("LendPack", READ, lend),
    ("Ping", ANY, asks("Ping")),
    ("GetStatus", ANY, asks("GetStatus")),
    ("ListRuns", ANY, asks("ListRuns")),
    ("GetCheckpoint", READ, asks("GetCheckpoint", name="{run}/a")),
    ("ListCheckpoints", READ, asks("ListCheckpoints", run="{run}")),
    ("GetRetention", READ, asks("GetRetention", run="{run}")),
    ("GetTensorStats", READ, asks("GetTensorStats", name="{run}/a")),
    ("Verify", READ, asks("Verify", scope="{run}")),
    ("DeleteCheckpoint", WRITE, asks("DeleteCheckpoint", name="{run}/a")),
    ("CopyCheckpoint", WRITE, asks("CopyCheckpoint", source="{run}/a", destination="{run}/b")),
    ("SetPinned", WRITE, asks("SetPinned", name="{run}/a", pinned=True)),
    ("SetPinned", ADMIN, asks("SetPinned", name="{run}/a", pinned=False)),
    ("AwaitCheckpoint", READ, asks("AwaitCheckpoint", run="{run}")),
    ("EditLabels", WRITE, asks("EditLabels", name="{run}/a", set={"score": "1"})),
    ("SetTag", WRITE, asks("SetTag", name="{run}/a", tag="prod")),
    ("DeleteTag", WRITE, delete_tag),
    ("SetRetention", ADMIN, asks("SetRetention", run="{run}", retention={"keep_last": 1})),
    ("Abort", ADMIN, abort),
    ("Collect", ROOT, asks("Collect")),
    ("Register", ROOT, register),
    ("ReportDamage", ROOT, report_damage),
]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    root = tmp_path_factory.mktemp("guarded")
    (root / "tokens").write_text("".join(line(*grant) for grant in GRANTS.items()))
    server = Server(root, "--token-file", root / "tokens", same_host=True)
    yield server
    server.stop()


@pytest.fixture(scope="module")
def wires(guarded):
    return {token: Wire(guarded.address, token) for token in [None, "", "wrong", *GRANTS]}


def outcome(call, *arguments, **fields):
    try:
        call(*arguments, **fields)
    except grpc.RpcError as error:
        return error.code()
    return Code.OK


def test_every_method_has_a_row():
    assert {method for method, _, _ in TABLE} == set(METHODS)


@pytest.mark.parametrize(("method", "allowed", "call"), TABLE, ids=[row[0] for row in TABLE])
def test_a_method_serves_exactly_the_tokens_with_its_right(wires, run, method, allowed, call):
    root = wires["root"]
    for token, wire in wires.items():
        own = f"ours/{run}-{token}"
        before = root.put(f"{own}/a", W)
        expected = Code.PERMISSION_DENIED if token in GRANTS else Code.UNAUTHENTICATED
        if (method, token) == ("Abort", "neighbour"):
            expected = Code.NOT_FOUND
        assert outcome(call, wire, root, own) == (Code.OK if token in allowed else expected), token
        if token not in allowed:
            assert root.ask("ListCheckpoints", run=own).checkpoints == [before]
            assert root.ask("GetRetention", run=own).retention.keep_last == 0


def test_a_refusal_does_not_say_whether_the_checkpoint_exists(wires, run):
    wires["root"].put(f"ours/{run}/a", W)
    errors = [
        wires["neighbour"].refusal("GetCheckpoint", [{"name": f"ours/{run}/{n}"}]) for n in "ab"
    ]
    assert {it.details() for it in errors} == {
        "token 'neighbour' has no read right on project 'ours'"
    }


def test_calls_without_a_project_show_only_what_the_token_may_read(wires, run):
    wires["root"].put(f"ours/{run}/a", W)
    wires["root"].put("theirs/a", W, overwrite=True)
    stream, _ = wires["root"].assigned(f"ours/{run}/b", W)

    def seen(token):
        *operations, last = wires[token].call("GetStatus", [{}])
        return {
            "projects": {it.name.split("/")[0] for it in wires[token].ask("ListRuns").runs},
            "save": any(run in it.operation.name for it in operations),
            "totals": last.server.checkpoints + last.server.capacity_bytes > 0,
        }

    assert seen("neighbour") == {"projects": {"theirs"}, "save": False, "totals": False}
    assert seen("reader") == {"projects": {"ours"}, "save": True, "totals": False}
    assert seen("auditor") == {"projects": {"ours", "theirs"}, "save": True, "totals": True}
    assert wires["neighbour"].ask("Verify").checkpoints == 1
    stream.close()


def test_ids_and_digests_give_nothing_of_another_project(wires, run):
    secret = f"ours/{run}/a"
    checkpoint = wires["root"].put(secret, W)
    piece = wires["root"].first_read(secret)
    neighbour = wires["neighbour"]

    reply = neighbour.ask("Read", project="theirs", reads=[piece])
    assert (reply.results, reply.payload) == ([message("ReadResult", outcome=2)], b"")
    resumed = {"name": "theirs/x", "member": ALONE, "resume_manifest_id": checkpoint.manifest_id}
    assert outcome(neighbour.ask, "Load", open=resumed) == Code.NOT_FOUND
    assert outcome(neighbour.put, f"theirs/{run}/a", W, base=secret) == Code.INVALID_ARGUMENT
    copy = {"source": secret, "destination": "theirs/copy"}
    assert outcome(neighbour.ask, "CopyCheckpoint", **copy) == Code.PERMISSION_DENIED
    assert outcome(wires["root"].ask, "CopyCheckpoint", **copy) == Code.INVALID_ARGUMENT

    for pack_id in piece.pack_id, b"":
        stream, _ = neighbour.assigned(f"theirs/{run}/a", W)
        claim = {"digest": piece.piece.digest, "pack_id": pack_id}
        stream.send({"report": {"pieces": [claim], "last": True}})
        assert outcome(stream.receive) == Code.INVALID_ARGUMENT
    assert neighbour.names(f"theirs/{run}") == []


def test_a_pack_written_with_the_save_id_of_another_project_is_not_part_of_that_save(wires, run):
    stream, task = wires["writer"].assigned(f"ours/{run}/a", W)
    assert outcome(wires["neighbour"].write_pack, task.ticket, [b"x"]) == Code.PERMISSION_DENIED
    task.ticket.project = "theirs"
    report = wires["neighbour"].fulfil(task, [W])
    stream.send({"report": report})
    again = next(stream.pages("assignment"))
    assert again.lost_packs == [report.pieces[0].pack_id]
    assert wires["writer"].finish(stream, again, W).name == f"ours/{run}/a"


def test_the_library_sends_its_token_and_says_what_is_missing(guarded, run, monkeypatch):
    with pytest.raises(shardkeep.PermissionDeniedError, match="set SHARDKEEP_TOKEN"):
        shardkeep.connect(guarded.address)
    with pytest.raises(shardkeep.PermissionDeniedError, match="no write right on project 'ours'"):
        shardkeep.connect(guarded.address, token="reader").save(f"ours/{run}/a", {"step": 1})
    monkeypatch.setenv("SHARDKEEP_TOKEN", "writer")
    store = shardkeep.connect(guarded.address)
    store.save(f"ours/{run}/a", {"step": 1})
    assert store.read(f"ours/{run}/a") == {"step": 1}


def add_token(path, *words):
    command = [program("shardkeep-server"), "token", "--token-file", path, *words]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_file_is_reloaded_and_a_bad_edit_keeps_the_earlier_tokens(start_server, tmp_path):
    tokens = tmp_path / "tokens"
    first = add_token(tokens, "first", "write", "a, b").stdout.strip()
    server = start_server("--token-file", tokens)
    wire = Wire(server.address, first)
    wire.put("b/x", W)
    reads = wire.stream("Read", request := {"project": "b", "reads": [wire.first_read("b/x")]})
    assert reads.receive().payload == W.tobytes()

    second = add_token(tokens, "second", "read", "*").stdout.strip()
    wait_until(lambda: outcome(Wire(server.address, second).ask, "Ping") == Code.OK, "it is known")
    _, second_line = tokens.read_text().splitlines()
    assert re.fullmatch("sk-[0-9a-f]{64}", second)
    assert second_line == f"second sha256:{hashlib.sha256(second.encode()).hexdigest()} read *"

    def replace(text):
        (tmp_path / "new").write_text(text)
        os.replace(tmp_path / "new", tokens)

    replace(f"{second_line}\nthird {second} read *\n")
    wait_until(lambda: "line 2" in server.log.read_text(), "it complains")
    assert outcome(wire.ask, "Ping") == Code.OK

    replace(second_line)
    wait_until(lambda: outcome(wire.ask, "Ping") == Code.UNAUTHENTICATED, "it is revoked")
    reads.send(request)
    assert outcome(reads.receive) == Code.UNAUTHENTICATED
    assert first not in server.log.read_text() and second not in server.log.read_text()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + line("t", "write a,b").replace("\n", "\r\n"),
        "# Trainers\r" + line("t", "write a,b").replace("\n", "\r"),
        "# Trainers\n\n\t" + line("t", "WRITE\t b , a ").replace("sha256", "SHA256").rstrip("\n"),
        line("t", "read a") + line("t", "write b"),
    ],
    ids=["Windows", "CR alone", "typed", "two grants"],
)
def test_a_token_file_as_people_save_it_gives_the_same_rights(start_server, tmp_path, text):
    (tmp_path / "tokens").write_bytes(text.encode())
    wire = Wire(start_server("--token-file", tmp_path / "tokens").address, "t")
    codes = [outcome(wire.ask, "GetRetention", run=project) for project in "abc"]
    assert codes == [Code.OK, Code.OK, Code.PERMISSION_DENIED]
    assert wire.put("b/x", W).name == "b/x"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (line("t", "read").encode(), "line 1: expected NAME"),
        (b"\nt sk-secret read *", "line 2: the second word must be the token's hash"),
        (line("t", "owner *").encode(), "read, write or admin"),
        (line("t", "read team-*").encode(), "* alone"),
        (line("t", "read a/run").encode(), "* alone"),
        (line("t", "read a # note").encode(), "* alone"),
        (line("t", "read a,").encode(), "* alone"),
        (line("t", "read *").encode("utf-16"), "not UTF-8"),
        (line("t", "read a,\u00a0b").encode(), "line 1: it has a no-break space"),
    ],
)
def test_a_bad_token_file_is_refused_by_line_and_not_added_to(refusal, tmp_path, text, words):
    (tmp_path / "tokens").write_bytes(text)
    said = refusal("--token-file", tmp_path / "tokens")
    assert words in said and "secret" not in said
    added = add_token(tmp_path / "tokens", "new", "read", "*")
    assert (added.returncode, added.stdout, (tmp_path / "tokens").read_bytes()) == (1, "", text)


@pytest.mark.parametrize(
    "words",
    [("a b", "read", "*"), ("a", "read *\n#", "x"), ("a", "read x", "y"), ("a", "read", "")],
)
def test_the_words_for_a_new_token_cannot_change_the_form_of_its_line(tmp_path, words):
    assert add_token(tmp_path / "tokens", *words).returncode == 1
    assert not (tmp_path / "tokens").exists()


def test_an_empty_token_file_lets_nobody_in(start_server, tmp_path):
    (tmp_path / "tokens").touch()
    server = start_server("--token-file", tmp_path / "tokens")
    for token in None, "any":
        assert outcome(Wire(server.address, token).ask, "Ping") == Code.UNAUTHENTICATED
