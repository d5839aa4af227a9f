import math
from dataclasses import replace

import pytest
import torch

from lit_rlhf.algorithms.kl import KLPenalty
from lit_rlhf.models.head import TokenStats
from lit_rlhf.rollout import Prompt, Rollout, Sample, Scores
from lit_rlhf.training.experience import Experience
from lit_rlhf.training.metrics import Means, penalty_metrics, penalty_share, policy_metrics, rollout_metrics
from tests.training.test_batching import rollout_of

SCORES, WRITTEN = torch.tensor([-2.0, math.nan]), torch.tensor([True, True, True, False])


def by_token(first, second, unscored):
    """For a scored response of two tokens, and an unscored one of one and a tool's, which must not count."""
    return torch.tensor([first, second, unscored, 99.0])


def experience_of(**changes):
    old = TokenStats(by_token(-1, -3, -3), by_token(1, 2, 6), by_token(0, 0, 0), by_token(0, -1, 0))
    mask = torch.tensor([True, True, False, False])
    return replace(Experience(mask, by_token(1, -3, 0), by_token(-1, -2, -4)).with_old_policy(old), **changes)


def test_rollout_metrics():
    metrics = rollout_metrics(rollout_of([(1, 2, 3), (1, 2), (4,), (2, 3)], 2, [1, 1, 0, 2]))

    assert metrics["response/distinct_2"] == 2 / 4
    assert (metrics["reward/score"], metrics["reward/flat_groups"], metrics["response/length"]) == (1, 0.5, 2)
    assert metrics["reward/std"] == pytest.approx((2 / 3) ** 0.5)
    assert (metrics["reward/score_stderr"], metrics["reward/ground_truths"]) == (0, 0)  # both prompts have a mean of 1
    assert rollout_metrics(rollout_of([(1,)] * 4, 2, [0, 0, 1, 3]))["reward/score_stderr"] == pytest.approx(1)
    assert "response/turns" not in metrics


def test_a_missing_score_is_counted_and_left_out():
    rollout = rollout_of([(1,)] * 3, 3, [1, math.nan, 0])
    metrics = rollout_metrics(replace(rollout, parts={"part": rollout.scores}))

    assert (metrics["reward/unscored"], metrics["reward/score"], metrics["reward/part"]) == (1, 0.5, 0.5)
    assert metrics["reward/std"] == pytest.approx(0.5**0.5)


def test_a_lone_response_with_a_tools_tokens():
    sample = Sample(Prompt(""), "", (1, 2, 3), from_policy=(True, True, False), turns=2)
    metrics = rollout_metrics(Rollout.collate([sample], [[0.0] * 3], [Scores(1)], 1))

    assert (metrics["reward/std"], metrics["reward/flat_groups"], metrics["response/distinct_2"]) == (0, 0, 1)
    assert (metrics["response/length"], metrics["response/tool_tokens"], metrics["response/turns"]) == (2, 1, 2)


def test_where_groups_were_replaced_the_first_round_is_logged():
    first, second = (rollout_of([(1,)] * 2, 2, scores) for scores in ([0, 0], [1, 2]))
    metrics = rollout_metrics(replace(second, rounds=(first, second)))

    assert (metrics["reward/score"], metrics["reward/flat_groups"]) == (0, 1)
    assert (metrics["sampling/rounds"], metrics["sampling/flat_groups_left"]) == (2, 0)


def test_entropy_and_kls_cover_all_that_the_policy_wrote():
    expected = {"actor/entropy": 3, "kl/engine": (math.e - 2) / 3}
    assert policy_metrics(experience_of(), WRITTEN) == pytest.approx(expected)
    assert policy_metrics(experience_of(ref_logprobs=by_token(-2, -3, -8)), WRITTEN) == pytest.approx(
        expected | {"kl/ref": 2}
    )


@pytest.mark.parametrize(
    ("values", "returns", "explained"), [((1, 5), (0, 4), 1), ((1, 3), (0, 4), 0.75), ((1, 3), (2, 2), 0)]
)
def test_explained_variance(values, returns, explained):
    experience = experience_of(values=by_token(*values, 7), returns=by_token(*returns, 0))
    assert policy_metrics(experience, WRITTEN)["critic/explained_variance"] == explained


def test_one_token_explains_no_variance():
    mask = torch.tensor([True, False, False, False])
    experience = experience_of(mask=mask, values=by_token(1, 0, 0), returns=by_token(2, 0, 0))
    assert policy_metrics(experience, WRITTEN)["critic/explained_variance"] == 0


def test_the_penalty_is_set_against_the_scores_or_else_the_advantages():
    charge = by_token(0.25, -0.75, 5)
    assert penalty_share(experience_of(reward_kl_penalty=charge), SCORES, {}) == 0.5 / 2
    assert math.isfinite(penalty_share(experience_of(reward_kl_penalty=charge), 0 * SCORES, {}))

    assert penalty_share(experience_of(), SCORES, {"actor/kl_loss": -0.5}) == 0.5 / 2
    assert penalty_share(experience_of(), SCORES, {}) == 0
    assert penalty_share(experience_of(advantages=by_token(0, 0, 0)), SCORES, {"actor/kl_loss": 1}) == 0


def test_the_penaltys_weight_is_its_coefficient_over_the_deviation_that_it_pulls_against():
    def weight(place, anchor="reference", **changes):
        penalty = KLPenalty.choose(None, place, anchor)
        return penalty_metrics(experience_of(**changes), SCORES, {}, penalty, 0.5)["kl/weight"]

    assert weight("loss") == pytest.approx(0.5 / 8**0.5)
    assert weight("reward", values=by_token(1, 1, 0), returns=by_token(1, 3, 9)) == pytest.approx(0.5 / 2**0.5)
    assert weight("reward") == weight("loss", "previous") == 0


def test_means_keep_a_nan_in_sight():
    means = Means()
    means.add({"loss": 1.0, "norm": math.nan})
    means.add({"loss": 4.0, "norm": 1.0})

    assert "loss" in means and "other" not in means
    assert means.compute() == pytest.approx({"loss": 2.5, "norm": math.nan}, nan_ok=True)
