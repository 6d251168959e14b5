"""SIGKILL, on the server or a job at random moments, loses nothing and leaks no space.

SHARDKEEP_SEED replays the choices of a run, though not its timing.
"""

import contextlib
import os
import random
import re
import shutil
import time
from collections import Counter

import pytest

import churn
import shardkeep
from servers import wait_until

pytestmark = pytest.mark.usefixtures("either_channel")

# It lets collection run between the kills.
SHORT_LEASE = "--lease-seconds", "0.05"


def kill_the_server(server, chance, tally, disk_is_a_cache):
    server.kill()
    tally["server kills"] += 1
    if disk_is_a_cache and chance.random() < 0.3:
        shutil.rmtree(server.data_dir)
        tally["disks lost"] += 1
    if chance.random() < 0.2:
        server.launch()
        time.sleep(chance.uniform(0, 0.1))
        server.kill()
        assert server.process.returncode == -9
        tally["kills while starting"] += 1
    server.start(*chance.choice([[], ["--no-same-host"]]))


def check_listing(store, job):
    listed = {it.name: it.step for it in store.list(job.run)}
    for name in job.versions:
        assert listed.get(name) in job.possible(name), name


def check_and_delete(store, job, tally):
    # A save that a killed job left open could still commit.
    for operation in store.status().operations:
        if operation.name in job.versions:
            with contextlib.suppress(shardkeep.NotFoundError):
                store.abort(operation.id)
    for name in job.versions:
        version = churn.version_in(store, name)
        assert version in job.possible(name), name
        if version is not None:
            store.delete(name)
            tally["checked at the end of a job"] += 1


@pytest.mark.parametrize("rounds", [30, pytest.param(1000, marks=pytest.mark.slow)])
def test_kills_lose_nothing_and_leak_nothing(start_server, rounds):
    server = start_server(*SHORT_LEASE, same_host=True)
    kill_at_random(server, rounds, lambda folder: any((server.data_dir / folder).iterdir()))


@pytest.mark.slow
def test_kills_and_lost_disks_lose_nothing_of_a_bucket(start_on_bucket, bucket):
    server = start_on_bucket(*SHORT_LEASE, same_host=True)
    kill_at_random(server, 200, lambda folder: bucket.sizes(f"{folder}/"), disk_is_a_cache=True)


def kill_at_random(server, rounds, has_files, disk_is_a_cache=False):
    seed = int(os.environ.get("SHARDKEEP_SEED", 1 if rounds < 100 else random.getrandbits(32)))
    print(f"SHARDKEEP_SEED={seed}")
    chance = random.Random(seed)
    tally = Counter()
    store = shardkeep.connect(server.address, timeout=120)
    store.save("kills/first", churn.state_of(0))

    def new_job(number, ranks):
        own_chance = random.Random(chance.random())
        return churn.Job(server.address, f"kills/job-{number}", ranks, own_chance, tally)

    jobs = [new_job(f"initial-{number}", ranks) for number, ranks in enumerate([1, 1, 2])]
    killed = []
    try:
        for job in jobs:
            job.begin()
        churn.finish(jobs)
        for number in range(rounds):
            churn.keep_busy(jobs, chance.uniform(0, 0.4))
            if chance.random() < 0.65:
                kill_the_server(server, chance, tally, disk_is_a_cache)
            else:
                killed.append(jobs.pop(chance.randrange(1, 3)))  # The first job lives throughout.
                killed[-1].kill()
                tally["job kills"] += 1
                jobs.append(new_job(number, len(killed[-1].processes)))
            for job in jobs + killed:
                check_listing(store, job)
            if len(killed) > 4:
                check_and_delete(store, killed.pop(0), tally)
        churn.finish(jobs)
    finally:
        for job in jobs:
            job.kill()

    assert store.verify().damage == []
    for job in jobs + killed:
        check_and_delete(store, job, tally)
    assert churn.version_in(store, "kills/first") == 0
    store.delete("kills/first")
    assert store.runs() == []

    def everything_is_reclaimed():
        store.gc()
        return not any(map(has_files, ["packs", "manifests", "tmp"]))

    wait_until(everything_is_reclaimed, "no space is in use")
    assert store.status().pack_bytes == 0
    assert not re.search('level"?[=:]"error"', server.log.read_text())
    server.stop()
    print(dict(sorted(tally.items())))
