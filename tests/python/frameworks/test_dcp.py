"""Writer and Reader under DCP's entry points and options."""

import argparse

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys
from torch.distributed.device_mesh import init_device_mesh

import shardkeep
from compare import assert_same
from shardkeep import PerRank, Reader, Writer

WHOLE = torch.arange(30.0).view(10, 3)


def chunked(whole, group=None):
    return shardkeep.chunk_as_sharded_tensor(whole, group)


def failure_of(call, *args, **kwargs):
    """The exception that DCP wrapped, on the lowest rank that had one."""
    with pytest.raises(dcp.CheckpointException) as raised:
        call(*args, **kwargs)
    return raised.value.failures[min(raised.value.failures)][0]


def test_the_writer_overwrites_unless_told_not_to(server, store, name):
    url = server.url(name)
    for step in 1, 2:
        dcp.save({"step": step}, storage_writer=Writer(url, labels={"by": "dcp"}))
    error = failure_of(dcp.save, {"step": 3}, storage_writer=Writer(url, overwrite=False))
    assert isinstance(error, shardkeep.AlreadyExistsError)
    assert (store.read(name), store.info(name).labels) == ({"step": 2}, {"by": "dcp"})


def test_checkpoint_id_names_the_checkpoint(server, store, run):
    writer, reader, state = Writer(), Reader(server=server.address), {"step": 0}
    dcp.save({"step": 1}, storage_writer=writer, checkpoint_id=server.url(f"{run}/1"))
    dcp.save({"step": 2}, storage_writer=writer, checkpoint_id=f"{run}/2")
    for step in 1, 2:
        dcp.load(state, storage_reader=reader, checkpoint_id=f"{run}/{step}")
        assert state == {"step": step}
    assert isinstance(failure_of(dcp.save, {}, storage_writer=Writer()), shardkeep.Error)


def test_an_absent_checkpoint_keeps_its_error(server, name):
    error = failure_of(dcp.load, {"step": 0}, storage_reader=Reader(server.url(name)))
    assert isinstance(error, shardkeep.NotFoundError)


def test_awkward_tensors_and_keys_come_back(server, name):
    def state(value):
        tied = torch.full([2], value)
        return {
            "conjugate": torch.full([2], value * 1j).conj(),
            "channels_last": torch.full([1, 2, 3, 4], value).to(memory_format=torch.channels_last),
            "scalar": torch.tensor(value),
            "empty": torch.ones(0, 3),
            "tied": [tied, tied],
            "numbered": {0: value, 1: torch.full([1], value)},
            "权.重": (value, "text"),
            "losses": [0.5] * int(value),
        }

    dcp.save(state(5.0), storage_writer=Writer(server.url(name)))
    target = state(1.0)
    dcp.load(target, storage_reader=Reader(server.url(name)))
    assert_same(target, state(5.0))


def test_the_reader_casts_with_a_warning_but_never_overflows(server, store, name):
    store.save(name, {"small": torch.ones(2), "large": torch.tensor([70000.0])})
    state = {"small": torch.zeros(2).half()}
    with pytest.warns(shardkeep.CheckpointWarning, match="'small' from torch.float32"):
        dcp.load(state, storage_reader=Reader(server.url(name)))
    assert_same(state, {"small": torch.ones(2).half()})
    state = {"large": torch.zeros(1).half()}
    error = failure_of(dcp.load, state, storage_reader=Reader(server.url(name)))
    assert (type(error), error.keys) == (shardkeep.StateMismatchError, ["large"])


def test_the_reader_unpickles_only_when_allowed(server, name):
    args, state = argparse.Namespace(lr=0.1), {"args": None}
    with pytest.warns(shardkeep.CheckpointWarning, match="allow_pickle"):
        dcp.save({"args": args}, storage_writer=Writer(server.url(name)))
    error = failure_of(dcp.load, state, storage_reader=Reader(server.url(name)))
    assert isinstance(error, shardkeep.UnsafeValueError)
    dcp.load(state, storage_reader=Reader(server.url(name), allow_pickle=True))
    assert state == {"args": args}


def test_dcp_can_load_without_a_template(server, store, name):
    state = {"model": {"fc.w": WHOLE}, "groups": [{"lr": 0.1}], "step": 3}
    store.save(name, state)
    assert_same(_load_state_dict_from_keys(storage_reader=Reader(server.url(name))), state)


def test_a_flipped_bit_is_an_error_in_the_reader(own_server, name):
    state = {"w": torch.randn(1000)}
    dcp.save(state, storage_writer=Writer(own_server.url(name)))
    own_server.stop()
    own_server.flip_a_bit_of(state["w"])
    own_server.start()
    error = failure_of(dcp.load, state, storage_reader=Reader(own_server.url(name)))
    assert (type(error), error.keys) == (shardkeep.DataLossError, ["w"])


def save_chunks(url, options):
    mesh = init_device_mesh("cpu", [dist.get_world_size()])
    state = {"sharded": chunked(WHOLE), "dtensor": shardkeep.chunk_as_dtensor(WHOLE, mesh)}
    return dcp.save(state, storage_writer=Writer(url), **options)


def load_chunks(url):
    state = {key: chunked(torch.zeros_like(WHOLE)) for key in ("sharded", "dtensor")}
    dcp.load(state, storage_reader=Reader(url))
    for tensor in state.values():
        assert_same(tensor.local_tensor(), chunked(WHOLE).local_tensor())


def test_a_save_returns_metadata_that_describes_the_whole_checkpoint(ranks, server, name):
    for metadata in ranks.run(2, save_chunks, server.url(name), {}):
        sizes = {key: entry.size for key, entry in metadata.state_dict_metadata.items()}
        assert sizes == {"sharded": WHOLE.shape, "dtensor": WHOLE.shape}


def test_a_save_without_collectives_still_reshards(ranks, server, name):
    ranks.run(4, save_chunks, server.url(name), {"use_collectives": False})
    ranks.run(3, load_chunks, server.url(name))


def save_with_cached_plans(url):
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    for step, dtype in enumerate([torch.bfloat16, torch.bfloat16, torch.float32]):
        state = {"w": chunked((WHOLE / 7 + step).to(dtype)), "step": step}
        dcp.save(state, storage_writer=Writer(f"{url}/{step}"), planner=planner)


def test_plan_caching_follows_new_values_and_dtypes(ranks, server, store, run):
    ranks.run(2, save_with_cached_plans, server.url(run))
    assert_same(store.read(f"{run}/1"), {"w": (WHOLE / 7 + 1).bfloat16(), "step": 1})
    assert_same(store.read(f"{run}/2"), {"w": WHOLE / 7 + 2, "step": 2})


def save_in_part_of_the_world(url):
    rank, group = dist.get_rank(), dist.new_group([1, 2])
    if rank == 0:
        options, writer, reader = {"no_dist": True}, Writer(f"{url}/alone"), Reader(f"{url}/alone")
        state = {"w": WHOLE}
    else:
        options = {"process_group": group}
        writer, reader = Writer(f"{url}/group"), Reader(f"{url}/group")
        state = {"w": shardkeep.Shard(WHOLE[rank * 5 - 5 : rank * 5], (10, 3), (rank * 5 - 5, 0))}
    dcp.save(state, storage_writer=writer, **options)
    loaded = {"w": torch.zeros_like(WHOLE)}
    dcp.load(loaded, storage_reader=reader, **options)
    assert_same(loaded, {"w": WHOLE})


def test_no_dist_and_sub_groups_leave_the_other_ranks_out(ranks, server, store, run):
    ranks.run(3, save_in_part_of_the_world, server.url(run))
    assert [store.info(f"{run}/{leaf}").world_size for leaf in ("alone", "group")] == [1, 2]


def save_in_the_background(url, kind):
    writer, rank = Writer(), dist.get_rank()
    for step in range(2):
        whole = WHOLE + step
        state = {
            "sharded": chunked(whole),
            "flat": shardkeep.FlatShard(whole.view(-1)[rank * 15 :][:15], (10, 3), rank * 15),
            "conjugate": (whole * 1j).conj(),
            "own": PerRank(torch.tensor(rank)),
        }
        future = dcp.async_save(
            state,
            storage_writer=writer,
            checkpoint_id=f"{url}/{step}",
            async_checkpointer_type=state_dict_saver.AsyncCheckpointerType(kind),
        )
        for tensor in (
            whole,
            state["sharded"].local_tensor(),
            state["conjugate"],
            state["own"].value,
        ):
            tensor.fill_(-1)
        future.result()
    dcp._async_process_executor._CHECKPOINT_PROCESS = None  # Ends DCP's helper.


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_async_save_writes_the_state_as_it_was(ranks, server, store, run, kind):
    ranks.run(2, save_in_the_background, server.url(run), kind)
    for step in range(2):
        whole = WHOLE + step
        own = {0: torch.tensor(0), 1: torch.tensor(1)}
        expected = {"sharded": whole, "flat": whole, "conjugate": (whole * 1j).conj(), "own": own}
        assert_same(store.read(f"{run}/{step}"), expected)


def save_and_load_state_that_differs(url):
    rank = dist.get_rank()
    with pytest.warns(shardkeep.CheckpointWarning, match="'pos'"):
        state = {"pos": 100 + rank, "epoch": rank, "rng": PerRank(torch.ones(rank))}
        dcp.save(state, storage_writer=Writer(url))
    state = {"pos": 0, "epoch": 0, "rng": PerRank()}
    dcp.load(state, storage_reader=Reader(url))
    return state["pos"], state["epoch"], len(state["rng"].value)


def test_ranks_get_back_their_own_values_or_all_those_of_the_lowest(ranks, server, name):
    loaded = ranks.run(4, save_and_load_state_that_differs, server.url(name))
    assert loaded == [(100 + rank, rank, rank) for rank in range(4)]
    state = {"pos": 0, "epoch": 9}
    with pytest.warns(shardkeep.CheckpointWarning, match="lowest rank"):
        dcp.load(state, storage_reader=Reader(server.url(name)))
    assert state == {"pos": 100, "epoch": 0}
    error = failure_of(dcp.load, {"rng": PerRank()}, storage_reader=Reader(server.url(name)))
    assert (type(error), error.keys) == (shardkeep.StateMismatchError, ["rng"])


def save_what_ranks_disagree_on(url):
    theirs = [torch.ones(4).half(), torch.ones(5)]
    states = [{"w": tensor if dist.get_rank() else torch.ones(4)} for tensor in theirs]
    errors = [failure_of(dcp.save, state, storage_writer=Writer(url)) for state in states]
    return [(error.reason, error.keys) for error in errors]


def test_ranks_that_disagree_on_a_dtype_or_shape_are_refused(ranks, server, store, run, name):
    errors = ranks.run(2, save_what_ranks_disagree_on, server.url(name))
    assert errors == [[("ranks_disagree", ["w"])] * 2] * 2
    assert store.list(run) == []


def test_what_dcp_leaves_unloaded_for_lack_of_room_is_a_warning(server, name):
    model = torch.nn.Linear(2, 2)
    trained, fresh = (torch.optim.AdamW(model.parameters()) for _ in range(2))
    model(torch.ones(2)).sum().backward()
    trained.step()
    saved = {"optimizer": trained, "history": [{"loss": 2}, {"loss": 1}], "unwanted": {"a": 1}}
    dcp.save(saved, storage_writer=Writer(server.url(name)))
    state = {"optimizer": fresh, "history": [{"loss": 0}]}
    with pytest.warns(shardkeep.CheckpointWarning, match=r"in 'history', 'optimizer.state' than"):
        dcp.load(state, storage_reader=Reader(server.url(name)))


def test_an_empty_dict_is_not_taken_for_the_format_of_pytorch_2_3(server, store, name):
    store.save(name, {"empty": {}, "trainer": {"step": 3}})
    state, planner = {"empty": {}, "trainer": {"step": 0}}, dcp.DefaultLoadPlanner()
    dcp.load(state, storage_reader=Reader(server.url(name)), planner=planner)
    assert state == {"empty": {}, "trainer": {"step": 3}}
    assert list(planner.metadata.state_dict_metadata) == ["empty", "trainer.step"]


def test_dcps_plan_cache_keeps_the_true_plan(server, name):
    class Planner(dcp.DefaultSavePlanner):
        """The cache goes by the name of the class."""

    planner = Planner(enable_plan_caching=True)
    dcp.save({"w": WHOLE}, storage_writer=Writer(server.url(name)), planner=planner)
    (plan,) = planner._cached_global_plan["Planner"]
    assert [item.index.fqn for item in plan.items] == ["w"]
