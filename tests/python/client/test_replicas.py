"""Ranks that hold the same key: alike, different by accident, or different by declaration."""

import pytest
import torch

import shardkeep
from compare import assert_same
from ranks import load_as_ranks, results, save_as_ranks
from shardkeep import PerRank


def test_replicas_are_sent_once_and_the_work_is_shared(store, name):
    state = {f"w{i}": torch.randn(50_000) for i in range(8)}
    reports = results(save_as_ranks(store, name, [state] * 4))
    assert [report.sent_bytes for report in reports] == [400_000] * 4
    assert_same(store.read(name), state)


def test_small_replicas_that_differ_are_all_kept(store, name):
    def state(rank):
        return {"pos": 100 + rank, "epoch": rank, "rng": torch.full([4], rank), "same": 1}

    with pytest.warns(shardkeep.CheckpointWarning, match="'pos'.*PerRank"):
        reports = results(save_as_ranks(store, name, [state(rank) for rank in range(4)]))
    assert sorted(reports[0].differing_keys) == ["epoch", "pos", "rng"]

    same_world = [state(9) for _ in range(4)]
    assert results(load_as_ranks(store, name, same_world))[1].per_rank_fallbacks == []
    assert_same(same_world, [state(rank) for rank in range(4)])

    other_world = [state(9) for _ in range(3)]
    report = results(load_as_ranks(store, name, other_world))[1]
    assert report.per_rank_fallbacks == ["pos", "epoch", "rng"]
    assert_same(other_world, [state(0)] * 3)


@pytest.mark.parametrize(
    ("theirs", "reason"),
    [
        (torch.zeros(100_000), "replicas_differ"),
        (torch.ones(100_000).bfloat16(), "ranks_disagree"),
        (torch.ones(1000, 100), "ranks_disagree"),
        ("a value", "ranks_disagree"),
        (PerRank(torch.ones(100_000)), "ranks_disagree"),
    ],
    ids=["data", "dtype", "shape", "kind", "per rank"],
)
def test_ranks_that_disagree_fail_by_key_and_rank(store, run, name, theirs, reason):
    for future in save_as_ranks(store, name, [{"w": torch.ones(100_000)}, {"w": theirs}]):
        error = future.exception()
        assert isinstance(error, shardkeep.InvalidArgumentError)
        assert (error.reason, error.keys, sorted(error.ranks)) == (reason, ["w"], [0, 1])
    assert store.list(run) == []


def buffered(rank):
    return {
        "buffer": [{"id": 10 * rank + i} for i in range((1, 2, 0)[rank])],
        "rows": [torch.full([2], rank)] * (rank + 1),
        "inner": {"last": {"at": 7} if rank == 1 else None},
        "files": {f"f{rank}": rank},
    }


@pytest.mark.filterwarnings("ignore::shardkeep.CheckpointWarning")
@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize(
    "blank",
    [
        lambda: dict.fromkeys(buffered(0)),
        lambda: {
            "buffer": [],
            "rows": [torch.full([2], 9)],
            "inner": {"last": {"at": 0}},
            "files": {},
        },
    ],
    ids=["none", "containers"],
)
def test_structures_that_differ_between_ranks_never_blend(store, run, name, blank, copied):
    results(save_as_ranks(store, name, [buffered(rank) for rank in range(3)]))
    if copied:
        name = store.copy(name, f"{run}-2/copy").name
    same_world = [blank() for _ in range(3)]
    results(load_as_ranks(store, name, same_world))
    assert_same(same_world, [buffered(rank) for rank in range(3)])

    alone = blank()
    assert "buffer.1.id" in store.load(name, alone).unused
    assert_same(alone, buffered(0) | {"files": {"f0": 0, "f1": 1, "f2": 2}})


@pytest.mark.parametrize("empty_rank", [0, 1])
def test_an_empty_dict_does_not_hide_what_other_ranks_put_there(server, store, name, empty_rank):
    full = {"stats": {"seen": 3, "rows": torch.ones(2)}}
    results(
        save_as_ranks(store, name, [{"stats": {}} if r == empty_rank else full for r in (0, 1)])
    )
    alone = {"stats": {}}
    store.load(name, alone)
    assert_same(alone["stats"], full["stats"])
    listed = shardkeep.Reader(server.url(name)).read_metadata().state_dict_metadata
    assert sorted(listed) == ["stats.rows", "stats.seen"]


def own_values(rank):
    return {
        "large": torch.full([100_000 + rank], float(rank)),
        "nested": {"files": ["a"] * rank, "seed": torch.tensor(rank)},
        "mixed": torch.ones(1) if rank else "text",
    }


@pytest.fixture
def per_rank_checkpoint(store, name):
    states = [{k: PerRank(v) for k, v in own_values(rank).items()} | {"step": 5} for rank in (0, 1)]
    results(save_as_ranks(store, name, states))
    return name


def test_each_rank_gets_its_own_declared_state(store, per_rank_checkpoint):
    in_place = torch.zeros(100_001)
    states = [{key: PerRank() for key in own_values(0)} for _ in range(2)]
    states[1]["large"] = PerRank(in_place)
    results(load_as_ranks(store, per_rank_checkpoint, states))
    for rank, state in enumerate(states):
        assert_same({key: held.value for key, held in state.items()}, own_values(rank))
    assert states[1]["large"].value is in_place


def test_declared_state_needs_its_world_size(store, per_rank_checkpoint):
    state = {"large": PerRank("untouched"), "step": 0}
    with pytest.raises(shardkeep.StateMismatchError, match=r"'large'.*world size"):
        store.load(per_rank_checkpoint, state)
    assert store.load(per_rank_checkpoint, state, allow_missing=True).missing == ["large"]
    assert (state["large"].value, state["step"]) == ("untouched", 5)


def test_reading_gives_the_declared_state_of_every_rank(store, per_rank_checkpoint):
    expected = {key: {rank: own_values(rank)[key] for rank in (0, 1)} for key in own_values(0)}
    assert_same(store.read(per_rank_checkpoint), expected | {"step": 5})


def test_a_stateful_object_can_be_per_rank(store, name):
    saved, fresh = ([torch.nn.Linear(2, 2) for _ in range(2)] for _ in range(2))
    results(save_as_ranks(store, name, [{"own": {"m": PerRank(module)}} for module in saved]))
    results(load_as_ranks(store, name, [{"own": {"m": PerRank(module)}} for module in fresh]))
    assert_same([m.state_dict() for m in fresh], [m.state_dict() for m in saved])


@pytest.mark.parametrize("size", [4, 100_000])
def test_a_tie_on_one_rank_does_not_stand_for_the_shards_of_another(store, name, size):
    def half(rank, value):
        return shardkeep.Shard(torch.full([size], value), [2 * size], [rank * size])

    tied = half(0, 1)
    results(
        save_as_ranks(store, name, [{"a": tied, "b": tied}, {"a": half(1, 2), "b": half(1, 3)}])
    )
    expected = {"a": torch.tensor([1, 2]), "b": torch.tensor([1, 3])}
    assert_same(store.read(name), {k: v.repeat_interleave(size) for k, v in expected.items()})


def test_tied_replicas_that_differ_go_back_to_their_ranks(store, name):
    saved = [dict.fromkeys("ab", torch.full([4], rank)) for rank in range(2)]
    with pytest.warns(shardkeep.CheckpointWarning, match="'a'"):
        results(save_as_ranks(store, name, saved))
    loaded = [{key: torch.full([4], 9) for key in "ab"} for _ in range(2)]
    results(load_as_ranks(store, name, loaded))
    assert_same(loaded, saved)


def test_a_tie_that_has_come_undone_is_not_taken_from_the_cached_plan(store, run):
    store.save(f"{run}/tied", dict.fromkeys("ab", torch.ones(4)))
    state = {"a": torch.ones(4), "b": torch.zeros(4)}
    store.save(f"{run}/untied", state)
    assert_same(store.read(f"{run}/untied"), state)
