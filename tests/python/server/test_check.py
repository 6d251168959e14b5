"""`shardkeep-server check` tries storage beside a running server, and says what to change."""

import shlex
import subprocess

import pytest

import shardkeep
from certificates import server_context
from clouds import Cloud
from namespaces import unshare
from s3_proxy import S3Proxy
from seaweed import BUCKET, KEYS, environment
from servers import program


def check(directory, *flags, code=0, env=None, under=()):
    command = [*under, program("shardkeep-server"), "check", "--data-dir", directory, *flags]
    ended = subprocess.run(command, capture_output=True, text=True, env=env, timeout=120)
    assert ended.returncode == code, ended.stdout + ended.stderr
    assert ("FAILED" in ended.stdout) == (code != 0)
    return ended.stdout + ended.stderr


def test_a_directory_is_left_as_it_was_and_its_server_goes_on(own_server, tmp_path):
    store = shardkeep.connect(own_server.address)
    store.save("run/a", {"step": 1})
    before = set(own_server.data_dir.iterdir())
    assert "MB/s written" in check(own_server.data_dir)
    assert set(own_server.data_dir.iterdir()) == before
    store.save("run/b", {"step": 2})

    check(tmp_path / "not/yet")
    assert [it.name for it in tmp_path.iterdir()] == ["server"]


def test_a_bucket_is_left_as_it_was_and_its_server_is_not_fenced(start_on_bucket, bucket, tmp_path):
    store = shardkeep.connect(start_on_bucket().address)
    store.save("run/a", {"step": 1})
    before = bucket.sizes()
    said = check(tmp_path, *bucket.flags(), env=environment())
    assert "from the environment" in said and "MB/s read" in said
    assert bucket.sizes() == before
    store.save("run/b", {"step": 2})


@pytest.mark.parametrize(
    ("options", "words"),
    [("size=64m", ["in memory", "Make room"]), ("ro", ["Give another --data-dir"])],
)
def test_it_says_what_is_wrong_with_a_disk(tmp_path, options, words):
    mount = unshare("--mount", f"mount -t tmpfs -o {options} tmpfs {shlex.quote(str(tmp_path))}")
    said = check(tmp_path, under=mount, code=1)
    assert all(it in said for it in words)


@pytest.mark.parametrize(
    ("changes", "keys", "words"),
    [
        ({}, {}, "no credentials"),
        ({}, KEYS | {"AWS_SECRET_ACCESS_KEY": "wrong"}, "SignatureDoesNotMatch"),
        ({"region": "eu-west-3"}, KEYS, "--s3-region eu-west-3"),
        ({"may_delete": False}, KEYS, "Allow s3:DeleteObject"),
    ],
)
def test_it_says_what_is_wrong_with_a_bucket(tmp_path, changes, keys, words):
    with Cloud() as cloud:
        vars(cloud).update(changes)
        assert words in check(tmp_path, *cloud.flags, env=environment(keys), code=1)


def test_an_endpoint_that_ends_with_the_bucket_is_named(bucket, tmp_path):
    flags = bucket.flags(f"{bucket.store.endpoint}/{BUCKET}")
    assert "leave its name out" in check(tmp_path, *flags, env=environment(), code=1)


def test_a_profile_can_name_a_private_authority(bucket, pki, tmp_path):
    (tmp_path / "config").write_text(f"[default]\nca_bundle = {pki}/ca.pem")
    with S3Proxy(bucket.store, server_context(pki)) as proxy:
        flags = *bucket.flags(proxy.endpoint), "--s3-retry-seconds", "0.1"
        assert "AWS_CA_BUNDLE" in check(tmp_path, *flags, env=environment(), code=1)
        check(tmp_path, *flags, env=environment(KEYS | {"AWS_CONFIG_FILE": tmp_path / "config"}))
