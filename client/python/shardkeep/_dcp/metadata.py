"""Describes stored entries as DCP's metadata does, with each tensor as one chunk."""

from collections.abc import Mapping

import torch
from torch.distributed.checkpoint import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.metadata import StorageMeta, TensorProperties

from shardkeep._core import StoredEntry
from shardkeep._state.nesting import dcp_paths
from shardkeep._torch.memory import torch_dtype


def metadata_of(name: str, entries: Mapping[str, StoredEntry]) -> Metadata:
    return Metadata(
        state_dict_metadata={
            key: describe(entry, is_value(entry)) for key, entry in entries.items()
        },
        planner_data=dcp_paths((key, entry.nesting) for key, entry in entries.items()),
        storage_meta=StorageMeta(checkpoint_id=name),
    )


def is_value(entry: StoredEntry) -> bool:
    # A per-rank tensor may have another shape than the one that it replaces.
    # To DCP, a NumPy array is a value too.
    return entry.per_rank or not entry.is_tensor or (entry.from_numpy and entry.may_differ)


def describe(entry: StoredEntry, as_value: bool) -> TensorStorageMetadata | BytesStorageMetadata:
    if as_value:
        return BytesStorageMetadata()
    size = torch.Size(entry.shape)
    return TensorStorageMetadata(
        properties=TensorProperties(dtype=torch_dtype(entry.dtype)),
        size=size,
        chunks=[ChunkStorageMetadata(offsets=torch.Size([0] * len(size)), sizes=size)],
    )
