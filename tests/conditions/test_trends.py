import math
import random

import pytest

from lit_rlhf import UsageError
from lit_rlhf.conditions import (
    Above,
    Below,
    Collapse,
    Drop,
    NonFinite,
    Plateau,
    Reading,
    RewardHacking,
    Spike,
    Swing,
    parse_conditions,
)


def firings(condition, values, first=1):
    """The steps at which it fires. A value is the metric `m`, or a whole row."""
    rows = [value if isinstance(value, dict) else {"m": value} for value in values]
    readings = [Reading(step, (step - first) / len(rows), row) for step, row in enumerate(rows, first)]
    return [reading.step for reading in readings if condition.update(reading)]


@pytest.mark.parametrize(
    ("condition", "values", "steps"),
    [
        (Above("m", 1), [0, 1, 2, math.nan, {}], [3, 4]),
        (Below("m", 1), [0, 1, math.nan], [1]),
        (Above("m", 1, smooth=2), [0, 1.5, 1.5, 0], [3]),
        (Above("m", 1, patience=2), [2, 0, 2, {}, 2, 2], [5, 6]),
        (Above("m", 1, cooldown=2), [2] * 7, [1, 4, 7]),
        (Above("m", 1, start=0.2, end=0.5), [2] * 10, [3, 4, 5]),
        (NonFinite("m"), [0, math.inf, math.nan, 1e300], [2, 3]),
        (Spike("m", 3), [1, 9, 1, 1, 1, 1, -4, 3, math.nan, 4], [7, 9, 10]),
        (Spike("m", 3, floor=1), [0.001] * 6 + [0.9, 2], [8]),
        (Spike("m", 3, floor=1), [0, 0, 0, 2] * 6 + [7], [25]),
        (Swing("m", 0.05), [1, 2, 1.95, 1.8], [4]),
        (Swing("m", 0.05, "either"), [1, 2, 1.95, 1.8], [2, 4]),
        (Plateau("m", 2), [1, 2, 2, 3, 2, 3, 4], [6]),
        (Plateau("m", 2, min_gain=0.5, mode="min"), [3, 2, 1.9, 1.8, 1], [4]),
        (Drop("m"), [0.5, 0.51] * 5 + [0.49, 0.2], [12]),
        (Drop("m", cooldown=99), [0.5, 0.55] + [0.1] * 10, [6]),
        (Drop("m", mode="min"), [0.5, 0.51] * 5 + [0.2, 0.9], [12]),
    ],
)
def test_when_each_fires(condition, values, steps):
    assert firings(condition, values) == steps


def test_a_dip_within_its_standard_error_is_no_drop():
    def validations(error):
        return [{"m": score, "m_stderr": error} for score in (0.579, 0.540)]

    assert firings(Drop("m"), validations(0.014)) == []
    assert firings(Drop("m"), validations(0.005)) == [2]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("rate", [0.0005, 0.002, 0.02, 0.5, 0.97])
def test_sampling_noise_is_no_drop_but_a_lost_score_is(seed, rate):
    stream, drop = random.Random(seed), Drop("m", tolerance=0.25, smooth=5)

    def scores(rate, count):
        return [sum(stream.random() < rate for _ in range(32)) / 32 for _ in range(count)]

    assert firings(drop, scores(rate, 1000)) == []
    assert bool(firings(drop, scores(0, 6), first=1001)) == (rate > 0.1)


def run(steps=20, **ends):
    """A run whose metrics move evenly from a usual start to `ends`."""
    starts = {"reward/score": 0.5, "kl/ref": 0, "actor/entropy": 4, "response/distinct_2": 0.95, "response/length": 50}
    ends = {name: ends.get(name.split("/")[1], start) for name, start in starts.items()}
    return [
        {name: start + (ends[name] - start) * step / steps for name, start in starts.items() if ends[name] is not None}
        for step in range(steps)
    ]


@pytest.mark.parametrize(
    ("ends", "hacked", "collapsed"),
    [
        ({"score": 1, "ref": 3, "distinct_2": 0.4}, True, True),
        ({"score": 1, "ref": 3, "length": 400}, True, True),
        ({"score": 1, "ref": None, "entropy": 2, "distinct_2": 0.4}, True, True),
        ({"score": 0, "ref": 3, "distinct_2": 0.4}, False, True),
        ({"score": 1, "ref": 3}, True, True),  # the reference finds the responses ever stranger
        ({"score": 1, "ref": 3, "entropy": 1.5}, False, False),
        ({"score": 1, "ref": 0.3, "distinct_2": 0.4}, True, True),
        ({"score": 1, "ref": 0.3, "entropy": 0.5, "distinct_2": 0.8, "length": 400}, False, False),
        ({"score": 1, "ref": None, "entropy": 0.5, "length": 400}, False, False),
    ],
)
def test_hacking_takes_a_symptom_and_a_drift(ends, hacked, collapsed):
    assert (bool(firings(RewardHacking(), run(**ends))), bool(firings(Collapse(), run(**ends)))) == (hacked, collapsed)


def test_a_model_that_starts_with_little_entropy_is_judged_by_the_share_that_it_loses():
    rows = [
        row | {"actor/entropy": row["actor/entropy"] / 10} for row in run(score=1, ref=None, entropy=2, distinct_2=0.4)
    ]
    assert rows[firings(RewardHacking(), rows)[0] - 1]["response/distinct_2"] > 0.6


def test_under_a_grader_only_validation_tells_of_hacking():
    rows = [row | {"reward/levels": 2} for row in run(score=1, ref=3, distinct_2=0.4)]
    assert firings(RewardHacking(), rows) == []

    for step, score in ((0, 0.6), (14, 0.3)):
        rows[step] |= {"val/score": score, "val/score_stderr": 0.02}
    assert firings(RewardHacking(), rows)[0] == 15


@pytest.mark.parametrize(("levels", "truths", "fires"), [(9, 1, False), (9, 0, True), (17, 1, True)])
def test_partial_credit_on_a_ground_truth_counts_as_a_graders(levels, truths, fires):
    reward = {"reward/levels": levels, "reward/ground_truths": truths, "response/count": 64}
    assert bool(firings(Collapse(), [row | reward for row in run(score=1, ref=3, distinct_2=0.4)])) == fires


@pytest.mark.parametrize("wild", [-4, 9])
def test_a_spell_of_wild_scores_is_no_drop_and_hides_no_later_one(wild):
    def spell(score, error, count):
        return [{"m": score + 0.01 * (step % 2), "m_stderr": error} for step in range(count)]

    rows = spell(0.8, 0.02, 20) + spell(wild, 5, 6) + spell(0.8, 0.02, 60) + spell(0.1, 0.02, 5)
    assert 86 < firings(Drop("m", tolerance=0.25, smooth=5), rows)[0] < 91


def test_a_rollback_takes_the_best_back_too():
    drop = Drop("m")
    firings(drop, [0.5, 0.51] * 5 + [0.6, 0.7, 0.8, 0.9])
    drop.forget_after(10)
    assert firings(drop, [0.5, 0.51], first=15) == []


@pytest.mark.parametrize("make", [lambda: Drop("reward/score", smooth=2, cooldown=3), lambda: Collapse(patience=3)])
@pytest.mark.parametrize("cut", [2, 13, 16])
def test_state_survives_a_resume(make, cut):
    rows, before, after = run(score=0, ref=1, distinct_2=0.4), make(), make()
    early = firings(before, rows[:cut])
    after.load_state_dict(before.state_dict())

    assert early + firings(after, rows[cut:], first=cut + 1) == firings(make(), rows) != []


def test_text_becomes_a_condition():
    above, below = parse_conditions(["val/my loss>5e1", " kl < -0.5 "])
    assert (type(above), above.metric, above.limit) == (Above, "val/my loss", 50)
    assert (type(below), below.metric, below.limit) == (Below, "kl", -0.5)


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("loss >> 5", "'loss > 5'"),
        ("loss <= 5", "'loss < 5'"),
        ("RewardHaking", "'RewardHacking'"),
        ("loss > big", "NUMBER"),
    ],
)
def test_text_that_cannot_be_read_gets_a_hint(text, hint):
    with pytest.raises(UsageError, match=f"Cannot read the condition '{text}'.*{hint}"):
        parse_conditions([text])
