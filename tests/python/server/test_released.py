"""The last release's programs beside this one's. `make test-released` builds them."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shardkeep
from compare import assert_same
from drift import publish, same_bits
from observations import scrape
from proxy import Proxy
from servers import wait_until
from write_store_fixture import wide_state

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parents[3] / "build/released"
OLD_SERVER = RELEASED / "build/release/bin/shardkeep-server"
# More keys than one page of a plan holds, and more bytes than one frame.
STATE = {f"t{i}": torch.full([4], i) for i in range(6000)} | {"w": torch.randn(2000, 3000), "n": 7}

OLD_CLIENT = """
import sys, torch, shardkeep
assert "released" in shardkeep.__file__
store, state = shardkeep.connect(sys.argv[1]), torch.load(sys.argv[2])
torch.testing.assert_close(store.read("run/new"), state, rtol=0, atol=0)
columns = torch.empty(2000, 1000)
store.load("run/new", {"w": shardkeep.Shard(columns, (2000, 3000), (0, 500))})
assert torch.equal(columns, state["w"][:, 500:1500])
store.save("old/a", state, compress=True)
"""


@pytest.mark.parametrize("same_host", [False, True])
def test_the_old_client_works_with_this_server(start_server, tmp_path, same_host):
    server = start_server(same_host=same_host)
    store = shardkeep.connect(server.address)
    store.save("run/new", STATE)
    torch.save(STATE, tmp_path / "state.pt")
    command = [sys.executable, "-c", OLD_CLIENT, server.address, tmp_path / "state.pt"]
    subprocess.run(
        command, env=os.environ | {"PYTHONPATH": f"{RELEASED}/client/python"}, check=True
    )
    assert_same(store.read("old/a"), STATE)


@pytest.mark.parametrize("same_host", [False, True])
def test_this_client_works_with_the_old_server_whose_store_is_then_upgraded(
    start_server, same_host
):
    old = start_server(path=OLD_SERVER, same_host=same_host)
    store = shardkeep.connect(old.address)
    store.save("run/a", STATE)
    assert_same(store.read("run/a"), STATE)
    old.stop()
    store = shardkeep.connect(start_server().address)
    assert store.save("run/b", STATE).sent_bytes == 0
    assert_same([store.read("run/a"), store.read("run/b")], [STATE, STATE])


def test_this_client_names_what_the_old_server_lacks(start_server):
    old, new = start_server(path=OLD_SERVER), start_server(name="new")
    store, other = shardkeep.connect(old.address), shardkeep.connect(new.address)
    store.save("run/a", {"n": 1})
    store.load("run/a", {"n": 0})
    assert store.save("run/b", {"n": 2}).checkpoint.parent is None
    assert store.sync("run", other).copied == ["run/a", "run/b"]
    assert store.sync("run", other).copied == []
    for feature, call in [
        ("follow", lambda: store.follow("run")),
        ("deltas", lambda: store.save("run/c", {}, delta=True)),
        ("deltas", lambda: store.load("run/b", {}, since="run/a")),
        ("tags", lambda: store.tag("run/a", "prod")),
        ("tags", lambda: store.label("run/a", {"score": 1})),
        (
            "tags",
            lambda: store.set_retention("run", keep_best=1, best_label="a", keep_unscored=True),
        ),
        ("tags", lambda: other.sync("run", store)),
    ]:
        with pytest.raises(shardkeep.FailedPreconditionError, match=f"feature '{feature}'"):
            call()


def test_after_a_rollback_the_old_server_does_not_delete_what_a_tag_keeps(start_server):
    new = start_server()
    with shardkeep.connect(new.address) as store:
        store.save("run/step-1", {})
        store.tag("run/step-1", "prod")
        store.set_retention("run", keep_last=1)
    new.stop()
    with pytest.raises(AssertionError, match="format version 2"):
        start_server(path=OLD_SERVER)
    new.start()
    shardkeep.connect(new.address).untag("run/prod")
    new.stop()
    new.start()
    new.stop()
    assert shardkeep.connect(start_server(path=OLD_SERVER).address).latest("run").step == 1


def test_after_a_rollback_the_old_server_names_what_it_cannot_read_and_keeps_it(start_server):
    new = start_server()
    with shardkeep.connect(new.address) as store:
        store.save("small/a", {"w": STATE["w"]})
        store.save("wide/a", wide_state(1))
    new.stop()
    old = start_server("--lease-seconds", "0.01", path=OLD_SERVER)
    with shardkeep.connect(old.address) as store:
        store.gc()
        assert torch.equal(store.read("small/a")["w"], STATE["w"])
        with pytest.raises(shardkeep.Error, match="format version 2"):
            store.read("wide/a")
    old.stop()
    assert_same(shardkeep.connect(start_server().address).read("wide/a"), wide_state(1))


@pytest.mark.parametrize("catalog_path", [None, OLD_SERVER], ids=["new catalog", "old catalog"])
def test_a_cluster_works_in_the_middle_of_an_upgrade(start_on_bucket, catalog_path):
    catalog = start_on_bucket("--role", "catalog", name="catalog", path=catalog_path)
    flags = "--role", "data", "--catalog", catalog.address
    data = [
        start_on_bucket(*flags, name=f"d{i}", path=it) for i, it in enumerate([None, OLD_SERVER])
    ]
    wait_until(lambda: scrape(catalog)["data_servers"] == 2, "both have registered")
    store = shardkeep.connect(catalog.address)

    def both_have_served():
        """Until the first has heard of the second, its packs may all be read from the second."""
        state = STATE | {"more": torch.randn(20 << 20)}
        store.save("run/a", state, overwrite=True)
        assert_same(store.read("run/a"), state)
        return all(scrape(it)["sent_bytes_total"] > 0 for it in data)

    wait_until(both_have_served, "both have served a load")
    if catalog_path is None:
        versions = publish(store, "deltas", 2, rows=12_000)
        store.load("deltas/step-1", versions[0], since="deltas/step-0")
        assert same_bits(*versions)


def test_a_load_carries_on_across_an_upgrade_of_the_server(start_server):
    """The two releases plan the same reads in different orders."""
    old = start_server(path=OLD_SERVER)
    state = {f"t{i}": torch.randn(1 << 19) for i in range(64)}
    shardkeep.connect(old.address).save("run/a", state)
    with contextlib.closing(Proxy(old)) as proxy:

        def upgrade(_chunk):
            proxy.reset()
            old.stop()
            proxy.point_at(start_server())

        proxy.after_bytes("down", 64 << 20, upgrade)
        assert_same(shardkeep.connect(proxy.address).read("run/a"), state)
        assert proxy.faults == []
