import math
from dataclasses import replace

import pytest
import torch

from lit_rlhf import UsageError
from lit_rlhf.algorithms.advantages import ADVANTAGES, Episodes, critic_targets, score_on_last_token
from lit_rlhf.algorithms.masked import masked_mean, whiten
from lit_rlhf.rollout import Prompt, Rollout, Sample, Scores
from lit_rlhf.training.advantages import AdvantageEstimation

GROUP_ESTIMATORS = ["grpo", "dr_grpo", "rloo", "reinforce_pp_baseline"]


def rollout_of(scores, lengths=None):
    samples = [Sample(Prompt("p"), "r", (1,) * length) for length in lengths or [1] * len(scores)]
    logprobs = [[0.0] * len(sample.response_ids) for sample in samples]
    return Rollout.collate(samples, logprobs, [Scores(score) for score in scores], len(scores))


def estimation(estimator, whiten=False):
    return AdvantageEstimation(ADVANTAGES.get(estimator, estimator), 1.0, 1.0, whiten)


def advantages_of(scores, estimator):
    _, advantages, _ = estimation(estimator, whiten=True)(rollout_of(scores), None, None)
    return advantages.tolist()


def test_the_score_lands_on_the_stop_token():
    mask = torch.tensor([[True, True, True, False, False]])
    rewards = score_on_last_token(torch.ones(1), mask)

    assert rewards.tolist() == [[0, 0, 1, 0, 0]]
    assert critic_targets(Episodes(rewards, mask, torch.zeros(1), torch.zeros(1, 5))).tolist() == [[1, 1, 1, 0, 0]]


def test_a_missing_score_stays_out_of_the_baseline():
    assert advantages_of([1, math.nan, 0], "dr_grpo") == [0.5, 0, -0.5]
    assert advantages_of([math.nan, math.nan, 1], "grpo") == [0, 0, 0]


@pytest.mark.parametrize("estimator", [*GROUP_ESTIMATORS, "reinforce_pp"])
@pytest.mark.parametrize("scores", [[0.35] * 8, [0.1] * 7, [0.35], [math.nan] * 2])
def test_equal_scores_give_exact_zeros(estimator, scores):
    assert advantages_of(scores, estimator) == [0] * len(scores)


@pytest.mark.parametrize("estimator", GROUP_ESTIMATORS)
def test_one_odd_score_gives_no_huge_advantage(estimator):
    assert 0.3 < max(map(abs, advantages_of([0.35] * 7 + [0], estimator))) < 3


@pytest.mark.parametrize(("estimator", "size"), [("grpo", 0.5**0.5), ("rloo", 1), ("reinforce_pp", 0.5**0.5)])
def test_two_responses_are_enough(estimator, size):
    assert advantages_of([1, 0], estimator) == pytest.approx([size, -size], abs=1e-5)


def test_a_difference_far_below_any_rewards_is_not_blown_up():
    assert advantages_of([1e-12, 0], "grpo")[0] == pytest.approx(0.5e-12 / 1e-6, rel=1e-3)
    whitened = whiten(torch.tensor([[1e-12, 0]]), torch.ones(1, 2, dtype=torch.bool))
    assert float(whitened[0, 0]) == pytest.approx(0.5e-12 / 1e-4, rel=1e-3)


def test_a_mean_over_one_token_is_that_token_and_over_none_is_zero():
    values = torch.tensor([3.0, math.nan])
    assert [masked_mean(values, torch.tensor([first, False])) for first in (True, False)] == [3, 0]


@pytest.mark.parametrize("estimator", ADVANTAGES)
def test_what_lies_outside_the_mask_does_not_count(estimator):
    mask = torch.tensor([[True, False, True], [True, False, False], [False] * 3])
    rewards, values = torch.tensor([[0.1, 0, 1], [0.3, 0, 0], [0, 0, 0]]), 0.2 * mask
    clean = Episodes(rewards, mask, torch.zeros(3).long(), values, torch.ones(3), lam=0.9, whiten=False)
    dirty = replace(clean, token_rewards=rewards + 9 * ~mask, values=values + 9 * ~mask)

    torch.testing.assert_close(ADVANTAGES[estimator](dirty), ADVANTAGES[estimator](clean))
    assert ADVANTAGES[estimator](dirty)[~mask].eq(0).all()


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("name", ADVANTAGES)
def test_on_the_flat_batch_each_gives_what_it_does_on_the_whole_padded_one(name, whiten):
    stream, lengths = torch.Generator().manual_seed(0), [1, 70, 3, 4, 9, 33, 2, 5]
    own = [tuple((torch.rand(length, generator=stream) < 0.7).tolist()) for length in lengths]
    samples = [Sample(Prompt("p"), "r", (1,) * len(marks), from_policy=marks) for marks in own]
    scores, greedy = map(Scores, [0.3, 1, math.nan, 0, 2, -1, 0.5, 0.5]), torch.rand(8, generator=stream).double()
    rollout = Rollout.collate(samples, [[0.0] * n for n in lengths], list(scores), 4, greedy_scores=greedy)
    values, penalty = torch.randn(2, sum(lengths), generator=stream)

    flat, padded = (
        AdvantageEstimation(estimator, 0.99, 0.9, whiten)(rollout, values, penalty)
        for estimator in (ADVANTAGES[name], lambda episodes: ADVANTAGES[name](episodes))
    )
    assert flat.advantages.abs().max() > 0.1
    torch.testing.assert_close(flat, padded)


def test_the_kl_is_taken_off_the_reward_of_each_real_token():
    seen, penalty = [], torch.tensor([0.25, 0.5, 0.125])
    spy = estimation(lambda episodes: seen.append(episodes.token_rewards.tolist()) or episodes.scores)

    _, advantages, returns = spy(rollout_of([1, 2], [2, 1]), torch.zeros(3), penalty)

    assert seen == [[[-0.25, 0.5], [1.875, 0]]]
    assert advantages.tolist() == [0.25, 0.25, 1.875] and returns.tolist() == [0.25, 0.5, 1.875]


@pytest.mark.filterwarnings("error::lit_rlhf.errors.UsageWarning")
def test_remax_needs_both_scores():
    rollout = replace(rollout_of([1, 1, math.nan]), greedy_scores=torch.tensor([0.25, math.nan, 0]))
    mask, advantages, _ = estimation("remax")(rollout, None, None)
    assert (mask.tolist(), advantages.tolist()) == ([True, False, False], [0.75, 0, 0])


@pytest.mark.parametrize(("score", "cause"), [(math.nan, "got a score, so"), (1, "that mask_truncated left in")])
def test_an_iteration_with_nothing_to_learn_from_says_why(score, cause):
    rollout = replace(rollout_of([score, math.nan]), shaped_scores=torch.full((2,), math.nan))
    with pytest.warns(UserWarning, match=cause):
        estimation("grpo")(rollout, None, None)


def test_a_users_advantage_is_masked_and_its_shape_checked():
    rollout = rollout_of([1, 2, math.nan], [3, 1, 1])
    assert estimation(lambda _: torch.ones(3, 3))(rollout, None, None)[1].tolist() == [1, 1, 1, 1, 0]
    for wrong in (lambda _: [1.0, 2.0, 3.0], lambda _: torch.ones(3, 1)):
        with pytest.raises(UsageError, match="one value for each token or each response"):
            estimation(wrong)(rollout, None, None)
