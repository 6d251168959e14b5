import random

import pytest
import torch
from torch.distributed.checkpoint._nested_dict import flatten_state_dict

from compare import assert_same
from random_states import random_state
from shardkeep._errors import DataLossError, InvalidArgumentError
from shardkeep._state.flatten import flatten
from shardkeep._state.nesting import nesting_of, path_of, unflatten

T = torch.ones(2)
ORDINARY = {
    "model": {"fc.weight": T, "fc.bias": T},
    "optim": {"state": {0: {"step": T}}, "param_groups": [{"betas": (0.9, 0.99), "params": [0]}]},
    "lists": [[T, 1], [2, 3], [[{"a": 1}]]],
    "step": 3,
}


def test_any_state_survives_flattening_under_unique_valid_keys():
    renamed = 0
    for seed in range(1000):
        state = random_state(random.Random(seed))
        leaves = flatten(state)
        keys = [key.encode() for key, _, _ in leaves]
        assert len(set(keys)) == len(keys) and all(keys)
        assert_same(unflatten(leaves), state, f"seed {seed}")
        renamed += any(key.endswith(b"#3") for key in keys)
    assert renamed, "no state had paths that collide"


def test_keys_are_those_of_dcp():
    assert [key for key, _, _ in flatten(ORDINARY)] == list(flatten_state_dict(ORDINARY)[0])


def test_paths_of_dcp_survive_as_nesting():
    for key, path in flatten_state_dict(ORDINARY)[1].items():
        assert path_of(key, nesting_of(key, path)) == path


def test_nesting_is_stored_as_documented():
    leaves = flatten({"step": 1, "model": {"fc.bias": T}, "rng": (T,)})
    assert [leaf[:2] for leaf in leaves] == [
        ("step", b""),
        ("model.fc.bias", b'["model","dict"]'),
        ("rng.0", b'["rng","tuple",0]'),
    ]


def test_reserved_keys_are_avoided():
    leaves = flatten({"config": {"json": 1}}, reserved=["config.json"])
    assert [key for key, _, _ in leaves] == ["config.json#2"]
    assert unflatten(leaves) == {"config": {"json": 1}}


@pytest.mark.parametrize("order", [1, -1])
def test_ranks_that_disagree_on_structure_lose_nothing(order):
    ranks = [{"empty": {}, "leaf": 5}, {"empty": {"x": 1}, "leaf": {"y": 2}}][::order]
    merged = unflatten([*flatten(ranks[0]), *flatten(ranks[1])])
    assert merged == {"empty": {"x": 1}, "leaf": {"y": 2}, "leaf#2": 5}


def test_a_state_that_contains_itself_is_refused():
    state = {}
    state["again"] = state
    with pytest.raises(InvalidArgumentError, match="contains itself"):
        flatten(state)


@pytest.mark.parametrize("nesting", [b"\xff", b"7", b'"ab"', b'["a","heap"]', b'[[],"dict"]'])
def test_malformed_nesting_is_refused_by_key(nesting):
    with pytest.raises(DataLossError, match="'k'"):
        unflatten([("k", nesting, 1)])
