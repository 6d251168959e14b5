"""JAX's pytrees in Shardkeep. Every process of the job makes each call. PyTorch is not needed.

shardkeep.jax.save(store, "llama/step-900", state)
state = shardkeep.jax.load(store, "llama/latest", like=state)
"""

from concurrent.futures import Future
from typing import Any, TypeVar

from typing_extensions import Unpack

from shardkeep._calls.claims import Claims
from shardkeep._calls.connection import checked_name
from shardkeep._jax import loading
from shardkeep._jax.processes import with_ranks
from shardkeep._jax.saving import SavedTree
from shardkeep._results import SaveReport
from shardkeep._state.keys import Selection
from shardkeep._store import CallerArguments, Store, _caller

__all__ = ["async_save", "load", "save"]

_Tree = TypeVar("_Tree")


def save(store: Store, name: str, tree: Any, **options: Any) -> SaveReport:
    """Saves this process's shards of a pytree, and returns once the whole checkpoint is durable.

    The options are those of `Store.save`. By default, the ranks are `jax.distributed`'s processes.
    """
    return store.save(name, SavedTree(tree), **with_ranks(options))


def async_save(store: Store, name: str, tree: Any, **options: Any) -> Future[SaveReport]:
    """Like `save`, but returns once the arrays have been copied, after which they may be donated.

    `Store.async_save` says how saves are ordered, and how failures are reported.
    """
    return store.async_save(name, SavedTree(tree), **with_ranks(options))


def load(
    store: Store,
    name: str,
    like: _Tree,
    *,
    cast: bool = False,
    allow_missing: bool = False,
    allow_pickle: bool = False,
    timeout: float | None = None,
    **caller: Unpack[CallerArguments],
) -> _Tree:
    """Returns a new pytree with the structure and shardings of `like`, and the saved contents.

    Each process reads only what its own devices hold. Missing keys and wrong shapes or dtypes raise
    StateMismatchError. What `like` has no place for is not read.

    Args:
        like: A pytree of arrays, `jax.ShapeDtypeStruct`s and values. It is not changed.
        cast: Convert dtypes that differ. A value that the new dtype cannot hold is an error.
        allow_missing: Return the leaf of `like` for each key that the checkpoint lacks.
        allow_pickle: Load arbitrary pickled objects, which can run code.
    """
    ranks: Any = with_ranks(dict(caller))
    member = _caller(ranks).begin("load", checked_name(name))
    with store._open(name, member, timeout, allow_pickle) as incoming:
        claims = Claims(incoming, Selection(None), member, allow_missing)
        tree: _Tree = loading.load(like, claims, cast)
    return tree
