"""An export finds the model in a training state, and a saved model brings its configuration."""

import json

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from peft import PeftModel
from transformers import AutoModelForCausalLM

import shardkeep
from trainer_jobs import TOKENS, llama, tokenizer, trainer_for, with_lora
from weight_files import contents, names_in

pytestmark = pytest.mark.filterwarnings("ignore:there is no (tokenizer|configuration)|not taken")


@pytest.fixture
def export(store, name, tmp_path):
    def run(state=None, files=None, **options):
        if state is not None:
            store.save(name, state, files=files)
        store.export(name, tmp_path / "out", "hf", model_only=True, **options)
        return tmp_path / "out"

    return run


def keys_by_file(folder):
    files = sorted(folder.rglob("*.safetensors"))
    return {str(it.relative_to(folder)): sorted(safetensors.torch.load_file(it)) for it in files}


def trained(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model(TOKENS[:2], labels=TOKENS[:2]).loss.backward()
    optimizer.step()
    return optimizer


def logits(model):
    return model.eval()(TOKENS[:2]).logits


def tensors(*keys, size=8):
    return {key: torch.rand(size) for key in keys}


MOMENTS = {"state": {0: tensors("exp_avg", size=100)}}
OWN = {"model.safetensors": ["head.w", "model.w"]}


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (tensors("model.w", "head.w"), OWN),
        (tensors("model.w", "head.w") | {"optimizer": MOMENTS, "step": 3}, OWN),
        ({"model": tensors("model.w", "head.w"), "ema": tensors("w"), "optimizer": MOMENTS}, OWN),
        ({"app": {"model": tensors("model.w", "head.w"), "optim": MOMENTS}}, OWN),
        ({"state_dict": tensors("model.w", "head.w"), "optimizer_states": [MOMENTS]}, OWN),
        ({"net": tensors("model.w", "head.w"), "opt": MOMENTS, "step": torch.tensor(3)}, OWN),
        ({"net": tensors("model.w", "head.w"), "optimizer": {"model": MOMENTS}}, OWN),
        ({"model": tensors("module._orig_mod.model.w", "module._orig_mod.head.w")}, OWN),
        ({"model": tensors("_orig_mod.model.w", "head._orig_mod.w")}, OWN),
        ({"net": tensors("model.w", "head.w", size=9999), "stats": tensors("loss", size=1)}, OWN),
        ({"params": {"model.w": torch.ones(2), "head": tensors("w")}, "opt_state": MOMENTS}, OWN),
        (
            {"actor": tensors("a"), "critic": tensors("c"), "actor_opt": MOMENTS},
            {"actor/model.safetensors": ["a"], "critic/model.safetensors": ["c"]},
        ),
    ],
)
def test_the_model_is_found_under_its_own_keys(export, state, expected):
    assert keys_by_file(export(state)) == expected


def test_a_transformers_model_does_not_push_out_the_others(export, store, name):
    store.save(name, {"state_dict": tensors("w"), "ref": llama()})
    with pytest.warns(shardkeep.CheckpointWarning, match="not taken for the model: 'ref'"):
        assert keys_by_file(export()) == {"model.safetensors": ["w"]}

    files = {"unet/config.json": b'{"_diffusers_version": "1"}'}
    store.save(name, {"unet": tensors("w", size=99), "text": llama()}, files=files, overwrite=True)
    expected = {"unet/diffusion_pytorch_model.safetensors", "text/model.safetensors"}
    assert expected | {"text/config.json"} < set(contents(export(force=True)))


def test_a_prefix_says_where_the_model_is(export):
    state = {"state_dict": tensors("net.model.w", "net.head.w", "metric.total")}
    assert keys_by_file(export(state, strip_prefix="state_dict.net.")) == OWN


def test_keys_choose_among_models(export):
    state = {"model": tensors("w"), "ema": tensors("v")}
    assert keys_by_file(export(state, keys="ema")) == {"model.safetensors": ["v"]}


def test_it_says_what_a_loader_will_miss(cli, store, name, tmp_path):
    store.save(name, {"optimizer": MOMENTS})
    said = cli("export", name, tmp_path / "out", "--format=hf", "--model-only")
    assert all(it in said for it in ("no tensors", "no configuration", "no tokenizer"))
    assert "format hf" in cli.error("export", name, tmp_path / "a.safetensors", "--model-only")


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner


@pytest.mark.parametrize(
    "state_of",
    [
        lambda model, optimizer: model,
        lambda model, optimizer: {"model": model, "optimizer": optimizer, "ref": llama(seed=1)},
        lambda model, optimizer: {"job": [{"policy": torch.compile(model)}], "adam": optimizer},
        lambda model, optimizer: {"model": Wrapper(torch.nn.DataParallel(model))},
    ],
)
def test_a_saved_model_gives_what_save_pretrained_does(export, store, name, tmp_path, state_of):
    model = llama()
    model.resize_token_embeddings(70, mean_resizing=False)
    model.generation_config.max_new_tokens = 7
    out = export(state_of(model, trained(model)))

    model.save_pretrained(expected := tmp_path / "expected")
    assert names_in(out) == names_in(expected) and keys_by_file(out) == keys_by_file(expected)
    for file in "config.json", "generation_config.json":
        assert json.loads((out / file).read_text()) == json.loads((expected / file).read_text())
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(out)), logits(model))
    assert store.read_files(name) == {}


def test_other_exports_and_attached_files_are_as_they_were(export, store, name, tmp_path):
    out = export({"model": llama()}, files={"config.json": b"{}"})
    assert (out / "config.json").read_text() == "{}"
    store.export(name, tmp_path / "plain", "hf", keys="model")
    assert "generation_config.json" not in names_in(tmp_path / "plain")


def test_a_model_with_a_head_of_its_own_is_kept_whole(export):
    model = Wrapper(llama())
    model.head = torch.nn.Linear(2, 2)
    assert keys_by_file(export({"model": model})) == {
        "model.safetensors": sorted(model.state_dict())
    }


def test_a_configuration_that_cannot_be_written_does_not_fail_the_save(export):
    model = llama()
    model.config.callback = object()
    with pytest.warns(shardkeep.CheckpointWarning, match="as it was saved, because 'TypeError"):
        assert names_in(export({"model": model})) == ["model.safetensors"]


def test_embeddings_come_along_if_the_base_model_cannot_be_compared(export):
    (base := llama()).name_or_path = "elsewhere/llama"
    (keys,) = keys_by_file(export({"model": with_lora(base)})).values()
    assert "base_model.model.model.embed_tokens.weight" in keys


@pytest.mark.parametrize(
    ("vocabulary", "options"),
    [(None, {}), (None, {"modules_to_save": ["norm"], "use_dora": True}), (70, {})],
)
def test_a_saved_peft_model_gives_its_adapter(export, tmp_path, vocabulary, options):
    def base():
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
        return model

    llama().save_pretrained(tmp_path / "base")
    model = with_lora(base(), **options)
    out = export({"model": model, "optimizer": trained(model)})

    model.save_pretrained(tmp_path / "expected")
    assert keys_by_file(out) == keys_by_file(tmp_path / "expected")
    assert torch.equal(logits(PeftModel.from_pretrained(base(), out)), logits(model))


def test_dcp_saves_and_folders_give_their_model(export, store, server, name, tmp_path):
    state = {"model": tensors("model.w", "head.w"), "optimizer": {"state": tensors("m")}}
    dcp.save(state, storage_writer=shardkeep.Writer(server.url(name)), no_dist=True)
    assert keys_by_file(export()) == OWN
    dcp.save(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
    store.import_(tmp_path / "dcp", name, overwrite=True)
    assert keys_by_file(export(force=True)) == OWN and names_in(tmp_path / "out") == list(OWN)


@pytest.mark.parametrize("is_attached", [False, True])
def test_a_trainers_checkpoint_loses_what_only_training_needs(
    store, server, run, tmp_path, is_attached
):
    trainer = trainer_for(tmp_path, server.url(run) if is_attached else None, max_steps=2)
    trainer.train()
    if not is_attached:
        store.import_(tmp_path / "checkpoint-2", f"{run}/checkpoint-2")
    report = store.export(f"{run}/latest", out := tmp_path / "out", "hf", model_only=True)

    trainer.save_model(tmp_path / "expected")
    assert set(contents(out)) == {*contents(tmp_path / "expected"), "trainer_state.json"}
    assert report.notes == [] and len(tokenizer().from_pretrained(out)) == len(tokenizer())
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(out)), logits(trainer.model))
