"""Builds a new pytree from a checkpoint. The tree that it is like is only looked at."""

from typing import Any

import jax
import numpy as np

from shardkeep._calls.additions import was_loose
from shardkeep._calls.claims import Claims, Finish
from shardkeep._core import StoredEntry
from shardkeep._errors import first_few, warn
from shardkeep._jax import trees
from shardkeep._jax.arrays import is_key, scalar_like
from shardkeep._jax.blanks import Blank
from shardkeep._jax.trees import Leaf
from shardkeep._numpy.memory import address_of, dtype_number, numpy_dtype
from shardkeep._numpy.targets import ArrayTargets
from shardkeep._per_rank import PerRank
from shardkeep._state.listing import entries_in
from shardkeep._state.shards import LocalShardsContainer, wrap


def load(like: Any, claims: Claims, cast: bool) -> Any:
    leaves, structure = trees.flatten(like)
    requests = _Requests(claims, cast)
    finishes = [requests.ask(leaf) for leaf in leaves]
    claims.incoming.transfer()
    _warn_of_fallbacks(claims)
    with jax.set_mesh(None):  # The current mesh would draw arrays onto itself, or refuse them.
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

    def ask(self, leaf: Leaf) -> Finish:
        entry, like = self._listing.entry(leaf.key, leaf.path), leaf.node
        if trees.is_array(like):
            if entry:
                return self._jax_array(entry, like)
            self._claims.miss(leaf.key)
            return None
        if entry and entry.is_tensor and not self._is_value(entry):
            if isinstance(like, np.ndarray | np.generic):
                return self._numpy_array(entry, like)
            # A counter often starts as a Python number, and comes out of `jit` as an array.
            dtype = numpy_dtype(entry.dtype)
            if isinstance(like, int | float) and not entry.shape and dtype is not None:
                return self._jax_array(entry, scalar_like(dtype))
        return self._value(leaf, entry)

    def _is_value(self, entry: StoredEntry) -> bool:
        """Whether it needs no array to say what to make of it."""
        return was_loose(entry) and entry.key not in self._types

    def _jax_array(self, entry: StoredEntry, like: Any) -> Finish:
        saved_type = self._types.get(entry.key)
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

    def _value(self, leaf: Leaf, entry: StoredEntry | None) -> Finish:
        stored = self._listing.own_branch(leaf.path) or entry
        if stored and all(map(self._is_value, entries_in(stored))):
            return self._claims.take(stored)
        if leaf.node is None:
            return None
        if stored:
            self._incoming.mismatch(
                leaf.key, "was saved with arrays; give an array or a ShapeDtypeStruct for each"
            )
        elif self._listing.has_keys_below(leaf.key):
            self._claims.miss(leaf.key, "was saved with another nesting, so name its keys")
        elif jax.tree.leaves(leaf.node):
            self._claims.miss(leaf.key)
        return None
