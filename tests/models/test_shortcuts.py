"""What saves time or memory in a pass leaves its gradient as it was."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_rlhf.host import ModelSource
from lit_rlhf.models import onednn, recompute
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.lora import Lora
from lit_rlhf.parallel.dims import ONE_PROCESS
from tests.models.test_actor import BATCH, one_by_one

MIX = torch.linspace(-1, 1, 20).view(4, 5)


@pytest.fixture
def through_onednn(monkeypatch):
    if not onednn._is_present():
        pytest.skip("needs an x86 processor")
    calls, linear = [], onednn._linear
    monkeypatch.setattr(onednn, "_SMALLEST", 1)
    monkeypatch.setattr(onednn, "_outruns_mkl", lambda: True)
    monkeypatch.setattr(onednn, "_linear", lambda *factors: calls.append(1) or linear(*factors))
    return calls


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("architecture", ["gpt2", "qwen2", "qwen3"])
def test_products_through_onednn_over_two_micro_batches(tiny, through_onednn, architecture, checkpoints):
    plain = AutoModelForCausalLM.from_pretrained(tiny(architecture))
    actor = Actor(ModelSource(tiny(architecture)), chunk_tokens=4).train()
    actor.place(ONE_PROCESS)
    if checkpoints:
        actor.checkpoint_activations()

    for mix in (MIX, MIX.flip(0)):
        (one_by_one(plain, 1.0) * mix).sum().backward()
        (actor(BATCH).logprobs * mix).sum().backward()

    assert len(through_onednn) > 40
    for ours, theirs in zip(actor.lm.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("lora", [None, Lora(2, 4.0)])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2", "qwen3_moe", "bloom"])
def test_recomputed_activations_take_less_memory_and_give_the_same_bits(tiny, monkeypatch, architecture, lora):
    def held_and_gradients():
        actor, storages, keep = Actor(ModelSource(tiny(architecture)), lora=lora).train(), {}, recompute._keep

        def watched(tensor):
            restore = keep(tensor)
            if restore().data_ptr() == tensor.data_ptr() and not tensor.is_leaf:
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return restore

        with monkeypatch.context() as patch:
            patch.setattr(recompute, "_keep", torch.no_grad()(watched))
            (actor(BATCH).logprobs * MIX).sum().backward()
        return sum(storages.values()), [parameter.grad for parameter in actor.parameters()]

    less, actual = held_and_gradients()
    monkeypatch.setattr(recompute, "_RECIPES", {})
    more, expected = held_and_gradients()

    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert less <= more * (0.85 if architecture == "llama" and lora is None else 1)
