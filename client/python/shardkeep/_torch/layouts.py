"""Finds the boxes that this rank holds of any kind of tensor."""

from typing import Any

import torch

from shardkeep._errors import invalid
from shardkeep._state.shards import Layout, LocalShardsContainer, whole

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


def is_tensor_like(node: object) -> bool:
    return isinstance(node, torch.Tensor) or hasattr(node, "__create_write_items__")


def is_dense(node: object) -> bool:
    """Whether `node` is stored as a tensor. Sparse, nested and quantized ones are values."""
    if type(node) not in PLAIN_TENSORS:
        # A ShardedTensor refuses to say whether it is nested, but a jagged tensor has this.
        return is_tensor_like(node) and not hasattr(node, "_ragged_idx")
    assert isinstance(node, torch.Tensor)
    return node.layout is torch.strided and not node.is_quantized and not node.is_nested


def layout_of(key: str, tensor: Any) -> Layout | None:
    """The layout of a dense tensor, or None if this rank knows nothing of it."""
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
    if type(tensor) not in PLAIN_TENSORS:
        tensor = getattr(tensor, "_local_tensor", None)
    return isinstance(tensor, torch.Tensor) and tensor.is_meta


def materialize(tensor: torch.Tensor) -> torch.Tensor:
    """Uninitialised memory for a meta tensor: on its mesh's device if a DTensor, else the CPU."""
    mesh = getattr(tensor, "device_mesh", None)
    real = torch.empty_like(tensor.detach(), device=mesh.device_type if mesh else "cpu")
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(real, requires_grad=tensor.requires_grad)
    return real
