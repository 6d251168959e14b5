"""Describes one rank's leaves to the C++ client, for a save."""

from collections.abc import Mapping
from typing import Any

import torch

from shardkeep import _core
from shardkeep._errors import InvalidArgumentError, invalid
from shardkeep._per_rank import PerRank
from shardkeep._state import values
from shardkeep._state.flatten import Leaves, is_stateful, is_valid_key
from shardkeep._torch.layouts import is_dense, layout_of
from shardkeep._torch.memory import (
    Copier,
    SideStreams,
    address_of,
    dtype_number,
    is_wrapper,
    ordinary_address,
)
from shardkeep._torch.shards import Layout
from shardkeep._torch.ties import Ties


class Outgoing:
    """The entries of one save. Keeps alive the tensors that `state` points into."""

    def __init__(self) -> None:
        self.state = _core.SaveState()
        self.streams = SideStreams()
        self._borrowed: list[object] = []
        self._copiers: list[Copier] = []
        self._ties = Ties[int]()  # Tagged with their indexes. `state` ties the ordinary ones.

    def add_leaves(self, leaves: Leaves) -> None:
        self.state.reserve(len(leaves.nodes))
        self._borrowed.append(leaves.nodes)
        add_whole = self.state.add_whole
        for key, nesting, node in leaves:
            if address := ordinary_address(node):
                add_whole(key, nesting, dtype_number(node.dtype), node.shape, address)
            else:
                self.add_leaf(key, nesting, node)

    def add_leaf(self, key: str, nesting: bytes, node: Any) -> None:
        if is_dense(node):
            if layout := layout_of(key, node):
                self.add_tensor(key, nesting, layout)
        elif isinstance(node, PerRank):
            self._add_per_rank(key, nesting, node.value)
        else:
            self.state.add_value(key, nesting, values.encode(key, node), False)

    def add_files(self, files: Mapping[str, bytes]) -> None:
        if not isinstance(files, Mapping):
            raise InvalidArgumentError("files must map names to bytes")
        for name, data in files.items():
            if not isinstance(name, str) or not is_valid_key(name) or not isinstance(data, bytes):
                raise InvalidArgumentError(f"files must map names to bytes, and {name!r} does not")
            self.state.add_file(name, data)

    def add_tensor(self, key: str, nesting: bytes, layout: Layout, per_rank: bool = False) -> None:
        dtype, shape, shards = layout
        if shards and not per_rank:
            origin = self._ties.find_or_add(layout, len(self.state))
            if origin is not None:
                return self.state.add_tied(key, nesting, origin)
        self.state.add_tensor(key, nesting, dtype_number(dtype), shape, per_rank)
        for offsets, local in shards:
            if is_wrapper(local):
                local = torch.empty(local.shape, dtype=dtype, device=local.device).copy_(
                    local.detach()
                )
            if address := address_of(key, local):
                self._borrowed.append(local)
                strides = () if local.is_contiguous() else local.stride()
                self.state.add_shard(offsets, local.shape, address, strides)
            else:
                self._copiers.append(Copier(key, local, dtype, self.streams))
                self.state.add_fetched_shard(offsets, local.shape, self._copiers[-1].fetch)

    def _add_per_rank(self, key: str, nesting: bytes, value: Any) -> None:
        if is_stateful(value):
            raise invalid(key, "wraps a Stateful object that DCP would not restore at this depth")
        if not is_dense(value):
            self.state.add_value(key, nesting, values.encode(key, value), True)
            return
        layout = layout_of(key, value)
        if layout is None or any(local is not value for _, local in layout.shards):
            raise invalid(key, "is both sharded and PerRank; wrap its local tensor instead")
        self.add_tensor(key, nesting, layout, per_rank=True)

    def stage(self, buffer: torch.Tensor) -> None:
        """Copies every tensor into a buffer of `state.staging_bytes()`, and lets go of it."""
        offsets = self.state.stage(buffer.data_ptr(), torch.get_num_threads())
        for copier, offset in zip(self._copiers, offsets, strict=True):
            copier.stage(buffer[offset:])
        self.streams.synchronize()
        self._borrowed, self._copiers, self._ties = [buffer], [], Ties()
