"""The path through pinned buffers and a side stream.

The tests run on the CPU too, so that one that fails on a GPU is known to be sound itself.
"""

import contextlib

import pytest
import torch

import shardkeep
from compare import assert_same
from ranks import load_as_ranks, results, save_as_ranks

NEEDS_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_A_GPU)])


def still_being_computed(values, device):
    """A tensor that holds `values` only once the current stream has caught up."""
    source, result = values.to(device), torch.zeros_like(values, device=device)
    if result.is_cuda:
        torch.cuda._sleep(500_000_000)
    return result.copy_(source)


def another_stream(device):
    return torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext()


@pytest.mark.parametrize("call", ["save", "async_save"])
def test_a_save_follows_the_work_queued_on_the_current_stream(store, name, call, device):
    values = torch.randn(3000, 1000)
    with another_stream(device):
        tensor = still_being_computed(values, device)
        getattr(store, call)(name, {"dense": tensor, "strided": tensor.t()[1::2]})
        tensor.zero_()
    store.wait()
    assert_same(store.read(name), {"dense": values, "strided": values.t()[1::2]})


def test_a_load_follows_the_work_queued_on_the_current_stream(store, name, device):
    values = torch.randn(3000, 1000)
    store.save(name, {"same": values, "cast": values})
    state = {
        "same": still_being_computed(torch.ones(1000, 3000), device).t(),
        "cast": still_being_computed(torch.ones(3000, 1000).half(), device),
    }
    store.load(name, state, cast=True)
    assert_same(state, {"same": values, "cast": values.half()})


def test_a_load_has_ended_when_it_returns(store, name, device):
    saved = torch.rand(4096, 4096)
    store.save(name, {"w": saved})
    target = torch.zeros(4096, 4096, device=device).T
    store.load(name, {"w": target})
    assert torch.equal(target.cpu(), saved)


def test_an_object_gets_a_tensor_that_grew_on_its_own_device(store, name, device):
    class Queue:
        items = torch.empty(0, device=device)

        def state_dict(self):
            return {"items": self.items}

        def load_state_dict(self, state):
            self.items = state["items"]

    store.save(name, {"items": torch.arange(3.0)})
    store.load(name, queue := Queue())
    assert queue.items.device.type == device and queue.items.tolist() == [0, 1, 2]


@pytest.mark.parametrize("call", ["save", "async_save"])
def test_every_dtype_and_size_comes_back_on_the_device(store, name, call, device):
    dtypes = torch.bool, torch.int64, torch.bfloat16, torch.float8_e4m3fn, torch.complex64
    values = {
        f"{dtype} {size}".replace(".", " "): torch.randint(9, size).to(dtype)
        for dtype in dtypes
        for size in [(), (0, 3), (5,), (3001, 1003)]
    }
    getattr(store, call)(name, {key: it.to(device) for key, it in values.items()})
    store.wait()
    state = {key: torch.zeros(it.shape, device=device).to(it.dtype) for key, it in values.items()}
    store.load(name, state)
    assert_same(state, values)


def test_a_delta_updates_weights_on_the_device(store, run, device):
    trained = {"w": torch.randn(3000, 1000, device=device).bfloat16()}
    held = {"w": torch.zeros_like(trained["w"])}
    store.save(f"{run}/1", trained, delta=True)
    store.load(f"{run}/1", held)
    trained["w"][::50, ::3] += 1
    store.save(f"{run}/2", trained, delta=True)
    store.load(f"{run}/2", held, since=f"{run}/1")
    assert torch.equal(held["w"], trained["w"])


def test_training_goes_on_alike_from_a_checkpoint(store, name, device):
    def build():
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64)).to(device)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}

    def step(state, batch):
        state["model"](batch).pow(3).mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()

    batches = torch.randn(2, 8, 64, device=device)
    unbroken, resumed = build(), build()
    step(unbroken, batches[0])
    store.async_save(name, unbroken)
    step(unbroken, batches[1])
    store.wait()
    store.load(name, resumed)
    step(resumed, batches[1])
    torch.testing.assert_close(
        resumed["model"].state_dict(), unbroken["model"].state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("call", ["save", "async_save"])
def test_views_and_ties_come_back(store, name, call, device):
    def build(make):
        image, waves = make(6, 5, 301, 203), make(700, 900, dtype=torch.complex64)
        return {
            "channels last": image.to(device, memory_format=torch.channels_last),
            "conjugate": waves.to(device).conj(),
            "negative": waves.to(device).conj().imag,
            "on the host": make(7),
            **dict.fromkeys(["embedding", "head"], make(50, 4).to(device)),
        }

    saved = build(torch.randn)
    getattr(store, call)(name, saved)
    store.wait()
    store.load(name, state := build(torch.zeros))
    assert_same(state, saved)


def test_a_sparse_tensor_and_a_tensor_in_a_value_are_saved(store, name, device):
    dense = torch.eye(4, device=device)
    store.save(name, {"sparse": dense.to_sparse(), "best": (3, {0.5: dense[1]})})
    state = store.read(name)
    assert_same(state["sparse"].to_dense(), dense)
    assert_same(state["best"], (3, {0.5: dense[1]}))


def test_async_saves_of_a_growing_state_each_keep_their_moment(store, run, device):
    state, expected = {}, []
    for step in range(4):
        state[f"w{step}"] = torch.randn(1000, 1000 * (step + 1), device=device)
        expected.append({key: it.cpu().clone() for key, it in state.items()})
        store.async_save(f"{run}/{step}", state)
        for tensor in state.values():
            tensor.add_(1)
    store.wait()
    assert_same([store.read(f"{run}/{step}") for step in range(4)], expected)


def test_a_default_device_changes_nothing(store, run, device):
    values = {"w": torch.randn(1500, 1000), "step": 3}
    with torch.device(device):
        state = {"w": values["w"].to(device), "step": 3}
        store.save(f"{run}/1", state)
        store.async_save(f"{run}/2", state).result()
        store.load(f"{run}/1", filled := {"w": torch.zeros(1500, 1000), "step": 0})
        read, streamed = store.read(f"{run}/2"), dict(store.tensors(f"{run}/2"))
    assert_same([filled, read, streamed], [values, values, {"w": values["w"]}])


def test_rows_on_two_ranks_load_as_columns_on_three(store, name, device):
    whole = torch.randn(2000, 1500, device=device)

    def split(tensor, ranks, dim):
        parts = tensor.chunk(ranks, dim)
        offsets = [[i * parts[0].shape[dim] * (d == dim) for d in (0, 1)] for i in range(ranks)]
        return [shardkeep.Shard(it, tensor.shape, offsets[i]) for i, it in enumerate(parts)]

    rows = [{"w": it, "replica": whole} for it in split(whole, 2, 0)]
    results(save_as_ranks(store, name, rows))
    loaded = torch.zeros_like(whole)
    results(load_as_ranks(store, name, [{"w": it} for it in split(loaded, 3, 1)]))
    assert_same([loaded, store.read(name)["replica"]], [whole, whole])
