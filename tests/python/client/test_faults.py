"""Ranks, jobs, servers and disks that fail: a checkpoint is whole or absent, and never mixed."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardkeep
from compare import assert_same
from interruptions import held_while_sending, interruptible, while_sending
from ranks import results, save_as_ranks
from servers import wait_until


def share(rank, value, world_size=3):
    return {"w": shardkeep.Shard(interruptible(value), [4 * world_size], [4 * rank])}


def whole(value, world_size=3):
    return {"w": torch.full([4 * world_size], complex(value)).conj()}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def overwrite_while_rank_1_fails(address, name, fault):
    store, rank = shardkeep.connect(address), dist.get_rank()
    store.save(name, share(rank, 1))
    if rank == 1 and fault == "never arrives":
        return None

    def stall():  # It stays connected and keeps answering. It only makes no progress.
        wait_until(lambda: all(it.name != name for it in store.status().operations), "it fails")

    action = die if fault == "dies" else stall
    with while_sending(action if rank == 1 else lambda: None):
        with pytest.raises(shardkeep.Error) as raised:
            store.save(name, share(rank, 2), overwrite=True, timeout=5)
        return raised.value


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("never arrives", "ranks_missing"), ("stalls", "ranks_stalled"), ("dies", "ranks_stalled")],
)
def test_a_failing_rank_is_named_and_the_old_checkpoint_stays(ranks, store, name, fault, reason):
    dying = [1] if fault == "dies" else []
    errors = ranks.run(3, overwrite_while_rank_1_fails, store.address, name, fault, dying=dying)
    for error in errors[0], errors[2]:
        assert isinstance(error, shardkeep.DeadlineExceededError), error
        assert (error.reason, error.ranks) == (reason, [1])
        assert "rank 1" in str(error)
    assert_same(store.read(name), whole(1))


def test_one_ranks_own_error_reaches_the_others_without_a_timeout(store, run, name):
    states = [{"hook": None}, {"hook": lambda: None}, {"hook": None}]
    errors = [f.exception() for f in save_as_ranks(store, name, states, timeout=60)]
    assert isinstance(errors[1], shardkeep.InvalidArgumentError)
    for error in errors[0], errors[2]:
        assert isinstance(error, shardkeep.AbortedError)
        assert (error.reason, error.ranks) == ("rank_failed", [1])
        assert str(errors[1]) in str(error)
    assert store.list(run) == []


@pytest.mark.parametrize("failing_rank_is", ["first", "first by far", "last"])
def test_that_error_is_what_they_hear_whatever_the_options_and_order(store, name, failing_rank_is):
    def save(rank, hook):
        options = {"overwrite": True, "step": 7, "world_size": 2, "job_id": "job"}
        return pool.submit(store.save, name, {"hook": hook}, rank=rank, **options)

    store.save(name, {"hook": None})
    with ThreadPoolExecutor() as pool:
        if failing_rank_is == "last":
            healthy = save(0, None)
            wait_until(lambda: any(it.name == name for it in store.status().operations), "it joins")
        own_error = save(1, lambda: None).exception()
        if failing_rank_is != "last":
            # Longer than the failing rank itself waits for the server.
            time.sleep(6 if failing_rank_is == "first by far" else 0)
            healthy = save(0, None)
    assert healthy.exception().reason == "rank_failed"
    assert str(own_error) in str(healthy.exception())


def test_an_error_in_mid_transfer_reaches_the_others(store, run, name):
    states = [{"a": torch.ones(1)}, {"b": interruptible(1)}]
    with while_sending(lambda: 1 / 0):
        errors = [f.exception() for f in save_as_ranks(store, name, states, timeout=60)]
    assert isinstance(errors[1], ZeroDivisionError)
    assert isinstance(errors[0], shardkeep.AbortedError)
    assert "division by zero" in str(errors[0])
    assert store.list(run) == []


@pytest.mark.parametrize("overwrite", [False, True])
def test_of_two_jobs_that_save_to_one_name_at_once_one_wins_whole(store, name, overwrite):
    def job(value):
        states = [share(rank, value) for rank in range(3)]
        return [f.exception() for f in save_as_ranks(store, name, states, overwrite=overwrite)]

    all_sending = threading.Barrier(6)
    with while_sending(lambda: all_sending.wait(60)), ThreadPoolExecutor() as pool:
        errors = dict(zip((1, 2), pool.map(job, (1, 2)), strict=True))
    (winner,) = (value for value in errors if errors[value] == [None] * 3)
    expected = shardkeep.AbortedError if overwrite else shardkeep.AlreadyExistsError
    assert [type(error) for error in errors[3 - winner]] == [expected] * 3
    assert_same(store.read(name), whole(winner))


def two_attempts_under_one_job_id(address, name, folder):
    """Processes 0 and 1 are the first attempt. Rank 1 of that dies, while its rank 0 lives on."""
    attempt, rank = divmod(dist.get_rank(), 2)
    who = {"rank": rank, "world_size": 2, "job_id": name}
    store = shardkeep.connect(address, timeout=60)

    def crash():
        (folder / "crashed").touch()
        die()

    if attempt == 0:
        with while_sending(crash if rank == 1 else lambda: None):
            with pytest.raises(shardkeep.AbortedError) as raised:
                store.save(name, share(rank, 1, 2), **who)
            (folder / "aborted").touch()
            return raised.value.reason
    # The new rank 1 comes first, and finds the old rank 0 waiting for just such a rank.
    wait_until((folder / ("crashed" if rank == 1 else "aborted")).exists, "its turn")
    return store.save(name, share(rank, 2, 2), **who).checkpoint.name


def test_a_job_restarted_in_mid_save_never_mixes_its_attempts(ranks, store, name, tmp_path):
    outcomes = ranks.run(4, two_attempts_under_one_job_id, store.address, name, tmp_path, dying=[1])
    assert outcomes == ["job_restarted", None, name, name]
    assert_same(store.read(name), whole(2, 2))


@pytest.mark.usefixtures("either_channel")
def test_a_save_rides_through_a_restart_of_the_server(own_server, name):
    store = shardkeep.connect(own_server.address, timeout=60)
    states = [share(rank, 5) for rank in range(3)]
    with ThreadPoolExecutor() as pool, held_while_sending() as (reached, release):
        saving = pool.submit(save_as_ranks, store, name, states)
        assert reached.wait(60)
        own_server.kill()
        release.set()
        own_server.start()
        results(saving.result())
    assert_same(store.read(name), whole(5))


@pytest.mark.usefixtures("either_channel")
def test_a_flipped_bit_is_an_error_that_names_the_key(own_server, name):
    state = {"intact": torch.randn(1000), "damaged": torch.randn(1000)}
    store = shardkeep.connect(own_server.address, timeout=60)
    store.save(name, state)
    own_server.stop()
    own_server.flip_a_bit_of(state["damaged"])
    own_server.start()
    with pytest.raises(shardkeep.DataLossError, match="damaged") as raised:
        store.read(name)
    assert raised.value.keys == ["damaged"]
    assert_same(store.read(name, keys="intact"), {"intact": state["intact"]})


def resume_and_save_in_two_attempts(address, run):
    """Processes 0 and 1 are the first attempt, and 2 and 3 the second."""
    attempt, rank = divmod(dist.get_rank(), 2)
    who, state = {"rank": rank, "world_size": 2, "job_id": run}, {"step": None}
    store = shardkeep.connect(address, timeout=20)
    for turn in range(2):
        if turn == attempt:
            store.load(f"{run}/latest", state, **who)
            store.save(f"{run}/last", {"step": state["step"] + 1}, overwrite=True, **who)
        dist.barrier()
    return state["step"]


def test_a_restarted_job_is_not_given_the_answers_of_its_last_attempt(ranks, store, run):
    store.save(f"{run}/first", {"step": 0})
    assert ranks.run(4, resume_and_save_in_two_attempts, store.address, run) == [0, 0, 1, 1]
    assert store.read(f"{run}/last") == {"step": 2}


def overwrite_through_dcp_while_rank_1_dies(url):
    rank = dist.get_rank()
    dcp.save(share(rank, 1, 2), storage_writer=shardkeep.Writer(url))
    # DCP's own collective then fails too, and that is the error which comes out.
    with while_sending(die if rank == 1 else lambda: None), pytest.raises(RuntimeError):
        dcp.save(share(rank, 2, 2), storage_writer=shardkeep.Writer(url, timeout=5))


def test_a_rank_that_dies_in_the_writer_leaves_the_old_checkpoint(ranks, server, store, name):
    ranks.run(2, overwrite_through_dcp_while_rank_1_dies, server.url(name), dying=[1])
    assert_same(store.read(name), whole(1, 2))
