"""Speaks to a server through stubs generated from the .proto files, one message at a time."""

import atexit
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

import grpc
import numpy as np
from google.protobuf import message_factory
from grpc_tools import protoc

import shardkeep

ROOT = Path(__file__).parents[3]
STUBS = Path(tempfile.mkdtemp(prefix="shardkeep-stubs-"))
atexit.register(shutil.rmtree, STUBS)
_outputs = [f"--python_out={STUBS}", f"--grpc_python_out={STUBS}"]
assert (
    protoc.main(["", f"-I{ROOT}/proto", *_outputs, *map(str, ROOT.glob("proto/**/*.proto"))]) == 0
)
# For other processes the stubs take the package's place. In this one they join it.
(STUBS / "shardkeep/__init__.py").touch()
shardkeep.__path__.append(str(STUBS / "shardkeep"))
sys.path.append(str(ROOT / "examples"))

import grpc_client  # noqa: E402

FILES = [
    __import__(f"shardkeep.v1.{path.stem}", fromlist=["DESCRIPTOR"]).DESCRIPTOR
    for path in sorted(STUBS.glob("shardkeep/v1/*_pb2.py"))
]
METHODS = {
    method.name: method
    for file in FILES
    for service in file.services_by_name.values()
    for method in service.methods
}
Code = grpc.StatusCode
digest = grpc_client.digest
ALONE = {"world_size": 1}


def message(type_name, /, **fields):
    descriptor = FILES[0].pool.FindMessageTypeByName(f"shardkeep.v1.{type_name}")
    return message_factory.GetMessageClass(descriptor)(**fields)


def whole(**arrays):
    return {key: grpc_client.Shard(it.shape, [0] * it.ndim, it) for key, it in arrays.items()}


def plan(**arrays):
    return {"plan": grpc_client.plan_of(whole(**arrays))}


def join(name, **terms):
    return {"join": {"name": name, "member": ALONE, "request_id": secrets.randbits(64), **terms}}


def frame(*pieces, **more):
    headers = [{"length_bytes": len(piece), "digest": digest(piece)} for piece in pieces]
    return {"pieces": headers, "payload": b"".join(pieces), **more}


def reason(error):
    detail = grpc_client.error_detail(error)
    return detail.DESCRIPTOR.fields_by_name["reason"].enum_type.values_by_number[detail.reason].name


class Wire(grpc_client.Client):
    """The example's client, with any method by name. A request is a dict of fields, or bytes."""

    def __init__(self, address, token=None, **member):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self.channel = grpc.insecure_channel(address, options)
        metadata = [] if token is None else [("authorization", f"Bearer {token}")]
        super().__init__(self.channel, **member, metadata=metadata, timeout=60)

    def method(self, name):
        method = METHODS[name]

        def encode(request):
            if isinstance(request, dict):
                request = message(method.input_type.name, **request).SerializeToString()
            return request

        path = f"/{method.containing_service.full_name}/{name}"
        return self.channel.stream_stream(path, encode, message(method.output_type.name).FromString)

    def stream(self, name, *requests):
        stream = grpc_client.Stream(self.method(name), **self.options)
        for request in requests:
            stream.send(request)
        return stream

    def call(self, name, requests):
        """Sends the requests without waiting for replies, and returns all of those."""
        return list(self.method(name)(iter(requests), **self.options))

    def ask(self, method, /, **request):
        """The last reply to one request."""
        return self.call(method, [request])[-1]

    def refusal(self, name, requests):
        try:
            replies = self.call(name, requests)
        except grpc.RpcError as error:
            return error
        raise AssertionError(f"{name} succeeded with {replies}")

    def assigned(self, name, array, **terms):
        """A save of one tensor, "w", left at the point where it has its assignment."""
        save = self.stream("Save", join(name, **terms), plan(w=array))
        return save, next(save.pages("assignment"))

    def finish(self, save, task, array):
        save.send({"report": self.fulfil(task, [array])})
        return [reply.committed.checkpoint for reply in save.replies][-1]

    def put(self, name, array, **terms):
        return self.save(name, whole(w=array), **terms)

    def get(self, name, like):
        array = np.empty_like(like)
        self.load(name, whole(w=array))
        return array

    def first_read(self, name):
        """A PieceRead for the first piece of "w"."""
        load, listing = self.open(name)
        shape = listing["w"].entry.shape
        reads = self.plan_reads(
            load, listing["w"].id, {"offsets": [0] * len(shape), "sizes": shape}
        )
        load.close()
        return reads[0].read

    def names(self, run):
        return [it.name for it in self.ask("ListCheckpoints", run=run).checkpoints]
