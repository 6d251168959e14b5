"""Flattens a nested state into leaves with dotted keys. `nesting.unflatten` is the inverse.

The keys are DCP's. So are the leaves, except that an empty dict is kept as one, and that a tuple
with tensors in it is taken apart as a list would be.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

from shardkeep._errors import InvalidArgumentError
from shardkeep._state import frameworks
from shardkeep._state.keys import is_valid_key
from shardkeep._state.nesting import Place, kind_of, unused_key

# A key, its nesting and its value.
Leaf = tuple[str, bytes, Any]

SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})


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
    return (
        hasattr(node, "state_dict")
        and hasattr(node, "load_state_dict")
        and not isinstance(node, type)
    )


def is_plain_data(node: object) -> bool:
    """Whether there is no tensor or Stateful object anywhere in `node`."""
    if isinstance(node, Mapping):
        node = list(node.values())
    if isinstance(node, list | tuple):
        return SCALAR_TYPES.issuperset(map(type, node)) or all(map(is_plain_data, node))
    return not frameworks.of_array(node) and not is_stateful(node)


def is_container(node: object) -> bool:
    """Whether `node` is taken apart, as opposed to being stored as one entry."""
    if isinstance(node, Mapping):
        return bool(node)
    return isinstance(node, list | tuple) and (_lists_a_dict(node) or not is_plain_data(node))


def _lists_a_dict(node: object) -> bool:
    return (
        isinstance(node, list)
        and not SCALAR_TYPES.issuperset(map(type, node))
        and any(isinstance(item, Mapping) or _lists_a_dict(item) for item in node)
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
            if isinstance(node, Mapping) and type(node) not in (OrderedDict, Counter):
                node = {}  # An empty defaultdict must not need pickle when a full one does not.
        if type(name) is str:
            key, nesting = prefix + name, shared_nesting
        else:
            key, nesting = prefix + str(name), place.spell_out(name)
        if key in nestings or not is_valid_key(key):
            key, nesting = unused_key(key, nestings), place.spell_out(name)
        nestings[key] = nesting
        nodes.append(node)
