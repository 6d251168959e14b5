"""Stored pickles name this module."""

from shardkeep._torch.shards import FlatShard, Layout, LocalShardsContainer, Shard, _wrap

__all__ = ["FlatShard", "Layout", "LocalShardsContainer", "Shard", "_wrap"]
