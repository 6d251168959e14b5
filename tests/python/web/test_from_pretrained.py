"""Unmodified libraries load real models, with only HF_ENDPOINT set."""

import os
import subprocess
import sys

import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep
from servers import program
from trainer_jobs import TOKENS, llama, tokenizer, with_lora
from weight_files import contents, hub_model

TEXT = "w3 w4 Checkpoints should outlive their store."


@pytest.fixture
def as_user(gateway, tmp_path):
    """Runs a command with an empty cache."""

    def run(*command):
        own = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        own |= {"HF_ENDPOINT": gateway.url, "HF_HOME": str(tmp_path / "home")}
        own |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
        ended = subprocess.run(command, env=own, cwd=tmp_path, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr

    return run


def _train(address, name, source):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    mesh = init_device_mesh("cpu", (2,))
    for part in *model.model.layers, model:
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    model(TOKENS[:2], labels=TOKENS[:2]).loss.backward()
    optimizer.step()
    files = {it.name: it.read_bytes() for it in source.glob("tokenizer*")}
    shardkeep.connect(address).save(name, {"model": model, "optimizer": optimizer}, files=files)
    whole = {key: it.full_tensor() for key, it in model.state_dict().items()}
    return whole if mesh.get_rank() == 0 else None


@pytest.mark.parametrize(
    "repository", [None, pytest.param("HuggingFaceTB/SmolLM2-135M", marks=pytest.mark.slow)]
)
def test_a_model_trained_under_fsdp2_gives_the_same_logits(
    as_user, server, ranks, run, tmp_path, repository
):
    source = hub_model(repository) if repository else tmp_path / "source"
    if not repository:
        llama().save_pretrained(source)
        tokenizer().save_pretrained(source)
    trained, _ = ranks.run(2, _train, server.address, f"{run}/llama/step-900", source, seconds=300)
    script = f"""
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tokens = AutoTokenizer.from_pretrained("{run}/llama", revision="step-900")("{TEXT}").input_ids
model, report = AutoModelForCausalLM.from_pretrained(
    "{run}/llama", revision="step-900", output_loading_info=True
)
assert not any(report.values()), report
torch.save(model(torch.tensor([tokens])).logits, "logits.pt")
"""
    as_user(sys.executable, "-c", script)

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model.load_state_dict(trained)
    tokens = transformers.AutoTokenizer.from_pretrained(source)(TEXT).input_ids
    assert torch.equal(torch.load(tmp_path / "logits.pt"), model(torch.tensor([tokens])).logits)


@pytest.mark.filterwarnings("ignore::shardkeep.CheckpointWarning")
def test_an_adapter_and_a_sentence_transformer_compute_the_same(as_user, store, run, tmp_path):
    from sentence_transformers import SentenceTransformer

    store.save(f"{run}/base/a", {"model": (base := llama())})
    base.name_or_path = f"{run}/base"
    adapted = with_lora(base, init_lora_weights=False).eval()
    store.save(f"{run}/lora/step-5", {"model": adapted})
    minilm = hub_model("sentence-transformers/all-MiniLM-L6-v2")
    store.import_(minilm, f"{run}/embed/v1/base")
    script = f"""
import torch
from peft import AutoPeftModelForCausalLM
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM
tokens = torch.tensor({TOKENS[:2].tolist()})
loaders = AutoPeftModelForCausalLM, AutoModelForCausalLM
logits = [it.from_pretrained("{run}/lora")(tokens).logits for it in loaders]
encoder = SentenceTransformer("{run}/embed__v1", device="cpu")
torch.save((logits, encoder.encode("{TEXT}", convert_to_tensor=True)), "results.pt")
"""
    as_user(sys.executable, "-c", script)

    logits, embedding = torch.load(tmp_path / "results.pt")
    assert all(torch.equal(it, adapted(TOKENS[:2]).logits) for it in logits)
    encoder = SentenceTransformer(str(minilm), device="cpu")
    assert torch.equal(embedding, encoder.encode(TEXT, convert_to_tensor=True))


def test_hf_download_gives_an_imported_folder_back(as_user, store, run, tmp_path):
    llama().save_pretrained(tmp_path / "source", max_shard_size="10KB")
    store.import_(tmp_path / "source", f"{run}/base")
    as_user(program("hf"), "download", run, "--revision", "base", "--local-dir", "copy")
    copied = {k: v for k, v in contents(tmp_path / "copy").items() if not k.startswith(".cache")}
    assert len(copied) > 4 and copied == contents(tmp_path / "source")
