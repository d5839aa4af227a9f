"""A lack of memory shrinks the micro-batch and repeats the pass, on all ranks together, with the same gradient."""

import itertools

import pytest
import torch
from lightning.pytorch import Callback

from lit_rlhf import ShardedStrategy, UsageError
from tests.parallel.launch import on_ranks, report
from tests.tiny import Gradients, Run, build_model, variety

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The device ran out")]


class RunsOut(Callback):
    """Once, in the last layer of a network, at the given pass of the given kind."""

    def __init__(self, kind, at=0, ranks=(0,), network="actor"):
        self.kind, self.at, self.ranks, self.network, self.passes = kind, at, ranks, network, itertools.count()

    def on_train_start(self, trainer, module):
        if trainer.global_rank in self.ranks:
            getattr(module, self.network).backbone.layers[-1].mlp.register_forward_hook(self.after_layer)

    def after_layer(self, layer, inputs, output):
        self.reach("forward" if torch.is_grad_enabled() else "evaluation")
        if output.requires_grad:
            output.register_hook(lambda _: self.reach("backward"))

    def on_after_backward(self, trainer, module):
        if trainer.global_rank in self.ranks:
            self.reach("end")

    def reach(self, kind):
        if kind == self.kind and next(self.passes) == self.at:
            raise torch.OutOfMemoryError


class Holds(Callback):
    """A device with room for so many tokens."""

    def __init__(self, tokens):
        self.tokens, self.refusals = tokens, 0

    def on_train_start(self, trainer, module):
        module.actor.backbone.layers[-1].mlp.register_forward_hook(self.check)

    def check(self, layer, inputs, output):
        if torch.is_grad_enabled() and output.shape[1] > self.tokens:
            self.refusals += 1
            raise torch.OutOfMemoryError


def train(folder, policy, mishap=None, model=(), **trainer):
    """The gradients of two iterations, and whether micro-batches or chunks of logits shrank."""
    recorder, data = Gradients(), {"samples_per_prompt": 3, "rewards": [variety]}
    model = {
        "mini_batches": 1,
        "micro_batch_tokens": 30,
        "logit_chunk_tokens": 999,
        "actor_lr": 0,
        "critic_lr": 0,
    } | dict(model)
    run = Run(folder, policy, model, data, filter(None, [recorder, mishap]), enable_checkpointing=False, **trainer)
    given = model["micro_batch_tokens"] * run.module.dims.sequence_size
    return recorder.updates, run.module.runner.budget < given or run.module.actor.chunk_tokens < 999


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("model"), "llama", num_key_value_heads=2)


@pytest.fixture(scope="module")
def expected(tmp_path_factory, policy):
    return train(tmp_path_factory.mktemp("plain"), policy)[0]


@pytest.mark.parametrize("kind", ["evaluation", "forward", "backward", "end"])
def test_in_one_process(tmp_path, policy, expected, kind):
    with pytest.warns(UserWarning, match="ran out of memory, so the pass is repeated.*_tokens is now"):
        gradients, has_shrunk = train(tmp_path, policy, RunsOut(kind, at=1))
    assert has_shrunk
    torch.testing.assert_close(gradients, expected, atol=2e-6, rtol=1e-4)


def test_it_shrinks_until_it_fits_and_stays_so(tmp_path, policy, expected):
    device = Holds(tokens=14)
    gradients, _ = train(tmp_path, policy, device, {"micro_batch_tokens": 999})
    assert 2 <= device.refusals <= 4
    torch.testing.assert_close(gradients, expected, atol=2e-6, rtol=1e-4)


def test_a_sequence_that_fits_in_no_way_is_named(tmp_path, policy):
    device = Holds(tokens=3)
    with pytest.raises(UsageError, match=r"even with one sequence at a time, of up to \d+ tokens") as caught:
        train(tmp_path, policy, device, {"micro_batch_tokens": 8})
    assert isinstance(caught.value, torch.OutOfMemoryError) and device.refusals == 3  # in a pair, and twice alone


CHECKPOINTING = {"gradient_checkpointing": True}
CASES = {
    "evaluation": (RunsOut("evaluation", ranks=[1]), {}, {}),
    "the reference": (RunsOut("evaluation", at=1, network="reference"), {}, {}),
    "forward": (RunsOut("forward", ranks=[1]), {}, {}),
    "backward": (RunsOut("backward", at=1), {}, {}),
    "recomputation": (RunsOut("forward", at=1), CHECKPOINTING, {}),
    "the critic": (RunsOut("backward", ranks=[1], network="critic"), {}, {}),
    "both": (RunsOut("end", ranks=[0, 1]), {}, {}),
    "replicated": (RunsOut("backward", ranks=[1]), {"micro_batch_tokens": 999}, {"shard_size": 1}),
    "replicated, at the end": (RunsOut("end", ranks=[1]), {"micro_batch_tokens": 999}, {"shard_size": 1}),
    "tensor parallel": (RunsOut("forward", ranks=[0, 1]), {}, {"tensor_parallel_size": 2}),
    "sequence parallel": (RunsOut("backward", ranks=[0, 1]), {}, {"sequence_parallel_size": 2}),
}


def on_each_rank(folder, policy):
    results = {
        case: train(folder / case, policy, mishap, model, devices=2, strategy=ShardedStrategy(**layout))
        for case, (mishap, model, layout) in CASES.items()
    }
    report(folder, results)


@pytest.fixture(scope="module")
def two(tmp_path_factory, policy):
    return on_ranks(on_each_rank, tmp_path_factory.mktemp("two_ranks"), policy)


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(two, expected, case):
    for gradients, has_shrunk in (results[case] for results in two):
        assert has_shrunk
        torch.testing.assert_close(gradients, expected, atol=2e-6, rtol=1e-4)
