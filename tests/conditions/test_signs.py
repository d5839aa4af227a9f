"""Each early sign fires on its way of dying, and not on the healthy run that looks most like it."""

import random

import pytest

from lit_rlhf.conditions import (
    DeadGradient,
    Drop,
    EntropyBlowup,
    GradientClimb,
    LengthCollapse,
    LengthRunaway,
    NegativeKL,
    SamplerDrift,
)
from tests.conditions.streams import firings, reasons

ENTROPY, LENGTH, NORM, SCORE = "actor/entropy", "response/length", "actor/grad_norm", "reward/score"


def ramp(start, end, count=40):
    return [start + (end - start) * at / (count - 1) for at in range(count)]


def rows(columns):
    """A column is a list, or one value for all rows. The score gets some noise."""
    count, dice = max(len(each) for each in columns.values() if isinstance(each, list)), random.Random(0)
    lists = {name: each if isinstance(each, list) else [each] * count for name, each in columns.items()}
    return [
        {name: each[at] + (dice.gauss(0, 0.02) if name == SCORE else 0) for name, each in lists.items()}
        for at in range(count)
    ]


RISING, FLAT, FALLING = ramp(0.2, 0.8, 80), [0.5] * 80, [0.5] * 40 + ramp(0.5, 0.1)
CASES = {
    "entropy blows up while the score holds": (EntropyBlowup, {ENTROPY: [0.4] * 40 + ramp(0.4, 4)}, True),
    "entropy blows up from a high start": (EntropyBlowup, {ENTROPY: [3] * 40 + ramp(3, 6)}, True),
    "a sure policy begins to explore": (EntropyBlowup, {ENTROPY: [0.1] * 40 + ramp(0.1, 0.9)}, False),
    "entropy falls": (EntropyBlowup, {ENTROPY: ramp(2, 0.02, 80)}, False),
    "entropy spikes in two batches": (EntropyBlowup, {ENTROPY: [0.4] * 40 + [5, 5] + [0.4] * 20}, False),
    "responses are empty": (LengthCollapse, {LENGTH: [9] * 70 + [1] * 10, SCORE: RISING}, True),
    "responses shrink for no gain": (LengthCollapse, {LENGTH: [400] * 40 + ramp(400, 9), SCORE: FLAT}, True),
    "responses shrink at a cost": (LengthCollapse, {LENGTH: [400] * 40 + ramp(400, 90), SCORE: FALLING}, True),
    "it learns to be brief": (LengthCollapse, {LENGTH: ramp(400, 20, 80), SCORE: RISING}, False),
    "answers are one token anyway": (LengthCollapse, {LENGTH: [2] * 40 + [1] * 40, SCORE: FLAT}, False),
    "responses are cut off at a cost": (
        LengthRunaway,
        {LENGTH: [300] * 40 + ramp(300, 900), "response/truncated": [0] * 40 + ramp(0, 0.8), SCORE: FALLING},
        True,
    ),
    "the length is pinned": (
        LengthRunaway,
        {LENGTH: [300] * 40 + ramp(300, 1024, 20) + [1024] * 20, SCORE: FLAT},
        True,
    ),
    "it learns to reason": (LengthRunaway, {LENGTH: ramp(300, 3000, 80), SCORE: RISING}, False),
    "the limit was always tight": (LengthRunaway, {LENGTH: 256, "response/truncated": 1, SCORE: FLAT}, False),
    "the norm climbs": (GradientClimb, {NORM: [1] * 60 + ramp(1, 30, 20), SCORE: FLAT}, True),
    "the norm spikes": (GradientClimb, {NORM: [1] * 60 + [1e4, 1e4] + [1] * 18, SCORE: FLAT}, False),
    "a sparse reward begins to pay": (
        GradientClimb,
        {NORM: [0.01] * 60 + [1] * 20, SCORE: [0] * 57 + ramp(0, 0.9, 23)},
        False,
    ),
    "the gradient dies with the score": (DeadGradient, {NORM: [1] * 60 + [0] * 20, SCORE: [0.5] * 60 + [0] * 20}, True),
    "the task is solved": (DeadGradient, {NORM: [1] * 60 + [0] * 20, SCORE: ramp(0.2, 1, 60) + [1] * 20}, False),
    "there never was a gradient": (DeadGradient, {NORM: 0, SCORE: FLAT}, False),
    "the sampler drifts": (SamplerDrift, {"kl/engine": [1e-3] * 40 + ramp(1e-3, 0.2)}, True),
    "the sampler is steadily off": (SamplerDrift, {"kl/engine": [0.06] * 80}, False),
    "the KL is negative": (NegativeKL, {"kl/ref": ramp(0, -0.4, 80)}, True),
    "top-p makes it so": (NegativeKL, {"kl/ref": ramp(0, -0.4, 80), "kl/engine": 1e-4}, False),
    "a corrected gap makes it so": (NegativeKL, {"kl/ref": [-0.3] * 80, "kl/engine": 0.3, "kl/engine_limit": 1}, False),
    "the KL is noise around 0": (NegativeKL, {"kl/ref": [-0.2, -0.2, 0.2] * 20}, False),
}


@pytest.mark.parametrize(("kind", "columns", "is_dying"), CASES.values(), ids=CASES)
def test_it_tells_dying_from_learning(kind, columns, is_dying):
    assert bool(firings(kind(), rows(columns))) == is_dying


@pytest.mark.parametrize("case", [name for name, (*_, is_dying) in CASES.items() if is_dying])
def test_it_survives_a_resume(case):
    kind, columns, _ = CASES[case]
    stream, first, second = rows(columns), kind(), kind()
    early = reasons(first, stream[:50])
    second.load_state_dict(first.state_dict())
    assert early | reasons(second, stream[50:], first=51) == reasons(kind(), stream)


def test_a_new_baseline_forgets_the_low_and_a_new_validation_set_does_not():
    for baseline, is_forgotten in (("training", True), ("validation", False)):
        condition = EntropyBlowup()
        firings(condition, rows({ENTROPY: [0.4] * 20}))
        condition.restart(baseline)
        assert bool(firings(condition, rows({ENTROPY: [2] * 20}), first=21)) != is_forgotten


def test_a_gap_that_outlasts_a_rollback_is_not_blamed_on_the_weights_again():
    for after, fires in (([0.2] * 20, False), ([1e-3] * 10 + [0.2] * 10, True)):
        condition = SamplerDrift()
        assert firings(condition, rows({"kl/engine": [1e-3] * 20 + [0.2] * 3}))
        condition.forget_after(15)
        assert bool(firings(condition, rows({"kl/engine": after}), first=24)) == fires


def test_a_slow_fall_shows_under_heavy_noise_and_a_plateau_does_not():
    def fires(levels, seed):
        dice = random.Random(seed)
        return bool(firings(Drop("m", 0.2, smooth=20), [level + dice.gauss(0, 0.2) for level in levels]))

    assert all(fires([0.6] * 100 + ramp(0.6, 0.2, 200), seed) for seed in range(10))
    assert not any(fires([0.6] * 300, seed) for seed in range(10))
