"""What a release offered goes on working. `python -m tests.test_promises` records new names."""

import importlib
import inspect
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from lit_rlhf import RLHFModule, RolloutDataModule
from lit_rlhf.cli import COMMANDS, main
from lit_rlhf.cli.options import CHECK_OPTIONS, RUN_OPTIONS
from lit_rlhf.parallel.checkpoints import read_trainer_state
from tests.tiny import ROOT, read_jsonl, read_metrics, variety

RECORD = ROOT / "tests/data/public_names.txt"
PACKAGES = ["lit_rlhf", *(f"lit_rlhf.{name}" for name in ("callbacks", "conditions", "engines", "rewards"))]


# What the docs tell users to import or to expect as an argument, beside each package's `__all__`.
ELSEWHERE = {
    "lit_rlhf.algorithms.advantages": ["Episodes"],
    "lit_rlhf.algorithms.losses": ["Clip", "Tokens"],
    "lit_rlhf.callbacks.base": ["CoefficientCallback"],  # for `attribute`, which several callbacks pass on to it
    "lit_rlhf.checks.memory": ["estimate_memory"],
    "lit_rlhf.checks.setup": ["GIB", "Machine"],
    "lit_rlhf.rollout": ["Prompt", "Sample"],
}


def offered():
    """An argument that may be given by place is recorded with it. The model's and data's are the config keys too."""
    yield from (f"command {name}" for name in COMMANDS)
    yield from (f"option --{option.name}" for option in (*RUN_OPTIONS, *CHECK_OPTIONS))
    yield from (f"reward {name}" for name in importlib.import_module("lit_rlhf.rewards").SHORT_NAMES)
    for package in map(importlib.import_module, [*PACKAGES, *ELSEWHERE]):
        for name in ELSEWHERE.get(package.__name__) or package.__all__:
            yield (path := f"{package.__name__}.{name}")
            value = getattr(package, name)
            function = value.__init__ if inspect.isclass(value) else value
            arguments = inspect.signature(function).parameters.values() if inspect.isfunction(function) else ()
            for place, each in enumerate(each for each in arguments if each.name != "self"):
                if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                    yield f"{path}({each.name}{f' at {place}' * (each.kind != each.KEYWORD_ONLY)})"


def test_every_recorded_name_is_still_offered_and_every_new_one_is_recorded():
    recorded, now = set(RECORD.read_text().splitlines()), set(offered())
    assert recorded - now == set()
    assert now - recorded == set(), "Run python -m tests.test_promises"


def test_a_run_stored_in_format_1_exports_reports_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/data/format_1", tmp_path / "stored"))
    before, events = read_metrics("run"), read_jsonl("run/events.jsonl")

    assert main(["export", "run/checkpoints/step_000003", "exported"]) == main(["report", "run"]) == 0
    exported, stored = (AutoModelForCausalLM.from_pretrained(name).state_dict() for name in ("exported", "run/policy"))
    torch.testing.assert_close(exported, stored, atol=0, rtol=0)

    place = ["--trainer.default_root_dir=run", "--ckpt_path=last"]
    assert main(["fit", "--config=run/config.yaml", *place, "--trainer.max_steps=4"]) == 0
    *old, new = read_metrics("run")
    assert [{name: row[name] for name in before[0]} for row in old] == before
    assert read_jsonl("run/events.jsonl")[: len(events)] == events != []
    assert float(new["kl/ref"]) != 0 and float(new["actor/lr"]) < 0.01  # the weights, and the callbacks' cuts


@pytest.mark.parametrize("name", ["sft", "reward", "dpo", "mixture", "images"])
def test_a_stored_run_of_each_kind_exports_reports_and_resumes(tmp_path, monkeypatch, name):
    """The last two are of GRPO: with its experts over two ranks, and with LoRA. Each has two iterations."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/data/format_1_tasks", tmp_path / "stored"))
    run, before = f"runs/{name}", read_metrics(f"runs/{name}")
    result = "reward_model" if name == "reward" else "policy"
    stored = load_file(f"{run}/{result}/model.safetensors")

    assert (
        main(
            ["export", run, "exported", "--base", f"models/{name}"] if name == "images" else ["export", run, "exported"]
        )
        == 0
    )
    torch.testing.assert_close(load_file("exported/model.safetensors"), stored, atol=1e-6, rtol=0)
    assert main(["report", run]) == 0

    flags = ["--ckpt_path=last", "--trainer.max_steps=3", "--trainer.devices=1", "--trainer.strategy=auto"]
    assert main(["fit", f"--config={run}/config.yaml", *flags]) == 0
    *old, new = read_metrics(run)
    assert [{column: row[column] for column in before[0]} for row in old] == before and new["step"] == "3"
    resumed = load_file(f"{run}/{result}/model.safetensors")
    assert any(not torch.equal(resumed[weight], stored[weight]) for weight in stored)


def test_a_resume_finds_the_stored_prompts_and_sampling_unchanged(monkeypatch):
    monkeypatch.chdir(ROOT / "tests/data/format_1_tasks")
    stored = read_trainer_state(Path("runs/mixture/checkpoints/step_000002"))["RolloutDataModule"]["lab"]["setting"]
    module = RLHFModule("models/mixture", "grpo")
    data = RolloutDataModule("data/prompts.jsonl", None, [variety], 2, 3, max_new_tokens=6)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    data.trainer = SimpleNamespace(
        lightning_module=module, strategy=SimpleNamespace(root_device=torch.device("cpu")), world_size=1
    )
    data.setup("fit")
    assert data.lab.state_dict()["setting"]["prompts"] == stored["prompts"]


if __name__ == "__main__":
    names = {*(RECORD.read_text().splitlines() if RECORD.exists() else ()), *offered()}
    RECORD.write_text("".join(f"{name}\n" for name in sorted(names)))
