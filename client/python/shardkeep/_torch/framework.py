"""PyTorch, as saves and loads see it."""

from collections.abc import Sequence
from typing import Any

import torch

from shardkeep._core import StoredEntry, dtype_name
from shardkeep._state.frameworks import Framework, Ranks, Snapshot, Views
from shardkeep._torch.casts import convert
from shardkeep._torch.groups import ranks_of
from shardkeep._torch.layouts import PLAIN_TENSORS, is_dense, is_sharded, is_tensor_like
from shardkeep._torch.memory import torch_dtype
from shardkeep._torch.model_record import record_of
from shardkeep._torch.shards import new_container
from shardkeep._torch.snapshots import TensorSnapshot, looks_cleared
from shardkeep._torch.sources import TensorSources
from shardkeep._torch.targets import TensorTargets
from shardkeep._torch.views import TorchViews


class PyTorch(Framework):
    plain_arrays = PLAIN_TENSORS
    sources = TensorSources
    targets = TensorTargets
    dtype_class = torch.dtype

    def dtype(self, number: int) -> torch.dtype | None:
        return getattr(torch, dtype_name(number), None)

    def convert(self, key: str, array: Any, dtype: int) -> torch.Tensor:
        return convert(key, array, torch_dtype(dtype))

    def is_array(self, node: object) -> bool:
        return is_tensor_like(node)

    def is_dense(self, array: Any) -> bool:
        return is_dense(array)

    def is_sharded(self, array: Any) -> bool:
        return is_sharded(array)

    def snapshot(self, array: Any) -> Snapshot:
        return TensorSnapshot(array)

    def looks_cleared(self, array: Any) -> bool:
        return looks_cleared(array)

    def fits(self, array: Any, entry: StoredEntry) -> bool:
        if not (entry.is_tensor and type(array) in PLAIN_TENSORS and is_dense(array)) or is_sharded(
            array
        ):
            return False
        return bool(array.shape == entry.shape and array.dtype == torch_dtype(entry.dtype))

    def adopt(self, old: Any, new: Any) -> Any:
        if type(old) not in PLAIN_TENSORS or type(new) not in PLAIN_TENSORS or old.is_meta:
            return new
        if is_dense(old) and is_dense(new) and (old.dtype, old.shape) == (new.dtype, new.shape):
            with torch.inference_mode():
                old.copy_(new)
            return old
        return new.to(old.device)

    def as_shard(self, array: Any) -> torch.Tensor | None:
        is_local = not hasattr(array, "__create_write_items__") and array.layout is torch.strided
        return array.detach() if is_local else None

    def new_container(self, cls: type, shape: Sequence[int], dtype: Any) -> torch.Tensor:
        return new_container(cls, shape, dtype)

    def views(self, state: Any) -> Views:
        return TorchViews(state)

    def records(self, state: Any) -> dict[str, bytes]:
        return record_of(state)

    def ranks(self, group: Any) -> Ranks | None:
        return ranks_of(group)


FRAMEWORK = PyTorch()
