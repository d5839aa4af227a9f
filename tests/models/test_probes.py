"""The checks at the start of a run, against models that are made to trip them."""

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM, LlamaModel

from lit_rlhf import UsageError
from lit_rlhf.host import ModelSource
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.critic import Critic
from lit_rlhf.models.loading import load_model
from lit_rlhf.models.matmul import exact_products
from lit_rlhf.models.packing import agree
from lit_rlhf.models.sizing import PassSizes
from lit_rlhf.parallel.dims import ONE_PROCESS, ParallelDims
from lit_rlhf.rollout import Prompt, Rollout, Sample, Scores
from lit_rlhf.training.runner import Runner
from tests.models.test_actor import BATCH, one_by_one
from tests.tiny import build_model


def change_output(monkeypatch, model_class, name, change):
    forward = model_class.forward

    def changed(self, *args, **kwargs):
        output = forward(self, *args, **kwargs)
        output[name] = change(output[name])
        return output

    monkeypatch.setattr(model_class, "forward", changed)


def in_micro_batches(actor):
    """The log-probs of BATCH, with room for all of it in one pass."""
    samples = [Sample(Prompt("", ids=p), "", r) for p, r in zip(BATCH.prompts, BATCH.responses, strict=True)]
    rollout = Rollout.collate(samples, [[0.0] * len(r) for r in BATCH.responses], [Scores(0)] * 4, 1)
    logprobs, *_ = Runner([actor], ONE_PROCESS, PassSizes(1000, actor.chunk_tokens), torch.Tensor.backward).forward(
        actor, rollout.batch, actor
    )
    return rollout.batch.whole(logprobs)


HEADS = {
    "doubled": lambda logits: logits * 2,
    "clamped beyond what the probe gives": lambda logits: logits.clamp(max=20),
    "a forbidden token": lambda logits: logits.index_fill(-1, torch.tensor([15]), -torch.inf),
}


@pytest.mark.parametrize("head", HEADS)
def test_a_head_that_is_more_than_a_matrix_takes_the_plain_path(tiny, monkeypatch, head):
    change_output(monkeypatch, LlamaForCausalLM, "logits", HEADS[head])
    with pytest.warns(UserWarning, match="output head of its own"):
        actor = Actor(ModelSource(tiny("llama")))
    weight = actor.lm.lm_head.weight
    weight.data *= 20  # as training might

    stats, expected = actor(BATCH, 0.7), one_by_one(actor.lm, 0.7)

    assert actor.packing.takes_padding
    torch.testing.assert_close(stats.logprobs, expected, atol=1e-4, rtol=1e-5)
    ours, theirs = (torch.autograd.grad(each.sum(), weight, retain_graph=True) for each in (stats.logprobs, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert torch.autograd.grad(stats.entropy.sum(), weight)[0].isfinite().all()


@pytest.mark.parametrize("by_backend", [False, True])
def test_probes_run_without_tf32_and_leave_it_on(tiny, monkeypatch, by_backend):
    matmul, seen = torch.backends.cuda.matmul, set()
    change_output(
        monkeypatch, LlamaModel, "last_hidden_state", lambda states: seen.add(matmul.fp32_precision) or states
    )
    with exact_products():  # it undoes what the test sets
        if by_backend:
            matmul.fp32_precision = "tf32"
        else:
            torch.set_float32_matmul_precision("high")
        Actor(ModelSource(tiny("llama")))

        assert (seen, matmul.fp32_precision) == ({"ieee"}, "tf32")
        assert by_backend or torch.get_float32_matmul_precision() == "high"


@pytest.mark.parametrize(("is_sharded", "device"), [(False, "meta"), (True, "cpu")])
def test_a_model_goes_to_its_device_for_the_probes_unless_it_may_not_fit(tiny, is_sharded, device):
    dims = ParallelDims(torch.device("meta"), is_sharded=is_sharded)
    assert load_model(AutoModelForCausalLM, ModelSource(tiny("llama")), dims).device.type == device


def test_nothing_agrees_with_infinity():
    assert not agree(torch.zeros(2), torch.tensor([0, -torch.inf]))


@pytest.mark.parametrize("network", [Actor, Critic])
def test_a_model_that_looks_ahead_is_refused(tiny, monkeypatch, network):
    change_output(monkeypatch, LlamaModel, "last_hidden_state", lambda states: states + states.mean(1, keepdim=True))
    with pytest.raises(UsageError, match="llama model looks ahead"):
        network(ModelSource(tiny("llama")))


@pytest.mark.filterwarnings("ignore:.*output head of its own")
@pytest.mark.parametrize("output", [(LlamaModel, "last_hidden_state"), (LlamaForCausalLM, "logits")])
def test_a_model_that_other_rows_disturb_gets_a_pass_for_each_sequence(tiny, monkeypatch, output):
    change_output(monkeypatch, *output, lambda rows: rows * len(rows))
    with pytest.warns(UserWarning, match="a slower pass for each sequence"):
        actor = Actor(ModelSource(tiny("llama")))

    torch.testing.assert_close(in_micro_batches(actor), one_by_one(actor.lm, 1.0))


def test_a_leak_that_no_config_shows_is_found_on_trial(tiny, monkeypatch):
    change_output(monkeypatch, LlamaModel, "last_hidden_state", lambda states: states.cumsum(1))
    with pytest.warns(UserWarning, match="a packed row changes its output"):
        actor = Actor(ModelSource(tiny("llama")))

    torch.testing.assert_close(actor(BATCH).logprobs, one_by_one(actor.lm, 1.0))


def test_a_convolution_that_starts_at_zero_is_not_packed(tiny, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny("lfm2"))
    model.model.layers[0].conv.out_proj.weight.data.zero_()
    model.save_pretrained(tmp_path)

    with pytest.warns(UserWarning, match="it has conv layers"):
        assert Actor(ModelSource(str(tmp_path))).packing.longest == 0


def test_under_long_rope_a_long_sequence_leaves_the_short_ones_alone(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 8.0}
    actor = Actor(ModelSource(build_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=9)))
    expected = one_by_one(actor.lm, 1.0)

    torch.testing.assert_close(in_micro_batches(actor), expected)
    assert (actor(BATCH).logprobs - expected).abs().max() > 1e-2  # in one pass, it does not
