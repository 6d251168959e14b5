"""A StorageReader for torch.distributed.checkpoint.

The metadata shows each tensor as one chunk. So DCP plans one read for each local shard, however the
checkpoint was cut, and the server does the resharding.
"""

import io
import os
import pickletools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    DefaultLoadPlanner,
    LoadPlan,
    LoadPlanner,
    Metadata,
    ReadItem,
    StorageReader,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.metadata import StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from shardkeep import _values
from shardkeep._casts import can_convert, convert
from shardkeep._connection import DEFAULT_TIMEOUT, Target
from shardkeep._core import StoredEntry
from shardkeep._dcp_common import PLANNER_DATA_FILE, PlugIn, dcp_locals, overrides
from shardkeep._distributed import shaped_as
from shardkeep._errors import Error, StateMismatchError, UnsafeValueError, first_few, warn
from shardkeep._incoming import Incoming
from shardkeep._member import Caller
from shardkeep._memory import torch_dtype
from shardkeep._nesting import dcp_paths
from shardkeep._per_rank import PerRank, adopt

# How much to hold at once for a planner that must be given its tensors one at a time.
_BATCH_BYTES = 256 << 20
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
            checkpoint = self._client(server).open(name, member, False, self._timeout)
            incoming = Incoming(checkpoint, self._timeout, self._allow_pickle)
            self._call.load = _Load(incoming, member.world_size, self._allow_pickle)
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

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        vars(self._call).pop("load").run(plan.items, planner)
        done: Future[None] = Future()
        done.set_result(None)
        return done


class _Load:
    """One open checkpoint, as DCP sees it."""

    def __init__(self, incoming: Incoming, world_size: int, allow_pickle: bool) -> None:
        self._incoming = incoming
        self._allow_pickle = allow_pickle
        self._same_world = world_size == incoming.info.world_size
        self._entries = {
            entry.key: entry
            for entry in incoming.entries
            if not entry.is_file and (self._same_world or not entry.per_rank)
        }
        self._cast_keys: dict[str, None] = {}

    def metadata(self) -> Metadata:
        custom = [e for e in self._incoming.entries if e.is_file and e.key == PLANNER_DATA_FILE]
        paths = dcp_paths((key, entry.nesting) for key, entry in self._entries.items())
        return Metadata(
            state_dict_metadata={key: _describe(entry) for key, entry in self._entries.items()},
            planner_data=self._incoming.read_values(custom)[0] if custom else paths,
            storage_meta=StorageMeta(checkpoint_id=self._incoming.info.name),
        )

    def run(self, items: list[ReadItem], planner: Any) -> None:
        try:
            values = [item for item in items if item.type == LoadItemType.BYTE_IO]
            tensors = [i for i in items if i.type == LoadItemType.TENSOR and 0 not in i.lengths]
            self._load_values(values, planner)
            if overrides(planner, DefaultLoadPlanner, "resolve_tensor", "commit_tensor"):
                self._load_one_by_one(tensors, planner)
            else:
                self._load_in_place(tensors, planner)
        finally:
            self._incoming.close()
        self._warn(items)

    def _entry(self, item: ReadItem) -> StoredEntry:
        key = item.storage_index.fqn
        if key not in self._entries:
            message = f"{self._incoming.info.name} has no {key!r}"
            raise StateMismatchError(message, reason="state_mismatch", keys=[key])
        return self._entries[key]

    def _load_values(self, items: list[ReadItem], planner: Any) -> None:
        entries = [self._entry(item) for item in items]
        results = [self._incoming.fetch(entry) for entry in entries]
        self._incoming.transfer()
        stock = not overrides(planner, DefaultLoadPlanner, "load_bytes")
        for item, entry, result in zip(items, entries, results, strict=True):
            key, value = item.dest_index.fqn, result()
            if not stock:
                planner.load_bytes(item, io.BytesIO(self._serialize(entry, value)))
            elif planner.flatten_state_dict:
                _put(planner.original_state_dict, planner.mappings[key], value, entry.per_rank)
            else:
                _put(planner.state_dict, (key,), value, entry.per_rank)

    def _serialize(self, entry: StoredEntry, value: Any) -> bytes:
        """Bytes for a planner that may well unpickle them without restriction."""
        if not isinstance(value, _values.PlannerBytes):
            return _values.torch_save(entry.key, value)
        # A zip archive starts with an opcode too.
        if value[:1] in _PICKLE_OPCODES and not self._allow_pickle:
            raise UnsafeValueError(
                f"{entry.key!r} is in a custom planner's format and could be a pickle; "
                "pass allow_pickle=True if you trust whoever saved it",
                keys=[entry.key],
            )
        return value

    def _load_in_place(self, items: list[ReadItem], planner: Any) -> None:
        transforms = overrides(planner, DefaultLoadPlanner, "transform_tensor")
        for item in items:
            entry, target = self._entry(item), planner.lookup_tensor(item.dest_index)
            if transforms or target.shape != item.lengths:
                target = planner.transform_tensor(item, target)
            if target.shape != item.lengths or not self._incoming.fill_if_ordinary(entry, target):
                target = self._checked(entry, item, target)
                self._incoming.fill_shards(entry, target.dtype, [(_offsets(item), target)])
        self._incoming.transfer()

    def _load_one_by_one(self, items: list[ReadItem], planner: Any) -> None:
        """A custom planner may expect each resolved tensor to be committed before the next."""
        for batch in self._batches(items):
            for item, buffer in batch:
                self._incoming.fill_box(self._entry(item), _offsets(item), buffer)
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
        if target.dtype != stored_dtype:
            if not can_convert(stored_dtype, target.dtype):
                message = f"{entry.key!r} cannot be cast from {stored_dtype} to {target.dtype}"
                raise StateMismatchError(message, reason="state_mismatch", keys=[entry.key])
            self._cast_keys[f"{entry.key!r} from {stored_dtype} to {target.dtype}"] = None
        return shaped_as(entry.key, target, item.lengths)

    def _warn(self, items: list[ReadItem]) -> None:
        """DCP returns no report, so what the native one lists becomes a warning."""
        if self._cast_keys:
            warn(f"cast {first_few(list(self._cast_keys))}")
        loaded = [] if self._same_world else map(self._entry, items)
        if differing := list({repr(e.key): None for e in loaded if e.replicas_differ}):
            warn(f"the saving ranks differed on {first_few(differing)}; loaded the lowest rank's")


def _describe(entry: StoredEntry) -> TensorStorageMetadata | BytesStorageMetadata:
    # A per-rank tensor may have another shape than the one that it replaces.
    if entry.per_rank or not entry.is_tensor:
        return BytesStorageMetadata()
    size = torch.Size(entry.shape)
    return TensorStorageMetadata(
        properties=TensorProperties(dtype=torch_dtype(entry.dtype)),
        size=size,
        chunks=[ChunkStorageMetadata(offsets=torch.Size([0] * len(size)), sizes=size)],
    )


def _offsets(item: ReadItem) -> tuple[int, ...]:
    """Where a read starts in the whole tensor. Its offsets count from the stored chunk."""
    chunk = item.storage_index.offset
    if not chunk or not any(chunk):
        return item.storage_offsets
    return tuple(a + b for a, b in zip(chunk, item.storage_offsets, strict=True))


def _put(state: Any, path: Sequence[Hashable], value: Any, per_rank: bool) -> None:
    """Sets an element as DCP's planner does, but under the state's own keys, such as 0 for "0"."""
    for name in path[:-1]:
        state = state[_own_name(state, name)]
    name = _own_name(state, path[-1])
    old = state[name]
    state[name] = PerRank(value) if per_rank and old is None else adopt(old, value)


def _own_name(container: Any, name: Hashable) -> Hashable:
    if isinstance(container, Mapping) and name not in container:
        return next(own for own in container if str(own) == name)  # type: ignore[no-any-return]
    return name
