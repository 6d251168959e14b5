"""Placements that the usual wrappers do not produce, and the functions that cut chunks."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._shard_utils import _create_chunk_sharded_tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import shardkeep
from compare import assert_same

PLACEMENTS = [
    *itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2),
    (_StridedShard(0, split_factor=2), Shard(0)),
    (_StridedShard(0, split_factor=2), Replicate()),
    (_StridedShard(1, split_factor=3), Shard(0)),
]
SHAPES = [(8, 6), (7, 5), (1, 3), (0, 2)]


def numbered(shape):
    return torch.arange(1.0, shape[0] * shape[1] + 1).view(shape)


def whole_tensors():
    return {f"{shape} {p}": numbered(shape) for shape in SHAPES for p in PLACEMENTS}


def save_and_load_every_placement(address, name):
    store, mesh = shardkeep.connect(address), init_device_mesh("cpu", (2, 2))

    def distributed(scale):
        return {
            f"{shape} {p}": distribute_tensor(numbered(shape) * scale, mesh, p, src_data_rank=None)
            for shape in SHAPES
            for p in PLACEMENTS
        }

    saved, loaded, through_dcp = distributed(1), distributed(0), distributed(0)
    store.save(name, saved)
    store.load(name, loaded)
    dcp.save(saved, storage_writer=shardkeep.Writer(f"{name}-dcp", server=address))
    dcp.load(through_dcp, storage_reader=shardkeep.Reader(name, server=address))
    for key, state in itertools.product(saved, [loaded, through_dcp]):
        assert_same(state[key].to_local(), saved[key].to_local(), key)


def test_every_placement_puts_elements_where_pytorch_does(ranks, store, name):
    ranks.run(4, save_and_load_every_placement, store.address, name)
    for saved in name, f"{name}-dcp":
        assert_same(store.read(saved), whole_tensors())


def save_and_load_uneven_fsdp2_over_tensor_parallel(address, name, mesh_shape):
    mesh = init_device_mesh("cpu", mesh_shape, mesh_dim_names=("dp", "tp"))

    modules = []  # On PyTorch 2.9, only these show that FSDP2 did the cutting.

    def sharded(scale):
        layers = {}
        for rows in range(1, 20):
            layer = torch.nn.Linear(2, rows, bias=False)
            layer.weight.data = numbered((rows, 2)) * scale
            parallelize_module(layer, mesh["tp"], ColwiseParallel(), src_data_rank=None)
            layers[rows] = fully_shard(layer, mesh=mesh["dp"]).weight
            modules.append(layer)
        return layers

    store, saved, loaded = shardkeep.connect(address), sharded(1), sharded(0)
    store.save(name, saved)
    store.load(name, loaded)
    assert_same(*([it.to_local() for it in state.values()] for state in (loaded, saved)))


@pytest.mark.parametrize("mesh_shape", [(3, 2), (2, 3)])
def test_uneven_rows_lie_where_fsdp2_cuts_them(ranks, store, name, mesh_shape):
    ranks.run(6, save_and_load_uneven_fsdp2_over_tensor_parallel, store.address, name, mesh_shape)
    assert_same(store.read(name), {rows: numbered((rows, 2)) for rows in range(1, 20)})


def save_unusual_dtensors(address, name):
    store, rank = shardkeep.connect(address), dist.get_rank()
    mesh, part_of_the_world = init_device_mesh("cpu", [3]), DeviceMesh("cpu", [1, 2])
    whole = numbered((6, 2))
    rows = [whole[i : i + 1].clone() for i in (rank, rank + 3)]
    wrapper = LocalShardsWrapper(rows, [(rank, 0), (rank + 3, 0)])
    state = {
        "submesh": distribute_tensor(whole, part_of_the_world, [Shard(0)], src_data_rank=None),
        "wrapper": DTensor.from_local(wrapper, mesh, [Shard(0)], shape=whole.shape, stride=(2, 1)),
    }
    store.save(name, state)

    reader = shardkeep.Reader(name, server=address)
    for load in lambda meta: store.load(name, meta), lambda m: dcp.load(m, storage_reader=reader):
        meta = {"submesh": shardkeep.chunk_as_dtensor(whole, mesh).to("meta")}
        load(meta)
        assert_same(meta["submesh"].to_local(), whole.chunk(3)[rank])

    partial = {"grad": DTensor.from_local(torch.ones(2), mesh, [Partial()])}
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"'grad'.*Partial"):
        store.save(name, partial, overwrite=True)


def test_submeshes_wrappers_and_meta_work_and_partial_is_refused(ranks, store, name):
    ranks.run(3, save_unusual_dtensors, store.address, name)
    assert_same(store.read(name), {"submesh": numbered((6, 2)), "wrapper": numbered((6, 2))})


def compare_chunks_with_fsdp():
    line, grid = init_device_mesh("cpu", [4]), init_device_mesh("cpu", [2, 2])
    for whole in map(numbered, SHAPES[:-1]):
        for mesh, placements in (line, [Shard(0)]), (grid, [Replicate(), Shard(0)]):
            ours = shardkeep.chunk_as_dtensor(whole, mesh)
            assert ours.placements == tuple(placements)
            assert_same(ours.to_local(), distribute_tensor(whole, mesh, placements).to_local())
            assert_same(ours.full_tensor(), whole)
        ours = shardkeep.chunk_as_sharded_tensor(whole)
        theirs = _create_chunk_sharded_tensor(
            whole, dist.get_rank(), 4, 1, dist.group.WORLD, torch.device("cpu")
        )
        assert ours.metadata().shards_metadata == theirs.metadata().shards_metadata
        assert_same(*([shard.tensor for shard in t.local_shards()] for t in (ours, theirs)))


def test_chunks_are_cut_as_fsdp_cuts_them(ranks):
    ranks.run(4, compare_chunks_with_fsdp)


def load_with_the_fsdp_dimension_replicated(address, name):
    store, whole = shardkeep.connect(address), numbered((10, 3))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    both = [_StridedShard(0, split_factor=2), Shard(0)]
    store.save(name, {"w": distribute_tensor(whole, mesh, both, src_data_rank=None)})
    state = {"w": distribute_tensor(torch.zeros_like(whole), mesh, [Replicate(), Shard(0)])}
    report = store.load(name, state)
    assert_same(state["w"].to_local(), whole.chunk(2)[mesh["tp"].get_local_rank()])
    return report.bytes


def test_a_load_undoes_fsdp_and_keeps_tensor_parallel_shards(ranks, server, name):
    assert ranks.run(4, load_with_the_fsdp_dimension_replicated, server.address, name) == [60] * 4


def with_shard_fields(rank, fill, device="cpu"):
    """Rows `rank` and `rank + 2` of a 4 x 2 tensor, with padding between and after them."""
    local = torch.full((4, 2), -1.0, device=device)
    local[0], local[2] = (fill * numbered((4, 2))[i].to(device) for i in (rank, rank + 2))
    local.global_shape, local.global_offsets = (4, 2), ((rank, 0), (rank + 2, 0))
    local.local_offsets, local.local_sizes = ((0, 0), (2, 0)), ((1, 2), (1, 2))
    return local


def save_and_load_with_shard_fields(address, name):
    store, rank = shardkeep.connect(address), dist.get_rank()
    saved, other = with_shard_fields(rank, 1), with_shard_fields(1 - rank, 1)
    store.async_save(name, {"w": saved}).result()
    state = {"w": with_shard_fields(1 - rank, 0)}
    store.load(name, state)
    assert_same(state["w"], other)
    store.load(name, meta := {"w": with_shard_fields(1 - rank, 0, "meta")})
    assert_same(meta["w"][::2], other[::2])
    if hasattr(dcp, "protocol"):  # From PyTorch 2.14 on, DCP knows these fields too.
        dcp.async_save({"w": saved}, storage_writer=shardkeep.Writer(name, server=address)).result()
        state = {"w": with_shard_fields(1 - rank, 0)}
        dcp.load(state, storage_reader=shardkeep.Reader(name, server=address))
        assert_same(state["w"], other)


def test_a_plain_tensor_with_shard_fields_is_sharded_and_its_padding_left_out(ranks, store, name):
    ranks.run(2, save_and_load_with_shard_fields, store.address, name)
    assert_same(store.read(name), {"w": numbered((4, 2))})
