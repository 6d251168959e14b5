"""Finds the objects that a Stateful object keeps, and whose states it may pass on in its own."""

from collections.abc import Iterator
from typing import Any

import torch

# How far into an object's attributes to look, and through how long a list.
_SEARCH_DEPTH = 4
_SEARCH_WIDTH = 256


def held_by(node: Any, depth: int = _SEARCH_DEPTH) -> Iterator[Any]:
    """An object and those that it holds. It runs none of their code."""
    yield node
    if not depth or isinstance(node, torch.Tensor | torch.nn.Module | type):
        return
    if type(node) is dict:
        node = list(node.values())
    elif type(node) not in (list, tuple):
        is_worth_it = hasattr(type(node), "state_dict") or hasattr(type(node), "step")
        is_first = depth == _SEARCH_DEPTH
        node = list(getattr(node, "__dict__", {}).values()) if is_worth_it or is_first else ()
    for item in node if len(node) <= _SEARCH_WIDTH else ():
        yield from held_by(item, depth - 1)
