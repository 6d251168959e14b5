"""Turns JAX's pytrees into the boxes and buffers that `_numpy` saves and loads, and back."""

# First, so that an unfit JAX is refused by name before another module trips over it.
from shardkeep._jax import hooks as hooks
