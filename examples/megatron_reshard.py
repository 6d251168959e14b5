"""Saves a tensor-parallel MLP of Megatron-Core's, or loads it on another number of ranks.

    torchrun --nproc-per-node=2 megatron_reshard.py RUN
    torchrun --nproc-per-node=3 megatron_reshard.py RUN

It runs on the CPU, and uses $SHARDKEEP_SERVER. Both runs print the same output of the MLP.
"""

import sys

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules

import shardkeep.megatron

run = sys.argv[1]
dist.init_process_group("gloo")
ranks = dist.get_world_size()
parallel_state.initialize_model_parallel(tensor_model_parallel_size=ranks)

torch.manual_seed(ranks)  # So that only a load can make the two runs agree.
config = TransformerConfig(
    num_layers=1,
    hidden_size=12,
    num_attention_heads=6,
    ffn_hidden_size=48,
    gated_linear_unit=True,
    init_method_std=0.3,
    tensor_model_parallel_size=ranks,
    use_cpu_initialization=True,
)
mlp = MLP(config, MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear))
metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
sharded = {"model": mlp.sharded_state_dict(metadata=metadata), "saved_by": ranks}

with shardkeep.connect() as store:
    if store.latest(run):
        state = shardkeep.megatron.load(store, f"{run}/latest", sharded)
        mlp.load_state_dict(state["model"])
        done = f"Loaded on {ranks} ranks what {state['saved_by']} saved."
    else:
        shardkeep.megatron.save(store, f"{run}/step-0", sharded)
        done = f"Saved on {ranks} ranks."

with torch.no_grad():
    output, _ = mlp(torch.ones(1, 1, 12))
if dist.get_rank() == 0:
    print(f"{done} Output: {output.sum():.3f}")
dist.destroy_process_group()
