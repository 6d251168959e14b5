"""Small jobs of Hugging Face's Trainer, in this process or as real ranks."""

import gc
import multiprocessing
import os
import signal
import tempfile
import traceback
import warnings
from datetime import timedelta
from types import SimpleNamespace

import huggingface_hub.constants
import peft
import tokenizers
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import shardkeep
from servers import wait_until
from shardkeep.transformers import attach

VOCABULARY = 61
TOKENS = torch.randint(2, VOCABULARY, (36, 8), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def llama(seed=0, **changes):
    """Its dropout makes the losses depend on the random state."""
    torch.manual_seed(seed)
    settings = SIZES | {"attention_dropout": 0.2, "tie_word_embeddings": True} | changes
    return LlamaForCausalLM(LlamaConfig(**settings))


def with_lora(model, **changes):
    settings = {"r": 2, "lora_dropout": 0.1, "task_type": "CAUSAL_LM"} | changes
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def tokenizer():
    words = {f"w{i}": i for i in range(VOCABULARY)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="w0", eos_token="w1"
    )


def trainer_for(
    folder, url=None, model=None, *, kind="full", cls=transformers.Trainer, rows=ROWS, **changes
):
    """Ten steps, over more than one epoch. Without a URL, it is a stock trainer."""
    model = llama() if model is None else model
    settings = {
        "output_dir": str(folder),
        "max_steps": 10,
        "save_steps": 2,
        "logging_steps": 1,
        "learning_rate": 0.01,
        "per_device_train_batch_size": 6,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    } | changes
    if kind == "sft":
        import datasets
        import trl

        cls = trl.SFTTrainer
        rows = datasets.Dataset.from_dict({"input_ids": [it["input_ids"].tolist() for it in rows]})
        args = trl.SFTConfig(bf16=False, **settings)
    else:
        args = transformers.TrainingArguments(**settings)
    model = with_lora(model) if kind == "lora" else model
    trainer = cls(
        model,
        args,
        data_collator=None if kind == "sft" else transformers.default_data_collator,
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=tokenizer(),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if url:
        attach(trainer, url)
    return trainer


def losses(trainer):
    return [logs["loss"] for logs in trainer.state.log_history if "loss" in logs]


class KillAfter(transformers.TrainerCallback):
    """SIGKILL, one step after a checkpoint."""

    def __init__(self, url, step):
        self.url, self.step = url, step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step + 1:
            address, run = self.url.removeprefix("shardkeep://").split("/", 1)
            store = shardkeep.connect(address)
            wait_until(lambda: self.step in [it.step for it in store.list(run)], "it is saved")
            os.kill(os.getpid(), signal.SIGKILL)


def job(folder, url, *, resume=None, kill_after=None, sharded=False, hub_model=None, **options):
    """Trains, and returns the losses and the sum of each weight."""
    if hub_model:
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(hub_model, dtype=torch.float32)
    else:  # Each rank draws its own dropout, so another number of ranks would give other losses.
        model = llama(attention_dropout=0.0) if sharded else llama()
    if sharded and options.get("kind") == "lora":
        model, options["kind"] = with_lora(model, lora_dropout=0.0), "full"
    trainer = trainer_for(folder, None, model, **options)
    if sharded:
        _shard(trainer)
    if url:
        attach(trainer, url)
    if kill_after:
        trainer.add_callback(KillAfter(url, kill_after))
    trainer.train(resume_from_checkpoint=resume)
    tensors = trainer.model.state_dict().values()
    assert all(isinstance(it, DTensor) == sharded for it in tensors)
    return losses(trainer), sums(it.full_tensor() if sharded else it for it in tensors)


def sums(tensors):
    return [it.double().sum().item() for it in tensors]


def _shard(trainer):
    """On a CPU, Accelerate would turn FSDP into DDP. Trainer is told to leave the model alone."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    trainer.is_distributed_loading_by_transformers = True
    if isinstance(trainer.model, peft.PeftModel):
        for layer in trainer.model.get_base_model().model.layers:
            fully_shard(layer, mesh=mesh)
    else:  # With the mark of its `fsdp` option, it loads the weights at a later point.
        trainer.is_fsdp_enabled = True
        trainer.accelerator.state.fsdp_plugin = SimpleNamespace(fsdp_version=2)
    fully_shard(trainer.model, mesh=mesh)


def launch(world_size, *args, seconds=300, **options):
    """Runs `job` on ranks that are forked from this process, which must never have connected.

    Returns what each rank gave, or for a rank that was killed its exit code.
    """
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # Also keeps TRL from reporting its use.
    # These would otherwise be imported in each rank.
    import bitsandbytes  # noqa: F401
    from trl import SFTTrainer  # noqa: F401

    gc.freeze()  # Or each rank's collections would copy all that has been imported.
    context, ranks = multiprocessing.get_context("fork"), []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(world_size):
                ours, theirs = context.Pipe()
                place = theirs, rank, world_size, folder
                ranks.append((context.Process(target=_rank, args=(*place, args, options)), ours))
                ranks[-1][0].start()
                theirs.close()
            return [_reply(process, pipe, seconds) for process, pipe in ranks]
        finally:
            for process, _ in ranks:
                process.kill()
                process.join()


def _reply(process, pipe, seconds):
    assert pipe.poll(seconds), "a rank hangs"
    try:
        result, failure = pipe.recv()
    except EOFError:
        process.join()
        return process.exitcode
    assert not failure, failure
    return result


def _rank(pipe, rank, world_size, folder, args, options):
    torch.set_num_threads(1)
    warnings.simplefilter("error", shardkeep.CheckpointWarning)
    tempfile.tempdir = folder  # A rank that is killed leaves its temporary files.
    try:
        if world_size > 1:
            os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
            os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
            os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world_size)))
            dist.init_process_group(
                "gloo",
                init_method=f"file://{folder}/rendezvous",
                rank=rank,
                world_size=world_size,
                timeout=timedelta(seconds=120),
            )
        result = job(*args, **options)
        if world_size > 1:
            dist.barrier()
        pipe.send((result, None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))
