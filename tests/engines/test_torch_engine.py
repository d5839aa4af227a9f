import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from lit_rlhf.engines import Request, Sampling, TorchEngine, kv_cache, torch_engine
from lit_rlhf.host import ModelSource
from lit_rlhf.models import onednn
from lit_rlhf.models.weights import ModelWeights
from tests.models.test_actor import plain_model
from tests.tiny import ARCHITECTURES, EOS, build_model

REQUESTS = [Request(prompt, seed) for seed, prompt in enumerate([(3,), (4, EOS, 6, 7, 8, 9), (5, 3)] * 4)]


def assert_drawn_from(model, completions):
    for request, done in zip(REQUESTS, completions, strict=True):
        logits = model(torch.tensor([request.prompt + done.ids])).logits[0, len(request.prompt) - 1 : -1]
        expected = (logits / 0.7).log_softmax(-1)[range(len(done.ids)), done.ids]
        torch.testing.assert_close(torch.tensor(done.logprobs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "deepseek_v32"])
def test_logprobs_are_the_models(tiny, architecture, recwarn):
    model = plain_model(tiny(architecture)).requires_grad_(False)
    engine = TorchEngine(batch_responses=5)
    engine.start(ModelSource(tiny(architecture)), torch.device("cpu"), 64)
    engine.load_weights(ModelWeights(model))

    completions = engine.generate(REQUESTS, Sampling(8, frozenset({EOS, 7}), temperature=0.7))

    takes_slow_path = any("one prompt at a time" in str(warning.message) for warning in recwarn)
    assert takes_slow_path == (architecture in ("bloom", "mamba"))
    assert len({len(completion.ids) for completion in completions}) > 1
    assert_drawn_from(model, completions)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "mistral"])
def test_prompts_read_in_parts_a_cache_that_grows_and_laid_out_weights_change_nothing(
    tmp_path, architecture, monkeypatch
):
    monkeypatch.setattr(torch_engine, "PREFILL_TOKENS_ON_CPU", 6)
    monkeypatch.setattr(kv_cache, "_STRIDE", 3)
    monkeypatch.setattr(onednn, "_SMALLEST", 1)
    model = AutoModelForCausalLM.from_pretrained(build_model(tmp_path, architecture)).requires_grad_(False)
    engine = TorchEngine()
    engine.start(ModelSource(str(tmp_path)), torch.device("cpu"), 64)

    for _ in range(2):  # no copy of the old weights may outlast them
        for weight in model.parameters():
            weight.add_(torch.rand_like(weight) / 10)
        engine.load_weights(ModelWeights(model))
        completions = engine.generate(REQUESTS, Sampling(20, frozenset({EOS}), temperature=0.7))
        assert len({len(completion.ids) for completion in completions}) > 2
        assert_drawn_from(model, completions)


def test_a_head_that_the_config_wrongly_calls_tied(fit, tmp_path):
    policy = build_model(tmp_path / "model", "llama", tie_word_embeddings=False)
    AutoConfig.from_pretrained(policy, tie_word_embeddings=True).save_pretrained(policy)
    assert max(fit(policy=policy).column("kl/engine")) < 1e-8


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "gpt2"])
def test_the_stream_for_vllm_is_what_a_checkpoint_holds(tiny, architecture):
    stream = ModelWeights(AutoModelForCausalLM.from_pretrained(tiny(architecture))).saved()
    torch.testing.assert_close(dict(stream), load_file(f"{tiny(architecture)}/model.safetensors"), atol=0, rtol=0)
