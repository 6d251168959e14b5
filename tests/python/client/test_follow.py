"""Following a run's commits."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import shardkeep
from observations import WATCHED, scrape
from ranks import results
from servers import wait_until


def save(store, run, *steps):
    for step in steps:
        store.save(f"{run}/step-{step}", {"step": step})


def steps(follower):
    return [info.step for info in follower]


def test_where_it_begins(store, run):
    from_nothing = store.follow(run, wait=0)
    save(store, run, 1, 2, 3)
    assert steps(from_nothing) == [1, 2, 3]
    assert steps(store.follow(run, wait=0)) == [3]
    assert steps(store.follow(run, f"{run}/step-1", wait=0)) == [2, 3]
    assert steps(store.follow(run, f"{run}/latest", wait=0)) == []
    assert steps(store.follow(run, f"{run}/step-1", newest=True, wait=0)) == [3]
    store.tag(f"{run}/step-2", "prod")
    assert steps(store.follow(run, f"{run}/prod", wait=0)) == [3]


def test_it_carries_on_after_a_checkpoint_that_retention_took(store, run):
    save(store, run, 10, 20)
    info = store.info(f"{run}/step-20")
    store.set_retention(run, keep_last=2, keep_every_steps=7)
    save(store, run, 30, 40, 50)
    assert (
        steps(store.follow(run, info, wait=0))
        == steps(store.follow(run, info.name, wait=0))
        == [40, 50]
    )


def test_a_version_keeps_its_place_when_its_name_is_overwritten(store, cli, run):
    save(store, run, 1)
    version = store.latest(run).version
    save(store, run, 2)
    store.save(f"{run}/step-1", {}, overwrite=True, step=3)
    assert steps(store.follow(run, after_version=version, wait=0)) == [2, 3]
    shown = cli("follow", run, "--after-version", version, "--wait", "0.1s")
    assert shown.split() == [f"{run}/step-2", f"{run}/step-1"]


def test_what_it_cannot_follow_is_refused_at_once(store, run):
    save(store, run, 1)
    for after in "step-9", "best":
        with pytest.raises(shardkeep.NotFoundError):
            store.follow(run, f"{run}/{after}")
    for checkpoint in "step-1", "latest":
        with pytest.raises(shardkeep.InvalidArgumentError, match="follow its run"):
            store.follow(f"{run}/{checkpoint}")
    for after in f"{run}/step-1", store.latest(run):
        with pytest.raises(shardkeep.InvalidArgumentError, match="not a checkpoint of other"):
            store.follow("other", after)
    with pytest.raises(shardkeep.InvalidArgumentError, match="wait must be"):
        store.follow(run, wait=-1)


def test_overwrites_and_copies_are_news_but_edits_and_other_runs_are_not(store, run):
    save(store, run, 1)
    follower = store.follow(run, f"{run}/step-1", wait=0.2)
    store.label(f"{run}/step-1", {"score": 1})
    store.tag(f"{run}/step-1", "prod")
    save(store, f"{run}/inner", 2)
    save(store, run, 3)
    assert next(follower).step == 3
    store.save(f"{run}/step-3", {}, overwrite=True)
    store.copy(f"{run}/step-3", f"{run}/best")
    assert [it.name for it in follower] == [f"{run}/step-3", f"{run}/best"]


def test_none_is_missed_across_restarts(own_server):
    store = shardkeep.connect(own_server.address)
    follower = store.follow("run")
    with ThreadPoolExecutor() as pool, store:
        heard = pool.submit(lambda: [next(follower).step for _ in range(12)])
        for first in range(0, 12, 3):
            save(store, "run", first, first + 1)
            own_server.kill() if first % 2 else own_server.stop()
            if first == 6:
                own_server.rebuild()
            own_server.start()
            save(store, "run", first + 2)
        assert heard.result(60) == list(range(12))


def test_a_place_in_another_store_is_refused(store, run, own_server):
    save(store, run, *range(5))
    follower = shardkeep.connect(own_server.address).follow(run, store.latest(run))
    with pytest.raises(shardkeep.FailedPreconditionError, match="was it replaced"):
        next(follower)


def test_waiting_outlasts_the_timeout_but_not_the_server(own_server):
    store = shardkeep.connect(own_server.address, timeout=0.3)
    assert steps(store.follow("run", wait=2)) == []
    follower = store.follow("run", wait=0.1)
    own_server.kill()
    with pytest.raises(shardkeep.UnavailableError):
        next(follower)
    own_server.start()
    save(store, "run", 1)
    assert steps(follower) == [1]


def test_followers_hold_no_threads_and_end_when_the_store_closes(start_server):
    server = start_server(*WATCHED)
    threads = lambda: len(list(Path(f"/proc/{server.process.pid}/task").iterdir()))  # noqa: E731
    store, before = shardkeep.connect(server.address), threads()
    with ThreadPoolExecutor(200) as pool, store:
        followers = [store.follow("run") for _ in range(200)]
        for _ in range(2):
            heard = [pool.submit(next, it, None) for it in followers]
            wait_until(lambda: scrape(server)["followers"] == 200, "all are waiting")
            assert threads() < before + 50
            if not store.latest("run"):
                save(store, "run", 1)
                assert steps(results(heard)) == [1] * 200
    assert results(heard) == [None] * 200
    wait_until(lambda: scrape(server)["followers"] == 0, "the server has let them go")


def test_many_threads_may_connect_at_once(server):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(16) as pool:
            stores = list(pool.map(shardkeep.connect, [server.address] * 200))
    finally:
        sys.setswitchinterval(interval)
    assert [it.address for it in stores] == [server.address] * 200


def test_the_command_prints_each_as_it_comes(cli, store, run):
    save(store, run, 1, 2)
    with cli.start("follow", run) as command:
        assert command.stdout.readline() == f"{run}/step-2\n"
        save(store, run, 3)
        assert command.stdout.readline() == f"{run}/step-3\n"
        command.send_signal(signal.SIGINT)
    assert command.returncode == 130
    lines = cli("follow", run, "--after", f"{run}/step-1", "--wait", "0.1s", "--json").splitlines()
    assert [json.loads(line)["step"] for line in lines] == [2, 3]
    assert (
        cli("follow", f"{run}/", "--after", f"{run}/step-1", "--newest", "--wait", "0.1s")
        == f"{run}/step-3\n"
    )
