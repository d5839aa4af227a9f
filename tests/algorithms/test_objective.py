import math

import pytest
import torch

from lit_rlhf import Objective, UsageError
from lit_rlhf.algorithms.losses import Clip, value_loss
from lit_rlhf.algorithms.masked import AGGREGATIONS


def test_the_mean_is_over_tokens_however_they_are_split():
    objective, zeros = Objective(), torch.zeros(2, 3)
    mask = torch.tensor([[True, False, False], [True, True, True]])
    advantages = -torch.tensor([[4.0, 9, 9], [0, 0, 0]])
    share = objective.share(mask)

    parts = [objective(zeros[i], zeros[i], advantages[i], mask[i], share=share[i]) for i in ([0], [1])]
    assert sum(part.value for part in parts) == 1.0


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_an_empty_mask_gives_zero_whatever_the_padding_holds(aggregation):
    logprobs = torch.full((2, 3), -torch.inf, requires_grad=True)
    loss = Objective(aggregation=aggregation)(logprobs, logprobs.detach(), logprobs.detach(), torch.zeros(2, 3))
    loss.value.backward()

    assert loss.value == 0
    assert logprobs.grad.eq(0).all()


def test_a_term_joins_the_loss_and_the_metrics():
    objective, entropy = Objective(), torch.tensor([1.0, 3.0], requires_grad=True)
    objective.add_term("entropy", lambda tokens: -0.1 * tokens.entropy)
    objective.add_term("off", lambda tokens: None)

    loss = objective(torch.zeros(2), torch.zeros(2), torch.ones(2), entropy=entropy)
    loss.value.backward()

    expected = {"pg_loss": -1, "entropy_loss": -0.2, "clip_fraction": 0}
    assert {name: float(value) for name, value in loss.metrics.items()} == pytest.approx(expected)
    assert entropy.grad.tolist() == pytest.approx([-0.05, -0.05])


def test_the_clip_fraction_counts_tokens_that_lost_their_gradient():
    logprobs = torch.tensor([0.5, 0.5, -0.5, -0.5], requires_grad=True)
    loss = Objective(aggregation="seq-mean-token-sum")(logprobs, torch.zeros(4), torch.tensor([1.0, -1, 1, -1]))
    loss.value.backward()

    assert loss.metrics["clip_fraction"] == 0.5
    assert logprobs.grad.eq(0).tolist() == [True, False, False, True]


def test_a_users_loss_that_averages_is_refused():
    objective = Objective(lambda tokens, clip: tokens.logprobs.mean())
    with pytest.raises(UsageError, match="one loss for each token"):
        objective(torch.zeros(2), torch.zeros(2), torch.ones(2))


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_a_lone_token_has_all_the_weight(aggregation):
    assert Objective(aggregation=aggregation).share(torch.tensor([[False], [True]])).of_loss.tolist() == [[0], [1]]


def test_padding_reaches_no_term_and_no_metric_holds_the_graph():
    objective, seen = Objective(), []
    objective.add_term("log", lambda tokens: seen.append(tokens.entropy.tolist()) or tokens.entropy.log())
    entropy, zeros = torch.tensor([math.e, math.nan], requires_grad=True), torch.zeros(2)

    loss = objective(zeros, zeros, zeros, torch.tensor([1, 0]), entropy=entropy, kl_penalty=torch.tensor([2, math.nan]))
    loss.value.backward()

    assert seen[0][1] == [0] and loss.value.item() == pytest.approx(3)
    assert entropy.grad.tolist() == pytest.approx([1 / math.e, 0])
    assert not any(metric.requires_grad for metric in loss.metrics.values())


def test_cispo_clips_the_weight_and_keeps_the_gradient():
    objective = Objective("cispo")
    objective.clip = Clip(0.5, 4.0, dual=3.0)
    logprobs = torch.tensor([9.0, 9.0, 2.0, 0.1, 4.0]).log().requires_grad_()

    loss = objective(logprobs, torch.zeros(5), torch.tensor([0.5, -1, -1, 1, 0]))
    loss.value.backward()

    assert (5 * logprobs.grad).tolist() == pytest.approx([-2.5, 3, 2, -0.5, 0])
    assert loss.metrics["clip_fraction"] == pytest.approx(3 / 5)


def test_gspo_stays_finite_on_an_empty_row_and_after_a_leap():
    logprobs, mask = torch.zeros(2, 1, requires_grad=True), torch.tensor([[True], [False]])
    loss = Objective("gspo")(logprobs, torch.full((2, 1), -200.0), -torch.ones(2, 1), mask)
    loss.value.backward()

    assert loss.value.item() == pytest.approx(math.exp(10)) and logprobs.grad.eq(0).all()
    assert loss.metrics["clip_fraction"] == 0


def test_the_value_clip_holds_only_what_has_moved_far_towards_its_target():
    values = torch.tensor([[0.5, 0.125, -0.5, -0.75, 0.5]], requires_grad=True)
    share = Objective().share(torch.tensor([[True] * 4 + [False]]))

    loss = value_loss(values, torch.zeros(1, 5), torch.ones(1, 5), 0.25, share)
    loss.value.backward()

    assert (4 * values.grad).tolist() == [[0, -0.875, -1.5, -1.75, 0]]
    assert loss.metrics["clip_fraction"] == 1 / 4 and not loss.metrics["loss"].requires_grad


def test_it_starts_with_ppos_clip_and_can_be_halted():
    objective = Objective()
    assert objective.clip == Clip() == Clip(0.2, 0.2, None) and not objective.halted
    objective.halt()
    assert objective.halted
    objective.resume()
    assert not objective.halted


@pytest.mark.parametrize("option", [{"clip_low": 1.1}, {"clip_high": -0.1}, {"aggregation": "mean"}], ids=str)
def test_a_bad_option_is_named(option):
    with pytest.raises(UsageError, match=min(option)):
        Objective(**option)


def test_an_aggregation_that_is_set_later_is_checked_too():
    objective = Objective()
    objective.aggregation = "mean"
    with pytest.raises(UsageError, match="loss_aggregation is 'mean'"):
        objective.share(torch.ones(1, 1, dtype=torch.bool))
