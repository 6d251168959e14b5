"""Nesting and values, through the server."""

import argparse
import collections
import random
from pathlib import PurePosixPath

import numpy as np
import pytest
import torch

import shardkeep
from compare import assert_same
from random_states import random_state


def blank(node):
    """The same structure, with other values."""
    if isinstance(node, dict):
        return type(node)((name, blank(item)) for name, item in node.items())
    if isinstance(node, list | tuple):
        return type(node)(map(blank, node))
    return torch.full_like(node, -1) if isinstance(node, torch.Tensor) else "blank"


def test_random_states_read_and_load_as_they_were_saved(store, run):
    for seed in range(150):
        state, name = random_state(random.Random(seed)), f"{run}/{seed}"
        store.save(name, state)
        assert_same(store.read(name), state, f"seed {seed}")
        target = blank(state)
        assert store.load(name, target).unused == []
        assert_same(target, state, f"seed {seed}")


def test_integer_keys_stay_integers(store, name):
    store.save(name, {0: 5, "inner": {0: 5}})
    state = {0: 1, "inner": {0: 1}}
    store.load(name, state)
    assert_same(state, {0: 5, "inner": {0: 5}})


def test_keys_that_equal_numbers_come_back_as_those_and_others_warn(store, run):
    store.save(f"{run}/a", {"counts": {np.int64(3): 5, np.float64(0.5): 6}})
    assert_same(store.read(f"{run}/a"), {"counts": {3: 5, 0.5: 6}})
    with pytest.warns(shardkeep.CheckpointWarning, match="'files.a' is a PurePosixPath"):
        store.save(f"{run}/b", {"files": {PurePosixPath("a"): 1}})
    store.load(f"{run}/b", state := {"files": {PurePosixPath("a"): 0}})
    assert state == {"files": {PurePosixPath("a"): 1}}


def test_plain_data_and_lists_take_the_size_that_was_saved(store, name):
    saved = {
        "losses": [0.5, 0.4, 0.3],
        "shrunk": [1],
        "history": [{"loss": 0.5}, {"loss": 0.4}],
        "snapshots": [torch.ones(2), torch.ones(3)],
        "counts": {"a": 1, "b": 2},
        "best": {"loss": torch.tensor(0.3)},
    }
    store.save(name, saved)
    state = {
        "losses": [],
        "shrunk": [7, 8, 9],
        "history": [],
        "snapshots": [torch.zeros(2)],
        "counts": {"a": 0},
        "best": None,
    }
    store.load(name, state)
    assert_same(state, saved)


def test_a_dict_of_tensors_does_not_grow(store, name):
    store.save(name, {"model": {"mine": torch.ones(1), "theirs": torch.ones(1)}})
    state = {"model": {"mine": torch.zeros(1)}}
    assert store.load(name, state).unused == ["model.theirs"]
    assert_same(state, {"model": {"mine": torch.ones(1)}})


def test_a_flat_state_loads_a_nested_checkpoint(store, name):
    store.save(name, {"model": {"fc": {"w": torch.ones(1)}}})
    state = {"model.fc.w": torch.zeros(1)}
    store.load(name, state)
    assert_same(state, {"model.fc.w": torch.ones(1)})


def test_a_named_tuple_keeps_its_type_in_a_load(store, name):
    pair = collections.namedtuple("pair", "tensor count")
    store.save(name, {"p": pair(torch.ones(1), 5)})
    state = {"p": pair(torch.zeros(1), 0)}
    store.load(name, state)
    assert_same(state["p"], pair(torch.ones(1), 5))


def test_pickled_objects_warn_at_save_and_need_permission_at_load(store, name):
    args = argparse.Namespace(lr=0.1)
    with pytest.warns(shardkeep.CheckpointWarning, match="'args'") as caught:
        store.save(name, {"w": torch.ones(1), "args": args})
    assert caught[0].filename == __file__

    state = {"w": torch.zeros(1), "args": None}
    for call in (store.read, lambda name: store.load(name, state)):
        with pytest.raises(shardkeep.UnsafeValueError, match="'args'"):
            call(name)
    assert_same(state, {"w": torch.zeros(1), "args": None})
    assert_same(store.read(name, keys="w"), {"w": torch.ones(1)})
    store.load(name, state, allow_pickle=True)
    assert_same(state, {"w": torch.ones(1), "args": args})


def test_the_callers_own_containers_are_filled_and_keep_their_types(store, name):
    def state(count):
        files = collections.defaultdict(list, {f"f{i}": [i] for i in range(count)})
        return {"losses": [0.5] * count, "seen": set(range(count)), "files": files}

    for saved, held in (2, 0), (0, 2):
        store.save(name, state(saved), overwrite=True)
        own = state(held)
        store.load(name, dict(own))
        assert_same(own, state(saved))


def test_one_list_under_two_keys_does_not_blend_them(store, name):
    store.save(name, {"train": [1], "test": [2]})
    state = dict.fromkeys(["train", "test"], [])  # noqa: RUF024
    store.load(name, state)
    assert state == {"train": [1], "test": [2]}
