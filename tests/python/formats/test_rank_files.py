"""Folders with a `torch.save` file of DTensors for each rank, as verl writes them."""

import argparse

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import shardkeep
from weight_files import (
    assert_same_tensors,
    contents,
    read_model,
    sharded,
    weights,
    write_files,
)


def _own_file(folder, kind):
    return folder / f"{kind}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"


def _train(folder, resume):
    """One step of FSDP2 over tensor parallelism. Saves after it, or else resumes before it."""
    torch.manual_seed(int(resume))
    model = torch.nn.Sequential(torch.nn.Linear(5, 6), torch.nn.Linear(6, 6))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    parallelize_module(model[1], mesh["tp"], ColwiseParallel())
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)

    def step():
        optimizer.zero_grad()
        model(torch.ones(2, 5)).square().sum().backward()
        optimizer.step()

    def whole():
        options = StateDictOptions(full_state_dict=True)
        return {k: t.clone() for k, t in get_model_state_dict(model, options=options).items()}

    if resume:
        model.load_state_dict(torch.load(_own_file(folder, "model")))
        optimizer.load_state_dict(torch.load(_own_file(folder, "optim")))
    else:
        step()
        torch.save(model.state_dict(), _own_file(folder, "model"))
        torch.save(optimizer.state_dict(), _own_file(folder, "optim"))
    at_checkpoint = whole()
    step()
    return at_checkpoint, whole()


def test_files_are_merged_and_come_back_for_their_job_to_resume(cli, store, ranks, run, tmp_path):
    source = write_files(tmp_path / "actor", {"huggingface/config.json": '{"dtype": "float32"}'})
    saved, trained = ranks.run(4, _train, source, False)[0]
    assert cli.json("import", source, f"{run}/a")["notes"] == []
    assert_same_tensors(store.read(f"{run}/a"), saved)

    store.export(f"{run}/a", tmp_path / "hf", "hf", dtype="fp64")
    assert_same_tensors(read_model(tmp_path / "hf"), {k: t.double() for k, t in saved.items()})
    assert (tmp_path / "hf/config.json").read_text() == '{"dtype": "float64"}'

    store.export(f"{run}/a", tmp_path / "back", "files")
    assert contents(tmp_path / "back") == contents(source)
    assert_same_tensors(ranks.run(4, _train, tmp_path / "back", True)[0][1], trained)


def _save_odd_parts(folder):
    mesh, rank = init_device_mesh("cpu", (2, 2)), dist.get_rank()

    def placed(tensor, *placements):
        return distribute_tensor(tensor, mesh, placements, src_data_rank=None)

    tied = placed(weights()["layers.0.w"], Replicate(), Shard(1))
    state = {
        "tied": [tied, tied],
        "one row": placed(torch.ones(1, 3), Shard(0), Shard(0)),
        "empty": placed(torch.ones(0, 3), Shard(0), Replicate()),
        "mean": torch.tensor(float(rank)),
        f"stage {rank // 2}": torch.ones(2),
        "arguments": argparse.Namespace(lr=0.1),
    }
    torch.save(state, folder / f"rank{rank}.pth")


@pytest.mark.filterwarnings("ignore::shardkeep.CheckpointWarning")
def test_replicas_ties_and_stages_are_merged(store, ranks, run, tmp_path):
    ranks.run(4, _save_odd_parts, tmp_path)
    with pytest.raises(shardkeep.UnsafeValueError, match="Namespace"):
        store.import_(tmp_path, f"{run}/a")
    differing, unsure = store.import_(tmp_path, f"{run}/a", allow_pickle=True).notes
    assert differing.endswith("differ: 'mean'") and "'rank3.pth' is the last" in unsure

    state = store.read(f"{run}/a", allow_pickle=True)
    assert state.pop("arguments").lr == 0.1
    assert [it.tied_to for it in store.inspect(f"{run}/a", keys="tied")] == [None, "tied.0"]
    assert torch.equal(state.pop("tied")[1], weights()["layers.0.w"])
    expected = {"one row": torch.ones(1, 3), "empty": torch.ones(0, 3), "mean": torch.tensor(0.0)}
    assert_same_tensors(state, expected | {f"stage {i}": torch.ones(2) for i in range(2)})


def _save_rows(folder, name):
    torch.save(sharded(weights()), folder / name.format(dist.get_rank()))


@pytest.mark.parametrize(
    ("name", "missing", "cause"),
    [
        ("model_world_size_3_rank_{}.pt", 2, "no such file for rank 2"),
        ("rank_{}.pt", 1, "no such file for rank 1"),
        ("rank_{}.pt", 2, "is a rank's file missing"),
    ],
)
def test_missing_rank_is_noticed(store, ranks, run, tmp_path, name, missing, cause):
    ranks.run(3, _save_rows, tmp_path, name)
    (tmp_path / name.format(missing)).unlink()
    with pytest.raises(shardkeep.InvalidArgumentError, match=cause):
        store.import_(tmp_path, f"{run}/a")


def _save_unmergeable(folder, placement):
    local = torch.full((200, 200), float(dist.get_rank()))
    tensor = DTensor.from_local(local, init_device_mesh("cpu", (2,)), [placement], run_check=False)
    torch.save({"w": tensor}, _own_file(folder, "model"))


@pytest.mark.parametrize(
    ("placement", "cause"),
    [(Replicate(), "differ on 'w'.*--format files"), (Partial(), "no rank has its value")],
)
def test_dtensor_with_no_one_value_is_refused(store, ranks, run, tmp_path, placement, cause):
    ranks.run(2, _save_unmergeable, tmp_path, placement)
    with pytest.raises(shardkeep.InvalidArgumentError, match=cause):
        store.import_(tmp_path, f"{run}/a")


def test_plain_shards_never_pass_for_the_whole(store, run, tmp_path):
    write_files(tmp_path, {f"model_rank_{i}.pt": {"w": torch.full((2,), i)} for i in range(2)})
    with pytest.raises(shardkeep.InvalidArgumentError, match="do not say how to join them"):
        store.import_(tmp_path, f"{run}/a")
