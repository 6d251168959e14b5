"""Records where an entry sits in a nested state, and rebuilds the state from that.

An entry's key is its path joined with dots, as in DCP. That alone loses the types of names and
containers, and cannot tell a dot in a name from a step down. The entry's *nesting* holds the rest:
a JSON array that alternates names with the kinds of the containers that they lead to.

    state                        key             nesting
    {"step": 1}                  step            (empty)
    {"model": {"fc.bias": t}}    model.fc.bias   ["model","dict"]
    {"rng": (t, u)}              rng.0           ["rng","tuple",0]

The last name is left out when it is the rest of the key. So the tensors of a module share one
nesting, and a client that knows nothing of nesting writes a valid flat state.
"""

import functools
import numbers
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from shardkeep._errors import DataLossError, warn
from shardkeep._state.keys import as_utf8
from shardkeep._state.metadata import with_metadata_as_attribute
from shardkeep._state.values import NotPlainError, dump_json, load_json, to_json

Path = tuple[Hashable, ...]

# Appears in every key that is not simply its entry's dotted path.
RENAME_MARK = "#"

SEQUENCE_KINDS = ("list", "tuple")

_MAX_LIST_LENGTH = 1 << 22  # The most entries that a checkpoint can have.
_KINDS = ("dict", "ordered_dict", "counter", *SEQUENCE_KINDS)


def dotted(path: Iterable[Hashable]) -> str:
    return ".".join(map(str, path))


def kind_of(container: object) -> str:
    if isinstance(container, Counter):
        return "counter"
    if isinstance(container, Mapping):
        return "ordered_dict" if isinstance(container, OrderedDict) else "dict"
    return "list" if isinstance(container, list) else "tuple"


class Place(NamedTuple):
    """The position of a container in a state. The default is the state itself."""

    # What the keys of its leaves start with.
    prefix: str = ""
    # The nesting of a leaf whose key is the prefix followed by its name, a string.
    nesting: bytes = b""

    def enter(self, name: Hashable, kind: str) -> "Place":
        """The place of the container called `name` in this one."""
        nesting = b'%b,"%b"]' % (self.spell_out(name)[:-1], kind.encode())
        return Place(f"{self.prefix}{name!s}.", nesting)

    def spell_out(self, name: Hashable) -> bytes:
        """The nesting of the leaf called `name`, whatever its key."""
        try:
            encoded = dump_json(to_json(name, as_name=True))
        except NotPlainError:
            encoded = dump_json(to_json(_plain_name(name, self.prefix)))
        return b"%b,%b]" % (self.nesting[:-1], encoded) if self.nesting else b"[%b]" % encoded


def _plain_name(name: Any, prefix: str) -> Hashable:
    """What to store for a name that is not plain data, such as a NumPy integer or an enum."""
    plain: Hashable = str(name)
    if isinstance(name, numbers.Real):
        number = int(name) if isinstance(name, numbers.Integral) else float(name)
        plain = number if str(number) == plain else plain
    if plain != name:
        warn(
            f"the last name in {prefix + str(name)!r} is a {type(name).__name__}, and is stored as "
            "text; only a state that has that key gets it back as it was"
        )
    return plain


def nesting_of(key: str, path: Sequence[Hashable]) -> bytes:
    """The nesting for a path in DCP's form, where an integer means an index into a list."""
    place = _place_of(tuple(path[:-1]), type(path[-1]) is int)
    name = path[-1]
    return (
        place.nesting if type(name) is str and key == place.prefix + name else place.spell_out(name)
    )


@functools.lru_cache(maxsize=64)
def _place_of(path: Path, is_list: bool) -> Place:
    if not path:
        return Place()
    return _place_of(path[:-1], type(path[-1]) is int).enter(
        path[-1], "list" if is_list else "dict"
    )


class _Parsed(NamedTuple):
    containers: tuple[tuple[Hashable, str], ...]  # Names and kinds, from the top down.
    prefix: str
    last_name: Path  # Empty if the key gives it.


def _parse(key: str, nesting: bytes) -> _Parsed:
    try:
        items = load_json(nesting) if nesting else []
        containers = tuple(zip(items[::2], items[1::2], strict=False))
        hash(tuple(items))
        if type(items) is not list or any(kind not in _KINDS for _, kind in containers):
            raise ValueError("unknown kind of container")
    except (ValueError, TypeError) as error:
        raise DataLossError(f"cannot decode the nesting of {key!r}: {error}", keys=[key]) from error
    prefix = "".join(f"{name!s}." for name, _ in containers)
    return _Parsed(containers, prefix, tuple(items[2 * len(containers) :]))


def path_of(key: str, nesting: bytes) -> Path:
    """The names that lead from the top of the state to an entry."""
    containers, prefix, last_name = _parse(key, nesting)
    return (*(name for name, _ in containers), *(last_name or [key.removeprefix(prefix)]))


def outermost_sequence(key: str, nesting: bytes) -> str:
    """The key of the outermost list or tuple that an entry is in, or else its own key."""
    containers = _parse(key, nesting).containers
    depths = (i for i, (_, kind) in enumerate(containers, 1) if kind in SEQUENCE_KINDS)
    return dotted(name for name, _ in containers[:depth]) if (depth := next(depths, 0)) else key


def place_below(key: str, nesting: bytes) -> Place:
    """The place of a dict that is stored instead of a leaf."""
    _, prefix, last_name = _parse(key, nesting)
    spelt = nesting if last_name else Place(prefix, nesting).spell_out(key.removeprefix(prefix))
    return Place(f"{key}.", b'%b,"dict"]' % spelt[:-1])


def dcp_paths(entries: Iterable[tuple[str, bytes]]) -> dict[str, Path]:
    """The path in DCP's form for each key and nesting: the inverse of `nesting_of`."""
    paths: dict[str, Path] = {}
    parents: dict[bytes, tuple[Path, str, bool]] = {}
    for key, nesting in entries:
        if nesting not in parents:
            containers, prefix, last_name = _parse(key, nesting)
            names = [*(name for name, _ in containers), *last_name]
            kinds = ["dict", *(kind for _, kind in containers)]
            path = tuple(
                n if k in SEQUENCE_KINDS else str(n) for n, k in zip(names, kinds, strict=False)
            )
            parents[nesting] = path, prefix, bool(last_name)
        path, prefix, is_whole = parents[nesting]
        if not is_whole:
            path = (*path, key.removeprefix(prefix))
        # DCP would refuse paths that collide, so a renamed entry keeps its key.
        paths[key] = (key,) if RENAME_MARK in key and dotted(path) != key else path
    return paths


class Branch(dict[Hashable, Any]):
    """A container that is being rebuilt: its children by name, and its kind."""

    def __init__(self, kind: str = "dict") -> None:
        self.kind = kind

    @functools.cached_property
    def length(self) -> int:
        """Of a sequence that is complete. It may have gaps."""
        return 1 + max((i for i in self if type(i) is int), default=-1)

    def build(self, children: dict[Hashable, Any]) -> Any:
        """A container of this kind. Gaps in a sequence become None."""
        if self.kind == "ordered_dict":
            return with_metadata_as_attribute(OrderedDict(children))
        if self.kind == "counter":
            return Counter(children)
        indexes = [i for i in children if type(i) is int and 0 <= i < _MAX_LIST_LENGTH]
        if self.kind == "dict" or len(indexes) < len(children):
            return with_metadata_as_attribute(children)
        items = [children.get(i) for i in range(max(indexes, default=-1) + 1)]
        return items if self.kind == "list" else tuple(items)


def arrange(leaves: Iterable[tuple[str, bytes, Any]]) -> tuple[Branch, list[tuple[str, Any]]]:
    """Arranges (key, nesting, value) triples in a tree.

    Ranks can disagree on whether a path leads to a leaf or to a container. The container takes the
    place, and such leaves are returned apart, with their keys.
    """
    root = Branch()
    displaced: list[tuple[str, Any]] = []
    parents: dict[bytes, tuple[Branch, _Parsed]] = {}
    for key, nesting, value in leaves:
        if nesting not in parents:
            parsed, parent = _parse(key, nesting), root
            for depth, (name, kind) in enumerate(parsed.containers, 1):
                if type(parent.get(name)) is not Branch:
                    if name in parent:
                        path = dotted(name for name, _ in parsed.containers[:depth])
                        displaced.append((path, parent[name]))
                    parent[name] = Branch(kind)
                parent = parent[name]
            parents[nesting] = parent, parsed
        parent, (_, prefix, last_name) = parents[nesting]
        name = last_name[0] if last_name else key.removeprefix(prefix)
        if name in parent:
            displaced.append((key, value))
        else:
            parent[name] = value
    return root, displaced


def unflatten(leaves: Iterable[tuple[str, bytes, Any]]) -> dict[Any, Any]:
    """Rebuilds a state from (key, nesting, value) triples."""

    def build(branch: Branch) -> Any:
        return branch.build({k: build(v) if type(v) is Branch else v for k, v in branch.items()})

    root, displaced = arrange(leaves)
    state: dict[Any, Any] = build(root)
    for key, value in displaced:
        # An empty container only says that one rank had nothing to put in it.
        if not isinstance(value, dict | list | tuple) or value:
            state[unused_key(key, state)] = value
    return state


def unused_key(key: str, taken: Mapping[str, object]) -> str:
    """A variant of `key` that is valid UTF-8, not empty and not taken."""
    stem, number = as_utf8(key) + RENAME_MARK, 2
    while f"{stem}{number}" in taken:
        number += 1
    return f"{stem}{number}"
