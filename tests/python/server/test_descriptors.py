"""A server that runs out of descriptors turns connections away, and recovers by itself."""

import contextlib
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardkeep
from command_line import CommandLine
from observations import WATCHED, events, scrape
from random_weights import assert_holds, weights
from servers import wait_until

LIMIT = 128
STATE = weights(8)


@pytest.fixture
def server(start_server):
    return start_server(*WATCHED, under=("prlimit", f"--nofile={LIMIT}"))


@contextlib.contextmanager
def crowd(server, size):
    host, _, port = server.address.partition(":")
    with contextlib.ExitStack() as sockets:
        yield [sockets.enter_context(socket.create_connection((host, port))) for _ in range(size)]


def set_limit(server, limit):
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (limit, LIMIT))


def test_a_crowd_leaves_room_for_files_and_is_reported(server):
    store = shardkeep.connect(server.address, timeout=20)
    store.save("run/a", STATE)
    with crowd(server, 2 * LIMIT):
        wait_until(lambda: scrape(server)["refused_connections_total"] >= LIMIT, "they are refused")
        figures = scrape(server)
        assert figures["open_descriptors"] < figures["descriptor_limit"] == LIMIT
        store.save("run/b", weights(8, seed=1))  # On the connections that it has.
    shardkeep.connect(server.address).save("other/a", STATE)
    status = store.status()
    assert (status.read_only_reason, status.descriptor_limit) == ("", LIMIT)
    assert f"of {LIMIT}; {status.refused_connections} connections refused" in CommandLine(
        server.address
    )("status")
    assert len(events(server, "refusing connections; raise the limit on open files")) == 1


def test_saves_ride_through_a_shortage_at_any_step_and_the_server_stays_writable(server):
    store = shardkeep.connect(server.address, timeout=60)
    store.save("run/first", STATE)
    with ThreadPoolExecutor() as pool:
        for spare in range(-2, 4):
            set_limit(server, store.status().open_descriptors + spare)
            saving = pool.submit(store.save, f"run/{spare}", {"step": spare})
            time.sleep(0.2)
            set_limit(server, LIMIT)
            assert saving.result().checkpoint.name == f"run/{spare}"
    assert store.status().read_only_reason == ""
    assert_holds(shardkeep.connect(server.address), "run/first", STATE)


def test_the_catalog_outlasts_a_shortage_that_meets_its_flush(server):
    store = shardkeep.connect(server.address, timeout=60)
    store.save("run/a", {"step": 1})
    set_limit(server, 1)
    server.process.terminate()  # Closing the catalog flushes it.
    wait_until(lambda: events(server, "the catalog waits for a descriptor"), "it flushes")
    set_limit(server, LIMIT)
    assert server.process.wait(timeout=30) == 0
    assert not events(server, "stopped with work unfinished")
    assert list((server.data_dir / "catalog").glob("*.sst"))


@pytest.mark.slow
def test_connections_with_no_call_are_closed_and_their_clients_carry_on(server):
    before = scrape(server)["open_descriptors"]
    store = shardkeep.connect(server.address)
    store.save("run/a", STATE)
    with crowd(server, 20):
        assert scrape(server)["open_descriptors"] > before
        wait_until(lambda: scrape(server)["open_descriptors"] <= before + 1, "they close", 120)
    store.save("other/a", STATE)
