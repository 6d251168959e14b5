"""Modules, optimizers and other Stateful objects, passed directly."""

import functools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint._nested_dict import flatten_state_dict

import shardkeep
from compare import assert_same
from oracles import contents, through_torch_save
from ranks import load_as_ranks, results, save_as_ranks

OPTIMIZERS = {
    "AdamW": lambda params: optim.AdamW(params, amsgrad=True),
    "SGD": lambda params: optim.SGD(params, lr=0.1, momentum=0.9),
    "plain SGD": lambda params: optim.SGD(params, lr=0.1),
    "Adafactor": optim.Adafactor,
    "Adagrad": optim.Adagrad,
    "NAdam": optim.NAdam,
    "LBFGS": lambda params: optim.LBFGS(params, max_iter=3),
    "two groups": lambda params: optim.Adam(
        [{"params": params[:2], "lr": 1}, {"params": params[2:]}]
    ),
}


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def make_job(seed, make_optimizer=OPTIMIZERS["AdamW"]):
    model = make_model(seed)
    optimizer = make_optimizer(list(model.parameters()))
    scheduler = optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(job, steps=2):
    def loss():
        job["optimizer"].zero_grad()
        value = job["model"](torch.arange(12.0).view(4, 3).sin()).square().sum()
        value.backward()
        return value.detach()

    for _ in range(steps):
        job["optimizer"].step(loss)
        job["scheduler"].step()
    return job


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_fresh_job_carries_on_exactly(store, name, make_optimizer):
    original = train(make_job(0, make_optimizer))
    store.save(name, original)
    resumed = make_job(1, make_optimizer)
    assert store.load(name, resumed).unused == []
    assert_same(contents(resumed), contents(original))
    assert_same(contents(train(resumed)), contents(train(original)))


def test_a_rollback_clears_state_that_the_checkpoint_did_not_have(store, name):
    job = make_job(0)
    store.save(name, job)
    store.load(name, train(job))
    assert_same(contents(job), contents(make_job(0)))


def test_optimizer_state_goes_by_parameter_name_and_not_by_order(store, name):
    original = train(make_job(0))
    store.save(name, original)
    assert "2.bias" in store.read(name, keys="optimizer.state")["optimizer"]["state"]
    resumed = make_job(1, lambda params: optim.AdamW(params[::-1], amsgrad=True))
    store.load(name, resumed)
    for old, new in zip(original["model"].parameters(), resumed["model"].parameters(), strict=True):
        assert_same(resumed["optimizer"].state[new], original["optimizer"].state[old])


@pytest.mark.parametrize("unnamed", ["save", "load"])
def test_an_optimizer_without_its_module_goes_by_position(store, name, unnamed):
    original, resumed = train(make_job(0)), make_job(1)
    store.save(name, contents(original) if unnamed == "save" else original)
    store.load(name, {"optimizer": resumed["optimizer"]} if unnamed == "load" else resumed)
    assert_same(resumed["optimizer"].state_dict(), original["optimizer"].state_dict())


def test_an_optimizer_with_other_groups_is_refused(store, name):
    store.save(name, train(make_job(0)))
    with pytest.raises(shardkeep.StateMismatchError, match="1 groups, not 2"):
        store.load(name, make_job(1, OPTIMIZERS["two groups"]))


def test_positions_that_have_shifted_are_refused(store, name):
    store.save(name, contents(train(make_job(0))))
    partly_frozen = make_job(1, lambda params: optim.AdamW(params[2:4], amsgrad=True))
    with pytest.raises(shardkeep.StateMismatchError, match=r"\[6\] parameters, not \[2\]"):
        store.load(name, {"optimizer": partly_frozen["optimizer"]})


def stage(*names, trained=False):
    """A pipeline stage, with a group for each layer."""
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in names})
    optimizer = optim.Adam([{"params": layer.parameters()} for layer in model.values()])
    if trained:
        for param in model.parameters():
            param.grad = torch.rand(2, 2)
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def test_stages_are_never_given_the_positions_of_another(store, name):
    results(save_as_ranks(store, name, [stage("a", trained=True), stage("b", trained=True)]))
    with pytest.raises(shardkeep.StateMismatchError, match="other parameters on each rank"):
        store.load(name, {"optimizer": stage("b")["optimizer"]})


def test_stages_may_have_more_groups_than_others(store, name):
    layers = ("a",), ("b", "c"), ("d",)
    saved, fresh = ([stage(*it, trained=trained) for it in layers] for trained in (True, False))
    results(save_as_ranks(store, name, saved))
    results(load_as_ranks(store, name, fresh))
    assert_same(list(map(contents, fresh)), list(map(contents, saved)))


@pytest.mark.parametrize("nothing", [None, {}])
@pytest.mark.parametrize("saving_rank", [0, 1])
@pytest.mark.parametrize("world_size", [1, 2])
def test_one_rank_may_save_for_all(store, name, nothing, saving_rank, world_size):
    job = train(make_job(0))
    states = [job if rank == saving_rank else dict.fromkeys(job, nothing) for rank in range(2)]
    results(save_as_ranks(store, name, states))
    resumed = [make_job(1) for _ in range(world_size)]
    results(load_as_ranks(store, name, resumed))
    assert_same(list(map(contents, resumed)), [contents(job)] * world_size)


def test_state_of_no_parameter_loads_from_an_optimizers_own_state_dict(store, name):
    original, resumed = train(make_job(0)), make_job(1)
    original["optimizer"].state["k"], resumed["optimizer"].state["k"] = torch.tensor([7]), 0
    store.save(name, contents(original))
    assert store.load(name, resumed).unused == []
    assert_same(*(job["optimizer"].state_dict()["state"]["k"] for job in (resumed, original)))


def test_optimizer_state_that_belongs_to_no_parameter_is_kept_and_rolled_back(store, run):
    original, resumed = make_job(0), make_job(1)
    store.save(f"{run}/before", original)
    original["optimizer"].state["k"] = torch.tensor([7])
    store.save(f"{run}/after", original)
    assert store.load(f"{run}/after", resumed).unused == []
    store.load(f"{run}/before", resumed, keys="optimizer.param_groups")
    assert_same(contents(resumed), contents(original))
    store.load(f"{run}/before", resumed)
    assert_same(contents(resumed), contents(make_job(0)))


@pytest.mark.parametrize("kind", ["AdamW", "two groups"])
def test_loading_only_the_model_leaves_the_optimizer_alone(store, name, kind):
    original, resumed = train(make_job(0)), train(make_job(1, OPTIMIZERS[kind]), steps=1)
    store.save(name, original)
    store.load(name, resumed, keys="model")
    expected = contents(train(make_job(1, OPTIMIZERS[kind]), steps=1))
    assert_same(contents(resumed), expected | {"model": original["model"].state_dict()})


def test_wrappers_leave_no_trace_in_the_keys(store, name):
    def wrapped(model):
        model[0] = torch.compile(checkpoint_wrapper(model[0]), backend="eager")
        return torch.compile(nn.DataParallel(model), backend="eager")

    store.save(name, wrapped(make_model(0)))
    assert_same(store.read(name), dict(make_model(0).state_dict()))
    target = wrapped(make_model(1))
    store.load(name, target)
    assert_same(list(target.state_dict().values()), list(make_model(0).state_dict().values()))


@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, functools.partial(torch.compile, backend="eager")]
)
def test_keys_that_name_a_wrapper_load_into_that_wrapper(store, name, wrap):
    saved = wrap(make_model(0)).state_dict()
    store.save(name, {"model": saved})
    report = store.load(name, {"model": (target := wrap(make_model(1)))})
    assert_same(target.state_dict(), saved)
    assert (report.missing, report.unused) == ([], [])


def stepped(model):
    optimizer = optim.Adam(model.parameters())
    sum((it * torch.rand_like(it)).sum() for it in model.parameters()).backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_optimizer_state_follows_a_parameter_that_a_hook_renames(store, name):
    old = stepped(nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 2)), nn.Linear(2, 1)))
    store.save(name, old)
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)), nn.Linear(2, 1))
    report = store.load(
        name, {"model": model, "optimizer": (new := optim.Adam(model.parameters()))}
    )
    assert_same(new.state_dict(), old["optimizer"].state_dict())
    assert (report.missing, report.unused) == ([], [])


def test_a_new_parameter_does_not_get_the_state_of_the_one_in_its_place(store, name):
    store.save(name, stepped(nn.ModuleDict({"a": nn.BatchNorm1d(2), "b": nn.BatchNorm1d(2)})))
    model = nn.ModuleDict({"a": nn.BatchNorm1d(2), "c": nn.BatchNorm1d(2)})
    optimizer = optim.Adam(model.parameters())
    with pytest.raises(shardkeep.StateMismatchError, match=r"optimizer\.state\.c\.weight"):
        store.load(name, {"model": model, "optimizer": optimizer}, keys="optimizer")
    store.load(name, {"model": model, "optimizer": optimizer}, allow_missing=True)
    assert list(optimizer.state_dict()["state"]) == [0, 1]


def test_a_model_on_the_meta_device_is_materialised_with_its_ties(store, name):
    def tied_model():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
        model[1].weight = model[0].weight
        return model

    original = tied_model()
    store.save(name, {"model": original})
    with torch.device("meta"):
        model = tied_model()
    store.load(name, {"model": model})
    assert_same(model.state_dict(), original.state_dict())
    assert model[1].weight is model[0].weight


class Position:
    def __init__(self, offset):
        self.offset = offset

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]


def test_stateful_objects_work_at_any_depth(store, name):
    store.save(name, {"data": {"loaders": [Position(3), Position({"file": 2})]}})
    loaders = [Position(0), Position(None)]
    store.load(name, {"data": {"loaders": loaders}})
    assert [loader.offset for loader in loaders] == [3, {"file": 2}]


class Average:
    """Makes its tensor on first use."""

    def __init__(self, **state):
        self.state = {"updates": 0} | state

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("place", [lambda part: part, lambda part: {"average": part}])
def test_a_stateful_object_gets_the_tensors_that_it_has_not_made_yet(store, name, place):
    used, fresh = Average(updates=3, mean=torch.ones(2)), Average()
    store.save(name, place(used))
    store.load(name, place(fresh))
    assert_same(fresh.state, used.state)


class BiasOnly(nn.Linear):
    """Leaves its frozen weight out, and takes none of the usual options."""

    def state_dict(self):
        return {"bias": self.bias.detach().clone()}


class Renamed(nn.Linear):
    def state_dict(self, **options):
        return {f"old_{k}": v.detach().clone() for k, v in super().state_dict(**options).items()}


class OwnLoader(nn.Linear):
    def load_state_dict(self, state):
        super().load_state_dict(state)


@pytest.mark.parametrize("kind", [BiasOnly, OwnLoader])
def test_a_module_may_override_how_its_state_is_taken_and_given(store, name, kind):
    saved, fresh = kind(2, 2), kind(2, 2)
    store.save(name, {"model": saved})
    store.load(name, {"model": fresh})
    assert_same(fresh.state_dict(), saved.state_dict())


def test_a_module_that_ignores_its_own_keys_is_an_error(store, name):
    store.save(name, {"model": Renamed(2, 2)})
    with pytest.raises(shardkeep.StateMismatchError, match="old_weight"):
        store.load(name, {"model": Renamed(2, 2)})


def test_optimizer_state_keeps_a_dtype_that_is_not_its_parameters(store, name):
    def job():
        model = nn.Linear(2, 2, bias=False).bfloat16()
        return {"model": model, "optimizer": optim.Optimizer(model.parameters(), {})}

    original, resumed = job(), job()
    slots = {"master": torch.rand(2, 2), "count": torch.tensor([1001])}
    original["optimizer"].state[original["model"].weight] = slots
    store.save(name, original)
    store.load(name, resumed)
    assert_same(resumed["optimizer"].state[resumed["model"].weight], slots)


def test_a_cast_model_takes_its_optimizer_along(store, name):
    store.save(name, train(make_job(0)))
    resumed = make_job(1)
    resumed["model"].double()
    store.load(name, resumed, cast=True)
    assert resumed["optimizer"].state[resumed["model"][0].weight]["exp_avg"].dtype == torch.double


def test_a_fresh_optimizer_is_not_left_empty_by_a_flat_checkpoint(store, name):
    original = train(make_job(0))
    store.save(name, original)
    store.save(name, flatten_state_dict(store.read(name))[0], overwrite=True)
    resumed = make_job(1)
    with pytest.raises(shardkeep.StateMismatchError, match=r"'optimizer\.state\.0\.weight'"):
        store.load(name, resumed)


class Counts:
    def __init__(self, **counts):
        self.counts = counts

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts.clear()
        self.counts.update(state["counts"])


def test_a_stateful_object_is_not_handed_its_own_containers(store, name):
    store.save(name, Counts(a=5))
    store.load(name, fresh := Counts(a=0))
    assert fresh.counts == {"a": 5}


def test_chained_schedulers_with_a_tensor_for_a_rate_carry_on(store, name):
    def job(seed):
        model, kinds = make_model(seed), optim.lr_scheduler
        optimizer = optim.AdamW(model.parameters(), lr=torch.tensor(0.1), fused=True)
        phases = [kinds.LinearLR(optimizer), kinds.CosineAnnealingLR(optimizer, 9)]
        scheduler = kinds.SequentialLR(optimizer, phases, [1])
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    original, resumed = train(job(0), steps=3), job(1)
    store.save(name, original)
    store.load(name, resumed)
    expected = through_torch_save(original, job(1))
    assert_same(contents(resumed), contents(expected))
    assert_same(train(resumed)["model"].state_dict(), train(original)["model"].state_dict())


class App:
    """The wrapper that DCP's tutorials use, but with the optimizer's own numbered state."""

    def __init__(self, seed):
        model, kinds = make_model(seed), optim.lr_scheduler
        optimizer = optim.Adam(model.parameters())
        warm_up = kinds.LambdaLR(optimizer, functools.partial(pow, 0.9))
        scheduler = kinds.SequentialLR(optimizer, [warm_up, kinds.MultiStepLR(optimizer, [2])], [3])
        self.job = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def state_dict(self):
        return contents(self.job)

    def load_state_dict(self, state):
        for name, part in self.job.items():
            part.load_state_dict(state[name])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("save", ["native", "save", "async_save"])
def test_numbered_keys_and_counters_come_back_whichever_interface_saved(server, store, name, save):
    original, resumed = App(0), App(1)
    train(original.job)
    if save == "native":
        store.save(name, {"app": original})
    else:
        writer = shardkeep.Writer(server.url(name))
        outcome = getattr(dcp, save)({"app": original}, storage_writer=writer)
        if save == "async_save":
            outcome.result()
    store.load(name, {"app": resumed})
    for part in "model", "optimizer":
        assert_same(*(contents(train(app.job, steps=3))[part] for app in (resumed, original)))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_list_of_empty_dicts_that_dcp_dropped_is_not_missing(store, name, tmp_path):
    def scheduler():
        optimizer = optim.SGD(make_model().parameters())
        return optim.lr_scheduler.LambdaLR(optimizer, functools.partial(pow, 0.9))

    dcp.save({"scheduler": scheduler()}, checkpoint_id=tmp_path)
    store.import_(tmp_path, name)
    assert store.load(name, {"scheduler": scheduler()}).missing == []
