import math

import pytest
import torch

from benchmarks.kl_control import TARGET, settling_time
from lit_rlhf.algorithms.kl_control import DampedRule, LeashRule


@pytest.mark.parametrize("factor", [0.01, 100])
def test_a_policy_that_adam_trains_is_brought_to_the_target_and_held_there(factor):
    """A bandit that is paid for one arm of 16. Its KL holds at the target with a coefficient near 0.55."""
    logits, rule, coef, curve = (
        torch.zeros(16, requires_grad=True),
        DampedRule(gain=0.08, damping=2.5),
        0.55 * factor,
        [],
    )
    optimizer, stream = torch.optim.Adam([logits], lr=0.03), torch.Generator().manual_seed(0)
    for _ in range(300):
        arms = torch.multinomial(logits.softmax(0), 512, replacement=True, generator=stream)
        logprobs = logits.log_softmax(0)[arms]
        drift = logprobs.detach() + math.log(16)
        rewards = (arms == 0).float() - coef * drift
        optimizer.zero_grad()
        (-logprobs * (rewards - rewards.mean()) / rewards.std().clamp(min=1e-6)).mean().backward()
        optimizer.step()
        curve.append(float(drift.mean()))
        coef *= rule.factor(curve[-1], TARGET)

    # verl's rule needs 900 iterations for a factor of 100, at a batch of 256.
    assert settling_time(curve) < 140


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("coef", [0.01, 100])
def test_a_kl_that_follows_at_once_does_not_make_it_swing(power, coef):
    rule, curve = DampedRule(gain=0.08, damping=2.5), []
    for _ in range(300):
        curve.append(coef**-power)
        coef *= rule.factor(curve[-1], target=1)
    assert curve[150:] == pytest.approx([1] * 150, rel=0.15)


def test_a_steady_kl_moves_the_coefficient_its_way_and_a_nearing_one_brakes():
    def factors(curve):
        rule = DampedRule(gain=0.08, damping=2.5)
        return [rule.factor(kl, target=0.1) for kl in curve]

    assert factors([0.1] * 3) == [1, 1, 1]
    assert factors([0.11] * 3) == pytest.approx([1.008] * 3, abs=1e-3)
    assert factors([-0.01] * 3) == pytest.approx([math.exp(-0.16)] * 3)
    assert factors([0.05, 0.06, 0.07, 0.08])[-1] > 1


def test_a_jump_in_the_kl_is_answered_at_once_but_by_no_more_than_a_factor_of_e():
    def answers(kl):
        rule = DampedRule(gain=0.08, damping=2.5)
        return [math.log(rule.factor(each, target=1)) for each in (1, kl, kl)][1:]

    # The smoothed error moves by 0.04 and then 0.024; its trend by a fifth of what is new, and counts four times.
    first, second = 0.08 * 0.04 + 2.5 * (0.04 + 4 * 0.008), 0.08 * 0.064 + 2.5 * (0.024 + 4 * 0.0032)
    assert answers(math.exp(0.1)) == pytest.approx([first, second])
    assert (answers(1e9)[0], answers(0)[0]) == pytest.approx((1, -1))


@pytest.mark.parametrize(("last_kick", "undone"), [(-0.15, 0.05), (-9, 0.08), (-0.09, 0), (9, 0)])
def test_kicks_that_undo_each_other_by_over_a_tenth_cost_trust_which_comes_back_slowly(last_kick, undone):
    rule = DampedRule(gain=0.08, damping=5, error=0.0, kick=last_kick, trust=0.5)
    rule.factor(math.exp(0.1), target=1)
    assert (rule.kick, rule.trust) == pytest.approx((0.18, 0.5 * math.exp(0.002 - undone / 2)))


def test_noise_leaves_a_tenth_of_the_damping_and_a_rollback_forgets_all_but_that():
    rule = DampedRule(gain=0.08, damping=2.5)
    for kl in [0, 99] * 20:
        rule.factor(kl, target=1)
    rule.forget()
    assert rule == DampedRule(gain=0.08, damping=2.5, trust=0.1)


def test_a_leash_follows_half_of_a_rise_at_once_and_a_fall_or_a_length_slowly():
    rule, seen = LeashRule(), []
    for drift, length in ((1, 100), (3, 200), (1, 115)):
        rule.take_in(drift, length)
        seen += [rule.drift, rule.length]
    assert seen == pytest.approx([1, 100, 2, 115, 1.85, 115])


def test_a_leash_with_no_drift_to_go_by_is_at_its_slackest():
    assert LeashRule(length=0).weight(allowed=0.5) == pytest.approx(0.36)


def test_the_rules_survive_a_resume():
    damped, leash = DampedRule(1, 2, error=3, trend=4, kick=5, trust=0.6), LeashRule(drift=7, length=8)
    for saved, resumed in ((damped, DampedRule(1, 2)), (leash, LeashRule())):
        resumed.load_state_dict(saved.state_dict())
        assert resumed == saved
