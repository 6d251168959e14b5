"""Real models go in, are resharded, come out, and still compute the same."""

import pytest
import torch

import shardkeep
from weight_files import sharded


def _reshard(address, source, target, entries):
    state = sharded(
        {e["key"]: torch.zeros(e["shape"], dtype=getattr(torch, e["dtype"])) for e in entries}
    )
    store = shardkeep.connect(address)
    report = store.load(source, state)
    store.save(target, state, files=store.read_files(source))
    return report.bytes / report.checkpoint.logical_bytes


@pytest.mark.parametrize(
    ("repository", "kind"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    ],
)
def test_logits_are_identical(cli, server, ranks, run, tmp_path, repository, kind):
    import huggingface_hub
    import transformers

    try:
        original = huggingface_hub.snapshot_download(
            repository,
            allow_patterns=["model.safetensors", "*.json", "*.txt", "spiece.model"],
            ignore_patterns="*/*",
        )
    except OSError as error:
        pytest.skip(f"the hub is unreachable: {error}")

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
