"""With few layers, to be quick. `python -m benchmarks.cluster` takes the whole models."""

import pytest
import torch
import torch.distributed as dist

from lit_rlhf.parallel.dims import ParallelDims
from tests.cluster.clock import FLOPS, MEMORY, NVLINK, PCIE, Clock
from tests.cluster.device import BACKEND, Stream, fake_cluster, fake_tensors, in_own_process
from tests.cluster.simulation import (
    LLAMA_8B,
    LLAMA_70B,
    MIXTURE,
    PIPELINED,
    QWEN3_1_7B,
    QWEN3_30B_A3B,
    QWEN_7B,
    SHIPPED,
    simulate,
)

pytestmark = pytest.mark.slow

LAYERS = 3
CONSERVATIVE = SHIPPED[0]
SMALL = ["--data.prompts_per_iteration=16", "--model.mini_batches=1"]
CHECKPOINTING = "--model.gradient_checkpointing=true"
ONLY_THE_ACTOR = ["--model.use_reference=false", "--model.kl_coef=0"]
OTHERS = {
    "GRPO with LoRA": (LLAMA_8B, "--model.algorithm=grpo", "--model.lora_rank=16"),
    "tied, accumulating": (QWEN3_1_7B, "--model.micro_batch_tokens=1024", "--model.logit_chunk_tokens=256"),
    "hybrid": (LLAMA_8B, "--model.algorithm=grpo", "--trainer.strategy.shard_size=4", CHECKPOINTING),
    "offloaded": (QWEN_7B, "--model.algorithm=grpo", "--trainer.strategy.cpu_offload=true", CHECKPOINTING),
}
STAGES = ("first stage", "last stage")
FULL = "--data.max_new_tokens=960"  # four groups then fill a micro-batch, as the estimate assumes
MIXTURES = {
    "expert parallel": (),
    "experts, no checkpointing": ("--trainer.strategy.expert_parallel_size=16", "--model.gradient_checkpointing=false"),
    "experts under FSDP2 alone": ("--trainer.strategy.expert_parallel_size=1",),
}


def cut(shape):
    return shape | {"num_hidden_layers": LAYERS}


def simulations():
    outcomes = {config.name: simulate(config, shape=cut(QWEN_7B)) for config in SHIPPED}
    for name, (shape, *flags) in OTHERS.items():
        outcomes[name] = simulate(CONSERVATIVE, *SMALL, *flags, shape=cut(shape))
    few = ["--data.prompts_per_iteration=4", "--model.mini_batches=1", *ONLY_THE_ACTOR]
    few += ["--trainer.strategy.pipeline_parallel_size=2"]
    for stage, name in enumerate(STAGES):
        outcomes[name] = simulate(PIPELINED, *few, shape=LLAMA_70B | {"num_hidden_layers": 2 * LAYERS}, stage=stage)
    for name, flags in MIXTURES.items():
        outcomes[name] = simulate(MIXTURE, *ONLY_THE_ACTOR, FULL, *flags, shape=cut(QWEN3_30B_A3B))
    return outcomes


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return in_own_process(simulations, tmp_path_factory.mktemp("cluster"))


@pytest.mark.parametrize("name", [*(config.name for config in SHIPPED), *OTHERS, *STAGES, *MIXTURES])
def test_check_foresees_the_sizes_and_the_peak(outcomes, name):
    assert outcomes[name].planned_sizes == outcomes[name].sizes
    assert abs(outcomes[name].error) < 0.1


def test_the_arithmetic_is_the_models(outcomes):
    """Actor and critic evaluate and learn, the reference evaluates, and the head's logits are computed again."""
    layer = 2 * 3584 * (3584 + 512) + 3 * 3584 * 18944
    flops = 2 * 32 * (9 * LAYERS * layer * 1024 + 6 * 152064 * 3584 * 512)
    seconds = outcomes[CONSERVATIVE.name].seconds["arithmetic"]
    assert 1 < seconds / (flops / FLOPS[torch.bfloat16]) < 1.03  # the rest is attention


@pytest.mark.parametrize("config", SHIPPED, ids=lambda path: path.name)
def test_the_shipped_configs_keep_their_work_on_the_gpus(outcomes, config):
    outcome = outcomes[config.name]
    assert outcome.seconds["host transfers"] < 0.001 * outcome.overlapped
    assert outcome.seconds.total() - outcome.overlapped > 0.3 * outcome.seconds["collectives"]
    assert outcomes["offloaded"].seconds["host transfers"] > 0.1 * outcomes["offloaded"].overlapped


def time_known_work():
    with fake_cluster(ParallelDims(is_sharded=True), 8) as dims, fake_tensors():
        matrix, side = torch.empty(8192, 8192, dtype=torch.bfloat16, device=dims.device), Stream()
        with Clock(8) as clock:
            side.wait_stream(BACKEND.main)
            with BACKEND.stream(side):
                dist.all_reduce(matrix)
            (matrix.T @ matrix).add_(matrix)
            BACKEND.main.wait_stream(side)
            matrix.cpu()
    return clock.seconds, clock.overlapped


def test_the_clock_overlaps_only_what_is_on_another_stream(tmp_path):
    seconds, overlapped = in_own_process(time_known_work, tmp_path)

    size = 2 * 8192**2
    kernels = {"arithmetic": 2 * 8192**3 / FLOPS[torch.bfloat16], "memory traffic": 3 * size / MEMORY}
    assert seconds == pytest.approx(kernels | {"collectives": 1.75 * size / NVLINK, "host transfers": size / PCIE})
    assert overlapped == pytest.approx(sum(kernels.values()) + size / PCIE)
