"""Two real ranks under FSDP2 against one process."""

import subprocess
import sys

import pytest
import torch
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from lit_rlhf import UsageError
from lit_rlhf.rewards import Reward
from tests.parallel.launch import on_ranks, report
from tests.tiny import PROMPTS, ROOT, Gradients, Run, read_jsonl, read_metrics

pytestmark = pytest.mark.slow

WARM = {"temperature": 0.7, "samples_per_prompt": 3}


def only_long_prompts(prompt, response):
    return len(response) / 10 if len(prompt) > 8 else None


class FailsOnRankOne(Reward):
    def __call__(self, samples):
        if torch.distributed.get_rank() == 1:
            raise UsageError("no grader on this node")
        return [0.0] * len(samples)


CASES = {
    "ppo": {"model": {"mini_batches": 1, "micro_batch_tokens": 16}, "data": WARM},
    "exact_kl": {"model": {"algorithm": "grpo", "kl_estimator": "exact", "gradient_checkpointing": True}, "data": WARM},
    "one_rank_idle": {"model": {"whiten_advantages": False}, "data": {"prompts_per_iteration": 1, "temperature": 0.7}},
    "mostly_unscored": {
        "model": {"algorithm": "gspo", "mini_batches": 1},
        "data": WARM | {"rewards": [only_long_prompts]},
    },
}
FROZEN = {"model": {"actor_lr": 0, "update_epochs": 2, "mini_batches": 1}, "data": WARM}
LONG = {
    "model": {"critic_warmup_iterations": 2, "mini_batches": 2},
    "data": WARM | {"val_files": PROMPTS},
    "checkpoint_every": 2,
}


def gradients(folder, policy, case, **trainer):
    recorder = Gradients()
    Run(folder, policy, callbacks=[recorder], max_steps=1, enable_checkpointing=False, **CASES[case], **trainer)
    return recorder.updates


def on_each_rank(folder, gpt2, llama):
    results = {}
    for name, policy in (("gpt2", gpt2), ("llama", llama)):
        results |= {f"{name}/{case}": gradients(folder / name / case, policy, case, devices=2) for case in CASES}
        Run(folder / name / "frozen", policy, devices=2, enable_checkpointing=False, **FROZEN)

    run = Run(folder / "unbroken", gpt2, devices=2, max_steps=4, **LONG)
    networks = (run.module.actor, run.module.critic, run.module.reference)
    results["sharded"] = [all(isinstance(p, DTensor) for p in network.parameters()) for network in networks]
    results["unbroken"] = run.weights()
    checkpoint = folder / "unbroken/checkpoints/step_000002"
    results["resumed"] = Run(folder / "resumed", gpt2, devices=2, max_steps=4, ckpt_path=checkpoint, **LONG).weights()

    try:
        Run(folder / "failing", gpt2, data={"rewards": [FailsOnRankOne("fails")]}, devices=2)
    except UsageError as error:
        results["error"] = str(error)
    report(folder, results)


@pytest.fixture(scope="module")
def two(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("two_ranks")
    return folder, on_ranks(on_each_rank, folder, tiny("gpt2"), tiny("llama"))


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("case", CASES)
def test_the_number_of_ranks_leaves_gradient_and_metrics_alone(two, tiny, tmp_path, architecture, case):
    folder, results = two
    expected = gradients(tmp_path, tiny(architecture), case)

    assert all(max(grad.abs().max() for grad in update.values()) > 1e-3 for update in expected)
    for result in results:
        torch.testing.assert_close(result[f"{architecture}/{case}"], expected, atol=2e-6, rtol=1e-4)
    (sharded,), (single,) = (read_metrics(run, without_times=True) for run in (folder / architecture / case, tmp_path))
    assert {k: float(v) for k, v in sharded.items()} == pytest.approx(
        {k: float(v) for k, v in single.items()}, abs=1e-4, rel=1e-3
    )
    assert read_jsonl(folder / architecture / case / "rollouts/step_000001.jsonl") == read_jsonl(
        tmp_path / "rollouts/step_000001.jsonl"
    )


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_at_learning_rate_zero_every_kl_is_zero(two, architecture):
    rows = read_metrics(two[0] / architecture / "frozen")
    kls = [float(row[name]) for row in rows for name in ("kl/ref", "kl/step", "kl/engine", "actor/clip_fraction")]
    assert kls == pytest.approx([0] * 8, abs=1e-6)


def test_actor_critic_and_reference_are_sharded(two):
    assert [result["sharded"] for result in two[1]] == [[True] * 3] * 2


def test_engine_and_export_hold_the_sharded_weights(two):
    folder, (result, _) = two
    exported = AutoModelForCausalLM.from_pretrained(folder / "unbroken/policy")

    assert max(float(row["kl/engine"] or 0) for row in read_metrics(folder / "unbroken")) < 1e-8
    assert exported.config.architectures == ["GPT2LMHeadModel"]
    for name, tensor in exported.state_dict().items():
        assert torch.equal(tensor, result["unbroken"][f"actor.lm.{name}"])


def test_a_resume_is_exact_and_works_in_one_process_too(two, fit):
    folder, (result, _) = two
    single = fit(ckpt_path=folder / "unbroken/checkpoints/step_000002", max_steps=3, **LONG)

    torch.testing.assert_close(result["resumed"], result["unbroken"], atol=0, rtol=0)
    expected = float(read_metrics(folder / "unbroken")[3]["critic/loss"])
    assert single.column("critic/loss") == pytest.approx([expected], rel=1e-3)


def test_one_ranks_error_reaches_both(two):
    assert all("no grader on this node" in result["error"] for result in two[1])


def test_the_command_launches_its_ranks_into_one_new_folder(tiny, tmp_path):
    reward = f'[{{"class_path": "FunctionReward", "init_args": {{"function": "{tmp_path}/reward.py:length"}}}}]'
    (tmp_path / "reward.py").write_text("def length(response):\n    return len(response)\n")
    flags = ["--config", ROOT / "configs/sentiment_ppo.yaml", "--model.policy", tiny(), "--data.rewards", reward]
    flags += ["--trainer.devices=2", "--trainer.strategy=fsdp", "--trainer.max_steps=1"]

    subprocess.run([sys.executable, "-m", "lit_rlhf", "fit", *flags], cwd=tmp_path, check=True, timeout=600)

    (run,) = (tmp_path / "runs").iterdir()
    assert len(read_jsonl(run / "rollouts/step_000001.jsonl")) == 32
    assert len(list(run.glob("checkpoints/step_000001/*.distcp"))) == 2
