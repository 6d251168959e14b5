"""Calls through Debian's nginx, which ends a stream that is quiet in either direction."""

import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardkeep
from random_weights import assert_holds, weights
from seaweed import free_ports
from servers import wait_until
from tools import unpacked

CONFIG = """
daemon off; master_process off; pid {root}/pid; error_log {root}/error.log info;
events {{}}
http {{
  access_log {root}/access.log;
  {paths}
  server {{
    listen 127.0.0.1:{port} http2;
    {settings}
    location / {{ grpc_pass grpc://{server}; }}
  }}
}}
"""
TEMPORARY = "client_body", "fastcgi", "proxy", "scgi", "uwsgi"
AS_DOCUMENTED = "client_max_body_size 0;"
IMPATIENT = "client_body_timeout 2s; grpc_read_timeout 2s;"


@pytest.fixture
def behind_nginx(own_server, tmp_path):
    """Starts nginx with some settings, and gives its address."""
    program, started = unpacked("nginx", "nginx"), []

    def start(settings):
        (port,) = free_ports("127.0.0.1", 1)
        paths = " ".join(f"{it}_temp_path {tmp_path}/{it};" for it in TEMPORARY)
        (config := tmp_path / "nginx.conf").write_text(
            CONFIG.format(
                root=tmp_path, paths=paths, port=port, settings=settings, server=own_server.address
            )
        )
        started.append(subprocess.Popen([program, "-e", tmp_path / "error.log", "-c", config]))
        wait_until(lambda: listens(port), "nginx listens")
        return f"127.0.0.1:{port}"

    yield start
    for process in started:
        process.kill()
        process.wait()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def save_streams(root):
    return (root / "access.log").read_text().count("PlanningService/Save")


def save_with_a_late_rank(address, late_seconds, timeout):
    store = shardkeep.connect(address, timeout=timeout)

    def save(rank):
        time.sleep(rank * late_seconds)
        state = {"w": shardkeep.Shard(torch.tensor([rank]), [2], [rank])}
        store.save("run/a", state, rank=rank, world_size=2, job_id=address)

    list(ThreadPoolExecutor().map(save, range(2)))
    assert store.read("run/a")["w"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("settings", "late_seconds", "timeout"),
    [(IMPATIENT, 3, 5), pytest.param("", 75, 300, marks=pytest.mark.slow)],
)
def test_heartbeats_keep_a_waiting_ranks_stream_open(
    behind_nginx, tmp_path, settings, late_seconds, timeout
):
    save_with_a_late_rank(behind_nginx(settings), late_seconds, timeout)
    assert save_streams(tmp_path) == 2


@pytest.mark.parametrize("setting", ["client_body_timeout", "grpc_read_timeout"])
def test_a_stream_that_it_resets_all_the_same_is_retried(behind_nginx, tmp_path, setting):
    save_with_a_late_rank(behind_nginx(f"{setting} 1s;"), late_seconds=2.5, timeout=300)
    assert save_streams(tmp_path) > 2


def test_tensors_pass_with_the_documented_setting(behind_nginx):
    store, state = shardkeep.connect(behind_nginx(AS_DOCUMENTED)), weights(64)
    store.save("run/a", state)
    assert_holds(store, "run/a", state)


def test_without_it_the_error_says_what_to_change(behind_nginx):
    with pytest.raises(shardkeep.UnavailableError, match="size of a request's body"):
        shardkeep.connect(behind_nginx("")).save("run/a", weights(8))
