"""Copies of tensors, by which a load can undo itself and tell what an object did."""

from typing import Any

import torch

from shardkeep._state.frameworks import Snapshot
from shardkeep._torch.layouts import PLAIN_TENSORS, is_dense, is_meta, is_sharded, layout_of
from shardkeep._torch.memory import ORDINARY_DTYPES, on_cpu, same_bits
from shardkeep._torch.subclasses import plain_parts


class TensorSnapshot(Snapshot):
    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self._shape = tensor.shape if is_dense(tensor) else None
        self._version = _version_of(tensor)
        self._parts = _parts_of(tensor)
        self._copies = [on_cpu(part) for part in self._parts]

    def restore(self) -> None:
        for part, copy in zip(self._parts, self._copies, strict=True):
            if not same_bits(part, copy):  # One that is broadcast could not even be written.
                with torch.inference_mode():
                    part.copy_(copy)

    def was_written(self, now: Any, earlier: Any) -> bool:
        if is_meta(now):
            return False
        if not is_dense(now):  # Sparse and quantized tensors have no bytes to compare.
            return now is not earlier or _version_of(now) != self._version
        parts = _parts_of(now)
        if len(parts) != len(self._copies) or not all(map(same_bits, parts, self._copies)):
            return True
        if not parts:  # A rank that holds none of a sharded tensor cannot tell, but the others can.
            return is_sharded(now) or now.shape != self._shape or _version_of(now) != self._version
        before = _addresses(self._parts)
        return _addresses(parts) != before and _addresses(_parts_of(earlier)) == before

    def was_touched(self) -> bool:
        return _version_of(self._tensor) != self._version


def looks_cleared(tensor: Any) -> bool:
    if (
        type(tensor) not in PLAIN_TENSORS
        or tensor.dtype not in ORDINARY_DTYPES
        or not tensor.numel()
    ):
        return False
    tensor = tensor.detach()
    first, last = (tensor[(index,) * tensor.ndim].item() for index in (0, -1))
    return bool(first == last and (tensor == first).all() if tensor.numel() > 1 else first == 0)


def _parts_of(tensor: Any) -> list[torch.Tensor]:
    layout = layout_of("", tensor) if is_dense(tensor) and not is_meta(tensor) else None
    shards = layout.shards if layout else ()
    return [part.detach() for _, local in shards for _, part in plain_parts(local)]


def _addresses(parts: list[torch.Tensor]) -> list[int]:
    return [part.data_ptr() for part in parts]


def _version_of(tensor: Any) -> int | None:
    """PyTorch counts the writes to a tensor, unless it was made in inference mode."""
    try:
        return int(tensor._version)
    except (AttributeError, RuntimeError):
        return None
