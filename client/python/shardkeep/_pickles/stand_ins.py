"""Classes that a pickle gets in place of PyTorch's own, and that only hold what it gives them.

They run no code, need no process group, and do not care which release of PyTorch wrote the pickle.
"""

from typing import Any

import torch

from shardkeep._pickles.files import AS_FILES


class Inert:
    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class SavedShard(Inert):
    pass


class SavedStridedShard(Inert):
    pass


class SavedReplicate(Inert):
    pass


class SavedDTensor(torch.Tensor):
    """One rank's part of a DTensor. It has the whole tensor's dtype and shape."""

    _local_tensor: torch.Tensor
    _spec: Inert
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise TypeError("a DTensor that was read from one rank's file supports no operations")


_DISTRIBUTED: dict[str, type] = {
    "DTensor": SavedDTensor,
    "Shard": SavedShard,
    "_StridedShard": SavedStridedShard,
    "Replicate": SavedReplicate,
}
ALL = [Inert, *_DISTRIBUTED.values()]


def for_distributed(module: str, name: str) -> tuple[str, str]:
    """A `Rename` that replaces all the classes of `torch.distributed`."""
    if not module.startswith("torch.distributed."):
        return module, name
    if name == "ShardedTensor":
        raise ValueError(f"it holds ShardedTensors, and only DTensors can be merged; {AS_FILES}")
    return __name__, _DISTRIBUTED.get(name, Inert).__name__
