"""connect() with a directory."""

import os
import signal
import socket
import struct
from pathlib import Path
from urllib.parse import quote

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardkeep
from compare import assert_same
from servers import wait_until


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


def test_a_directory_that_another_server_has_is_refused(own_server):
    with pytest.raises(shardkeep.UnavailableError, match=str(own_server.data_dir)):
        shardkeep.connect(own_server.data_dir)


def test_a_file_is_not_a_directory(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(shardkeep.UnavailableError, match="file"):
        shardkeep.connect(tmp_path / "file")
