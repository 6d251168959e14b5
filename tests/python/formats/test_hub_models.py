"""Real models go in, are resharded, come out, and still compute the same."""

import pytest
import torch

import shardkeep
from weight_files import contents, hub_model, sharded


def _reshard(address, source, target, entries):
    state = sharded(
        {e["key"]: torch.zeros(e["shape"], dtype=getattr(torch, e["dtype"])) for e in entries}
    )
    store = shardkeep.connect(address)
    report = store.load(source, state)
    store.save(target, state, files=store.read_files(source))
    return report.bytes / report.checkpoint.logical_bytes


def assert_comes_back(cli, run, original, out):
    """Whatever else the cache holds of the model, each file is either given back or named."""
    said = cli("import", original, f"{run}/hub")
    cli("export", f"{run}/hub", out, "--format", "hf")
    kept = {name: digest for name, digest in contents(original).items() if repr(name) not in said}
    assert "model.safetensors" in kept and contents(out) == kept


def test_minilm_comes_back_and_embeds_the_same(cli, run, tmp_path):
    from sentence_transformers import SentenceTransformer

    def embed(folder):
        model = SentenceTransformer(str(folder), device="cpu")
        return model.encode(["Checkpoints should outlive their store."], convert_to_tensor=True)

    original = hub_model("sentence-transformers/all-MiniLM-L6-v2")
    assert_comes_back(cli, run, original, tmp_path / "same")
    expected = embed(original)
    assert torch.equal(embed(tmp_path / "same"), expected)

    cli("export", f"{run}/hub", tmp_path / "half", "--format", "hf", "--dtype", "bf16")
    assert (halved := embed(tmp_path / "half")).dtype == torch.bfloat16
    assert torch.cosine_similarity(halved.float(), expected) > 0.999


def test_t5_comes_back_and_translates(cli, run, tmp_path):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    original = hub_model("google-t5/t5-small", "spiece.model", ignore_patterns="*/*")
    assert_comes_back(cli, run, original, tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    tokens = tokenizer("translate English to German: The house is small.", return_tensors="pt")
    (answer,) = AutoModelForSeq2SeqLM.from_pretrained(tmp_path).generate(**tokens, max_new_tokens=9)
    assert tokenizer.decode(answer, skip_special_tokens=True) == "Das Haus ist klein."


@pytest.mark.parametrize(
    ("repository", "kind"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    ],
)
def test_logits_are_identical(cli, server, ranks, run, tmp_path, repository, kind):
    import transformers

    original = hub_model(repository, "spiece.model", ignore_patterns="*/*")
    cli("import", original, f"{run}/hub")
    entries = [e for e in cli.json("inspect", f"{run}/hub")["entries"] if e["kind"] == "tensor"]
    shares = ranks.run(3, _reshard, server.address, f"{run}/hub", f"{run}/sharded", entries)
    assert max(shares) < 0.45

    cli("export", f"{run}/sharded", tmp_path, "--format=hf", "--max-shard-size=100MB")
    assert len(list(tmp_path.glob("*.safetensors"))) >= 3

    def logits(folder):
        model, problems = getattr(transformers, kind).from_pretrained(
            folder, output_loading_info=True
        )
        assert not problems["missing_keys"]
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokens = tokenizer("Checkpoints should outlive their store.", return_tensors="pt").input_ids
        with torch.no_grad():
            return model(input_ids=tokens, labels=tokens).logits

    assert torch.equal(logits(tmp_path), logits(original))
