"""Hand-made shardings, and the form to which every sharded tensor is reduced."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from shardkeep._errors import InvalidArgumentError

if TYPE_CHECKING:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
    from torch.distributed.checkpoint.planner import WriteItem

# Offsets in the whole tensor, and the local tensor that holds the elements from there on.
LocalShard = tuple[tuple[int, ...], torch.Tensor]


class Layout(NamedTuple):
    """A whole tensor, and the parts of it that this rank holds. None of them is empty."""

    dtype: torch.dtype
    shape: Sequence[int]
    shards: Sequence[LocalShard]


def whole(tensor: torch.Tensor) -> Layout:
    shape = tensor.shape
    return Layout(tensor.dtype, shape, () if 0 in shape else (((0,) * len(shape), tensor),))


class LocalShardsContainer(torch.Tensor):
    """Several `Shard`s or `FlatShard`s of one tensor, all held by this rank.

    It poses as a tensor of the whole shape, as DCP's planners require, but supports no operations.
    """

    _layout: Layout
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shards: Iterable["LocalShardsContainer"]) -> "LocalShardsContainer":
        shards = list(shards)
        if not all(isinstance(shard, LocalShardsContainer) for shard in shards):
            raise InvalidArgumentError("wrap each tensor in a Shard or a FlatShard, to place it")
        layouts = [shard._layout for shard in shards]
        if len({(layout.dtype, layout.shape) for layout in layouts}) != 1:
            raise InvalidArgumentError("give one or more shards of one dtype and global shape")
        held = [shard for layout in layouts for shard in layout.shards]
        return _wrap(cls, layouts[0]._replace(shards=held))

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
        return dict(self._layout.shards)[tuple(index.offset or ())]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.new_empty.default:
            # DCP's stager makes a blank this way, and then copies the attributes over.
            return _wrap(cls, args[0]._layout._replace(shards=[]))
        raise TypeError(f"{cls.__name__} only describes a sharding; use the tensor that it wraps")

    __deepcopy__ = None  # type: ignore[assignment]  # So it goes through `__reduce_ex__`.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _wrap, (type(self), self._layout), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:  # type: ignore[override]
        boxes = [(offsets, tuple(local.shape)) for offsets, local in self._layout.shards]
        return f"{type(self).__name__}(global_shape={tuple(self.shape)}, boxes={boxes})"


class Shard(LocalShardsContainer):
    """Says that `tensor` is the box at `offsets` in a tensor of `global_shape`.

    A load fills `tensor` in place.
    """

    tensor: torch.Tensor

    def __new__(
        cls, tensor: torch.Tensor, global_shape: Sequence[int], offsets: Sequence[int]
    ) -> "Shard":
        global_shape, offsets = _checked_parts(tensor, global_shape, offsets)
        fits = tensor.ndim == len(global_shape) == len(offsets) and all(
            0 <= offset <= whole - size or tensor.numel() == 0
            for offset, size, whole in zip(offsets, tensor.shape, global_shape, strict=True)
        )
        if not fits:
            raise InvalidArgumentError(
                f"a shard of shape {list(tensor.shape)} at {list(offsets)} "
                f"does not fit in shape {list(global_shape)}"
            )
        shards = [(offsets, tensor.detach())] if tensor.numel() else []
        shard = _wrap(cls, Layout(tensor.dtype, global_shape, shards))
        shard.tensor = tensor
        return shard


class FlatShard(LocalShardsContainer):
    """Says that the 1-D `tensor` is `whole.flatten()[start : start + len(tensor)]`.

    ZeRO-style optimizers shard like this. The range is stored as boxes of `global_shape`, so it
    loads under any other sharding. Leave padding out. A load fills `tensor` in place.
    """

    tensor: torch.Tensor

    def __new__(cls, tensor: torch.Tensor, global_shape: Sequence[int], start: int) -> "FlatShard":
        global_shape, (start,) = _checked_parts(tensor, global_shape, [start])
        if tensor.ndim != 1:
            raise InvalidArgumentError(f"a flat shard has one dimension, not {tensor.ndim}")
        if len(tensor) and not 0 <= start <= math.prod(global_shape) - len(tensor):
            raise InvalidArgumentError(
                f"elements {start} to {start + len(tensor)} "
                f"do not fit in shape {list(global_shape)}"
            )
        shards = list(_cut_into_boxes(tensor.detach(), global_shape, start))
        shard = _wrap(cls, Layout(tensor.dtype, global_shape, shards))
        shard.tensor = tensor
        return shard


def _checked_parts(
    tensor: object, global_shape: Sequence[int], position: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if not isinstance(tensor, torch.Tensor) or hasattr(tensor, "__create_write_items__"):
        raise InvalidArgumentError(f"a shard holds a local tensor, not a {type(tensor).__name__}")
    try:
        shape, at = (tuple(map(operator.index, numbers)) for numbers in (global_shape, position))
    except TypeError as error:
        raise InvalidArgumentError(f"a shard's shape and position are integers: {error}") from None
    if tensor.layout is not torch.strided or min(shape, default=0) < 0:
        raise InvalidArgumentError(f"a {tensor.layout} tensor is no shard of shape {list(shape)}")
    return shape, at


def container_of(layout: Layout) -> LocalShardsContainer:
    return _wrap(LocalShardsContainer, layout)


_Container = TypeVar("_Container", bound=LocalShardsContainer)


def _wrap(cls: type[_Container], layout: Layout) -> _Container:
    wrapper = torch.Tensor._make_wrapper_subclass(cls, layout.shape, dtype=layout.dtype)
    wrapper._layout = layout
    return wrapper


def _cut_into_boxes(flat: torch.Tensor, shape: tuple[int, ...], start: int) -> Iterator[LocalShard]:
    """Cuts a range into the end of a row, whole rows, and the start of a row, recursively."""
    if len(flat) and not shape:
        yield (), flat.view(())
        return
    row_length = math.prod(shape[1:])
    while len(flat):
        row, column = divmod(start, row_length)
        if column == 0 and len(flat) >= row_length:
            taken = len(flat) // row_length * row_length
            yield (row, *[0] * len(shape[1:])), flat[:taken].view(-1, *shape[1:])
        else:
            taken = min(len(flat), row_length - column)
            for offsets, box in _cut_into_boxes(flat[:taken], shape[1:], column):
                yield (row, *offsets), box.unsqueeze(0)
        flat, start = flat[taken:], start + taken
