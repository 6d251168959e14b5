"""Makes and compares JAX's arrays. Only the processes of `jax_jobs` import this."""

import math

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def mesh_of(**axes):
    devices = jax.devices()[: math.prod(axes.values())]
    return Mesh(np.reshape(devices, list(axes.values())), tuple(axes))


def over(mesh, *spec):
    return NamedSharding(mesh, PartitionSpec(*spec))


def placed(whole, sharding):
    return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__, whole.dtype)


def abstract(tree):
    """`tree` with no elements, so that a load cannot pass by returning what it was given."""

    def describe(leaf):
        if not isinstance(leaf, jax.Array):
            return leaf
        sharding = leaf.sharding if leaf.committed else None
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map(describe, tree)


def local_bits(array):
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return [(it.device.id, np.asarray(it.data).tobytes()) for it in array.addressable_shards]


def _facts(leaf):
    if isinstance(leaf, jax.Array):
        weak = jax.typeof(leaf).weak_type
        return leaf.shape, leaf.dtype, weak, leaf.committed, leaf.sharding, local_bits(leaf)
    if isinstance(leaf, np.ndarray):
        return leaf.shape, leaf.dtype, leaf.tobytes()
    return type(leaf), leaf


def assert_same_tree(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected), actual
    for (path, ours), theirs in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert _facts(ours) == _facts(theirs), (path, _facts(ours), _facts(theirs))
