"""Users' own planners, of the kinds that DCP's documentation shows."""

import argparse
import dataclasses
import io
import json
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from test_dcp import WHOLE, chunked, failure_of

import shardkeep
from compare import assert_same
from shardkeep import Reader, Writer


class RenamingSaver(dcp.DefaultSavePlanner):
    def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
        renamed = {f"foo_{key}": value for key, value in state_dict.items()}
        super().set_up_planner(renamed, storage_meta, is_coordinator)


class RenamingLoader(dcp.DefaultLoadPlanner):
    def set_up_planner(self, state_dict, metadata=None, is_coordinator=False):
        self.target = state_dict
        renamed = {f"foo_{key}": value for key, value in state_dict.items()}
        super().set_up_planner(renamed, metadata, is_coordinator)

    def load_bytes(self, read_item, value):
        self.target[read_item.dest_index.fqn[4:]] = torch.load(value, weights_only=False)


def test_planners_rename_keys(server, store, name):
    state, target = {"w": WHOLE, "step": 3}, {"w": torch.zeros(10, 3), "step": 0}
    dcp.save(state, storage_writer=Writer(server.url(name)), planner=RenamingSaver())
    assert list(store.read(name)) == ["foo_w", "foo_step"]
    dcp.load(target, storage_reader=Reader(server.url(name)), planner=RenamingLoader())
    assert_same(target, state)


class HalvingSaver(dcp.DefaultSavePlanner):
    def resolve_data(self, write_item):
        data = super().resolve_data(write_item)
        return data.half() if isinstance(data, torch.Tensor) else data


def save_halved(url):
    planner = HalvingSaver(enable_plan_caching=True)
    for _ in range(2):
        dcp.save({"w": chunked(WHOLE), "step": 3}, storage_writer=Writer(url), planner=planner)


def test_a_planner_transforms_the_data(ranks, server, store, name):
    ranks.run(2, save_halved, server.url(name))
    assert_same(store.read(name), {"w": WHOLE.half(), "step": 3})


class CoordinatorOnlySaver(dcp.DefaultSavePlanner):
    def create_global_plan(self, all_plans):
        emptied = [dataclasses.replace(plan, items=[]) for plan in all_plans[1:]]
        plans, metadata = super().create_global_plan([all_plans[0], *emptied])
        return plans, dataclasses.replace(metadata, planner_data={"ranks": len(plans)})


def save_from_the_coordinator(url):
    state = {"w": torch.full([100_000], dist.get_rank())}
    dcp.save(state, storage_writer=Writer(url), planner=CoordinatorOnlySaver())


def test_a_planner_decides_who_writes_and_adds_its_own_data(ranks, server, store, name):
    ranks.run(2, save_from_the_coordinator, server.url(name))
    assert_same(store.read(name), {"w": torch.full([100_000], 0)})
    assert Reader(server.url(name)).read_metadata().planner_data == {"ranks": 2}


class OneAtATimeLoader(dcp.DefaultLoadPlanner):
    """Lends the same scratch memory for every tensor."""

    scratch = torch.empty(30)

    def resolve_tensor(self, read_item):
        return self.scratch.view(read_item.lengths)

    def commit_tensor(self, read_item, tensor):
        self.state_dict[read_item.dest_index.fqn].copy_(tensor * 2)


def test_each_resolved_tensor_is_committed_before_the_next(server, store, name):
    store.save(name, {"a": WHOLE, "b": -WHOLE})
    state = {"a": torch.zeros(10, 3), "b": torch.zeros(10, 3)}
    dcp.load(state, storage_reader=Reader(server.url(name)), planner=OneAtATimeLoader())
    assert_same(state, {"a": WHOLE * 2, "b": WHOLE * -2})


def planners_using(dumps, loads):
    class Saver(dcp.DefaultSavePlanner):
        def transform_object(self, write_item, object):
            return io.BytesIO(dumps(object))

    class Loader(dcp.DefaultLoadPlanner):
        def load_bytes(self, read_item, value):
            self.original_state_dict[read_item.dest_index.fqn] = loads(value.read())

    return Saver(), Loader()


def test_planners_keep_values_in_their_own_format(server, name):
    saver, loader = planners_using(lambda value: json.dumps(value).encode(), json.loads)
    dcp.save({"tags": ["a"]}, storage_writer=Writer(server.url(name)), planner=saver)
    state = {"tags": None}
    dcp.load(state, storage_reader=Reader(server.url(name), allow_pickle=True), planner=loader)
    assert state == {"tags": ["a"]}


def test_a_planner_is_handed_a_pickle_only_when_allowed(server, name):
    saver, loader = planners_using(pickle.dumps, pickle.loads)
    args, state, url = argparse.Namespace(), {"args": None}, server.url(name)
    dcp.save({"args": args}, storage_writer=Writer(url), planner=saver)
    error = failure_of(dcp.load, state, storage_reader=Reader(url), planner=loader)
    assert isinstance(error, shardkeep.UnsafeValueError)
    dcp.load(state, storage_reader=Reader(url, allow_pickle=True), planner=loader)
    assert state == {"args": args}


@pytest.mark.parametrize("flatten", [True, False])
def test_the_default_planners_options_work(server, name, flatten):
    url, state = server.url(name), {"w": torch.zeros(10, 3), "step": 0, "new": torch.zeros(1)}
    saver = dcp.DefaultSavePlanner(flatten_state_dict=flatten, flatten_sharded_tensors=flatten)
    loader = dcp.DefaultLoadPlanner(flatten, flatten, allow_partial_load=True)
    dcp.save({"w": WHOLE, "step": 3}, storage_writer=Writer(url), planner=saver)
    dcp.load(state, storage_reader=Reader(url), planner=loader)
    assert_same(state, {"w": WHOLE, "step": 3, "new": torch.zeros(1)})
