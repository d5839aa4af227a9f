"""The graders find the end of the reasoning, however the template and the tokenizer mark it."""

import re

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lit_rlhf.prompts.encoding import PromptEncoder, decode_response
from lit_rlhf.rewards import ExactMatchReward, GSM8KReward, RegexReward
from lit_rlhf.rollout import Prompt, Sample
from tests.tiny import WORDS, build_model

RIGHT, WRONG = "\\boxed{7}", "\\boxed{8}"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
# What the generation prompt ends in, and what the policy writes before and after its reasoning.
STYLES = {
    "the policy opens it": ("", "<think>\n", "\n</think>\n\n"),
    "the template opens it": ("<think>\n", "", "\n</think>\n\n"),
    "channels": ("", ANALYSIS, f"<|end|><|start|>assistant{FINAL}"),
    "a thought channel": ("", "<|channel>thought\n", "\n<channel|>"),
    "unheard of": ("", "<muse> to=self<go>", "<stop><muse> to=user<go>"),
    "unheard of, and opened by the template": ("<ponder>", "", "<done>"),
}


def byte_tokenizer(template, special):
    core = Tokenizer(models.BPE({byte: at for at, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(special)
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)


def encoder_for(style, has_special_marks):
    prefill, opening, closing = STYLES[style]
    block = f"{prefill + opening!r} + m.reasoning_content + {closing!r}"
    template = (
        "{% for m in messages %}{{ m.role }}: {% if m.reasoning_content %}{{ BLOCK }}{% endif %}{{ m.content }}<eot>"
        "{% endfor %}{% if add_generation_prompt %}assistant: {{ PREFILL }}{% endif %}"
    )
    template = template.replace("BLOCK", block).replace("PREFILL", repr(prefill))
    tags = re.findall("<[^<>]+>", prefill + opening + closing) if has_special_marks else []
    return PromptEncoder(byte_tokenizer(template, ["<eot>", *tags]), chat=True)


def sampled(encoder, text, question="What is 3 + 4?"):
    (prompt,) = encoder.encode([Prompt(question, "7")])
    ids = tuple(encoder.tokenizer.encode(text))
    response = decode_response(encoder.tokenizer, prompt, ids)
    return Sample(prompt, response, ids, with_think_tags=encoder.reasoning(prompt, ids, response))


def scores(reward, *samples):
    try:
        return [verdict.score for verdict in reward(samples)]
    finally:
        reward.close()


@pytest.mark.parametrize("has_special_marks", [False, True], ids=["plain", "special"])
@pytest.mark.parametrize("style", STYLES)
def test_only_what_follows_the_reasoning_is_an_answer(style, has_special_marks):
    encoder, (_, opening, closing) = encoder_for(style, has_special_marks), STYLES[style]
    texts = [f"{opening}{WRONG}{closing}{RIGHT}", f"{opening}{RIGHT}{closing}{WRONG}", f"{opening}{RIGHT}"]
    samples = [sampled(encoder, text) for text in texts]

    assert scores(GSM8KReward(), *samples) == scores(ExactMatchReward(), *samples) == [1, 0, 0]
    assert scores(RegexReward("^<think>.*</think>.+", include_reasoning=True), *samples) == [1, 1, 0]


def test_an_answer_without_reasoning_loses_its_channels_name():
    assert scores(ExactMatchReward(), sampled(encoder_for("channels", True), f"{FINAL}7")) == [1]


@pytest.mark.parametrize(
    ("question", "score"),
    [
        ("Assistant: <think>", 0),
        ("Assistant: <think>\nOkay.", 0),
        ("Assistant: <think>\n\n</think>\n\n", 1),
        ("Reason in <think> tags. 3 + 4?", 1),
    ],
)
def test_a_text_prompt_opens_the_reasoning_only_in_the_assistants_turn(question, score):
    assert scores(GSM8KReward(), sampled(PromptEncoder(byte_tokenizer(None, [])), RIGHT, question)) == [score]


def test_a_run_hands_the_tags_to_its_rewards(fit, tmp_path):
    words = [word if word != "m" else "<think>" for word in WORDS]
    policy = build_model(tmp_path / "policy", words=words)
    data = {"train_files": [{"prompt": "a <think>"}] * 4, "rewards": [RegexReward("^<think>", include_reasoning=True)]}
    assert fit(policy=policy, data=data, max_steps=1).column("reward/score") == [1]
