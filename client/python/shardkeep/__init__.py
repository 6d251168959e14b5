"""Checkpoint storage for distributed training.

store = shardkeep.connect("ckpt.internal:7070")
store.save("llama/step-900", {"model": model, "optimizer": optimizer})
store.load("llama/latest", {"model": model, "optimizer": optimizer})
"""

import importlib
from typing import TYPE_CHECKING, Any

from shardkeep._errors import (
    AbortedError,
    AlreadyExistsError,
    CheckpointWarning,
    DataLossError,
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    StateMismatchError,
    UnavailableError,
    UnsafeValueError,
)
from shardkeep._formats import ExportReport, ImportReport, convert
from shardkeep._per_rank import PerRank
from shardkeep._results import CheckpointInfo, LoadReport, SaveReport
from shardkeep._state.shards import FlatShard, LocalShardsContainer, Shard
from shardkeep._store import Store, connect

if TYPE_CHECKING:
    from shardkeep._dcp.reader import Reader
    from shardkeep._dcp.writer import Writer
    from shardkeep._torch.chunks import chunk_as_dtensor, chunk_as_sharded_tensor

__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "CheckpointInfo",
    "CheckpointWarning",
    "DataLossError",
    "DeadlineExceededError",
    "Error",
    "ExportReport",
    "FailedPreconditionError",
    "FlatShard",
    "ImportReport",
    "InvalidArgumentError",
    "LoadReport",
    "LocalShardsContainer",
    "NotFoundError",
    "PerRank",
    "PermissionDeniedError",
    "Reader",
    "ResourceExhaustedError",
    "SaveReport",
    "Shard",
    "StateMismatchError",
    "Store",
    "UnavailableError",
    "UnsafeValueError",
    "Writer",
    "chunk_as_dtensor",
    "chunk_as_sharded_tensor",
    "connect",
    "convert",
]

# These need PyTorch, which is slow to import.
_LAZY = {
    "Reader": "_dcp.reader",
    "Writer": "_dcp.writer",
    "chunk_as_dtensor": "_torch.chunks",
    "chunk_as_sharded_tensor": "_torch.chunks",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'shardkeep' has no attribute {name!r}")
        return getattr(importlib.import_module(f"shardkeep.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})
