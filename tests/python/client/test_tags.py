"""Scores, tags and lineage."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import shardkeep
from command_line import CommandLine


def save(store, run, *steps):
    for step in steps:
        store.save(f"{run}/step-{step}", {"w": torch.full([4], step)})


def steps(store, run):
    return [it.step for it in store.list(run)]


def test_labels_change_in_place(store, run):
    first = store.save(f"{run}/step-1", {}, labels={"stage": "sft", "draft": "yes"}).checkpoint
    save(store, run, 2)
    info = store.label(first.name, {"score": 0.71, "draft": None, "never": None, "stage": "rl"})
    assert info == store.info(first.name)
    assert info.labels == {"score": "0.71", "stage": "rl"}
    assert (info.version, info.commit_time, steps(store, run)) == (
        first.version,
        first.commit_time,
        [1, 2],
    )


@pytest.mark.parametrize(
    "labels",
    [
        {"": 1},
        {"a": [1]},
        {1: None},
        ["a"],
        {"a": "x" * 2000},
        dict.fromkeys(map(str, range(64)), 1),
    ],
)
def test_bad_labels_change_nothing(store, name, labels):
    store.save(name, {}, labels={"kept": 1})
    with pytest.raises(shardkeep.Error, match="label"):
        store.label(name, labels)
    assert store.info(name).labels == {"kept": "1"}


def test_a_score_does_not_land_on_weights_that_came_since(store, name):
    scored = store.save(name, {"n": 1}).checkpoint
    assert store.label(scored, {"score": torch.tensor(0.5)}).labels == {"score": "0.5"}
    store.save(name, {"n": 2}, overwrite=True)
    with pytest.raises(shardkeep.AbortedError, match="overwritten"):
        store.label(scored, {"score": 1})
    assert store.info(name).labels == {}


def test_evaluators_do_not_lose_each_others_scores(store, name):
    store.save(name, {})
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: store.label(name, {f"task{i}": i}), range(32)))
    assert len(store.info(name).labels) == 32


def test_retention_sees_late_scores_and_waits_for_them(store, run):
    store.set_retention(
        run, keep_best=1, best_label="score", best_is_highest=True, keep_unscored=True
    )
    assert store.retention(run).keep_unscored
    save(store, run, 1, 2, 3, 4)
    for step, score in (1, 0.5), (2, 0.9), (4, "nan"):
        store.label(f"{run}/step-{step}", {"score": score})
    assert steps(store, run) == [1, 2, 3, 4]
    save(store, run, 5)
    assert steps(store, run) == [2, 3, 5]
    with pytest.raises(shardkeep.InvalidArgumentError, match="needs a rule"):
        store.set_retention(run, keep_last=1, keep_unscored=True)


def test_a_tag_reads_wherever_latest_does(server, store, cli, run, tmp_path):
    save(store, run, 1, 2)
    prod = f"{run}/prod"
    assert store.tag(f"{run}/step-1", "prod").tags == ["prod"]
    assert (store.info(prod).name, store.latest(run).step, steps(store, run)) == (
        f"{run}/step-1",
        2,
        [1, 2],
    )
    loaded, by_dcp = ({"w": torch.zeros(4, dtype=torch.int64)} for _ in range(2))
    store.load(prod, loaded)
    dcp.load(by_dcp, storage_reader=shardkeep.Reader(server.url(prod)), no_dist=True)
    store.export(prod, tmp_path / "a.safetensors")
    store.copy(prod, f"other-{run}/a")
    for state in (
        loaded,
        by_dcp,
        store.read(prod),
        dict(store.tensors(prod)),
        load_file(tmp_path / "a.safetensors"),
        store.read(f"other-{run}/a"),
    ):
        assert state["w"].tolist() == [1] * 4
    assert store.inspect(prod, stats=True)[0].stats.max == 1
    assert store.diff(prod, f"{run}/step-1") == []
    assert store.verify(prod).checkpoints == 1
    assert store.save(f"{run}/step-3", loaded, base=prod).sent_bytes == 0
    assert store.pin(prod).name == store.label(prod, {"a": 1}).name == f"{run}/step-1"
    assert cli.json("ls", prod)[0]["tags"] == ["prod"]
    assert prod in cli("completion", "suggest", "--", "inspect", f"{run}/p").split()


def test_a_tag_moves_in_one_step(store, run):
    save(store, run, 1, 2)
    store.tag(f"{run}/step-1", "prod")
    done = threading.Event()

    def watch():
        while not done.is_set():
            assert len(set(store.read(f"{run}/prod")["w"].tolist())) == 1
            assert sum(len(it.tags) for it in store.list(run)) == 1

    with ThreadPoolExecutor() as pool:
        watching = pool.submit(watch)
        for i in range(40):
            store.tag(f"{run}/step-{i % 2 + 1}", "prod")
        done.set()
    watching.result()
    assert [it.tags for it in store.list(run)] == [[], ["prod"]]


def test_a_tagged_checkpoint_is_kept(store, cli, run):
    save(store, run, 1)
    store.tag(f"{run}/latest", "prod")
    store.set_retention(run, keep_last=1)
    save(store, run, 2, 3)
    with pytest.raises(shardkeep.FailedPreconditionError, match="has the tag 'prod'"):
        store.delete(f"{run}/step-1")
    with pytest.raises(shardkeep.FailedPreconditionError, match="has the tag 'prod'"):
        store.save(f"{run}/step-1", {}, overwrite=True)
    assert "has the tag" in cli.error("rm", f"{run}/step-3", f"{run}/step-1", code=4)
    assert "is a tag of" in cli.error("rm", f"{run}/prod", code=4)
    assert store.untag(f"{run}/prod").tags == []
    assert steps(store, run) == [1, 3]
    save(store, run, 4)
    assert steps(store, run) == [4]


def test_tags_and_checkpoints_share_their_names(store, cli, run):
    save(store, run, 1, 2)
    store.tag(f"{run}/step-1", "prod")
    with pytest.raises(shardkeep.AlreadyExistsError, match="is a checkpoint"):
        store.tag(f"{run}/step-1", "step-2")
    with pytest.raises(shardkeep.AlreadyExistsError, match="is a tag"):
        store.save(f"{run}/prod", {}, overwrite=True)
    assert "is a tag" in cli.error("cp", f"{run}/step-2", f"{run}/prod", "--overwrite", code=4)
    with pytest.raises(shardkeep.InvalidArgumentError, match="is a tag"):
        store.delete(f"{run}/prod")
    with pytest.raises(shardkeep.InvalidArgumentError, match="name the tag"):
        store.untag(f"{run}/step-1")
    with pytest.raises(shardkeep.NotFoundError):
        store.untag(f"{run}/best")
    for bad in "latest", "", "a/b", "..":
        with pytest.raises(shardkeep.InvalidArgumentError):
            store.tag(f"{run}/step-1", bad)
    assert [it.tags for it in store.list(run)] == [["prod"], []]


def test_the_commands(store, cli, run):
    save(store, run, 1, 2)
    name = f"{run}/step-1"
    assert cli("label", name, "score=0.7", "note=a=b") == f"{name} now has note=a=b score=0.7\n"
    assert cli.json("label", name, "--remove", "note")["labels"] == {"score": "0.7"}
    assert "NAME=VALUE" in cli.error("label", name, "score")
    assert "NAME=VALUE" in cli.error("label", name)
    assert cli("tag", name, "prod") == f"{run}/prod is now {name}.\n"
    assert "prod" in cli("ls", run)
    assert "prod" in cli("inspect", name)
    assert cli("untag", f"{run}/prod") == f"Removed {run}/prod, which was {name}.\n"
    rules = "--keep-best", 1, "--by", "score", "--keep-unscored"
    assert "no 'score' yet" in cli("retention", "set", run, *rules)
    assert cli.json("retention", "show", run)["keep_unscored"]
    assert "needs --keep-best" in cli.error("retention", "set", run, "--keep-unscored")


GO_BACK = {
    "save": lambda store, run, _: save(store, run, 5),
    "async_save": lambda store, run, _: store.async_save(f"{run}/step-5", {}).result(),
    "copy": lambda store, run, _: store.copy(f"{run}/old/step-5", f"{run}/best"),
    "copy between projects": lambda store, run, _: store.copy(f"old-{run}/step-5", f"{run}/best"),
    "import": lambda store, run, path: store.import_(path, f"{run}/step-5"),
}


@pytest.fixture
def older_file(store, run, tmp_path):
    """Also gives `run` a step 9 that only being its latest keeps, and other runs a step 5."""
    for other in f"{run}/old", f"old-{run}":
        save(store, other, 5)
    store.set_retention(run, keep_last=1)
    save(store, run, 9)
    save_file({"w": torch.ones(1)}, tmp_path / "a.safetensors")
    return tmp_path / "a.safetensors"


@pytest.mark.parametrize("how", GO_BACK)
def test_going_back_warns_while_there_is_time_to_act(store, run, older_file, how):
    with pytest.warns(shardkeep.CheckpointWarning, match="goes back from step-9"):
        GO_BACK[how](store, run, older_file)
    assert (steps(store, run), store.latest(run).rewound_from) == ([9, 5], f"{run}/step-9")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        save(store, run, 6)
    assert steps(store, run) == [6]


def test_the_commands_warn_of_going_back(store, cli, run, older_file):
    copy = "cp", f"{run}/old/step-5", f"{run}/"
    for words in (*copy, "--dry-run"), copy, ("import", older_file, f"{run}/step-4"):
        assert "goes back from step-" in cli.run(*words)[1]
    assert steps(store, run) == [4], "steps that keep falling do not hold retention off"


def test_a_checkpoint_says_what_its_job_started_from(own_server):
    store = shardkeep.connect(own_server.address)
    state = {"w": torch.zeros(4, dtype=torch.int64)}
    for run in "base", "teacher":
        save(store, run, 1)
    assert store.latest("teacher").parent is None
    store.load("base/latest", state)
    assert store.save("tuned/step-1", state).checkpoint.parent == "base/step-1"
    dcp.load(state, storage_reader=shardkeep.Reader(own_server.url("tuned/latest")), no_dist=True)
    store.read("teacher/latest")
    dcp.save(state, storage_writer=shardkeep.Writer(own_server.url("tuned/step-2")), no_dist=True)
    assert store.info("tuned/step-2").parent == "tuned/step-1"
    assert store.copy("tuned/step-2", "other/a").parent == "tuned/step-1"
    assert "Started from  tuned/step-1" in CommandLine(own_server.address)(
        "inspect", "tuned/latest"
    )


@pytest.mark.parametrize("rebuilds", [False, True])
def test_all_of_it_outlives_the_server(own_server, rebuilds):
    store = shardkeep.connect(own_server.address)
    save(store, "run", 1, 2)
    store.tag("run/step-2", "prod")
    store.tag("run/step-1", "prod")
    store.label("run/prod", {"score": 1})
    store.set_retention("run", keep_best=1, best_label="score", keep_unscored=True)
    before = store.list("run"), store.info("run/prod"), store.retention("run")
    own_server.kill()
    if rebuilds:
        own_server.rebuild()
    own_server.start()
    assert (store.list("run"), store.info("run/prod"), store.retention("run")) == before
