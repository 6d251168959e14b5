"""`store.tensors`, as an inference engine takes it."""

import weakref

import numpy as np
import pytest
import torch

import shardkeep
from compare import assert_same
from ranks import results, save_as_ranks
from servers import wait_until
from shardkeep._calls import stream


def test_keys_prefix_and_dtype(store, name):
    embed = torch.randn(8, 4)
    model = {
        "embed": embed,
        "head": embed,
        "ids": torch.arange(3),
        "none": torch.ones(0),
        "note": "text",
    }
    store.save(
        name, {"model": model, "optimizer": {"m": torch.ones(2)}}, files={"config.json": b"{}"}
    )
    assert [key for key, _ in store.tensors(name)] == [
        "model.embed",
        "model.head",
        "model.ids",
        "model.none",
        "optimizer.m",
    ]
    streamed = dict(store.tensors(name, keys="model", strip_prefix="model.", dtype=torch.bfloat16))
    half = embed.bfloat16()
    assert_same(
        streamed,
        {"embed": half, "head": half, "ids": model["ids"], "none": torch.ones(0).bfloat16()},
    )


def test_quantized_weights_and_their_scales_keep_their_dtypes(store, name):
    state = {
        "a.weight": torch.randn(4, 4).to(torch.float8_e4m3fn),
        "a.weight_scale_inv": torch.rand(1, 1),
        "b": torch.ones(2),
    }
    store.save(name, state)
    assert_same(dict(store.tensors(name, dtype="float16")), state | {"b": state["b"].half()})


def test_numpy_arrays_come_as_they_went(store, name):
    store.save(name, {"w": np.arange(4, dtype=np.float32)})
    assert_same(dict(store.tensors(name, dtype=np.float16)), {"w": np.arange(4, dtype=np.float16)})


def test_tied_tensors_share_no_memory(store, name):
    tied = torch.ones(2)
    store.save(name, {"embed": tied, "head": tied})
    assert [it.mul_(2).tolist() for _, it in store.tensors(name)] == [[2, 2]] * 2


def test_shards_come_whole(store, name):
    whole = torch.randn(6, 8)
    states = [{"w": shardkeep.Shard(whole[:, at : at + 4], (6, 8), (0, at))} for at in (0, 4)]
    results(save_as_ranks(store, name, states))
    assert_same(dict(store.tensors(name)), {"w": whole})


def test_mistakes_are_raised_by_the_call(store, name):
    with pytest.raises(shardkeep.NotFoundError):
        store.tensors(name)
    store.save(name, {"w": torch.full([2], 1e9)})
    for options in {"keys": "model"}, {"strip_prefix": "model."}, {"dtype": torch.int8}:
        with pytest.raises(shardkeep.Error, match=r"model|int8"):
            store.tensors(name, **options)
    with pytest.raises(shardkeep.Error, match="'w'"):
        list(store.tensors(name, dtype=torch.float16))
    wait_until(lambda: all(it.name != name for it in store.status().operations), "it is closed")


@pytest.fixture
def one_per_batch(store, name, monkeypatch):
    monkeypatch.setattr(stream, "BATCH_BYTES", 1)
    state = {f"t{i}": torch.randn(100) for i in range(10)}
    store.save(name, state)
    return state


def test_it_stays_one_batch_ahead_and_keeps_nothing(store, name, one_per_batch, monkeypatch):
    loaded, load = [], stream._load

    def watched(*arguments):
        batch = load(*arguments)
        loaded.extend(weakref.ref(tensor) for _, tensor in batch)
        return batch

    monkeypatch.setattr(stream, "_load", watched)
    for taken, _ in enumerate(store.tensors(name), 1):
        wait_until(lambda taken=taken: len(loaded) == min(taken + 1, 10), "the next has come")
        assert sum(it() is not None for it in loaded) <= 2


def test_it_gives_one_version_whatever_happens_to_the_name(store, name, one_per_batch):
    tensors = store.tensors(name)
    store.save(name, {key: -it for key, it in one_per_batch.items()}, overwrite=True)
    store.delete(name)
    assert_same(dict(tensors), one_per_batch)


@pytest.mark.usefixtures("one_per_batch")
@pytest.mark.parametrize("taken", [0, 3])
def test_dropping_it_ends_the_load(store, name, taken):
    tensors = store.tensors(name)
    for _ in range(taken):
        next(tensors)
    assert any(it.name == name for it in store.status().operations)
    del tensors
    wait_until(lambda: all(it.name != name for it in store.status().operations), "it is closed")
