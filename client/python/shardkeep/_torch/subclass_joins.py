"""Cuts and joins the shards of a tensor subclass, with no rounding.

Only the subclass knows which inner elements belong to which rows. Its own slicing tells, and the
result is checked against the values that the shards stand for.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from shardkeep._torch.memory import same_bits
from shardkeep._torch.subclasses import Box, has_inner_tensors, inner_tensors, mapped


def dense(tensor: Any) -> torch.Tensor:
    """The values that a tensor on the CPU stands for."""
    if has_inner_tensors(tensor):
        for name in "get_original_weight", "dequantize":
            if getattr(type(tensor), name, None) is not getattr(torch.Tensor, name, None):
                values: torch.Tensor = getattr(tensor, name)()
                return values.to(tensor.dtype)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def overlap(a: Box, b: Box) -> Box | None:
    starts = tuple(map(max, a[0], b[0]))
    ends = [min(a[0][d] + a[1][d], b[0][d] + b[1][d]) for d in range(len(starts))]
    sizes = tuple(end - start for start, end in zip(starts, ends, strict=True))
    return (starts, sizes) if all(size > 0 for size in sizes) else None


def assemble(box: Box, shards: dict[Box, Any]) -> Any:
    """A box of the tensor, from the shards that overlap it. Raises if it cannot be cut so."""
    if box in shards:
        return shards[box]
    if len({type(shard) for shard in shards.values()}) > 1:
        raise TypeError("only some of its shards are of the subclass")
    model = next(iter(shards.values()))
    expected = torch.empty(box[1], dtype=model.dtype, device="cpu")
    pieces = []
    for stored, shard in sorted(shards.items()):
        common = overlap(box, stored)
        assert common is not None
        expected[_slices(common, box)] = dense(shard)[_slices(common, stored)]
        pieces.append((common[0], _cut(shard, _slices(common, stored))))
    for dim in reversed(range(model.ndim)):
        rows = (list(row) for _, row in itertools.groupby(pieces, lambda it, dim=dim: it[0][:dim]))  # type: ignore[misc]
        pieces = [(row[0][0], _join([piece for _, piece in row], dim, model)) for row in rows]
    result = mapped(pieces[0][1], torch.Tensor.contiguous)
    if result.shape != box[1] or not same_bits(dense(result), expected):
        raise ValueError("its inner tensors do not follow its shape")
    return result


def _slices(box: Box, within: Box) -> tuple[slice, ...]:
    return tuple(slice(o - w, o - w + s) for o, s, w in zip(*box, within[0], strict=True))


def _cut(shard: Any, slices: Sequence[slice]) -> Any:
    piece = shard
    for dim, part in enumerate(slices):
        if part.stop - part.start < shard.shape[dim]:
            piece = torch.ops.aten.slice.Tensor(piece, dim, part.start, part.stop)
    if piece.dtype == shard.dtype:
        return piece
    return _reshaped(shard, inner_tensors(piece), piece.shape)  # Slicing forgot its dtype.


def _join(pieces: list[Any], dim: int, model: Any) -> Any:
    """`model` is a whole shard, which is large enough to show how the subclass is sliced."""
    if len(pieces) == 1:
        return pieces[0]
    if not has_inner_tensors(model):
        return torch.cat(pieces, dim)
    smaller, inner = inner_tensors(_some_slice(model, dim)), {}
    for name, whole in inner_tensors(model).items():
        axes = [d for d in range(whole.ndim) if whole.shape[d] != smaller[name].shape[d]]
        parts = [getattr(piece, name) for piece in pieces]
        inner[name] = _join(parts, axes[0], whole) if axes else parts[0]
    shape = list(pieces[0].shape)
    shape[dim] = sum(piece.shape[dim] for piece in pieces)
    return _reshaped(pieces[0], inner, shape)


def _some_slice(tensor: Any, dim: int) -> Any:
    """Any smaller slice. A subclass may allow only those that end with one of its blocks."""
    failure: Exception = ValueError("a shard is too small to show how it is sliced")
    for end in range(1, tensor.shape[dim]):
        try:
            return torch.ops.aten.slice.Tensor(tensor, dim, 0, end)
        except Exception as error:
            failure = error
    raise failure


def _reshaped(like: Any, inner: dict[str, Any], shape: Sequence[int]) -> Any:
    """A subclass around other inner tensors. Where its context states its shape, that changes."""

    def restated(node: Any) -> Any:
        if type(node) is dict:
            return {name: restated(item) for name, item in node.items()}
        if type(node) not in (list, tuple, torch.Size):
            return node
        is_shape = all(type(it) is int for it in node) and tuple(node) == like.shape
        return type(node)(shape if is_shape else map(restated, node))

    context = restated(like.__tensor_flatten__()[1])
    stride = torch.empty(shape, device="meta").stride()
    return type(like).__tensor_unflatten__(inner, context, torch.Size(shape), stride)
