import math
from statistics import fmean

import pytest
import torch

from benchmarks.kl_control import TARGET
from lit_rlhf.algorithms.kl_control import DampedRule, LeashRule

RIGHT_COEFS = {0.05: 0.95, TARGET: 0.6, 0.8: 0.35}  # at which the bandit's KL holds at each target


def bandit(target, coef, steps, lr=0.03, noise=0.0, floor=1e-4, rollback_at=None):
    """Adam trains a bandit that is paid for one arm of 16. Gives its true KL, in targets, and the coefficients."""
    logits, rule, kls, coefs = torch.zeros(16, requires_grad=True), DampedRule(gain=0.08, damping=2.5), [], []
    optimizer, stream = torch.optim.Adam([logits], lr=lr), torch.Generator().manual_seed(0)
    for step in range(steps):
        if step == rollback_at:
            logits.detach().zero_()
            optimizer.state.clear()
            rule.forget()
        every = logits.log_softmax(0)
        arms = torch.multinomial(every.exp(), 512, replacement=True, generator=stream)
        drift = every.detach() + math.log(16)
        kls.append(float(every.detach().exp() @ drift) / target)
        coefs.append(coef)
        rewards = (arms == 0).float() - coef * drift[arms]
        optimizer.zero_grad()
        (-every[arms] * (rewards - rewards.mean()) / rewards.std().clamp(min=1e-6)).mean().backward()
        optimizer.step()
        measured = float(drift[arms].mean()) * (1 + noise * float(torch.randn((), generator=stream)))
        coef = max(coef * rule.factor(measured, target), floor)
    return kls, coefs


def arrival(kls, share=0.8):
    return next(step for step, kl in enumerate(kls) if kl > share)


@pytest.mark.parametrize("target", RIGHT_COEFS)
def test_from_a_cold_start_the_kl_arrives_nearly_as_soon_as_with_no_penalty(target):
    start = RIGHT_COEFS[target] / 2
    kls, coefs = bandit(target, start, 120)
    unpenalised, _ = bandit(target, 0.0, 60, floor=0.0)

    assert arrival(kls) <= 1.2 * arrival(unpenalised) + 1
    assert start / 10 < min(coefs[: arrival(kls)]) and max(coefs[: arrival(kls, 0.25)]) <= start
    assert max(kls) < 1.8 and fmean(kls[-30:]) == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("factor", [0.01, 100])
def test_a_policy_that_adam_trains_is_brought_to_the_target_and_held_there(factor):
    kls, _ = bandit(TARGET, RIGHT_COEFS[TARGET] * factor, 300)
    # verl's rule needs 900 iterations for a factor of 100, at a batch of 256.
    means = [fmean(kls[step : step + 30]) for step in range(100, 270)]  # the KL sways, with about that period
    assert means == pytest.approx([1] * 170, rel=0.25)


def test_a_slow_climb_that_takes_the_coefficient_to_its_floor_is_braked_in_time():
    kls, coefs = bandit(TARGET, RIGHT_COEFS[TARGET], 500, lr=0.003)
    assert arrival(kls) > 200 and min(coefs) == 1e-4
    assert max(kls) < 1.5 and min(kls[arrival(kls) :]) > 0.7


def test_under_heavy_noise_the_kl_stays_about_the_target():
    kls, _ = bandit(TARGET, RIGHT_COEFS[TARGET], 300, noise=0.3)
    assert min(kls[100:]) > 0.4 and max(kls[100:]) < 2.5
    assert fmean(kls[100:]) == pytest.approx(1, rel=0.15)


def test_after_a_rollback_to_the_start_the_kl_climbs_back_unhindered():
    kls, coefs = bandit(TARGET, RIGHT_COEFS[TARGET], 200, rollback_at=100)
    again = kls[100:]
    assert max(coefs[100 : 100 + arrival(again, 0.25)]) <= coefs[100]
    assert arrival(again) < 35 and max(again) < 1.8


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("coef", [0.01, 100])
def test_a_kl_that_follows_at_once_does_not_make_it_swing(power, coef):
    rule, curve = DampedRule(gain=0.08, damping=2.5), []
    for _ in range(1500):
        curve.append(coef**-power)
        coef *= rule.factor(curve[-1], target=1)
    assert curve[150:] == pytest.approx([1] * 1350, rel=0.15)


def test_a_steady_kl_moves_the_coefficient_its_way_and_a_nearing_one_brakes():
    def factors(curve):
        rule = DampedRule(gain=0.08, damping=2.5)
        return [rule.factor(kl, target=0.1) for kl in curve]

    assert factors([0.1] * 3) == [1, 1, 1]
    assert factors([0.11] * 3) == pytest.approx([1.008] * 3, abs=1e-3)
    assert factors([-0.01] * 3) == pytest.approx([math.exp(-0.16)] * 3)
    assert factors([0.05, 0.06, 0.07, 0.08])[-1] > 1
    assert max(factors([0, 0.005, 0.01, 0.015, 0.02, 0.025])) == 1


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
    assert (rule.kick, rule.trust) == pytest.approx((0.18, 0.5 * math.exp(0.002 * 0.4 - undone / 2)))


@pytest.mark.parametrize(("ratio", "error"), [(0, -2), (0.25, -1), (math.e, 1)])
def test_the_error_goes_by_the_kls_root_below_the_target_and_by_its_logarithm_above(ratio, error):
    assert DampedRule(gain=0.08, damping=2.5).factor(ratio, target=1) == pytest.approx(math.exp(0.08 * error))


@pytest.mark.parametrize(
    ("eased", "error", "taken_back"), [(7, 0, 0), (8, 0, 0.5), (13, 0, 1), (5.5, 1, 0.5), (5, 1, 0)]
)
def test_easing_beyond_what_a_wrong_coefficient_explains_is_taken_back_on_arrival(eased, error, taken_back):
    rule = DampedRule(gain=0.08, damping=2.5, eased=eased)
    assert math.log(rule.factor(math.exp(error), target=1)) == pytest.approx(0.08 * error + taken_back)
    assert rule.eased == pytest.approx(eased - taken_back)


def test_noise_leaves_a_tenth_of_the_damping_and_a_rollback_keeps_only_that_and_the_easing():
    rule = DampedRule(gain=0.08, damping=2.5)
    for kl in [0.5, 9] * 40:
        rule.factor(kl, target=1)
    rule.eased = 3
    rule.forget()
    assert rule == DampedRule(gain=0.08, damping=2.5, trust=0.1, eased=3)


def test_a_leash_follows_half_of_a_rise_at_once_and_a_fall_or_a_length_slowly():
    rule, seen = LeashRule(), []
    for drift, length in ((1, 100), (3, 200), (1, 115)):
        rule.take_in(drift, length)
        seen += [rule.drift, rule.length]
    assert seen == pytest.approx([1, 100, 2, 115, 1.85, 115])


def test_a_leash_with_no_drift_to_go_by_is_at_its_slackest():
    assert LeashRule(length=0).weight(allowed=0.5) == pytest.approx(0.36)


def test_the_rules_survive_a_resume():
    damped, leash = DampedRule(1, 2, error=3, trend=4, kick=5, trust=0.6, eased=9), LeashRule(drift=7, length=8)
    for saved, resumed in ((damped, DampedRule(1, 2)), (leash, LeashRule())):
        resumed.load_state_dict(saved.state_dict())
        assert resumed == saved


def test_a_checkpoint_with_no_record_of_easing_still_loads():
    rule = DampedRule(1, 2)
    rule.load_state_dict({"error": 3, "trend": 4, "kick": 5, "trust": 0.6})
    assert rule == DampedRule(1, 2, error=3, trend=4, kick=5, trust=0.6, eased=0)
