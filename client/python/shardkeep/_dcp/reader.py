"""A StorageReader for torch.distributed.checkpoint.

The metadata shows each tensor as one chunk. So DCP plans one read for each local shard, however the
checkpoint was cut, and the server does the resharding. With the default planner, even those reads
are set aside and the tensors are filled as `Store.load` fills them: DCP misplaces a strided shard.
"""

import contextlib
import dataclasses
import functools
import io
import os
import pickletools
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint import (
    BytesStorageMetadata,
    DefaultLoadPlanner,
    LoadPlan,
    LoadPlanner,
    Metadata,
    ReadItem,
    StorageReader,
)
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from shardkeep._calls import lineage
from shardkeep._calls.claims import Claims
from shardkeep._calls.connection import DEFAULT_TIMEOUT, Target
from shardkeep._calls.incoming import Incoming, without_placeholders
from shardkeep._calls.member import Caller
from shardkeep._core import Member, StoredEntry
from shardkeep._dcp.common import PLANNER_DATA_FILE, PlugIn, dcp_locals, overrides
from shardkeep._dcp.metadata import describe, metadata_of
from shardkeep._dcp.state import left_short, put
from shardkeep._errors import Error, StateMismatchError, UnsafeValueError, first_few, warn
from shardkeep._per_rank import needs_its_world
from shardkeep._state import torch_values, values
from shardkeep._state.keys import Selection
from shardkeep._state.nesting import Branch
from shardkeep._state.packed import Packed
from shardkeep._torch.casts import can_convert, convert
from shardkeep._torch.distributed import shaped_as
from shardkeep._torch.layouts import is_dense, is_tensor_like, layout_of
from shardkeep._torch.memory import torch_dtype
from shardkeep._torch.targets import TensorTargets

# How much to hold at once for a planner that must be given its tensors one at a time.
_BATCH_BYTES = 256 << 20
_TENSOR_STEPS = (
    "create_local_plan",
    "create_global_plan",
    "finish_plan",
    "lookup_tensor",
    "transform_tensor",
    "resolve_tensor",
    "commit_tensor",
)
_PICKLE_OPCODES = {opcode.code.encode("latin-1") for opcode in pickletools.opcodes}


class Reader(PlugIn, StorageReader):
    """The `storage_reader` for `dcp.load`.

    Args:
        url: "shardkeep://HOST:PORT/RUN/NAME", or RUN/NAME on `server`. NAME may be "latest". It may
            be given to DCP as `checkpoint_id` instead.
        server: As for `connect`.
        allow_pickle, timeout: As for `Store.load`.
        group: The ranks that load together, if they are not the ones that DCP was given.
    """

    def __init__(
        self,
        url: str | os.PathLike[str] | None = None,
        *,
        server: Target = None,
        allow_pickle: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(url, server, group, timeout)
        self._allow_pickle = allow_pickle

    def read_metadata(self) -> Metadata:
        # With no **kwargs here, DCP does not answer a failure by looking for per-rank metadata.
        self._call.load = None
        try:
            server, name = self._locate()
            member = self._caller(Caller(alone=True)).begin("load", name)
            connection = self._connection(server)
            checkpoint = connection.client.open(name, member, False, self._timeout)
            incoming = Incoming(checkpoint, self._timeout, self._allow_pickle)
            self._call.source = connection.server, incoming.info.name
            self._call.load = _Load(incoming, member, self._allow_pickle)
            metadata: Metadata = self._call.load.metadata()
            return metadata
        except Error as error:
            if not dcp_locals():
                raise
            # DCP would turn it into an AssertionError. From the next step, it keeps its type.
            self._call.load = error
            return Metadata(state_dict_metadata={}, planner_data={})

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        if isinstance(self._call.load, Error):
            raise vars(self._call).pop("load")
        self._call.load.set_up(dcp_locals().get("planner"), metadata)

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        reduced: LoadPlan = self._call.load.reduce(plan)
        return reduced

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        vars(self._call).pop("load").run(plan.items, planner)
        lineage.note_load(*self._call.source)
        done: Future[None] = Future()
        done.set_result(None)
        return done


class _Load:
    """One open checkpoint, as DCP sees it."""

    def __init__(self, incoming: Incoming, member: Member, allow_pickle: bool) -> None:
        self._incoming = incoming
        self._allow_pickle = allow_pickle
        self._member = member
        self._same_world = member.world_size == incoming.info.world_size
        self._entries = {
            entry.key: entry
            for entry in without_placeholders(incoming)
            if not entry.is_file and (self._same_world or not entry.per_rank)
        }
        self._branches: dict[str, Branch] = {}  # The containers that are loaded as one value.
        self._cast_keys: dict[str, None] = {}
        self._in_place = False  # The planner treats tensors as the default one does.
        self._show_all_keys = contextlib.ExitStack()

    def metadata(self) -> Metadata:
        custom = [e for e in self._incoming.entries if e.is_file and e.key == PLANNER_DATA_FILE]
        metadata = metadata_of(self._incoming.info.name, self._entries)
        if custom:
            metadata.planner_data = self._incoming.read_values(custom)[0]
        return metadata

    def set_up(self, planner: Any, metadata: Metadata) -> None:
        """Call this between the planner's own set-up and its local plan."""
        self._in_place = not overrides(planner, DefaultLoadPlanner, *_TENSOR_STEPS)
        if overrides(planner, DefaultLoadPlanner, "create_local_plan"):
            return
        self._follow_the_state(planner, metadata)
        if not self._same_world and not getattr(planner, "allow_partial_load", False):
            self._refuse_per_rank(planner.state_dict)
        # The planner takes some keys that it has no place for, such as that of a ShardedTensor with
        # no chunk here, for a sign of PyTorch 2.3's format, and then looks for the wrong keys.
        stored = metadata.state_dict_metadata
        if planner.state_dict.keys() < stored.keys():
            metadata.state_dict_metadata = {key: stored[key] for key in planner.state_dict}
            self._show_all_keys.callback(setattr, metadata, "state_dict_metadata", stored)

    def _follow_the_state(self, planner: Any, metadata: Metadata) -> None:
        """Describes as one value what the state has as one, such as a list that is still empty."""
        described = metadata.state_dict_metadata
        for key, node in planner.state_dict.items():
            entry = self._entries.get(key)
            if entry and entry.from_numpy and not entry.per_rank:
                described[key] = describe(entry, as_value=not is_tensor_like(node))
                if not entry.may_differ and not is_tensor_like(node):
                    self._incoming.mismatch(
                        key, "is sharded, and DCP cannot fill NumPy's shards; use Store.load"
                    )
            elif not entry and not is_tensor_like(node):
                path = getattr(planner, "mappings", {}).get(key, (key,))
                if branch := self._claims.listing.own_branch(path):
                    self._branches[key], described[key] = branch, BytesStorageMetadata()

    @functools.cached_property
    def _claims(self) -> Claims:
        return Claims(self._incoming, Selection(None), self._member, allow_missing=False)

    def _refuse_per_rank(self, wanted: Container[str]) -> None:
        """The planner would only say that their keys are missing."""
        for entry in self._incoming.entries:
            if entry.per_rank and entry.key in wanted:
                self._incoming.mismatch(entry.key, needs_its_world(self._incoming.info.world_size))
        self._incoming.raise_mismatches()

    def reduce(self, plan: LoadPlan) -> LoadPlan:
        """Leaves out the reads that `run` can do without, so that DCP need not exchange them."""
        self._show_all_keys.close()
        if not self._in_place:
            return plan
        of_values = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
        return dataclasses.replace(plan, items=of_values)

    def run(self, items: list[ReadItem], planner: Any) -> None:
        of_values = [item for item in items if item.type == LoadItemType.BYTE_IO]
        tensors = [i for i in items if i.type == LoadItemType.TENSOR and 0 not in i.lengths]
        with contextlib.closing(self._incoming):
            self._load_values(of_values, planner)
            if self._in_place:
                self._load_in_place(planner.state_dict)
            else:
                self._load_one_by_one(tensors, planner)
        self._warn(planner.state_dict if self._in_place else {i.storage_index.fqn for i in items})
        if self._in_place:
            self._warn_of_short_containers(planner)

    def _entry(self, item: ReadItem) -> StoredEntry:
        key = item.storage_index.fqn
        if key not in self._entries:
            message = f"{self._incoming.info.name} has no {key!r}"
            raise StateMismatchError(message, reason="state_mismatch", keys=[key])
        return self._entries[key]

    def _load_values(self, items: list[ReadItem], planner: Any) -> None:
        results = [self._fetch(item) for item in items]
        self._incoming.transfer()
        stock = not overrides(planner, DefaultLoadPlanner, "load_bytes")
        for item, result in zip(items, results, strict=True):
            key, value, entry = (
                item.dest_index.fqn,
                result(),
                self._entries.get(item.storage_index.fqn),
            )
            per_rank = bool(entry and entry.per_rank)
            if not stock:
                planner.load_bytes(item, io.BytesIO(self._serialize(item.storage_index.fqn, value)))
            elif planner.flatten_state_dict:
                put(planner.original_state_dict, planner.mappings[key], value, per_rank)
            else:
                put(planner.state_dict, (key,), value, per_rank)

    def _fetch(self, item: ReadItem) -> Callable[[], Any]:
        if branch := self._branches.get(item.storage_index.fqn):
            return self._claims.take(branch) or dict
        return self._incoming.fetch(self._entry(item))

    def _serialize(self, key: str, value: Any) -> bytes:
        """Bytes for a planner that may well unpickle them without restriction."""
        if not isinstance(value, values.PlannerBytes):
            return torch_values.torch_save(key, value)
        # A zip archive starts with an opcode too.
        if value[:1] in _PICKLE_OPCODES and not self._allow_pickle:
            raise UnsafeValueError(
                f"{key!r} is in a custom planner's format and could be a pickle; "
                "pass allow_pickle=True if you trust whoever saved it",
                keys=[key],
            )
        return value

    def _load_in_place(self, flat_state: dict[str, Any]) -> None:
        targets = self._incoming.targets(TensorTargets)
        for key, node in flat_state.items():
            entry = self._entries.get(key)
            if not entry or entry.per_rank or targets.fill_if_ordinary(entry, node):
                continue
            if not entry.is_tensor or (entry.from_numpy and not is_tensor_like(node)):
                continue
            if not is_dense(node):
                self._incoming.mismatch(key, "is a dense tensor on one side only")
            elif layout := layout_of(key, node):
                targets.fill_layout(entry, layout, cast=True)
                self._note_cast(entry, layout.dtype)
        self._incoming.transfer()

    def _load_one_by_one(self, items: list[ReadItem], planner: Any) -> None:
        """A custom planner may expect each resolved tensor to be committed before the next."""
        for item in items:
            if isinstance(entry := self._entry(item), Packed):
                target = planner.resolve_tensor(item).detach()
                targets = self._incoming.targets(TensorTargets)
                targets.fill_box(entry, _offsets(item), shaped_as(entry.key, target, item.lengths))
                self._incoming.transfer()
                planner.commit_tensor(item, target)
        for batch in self._batches([it for it in items if not isinstance(self._entry(it), Packed)]):
            targets = self._incoming.targets(TensorTargets)
            for item, buffer in batch:
                targets.fill_box(self._entry(item), _offsets(item), buffer)
            self._incoming.transfer()
            for item, buffer in batch:
                entry, target = self._entry(item), planner.resolve_tensor(item).detach()
                self._checked(entry, item, target).copy_(convert(entry.key, buffer, target.dtype))
                planner.commit_tensor(item, target)

    def _batches(self, items: list[ReadItem]) -> Iterator[list[tuple[ReadItem, torch.Tensor]]]:
        batch, size_bytes = [], 0
        for item in items:
            dtype = torch_dtype(self._entry(item).dtype)
            batch.append((item, torch.empty(item.lengths, dtype=dtype, device="cpu")))
            size_bytes += batch[-1][1].nbytes
            if size_bytes >= _BATCH_BYTES:
                yield batch
                batch, size_bytes = [], 0
        yield batch

    def _checked(self, entry: StoredEntry, item: ReadItem, target: torch.Tensor) -> torch.Tensor:
        stored_dtype = torch_dtype(entry.dtype)
        if target.dtype != stored_dtype and not can_convert(stored_dtype, target.dtype):
            message = f"{entry.key!r} cannot be cast from {stored_dtype} to {target.dtype}"
            raise StateMismatchError(message, reason="state_mismatch", keys=[entry.key])
        self._note_cast(entry, target.dtype)
        return shaped_as(entry.key, target, item.lengths)

    def _note_cast(self, entry: StoredEntry, dtype: torch.dtype) -> None:
        if (stored_dtype := torch_dtype(entry.dtype)) != dtype:
            self._cast_keys[f"{entry.key!r} from {stored_dtype} to {dtype}"] = None

    def _warn(self, loaded: Container[str]) -> None:
        """DCP returns no report, so what the native one lists becomes a warning."""
        if self._cast_keys:
            warn(f"cast {first_few(list(self._cast_keys))}")
        entries = () if self._same_world else self._entries.items()
        if differing := [repr(key) for key, e in entries if e.replicas_differ and key in loaded]:
            warn(f"the saving ranks differed on {first_few(differing)}; loaded the lowest rank's")

    def _warn_of_short_containers(self, planner: Any) -> None:
        unused = [entry for key, entry in self._entries.items() if key not in planner.state_dict]
        if short := left_short(planner.original_state_dict, unused) if unused else []:
            warn(
                f"more was saved in {first_few(list(map(repr, short)))} than the state has room "
                "for, and DCP does not load it. Store.load does; for a fresh optimizer, so does "
                "DCP with get_state_dict"
            )


def _offsets(item: ReadItem) -> tuple[int, ...]:
    """Where a read starts in the whole tensor. Its offsets count from the stored chunk."""
    chunk = item.storage_index.offset
    if not chunk or not any(chunk):
        return item.storage_offsets
    return tuple(a + b for a, b in zip(chunk, item.storage_offsets, strict=True))
