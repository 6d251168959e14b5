import uuid

import pytest

pytest.register_assert_rewrite("command_line", "compare")

import shardkeep  # noqa: E402
from command_line import CommandLine  # noqa: E402
from ranks import Ranks  # noqa: E402
from servers import Server  # noqa: E402


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A server that the tests share. Use the `run` fixture to keep out of each other's way."""
    server = Server(tmp_path_factory.mktemp("server"))
    yield server
    server.stop()


@pytest.fixture
def store(server):
    with shardkeep.connect(server.address, timeout=60) as store:
        yield store


@pytest.fixture
def own_server(tmp_path):
    """A server that the test may kill, restart or damage."""
    server = Server(tmp_path / "server")
    yield server
    server.kill()


@pytest.fixture
def run():
    """The name of a run, in a project that no other test uses."""
    return f"run-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def name(run):
    return f"{run}/step-1"


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks()
    yield pool
    pool.close()


@pytest.fixture
def cli(server):
    """The `shardkeep` command, pointed at the shared server."""
    return CommandLine(server.address)
