"""JAX's pytrees, in one process that has four devices and no PyTorch."""

import collections
import functools
import importlib
import itertools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shardkeep
from jax_jobs import IN_JOB, Job, in_job, on_cpus

if IN_JOB:
    import jax
    import jax.numpy as jnp
    import optax
    from flax import nnx
    from flax.training.train_state import TrainState
    from jax import ShapeDtypeStruct
    from jax.experimental.layout import Format, Layout

    from jax_trees import abstract, assert_same_tree, mesh_of, over, placed
    from shardkeep.jax import async_save, load, save
else:
    import torch

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def job():
    with Job(processes=1, devices=4) as job:
        yield job


@in_job
def test_every_sharding_loads_under_every_other(store, run):
    whole = np.arange(8 * 12 * 3, dtype=np.float32).reshape(8, 12, 3)
    line, square = mesh_of(x=4), mesh_of(x=2, y=2)
    shardings = [
        *(over(line, *spec) for spec in [(), ("x",), (None, "x")]),
        *(over(square, *spec) for spec in [("x", "y"), ("y",), (None, ("y", "x"))]),
        over(mesh_of(x=3), None, None, "x"),
        over(line, "x").with_memory_kind("pinned_host"),
        jax.sharding.SingleDeviceSharding(jax.devices()[2]),
    ]
    pairs = list(itertools.product(shardings, repeat=2))
    report = save(store, f"{run}/a", [placed(whole, before) for before, _ in pairs])

    assert report.checkpoint.logical_bytes == report.sent_bytes == len(pairs) * whole.nbytes
    expected = [placed(whole, after) for _, after in pairs]
    assert_same_tree(load(store, f"{run}/a", abstract(expected)), expected)
    zeros = [placed(0 * whole, after) for _, after in pairs]
    assert_same_tree(load(store, f"{run}/a", zeros), expected)
    assert not any(np.asarray(it).any() for it in zeros)


@in_job
def test_arrays_of_every_kind_come_back_as_they_were(store, name):
    mesh = mesh_of(x=4)
    bits = np.random.default_rng(0).integers(0, 256, 64, np.uint8)
    names = "int8 uint16 int32 float16 bfloat16 float32 complex64 float8_e4m3fn float8_e5m2"
    tree = {it: placed(bits.view(jnp.dtype(it)), over(mesh, "x")) for it in names.split()}
    with jax.default_device(jax.devices()[1]):
        elsewhere = jnp.arange(3)
    grid = np.arange(32.0, dtype=np.float32).reshape(8, 4)
    tree |= {
        "bool": jnp.asarray(bits > 99),
        "empty": placed(np.zeros((4, 0), np.float32), over(mesh, "x")),
        "scalar": placed(np.array(3, np.int32), over(mesh)),
        "weak": jnp.asarray(0.1),
        "weak and sharded": jax.device_put(jnp.full(8, 0.1), over(mesh, "x")),
        "by columns": jax.device_put(grid, Format(Layout((1, 0)), over(mesh, "x"))),
    }
    assert tree["weak and sharded"].weak_type
    save(store, name, tree | {"elsewhere": elsewhere})

    assert_same_tree(load(store, name, abstract(tree)), tree)
    assert_same_tree(load(store, name, {"elsewhere": elsewhere}), {"elsewhere": elsewhere})


@in_job
def test_random_keys_keep_their_algorithm_and_sharding(store, name):
    many = jax.random.split(jax.random.key(2), 8)
    tree = {
        "one": jax.random.key(1),
        "many": jax.device_put(many, over(mesh_of(x=4), "x")),
        "rbg": jax.random.key(3, impl="rbg"),
        "raw": jax.random.PRNGKey(4),
    }
    save(store, name, tree)

    assert_same_tree(load(store, name, abstract(tree)), tree)
    moved = {"many": jax.device_put(many, over(mesh_of(x=2, y=2), "y"))}
    assert_same_tree(load(store, name, abstract(moved)), moved)
    with pytest.raises(shardkeep.StateMismatchError, match="'rbg' is key<rbg>, not key<urbg>"):
        load(store, name, {"rbg": jax.random.key(0, impl="unsafe_rbg")})


def _nnx_state(seed):
    rngs = nnx.Rngs(seed)
    layers = nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(*layers)
    chain = optax.chain(optax.clip(1.0), optax.inject_hyperparams(optax.adamw)(0.01))
    return model, nnx.Optimizer(model, optax.MultiSteps(chain, 2), wrt=nnx.Param)


@in_job
def test_flax_nnx_and_optax_come_back_as_they_were(store, run):
    @nnx.jit
    def step(model, optimizer):
        inputs = jnp.arange(12.0).reshape(3, 4)
        loss, gradients = nnx.value_and_grad(lambda it: jnp.sum(it(inputs) ** 3))(model)
        optimizer.update(model, gradients)
        return loss

    trained = _nnx_state(0)
    for _ in range(3):
        step(*trained)
    save(store, f"{run}/state", nnx.state(trained))
    save(store, f"{run}/module", {"model": trained[0]})

    fresh = nnx.eval_shape(lambda: _nnx_state(1))
    state = load(store, f"{run}/state", nnx.state(fresh))
    assert_same_tree(state, nnx.state(trained))
    module = load(store, f"{run}/module", {"model": fresh[0]})["model"]
    assert_same_tree(nnx.state(module), nnx.state(trained[0]))
    resumed = nnx.merge(nnx.graphdef(fresh), state)
    assert [float(step(*resumed)) for _ in range(3)] == [float(step(*trained)) for _ in range(3)]


@in_job
def test_a_train_state_loads_into_a_fresh_one_whose_step_is_a_number(store, name):
    fresh = TrainState.create(apply_fn=None, params={"w": jnp.ones(3)}, tx=optax.adam(0.1))
    trained = jax.jit(lambda it: it.apply_gradients(grads=it.params))(fresh)
    save(store, name, trained)

    assert type(fresh.step) is int
    assert_same_tree(load(store, name, fresh), trained)


@in_job
def test_numbers_and_scalar_arrays_load_in_each_other_s_place(store, run):
    def fresh():
        return {"step": 3, "pair": (1, [0.5, True]), "best": np.float32(2)}

    jitted = jax.jit(fresh)()
    save(store, f"{run}/numbers", fresh())
    save(store, f"{run}/arrays", jitted)

    assert_same_tree(load(store, f"{run}/numbers", jax.eval_shape(fresh)), jitted)
    assert_same_tree(load(store, f"{run}/arrays", {"step": 0, "pair": (), "best": 0.0}), jitted)
    everywhere = over(mesh_of(x=4))
    like = {"pair": (ShapeDtypeStruct((), np.int8, sharding=everywhere), [])}
    expected = {"pair": (placed(np.array(1, np.int8), everywhere), [0.5, True])}
    assert_same_tree(load(store, f"{run}/numbers", like), expected)


@in_job
def test_a_number_loads_only_into_an_array_that_holds_it(store, name):
    save(store, name, {"float": 2.0, "wide": np.float64(1), "big": 2**40, "text": "1", "no": None})
    like = dict.fromkeys(["float", "text", "no"], jnp.int32(7)) | {"wide": jnp.float32(7)}

    with pytest.raises(shardkeep.StateMismatchError) as raised:
        load(store, name, like)
    assert sorted(raised.value.keys) == sorted(like)
    del like["text"]
    expected = {"float": jnp.int32(2), "wide": jnp.float32(1), "no": jnp.int32(7)}
    assert_same_tree(load(store, name, like, cast=True, allow_missing=True), expected)
    with pytest.raises(shardkeep.StateMismatchError, match="cannot be cast"):
        load(store, name, {"big": jnp.int32(0)})


@in_job
def test_sequences_keep_their_kind_and_length(store, name):
    saved = {
        "losses": [np.float64(2), np.float64(1)],
        "sets": [{1}, {2}],
        "generator": np.random.RandomState(0).get_state(),
    }
    save(store, name, saved)

    for like in dict.fromkeys(saved), {"losses": [np.float64(0)], "sets": [], "generator": ()}:
        assert_same_tree(load(store, name, like), saved)


@in_job
def test_functions_are_not_saved_and_come_from_like(store, name):
    def layers(n):
        slope = functools.partial(jax.nn.leaky_relu, negative_slope=n)
        return [jax.nn.relu, jnp.tanh, jnp.add, lambda x: x, slope, jnp.full(2, n), [len, n]]

    save(store, name, layers(1))
    like = layers(0)

    assert_same_tree(load(store, name, like), [*like[:5], jnp.full(2, 1), [len, 1]])
    assert [it.key for it in store.inspect(name, keys="?")] == ["5", "6.1"]


@in_job
def test_like_may_have_been_donated(store, name):
    def tree():
        rows = placed(np.ones(4, np.float32), over(mesh_of(x=4), "x"))
        return {"": jnp.asarray(0.5), "key": jax.random.key(1), "rows": rows}

    like = tree()
    save(store, name, like)
    for array in like.values():
        array.delete()

    assert_same_tree(load(store, name, like), tree())


@in_job
def test_jax_s_checks_do_not_stop_a_save_or_a_load(store, name):
    rows = placed(np.ones(4, np.float32), over(mesh_of(x=4), "x"))
    tree = {"best": jnp.asarray(np.inf), "last": jnp.asarray(np.nan), "rows": rows}

    with jax.transfer_guard("disallow"), jax.debug_nans(True), jax.debug_infs(True):
        save(store, name, tree)
        loaded = load(store, name, abstract(tree))
    assert_same_tree(loaded, tree)


@in_job
def test_values_come_back_and_like_is_not_changed(store, name):
    Point = collections.namedtuple("Point", "x y")

    def tree(best, history, config, order, n):
        nested = [None, {7: Point(jnp.full(2, n), n)}, ()]
        return {"best": best, "history": history, "config": config, "order": order, "n": nested}

    saved = tree(0.25, [{"loss": 2.0}, {"loss": 1.0}], {"name": "a"}, np.arange(5), 1)
    save(store, name, saved)
    like = tree(None, [], {}, np.zeros(2), 0)

    assert_same_tree(load(store, name, like), saved)
    assert_same_tree(like, tree(None, [], {}, np.zeros(2), 0))
    assert load(store, name, {"best": 0, "n": None}) == {"best": 0.25, "n": None}
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"not None; Store\.read"):
        load(store, name, None)


@in_job
def test_a_tree_that_does_not_fit_is_refused_with_every_key(store, name):
    ones = jnp.ones(4)
    save(store, name, {"shape": ones, "dtype": ones, "value": 1, "list": [ones], "text": ones})
    like = {"shape": jnp.ones(5), "dtype": jnp.ones(4, jnp.bfloat16), "value": ones}
    like |= {"list": [], "text": "", "new": ones, "new value": 1}

    with pytest.raises(shardkeep.StateMismatchError) as raised:
        load(store, name, like)
    assert sorted(raised.value.keys) == sorted(like)

    like = {"dtype": jnp.zeros(4, jnp.bfloat16), "new": ones}
    loaded = load(store, name, like, cast=True, allow_missing=True)
    assert_same_tree(loaded, {"dtype": jnp.ones(4, jnp.bfloat16), "new": ones})


@in_job
def test_64_bits_are_never_narrowed_silently(store, name):
    with jax.enable_x64():
        tree = {"count": jnp.asarray(2**40, jnp.int64)}
        save(store, name, tree)
        assert_same_tree(load(store, name, abstract(tree)), tree)

    for like in 0, ShapeDtypeStruct((), np.int64):
        with pytest.raises(shardkeep.InvalidArgumentError, match=r"'count'.*jax_enable_x64"):
            load(store, name, {"count": like})
    with pytest.raises(shardkeep.StateMismatchError, match="cannot be cast"):
        load(store, name, {"count": jnp.int32(0)}, cast=True)


@in_job
def test_a_pickle_is_loaded_only_if_allowed(store, name):
    with pytest.warns(shardkeep.CheckpointWarning, match="pickled"):
        save(store, name, {"steps": range(3)})

    with pytest.raises(shardkeep.UnsafeValueError):
        load(store, name, {"steps": None})
    assert load(store, name, {"steps": None}, allow_pickle=True) == {"steps": range(3)}


@in_job
def test_shapes_from_eval_shape_take_the_current_mesh(store, name):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))

    def make():
        return {"w": jax.reshard(jnp.arange(8.0), jax.P("x"))}

    with jax.set_mesh(mesh):
        tree, like = make(), jax.eval_shape(make)
        save(store, name, tree)
        assert_same_tree(load(store, name, like), tree)
    like = {"w": ShapeDtypeStruct((8,), np.float32, sharding=over(mesh.abstract_mesh, "x"))}
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"'w'.*set_mesh"):
        load(store, name, like)


@in_job
def test_the_current_mesh_does_not_move_other_arrays(store, name):
    tree = {"weak": jnp.full(2, 0.5), "key": jax.random.split(jax.random.key(0))}
    tree = {"uncommitted": tree, "on two": jax.device_put(tree, over(mesh_of(y=2), "y"))}

    with jax.set_mesh(mesh_of(x=4)):
        save(store, name, tree)
        loaded = load(store, name, abstract(tree))
    assert_same_tree(loaded, tree)


@in_job
def test_what_cannot_be_saved_is_refused_by_name(store, run):
    class Loader:
        state_dict = load_state_dict = dict

    deleted = jnp.ones(2)
    deleted.delete()
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    row = placed(np.ones(4, np.float32), over(mesh, "x"))
    with jax.set_mesh(mesh):
        partial_sums = jnp.einsum("i,i->", row, row, out_sharding=jax.P(unreduced={"x"}))
    refused = {
        "dtype int4": jnp.zeros(2, jnp.int4),
        "deleted": deleted,
        "no elements": ShapeDtypeStruct((2,), np.float32),
        "reference": jax.new_ref(jnp.ones(2)),
        "unreduced": partial_sums,
        "state_dict": Loader(),
        "wrap each": shardkeep.PerRank([jnp.ones(2)]),
    }
    for why, leaf in refused.items():
        with pytest.raises(shardkeep.InvalidArgumentError, match=f"'a.b' .*{why}"):
            save(store, f"{run}/a", {"a": {"b": leaf}})
    with pytest.raises(shardkeep.InvalidArgumentError, match="'w' is being traced"):
        jax.jit(lambda it: save(store, f"{run}/a", {"w": it}))(1.0)
    with pytest.raises(shardkeep.InvalidArgumentError, match="two entries"):
        save(store, f"{run}/a", {"a.b": row, "a": {"b": row}})
    with pytest.raises(shardkeep.InvalidArgumentError, match="in a dict"):
        save(store, f"{run}/a", row)
    with pytest.raises(shardkeep.InvalidArgumentError, match="not None"):
        save(store, f"{run}/a", None)
    assert store.list(run) == []


@in_job
def test_arrays_may_be_donated_after_an_async_save_and_after_a_load(store, run):
    mesh = mesh_of(x=4)
    increment = jax.jit(lambda tree: jax.tree.map(lambda it: it + 1, tree), donate_argnums=0)

    def filled(n):
        whole = np.full(1 << 20, n, np.int32)
        return {"sharded": placed(whole, over(mesh, "x")), "copies": placed(whole, over(mesh))}

    def addresses(tree):
        shards = (it for array in tree.values() for it in array.addressable_shards)
        return {it.data.unsafe_buffer_pointer() for it in shards}

    tree = increment(filled(0))
    for step in range(1, 5):
        async_save(store, f"{run}/step-{step}", tree, labels={"first": tree["copies"][0]})
        before, tree = addresses(tree), increment(tree)
        assert addresses(tree) == before  # So the saved buffers really are overwritten.
    store.wait()

    for step in range(1, 5):
        loaded = load(store, f"{run}/step-{step}", tree)
        assert_same_tree(increment(loaded), filled(step + 1))
    assert store.latest(run).labels == {"first": "4"}


@in_job
def test_a_jax_that_is_too_old_or_lacks_a_hook_is_named(store):
    def import_afresh(patch):
        for module in [it for it in sys.modules if re.match(r"shardkeep\._?jax", it)]:
            patch.delitem(sys.modules, module)
        importlib.import_module("shardkeep.jax")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "__version_info__", (0, 4, 30))
        patch.delattr("jax.sharding.AbstractMesh")
        with pytest.raises(shardkeep.FailedPreconditionError, match=r"JAX 0\.10 or later"):
            import_afresh(patch)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("jax._src.distributed.global_state")
        with pytest.raises(shardkeep.FailedPreconditionError, match="global_state"):
            import_afresh(patch)


def _double_in_jax(store, run):
    columns = over(mesh_of(x=4), None, "x")
    like = {
        "model": {
            "weight": ShapeDtypeStruct((3, 8), jnp.bfloat16, sharding=columns),
            "bias": ShapeDtypeStruct((3,), jnp.bfloat16),
        },
        "moments": [np.zeros(2, np.float32), ShapeDtypeStruct((), np.float32)],
        "betas": (0, 0),
        "step": 0,
    }
    tree = load(store, f"{run}/torch", like)
    assert tree["model"]["weight"].sharding == columns
    doubled = jax.tree.map(lambda it: 2 * it, tree)
    save(store, f"{run}/jax", doubled | {"key": jax.random.key(5)})


def test_pytorch_and_jax_load_each_other_s_checkpoints(job, store, run, tmp_path):
    def state(step):
        model, moments = torch.nn.Linear(8, 3).bfloat16(), [torch.rand(2), torch.rand(())]
        return {"model": model, "moments": moments, "betas": (0.25, step), "step": step}

    saved, loaded = state(7), state(0) | {"key": torch.zeros(2, dtype=torch.uint32)}
    store.save(f"{run}/torch", saved)
    job.run(_double_in_jax, store, run)
    store.load(f"{run}/jax", loaded)

    def tensors(state):
        return [state["model"].weight, state["model"].bias, *state["moments"]]

    torch.testing.assert_close(tensors(loaded), [2 * it for it in tensors(saved)], rtol=0, atol=0)
    assert (loaded["betas"], loaded["step"], loaded["key"].tolist()) == ((0.5, 14), 14, [0, 5])
    assert type(store.read(f"{run}/jax")["moments"]) is list
    store.export(f"{run}/jax", tmp_path / "out.pt")
    exported = torch.load(tmp_path / "out.pt", weights_only=False)
    assert torch.equal(exported["model"]["weight"], loaded["model"].weight)


def test_the_example_carries_on_with_other_devices(own_server):
    command = [sys.executable, ROOT / "examples/jax_train.py", own_server.address]
    for devices in 4, 2:
        printed = subprocess.check_output(command, env=on_cpus(devices), text=True)

    assert "Resumed from step 20" in printed
    with shardkeep.connect(own_server.address) as store:
        assert [info.step for info in store.list("jax")] == [10, 20, 30, 40]
        assert store.read("jax/latest")["optimizer"]["step"]["value"] == 40


def _run_blocks(store, blocks, folder):
    names = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for block in blocks:
            exec(block, names)
        names["store"].close()
    assert_same_tree(names["resumed"], names["state"])
    assert names["weights"]["params"]["w"].sharding.spec == jax.P(None, "model")


def test_the_guide_runs(job, store, tmp_path):
    page = (ROOT / "docs/guides/jax.md").read_text()
    job.run(_run_blocks, store, re.findall(r"^```python\n(.*?)^```", page, re.S | re.M), tmp_path)
