"""One small model and its optimizer, after one step, under every way of spreading them out."""

import functools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._pytree import tree_map_only

import shardkeep

WIDTH = 7  # No world size divides it.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)
        self.gain = nn.Parameter(torch.rand(1, WIDTH))  # One row, so most ranks get no chunk.

    def forward(self, x):
        return self.down(self.up(x).tanh()) * self.gain


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleDict({str(i): Block() for i in range(4)})
        self.register_buffer("seen", torch.randint(1000, ()))

    def forward(self, x):
        return functools.reduce(lambda x, block: block(x), self.blocks.values(), x)


class Job(NamedTuple):
    native: dict  # What a user of the native interface passes.
    for_dcp: object  # A function that gives what a user of DCP passes.


def job(wrap, seed, steps=1):
    torch.manual_seed(seed)
    model = wrap(Model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 + seed, foreach=False)
    for _ in range(steps):
        model(torch.randn(3, WIDTH)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def for_dcp():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    return Job({"model": model, "optimizer": optimizer}, for_dcp)


def mesh_of(*names):
    shape = [dist.get_world_size() // 2, 2] if len(names) == 2 else [dist.get_world_size()]
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def fsdp1(model):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def fsdp2(model, mesh):
    for block in model.blocks.values():
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    for block in model.blocks.values():
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def fsdp2_with_tensor_parallel(model):
    mesh = mesh_of("dp", "tp")
    return fsdp2(tensor_parallel(model, mesh["tp"]), mesh["dp"])


def pipeline_stage(model):
    for name in list(model.blocks):
        if int(name) % dist.get_world_size() != dist.get_rank():
            del model.blocks[name]
    return model


def by_hand(shard, seed, steps=1):
    whole = job(lambda model: model, seed).for_dcp()
    state = tree_map_only(torch.Tensor, lambda t: shard(t) if t.ndim else t, whole)
    return Job(state, lambda: state)


def flat_ranges(tensor):
    """Two ranges for each rank, as when a ZeRO optimizer has two buckets."""
    ends = torch.linspace(0, tensor.numel(), 2 * dist.get_world_size() + 1).int().tolist()
    return shardkeep.LocalShardsContainer(
        shardkeep.FlatShard(tensor.flatten()[ends[i] : ends[i + 1]].clone(), tensor.shape, ends[i])
        for i in range(dist.get_rank(), len(ends) - 1, dist.get_world_size())
    )


class DealtColumns(torch.Tensor):
    """A sharding known only through DCP's protocol: columns, dealt out to the ranks like cards."""

    def __new__(cls, whole):
        self = torch.Tensor._make_wrapper_subclass(cls, whole.shape, dtype=whole.dtype)
        self.columns = {
            torch.Size([0] * (whole.ndim - 1) + [i]): whole[..., i : i + 1].clone()
            for i in range(dist.get_rank(), whole.shape[-1], dist.get_world_size())
        }
        return self

    def __create_chunk_list__(self):
        return [ChunkStorageMetadata(offsets=at, sizes=t.shape) for at, t in self.columns.items()]

    def __create_write_items__(self, fqn, _):
        properties = TensorProperties(dtype=self.dtype)
        return [
            WriteItem(
                index=MetadataIndex(fqn, chunk.offsets),
                type=WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk=chunk, properties=properties, size=self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index):
        return self.columns[index.offset]

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


LAYOUTS = {
    "ddp": functools.partial(job, nn.parallel.DistributedDataParallel),
    "fsdp1": functools.partial(job, fsdp1),
    "fsdp2": functools.partial(job, lambda model: fsdp2(model, mesh_of("dp"))),
    "hsdp": functools.partial(job, lambda model: fsdp2(model, mesh_of("replicate", "shard"))),
    "tp": functools.partial(job, lambda model: tensor_parallel(model, mesh_of("tp"))),
    "fsdp2+tp": functools.partial(job, fsdp2_with_tensor_parallel),
    "pipeline": functools.partial(job, pipeline_stage),
    "flat": functools.partial(by_hand, flat_ranges),
    "protocol": functools.partial(by_hand, DealtColumns),
}


def local_contents(state):
    """A copy of what this rank holds, by key. It leaves out the names of a group's members."""

    def local(node):
        if isinstance(node, DTensor):
            return [node.to_local().clone()]
        if isinstance(node, ShardedTensor):
            return [shard.tensor.clone() for shard in node.local_shards()]
        if hasattr(node, "__create_chunk_list__"):
            indexes = [MetadataIndex("", chunk.offsets) for chunk in node.__create_chunk_list__()]
            return [node.__get_tensor_shard__(index).clone() for index in indexes]
        return node.clone() if isinstance(node, torch.Tensor) else node

    flat = flatten_state_dict(state)[0]
    return {key: local(flat[key]) for key in sorted(flat) if not key.endswith(".params")}
