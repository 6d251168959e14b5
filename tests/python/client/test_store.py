"""The native interface, from one process."""

import multiprocessing
import os
import pickle
import signal
import socket
import threading
from datetime import datetime, timedelta, timezone

import pytest
import torch

import shardkeep
from compare import assert_same


def small_state(value=1.0):
    return {"model": {"w": torch.full([3, 4], value), "b": torch.full([3], value)}, "step": value}


def test_a_state_loads_in_place_and_reads_without_a_template(store, name):
    store.save(name, small_state(7.0))
    state = small_state(0.0)
    weight = state["model"]["w"]
    store.load(name, state)
    assert state["model"]["w"] is weight
    assert_same(state, small_state(7.0))
    assert_same(store.read(name), small_state(7.0))


def test_an_empty_state_is_a_checkpoint(store, name):
    store.save(name, {})
    assert store.read(name) == {}


def test_a_checkpoint_is_described(store, run):
    report = store.save(f"{run}/step-900", {"w": torch.ones(10)}, labels={"loss": 0.5, "by": "me"})
    info = store.info(f"{run}/latest")
    assert info == report.checkpoint
    assert (info.name, info.step, info.world_size) == (f"{run}/step-900", 900, 1)
    assert (info.entries, info.logical_bytes, info.pinned) == (1, 40, False)
    assert info.labels == {"loss": "0.5", "by": "me"}
    assert abs(datetime.now(timezone.utc) - info.commit_time) < timedelta(minutes=10)
    assert store.save(f"{run}/best", {}).checkpoint.step is None
    assert store.save(f"{run}/v2", {}, step=5).checkpoint.step == 5


def test_latest_and_list_follow_commit_order(store, run):
    assert (store.latest(run), store.list(run)) == (None, [])
    for step in (20, 30, 10):
        store.save(f"{run}/step-{step}", {"step": step})
    assert [info.step for info in store.list(run)] == [20, 30, 10]
    assert store.read(f"{run}/latest") == {"step": 10}
    assert run in store.runs()
    store.delete(f"{run}/step-10")
    assert store.latest(run).step == 30


def test_asking_for_the_latest_of_a_checkpoint_is_not_answered_with_none(store, run, name):
    store.save(name, {})
    with pytest.raises(shardkeep.InvalidArgumentError, match="give its run"):
        store.latest(f"{run}/latest")


def test_a_misspelt_option_is_named(store, name):
    with pytest.raises(TypeError, match=r"^unexpected keyword argument 'overwite'"):
        store.save(name, {}, overwite=True)


def test_an_absent_checkpoint_is_not_found(store, name):
    for call in (store.read, store.info, store.delete, lambda name: store.load(name, {})):
        with pytest.raises(shardkeep.NotFoundError, match=name):
            call(name)


def test_a_name_is_replaced_only_on_request(store, name):
    first = store.save(name, small_state(1.0)).checkpoint
    with pytest.raises(shardkeep.AlreadyExistsError, match=name):
        store.save(name, small_state(2.0))
    assert_same(store.read(name), small_state(1.0))
    assert store.save(name, small_state(3.0), overwrite=True).checkpoint.version > first.version
    assert_same(store.read(name), small_state(3.0))


def test_unchanged_tensors_and_plans_are_not_sent_again(store, run):
    state = {"frozen": torch.rand(1 << 18), "trained": torch.rand(1 << 16)}
    store.save(f"{run}/a", state)
    state["trained"] += 1
    report = store.save(f"{run}/b", state)
    assert (report.sent_bytes, report.reused_bytes, report.plan_cached) == (1 << 18, 1 << 20, True)
    assert store.save(f"{run}/fork/c", state, base=f"{run}/b").sent_bytes == 0
    store.delete(f"{run}/a")
    store.delete(f"{run}/b")
    assert_same(store.read(f"{run}/fork/c"), state)


def test_attached_files_are_kept_apart_from_the_state(store, name):
    files = {"config.json": b"{}", "empty": b"", "big": os.urandom(5 << 20)}
    store.save(name, {"config": {"json": 1}}, files=files)
    assert store.read_files(name) == files
    assert store.read(name) == {"config": {"json": 1}}


def test_keys_fetch_only_their_own_bytes(store, name):
    def state(value):
        model = {"0.w": torch.full([100], value), "1.w": torch.full([50], value)}
        return {"model": model, "optimizer": {"m": torch.full([10_000], value)}}

    store.save(name, state(1.0))
    target = state(0.0)
    report = store.load(name, target, keys="model")
    assert (report.bytes, report.unused) == (600, ["optimizer.m"])
    assert_same(target, {"model": state(1.0)["model"], "optimizer": state(0.0)["optimizer"]})
    assert_same(store.read(name, keys=["*.1.w"]), {"model": {"1.w": torch.ones(50)}})
    for call in (store.read, lambda name, keys: store.load(name, target, keys=keys)):
        with pytest.raises(shardkeep.StateMismatchError, match="modle"):
            call(name, keys="modle")


def test_all_mismatches_are_reported_before_anything_changes(store, name):
    store.save(name, {key: torch.ones(4) for key in ("fine", "shape", "dtype")} | {"n": 1})

    def wrong():
        return {
            "fine": torch.zeros(4),
            "shape": torch.zeros(2, 2),
            "dtype": torch.zeros(4).half(),
            "absent": torch.zeros(1),
            "n": 0,
        }

    state = wrong()
    with pytest.raises(shardkeep.StateMismatchError) as raised:
        store.load(name, state)
    assert raised.value.keys == ["shape", "dtype", "absent"]
    assert_same(state, wrong())


def test_the_report_says_what_a_lenient_load_did(store, name):
    store.save(name, {"w": torch.ones(4), "extra": torch.ones(1)})
    state = {"w": torch.zeros(4).double(), "new": torch.zeros(1)}
    report = store.load(name, state, cast=True, allow_missing=True)
    assert (report.missing, report.unused, report.cast) == (["new"], ["extra"], ["w"])
    assert (report.checkpoint.name, report.bytes) == (name, 16)
    assert report.seconds > 0
    assert_same(state, {"w": torch.ones(4).double(), "new": torch.zeros(1)})


@pytest.mark.parametrize(
    "bad",
    [
        {"name": "no-run"},
        {"name": "run/latest"},
        {"name": "run/../up"},
        {"name": "run/\udc80"},
        {"name": None},
        {"state": [1]},
        {"step": "nine"},
        {"step": 2**70},
        {"labels": {"a": None}},
        {"labels": {"a": "\udc80"}},
        {"labels": ["a"]},
        {"files": {"a": "text"}},
        {"files": ["a"]},
        {"timeout": 0},
        {"timeout": float("nan")},
        {"timeout": "soon"},
        {"rank": 0},
        {"rank": 2, "world_size": 2, "job_id": "j"},
        {"rank": "0", "world_size": "2", "job_id": "j"},
        {"rank": 0, "world_size": 2, "job_id": 7},
        {"rank": 0, "world_size": 2},
        {"rank": 0, "world_size": 1, "alone": True},
    ],
    ids=ascii,
)
def test_bad_arguments_are_refused(store, run, name, bad):
    with pytest.raises(shardkeep.InvalidArgumentError):
        store.save(**{"name": name, "state": {"a": 1}, **bad})
    assert store.list(run) == []


def test_no_server_is_an_error_that_names_the_address():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        # The timeout is longer than a test may take: the error cannot have waited for it.
        with pytest.raises(shardkeep.UnavailableError, match=address):
            shardkeep.connect(address, timeout=3600)


@pytest.mark.parametrize("target", ["ckpt.internal", "s3://bucket/x", "shardkeep://h:1/run/x", 7])
def test_what_is_no_address_never_becomes_a_directory(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(shardkeep.InvalidArgumentError):
        shardkeep.connect(target)
    assert not os.listdir()


def test_the_environment_names_the_default_server(server, monkeypatch):
    monkeypatch.delenv("SHARDKEEP_SERVER", raising=False)
    with pytest.raises(shardkeep.InvalidArgumentError, match="SHARDKEEP_SERVER"):
        shardkeep.connect()
    monkeypatch.setenv("SHARDKEEP_SERVER", server.address)
    assert shardkeep.connect().address == server.address


def test_a_waiting_save_lets_other_threads_run_and_yields_to_ctrl_c(store, run, name):
    # The timer is a Python thread, so it can only fire if the save has let go of the GIL.
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        store.save(name, small_state(), rank=0, world_size=2, job_id=run, timeout=3600)
    assert store.list(run) == []


def test_a_closed_store_refuses_calls(store, name):
    store.close()
    with pytest.raises(shardkeep.FailedPreconditionError, match="closed"):
        store.save(name, {})


def test_a_forked_child_gets_an_error_and_the_parent_carries_on(store, name):
    def child():
        with pytest.raises(shardkeep.FailedPreconditionError, match="fork"):
            store.save(name, {})

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert store.save(name, {}).checkpoint.name == name


def test_errors_survive_pickling():
    error = shardkeep.AbortedError("why", reason="rank_failed", keys=["k"], ranks=[3])
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), "why", vars(error))
