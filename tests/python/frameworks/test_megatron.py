"""Megatron-Core's sharded state dicts, with its own checkpoints as the oracle.

Megatron's models, optimizers and checkpoints ask for a GPU, so they run under `stubbed_cuda`.
Shardkeep's calls never do.
"""

import argparse
import contextlib
import importlib.util
import io
import os
import queue
import runpy
import warnings
from fractions import Fraction
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

import shardkeep
from compare import assert_same
from layouts import mesh_of
from ranks import Ranks


@pytest.fixture(scope="module")
def ranks():
    """Megatron has global state, and adds to PyTorch's, so it stays out of the shared pool."""
    pool = Ranks()
    yield pool
    pool.close()


@contextlib.contextmanager
def connected(address):
    """Only the ranks pay for importing Megatron."""
    import shardkeep.megatron

    warnings.simplefilter("error", shardkeep.CheckpointWarning)
    with shardkeep.connect(address, timeout=60) as store:
        yield store


@contextlib.contextmanager
def stubbed_cuda():
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.optimizer import DistributedOptimizer

    tensor, type_of = torch.tensor, torch.Tensor.type
    setter = "_set_main_param_and_optimizer_states"
    set_states = getattr(DistributedOptimizer, setter)

    def on_cpu(*args, device=None, **options):
        return tensor(*args, **options)

    def cuda_type(self, *args):
        return type_of(self, *args) if args else type_of(self).replace("torch.", "torch.cuda.")

    def keeping_step(self, parameter, states):
        """Megatron expects its GPU's Adam, which has no `step` for each parameter."""
        step = self._get_main_param_and_optimizer_states(parameter)["step"]
        set_states(self, parameter, states | {"step": step})

    with (
        mock.patch.object(DistributedOptimizer, setter, keeping_step),
        mock.patch("torch.cuda.current_device", lambda: "cpu"),
        mock.patch("torch.cuda.synchronize"),
        mock.patch("torch.Tensor.cuda", lambda self: self),
        mock.patch("torch.Tensor.type", cuda_type),
        mock.patch("torch.tensor", on_cpu),
        # Megatron's own queue has a manager process, which would outlive the rank.
        mock.patch.object(filesystem_async, "_results_queue", queue.Queue()),
    ):
        yield


class Gpt:
    """A mixture of experts with tied, padded embeddings, and the distributed optimizer."""

    def __init__(self, parallelism, seed, sharding="fully_reshardable"):
        from megatron.core import parallel_state
        from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
        from megatron.core.transformer import TransformerConfig

        sizes = {f"{parallelism}_model_parallel_size": dist.get_world_size()} if parallelism else {}
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(**sizes)
        config = TransformerConfig(
            num_layers=6,
            hidden_size=12,
            num_attention_heads=6,
            ffn_hidden_size=18,
            num_moe_experts=6,
            gated_linear_unit=True,
            add_bias_linear=False,
            use_cpu_initialization=True,
            bf16=True,
            params_dtype=torch.bfloat16,
            pipeline_dtype=torch.bfloat16,
            **sizes,
        )
        self.model = GPTModel(
            config,
            get_gpt_layer_local_spec(num_experts=6),
            vocab_size={1: 25, 2: 26, 3: 27}[config.tensor_model_parallel_size],
            max_sequence_length=4,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=True,
        ).bfloat16()
        ddp = DistributedDataParallelConfig(use_distributed_optimizer=True)
        self.optimizer = get_megatron_optimizer(
            OptimizerConfig(lr=0.1, bf16=True, use_distributed_optimizer=True),
            [DistributedDataParallel(config, ddp, self.model)],
        )
        self.metadata = {
            "distrib_optim_sharding_type": sharding,
            "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        }
        # Even replicas differ, so a load shows which of them was saved.
        torch.manual_seed(10 * seed + dist.get_rank())
        for parameter in self.model.parameters():
            parameter.data.normal_()
        self.optimizer.reload_model_params()
        for optimizer in self.optimizer.chained_optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = torch.randn_like(parameter)
            for _ in range(1 + seed):
                optimizer.optimizer.step()

    def sharded(self, *, loading=False):
        model = self.model.sharded_state_dict(metadata=self.metadata)
        optimizer = self.optimizer.sharded_state_dict(model, loading, metadata=self.metadata)
        return {"model": model, "optimizer": optimizer, "content_metadata": dict(self.metadata)}

    @torch.no_grad()
    def take(self, loaded):
        """Loads a state, and returns what the model and the optimizer then hold."""
        self.model.load_state_dict(loaded["model"])
        self.optimizer.load_state_dict(loaded["optimizer"])
        chain = self.optimizer.chained_optimizers
        optimizers = [it.optimizer.state_dict() for it in chain]
        masters = [it.get_parameters() for it in chain]
        weights = dict(self.model.state_dict())
        return weights, masters, optimizers, loaded["args"], loaded["content_metadata"]


def save_both_ways(address, name, folder, parallelism, sharding="fully_reshardable"):
    with connected(address) as store:
        from megatron.core import dist_checkpointing

        common = {"args": argparse.Namespace(rank=dist.get_rank())}
        with stubbed_cuda():
            gpt = Gpt(parallelism, 0, sharding)
            dist_checkpointing.save(gpt.sharded() | common, str(folder))
            sharded = gpt.sharded() | common
        shardkeep.megatron.save(store, name, sharded)


def load_both_ways(address, name, folder, parallelism, sharding="fully_reshardable"):
    with connected(address) as store:
        from megatron.core import dist_checkpointing

        with stubbed_cuda():
            gpt = Gpt(parallelism, 1, sharding)
            expected = gpt.take(dist_checkpointing.load(gpt.sharded(loading=True), str(folder)))
            gpt = Gpt(parallelism, 2, sharding)
            sharded = gpt.sharded(loading=True)
        loaded = shardkeep.megatron.load(store, name, sharded)
        with stubbed_cuda():
            assert_same(gpt.take(loaded), expected)
        return sum(it.numel() for it in gpt.model.parameters())


@pytest.mark.parametrize(
    ("saved", "loaded"), [("tensor", "pipeline"), ("pipeline", "tensor"), ("expert", "expert")]
)
def test_a_gpt_goes_from_two_ranks_to_three(ranks, server, store, name, tmp_path, saved, loaded):
    ranks.run(2, save_both_ways, server.address, name, tmp_path, saved)
    held = ranks.run(3, load_both_ways, server.address, name, tmp_path, loaded)
    model = store.inspect(name, keys=["decoder", "embedding"])
    whole = sum(it.type.bytes // 2 for it in model if it.type.dtype == torch.bfloat16)
    assert max(held) < 0.6 * whole  # The model really was split.


def test_an_optimizer_in_buckets_goes_from_two_ranks_to_three(ranks, server, name, tmp_path):
    ranks.run(2, save_both_ways, server.address, name, tmp_path, None, "dp_reshardable")
    ranks.run(3, load_both_ways, server.address, name, tmp_path, None, "dp_reshardable")


def test_folders_go_in_and_out(ranks, server, store, run, tmp_path):
    (tmp_path / "in").mkdir()
    ranks.run(2, save_both_ways, server.address, f"{run}/saved", tmp_path / "in", "tensor")
    store.import_(tmp_path / "in", f"{run}/imported")
    store.export(f"{run}/saved", tmp_path / "out", "dcp")
    ranks.run(3, load_both_ways, server.address, f"{run}/imported", tmp_path / "out", "pipeline")


def load_a_folder_of_a_later_release(address, name, folder):
    with connected(address) as store:
        from megatron.core import dist_checkpointing

        common, whole = {"args": argparse.Namespace(seed=1), "iteration": 9}, torch.ones(4, 3)
        as_object = dist_checkpointing.ShardedObject("common_state", common, (1,), (0,))
        with stubbed_cuda():
            dist_checkpointing.save({"w": rows("w", whole), "common": as_object}, str(folder))
        (folder / "common.pt").unlink()
        store.import_(folder, name)
        loaded = shardkeep.megatron.load(store, name, {"w": rows("w", 0 * whole)})
        assert_same(loaded, common | {"w": whole})


def test_a_folder_may_have_its_common_state_in_an_object(ranks, server, name, tmp_path):
    ranks.run(1, load_a_folder_of_a_later_release, server.address, name, tmp_path)


# The rest needs no stubs.


def rows(key, whole, **options):
    """This rank's rows of a tensor."""
    from megatron.core.dist_checkpointing import ShardedTensor

    rank, size = dist.get_rank(), dist.get_world_size()
    return ShardedTensor.from_rank_offsets(key, whole.chunk(size)[rank], (0, rank, size), **options)


def flat_range(key, layers, layer):
    """An uneven range of one layer's right half, as the optimizers of earlier releases made."""
    from megatron.core.dist_checkpointing import ShardedTensor

    half = layers[layer, :, 3:]
    part = ShardedTensor.from_rank_offsets(key, half, (0, layer, 2), (2, 1, 2), prepend_axis_num=1)
    cuts = {2: [0, 7, 12], 3: [0, 2, 2, 12]}[dist.get_world_size()]
    part.flattened_range = slice(*cuts[dist.get_rank() :][:2])  # The constructor refuses one.
    part.data = half.flatten()[part.flattened_range]
    return part


def flat_state(layers):
    from megatron.core.dist_checkpointing import ShardedTensor

    left = [
        ShardedTensor.from_rank_offsets(
            "w", it[:, :3], (0, i, 2), (2, 0, 2), prepend_axis_num=1, replica_id=dist.get_rank()
        )
        for i, it in enumerate(layers)
    ]
    return {"left": left, "right": {i: flat_range("w", layers, i) for i in range(2)}}


LAYERS = torch.arange(48.0).view(2, 4, 6)


def save_flat(address, name):
    with connected(address) as store:
        shardkeep.megatron.save(store, name, flat_state(LAYERS))


def load_flat(address, name):
    with connected(address) as store:
        loaded = shardkeep.megatron.load(store, name, flat_state(torch.zeros(2, 4, 6)))
    assert_same(torch.stack(loaded["left"]), LAYERS[:, :, :3])
    return loaded.get("right")


def test_flattened_ranges_reshard(ranks, server, store, name):
    ranks.run(2, save_flat, server.address, name)
    assert_same(store.read(name), {"w": LAYERS})
    first, empty, last = ranks.run(3, load_flat, server.address, name)
    assert empty is None  # Megatron drops empty ranges.
    for layer in range(2):
        assert_same(torch.cat([first[layer], last[layer]]), LAYERS[layer, :, 3:].flatten())


def objects(data, local):
    from megatron.core.dist_checkpointing import LocalNonpersistentObject, ShardedObject

    rank, size = dist.get_rank(), dist.get_world_size()
    return {
        "rng": ShardedObject("rng", data, (size,), (rank,)),
        "nested": {
            "shared": ShardedObject("shared", data, (1,), (0,), replica_id=(0, size - 1 - rank)),
            "local": LocalNonpersistentObject(local),
        },
    }


def data_of(rank):
    return [{"state": torch.tensor([rank]), 5: (rank, None)}]


def save_objects(address, name):
    with connected(address) as store:
        state = objects(data_of(dist.get_rank()), lambda: "cannot be pickled")
        state["nested"]["common"] = {7: torch.tensor(dist.get_rank()), "empty": []}
        shardkeep.megatron.save(store, name, state, labels={"loss": 2})
        loaded = shardkeep.megatron.load(store, name, objects(None, "mine"))
        common = {"common": {7: torch.tensor(0), "empty": []}}
        assert_same(loaded["rng"], data_of(dist.get_rank()))
        assert_same(loaded["nested"], common | {"local": "mine", "shared": data_of(1)})
        assert_same(shardkeep.megatron.load(store, name, {}), {"nested": common})


def load_objects(address, name):
    with connected(address) as store:
        state = objects(None, "mine")
        with pytest.raises(shardkeep.StateMismatchError, match=r"rng/shard_.*the global shape"):
            shardkeep.megatron.load(store, name, state)
        del state["rng"]
        assert_same(shardkeep.megatron.load(store, name, state)["nested"]["shared"], data_of(1))


def test_objects_and_the_common_state_come_back(ranks, server, store, name):
    ranks.run(2, save_objects, server.address, name)
    ranks.run(3, load_objects, server.address, name)
    assert store.info(name).labels == {"loss": "2"}


def load_other_shapes_and_dtypes(address, name):
    with connected(address) as store:
        save, load = shardkeep.megatron.save, shardkeep.megatron.load
        saved = torch.arange(1.0, 13).view(4, 3)
        save(store, name, {"a": rows("w", saved)})
        for shape in (2, 2), (6, 4), (10, 3):
            padded = torch.nn.functional.pad(saved, (0, 9, 0, 9))[: shape[0], : shape[1]]
            part = rows("w", torch.ones(shape), allow_shape_mismatch=True)
            assert_same(load(store, name, {"b": part})["b"], rows("w", padded).data)
        twice = {"new": rows("w", saved).without_data(), "half": rows("w", saved.half() * 0)}
        loaded = load(store, name, twice, cast=True)
        assert_same(loaded, {"new": rows("w", saved).data, "half": rows("w", saved.half()).data})
        assert twice["new"].data is None

        for misfit in rows("w", torch.ones(6, 3)), rows("w", saved.half()), rows("x", saved):
            padded = rows("w", torch.ones(6, 3), allow_shape_mismatch=True)
            with pytest.raises(shardkeep.StateMismatchError) as refusal:
                load(store, name, {"padded": padded, "misfit": misfit})
            assert refusal.value.keys == [misfit.key]
            assert padded.data.eq(1).all()


def test_padding_is_cut_or_zeroed_and_other_misfits_change_nothing(ranks, server, name):
    ranks.run(2, load_other_shapes_and_dtypes, server.address, name)


def holding(part, data):
    """Megatron checks a part's data only when it constructs the part."""
    part.data = data
    return part


def replace_the_data(address, name):
    with connected(address) as store:
        save, load = shardkeep.megatron.save, shardkeep.megatron.load
        whole = torch.arange(12.0).view(4, 3)
        own = rows("w", whole).data
        save(store, name, {"w": holding(rows("w", whole), own.double())})

        on_meta = rows("w", whole.double().to("meta"))
        assert_same(load(store, name, {"w": on_meta}), {"w": own.double()})
        with pytest.raises(shardkeep.StateMismatchError, match=r"float64, not torch\.float16"):
            load(store, name, {"w": holding(rows("w", whole.double()), own.half())})
        with pytest.raises(shardkeep.InvalidArgumentError, match=r"\[1, 3\], not \[2, 3\]"):
            load(store, name, {"w": holding(rows("w", whole), own[:1].double())})


def test_a_part_s_data_decides_its_dtype_and_must_have_its_shape(ranks, server, name):
    ranks.run(2, replace_the_data, server.address, name)


def load_with_new_parts(address, name):
    with connected(address) as store:
        from megatron.core.dist_checkpointing import ShardedObject
        from megatron.core.transformer.mlp import apply_swiglu_sharded_factory

        save, load = shardkeep.megatron.save, shardkeep.megatron.load
        whole = torch.arange(12.0).view(4, 3)
        own = rows("w", whole).data
        save(store, name, {"w": rows("w", whole)})
        state = {
            "w": rows("w", 0 * whole),
            "head": rows("head", whole + 1),
            "gated": apply_swiglu_sharded_factory(rows("gated", whole + 2), ()),
            "extra": ShardedObject("_extra_state", "mine", (1,), (0,)),
        }

        with pytest.raises(shardkeep.StateMismatchError, match="'head' is missing"):
            load(store, name, state)
        expected = {"w": own, "head": own + 1, "gated": own + 2, "extra": "mine"}
        assert_same(load(store, name, state, allow_missing=True), expected)
        with pytest.raises(shardkeep.StateMismatchError, match="'head' is missing"):
            load(store, name, {"head": state["head"].without_data()}, allow_missing=True)


def test_parts_that_were_not_saved_keep_their_data_if_allowed(ranks, server, name):
    ranks.run(2, load_with_new_parts, server.address, name)


def save_and_load_a_tie(address, name):
    with connected(address) as store:
        whole = torch.arange(12.0).view(4, 3)
        other = whole + 1 if dist.get_rank() else whole
        shardkeep.megatron.save(store, name, {"a": rows("a", whole), "b": rows("b", other)})
        blank = {key: rows(key, torch.zeros(4, 3)) for key in "ab"}
        expected = {"a": rows("a", whole).data, "b": rows("b", other).data}
        assert_same(shardkeep.megatron.load(store, name, blank), expected)


def test_keys_that_share_memory_on_only_one_rank_stay_apart(ranks, server, name):
    ranks.run(2, save_and_load_a_tie, server.address, name)


def save_what_would_be_lost(address, name):
    with connected(address) as store:
        from megatron.core.dist_checkpointing import ShardedObject

        rank, whole = dist.get_rank(), torch.ones(4, 3)
        for part, message in [
            (rows("gap", whole, replica_id=rank), "gap"),
            (rows("no_main", whole, replica_id=1), "no_main"),
            (ShardedObject("few", 1, (2,), (rank,), replica_id=rank), "few/present"),
            (rows("blank", whole).without_data(), "'blank' has no data"),
            (rows("meta", whole.to("meta")), "'meta' has no data"),
            (shardkeep.PerRank(rank), "'part' is a PerRank"),
            ((rows("w", whole),), "'part.0' is in a tuple"),
            (distribute_tensor(whole, mesh_of("dp"), [Shard(0)]), "'part' is a DTensor"),
            ([rows("w", whole), rows("w", whole.half())] if rank else [], "different dtypes"),
        ]:
            with pytest.raises(shardkeep.Error, match=message):
                shardkeep.megatron.save(store, name, {"part": part})


def test_a_save_that_would_lose_something_fails_on_every_rank(ranks, server, store, run, name):
    ranks.run(2, save_what_would_be_lost, server.address, name)
    assert store.list(run) == []


def load_pickles(address, run):
    with connected(address) as store:
        from megatron.core.dist_checkpointing import ShardedObject

        save, load = shardkeep.megatron.save, shardkeep.megatron.load
        third = Fraction(1, 3)
        for part in third, ShardedObject("third", third, (1,), (0,)):
            with pytest.warns(shardkeep.CheckpointWarning, match="pickled"):
                save(store, f"{run}/a", {"part": part}, overwrite=True)
            with pytest.raises(shardkeep.UnsafeValueError):
                load(store, f"{run}/a", {"part": part})
            assert load(store, f"{run}/a", {"part": part}, allow_pickle=True) == {"part": third}
        store.save(f"{run}/foreign", {"w": torch.ones(2)})
        with pytest.raises(shardkeep.StateMismatchError, match=r"common\.pt"):
            load(store, f"{run}/foreign", {"w": rows("w", torch.zeros(2))})


def test_pickles_need_permission_and_other_checkpoints_are_refused(ranks, server, run):
    ranks.run(1, load_pickles, server.address, run)


def import_with_other_releases():
    module = importlib.util.find_spec("shardkeep.megatron").origin
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("megatron.core.dist_checkpointing.state_dict_utils.load_preprocess")
        with pytest.raises(shardkeep.FailedPreconditionError, match="'load_preprocess'"):
            runpy.run_path(module)
        patch.setattr("megatron.core.__version__", "0.9.0")
        with pytest.raises(shardkeep.FailedPreconditionError, match=r"not 0\.9\.0"):
            runpy.run_path(module)


def test_a_release_that_is_too_old_or_lacks_a_hook_is_named(ranks):
    ranks.run(1, import_with_other_releases)


def run_the_example(address, run):
    """The pool has made the process group."""
    with (
        mock.patch.dict(os.environ, SHARDKEEP_SERVER=address),
        mock.patch("sys.argv", ["", run]),
        mock.patch("torch.distributed.init_process_group"),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        from megatron.core import parallel_state

        parallel_state.destroy_model_parallel()
        runpy.run_path(Path(__file__).parents[3] / "examples/megatron_reshard.py")
    return output.getvalue()


def test_the_example_gives_the_same_output_on_three_ranks(ranks, server, run):
    saved = ranks.run(2, run_the_example, server.address, run)[0]
    loaded = ranks.run(3, run_the_example, server.address, run)[0]
    assert saved.startswith("Saved on 2") and loaded.startswith("Loaded on 3 ranks what 2 saved")
    assert float(loaded.split()[-1]) == pytest.approx(float(saved.split()[-1]), abs=0.002)
