"""What operators do, through the command and through Python."""

import json
import math
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import shardkeep
from command_line import CommandLine
from compare import assert_same
from servers import Server, wait_until
from shardkeep import admin
from weight_files import assert_same_tensors, random_bits, sharded, weights, zeros_like


@pytest.fixture
def alone(tmp_path):
    """A server with short leases, whose whole store the test may judge, and both its clients."""
    server = Server(tmp_path, "--lease-seconds", "1")
    yield server, CommandLine(server.address), shardkeep.connect(server.address)
    server.stop()


def names(store, run):
    return [checkpoint.name.rpartition("/")[2] for checkpoint in store.list(run)]


def test_stats_cover_finite_numbers_and_count_the_rest(cli, store, run):
    state = {
        "w": torch.tensor([1.0, -2.0, 7.0, math.nan, math.inf, -math.inf]).bfloat16(),
        "empty": torch.ones(0),
        "step": 3,
    }
    store.save(f"{run}/a", state)
    w, empty, step = store.inspect(f"{run}/a", stats=True)
    assert w.type == admin.EntryType("tensor", torch.bfloat16, (6,), 12)
    assert w.shards == [admin.StoredShard((0,), (6,), 0)]
    assert w.stats == admin.TensorStats(min=-2, max=7, mean=2, nans=1, infinities=2)
    assert (empty.stats.mean, step.stats, step.type.kind) == (None, None, "value")

    (entry,) = cli.json("inspect", f"{run}/a", "--stats", "--keys", "w")["entries"]
    assert entry["stats"] == vars(w.stats)
    row = cli("inspect", f"{run}/a", "--stats", "--keys", "w").splitlines()[-1]
    assert row.split()[-5:] == ["-2", "7", "2", "1", "2"]


DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str
)


def as_numbers(tensor):
    """PyTorch's reading of the elements, or None where it has none."""
    if tensor.dtype == torch.float4_e2m1fn_x2:
        bits = tensor.view(torch.uint8).long()  # PyTorch has no conversion: this is the OCP's E2M1.
        bits = torch.stack([bits & 15, bits >> 4])
        exponent, mantissa = bits >> 1 & 3, (bits & 1).double() / 2
        magnitude = torch.where(exponent == 0, mantissa, (1 + mantissa) * 2.0 ** (exponent - 1))
        return torch.where(bits >= 8, -magnitude, magnitude)
    try:
        return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
    except RuntimeError:
        return None


def numeric_state(seed):
    """For each dtype that has numbers: any bits at all, and bits that are all finite numbers."""
    state = {}
    for dtype in DTYPES:
        if "qint" in str(dtype) or "quint" in str(dtype):
            continue
        bits = random_bits(dtype, (5003,), seed)
        state[f"{dtype} any"] = bits
        if dtype.is_floating_point or dtype.is_complex:
            state[f"{dtype} finite"] = (bits.view(torch.uint8) & 0xB7).view(dtype)
    return state


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_stats_of_every_dtype_agree_with_pytorch(store, run):
    state = numeric_state(0)
    store.save(f"{run}/a", state)
    judged = set()
    for entry in store.inspect(f"{run}/a", stats=True):
        numbers = as_numbers(state[entry.key])
        if numbers is None:
            assert entry.stats == admin.TensorStats(None, None, None, 0, 0), entry.key
            continue
        judged.add(entry.type.dtype)
        nans = numbers.isnan()
        numbers = numbers.abs() if numbers.is_complex() else numbers
        finite = numbers[numbers.isfinite() & ~nans]
        expected = {
            "min": finite.min().item(),
            "max": finite.max().item(),
            "mean": math.fsum((finite / len(finite)).tolist()),
            "nans": nans.sum().item(),
            "infinities": (numbers.isinf() & ~nans).sum().item(),
        }
        assert vars(entry.stats) == pytest.approx(expected, rel=1e-9, abs=0), entry.key
    assert len(judged) >= 22


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_largest_difference_of_every_dtype_agrees_with_pytorch(store, run):
    before, after = numeric_state(0), numeric_state(1)
    store.save(f"{run}/a", before)
    store.save(f"{run}/b", after)
    differences = store.diff(f"{run}/a", f"{run}/b", values=True)
    assert len(differences) == len(before)
    for found in differences:
        a, b = as_numbers(before[found.key]), as_numbers(after[found.key])
        expected = None if a is None else pytest.approx((a - b).abs().max().item(), nan_ok=True)
        assert found.max_difference == expected, found.key


def _save_for_stats(address, name):
    rank = dist.get_rank()
    model = sharded({"w": torch.arange(1500.0 * 3001).view(1500, 3001)}, (2, 2))
    own = shardkeep.PerRank(torch.full((rank + 1,), rank))
    shardkeep.connect(address).save(name, model | {"tied": model["w"], "own": own})


def test_stats_span_shards_and_tell_ranks_apart(server, store, ranks, run):
    ranks.run(4, _save_for_stats, server.address, f"{run}/a")
    means = {(e.key, e.rank): e.stats.mean for e in store.inspect(f"{run}/a", stats=True)}
    middle = (1500 * 3001 - 1) / 2
    own = {("own", rank): rank for rank in range(4)}
    assert means == {("w", None): middle, ("tied", None): middle} | own


def test_diff_in_python(store, run):
    store.save(f"{run}/a", {"w": torch.ones(3), "old": 1})
    store.save(f"{run}/b", {"w": torch.tensor([1, 4.0, 1])})
    old, w = store.diff(f"{run}/a", f"{run}/b", values=True)
    assert (old.change, old.after, w.change, w.max_difference) == ("removed", None, "changed", 3)
    assert store.diff(f"{run}/a", f"{run}/a") == []


def test_copy_within_a_project_stores_nothing_and_outlives_its_source(cli, store, run):
    store.save(f"{run}/step-5", weights(), labels={"loss": 2})
    store.save(f"{run}/best/v1", {"other": 1})
    words = "cp", f"{run}/latest", f"{run}/best/v1"
    assert "--overwrite" in cli.error(*words, code=4)
    assert cli(*words, "--overwrite", "--dry-run").endswith("/best/v1. Nothing changed.\n")
    assert store.read(f"{run}/best/v1") == {"other": 1}
    cli(*words, "--overwrite")
    copy = store.copy(f"{run}/best/v1", f"{run}/best/v2")
    assert (copy.step, copy.labels, copy.stored_bytes) == (5, {"loss": "2"}, 0)
    assert cli.json("cp", f"{run}/step-5", f"{run}/old/")["destination"] == f"{run}/old/step-5"
    assert names(store, f"{run}/old") == ["step-5"]
    store.delete(f"{run}/step-5")
    assert_same(store.read(f"{run}/best/v2"), weights())


def test_copy_says_when_retention_may_delete_others(cli, store, run):
    store.save(f"{run}/a", {"step": 1})
    words = "cp", f"{run}/a", f"{run}/b", "--dry-run"
    assert not cli.json(*words)["retention_applies"]
    store.set_retention(run, keep_last=1)
    assert "has retention rules" in cli(*words)


def _rank_state(filled):
    rank = dist.get_rank() if filled else -1
    model = sharded(weights() if filled else zeros_like(weights()))
    return {
        "model": model,
        "head": model["layers.0.w"],
        "position": 100**rank,
        "rng": torch.full((4,), rank),
        "loader": shardkeep.PerRank(torch.full((dist.get_rank() + 1,), rank)),
    }


def _save(address, name):
    with pytest.warns(shardkeep.CheckpointWarning, match="different values"):
        shardkeep.connect(address).save(name, _rank_state(True), files={"config.json": b"{}"})


def _load(address, name):
    state, expected = _rank_state(False), _rank_state(True)
    shardkeep.connect(address).load(name, state)
    assert_same_tensors(state["model"], expected["model"])
    assert_same(state["loader"].value, expected["loader"].value)
    assert_same([state["position"], state["rng"]], [expected["position"], expected["rng"]])


def test_copy_between_projects_keeps_what_each_rank_held(cli, server, store, ranks, run):
    ranks.run(3, _save, server.address, f"{run}/a")
    cli("cp", f"{run}/a", f"{run}-2/a")
    ranks.run(3, _load, server.address, f"{run}-2/a")
    assert store.read_files(f"{run}-2/a") == {"config.json": b"{}"}
    assert store.inspect(f"{run}-2/a", keys="head")[0].tied_to == "model.layers.0.w"
    assert "lowest rank's copy where ranks differed" in cli("diff", f"{run}/a", f"{run}-2/a")


def test_copy_between_projects_streams_tensors_of_every_size(store, run):
    state = {"large": random_bits(torch.int16, (2049, 2051)), "empty": torch.ones(0), "step": 4}
    state |= {f"{i}": random_bits(torch.int16, (i * i * 7, 33), i) for i in range(80)}
    original = store.save(f"{run}/step-4", state, labels={"k": "v"}).checkpoint
    copy = store.copy(f"{run}/latest", f"{run}-2/base")
    assert (copy.step, copy.labels, copy.logical_bytes) == (4, {"k": "v"}, original.logical_bytes)
    assert_same(store.read(copy.name), state)
    with pytest.raises(shardkeep.AlreadyExistsError):
        store.copy(original.name, copy.name)


def test_pin_stops_rm_until_unpinned(cli, store, run):
    store.save(f"{run}/a", {"step": 1})
    store.save(f"{run}/b", {"step": 2})
    assert cli("pin", f"{run}/latest") == f"Pinned {run}/b.\n"
    assert "is pinned" in cli.error("rm", f"{run}/a", f"{run}/b", code=4)
    assert store.pin(f"{run}/a").pinned
    assert not store.unpin(f"{run}/b").pinned
    assert not cli.json("unpin", f"{run}/a")["pinned"]
    cli("rm", f"{run}/a", f"{run}/b")
    assert names(store, run) == []


def test_retention_rules_reach_the_server(cli, store, run):
    for step, score in enumerate([0, 9, 1, 2, 3, 4, 5], 1):
        store.save(f"{run}/{step}", {"step": step}, labels={"score": score})
    assert cli("retention", "show", run) == f"{run} keeps every checkpoint.\n"
    words = "retention", "set", run, "--keep-last=2", "--keep-every=4"
    words += "--keep-best=1", "--by=score", "--highest"
    planned = cli.json(*words, "--dry-run")
    assert planned["deleted_names"] == [f"{run}/{step}" for step in (1, 3, 5)]
    assert len(names(store, run)) == 7

    assert "Deleted 3 checkpoints" in cli(*words)
    assert names(store, run) == ["2", "4", "6", "7"]
    assert store.retention(run) == admin.Retention(2, 4, 1, "score", True, timedelta())

    assert store.set_retention(run, keep_last=1, dry_run=True).deleted == 3
    assert store.set_retention(run, keep_within=timedelta(days=2)).kept == 4
    assert cli("retention", "show", run).endswith("\n  those younger than 2d\n")
    cli("retention", "set", run, "--keep-all")
    assert not any(vars(store.retention(run)).values())


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ([], "give either rules"),
        (["--keep-all", "--keep-last=1"], "give either rules"),
        (["--keep-last=0"], "from 1 to"),
        (["--keep-last=4294967297"], "from 1 to"),
        (["--keep-best=1"], "go together"),
        (["--keep-last=1", "--by=loss"], "go together"),
        (["--keep-within=7"], "needs a unit"),
        (["--keep-within=7 days"], "such as 90s, 12h or 7d"),
    ],
)
def test_doubtful_retention_rules_are_refused(cli, run, rules, cause):
    assert cause in cli.error("retention", "set", run, *rules)


def pack_bytes(server):
    return sum(path.stat().st_size for path in server.data_dir.glob("packs/**/*") if path.is_file())


def test_gc_frees_what_was_deleted(alone):
    server, cli, store = alone
    store.save("run/a", {"w": random_bits(torch.uint8, (1 << 20,))})
    store.copy("run/a", "run/b")
    status = cli.json("status")
    assert (status["checkpoints"], status["logical_bytes"]) == (2, 2 << 20)
    assert store.status().reused_bytes == 1 << 20
    assert "reuse saved 1.0 MiB" in cli("status")

    cli("rm", "run/a")
    assert cli("gc", "--dry-run") == "There is nothing to free.\n"
    assert store.gc() == admin.GcReport(0, 0, 0)
    assert pack_bytes(server) >= 1 << 20
    cli("rm", "run/b")
    assert not cli.json("gc")["dry_run"]
    assert pack_bytes(server) == 0


def test_gc_says_at_once_that_the_wait_after_a_restart_outlasts_the_timeout(start_server):
    server = start_server("--lease-seconds", "3600")
    store = shardkeep.connect(server.address, timeout=60)
    store.save("run/a", {"step": 1})
    server.kill()
    server.start()
    with pytest.raises(shardkeep.FailedPreconditionError, match="has just started"):
        store.gc()


def test_verify_names_damaged_keys_and_all_who_share_them(alone):
    server, cli, store = alone
    frozen = random_bits(torch.uint8, (4096,))
    for step in (1, 2):
        store.save(f"run/{step}", {"frozen\n": frozen, "step": step})
    assert cli("verify").endswith("of 2 checkpoints. Found no damage.\n")

    for pack in server.data_dir.glob("packs/**/*"):
        if pack.is_file() and (at := pack.read_bytes().find(frozen.numpy().tobytes())) >= 0:
            with pack.open("r+b") as file:
                file.seek(at)
                file.write(bytes([frozen[0] ^ 1]))
    assert cli("verify", "run/2", code=7).count("\n  frozen\\x0a\n") == 2
    damage = cli.json("verify", "run", code=7)["damage"]
    assert {d["name"]: d["keys"] for d in damage} == {"run/1": ["frozen\n"], "run/2": ["frozen\n"]}
    assert [vars(d) for d in store.verify().damage] == damage
    assert "Damaged  1 piece" in cli("status")
    cli.error("export", "run/1", server.data_dir.parent / "out.safetensors", code=7)
    assert not list(server.data_dir.parent.glob("*out*"))
    cli.error("verify", "typo", code=3)


def test_verify_names_a_checkpoint_whose_pack_is_gone(alone):
    server, cli, store = alone
    store.save("lost/a", weights())
    packs = [path for path in server.data_dir.glob("packs/**/*") if path.is_file()]
    store.save("sound/a", weights())
    server.stop()
    for pack in packs:
        pack.unlink()
    server.start()
    (damage,) = store.verify().damage
    assert (damage.name, damage.keys[: len(weights())]) == ("lost/a", list(weights()))
    assert cli.json("verify", "sound/latest")["verified_bytes"] >= 4 * 840


@pytest.mark.parametrize("client", ["command", "python"])
def test_status_names_the_missing_ranks_and_abort_ends_the_wait(alone, client):
    _, cli, store = alone
    with ThreadPoolExecutor() as pool:
        save = pool.submit(
            store.save, "run/a", weights(), rank=1, world_size=3, job_id="j", timeout=30
        )
        wait_until(
            lambda: [it.waiting_for for it in store.status().operations] == [[0, 2]],
            "only the absent ranks are awaited",
        )
        (operation,) = store.status().operations
        assert operation.phase == "joining"
        assert [rank.rank for rank in operation.ranks] == [1]
        shown = cli("status")
        assert f"{operation.id:016x}  save of run/a by 3 ranks of job 'j'\n" in shown
        assert shown.endswith("\n  waiting for ranks 0, 2\n")

        cli("abort", f"{operation.id:016x}", "--dry-run")
        cli.error("abort", "123", code=3)
        assert not save.done()
        if client == "command":
            cli("abort", cli.json("status")["operations"][0]["id"])
        else:
            store.abort(operation.id)
        with pytest.raises(shardkeep.AbortedError):
            save.result()


def test_watch_prints_a_line_of_json_for_each_refresh(alone):
    _, cli, store = alone
    with cli.start("status", "--watch", "--json") as process:
        try:
            assert json.loads(process.stdout.readline())["checkpoints"] == 0
            store.save("run/a", {"step": 1})
            wait_until(lambda: json.loads(process.stdout.readline())["checkpoints"], "it shows")
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 130


@pytest.mark.parametrize(
    ("glob", "picked"),
    [
        ("a?", ["a1.w", "aé", "ab"]),
        ("a[!b]", ["a1.w", "aé"]),
        ("a[^b]", ["a1.w", "aé"]),
        ("a[[:digit:]]", ["a1.w"]),
        ("x[0]", ["x[0].w"]),
    ],
)
def test_a_glob_picks_the_same_keys_in_every_call(store, cli, name, glob, picked):
    store.save(name, dict.fromkeys(["a1.w", "aé", "ab", "abc", "x[0].w"], 0))
    assert list(store.read(name, keys=glob)) == picked
    assert [it.key for it in store.inspect(name, keys=glob)] == picked
    assert [it["key"] for it in cli.json("inspect", name, "--keys", glob)["entries"]] == picked
