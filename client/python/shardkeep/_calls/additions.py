"""Decides which saved items a container gets that the caller's own does not have."""

import math
from collections.abc import Hashable
from typing import Any

from shardkeep._calls.claims import Claims
from shardkeep._calls.receiver import Leeway
from shardkeep._core import StoredEntry
from shardkeep._errors import UnsafeValueError, warn
from shardkeep._state import frameworks
from shardkeep._state.edits import leaves_in
from shardkeep._state.flatten import children, is_mapping, is_plain_data
from shardkeep._state.listing import Stored, entries_in
from shardkeep._state.metadata import is_metadata
from shardkeep._state.nesting import SEQUENCE_KINDS, Path

# Near shards, anything larger was probably sharded too, and nothing says where its shards go.
_MOST_ELEMENTS_NEAR_SHARDS = 1 << 16


def gained(
    node: Any, path: Path, leeway: Leeway, claims: Claims
) -> tuple[dict[Hashable, Stored], bool]:
    """The items to add, and whether they are extras, which their object may not want."""
    is_dict = is_mapping(node)
    has_tensors = is_dict and not is_plain_data(node, loose_arrays=True)
    if has_tensors and leeway is Leeway.NONE:  # The caller has named all that this rank wants.
        return {}, False
    stored = claims.listing.own_branch(path)
    if stored is None or is_dict == (stored.kind in SEQUENCE_KINDS):
        return {}, False
    present = {str(name) for name, _ in children(node)}
    only_values = is_dict and leeway is Leeway.NONE
    items = {
        name: item
        for name, item in stored.items()
        if str(name) not in present
        and not is_metadata(name)
        and not any(
            it.key in claims.used or (only_values and not was_loose(it)) for it in entries_in(item)
        )
    }
    if not items or not has_tensors:
        return items, False
    if any(map(_is_sharded, node.values())):  # The others belong to other pipeline stages.
        return {}, False
    is_near_shards = holds_shards(node)
    # On another world size, there is no telling which rank's own items a rank should get.
    ranks_differ = not claims.same_world and len({it.holder for it in entries_in(stored)}) > 1
    wanted = {
        name: item
        for name, item in items.items()
        if not (is_near_shards and _count_elements(item) > _MOST_ELEMENTS_NEAR_SHARDS)
        and not any(it.holder is not None and ranks_differ for it in entries_in(item))
        and _can_be_loaded(item, claims)
    }
    return wanted, leeway is Leeway.TRIAL


def was_loose(entry: StoredEntry) -> bool:
    """Whether an entry is a value, or an array that was saved on the same terms."""
    return not entry.is_tensor or entry.may_differ or (entry.from_numpy and entry.per_rank)


def holds_shards(node: Any) -> bool:
    return any(_is_sharded(leaf) for _, leaf in leaves_in(node))


def _is_sharded(node: Any) -> bool:
    framework = frameworks.of_array(node)
    return framework is not None and framework.is_sharded(node)


def _count_elements(stored: Stored) -> int:
    return sum(math.prod(entry.shape) for entry in entries_in(stored) if entry.is_tensor)


def _can_be_loaded(stored: Stored, claims: Claims) -> bool:
    """What nobody asked for must not fail the load."""
    entries = [it for it in entries_in(stored) if it.key in claims.selection]
    if not claims.same_world and any(it.per_rank for it in entries):
        return False
    try:
        claims.incoming.read_values([it for it in entries if not it.is_tensor])
    except UnsafeValueError as error:
        warn(f"{error.keys[0]!r} was not loaded, because it needs allow_pickle=True")
        return False
    return True
