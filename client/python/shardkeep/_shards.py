"""Stored pickles name this module."""

from shardkeep._state.shards import FlatShard, Layout, LocalShardsContainer, Shard
from shardkeep._state.shards import wrap as _wrap

__all__ = ["FlatShard", "Layout", "LocalShardsContainer", "Shard", "_wrap"]
