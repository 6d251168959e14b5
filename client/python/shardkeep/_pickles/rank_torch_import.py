"""Imports the `torch.save` files that the ranks of a job each wrote, merging their DTensors."""

import pickle
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.tensor import Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from shardkeep import _core
from shardkeep._errors import InvalidArgumentError, UnsafeValueError, first_few
from shardkeep._pickles import stand_ins
from shardkeep._pickles.archive_reader import Archive, MappedFile
from shardkeep._pickles.files import AS_FILES, FileRange, reading
from shardkeep._pickles.source import Source
from shardkeep._pickles.stand_ins import SavedDTensor
from shardkeep._pickles.torch_import import add_state, as_mapping
from shardkeep._state.flatten import children, is_container, is_mapping
from shardkeep._state.nesting import dotted
from shardkeep._state.shards import Layout, LocalShard, LocalShardsContainer, wrap
from shardkeep._torch.distributed import _dtensor_shards
from shardkeep._torch.layouts import is_dense
from shardkeep._torch.memory import same_bits
from shardkeep._torch.subclasses import plain_parts

# As in a save: ranks may differ on a small tensor, such as a running mean, but not on a large one.
_SMALL_TENSOR_BYTES = 64 << 10


def describe(source: Source) -> None:
    mapped_files: list[MappedFile] = []
    states = []
    for path in source.model.weight_files:
        with reading(path):
            states.append(as_mapping(_load(path, source, mapped_files), source))
    merger = _Merger(mapped_files)
    with reading(source.model.path):
        state = merger.merge((), states)
    if problem := merger.problem():
        raise InvalidArgumentError(f"{source.model.path}: {problem}; {AS_FILES}")
    if merger.differing:
        keys = first_few(list(map(repr, merger.differing)))
        source.notes.append(f"took the lowest rank's copy where the ranks' files differ: {keys}")
    last = source.model.weight_files[-1].name
    if "world_size_" not in last:
        source.notes.append(
            f"no name gives the number of ranks, so check that {last!r} is the last"
        )
    add_state(source, state, mapped_files)


def _load(path: Path, source: Source, mapped_files: list[MappedFile]) -> Any:
    file = _core.InputFile(path)
    archive = Archive(FileRange(file, 0, file.size))
    archive.check(source.on_checked)
    if not archive.is_mappable():
        raise ValueError(f"it was repacked with compression; {AS_FILES}")
    mapped_files.append(MappedFile(file))
    try:
        with torch.serialization.safe_globals(list(stand_ins.ALL)):
            return archive.unpickle(mapped_files[-1], stand_ins.for_distributed)
    except UnsafeValueError:
        if not source.allow_pickle:
            raise
    mapped_files.pop()
    return archive.unpickle_anything(MappedFile(file, writable=True), stand_ins.for_distributed)


class _Merger:
    """Makes one state of the ranks' states. A key that only some ranks have is kept."""

    def __init__(self, mapped_files: list[MappedFile]) -> None:
        self._mapped_files = mapped_files
        self._has_dtensors = False
        # The keys on which ranks differ, each with its size if it is a tensor.
        self.differing: dict[str, int] = {}

    def merge(self, path: tuple[Hashable, ...], nodes: Sequence[Any]) -> Any:
        first, key = nodes[0], dotted(path)
        if any(isinstance(node, SavedDTensor) for node in nodes):
            return self._merge_dtensors(key, nodes)
        if not any(map(is_container, nodes)):
            self._compare(key, nodes)
            return first
        if all(map(is_mapping, nodes)):
            return self._merge_mappings(path, nodes)
        if not all(isinstance(node, list | tuple) and len(node) == len(first) for node in nodes):
            raise ValueError(f"the ranks' files disagree on the structure of {key!r}")
        items = [self.merge((*path, i), [node[i] for node in nodes]) for i in range(len(first))]
        return items if isinstance(first, list) else tuple(items)

    def problem(self) -> str | None:
        """Tensors that differ are most likely shards, and one rank's would pass for the whole."""
        limit = _SMALL_TENSOR_BYTES if self._has_dtensors else 0
        if keys := [repr(key) for key, size in self.differing.items() if size > limit]:
            return f"the ranks' files differ on {first_few(keys)}, and do not say how to join them"
        return None

    def _merge_mappings(self, path: tuple[Hashable, ...], nodes: Sequence[Any]) -> Any:
        by_name: dict[Hashable, list[Any]] = {}
        for node in nodes:
            for name, child in children(node):
                by_name.setdefault(name, []).append(child)
        merged: Any = OrderedDict() if isinstance(nodes[0], OrderedDict) else {}
        merged.update((name, self.merge((*path, name), held)) for name, held in by_name.items())
        if isinstance(merged, OrderedDict):
            versions = [getattr(node, "_metadata", None) or {} for node in nodes]
            vars(merged)["_metadata"] = {name: it[name] for it in versions for name in it}
        return merged

    def _merge_dtensors(self, key: str, nodes: Sequence[Any]) -> Any:
        self._has_dtensors = True
        first = nodes[0]
        if len({(type(node), getattr(node, "dtype", 0), _shape(node)) for node in nodes}) > 1:
            raise ValueError(f"the ranks' files disagree on the kind, dtype or shape of {key!r}")
        if first.numel() == 0:
            return torch.empty(first.shape, dtype=first.dtype)
        replicas: dict[tuple[tuple[int, ...], tuple[int, ...]], list[torch.Tensor]] = {}
        for offsets, local in _shards_of(key, nodes):
            replicas.setdefault((offsets, tuple(local.shape)), []).append(local)
        for copies in replicas.values():
            self._compare(key, copies)
        shards = [(offsets, copies[0]) for (offsets, _), copies in replicas.items()]
        return wrap(LocalShardsContainer, Layout(first.dtype, first.shape, shards))

    def _compare(self, key: str, copies: Sequence[Any]) -> None:
        first = copies[0]
        for other in copies[1:]:
            if not _is_same(first, other):
                size = first.numel() * first.itemsize if isinstance(first, torch.Tensor) else 0
                self.differing[key] = max(size, self.differing.get(key, 0))
            if isinstance(first, torch.Tensor) and first.numel() > _SMALL_TENSOR_BYTES:
                for mapped in self._mapped_files:
                    mapped.release()


def _shape(node: object) -> object:
    return getattr(node, "shape", None)


def _is_same(a: Any, b: Any) -> bool:
    if not (is_dense(a) and is_dense(b)):
        return pickle.dumps(a) == pickle.dumps(b)
    parts = [[part for _, part in plain_parts(it)] for it in (a, b)]
    return len(parts[0]) == len(parts[1]) and all(map(same_bits, *parts))


def _shards_of(key: str, parts: Sequence[SavedDTensor]) -> list[LocalShard]:
    """The boxes that each rank held, by the rules that a save would have applied on that rank."""
    placed = [(part, part._spec.state["mesh"].state["_coordinate_on_dim"]) for part in parts]
    placed = [(part, coordinate) for part, coordinate in placed if coordinate is not None]
    # How a mesh records its shape changes between releases, but its ranks' coordinates show it.
    mesh_shape = tuple(max(axis) + 1 for axis in zip(*(it for _, it in placed), strict=True))
    shards: list[LocalShard] = []
    for part, coordinate in placed:
        dtensor: Any = SimpleNamespace(
            shape=part.shape,
            _local_tensor=part._local_tensor,
            placements=tuple(_placement(key, it) for it in part._spec.state["placements"]),
            device_mesh=SimpleNamespace(shape=mesh_shape, get_coordinate=lambda c=coordinate: c),
        )
        try:
            shards += _dtensor_shards(key, dtensor)
        except InvalidArgumentError:
            raise ValueError(
                f"the ranks' shards of {key!r} are not those that a mesh of shape "
                f"{list(mesh_shape)} gives; is a rank's file missing?"
            ) from None
    return shards


def _placement(key: str, saved: stand_ins.Inert) -> Placement:
    if isinstance(saved, stand_ins.SavedReplicate):
        return Replicate()
    if isinstance(saved, stand_ins.SavedShard):
        return Shard(saved.state["dim"])
    if isinstance(saved, stand_ins.SavedStridedShard):
        return _StridedShard(saved.state["dim"], split_factor=saved.state["split_factor"])
    raise ValueError(f"{key!r} is neither sharded nor replicated, so no rank has its value")
