"""Each limit in docs/limits.md is where the server refuses, under a cap on memory and CPU time."""

import itertools
import queue
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch

import shardkeep
from command_line import CommandLine
from wire import ALONE, ROOT, Code, Wire, digest, frame, join, message, plan, reason

MIB = 1 << 20
LIMITS = {
    what: int(number.replace(",", ""))
    for what, number in re.findall(
        r"^\| ([a-z ]+) \| ([\d,]+) \|", (ROOT / "docs/limits.md").read_text(), re.M
    )
}
ENTRY = {"key": "w", "kind": "ENTRY_KIND_TENSOR", "dtype": "DTYPE_UINT8"}
START = {"start": {"project": "run"}}


def peak_mib(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) // 1024


def caps(memory_mib, cpu_seconds):
    return ["prlimit", f"--data={memory_mib * MIB}", f"--stack={MIB}", f"--cpu={cpu_seconds}"]


def saving(wire, *requests, name="run/a", **terms):
    return wire.refusal("Save", [join(name, **terms), *requests])


def planning(wire, **entry):
    shape = entry.get("shape", [])
    shards = [{"box": {"offsets": [0] * len(shape), "sizes": shape}}]
    return saving(wire, {"plan": {"entries": [{**ENTRY, **entry}], "shards": shards, "last": True}})


def paging(wire, pages, **page):
    return saving(wire, *[message("SaveRequest", plan=page).SerializeToString()] * pages)


def reading(wire, count, length_bytes):
    piece = {"pack_id": bytes(16), "piece": {"length_bytes": length_bytes, "digest": digest(b"")}}
    return wire.refusal("Read", [{"project": "run", "reads": [piece] * count}])


def reading_stored(wire, limit):
    wire.put("run/stored", np.zeros(MIB, np.uint8), overwrite=True)
    reads = [wire.first_read("run/stored")] * (limit // MIB + 1)
    return wire.refusal("Read", [{"project": "run", "reads": reads}])


def reporting_a_value(wire, limit):
    page = {"entries": [{"key": "v", "kind": "ENTRY_KIND_VALUE"}], "shards": [{}], "last": True}
    report = {"value_lengths": [{"length_bytes": limit + 1}]}
    return saving(wire, {"plan": page}, {"report": report})


def filling_a_pack(wire, limit):
    request = message("WriteRequest", **frame(bytes(2 * MIB))).SerializeToString()
    return wire.refusal("Write", [START, *[request] * (limit // (2 * MIB) + 1)])


def leaving_open(wire, limit, method, request):
    """Calls by one rank of two, each of which stays open for the other."""
    wire.put("run/a", np.zeros(1))
    member = {"job": "job", "world_size": 2}
    for call in itertools.count():
        try:
            wire.call(method, [request({**member, "call": call})])
        except grpc.RpcError as error:
            if reason(error) != "REASON_RANK_FAILED":
                assert call in (limit - 1, limit)  # The save of run/a may still count.
                return error
        assert call < limit


def tagging(wire, limit):
    wire.put("run/a", np.zeros(1))
    for tag in range(limit):
        wire.ask("SetTag", name="run/a", tag=str(tag))
    return wire.refusal("SetTag", [{"name": "run/a", "tag": "more"}])


def holding(wire, limit):
    piece = {"pack_id": bytes(16), "piece": {"length_bytes": 1, "digest": digest(b"")}}
    read = piece | {"held": {"parts": [{}] * (limit + 1)}}
    return wire.refusal("Read", [{"project": "run", "reads": [read], "accepted_codecs": [1]}])


def rebuilding(wire, limit):
    pieces = [{"length_bytes": MIB}] * (limit // MIB + 1)
    deltas = [{"piece": i, "length_bytes": 1} for i in range(len(pieces))]
    return wire.refusal("Write", [START, {"pieces": pieces, "deltas": deltas}])


def following(wire, limit):
    ask = wire.channel.unary_unary("/shardkeep.v1.AdminService/AwaitCheckpoint")
    request = message("AwaitCheckpointRequest", run="run", wait_ms=20_000).SerializeToString()
    ended = queue.SimpleQueue()
    calls = [ask.future(request) for _ in range(limit + 1)]
    for call in calls:
        call.add_done_callback(ended.put)
    return ended.get().exception()


QUICK = {
    "tags of one checkpoint": tagging,
    "held parts in a read": holding,
    "bytes in a frame": rebuilding,
    "ranks": lambda wire, n: saving(wire, member={"job": "job", "world_size": n + 1}),
    "pieces": lambda wire, n: planning(wire, shape=[n * 2 * MIB + 1]),
    "dimensions": lambda wire, n: planning(wire, shape=[1] * (n + 1)),
    "bytes in a key": lambda wire, n: planning(wire, key="k" * (n + 1)),
    "bytes of nesting": lambda wire, n: planning(wire, nesting=bytes(n + 1)),
    "bytes in a value": reporting_a_value,
    "bytes in a name": lambda wire, n: saving(wire, name="run/".ljust(n + 1, "a")),
    "bytes in a job id": lambda wire, n: saving(wire, member={**ALONE, "job": "j" * (n + 1)}),
    "bytes in a group name": lambda wire, n: saving(wire, member={**ALONE, "group": "g" * (n + 1)}),
    "labels": lambda wire, n: saving(wire, labels={str(i): "" for i in range(n + 1)}),
    "bytes in a label": lambda wire, n: saving(wire, labels={"note": "x" * (n + 1)}),
    "bytes in a piece": lambda wire, n: wire.refusal("Write", [START, frame(bytes(n + 1))]),
    "pieces in a frame": lambda wire, n: wire.refusal("Write", [START, frame(*[b"x"] * (n + 1))]),
    "pieces in a pack": lambda wire, n: wire.refusal(
        "Write", [START, *[frame(*[b"x"] * 1024)] * (n // 1024), frame(b"x")]
    ),
    "reads in a request": lambda wire, n: reading(wire, n + 1, 1),
    "bytes in a request": reading_stored,
}
# The server must take in all that is allowed before it can know that there is more.
HEAVY = {
    "entries": lambda wire, n: paging(wire, n // 2**16 + 1, entries=[ENTRY] * 2**16),
    "shards": lambda wire, n: paging(wire, n // 2**16 + 1, shards=[{}] * 2**16),
    "bytes in a plan": lambda wire, n: paging(
        wire, n // MIB, entries=[{**ENTRY, "nesting": bytes(2**14)}] * 64
    ),
    "bytes in a pack": filling_a_pack,
    "followers": following,
    "open saves": lambda wire, n: leaving_open(
        wire, n, "Save", lambda member: join("run/b", member=member, failure="")
    ),
    "open loads": lambda wire, n: leaving_open(
        wire, n, "Load", lambda member: {"open": {"name": "run/a", "member": member}}
    ),
}


# The client enforces these. Each has a file name, and the start of such a file of a given size.
FILES = {
    "bytes in an index": ("model.safetensors.index.json", lambda n: b"{"),
    "bytes in one safetensors header": (
        "model.safetensors",
        lambda n: n.to_bytes(8, "little") + b"{",
    ),
}


def test_every_limit_is_documented_and_tried():
    folders = ("common", "transport", "server", "client/formats")
    sources = [it for name in folders for it in ROOT.glob(f"{name}/**/*.cc")]
    text = "".join(it.read_text() for it in sources if not it.stem.endswith("_test"))
    enforced = set(re.findall(r'CheckLimit\(\s*"([^"]+)"', text))
    enforced = {
        it for it in enforced if not re.search("steps|token|data servers|address|bucket", it)
    }
    assert enforced == set(LIMITS) == {*QUICK, *HEAVY, *FILES}


@pytest.mark.parametrize("what", FILES)
def test_a_file_one_past_a_limit_is_not_imported(store, name, tmp_path, what):
    (file_name, start), size = FILES[what], LIMITS[what] + 1
    with (tmp_path / file_name).open("wb") as file:
        file.write(start(size))
        file.truncate(len(start(size)) - 1 + size)
    message = rf"{file_name}: .* {size}\b.*, and the limit is {LIMITS[what]}$"
    with pytest.raises(shardkeep.InvalidArgumentError, match=message):
        store.import_(tmp_path, name)


@pytest.mark.parametrize(
    "what", [*QUICK, *(pytest.param(it, marks=pytest.mark.slow) for it in HEAVY)]
)
def test_one_past_a_limit_is_refused_by_name(start_server, what):
    server = start_server(under=caps(512, 5) if what in QUICK else caps(4096, 120))
    wire = Wire(server.address)
    error = {**QUICK, **HEAVY}[what](wire, LIMITS[what])
    assert (error.code(), reason(error)) == (Code.INVALID_ARGUMENT, "REASON_LIMIT_EXCEEDED")
    assert re.search(rf"too many {what}: \d+, and the limit is {LIMITS[what]}$", error.details())
    assert wire.ask("Ping").version
    print(f"{what}: the server's peak was {peak_mib(server)} MiB")


def test_oversized_and_compressed_messages_are_refused_unread(start_server):
    wire = Wire(start_server(under=caps(512, 5)).address)
    assert wire.refusal("Write", [bytes(4 * MIB + 1)]).code() == Code.RESOURCE_EXHAUSTED
    compressed = wire.method("Write")(iter([bytes(64 * MIB)]), compression=grpc.Compression.Gzip)
    assert compressed.code() == Code.UNIMPLEMENTED
    assert wire.ask("Ping").version


def test_what_is_exactly_at_the_limits_is_kept(store, run):
    name = f"{run}/".ljust(LIMITS["bytes in a name"], "n")
    size = LIMITS["bytes in a label"]
    labels = {str(i).ljust(size, "-"): "v" * size for i in range(LIMITS["labels"])}
    state = {"k" * LIMITS["bytes in a key"]: torch.ones([1] * LIMITS["dimensions"])}
    store.save(name, state, labels=labels)
    assert store.info(name).labels == labels
    torch.testing.assert_close(store.read(name), state)
    with pytest.raises(shardkeep.InvalidArgumentError, match="bytes in a name") as caught:
        store.save(name + "n", state)
    assert caught.value.reason == "limit_exceeded"


def test_the_last_rank_of_the_largest_job_is_told_who_is_missing(start_server):
    wire = Wire(start_server(under=caps(512, 5)).address)
    member = {"job": "job", "rank": LIMITS["ranks"] - 1, "world_size": LIMITS["ranks"]}
    error = saving(wire, plan(w=np.zeros(1)), member=member, timeout_ms=3000)
    assert reason(error) == "REASON_RANKS_MISSING"
    assert f"0-{LIMITS['ranks'] - 2}" in error.details()


@pytest.mark.slow
def test_a_million_keys_are_kept(start_server):
    server = start_server(under=caps(4096, 120))
    store = shardkeep.connect(server.address)
    numbers = torch.arange(1_000_000)
    store.save("run/a", {f"layers.{i}.weight": it for i, it in enumerate(numbers.split(1))})
    assert torch.equal(torch.cat(list(store.read("run/a").values())), numbers)
    print(f"a million keys: the server's peak was {peak_mib(server)} MiB")


def test_a_stream_past_the_budget_waits_its_turn_while_other_calls_are_answered(start_server):
    wire = Wire(start_server("--max-streams", "2").address)
    holders = [wire.stream("Write", START) for _ in range(2)]
    assert all(holder.receive().ready for holder in holders)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(wire.put, "run/a", np.zeros(1))
        with pytest.raises(TimeoutError):
            waiting.result(timeout=0.5)
        assert wire.names("run") == []
        holders[0].close()
        assert waiting.result().name == "run/a"


def test_64_clients_at_once_finish_within_the_memory_budget_while_ls_answers(start_server):
    streams = 8
    server = start_server("--max-streams", str(streams))
    shardkeep.connect(server.address).save("first/a", {})
    idle_mib = peak_mib(server)
    numbers = torch.arange(4 * MIB + 64, dtype=torch.int32)

    def save_and_load(client):
        weight = numbers[client : client + 4 * MIB]
        with shardkeep.connect(server.address) as store:
            store.save(f"client-{client}/a", {"w": weight})
            return torch.equal(store.read(f"client-{client}/a")["w"], weight)

    answers = 0
    with ThreadPoolExecutor(64) as pool:
        clients = [pool.submit(save_and_load, client) for client in range(64)]
        while not all(client.done() for client in clients):
            assert "first" in CommandLine(server.address)("ls")
            answers += 1
    assert all(client.result() for client in clients)
    assert answers > 1
    print(f"the server's peak rose from {idle_mib} to {peak_mib(server)} MiB; {answers} listings")
    assert peak_mib(server) - idle_mib < 16 * streams + 0.5 * 5 * 64  # Five connections each.
