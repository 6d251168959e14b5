"""How the ranks of a real process group find each other."""

import contextlib
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh

import shardkeep
from compare import assert_same
from layouts import LAYOUTS, local_contents

COLLECTIVES = ("all", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send")


@contextlib.contextmanager
def no_collectives():
    """Patches the functions, and the process group's methods that they and DTensor end up in."""
    owners = dist, dist.distributed_c10d, dist.ProcessGroup, dist._functional_collectives
    with contextlib.ExitStack() as stack:
        for owner in owners:
            for name in dir(owner):
                plain = name.removeprefix("_").removeprefix("monitored_").removeprefix("i")
                if plain.startswith(COLLECTIVES) and callable(getattr(owner, name)):
                    stack.enter_context(mock.patch.object(owner, name, side_effect=AssertionError))
        yield


def save_and_load_without_collectives(address, run):
    saved, loaded = LAYOUTS["fsdp2"](seed=0), LAYOUTS["fsdp2"](seed=1)
    mesh = init_device_mesh("cpu", [dist.get_world_size()])
    with no_collectives():
        with pytest.raises(AssertionError):
            dist.barrier()
        store = shardkeep.connect(address)
        chunks = {
            "dtensor": shardkeep.chunk_as_dtensor(torch.ones(5), mesh),
            "sharded": shardkeep.chunk_as_sharded_tensor(torch.ones(5)),
        }
        store.save(f"{run}/chunks", chunks)
        store.async_save(f"{run}/job", saved.native).result()
        store.load(f"{run}/latest", loaded.native)
    assert_same(local_contents(loaded.for_dcp()), local_contents(saved.for_dcp()))


def test_no_collective_is_needed(ranks, store, run):
    ranks.run(3, save_and_load_without_collectives, store.address, run)
    assert_same(store.read(f"{run}/chunks"), {"dtensor": torch.ones(5), "sharded": torch.ones(5)})


def save_in_groups(address, run):
    store, rank = shardkeep.connect(address), dist.get_rank()
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    name, own = f"{run}/group-{rank % 2}", groups[rank % 2]
    store.save(name, {"w": shardkeep.Shard(torch.tensor([rank]), [2], [rank // 2])}, group=own)
    state = {"w": torch.zeros(2, dtype=torch.int64)}
    store.load(name, state, group=own)
    with pytest.raises(shardkeep.InvalidArgumentError, match="not in the given group"):
        store.save(name, {}, group=groups[1 - rank % 2])
    if rank == 3:
        store.save(f"{run}/alone", {"by": rank}, alone=True)
    return state["w"].tolist()


def test_groups_and_lone_ranks_save_by_themselves(ranks, store, run):
    assert ranks.run(4, save_in_groups, store.address, run) == [[0, 2], [1, 3]] * 2
    sizes = {info.name.removeprefix(run): info.world_size for info in store.list(run)}
    assert sizes == {"/group-0": 2, "/group-1": 2, "/alone": 1}


def load_latest_while_a_commit_lands(address, run, interface):
    store, seen = shardkeep.connect(address), []

    def load():
        state = {"step": None}
        if interface == "native":
            store.load(f"{run}/latest", state)
        else:
            dcp.load(state, storage_reader=Reader(f"{run}/latest", server=address))
        seen.append(state["step"])

    def commit():
        store.save(f"{run}/step-2", {"step": 2}, alone=True)
        store.delete(f"{run}/step-1")

    class Reader(shardkeep.Reader):
        def read_metadata(self):
            return in_turn(super().read_metadata) if not seen else super().read_metadata()

    def in_turn(action):
        """Rank 0 acts and then commits, and only then do the others act."""
        if dist.get_rank() == 0:
            result = action()
            commit()
        dist.barrier()
        return result if dist.get_rank() == 0 else action()

    if interface == "native":
        in_turn(load)
    else:
        load()
    load()
    return seen


@pytest.mark.parametrize("interface", ["native", "dcp"])
def test_latest_is_one_checkpoint_for_all_ranks(ranks, store, run, interface):
    store.save(f"{run}/step-1", {"step": 1})
    seen = ranks.run(3, load_latest_while_a_commit_lands, store.address, run, interface)
    assert seen == [[1, 2]] * 3


EVALUATOR = """
import sys, shardkeep
address, run, rank = sys.argv[1:]
store = shardkeep.connect(address)
report = store.load(f"{run}/latest", {}, rank=int(rank), world_size=2, job_id=run)
print(report.checkpoint.step)
"""


def test_a_job_with_a_fixed_id_gets_the_new_latest_each_time_it_runs(store, run):
    store.set_retention(run, keep_last=1)
    for step in 100, 200:
        store.save(f"{run}/step-{step}", {"step": step})
        command = [sys.executable, "-c", EVALUATOR, store.address, run]
        assert [int(subprocess.check_output([*command, rank])) for rank in "01"] == [step, step]


def load_latest_on(address, run, loaders):
    for rank in loaders:
        if dist.get_rank() == rank:
            report = shardkeep.connect(address).load(f"{run}/latest", {}, job_id=run)
        dist.barrier()
    return report.checkpoint.step if dist.get_rank() in loaders else None


def test_a_process_group_never_takes_over_a_load_that_an_earlier_one_left(ranks, store, run):
    store.save(f"{run}/1", {})
    assert ranks.run(2, load_latest_on, store.address, run, [0]) == [1, None]
    store.save(f"{run}/2", {})
    assert ranks.run(2, load_latest_on, store.address, run, [1, 0]) == [2, 2]
