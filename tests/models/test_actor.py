import warnings
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from lit_rlhf.errors import UsageError, UsageWarning
from lit_rlhf.host import ModelSource
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.critic import Critic
from lit_rlhf.models.layout import Sequences, packed
from lit_rlhf.models.lora import Lora
from tests.tiny import ARCHITECTURES, EOS, ODD_ARCHITECTURES, build_model, variety

# The stop token, which is also the pad token, stands inside a prompt too.
LONG, SHORT = (5, EOS, 7, 8, 9, 3), (4,)
BATCH = Sequences((LONG, LONG, LONG, SHORT), ((5, 6, EOS), (EOS,), (9, 8, 7, 6, 5), (3, 4)), width=5)
PADDED = {"deepseek_v32": "_attention layers"}
PADDED |= dict.fromkeys(["bloom", "mamba", "lfm2", "jamba", "qwen3_next", "recurrent_gemma"], "cannot be packed")


def plain_model(folder):
    """With the attention that transformers spells out, since SDPA drops Gemma 2's cap."""
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def one_by_one(model, temperature):
    rows = torch.zeros(4, 5)
    for row, (prompt, response) in enumerate(zip(BATCH.prompts, BATCH.responses, strict=True)):
        logits = model(torch.tensor([prompt + response]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        rows[row, : len(response)] = (logits / temperature).log_softmax(-1)[range(len(response)), response]
    return rows


@pytest.mark.parametrize(
    ("architecture", "masks"),
    [*((name, False) for name in ARCHITECTURES | ODD_ARCHITECTURES), ("gpt2", True), ("llama", True)],
)
def test_logprobs_and_gradients_match_an_unpadded_pass(tiny, architecture, masks):
    plain, mix = plain_model(tiny(architecture)), torch.linspace(0.1, 1, 20).view(4, 5)
    expected = one_by_one(plain, 0.7)
    (expected * mix).sum().backward()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actor = Actor(ModelSource(tiny(architecture)), chunk_tokens=4).train()
        if masks:  # as for a model that does not hand segments to its attention
            actor.packing = replace(actor.packing, takes_segments=False)
        logprobs = actor(BATCH, 0.7).logprobs
    (logprobs * mix).sum().backward()

    torch.testing.assert_close(logprobs, expected, atol=1e-5, rtol=1e-5)
    for ours, theirs in zip(actor.lm.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-4)
    fallbacks = [str(warning.message) for warning in caught if warning.category is UsageWarning]
    assert [PADDED[architecture] in message for message in fallbacks] == [True] * (architecture in PADDED)


@pytest.mark.filterwarnings("ignore:.*(padded rows|one prompt at a time)")
@pytest.mark.parametrize("architecture", ["jamba", "gemma4_text", "phimoe"])
def test_sampler_policy_and_reference_agree_in_a_run(fit, architecture):
    run = fit(
        architecture, model={"mini_batches": 1}, data={"rewards": [variety]}, max_steps=1, enable_checkpointing=False
    )

    assert run.column("kl/engine") + run.column("kl/ref") == pytest.approx([0, 0], abs=1e-6)
    assert min(run.column("actor/grad_norm") + run.column("critic/grad_norm")) > 0


def test_a_packed_row_holds_each_prompt_once_and_no_padding():
    ids = packed(BATCH, torch.device("cpu"), torch.float32).inputs["input_ids"]
    assert ids.tolist() == [[*LONG, 5, 6, 9, 8, 7, 6, *SHORT, 3]]


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_critic_from_a_reward_model_starts_at_its_scores(tmp_path, architecture):
    folder = build_model(tmp_path, architecture, auto_class=AutoModelForSequenceClassification, num_labels=1)
    scorer = AutoModelForSequenceClassification.from_pretrained(folder)

    values = Critic(ModelSource(folder))(BATCH)

    for row, (prompt, response) in enumerate(zip(BATCH.prompts, BATCH.responses, strict=True)):
        expected = [scorer(torch.tensor([prompt + response[:t]])).logits[0, 0] for t in range(len(response))]
        torch.testing.assert_close(values[row, : len(response)], torch.stack(expected))


@pytest.mark.filterwarnings("ignore:.*scaled by the place in the row")
def test_llama_4_has_a_backbone_for_the_critic_and_the_chunked_head(tmp_path, monkeypatch):
    shape = ARCHITECTURES["llama"] | {"no_rope_layer_interval": 2, "num_local_experts": 2, "intermediate_size_mlp": 32}
    monkeypatch.setitem(ODD_ARCHITECTURES, "llama4_text", shape)
    source = ModelSource(build_model(tmp_path, "llama4_text"))
    actor = Actor(source, lora=Lora(2, 4.0))

    assert actor.head_is_separable and not actor.packing.longest and Critic(source)(BATCH).shape == (4, 5)
    torch.testing.assert_close(actor(BATCH).logprobs, one_by_one(actor.lm, 1.0))


def test_attention_logits_are_capped_where_the_model_says_so(tmp_path):
    folder = build_model(tmp_path, "gemma2", attn_logit_softcapping=0.05)
    torch.testing.assert_close(Actor(ModelSource(folder))(BATCH).logprobs, one_by_one(plain_model(folder), 1.0))


def test_a_quantised_policy_is_refused(fit, tmp_path):
    AutoConfig.for_model("llama", quantization_config={"quant_method": "fp8"}).save_pretrained(tmp_path / "fp8")
    with pytest.raises(UsageError, match="is quantised"):
        fit(policy=str(tmp_path / "fp8"))
