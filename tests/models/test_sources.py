"""Models as others save them: an adapter's folder, a multimodal model, and tensors that training never loads."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from lit_rlhf import UsageError
from lit_rlhf.cli import main
from lit_rlhf.models import adapter_source
from tests.tiny import ARCHITECTURES, WORDS, build_model, build_tokenizer, variety

IDS = torch.tensor([[3, 4, 5, 6]])
LEARNS = {"model": {"algorithm": "grpo", "actor_lr": 1e-2}, "data": {"rewards": [variety]}, "max_steps": 1}
TEXT = ARCHITECTURES["qwen2"] | {"vocab_size": len(WORDS), "pad_token_id": None, "eos_token_id": 2}
TOWER = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
MULTIMODAL = {
    "gemma3": {"text_config": TEXT, "vision_config": TOWER | {"patch_size": 14}, "mm_tokens_per_image": 4},
    "llama4": {
        "text_config": TEXT | {"intermediate_size_mlp": 32, "num_local_experts": 2},
        "vision_config": TOWER
        | dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 16),
    },
    "qwen3_5": {
        "text_config": TEXT | {"layer_types": ["full_attention"] * 2, "tie_word_embeddings": True},
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
        },
        "tie_word_embeddings": True,
    },
}


def tensors(folder):
    return load_file(Path(folder, "model.safetensors"))


@pytest.fixture
def adapter(tmp_path, tiny, monkeypatch):
    """Its folder, and the model that it stands for."""
    in_scratch = lambda *names, **more: huggingface_hub.cached_assets_path(*names, **more, assets_dir=tmp_path)  # noqa: E731
    monkeypatch.setattr(adapter_source, "cached_assets_path", in_scratch)
    config = LoraConfig(r=2, lora_alpha=4, init_lora_weights=False, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny("llama")), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter", model


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_an_adapters_folder_is_the_policy_and_the_reference(fit, adapter, lora_rank):
    folder, tuned = adapter
    run = fit(policy=str(folder), model={"actor_lr": 0, "lora_rank": lora_rank}, max_steps=1)
    result = AutoModelForCausalLM.from_pretrained(run.folder / "policy")

    torch.testing.assert_close(result(IDS).logits, tuned(IDS).logits)
    assert run.column("kl/ref") + run.column("kl/engine") == pytest.approx([0, 0], abs=1e-6)
    with tuned.disable_adapter():
        assert not torch.allclose(result(IDS).logits, tuned(IDS).logits, atol=1e-2)


def test_an_adapter_that_lacks_its_base_or_does_not_fit_it_is_refused(fit, adapter):
    folder, _ = adapter
    weights, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    save_file(
        {name.replace(".layers.", ".blocks."): each.clone() for name, each in load_file(weights).items()}, weights
    )
    with pytest.raises(UsageError, match="fits no layer"), pytest.warns(UserWarning, match="missing adapter keys"):
        fit(policy=str(folder))

    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(folder / "gone")}))
    with pytest.raises(UsageError, match=r"LoRA adapter for .*gone, which cannot be found"):
        fit(policy=str(folder))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.usefixtures("adapter")
def test_an_adapter_on_a_tied_head_is_refused(fit, tiny, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(tiny("qwen3"))
    get_peft_model(base, LoraConfig(r=2, target_modules=["lm_head"])).save_pretrained(tmp_path / "tied")
    base.config.save_pretrained(tmp_path / "tied")  # as some trainers do
    with pytest.raises(UsageError, match="ties its head to its embedding"):
        fit(policy=str(tmp_path / "tied"))


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_multimodal_model_keeps_its_class_its_tower_and_its_processor(fit, tmp_path, kind):
    source = tmp_path / "source"
    AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **MULTIMODAL[kind])).save_pretrained(source)
    build_tokenizer().save_pretrained(source)
    (source / "preprocessor_config.json").write_text('{"size": 28}')
    run = fit(policy=str(source), **LEARNS)
    assert main(["export", str(run.folder), str(tmp_path / "exported")]) == 0

    for folder in (run.folder / "policy", tmp_path / "exported"):
        before, after = tensors(source), tensors(folder)
        assert before.keys() == after.keys() and (folder / "preprocessor_config.json").read_text() == '{"size": 28}'
        assert all(torch.equal(before[name], after[name]) for name in before if "vis" in name)
        whole = AutoModelForImageTextToText.from_pretrained(folder)
        torch.testing.assert_close(whole(IDS).logits, run.module.actor.lm(IDS).logits)


def test_a_draft_head_is_kept_and_a_stored_copy_of_a_tied_head_is_not(fit, tmp_path):
    source = build_model(tmp_path / "source", "qwen3")
    stored = {name: each.clone() for name, each in tensors(source).items()}
    extras = {"model.layers.2.eh_proj.weight": torch.ones(2, 2), "mtp.norm.weight": torch.ones(2)}
    head = {"lm_head.weight": stored["model.embed_tokens.weight"].clone()}
    save_file(stored | extras | head, Path(source, "model.safetensors"), {"format": "pt"})
    run = fit(policy=source, **LEARNS)

    assert tensors(run.folder / "policy").keys() == stored.keys() | extras.keys()
    shutil.rmtree(source)
    assert main(["export", str(run.folder), str(tmp_path / "exported")]) == 0
