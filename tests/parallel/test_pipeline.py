"""Pipeline parallel on two and four real ranks, against one process."""

import functools
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch import Callback
from transformers import AutoModelForCausalLM

from lit_rlhf import RLHFModule, RLHFTrainer, ShardedStrategy, UsageError
from lit_rlhf.engines import TorchEngine
from lit_rlhf.host import ModelSource
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.partition import StagePartition
from lit_rlhf.models.sizes import ModelSize
from lit_rlhf.parallel.fsdp import local
from lit_rlhf.training.export import Export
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
from tests.tiny import ARCHITECTURES, ODD_ARCHITECTURES, Gradients, Run, build_model, read_jsonl

pytestmark = pytest.mark.slow

# Ranks, and the strategy's arguments.
LAYOUTS = {
    "2 stages": (2, {"pipeline_parallel_size": 2}),
    "4 stages": (4, {"pipeline_parallel_size": 4}),
    "2 stages × 2 shards": (4, {"pipeline_parallel_size": 2}),
    "2 stages × tensor": (4, {"pipeline_parallel_size": 2, "tensor_parallel_size": 2}),
    "2 stages × sequence": (4, {"pipeline_parallel_size": 2, "sequence_parallel_size": 2}),
    "2 stages × 2 copies": (4, {"pipeline_parallel_size": 2, "shard_size": 1, "cpu_offload": True}),
}
MAIN = list(LAYOUTS)[:4]
EXACT = GRPO | {"kl_estimator": "exact", "gradient_checkpointing": True}
# The task, the model, and the module's arguments. Five layers divide by no number of stages, and qwen3 is tied.
WORK = {
    "PPO": ("rl", "qwen3", PPO),
    "GRPO": ("rl", "llama", GRPO),
    "SFT": ("sft", "qwen3", {"micro_batch_tokens": 20}),
    "exact KL": ("rl", "qwen3", EXACT),
    "LoRA": ("rl", "qwen3", EXACT | {"lora_rank": 2}),
    "GPT-2": ("rl", "gpt2", PPO),
    "padded rows": ("rl", "bloom", PPO),
    "experts, one micro-batch": ("rl", "qwen3_moe", {"algorithm": "grpo"}),
    "a stage with nothing to train": ("sft", "lfm2", SMALL | {"lora_rank": 2, "lora_targets": ["q_proj"]}),
    "teacher and top-p": ("rl", "llama", GRPO | {"teacher": "qwen2"}),
    "DPO": ("dpo", "qwen3", SMALL),
    "reward model": ("reward", "gpt2", SMALL),
}
CASES = [(layout, work) for layout in MAIN for work in ("PPO", "GRPO", "SFT")]
CASES += [("2 stages", work) for work in list(WORK)[3:] if work != "teacher and top-p"]
CASES += [("2 stages × 2 shards", "teacher and top-p")]
CASES += [("2 stages × sequence", "exact KL"), ("2 stages × 2 copies", "SFT")]


def gradients(folder, models, work, *callbacks, sampler="float32", **trainer):
    """Of this rank's stage."""
    (task, architecture, model), recorder = WORK[work], Gradients()
    run, data = functools.partial(TaskRun, task), {"train_files": rows(task, 16), "batch_size": 16}
    if task == "rl":
        run, data = Run, WARM | {"engine": TorchEngine(dtype=sampler)}
    if "teacher" in model:
        model, data = model | {"teacher": models[model["teacher"]]}, data | {"top_p": 0.8}
    run(
        folder,
        models[architecture],
        model,
        data,
        [recorder, *callbacks],
        max_steps=1,
        enable_checkpointing=False,
        **trainer,
    )
    return recorder.updates


class RunsOut(Callback):
    """In the middle of a stage: once in each attempt at the update, each time on another rank or in another pass."""

    MISHAPS = ((0, "forward", 2), (1, "backward", 0), (2, "forward", 1), (3, "backward", 1))  # and at which of them

    def on_train_start(self, trainer, module):
        self.rank, self.attempt, self.passes = trainer.global_rank, 0, Counter()
        module.actor.stage.layers[1].mlp.register_forward_hook(self.after_layer)
        module.runner._halve_micro_batches = module.runner._shrink_logit_chunks = self.next_attempt

    def next_attempt(self, *_):
        self.attempt, self.passes = self.attempt + 1, Counter()

    def after_layer(self, layer, inputs, output):
        self.reach("forward")
        output.register_hook(lambda _: self.reach("backward"))

    def reach(self, kind):
        self.passes[kind] += 1
        if (self.rank, kind, self.passes[kind] - 1) in self.MISHAPS[self.attempt :][:1]:
            raise torch.OutOfMemoryError

    def on_train_end(self, trainer, module):
        assert self.attempt == len(self.MISHAPS)


def bytes_held(run):
    moments = [moment for each in run.trainer.optimizers for state in each.state.values() for moment in state.values()]
    tensors = [*run.module.parameters(), *run.module.reference.parameters(), *moments]
    return sum(local(tensor.detach()).untyped_storage().nbytes() for tensor in tensors)


def traffic(run):
    """The numbers that this rank sends to other stages or gets from them, as a share of the weights sent."""
    with patch("torch.distributed.broadcast", wraps=torch.distributed.broadcast) as broadcast:
        total = sum(tensor.numel() for _, tensor in run.module.policy_weights().live())
    odd = run.module.dims.from_stage(1, torch.arange(7.0) * run.module.dims.stage)
    assert odd.tolist() == list(range(7))
    return sum(call.args[0].numel() for call in broadcast.call_args_list) / total


def on_each_rank(folder, models, layout, elsewhere):
    """`elsewhere` is a checkpoint of one process."""
    reuse_meshes()
    results, policy, split = {}, models["qwen3"], functools.partial(on, *LAYOUTS[layout])
    if layout in MAIN:
        recorder = Gradients()
        run = rolled_back(folder / "PPO", policy, recorder, **split())
        results |= {"PPO": recorder.updates[:2], "weights": run.weights(), "held": bytes_held(run)}
        results["traffic"] = traffic(run)
    # The run that makes the meshes must load in slices, as their order can deadlock.
    with loading_whole() if results else nullcontext():
        for work in (work for each, work in CASES if each == layout and work not in results):
            results[work] = gradients(folder / work, models, work, **split())
        if layout in MAIN:
            checkpoint = folder / "PPO/checkpoints/step_000002"
            results["resumed"] = rolled_back(folder / "resumed", policy, ckpt_path=checkpoint, **split()).weights()
        if layout == "2 stages":
            results["moved"] = rolled_back(folder / "moved", policy, ckpt_path=elsewhere, **split()).weights()
            gradients(folder / "adapters", models, "LoRA", sampler="bfloat16", **split())
            results["bf16"] = gradients(folder / "bf16", models, "PPO", precision="bf16-mixed", **split())
        if layout == "2 stages × 2 shards":
            results["mishaps"] = gradients(folder / "mishaps", models, "SFT", RunsOut(), **split())
    report(folder, results)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    deep = {"num_hidden_layers": 5, "num_key_value_heads": 2}
    teacher = {"num_hidden_layers": 3, "hidden_size": 48, "tie_word_embeddings": True}  # of another shape
    settings = {"qwen3": deep, "llama": deep, "qwen2": teacher}
    names = {architecture for _, architecture, _ in WORK.values()} | settings.keys()
    return {name: build_model(tmp_path_factory.mktemp(name), name, **settings.get(name, {})) for name in names}


@pytest.fixture(scope="module")
def alone(tmp_path_factory, models):
    """The run of one process: its folder, and its gradients."""

    @functools.cache
    def run(work):
        folder, recorder = tmp_path_factory.mktemp("alone"), Gradients()
        if work != "PPO":
            return SimpleNamespace(folder=folder, updates=gradients(folder, models, work))
        run = rolled_back(folder, models["qwen3"], recorder)
        weights = {name: parameter.detach() for name, parameter in run.module.named_parameters()}
        return SimpleNamespace(folder=folder, updates=recorder.updates[:2], weights=weights, held=bytes_held(run))

    return run


@pytest.fixture(scope="module")
def launched(tmp_path_factory, models, alone):
    """A layout's folder, and each rank's results."""

    @functools.cache
    def launch(layout):
        folder, elsewhere = tmp_path_factory.mktemp("pipeline"), alone("PPO").folder / "checkpoints/step_000002"
        return folder, on_ranks(on_each_rank, folder, models, layout, elsewhere, ranks=LAYOUTS[layout][0])

    return launch


@pytest.mark.filterwarnings("ignore:With top_p")
@pytest.mark.parametrize(("layout", "work"), CASES)
def test_stages_change_neither_gradient_nor_metrics(launched, alone, layout, work):
    (folder, results), expected = launched(layout), alone(work)

    assert all(max(grad.abs().max() for grad in update.values()) > 1e-3 for update in expected.updates)
    torch.testing.assert_close(joined(results, work), expected.updates, atol=1e-5, rtol=0)
    assert len(results[0][work][0]) < len(expected.updates[0])
    assert numbers(folder / work)[0] == pytest.approx(numbers(expected.folder)[0], abs=1e-4, rel=1e-3)


def test_bf16_points_the_same_way(launched, alone):
    for update, expected in zip(joined(launched("2 stages")[1], "bf16"), alone("PPO").updates, strict=True):
        flat, flat_expected = (torch.cat([each[name].flatten() for name in expected]) for each in (update, expected))
        assert flat.dtype == torch.float32 and 1e-4 < (flat - flat_expected).norm() / flat_expected.norm() < 0.1


def test_an_engine_gets_every_stages_adapters(launched, models, tmp_path):
    gradients(tmp_path, models, "LoRA", sampler="bfloat16")
    (staged,), (whole,) = numbers(launched("2 stages")[0] / "adapters"), numbers(tmp_path)

    # The gap is bfloat16's rounding, which depends on the responses that share a batch. kl/ref is the adapters' doing.
    assert staged["kl/engine"] < 2 * whole["kl/engine"] < abs(whole["kl/ref"]) / 100
    assert staged["reward/score"] == whole["reward/score"]


def test_a_lack_of_memory_on_one_rank_leaves_the_gradient_alone(launched, alone):
    _, results = launched("2 stages × 2 shards")
    torch.testing.assert_close(joined(results, "mishaps"), alone("SFT").updates, atol=1e-5, rtol=0)


@pytest.mark.parametrize("layout", MAIN)
def test_rollback_engine_resume_and_export(launched, alone, layout, tmp_path):
    folder, results = launched(layout)
    table, weights = numbers(folder / "PPO"), joined(results, "weights")

    assert max(row["kl/engine"] for row in table) < 1e-8
    assert [event["step"] for event in read_jsonl(folder / "PPO/events.jsonl") if event["action"] == "rollback"] == [1]
    torch.testing.assert_close(weights, alone("PPO").weights, atol=1e-4, rtol=0)
    torch.testing.assert_close(joined(results, "resumed"), weights, atol=0, rtol=0)
    Export(folder / "PPO/checkpoints/step_000003", "actor").write_merged(tmp_path / "export")
    for exported in map(AutoModelForCausalLM.from_pretrained, (folder / "PPO/policy", tmp_path / "export")):
        assert exported.lm_head.weight is exported.model.embed_tokens.weight
        assert all(torch.equal(tensor, weights[f"actor.lm.{name}"]) for name, tensor in exported.named_parameters())


@pytest.mark.filterwarnings("ignore:.*snapshots are gone")
@pytest.mark.parametrize("layout", MAIN)
def test_a_checkpoint_resumes_in_one_process(launched, alone, models, layout, tmp_path):
    run = rolled_back(tmp_path, models["qwen3"], ckpt_path=launched(layout)[0] / "PPO/checkpoints/step_000002")
    torch.testing.assert_close(dict(run.module.named_parameters()), alone("PPO").weights, atol=1e-4, rtol=0)


def test_a_checkpoint_of_one_process_resumes_on_stages(launched, alone):
    torch.testing.assert_close(joined(launched("2 stages")[1], "moved"), alone("PPO").weights, atol=1e-4, rtol=0)


def test_no_rank_of_four_holds_more_than_two_fifths(launched, alone):
    held = [result["held"] for result in launched("4 stages")[1]]
    assert sum(held) == alone("PPO").held and max(held) <= 0.4 * alone("PPO").held


@pytest.mark.parametrize("layout", ["2 stages × 2 shards", "2 stages × tensor"])
def test_the_weights_cross_between_stages_once_however_many_ranks_a_stage_has(launched, layout):
    assert [result["traffic"] for result in launched(layout)[1]] == [0.5] * 4


def test_the_layers_go_where_there_are_fewest_weights():
    size = functools.partial(ModelSize, **dict.fromkeys(ModelSize.__dataclass_fields__, 0))
    assert size(parameters=70, layers=7).layers_by_stage(4) == [1, 2, 2, 2]
    assert size(parameters=160, outer=40, head=20, layers=12).layers_by_stage(4) == [2, 4, 4, 2]
    assert size(parameters=940, outer=900, head=900, is_tied=True, layers=4).layers_by_stage(3) == [1, 2, 1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("architecture", sorted({*ARCHITECTURES, *ODD_ARCHITECTURES} - {"gemma4_text"}))
def test_an_architecture_runs_stage_by_stage(tiny, architecture):
    actor = Actor(ModelSource(tiny(architecture)))
    partition = StagePartition(actor, actor.lm, 2)
    partition.probe()
    assert partition.trailing_shape == (32,)


def test_a_model_that_passes_more_between_its_layers_is_refused(tiny):
    actor, seen = Actor(ModelSource(tiny("llama"))), {}
    first, second = actor.backbone.layers
    first.mlp.register_forward_hook(lambda _, __, output: seen.update(skip=output))
    second.mlp.register_forward_hook(lambda _, __, output: output + seen.pop("skip", 0))
    actor.backbone.register_forward_pre_hook(lambda *_: seen.clear())
    with pytest.raises(UsageError, match="must be 1 for llama, as more than the hidden states passes"):
        StagePartition(actor, actor.lm, 2).probe()


@pytest.mark.parametrize(
    ("architecture", "stages", "cause"),
    [
        ("llama", 4, "pipeline_parallel_size 4 is more than this llama has layers, 2"),
        ("gemma4_text", 2, "pipeline_parallel_size must be 1 for gemma4_text, as its layers have embeddings"),
    ],
)
def test_a_model_that_cannot_be_cut_is_refused_without_its_weights(tmp_path, architecture, stages, cause):
    module = RLHFModule(build_model(tmp_path, architecture))
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UsageError, match=cause):
        module.check_networks(ShardedStrategy(pipeline_parallel_size=stages).dims)


def test_stages_that_do_not_divide_the_ranks_are_refused():
    strategy = ShardedStrategy(pipeline_parallel_size=2, tensor_parallel_size=2)
    with pytest.raises(UsageError, match="pipeline_parallel_size 2 × tensor_parallel_size 2 does not divide the 6"):
        RLHFTrainer(accelerator="cpu", devices=3, num_nodes=2, strategy=strategy)
