import pytest

from lit_rlhf.callbacks import AdaptiveLR, LRBackoff
from lit_rlhf.conditions import Reading
from tests.callbacks.scripted import trace


def steer(callback, step_kl, steps=30, schedule=lambda step: 1.0, **others):
    """A policy whose step KL is `step_kl` at the full scheduled rate, and goes by the rate's square."""
    for step in range(1, steps + 1):
        row = {"kl/step": step_kl * (callback.scale * schedule(step)) ** 2, "actor/lr": schedule(step)}
        callback.decide(Reading(step, 0.0, row | others))
    return callback.scale


@pytest.mark.parametrize("factor", [1 / 30, 1 / 5, 1, 5, 30])
def test_it_brings_any_rate_near_the_right_one(factor):
    assert 0.57 < factor * steer(AdaptiveLR(), 1e-3 * factor**2) < 1.75


def test_once_lifted_it_takes_a_corrected_rate_for_no_decay():
    callback = AdaptiveLR()
    steer(callback, 1e-3, schedule=lambda step: 30)
    callback.lift()
    assert steer(callback, 1e-3) == 1


def test_it_lets_a_warm_up_and_a_decay_be():
    assert steer(AdaptiveLR(), 1e-3, schedule=lambda step: step / 30) == pytest.approx(1)
    assert steer(AdaptiveLR(), 1e-3, schedule=lambda step: 0.8**step) == pytest.approx(1)


def test_once_on_target_it_does_not_chase_a_policy_that_has_learnt_its_task():
    callback = AdaptiveLR()
    assert steer(callback, 1e-3) == steer(callback, 1e-7) == 1 > steer(callback, 0.1)


def test_flat_groups_and_long_responses_are_no_reason_for_a_raise():
    assert steer(AdaptiveLR(), 1e-7, **{"reward/flat_groups": 0.9}) == 1
    assert steer(AdaptiveLR(), 5e-5, **{"response/length": 4000}) == 1 < steer(AdaptiveLR(), 5e-5)


def test_half_precisions_noise_is_no_reason_for_a_cut():
    noisy = [{"kl/step": 0.03, "kl/noise": 0.02}] * 10
    for make in (AdaptiveLR, lambda: LRBackoff("kl/step > 0.02")):
        assert trace(make(), "scale", noisy)[1] == [] != trace(make(), "scale", [{"kl/step": 0.03}] * 10)[1]


def test_in_a_run_it_raises_the_policys_rate_alone_until_the_steps_are_on_target(fit):
    run = fit(callbacks=[AdaptiveLR(0.002)], model={"actor_lr": 1e-5, "critic_lr": 1e-4}, max_steps=12)

    assert run.column("kl/step")[0] < 1e-4 and 4e-4 < max(run.column("kl/step")[-4:]) < 1e-2
    assert run.column("actor/lr")[-1] > 1e-4 and run.column("critic/lr") == pytest.approx([1e-4] * 12)
