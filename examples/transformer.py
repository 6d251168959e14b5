"""A small GPT that learns to predict the next byte of some text, sharded with FSDP2."""

import inspect
import textwrap

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

WIDTH, HEADS, LAYERS, CONTEXT = 128, 4, 2, 64
BATCH = 12  # Over all ranks, so that a step sees the same text whatever their number.

TEXT = torch.tensor(list(inspect.getsource(textwrap).encode()))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*qkv, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions.weight)))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def build(seed: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    """A model that is sharded over the default process group, and its optimizer."""
    torch.manual_seed(seed)
    model, mesh = Transformer(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), lr=3e-3)


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> float:
    """Trains on the batch of this step, and returns the mean loss over all ranks."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(TEXT) - CONTEXT, (BATCH, 1), generator=generator)
    rows = TEXT[starts[dist.get_rank() :: dist.get_world_size()] + torch.arange(CONTEXT + 1)]
    loss = model(rows[:, :-1], rows[:, 1:])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    total = loss.detach().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()
