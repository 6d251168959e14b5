"""Describes one rank's leaves to the C++ client, for a save."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from shardkeep import _core
from shardkeep._errors import InvalidArgumentError, invalid
from shardkeep._per_rank import PerRank
from shardkeep._state import frameworks, values
from shardkeep._state.flatten import Leaves, is_stateful
from shardkeep._state.frameworks import Sources, StagingBuffer
from shardkeep._state.keys import is_valid_key

_Sources = TypeVar("_Sources", bound=Sources)


class Outgoing:
    """The entries of one save. Keeps alive the arrays that `state` points into."""

    def __init__(self, client: _core.Client, timeout: float) -> None:
        self.state = _core.SaveState()
        self._borrowed: list[object] = []
        self._sources: dict[type[Sources], Sources] = {}
        self._server_has: Callable[[str], bool] = functools.cache(
            lambda feature: client.supports(feature, timeout)
        )

    def sources(self, cls: type[_Sources]) -> _Sources:
        """One framework's part of this save."""
        if cls not in self._sources:
            self._sources[cls] = cls(self.state, self._server_has)
        return self._sources[cls]  # type: ignore[return-value]

    def add_leaves(self, leaves: Leaves) -> None:
        self.state.reserve(len(leaves.nodes))
        self._borrowed.append(leaves.nodes)
        short_cuts = {
            cls: self.sources(framework.sources).add_if_ordinary
            for cls, framework in frameworks.of_plain_arrays().items()
        }
        for key, nesting, node in leaves:
            short_cut = short_cuts.get(type(node))
            if not (short_cut and short_cut(key, nesting, node)):
                self.add_leaf(key, nesting, node)

    def add_leaf(self, key: str, nesting: bytes, node: Any) -> None:
        if per_rank := isinstance(node, PerRank):
            node = node.value
            if is_stateful(node):
                raise invalid(
                    key, "wraps a Stateful object that DCP would not restore at this depth"
                )
        framework = frameworks.of_array(node)
        if framework and framework.is_dense(node):
            self.sources(framework.sources).add(key, nesting, node, per_rank)
        else:
            self.state.add_value(key, nesting, values.encode(key, node), per_rank)

    def add_files(self, files: Mapping[str, bytes]) -> None:
        if not isinstance(files, Mapping):
            raise InvalidArgumentError("files must map names to bytes")
        for name, data in files.items():
            if not isinstance(name, str) or not is_valid_key(name) or not isinstance(data, bytes):
                raise InvalidArgumentError(f"files must map names to bytes, and {name!r} does not")
            self.state.add_file(name, data)

    def follow_caller(self) -> None:
        """Call this in the caller's thread, once the last leaf has been added."""
        for sources in self._sources.values():
            sources.follow_caller()

    def pinned(self, buffer: StagingBuffer) -> StagingBuffer:
        for sources in self._sources.values():
            buffer = sources.pinned(buffer)
        return buffer

    def stage(self, buffer: StagingBuffer) -> None:
        """Copies every array into a buffer of `state.staging_bytes()`, and lets go of it."""
        threads = max((it.copy_threads() for it in self._sources.values()), default=1)
        offsets = self.state.stage(buffer.address, threads)
        for sources in self._sources.values():
            sources.stage(buffer, offsets)
        self._borrowed, self._sources = [buffer], {}
