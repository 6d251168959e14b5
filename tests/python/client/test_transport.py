"""The ways that bytes travel: over TCP or on one host, plain or compressed."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardkeep
from servers import Server


@pytest.fixture(scope="module", params=[False, True], ids=["tcp", "same host"])
def store(request, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("transport"), same_host=request.param)
    with shardkeep.connect(server.address) as store:
        yield store
    server.stop()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.complex64])
def test_compressed_weights_are_smaller_and_load_exactly(store, run, dtype):
    weights = (torch.randn(3000, 3001) * 0.02).to(dtype)
    weights[0, :3] = torch.tensor([float("nan"), float("-inf"), -0.0])
    report = store.save(f"{run}/a", {"w": weights}, compress=True)
    assert report.sent_bytes == report.checkpoint.stored_bytes < 0.9 * weights.nbytes
    turned = torch.empty(3001, 3000, dtype=dtype).t()
    store.load(f"{run}/a", {"w": turned})
    assert torch.equal(turned.contiguous().view(torch.uint8), weights.view(torch.uint8))
    assert store.save(f"{run}/b", {"w": weights}).sent_bytes == 0


def test_noise_is_stored_as_it_is(store, run):
    noise = torch.randint(256, (1 << 20,), dtype=torch.uint8)
    report = store.async_save(f"{run}/a", {"n": noise}, compress=True).result()
    assert report.checkpoint.stored_bytes == noise.nbytes


def test_the_dcp_writer_compresses(store, run):
    writer = shardkeep.Writer(f"{run}/a", server=store.address, compress=True)
    dcp.save({"w": torch.ones(1 << 20)}, storage_writer=writer)
    assert store.latest(run).stored_bytes < 0.8 * (4 << 20)
    assert torch.equal(store.read(f"{run}/a")["w"], torch.ones(1 << 20))
