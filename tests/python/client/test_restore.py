"""A load restores whatever `torch.save` and `load_state_dict` restore, or changes nothing."""

import copy
import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import shardkeep
from compare import assert_same
from oracles import Bag, contents, through_torch_save
from ranks import load_as_ranks, results, save_as_ranks


class Copying(Bag):
    """Gives and takes copies."""

    def state_dict(self):
        return copy.deepcopy(self.state)

    def load_state_dict(self, state):
        self.state = copy.deepcopy(state)


class Clearing(Bag):
    """Wipes its own memory before it takes what it is given."""

    def load_state_dict(self, state):
        torch.utils._pytree.tree_map_only(torch.Tensor, lambda it: it.zero_(), self.state)
        self.state = state


class Extra(nn.Linear):
    def __init__(self, state):
        super().__init__(1, 1)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def generated(rng, depth=3):
    """States of few names and shapes, so that two of them are often partly alike."""
    kind = rng.choice(
        ["tensor", "tensor", "array", "value", *["dict", "dict", "list", "tuple"] * bool(depth)]
    )
    shape = rng.choice([(), (0,), (2,), (2,), (3, 2)])
    if kind == "tensor":
        return torch.full(
            shape, rng.randrange(1, 99), dtype=rng.choice([torch.float32, torch.int64])
        )
    if kind == "array":
        return np.full(
            shape, rng.randrange(1, 99), np.int16
        )  # Another dtype, or it could be either.
    if kind == "value":
        return rng.choice([None, 3, 0.5, "text", b"bytes", {1, 2}, [], {}, (1, [2])])
    items = [generated(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == "dict":
        return dict(zip(rng.sample(["a", "b", "c", 0, 1], len(items)), items, strict=True))
    return items if kind == "list" else tuple(items)


def drifted(rng, node):
    """A state as the same object may have had at another time."""
    if rng.random() < 0.2:
        return generated(rng, 2)
    if isinstance(node, dict):
        items = [(name, drifted(rng, it)) for name, it in node.items() if rng.random() < 0.8]
        return dict(rng.sample(items, len(items))) | (
            {"new": generated(rng, 1)} if rng.random() < 0.3 else {}
        )
    if isinstance(node, list | tuple):
        items = [drifted(rng, it) for it in node[: rng.randrange(1, 5)]]
        return type(node)(items + items[:1] * (rng.random() < 0.3))  # One object, twice.
    return node * 0 + 100 if isinstance(node, torch.Tensor) else copy.deepcopy(node)


def without_empty_dicts(node):
    """A load leaves one that was not saved, because DCP would have dropped it."""
    if isinstance(node, dict):
        return {name: without_empty_dicts(it) for name, it in node.items()} or None
    return type(node)(map(without_empty_dicts, node)) if isinstance(node, list | tuple) else node


@pytest.mark.parametrize("kind", [Bag, Copying, Clearing, Extra])
def test_generated_objects_are_restored_as_torch_save_restores_them(store, run, kind):
    for seed in range(150):
        rng = random.Random(seed)
        saved = {"x": generated(rng), "y": generated(rng)} if seed % 3 else generated(rng)
        live = without_empty_dicts(drifted(rng, saved))
        old, new = {"it": kind(saved)}, {"it": kind(live)}
        expected = through_torch_save(old, {"it": kind(copy.deepcopy(live))})
        store.save(f"{run}/seed-{seed}", old)
        report = store.load(f"{run}/seed-{seed}", new)
        assert_same(new["it"].state, expected["it"].state, f"seed {seed}")
        assert (report.missing, report.unused) == ([], []), seed


class Growing(nn.Module):
    """Has a buffer that grows, and one that appears."""

    def __init__(self, length=0):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(2))
        self.register_buffer("queue", torch.rand(length))
        self.register_buffer("mean", torch.rand(3) if length else None)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.queue = self.queue.new_empty(state[prefix + "queue"].shape)
        self.mean = torch.empty(3) if prefix + "mean" in state else None
        super()._load_from_state_dict(state, prefix, *rest)


class Fused(nn.Module):
    """Once had two weights."""

    def __init__(self):
        super().__init__()
        self.both = nn.Parameter(torch.rand(4, 2))
        self.register_load_state_dict_pre_hook(self._fuse)

    @staticmethod
    def _fuse(_, state, prefix, *rest):
        if prefix + "up" in state:
            state[prefix + "both"] = torch.cat([state.pop(prefix + n) for n in ("up", "down")])


class Apart(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.rand(2, 2)) for _ in range(2))


def versioned(version):
    class Scaled(nn.Linear):
        _version = version

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            factor = 10 ** (version - metadata["version"])
            state[prefix + "weight"] = state[prefix + "weight"] * factor
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    return Scaled(2, 2)


def used(module, *shape):
    module(torch.rand(*shape))
    return module


def quantized():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))


CHANGES = {
    "grew": (lambda: Growing(5), Growing),
    "shrank": (Growing, lambda: Growing(5)),
    "fused by a hook": (Apart, Fused),
    "old weight norm": (
        lambda: nn.utils.weight_norm(nn.Linear(2, 3)),
        lambda: parametrizations.weight_norm(nn.Linear(2, 3)),
    ),
    "an older version": (lambda: versioned(2), lambda: versioned(3)),
    "lazy": (lambda: used(nn.LazyLinear(2), 3), lambda: nn.LazyLinear(2)),
    "lazy buffers": (lambda: used(nn.LazyBatchNorm1d(), 4, 3), nn.LazyBatchNorm1d),
    "an observer": (
        lambda: used(torch.ao.quantization.PerChannelMinMaxObserver(), 4, 3),
        torch.ao.quantization.PerChannelMinMaxObserver,
    ),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [lambda it: it, nn.DataParallel], ids=["plain", "wrapped"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_module_takes_what_its_hooks_accept(store, name, change, wrap):
    old, new, expected = ({"m": nn.Sequential(nn.Linear(1, 1), change[i]())} for i in (0, 1, 1))
    store.save(name, old)
    report = store.load(name, {"m": wrap(new["m"])})
    assert_same(contents(new), contents(through_torch_save(old, expected)))
    assert (report.missing, report.unused) == ([], [])


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_a_quantized_module_is_restored_by_a_load_and_from_a_read(store, name):
    old, loaded, read = quantized(), quantized(), quantized()
    store.save(name, {"m": old})
    store.load(name, {"m": loaded})
    read.load_state_dict(store.read(name)["m"])
    assert_same([it(torch.ones(1, 4)) for it in (loaded, read)], [old(torch.ones(1, 4))] * 2)


def test_a_lazy_module_that_was_never_used_stays_lazy(store, name):
    with pytest.warns(shardkeep.CheckpointWarning, match="pickled"):
        store.save(name, {"m": nn.LazyLinear(2)})
    store.load(name, {"m": (fresh := nn.LazyLinear(2))}, allow_pickle=True)
    assert fresh.has_uninitialized_params()


class Lenient:
    """Wraps a module, and ignores the keys that are missing."""

    def __init__(self, module, strict=False):
        self.module, self.strict = module, strict

    def state_dict(self):
        return self.module.state_dict()

    def load_state_dict(self, state):
        self.module.load_state_dict(state, strict=self.strict)


class InPlace(Lenient):
    """Counts on being filled in place, as DCP does it."""

    def load_state_dict(self, state):
        pass


WRAPPERS = [lambda it: it, Lenient, lambda it: Lenient(it, strict=True), InPlace]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize(
    ("both", "problem"),
    [
        (None, "is missing"),
        (torch.ones(3, 2), "has shape"),
        (torch.ones(4, 2).double(), "is torch.float64"),
    ],
)
def test_a_parameter_that_no_hook_supplies_fails_and_changes_nothing(
    store, name, wrap, both, problem
):
    def job():
        model = nn.Sequential(nn.Linear(2, 2), Fused())
        return {
            "first": Bag({"w": torch.rand(random.randrange(1, 999))}),
            "m": model,
            "last": nn.Linear(2, 2),
        }

    saved, live = contents(job()), job()
    saved["m"]["1.both"] = both
    store.save(name, saved | {"m": {k: v for k, v in saved["m"].items() if v is not None}})
    before = copy.deepcopy(contents(live))
    with pytest.raises(shardkeep.StateMismatchError, match=f"'m.1.both' {problem}") as failure:
        store.load(name, live | {"m": wrap(live["m"])})
    assert failure.value.keys == ["m.1.both"]
    assert_same(contents(live), before)


def test_a_wrapper_of_part_of_a_model_loads_that_part(store, name):
    whole = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)})
    part = nn.ModuleDict({"a": nn.Linear(2, 2)})
    store.save(name, {"m": whole})
    with pytest.warns(
        shardkeep.CheckpointWarning, match="until 'm.b.weight', 'm.b.bias' were left out"
    ):
        report = store.load(name, {"m": Lenient(part, strict=True)})
    assert report.unused == ["m.b.weight", "m.b.bias"]
    assert_same(part["a"].state_dict(), whole["a"].state_dict())


@pytest.mark.parametrize("loading_ranks", [2, 3])
def test_a_stage_is_not_sent_the_tensors_of_other_stages(store, name, loading_ranks):
    def stage(rank):
        return {"m": Lenient(nn.ModuleDict({str(rank % 2): nn.Linear(2, 2)}), strict=True)}

    results(save_as_ranks(store, name, [stage(0), stage(1)]))
    reports = results(load_as_ranks(store, name, list(map(stage, range(loading_ranks)))))
    assert [report.bytes for report in reports] == [6 * 4] * loading_ranks


class Updating:
    def __init__(self, **fields):
        vars(self).update(fields)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_value_that_an_object_can_do_without_is_reported(store, name):
    store.save(name, {"it": Updating(step=3)})
    with pytest.warns(shardkeep.CheckpointWarning, match="lacks 'it.rate'"):
        report = store.load(name, {"it": (newer := Updating(step=0, rate=0.5))})
    assert (report.missing, vars(newer)) == (["it.rate"], {"step": 3, "rate": 0.5})


class Renaming(Updating):
    def load_state_dict(self, state):
        self.total = state["sum"] if "sum" in state else state["total"]


@pytest.mark.parametrize("value", [0.0, 7.0])
def test_an_object_may_take_a_tensor_under_an_old_name(store, name, value):
    store.save(name, {"it": {"sum": torch.tensor(value)}})
    store.load(name, {"it": (live := Renaming(total=torch.tensor(0.0)))})
    assert live.total == value


def tied(device):
    with torch.device(device):
        model = nn.ModuleDict({"embed": nn.Embedding(4, 2), "head": nn.Linear(2, 4, bias=False)})
        model["head"].register_buffer("scale", torch.ones(1), persistent=False)
    model["head"].weight = model["embed"].weight
    return model


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("stored", ["embed.weight", "head.weight"])
@pytest.mark.parametrize("options", [{}, {"allow_missing": True}, {"keys": "*d.weight"}])
def test_one_name_of_a_tied_pair_is_enough(store, name, device, stored, options):
    store.save(name, {stored: (table := torch.rand(4, 2))})
    report = store.load(name, model := tied(device), **options)
    assert model["head"].weight is model["embed"].weight
    assert_same(model["head"].weight, table)
    assert (report.missing, report.left_on_meta) == ([], ["head.scale"] * (device == "meta"))


def test_one_name_of_a_tied_pair_is_enough_for_a_state_dict(store, name):
    store.save(name, {"embed.weight": (table := torch.rand(4, 2))})
    store.load(name, (model := tied("cpu")).state_dict())
    assert_same(model["head"].weight, table)


class Attributes(dict):
    """Makes any attribute that it is asked for."""

    def __getattr__(self, name):
        if name.startswith("__") and name != "__create_write_items__":
            raise AttributeError(name)
        return self.setdefault(name, Attributes())


def test_a_dict_is_never_asked_for_attributes(store, name):
    store.save(name, {"config": (saved := Attributes(lr=1))})
    store.load(name, {"config": (fresh := Attributes(lr=2))})
    assert saved == fresh == {"lr": 1}


def test_an_ordered_cache_comes_back_in_its_order(store, name):
    store.save(name, Bag({"cache": OrderedDict(b=torch.ones(1), a=torch.zeros(1))}))
    store.load(name, live := Bag({"cache": OrderedDict(a=torch.ones(1), b=torch.ones(1))}))
    assert_same(live.state, {"cache": OrderedDict(b=torch.ones(1), a=torch.zeros(1))})


class Holding:
    def __init__(self, loader, **defaults):
        self.loader, self.defaults = loader, defaults

    def state_dict(self):
        return {"loader": self.loader.state_dict(), **self.defaults}

    def load_state_dict(self, state):
        self.loader.load_state_dict(state["loader"])


@pytest.mark.filterwarnings("ignore::shardkeep.CheckpointWarning")
@pytest.mark.parametrize("place", ["alone", "held", "held on trial"])
def test_asking_a_loader_for_its_state_does_not_start_it(store, run, place):
    from torchdata import nodes

    def state(loader, **defaults):
        return {"data": loader if place == "alone" else Holding(loader, **defaults)}

    old, new, third = (nodes.Loader(nodes.IterableWrapper(range(6))) for _ in range(3))
    items = iter(old)
    assert [next(items), next(items)] == [0, 1]
    store.save(f"{run}/a", state(old))
    store.load(f"{run}/a", state(new, epoch=0) if place == "held on trial" else state(new))
    store.save(f"{run}/b", state(new))
    store.load(f"{run}/b", state(third))
    assert list(new) == list(third) == [2, 3, 4, 5]
