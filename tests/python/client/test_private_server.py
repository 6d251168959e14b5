"""connect() with a directory."""

import fcntl
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import quote

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardkeep
from compare import assert_same
from servers import program, wait_until


def server_pid(store):
    with socket.socket(socket.AF_UNIX) as peer:
        peer.connect(store.address.removeprefix("unix:"))
        return struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


def wait_for_exit(pid):
    def gone():
        try:
            return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return True

    wait_until(gone, "the server exits")


def test_the_server_lasts_until_its_last_store_closes_and_the_data_beyond(tmp_path, name):
    directory = tmp_path / ("a long name " * 10) / "ckpts"
    first, second = shardkeep.connect(directory), shardkeep.connect(str(directory))
    pid = server_pid(first)
    assert server_pid(second) == pid
    first.close()
    second.save(name, {"step": 1})
    second.close()
    wait_for_exit(pid)
    with shardkeep.connect(directory) as store:
        assert store.read(name) == {"step": 1}


def test_a_pending_save_outlives_a_dropped_store(tmp_path, name):
    store = shardkeep.connect(tmp_path)
    pid, future = server_pid(store), store.async_save(name, {"w": torch.ones(10_000_000)})
    del store
    assert future.result().checkpoint.name == name
    wait_for_exit(pid)


def test_connecting_while_the_server_is_on_its_way_out_works(tmp_path, run):
    for step in range(8):
        with shardkeep.connect(tmp_path) as store:
            assert len(store.list(run)) == step
            store.save(f"{run}/{step}", {})


def save_privately_and_die(directory, name):
    store, rank = shardkeep.connect(directory), dist.get_rank()
    store.save(name, {"w": shardkeep.Shard(torch.tensor([rank]), [3], [rank])})
    (directory / f"pid-{rank}-{server_pid(store)}").touch()
    wait_until(lambda: len(list(directory.glob("pid-*"))) == 3, "all have saved")
    os.kill(os.getpid(), signal.SIGKILL)


def test_ranks_share_one_server_that_goes_when_they_are_killed(ranks, tmp_path, name):
    ranks.run(3, save_privately_and_die, tmp_path, name, dying=range(3))
    (pid,) = {path.name.split("-")[2] for path in tmp_path.glob("pid-*")}
    wait_for_exit(pid)
    with shardkeep.connect(tmp_path) as store:
        assert_same(store.read(name), {"w": torch.arange(3)})


def save_through_dcp(directory, name):
    dcp.save({"step": 1}, storage_writer=shardkeep.Writer(name, server=directory))
    state, url = {"step": 0}, f"shardkeep://{quote(str(directory), safe='')}/{name}"
    dcp.load(state, storage_reader=shardkeep.Reader(url))
    assert state == {"step": 1}


def test_the_dcp_plug_ins_take_a_directory(ranks, tmp_path, name):
    ranks.run(2, save_through_dcp, tmp_path, name)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGUSR1])
def test_the_last_save_succeeds_after_the_jobs_signal_has_ended_the_server(tmp_path, run, number):
    state = {"w": torch.rand(1 << 24)}
    with shardkeep.connect(tmp_path, timeout=20) as store:
        store.save(f"{run}/1", {"step": 1})
        pending = store.async_save(f"{run}/2", state)
        os.kill(pid := server_pid(store), number)
        store.save(f"{run}/3", {"step": 3})
        wait_for_exit(pid)
        assert pending.result().checkpoint.name == f"{run}/2"
        assert_same(store.read(f"{run}/2"), state)
        assert store.read(f"{run}/latest") == {"step": 3}
        pid = server_pid(store)
    wait_for_exit(pid)


def test_a_save_waits_for_a_server_that_is_slow_to_close_its_store(tmp_path, name):
    with shardkeep.connect(tmp_path, timeout=30) as store, (tmp_path / "lock").open() as lock:
        os.kill(server_pid(store), signal.SIGKILL)
        fcntl.flock(lock, fcntl.LOCK_EX)
        saving = store.async_save(name, {"step": 1})
        time.sleep(2.5)  # Longer than a new server waits by itself.
        fcntl.flock(lock, fcntl.LOCK_UN)
        assert saving.result().checkpoint.name == name


SAVES_IN_A_HANDLER = """
import os, signal, sys, shardkeep
directory, slow_server = sys.argv[1:]
shardkeep._calls.private_server.find_program = lambda _: slow_server
store = shardkeep.connect(directory, timeout=10)
signal.signal(signal.SIGTERM, lambda *_: store.save("run/last", {}))
os.kill(int(open(f"{directory}/pid").read()), signal.SIGKILL)
open(f"{directory}/signal", "w").close()
print(store.latest("run").name)
"""


def test_a_signals_handler_can_save_while_its_thread_starts_the_server(tmp_path):
    (slow := tmp_path / "slow-server").write_text(
        "#!/bin/sh\necho $$ >../pid\n[ -e ../signal ] && kill $PPID && sleep 0.5\n"
        f'exec {program("shardkeep-server")} "$@"\n'
    )
    slow.chmod(0o700)
    command = [sys.executable, "-c", SAVES_IN_A_HANDLER, tmp_path / "ckpts", slow]
    assert subprocess.check_output(command, text=True, timeout=60) == "run/last\n"


def save_after_the_server_is_killed(directory, name):
    store, rank = shardkeep.connect(directory, timeout=20), dist.get_rank()
    pid = server_pid(store)
    dist.barrier()
    if rank == 0:
        os.kill(pid, signal.SIGKILL)
    dist.barrier()
    with store:
        store.save(name, {"w": shardkeep.Shard(torch.tensor([rank]), [3], [rank])})


def test_ranks_that_miss_their_server_together_start_one_again(ranks, tmp_path, name):
    ranks.run(3, save_after_the_server_is_killed, tmp_path, name)
    with shardkeep.connect(tmp_path) as store:
        assert_same(store.read(name), {"w": torch.arange(3)})


def test_a_server_that_is_started_again_waits_for_interrupted_calls(tmp_path, name):
    with shardkeep.connect(tmp_path) as store:
        store.save(name, {"step": 1})
        os.kill(server_pid(store), signal.SIGKILL)
        store.delete(name)
        time.sleep(1.5)  # It would have collected by now.
        assert len(list((tmp_path / "packs").iterdir())) == 1
        pid = server_pid(store)
    wait_for_exit(pid)
    assert not list((tmp_path / "packs").iterdir())


def test_a_server_that_cannot_start_again_fails_the_call_with_its_reason(tmp_path, name):
    with shardkeep.connect(tmp_path) as store:
        store.save(name, {"step": 1})
        os.kill(pid := server_pid(store), signal.SIGKILL)
        wait_for_exit(pid)
        shutil.rmtree(tmp_path / "log")
        with pytest.raises(shardkeep.UnavailableError, match="packs but no log"):
            store.read(name)


def test_the_dcp_plug_ins_follow_a_directory_that_is_made_anew(tmp_path, name):
    for _ in range(2):
        save_through_dcp(tmp_path / "ckpts", name)
        shutil.rmtree(tmp_path / "ckpts")


def test_a_directory_that_another_server_has_is_refused(own_server):
    with pytest.raises(shardkeep.UnavailableError, match=str(own_server.data_dir)):
        shardkeep.connect(own_server.data_dir)


def test_a_file_is_not_a_directory(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(shardkeep.UnavailableError, match="file"):
        shardkeep.connect(tmp_path / "file")
