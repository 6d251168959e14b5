"""Other libraries' objects resume as they do through `torch.save`, and through stock DCP."""

import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from omegaconf import OmegaConf
from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

import shardkeep
from compare import assert_same
from oracles import contents, through_torch_save
from real_jobs import JOBS, SHARDING, build, net, sharded, torchao_optimizer, train, with_optimizer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

# Its own load_state_dict refuses its own state, so the job that was never stopped is the oracle.
BEYOND_TORCH_SAVE = "bitsandbytes 4-bit weights"


def weights(job):
    return dict(job["model"].state_dict())


@pytest.mark.parametrize("steps_taken", [0, 4], ids=["fresh", "rolled back"])
@pytest.mark.parametrize("kind", JOBS)
def test_training_goes_on_as_after_torch_save(store, name, kind, steps_taken):
    old = train(build(kind, 0), 2)
    new, expected = (train(build(kind, 1), steps_taken) for _ in range(2))
    store.async_save(name, old).result()
    assert store.load(name, new).unused == []
    expected = old if kind == BEYOND_TORCH_SAVE else through_torch_save(old, expected)
    for job in new, expected:
        vars(job.get("loader", job["model"])).pop("batches", None)
    assert_same(contents(train(new, 3)), contents(train(expected, 3)))


@pytest.mark.parametrize("kind", [it for it in JOBS if it != BEYOND_TORCH_SAVE])
def test_a_job_is_rolled_back_to_before_its_first_step(store, name, kind):
    store.save(name, job := build(kind, 0))
    store.load(name, train(job, 2))
    vars(job.get("loader", job["model"])).pop("batches", None)
    assert_same(weights(train(job, 3)), weights(train(build(kind, 0), 3)))


@pytest.mark.parametrize("kind", [it for it in JOBS if "torchao" in it])
def test_a_read_gives_the_subclasses_back_and_nothing_is_dequantized(store, name, kind):
    state = contents(train(build(kind, 0), 1))
    store.save(name, state)
    assert_same(store.read(name), state)
    matrices = [
        it
        for it in store.inspect(name)
        if it.type.kind == "tensor" and "0.weight." in it.key + "." and it.key.startswith("model")
    ]
    if "weights" in kind:
        assert sum(it.type.bytes for it in matrices) < 128 * 128 * 1.1


class Planner(dcp.DefaultSavePlanner):
    def resolve_data(self, item):
        return super().resolve_data(item)


class LoadPlanner(dcp.DefaultLoadPlanner):
    def resolve_tensor(self, item):
        return super().resolve_tensor(item)


@pytest.mark.parametrize("how", ["save", "async_save", "custom planners"])
@pytest.mark.parametrize("kind", [it for it in JOBS if "torchao" in it])
def test_the_plug_ins_restore_subclasses_exactly(server, name, kind, how):
    old, new = (contents(train(build(kind, seed), 1)) for seed in (0, 1))
    custom = how == "custom planners"
    writer = shardkeep.Writer(server.url(name))
    if how == "async_save":
        dcp.async_save(old, storage_writer=writer).result()
    else:
        dcp.save(old, storage_writer=writer, planner=Planner() if custom else None)
    dcp.load(
        new,
        storage_reader=shardkeep.Reader(server.url(name)),
        planner=LoadPlanner() if custom else None,
    )
    assert_same(new, old)


def test_the_dense_form_still_loads_into_a_subclass_and_the_other_way_round(store, run):
    from torchao.optim.subclass_8bit import OptimState8bit

    values, expected, quantized = (
        torch.randn(4096),
        *(OptimState8bit.zeros((4096,)) for _ in range(2)),
    )
    store.save(f"{run}/dense", {"m": values})
    store.load(f"{run}/dense", {"m": quantized})
    assert_same(quantized, expected.copy_(values))
    store.save(f"{run}/quantized", {"m": quantized})
    store.load(f"{run}/quantized", {"m": values})
    assert_same(values, expected.dequantize())


def test_a_fresh_optimizer_quantizes_moments_that_were_stored_dense(store, name):
    old, new = train(build("torchao AdamW8bit", 0), 2), build("torchao AdamW8bit", 1)
    dense = tree_map_only(
        torch.Tensor, lambda it: it.dequantize() if hasattr(it, "codes") else it, contents(old)
    )
    store.save(name, dense)
    store.load(name, new)
    assert_same(*(contents(job)["optimizer"]["state"][0]["exp_avg_sq"] for job in (new, old)))


def test_a_weight_that_is_only_wrapped_is_stored_as_a_plain_one(store, name):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    old, new = (convert_to_float8_training(net(16, 16), config=config) for _ in range(2))
    store.save(name, old)
    store.load(name, new)
    store.load(name, plain := net(16, 16))
    assert_same(new.state_dict(), old.state_dict())
    assert_same(plain[0].weight, old[0].weight._tensor)
    assert [it.key for it in store.inspect(name)] == list(plain.state_dict())


def test_a_subclass_is_never_imported_for_a_checkpoint(store, name, monkeypatch):
    store.save(name, job := train(build("torchao AdamW8bit", 0), 1))
    monkeypatch.delitem(sys.modules, "torchao.optim.subclass_8bit")
    fresh = {"model": net(), "optimizer": optim.AdamW(job["model"].parameters())}
    before = tree_map_only(torch.Tensor, torch.clone, weights(fresh))
    with pytest.raises(shardkeep.StateMismatchError, match=r"import torchao\.optim\.subclass_8bit"):
        store.load(name, fresh)
    assert_same(weights(fresh), before)


def local(job):
    return tree_map_only(DTensor, lambda it: it._local_tensor, contents(job))


def _save_sharded(url, kind, folder):
    job = train(build(kind, 0, sharded), 2)
    server, name = url.removeprefix("shardkeep://").split("/", 1)
    with shardkeep.connect(server) as store:
        store.save(name, job)
        fresh = build(kind, 1, sharded)
        assert store.load(name, fresh).unused == []
    dcp.save(contents(job), checkpoint_id=folder)
    dcp.save(contents(job), storage_writer=shardkeep.Writer(f"{url}-dcp"))
    assert_same(local(train(fresh, 3)), local(train(job, 3)))


def _load_sharded(url, kind, folder):
    """DCP needs a state to load into, so its jobs have taken as many steps as the saved one."""
    server, name = url.removeprefix("shardkeep://").split("/", 1)
    fresh = build(kind, 1, sharded)
    with shardkeep.connect(server) as store:
        store.load(name, fresh)
    jobs = [train(build(kind, 1, sharded), 2) for _ in range(2)]
    for job, reader in zip(
        jobs, [dcp.FileSystemReader(folder), shardkeep.Reader(f"{url}-dcp")], strict=True
    ):
        dcp.load(state := contents(job), storage_reader=reader)
        for part in job:
            job[part].load_state_dict(state[part])
    stock, plug_in, native = (local(train(job, 3)) for job in (*jobs, fresh))
    assert_same(plug_in, stock)
    assert_same(native, stock)


@pytest.mark.parametrize("kind", SHARDING)
def test_two_ranks_resume_on_two_and_on_three_as_with_stock_dcp(
    server, ranks, name, kind, tmp_path
):
    ranks.run(2, _save_sharded, server.url(name), kind, tmp_path)
    ranks.run(3, _load_sharded, server.url(name), kind, tmp_path)


def _unevenly_quantized(url):
    """Of 142 rows on three ranks, the last rank's do not make whole blocks."""
    make = with_optimizer(
        torchao_optimizer("AdamW8bit"),
        lambda: nn.Sequential(nn.Linear(96, 142), nn.Linear(142, 1)),
    )
    old, new, through_dcp = make(sharded), make(sharded), make(sharded)
    for job in old, through_dcp:
        train(job, 1)
    server, name = url.removeprefix("shardkeep://").split("/", 1)
    with shardkeep.connect(server) as store:
        dcp.save(contents(old), storage_writer=shardkeep.Writer(f"{url}-dcp"))
        store.save(name, old)
        store.load(name, new)
    dcp.load(contents(through_dcp), storage_reader=shardkeep.Reader(f"{url}-dcp"))
    assert_same([local(new), local(through_dcp)], [local(old)] * 2)
    return type(local(old)["optimizer"]["state"][0]["exp_avg"]).__name__


def test_a_slot_that_is_quantized_on_only_some_ranks(server, store, ranks, name):
    kinds = ranks.run(3, _unevenly_quantized, server.url(name))
    train(build("torchao AdamW8bit", 0), 1)  # This process needs the class too.
    assert sorted(set(kinds)) == ["OptimState8bit", "Tensor"]
    with pytest.raises(shardkeep.StateMismatchError, match="the sharding that saved it"):
        store.read(name)


def zero_job(seed):
    torch.manual_seed(seed)
    model = net(96, 4)
    return {
        "model": model,
        "optimizer": ZeroRedundancyOptimizer(model.parameters(), optim.AdamW, lr=seed + 0.1),
    }


def _save_zero(address, run):
    job = train(zero_job(0), 1)
    with shardkeep.connect(address) as store:
        job["optimizer"].consolidate_state_dict()
        if dist.get_rank() == 0:
            store.save(f"{run}/consolidated", job, alone=True)
        store.save(f"{run}/shares", train(job, 1))  # What was consolidated is stale by now.
        with pytest.raises(shardkeep.InvalidArgumentError, match="consolidate_state_dict"):
            store.save(f"{run}/never", job, alone=True)


def _resume_zero(address, name, steps):
    job = train(zero_job(1), dist.get_world_size() % 2)
    with shardkeep.connect(address) as store:
        assert store.load(name, job).unused == []
    assert len(job["optimizer"].optim.state) < 4
    return weights(train(job, steps))


def test_zero_redundancy_is_resharded_and_loads_as_a_plain_optimizer(server, store, ranks, run):
    def plain(seed):
        torch.manual_seed(seed)
        return with_optimizer(lambda it: optim.AdamW(it, lr=seed + 0.1), lambda: net(96, 4))()

    expected = weights(train(plain(0), 5))
    ranks.run(2, _save_zero, server.address, run)
    for name, steps in (f"{run}/shares", 3), (f"{run}/consolidated", 4):
        for world_size in 2, 3:
            resumed = ranks.run(world_size, _resume_zero, server.address, name, steps)
            assert_same(resumed, [expected] * world_size)
        store.load(name, alone := plain(1))
        assert_same(weights(train(alone, steps)), expected)


class Renamed(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "weight"] = state.pop(prefix + "kernel").T
        super()._load_from_state_dict(state, prefix, *rest)


def _load_renamed_and_tied(address, name):
    with torch.device("meta"):
        tied = nn.Sequential(nn.Embedding(2, 4), nn.Linear(4, 2, bias=False))
    tied[1].weight = tied[0].weight
    state = {"renamed": sharded(Renamed(4, 5, bias=False)), "tied": sharded(tied)}
    with shardkeep.connect(address) as store:
        store.load(name, state)
    assert tied[1].weight is tied[0].weight
    return [it.weight.full_tensor().detach() for it in (state["renamed"], tied[1])]


def test_a_hook_and_a_tie_work_on_shards(server, store, ranks, name):
    kernel, table = torch.rand(4, 5), torch.rand(2, 4)
    store.save(name, {"renamed": {"kernel": kernel}, "tied": {"0.weight": table}})
    assert_same(ranks.run(3, _load_renamed_and_tied, server.address, name), [[kernel.T, table]] * 3)


def test_a_configuration_is_one_value_and_is_never_resolved(store, run):
    items = {
        "out": "${hydra:runtime.cwd}",
        "seed": "???",
        "lr": 1,
        "again": "${lr}",
        "sizes": [{"a": 1}],
    }
    saved, fresh = OmegaConf.create(items), OmegaConf.create({"lr": 2, "gone": 0})
    for config in saved, fresh:
        OmegaConf.set_struct(config, True)
    store.save(f"{run}/a", {"config": saved})
    store.load(f"{run}/a", {"config": fresh})
    read = store.read(f"{run}/a")["config"]
    assert [OmegaConf.to_container(it) for it in (fresh, read)] == [items, items]
    assert OmegaConf.is_struct(read) and OmegaConf.is_struct(fresh)

    store.save(f"{run}/taken-apart", {"config": {"lr": 3}})  # As earlier releases stored one.
    store.load(f"{run}/taken-apart", {"config": fresh})
    assert fresh == {"lr": 3}
