"""Training jobs made of other libraries' objects. Each is a dict of Stateful objects."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def net(width=96, rows=192):
    """Its matrices are large enough for the low-bit optimizers, on up to three ranks."""
    return nn.Sequential(nn.Linear(width, rows), nn.Tanh(), nn.Linear(rows, width), nn.Tanh())


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def with_optimizer(make, model=net):
    def job(spread=lambda it: it):
        spread(built := model())
        return {
            "model": built,
            "optimizer": make([it for it in built.parameters() if it.requires_grad]),
        }

    return job


def torchao_optimizer(name, **options):
    def make(params):
        import torchao.optim

        return getattr(torchao.optim, name)(params, lr=0.01, **options)

    return make


def bitsandbytes_optimizer(name):
    def make(params):
        import bitsandbytes

        return getattr(bitsandbytes.optim, name)(params, lr=0.01)

    return make


def accelerated(params):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare_optimizer(optim.AdamW(params))


def adafactor(params):
    from transformers.optimization import Adafactor

    return Adafactor(params)


class Counting(optim.AdamW):
    """Adds to PyTorch's structure."""

    def __init__(self, params):
        super().__init__(params)
        self.history = []

    def step(self):
        self.param_groups[0]["lr"] = 0.1 / (1 + len(self.history))
        self.history.append(torch.tensor(len(self.history)))
        super().step()

    def state_dict(self):
        return super().state_dict() | {"history": self.history}

    def load_state_dict(self, state):
        self.history = state["history"]
        super().load_state_dict(state)


class Nesting:
    """Holds an optimizer, and has a structure of its own."""

    def __init__(self, params):
        self.inner, self.steps = optim.AdamW(params), 0
        self.zero_grad = self.inner.zero_grad

    def step(self):
        self.steps += 1
        self.inner.step()

    def state_dict(self):
        return {"wrapped": [self.inner.state_dict()], "steps": self.steps}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["wrapped"][0])
        self.steps = state["steps"]


def quantized(config):
    """A frozen, quantized layer before one that trains."""

    def model():
        import torchao.quantization as ao

        built = net(128, 128)
        ao.quantize_(built, getattr(ao, config)(), lambda _, name: name == "0")
        built[0].requires_grad_(False)
        return built

    return model


def nf4():
    from torchao.quantization import to_nf4

    built = net(128, 128)
    built[0].weight = nn.Parameter(to_nf4(built[0].weight.detach()), requires_grad=False)
    built[0].forward = lambda x: x @ built[0].weight.get_original_weight().T
    return built


def bitsandbytes_4bit():
    from bitsandbytes.nn import Linear4bit

    built = net(128, 128)
    built[0] = Linear4bit(128, 128, bias=False, quant_type="nf4", compress_statistics=False).to(
        "cpu"
    )
    return built.train()


class Language(nn.Module):
    def __init__(self, adapter=False):
        from peft import LoraConfig, get_peft_model
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {
            "vocab_size": 96,
            "hidden_size": 24,
            "intermediate_size": 24,
            "num_attention_heads": 2,
        }
        self.llama = LlamaForCausalLM(
            LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
        )
        if adapter:
            self.llama = get_peft_model(self.llama, LoraConfig(r=6, target_modules=["q_proj"]))

    def forward(self, x):
        return self.llama(input_ids=(x[:, :5].abs() * 9).long()).logits.tanh()


def with_data(spread=None):
    from torchdata.stateful_dataloader import StatefulDataLoader
    from transformers import get_cosine_schedule_with_warmup

    job = with_optimizer(optim.AdamW)()
    job["scheduler"] = get_cosine_schedule_with_warmup(job["optimizer"], 2, 20)
    data = torch.arange(96.0 * 40).view(40, 96).sin()
    job["loader"] = StatefulDataLoader(
        data, 2, shuffle=True, generator=torch.Generator().manual_seed(5)
    )
    return job


def with_average(spread=None):
    job = with_optimizer(optim.AdamW)()
    return job | {"average": optim.swa_utils.AveragedModel(job["model"])}


# Those that can be sharded with FSDP2.
SHARDING = {
    "accelerate's AdamW": with_optimizer(accelerated),
    "a subclass of AdamW": with_optimizer(Counting),
    "a holder of AdamW": with_optimizer(Nesting),
    "torchao AdamW8bit": with_optimizer(torchao_optimizer("AdamW8bit")),
    "torchao AdamW4bit": with_optimizer(torchao_optimizer("AdamW4bit")),
    "torchao AdamWFp8": with_optimizer(torchao_optimizer("AdamWFp8")),
    "Llama": with_optimizer(optim.AdamW, Language),
    "Llama with LoRA": with_optimizer(optim.AdamW, lambda: Language(adapter=True)),
}
JOBS = SHARDING | {
    "torchao AdamW8bit in bf16": with_optimizer(
        torchao_optimizer("AdamW8bit"), lambda: net().bfloat16()
    ),
    "LBFGS": with_optimizer(lambda params: optim.LBFGS(params, max_iter=2), lambda: net(96, 4)),
    "transformers' Adafactor": with_optimizer(adafactor),
    "bitsandbytes AdamW8bit": with_optimizer(bitsandbytes_optimizer("AdamW8bit")),
    "bitsandbytes 4-bit weights": with_optimizer(optim.AdamW, bitsandbytes_4bit),
    "torchao int8 weights": with_optimizer(optim.AdamW, quantized("Int8WeightOnlyConfig")),
    "torchao float8 weights": with_optimizer(optim.AdamW, quantized("Float8WeightOnlyConfig")),
    "torchao NF4 weights": with_optimizer(optim.AdamW, nf4),
    "torchdata's loader": with_data,
    "averaged weights": with_average,
}


def build(kind, seed, *spread):
    torch.manual_seed(seed)
    return JOBS[kind](*spread)


def train(job, steps):
    """Every rank sees the same batch. Returns the job."""
    model, optimizer = job["model"], job["optimizer"]
    width = 128 if getattr(next(model.children()), "in_features", 0) == 128 else 96
    if "loader" in job and not hasattr(job["loader"], "batches"):
        job["loader"].batches = iter(job["loader"])
    for _ in range(steps):
        batch = (
            next(job["loader"].batches)
            if "loader" in job
            else torch.arange(2.0 * width).view(2, -1).cos()
        )

        def loss(batch=batch):
            optimizer.zero_grad()
            value = model(batch.to([*model.parameters()][-1].dtype)).square().sum()
            value.backward()
            return value.detach()

        with no_compiler():
            optimizer.step(loss) if isinstance(optimizer, optim.LBFGS) else (
                loss(),
                optimizer.step(),
            )
        if "scheduler" in job:
            job["scheduler"].step()
        if "average" in job:
            job["average"].update_parameters(model)
    return job


@contextlib.contextmanager
def no_compiler():
    with mock.patch("torch.compile", lambda function, **_: function):
        yield
