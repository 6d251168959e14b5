"""Quantized weights through import and export, and the dtype that config.json states."""

import json

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import shardkeep
from weight_files import assert_same_tensors, read_model, weights, write_files

FP8 = {
    "l.weight": torch.full((2, 2), 448.0).to(torch.float8_e4m3fn),
    "l.weight_scale_inv": torch.tensor([[0.04 / 448]]),
}


@pytest.mark.parametrize(("name", "load"), [("out.safetensors", load_file), ("out.pt", torch.load)])
def test_dtype_leaves_scaled_weights_alone_and_says_so(store, run, tmp_path, name, load):
    store.save(f"{run}/a", FP8 | {"l.bias": torch.ones(2)})
    with pytest.warns(shardkeep.CheckpointWarning, match="'l.weight', 'l.weight_scale_inv'$"):
        store.export(f"{run}/a", tmp_path / name, dtype="bf16")
    assert_same_tensors(load(tmp_path / name), FP8 | {"l.bias": torch.ones(2).bfloat16()})

    with pytest.warns(shardkeep.CheckpointWarning, match="not converted: 'l.weight'$"):
        store.export(f"{run}/a", tmp_path / name, dtype="bf16", keys="l.weight", force=True)
    assert load(tmp_path / name)["l.weight"].dtype == torch.float8_e4m3fn


def test_bitsandbytes_weights_still_dequantize_after_dtype(cli, store, run, tmp_path):
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn import Linear4bit, Params4bit

    layer = Linear4bit(64, 64, quant_type="nf4", quant_storage=torch.bfloat16).to("cpu")
    store.save(f"{run}/a", dict(layer.state_dict()))
    cli("export", f"{run}/a", tmp_path / "out.safetensors", "--dtype", "fp16")
    state = load_file(tmp_path / "out.safetensors")
    assert state.pop("bias").dtype == torch.float16
    weight = Params4bit.from_prequantized(state.pop("weight"), state, device="cpu")
    expected = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    assert torch.equal(dequantize_4bit(weight.data, weight.quant_state), expected)


def test_configuration_states_the_dtype_that_training_left(store, run, tmp_path):
    store.save(f"{run}/a", weights(), files={"config.json": b'{"torch_dtype": "bfloat16"}'})
    with pytest.warns(shardkeep.CheckpointWarning, match="corrected the dtype in 'config.json'"):
        store.export(f"{run}/a", tmp_path, "hf")
    assert json.loads((tmp_path / "config.json").read_text()) == {"torch_dtype": "float32"}
    assert_same_tensors(read_model(tmp_path), weights())


def test_stale_configuration_at_the_destination_gets_a_note(store, run, tmp_path):
    write_files(tmp_path, {"config.json": '{"dtype": "float32"}'})
    store.save(f"{run}/a", weights())
    with pytest.warns(shardkeep.CheckpointWarning, match="already there states another dtype"):
        store.export(f"{run}/a", tmp_path, "hf", dtype="bf16")


def int8_model(seed):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 4))
    quantize_(model, Int8WeightOnlyConfig())
    return model


def assert_computes_as_seed_0(model):
    assert torch.equal(model(torch.ones(1, 8)), int8_model(0)(torch.ones(1, 8)))


def test_command_round_trips_torchao_weights_with_no_allow_pickle(cli, store, run, tmp_path):
    torch.save(int8_model(0).state_dict(), tmp_path / "in.pt")
    cli("import", tmp_path / "in.pt", f"{run}/a", "--add-prefix", "model.")
    store.load(f"{run}/a", {"model": (loaded := int8_model(1))})
    assert_computes_as_seed_0(loaded)

    said = cli("export", f"{run}/a", tmp_path / "out.pt", "--strip-prefix=model.", "--dtype=fp64")
    assert "are not converted: '0.weight." in said
    exported = torch.load(tmp_path / "out.pt")
    assert (exported["0.weight"].dtype, exported["0.bias"].dtype) == (torch.float32, torch.float64)
    (fresh := int8_model(2)).load_state_dict(exported)
    assert_computes_as_seed_0(fresh)


def test_tied_subclass_stays_tied(store, run, tmp_path):
    weight = int8_model(0)[0].weight
    store.save(f"{run}/a", {"a": weight, "other": int8_model(0)[1].weight, "b": weight})
    store.export(f"{run}/a", tmp_path / "out.pt")
    exported = torch.load(tmp_path / "out.pt")
    assert exported["a"] is exported["b"]
    assert torch.equal(exported["b"].dequantize(), weight.dequantize())


def test_low_bit_moments_round_trip_through_dcp(store, run, tmp_path):
    from torchao.optim.subclass_8bit import OptimState8bit

    old, loaded, exported = (OptimState8bit.zeros((4096,), signed=True) for _ in range(3))
    old.copy_(torch.randn(4096))
    dcp.save({"m": old, "step": torch.tensor(3.0)}, checkpoint_id=tmp_path / "in")
    assert store.import_(tmp_path / "in", f"{run}/a").checkpoint.logical_bytes < 4 * 4096
    store.load(f"{run}/a", {"m": loaded})
    store.export(f"{run}/a", tmp_path / "out", "dcp", keys="m")
    dcp.load({"m": exported}, checkpoint_id=tmp_path / "out")
    for new in loaded, exported:
        assert torch.equal(new.codes, old.codes) and torch.equal(new.scale, old.scale)


def _sharded_moments(seed):
    from torchao.optim.subclass_8bit import OptimState8bit

    local = OptimState8bit.zeros((4, 256), signed=True)
    local.copy_(torch.randn(4, 256, generator=torch.manual_seed(seed + dist.get_rank())))
    return DTensor.from_local(local, init_device_mesh("cpu", (2,)), [Shard(0)], run_check=False)


def _save_moments(folder):
    state = {"m": _sharded_moments(0)}
    dcp.save(state, checkpoint_id=folder / "dcp")
    (folder / "ranks").mkdir(exist_ok=True)
    torch.save(state, folder / f"ranks/optim_world_size_2_rank_{dist.get_rank()}.pt")


def _load_moments(folder):
    dcp.load({"m": (loaded := _sharded_moments(7))}, checkpoint_id=folder)
    new, old = loaded._local_tensor, _sharded_moments(0)._local_tensor
    assert torch.equal(new.codes, old.codes) and torch.equal(new.scale, old.scale)


def test_sharded_subclass_keeps_its_shards(store, ranks, run, tmp_path):
    ranks.run(2, _save_moments, tmp_path)
    for source in "dcp", "ranks":
        store.import_(tmp_path / source, f"{run}/{source}")
    assert store.diff(f"{run}/dcp", f"{run}/ranks") == []
    store.export(f"{run}/ranks", tmp_path / "out", "dcp")
    ranks.run(2, _load_moments, tmp_path / "out")
