"""Saves and loads NumPy arrays with nothing but stubs generated from the .proto files.

It follows docs/protocol.md, and leaves out retries, values and parallel streams.

    python -m grpc_tools.protoc -I proto --python_out=stubs --grpc_python_out=stubs \\
        proto/shardkeep/v1/*.proto
    touch stubs/shardkeep/__init__.py
    PYTHONPATH=stubs python examples/grpc_client.py 127.0.0.1:7070 example/step-1
"""

import queue
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import grpc
import numpy as np
import xxhash
from shardkeep.v1 import data_pb2, data_pb2_grpc, planning_pb2, planning_pb2_grpc, types_pb2


class Shard(NamedTuple):
    """This rank's box of a tensor."""

    shape: Sequence[int]
    offsets: Sequence[int]
    array: np.ndarray


class Stream:
    """A call that streams both ways."""

    def __init__(self, method: Any, **options: Any) -> None:
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.replies = method(iter(self._requests.get, None), **options)

    def send(self, request: Any) -> None:
        """None ends the requests."""
        self._requests.put(request)

    def receive(self) -> Any:
        return next(self.replies)

    def pages(self, step: str) -> Iterator[Any]:
        for reply in self.replies:
            if reply.HasField(step):
                yield (page := getattr(reply, step))
                if page.last:
                    return

    def close(self) -> None:
        self.send(None)
        self.replies.cancel()


def digest(data: bytes) -> bytes:
    return b"\x01" + xxhash.xxh3_128_digest(data)


def cut(array: np.ndarray, piece_bytes: int) -> Iterator[bytes]:
    if array.size == 0:
        return
    if array.ndim == 0:
        yield array.tobytes()
    elif slices := piece_bytes // array[0].nbytes:
        for first in range(0, len(array), slices):
            yield array[first : first + slices].tobytes()
    else:
        for inner in array:
            yield from cut(inner, piece_bytes)


def plan_of(shards: dict[str, Shard]) -> planning_pb2.PlanPage:
    plan = planning_pb2.PlanPage(last=True)
    for index, (key, (shape, offsets, array)) in enumerate(shards.items()):
        dtype = f"DTYPE_{array.dtype.name.upper()}"
        plan.entries.add(key=key, kind="ENTRY_KIND_TENSOR", dtype=dtype, shape=shape)
        plan.shards.add(entry=index, box=types_pb2.Box(offsets=offsets, sizes=array.shape))
    return plan


def error_detail(error: grpc.RpcError) -> types_pb2.ErrorDetail:
    trailer = dict(error.trailing_metadata())["grpc-status-details-bin"]
    return types_pb2.ErrorStatus.FromString(trailer).details[0].value


class Client:
    """One rank of a job. `options`, such as `metadata` and `timeout`, go to every call."""

    def __init__(
        self, channel: grpc.Channel, job: str = "", rank: int = 0, ranks: int = 1, **options: Any
    ) -> None:
        self.planning = planning_pb2_grpc.PlanningServiceStub(channel)
        self.data = data_pb2_grpc.DataServiceStub(channel)
        self.options = options
        self.member = types_pb2.Member(
            job=job, rank=rank, world_size=ranks, incarnation=secrets.randbits(64)
        )

    def join(self, name: str, **terms: Any) -> Stream:
        save = Stream(self.planning.Save, **self.options)
        request_id = secrets.randbits(64) | 1
        join = planning_pb2.JoinSave(name=name, member=self.member, request_id=request_id, **terms)
        save.send(planning_pb2.SaveRequest(join=join))
        return save

    def write_pack(self, ticket: data_pb2.WriteTicket, pieces: Sequence[bytes]) -> bytes:
        with closing(Stream(self.data.Write, **self.options)) as pack:
            pack.send(data_pb2.WriteRequest(start=ticket))
            pack.receive()
            for piece in pieces:
                header = data_pb2.PieceHeader(length_bytes=len(piece), digest=digest(piece))
                pack.send(data_pb2.WriteRequest(pieces=[header], payload=piece))
            pack.send(data_pb2.WriteRequest(seal=True))
            return pack.receive().pack_id

    def fulfil(
        self, task: planning_pb2.AssignmentPage, arrays: Sequence[np.ndarray]
    ) -> planning_pb2.ReportPage:
        digests = (task.known_digests[at : at + 17] for at in range(0, len(task.known_digests), 17))
        known = set(zip(task.known_shards, task.known_pieces, digests, strict=True))
        report = planning_pb2.ReportPage(last=True)
        changed = []
        for shard in task.write:
            for index, piece in enumerate(cut(arrays[shard], task.piece_bytes)):
                where = report.pieces.add(shard=shard, digest=digest(piece))
                if (shard, index, where.digest) not in known:
                    changed.append((where, piece))
        if changed:
            pack_id = self.write_pack(task.ticket, [piece for _, piece in changed])
            for slot, (where, _) in enumerate(changed):
                where.pack_id, where.slot = pack_id, slot
        report.replica_digests.extend(digest(arrays[shard].tobytes()) for shard in task.compare)
        return report

    def save(self, name: str, shards: dict[str, Shard], **terms: Any) -> types_pb2.Checkpoint:
        with closing(self.join(name, **terms)) as save:
            save.send(planning_pb2.SaveRequest(plan=plan_of(shards)))
            task = planning_pb2.AssignmentPage()
            while not (reply := save.receive()).HasField("committed"):
                known_digests = task.known_digests + reply.assignment.known_digests
                task.MergeFrom(reply.assignment)
                task.known_digests = known_digests
                if task.last:
                    report = self.fulfil(task, [shard.array for shard in shards.values()])
                    save.send(planning_pb2.SaveRequest(report=report))
                    task.Clear()
            return reply.committed.checkpoint

    def open(self, name: str) -> tuple[Stream, dict[str, planning_pb2.ListedEntry]]:
        load = Stream(self.planning.Load, **self.options)
        load.send(planning_pb2.LoadRequest(open={"name": name, "member": self.member}))
        return load, {it.entry.key: it for page in load.pages("listing") for it in page.entries}

    def plan_reads(self, load: Stream, entry_id: int, box: types_pb2.Box) -> list[Any]:
        load.send(planning_pb2.LoadRequest(wants={"wants": [{"entry_id": entry_id, "box": box}]}))
        return [read for page in load.pages("plan") for read in page.reads]

    def load(self, name: str, shards: dict[str, Shard]) -> None:
        """Fills each shard's array."""
        load, listing = self.open(name)
        with closing(load), closing(Stream(self.data.Read, **self.options)) as data:
            for key, (shape, offsets, array) in shards.items():
                if listing[key].entry != plan_of({key: Shard(shape, offsets, array)}).entries[0]:
                    raise ValueError(f"{key} has another dtype or shape")
                box = types_pb2.Box(offsets=offsets, sizes=array.shape)
                for planned in self.plan_reads(load, listing[key].id, box):
                    data.send(
                        data_pb2.ReadRequest(project=name.split("/")[0], reads=[planned.read])
                    )
                    reply = data.receive()
                    if reply.results[0].sent.digest != digest(reply.payload):
                        raise OSError(f"{key}: {reply.results[0]}")
                    places = zip(planned.box.offsets, offsets, planned.box.sizes, strict=True)
                    region = tuple(slice(at - own, at - own + size) for at, own, size in places)
                    elements = np.frombuffer(reply.payload, array.dtype)
                    array[region] = elements.reshape(planned.box.sizes)
            load.send(planning_pb2.LoadRequest(close=True))
            list(load.replies)


def main(address: str, name: str) -> None:
    weight = np.arange(1500 * 1000, dtype=np.float32).reshape(1500, 1000)
    corner = np.empty((700, 10), np.float32)
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        client = Client(channel)
        saved = client.save(name, {"weight": Shard(weight.shape, (0, 0), weight)})
        client.load(name, {"weight": Shard(weight.shape, (800, 990), corner)})
    print(f"Saved {saved.logical_bytes} bytes. The corner sums to {corner.sum(dtype=float):.0f}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
