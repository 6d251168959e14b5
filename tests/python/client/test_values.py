import argparse
import pickle
import random
from collections import Counter, OrderedDict

import pytest
import torch

import shardkeep
from compare import assert_same
from shardkeep._errors import (
    CheckpointWarning,
    DataLossError,
    InvalidArgumentError,
    UnsafeValueError,
)
from shardkeep._state import values

PLAIN = [
    *(None, True, 0, -1, 2**64, 0.1, -0.0, 1e308, float("inf"), float("nan"), 1 - 2j),
    *("", "é权😀\0", "\ud83d\ude00", b"", b"\x00\xff", bytearray(b"ab"), [b"in a list"]),
    *([], (), {}, set(), {1, "a", (2, 3)}, {0: "int", "0": "str", (0,): "tuple"}, {"tuple": [1]}),
    *(OrderedDict(b=1, a=2), Counter({30: 1}), torch.Size([2, 3]), torch.float8_e5m2),
    torch.device("cuda:1"),
    pytest.param(random.Random(1).getstate(), id="random state"),
]


@pytest.mark.parametrize("value", PLAIN, ids=ascii)
def test_plain_values_round_trip_without_pickle(value):
    data = values.encode("k", value)
    assert data[:1] in (b"J", b"B")
    assert_same(values.decode("k", data), value)


def test_an_integer_too_long_for_decimal_round_trips():
    assert values.decode("k", values.encode("k", -(10**5000))) + 10**5000 == 0


def test_equal_sets_give_equal_bytes():
    assert list({0, 8}) != list({8, 0})
    assert values.encode("k", {0, 8}) == values.encode("k", {8, 0})


@pytest.mark.filterwarnings("error::shardkeep._errors.CheckpointWarning")
def test_what_weights_only_accepts_needs_no_permission():
    value = {"mask": torch.eye(2)}
    assert_same(values.decode("k", values.encode("k", value)), value)


def test_other_objects_warn_and_need_permission():
    value = argparse.Namespace(lr=0.1)
    with pytest.warns(CheckpointWarning, match="'args'.*allow_pickle"):
        data = values.encode("args", value)
    with pytest.raises(UnsafeValueError, match="'args'"):
        values.decode("args", data)
    assert values.decode("args", data, allow_pickle=True) == value


def test_an_unpicklable_value_is_refused_by_key():
    with pytest.raises(InvalidArgumentError, match="'hook'"):
        values.encode("hook", lambda: None)


@pytest.mark.parametrize(
    "data", [b"", b"?1", b"J{", b"J{}", b'J{"eval":"1"}', b'J{"dtype":"load"}', b'J{"set":[[]]}']
)
def test_malformed_bytes_are_refused_by_key(data):
    with pytest.raises(DataLossError, match="'k'"):
        values.decode("k", data)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("_per_rank", "PerRank"),
        ("_shards", "FlatShard"),
        ("_shards", "Layout"),
        ("_shards", "LocalShardsContainer"),
        ("_shards", "Shard"),
        ("_shards", "_wrap"),
        ("_values", "PlannerBytes"),
    ],
)
def test_the_names_in_released_pickles_are_still_found(module, name):
    found = pickle.loads(f"cshardkeep.{module}\n{name}\n.".encode())

    assert found.__name__ == name.lstrip("_")
    assert found is getattr(shardkeep, name, found)
