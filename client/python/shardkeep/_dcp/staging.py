"""Copies a state to the CPU for `dcp.async_save`.

DCP's own stager copies whole storages, drops a lazy conjugate and refuses a ShardedTensor.
"""

from typing import Any, cast

import torch
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.tensor import DTensor

from shardkeep._state.flatten import is_mapping
from shardkeep._state.nesting import Branch, kind_of
from shardkeep._state.shards import LocalShardsContainer, wrap
from shardkeep._torch.layouts import PLAIN_TENSORS, is_dense, is_sharded, layout_of
from shardkeep._torch.memory import address_of, is_wrapper, on_cpu
from shardkeep._torch.subclasses import has_inner_tensors, mapped, unwrapped
from shardkeep._torch.ties import identity_of


def snapshot(state: dict[str, Any]) -> dict[str, Any]:
    stager = DefaultStager(StagingOptions(False, False, False, False))
    try:
        copier = _Copier(stager)
        return {name: copier.copy(str(name), node) for name, node in state.items()}
    finally:
        stager.close()


class _Copier:
    def __init__(self, stager: DefaultStager) -> None:
        self._stager = stager
        self._copies: dict[object, torch.Tensor] = {}  # So that ties survive.

    def copy(self, key: str, node: Any) -> Any:
        if is_dense(node):
            return self._copy_dense(key, node)
        if is_mapping(node):
            items = {name: self.copy(f"{key}.{name}", item) for name, item in node.items()}
            return Branch(kind_of(node)).build(items)
        if type(node) is list:
            return [self.copy(f"{key}.{i}", item) for i, item in enumerate(node)]
        return self._stager.stage(node)

    def _copy_dense(self, key: str, node: Any) -> Any:
        if type(node) in PLAIN_TENSORS and not is_sharded(node):
            return self._copy_local(key, node)
        if type(node) is DTensor and not hasattr(node._local_tensor, "__create_write_items__"):
            local = self._copy_local(key, node._local_tensor)
            return DTensor(local, node._spec, requires_grad=False)
        layout = layout_of(key, node)
        if layout is None:
            return node  # It holds nothing.
        if any(local is node for _, local in layout.shards):
            return self._copy_local(key, node)
        shards = [(offsets, self._copy_local(key, local)) for offsets, local in layout.shards]
        return wrap(LocalShardsContainer, layout._replace(shards=shards))

    def _copy_local(self, key: str, tensor: torch.Tensor) -> torch.Tensor:
        tensor = unwrapped(tensor)
        if has_inner_tensors(tensor):
            return cast(torch.Tensor, mapped(tensor, lambda part: self._copy_local(key, part)))
        if is_wrapper(tensor) or not tensor.numel():
            return on_cpu(tensor)
        address_of(key, tensor)  # Refuses a tensor that has no data.
        identity = identity_of(tensor)
        if identity not in self._copies:
            self._copies[identity] = on_cpu(tensor)
        return self._copies[identity]
