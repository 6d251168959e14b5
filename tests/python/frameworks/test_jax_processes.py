"""Jobs of two real `jax.distributed` processes, each with two devices and no PyTorch."""

import numpy as np
import pytest

import shardkeep
from jax_jobs import IN_JOB, Job, in_job

if IN_JOB:
    import jax
    import jax.numpy as jnp
    import optax
    from flax import nnx

    from jax_trees import abstract, assert_same_tree, local_bits, mesh_of, over, placed
    from shardkeep.jax import async_save, load, save
else:
    import torch

    from ranks import load_as_ranks, save_as_ranks


@pytest.fixture(scope="module")
def job():
    with Job(processes=2, devices=2) as job:
        yield job


class _Training:
    """A network with dropout, under Adam, on batches that are drawn from a key in its state."""

    def __init__(self, layout):
        mesh = mesh_of(data=4) if layout == "rows" else mesh_of(data=2, model=2)
        matrices = over(mesh, "data") if layout == "rows" else over(mesh, "model", "data")
        self._graph = nnx.graphdef(nnx.eval_shape(self._objects))
        shapes = jax.eval_shape(self._new_state)
        self.shardings = jax.tree.map(lambda it: matrices if it.ndim == 2 else over(mesh), shapes)
        self.like = jax.tree.map(
            lambda it, sharding: it.update(sharding=sharding), shapes, self.shardings
        )
        self.start = jax.jit(self._new_state, out_shardings=self.shardings)
        self.step = jax.jit(
            self._step, out_shardings=(self.shardings, over(mesh)), donate_argnums=0
        )

    @staticmethod
    def _objects():
        rngs = nnx.Rngs(0)
        first, last = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 4, rngs=rngs)
        model = nnx.Sequential(first, nnx.Dropout(0.2, rngs=rngs), last)
        return model, nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)

    def _new_state(self):
        return {"nnx": nnx.state(self._objects()), "data": jax.random.key(1)}

    def _step(self, state):
        model, optimizer = nnx.merge(self._graph, state["nnx"], copy=True)
        data, key = jax.random.split(state["data"])
        x = jax.random.normal(key, (8, 8))
        loss, gradients = nnx.value_and_grad(lambda it: jnp.mean((it(x) - x[:, :4]) ** 2))(model)
        optimizer.update(model, gradients)
        return {"nnx": nnx.state((model, optimizer)), "data": data}, loss

    def go_on(self, state):
        """The losses of three more steps, and the bits of the state after them."""
        losses = []
        for _ in range(3):
            state, loss = self.step(state)
            losses.append(float(loss))
        return losses, list(map(local_bits, jax.tree.leaves(state)))


def _train_unbroken(store, run):
    rows, blocks = _Training("rows"), _Training("blocks")
    state = rows.start()
    for step in 1, 2, 3:
        state, _ = rows.step(state)
        async_save(store, f"{run}/step-{step}", state)
    # Another mesh sums in another order. So it is compared with the state that JAX moves there.
    moved = jax.block_until_ready(jax.jit(lambda it: it, out_shardings=blocks.shardings)(state))
    return rows.go_on(state), blocks.go_on(moved)


def _resume(store, run):
    trainings = _Training("rows"), _Training("blocks")
    return tuple(it.go_on(load(store, f"{run}/latest", it.like)) for it in trainings)


def test_a_killed_job_goes_on_exactly_on_the_same_mesh_and_on_another(job, store, run):
    with Job(processes=2, devices=2) as first:
        unbroken = first.run(_train_unbroken, store, run)

    assert job.run(_resume, store, run) == unbroken
    assert [(info.step, info.world_size) for info in store.list(run)] == [(1, 2), (2, 2), (3, 2)]
    (losses, _), (other_losses, _) = unbroken[0]
    assert len(set(losses)) == 3 and other_losses == pytest.approx(losses, rel=1e-4)


def _whole():
    return np.arange(512 * 256, dtype=np.float32).reshape(512, 256)


def _save_three_ways(store, name):
    mesh, on_first = mesh_of(x=4), mesh_of(x=2)
    shardings = {"rows": over(mesh, "x"), "copies": over(mesh), "first": over(on_first, "x")}
    tree = {key: placed(_whole(), sharding) for key, sharding in shardings.items()}
    report = save(store, name, tree)
    swapped = dict(zip(tree, [tree["first"], tree["rows"], tree["copies"]], strict=True))
    assert_same_tree(load(store, name, abstract(swapped)), swapped)
    return report.sent_bytes


def test_each_element_is_sent_once_and_loads_on_three_pytorch_ranks(job, store, name):
    sent = job.run(_save_three_ways, store, name)

    assert sum(sent) == 3 * _whole().nbytes and min(sent) >= _whole().nbytes // 2
    parts = [torch.zeros(512, width) for width in (100, 100, 56)]
    states = [{"rows": shardkeep.Shard(it, (512, 256), (0, 100 * i))} for i, it in enumerate(parts)]
    load_as_ranks(store, name, states)
    assert torch.equal(torch.cat(parts, dim=1), torch.from_numpy(_whole()))


def _load_blocks(store, name):
    expected = {"w": placed(_whole(), over(mesh_of(x=2, y=2), "y", "x"))}
    assert_same_tree(load(store, name, abstract(expected)), expected)


def test_what_three_pytorch_ranks_saved_loads_on_a_mesh(job, store, name):
    parts = torch.from_numpy(_whole()).split(200)
    states = [{"w": shardkeep.Shard(it, (512, 256), (200 * i, 0))} for i, it in enumerate(parts)]
    save_as_ranks(store, name, states)

    job.run(_load_blocks, store, name)


@in_job
def test_each_process_gets_its_own_state_back(store, name):
    rank = jax.process_index()
    own = {"key": jax.random.key(rank), "seen": jnp.arange(3 + rank), "file": f"part-{rank}"}
    wrapped = jax.tree.map(shardkeep.PerRank, own)
    with pytest.warns(shardkeep.CheckpointWarning, match="different values for 'undeclared'"):
        save(store, name, wrapped | {"undeclared": jnp.int32(rank)})

    like = jax.tree.map(shardkeep.PerRank, abstract(own) | {"file": ""})
    assert_same_tree({key: it.value for key, it in load(store, name, like).items()}, own)
    assert load(store, name, {"undeclared": 0}) == {"undeclared": rank}
    with pytest.warns(shardkeep.CheckpointWarning, match="'undeclared'.*lowest rank's"):
        assert load(store, name, {"undeclared": 0}, alone=True) == {"undeclared": 0}
    with pytest.raises(shardkeep.StateMismatchError, match="needs the world size"):
        load(store, name, like, alone=True)


@in_job
def test_a_process_that_cannot_save_fails_the_other_and_the_next_save_works(store, run, name):
    tree = {"w": jnp.ones(2)}
    if is_at_fault := jax.process_index() == 1:
        tree["w"].delete()

    error = shardkeep.InvalidArgumentError if is_at_fault else shardkeep.AbortedError
    with pytest.raises(error, match="'w' has been deleted"):
        save(store, name, tree)
    assert store.list(run) == []
    assert save(store, name, {"w": jnp.ones(2)}).checkpoint.world_size == 2


@in_job
def test_one_process_cannot_publish_its_part_as_the_whole(store, run):
    tree = {"w": placed(_whole(), over(mesh_of(x=4), "x"))}

    with pytest.raises(shardkeep.InvalidArgumentError) as raised:
        save(store, f"{run}/by-{jax.process_index()}", tree, alone=True)
    assert raised.value.reason == "bad_tiling"
    with pytest.raises(shardkeep.InvalidArgumentError, match="'w' is PerRank"):
        save(store, f"{run}/a", {"w": shardkeep.PerRank(tree["w"])}, alone=True)
