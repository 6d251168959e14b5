"""Trains a Flax NNX model a little more each time that it is run, on however many devices.

JAX_NUM_CPU_DEVICES=4 python jax_train.py [DIRECTORY or HOST:PORT]
JAX_NUM_CPU_DEVICES=2 python jax_train.py [DIRECTORY or HOST:PORT]
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import shardkeep
import shardkeep.jax

mesh = Mesh(jax.devices(), ("model",))
width = 48


def create() -> dict[str, Any]:
    rngs = nnx.Rngs(0)
    first, last = nnx.Linear(width, width, rngs=rngs), nnx.Linear(width, 1, rngs=rngs)
    model = nnx.Sequential(first, nnx.relu, nnx.Dropout(0.1, rngs=rngs), last)
    optimizer = nnx.Optimizer(model, optax.adamw(0.01), wrt=nnx.Param)
    return {"model": model, "optimizer": optimizer, "data": nnx.Rngs(1)}


def with_sharding(shape: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Matrices are cut into rows, and every device has all the rest."""
    spec = PartitionSpec("model") if shape.ndim == 2 else PartitionSpec()
    return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=NamedSharding(mesh, spec))


graph, shapes = nnx.split(nnx.eval_shape(create))
like = jax.tree.map(with_sharding, shapes)
shardings = jax.tree.map(lambda it: it.sharding, like)


@jax.jit(out_shardings=(shardings, None), donate_argnums=0)
def train_step(state: nnx.State) -> tuple[nnx.State, jax.Array]:
    parts = nnx.merge(graph, state, copy=True)
    inputs = parts["data"].normal((32, width))
    targets = inputs.sum(axis=1, keepdims=True)
    loss_and_gradients = nnx.value_and_grad(lambda model: jnp.mean((model(inputs) - targets) ** 2))
    loss, gradients = loss_and_gradients(parts["model"])
    parts["optimizer"].update(parts["model"], gradients)
    return nnx.state(parts), loss


with shardkeep.connect(sys.argv[1] if len(sys.argv) > 1 else "./checkpoints") as store:
    if store.latest("jax"):
        state = shardkeep.jax.load(store, "jax/latest", like)
        print(f"Resumed from step {state['optimizer']['step'][...]}")
    else:
        state = jax.jit(lambda: nnx.state(create()), out_shardings=shardings)()

    done = int(state["optimizer"]["step"][...])
    for step in range(done + 1, done + 21):
        state, loss = train_step(state)
        loss.block_until_ready()  # One step at a time.
        if step % 10 == 0:
            shardkeep.jax.async_save(store, f"jax/step-{step}", state, labels={"loss": loss})

    store.wait()
    for checkpoint in store.list("jax"):
        print(checkpoint.name, checkpoint.labels)
