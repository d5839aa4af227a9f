"""Both kernels for packed rows, against attention that is spelled out over each whole sequence."""

import math
from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.llama.modeling_llama import LlamaAttention

from lit_rlhf.errors import UsageError, UsageWarning
from lit_rlhf.host import ModelSource
from lit_rlhf.models import blockwise, flash
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.critic import Critic
from lit_rlhf.models.layout import Sequences
from lit_rlhf.models.segments import Scoring, Segments
from lit_rlhf.parallel.dims import ONE_PROCESS, ParallelDims
from tests import flash as stand_in
from tests.flash import flash_on_cpu
from tests.models.test_actor import BATCH, one_by_one, plain_model
from tests.tiny import build_model

TREES = [[11, 9, 0, 1, 14], [3, 10], [2], [40, 2, 2, 2, 2, 2, 2, 2], [0]]
LENGTH = sum(map(sum, TREES))
MIX = torch.linspace(-1, 1, 20).view(4, 5)
CPU = torch.device("cpu")


def spelled_out(query, key, value, scoring):
    key, value = (part.repeat_interleave(2, dim=1) for part in (key, value))
    outputs, tokens = [], iter(range(LENGTH))
    for tree in TREES:
        prompt, *responses = ([next(tokens) for _ in range(length)] for length in tree)
        for before, own in [([], prompt), *((prompt, response) for response in responses)]:
            for place, token in enumerate(own, 1):
                seen = (before + own[:place])[-(scoring.window or LENGTH) :]
                scores = (key[0, :, seen] @ query[0, :, token, :, None])[..., 0] * scoring.scale
                scores = scores if scoring.cap is None else scoring.cap * torch.tanh(scores / scoring.cap)
                scores = scores if scoring.sinks is None else torch.cat([scores, scoring.sinks[:, None]], dim=1)
                outputs.append((scores.softmax(-1)[:, None, : len(seen)] @ value[0, :, seen])[:, 0])
    return torch.stack(outputs)[None]


@pytest.mark.parametrize("window", [None, 1, 5])
@pytest.mark.parametrize(
    ("kernel", "extra"),
    [
        *((kernel, extra) for kernel in ("whole segments", "blocks") for extra in (None, "cap", "sinks")),
        *((kernel, extra) for kernel in ("one call", "split calls") for extra in (None, "sinks")),
    ],
)
def test_values_and_gradients(monkeypatch, kernel, extra, window):
    if kernel == "blocks":
        for name in ("_SHORT", "_BLOCK", "_UNFUSED_BLOCK"):
            monkeypatch.setattr(blockwise, name, 4)
    if kernel == "split calls":
        monkeypatch.setattr(flash, "_KEYS_IN_A_CALL", 1)
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, LENGTH, 8, requires_grad=True) for heads in (4, 2, 2)]
    sinks, grad = torch.randn(4, requires_grad=True), torch.randn(1, LENGTH, 4, 8)
    scoring = Scoring(0.5, window, 0.7 if extra == "cap" else None, sinks if extra == "sinks" else None)
    attention = flash.flash_attention if "call" in kernel else blockwise.blockwise_attention

    with flash_on_cpu() as calls:
        outputs = attention(*inputs, Segments(TREES), scoring), spelled_out(*inputs, scoring)
        grads = [torch.autograd.grad(each, [*inputs, sinks], grad, allow_unused=True) for each in outputs]

    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*grads, atol=2e-5, rtol=1e-5)
    # Under a window, a response gathers only the end of its prompt.
    assert len(calls) == {"one call": 1, "split calls": 1 if window else 2}.get(kernel, 0)


@pytest.mark.parametrize("attention", [flash.flash_attention, blockwise.blockwise_attention])
def test_off_the_cpu_no_value_is_read_and_no_tensor_is_left_behind(attention):
    with FakeTensorMode():
        inputs = [torch.empty(1, heads, 1300, 8, device="meta", requires_grad=True) for heads in (4, 2, 2)]
        output = attention(*inputs, Segments([[90, 1200, 10]]), Scoring(0.5, 64))
        grads = torch.autograd.grad(output.sum(), inputs)
    assert [(grad.device, grad.shape) for grad in grads] == [(part.device, part.shape) for part in inputs]


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("architecture", ["gpt2", "qwen3", "mistral", "gemma4_text", "gpt_oss", "gemma2"])
def test_a_model_calls_flash_attention_once_a_layer_unless_it_caps_its_scores(tmp_path, architecture, checkpoints):
    window = {} if architecture in ("gpt2", "qwen3") else {"sliding_window": 3}
    folder = build_model(tmp_path, architecture, **window)
    plain, actor = plain_model(folder), Actor(ModelSource(folder)).train()
    expected = one_by_one(plain, 1.0)
    (expected * MIX).sum().backward()
    if checkpoints:
        actor.checkpoint_activations()

    with flash_on_cpu() as calls:
        actor.place(ONE_PROCESS)
        calls.clear()
        logprobs = actor(BATCH).logprobs
        assert [queries for queries, _ in calls] == ([] if architecture == "gemma2" else [14, 14])
        (logprobs * MIX).sum().backward()

    assert actor.packing.longest == math.inf
    torch.testing.assert_close(logprobs, expected, atol=1e-5, rtol=1e-5)
    for ours, theirs in zip(actor.lm.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["gemma2", "gpt_oss"])
def test_eager_attention_still_serves_padded_rows(tiny, architecture):
    actor = Actor(ModelSource(tiny(architecture)))
    actor.packing = replace(actor.packing, longest=0)
    torch.testing.assert_close(actor(BATCH).logprobs, one_by_one(plain_model(tiny(architecture)), 1.0))


def test_a_model_that_drops_its_segments_is_packed_with_a_mask(tiny, monkeypatch):
    forward = LlamaAttention.forward
    monkeypatch.setattr(LlamaAttention, "forward", lambda *args, segments=None, **kwargs: forward(*args, **kwargs))
    actor = Actor(ModelSource(tiny("llama")))

    assert (actor.packing.longest, actor.packing.takes_segments) == (math.inf, False)
    torch.testing.assert_close(actor(BATCH).logprobs, one_by_one(plain_model(tiny("llama")), 1.0))
    with pytest.raises(UsageError, match="cannot be packed without a mask"):
        actor.place(ParallelDims(sequence_size=2))


def test_a_window_that_only_the_models_mask_knows_takes_padded_rows(tmp_path):
    folder = build_model(tmp_path, "phimoe", sliding_window=7)
    actor = Actor(ModelSource(folder))
    with pytest.warns(UsageWarning, match="longer than the attention window of 7"):
        torch.testing.assert_close(actor(BATCH).logprobs, one_by_one(plain_model(folder), 1.0))


@pytest.mark.parametrize("network", [Actor, Critic])
@pytest.mark.parametrize(
    ("dtype", "size", "calls_made"), [("bfloat16", 16, 2), ("float32", 16, 0), ("bfloat16", 12, 0)]
)
def test_flash_attention_is_taken_only_where_it_works_even_by_an_empty_batch(
    tmp_path, network, dtype, size, calls_made
):
    model = network(ModelSource(build_model(tmp_path, "llama", head_dim=size)))
    with flash_on_cpu(dtypes=[torch.bfloat16]) as calls:
        model.place(ParallelDims(dtype=getattr(torch, dtype)))
        calls.clear()
        output = model(Sequences((), (), 3))
        (output.logprobs if network is Actor else output).sum().backward()

    assert len(calls) == calls_made
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("fault", ["no window", "no gradient"])
def test_a_kernel_that_is_wrong_is_found_out(monkeypatch, fault):
    sequences, head = stand_in._sequences, (torch.bfloat16, 64)
    with flash_on_cpu():
        with torch.inference_mode():
            assert flash.flash_obstacle(head, CPU) is None
        if fault == "no window":
            monkeypatch.setattr(stand_in, "_sequences", lambda *arguments: sequences(*arguments[:4], True, {}))
        else:
            monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn_backward", lambda *given: given[1:4])
        assert flash.flash_obstacle(head, CPU) == "it differs from plain attention"


def test_a_device_without_flash_attention_is_named(tiny):
    actor = Actor(ModelSource(tiny("llama")))
    with pytest.warns(UsageWarning, match="Flash attention fails for heads of size 16"):
        assert not actor.packing.with_flash(actor.lm.config, torch.device("meta"), torch.bfloat16).flash_heads


class Memory(TorchDispatchMode):
    """The largest tensor that is made, and the bytes of those that are still alive."""

    def __init__(self):
        super().__init__()
        self.largest, self.storages = 0, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        dense = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and not each.is_sparse]
        for storage in (each.untyped_storage() for each in dense):
            self.largest = max(self.largest, storage.nbytes())
            self.storages[StorageWeakRef(storage)] = storage.nbytes()
        return result

    def alive(self):
        return sum(size for storage, size in self.storages.items() if not storage.expired())


def memory_of(actor, rows):
    """What the forward pass keeps, and the largest tensor of both passes."""
    with Memory() as memory:
        loss = actor(rows).logprobs.sum()
        kept = memory.alive()
        loss.backward()
    return kept, memory.largest


@pytest.mark.filterwarnings("ignore:.*cannot be packed")
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2", "gpt_oss", "lfm2"])
def test_memory_grows_with_a_response_and_not_with_its_square(tiny, architecture):
    actor = Actor(ModelSource(tiny(architecture)))
    short, long = (memory_of(actor, Sequences(((3, 4),) * 2, ((5,) * n, (6,) * 9), n)) for n in (1100, 2200))
    assert long[0] < 2.1 * short[0] and long[1] < 2.2 * short[1]


@pytest.mark.parametrize("takes_flash", [False, True])
def test_a_long_prompt_is_not_kept_for_each_of_its_responses(tiny, takes_flash):
    actor = Actor(ModelSource(tiny("llama")))
    with flash_on_cpu():
        if takes_flash:
            actor.place(ONE_PROCESS)
        few, many = (memory_of(actor, Sequences(((3,) * 1100,) * n, ((5, 6),) * n, 2))[0] for n in (2, 32))
    assert many < 1.2 * few
