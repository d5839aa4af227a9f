"""Top-k and top-p from the engine to the gradient."""

import math

import pytest
import torch
from lightning.pytorch import Callback
from transformers import AutoModelForCausalLM

from lit_rlhf.truncation import NO_TOKEN, TopKTopP, list_kept
from tests.tiny import Gradients, variety

REINFORCE = {"algorithm": "dr_grpo", "use_reference": False, "max_grad_norm": None, "micro_batch_tokens": 20}


@pytest.mark.parametrize(
    ("truncation", "vocabulary", "width"),
    [
        (TopKTopP(), 16, 0),
        (TopKTopP(0.9), 16, 16),
        (TopKTopP(0.9), 150_000, 20),
        (TopKTopP(0.9, 5), 150_000, 5),
        (TopKTopP(top_k=20), 150_000, 20),
        (TopKTopP(top_k=50), 150_000, 0),
    ],
    ids=str,
)
def test_a_list_is_bounded_whatever_the_vocabulary(truncation, vocabulary, width):
    assert truncation.list_width(vocabulary) == width


def test_a_set_that_does_not_fit_stays_unlisted():
    listed = list_kept(torch.tensor([[7, 3]] * 3), torch.tensor([[1, 0], [0.6, 0.4], [0.6, 0.3]]))
    assert listed.tolist() == [[7, NO_TOKEN], [7, 3], [NO_TOKEN] * 2]


class Widened(Callback):
    """Puts token 0 into each set, so that the sampler's differs from any that the trainer would find."""

    def on_train_batch_start(self, trainer, module, rollout, batch_idx):
        self.rollout = rollout
        rollout.batch.kept[:, -1] = 0


@pytest.mark.filterwarnings("error::lit_rlhf.errors.UsageWarning")
@pytest.mark.parametrize("epochs", [1, 2])
def test_the_gradient_is_that_of_a_log_softmax_over_the_samplers_set(fit, tiny, epochs):
    seen, widened = Gradients(), Widened()
    model = REINFORCE | {"update_epochs": epochs, "max_engine_kl": 9, "importance_cap": None}
    run = fit(model=model, data={"top_p": 0.5, "rewards": [variety]}, callbacks=[seen, widened], max_steps=1)

    rollout, plain = widened.rollout, AutoModelForCausalLM.from_pretrained(tiny()).eval()
    for parameter in plain.parameters():
        parameter.data *= 1.2  # as `Gradients` does
    advantages = run.module.estimate_advantages(rollout, None, None).advantages
    responses = [(list(sample.prompt.ids), list(sample.response_ids)) for sample in rollout.samples]
    logits = torch.cat([plain(torch.tensor([p + r])).logits[0, len(p) - 1 : -1] for p, r in responses])
    inside = (rollout.batch.kept[:, :, None] == torch.arange(logits.shape[1])).any(1)
    logprobs = logits.masked_fill(~inside, -math.inf).log_softmax(-1).gather(-1, rollout.batch.ids[:, None])[:, 0]
    (-(advantages * logprobs).sum() / (len(rollout) * 6)).backward()

    found = torch.cat([grad.flatten() for grad in seen.updates[0].values()])
    assert found.norm() > 0.01
    torch.testing.assert_close(found, torch.cat([p.grad.flatten() for p in plain.parameters()]), atol=1e-5, rtol=1e-3)


async def two_turns(episode):
    await episode.generate(max_new_tokens=2)
    episode.add([5, 6])
    await episode.generate(max_new_tokens=2)


@pytest.mark.parametrize("keeps", [True, False])
def test_the_sets_stay_in_line_with_the_tokens_of_an_episode(fit, keeps):
    class Look(Callback):
        def on_train_batch_start(self, trainer, module, rollout, batch_idx):
            batches.append(rollout.batch)

    batches, data = [], {"top_k": 3, "rollout_function": two_turns, "keep_sampling_mask": keeps}
    run = fit(model=REINFORCE, data=data, callbacks=[Look()], max_steps=1)

    (batch,) = batches
    assert run.column("kl/engine")[0] < 1e-8 and (batch.kept is not None) == keeps
    if keeps:
        assert (batch.kept == batch.ids[:, None]).any(-1).all()
        assert torch.equal((batch.kept != NO_TOKEN).sum(-1), torch.where(batch.loss_mask, 3, 1))
