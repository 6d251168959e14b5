"""PyTorch's sharded tensors: DTensor, ShardedTensor, and DCP's protocol for any other."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from shardkeep._errors import invalid
from shardkeep._state.shards import Layout, LocalShard, whole

# The indexes that a rank holds along one dimension, in the order in which it holds them.
Runs = tuple[range, ...]


def layout_of(key: str, tensor: Any) -> Layout | None:
    if isinstance(tensor, DTensor):
        for placement in tensor.placements:
            if placement.is_partial():
                raise invalid(
                    key, f"is placed as {placement!r}, so no rank has its value; redistribute it"
                )
        if not hasattr(tensor._local_tensor, "__create_write_items__"):
            return Layout(tensor.dtype, tensor.shape, _dtensor_shards(key, tensor))
    if hasattr(tensor, "__create_write_items__"):
        return _protocol_layout(key, tensor)
    if isinstance(tensor, ShardedTensor):
        return _sharded_tensor_layout(key, tensor)
    return whole(tensor)


def _dtensor_shards(key: str, tensor: DTensor) -> list[LocalShard]:
    mesh, local = tensor.device_mesh, tensor._local_tensor
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return []
    if not all(isinstance(p, Shard | _StridedShard) or p.is_replicate() for p in tensor.placements):
        raise invalid(key, f"has placements that Shardkeep does not know: {tensor.placements}")
    place = tensor.shape, tensor.placements, mesh.shape, tuple(coordinate)
    held, expected = _held_runs(*place, False)
    if _chunks_once() and _held_runs(*place, True) != (held, expected) and not _is_fsdps(tensor):
        held, expected = _held_runs(*place, True)
    if 0 in expected and local.numel() == 0:
        return []
    if local.shape != expected:
        raise invalid(
            key,
            f"has a local shard of shape {list(local.shape)} where its placements give "
            f"{list(expected)}; describe it with shardkeep.Shard instead",
        )
    if all(len(runs) == 1 for runs in held):
        return [(tuple(runs[0].start for runs in held), local)]
    return [
        (tuple(start for start, _ in box), local.detach()[tuple(part for _, part in box)])
        for box in itertools.product(*map(_locate, held))
    ]


@functools.lru_cache(maxsize=4096)
def _held_runs(
    shape: tuple[int, ...],
    placements: tuple[Placement, ...],
    mesh_shape: tuple[int, ...],
    coordinate: tuple[int, ...],
    chunk_once: bool,
) -> tuple[tuple[Runs, ...], tuple[int, ...]]:
    """The runs that a rank holds in each dimension, and the shape that they add up to.

    PyTorch's own function gives one offset per dimension, which is wrong for a strided shard that
    no later placement makes contiguous.
    """
    held: list[Runs] = [(range(size),) for size in shape]
    for dim in range(len(shape)):
        cuts = [
            _Cut(int(getattr(placement, "split_factor", 1)), ranks, rank)
            for placement, ranks, rank in zip(placements, mesh_shape, coordinate, strict=True)
            if isinstance(placement, Shard | _StridedShard) and placement.dim % len(shape) == dim
        ]
        for splits, ranks, rank in cuts if chunk_once else _in_fsdps_order(cuts):
            parts = [
                _chunk(held[dim], splits * ranks, i * ranks + rank)
                if chunk_once
                else _chunk(_chunk(held[dim], splits, i), ranks, rank)
                for i in range(splits)
            ]
            held[dim] = _join([run for part in parts for run in part])
    return tuple(held), tuple(sum(map(len, runs)) for runs in held)


@functools.cache
def _chunks_once() -> bool:
    """Whether `distribute_tensor` cuts a strided shard as in PyTorch 2.9, into equal chunks."""
    rows = torch.arange(10, device="cpu")
    parts, _ = _StridedShard(0, split_factor=2)._split_tensor(rows, 2, with_padding=False)
    return bool(parts[0].tolist() == [0, 1, 2, 6, 7, 8])


def _is_fsdps(tensor: DTensor) -> bool:
    """Whether FSDP2 has a parameter that is placed so. It cuts in its own way in every release."""
    from torch.distributed.fsdp import FSDPModule

    modules = [it for it in list(_module_state_mapping) if isinstance(it, FSDPModule)]
    groups = filter(None, (it._get_fsdp_state()._fsdp_param_group for it in modules))
    specs = (param._sharding_spec for group in groups for param in group.fsdp_params)
    return any((it.shape, it.placements) == (tensor.shape, tensor.placements) for it in specs)


class _Cut(NamedTuple):
    """One mesh dimension's cut. Of each of `splits` parts, a rank takes its chunk."""

    splits: int
    ranks: int
    rank: int


def _in_fsdps_order(cuts: list[_Cut]) -> list[_Cut]:
    """FSDP2 chunks a shard that the later cuts have already made, and calls that strided.

    Taking the strides at their word gives other boundaries for some uneven sizes.
    """
    if not cuts:
        return []
    first, later = cuts[0], _in_fsdps_order(cuts[1:])
    plain = all(cut.splits == 1 for cut in later)
    if plain and first.splits == math.prod(cut.ranks for cut in later):
        return [*later, first._replace(splits=1)]
    return [first, *later]


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """What `torch.chunk` leaves of the runs, laid end to end."""
    size = -(-sum(map(len, runs)) // count)
    start, stop = index * size, (index + 1) * size
    return tuple(
        run[max(start - part.start, 0) : max(stop - part.start, 0)]
        for run, (_, part) in zip(runs, _locate(runs), strict=True)
    )


def _join(runs: Sequence[range]) -> Runs:
    joined: list[range] = []
    for run in filter(None, runs):
        if joined and joined[-1].stop == run.start:
            run = range(joined.pop().start, run.stop)
        joined.append(run)
    return tuple(joined)


def _locate(runs: Runs) -> list[tuple[int, slice]]:
    """Each run's start in the whole tensor, and its place in the local one."""
    ends = itertools.accumulate(map(len, runs))
    return [(run.start, slice(end - len(run), end)) for run, end in zip(runs, ends, strict=True)]


def _sharded_tensor_layout(key: str, tensor: ShardedTensor) -> Layout:
    shards: list[LocalShard] = []
    for shard in tensor.local_shards():
        # FSDP over tensor parallelism nests one sharded tensor in another.
        inner = layout_of(key, shard.tensor)
        for offsets, local in inner.shards if inner else ():
            shards.append((tuple(map(operator.add, shard.metadata.shard_offsets, offsets)), local))
    metadata = tensor.metadata()
    return Layout(metadata.tensor_properties.dtype, metadata.size, shards)


def _protocol_layout(key: str, tensor: Any) -> Layout | None:
    items = tensor.__create_write_items__(key, tensor)
    if any(item.index.fqn != key or item.tensor_data is None for item in items):
        raise invalid(key, "creates write items that are not parts of one tensor under its key")
    shards: list[LocalShard] = []
    for position, item in enumerate(items):
        chunk = item.tensor_data.chunk
        if 0 not in chunk.sizes:
            local = tensor.__get_tensor_shard__(MetadataIndex(key, chunk.offsets, position))
            shards.append((tuple(chunk.offsets), shaped_as(key, local, chunk.sizes)))
    if not items:
        return None
    described = items[0].tensor_data
    return Layout(described.properties.dtype, described.size, shards)


def shaped_as(key: str, local: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    """A view of `local` with the sizes that its chunk declares, which may add axes of length 1."""
    if local.shape == sizes:
        return local
    if [size for size in local.shape if size != 1] != [size for size in sizes if size != 1]:
        raise invalid(key, f"gave a shard of shape {list(local.shape)} for one of {list(sizes)}")
    return local.detach().view(sizes)
