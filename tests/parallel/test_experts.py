"""Expert parallel and routing replay on two and four real ranks, against one process."""

import functools
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from lit_rlhf import RLHFModule, RLHFTrainer, ShardedStrategy, UsageError
from lit_rlhf.models.experts import stacked_experts
from lit_rlhf.parallel.fsdp import local
from lit_rlhf.parallel.token_dispatch import TokenDispatcher
from lit_rlhf.training.export import Export
from tests.models.test_routing import SEVERAL_UPDATES, OtherRouters, PerturbsBeforeUpdating
from tests.parallel.comparing import (
    GRPO,
    PPO,
    SMALL,
    WARM,
    joined,
    loading_whole,
    numbers,
    on,
    reuse_meshes,
    rolled_back,
)
from tests.parallel.launch import on_ranks, report
from tests.tasks.tasks import TaskRun, rows
from tests.tiny import ODD_ARCHITECTURES, Gradients, Run, build_model, read_jsonl

pytestmark = pytest.mark.slow

# Ranks, and the strategy's arguments.
LAYOUTS = {
    "2 ranks": (2, {"expert_parallel_size": 2}),
    "4 ranks": (4, {"expert_parallel_size": 4}),
    "2 × 2 shards": (4, {"expert_parallel_size": 2}),
    "2 × 2 stages": (4, {"expert_parallel_size": 2, "pipeline_parallel_size": 2}),
    "2 × 2 copies": (4, {"expert_parallel_size": 2, "shard_size": 2, "cpu_offload": True}),
    "tensor": (4, {"expert_parallel_size": 4, "tensor_parallel_size": 2}),
    "sequence": (2, {"expert_parallel_size": 2, "sequence_parallel_size": 2}),
}
MAIN = list(LAYOUTS)[:3]
CHECKPOINTING = {"gradient_checkpointing": True}
# The task, the model, and the module's arguments.
WORK = {
    "PPO": ("rl", "qwen3_moe", PPO),
    "GRPO": ("rl", "deepseek_v3", GRPO),
    "SFT": ("sft", "qwen3_moe", {"micro_batch_tokens": 20}),
    "replay": ("rl", "qwen3_moe", SEVERAL_UPDATES),
    "the sampler's experts": ("rl", "deepseek_v3", SEVERAL_UPDATES | {"max_engine_kl": 9}),
    "LoRA": ("rl", "qwen3_moe", SEVERAL_UPDATES | {"lora_rank": 2}),
    "biases": ("sft", "gpt_oss", SMALL | CHECKPOINTING),
    "two experts": ("sft", "mixtral", SMALL),  # so that a rank's one is cut along another side
    "DPO": ("dpo", "mixtral", SMALL),
    "reward model": ("reward", "scorer", SMALL),
}
CASES = [(layout, work) for layout in MAIN for work in ("PPO", "GRPO", "SFT")]
CASES += [("2 ranks", work) for work in ("replay", "LoRA", "biases", "DPO", "reward model")]
CASES += [("2 × 2 shards", "two experts"), ("2 × 2 stages", "the sampler's experts"), ("2 × 2 copies", "SFT")]
CASES += [(layout, "replay") for layout in ("2 × 2 stages", "tensor", "sequence")]
# A lack of memory: the layout, the work, the rank, and at which of its calls of `TokenDispatcher._send`.
MISHAPS = [("2 ranks", "SFT", 1, call) for call in (0, 3, 5, 8)]
MISHAPS += [("2 ranks", "biases", 0, call) for call in (1, 4, 6, 9)]
MISHAPS += [("2 × 2 shards", "SFT", 2, 6), ("2 × 2 stages", "SFT", 0, 2), ("2 × 2 stages", "SFT", 3, 3)]


def gradients(folder, models, work, *callbacks, **trainer):
    (task, architecture, model), recorder = WORK[work], Gradients()
    run, data = functools.partial(TaskRun, task), {"train_files": rows(task, 8), "batch_size": 8}
    if task == "rl":
        run, data = Run, WARM | ({"engine": OtherRouters(models[architecture])} if "sampler" in work else {})
    callbacks = [recorder, *callbacks, *[PerturbsBeforeUpdating()] * (work == "replay")]
    run(folder, models[architecture], model, data, callbacks, max_steps=1, enable_checkpointing=False, **trainer)
    return recorder.updates


class RunsOut(Callback):
    """Where the other ranks already know how many rows to expect."""

    def __init__(self, rank, call):
        self.rank, self.calls_left = rank, call

    def on_train_start(self, trainer, module):
        for experts in stacked_experts(module.actor) if trainer.global_rank == self.rank else ():
            experts.dispatcher._send = functools.partial(self.send, experts.dispatcher)

    def send(self, dispatcher, *arguments):
        self.calls_left -= 1
        if self.calls_left == -1:
            raise torch.OutOfMemoryError
        return TokenDispatcher._send(dispatcher, *arguments)

    def on_train_end(self, trainer, module):
        assert trainer.global_rank != self.rank or self.calls_left < 0


def experts_held(run):
    networks = (run.module.actor, run.module.critic, run.module.reference)
    return [sum(local(w).numel() for each in stacked_experts(net) for w in each.parameters()) for net in networks]


def on_each_rank(folder, models, layout, elsewhere):
    """`elsewhere` is a checkpoint of one process."""
    reuse_meshes()
    results, policy, split = {}, models["qwen3_moe"], functools.partial(on, *LAYOUTS[layout])
    with loading_whole():
        if layout in MAIN:
            run = rolled_back(folder / "PPO", policy, recorder := Gradients(), **split())
            results |= {"PPO": recorder.updates[:2], "weights": run.weights(), "held": experts_held(run)}
            checkpoint = folder / "PPO/checkpoints/step_000002"
            results["resumed"] = rolled_back(folder / "resumed", policy, ckpt_path=checkpoint, **split()).weights()
        if layout == "2 × 2 shards":
            results["moved"] = rolled_back(folder / "moved", policy, ckpt_path=elsewhere, **split()).weights()
        if layout == "2 ranks":
            results["bf16"] = gradients(folder / "bf16", models, "DPO", precision="bf16-mixed", **split())
        for mishap in (mishap for mishap in MISHAPS if mishap[0] == layout):
            results[mishap] = gradients(folder / str(mishap), models, mishap[1], RunsOut(*mishap[2:]), **split())
    for work in (work for each, work in CASES if each == layout and work not in results):
        # The run that makes the meshes must load in slices, as their order can deadlock.
        in_slices = not results or (layout == "2 ranks" and WORK[work][0] != "rl")
        with nullcontext() if in_slices else loading_whole():
            results[work] = gradients(folder / work, models, work, **split())
    report(folder, results)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    # In this Mixtral each token visits both experts, so that rounding cannot send it to another.
    settings = {"qwen3_moe": {"num_key_value_heads": 2, "num_experts": 8}, "mixtral": {"num_local_experts": 2}}
    names = {architecture for _, architecture, _ in WORK.values()} - {"scorer"}
    built = {name: build_model(tmp_path_factory.mktemp(name), name, **settings.get(name, {})) for name in names}
    scorer = {"auto_class": AutoModelForSequenceClassification, "num_labels": 1}  # a new head would pass no gradient on
    built["scorer"] = build_model(tmp_path_factory.mktemp("scorer"), "qwen3_moe", **scorer)
    weights = load_file(file := f"{built['deepseek_v3']}/model.safetensors")
    for name in (name for name in weights if name.endswith("e_score_correction_bias")):
        weights[name] = torch.tensor([0.1, 0, -9, -9, 0, 0.1, 0, 0])  # the second rank of four gets no token
    save_file(weights, file, {"format": "pt"})
    return built


@pytest.fixture(scope="module")
def alone(tmp_path_factory, models):
    """The run of one process: its folder, and its gradients."""

    @functools.cache
    def run(work):
        folder, recorder = tmp_path_factory.mktemp("alone"), Gradients()
        if work != "PPO":
            return SimpleNamespace(folder=folder, updates=gradients(folder, models, work))
        run = rolled_back(folder, models["qwen3_moe"], recorder)
        weights = {name: parameter.detach() for name, parameter in run.module.named_parameters()}
        return SimpleNamespace(folder=folder, updates=recorder.updates[:2], weights=weights, held=experts_held(run))

    return run


@pytest.fixture(scope="module")
def launched(tmp_path_factory, models, alone):
    """A layout's folder, and each rank's results."""

    @functools.cache
    def launch(layout):
        folder, elsewhere = tmp_path_factory.mktemp("experts"), alone("PPO").folder / "checkpoints/step_000002"
        return folder, on_ranks(on_each_rank, folder, models, layout, elsewhere, ranks=LAYOUTS[layout][0])

    return launch


@pytest.mark.parametrize(("layout", "work"), CASES)
def test_the_layout_changes_neither_gradient_nor_metrics(launched, alone, layout, work):
    (folder, results), expected = launched(layout), alone(work)
    metrics, learnt = numbers(folder / work)[0], "lora_" if work == "LoRA" else ".experts."

    assert all(max(g.abs().max() for name, g in each.items() if learnt in name) > 1e-3 for each in expected.updates)
    torch.testing.assert_close(joined(results, work), expected.updates, atol=1e-5, rtol=0)
    assert 1 <= metrics.pop("experts/max_rank_load") <= metrics["experts/max_load"]
    assert metrics == pytest.approx(numbers(expected.folder)[0], abs=1e-4, rel=1e-3)
    assert (metrics["experts/overruled_fraction"] > 0.3) == (work in ("replay", "the sampler's experts"))


@pytest.mark.parametrize("mishap", MISHAPS, ids=str)
def test_a_lack_of_memory_on_one_rank_leaves_the_gradient_alone(launched, alone, mishap):
    torch.testing.assert_close(joined(launched(mishap[0])[1], mishap), alone(mishap[1]).updates, atol=1e-5, rtol=0)


def test_bf16_points_the_same_way(launched, alone):
    (update,), (expected,) = joined(launched("2 ranks")[1], "bf16"), alone("DPO").updates
    flat, exact = (torch.cat([each[n].flatten() for n in expected if ".experts." in n]) for each in (update, expected))
    assert flat.dtype == torch.float32 and 1e-4 < (flat - exact).norm() / exact.norm() < 0.1


@pytest.mark.parametrize("layout", MAIN)
def test_rollback_engine_resume_and_export(launched, alone, layout, tmp_path):
    folder, results = launched(layout)
    table, weights = numbers(folder / "PPO"), joined(results, "weights")

    assert all([len(results) * held for held in each["held"]] == alone("PPO").held for each in results)
    assert max(row["kl/engine"] for row in table) < 1e-8
    assert [event["step"] for event in read_jsonl(folder / "PPO/events.jsonl") if event["action"] == "rollback"] == [1]
    torch.testing.assert_close(weights, alone("PPO").weights, atol=1e-4, rtol=0)
    torch.testing.assert_close(joined(results, "resumed"), weights, atol=0, rtol=0)
    Export(folder / "PPO/checkpoints/step_000003", "actor").write_merged(tmp_path / "export")
    for exported in map(AutoModelForCausalLM.from_pretrained, (folder / "PPO/policy", tmp_path / "export")):
        assert all(torch.equal(tensor, weights[f"actor.lm.{name}"]) for name, tensor in exported.named_parameters())


@pytest.mark.filterwarnings("ignore:.*snapshots are gone")
@pytest.mark.parametrize("layout", MAIN)
def test_a_checkpoint_resumes_in_one_process(launched, alone, models, layout, tmp_path):
    run = rolled_back(tmp_path, models["qwen3_moe"], ckpt_path=launched(layout)[0] / "PPO/checkpoints/step_000002")
    torch.testing.assert_close(dict(run.module.named_parameters()), alone("PPO").weights, atol=1e-4, rtol=0)


def test_a_checkpoint_of_one_process_resumes_with_its_experts_split(launched, alone):
    torch.testing.assert_close(joined(launched("2 × 2 shards")[1], "moved"), alone("PPO").weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "size", "ranks", "cause"),
    [
        ("llama", 2, 2, "expert_parallel_size must be 1, as llama has no experts"),
        ("jetmoe", 2, 2, "expert_parallel_size must be 1 for jetmoe, whose experts have code of their own"),
        ("qwen3_moe", 3, 3, "expert_parallel_size 3 does not divide qwen3_moe's 4 experts"),
        ("qwen3_moe", 2, 14, "7 ranks share the same experts, which does not divide any side"),
    ],
)
def test_experts_that_cannot_be_split_are_refused_without_their_weights(
    tmp_path, monkeypatch, architecture, size, ranks, cause
):
    monkeypatch.setitem(ODD_ARCHITECTURES, "jetmoe", {"hidden_size": 32, "intermediate_size": 16, "kv_channels": 4})
    module = RLHFModule(build_model(tmp_path, architecture))
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UsageError, match=cause):
        module.check_networks(ShardedStrategy(expert_parallel_size=size).dims, world_size=ranks)


def test_a_dense_student_may_have_a_mixture_for_its_teacher(tiny):
    RLHFModule(tiny("llama"), teacher=tiny("qwen3_moe")).check_networks(ShardedStrategy(expert_parallel_size=2).dims)


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        ({"pipeline_parallel_size": 2}, "devices × num_nodes / pipeline_parallel_size, which is 4"),
        ({"shard_size": 4}, "shard_size, which is 4"),
    ],
)
def test_experts_that_do_not_divide_the_ranks_are_refused(others, cause):
    with pytest.raises(UsageError, match=f"expert_parallel_size 8 does not divide {cause}"):
        RLHFTrainer(accelerator="cpu", devices=8, strategy=ShardedStrategy(expert_parallel_size=8, **others))
