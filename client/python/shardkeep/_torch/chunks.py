"""Cuts a full tensor along its first dimension as FSDP does, with no communication."""

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import (
    Shard as LocalShard,
)
from torch.distributed._shard.sharded_tensor import (
    ShardedTensor,
    ShardedTensorMetadata,
    ShardMetadata,
    TensorProperties,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardkeep._errors import InvalidArgumentError


def chunk_as_dtensor(tensor: torch.Tensor, mesh: DeviceMesh) -> DTensor:
    """A copy of this rank's chunk of `tensor`, which every rank of `mesh` must hold whole.

    The last dimension of the mesh shards and any others replicate: a 1-D mesh gives FSDP's layout,
    and a 2-D mesh HSDP's.
    """
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise InvalidArgumentError(f"rank {dist.get_rank()} is not in the given mesh")
    return DTensor.from_local(
        _copy_rows(tensor, _rows(tensor, mesh.shape[-1], coordinate[-1])),
        mesh,
        [*[Replicate()] * (mesh.ndim - 1), Shard(0)],
        run_check=False,
        shape=tensor.shape,
        stride=torch.empty(tensor.shape, device="meta").stride(),
    )


def chunk_as_sharded_tensor(
    tensor: torch.Tensor, group: dist.ProcessGroup | None = None
) -> ShardedTensor:
    """A copy of this rank's chunk of `tensor`, which every rank of `group` must hold whole.

    The last ranks get no shard if the rows run out.
    """
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    described, local = [], []
    for index, rank in enumerate(ranks):
        rows = _rows(tensor, len(ranks), index)
        if rows or index == 0:
            described.append(
                ShardMetadata(
                    shard_offsets=[rows.start] + [0] * (tensor.ndim - 1),
                    shard_sizes=[len(rows), *tensor.shape[1:]],
                    placement=f"rank:{rank}/{tensor.device}",
                )
            )
            if rank == dist.get_rank():
                local.append(LocalShard(_copy_rows(tensor, rows), described[-1]))
    metadata = ShardedTensorMetadata(described, tensor.shape, TensorProperties(dtype=tensor.dtype))
    return ShardedTensor._init_from_local_shards_and_global_metadata(
        local, metadata, process_group=group
    )


def _rows(tensor: torch.Tensor, count: int, index: int) -> range:
    if tensor.ndim == 0:
        raise InvalidArgumentError("a 0-dimensional tensor has no rows to cut")
    size = -(-len(tensor) // count)
    return range(len(tensor))[index * size : (index + 1) * size]


def _copy_rows(tensor: torch.Tensor, rows: range) -> torch.Tensor:
    return tensor.detach()[rows.start : rows.stop].clone(memory_format=torch.contiguous_format)
