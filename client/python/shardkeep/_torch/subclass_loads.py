"""Loads the tensors that `subclasses` stored as their inner tensors."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from shardkeep._core import StoredEntry
from shardkeep._errors import Error, FailedPreconditionError, StateMismatchError
from shardkeep._state.packed import Packed
from shardkeep._torch.memory import dtype_number, torch_dtype
from shardkeep._torch.subclass_context import UnknownClassError
from shardkeep._torch.subclass_joins import assemble, overlap
from shardkeep._torch.subclasses import FORM, Box, boxes_in, form_of, plain_parts, rebuild


def whole_box(entry: StoredEntry) -> Box:
    return (0,) * len(entry.shape), entry.shape


def matching_parts(
    entry: Packed, box: Box, local: torch.Tensor
) -> list[tuple[StoredEntry, torch.Tensor]] | None:
    """Each plain part of `local` with its entry, if a shard was stored that is just like it."""
    prefix = boxes_in(list(entry.parts), entry.shape).get(box)
    if prefix is None or entry.read([entry.parts[prefix + FORM]]) != [form_of(local)]:
        return None
    pairs = [(entry.parts.get(prefix + name), part) for name, part in plain_parts(local)]
    found = [(e, it) for e, it in pairs if e and e.is_tensor_of(dtype_number(it.dtype), it.shape)]
    return found if len(found) == len(pairs) else None


def is_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether copying the plain parts of one tensor into those of the other makes them equal."""
    kinds = [[(name, it.dtype, it.shape) for name, it in plain_parts(t)] for t in (a, b)]
    return form_of(a) == form_of(b) and kinds[0] == kinds[1]


def read_box(entry: Packed, box: Box, device: torch.device | None = None) -> Any:
    """A new tensor of the stored class. It is read at once, so a failure has changed nothing."""
    if 0 in box[1]:
        return torch.empty(box[1], dtype=torch_dtype(entry.dtype), device=device or "cpu")
    stored = boxes_in(list(entry.parts), entry.shape)
    overlaps = {it: common for it in stored if (common := overlap(it, box))}
    wanted = {it: stored[it] for it in overlaps}
    if sum(math.prod(sizes) for _, sizes in overlaps.values()) != math.prod(box[1]):
        raise _mismatch(entry, "was saved without some of its shards")
    try:
        result = assemble(box, dict(_read_shards(entry, wanted)))
    except Error:
        raise
    except Exception as error:
        why = f"is a tensor subclass that cannot be cut into this sharding ({error})"
        raise _mismatch(entry, f"{why}; load it with the sharding that saved it") from error
    if device is None or device.type in ("cpu", "meta"):
        return result
    return rebuild(form_of(result), {name: it.to(device) for name, it in plain_parts(result)})


def _read_shards(entry: Packed, prefixes: dict[Box, str]) -> Iterator[tuple[Box, Any]]:
    for box, prefix in prefixes.items():
        names = [name for name in entry.parts if name.startswith(prefix)]
        contents = entry.read([entry.parts[name] for name in names])
        parts = {n.removeprefix(prefix): it for n, it in zip(names, contents, strict=True)}
        form = parts.pop(FORM)
        tensors = {name: it for name, it in parts.items() if isinstance(it, torch.Tensor)}
        try:
            yield box, rebuild(form, tensors)
        except UnknownClassError as error:
            raise _mismatch(entry, str(error)) from None
        except Exception as error:
            why = f"cannot rebuild the tensor subclass {entry.key!r}: {error!r}"
            raise FailedPreconditionError(why, keys=[entry.key]) from error


def _mismatch(entry: Packed, problem: str) -> StateMismatchError:
    return StateMismatchError(f"{entry.key!r} {problem}", reason="state_mismatch", keys=[entry.key])
