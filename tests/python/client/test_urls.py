"""shardkeep:// URLs on the command line, and addresses where a name or a path belongs."""

from urllib.parse import quote

import pytest
import torch

import shardkeep
from command_line import CommandLine
from compare import assert_same

STATE = {"w": torch.arange(1e6), "step": 7}


@pytest.fixture
def there(own_server):
    """Another server than the one that `cli` is pointed at."""
    return shardkeep.connect(own_server.address)


def test_cp_and_diff_work_between_servers(cli, store, own_server, there, run, name):
    store.save(name, STATE, labels={"loss": 0.5}, files={"config.json": b"{}"})
    assert own_server.url(name) in cli("cp", f"{run}/latest", own_server.url(f"{run}/"))
    assert_same(there.read(name), STATE)
    assert (there.info(name).labels, there.read_files(name)) == (
        {"loss": "0.5"},
        {"config.json": b"{}"},
    )
    assert "3 identical" in cli("diff", name, own_server.url(name))
    assert "--overwrite" in cli.error("cp", name, own_server.url(name), code=4)

    there.save(f"{run}/changed", STATE | {"step": 8})
    assert "1 changed" in cli("diff", own_server.url(f"{run}/changed"), name, code=1)
    cli("cp", own_server.url(f"{run}/changed"), f"{run}/back")
    assert store.read(f"{run}/back")["step"] == 8


def test_cp_makes_a_store_in_a_directory(cli, store, name, tmp_path):
    store.save(name, STATE)
    cli("cp", name, f"shardkeep://{quote(str(tmp_path / 'my ckpts'), safe='')}/{name}")
    with shardkeep.connect(tmp_path / "my ckpts") as copy:
        assert_same(copy.read(name), STATE)


def test_every_command_takes_a_url(own_server, there, tmp_path):
    cli, url = CommandLine("127.0.0.1:1"), own_server.url
    there.save("run/a", {"w": torch.ones(2)})
    assert [it["name"] for it in cli.json("ls", url(""))] == ["run"]
    for command in "ping", "status", "gc", "verify":
        cli(command, url("").rstrip("/"))
    cli("--server", url(""), "ping")
    assert "no open save" in cli.error("abort", "1", url(""), code=3)
    for command in "ls", "verify":
        cli(command, url("run"))
    for command in "inspect", "pin", "unpin":
        cli(command, url("run/latest"))
    cli("retention", "set", url("run"), "--keep-last", "5")
    assert "5" in cli("retention", "show", url("run"))
    cli("export", url("run/a"), tmp_path / "a.pt")
    cli("import", tmp_path / "a.pt", url("run/b"))
    cli("cp", url("run/b"), url("run/c"))
    cli("diff", url("run/a"), url("run/c"))
    cli("rm", url("run/a"), url("run/b"))
    assert [it.name for it in there.list("run")] == ["run/c"]


def test_urls_that_say_too_much_or_too_little_are_refused(cli, store, own_server, there, name):
    for it in store, there:
        it.save(name, {})
    assert "one server at a time" in cli.error("rm", name, own_server.url(name))
    assert "names only a server" in cli.error("cp", name, own_server.url(""))
    assert "more than a server" in cli.error("gc", own_server.url("run"))
    assert "takes a server" in cli.error("--server", own_server.url("run"), "ls")
    assert store.info(name) and there.info(name)


@pytest.mark.parametrize("format", ["hf", "safetensors", "torch", "dcp"])
def test_a_url_is_not_taken_for_a_local_path(cli, store, name, tmp_path, monkeypatch, format):
    monkeypatch.chdir(tmp_path)
    store.save(name, {"w": torch.ones(2)})
    with pytest.raises(shardkeep.InvalidArgumentError, match="not a local path"):
        store.export(name, "s3://bucket/model", format)
    assert "not a local path" in cli.error("import", "shardkeep://host:7070/a/b", f"{name}-2")
    assert not list(tmp_path.iterdir())


def test_a_new_run_that_looks_like_an_address_is_warned_of_once(own_server, there):
    cli = CommandLine(own_server.address)
    there.save("run/a", {})
    assert "shardkeep://vault:7070/run/a" in cli.run("cp", "run/a", "vault:7070/run/a")[1]
    assert "shardkeep://HOST:PORT" in cli.run("cp", "run/a", "shardkeep:/vault:7070/run/a")[1]
    with pytest.raises(shardkeep.InvalidArgumentError, match="is a URL"):
        there.save(own_server.url("run/b"), {})
    assert cli.run("cp", "run/a", "vault:7070/run/b")[1] == ""
    for write, name in [
        (lambda it: there.save(it, {}), "10.0.0.1:7070/run"),
        (lambda it: there.copy("run/a", it), "[::1]:7070/run"),
    ]:
        with pytest.warns(shardkeep.CheckpointWarning, match="shardkeep://") as caught:
            write(f"{name}/a")
        assert caught[0].filename == __file__
        write(f"{name}/b")
    for innocent in "2026-12-29T04:15", "llama:7b", "lr:3":
        there.save(f"{innocent}/a", {})
