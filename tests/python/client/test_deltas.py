"""Saves and loads that move only differences, and never a wrong bit."""

import contextlib
import itertools
import multiprocessing
import random

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardkeep
from compare import assert_same
from drift import bytes_of, copy_of, drifted, first_weights, publish, same_bits
from observations import WATCHED, scrape
from proxy import Proxy
from ranks import load_as_ranks, results, save_as_ranks
from servers import wait_until

FEW = 0.025


def shards(weights, dim, count):
    """For each rank, views of its part of each matrix."""

    def part(tensor, rank):
        if tensor.ndim < 2:
            return tensor
        parts = tensor.tensor_split(count, dim)
        offsets = [sum(it.shape[dim] for it in parts[:rank]) * (d == dim) for d in range(2)]
        return shardkeep.Shard(parts[rank], tensor.shape, offsets)

    return [{key: part(it, rank) for key, it in weights.items()} for rank in range(count)]


@pytest.mark.usefixtures("either_channel")
@pytest.mark.parametrize("same_host", [False, True])
def test_little_crosses_the_wire_in_either_direction(start_server, same_host):
    with contextlib.closing(Proxy(start_server(same_host=same_host))) as proxy:
        store = shardkeep.connect(proxy.address)
        (old,) = publish(store, "run", 1, rows=12_000)
        new = drifted(old, 0.01)
        before = dict(proxy.passed_bytes)
        saved = store.save("run/step-1", new, delta=True)
        loaded = store.load("run/step-1", old, since="run/step-0")
        assert same_bits(old, new)
        for direction, reported in ("up", saved.sent_bytes), ("down", loaded.bytes):
            assert proxy.passed_bytes[direction] - before[direction] < FEW * bytes_of(new)
            assert 0 < reported < FEW * bytes_of(new)


def test_no_checkpoint_depends_on_another(start_server):
    server = start_server("--lease-seconds", "0.01")
    with shardkeep.connect(server.address) as store:
        versions = publish(store, "run", 3)
        store.delete("run/step-0")
        store.delete("run/step-1")
        wait_until(
            lambda: store.gc() and store.status().pack_bytes < 1.1 * bytes_of(versions[2]),
            "they are collected",
        )
        assert_same(store.read("run/step-2"), versions[2])
        assert store.verify().damage == []


@pytest.mark.parametrize("seed", range(4))
def test_any_sharding_on_either_side_and_any_distance(store, run, seed):
    chance = random.Random(seed)
    versions = [first_weights()]
    for step in range(5):
        if step % 3 == 0:
            layout = chance.randrange(2), chance.randint(1, 5)
        reports = results(
            save_as_ranks(store, f"{run}/{step}", shards(versions[step], *layout), delta=True)
        )
        assert step % 3 == 0 or sum(it.sent_bytes for it in reports) < FEW * bytes_of(versions[0])
        versions.append(drifted(versions[step], 0.001))
    for old, new in chance.sample(list(itertools.permutations(range(5), 2)), 6):
        held = copy_of(versions[old])
        states = shards(held, chance.randrange(2), chance.randint(1, 4))
        for state in states[1:]:
            del state["norm"], state["count"]
        reports = results(load_as_ranks(store, f"{run}/{new}", states, since=f"{run}/{old}"))
        assert same_bits(held, versions[new])
        assert sum(it.bytes for it in reports) < FEW * bytes_of(held)


@pytest.mark.parametrize(
    "dtype", ["float64", "float16", "float8_e4m3fn", "int64", "uint8", "complex64"]
)
def test_every_size_of_element(store, run, dtype):
    old = torch.randint(256, [1 << 20], dtype=torch.uint8)
    new = old.clone()
    new[::1001] ^= 0x81
    old, new = ({"w": it.view(getattr(torch, dtype))} for it in (old, new))
    store.save(f"{run}/0", old, delta=True)
    assert store.save(f"{run}/1", new, delta=True).sent_bytes < FEW * bytes_of(new)
    assert store.load(f"{run}/1", old, since=f"{run}/0").bytes < FEW * bytes_of(new)
    assert same_bits(old, new)


@pytest.mark.usefixtures("either_channel")
def test_thousands_of_small_tensors(own_server):
    store = shardkeep.connect(own_server.address)
    old = {f"t{i}": torch.randn(100) for i in range(6000)}
    new = drifted(old)
    store.save("run/0", old, delta=True)
    assert store.save("run/1", new, delta=True).sent_bytes < bytes_of(new) / 4
    assert store.load("run/1", old, since="run/0").bytes < bytes_of(new) / 4
    assert same_bits(old, new)


def test_only_what_the_reader_does_not_hold_comes_whole(store, run):
    old, new = publish(store, run, 2)
    old["embed"][700, 5] += 1
    report = store.load(f"{run}/step-1", old, since=f"{run}/step-0")
    assert same_bits(old, new)
    assert 2 << 20 <= report.bytes < (2 << 20) + FEW * bytes_of(new)


@pytest.mark.parametrize(
    "since", ["{}/step-1", "{}/step-2", "{}/latest", "{}/gone", "other/step-0", "{}/reshaped"]
)
def test_a_wrong_since_gives_the_right_weights(store, run, since):
    store.save(
        f"{run}/reshaped", {"embed": torch.ones(4, 4), "mlp": "text", "norm": torch.ones(576)}
    )
    versions = publish(store, run, 3)
    store.load(f"{run}/step-2", versions[0], since=since.format(run))
    assert same_bits(versions[0], versions[2])


def test_an_overwritten_name_is_not_taken_for_what_the_reader_holds(store, run):
    old, new = publish(store, run, 2)
    store.save(f"{run}/step-0", drifted(old), overwrite=True, step=2)
    store.load(f"{run}/step-1", old, since=f"{run}/step-0")
    assert same_bits(old, new)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("change", ["all new", "all by a little", "to zeros"])
def test_dense_change_costs_no_more_than_compression(store, run, dtype, change):
    old = {"w": torch.randn(3 << 20).to(dtype)}
    new = {
        "w": {
            "all new": torch.randn_like,
            "all by a little": lambda w: w * 1.01,
            "to zeros": torch.zeros_like,
        }[change](old["w"])
    }
    compressed = store.save(f"{run}/plain/1", new, compress=True).sent_bytes
    store.save(f"{run}/0", old, delta=True)
    assert store.save(f"{run}/1", new, delta=True).sent_bytes <= compressed
    assert store.load(f"{run}/1", old, since=f"{run}/0").bytes <= compressed
    assert same_bits(old, new)


def test_a_delta_can_be_stored_compressed(store, run):
    (old,) = publish(store, run, 1)
    new = drifted(old)
    report = store.save(f"{run}/step-1", new, delta=True, compress=True)
    assert report.sent_bytes < FEW * bytes_of(new)
    assert report.checkpoint.stored_bytes < 0.8 * bytes_of(new)
    assert store.load(f"{run}/step-1", old, since=f"{run}/step-0").bytes < FEW * bytes_of(new)
    assert same_bits(old, new)


@pytest.mark.parametrize("harm", ["removed", "damaged"])
def test_a_base_that_the_server_has_lost_costs_only_bytes(start_server, harm):
    server = start_server(*WATCHED)
    store = shardkeep.connect(server.address)
    (old,) = publish(store, "run", 1)
    packs = [it for it in (server.data_dir / "packs").rglob("*") if it.is_file()]
    for pack in packs:
        if harm == "removed":
            pack.unlink()
        else:
            with pack.open("r+b") as file:
                file.seek(1000)
                file.write(b"damage")
    new = drifted(old) | {"count": torch.tensor(4)}
    store.save("run/step-1", new, delta=True)
    assert scrape(server)["refused_deltas_total"] > 0
    store.load("run/step-1", old, since="run/step-0")
    assert same_bits(old, new)
    assert store.verify("run/step-1").damage == []
    assert store.save("run/step-2", drifted(new), delta=True).sent_bytes < FEW * bytes_of(new)


def test_another_job_may_save_in_between(server, store, run):
    (old,) = publish(store, run, 1)
    shardkeep.connect(server.address).save(f"{run}/step-1", drifted(old))
    new = drifted(old)
    store.save(f"{run}/step-2", new, delta=True)
    assert_same(store.read(f"{run}/step-2"), new)


def test_two_models_of_one_shape_each_get_a_copy(store, run):
    models = {"actor": first_weights(seed=1), "critic": first_weights(seed=2)}
    for step, name in itertools.product(range(3), models):
        models[name] = drifted(models[name])
        sent = store.save(f"{run}/{name}/{step}", models[name], delta=True).sent_bytes
        assert step < 2 or sent < FEW * bytes_of(models[name])
        assert_same(store.read(f"{run}/{name}/{step}"), models[name])


def test_values_may_change_their_length(store, run):
    for step, length in enumerate([5000, 5000, 300, 3 << 20, 0]):
        state = {"text": "x" * length + str(step)}
        store.save(f"{run}/{step}", state, delta=True, files={"f": b"y" * length})
        held = {"text": ""}
        store.load(f"{run}/{step}", held, since=f"{run}/0")
        assert (held, store.read_files(f"{run}/{step}")) == (state, {"f": b"y" * length})


def test_async_saves_and_the_dcp_writer(server, store, run):
    versions = [first_weights()]
    for _ in range(3):
        versions.append(drifted(versions[-1]))
    futures = [store.async_save(f"{run}/{i}", it, delta=True) for i, it in enumerate(versions)]
    assert all(it.sent_bytes < FEW * bytes_of(versions[0]) for it in results(futures)[1:])
    assert_same([store.read(f"{run}/{i}") for i in range(4)], versions)
    with contextlib.closing(Proxy(server)) as proxy:
        for i in range(2):
            before = proxy.passed_bytes["up"]
            url = f"shardkeep://{proxy.address}/{run}/dcp/{i}"
            dcp.save(versions[i], storage_writer=shardkeep.Writer(url, delta=True), no_dist=True)
        assert proxy.passed_bytes["up"] - before < FEW * bytes_of(versions[0])
    assert same_bits(store.read(f"{run}/dcp/1"), versions[1])


TARGETS = {
    "transposed": lambda w: w.t().contiguous().t(),
    "wider": lambda w: w.double(),
    "numpy": lambda w: w.numpy().copy(),
    "wider numpy": lambda w: w.numpy().astype(np.float64),
    "parameter": lambda w: torch.nn.Parameter(w.clone()),
}


@pytest.mark.parametrize("kind", TARGETS)
def test_targets_of_every_kind_are_patched(store, run, kind):
    old, new = (it["mlp"] for it in publish(store, run, 2))
    state = {"mlp": TARGETS[kind](old)}
    report = store.load(f"{run}/step-1", state, since=f"{run}/step-0", cast=True)
    assert_same(state["mlp"], TARGETS[kind](new))
    assert report.bytes < FEW * new.nbytes


def test_a_narrower_target_gets_the_tensor_whole(store, run):
    old, new = (it["mlp"] for it in publish(store, run, 2))
    state = {"mlp": old.bfloat16()}
    assert store.load(f"{run}/step-1", state, since=f"{run}/step-0", cast=True).bytes == new.nbytes
    assert torch.equal(state["mlp"], new.bfloat16())


def test_tied_weights_are_patched_once(store, run):
    old = first_weights()
    new = drifted(old)
    for step, weights in enumerate([old, new]):
        weights["head"] = weights["embed"]
        store.save(f"{run}/{step}", weights, delta=True)
    untied = copy_of(old)
    for state in old, untied:
        assert store.load(f"{run}/1", state, since=f"{run}/0").bytes < FEW * bytes_of(new)
        assert same_bits(state, new)


def test_a_tied_reader_is_patched_from_a_checkpoint_that_lost_the_tie(store, run):
    old = first_weights()
    new = drifted(old)
    for step, weights in enumerate([old, new]):
        store.save(f"{run}/{step}", weights | {"head": weights["embed"].clone()})
        weights["head"] = weights["embed"]
    assert store.load(f"{run}/1", old, since=f"{run}/0").bytes < FEW * bytes_of(new)
    assert same_bits(old, new)


def test_readers_of_one_version_share_the_work(start_server):
    server = start_server(*WATCHED)
    store = shardkeep.connect(server.address)
    old, new = publish(store, "run", 2)
    states = [copy_of(old) for _ in range(4)]
    results(load_as_ranks(store, "run/step-1", states, since="run/step-0"))
    assert all(same_bits(it, new) for it in states)
    counts = scrape(server)
    assert counts["delta_reads_total"] == 4 * counts["deltas_formed_total"] > 0


def flip_a_bit(chunk):
    chunk[-len(chunk) // 4] ^= 1


@pytest.mark.usefixtures("either_channel")
@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize("accident", ["reset", "flipped bit", "server killed"])
def test_an_accident_in_mid_update_gives_the_right_weights(own_server, direction, accident):
    with contextlib.closing(Proxy(own_server)) as proxy:
        store = shardkeep.connect(proxy.address)
        (old,) = publish(store, "run", 1, rows=12_000)
        new = drifted(old, 0.05)

        def restart(_chunk):
            own_server.kill()
            proxy.reset()
            own_server.start()

        mark = proxy.passed_bytes[direction] + 500_000
        action = {"reset": proxy.reset, "flipped bit": flip_a_bit, "server killed": restart}[
            accident
        ]
        proxy.once(
            direction, lambda it: proxy.passed_bytes[direction] > mark and len(it) > 20_000, action
        )
        store.save("run/step-1", new, delta=True)
        store.load("run/step-1", old, since="run/step-0")
        assert proxy.faults == []
        assert same_bits(old, new)
        assert_same(store.read("run/step-1"), new)


def _publish_for_ever(address, path):
    store, weights = shardkeep.connect(address), torch.load(path)
    latest = store.latest("run")
    for step in itertools.count(latest.step + 1 if latest else 0):
        weights["embed"][:, 0] = weights["count"][...] = step
        store.save(f"run/step-{step}", weights, delta=True)


def _read_for_ever(address, weights):
    store, held = shardkeep.connect(address), None
    for info in store.follow("run"):
        store.load(info.name, weights, since=held)
        held = info.name


def test_kills_of_the_trainer_and_a_reader_leave_only_right_versions(own_server, tmp_path):
    """The reader's memory outlives it, half patched, and is then brought up to date."""
    chance, context = random.Random(0), multiprocessing.get_context("forkserver")
    store, expected = shardkeep.connect(own_server.address), first_weights(4000)
    torch.save(expected, tmp_path / "weights.pt")
    held = {key: it.clone().share_memory_() for key, it in expected.items()}
    for _ in range(3):
        jobs = [
            context.Process(
                target=_publish_for_ever, args=(own_server.address, tmp_path / "weights.pt")
            ),
            context.Process(target=_read_for_ever, args=(own_server.address, held)),
        ]
        try:
            for job in jobs:
                job.start()
            goal = len(store.list("run")) + chance.randint(3, 6)
            wait_until(lambda goal=goal: held["count"] >= goal, "the reader keeps up")
        finally:
            for job in jobs:
                job.kill()
                job.join()
        latest = store.latest("run")
        store.load(latest.name, held, since=f"run/step-{int(held['count'])}")
        expected["embed"][:, 0] = expected["count"][...] = latest.step
        assert same_bits(held, expected)
    assert store.verify().damage == []
