"""Gives the leaves of a pytree their keys, and nests them as `Store` takes a state."""

import functools
import inspect
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import tree_util

from shardkeep._errors import InvalidArgumentError, invalid
from shardkeep._per_rank import PerRank
from shardkeep._state.flatten import SCALAR_TYPES, is_container, is_plain_data, is_stateful
from shardkeep._state.nesting import Path, dotted

# The key of the value that says what the stored dtypes do not. It holds pairs of an array's key and
# either WEAK or the name of a random key's dtype.
TYPES_KEY = "__jax_types__"
WEAK = "weak"

_NAME_FIELDS = {
    tree_util.DictKey: "key",
    tree_util.GetAttrKey: "name",
    tree_util.SequenceKey: "idx",
    tree_util.FlattenedIndexKey: "key",
}


class Leaf(NamedTuple):
    """One leaf of a pytree. If `per_rank`, `node` is what the `PerRank` wraps."""

    key: str
    path: Path
    steps: tuple[Any, ...]  # The path as JAX gives it.
    node: Any
    per_rank: bool


def flatten(tree: Any) -> tuple[list[Leaf], Any]:
    """The leaves, and the structure that puts them together again."""
    if tree is None:
        raise InvalidArgumentError(
            "give a pytree, not None; Store.read returns a checkpoint whose tree is not known"
        )
    found, structure = tree_util.tree_flatten_with_path(
        tree, is_leaf=lambda node: node is not tree and _is_one_value(node)
    )
    leaves: dict[str, Leaf] = {}
    for steps, node in found:
        if not steps:
            raise InvalidArgumentError(
                f"a checkpoint's entries need names, so put this {type(node).__name__} in a dict"
            )
        path = tuple(map(_name_of, steps))
        key = dotted(path)
        if key in leaves or key == TYPES_KEY:
            raise invalid(key, "is the key of two entries; rename one of them")
        per_rank = isinstance(node, PerRank)
        leaves[key] = Leaf(key, path, steps, node.value if per_rank else node, per_rank)
        _check(leaves[key])
    return list(leaves.values()), structure


def is_array(node: object) -> bool:
    return isinstance(node, jax.Array | jax.ShapeDtypeStruct)


def is_function(node: Any) -> bool:
    """Whether a leaf is code, such as a layer's activation, which is not saved."""
    if isinstance(node, functools.partial):
        return is_function(node.func) and _is_plain([node.args, node.keywords])
    if not callable(node):
        return False
    return isinstance(node, np.ufunc | jnp.ufunc) or inspect.isroutine(inspect.unwrap(node))


def _is_one_value(node: object) -> bool:
    """Values that JAX would drop or take apart, and whose length a load could not know."""
    if type(node) is dict:
        return not node
    return node is None or (type(node) in (list, tuple) and _is_plain(node))


def _is_plain(node: Any) -> bool:
    if type(node) in (dict, list, tuple):
        return all(map(_is_plain, node.values() if type(node) is dict else node))
    if type(node) in SCALAR_TYPES:
        return True
    if is_array(node) or isinstance(node, jax.Ref) or not tree_util.all_leaves([node]):
        return False
    return is_plain_data(node) and not is_function(node)


def _name_of(step: Any) -> Hashable:
    field = _NAME_FIELDS.get(type(step))
    name: Hashable = getattr(step, field) if field else str(step)
    return name


def _check(leaf: Leaf) -> None:
    node = leaf.node
    if isinstance(node, jax.core.Tracer):
        raise invalid(leaf.key, "is being traced; save and load outside jit")
    if isinstance(node, jax.Ref):
        raise invalid(leaf.key, "is a mutable reference; give its contents, ref[...]")
    if is_array(node):
        return
    if is_stateful(node):
        raise invalid(leaf.key, "is a Stateful object, and not a pytree; give its state_dict()")
    if leaf.per_rank and any(map(is_array, jax.tree.leaves(node))):
        raise invalid(leaf.key, "is a PerRank around a tree of arrays; wrap each array instead")


class _Sequence(dict[Hashable, Any]):
    """The items of a list or tuple. Those that have no leaves are absent."""


class _Record(dict[Hashable, Any]):
    """The items of any other node."""


def nest(items: Iterable[tuple[Leaf, Any]], tree: Any) -> dict[Hashable, Any]:
    """Dicts, lists and tuples that have each item at the path of its leaf in `tree`."""
    root = _Record()
    for leaf, item in items:
        parent: dict[Hashable, Any] = root
        for name, step in zip(leaf.path, leaf.steps[1:], strict=False):
            if name not in parent:
                parent[name] = _Sequence() if type(step) is tree_util.SequenceKey else _Record()
            parent = parent[name]
        parent[leaf.path[-1]] = item
    state: dict[Hashable, Any] = _built(root, tree)
    return state


def _built(node: _Sequence | _Record, original: Any) -> Any:
    items = dict(node)
    if inner := [name for name, item in node.items() if type(item) in (_Sequence, _Record)]:
        found, _ = tree_util.tree_flatten_with_path(original, lambda it: it is not original)
        originals = {_name_of(step): child for (step,), child in found}
        items |= {name: _built(node[name], originals[name]) for name in inner}
    if type(node) is _Sequence and list(items) == list(range(len(items))):
        for kind in (tuple, list) if isinstance(original, tuple) else (list,):
            if is_container(sequence := kind(items.values())):  # Or its items lose their keys.
                return sequence
    return items
