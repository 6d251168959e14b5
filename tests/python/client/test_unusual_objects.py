"""Unusual objects, on which taking what was saved could go wrong without a word."""

import collections
import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import shardkeep
from oracles import Bag
from ranks import results, save_as_ranks

pytestmark = pytest.mark.filterwarnings("ignore::shardkeep.CheckpointWarning")


def test_released_arrays_load_into_one_placeholder_used_twice(store, name, monkeypatch):
    def as_released(key, value):
        torch.save(value.item, buffer := io.BytesIO())
        return b"T" + buffer.getvalue()

    with monkeypatch.context() as patch:
        patch.setattr("shardkeep._state.values.encode", as_released)
        store.save(name, {"x": SimpleNamespace(item=[np.full(2, 1.0), np.full(2, 2.0)])})
    store.load(name, state := {"x": [np.zeros(2)] * 2}, allow_pickle=True)
    assert [it.tolist() for it in state["x"]] == [[1, 1], [2, 2]]


def test_per_rank_arrays_load_into_one_placeholder_used_twice(store, name):
    store.save(name, {"x": shardkeep.PerRank([np.full(2, 1.0), np.full(2, 2.0)])})
    store.load(name, {"x": (live := shardkeep.PerRank([np.zeros(2)] * 2))})
    assert [it.tolist() for it in live.value] == [[1, 1], [2, 2]]


def test_an_array_that_views_a_tensor_of_the_state(store, name):
    store.save(name, {"w": torch.ones(4), "best": np.full(4, 2, np.float32)})
    w = torch.zeros(4)
    store.load(name, state := {"w": w, "best": w.numpy()})
    assert (state["w"].tolist(), state["best"].tolist()) == ([1] * 4, [2] * 4)


def test_an_array_and_its_view_over_foreign_memory(store, name):
    store.save(name, {"a": np.ones(4, np.float32), "b": np.full(4, 2, np.float32)})
    a = torch.zeros(4).numpy()
    store.load(name, state := {"a": a, "b": a[:]})
    assert (state["a"].tolist(), state["b"].tolist()) == ([1] * 4, [2] * 4)


def test_an_object_on_trial_that_starts_out_aliasing_the_model(store, name):
    model = nn.Linear(2, 2, bias=False)
    saved = {"best": torch.full((2, 2), 7.0), "history": torch.ones(3)}
    store.save(name, {"model": model, "tracker": Bag(saved)})
    fresh = nn.Linear(2, 2, bias=False)
    tracker = Bag({"best": fresh.weight.detach(), "history": torch.zeros(0)})
    store.load(name, {"model": fresh, "tracker": tracker})
    assert torch.equal(fresh.weight, model.weight)
    assert torch.equal(tracker.state["best"], saved["best"])


class Merging:
    def __init__(self, module):
        self.module = module

    def state_dict(self):
        return self.module.state_dict()

    def load_state_dict(self, state):
        self.module.load_state_dict({**self.module.state_dict(), **state})


def test_a_missing_parameter_that_is_copied_onto_itself(store, name):
    store.save(name, {"m": {"weight": torch.ones(2, 2)}})
    with pytest.raises(shardkeep.StateMismatchError, match=r"m\.bias"):
        store.load(name, {"m": Merging(nn.Linear(2, 2))})


def test_a_missing_view_of_a_flat_buffer(store, name):
    class InPlace:
        flat = torch.zeros(4)

        def state_dict(self):
            return {"a": self.flat[:2], "b": self.flat[2:]}

        def load_state_dict(self, state):
            pass

    store.save(name, {"it": {"a": torch.ones(2)}})
    with pytest.raises(shardkeep.StateMismatchError, match=r"it\.b"):
        store.load(name, {"it": InPlace()})


def versioned(version):
    class Scaled(nn.Linear):
        _version = version

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if version == 2 and (metadata.get("version") or 1) < 2:
                state[prefix + "weight"] = state[prefix + "weight"] * 10
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    return Scaled(2, 2)


def test_a_missing_key_does_not_make_a_released_checkpoint_old(store, name):
    store.save(name, {"m": {"weight": torch.ones(2, 2)}})  # With no version.
    store.load(name, {"m": (new := versioned(2))}, allow_missing=True)
    assert torch.equal(new.weight, torch.ones(2, 2))


class Scale(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, scale):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=torch.float32)

    def __init__(self, inner, scale):
        self.inner, self.scale = inner, scale

    def __repr__(self):
        return f"Scale({self.inner}, {self.scale})"

    def __tensor_flatten__(self):
        return ["inner"], self.scale

    @classmethod
    def __tensor_unflatten__(cls, inner, scale, shape, stride):
        return cls(inner["inner"], scale)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        aten = torch.ops.aten
        if func in (aten.detach.default, aten.slice.Tensor, aten.alias.default):
            return cls(func(args[0].inner, *args[1:]), args[0].scale)
        plain = [it.inner.float() * float(it.scale) if isinstance(it, cls) else it for it in args]
        return func(*plain, **(kwargs or {}))


def test_one_instance_does_not_decide_for_its_whole_class(store, name):
    store.save(name, {"a": Scale(torch.ones(4), 1.0), "b": Scale(torch.ones(4), 5.0)})
    store.load(name, state := {"a": torch.zeros(4), "b": torch.zeros(4)})
    assert state["b"].tolist() == [5] * 4


class Two:
    def __float__(self):
        return 2.0


class OtherScale(Scale):
    pass


def test_a_subclass_with_an_odd_context_is_still_saved(store, name):
    store.save(name, {"x": OtherScale(torch.ones(4, dtype=torch.int8), Two())})
    store.load(name, state := {"x": torch.zeros(4)})
    assert state["x"].tolist() == [2] * 4


def test_load_state_dict_is_called_once(store, name):
    class Counting:
        def __init__(self):
            self.epoch, self.log = torch.tensor(0), []

        def state_dict(self):
            return {"epoch": self.epoch, "line": "saved"}

        def load_state_dict(self, state):
            self.epoch.copy_(state["epoch"]).add_(1)
            self.log.append(state["line"])

    store.save(name, {"it": Counting()})
    store.load(name, {"it": (live := Counting())})
    assert live.log == ["saved"]


class Clearing(Bag):
    def load_state_dict(self, state):
        for it in self.state.values():
            it.zero_()
        self.state = state


@pytest.mark.parametrize("case", ["many", "mostly zero", "strided"])
def test_an_object_that_clears_itself_gets_every_tensor(store, name, case):
    def make():
        if case == "many":
            return {f"t{i}": torch.zeros(2) for i in range(1001)}
        return {"t": torch.zeros(100_000) if case == "mostly zero" else torch.zeros(2, 3).T}

    saved = make()
    for it in saved.values():
        it[1] = 5
    store.save(name, {"it": Bag(saved)})
    store.load(name, {"it": (live := Clearing(make()))})
    assert [key for key in saved if not torch.equal(live.state[key], saved[key])] == []


def test_a_wrapper_of_shards_is_not_sent_the_whole_optimizer(store, name):
    def shard(length):
        return shardkeep.Shard(torch.ones(length), (length,), (0,))

    store.save(name, {"app": Bag({"model": {"w": shard(4)}, "optim": {"m": shard(100_000)}})})
    report = store.load(name, {"app": Bag({"model": {"w": shard(4)}})})
    assert report.bytes == 16


def test_an_unwanted_pickle_does_not_fail_the_load(store, name):
    store.save(name, {"app": Bag({"w": torch.ones(2), "args": SimpleNamespace(lr=1)})})
    assert store.load(name, {"app": Bag({"w": torch.zeros(2)})}).unused == ["app.args"]


def test_unwanted_per_rank_state_does_not_fail_another_world(store, name):
    states = [{"app": Bag({"w": torch.ones(2), "rng": shardkeep.PerRank(r)})} for r in range(2)]
    results(save_as_ranks(store, name, states))
    assert store.load(name, {"app": Bag({"w": torch.zeros(2)})}).unused == ["app.rng"]


def test_a_stateful_slot_of_an_optimizer_stays_an_object(store, name):
    def make(value):
        optimizer = torch.optim.SGD([param := nn.Parameter(torch.zeros(2))], lr=0.1)
        optimizer.state[param]["projector"] = Bag({"basis": torch.full((3,), value)})
        return optimizer, param

    store.save(name, {"opt": make(1.0)[0]})
    live, param = make(0.0)
    store.load(name, {"opt": live})
    assert live.state[param]["projector"].state["basis"].tolist() == [1, 1, 1]


def test_allow_missing_keeps_a_new_key_of_extra_state(store, name):
    class Extra(nn.Linear):
        def __init__(self, **extra):
            super().__init__(1, 1)
            self.extra = extra

        def get_extra_state(self):
            return dict(self.extra)

        def set_extra_state(self, state):
            self.extra = {key: state[key] for key in self.extra}

    store.save(name, {"m": Extra(a=1)})
    report = store.load(name, {"m": (live := Extra(a=0, b=5))}, allow_missing=True)
    assert (live.extra, report.missing) == ({"a": 1, "b": 5}, ["m._extra_state.b"])


def test_allow_missing_keeps_a_new_field_of_a_configuration(store, name):
    omegaconf = pytest.importorskip("omegaconf")
    store.save(name, {"cfg": {"a": 1}})  # As earlier releases stored one.
    live = omegaconf.OmegaConf.create({"a": 0, "b": 5})
    report = store.load(name, {"cfg": live}, allow_missing=True)
    assert (dict(live), report.missing) == ({"a": 1, "b": 5}, ["cfg.b"])


class RootOnly(torch.optim.SGD):
    def state_dict(self):
        dist.barrier()  # Stands for a gather to rank 0.
        return super().state_dict() if dist.get_rank() == 0 else {}

    def load_state_dict(self, state):
        if dist.get_rank() == 0:
            super().load_state_dict(state)


def _gathering_optimizer(address, name):
    optimizer = RootOnly([nn.Parameter(torch.zeros(2))], lr=0.1)
    with shardkeep.connect(address, timeout=20) as store:
        store.save(name, {"opt": optimizer})
        store.load(name, {"opt": optimizer})


def test_an_optimizer_that_gathers_to_rank_0_does_not_hang(server, ranks, name):
    ranks.run(2, _gathering_optimizer, server.address, name, seconds=25)


Stats = collections.namedtuple("Stats", "mean std")


def test_a_named_tuple_of_arrays_keeps_its_class(store, name):
    store.save(name, {"stats": Stats(np.ones(2), np.ones(2))})
    store.load(name, state := {"stats": None}, allow_pickle=True)
    assert type(state["stats"]) is Stats


def test_read_does_not_blend_the_ranks_lists_of_arrays(store, name):
    states = [{"seen": [np.full(1, 0)]}, {"seen": [np.full(1, 1), np.full(1, 1)]}]
    results(save_as_ranks(store, name, states))
    assert [it.tolist() for it in store.read(name)["seen"]] == [[0]]


def test_cast_does_not_apply_to_an_array_that_is_a_value(store, name):
    store.save(name, {"x": np.array([0.5, 1.5])})
    store.load(name, state := {"x": np.zeros(2, int)}, cast=True)
    assert state["x"].tolist() == [0.5, 1.5]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_dcp_refuses_a_shard_of_numpy(server, store, name):
    store.save(name, {"x": shardkeep.Shard(np.ones(4), (4,), (0,))})
    state = {"x": shardkeep.Shard(np.zeros(2), (4,), (1,))}
    with pytest.raises(dcp.CheckpointException, match=r"use Store\.load"):
        dcp.load(state, storage_reader=shardkeep.Reader(server.url(name)))
