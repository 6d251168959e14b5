"""What the .proto files promise to a client that has nothing else."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import shardkeep
from servers import wait_until
from wire import METHODS, ROOT, STUBS, Code, Wire, grpc_client, reason, whole

Shard = grpc_client.Shard
SMALL = np.arange(12, dtype=np.int32)


def health(wire):
    reply = health_pb2_grpc.HealthStub(wire.channel).Check(health_pb2.HealthCheckRequest())
    return reply.ServingStatus.Name(reply.status)


def test_the_generated_stubs_alone_save_and_load(server, run):
    script = (
        "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__');"
        "print(sys.modules['shardkeep'].__file__, 'torch' in sys.modules)"
    )
    example = ROOT / "examples/grpc_client.py"
    printed = subprocess.check_output(
        [sys.executable, "-c", script, example, server.address, f"{run}/step-1"],
        env={**os.environ, "PYTHONPATH": str(STUBS)},
        text=True,
    )
    weight = torch.arange(1500 * 1000, dtype=torch.float32).reshape(1500, 1000)
    assert printed.splitlines() == [
        f"Saved 6000000 bytes. The corner sums to {weight[800:, 990:].double().sum():.0f}.",
        f"{STUBS}/shardkeep/__init__.py False",
    ]
    assert torch.equal(shardkeep.connect(server.address).read(f"{run}/step-1")["weight"], weight)


def test_two_generated_ranks_save_what_one_loads_across_their_shards(server, run):
    full = np.random.default_rng(0).random((40, 30))

    def save(rank):
        half = Shard(full.shape, (0, 15 * rank), full[:, 15 * rank : 15 * rank + 15])
        shards = {"w": half, **whole(replica=SMALL)}
        return Wire(server.address, job=run, rank=rank, ranks=2).save(f"{run}/a", shards)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(save, range(2))
    assert first == second
    assert first.logical_bytes == full.nbytes + SMALL.nbytes

    rows = np.empty((5, 30))
    Wire(server.address).load(f"{run}/latest", {"w": Shard(full.shape, (7, 0), rows)})
    assert np.array_equal(rows, full[7:12])


@pytest.mark.parametrize("shape", [(), (0, 3), (700_000,), (5, 200_000), (2, 3, 600_000)], ids=str)
def test_the_documented_cut_makes_the_pieces_that_the_library_makes(server, run, shape):
    array = np.random.default_rng(0).random(shape, np.float32)
    wire = Wire(server.address)
    assert wire.put(f"{run}/a", array).stored_bytes == array.nbytes
    store = shardkeep.connect(server.address)
    store.save(f"{run}/b", {"w": torch.from_numpy(array)})
    assert store.info(f"{run}/b").stored_bytes == 0
    assert wire.put(f"{run}/c", array).stored_bytes == 0
    assert np.array_equal(wire.get(f"{run}/c", array), array)


def test_a_failure_carries_its_reason_keys_and_ranks(server, run):
    def save(rank):
        wire = Wire(server.address, job=run, rank=rank, ranks=2)
        with pytest.raises(grpc.RpcError) as caught:
            wire.put(f"{run}/a", SMALL.astype([np.int32, np.int64][rank]))
        return caught.value

    with ThreadPoolExecutor() as pool:
        for error in pool.map(save, range(2)):
            detail = grpc_client.error_detail(error)
            assert (error.code(), reason(error)) == (Code.INVALID_ARGUMENT, "REASON_RANKS_DISAGREE")
            assert (detail.keys, detail.ranks) == (["w"], [0, 1])


def test_a_repeated_join_is_told_of_its_commit(server, run):
    wire = Wire(server.address)
    committed = wire.finish(*wire.assigned(f"{run}/a", SMALL, request_id=7), SMALL)
    join = {"name": f"{run}/a", "member": {"world_size": 1}}
    assert wire.ask("Save", join={**join, "request_id": 7}).committed.checkpoint == committed
    assert wire.refusal("Save", [{"join": {**join, "request_id": 8}}]).code() == Code.ALREADY_EXISTS


def test_reflection_describes_every_method(server):
    reflected = ProtoReflectionDescriptorDatabase(Wire(server.address).channel)
    for name, method in METHODS.items():
        service = method.containing_service
        assert service.full_name in reflected.get_services()
        file = reflected.FindFileContainingSymbol(service.full_name)
        assert name in [it.name for it in file.service[0].method]


def test_sigterm_lets_a_save_under_way_commit_and_takes_no_new_one(own_server):
    wire = Wire(own_server.address)
    assert health(wire) == "SERVING"
    save, task = wire.assigned("run/a", SMALL)
    slower, _ = wire.assigned("other/a", SMALL)
    own_server.process.terminate()
    wait_until(lambda: health(wire) == "NOT_SERVING", "it says that it is stopping")
    with pytest.raises(grpc.RpcError) as caught:
        wire.put("run/b", SMALL)
    assert caught.value.code() == Code.UNAVAILABLE

    assert wire.finish(save, task, SMALL).name == "run/a"
    slower.close()
    assert own_server.process.wait(timeout=20) == 0
    own_server.start()
    assert Wire(own_server.address).names("run") == ["run/a"]


def test_sigterm_does_not_wait_for_ever(start_server):
    server = start_server("--shutdown-seconds", "0.1")
    wire = Wire(server.address)
    wire.put("run/a", SMALL)
    streams = [wire.assigned("run/b", SMALL)[0], wire.open("run/a")[0], wire.stream("Read")]
    server.stop()
    for stream in streams:
        assert stream.replies.code() in (Code.UNAVAILABLE, Code.CANCELLED)


def test_sigterm_does_not_wait_for_a_save_whose_ranks_have_gone(start_server):
    server = start_server("--shutdown-seconds", "3600")
    Wire(server.address).assigned("run/a", SMALL)[0].close()
    server.stop()
    assert 'event="stopping"' in server.log.read_text()
