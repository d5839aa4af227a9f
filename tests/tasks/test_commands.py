"""The three tasks through the command, and what their results are good for."""

import io
import json
import math
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from lit_rlhf.report.comparison import Answered, Comparison
from lit_rlhf.rewards import ClassifierReward
from lit_rlhf.rollout import Prompt, Sample
from tests.tasks.tasks import SUPERVISED, rows
from tests.tasks.test_data import chat
from tests.tiny import ROOT, read_metrics, write_jsonl

pytestmark = pytest.mark.slow

RECOMMENDED = ROOT / "callbacks/recommended.yaml"


@pytest.fixture
def task_config(tmp_path, tiny, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(task):
        files = {
            f"{split}_files": write_jsonl(tmp_path / f"{split}.jsonl", rows(task, 32, at))
            for at, split in enumerate(("train", "val"))
        }
        sections = {"model": {"policy": tiny("llama"), "lr": 1e-3}, "data": files | {"batch_size": 8}}
        Path("task.yaml").write_text(
            yaml.safe_dump(sections | {"task": task, "trainer": {"max_steps": 10, "default_root_dir": "run"}})
        )
        return "task.yaml"

    return write


@pytest.mark.parametrize("task", SUPERVISED)
@pytest.mark.parametrize("flags", [[], ["--model.lora_rank=4", "--model.lr=3e-3"]], ids=["whole", "lora"])
def test_fit_report_validate_export_and_resume(command, task_config, task, flags):
    status, _, err = command("fit", "-c", task_config(task), "-c", RECOMMENDED, *flags)
    result, kind = (
        ("reward_model", AutoModelForSequenceClassification) if task == "reward" else ("policy", AutoModelForCausalLM)
    )
    first, *_, last = read_metrics("run")
    assert status == 0 and "Healthy" in err and result in err and "validation loss" in err
    assert float(last["val/loss"]) < float(first["val/loss"]) and ("val/accuracy" in last) == (task != "sft")
    assert "training loss" in Path("run/report.html").read_text() and not Path("run/rollouts").exists()
    assert "Healthy" in command("report", "run/metrics.csv")[2] and command("replay", "run", "-c", RECOMMENDED)[:2] == (
        0,
        "",
    )

    validated = json.loads(command("validate", "-c", "run/config.yaml", "--ckpt_path=last")[1])
    assert validated["val/loss"] == pytest.approx(float(last["val/loss"]), rel=1e-4)
    assert command("export", "run", "exported")[0] == 0
    torch.testing.assert_close(*(kind.from_pretrained(folder).state_dict() for folder in ("exported", f"run/{result}")))
    assert "holds an earlier run" in command("fit", "-c", "task.yaml")[2]
    assert command("fit", "-c", "run/config.yaml", "--ckpt_path=last", "--trainer.max_steps=11")[0] == 0
    assert read_metrics("run")[-1]["step"] == "11"


@pytest.mark.parametrize("task", SUPERVISED)
def test_check_shows_what_is_trained_on_and_does_a_dry_run(command, task_config, task):
    status, out, _ = command("check", "-c", task_config(task), "-c", RECOMMENDED, "--run")
    assert (
        status == 0 and ("⟦" in out) == (task != "reward") and "Adam's moments" in out and "a rollback the first" in out
    )
    assert "GPU" in command("check", "-c", "task.yaml", "--device_memory=80", "--trainer.devices=8")[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--task=sfft"], "Did you mean 'sft'?"),
        (["--task=rl"], "only in --task sft or reward or dpo"),
        (["--model.actor_lr=1"], "only in --task rl"),
        (["--model.lr=-1"], "lr must be 0 or more"),
        (["--task=dpo"], "no column 'chosen'"),
        (["--task=dpo", "--model.label_smoothing=0.5"], "below 0.5"),
    ],
)
def test_mistakes(command, task_config, flags, message):
    status, _, err = command("fit", "-c", task_config("sft"), *flags)
    assert status == 2 and err.count("\n") == 1 and message in err


def test_a_run_does_not_resume_as_another_task(command, task_config):
    command("fit", "-c", task_config("dpo"), "--trainer.max_steps=1")
    assert "is of the task dpo, not sft" in command("fit", "-c", "task.yaml", "--task=sft", "--ckpt_path=last")[2]


def test_help_follows_the_task(command):
    out = command("fit", "--task", "dpo", "--help")[1]
    assert all(f"--{name} " in out for name in ("model.beta", "model.lr", "data.batch_size", "data.chosen_column"))
    assert "actor_lr" not in out


def test_sft_learns_to_stop_and_chat_answers_each_line(train, command, chatty, monkeypatch):
    demonstrations = [{"messages": chat("a", "yes", "b", "no")}, {"messages": chat("b", "no")}]
    run = train("sft", chatty, model={"lr": 1e-2}, data={"train_files": demonstrations}, max_steps=80)

    monkeypatch.setattr("sys.stdin", io.StringIO("a\r\n\nb\n"))
    assert command("chat", run.folder, "--temperature=0")[:2] == (0, "yes\n\nno\n")

    terminal = io.StringIO("a\nb\n/new\na\n")
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", terminal)
    assert command("chat", run.folder / "policy", "--temperature=0")[1].replace(">", "").split() == ["yes", "no", "yes"]


def test_chat_refuses_what_cannot_answer(train, command, tiny, scorer, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("a " * 99))
    assert "reads only 64" in command("chat", tiny())[2]
    assert "is a reward model" in command("chat", scorer)[2]
    assert "It trained a reward model" in command("chat", train("reward").folder)[2]


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_reward_models_folder_is_a_reward_as_it_is(train, chatty, is_chat):
    pairs = rows("reward")
    run = train("reward", chatty, data={"val_files": pairs, "chat": is_chat}, max_steps=4)
    predicted = [row for batch in run.trainer.predict(run.module, datamodule=run.data) for row in batch]

    reward = ClassifierReward(str(run.folder / "reward_model"))
    reward.check([])
    reward.start(torch.device("cpu"))
    for side in ("chosen", "rejected"):
        scores = reward([Sample(Prompt(pair["prompt"]), pair[side]) for pair in pairs])
        assert scores == pytest.approx([row[side] for row in predicted], abs=1e-5) and len(set(scores)) > 1


def test_a_reward_models_folder_starts_a_critic(train, fit, tiny):
    trained = train("reward")
    folder = str(trained.folder / "reward_model")
    run = fit("llama", model={"critic": folder, "critic_lr": 0}, data={"rewards": [ClassifierReward(folder)]})
    assert torch.equal(run.module.critic.head.weight, trained.module.trained_network.lm.score.weight)


def test_compare_gives_a_paired_interval_and_a_page(command, config, tiny, fit):
    better = fit(model={"actor_lr": 1e-2, "algorithm": "grpo"}, max_steps=8).folder
    prompts = write_jsonl(Path("val.jsonl"), [f"{letter} <b>" for letter in "bcdefghi"] * 2)
    flags = ["-c", config, f"--data.val_files={prompts}", "--data.val_samples_per_prompt=4"]

    status, out, err = command("compare", tiny(), better, *flags, "--output=page.html")
    found = json.loads(out)
    assert status == 0 and "B is better than A" in err and found["prompts"] == 8
    assert found["difference"] == pytest.approx(found["b"] - found["a"]) and found["win_rate"] > 0.8
    assert 0 < found["interval"][0] < found["difference"] < found["interval"][1]
    assert found["a"] == pytest.approx(json.loads(command("validate", *flags)[1])["val/score"])
    assert Path("page.html").read_text().count("b &lt;b&gt;") == 2

    same = json.loads(command("compare", tiny(), tiny(), *flags)[1])
    assert (same["difference"], same["interval"], same["win_rate"]) == (0, [0, 0], 0.5)
    assert "Cannot load the model" in command("compare", tiny(), "./nowhere", *flags)[2]


def test_the_interval_is_students_on_the_prompts_that_both_have_scored():
    a, b = (
        [Answered(str(at), at, "", [""], [score]) for at, score in enumerate(scores)]
        for scores in ([9, 0, 5, 1], [10, 2, 8, math.nan])
    )
    comparison = Comparison(a, b)
    assert comparison.figures()["interval"] == pytest.approx([2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5], abs=1e-4)
    assert comparison.unpaired == 1 and comparison.verdict().startswith("Neither")
