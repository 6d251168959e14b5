import os
import shutil
import signal
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.register_assert_rewrite("command_line", "compare")

import shardkeep  # noqa: E402
from ceph import Ceph  # noqa: E402
from certificates import issue_all  # noqa: E402
from command_line import CommandLine  # noqa: E402
from gateways import Gateway  # noqa: E402
from observations import WATCHED  # noqa: E402
from ranks import Ranks  # noqa: E402
from s3_proxy import S3Proxy  # noqa: E402
from seaweed import MISSING, Seaweed, environment, find_weed  # noqa: E402
from servers import Server, program  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--ceph", action="store_true", help="keep buckets in Ceph, not SeaweedFS")


def pytest_configure():
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    # A shell's background job starts with SIGINT ignored, and would pass that on to the commands
    # that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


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


@pytest.fixture(params=["direct", "grpc"])
def either_channel(request, monkeypatch):
    """Runs a test twice: with the direct channel, and with new servers that have only gRPC."""
    monkeypatch.setattr(Server, "has_direct_channel", request.param == "direct")


@pytest.fixture
def start_server(tmp_path):
    """Starts a server with some flags. Calls with the same `name` share a data directory."""
    started = []

    def start(*flags, name="server", **options):
        started.append(Server(tmp_path / name, *flags, **options))
        return started[-1]

    yield start
    for server in started:
        server.kill()


@pytest.fixture
def own_server(start_server):
    """A server that the test may kill, restart or damage."""
    return start_server()


@pytest.fixture
def refusal(tmp_path):
    """Gives what a server says as it declines to start, in `own_server`'s directory."""

    def attempt(*flags, listen="127.0.0.1:0", code=1, under=(), env=None):
        command = [*under, program("shardkeep-server"), "--data-dir", tmp_path / "server/data"]
        command += ["--listen", listen, *flags]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=30, env=env)
        assert ended.returncode == code, ended.stderr
        return ended.stderr

    return attempt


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


@pytest.fixture(scope="session")
def gateway(server):
    """`shardkeep web`, in front of the shared server."""
    with Gateway(server.address) as gateway:
        yield gateway


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    return issue_all(tmp_path_factory.mktemp("pki"))


@pytest.fixture(scope="session", autouse=True)
def starting_seaweed(request, tmp_path_factory):
    """It idles for a quarter of a minute at its start, so it does that behind the earlier tests."""
    is_wanted = any("object_store" in it.fixturenames for it in request.session.items)
    if not is_wanted or request.config.option.ceph or not find_weed():
        yield None
        return
    root = tmp_path_factory.mktemp("seaweed")
    with ThreadPoolExecutor() as pool:
        yield (starting := pool.submit(Seaweed, root))
    if not starting.exception():
        starting.result().stop()
        shutil.rmtree(root / "data")


@pytest.fixture(scope="session")
def object_store(request, starting_seaweed, tmp_path_factory):
    if request.config.option.ceph:
        with Ceph(tmp_path_factory.mktemp("ceph")) as ceph:
            yield ceph
    else:
        yield starting_seaweed.result() if starting_seaweed else pytest.skip(MISSING)


@pytest.fixture
def bucket(object_store):
    """An empty prefix of a real bucket."""
    return object_store.new_prefix()


@pytest.fixture
def s3_proxy(object_store):
    with S3Proxy(object_store) as proxy:
        yield proxy
    assert proxy.faults == [], "a fault never happened"


@pytest.fixture
def start_on_bucket(bucket, start_server):
    """Starts a server on `bucket`, which it reaches directly or `via` a proxy."""

    def start(*flags, via=None, env=None, **options):
        flags = *bucket.flags(via and via.endpoint), *WATCHED, *flags
        return start_server(*flags, env=env or environment(), **options)

    return start
