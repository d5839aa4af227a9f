from dataclasses import replace

import pytest
import torch
from torch.distributed._tools.mem_tracker import MemTracker
from transformers import AutoConfig

from lit_rlhf import RLHFModule, RLHFTrainer, RolloutDataModule
from lit_rlhf.checks.capacity import remedy, shortage
from lit_rlhf.checks.memory import estimate_memory, estimate_stage
from lit_rlhf.checks.setup import GIB, Machine, Setup
from lit_rlhf.cli.configured import ConfiguredRun
from lit_rlhf.engines import TorchEngine, VLLMEngine
from lit_rlhf.host import ModelSource
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.layout import Sequences
from lit_rlhf.models.pass_memory import PassMemory
from lit_rlhf.models.sizes import ModelSize
from lit_rlhf.parallel.dims import ParallelDims
from tests.cluster.networks import loss_of
from tests.tiny import build_model

# Qwen2.5-7B, whose model card gives these counts.
SHAPE = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
PARAMETERS, EMBEDDING = 7_615_616_512, 152064 * 3584


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    AutoConfig.for_model("qwen2", num_attention_heads=28, num_key_value_heads=4, **SHAPE).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def ppo(qwen):
    """On 8 GPUs of 80 GiB."""
    data = RolloutDataModule(
        prompts_per_iteration=256, max_new_tokens=512, engine=VLLMEngine(gpu_memory_utilization=0.5)
    )
    trainer = RLHFTrainer(accelerator="cpu", devices=8, precision="bf16-mixed")
    module = RLHFModule(qwen, gradient_checkpointing=True, micro_batch_tokens=1024, logit_chunk_tokens=128)
    return Setup.of(module, data, trainer, Machine(80 * GIB))


def test_eager_attention_counts_with_the_square_of_a_row(tmp_path, ppo):
    AutoConfig.for_model("bloom", n_layer=2, n_head=8).save_pretrained(tmp_path)
    module = RLHFModule(str(tmp_path), "grpo", micro_batch_tokens=2048, logit_chunk_tokens=128)
    eager = Setup.of(module, RolloutDataModule(prompts_per_iteration=256), RLHFTrainer(accelerator="cpu"))
    fused = replace(eager, policy=replace(eager.policy, eager_heads=0))

    with_scores, without = (estimate_memory(setup).training["activations"] for setup in (eager, fused))
    assert with_scores - without == 2 * 8 * 2048**2 * 2 * 4  # in each layer and head, two matrices of fp32
    assert ppo.policy.eager_heads == 0


def with_dims(setup, **options):
    return replace(setup, dims=replace(setup.dims, **options))


@pytest.mark.parametrize("model", [{}, {"lora_rank": 4, "lora_targets": ["q_proj", "down_proj"]}])
def test_what_it_counts_is_what_a_run_holds(fit, model):
    run = fit("llama", model=model, max_steps=1)
    module, states = run.module, [s for optimizer in run.trainer.optimizers for s in optimizer.state.values()]

    parts = estimate_memory(Setup.of(module, run.data, run.trainer)).training

    def size(network):
        return sum(parameter.nbytes for parameter in network.parameters())

    assert parts["actor"] == size(module.actor)
    assert parts["critic"] == size(module.critic) - size(module.critic.head)
    assert parts.get("reference") == (None if model else size(module.reference))
    moments = sum(state["exp_avg"].nbytes + state["exp_avg_sq"].nbytes for state in states)
    assert parts["Adam's moments"] == moments - 2 * size(module.critic.head)


def test_the_state_is_sharded_as_the_layout_says(ppo):
    parts = estimate_memory(ppo).training
    assert parts["actor"] == parts["gradients"] == 2 * parts["reference"] == 4 * PARAMETERS / 8
    assert parts["Adam's moments"] == 8 * (2 * PARAMETERS - EMBEDDING) / 8

    def actor(setup):
        return estimate_memory(setup).training["actor"]

    assert actor(replace(ppo, nodes=2)) == parts["actor"] / 2
    assert actor(with_dims(replace(ppo, nodes=2), shard_size=8)) == parts["actor"]
    assert actor(with_dims(ppo, tensor_size=2)) == 4 * (PARAMETERS + 2 * EMBEDDING) / 8


def test_stages_divide_the_state_and_the_first_holds_most_activations(ppo):
    piped = with_dims(replace(ppo, gradient_checkpointing=False), pipeline_size=4)
    whole = estimate_memory(piped)
    stages = [estimate_stage(stage, whole.sizes).training for stage in piped.stages]

    assert 2 * sum(parts["actor"] for parts in stages) == pytest.approx(4 * PARAMETERS)
    assert max(parts["actor"] for parts in stages) < 1.1 * estimate_memory(ppo).training["actor"]
    assert stages[0]["activations"] > 2 * stages[3]["activations"]
    assert sum(whole.training.values()) == max(sum(parts.values()) for parts in stages)


def test_offloading_moves_the_state_to_the_host(ppo):
    plain, offloaded = estimate_memory(ppo), estimate_memory(with_dims(ppo, cpu_offload=True))
    moved = sum(plain.training.values()) - sum(offloaded.training.values())
    assert offloaded.offloaded == 8 * moved and "actor" not in offloaded.sampling and offloaded.least == 0
    small_host = replace(with_dims(ppo, cpu_offload=True), machine=Machine(80 * GIB, 64 * GIB))
    assert "host memory" in shortage(small_host)


def test_each_engine_takes_its_own(ppo):
    def of(engine, setup=ppo):
        return estimate_memory(replace(setup, engine=engine))

    assert (
        of(VLLMEngine(gpu_memory_utilization=0.5)).sampling["vLLM"] == 40 * GIB
        and "vLLM" not in of(VLLMEngine(gpu_memory_utilization=0.5)).training
    )
    assert of(VLLMEngine(gpu_memory_utilization=0.5, sleep=False)).training["vLLM"] == 40 * GIB
    assert of(VLLMEngine(offload_trainer=True)).sampling.keys() == {"vLLM", "runtime"}
    assert of(TorchEngine()).training["engine's copy"] == 2 * PARAMETERS
    assert of(TorchEngine(dtype="float32")).training["engine's copy"] == 4 * PARAMETERS
    alone = with_dims(replace(ppo, ranks_per_node=1), is_sharded=False, dtype=torch.float32)
    assert "engine's copy" not in of(TorchEngine(), alone).sampling
    assert "its share is 8.00 GiB" in shortage(replace(ppo, engine=VLLMEngine(gpu_memory_utilization=0.1)))


def test_activations_follow_the_options(ppo):
    def activations(setup=ppo, **options):
        return estimate_memory(replace(setup, **options)).training["activations"]

    assert activations(gradient_checkpointing=False) > 5 * activations()
    assert activations(micro_batch_tokens=8192) > 4 * activations() > 3 * activations(micro_batch_tokens=1)
    long = replace(ppo, response_tokens=30_000)
    assert activations(with_dims(long, sequence_size=4)) < activations(long) / 3
    assert activations(with_dims(ppo, dtype=torch.float32)) > 1.5 * activations()


@pytest.mark.parametrize(("devices", "memory"), [(8, 40), (2, 80), (1, 80)])
def test_a_remedy_is_flags_that_parse_and_fit(qwen, devices, memory):
    def plan(*flags):
        hardware = ["--trainer.accelerator=cpu", f"--trainer.devices={devices}"]
        cli = ConfiguredRun("check", [f"--model.policy={qwen}", *hardware, *flags])
        return Setup.of(cli.model, cli.datamodule, cli.trainer, Machine(memory * GIB))

    flags = remedy(plan()).removeprefix("It would fit with ").partition(", or")[0].split()

    assert shortage(plan()) and shortage(plan(*flags)) is None


def test_sizes_that_are_not_given_follow_the_gpu(ppo):
    free = replace(ppo, micro_batch_tokens=None, logit_chunk_tokens=None, gradient_checkpointing=False, responses=8192)
    setups = [replace(free, machine=Machine(size * GIB), engine=VLLMEngine()) for size in (48, 80, 141, 1000)]
    sizes = [estimate_memory(setup).sizes for setup in setups]

    assert [each.micro_batch_tokens for each in sizes] == [2048, 8192, 16384, 32768]
    assert sizes[0].logit_chunk_tokens < sizes[-1].logit_chunk_tokens == 4096
    assert [shortage(setup) for setup in setups] == [None] * 4


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pass_in_one_process_takes_what_is_estimated(tmp_path, dtype, checkpointing):
    shape = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 6, "head_dim": 32}
    actor, dims = Actor(ModelSource(build_model(tmp_path, "llama", **shape)), 128), ParallelDims(dtype=dtype)
    if checkpointing:
        actor.train().checkpoint_activations()
    actor.place(dims)
    weights, tracker = sum(weight.nbytes for weight in actor.parameters()), MemTracker()
    tracker.track_external(actor)

    with tracker:
        loss_of(actor, Sequences(tuple((row,) * 32 for row in range(16)), ((1,) * 32,) * 16, 32)).backward()

    peak = tracker.get_tracker_snapshot("peak")[dims.device]["Total"] - weights
    estimate = PassMemory(ModelSize.of_model(actor.lm), dims, checkpointing, True, weights).updating(1024, 128)
    assert estimate == pytest.approx(peak, rel=0.2)
