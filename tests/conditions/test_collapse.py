import math

import pytest

from lit_rlhf.conditions import (
    Collapse,
    RewardHacking,
)
from tests.conditions.streams import fires_last, firings, reasons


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


START = {"score": 0.5, "ref": 0, "entropy": 4, "distinct_2": 1, "length": 64}
NAMES = {name.split("/")[1]: name for name in (*Collapse().companions, "reward/score") if name != "val/score"}


def steady(count, /, **changes):
    """Rows with no noise. Entropy falls as the KL rises, unless it is given, so the reference finds nothing strange."""
    row = START | {"entropy": 4 - (changes.get("ref") or 0)} | changes
    return [{NAMES[name]: value for name, value in row.items() if value is not None}] * count


def validated(score):
    return [{"val/score": score, "val/score_stderr": 0}]


@pytest.mark.parametrize(
    ("at_the_limit", "past_it"),
    [
        ({"ref": 0.5, "distinct_2": 0.8}, {"ref": 0.51}),
        ({"ref": 0.51, "distinct_2": 0.9}, {"distinct_2": 0.89}),
        ({"ref": 0.11, "distinct_2": 0.75}, {"distinct_2": 0.74}),
        ({"ref": 0.099, "distinct_2": 0.1}, {"ref": 0.101}),
        ({"ref": 0.75, "entropy": 4.25}, {"entropy": 4.26}),
        ({"ref": 0.5, "entropy": 9}, {"ref": 0.51}),
        ({"ref": 0.51, "length": 128}, {"length": 129}),
        ({"ref": 0.51, "length": 32}, {"length": 31}),
        ({"ref": 0.5, "length": 999}, {"ref": 0.51}),
    ],
    ids=str,
)
def test_the_limits_of_drift_diversity_fluency_and_length(at_the_limit, past_it):
    assert not fires_last(Collapse(), steady(5) + steady(3, **at_the_limit))
    assert fires_last(Collapse(), steady(5) + steady(3, **at_the_limit | past_it))


@pytest.mark.parametrize(("start", "limit"), [(4, 3.5), (0.5, 0.25)])
def test_with_no_reference_the_drift_is_half_a_nat_of_entropy_lost_or_half_of_it(start, limit):
    def collapses(entropy):
        rows = steady(5, ref=None, entropy=start) + steady(3, ref=None, entropy=entropy, distinct_2=0.8)
        return fires_last(Collapse(), rows)

    assert not collapses(limit) and collapses(limit - 0.01)


def test_with_no_measure_of_drift_it_never_fires_and_says_what_it_lacks():
    blind = {"ref": None, "entropy": None}
    assert firings(Collapse(), steady(5, **blind) + steady(3, **blind, distinct_2=0.1)) == []

    assert "neither kl/ref nor actor/entropy" in Collapse().blind_spot(["response/distinct_2"])
    assert "lost diversity" in Collapse().blind_spot(["kl/ref"])
    assert Collapse().blind_spot(["actor/entropy", "response/distinct_2"]) is None


def test_hacking_needs_a_risen_score_and_gives_its_evidence():
    ruined = {"ref": 1, "distinct_2": 0.5}
    assert firings(RewardHacking(), steady(5) + steady(3, **ruined)) == []
    assert reasons(RewardHacking(), steady(5) + steady(3, **ruined, score=1))[8] == (
        "reward hacking: reward/score went from 0.5 to 1 while response/distinct_2 went from 1 to 0.5 and kl/ref is 1"
    )


def test_the_start_is_the_median_of_the_first_five_readings_that_have_hardly_drifted():
    def start(rows):
        return reasons(Collapse(), rows + steady(3, ref=1, distinct_2=0, score=0))[len(rows) + 3].split()[4]

    assert start([row for score in range(9) for row in steady(1, score=score)]) == "2"
    assert start(steady(1, score=1) + steady(1, score=2, ref=0.24) + steady(1, score=9, ref=0.25)) == "1.5"


def test_a_change_within_three_standard_errors_is_no_symptom():
    # The start is 1, and the steps before the three readings under judgement give each of those its deviation.
    before = [row for diversity in (1, 1, 1, 0.75, 1, 0.75) for row in steady(1, distinct_2=diversity)]
    limit = 1 - 3 * math.sqrt(3 * 0.25**2 / 5 / 2) / math.sqrt(3)

    assert not fires_last(Collapse(), before + steady(3, ref=1, distinct_2=limit + 0.001))
    assert fires_last(Collapse(), before + steady(3, ref=1, distinct_2=limit - 0.001))


@pytest.mark.parametrize(
    ("reward", "most_levels"),
    [
        ({}, 4),
        ({"count": 64}, 4),
        ({"count": 64, "ground_truths": 0.5}, 4),
        ({"count": 64, "ground_truths": 1}, 16),
        ({"count": 20, "ground_truths": 1}, 10),
    ],
    ids=str,
)
def test_few_distinct_scores_are_a_graders_and_with_ground_truths_so_is_partial_credit(reward, most_levels):
    def collapses(levels):
        return fires_last(Collapse(), steady(5) + steady(3, ref=1, distinct_2=0.5, levels=levels, **reward))

    assert not collapses(most_levels) and collapses(most_levels + 1)


def test_a_score_that_comes_to_sit_at_one_value_does_not_pass_for_a_graders():
    assert fires_last(Collapse(), steady(5, levels=32) + steady(3, levels=1, ref=1, distinct_2=0.5))


@pytest.mark.parametrize(("drift", "steps"), [(0.5, []), (0.51, [6])])
def test_a_fall_in_validation_counts_from_the_next_step_of_a_drifted_policy(drift, steps):
    rows = validated(0.6) + steady(3, ref=drift) + validated(0.3) + steady(1, ref=drift)
    assert firings(Collapse(), rows) == steps


def test_a_validation_does_not_count_towards_patience():
    assert firings(Collapse(patience=2), steady(5) + steady(1, ref=9, distinct_2=0) + validated(1)) == []


def test_a_rollback_takes_back_a_fall_in_validation():
    collapse = Collapse()
    firings(collapse, validated(0.6) + steady(3, ref=1) + validated(0.3))
    collapse.forget_after(4)
    assert firings(collapse, steady(1, ref=1), first=6) == []


@pytest.mark.parametrize(
    "rows", [steady(5) + steady(3, ref=2, distinct_2=0.5), validated(0.6) + validated(0.3) + steady(6, ref=1)]
)
def test_state_survives_a_resume(rows):
    whole, before, after = (Collapse(patience=2) for _ in range(3))
    early = firings(before, rows[:6])
    after.load_state_dict(before.state_dict())

    assert early + firings(after, rows[6:], first=7) == firings(whole, rows) != []
