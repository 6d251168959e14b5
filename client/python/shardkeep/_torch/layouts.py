"""Finds the boxes that this rank holds of any kind of tensor."""

import copy
from typing import Any

import torch

from shardkeep._errors import invalid
from shardkeep._state.flatten import has_method
from shardkeep._state.shards import Layout, LocalShardsContainer, whole

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)

# These attributes make any tensor a sharded one. DCP calls that a CheckpointableTensor.
_SHARD_FIELDS = ("global_shape", "global_offsets", "local_offsets", "local_sizes")


def is_tensor_like(node: object) -> bool:
    return isinstance(node, torch.Tensor) or has_method(node, "__create_write_items__")


def is_dense(node: object) -> bool:
    """Whether `node` is stored as a tensor. Sparse, nested, quantized and lazy ones are values."""
    if type(node) not in PLAIN_TENSORS:
        # A ShardedTensor refuses to say whether it is nested, but a jagged tensor has this.
        return is_tensor_like(node) and not is_lazy(node) and not hasattr(node, "_ragged_idx")
    assert isinstance(node, torch.Tensor)
    return node.layout is torch.strided and not node.is_quantized and not node.is_nested


def is_lazy(node: object) -> bool:
    return isinstance(node, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer)


def is_sharded(tensor: Any) -> bool:
    """Whether a tensor says that its elements are spread over ranks."""
    if _has_shard_fields(tensor):
        return True
    return type(tensor) not in PLAIN_TENSORS and (
        hasattr(tensor, "__create_write_items__") or hasattr(type(tensor), "local_shards")
    )


def _has_shard_fields(tensor: Any) -> bool:
    return all(hasattr(tensor, name) for name in _SHARD_FIELDS)


def _layout_by_fields(key: str, tensor: Any) -> Layout:
    """What lies between and after the shards is padding."""
    shape, *columns = (getattr(tensor, name) for name in _SHARD_FIELDS)
    if len(set(map(len, columns))) > 1:
        raise invalid(key, "has global_offsets, local_offsets and local_sizes of different lengths")
    shards = []
    for offsets, starts, sizes in zip(*columns, strict=True):
        local = tensor.detach()[
            tuple(slice(at, at + n) for at, n in zip(starts, sizes, strict=False))
        ]
        if local.shape != tuple(sizes) or len(starts) != len(sizes) or min(starts, default=0) < 0:
            raise invalid(key, f"has no local shard of shape {list(sizes)} at {list(starts)}")
        if local.numel():
            shards.append((tuple(offsets), local))
    return Layout(tensor.dtype, tuple(shape), shards)


def layout_of(key: str, tensor: Any) -> Layout | None:
    """The layout of a dense tensor, or None if this rank knows nothing of it."""
    if _has_shard_fields(tensor):
        return _layout_by_fields(key, tensor)
    if type(tensor) in PLAIN_TENSORS:
        return whole(tensor)
    if isinstance(tensor, LocalShardsContainer):
        return tensor._layout
    from shardkeep._torch import distributed  # Slow to import, and plain tensors do not need it.

    layout = distributed.layout_of(key, tensor)
    if layout and any(local.dtype != layout.dtype for _, local in layout.shards):
        raise invalid(key, f"has a local shard that is not of its dtype, {layout.dtype}")
    return layout


def is_meta(tensor: Any) -> bool:
    """Whether a load must `materialize` the tensor. A ShardedTensor refuses to say."""
    if is_sharded(tensor) and not _has_shard_fields(tensor):
        tensor = getattr(tensor, "_local_tensor", None)
    return isinstance(tensor, torch.Tensor) and tensor.is_meta


def materialize(tensor: torch.Tensor) -> torch.Tensor:
    """Uninitialised memory for a meta tensor: on its mesh's device if a DTensor, else the CPU."""
    real = _of_same_role(tensor, torch.empty_like(tensor.detach(), device=device_for(tensor)))
    for name in _SHARD_FIELDS if _has_shard_fields(tensor) else ():
        setattr(real, name, getattr(tensor, name))
    return real


def device_for(tensor: torch.Tensor) -> torch.device:
    """Where the tensor is, or where it goes when it leaves the meta device."""
    mesh = getattr(tensor, "device_mesh", None)
    return torch.device(mesh.device_type if mesh else "cpu") if is_meta(tensor) else tensor.device


def with_local(tensor: Any, local: torch.Tensor) -> torch.Tensor:
    """A tensor to take the place of a whole one or of a DTensor, made from what this rank holds."""
    if hasattr(tensor, "_spec"):
        from torch.distributed.tensor import DTensor

        spec = copy.copy(tensor._spec)
        spec.tensor_meta = spec.tensor_meta._replace(dtype=local.dtype)
        local = DTensor(local, spec, requires_grad=False)
    return _of_same_role(tensor, local)


def _of_same_role(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    if isinstance(old, torch.nn.Parameter):
        return torch.nn.Parameter(new, requires_grad=old.requires_grad)
    return new
