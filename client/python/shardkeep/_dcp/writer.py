"""A StorageWriter for torch.distributed.checkpoint.

DCP removes replicas from the plans before a writer sees them, which would hide ranks that disagree.
So in `write_data` each rank submits all that it holds, the server plans the save again, and the
checkpoint is committed by the time that call returns on any rank.

With the default planner nothing then depends on DCP's global plan, which takes one rank seconds in
a large job. So the ranks hand in empty plans, and `finish` fills in the metadata from the server.
"""

import contextlib
import dataclasses
import io
import logging
import os
import threading
from collections import defaultdict
from typing import Any

from torch.distributed import ProcessGroup
from torch.distributed.checkpoint import (
    DefaultSavePlanner,
    Metadata,
    SavePlan,
    SavePlanner,
    StorageWriter,
    WriteItem,
)
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor
from torch.futures import Future

from shardkeep import _core
from shardkeep._calls.connection import DEFAULT_TIMEOUT, Target
from shardkeep._calls.member import Caller
from shardkeep._calls.outgoing import Outgoing
from shardkeep._calls.save import Labels, Save
from shardkeep._dcp.common import PLANNER_DATA_FILE, PlugIn, dcp_locals, overrides
from shardkeep._dcp.metadata import metadata_of
from shardkeep._dcp.staging import snapshot
from shardkeep._dcp.state import Nestings
from shardkeep._errors import Error, invalid
from shardkeep._state import torch_values, values
from shardkeep._state.flatten import Leaves
from shardkeep._state.keys import is_valid_key
from shardkeep._state.nesting import dotted
from shardkeep._state.shards import Layout
from shardkeep._torch.distributed import shaped_as
from shardkeep._torch.layouts import is_dense
from shardkeep._torch.sources import TensorSources
from shardkeep._torch.subclasses import has_inner_tensors, is_packed, keep_in_shards, unwrapped

_GLOBAL_STEPS = ("create_global_plan", "_create_global_plan", "_dedup_save_plans", "finish_plan")
_DATA_STEPS = ("resolve_data", "lookup_object", "transform_object")
_LOCAL_STEPS = ("create_local_plan", *_DATA_STEPS)


class Writer(PlugIn, StorageWriter, AsyncStager):
    """The `storage_writer` for `dcp.save` and `dcp.async_save`.

    Args:
        url: "shardkeep://HOST:PORT/RUN/NAME", or RUN/NAME on `server`. It may be given to DCP as
            `checkpoint_id` instead.
        server: As for `connect`.
        overwrite: Replace a checkpoint of this name, atomically.
        step, labels, base, compress, delta, timeout: As for `Store.save`.
        group: The ranks that save together, if they are not the ones that DCP was given.
    """

    _synchronize_after_execute = False

    def __init__(
        self,
        url: str | os.PathLike[str] | None = None,
        *,
        server: Target = None,
        overwrite: bool = True,
        step: int | None = None,
        labels: Labels | None = None,
        base: str | None = None,
        compress: bool = False,
        delta: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(url, server, group, timeout)
        self._options: dict[str, Any] = {
            "overwrite": overwrite,
            "step": step,
            "labels": labels,
            "base": base,
            "compress": compress,
            "delta": delta,
        }

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return snapshot(state_dict)

    def storage_meta(self) -> None:
        # DCP's first call, and so the only one that every rank makes even if a planner then fails.
        server, name = self._locate()
        self._call.begun = server, name, self._caller(Caller()).begin("save", name)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._call.planner_data = None
        variables = dcp_locals()
        planner, self._call.state = variables.get("planner"), variables.get("state_dict")
        self._call.packed_keys = _packed_shards(getattr(planner, "state_dict", {}))
        # DCP's plan cache is shared with other writers, so it must keep the true plans.
        self._call.skips_plan = (
            kwargs.get("use_collectives", True)
            and not overrides(planner, DefaultSavePlanner, *_GLOBAL_STEPS, *_LOCAL_STEPS)
            and not getattr(planner, "_enable_plan_caching", True)
        )
        if not hasattr(self._call, "begun"):
            self.storage_meta()

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        self._call.local_plan = plan
        plan = SavePlan([], planner_data={}) if self._call.skips_plan else plan
        keys = self._call.packed_keys
        return dataclasses.replace(plan, storage_data=keys) if keys else plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        # `finish` is handed the metadata too, but only after the commit.
        metadata = dcp_locals().get("global_metadata")
        self._call.planner_data = getattr(metadata, "planner_data", None)
        # A shard that is plain is stored as its tensor's others are, if any of them is a subclass.
        keys = sorted({key for plan in plans for key in plan.storage_data or ()})
        return [dataclasses.replace(plan, storage_data=keys) for plan in plans] if keys else plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        call = vars(self._call)
        server, name, member = call.pop("begun")
        save = Save(self._connection(server), name, member, self._timeout)
        with save.preparing():
            save.set_options(**self._options)
            _describe(save.outgoing, call.pop("state"), planner, call.pop("local_plan"), plan)
            if _is_custom(planner_data := call.pop("planner_data")):
                encoded = values.encode("planner_data", planner_data)
                save.outgoing.add_files({PLANNER_DATA_FILE: encoded})
            save.outgoing.follow_caller()
        try:
            save.send()
        except Error as error:
            # DCP's async_save says nothing of a failure unless its future is asked.
            if threading.current_thread() is not threading.main_thread():
                logging.getLogger("shardkeep").error(
                    "the background save of %r failed: %s", name, error
                )
            raise
        self._call.saved = server, name
        done: Future[list[WriteResult]] = Future()
        done.set_result([])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        if not self._call.skips_plan:
            return
        server, name = self._call.saved
        # The server has committed, so nothing that happens now may fail the save.
        with contextlib.suppress(Error):
            checkpoint = self._connection(server).client.open(
                name, _core.Member(), False, self._timeout
            )
            with contextlib.closing(checkpoint):
                entries = {entry.key: entry for entry in checkpoint.entries()}
            vars(metadata).update(vars(metadata_of(name, entries)))


def _packed_shards(flat_state: dict[str, Any]) -> list[str]:
    return [
        key
        for key, node in flat_state.items()
        if type(node) is DTensor and has_inner_tensors(unwrapped(node._local_tensor))
    ]


def _is_custom(planner_data: Any) -> bool:
    """Whether this is more than the default planner's paths, which the entries record anyway."""
    if not isinstance(planner_data, dict):
        return planner_data is not None
    return not all(type(p) is tuple and dotted(p) == key for key, p in planner_data.items())


def _describe(
    outgoing: Outgoing, state: object, planner: Any, local_plan: SavePlan, final_plan: SavePlan
) -> None:
    paths = getattr(planner, "mappings", {})
    nestings = Nestings(state)
    flat = getattr(planner, "state_dict", {})
    packed_keys = set(final_plan.storage_data or ())
    for key in packed_keys & flat.keys():
        keep_in_shards(flat[key])

    def nesting(key: str) -> bytes:
        if not isinstance(key, str) or not is_valid_key(key):
            raise invalid(ascii(key), "is not a key that DCP can store here; use Store.save")
        path = paths.get(key)
        return nestings.of(key, tuple(path)) if path and dotted(path) == key else b""

    if overrides(planner, DefaultSavePlanner, *_GLOBAL_STEPS):
        items = final_plan.items  # It may have moved, renamed or dropped items.
    elif overrides(planner, DefaultSavePlanner, *_LOCAL_STEPS):
        cached = SavePlanner._cached_save_plan
        items = (local_plan if local_plan.usable else cached[planner._cached_plans_key]).items
    else:
        outgoing.add_leaves(Leaves.of((key, nesting(key), node) for key, node in flat.items()))
        if paths and not overrides(planner, DefaultSavePlanner, "set_up_planner"):
            empty = (it for it in nestings.empty_dicts() if is_valid_key(it[0]))
            outgoing.add_leaves(Leaves.of(it for it in empty if it[0] not in flat))
        return

    by_key: defaultdict[str, list[WriteItem]] = defaultdict(list)
    for item in items:
        by_key[item.index.fqn].append(item)
    for key, parts in by_key.items():
        if parts[0].tensor_data is not None:
            layout = _resolve_layout(key, parts, planner)
            sources = outgoing.sources(TensorSources)
            packs = key in packed_keys or is_packed(key, None, layout)
            (sources.add_packed if packs else sources.add_layout)(key, nesting(key), layout)
        elif overrides(planner, DefaultSavePlanner, *_DATA_STEPS):
            encoded = _encode_resolved(key, planner.resolve_data(parts[0]))
            outgoing.state.add_value(key, nesting(key), encoded, False)
        else:
            outgoing.add_leaf(key, nesting(key), planner.lookup_object(parts[0].index))


def _resolve_layout(key: str, items: list[Any], planner: Any) -> Layout:
    described = items[0].tensor_data
    shards = [
        (tuple(chunk.offsets), shaped_as(key, planner.resolve_data(item), chunk.sizes))
        for item in items
        if 0 not in (chunk := item.tensor_data.chunk).sizes
    ]
    if not all(is_dense(local) for _, local in shards):
        raise invalid(key, "is sparse or quantized, which a custom planner cannot save here")
    # The data decides: the planner may have converted it, and a cached plan's dtype may be stale.
    dtypes = {local.dtype for _, local in shards} or {described.properties.dtype}
    if len(dtypes) > 1:
        raise invalid(key, "has shards of different dtypes")
    return Layout(dtypes.pop(), described.size, shards)


def _encode_resolved(key: str, resolved: io.BytesIO) -> bytes:
    data = resolved.getvalue()
    if torch_values.is_torch_save(data):
        return values.encode_saved(key, data)
    return values.PLANNER_BYTES + data
