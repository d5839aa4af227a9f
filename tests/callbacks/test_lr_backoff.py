from types import SimpleNamespace

import pytest

from lit_rlhf.callbacks import (
    LRBackoff,
)
from lit_rlhf.conditions import Above
from tests.callbacks.scripted import rows_of, trace

LOW = 1e-5  # a step KL


@pytest.mark.parametrize(
    ("step_kls", "scales"),
    [
        ([LOW, LOW, 1, LOW, LOW, LOW, LOW], [1, 1, 0.1, 0.1, 0.2, 0.2, 0.4]),  # as deep as the aim asks, and given back
        ([1, LOW, LOW, LOW, LOW], [0.1] * 5),  # too high from the start
        ([LOW, 1, LOW, LOW], [1, 0.1, 0.1, 0.1]),
        ([0.16, LOW, LOW], [0.25, 0.25, 0.5]),  # two halvings are not that deep
        ([0.25, LOW, LOW], [0.2] * 3),
        ([0.03, LOW, LOW], [0.5, 0.5, 1]),
        ([0.03, 0, LOW, LOW], [0.5, 0.5, 0.5, 1]),
        ([0.03, 0.001, 0.001], [0.5] * 3),
        ([0.03, 0, 0, 0, LOW, LOW], [0.5] * 5 + [1]),  # steps with no update prove nothing
        ([0.03, 0.005, 0.005, 0.005, LOW, LOW], [0.5] * 5 + [1]),  # calm, but with no room
        ([float("nan"), LOW, LOW], [0.5, 0.5, 1]),
    ],
)
def test_the_backoff_cuts_and_recovers_by_the_step_kl(step_kls, scales):
    backoff = LRBackoff("kl/step > 0.02", aim=0.01, recover_after=2, recover_below=0.001)
    assert trace(backoff, "scale", [{"kl/step": kl} for kl in step_kls])[0] == pytest.approx(scales)


def test_by_default_it_halves_down_to_a_hundredth_and_doubles_after_twenty_calm_steps():
    scales, events = trace(LRBackoff("bad > 0"), "scale", rows_of({"bad": [1] * 8 + [0] * 40}))

    assert scales[:8] == [0.5**cuts for cuts in range(1, 7)] + [0.01] * 2
    assert events == [*range(1, 8), 28, 48] and scales[-1] == 0.04


def test_it_gives_back_no_more_than_it_took_and_nothing_if_told_so():
    rows = rows_of({"bad": [1, 0, 0, 0]})
    assert trace(LRBackoff("bad > 0", floor=0.8, recover_after=1), "scale", rows) == ([0.8, 1, 1, 1], [1, 2])
    assert trace(LRBackoff("bad > 0", recover_after=None), "scale", rows) == ([0.5] * 4, [1])


def test_a_breach_that_does_not_fire_is_not_calm_either():
    backoff = LRBackoff([Above("bad", 0, cooldown=9), "bad > 9"], recover_after=2)
    assert trace(backoff, "scale", rows_of({"bad": [1, 0, 1, 0, 0]}))[0] == [0.5] * 4 + [1]


@pytest.mark.parametrize("options", [{}, {"aim": 0.1}, {"recover_below": 0.1}], ids=str)
def test_it_needs_the_step_kl_only_to_aim_or_to_recover_by_it(options):
    assert ("kl/step" in LRBackoff("bad > 0", **options).required_metrics()) == bool(options)


def test_a_step_with_no_update_does_not_count_as_calm_and_a_negative_estimate_is_an_update():
    backoff = LRBackoff("bad > 0", recover_after=2, recover_below=1)
    rows = rows_of({"bad": [1, 0, 0, 0], "kl/step": [LOW, 0, -LOW, LOW]})
    assert trace(backoff, "scale", rows)[0] == [0.5, 0.5, 0.5, 1]


@pytest.mark.parametrize(("goes_back", "scale"), [(True, 1), (False, 0.5)])
def test_a_rollback_that_mends_the_reward_gives_the_rate_back(goes_back, scale):
    backoff = LRBackoff("kl/step > 0.1")
    backoff.reader = SimpleNamespace(read=lambda trainer: {})
    trace(backoff, "scale", [{"kl/step": 1}])
    if goes_back:
        backoff.on_rollback(None, None, 0)
    backoff.on_new_baseline("all")
    assert trace(backoff, "scale", [{"kl/step": 0.01}])[0] == [scale]
