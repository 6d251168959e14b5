"""`shardkeep-server backup`, and serving what it made."""

import fcntl
import os
import random
import shutil
import signal
import subprocess
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import churn
import shardkeep
from servers import Server, program, wait_until


def back_up(server, destination):
    command = [program("shardkeep-server"), "backup", "--data-dir", server.data_dir, destination]
    return subprocess.run(command, capture_output=True, text=True)


def test_backups_taken_beside_saves_and_collection_are_whole(start_server, tmp_path):
    server = start_server("--lease-seconds", "0.01")
    store = shardkeep.connect(server.address)
    store.save("backup/first", churn.state_of(0))
    store.pin("backup/first")
    jobs = [
        churn.Job(server.address, f"backup/{n}", 1, random.Random(n), Counter()) for n in (0, 1)
    ]
    try:
        for job in jobs:
            job.begin()
        churn.finish(jobs)
        with ThreadPoolExecutor(1) as pool:
            for number in range(8):
                (tmp_path / str(number)).mkdir()
                done = pool.submit(back_up, server, tmp_path / f"{number}/data")
                while not done.done():
                    churn.keep_busy(jobs, 0.1)
                assert done.result().returncode == 0, done.result().stderr
    finally:
        for job in jobs:
            job.kill()
    server.kill()
    shutil.rmtree(server.data_dir)

    for number in range(8):
        restored = start_server("--lease-seconds", "0.01", name=str(number))
        store = shardkeep.connect(restored.address)
        store.gc()
        assert store.info("backup/first").pinned
        for checkpoint in (it for run in store.runs() for it in store.list(run)):
            assert churn.version_in(store, checkpoint.name) == (checkpoint.step or 0)
        restored.stop()


@pytest.fixture
def other_disk(tmp_path):
    if os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("needs two file systems")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def test_a_backup_that_collection_overtakes_catches_up(own_server, other_disk):
    store = shardkeep.connect(own_server.address)
    store.save("run/a", churn.state_of(1))
    # A lease makes the backup wait when it opens this file to copy it.
    signal.signal(signal.SIGIO, lambda *_: None)
    with ThreadPoolExecutor(1) as pool, (own_server.data_dir / "packs/gate").open("w") as gate:
        fcntl.fcntl(gate, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        done = pool.submit(back_up, own_server, other_disk / "data")
        wait_until(lambda: fcntl.fcntl(gate, fcntl.F_GETLEASE) != fcntl.F_WRLCK, "it is there")
        store.save("run/a", churn.state_of(100), overwrite=True)
        store.gc()
        assert not (other_disk / "data").exists()
    assert done.result().returncode == 0, done.result().stderr

    restored = Server(other_disk)
    try:
        assert churn.version_in(shardkeep.connect(restored.address), "run/a") == 100
    finally:
        restored.stop()


def test_a_backup_replaces_nothing(own_server, tmp_path):
    (tmp_path / "next.partial").mkdir()
    assert "new directory" in back_up(own_server, own_server.data_dir).stderr
    assert "next.partial: File exists" in back_up(own_server, f"{tmp_path}/next/").stderr
    assert "No such file" in back_up(own_server, tmp_path / "a/b").stderr
    assert sorted(it.name for it in tmp_path.iterdir()) == ["next.partial", "server"]
