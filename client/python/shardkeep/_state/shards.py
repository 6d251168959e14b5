"""Hand-made shardings, and the form to which every sharded tensor is reduced."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from shardkeep._errors import InvalidArgumentError
from shardkeep._state import frameworks

# Offsets in the whole tensor, and the local array that holds the elements from there on.
LocalShard = tuple[tuple[int, ...], Any]


class Layout(NamedTuple):
    """A whole tensor, and the parts of it that this rank holds. None of them is empty."""

    dtype: Any
    shape: Sequence[int]
    shards: Sequence[LocalShard]


def whole(array: Any) -> Layout:
    shape = array.shape
    return Layout(array.dtype, shape, () if 0 in shape else (((0,) * len(shape), array),))


def overlaps_itself(sizes: Sequence[int], strides: Sequence[int], element: int = 1) -> bool:
    """Whether some dimension steps into the span of the finer ones, as in a broadcast array.

    `element` is the size of one element, in the unit of the strides.
    """
    span = element
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


class LocalShardsContainer:
    """Several `Shard`s or `FlatShard`s of one tensor, all held by this rank.

    Made of PyTorch's tensors, it poses as a tensor of the whole shape, as DCP's planners require.
    It supports no operations.
    """

    _layout: Layout

    def __new__(cls, shards: Iterable["LocalShardsContainer"]) -> "LocalShardsContainer":
        shards = list(shards)
        if not all(isinstance(shard, LocalShardsContainer) for shard in shards):
            raise InvalidArgumentError("wrap each tensor in a Shard or a FlatShard, to place it")
        layouts = [shard._layout for shard in shards]
        if len({(layout.dtype, layout.shape) for layout in layouts}) != 1:
            raise InvalidArgumentError("give one or more shards of one dtype and global shape")
        held = [shard for layout in layouts for shard in layout.shards]
        return wrap(cls, layouts[0]._replace(shards=held))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return wrap, (getattr(self, "_declared_class", type(self)), self._layout), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        boxes = [(offsets, tuple(local.shape)) for offsets, local in self._layout.shards]
        return f"{type(self).__name__}(global_shape={tuple(self._layout.shape)}, boxes={boxes})"


class Shard(LocalShardsContainer):
    """Says that `tensor` is the box at `offsets` in a tensor of `global_shape`.

    It is a PyTorch tensor or a NumPy array. A load fills it in place.
    """

    tensor: Any

    def __new__(cls, tensor: Any, global_shape: Sequence[int], offsets: Sequence[int]) -> "Shard":
        local, global_shape, offsets = _checked_parts(tensor, global_shape, offsets)
        is_empty = 0 in local.shape
        fits = local.ndim == len(global_shape) == len(offsets) and all(
            0 <= offset <= whole - size or is_empty
            for offset, size, whole in zip(offsets, local.shape, global_shape, strict=True)
        )
        if not fits:
            raise InvalidArgumentError(
                f"a shard of shape {list(local.shape)} at {list(offsets)} "
                f"does not fit in shape {list(global_shape)}"
            )
        shard = wrap(cls, Layout(local.dtype, global_shape, [] if is_empty else [(offsets, local)]))
        shard.tensor = tensor
        return shard


class FlatShard(LocalShardsContainer):
    """Says that the 1-D `tensor` is `whole.flatten()[start : start + len(tensor)]`.

    ZeRO-style optimizers shard like this. The range is stored as boxes of `global_shape`, so it
    loads under any other sharding. Leave padding out. A load fills `tensor` in place.
    """

    tensor: Any

    def __new__(cls, tensor: Any, global_shape: Sequence[int], start: int) -> "FlatShard":
        local, global_shape, (start,) = _checked_parts(tensor, global_shape, [start])
        if local.ndim != 1:
            raise InvalidArgumentError(f"a flat shard has one dimension, not {local.ndim}")
        if len(local) and not 0 <= start <= math.prod(global_shape) - len(local):
            raise InvalidArgumentError(
                f"elements {start} to {start + len(local)} do not fit in shape {list(global_shape)}"
            )
        shards = list(_cut_into_boxes(local, global_shape, start))
        shard = wrap(cls, Layout(local.dtype, global_shape, shards))
        shard.tensor = tensor
        return shard


def _checked_parts(
    tensor: object, global_shape: Sequence[int], position: Sequence[int]
) -> tuple[Any, tuple[int, ...], tuple[int, ...]]:
    framework = frameworks.of_array(tensor)
    local = framework.as_shard(tensor) if framework else None
    if local is None:
        raise InvalidArgumentError(
            f"a shard holds a local, dense tensor or array, not this {type(tensor).__name__}"
        )
    try:
        shape, at = (tuple(map(operator.index, numbers)) for numbers in (global_shape, position))
    except TypeError as error:
        raise InvalidArgumentError(f"a shard's shape and position are integers: {error}") from None
    if min(shape, default=0) < 0:
        raise InvalidArgumentError(f"no tensor has the shape {list(shape)}")
    return local, shape, at


_Container = TypeVar("_Container", bound=LocalShardsContainer)


def wrap(cls: type[_Container], layout: Layout) -> _Container:
    """Stored pickles name this function."""
    container: _Container = frameworks.of_dtype(layout.dtype).new_container(
        cls, layout.shape, layout.dtype
    )
    container._layout = layout
    return container


def _cut_into_boxes(flat: Any, shape: tuple[int, ...], start: int) -> Iterator[LocalShard]:
    """Cuts a range into the end of a row, whole rows, and the start of a row, recursively.

    Reshaping a vector always gives a view of it.
    """
    if len(flat) and not shape:
        yield (), flat.reshape(())
        return
    row_length = math.prod(shape[1:])
    while len(flat):
        row, column = divmod(start, row_length)
        if column == 0 and len(flat) >= row_length:
            taken = len(flat) // row_length * row_length
            yield (row, *[0] * len(shape[1:])), flat[:taken].reshape(-1, *shape[1:])
        else:
            taken = min(len(flat), row_length - column)
            for offsets, box in _cut_into_boxes(flat[:taken], shape[1:], column):
                yield (row, *offsets), box[None]
        flat, start = flat[taken:], start + taken
