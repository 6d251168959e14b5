"""Lets a hand-made sharding of tensors pose as one tensor, as DCP's planners require."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from shardkeep._state.shards import Layout, wrap

if TYPE_CHECKING:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
    from torch.distributed.checkpoint.planner import WriteItem


class _Posing(torch.Tensor):
    _layout: Layout
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __create_write_items__(self, fqn: str, _: object) -> list["WriteItem"]:
        from torch.distributed.checkpoint import metadata, planner

        properties = metadata.TensorProperties(dtype=self.dtype)
        return [
            planner.WriteItem(
                index=metadata.MetadataIndex(fqn, chunk.offsets),
                type=planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(
                    chunk=chunk, properties=properties, size=self.shape
                ),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __create_chunk_list__(self) -> list["ChunkStorageMetadata"]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [
            ChunkStorageMetadata(offsets=torch.Size(offsets), sizes=local.shape)
            for offsets, local in self._layout.shards
        ]

    def __get_tensor_shard__(self, index: "MetadataIndex") -> torch.Tensor:
        local: torch.Tensor = dict(self._layout.shards)[tuple(index.offset or ())]
        return local

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.new_empty.default:
            # DCP's stager makes a blank this way, and then copies the attributes over.
            return wrap(args[0]._declared_class, args[0]._layout._replace(shards=[]))
        raise TypeError(f"{cls.__name__} only describes a sharding; use the tensor that it wraps")

    __deepcopy__ = None  # type: ignore[assignment]  # So it goes through `__reduce_ex__`.


@functools.cache
def _posing(cls: type) -> type[torch.Tensor]:
    if issubclass(cls, _Posing):
        return cls
    return type(cls.__name__, (cls, _Posing), {"_declared_class": cls})


def new_container(cls: type, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.Tensor._make_wrapper_subclass(_posing(cls), shape, dtype=dtype)
