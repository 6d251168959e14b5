"""Writes a small store with every kind of entry and log record, for later releases to open.

Usage: write_store_fixture.py tests/stores/format-N.tar.gz

The stores that it has written are never written again, so `state_of` must keep its meaning.
"""

import sys
import tarfile
import tempfile
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import shardkeep
from servers import Server, wait_until

DTYPES = "bool uint8 int16 int64 float16 bfloat16 float64 complex64 float8_e4m3fn"
FILES = {"config.json": b'{"layers": 2}'}


def state_of(step, rank=0):
    embedding = torch.arange(12.0).reshape(4, 3)
    return {
        "model": OrderedDict(embed=embedding, head=embedding, empty=torch.zeros(0, 3)),
        "several pieces": (torch.arange(3 * 300_000) // 100_000 + step).int().reshape(3, -1),
        "dtypes": {name: torch.arange(3).to(getattr(torch, name)) for name in DTYPES.split()},
        "values": [None, True, -(2**70), 0.1, "é", b"\xff", (1, {2: []})],
        "step": torch.tensor(step),
        "seed": 100 + rank,
    }


def wide_state(step):
    """Since format 2. Its layout is large enough to be stored apart from its manifests."""
    return {f"{i:01000}": torch.tensor([i, step]) for i in range(300)}


def save(store, step):
    def save_rank(rank):
        state = state_of(step, rank) | {"loader": shardkeep.PerRank([rank] * (rank + 1))}
        member = {"rank": rank, "world_size": 2, "job_id": "fixture"}
        options = {"labels": {"loss": step}, "files": FILES, "compress": step % 4 == 0}
        store.save(f"team/run/step-{step}", state, **options, **member)

    with ThreadPoolExecutor() as pool:
        list(pool.map(save_rank, range(2)))


def make_history(store, steps):
    """It leaves steps[1], pinned and copied, and steps[3]."""
    for step in steps:
        save(store, step)
    store.pin(f"team/run/step-{steps[1]}")
    store.copy(f"team/run/step-{steps[1]}", f"team/best/copy-{steps[1]}")
    store.delete(f"team/run/step-{steps[0]}")
    store.set_retention("team/run", keep_last=2, keep_every_steps=4)
    store.delete(f"team/run/step-{steps[2]}")
    store.gc()


def write(server):
    store = shardkeep.connect(server.address)
    make_history(store, [1, 2, 3, 4])
    for step in 1, 2:
        store.save(f"wide/step-{step}", wide_state(step))
    store.delete("wide/step-1")
    # These make the snapshot too large for one blob.
    store.save("bulk/0", {}, labels={f"l{i}": "x" * 1024 for i in range(64)})
    for i in range(1, 90):
        store.copy("bulk/0", f"bulk/{i}")

    # A server that finds a hole in its log takes a snapshot, and a rebuild then depends on that.
    server.stop()
    sorted(server.data_dir.glob("log/*"))[1].unlink()
    server.start()
    wait_until(lambda: len([*server.data_dir.glob("snapshots/*")]) == 2, "it has both parts")
    for i in range(90):
        store.delete(f"bulk/{i}")
    store.set_retention("team/run")
    make_history(store, [5, 8, 6, 7])

    pack = max(server.data_dir.glob("packs/*"), key=lambda it: it.stat().st_size)
    sound = pack.read_bytes()
    pack.write_bytes(b"rot" + sound[3:])
    assert store.verify().damage
    pack.write_bytes(sound)
    assert not store.verify().damage


def anonymous(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def main(path):
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder), "--lease-seconds", "0.01")
        try:
            write(server)
        finally:
            server.stop()
        with tarfile.open(path, "x:gz") as archive:
            for name in "catalog", "log", "manifests", "packs", "snapshots":
                archive.add(server.data_dir / name, name, filter=anonymous)


if __name__ == "__main__":
    main(*sys.argv[1:])
