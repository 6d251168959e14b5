"""Megatron-Core's sharded state dicts in Shardkeep.

    shardkeep.megatron.save(store, "gpt/step-900", model.sharded_state_dict())
    model.load_state_dict(shardkeep.megatron.load(store, "gpt/latest", model.sharded_state_dict()))

A checkpoint has the keys and files of Megatron's `torch_dist` folder. So an imported folder loads
here, and Megatron loads an export.
"""

import copy
import dataclasses
import json
import re
from collections.abc import Callable
from typing import Any

import megatron.core
import torch
import torch.distributed as dist

from shardkeep._calls.connection import checked_name
from shardkeep._calls.incoming import Incoming
from shardkeep._calls.member import Caller
from shardkeep._calls.outgoing import Outgoing
from shardkeep._calls.save import Labels
from shardkeep._core import StoredEntry
from shardkeep._errors import FailedPreconditionError, InvalidArgumentError, invalid
from shardkeep._per_rank import PerRank
from shardkeep._results import SaveReport
from shardkeep._state import torch_values, values
from shardkeep._state.flatten import children
from shardkeep._state.nesting import Path, dotted
from shardkeep._state.shards import FlatShard, Layout, LocalShard, Shard
from shardkeep._store import Store
from shardkeep._torch.layouts import is_sharded
from shardkeep._torch.sources import TensorSources
from shardkeep._torch.targets import TensorTargets

__all__ = ["load", "save"]

if tuple(map(int, re.findall(r"\d+", megatron.core.__version__)[:2])) < (0, 14):
    raise FailedPreconditionError(
        f"Shardkeep needs Megatron-Core 0.14 or later, not {megatron.core.__version__}"
    )

try:
    from megatron.core.dist_checkpointing.core import CheckpointingConfig
    from megatron.core.dist_checkpointing.dict_utils import (
        dict_list_map_outplace,
        merge,
        nested_values,
    )
    from megatron.core.dist_checkpointing.mapping import (
        ShardedBase,
        ShardedObject,
        ShardedTensor,
        apply_factory_merges,
        is_main_replica,
    )
    from megatron.core.dist_checkpointing.state_dict_utils import load_preprocess, save_preprocess
    from megatron.core.dist_checkpointing.utils import (
        extract_sharded_base,
        force_all_tensors_to_non_fp8,
    )
except ImportError as error:
    raise FailedPreconditionError(
        f"shardkeep.megatron cannot use Megatron-Core {megatron.core.__version__}: {error}"
    ) from error

_COMMON, _CONFIG = "common.pt", "metadata.json"
_COMMON_OBJECT = "common_state/shard_0_1"  # In the folders of later releases, instead of the file.


def save(
    store: Store,
    name: str,
    sharded: dict[str, Any],
    *,
    overwrite: bool = False,
    step: int | None = None,
    labels: Labels | None = None,
    compress: bool = False,
) -> SaveReport:
    """Saves a sharded state dict as RUN/NAME. Call it on every rank. Options are `Store.save`'s."""
    call = store._begin_save(name, Caller(), None)
    with call.preparing():
        call.set_options(
            overwrite=overwrite, step=step, base=None, labels=labels, compress=compress, delta=False
        )
        store.wait()
        # The server makes the checks for which Megatron would gather every rank's shards.
        parts, common = save_preprocess(_own_copy(sharded), validate_access_integrity=False)
        _check_common(common)
        if not dist.is_initialized() or dist.get_rank() == 0:
            call.outgoing.add_files(_files(common))
        _add_parts(call.outgoing, list(nested_values(parts)))
        call.outgoing.follow_caller()
    return call.send()


def load(
    store: Store,
    name: str,
    sharded: dict[str, Any],
    *,
    cast: bool = False,
    allow_missing: bool = False,
    allow_pickle: bool = False,
) -> dict[str, Any]:
    """Returns the common state, merged with the data that a sharded state dict asks for.

    Tensors are filled in place, but a factory's result may be a new tensor. So pass what is
    returned to `load_state_dict`. Options are `Store.load`'s. With `allow_missing`, a part that
    the checkpoint lacks gives its own data.
    """
    member = Caller().begin("load", checked_name(name))
    wanted, nonpersistent, factories = load_preprocess(_own_copy(sharded))
    parts, common = extract_sharded_base(wanted)
    _check_common(common)
    with store._open(name, member, None, allow_pickle) as incoming:
        entries = {entry.key: entry for entry in incoming.entries}
        state = merge(_read_common(incoming, entries, allow_pickle), nonpersistent)
        results = dict_list_map_outplace(
            lambda it: _ask(incoming, entries, it, cast, allow_missing), parts
        )
        incoming.transfer()
    merge(state, dict_list_map_outplace(lambda result: result(), results))
    merged: dict[str, Any] = apply_factory_merges(state, factories)
    return merged


def _own_copy(sharded: dict[str, Any]) -> Any:
    """A state dict that Megatron's helpers may change, with any FP8 tensors dequantized."""
    if not isinstance(sharded, dict):
        raise InvalidArgumentError(f"a sharded state dict is a dict, not {type(sharded)}")
    own = dict_list_map_outplace(
        lambda it: copy.copy(it) if isinstance(it, ShardedBase) else it, sharded
    )
    force_all_tensors_to_non_fp8([it for it in nested_values(own) if isinstance(it, ShardedBase)])
    return own


def _check_common(node: Any, path: Path = ()) -> None:
    """Only rank 0's common state is kept, so shards in it would be lost."""
    if isinstance(node, dict | list | tuple):
        for name, item in children(node):
            _check_common(item, (*path, name))
    elif isinstance(node, ShardedBase):
        raise invalid(dotted(path), "is in a tuple, where Megatron does not look; use a list")
    elif isinstance(node, PerRank):
        raise invalid(
            dotted(path), "is a PerRank; use a ShardedObject with an element for each rank"
        )
    elif isinstance(node, torch.Tensor) and is_sharded(node):
        raise invalid(
            dotted(path),
            f"is a {type(node).__name__}, not Megatron's ShardedTensor; use Store.save and "
            "Store.load for such a state",
        )


def _boxes(part: ShardedTensor) -> list[LocalShard]:
    """Views of a tensor's data that have the axes of the whole tensor, with their offsets."""
    shape = (*[1] * part.prepend_axis_num, *part.local_shape)
    if part.data is None or part.data.is_meta:
        raise invalid(part.key, "has no data")
    span = part.flattened_range
    declared = list(part.local_shape) if span is None else [span.stop - span.start]
    if list(part.data.shape) != declared:
        raise invalid(part.key, f"has data of shape {list(part.data.shape)}, not {declared}")
    if span is None:
        block: Any = Shard(part.data[(None,) * part.prepend_axis_num], shape, [0] * len(shape))
    else:
        block = FlatShard(part.data, shape, span.start)
    return [
        (tuple(int(a + b) for a, b in zip(part.global_offset, offsets, strict=True)), view)
        for offsets, view in block._layout.shards
    ]


def _dtype(part: ShardedTensor) -> torch.dtype:
    """Megatron compares `dtype` with the data's only when it constructs a part."""
    dtype: torch.dtype = part.dtype if part.data is None else part.data.dtype
    return dtype


# Saving.


def _files(common: dict[str, Any]) -> dict[str, bytes]:
    if isinstance(metadata := common.get("content_metadata"), dict):
        metadata.pop("dp_cp_group", None)  # A process group, which Megatron leaves out too.
    saved = torch_values.torch_save(_COMMON, common)
    values.encode_saved(_COMMON, saved)  # Warns if it will need allow_pickle.
    config = dataclasses.asdict(CheckpointingConfig("torch_dist", 1))
    return {_COMMON: saved, _CONFIG: json.dumps(config).encode()}


def _add_parts(outgoing: Outgoing, parts: list[ShardedBase]) -> None:
    """Sends the main replicas. The others are only declared, so that a gap fails the save."""
    layouts: dict[str, Layout] = {}
    for part in parts:
        is_main = is_main_replica(part.replica_id)
        if isinstance(part, ShardedObject):
            if is_main:
                outgoing.add_leaf(part.unique_key, b"", [part.data])  # In a list, as in a folder.
            part = _presence(part)
        boxes = _boxes(part) if is_main else []
        dtype, shape = _dtype(part), tuple(map(int, part.global_shape))
        known = layouts.setdefault(part.key, Layout(dtype, shape, []))
        if (known.dtype, known.shape) != (dtype, shape):
            raise invalid(part.key, "has shards of different dtypes or global shapes")
        layouts[part.key] = known._replace(shards=[*known.shards, *boxes])
    for key, layout in layouts.items():
        outgoing.sources(TensorSources).add_layout(key, b"", layout)


def _presence(part: ShardedObject) -> ShardedTensor:
    """An object's element of a tensor that is covered only if every object of its key is saved."""
    one = torch.ones([1] * len(part.global_shape), dtype=torch.bool, device="cpu")
    return ShardedTensor(
        f"{part.key}/present",
        one,
        one.dtype,
        tuple(one.shape),
        part.global_shape,
        part.global_offset,
        axis_fragmentations=None,
    )


# Loading.


def _read_common(incoming: Incoming, entries: dict[str, StoredEntry], allow_pickle: bool) -> Any:
    if _COMMON in entries:
        (saved,) = incoming.read_bytes([entries[_COMMON]])
        return torch_values.unpickle(_COMMON, saved, allow_pickle)
    if _COMMON_OBJECT in entries:
        return incoming.read_values([entries[_COMMON_OBJECT]])[0][0]
    raise incoming.mismatch_error({_COMMON: "is missing"}, ". It is not Megatron's")


def _ask(
    incoming: Incoming,
    entries: dict[str, StoredEntry],
    part: ShardedBase,
    cast: bool,
    allow_missing: bool,
) -> Callable[[], Any] | None:
    """Asks for a part's data, which the result gives after the transfer. None on a mismatch."""
    is_object = isinstance(part, ShardedObject)
    key = part.unique_key if is_object else part.key
    entry = entries.get(key)
    if entry is None and allow_missing and (is_object or part.data is not None):
        return lambda: part.data if is_object else part.data.detach()
    if entry is None or entry.is_tensor == is_object:
        problem = "is missing"
        if is_object and any(it.startswith(f"{part.key}/shard_") for it in entries):
            problem += ": a ShardedObject loads only with the global shape that saved it"
        incoming.mismatch(key, problem)
        return None
    if is_object:
        fetched = incoming.fetch(entry)
        return lambda: fetched()[0]

    part.init_data("cpu")
    if part.data.is_meta:
        part.data = torch.empty_like(part.data, device="cpu")
    shape, boxes = tuple(part.global_shape), _boxes(part)
    padding: list[torch.Tensor] = []
    if part.allow_shape_mismatch and len(entry.shape) == len(shape):
        shape = entry.shape
        boxes, padding = _clipped(boxes, shape)
    incoming.targets(TensorTargets).fill_layout(entry, Layout(_dtype(part), shape, boxes), cast)

    def result() -> Any:
        for view in padding:
            view.zero_()
        return part.data.detach()

    return result


def _clipped(
    boxes: list[LocalShard], shape: tuple[int, ...]
) -> tuple[list[LocalShard], list[torch.Tensor]]:
    """What lies inside `shape` of each box, and views of all that lies outside."""
    inside, outside = [], []
    for offsets, view in boxes:
        for axis, (offset, limit) in enumerate(zip(offsets, shape, strict=True)):
            view, beyond = view.tensor_split([max(limit - offset, 0)], dim=axis)
            outside.append(beyond)
        if view.numel():
            inside.append((offsets, view))
    return inside, outside
