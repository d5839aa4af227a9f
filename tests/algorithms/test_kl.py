import math

import pytest
import torch

from lit_rlhf import Objective, UsageError
from lit_rlhf.algorithms.kl import ESTIMATORS, KLPenalty, k3, probability_ratio


def expected_gradient(estimator, sampler=(0.5, 0.5)):
    """On the first logit, for policy [0.5, 0.5] and reference [0.9, 0.1], by enumeration."""
    logits = torch.zeros(2, requires_grad=True)
    sampler = torch.tensor(sampler)
    kl = KLPenalty(estimator, "loss")(logits.log_softmax(0), sampler.log(), torch.tensor([0.9, 0.1]).log())
    return float(torch.autograd.grad((sampler * kl).sum(), logits)[0][0])


REVERSE = -math.log(9) / 4


@pytest.mark.parametrize(
    ("estimator", "gradient"), [("k1", 0), ("k2", REVERSE), ("k3+", REVERSE), ("k3_ratio", REVERSE), ("k3", -0.4)]
)
def test_expected_gradient_as_a_loss(estimator, gradient):
    assert expected_gradient(estimator) == pytest.approx(gradient, abs=1e-6)


def test_only_k3_ratio_stays_right_off_policy():
    assert expected_gradient("k3_ratio", sampler=(0.2, 0.8)) == pytest.approx(REVERSE, abs=1e-6)
    assert expected_gradient("k3+", sampler=(0.2, 0.8)) != pytest.approx(REVERSE, abs=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("estimator", [*ESTIMATORS, "k3_ratio"])
def test_a_far_drift_keeps_loss_and_gradient_finite(estimator, dtype):
    logprobs = torch.full((1, 2), -200.0, dtype=dtype, requires_grad=True)
    zeros = torch.zeros_like(logprobs)
    kl = KLPenalty(estimator, "loss")(logprobs, logprobs.detach(), zeros)
    loss = Objective()(logprobs, logprobs.detach(), zeros, torch.tensor([[True, False]]), kl_penalty=kl).value
    loss.backward()

    assert loss.isfinite() and logprobs.grad.isfinite().all()
    assert logprobs.grad[0, 1] == 0


@pytest.mark.parametrize("name", ["k1", "kl"])
def test_k1_as_a_loss_is_refused(name):
    with pytest.raises(UsageError, match="does nothing in the loss"):
        KLPenalty.choose(name, "loss")


@pytest.mark.parametrize("placement", ["reward", "loss", "both"])
def test_defaults_have_no_caveat(placement):
    assert KLPenalty.choose(None, placement).caveat(rescales_advantages=False) is None


@pytest.mark.parametrize(("name", "placement"), [("low_var_kl", "reward"), ("k3", "loss"), ("exact", "reward")])
def test_a_wrong_gradient_has_a_caveat(name, placement):
    caveat = KLPenalty.choose(name, placement).caveat(rescales_advantages=False)
    assert "reverse KL" in caveat and ("kl_in: both" in caveat) == (name == "exact")


@pytest.mark.parametrize(("placement", "charged"), [("reward", (1, 0)), ("loss", (0, 1)), ("both", (1, 1))])
def test_only_a_penalty_in_both_places_minds_rescaled_advantages(placement, charged):
    penalty = KLPenalty.choose(None, placement)
    assert (penalty.in_reward, penalty.in_loss) == charged
    assert ("whiten_advantages" in (penalty.caveat(rescales_advantages=True) or "")) == (placement == "both")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ((None, "los"), "kl_in is 'los'"),
        (("k4", "loss"), "kl_estimator is 'k4'"),
        ((None, "loss", "last"), "kl_anchor is 'last'"),
        ((None, "reward", "previous"), "needs kl_in: loss"),
        (("exact", "loss", "previous"), "other than exact"),
    ],
)
def test_options_that_cannot_work_are_refused(options, cause):
    with pytest.raises(UsageError, match=cause):
        KLPenalty.choose(*options)


def test_the_previous_policy_can_be_the_anchor():
    logprobs = torch.tensor(-1.0, requires_grad=True)
    kl = KLPenalty.choose("k2", "loss", "previous")(logprobs, torch.tensor(-3.0), torch.tensor(-9.0))
    assert (kl, *torch.autograd.grad(kl, logprobs)) == (2, 2)


def test_k3_and_the_ratio_saturate_where_verls_do():
    logprobs = torch.tensor([-2.6, -2.62, 200], requires_grad=True)
    kl, ratio = k3(logprobs, torch.zeros(3)), probability_ratio(logprobs, torch.zeros(3))

    assert kl.tolist() == pytest.approx([math.exp(2.6) - 3.6, 10, 10], rel=1e-5)
    assert torch.autograd.grad(kl.sum(), logprobs)[0].tolist() == pytest.approx([1 - math.exp(2.6), 0, 0], rel=1e-5)
    assert ratio.tolist()[2] == pytest.approx(math.exp(20)) and torch.autograd.grad(ratio[2], logprobs)[0][2] == 0
