"""Keeps a load from starting the data loaders whose state it asks for.

torchdata's `Loader` makes its iterator in `state_dict()`. Its next `iter()` returns that one, at
the first item, whatever `load_state_dict` was given in between.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from shardkeep._torch.holders import held_by


def loaders_in(node: Any) -> list[Any]:
    nodes = sys.modules.get("torchdata.nodes")
    return [it for it in held_by(node) if isinstance(it, nodes.Loader)] if nodes else []


@contextlib.contextmanager
def left_unstarted(node: Any) -> Iterator[None]:
    """Gives the loaders that `node` is or holds the attributes that they had before the block."""
    before = [(vars(it), dict(vars(it))) for it in loaders_in(node)]
    try:
        yield
    finally:
        for attributes, old in before:
            attributes.update(old)
