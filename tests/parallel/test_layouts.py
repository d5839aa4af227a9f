"""Every way to spread a model over four real ranks, against one process."""

import functools
import os
from contextlib import nullcontext

import pytest
import torch
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from lit_rlhf import RLHFModule, RLHFTrainer, ShardedStrategy, UsageError
from lit_rlhf.callbacks import Rollback
from lit_rlhf.conditions import Above
from lit_rlhf.engines import TorchEngine
from lit_rlhf.parallel.fsdp import local
from lit_rlhf.rewards import ClassifierReward
from tests.flash import flash_on_cpu
from tests.parallel.comparing import numbers, reuse_meshes
from tests.parallel.launch import on_ranks, report
from tests.tiny import Gradients, Run, build_model, variety

pytestmark = pytest.mark.slow

WARM = {"temperature": 0.7, "samples_per_prompt": 3, "rewards": [variety]}
ONE = {"prompts_per_iteration": 1, "rewards": [variety]}
PPO = {"mini_batches": 1, "micro_batch_tokens": 24}
EXACT = {"algorithm": "grpo", "kl_estimator": "exact", "gradient_checkpointing": True}
LORA = PPO | {"lora_rank": 2, "gradient_checkpointing": True}
TENSOR, SEQUENCE = {"tensor_parallel_size": 2}, {"sequence_parallel_size": 2}

# The architecture, the strategy's arguments, the module's, and the data's.
CASES = {
    "hybrid": ("gpt2", {"shard_size": 2}, PPO, WARM),
    "offload": ("qwen3", {"cpu_offload": True}, PPO, WARM),
    "three ranks idle": ("qwen3_moe", {}, {"whiten_advantages": False}, ONE),
    "tensor": ("qwen3", TENSOR, PPO, WARM),
    "tensor alone, with biases": ("qwen2", {"tensor_parallel_size": 4}, EXACT, WARM),
    "tensor, gathered outputs": ("phi3", TENSOR | {"shard_size": 1}, EXACT, WARM),
    "tensor, experts": ("qwen3_moe", TENSOR, EXACT, WARM),
    "sequence": ("gpt2", SEQUENCE, PPO, WARM),
    "sequence, top-p": ("gpt2", SEQUENCE, {"algorithm": "grpo", "use_reference": False}, WARM | {"top_p": 0.6}),
    "sequence alone, one response": ("llama", {"sequence_parallel_size": 4}, PPO, ONE),
    "sequence, past the window": ("mistral", SEQUENCE, EXACT, WARM),
    "sequence, heads that do not divide": ("llama, odd heads", {"sequence_parallel_size": 4}, PPO, WARM),
    "sequence, flash with sinks": ("gpt_oss, odd heads", {"sequence_parallel_size": 4}, EXACT, WARM),
    "sequence, flash, one replica idle": ("qwen3", SEQUENCE, PPO, ONE),
    "tensor and sequence": ("llama", TENSOR | SEQUENCE, EXACT, WARM),
    "lora": ("gpt2", {}, LORA, WARM),
    "lora, tensor and sequence": ("qwen2", TENSOR | SEQUENCE, LORA, WARM),
}
RESUMED = {"model": {"mini_batches": 1}, "data": WARM, "checkpoint_every": 2, "max_steps": 3}


def gradients(folder, models, case, sharded, **trainer):
    architecture, strategy, model, data = CASES[case]
    recorder, data = Gradients(), data | {"engine": TorchEngine(dtype="float32")}  # the same rollout in any precision
    trainer |= {"devices": 4, "strategy": ShardedStrategy(**strategy)} if sharded else {}
    with flash_on_cpu() if sharded and "flash" in case else nullcontext() as calls:
        Run(folder, models[architecture], model, data, [recorder], max_steps=1, enable_checkpointing=False, **trainer)
    assert calls is None or len(calls) > 8  # more than the probes make
    return recorder.updates


def judged(folder, models, **trainer):
    data = {"rewards": [ClassifierReward(models["judge"], batch_responses=1)], "prompts_per_iteration": 6}
    shares = ShareOfRewardModel()
    Run(
        folder, models["llama"], {"mini_batches": 1}, data, [shares], max_steps=1, enable_checkpointing=False, **trainer
    )
    return shares.held


class ShareOfRewardModel(Gradients):
    def on_train_batch_end(self, trainer, *_):
        parameters = list(trainer.datamodule.mix.rewards[0].model.parameters())
        self.held = sum(local(p).numel() for p in parameters) / sum(p.numel() for p in parameters)


def on_each_rank(folder, models):
    reuse_meshes()
    results = {case: gradients(folder / case, models, case, sharded=True) for case in CASES}
    results["bf16"] = gradients(folder / "bf16", models, "tensor", sharded=True, precision="bf16-mixed")
    results["reward model"] = judged(folder / "judged", models, devices=4)

    rollback = Rollback(Above("step", 0.5, cooldown=99), lr_factor=1.0, kl_factor=1.0, kl_floor=0.0)
    first = {"devices": 4, "strategy": ShardedStrategy(**TENSOR), "callbacks": [rollback]}
    run = Run(folder / "first", models["qwen3"], **first, **RESUMED)
    results["weights"] = run.weights()
    results["reference"] = all(isinstance(p, DTensor) for p in run.module.reference.parameters())
    second = {"devices": 4, "strategy": ShardedStrategy(shard_size=2, **SEQUENCE)}
    second["ckpt_path"] = folder / "first/checkpoints/step_000002"
    results["resumed"] = Run(folder / "second", models["qwen3"], **second, **RESUMED).weights()
    report(folder, results)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    build = functools.partial(build_model, num_attention_heads=4, num_key_value_heads=4)
    folders = {}
    for name in {case[0] for case in CASES.values()}:
        architecture, _, is_odd = name.partition(", ")
        heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 48} if is_odd else {}
        folders[name] = build(tmp_path_factory.mktemp(architecture), architecture, **heads)
    judge = {"auto_class": AutoModelForSequenceClassification, "num_labels": 1}
    return folders | {"judge": build(tmp_path_factory.mktemp("judge"), "llama", **judge)}


@pytest.fixture(scope="module")
def four(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("four_ranks")
    return folder, on_ranks(on_each_rank, folder, models, ranks=4)


@pytest.mark.parametrize("case", CASES)
def test_no_layout_changes_the_gradient(four, models, tmp_path, case):
    folder, results = four
    expected = gradients(tmp_path, models, case, sharded=False)

    assert all(max(grad.abs().max() for grad in update.values()) > 1e-3 for update in expected)
    for result in results:
        torch.testing.assert_close(result[case], expected, atol=1e-5, rtol=0)
    assert numbers(folder / case)[0] == pytest.approx(numbers(tmp_path)[0], abs=1e-4, rel=1e-3)


def test_bf16_keeps_fp32_gradients_that_point_the_same_way(four, models, tmp_path):
    exact = four[1][0]["tensor"]
    for half in (four[1][0]["bf16"], gradients(tmp_path, models, "tensor", sharded=False, precision="bf16-mixed")):
        for update, expected in zip(half, exact, strict=True):
            flat, flat_expected = (torch.cat([g.flatten() for g in each.values()]) for each in (update, expected))
            assert flat.dtype == torch.float32 and 1e-4 < (flat - flat_expected).norm() / flat_expected.norm() < 0.1


def test_the_reward_model_is_sharded_and_scores_alike_on_unequal_shares(four, models, tmp_path):
    folder, results = four
    assert judged(tmp_path, models) == 1 and max(result["reward model"] for result in results) < 0.26
    assert numbers(folder / "judged")[0] == pytest.approx(numbers(tmp_path)[0], abs=1e-4, rel=1e-3)


def test_rollback_engine_export_and_a_resume_under_another_layout(four):
    folder, (result, *_) = four
    rows, exported = numbers(folder / "first"), AutoModelForCausalLM.from_pretrained(folder / "first/policy")

    assert result["reference"] and abs(rows[1]["kl/ref"]) < 1e-6 < abs(rows[2]["kl/ref"])
    assert max(row["kl/engine"] for row in rows) < 1e-8
    for name, tensor in exported.state_dict().items():
        assert torch.equal(tensor, result["weights"][f"actor.lm.{name}"])
    torch.testing.assert_close(result["resumed"], result["weights"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("strategy", "cause"),
    [
        (TENSOR | SEQUENCE, "tensor_parallel_size 2 × sequence_parallel_size 2 does not divide the 6 ranks"),
        ({"shard_size": 4}, "shard_size 4 does not divide the 6 ranks"),
    ],
)
def test_a_layout_that_does_not_divide_the_ranks_is_refused_before_any_starts(strategy, cause):
    with pytest.raises(UsageError, match=cause):
        RLHFTrainer(accelerator="cpu", devices=3, num_nodes=2, strategy=ShardedStrategy(**strategy))
    assert "LOCAL_RANK" not in os.environ


@pytest.mark.parametrize(
    ("architecture", "strategy", "cause"),
    [
        ("llama", TENSOR, "does not divide llama's num_key_value_heads, 1"),
        ("gpt2", TENSOR, "no tensor parallel plan"),
        ("mamba", SEQUENCE, "sequence_parallel_size must be 1 for mamba"),
    ],
)
def test_a_layout_that_does_not_fit_the_model_is_refused_without_its_weights(tmp_path, architecture, strategy, cause):
    module = RLHFModule(build_model(tmp_path, architecture))
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UsageError, match=cause):
        module.check_networks(ShardedStrategy(**strategy).dims)
