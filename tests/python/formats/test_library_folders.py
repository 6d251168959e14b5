"""Folders that real libraries wrote go in and come out, and those libraries load and resume."""

import json
import shutil

import pytest
import torch

from compare import assert_same
from weight_files import assert_same_tensors, contents, names_in

# Each library's own opinion of what it is given is what counts here.
pytestmark = pytest.mark.filterwarnings("ignore::shardkeep.CheckpointWarning")


@pytest.fixture
def round_trip(store, run, tmp_path_factory):
    def export(source, **options):
        store.import_(source, f"{run}/a", overwrite=True)
        store.export(
            f"{run}/a", out := tmp_path_factory.mktemp("out") / source.name, "hf", **options
        )
        return out

    return export


def llama(seed=0):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    config = LlamaConfig(
        vocab_size=31,
        num_attention_heads=2,
        attention_dropout=0.3,
        tie_word_embeddings=True,
        **sizes,
    )
    return LlamaForCausalLM(config)


def with_lora(seed):
    from peft import LoraConfig, get_peft_model

    base = llama()
    torch.manual_seed(seed)
    return get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))


TOKENS = torch.randint(31, (16, 8), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("make_model", [llama, with_lora])
def test_trainer_resumes_bit_for_bit(round_trip, tmp_path, make_model):
    from transformers import Trainer, TrainingArguments

    def train(seed, resume_from=None):
        arguments = TrainingArguments(
            tmp_path / f"run-{seed}",
            max_steps=6,
            save_steps=3,
            learning_rate=1e-2,
            per_device_train_batch_size=2,
            use_cpu=True,
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in TOKENS]
        trainer = Trainer(make_model(seed), arguments, train_dataset=data)
        trainer.train(resume_from_checkpoint=resume_from and str(resume_from))
        return trainer.model.state_dict()

    uninterrupted = train(0)
    out = round_trip(source := tmp_path / "run-0/checkpoint-3")
    assert contents(out) == contents(source)
    shutil.rmtree(tmp_path / "run-0")
    assert_same_tensors(train(1, out), uninterrupted)

    (out / "optimizer.pt").unlink()  # Trainer does not mind, so this test must.
    with pytest.raises(AssertionError):
        assert_same_tensors(train(2, out), uninterrupted)


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_accelerate_resumes_bit_for_bit(round_trip, tmp_path, safe_serialization):
    from accelerate import Accelerator

    def job(seed):
        torch.manual_seed(seed)
        models = [
            torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
            for _ in range(2)
        ]
        optimizer = torch.optim.AdamW([it for model in models for it in model.parameters()])
        accelerator = Accelerator(cpu=True)
        first, second, optimizer, scheduler = accelerator.prepare(
            *models, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2)
        )

        def three_steps():
            for _ in range(3):
                accelerator.backward(second(first(torch.randn(8, 4))).square().sum())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            return first.state_dict(), second.state_dict()

        return accelerator, three_steps

    accelerator, three_steps = job(0)
    three_steps()
    accelerator.save_state(tmp_path / "state", safe_serialization=safe_serialization)
    uninterrupted = three_steps()
    out = round_trip(tmp_path / "state")
    assert contents(out) == contents(tmp_path / "state")

    accelerator, three_steps = job(1)
    accelerator.load_state(out)
    assert_same(three_steps(), uninterrupted)


@pytest.mark.parametrize("safe_serialization", [True, False])
@pytest.mark.parametrize("dtype", [None, "fp64"])
def test_peft_loads_its_adapter(round_trip, tmp_path, safe_serialization, dtype):
    from peft import PeftModel

    model = with_lora(1).eval()
    model.save_pretrained(tmp_path / "adapter", safe_serialization=safe_serialization)
    loaded = PeftModel.from_pretrained(llama(), round_trip(tmp_path / "adapter", dtype=dtype))
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


def test_sharded_transformers_model_loads_in_its_new_dtype(round_trip, tmp_path):
    from transformers import AutoModelForCausalLM

    (model := llama()).save_pretrained(tmp_path / "model", max_shard_size="4KB")
    out = round_trip(tmp_path / "model", dtype="bf16")
    assert names_in(out) == names_in(tmp_path / "model")
    loaded = AutoModelForCausalLM.from_pretrained(out)
    assert_same_tensors(loaded.state_dict(), model.bfloat16().state_dict())


def pipeline():
    from diffusers import DDIMScheduler, LDMPipeline, UNet2DModel, VQModel

    torch.manual_seed(0)
    sizes = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 4}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = UNet2DModel(sample_size=8, **blocks, **sizes)
    return LDMPipeline(VQModel(num_vq_embeddings=8, **sizes), unet, DDIMScheduler())


def assert_same_parts(loaded, expected):
    for part in "unet", "vqvae":
        assert_same_tensors(*(getattr(it, part).state_dict() for it in (loaded, expected)))


@pytest.mark.parametrize(
    "options",
    [{}, {"safe_serialization": False}, {"max_shard_size": "8KB"}, {"variant": "fp16"}],
    ids=str,
)
def test_diffusers_loads_its_pipeline(round_trip, store, run, tmp_path, options):
    from diffusers import DiffusionPipeline

    (original := pipeline()).save_pretrained(source := tmp_path / "pipeline", **options)
    out, variant = round_trip(source), options.get("variant")
    assert contents(out) == contents(source)
    assert_same_parts(DiffusionPipeline.from_pretrained(out, variant=variant), original)

    fresh = pipeline().unet
    torch.nn.init.zeros_(fresh.conv_in.weight)
    store.load(f"{run}/a", {"unet": fresh})
    assert_same_tensors(fresh.state_dict(), original.unet.state_dict())

    halved = round_trip(source, dtype="bf16")
    loaded = DiffusionPipeline.from_pretrained(halved, variant=variant, use_safetensors=True)
    assert_same_parts(loaded, original.to(torch.bfloat16).to(torch.float32))


def test_diffusers_finds_each_variant(round_trip, tmp_path):
    from diffusers import UNet2DModel

    (unet := pipeline().unet).save_pretrained(tmp_path / "unet")
    unet.save_pretrained(tmp_path / "unet", safe_serialization=False)
    ema = pipeline().unet
    torch.nn.init.zeros_(ema.conv_in.weight)
    ema.save_pretrained(tmp_path / "unet", variant="ema", max_shard_size="8KB")

    out = round_trip(tmp_path / "unet")
    assert set(names_in(tmp_path / "unet")) - set(names_in(out)) == {"diffusion_pytorch_model.bin"}
    for variant, expected in (None, unet), ("ema", ema):
        loaded = UNet2DModel.from_pretrained(out, variant=variant)
        assert_same_tensors(loaded.state_dict(), expected.state_dict())


def test_sentence_transformers_loads_its_modules(round_trip, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "keep", "shards"]
    BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(
        tmp_path / "bert"
    )
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    BertModel(BertConfig(vocab_size=7, num_attention_heads=2, **sizes)).save_pretrained(
        tmp_path / "bert"
    )
    modules = [Transformer(str(tmp_path / "bert")), Pooling(8, "max"), Dense(8, 3)]
    model = SentenceTransformer(modules=modules, device="cpu")
    model.save(str(source := tmp_path / "model"), create_model_card=False)

    def embed(folder):
        return SentenceTransformer(str(folder), device="cpu").encode(
            "keep shards", convert_to_tensor=True
        )

    assert contents(out := round_trip(source)) == contents(source)
    assert torch.equal(embed(out), embed(source))
    doubled = round_trip(source, dtype="fp64")
    assert json.loads((doubled / "config.json").read_text())["dtype"] == "float64"
    assert torch.allclose(embed(doubled).float(), embed(source), atol=1e-5)
