"""What an operator does about a damaged, missing, busy or newer data directory."""

import os
import shutil
import subprocess

import pytest
import torch

import shardkeep
from servers import program
from wire import digest

# Each checkpoint that is left, and the step whose state it holds.
KEPT = {"run/step-1": 1, "run/step-4": 4, "run/step-5": 5, "run/best/copy": 2}


def state_of(step):
    return {"frozen": torch.arange(100_000), "w": torch.full([100_000], step)}


def describe(store):
    return {run: (store.list(run), store.retention(run)) for run in store.runs()}


def files_of(server):
    folders = "packs", "manifests", "log"
    return {it: it.read_bytes() for name in folders for it in server.data_dir.glob(f"{name}/*")}


def rebuild(server, *flags):
    command = [program("shardkeep-server"), "rebuild", "--data-dir", server.data_dir, *flags]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def server(start_server):
    """A stopped server, whose history has a pin, a copy, a deletion and retention in it."""
    server = start_server("--lease-seconds", "0.01")
    store = shardkeep.connect(server.address)
    for step in 1, 2, 3, 4, 5, 6:
        store.save(f"run/step-{step}", state_of(step), labels={"loss": 1 / step})
    store.pin("run/step-1")
    store.copy("run/step-2", "run/best/copy")
    store.delete("run/step-6")
    store.set_retention("run", keep_last=2)
    store.gc()
    server.description = describe(store)
    server.stop()
    return server


def assert_as_it_was(server):
    server.start()
    store = shardkeep.connect(server.address)
    store.gc()
    assert describe(store) == server.description
    assert {it.name for run in store.runs() for it in store.list(run)} == set(KEPT)
    for name, step in KEPT.items():
        torch.testing.assert_close(store.read(name), state_of(step), rtol=0, atol=0)
    store.save("run/step-7", state_of(7))
    assert [it.step for it in store.list("run")] == [1, 5, 7]


def test_a_missing_catalog_is_made_again_and_never_taken_for_an_empty_store(server):
    shutil.rmtree(server.data_dir / "catalog")
    assert_as_it_was(server)


@pytest.mark.parametrize("files", ["*.sst", "MANIFEST-*", "CURRENT"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_corrupt_catalog_is_made_again_with_deletes_pins_and_retention(server, files, by_hand):
    for path in server.data_dir.glob(f"catalog/{files}"):
        path.write_bytes(bytes(byte ^ 0x55 for byte in path.read_bytes()))
    if by_hand:
        assert rebuild(server).stdout == "Rebuilt the catalog. Checkpoints: 4.\n"
    assert_as_it_was(server)


def test_packs_without_a_log_are_left_alone(server, refusal):
    shutil.rmtree(server.data_dir / "log")
    before = files_of(server)
    assert "no log; restore log/" in refusal()
    shutil.rmtree(server.data_dir / "catalog")
    assert "no log; restore log/" in refusal()
    assert rebuild(server, "--salvage").returncode == 1
    assert files_of(server) == before


def test_a_lost_log_record_needs_salvage_which_ends_collection(server, refusal):
    shutil.rmtree(server.data_dir / "catalog")
    (commit,) = (it for it in server.data_dir.glob("log/*") if b"run/step-5" in it.read_bytes())
    commit.unlink()
    assert "rebuild --salvage" in refusal()
    assert "rebuild --salvage" in rebuild(server).stderr
    packs = set(server.data_dir.glob("packs/*"))
    assert rebuild(server, "--salvage").stdout == "Rebuilt the catalog. Checkpoints: 3.\n"

    assert rebuild(server).returncode == 0
    server.start()
    store = shardkeep.connect(server.address)
    for name in set(KEPT) - {"run/step-5"}:
        torch.testing.assert_close(store.read(name), state_of(KEPT[name]), rtol=0, atol=0)
    with pytest.raises(shardkeep.FailedPreconditionError, match="salvaged"):
        store.gc()
    assert set(server.data_dir.glob("packs/*")) == packs


def test_a_second_server_and_a_rebuild_are_refused_while_one_runs(server, refusal):
    server.start()
    assert "another server is using" in refusal()
    assert "another server is using" in rebuild(server).stderr
    server.stop()
    assert_as_it_was(server)


@pytest.mark.parametrize("with_catalog", [True, False])
def test_a_newer_format_is_refused_and_left_as_it_is(server, refusal, with_catalog):
    newest = max(server.data_dir.glob("log/*"))
    covered = newest.read_bytes()[:-17]
    covered = covered[:-16] + (3).to_bytes(8, "big") + covered[-8:]
    newest.write_bytes(covered + digest(covered))
    if not with_catalog:
        shutil.rmtree(server.data_dir / "catalog")
    before = files_of(server)
    assert "format version 3, and this release reads up to 2" in refusal()
    assert "format version 3" in rebuild(server, "--salvage").stderr
    assert files_of(server) == before


def test_rebuild_makes_no_store_of_a_mistyped_path(server, tmp_path):
    server.data_dir = tmp_path / "typo"
    assert "is not a data directory" in rebuild(server).stderr
    assert not server.data_dir.exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_may_not_rebuild_another_users_store(own_server, refusal):
    own_server.stop()
    os.chown(own_server.data_dir, 10001, 10001)
    assert "rebuild as user 10001" in refusal("rebuild")
