"""Builds the Dockerfile and uses its servers: `make image-test`. Needs root, but no engine."""

import contextlib
import json
import os
import platform
import shutil
import subprocess
from pathlib import Path
from urllib.request import urlopen

import pytest
from safetensors.torch import load, load_file

import shardkeep
from seaweed import KEYS
from servers import wait_until
from weight_files import assert_same_tensors, weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.geteuid() != 0 or not shutil.which("buildah"), reason="run `make image-test` as root"
    ),
]

USER_ID = 10001


class Buildah:
    """With a store of its own, and chroot in place of namespaces."""

    def __init__(self, root):
        self.command = ["buildah", "--storage-driver=vfs", f"--root={root}/store"]
        self.command += [f"--runroot={root}/run"]

    def __call__(self, *words):
        return subprocess.check_output([*self.command, *map(str, words)], text=True).strip()


def make_base(buildah, root):
    """This host's release, from its packages, so that no image registry is needed."""
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    components = "main,universe" if platform.freedesktop_os_release()["ID"] == "ubuntu" else "main"
    command = ["debootstrap", "--variant=minbase", f"--components={components}", release, root]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    container = buildah("from", "scratch")
    buildah("add", container, root, "/")
    buildah("commit", "--rm", container, "base")
    return "localhost/base"


def build(buildah, base):
    """Makes the image "shardkeep". The build shares this host's compiler cache."""
    cache = subprocess.check_output(["ccache", "--get-config", "cache_dir"], text=True).strip()
    buildah(
        *("build", "--isolation=chroot", "--format=docker", "--tag=shardkeep"),
        f"--build-arg=BASE={base}",
        "--build-arg=CMAKE_FLAGS=-DSHARDKEEP_WERROR=ON",
        f"--volume={cache}:/root/.cache/ccache",
        Path(__file__).parents[3],
    )


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    root = tmp_path_factory.mktemp("buildah")
    buildah = Buildah(root)
    try:
        build(buildah, make_base(buildah, root / "base"))
        yield buildah
    finally:
        shutil.rmtree(root, ignore_errors=True)


class Container:
    """Its runs share one volume, and see the folder `shared` as /shared."""

    def __init__(self, buildah, shared, **variables):
        self.shared = shared
        shared.mkdir()
        os.chown(shared, USER_ID, USER_ID)
        image = json.loads(buildah("inspect", "--type=image", "shardkeep"))
        self.config = image["Docker"]["config"]
        self._run = [*buildah.command, "run", "--isolation=chroot", f"--volume={shared}:/shared"]
        self._name = buildah("from", "shardkeep")
        self._variables = variables

    def command(self, *words, **variables):
        options = [f"--env={name}={value}" for name, value in (self._variables | variables).items()]
        return [*self._run, *options, self._name, "--", *words]

    def __call__(self, *words, **variables):
        return subprocess.check_output(self.command(*words, **variables), text=True).strip()

    def is_healthy(self, address):
        check = self.config["Healthcheck"]["Test"][1:]
        return subprocess.call(self.command(*check, SHARDKEEP_SERVER=address)) == 0

    @contextlib.contextmanager
    def serving(self, *flags):
        ready = self.shared / "address"
        ready.unlink(missing_ok=True)
        words = *self.config["Entrypoint"], "--address-file=/shared/address", "--no-same-host"
        command = self.command(*words, *flags, SHARDKEEP_LISTEN="127.0.0.1:0")
        with subprocess.Popen(command) as process:
            try:
                wait_until(lambda: ready.exists() or process.poll() is not None, "it serves")
                address = ready.read_text().strip()
                assert self.is_healthy(address)
                yield address
            finally:
                process.terminate()
        assert not self.is_healthy(address)


def test_it_serves_as_its_own_user_and_keeps_its_volume(buildah, tmp_path):
    container = Container(buildah, tmp_path / "shared")
    assert list(container.config["Volumes"]) == ["/data"]
    with container.serving() as address:
        shardkeep.connect(address).save("run/a", weights())
    with container.serving() as address:
        assert_same_tensors(shardkeep.connect(address).read("run/a"), weights())
        container("shardkeep", "export", "run/a", "/shared/a.safetensors", SHARDKEEP_SERVER=address)
    assert_same_tensors(load_file(container.shared / "a.safetensors"), weights())
    owners = container("find", "/data/packs", "-printf", r"%U\n")
    assert set(map(int, owners.split())) == {USER_ID}


def test_it_is_a_gateway(buildah, server, store, run, name, tmp_path):
    store.save(name, weights())
    words = "shardkeep", "web", server.address, "--listen=127.0.0.1:0", "--json"
    command = Container(buildah, tmp_path / "shared").command(*words)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            assert b"<html" in urlopen(url).read()
            served = urlopen(f"{url}/{run}/resolve/main/model.safetensors").read()
        finally:
            process.terminate()
    assert_same_tensors(load(served), weights())


def test_it_has_the_public_authorities_and_no_python_or_compiler(buildah, tmp_path):
    container = Container(buildah, tmp_path / "shared")
    assert "BEGIN CERTIFICATE" in container("head", "-1", "/etc/ssl/certs/ca-certificates.crt")
    assert not container("sh", "-c", "command -v python3; command -v g++; true")


def test_it_is_a_catalog_or_a_data_server_with_tokens_on_a_bucket(buildah, bucket, tmp_path):
    variables = KEYS | {"SHARDKEEP_TOKEN_FILE": "/shared/tokens"}
    catalog, data, fresh = (
        Container(buildah, tmp_path / name, **variables) for name in ("catalog", "data", "fresh")
    )
    token = catalog("shardkeep-server", "token", "operator", "admin", "*")
    (data.shared / "token").write_text(token)
    for other in data, fresh:
        shutil.copy(catalog.shared / "tokens", other.shared)

    with catalog.serving("--role=catalog", *bucket.flags()) as address:
        joining = f"--catalog={address}", "--catalog-token-file=/shared/token"
        with data.serving("--role=data", *joining, *bucket.flags()) as data_address:
            store = shardkeep.connect(address, token=token, timeout=60)
            store.save("run/a", weights())
            assert list(store.status().data_servers) == [data_address]
            assert_same_tensors(store.read("run/a"), weights())
    with fresh.serving(*bucket.flags()) as address:
        assert_same_tensors(shardkeep.connect(address, token=token).read("run/a"), weights())
