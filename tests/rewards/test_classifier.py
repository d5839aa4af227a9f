import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lit_rlhf import UsageError
from lit_rlhf.rewards import ClassifierReward
from lit_rlhf.rollout import Prompt, Sample
from tests.tiny import WORDS, build_model

# The ids are the policy's, and mean nothing to the reward model.
SAMPLES = [
    Sample(Prompt("a b c d"), " e f", (99, 98)),
    Sample(Prompt("g"), " h", (97,)),
    Sample(Prompt([{"role": "user", "content": "i j"}]), "k", (96,)),
]
TEXTS = ["<s> a b c d e f", "<s> g h", "<s> i j k"]


def scorer(folder, **settings):
    return build_model(folder, "llama", WORDS[::-1], AutoModelForSequenceClassification, **settings)


@pytest.mark.parametrize("label", [None, "LABEL_1"])
@pytest.mark.parametrize("pad_token_id", [None, WORDS[::-1].index("</s>")])
def test_a_batch_scores_like_each_text_alone(tmp_path, label, pad_token_id):
    folder = scorer(tmp_path, num_labels=3 if label else 1, pad_token_id=pad_token_id)
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    logits = torch.cat([model(tokenizer(text, return_tensors="pt").input_ids).logits for text in TEXTS])
    reward = ClassifierReward(folder, label)
    reward.check([])
    reward.start(torch.device("cpu"))

    expected = logits.softmax(-1)[:, 1] if label else logits[:, 0]
    assert reward(SAMPLES) == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "pad", "ending"),
    [
        ({}, "<unk>", " </s>"),
        ({}, None, " </s>"),
        ({}, "</s>", ""),
        ({"add_eos": True}, "</s>", " </s>"),
        ({"add_eos": False}, "<unk>", ""),
        ({"label": "LABEL_0"}, "<unk>", ""),
    ],
)
def test_a_model_without_a_template_is_read_at_the_token_that_it_was_trained_on(tmp_path, options, pad, ending):
    folder = scorer(tmp_path, num_labels=1, pad_token_id=pad and WORDS[::-1].index(pad))
    (tmp_path / "chat_template.jinja").unlink()
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    rows = [tokenizer(text + ending, return_tensors="pt").input_ids for text in ("a b c d e f", "g h")]
    last = torch.cat([model.score(model.model(ids).last_hidden_state[0, -1]) for ids in rows])
    reward = ClassifierReward(folder, **options)
    reward.start(torch.device("cpu"))

    assert reward(SAMPLES[:2]) == pytest.approx((last.sigmoid() if "label" in options else last).tolist(), abs=1e-5)


@pytest.mark.parametrize(("label", "message"), [(None, "Set label to one of"), ("LABEL1", "Did you mean 'LABEL_1'")])
def test_the_label_is_checked(tmp_path, label, message):
    with pytest.raises(UsageError, match=message):
        ClassifierReward(scorer(tmp_path, num_labels=2), label).check([])


def test_a_model_without_a_trained_head_is_refused(tiny):
    with pytest.raises(UsageError, match="no trained head"):
        ClassifierReward(tiny()).check([])
