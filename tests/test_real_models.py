"""The shipped configs on the models that they name, with small batches."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_rlhf.cli import main
from tests.tiny import ROOT, read_jsonl, read_metrics

pytestmark = pytest.mark.slow

QUICK = ["--trainer.limit_val_batches=0", "--trainer.enable_checkpointing=false", "--data.max_new_tokens=6"]


def fit(config, folder, *flags):
    assert (
        main(["fit", "--config", f"{ROOT}/configs/{config}", f"--trainer.default_root_dir={folder}", *QUICK, *flags])
        == 0
    )
    return read_metrics(folder), read_jsonl(folder / "rollouts/step_000001.jsonl")


def test_distilgpt2_against_the_sentiment_classifier(tmp_path):
    flags = ["--trainer.max_steps=2", "--data.prompts_per_iteration=2", "--model.mini_batches=1"]
    metrics, responses = fit("sentiment_ppo.yaml", tmp_path, *flags)

    assert float(metrics[0]["kl/ref"]) == pytest.approx(0, abs=1e-5) and abs(float(metrics[1]["kl/ref"])) > 1e-4
    assert max(float(row["kl/engine"]) for row in metrics) < 1e-6
    assert all(0 < row["sentiment"] < 1 for row in responses)
    opening = AutoTokenizer.from_pretrained(tmp_path / "policy")("The film", return_tensors="pt")
    policy = AutoModelForCausalLM.from_pretrained(tmp_path / "policy")
    assert policy.generate(**opening, max_new_tokens=3).shape == (1, 5)


def test_smollm2_on_word_problems(tmp_path):
    flags = ["--trainer.max_steps=1", "--data.prompts_per_iteration=2", "--data.samples_per_prompt=2"]
    (metrics,), responses = fit("gsm8k_grpo.yaml", tmp_path, *flags)

    assert float(metrics["kl/engine"]) < 1e-6
    assert [message["role"] for message in responses[0]["prompt"]] == ["system", "user"]
    assert AutoTokenizer.from_pretrained(tmp_path / "policy").chat_template
