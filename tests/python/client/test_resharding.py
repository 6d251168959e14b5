"""Hand-made shardings against a plain in-memory model. The ranks are threads."""

import copy
import itertools
import math
import random

import pytest
import torch

import shardkeep
from compare import assert_same
from random_states import DTYPES, random_tensor, random_tiling
from ranks import load_as_ranks, results, save_as_ranks
from shardkeep import FlatShard, LocalShardsContainer, Shard


def random_parts(rng, tensor):
    """Functions that each cut one shard out of a tensor like this one. Together they cover it."""
    shape, size = tensor.shape, tensor.numel()
    if rng.random() < 0.3:
        ends = sorted([0, size, *(rng.randint(0, size) for _ in range(rng.randrange(4)))])
        return [
            lambda t, a=a, b=b: FlatShard(t.view(-1)[a:b], shape, a)
            for a, b in itertools.pairwise(ends)
        ]
    return [
        lambda t, box=box: Shard(t[box], shape, [part.start for part in box])
        for box in random_tiling(rng, shape)
    ]


def deal(rng, model, world_size):
    """For each rank, the parts that it holds of each key: none, one or several, some replicated."""
    hands = [{} for _ in range(world_size)]
    for key, tensor in model.items():
        for part in random_parts(rng, tensor):
            for hand in rng.sample(hands, min(world_size, rng.choice([1, 1, 2]))):
                hand.setdefault(key, []).append(part)
    return hands


def state_of(hand, tensors):
    return {key: LocalShardsContainer(p(tensors[key]) for p in hand[key]) for key in hand}


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("seed", range(40))
def test_any_tiling_loads_under_any_other(store, name, seed):
    rng = random.Random(seed)
    shapes = [[rng.choice([0, *range(1, 7), *range(1, 7)]) for _ in range(n)] for n in range(6)]
    if seed % 8 == 0:
        shapes.append([rng.randint(1, 3), rng.randint(500, 900), rng.randint(500, 900)])
    model = {f"t{i}": random_tensor(s, rng.choice(DTYPES), seed) for i, s in enumerate(shapes)}

    savers = deal(rng, model, rng.randint(1, 5))
    results(save_as_ranks(store, name, [state_of(hand, model) for hand in savers]))
    assert_same(dict(sorted(store.read(name).items())), model)

    loaders = deal(rng, model, rng.randint(1, 5))
    memories = [
        {key: random_tensor(t.shape, t.dtype, seed + 1) for key, t in model.items()}
        for _ in loaders
    ]
    results(load_as_ranks(store, name, list(map(state_of, loaders, memories))))
    for hand, memory in zip(loaders, memories, strict=True):
        for key, parts in hand.items():
            for part in parts:
                assert_same(part(memory[key]).tensor, part(model[key]).tensor, key)


def test_every_flat_range_is_cut_into_the_right_boxes():
    shape = (3, 1, 2, 4)
    whole = torch.arange(math.prod(shape)).view(shape)
    for start, stop in itertools.combinations(range(whole.numel() + 1), 2):
        boxes = FlatShard(whole.view(-1)[start:stop], shape, start)._layout.shards
        assert len(boxes) <= 2 * len(shape) - 1
        found = [
            whole[tuple(slice(o, o + n) for o, n in zip(offsets, box.shape, strict=True))].flatten()
            for offsets, box in boxes
        ]
        assert torch.cat(found).tolist() == list(range(start, stop))


def test_only_the_wanted_columns_cross_the_network(store, name):
    whole = torch.randn(1000, 1000)
    store.save(name, {"w": whole})
    columns = torch.empty(1000, 10)
    assert store.load(name, {"w": Shard(columns, whole.shape, (0, 30))}).bytes == columns.nbytes
    assert_same(columns, whole[:, 30:40])


@pytest.mark.parametrize(
    ("second_row", "region"), [(3, r"2:3"), (1, r"1:2")], ids=["gap", "overlap"]
)
def test_shards_that_do_not_tile_are_refused(store, run, name, second_row, region):
    states = [
        {"w": Shard(torch.ones(2, 4), (5, 4), (0, 0))},
        {"w": Shard(torch.ones(5 - second_row, 4), (5, 4), (second_row, 0))},
    ]
    for future in save_as_ranks(store, name, states):
        with pytest.raises(shardkeep.InvalidArgumentError, match=region) as raised:
            future.result()
        assert (raised.value.reason, raised.value.keys) == ("bad_tiling", ["w"])
    assert store.list(run) == []


@pytest.mark.parametrize(
    "describe",
    [
        lambda: Shard(torch.ones(2), (3,), (2,)),
        lambda: Shard(torch.ones(2), (3,), (-1,)),
        lambda: Shard(torch.ones(2), (3, 1), (0, 0)),
        lambda: Shard(torch.ones(2), (4,), (4 / 2,)),
        lambda: Shard(torch.ones(2), 4, 0),
        lambda: Shard(torch.ones(0), (-1,), (0,)),
        lambda: Shard([1, 2], (4,), (0,)),
        lambda: Shard(torch.ones(2).to_sparse(), (4,), (0,)),
        lambda: FlatShard(torch.ones(2), (4,), 0.5),
        lambda: FlatShard(torch.ones(2, 2), (4,), 0),
        lambda: FlatShard(torch.ones(3), (2, 2), 2),
        lambda: LocalShardsContainer([]),
        lambda: LocalShardsContainer([torch.ones(1)]),
        lambda: LocalShardsContainer([Shard(torch.ones(1), (n,), (0,)) for n in (2, 3)]),
    ],
)
def test_impossible_shards_are_refused_when_made(describe):
    with pytest.raises(shardkeep.InvalidArgumentError):
        describe()


def test_a_deep_copy_of_a_shard_loads_into_its_own_tensor(store, name):
    store.save(name, {"w": torch.arange(6.0).view(2, 3)})
    shard = FlatShard(torch.zeros(3), (2, 3), 2)
    duplicate = copy.deepcopy(shard)
    store.load(name, {"w": duplicate})
    assert_same((duplicate.tensor, shard.tensor), (torch.arange(2.0, 5), torch.zeros(3)))
