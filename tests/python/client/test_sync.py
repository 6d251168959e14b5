"""Copying runs to another site."""

import contextlib
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardkeep
from command_line import CommandLine
from compare import assert_same
from proxy import Proxy
from ranks import load_as_ranks, results, save_as_ranks
from servers import wait_until
from token_files import line


@pytest.fixture
def far(own_server):
    with shardkeep.connect(own_server.address) as store:
        yield store


def save(store, run, *steps, size=1000):
    for step in steps:
        store.save(
            f"{run}/step-{step}",
            {"w": torch.randn(size)},
            files={"f": b"%d" % step},
            overwrite=True,
        )


def outline(store, run):
    return [(it.name.rpartition("/")[2], it.step, it.labels, it.tags) for it in store.list(run)]


def assert_alike(store, run, far, far_run):
    assert outline(far, far_run) == outline(store, run) != []
    for ours, theirs in zip(store.list(run), far.list(far_run), strict=True):
        assert_same(far.read(theirs.name), store.read(ours.name))
        assert far.read_files(theirs.name) == store.read_files(ours.name)


def test_a_run_arrives_with_all_that_it_has(store, run, far):
    save(store, run, 5, 1)
    store.load(f"{run}/step-1", {"w": torch.empty(1000)})
    tied, wide = torch.randn(3000, 3000), torch.randn(4, 1 << 20)
    states = [
        {
            "a": tied,
            "b": tied,
            "seed": shardkeep.PerRank(rank),
            "wide": shardkeep.Shard(
                wide[:, rank << 19 : (rank + 1) << 19], wide.shape, (0, rank << 19)
            ),
        }
        for rank in range(2)
    ]
    results(save_as_ranks(store, f"{run}/final", states, labels={"stage": "rl"}))
    store.tag(f"{run}/step-5", "prod")
    assert store.sync(run, far, "vault/llama").copied == [
        f"vault/llama/{it}" for it in ("step-5", "step-1", "final")
    ]
    assert_alike(store, run, far, "vault/llama")
    assert far.latest("vault/llama").parent == "vault/llama/step-1"
    loaded = [{"seed": shardkeep.PerRank(None)} for _ in range(2)]
    results(load_as_ranks(far, "vault/llama/final", loaded))
    assert [it["seed"].value for it in loaded] == [0, 1]


def test_it_does_only_what_is_left_to_do(store, run, far):
    save(store, run, 1, 2)
    store.tag(f"{run}/step-1", "prod")
    store.sync(run, far)
    assert store.sync(run, far) == far.sync(run, store) == shardkeep.admin.SyncReport([], [], [])
    save(store, run, 3)
    store.tag(f"{run}/step-2", "prod")
    store.label(f"{run}/step-1", {"score": 1})
    report = store.sync(run, far)
    assert (report.copied, report.updated) == (
        [f"{run}/step-3"],
        [f"{run}/step-1", f"{run}/step-2"],
    )
    assert_alike(store, run, far, run)


def test_it_removes_nothing(store, run, far):
    save(store, run, 1, 2)
    store.sync(run, far)
    far.label(f"{run}/step-2", {"checked": "here"})
    store.delete(f"{run}/step-1")
    store.sync(run, far)
    assert [it.labels for it in far.list(run)] == [{}, {"checked": "here"}]


def test_older_checkpoints_are_put_in_their_place(store, run, far):
    save(store, run, 1, 2, 3)
    store.tag(f"{run}/step-2", "prod")
    assert store.sync(f"{run}/prod", far).copied == [f"{run}/step-2"]
    assert store.sync(run, far).copied == [f"{run}/step-1", f"{run}/step-3"]
    assert_alike(store, run, far, run)


@pytest.mark.parametrize(
    ("destination", "name"),
    [("b", "b/step-1"), ("b/c/", "b/c/step-1"), ("b/latest", "b/step-1"), ("b/v1", "b/v1")],
)
def test_the_name_of_one_checkpoints_copy(store, run, far, destination, name):
    save(store, run, 1)
    assert store.sync(f"{run}/latest", far, destination).copied == [name]


def test_other_contents_under_one_name_stop_it_before_it_begins(store, run, far):
    save(store, run, 1, 2)
    save(far, run, 2)
    with pytest.raises(shardkeep.AlreadyExistsError, match="step-2"):
        store.sync(run, far)
    assert len(far.list(run)) == 1
    store.sync(run, far, overwrite=True)
    assert_alike(store, run, far, run)
    with pytest.raises(shardkeep.NotFoundError):
        store.sync("no-such-run", far)


def test_what_the_destinations_rules_took_is_not_sent_again(store, run, far):
    save(store, run, 1, 2, 3, 4)
    far.set_retention(run, keep_last=2)
    store.sync(run, far)
    assert store.sync(run, far) == shardkeep.admin.SyncReport(
        [], [], [f"{run}/step-1", f"{run}/step-2"]
    )
    store.tag(f"{run}/step-1", "prod")
    store.sync(run, far)
    assert [it.step for it in far.list(run)] == [1, 3, 4]


def test_a_site_that_has_gone_on_by_itself_keeps_its_checkpoints(store, run, far):
    save(store, run, 1, 2)
    far.set_retention(run, keep_last=2)
    store.sync(run, far)
    save(far, run, 10, 11)
    assert store.sync(run, far).copied == []
    save(store, run, 3)
    with pytest.raises(shardkeep.AlreadyExistsError, match=r"only the destination has .*step-11"):
        store.sync(run, far)
    assert [it.step for it in far.list(run)] == [10, 11]


@pytest.mark.parametrize("keep_last", [0, 4])
def test_an_old_checkpoint_displaces_nothing_newer(store, run, far, keep_last):
    far.set_retention(run, keep_last=keep_last)
    save(store, run, *range(1, 8))
    for step in range(4, 8):
        store.sync(f"{run}/step-{step}", far)
    save(far, run, 8)
    far.label(f"{run}/step-7", {"checked": "here"})
    before = outline(far, run)
    for step in 3, 4, 5, 6:
        store.delete(f"{run}/step-{step}")
    for step in 1, 2:
        store.tag(f"{run}/step-{step}", f"tag{step}")
    store.sync(f"{run}/tag2", far)
    assert outline(far, run)[1:] == before
    store.sync(run, far)
    assert outline(far, run) == outline(store, run)[:2] + before
    assert store.sync(run, far).updated == []


def test_a_source_that_has_gone_back_is_followed(store, run, far):
    save(store, run, 1, 9)
    store.sync(run, far)
    store.delete(f"{run}/step-9")
    save(store, run, 2)
    store.sync(run, far)
    assert [it.step for it in far.list(run)] == [1, 9, 2]


def test_the_command_warns_of_an_address_that_is_no_url(store, cli, run):
    save(store, run, 1)
    assert "begins like an address" in cli.run("sync", run, f"{run}:7070/llama")[1]


@pytest.mark.parametrize("keep_last", [2, 100])
def test_a_new_checkpoint_is_not_taken_for_an_expired_one(store, run, far, keep_last):
    far.set_retention(run, keep_last=keep_last)
    for step in 1, 2:
        save(store, run, step)
        store.copy(f"{run}/step-1", f"{run}/best", overwrite=True)
        assert f"{run}/step-{step}" in store.sync(run, far).copied


def test_rules_with_room_to_spare_have_expired_nothing(store, run, far):
    save(store, run, 1, 2, 3)
    far.set_retention(run, keep_last=100)
    store.sync(f"{run}/latest", far)
    store.sync(run, far)
    assert_alike(store, run, far, run)


def test_a_tag_moves_before_its_old_checkpoint_is_replaced(store, run, far):
    save(store, run, 1)
    store.tag(f"{run}/step-1", "prod")
    store.sync(run, far)
    store.untag(f"{run}/prod")
    save(store, run, 1, 2)
    store.tag(f"{run}/step-2", "prod")
    store.sync(run, far, overwrite=True)
    assert_alike(store, run, far, run)


def test_following_outlasts_overwrites_but_spares_the_destinations_own_names(store, run, far):
    with ThreadPoolExecutor() as pool, far:
        syncing = pool.submit(store.sync, run, far, follow=True)
        for version in range(100):
            store.save(f"{run}/last", {}, overwrite=True, step=version)
        wait_until(lambda: syncing.done() or outline(far, run) == outline(store, run), "it is even")
        far.copy(f"{run}/last", f"{run}/best")
        store.save(f"{run}/best", {"other": 1})
        with pytest.raises(shardkeep.AlreadyExistsError, match="best"):
            syncing.result(60)


def test_it_resumes_after_a_kill(server, store, cli, run, own_server, far):
    save(store, run, 1, 2, 3, size=5 << 20)
    with contextlib.closing(Proxy(own_server)) as proxy:
        words = "sync", server.url(run), f"shardkeep://{proxy.address}/{run}"
        with cli.start(*words) as command:
            proxy.after_bytes("up", 30 << 20, lambda _: command.kill())
        assert command.returncode == -signal.SIGKILL
        assert [it.step for it in far.list(run)] == [1]
        changes = [json.loads(it) for it in cli(*words, "--json").splitlines()]
        assert [(it["change"], it["checkpoint"]["step"]) for it in changes] == [
            ("copied", 2),
            ("copied", 3),
        ]
        assert cli(*words) == "The destination is up to date.\n"
    assert_alike(store, run, far, run)


def test_following_keeps_up_with_commits_overwrites_and_edits(
    server, store, cli, run, own_server, far
):
    def catch_up():
        wait_until(lambda: outline(far, run) == outline(store, run), "it has caught up")

    with cli.start("sync", server.url(run), own_server.url(run), "--follow") as command:
        save(store, run, 1, 2)
        catch_up()
        own_server.kill()
        save(store, run, 1, 3)
        own_server.start()
        catch_up()
        store.tag(f"{run}/step-2", "prod")
        catch_up()
        command.terminate()
    assert_alike(store, run, far, run)


def test_following_from_python_ends_when_a_store_closes(store, run, far):
    with ThreadPoolExecutor() as pool, far:
        syncing = pool.submit(store.sync, run, far, follow=True)
        save(store, run, 1)
        wait_until(lambda: far.latest(run), "it has arrived")
    assert syncing.result().copied == [f"{run}/step-1"]


def test_each_side_has_its_own_token(start_server, tmp_path):
    urls = []
    for site, grant in ("a", "read run"), ("b", "write run"):
        (tmp_path / f"{site}.tokens").write_text(
            line(f"token-{site}", grant) + line("root", "admin *")
        )
        urls.append(start_server("--token-file", tmp_path / f"{site}.tokens", name=site).url("run"))
    store = shardkeep.connect(urls[0].removesuffix("/run"), token="root")
    save(store, "run", 1)
    store.tag("run/step-1", "prod")
    cli = CommandLine("", SHARDKEEP_SOURCE_TOKEN="token-a")
    cli.error("sync", *urls, "--token", "token-a", code=6)
    assert "Copied" in cli("sync", *urls, "--destination-token", "token-b")
    assert shardkeep.connect(urls[1].removesuffix("/run"), token="root").info("run/prod").step == 1


def test_a_directory_is_a_site_too(server, store, cli, run, tmp_path):
    save(store, run, 1)
    cli("--server", tmp_path / "disk", "sync", server.url(run), run, "--compress")
    with shardkeep.connect(tmp_path / "disk") as far:
        assert_alike(store, run, far, run)
