"""A server has its directory to itself, and touches no other that takes its name."""

import os
import shutil
import signal
import subprocess
import time

import pytest
import torch

import shardkeep
from compare import assert_same
from servers import program, wait_until

# What a host sees under NFS's nolock or Lustre's localflock: every lock is its own.
ANOTHER_HOST = """
#include <stdlib.h>
#include <string.h>
#include <fcntl.h>
#include <unistd.h>
#include <sys/syscall.h>
int flock(int fd, int operation) { return 0; }
int gethostname(char* name, size_t size) { strncpy(name, getenv("HOST"), size); return 0; }
int fcntl(int fd, int command, ...) {
  __builtin_va_list rest;
  __builtin_va_start(rest, command);
  return command == F_SETLK ? 0 : syscall(SYS_fcntl, fd, command, __builtin_va_arg(rest, long));
}
"""


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    """Gives the environment of a server on the host of that name."""
    library = tmp_path_factory.mktemp("hosts") / "host.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=ANOTHER_HOST, text=True, check=True)
    return lambda host: os.environ | {"LD_PRELOAD": str(library), "HOST": host}


def contents(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in files}


def rename(directory):
    directory.rename(directory.with_name("old"))


def empty(directory):
    for path in directory.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize("replace", [rename, shutil.rmtree, empty])
def test_a_notebook_cell_that_is_run_twice_keeps_the_second_store(tmp_path, replace):
    directory, stores = tmp_path / "ckpts", []
    for saves in 10, 2:
        if stores:
            replace(directory)
        stores.append(shardkeep.connect(directory, timeout=20))
        for step in range(saves):
            stores[-1].save(f"run/step-{step}", {"w": torch.full((1000,), step + saves)})
    with pytest.raises(shardkeep.FailedPreconditionError, match=r"ckpts.* connect again"):
        stores[0].save("run/late", {})
    for store in stores:
        store.close()
    with shardkeep.connect(directory) as store:
        store.gc()
        assert [it.name for it in store.list("run")] == ["run/step-0", "run/step-1"]
        assert_same(store.read("run/step-1"), {"w": torch.full((1000,), 3)})
    if replace is rename:
        with shardkeep.connect(tmp_path / "old") as store:
            assert_same(store.read("run/step-9"), {"w": torch.full((1000,), 19)})


def test_a_server_whose_directory_is_swapped_stops_and_touches_neither(start_server):
    other, server = start_server(name="other"), start_server()
    for it in other, server:
        shardkeep.connect(it.address).save("run/a", {"w": torch.rand(1000)})
    other.stop()
    store, old = shardkeep.connect(server.address, timeout=1), server.data_dir.with_name("old")
    before = contents(server.data_dir), contents(other.data_dir)
    server.data_dir.rename(old)
    other.data_dir.rename(server.data_dir)
    with pytest.raises((shardkeep.UnavailableError, shardkeep.DeadlineExceededError)):
        store.delete("run/a")
    assert server.process.wait(timeout=30) == 1
    assert f"{server.data_dir}' was removed, replaced" in server.log.read_text()
    assert (contents(old), contents(server.data_dir)) == before


def test_folders_that_were_removed_for_being_empty_are_made_again(own_server):
    store = shardkeep.connect(own_server.address)
    for step in range(2):
        subprocess.run(["find", own_server.data_dir, "-type", "d", "-empty", "-delete"], check=True)
        store.save(f"run/{step}", {"step": step})
    store.gc()
    assert store.read("run/0") == {"step": 0}


def test_without_its_log_a_save_fails_with_the_real_path(own_server):
    shutil.rmtree(own_server.data_dir / "log")
    with pytest.raises(shardkeep.Error, match=f"cannot open {own_server.data_dir}/log") as raised:
        shardkeep.connect(own_server.address).save("run/a", {"step": 1})
    assert not isinstance(raised.value, shardkeep.NotFoundError)


def test_a_second_host_is_refused_where_locks_do_not_span_hosts(start_server, refusal, on_host):
    server = start_server(env=on_host("node-1"))
    assert "on the host 'node-1'" in refusal(env=on_host("node-2"))
    shardkeep.connect(server.address).save("run/a", {"step": 1})
    server.stop()
    assert not (server.data_dir / "owner").exists()


def test_of_hosts_that_start_together_one_serves(tmp_path, on_host):
    command = [program("shardkeep-server"), "--data-dir", tmp_path, "--listen", "127.0.0.1:0"]
    hosts = [subprocess.Popen(command, env=on_host(it), stderr=subprocess.PIPE) for it in "abcd"]
    try:
        wait_until(lambda: sum(it.poll() is not None for it in hosts) == 3, "three have ended")
    finally:
        for host in hosts:
            host.terminate()
    logs = [host.communicate()[1].decode() for host in hosts]
    assert sum("another server is using" in log for log in logs) == 3
    assert sum('event="serving"' in log for log in logs) == 1


def test_a_frozen_host_is_taken_over_and_stops_when_it_thaws(start_server, on_host):
    frozen = start_server(env=on_host("node-1"))
    shardkeep.connect(frozen.address).save("run/a", {"step": 1})
    frozen.process.send_signal(signal.SIGSTOP)
    store = shardkeep.connect(start_server(env=on_host("node-2")).address)
    store.save("run/b", {"step": 2})
    frozen.process.send_signal(signal.SIGCONT)
    assert frozen.process.wait(timeout=30) == 1
    time.sleep(0.3)  # The new server would have missed its claim by now.
    assert [store.read(f"run/{leaf}")["step"] for leaf in "ab"] == [1, 2]
