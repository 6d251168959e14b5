"""Hugging Face's Trainer with Shardkeep attached, against the stock one."""

import copy
import gc
import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import datasets
import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file
from transformers import Trainer

import shardkeep
from compare import assert_same
from shardkeep.transformers import attach
from trainer_jobs import SIZES, TOKENS, llama, losses, tokenizer, trainer_for, with_lora

EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}


@pytest.fixture(scope="module", autouse=True)
def low_overheads():
    """Threads, and the collection of garbage in each `train`, would cost more than these jobs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    gc.freeze()
    yield
    torch.set_num_threads(threads)
    gc.unfreeze()


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def url(server, run):
    return server.url(run)


def trained(*args, resume=None, **options):
    trainer = trainer_for(*args, **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def steps(store, run):
    return [info.step for info in store.list(run)]


def assert_same_training(ours, stock):
    assert losses(ours) == losses(stock)
    assert_same(dict(ours.model.state_dict()), dict(stock.model.state_dict()))


def logits(model):
    return model.eval()(input_ids=TOKENS).logits.detach()


class Scored(Trainer):
    """Its best checkpoint is that of step 4."""

    def evaluate(self, *args, **kwargs):
        metrics = {"eval_score": -abs(self.state.global_step - 4.25)}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics


BEST = EVALUATED | {"cls": Scored, "metric_for_best_model": "score", "load_best_model_at_end": True}


# Resuming.


@pytest.mark.parametrize(
    "step, options",
    [
        (4, {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 3}),
        (6, {"save_strategy": "epoch", "optim": "adafactor"}),
        (8, {"auto_find_batch_size": True, "lr_scheduler_type": "cosine", "warmup_steps": 3}),
    ],
)
def test_a_url_resumes_as_if_nothing_had_happened(tmp_path, url, store, run, step, options):
    stock = trained(tmp_path / "stock", **options)
    assert_same_training(trained(tmp_path / "ours", url, **options), stock)
    resume = f"{url}/checkpoint-{step}"
    resumed = trained(tmp_path / "ours", f"{url}/again", llama(seed=1), resume=resume, **options)
    assert_same_training(resumed, stock)
    assert resumed.state.total_flos == stock.state.total_flos
    assert steps(store, f"{run}/again") == [it for it in steps(store, run) if it > step]
    assert list((tmp_path / "ours").iterdir()) == []


def test_true_means_the_last_checkpoint_of_the_trainers_own(tmp_path, url, store, run):
    with pytest.raises(shardkeep.NotFoundError, match="no checkpoint-N"):
        trained(tmp_path, url, resume=True)
    trained(tmp_path, url, max_steps=4)
    store.save(f"{run}/notes", {"text": "not Trainer's"})
    trained(tmp_path, url, max_steps=6, resume=True)
    assert store.latest(run).parent == f"{run}/checkpoint-4"
    with pytest.raises(shardkeep.InvalidArgumentError, match="not a checkpoint of Trainer"):
        trained(tmp_path, url, resume=f"{url}/notes")


def test_the_scaler_and_the_callbacks_come_back(tmp_path, url):
    def train(url, resume=None):
        options = BEST | {"restore_callback_states_from_checkpoint": True}
        trainer = trainer_for(tmp_path, url, **options)
        trainer.add_callback(transformers.EarlyStoppingCallback(2))
        # Accelerate makes a scaler only for a GPU.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=1)
        trainer.train(resume_from_checkpoint=resume)
        return trainer.state.global_step, trainer.accelerator.scaler.get_scale()

    assert train(url) == train(f"{url}/again", f"{url}/checkpoint-6") == (8, 2.0**24)


def test_any_module_resumes_and_compiling_it_changes_no_key(tmp_path, url, store, run):
    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = torch.nn.Embedding(61, 4)
            self.norm = torch.nn.BatchNorm1d(8)

        def forward(self, input_ids):
            return {"loss": self.norm(self.embedding(input_ids))[:, 0].exp().mean()}

    compiled = Plain()
    compiled.norm = torch.compile(compiled.norm, backend="eager")
    unbroken = trained(tmp_path, f"{url}/first", compiled, max_steps=4)
    resumed = trained(tmp_path, url, Plain(), max_steps=4, resume=f"{url}/first/checkpoint-2")
    assert losses(resumed) == losses(unbroken)
    store.export(f"{run}/first/latest", tmp_path / "out", "hf")
    exported = load_file(tmp_path / "out/model.safetensors")
    assert_same(sorted(exported.items()), sorted(resumed.model.state_dict().items()))


def test_a_just_in_time_checkpoint_is_durable_when_train_returns(tmp_path, url, store, run):
    class Signalled(transformers.TrainerCallback):
        def on_log(self, args, state, control, **_):
            jit.jit_manager.is_checkpoint_requested = state.global_step == 3

    trainer = trainer_for(tmp_path, url, enable_jit_checkpoint=True, save_strategy="no")
    (jit,) = (it for it in trainer.callback_handler.callbacks if hasattr(it, "jit_manager"))
    trainer.add_callback(Signalled)
    trainer.train()
    assert steps(store, run) == [3]


def test_a_subclass_keeps_files_of_its_own_in_the_checkpoint(tmp_path, url):
    class Counting(Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            (folder / "count").write_text(f"at {self.state.global_step}")

        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            self.count = Path(checkpoint, "count").read_text()

    trained(tmp_path, url, cls=Counting, max_steps=2)
    resumed = trained(tmp_path, url, cls=Counting, max_steps=3, resume=True)
    assert resumed.count == "at 2"
    assert isinstance(resumed, Counting) and type(resumed).__name__ == "Counting"


@pytest.mark.parametrize(
    "kind, how",
    [
        ("full", {}),
        ("lora", {"add_prefix": "model."}),
        ("full", {"format": "files"}),
        ("lora", None),
    ],
)
def test_a_stock_folder_resumes_imported_or_as_it_is(tmp_path, url, store, run, kind, how):
    options = BEST | {"kind": kind, "max_steps": 8}
    stock = trained(tmp_path / "stock", **options)
    resume = str(tmp_path / "stock/checkpoint-6")
    if how is not None:
        for step in 4, 6:
            store.import_(tmp_path / f"stock/checkpoint-{step}", f"{run}/checkpoint-{step}", **how)
        (tmp_path / "stock").rename(tmp_path / "gone")
        resume = True
    assert_same_training(trained(tmp_path / "ours", url, resume=resume, **options), stock)
    assert store.latest(run).step == 8


def test_a_model_that_does_not_fit_is_refused(tmp_path, url, store, run):
    trained(tmp_path, url, max_steps=1)
    trained(tmp_path, f"{url}/lora", kind="lora", max_steps=1)
    for source, model in [
        (url, llama(num_hidden_layers=1)),
        (url, llama(num_hidden_layers=3)),
        (url, with_lora(llama())),
        (f"{url}/lora", llama()),
        (f"{url}/lora", with_lora(llama(), r=3)),
        (f"{url}/lora", with_lora(llama(), target_modules=["q_proj"])),
    ]:
        with pytest.raises(shardkeep.StateMismatchError):
            trained(tmp_path, source, model, resume=True)


def test_an_import_with_other_keys_is_refused(tmp_path, url, store, run):
    trained(tmp_path, max_steps=1)
    store.import_(tmp_path / "checkpoint-1", f"{run}/checkpoint-1")
    config = transformers.GPT2Config(vocab_size=61, n_embd=16, n_layer=1, n_head=2)
    with pytest.raises(shardkeep.StateMismatchError, match="other keys than the model"):
        trained(tmp_path, url, transformers.GPT2LMHeadModel(config), resume=True)


def test_a_checkpoint_that_is_overwritten_during_the_resume_is_refused(tmp_path, url, store, run):
    class Overwriting(Trainer):
        def create_optimizer(self, *args):
            store.copy(f"{run}/other/checkpoint-1", f"{run}/checkpoint-1", overwrite=True)
            return super().create_optimizer(*args)

    trained(tmp_path, url, max_steps=1)
    trained(tmp_path, f"{url}/other", llama(seed=1), max_steps=1)
    with pytest.raises(shardkeep.AbortedError, match="overwritten"):
        trained(tmp_path, url, cls=Overwriting, resume=True)


# Subclasses.


def assert_resumes_like_stock(tmp_path, url, build):
    """`build` makes a trainer of four steps for an output folder. Returns the resumed stock one."""

    def train(folder, url=None, resume=None):
        trainer = build(tmp_path / folder)
        if url:
            attach(trainer, url)
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    assert_same_training(train("ours", f"{url}/first"), train("stock"))
    stock = train("again", resume=str(tmp_path / "stock/checkpoint-2"))
    assert_same_training(train("ours", url, f"{url}/first/checkpoint-2"), stock)
    assert not list((tmp_path / "ours").glob("checkpoint-*"))
    return stock


def arguments(cls, folder, **changes):
    settings = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 0.01}
    settings |= {"use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": []}
    return cls(output_dir=str(folder), per_device_train_batch_size=4, **settings | changes)


def preferences():
    starts = {"prompt": 2, "chosen": 20, "rejected": 40}
    columns = {name: [f"w{start + i} w3 " for i in range(12)] for name, start in starts.items()}
    return datasets.Dataset.from_dict(columns)


@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_trl_resumes_with_its_reference_adapter(tmp_path, url, store, run, method):
    def reward(completions, **_):
        return [float(len(it)) for it in completions]

    def build(folder):
        model = with_lora(llama(), init_lora_weights=False)
        shared = {"train_dataset": preferences(), "processing_class": tokenizer()}
        if method == "dpo":
            return trl.DPOTrainer(model, args=arguments(trl.DPOConfig, folder), **shared)
        sampling = {"num_generations": 2, "max_completion_length": 3, "beta": 0.1}
        args = arguments(trl.GRPOConfig, folder, **sampling)
        return trl.GRPOTrainer(model, reward_funcs=reward, args=args, **shared)

    assert_resumes_like_stock(tmp_path, url, build)
    assert store.inspect(f"{run}/latest", keys="adapters.ref")


def test_sentence_transformers_writes_and_reads_its_own_files(tmp_path, url, store, run):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses, modules

    for part in transformers.BertModel(transformers.BertConfig(**SIZES)), tokenizer():
        part.save_pretrained(tmp_path / "bert")

    def build(folder):
        torch.manual_seed(0)
        parts = modules.Transformer(str(tmp_path / "bert")), modules.Pooling(16)
        model = st.SentenceTransformer(modules=[*parts, modules.Dense(16, 4)])
        # The highest loss is the first, so the best model is not the last.
        best = EVALUATED | {"load_best_model_at_end": True, "greater_is_better": True}
        args = arguments(st.SentenceTransformerTrainingArguments, folder, **best)
        loss = losses.MultipleNegativesRankingLoss(model)
        return st.SentenceTransformerTrainer(model, args, preferences(), preferences(), loss)

    stock = assert_resumes_like_stock(tmp_path, url, build)
    assert stock.state.best_global_step == 2
    store.export(f"{run}/first/checkpoint-2", tmp_path / "out", "hf")
    exported = st.SentenceTransformer(str(tmp_path / "out"))
    assert_same(dict(exported.state_dict()), dict(stock.model.state_dict()))


class OwnSave(Trainer):
    def save_model(self, output_dir, _internal_call):
        self.model.save_pretrained(output_dir)


class OwnLoad(Trainer):
    def _load_from_checkpoint(self, folder):
        self.model.load_state_dict(load_file(f"{folder}/model.safetensors"), strict=False)


@pytest.mark.parametrize(
    "cls, config",
    [
        (OwnSave, None),
        (OwnLoad, None),
        (Trainer, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
        (Trainer, peft.AdaLoraConfig(total_step=4, target_modules=["q_proj"])),
    ],
)
def test_weights_that_only_the_trainer_knows_go_as_files(tmp_path, url, store, run, cls, config):
    def build(folder):
        model = peft.get_peft_model(llama(), copy.deepcopy(config)) if config else llama()
        return trainer_for(folder, None, model, cls=cls, max_steps=4)

    assert_resumes_like_stock(tmp_path, url, build)
    assert any(name.endswith("model.safetensors") for name in store.read_files(f"{run}/latest"))


def test_a_trainer_resumes_from_weights_of_either_kind(tmp_path, url):
    unbroken = trained(tmp_path, f"{url}/tensors", max_steps=4)
    trained(tmp_path, f"{url}/files", cls=OwnSave, max_steps=4)
    for cls, source in (OwnSave, "tensors"), (Trainer, "files"):
        resume = f"{url}/{source}/checkpoint-2"
        resumed = trained(tmp_path, url, llama(seed=1), cls=cls, max_steps=4, resume=resume)
        assert_same_training(resumed, unbroken)


def test_a_subclass_may_choose_what_to_resume_from(tmp_path, url, store, run):
    class Resuming(Trainer):
        def train(self):
            return super().train(resume_from_checkpoint=True)

    trained(tmp_path, url, max_steps=2)
    trainer_for(tmp_path, url, cls=Resuming, max_steps=3).train()
    assert store.latest(run).parent == f"{run}/checkpoint-2"


def test_a_copy_of_a_trainer_is_attached_too(tmp_path, url, store, run):
    copy.deepcopy(trainer_for(tmp_path, url, max_steps=2)).train()
    assert steps(store, run) == [2]


def test_train_raises_the_failure_of_a_save_at_its_very_end(tmp_path, url, store, run):
    class SavingLast(transformers.TrainerCallback):
        def on_train_end(self, *_, **__):
            trainer._save_checkpoint(trainer.model, None)

    store.save(f"{run}/checkpoint-1", {})
    store.pin(f"{run}/checkpoint-1")
    trainer = trainer_for(tmp_path, url, max_steps=1, save_strategy="no")
    trainer.add_callback(SavingLast)
    with pytest.raises(shardkeep.FailedPreconditionError, match="pinned"):
        trainer.train()


# Trainer's options.


@pytest.mark.parametrize(
    "options",
    [
        {"save_total_limit": 1},
        {"save_total_limit": 3},
        BEST | {"save_total_limit": 1},
        BEST | {"save_total_limit": 3, "kind": "lora"},
        BEST | {"save_strategy": "best"},
        BEST | {"save_total_limit": 2, "save_only_model": True, "load_best_model_at_end": False},
    ],
)
def test_the_same_checkpoints_are_kept_as_on_a_disk(tmp_path, url, store, run, options):
    stock = trained(tmp_path, **options)
    kept = sorted(path.name for path in tmp_path.iterdir())
    ours = trained(tmp_path, url, **options)
    assert sorted(info.name for info in store.list(run)) == [f"{run}/{name}" for name in kept]
    assert sorted(path.name for path in tmp_path.iterdir()) == kept
    assert_same_training(ours, stock)
    best = stock.state.best_model_checkpoint
    assert ours.state.best_model_checkpoint == (best and f"{url}/checkpoint-4")


def test_the_best_model_outlives_a_resume_and_a_move(tmp_path, url, store, run):
    stock = trained(tmp_path / "stock", **BEST)
    trained(tmp_path, url, **BEST)
    for step in 4, 6:
        store.copy(f"{run}/checkpoint-{step}", f"{run}/moved/checkpoint-{step}")
    resumed = trained(tmp_path, f"{url}/moved", resume=True, save_total_limit=2, **BEST)
    assert_same_training(resumed, stock)
    assert resumed.state.best_model_checkpoint == f"{url}/moved/checkpoint-4"
    assert steps(store, f"{run}/moved") == [4, 10]

    store.label(f"{run}/checkpoint-4", {"eval_score": -9})  # As if another attempt had saved it.
    resumed = trained(tmp_path, f"{url}/again", resume=f"{url}/checkpoint-8", **BEST)
    assert resumed.state.best_model_checkpoint is None


def test_rotation_spares_what_is_pinned_tagged_or_not_its_own(tmp_path, url, store, run):
    store.save(f"{run}/base", {"step": 0})
    trained(tmp_path, url, max_steps=6)
    store.pin(f"{run}/checkpoint-2")
    store.tag(f"{run}/checkpoint-4", "prod")
    trained(tmp_path, url, resume=True, save_total_limit=1)
    assert steps(store, run) == [None, 2, 4, 10]


@pytest.mark.parametrize("options, kept", [({}, [10, 6]), (BEST, [10, 4])])
def test_a_job_that_forgot_to_resume_deletes_no_later_step(
    tmp_path, url, store, run, options, kept
):
    trained(tmp_path, url, save_total_limit=1)
    with pytest.warns(shardkeep.CheckpointWarning, match="goes back"):
        trained(tmp_path, url, max_steps=6, save_total_limit=1, **options)
    assert steps(store, run) == kept


def test_the_best_checkpoint_may_be_evaluated_after_its_save(tmp_path, url, store, run):
    options = {"cls": Scored, "metric_for_best_model": "score", "eval_strategy": "epoch"}
    stock = trained(tmp_path, save_total_limit=2, **options)
    ours = trained(tmp_path, url, save_total_limit=2, **options)
    assert stock.state.best_model_checkpoint == str(tmp_path / "checkpoint-6")
    assert ours.state.best_model_checkpoint == f"{url}/checkpoint-6"
    assert steps(store, run) == [6, 10]


def test_a_resume_keeps_the_best_checkpoint_if_a_better_step_was_not_saved(tmp_path, url):
    options = BEST | {"eval_steps": 1, "save_steps": 3, "max_steps": 7}
    stock = trained(tmp_path, **options)
    trained(tmp_path, url, **options)
    resumed = trained(tmp_path, f"{url}/again", resume=f"{url}/checkpoint-6", **options)
    assert resumed.state.best_model_checkpoint == f"{url}/checkpoint-3"
    assert_same_training(resumed, stock)


def test_a_failed_save_ends_the_training_and_deletes_nothing(tmp_path, url, store, run):
    store.save(f"{run}/checkpoint-4", {"step": 4})
    store.pin(f"{run}/checkpoint-4")
    with (
        pytest.warns(shardkeep.CheckpointWarning, match="checkpoint-4"),
        pytest.raises(shardkeep.FailedPreconditionError, match="pinned"),
    ):
        trained(tmp_path, url, max_steps=4, save_total_limit=1)
    assert steps(store, run) == [4, 2]


def test_save_only_model_leaves_out_the_rest(tmp_path, url, store, run):
    trained(tmp_path, url, max_steps=2, save_only_model=True)
    assert not any("optimizer" in it.key for it in store.inspect(f"{run}/latest"))
    assert {"scheduler.pt", "rng_state.pth"}.isdisjoint(store.read_files(f"{run}/latest"))
    with pytest.warns(shardkeep.CheckpointWarning, match="holds no optimizer"):
        assert trained(tmp_path, url, max_steps=3, resume=True).state.global_step == 3


def test_the_metrics_of_its_step_are_a_checkpoints_labels(tmp_path, url, store, run):
    class Talkative(Trainer):
        def log(self, logs, *args):
            super().log({f"reward/{i}": i for i in range(99)} | logs | {"text": "a"}, *args)

    trainer = trained(tmp_path, url, cls=Talkative, max_steps=4, **EVALUATED)
    logged = [logs for logs in trainer.state.log_history if logs["step"] == 2]
    labels = store.info(f"{run}/checkpoint-2").labels
    assert float(labels["loss"]) == logged[0]["loss"]
    assert float(labels["eval_loss"]) == logged[1]["eval_loss"]
    assert "text" not in labels


# Exports.


def test_an_export_has_the_files_of_a_stock_checkpoint(tmp_path, url, store, run, cli):
    trained(tmp_path, max_steps=2, **BEST)
    trainer = trained(tmp_path, url, max_steps=2, **BEST)
    ours, stock = tmp_path / "out", tmp_path / "checkpoint-2"
    cli("export", f"{run}/latest", ours, "--format", "hf")
    names = {path.name for path in ours.iterdir()}
    assert names ^ {path.name for path in stock.iterdir()} == {"optimizer.pt", "trainer"}
    for name in "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json":
        assert (ours / name).read_text() == (stock / name).read_text()
    assert_same(
        *(dict(sorted(load_file(it / "model.safetensors").items())) for it in (ours, stock))
    )
    state = json.loads((ours / "trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == f"{url}/checkpoint-2"
    assert transformers.AutoTokenizer.from_pretrained(ours)("w5 w9").input_ids == [5, 9]

    cli("export", f"{run}/latest", tmp_path / "half", "--format=hf", "--keys=model", "--dtype=bf16")
    half = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "half")
    assert_same(dict(half.state_dict()), dict(trainer.model.bfloat16().state_dict()))


def mixtral():
    """Its experts are fused in memory, and `save_pretrained` would write them one by one."""
    config = transformers.MixtralConfig(**SIZES | {"intermediate_size": 24}, num_local_experts=2)
    return transformers.MixtralForCausalLM(config)


@pytest.mark.parametrize("build", [llama, mixtral])
def test_from_pretrained_loads_an_export(tmp_path, url, store, run, build):
    trainer = trained(tmp_path, url, build(), max_steps=2)
    store.export(f"{run}/latest", tmp_path / "out", "hf")
    model, notes = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(notes.values())
    assert_same(logits(model), logits(trainer.model))


def with_two_adapters():
    model = with_lora(llama())
    model.add_adapter("ref", peft.LoraConfig(r=3, init_lora_weights=False))
    return model


def with_injected_adapter():
    model = llama()
    model.add_adapter(peft.LoraConfig(r=2))
    return model


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "build",
    [
        lambda: with_lora(llama()),
        lambda: with_lora(llama(), use_dora=True, modules_to_save=["norm"], task_type=None),
        lambda: with_lora(llama(), target_modules=["embed_tokens", "q_proj"]),
        lambda: peft.get_peft_model(llama(), peft.IA3Config()),
        with_two_adapters,
        with_injected_adapter,
    ],
)
def test_a_peft_run_holds_only_its_adapters(tmp_path, url, store, run, build):
    stock = trained(tmp_path, None, build(), max_steps=4)
    trained(tmp_path, f"{url}/first", build(), max_steps=4)
    resumed = trained(tmp_path, url, build(), max_steps=4, resume=f"{url}/first/checkpoint-2")
    assert_same_training(resumed, stock)
    assert not any("mlp.gate_proj.weight" in it.key for it in store.inspect(f"{run}/latest"))

    ours, theirs = tmp_path / "out", tmp_path / "checkpoint-4"
    store.export(f"{run}/latest", ours, "hf")
    files = [path.relative_to(theirs) for path in theirs.rglob("adapter_model.safetensors")]
    assert len(files) == len(stock.model.peft_config)
    for file in files:
        assert_same(*(dict(sorted(load_file(it / file).items())) for it in (ours, theirs)))
        configs = [peft.PeftConfig.from_pretrained(it / file.parent) for it in (ours, theirs)]
        assert configs[0].peft_type == configs[1].peft_type
        assert configs[1].auto_mapping in (None, configs[0].auto_mapping)
    assert_same(logits(peft.PeftModel.from_pretrained(llama(), ours)), logits(stock.model))


def test_base_weights_that_are_trained_go_with_the_adapter(tmp_path, url, store, run):
    def build():
        model = with_lora(llama())
        model.get_base_model().model.norm.weight.requires_grad_(True)
        return model

    unbroken = trained(tmp_path, f"{url}/first", build(), max_steps=4)
    resumed = trained(tmp_path, url, build(), max_steps=4, resume=f"{url}/first/checkpoint-2")
    assert_same_training(resumed, unbroken)
    store.export(f"{run}/latest", tmp_path / "out", "hf")
    exported = peft.PeftModel.from_pretrained(llama(), tmp_path / "out")
    assert_same(logits(exported), logits(unbroken.model))


def test_save_model_still_writes_a_folder(tmp_path, url):
    trainer = trained(tmp_path, url, max_steps=1)
    trainer.save_model(tmp_path / "final")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert_same(logits(model), logits(trainer.model))
    with pytest.raises(shardkeep.InvalidArgumentError, match="save_model to a URL"):
        trainer.save_model(f"{url}/final")


def test_the_example_carries_on_each_time(tmp_path, server, store, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["hf_trainer.py", server.address])
    for _ in range(2):
        runpy.run_path(Path(__file__).parents[3] / "examples/hf_trainer.py")["store"].close()
    assert steps(store, "counting") == [20, 30, 40]
    assert store.latest("counting").parent == "counting/checkpoint-20"


# Refusals.


@pytest.mark.parametrize(
    "path, value, named",
    [
        ("is_deepspeed_enabled", True, "DeepSpeed"),
        ("args.optim", "galore_adamw_layerwise", "layerwise"),
        ("args.push_to_hub", True, "push_to_hub"),
        ("model.hf_device_map", {"model": 0, "lm_head": "disk"}, "offloads"),
        ("model.hf_quantizer", object(), "quantized"),
        ("model.config.distributed_config", SimpleNamespace(pp_size=2), "pipeline parallelism"),
    ],
)
def test_a_set_up_that_cannot_be_saved_is_refused(tmp_path, url, path, value, named):
    """These need a GPU, the hub or another library, so only their marks are set."""
    owner = trainer = trainer_for(tmp_path)
    *parents, attribute = path.split(".")
    for parent in parents:
        owner = getattr(owner, parent)
    setattr(owner, attribute, value)
    with pytest.raises(shardkeep.InvalidArgumentError, match=named):
        attach(trainer, url)
    assert type(trainer) is Trainer


def test_a_checkpoint_that_would_be_incomplete_is_refused(tmp_path, url):
    class NoModel(Trainer):
        def _save_checkpoint(self, model, trial):
            pass

    class Elsewhere(OwnSave):
        def _save_checkpoint(self, model, trial):
            self.save_model(tmp_path / "elsewhere", True)

    with pytest.raises(shardkeep.FailedPreconditionError, match=r"without Trainer\.save_model"):
        trained(tmp_path, url, cls=NoModel)
    with pytest.raises(shardkeep.FailedPreconditionError, match=r"no trainer_state\.json"):
        trained(tmp_path, url, cls=Elsewhere)
    trainer = trainer_for(tmp_path)
    trainer._save_checkpoint = trainer._save_checkpoint
    with pytest.raises(shardkeep.InvalidArgumentError, match="_save_checkpoint was replaced"):
        attach(trainer, url)


def test_weights_that_need_files_are_refused_with_fsdp(tmp_path, url):
    prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for trainer, named in [
        (trainer_for(tmp_path, cls=OwnLoad), "_load_from_checkpoint"),
        (trainer_for(tmp_path, None, peft.get_peft_model(llama(), prompts)), "PROMPT_TUNING"),
    ]:
        trainer.is_fsdp_enabled = True
        trainer.accelerator = SimpleNamespace(
            state=SimpleNamespace(fsdp_plugin=SimpleNamespace(fsdp_version=2)),
            unwrap_model=trainer.accelerator.unwrap_model,
        )
        with pytest.raises(shardkeep.InvalidArgumentError, match=named):
            attach(trainer, url)


def test_mistakes_show_at_attach(tmp_path, url):
    trainer = trainer_for(tmp_path)
    for wrong in "outputs/llama", f"{url}/latest", url.rpartition("/")[0]:
        with pytest.raises(shardkeep.InvalidArgumentError):
            attach(trainer, wrong)
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"not a transformers\.Trainer"):
        attach(trainer.model, url)
    attach(trainer, url)
    with pytest.raises(shardkeep.InvalidArgumentError, match="already attached"):
        attach(trainer, url)
    with pytest.raises(shardkeep.InvalidArgumentError, match="hyperparameter_search"):
        trainer.hyperparameter_search()


def test_another_release_or_a_missing_hook_is_named(tmp_path, url, monkeypatch):
    trainer = trainer_for(tmp_path)
    monkeypatch.delattr(Trainer, "_load_best_model")
    with pytest.raises(shardkeep.FailedPreconditionError, match=r"Trainer\._load_best_model"):
        attach(trainer, url)
    monkeypatch.setattr("shardkeep._hf.setups.transformers.__version__", "4.57.1")
    with pytest.raises(shardkeep.FailedPreconditionError, match=r"not 4\.57\.1"):
        attach(trainer, url)
