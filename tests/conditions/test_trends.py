import math
import random

import pytest

from lit_rlhf.conditions import (
    Drop,
    Plateau,
    Spike,
    Swing,
)
from tests.conditions.streams import fires_last, firings, reasons


@pytest.mark.parametrize(
    ("make", "values", "steps"),
    [
        (lambda: Spike("m", 3), [1, 9, 1, 1, 1, 1, -4, 3, math.nan, 4], [7, 9, 10]),
        (lambda: Spike("m"), [-0.125] * 5 + [0.625, 0.63], [7]),  # by size, whatever the sign
        (lambda: Spike("m", 3, floor=1), [0.001] * 6 + [0.9, 2], [8]),
        (lambda: Spike("m", 3, floor=1), [0, 0, 0, 2] * 6 + [7], [25]),
        (lambda: Swing("m"), [1, 2, 1.91, 1.8], [4]),
        (lambda: Swing("m", 0.05, "either"), [1, 2, 1.95, 1.8], [2, 4]),
        (lambda: Swing("m", 0.5, "up"), [2, 3, 4.6, -2, -1, -0.4], [3, 6]),
        (lambda: Plateau("m"), [1] * 6, [6]),
        (lambda: Plateau("m", 2), [1, 2, 2, 3, 2, 3, 3.1], [6]),
        (lambda: Plateau("m", 2), [1, math.nan, 1, math.inf, 1], [5]),
        (lambda: Plateau("m", 1, smooth=2), [9, 1, 3, 4], [3, 4]),
        (lambda: Plateau("m", 2, min_gain=0.5, mode="min"), [3, 2, 1.9, 1.6, 1], [4]),
        (lambda: Drop("m"), [0.5, 0.51] * 5 + [0.49, 0.2], [12]),
        (lambda: Drop("m", cooldown=99), [0.5, 0.55] + [0.1] * 10, [6]),
        (lambda: Drop("m", mode="min"), [0.5, 0.51] * 5 + [0.2, 0.9], [12]),
    ],
)
def test_when_each_fires(make, values, steps):
    assert firings(make(), values) == steps


def test_a_spike_is_judged_against_the_last_few_readings_only():
    spike = Spike("m", 2, lookback=5)
    firings(spike, [100, 1, 2, 3, 4, 5, 0])
    assert spike.threshold == 2 * 3


def test_by_default_the_median_is_that_of_twenty_readings():
    spike = Spike("m")
    firings(spike, [*range(40), 0])
    assert spike.threshold == 5 * 29.5


def test_only_a_plateau_leaves_the_weights_in_good_standing():
    assert [kind("m").means_harm for kind in (Plateau, Drop, Spike, Swing)] == [False, True, True, True]


def scored(scores, error=None):
    return [{"m": score} | ({} if error is None else {"m_stderr": error}) for score in scores]


def rising(count):
    """Each is a record, and the last is 1."""
    return [1 - 1e-7 * back for back in reversed(range(count))]


# Steps of 0.1 between 6 readings: a difference scatters by 0.1, and 3/6 of that is added for so few.
ZIGZAG, ZIGZAG_ERROR = [1, 0.9] * 3, 0.15


@pytest.mark.parametrize(
    ("history", "error", "smooth", "best", "allowed"),
    [
        (scored([1], 0.03), 0.04, 1, 1, 3 * 0.05),
        (scored([1]), 0.04, 1, 1, 3 * 0.04),
        (scored([1], 0.03), 0, 1, 1, 3 * 0.03),
        (scored(rising(10), 0.03), 0.04, 1, 1, (3 + math.sqrt(math.log(9))) * 0.05),
        (scored(ZIGZAG), None, 1, 1, 3 * ZIGZAG_ERROR),
        (scored([*ZIGZAG[:5], 0.6]), None, 1, 1, 3 * ZIGZAG_ERROR),
        (scored([*ZIGZAG[:4], 0.6, 0.9]), None, 1, 1, 3 * 1.5 * math.sqrt((3 * 0.1**2 + 0.3**2) / 4)),
        (scored([1] + [0.5] * 20 + [0.6, 0.5] * 25), None, 1, 1, 3 * 0.1 * (1 + 3 / 50)),
        (scored(ZIGZAG, 0.003), 0.004, 1, 1, 3 * 0.005),
        (scored(ZIGZAG, 0.003), 0.004, 2, 0.95, 3 * ZIGZAG_ERROR / math.sqrt(2)),
        (scored([1] * 9, 0.03), 0.04, 4, 1, 3 * 0.05 / math.sqrt(4)),
        (scored(rising(11), 0.03), 0.04, 2, 1, (3 + math.sqrt(math.log(4))) * 0.05 / math.sqrt(2)),
    ],
    ids=[
        "both_errors_count",
        "the_best_has_no_error",
        "only_the_best_has_one",
        "the_best_of_many_was_lucky",
        "scatter_stands_in_for_an_error",
        "one_large_step_is_no_scatter",
        "two_large_steps_are",
        "scatter_is_that_of_the_last_50",
        "a_logged_error_is_trusted",
        "smoothed_the_scatter_counts_too",
        "a_mean_has_less_error",
        "a_mean_has_fewer_chances",
    ],
)
def test_the_fall_that_noise_explains(history, error, smooth, best, allowed):
    def is_drop(fall):
        return fires_last(Drop("m", tolerance=0, smooth=smooth), history + scored([best - fall] * smooth, error))

    assert not is_drop(0.999 * allowed) and is_drop(1.001 * allowed)


@pytest.mark.parametrize(("history", "lowest"), [([2], 1.5), ([-2], -2.5), ([-3, 1], 0)])
def test_a_drop_must_exceed_its_share_of_the_best_and_of_the_gain(history, lowest):
    assert not fires_last(Drop("m", tolerance=0.25), scored([*history, lowest], 0))
    assert fires_last(Drop("m", tolerance=0.25), scored([*history, lowest - 0.01], 0))


def test_by_default_a_drop_is_five_per_cent_and_is_told_in_the_metrics_own_terms():
    assert reasons(Drop("m", mode="min"), scored([2, 2.09, 2.11], 0)) == {
        3: "m is 2.11 against a best of 2, where noise explains 0"
    }


@pytest.mark.parametrize(
    ("first_error", "gain", "best"), [(0.01, 0.029, 1), (0.01, 0.031, 1.031), (None, 0.179, 1), (None, 0.181, 1.181)]
)
def test_a_record_must_beat_whatever_error_exceeds_five_times_that_of_the_best(first_error, gain, best):
    rows = scored([1], first_error) + scored([1 + gain], 0.06) + scored([0], 0)
    assert f"a best of {best}," in reasons(Drop("m"), rows)[3]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("rate", [0.0005, 0.002, 0.02, 0.5, 0.97])
def test_sampling_noise_is_no_drop_but_a_lost_score_is(seed, rate):
    stream, drop = random.Random(seed), Drop("m", tolerance=0.25, smooth=5)

    def scores(rate, count):
        return [sum(stream.random() < rate for _ in range(32)) / 32 for _ in range(count)]

    assert firings(drop, scores(rate, 1000)) == []
    assert bool(firings(drop, scores(0, 6), first=1001)) == (rate > 0.1)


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


@pytest.mark.parametrize("cut", [2, 13, 16])
def test_state_survives_a_resume(cut):
    whole, before, after = (Drop("m", smooth=2, cooldown=3) for _ in range(3))
    scores = [0.5 - step / 40 for step in range(20)]
    early = firings(before, scores[:cut])
    after.load_state_dict(before.state_dict())

    assert early + firings(after, scores[cut:], first=cut + 1) == firings(whole, scores) != []
