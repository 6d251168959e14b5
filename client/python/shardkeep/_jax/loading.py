"""Builds a new pytree from a checkpoint. The tree that it is like is only looked at."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardkeep._calls.additions import was_loose
from shardkeep._calls.claims import Claims, Finish
from shardkeep._core import StoredEntry
from shardkeep._errors import first_few, warn
from shardkeep._jax import trees
from shardkeep._jax.arrays import is_key, scalar_like
from shardkeep._jax.blanks import Blank
from shardkeep._jax.trees import Leaf
from shardkeep._numpy.casts import can_convert, convert
from shardkeep._numpy.memory import address_of, dtype_number, numpy_dtype
from shardkeep._numpy.targets import ArrayTargets
from shardkeep._per_rank import PerRank
from shardkeep._state.listing import Stored, entries_in
from shardkeep._state.nesting import RENAME_MARK, Branch, Path, dotted, path_of
from shardkeep._state.shards import LocalShardsContainer, wrap

_ABSENT = object()


def load(like: Any, claims: Claims, cast: bool) -> Any:
    leaves, structure = trees.flatten(like)
    requests = _Requests(claims, cast)
    finishes = [requests.ask(leaf) for leaf in leaves]
    claims.incoming.transfer()
    _warn_of_fallbacks(claims)
    # The current mesh would draw arrays onto itself, or refuse them. The checks are for the
    # program's own computations.
    with (
        jax.set_mesh(None),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        nodes = list(map(_loaded, leaves, finishes))
    return structure.unflatten(nodes)


def _loaded(leaf: Leaf, finish: Finish) -> Any:
    node = finish() if finish else leaf.node
    return PerRank(node) if leaf.per_rank else node


def _warn_of_fallbacks(claims: Claims) -> None:
    entries = {} if claims.same_world else claims.listing.entries
    if keys := [repr(k) for k, it in entries.items() if it.replicas_differ and k in claims.used]:
        warn(
            f"the processes that saved held different values for {first_few(keys)}. Their number "
            "has changed, so every process gets the lowest rank's"
        )


class _Targets(ArrayTargets):
    def fill_blank(self, entry: StoredEntry, blank: Blank, cast: bool) -> None:
        """Like `fill`, but quicker: new memory is dense, and nothing else shares it."""
        dtype, shape, shards = layout = blank.layout()
        if not entry.is_tensor_of(dtype_number(dtype) or 0, shape):
            self.fill(entry, wrap(LocalShardsContainer, layout), cast)
            return
        for offsets, local in shards:
            self._wanted.add(entry, offsets, local.shape, address_of(local), ())


class _Requests:
    """Asks for what was saved in the place of each leaf, or notes why it does not fit."""

    def __init__(self, claims: Claims, cast: bool) -> None:
        self._claims, self._incoming, self._listing = claims, claims.incoming, claims.listing
        self._cast = cast
        self._targets = self._incoming.targets(_Targets)
        types = self._listing.entries.get(trees.TYPES_KEY)
        self._types: dict[str, str] = dict(*self._incoming.read_values([types] if types else []))
        self._values: dict[str, Any] = {}  # Those that were read before the transfer.

    def ask(self, leaf: Leaf) -> Finish:
        entry, like = self._listing.entry(leaf.key, leaf.path), leaf.node
        if trees.is_array(like):
            return self._jax_array(entry, like) if entry and entry.is_tensor else self._number(leaf)
        if trees.is_function(like):
            return None
        if entry and isinstance(like, np.ndarray | np.generic) and not self._is_value(entry):
            return self._numpy_array(entry, like)
        return self._value(leaf, entry)

    def _saved_type(self, entry: StoredEntry) -> str | None:
        key = entry.key
        return self._types.get(dotted(path_of(key, entry.nesting)) if RENAME_MARK in key else key)

    def _is_value(self, entry: StoredEntry) -> bool:
        """Whether it needs no array to say what to make of it."""
        return was_loose(entry) and self._saved_type(entry) is None

    def _jax_array(self, entry: StoredEntry, like: Any) -> Finish:
        saved_type = self._saved_type(entry)
        if is_key(like.dtype) and saved_type not in (None, str(like.dtype)):
            self._incoming.mismatch(entry.key, f"is {saved_type}, not {like.dtype}")
            return None
        if not self._claims.claim(entry):
            return None
        blank = Blank(entry.key, like)
        self._targets.fill_blank(entry, blank, self._cast and not is_key(like.dtype))
        weak = saved_type == trees.WEAK and numpy_dtype(entry.dtype) == like.dtype
        return lambda: blank.finish(weak)

    def _numpy_array(self, entry: StoredEntry, like: Any) -> Finish:
        if not self._claims.claim(entry):
            return None
        array = self._targets.fill(entry, np.empty(like.shape, like.dtype), self._cast)
        return lambda: array[()] if isinstance(like, np.generic) else array

    def _number(self, leaf: Leaf) -> Finish:
        """An array for what was saved as a value, as `eval_shape` gives for a Python number."""
        value, like = self._read_value(leaf.path), leaf.node
        if value is _ABSENT:
            self._claims.miss(leaf.key)
        elif value is None:
            self._claims.miss(leaf.key, "was saved as None")
        elif like.shape or is_key(like.dtype) or not _is_number(value):
            self._incoming.mismatch(leaf.key, f"is of type {type(value).__name__}, not an array")
        else:
            blank, number = Blank(leaf.key, like), np.asarray(value)
            is_typed = isinstance(value, np.generic)
            # A Python number takes any dtype that JAX's arithmetic would give it.
            fits = (number.dtype if is_typed else jnp.result_type(value, like.dtype)) == like.dtype
            possible = can_convert(number.dtype, like.dtype)
            if fits or (self._cast and possible):
                blank.fill(convert(leaf.key, number, like.dtype))
                return lambda: blank.finish(like.weak_type and not is_typed)
            hint = " (cast=True converts it)" if possible else ""
            self._incoming.mismatch(leaf.key, f"is {type(value).__name__}, not {like.dtype}{hint}")
        return None

    def _read_value(self, path: Path) -> Any:
        """What is at a path, if it was saved as a value or as an item of one. Else `_ABSENT`."""
        for depth in range(len(path), 0, -1):
            if entry := self._listing.entry(dotted(path[:depth]), path[:depth]):
                break
        if not entry or entry.is_tensor:
            return _ABSENT
        if entry.key not in self._values:
            is_claimed = self._claims.claim(entry)
            self._values[entry.key] = (
                self._incoming.read_values([entry])[0] if is_claimed else _ABSENT
            )
        value = self._values[entry.key]
        for name in path[depth:]:
            if isinstance(value, list | tuple) and isinstance(name, int) and 0 <= name < len(value):
                value = value[name]
            else:
                value = value.get(name, _ABSENT) if isinstance(value, dict) else _ABSENT
        return value

    def _value(self, leaf: Leaf, entry: StoredEntry | None) -> Finish:
        stored = self._listing.own_branch(leaf.path) or entry
        if stored:
            arrays = [it for it in entries_in(stored) if not self._is_value(it)]
            # A counter often starts as a Python number, and comes out of `jit` as an array.
            if not arrays or (leaf.node is not None and all(map(_is_scalar, arrays))):
                return self._take(stored)
            if leaf.node is not None:
                why = "was saved with arrays; give an array or a ShapeDtypeStruct for each"
                self._incoming.mismatch(leaf.key, why)
        elif (value := self._read_value(leaf.path)) is not _ABSENT:
            return lambda: value
        elif leaf.node is not None and self._listing.has_keys_below(leaf.key):
            self._claims.miss(leaf.key, "was saved with another nesting, so name its keys")
        elif jax.tree.leaves(leaf.node):
            self._claims.miss(leaf.key)
        return None

    def _take(self, stored: Stored) -> Finish:
        """Values and scalar arrays, in the containers that they were saved in."""
        if isinstance(stored, Branch):
            taken = {name: f for name, item in stored.items() if (f := self._take(item))}
            return (lambda: stored.build({n: f() for n, f in taken.items()})) if taken else None
        if self._is_value(stored):
            return self._claims.take(stored)
        return self._jax_array(stored, scalar_like(numpy_dtype(stored.dtype)))


def _is_scalar(entry: StoredEntry) -> bool:
    return not entry.shape and numpy_dtype(entry.dtype) is not None


def _is_number(value: object) -> bool:
    is_scalar = isinstance(value, int | float | complex | np.generic)
    return is_scalar and dtype_number(np.asarray(value).dtype) is not None
