import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from lit_rlhf.cli import main
from tests.images.vlms import build_vlm
from tests.rewards.test_code import require_bubblewrap
from tests.tiny import ROOT, build_model, read_jsonl, read_metrics


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def column(name):
    (run,) = Path("runs").iterdir()
    return [float(row[name]) for row in read_metrics(run)]


def parrot(folder, answer):
    """A policy that gives this answer to every chat, as one token."""
    words = ["<s>", "<unk>", "</s>", "m", answer]  # the chat template ends in "m"
    folder = build_model(folder / "parrot", "llama", words, max_position_embeddings=512, initializer_range=1e-4)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.model.embed_tokens.weight.data = torch.eye(len(words), 32)
    model.lm_head.weight.data = torch.zeros(len(words), 32).index_put(
        (torch.tensor([4, 2]), torch.tensor([3, 4])), torch.tensor(9.0)
    )
    model.save_pretrained(folder)
    return folder


def test_supervised_callbacks(example):
    output = example("supervised_callbacks.py")

    assert float(re.search(r"loss (\S+) after", output)[1]) < 0.01
    assert [event["action"] for event in read_jsonl("runs/supervised/events.jsonl")] == ["adjust", "rollback", "stop"]


def test_own_ppo_module(example):
    plain, guarded = map(float, re.findall(r": entropy (\S+)", example("own_ppo_module.py")))
    assert plain < 0.1 and guarded == pytest.approx(0.6, abs=0.1)


def test_own_reward(example, tiny):
    example("own_reward.py", tiny(), "2")

    assert [score > 0.5 for score in column("reward/short_words")] == [True, True]


def test_maths(example, tmp_path):
    example("maths_grpo.py", parrot(tmp_path, r"\boxed{0.75}"), "4")

    # One epoch, in which one problem has that answer.
    assert sorted(column("reward/math")) == [0, 0, 0, 0.5] and sum(column("reward/math_wrong")) == 7 * 8


def test_code(example, tmp_path):
    require_bubblewrap()
    example("code_grpo.py", parrot(tmp_path, "```python\ndef double(n): return n + 2\n```"), "2")

    # One epoch, in which it passes one of one task's two tests.
    assert sorted(column("reward/code")) == [0, 0.25]


def test_reward_model(example, tiny, tmp_path):
    scorer = build_model(tmp_path / "scorer", "llama", auto_class=AutoModelForSequenceClassification, num_labels=1)
    example("reward_model_ppo.py", tiny("qwen3"), "1", scorer)

    (helpful,), (length,) = column("reward/helpful"), column("reward/length")
    assert helpful != 0 and length < 0 and column("reward/score") == pytest.approx([helpful + length], abs=1e-4)


def test_shapes(example, tmp_path):
    example("shapes/shapes.py", "shapes")
    Path("examples").symlink_to(ROOT / "examples")
    flags = ["--model.policy", build_vlm(tmp_path / "vlm", "idefics3"), "--data.processor_args", "null"]
    assert (
        main(
            [
                "fit",
                "--config",
                "examples/shapes/grpo.yaml",
                *flags,
                "--trainer.max_steps",
                "1",
                "--data.val_files",
                "null",
            ]
        )
        == 0
    )

    is_right = runpy.run_path(str(ROOT / "examples/shapes/shapes.py"))["is_right"]
    assert [is_right(said, 3) for said in (" 3", "Three.", "There are 3", "13", "2 or 3", "")] == [1, 1, 1, 0, 0, 0]
    true, shuffled = (read_jsonl(f"shapes/{name}.jsonl") for name in ("val", "val_shuffled"))
    counts = {row["image"]: row["answer"] for row in true}
    assert 0.15 < sum(counts[row["image"]] == row["answer"] for row in shuffled) / len(true) < 0.35
    assert column("kl/engine") == pytest.approx([0], abs=1e-6)
