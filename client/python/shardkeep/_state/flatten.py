"""Flattens a nested state into leaves with dotted keys. `nesting.unflatten` is the inverse.

The keys are DCP's. So are the leaves, except that an empty dict is kept as one, and that a tuple
with tensors in it is taken apart as a list would be.
"""

import inspect
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

from shardkeep._errors import InvalidArgumentError
from shardkeep._state import frameworks
from shardkeep._state.configs import is_config
from shardkeep._state.keys import is_valid_key
from shardkeep._state.nesting import Place, kind_of, unused_key

# A key, its nesting and its value.
Leaf = tuple[str, bytes, Any]

SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})
_BUILT_IN = SCALAR_TYPES | {dict, list, tuple, set}


class Leaves:
    """The leaves of a state, in order.

    They are kept in columns: tens of thousands of tuples would set off the garbage collector, whose
    pause can be longer than the rest of an async save's.
    """

    def __init__(self) -> None:
        self.nestings: dict[str, bytes] = {}
        self.nodes: list[Any] = []

    @staticmethod
    def of(rows: Iterable[Leaf]) -> "Leaves":
        leaves = Leaves()
        for key, nesting, node in rows:
            leaves.nestings[key] = nesting
            leaves.nodes.append(node)
        return leaves

    def __iter__(self) -> Iterator[Leaf]:
        return zip(self.nestings, self.nestings.values(), self.nodes, strict=True)


def is_stateful(node: object) -> bool:
    """Whether `node` follows DCP's Stateful protocol."""
    return has_method(node, "state_dict") and has_method(node, "load_state_dict")


def has_method(node: object, name: str) -> bool:
    """Never asks a dict or a list for an attribute: a configuration would resolve or make it."""
    if isinstance(node, type) or type(node) in _BUILT_IN:
        return False
    if hasattr(type(node), name):
        return True
    if isinstance(node, Mapping | Sequence):
        return callable(inspect.getattr_static(node, name, None))
    try:  # A proxy may pass on the methods of what it wraps.
        return callable(getattr(node, name, None))
    except Exception:
        return False


def is_mapping(node: object) -> TypeGuard[Mapping[Any, Any]]:
    return isinstance(node, dict) or (isinstance(node, Mapping) and not is_config(node))


def is_plain_data(node: object, *, loose_arrays: bool = False) -> bool:
    """Whether there is no tensor or Stateful object anywhere in `node`.

    With `loose_arrays`, it may hold arrays that a load treats as values.
    """
    if is_mapping(node):
        node = list(node.values())
    if isinstance(node, list | tuple):
        return SCALAR_TYPES.issuperset(map(type, node)) or all(
            is_plain_data(item, loose_arrays=loose_arrays) for item in node
        )
    if framework := frameworks.of_array(node):
        return loose_arrays and framework.is_loose(node)
    return not is_stateful(node)


def is_container(node: object) -> bool:
    """Whether `node` is taken apart, as opposed to being stored as one entry."""
    if is_mapping(node):
        return bool(node)
    if not isinstance(node, list | tuple):
        return False
    # Taking a subclass apart loses its class, which is worth it only for a framework's tensors.
    is_subclass = type(node) not in (list, tuple)
    return _lists_a_dict(node) or not is_plain_data(node, loose_arrays=is_subclass)


def _lists_a_dict(node: object) -> bool:
    return (
        isinstance(node, list)
        and not SCALAR_TYPES.issuperset(map(type, node))
        and any(is_mapping(item) or _lists_a_dict(item) for item in node)
    )


def children(container: Any) -> Iterable[tuple[Hashable, Any]]:
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def flatten(
    state: Mapping[Any, Any],
    *,
    expand: Callable[[Any], Any] = lambda node: node,
    reserved: Collection[str] = (),
) -> Leaves:
    """Lists the leaves of `state` in order, under unique keys.

    Args:
        expand: Gives what to store in place of an object, such as its `state_dict()`.
        reserved: Keys to stay clear of: the names of attached files.
    """
    leaves = Leaves()
    leaves.nestings = dict.fromkeys(reserved, b"")
    try:
        leaf_types = SCALAR_TYPES.union(frameworks.of_plain_arrays())
        _collect(state, Place(), expand, leaf_types, leaves)
    except RecursionError:
        raise InvalidArgumentError("the state contains itself, or is nested too deeply") from None
    for key in reserved:
        del leaves.nestings[key]
    return leaves


def _collect(
    container: Any,
    place: Place,
    expand: Callable[[Any], Any],
    leaf_types: frozenset[type],
    leaves: Leaves,
) -> None:
    prefix, shared_nesting = place
    nestings, nodes = leaves.nestings, leaves.nodes
    for name, node in children(container):
        if type(node) not in leaf_types:
            node = expand(node)
            if is_container(node):
                _collect(node, place.enter(name, kind_of(node)), expand, leaf_types, leaves)
                continue
            if is_mapping(node) and type(node) not in (OrderedDict, Counter):
                node = {}  # An empty defaultdict must not need pickle when a full one does not.
        if type(name) is str:
            key, nesting = prefix + name, shared_nesting
        else:
            key, nesting = prefix + str(name), place.spell_out(name)
        if key in nestings or not is_valid_key(key):
            key, nesting = unused_key(key, nestings), place.spell_out(name)
        nestings[key] = nesting
        nodes.append(node)
