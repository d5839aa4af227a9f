"""What sets SAPO, DPPO, GMPO, OPO, GDPO and DAPO apart. test_reference_values.py has their values."""

import math
from dataclasses import replace

import pytest
import torch

from lit_rlhf import Objective, RLHFModule, UsageError
from lit_rlhf.rewards import FunctionReward, OverlongPenalty
from lit_rlhf.rollout import Prompt, Rollout, Sample, Scores
from tests.tiny import Gradients, share_of_a, variety


def slopes(objective, before, after, advantage):
    """By each log-prob, of a response whose tokens had these probabilities."""
    old, now = (torch.tensor([each], dtype=torch.float64).log() for each in (before, after))
    loss = objective(now.requires_grad_(), old, torch.full_like(old, advantage)).value
    return (-torch.autograd.grad(loss, now)[0][0] * len(before)).tolist()


@pytest.mark.parametrize("loss", ["sapo", "dppo_tv", "dppo_kl", "gmpo"])
@pytest.mark.parametrize("advantage", [2, -2])
def test_before_the_policy_moves_each_loss_has_the_policy_gradient(loss, advantage):
    assert slopes(Objective(loss), [0.1, 1], [0.1, 1], advantage) == pytest.approx([advantage] * 2)


@pytest.mark.parametrize(("loss", "delta"), [("dppo_tv", 0.15), ("dppo_kl", 0.05)])
def test_dppo_lets_a_rare_token_rise_and_holds_a_likely_one(loss, delta):
    objective = Objective(loss, delta, delta)
    assert slopes(objective, [0.001, 0.8, 0.9], [0.01, 0.96, 0.6], 1) == pytest.approx([10, 0, 2 / 3])
    assert slopes(objective, [0.01, 0.8, 0.9], [0.001, 0.96, 0.6], -1) == pytest.approx([-0.1, -1.2, 0])
    objective.clip = replace(objective.clip, dual=3)
    assert slopes(objective, [0.001], [0.01], 1) == pytest.approx([3])


def test_sapo_fades_by_the_tau_of_the_advantages_sign():
    objective = Objective("sapo", sapo_taus=(1, 4))
    for advantage, tau in ((1, 1), (-1, 4)):
        assert slopes(objective, [0.1], [0.2], advantage) == pytest.approx([advantage * 2 / math.cosh(tau / 2) ** 2])


def test_under_gmpo_an_outlier_counts_only_up_to_the_clip():
    assert slopes(Objective("gmpo", 0.4, 0.4), [1e-6, 0.5], [0.9, 0.5], 1) == pytest.approx([0, math.exp(0.2)])


def test_under_gmpo_each_token_keeps_its_own_importance_weight():
    logprobs, weighted = torch.full((1, 3), -1.0, requires_grad=True), torch.tensor([[0.0, 0.5, 2.0]])
    Objective("gmpo")(logprobs, logprobs.detach(), weighted).value.backward()
    torch.testing.assert_close(logprobs.grad, -weighted / 3)


def estimate(module, scores, lengths, values=None, **fields):
    samples = [Sample(Prompt("p"), "r", (1,) * length) for length in lengths]
    rollout = Rollout.collate(samples, [[0.0] * length for length in lengths], scores, len(scores), **fields)
    return module.estimate_advantages(rollout, values, None)


def test_opos_baseline_weighs_scores_by_length_and_leaves_out_a_missing_one():
    found = estimate(RLHFModule("any", "opo"), [Scores(1), Scores(0), Scores(math.nan)], [3, 1, 2])
    assert found.advantages.tolist() == [0.25, 0.25, 0.25, -0.75, 0, 0]


def test_the_critics_lambda_changes_its_targets_alone():
    def with_lambdas(**options):
        module = RLHFModule("any", lam=0.5, whiten_advantages=False, **options)
        found = estimate(module, [Scores(1)], [3], torch.zeros(3))
        return found.advantages.tolist(), found.returns.tolist()

    assert with_lambdas() == ([0.25, 0.5, 1], [0.25, 0.5, 1])
    assert with_lambdas(critic_lam=1) == ([0.25, 0.5, 1], [1, 1, 1])


def test_under_gdpo_a_reward_that_abstains_neither_helps_nor_harms():
    scores = [Scores(1, {"a": 0, "b": b}) for b in (5, math.nan, 7)]
    module = RLHFModule("any", "gdpo", whiten_advantages=False)
    found = estimate(module, scores, [1] * 3, part_weights={"a": 1, "b": 2})
    assert found.advantages.tolist() == pytest.approx([-(2**0.5), 0, 2**0.5], abs=1e-5)


def both(response):
    return {"score": 0, "a": share_of_a(response), "variety": 100 * variety(response)}


def test_gdpo_is_blind_to_a_rewards_scale_and_follows_its_weight(fit):
    def gradient(rewards, **model):
        seen, model = Gradients(), {"algorithm": "gdpo"} | model
        fit(model=model, data={"rewards": rewards}, callbacks=[seen], max_steps=1, enable_checkpointing=False)
        return torch.cat([grad.flatten() for grad in seen.updates[0].values()])

    halved = gradient([share_of_a, FunctionReward(variety, weight=0.5)])
    by_keys = gradient([both], gdpo_weights={"both_a": 1, "both_variety": 0.5})
    torch.testing.assert_close(by_keys, halved, atol=1e-4, rtol=1e-3)
    assert (gradient([share_of_a, variety]) - halved).norm() > 0.05 * halved.norm()
    with pytest.raises(UsageError, match="Did you mean 'both_variety'"):
        gradient([both], gdpo_weights={"variety": 1})


def test_gdpo_loses_no_kl_penalty():
    assert RLHFModule("any", "rloo", advantage="gdpo").penalty.in_loss
    with pytest.raises(UsageError, match="Set kl_in: loss"):
        RLHFModule("any", "gdpo", kl_in="reward")


def says_a_to_long_prompts(prompt, response):
    return float("a" in response.split() or len(prompt.split()) < 3)


@pytest.mark.filterwarnings("ignore:An iteration had too few")
def test_dapo_is_one_word_for_its_four_parts(fit):
    data, seen = {"rewards": [says_a_to_long_prompts], "max_new_tokens": 10}, Gradients()
    run = fit(model={"algorithm": "dapo"}, data=data, callbacks=[seen], max_steps=1)
    (rollout,), clip = seen.rollouts, run.module.objective.clip

    assert (clip.low, clip.high, run.module.objective.aggregation) == (0.2, 0.28, "token-mean")
    assert len(rollout.rounds) > 1 and not any(rollout.flat_groups(rollout.parts["says_a_to_long_prompts"]))
    penalties = [{9: -0.25, 10: -0.5}.get(length, 0) for length in rollout.batch.lengths]
    assert min(penalties) == -0.5 and (rollout.scores - rollout.task_scores).tolist() == penalties


def test_the_datas_own_options_override_dapos(fit):
    data = {"rewards": [variety, OverlongPenalty(6, 3, weight=0)], "resample_flat_groups": 0}
    run = fit(model={"algorithm": "dapo"}, data=data, max_steps=1)
    assert run.column("sampling/rounds") == [] and run.column("reward/score") == run.column("reward/variety")
