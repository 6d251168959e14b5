"""Builds the Dockerfile and uses its server: `make image-test`. Needs root, but no engine."""

import json
import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file

import shardkeep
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


@pytest.fixture
def buildah(tmp_path):
    """Has the image, as "shardkeep". The build shares this host's compiler cache."""
    buildah = Buildah(tmp_path / "buildah")
    cache = subprocess.check_output(["ccache", "--get-config", "cache_dir"], text=True).strip()
    try:
        buildah(
            *("build", "--isolation=chroot", "--format=docker", "--tag=shardkeep"),
            f"--build-arg=BASE={make_base(buildah, tmp_path / 'buildah' / 'base')}",
            "--build-arg=CMAKE_FLAGS=-DSHARDKEEP_WERROR=ON",
            f"--volume={cache}:/root/.cache/ccache",
            Path(__file__).parents[2],
        )
        yield buildah
    finally:
        shutil.rmtree(tmp_path / "buildah", ignore_errors=True)


def test_image_serves_as_its_own_user_and_keeps_its_volume(buildah, tmp_path):
    config = json.loads(buildah("inspect", "--type=image", "shardkeep"))["Docker"]["config"]
    assert list(config["Volumes"]) == ["/data"]
    shared = tmp_path / "shared"
    shared.mkdir()
    os.chown(shared, USER_ID, USER_ID)
    container = buildah("from", "shardkeep")  # Its runs share one volume.

    def inside(*words, **environment):
        options = [f"--env={name}={value}" for name, value in environment.items()]
        options += ["--isolation=chroot", f"--volume={shared}:/shared"]
        return [*buildah.command, "run", *options, container, "--", *words]

    def health(address):
        return subprocess.call(inside(*config["Healthcheck"]["Test"][1:], SHARDKEEP_SERVER=address))

    def serve(use):
        ready = shared / "address"
        ready.unlink(missing_ok=True)
        command = [*config["Entrypoint"], "--address-file=/shared/address"]
        with subprocess.Popen(inside(*command, SHARDKEEP_LISTEN="127.0.0.1:0")) as process:
            try:
                wait_until(lambda: ready.exists() or process.poll() is not None, "it serves")
                address = ready.read_text().strip()
                assert health(address) == 0
                use(address)
            finally:
                process.terminate()
        assert health(address) != 0

    def load_and_export(address):
        assert_same_tensors(shardkeep.connect(address).read("run/a"), weights())
        export = ["shardkeep", "export", "run/a", "/shared/a.safetensors"]
        subprocess.run(inside(*export, SHARDKEEP_SERVER=address), check=True)
        assert_same_tensors(load_file(shared / "a.safetensors"), weights())

    serve(lambda address: shardkeep.connect(address).save("run/a", weights()))
    serve(load_and_export)
    owners = subprocess.check_output(inside("find", "/data/packs", "-printf", r"%U\n"))
    assert set(map(int, owners.split())) == {USER_ID}
    for absent in ("python3", "g++"):
        assert subprocess.call(inside("sh", "-c", f"! command -v {absent}")) == 0
