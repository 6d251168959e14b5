"""Trains a small Llama with Hugging Face's Trainer. `hf_trainer.py [SERVER]`

Each start resumes from the last checkpoint, and adds 20 steps. The default server is a directory.
"""

import sys
from urllib.parse import quote

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import shardkeep
import shardkeep.transformers

server = sys.argv[1] if len(sys.argv) > 1 else "./checkpoints"
store = shardkeep.connect(server)
last = store.latest("counting")

config = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
)
rows = [torch.arange(start, start + 16) % 64 for start in range(64)]
arguments = TrainingArguments(
    "output",
    max_steps=(last.step if last else 0) + 20,
    learning_rate=0.003,
    lr_scheduler_type="constant",
    logging_steps=10,
    save_steps=10,
    save_total_limit=3,
    dataloader_pin_memory=False,
)
trainer = Trainer(
    LlamaForCausalLM(config),
    arguments,
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
)

shardkeep.transformers.attach(trainer, f"shardkeep://{quote(server, safe=':')}/counting")
trainer.train(resume_from_checkpoint=last is not None)

for checkpoint in store.list("counting"):
    print(f"{checkpoint.name}  loss {float(checkpoint.labels['loss']):.3f}")
