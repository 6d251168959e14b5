"""Stored pickles name this module."""

from shardkeep._state.values import PlannerBytes

__all__ = ["PlannerBytes"]
