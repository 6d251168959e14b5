"""Tensor subclasses that wrap other tensors, as quantized weights wrap their integers and scales.

Such a tensor is stored as those inner tensors, with a *form* that says how to rebuild it. If it is
sharded, each shard is stored so, under the name of its box. docs/values.md has the keys.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from shardkeep._errors import warn
from shardkeep._state.packed import MARKER
from shardkeep._state.shards import Layout
from shardkeep._state.values import NotPlainError
from shardkeep._torch import subclass_context
from shardkeep._torch.layouts import PLAIN_TENSORS

FORM = "__form__"
# The name of the only inner tensor of a shard that is a plain tensor.
_PLAIN = "data"

# A shard's offsets and sizes.
Box = tuple[tuple[int, ...], tuple[int, ...]]

_MOST_REMEMBERED = 1024
_passes_on: dict[object, bool] = {}
_kept_in_shards: Any = WeakIdKeyDictionary()


def has_inner_tensors(tensor: Any) -> bool:
    return type(tensor) not in PLAIN_TENSORS and hasattr(tensor, "__tensor_flatten__")


def inner_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def unwrapped(tensor: Any) -> Any:
    """The tensor that a subclass only passes on, as in float8 training. Otherwise `tensor` itself.

    Such a tensor is stored as a plain one, so that plain models load it.
    """
    while has_inner_tensors(tensor):
        if hasattr(tensor, "trigger_wait"):  # The result of a collective.
            tensor = tensor.trigger_wait()
            continue
        inner = inner_tensors(tensor)
        first, *others = inner.values()
        is_alike = (first.shape, first.dtype) == (tensor.shape, tensor.dtype)
        if not is_alike or any(it.numel() > 1 for it in others):
            break
        kind = type(tensor), tuple(inner), tensor.dtype, repr(tensor.__tensor_flatten__()[1])
        if kind not in _passes_on:
            if len(_passes_on) == _MOST_REMEMBERED:
                _passes_on.clear()
            _passes_on[kind] = _shows_its_first(tensor, inner)
        if not _passes_on[kind]:
            break
        tensor = first
    return tensor


def _shows_its_first(tensor: Any, inner: dict[str, torch.Tensor]) -> bool:
    """Asks a made-up instance, so that the answer does not depend on a rank's data."""
    made_up = {
        name: torch.full((), 3 + i, dtype=it.dtype, device="cpu").expand(it.shape)
        for i, (name, it) in enumerate(inner.items())
    }
    corner = (slice(0, 1),) * tensor.ndim
    try:
        seen = rewrapped(tensor, made_up).detach()[corner]
        plain = torch.empty(seen.shape, dtype=tensor.dtype, device="cpu").copy_(seen)
        return torch.equal(plain, next(iter(made_up.values()))[corner])
    except Exception:  # A subclass supports only the operations that its author needed.
        return False


def rewrapped(tensor: Any, inner: dict[str, torch.Tensor]) -> Any:
    """A tensor like this one, around other inner tensors."""
    context = tensor.__tensor_flatten__()[1]
    return type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())


def mapped(tensor: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Applies a function to a plain tensor, or to each one that is inside a subclass."""
    if not has_inner_tensors(tensor):
        return change(tensor)
    return rewrapped(tensor, {n: mapped(it, change) for n, it in inner_tensors(tensor).items()})


def plain_parts(tensor: Any, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The plain tensors that are inside a subclass, by their dotted names."""
    if not has_inner_tensors(tensor):
        yield prefix.removesuffix(".") or _PLAIN, tensor
        return
    for name, inner in inner_tensors(tensor).items():
        yield from plain_parts(inner, f"{prefix}{name}.")


def form_of(tensor: Any) -> dict[str, Any] | None:
    """All that `rebuild` needs besides the plain parts. None for a plain tensor."""
    if not has_inner_tensors(tensor):
        return None
    return {
        "class": subclass_context.name_of(type(tensor)),
        "shape": list(tensor.shape),
        "stride": list(tensor.stride()),
        "context": subclass_context.encode(tensor.__tensor_flatten__()[1]),
        "inner": {name: form_of(inner) for name, inner in inner_tensors(tensor).items()},
    }


def rebuild(form: Any, parts: Mapping[str, torch.Tensor], prefix: str = "") -> Any:
    """The inverse of `form_of` and `plain_parts`. The result is on the device of the parts."""
    if form is None:
        return parts[prefix.removesuffix(".") or _PLAIN]
    cls: Any = subclass_context.class_named(form["class"])
    if not issubclass(cls, torch.Tensor):
        raise TypeError(f"{form['class']} is not a tensor")
    inner = {name: rebuild(it, parts, f"{prefix}{name}.") for name, it in form["inner"].items()}
    context = subclass_context.decode(form["context"], next(iter(parts.values())).device)
    shape, stride = torch.Size(form["shape"]), tuple(form["stride"])
    return cls.__tensor_unflatten__(inner, context, shape, stride)


def keep_in_shards(tensor: Any) -> None:
    """Has a sharded tensor stored as a subclass is, because on other ranks it may be one."""
    _kept_in_shards[tensor] = True


def is_packed(key: str, tensor: Any, layout: Layout) -> bool:
    """Whether a tensor with this layout is stored as several entries."""
    held = [local for _, local in layout.shards] or [getattr(tensor, "_local_tensor", tensor)]
    wrappers = [it for it in held if has_inner_tensors(unwrapped(it))]
    try:
        for wrapper in wrappers:
            form_of(wrapper)
    except NotPlainError as error:
        warn(
            f"{key!r} is stored as the values that it stands for, because its class describes "
            f"itself with a {error}, which is not plain data, an enum or a record"
        )
        return False
    return bool(wrappers) or (tensor is not None and tensor in _kept_in_shards)


def entries_of(layout: Layout) -> dict[str, Any]:
    """The values and plain tensors to store, by their names below the tensor's key."""
    dtype, shape, shards = layout
    entries: dict[str, Any] = {
        MARKER: {"dtype": str(dtype).removeprefix("torch."), "shape": list(shape)}
    }
    for offsets, local in shards:
        prefix = _prefix_of((offsets, tuple(local.shape)), shape)
        entries[prefix + FORM] = form_of(local)
        entries |= {prefix + name: part for name, part in plain_parts(local)}
    return entries


def _prefix_of(box: Box, shape: Sequence[int]) -> str:
    if box[1] == tuple(shape):
        return ""
    return "@" + ",".join(f"{start}:{start + size}" for start, size in zip(*box, strict=True)) + "."


def boxes_in(names: Sequence[str], shape: Sequence[int]) -> dict[Box, str]:
    """The stored shards, each with the prefix of its entries' names."""
    if FORM in names:
        return {((0,) * len(shape), tuple(shape)): ""}
    boxes = {}
    for prefix in (name.removesuffix(FORM) for name in names if name.endswith(f".{FORM}")):
        ranges = [(int(start), int(end)) for start, end in re.findall(r"(\d+):(\d+)", prefix)]
        boxes[tuple(a for a, _ in ranges), tuple(b - a for a, b in ranges)] = prefix
    return boxes
