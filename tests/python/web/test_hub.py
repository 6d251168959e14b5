"""The gateway's hub routes, asked by the hub's own client and by hand."""

import http.client
import random
import socket
import threading

import huggingface_hub
import pytest
import safetensors.torch
import torch
from huggingface_hub import errors

import shardkeep
from gateways import Gateway
from servers import wait_until
from weight_files import assert_same_tensors, contents, sharded

FILES = {"config.json": b"{}", "tokenizer.json": b"[]", "sub/dir/é #?%41+.txt": b"x", "none": b""}


def weights(seed=0, rows=3000):
    """Several pieces, with rows that do not divide them."""
    torch.manual_seed(seed)
    return {
        "big": torch.randn(rows, 701),
        "cube": torch.randn(5, 7, 3).bfloat16(),
        "scalar": torch.tensor(seed),
        "empty": torch.zeros(0, 3),
    }


def save(store, name, seed=0, rows=3000):
    state = {"model": weights(seed, rows), "optimizer": {"m": torch.ones(9)}, "step": seed}
    store.save(name, state, files=FILES, overwrite=True)


@pytest.fixture
def hub(gateway):
    return huggingface_hub.HfApi(endpoint=gateway.url, token=False)


def seed_at(gateway, repository, revision):
    reply = gateway.request(f"/{repository}/resolve/{revision}/model.safetensors")
    assert reply.status == 200, reply.body
    return safetensors.torch.load(reply.body)["scalar"].item()


def _save_sharded(address, name, mesh):
    shardkeep.connect(address).save(name, {"model": sharded(weights(), mesh)}, files=FILES)


@pytest.mark.parametrize("mesh", [(3,), (2, 2)])
def test_a_snapshot_is_the_export_however_it_was_sharded(
    hub, store, server, ranks, run, name, tmp_path, mesh
):
    ranks.run(torch.Size(mesh).numel(), _save_sharded, server.address, name, mesh)
    folder = tmp_path / hub.snapshot_download(run, revision="step-1", cache_dir=tmp_path / "cache")
    store.export(name, tmp_path / "out", "hf", model_only=True)
    assert contents(folder) == contents(tmp_path / "out")
    assert_same_tensors(safetensors.torch.load_file(folder / "model.safetensors"), weights())


def test_revisions_are_names_tags_main_and_hashes(hub, gateway, store, server, run):
    for seed, leaf in enumerate(["first", "lr=0.1 é", "last"]):
        save(store, f"{run}/llama/{leaf}", seed, rows=1)
    store.tag(f"{run}/llama/lr=0.1 é", "prod")
    repository = f"{run}/llama"
    assert [seed_at(gateway, repository, it) for it in ("first", "prod", "main")] == [0, 1, 2]
    sha = hub.model_info(repository, revision="lr=0.1 é").sha
    assert sha == hub.model_info(repository, revision="prod").sha != hub.model_info(repository).sha
    with Gateway(server.address) as another:
        assert seed_at(another, repository, sha) == 1


def test_two_underscores_spell_a_deeper_run(gateway, store, run):
    save(store, f"{run}/llama/sft/v2/a", 1, rows=1)
    assert seed_at(gateway, f"{run}/llama__sft__v2", "main") == 1
    save(store, f"{run}/llama__sft__v2/a", 2, rows=1)
    assert seed_at(gateway, f"{run}/llama__sft__v2", "main") == 2


def test_listings_and_errors_are_those_of_a_hub(hub, store, run, name, tmp_path):
    save(store, name, rows=1)
    assert set(hub.list_repo_files(run)) == {*FILES, "model.safetensors"}
    top = {it.path: type(it).__name__ for it in hub.list_repo_tree(run)}
    assert top["sub"] == "RepoFolder" and top["none"] == "RepoFile" and len(top) == 5
    assert [it.path for it in hub.list_repo_tree(run, "sub")] == ["sub/dir"]
    assert hub.get_safetensors_metadata(run).parameter_count == {"F32": 701, "BF16": 105, "I64": 1}

    with pytest.raises(errors.EntryNotFoundError):
        list(hub.list_repo_tree(run, "su"))
    with pytest.raises(errors.EntryNotFoundError, match=r"has no 'absent'"):
        hub.hf_hub_download(run, "absent", cache_dir=tmp_path)
    for revision in "absent", "0" * 40, "refs/pr/1":
        with pytest.raises(errors.RevisionNotFoundError):
            hub.model_info(run, revision=revision)
    with pytest.raises(errors.RepositoryNotFoundError, match="has no checkpoints"):
        hub.model_info(f"{run}/absent")


def test_any_range_is_that_part_of_the_file(gateway, store, run, name):
    save(store, name)
    path = f"/{run}/resolve/main/model.safetensors"
    whole = gateway.request(path)
    size, etag = len(whole.body), whole.headers["ETag"]
    header = 8 + int.from_bytes(whole.body[:8], "little")
    draw = random.Random(0)
    edges = [0, 7, header - 1, header, header + 1, size - 211, size - 1]
    for _ in range(40):
        first, last = sorted(draw.choice([*edges, *draw.sample(range(size), 7)]) for _ in range(2))
        part = gateway.request(path, Range=f"bytes={first}-{last}", If_Range=etag)
        assert part.status == 206 and part.body == whole.body[first : last + 1], (first, last)
        assert part.headers["Content-Range"] == f"bytes {first}-{last}/{size}"

    assert gateway.request(path, Range="bytes=-5").body == whole.body[-5:]
    assert gateway.request(path, Range="bytes=5-", If_Range='"other"').body == whole.body
    past = gateway.request(path, Range=f"bytes={size}-")
    assert (past.status, past.headers["Content-Range"]) == (416, f"bytes */{size}")


class Cutter:
    """A proxy that drops the first connection to carry more than `after` bytes to its client."""

    def __init__(self, port, after):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.asked, self.after = b"", after
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def _accept(self, port):
        while True:
            near, far = self.listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for ends in (near, far, True), (far, near, False):
                threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink, is_request):
        carried = 0
        while data := source.recv(1 << 16):
            self.asked += data if is_request else b""
            sink.sendall(data)
            if (carried := carried + len(data)) > self.after:
                self.after = float("inf")
                break
        sink.shutdown(socket.SHUT_WR)


def test_a_cut_download_resumes(gateway, store, run, name, tmp_path):
    save(store, name, rows=9000)
    cutter = Cutter(gateway.port, after=15 << 20)
    path = huggingface_hub.hf_hub_download(
        run, "model.safetensors", endpoint=cutter.url, cache_dir=tmp_path, token=False
    )
    assert b"range: bytes=1" in cutter.asked.lower()
    assert_same_tensors(safetensors.torch.load_file(path), weights(rows=9000))


def test_an_overwrite_never_mixes_into_a_download(gateway, store, run, name):
    save(store, name, seed=1, rows=30000)
    named = gateway.request(f"/{run}/resolve/step-1/model.safetensors", "HEAD", follow=False)
    exact = named.headers["Location"]
    connection = gateway.connect()
    connection.request("GET", exact)
    begun = connection.getresponse()
    start = begun.read(1000)

    save(store, name, seed=2, rows=30000)
    assert_same_tensors(safetensors.torch.load(start + begun.read()), weights(1, rows=30000))
    resumed = gateway.request(exact, Range="bytes=1000-")
    assert resumed.status == 404 and "overwritten" in resumed.json()["error"]
    assert seed_at(gateway, run, "step-1") == 2


def test_damage_breaks_the_connection_before_any_wrong_byte(start_server, capfd):
    state = {"first": torch.randn(5 << 20), "second": torch.randn(64)}
    for same_host in False, True:
        server = start_server(name=f"server-{same_host}", same_host=same_host)
        shardkeep.connect(server.address).save("run/a", state)
        with Gateway(server.address) as gateway:
            whole = gateway.request("/run/resolve/a/model.safetensors").body
            server.flip_a_bit_of(state["second"])
            with pytest.raises(http.client.IncompleteRead) as cut:
                gateway.request("/run/resolve/a/model.safetensors")
        assert whole.startswith(cut.value.partial) and len(cut.value.partial) > 1 << 20
        assert "'second' fails its checksum" in capfd.readouterr().err


def test_a_download_rides_through_a_restart_of_the_server(own_server):
    save(shardkeep.connect(own_server.address), "run/a", rows=30000)
    with Gateway(own_server.address) as gateway:
        exact = gateway.request("/run/resolve/a/model.safetensors", follow=False).headers
        connection = gateway.connect()
        connection.request("GET", exact["Location"])
        begun = connection.getresponse()
        own_server.kill()
        down = gateway.request("/api/models/run")
        assert down.status == 503 and own_server.address in down.json()["error"]
        own_server.start()
        assert_same_tensors(safetensors.torch.load(begun.read()), weights(rows=30000))


def test_a_caller_that_hangs_up_lets_go_of_the_checkpoint(gateway, cli, store, run, name):
    def loads():
        return [it for it in cli.json("status")["operations"] if it["name"] == name]

    save(store, name, rows=30000)
    exact = gateway.request(f"/{run}/resolve/main/model.safetensors", follow=False).headers
    connection = gateway.connect()
    connection.request("GET", exact["Location"])
    response = connection.getresponse()
    assert len(loads()) == 1
    response.close()
    connection.close()
    wait_until(lambda: not loads(), "the load has ended")


def test_a_directory_is_served_too(tmp_path):
    with shardkeep.connect(tmp_path / "ckpts") as store:
        save(store, "run/a", seed=4, rows=1)
    with Gateway(str(tmp_path / "ckpts")) as gateway:
        assert seed_at(gateway, "run", "main") == 4


def test_the_page_foretells_what_retention_removes(gateway, store, run):
    store.set_retention(run, keep_last=3, keep_every_steps=4, keep_best=1, best_label="loss")
    draw = random.Random(0)
    foretold, removals = [], 0
    for step in range(1, 20):
        before = {it.name for it in store.list(run)}
        store.save(f"{run}/step-{step}", {"step": step})
        assert before - {it.name for it in store.list(run)} == set(foretold)
        removals += len(foretold)
        store.label(f"{run}/step-{step}", {"loss": draw.random()})
        if step == 6:
            store.tag(f"{run}/latest", "prod")
        foretold = gateway.request(f"/-/api/run?name={run}").json()["next_removed"]
    assert removals > 5
