"""A rank's place in a process group. Uses no collective."""

import hashlib
import os
import secrets
import weakref

import torch.distributed as dist

from shardkeep._errors import InvalidArgumentError
from shardkeep._state.frameworks import Ranks


def ranks_of(group: dist.ProcessGroup | None) -> Ranks | None:
    if not dist.is_initialized():
        return None
    rank = dist.get_rank(group)
    if rank < 0:
        raise InvalidArgumentError(f"rank {dist.get_rank()} is not in the given group")
    return Ranks(rank, dist.get_world_size(group), _group_id(group), _attempt_id)


def _attempt_id() -> str:
    """The first id that any rank proposes in the default group's key-value store."""
    world = dist.group.WORLD
    if world not in _attempt_ids:
        store = dist.distributed_c10d._get_default_store()
        key = f"shardkeep/job/{_restart_count()}"
        _attempt_ids[world] = store.compare_set(key, "", secrets.token_hex(16)).decode()
    return _attempt_ids[world]


def _restart_count() -> str:
    """Tells restarts apart, since torchrun's store can outlive them.

    Each of torchrun's agents keeps its own count, so only ranks under one agent are sure to agree.
    Elsewhere the server tells attempts apart by incarnation.
    """
    one_agent = os.environ.get("GROUP_WORLD_SIZE") == "1"
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "") if one_agent else ""


def _group_id(group: dist.ProcessGroup | None) -> str:
    if group is None or group is dist.group.WORLD:
        return ""
    # Disjoint groups can share a name, and two groups can have the same ranks.
    identity = repr((group.group_name, dist.get_process_group_ranks(group)))
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


_attempt_ids: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_attempt_ids.clear)
