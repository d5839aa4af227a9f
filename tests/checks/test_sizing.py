from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from lit_rlhf.checks.memory import PROCESS_RUNTIME, estimate_memory
from lit_rlhf.checks.setup import Machine, Setup
from lit_rlhf.host import ModelSource
from lit_rlhf.models import sizing
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.sizing import LARGEST_ON_CPU, SMALLEST, PassSizes, size_passes
from tests.parallel.launch import on_ranks, report


@pytest.fixture
def with_free(monkeypatch):
    return lambda size: monkeypatch.setattr(sizing, "free_memory", lambda: size)


@pytest.mark.parametrize("model", [{}, {"lora_rank": 1}, {"gradient_checkpointing": True}])
def test_a_run_chooses_the_sizes_that_check_shows(fit, with_free, model):
    run = fit("llama", model=model, max_steps=1)
    module, chosen = run.module, []
    setup = replace(Setup.of(module, run.data, run.trainer), micro_batch_tokens=None, logit_chunk_tokens=None)
    parts = estimate_memory(setup).training
    held = sum(size for part, size in parts.items() if part not in ("activations", "working copies", "gradients"))
    assert held > PROCESS_RUNTIME

    for free in (2**power for power in range(14, 28)):
        with_free(free)
        chosen.append(size_passes([module.actor, module.critic], module.gradient_checkpointing, None, None))
        assert chosen[-1] == estimate_memory(replace(setup, machine=Machine(None, held + free))).sizes
    assert (chosen[0], chosen[-1]) == (SMALLEST, LARGEST_ON_CPU)
    assert {sizes.micro_batch_tokens for sizes in chosen} == {256, 512, 1024}


def test_given_sizes_are_kept(fit, with_free):
    networks = [fit(max_steps=1).module.actor]
    with_free(0)
    assert size_passes(networks, False, 3000, 7) == PassSizes(3000, 7)
    assert size_passes(networks, False, 3000, None) == PassSizes(3000, SMALLEST.logit_chunk_tokens)
    assert size_passes(networks, False, None, 7) == PassSizes(SMALLEST.micro_batch_tokens, 7)


def test_cached_blocks_count_as_free(monkeypatch):
    for name, answer in {"get_memory_info": (10, 80), "memory_reserved": 50, "memory_allocated": 30}.items():
        monkeypatch.setattr(torch.accelerator, name, lambda device, answer=answer: answer)
    assert sizing.free_bytes(torch.device("cuda", 0)) == 30


def size_beside_a_fuller_rank(folder, policy):
    def tokens(free):
        sizing.free_memory = lambda: free
        return size_passes([actor], False, None, None).micro_batch_tokens

    actor, little = Actor(ModelSource(policy)), 5e6
    alone = tokens(little), tokens(little / 2)
    dist.init_process_group("gloo")
    report(folder, (*alone, tokens(little if dist.get_rank() else 2**40)))


def test_ranks_share_a_nodes_memory_and_follow_the_fullest(tmp_path, tiny):
    assert on_ranks(size_beside_a_fuller_rank, tmp_path, tiny("llama")) == [(1024, 512, 512)] * 2
