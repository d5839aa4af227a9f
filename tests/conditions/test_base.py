"""What all conditions share, shown on the fixed limits."""

import math

import pytest

from lit_rlhf import UsageError
from lit_rlhf.conditions import (
    Above,
    Below,
    Collapse,
    Drop,
    NonFinite,
    Plateau,
    Spike,
    Swing,
)
from lit_rlhf.conditions.base import Window, noise
from tests.conditions.streams import firings, reasons


@pytest.mark.parametrize(
    ("make", "values", "steps"),
    [
        (lambda: Above("m", 1), [0, 1, 2, math.nan, {}], [3, 4]),
        (lambda: Below("m", 1), [0, 1, math.nan], [1]),
        (lambda: Above("m", 1, smooth=2), [0, 1.5, 1.5, 0], [3]),
        (lambda: Above("m", 1, patience=2), [2, 0, 2, {}, 2, 2], [5, 6]),
        (lambda: Above("m", 1, cooldown=2), [2] * 7, [1, 4, 7]),
        (lambda: Above("m", 1, start=0.2, end=0.5), [2] * 10, [3, 4, 5]),
        (lambda: NonFinite("m"), [0, math.inf, math.nan, 1e300], [2, 3]),
    ],
)
def test_when_each_fires(make, values, steps):
    assert firings(make(), values) == steps


def test_with_no_cooldown_it_may_fire_twice_in_a_step():
    above = Above("m", 1)
    assert firings(above, [2], first=0) == firings(above, [2], first=0) == [0]


def test_the_reason_gives_the_value_the_limit_and_the_streak():
    assert reasons(Above("m", 1), [2]) == {1: "m is 2, above 1"}
    assert reasons(Below("m", 1, patience=2), [0, 0.5]) == {2: "m is 0.5, below 1, 2 times in a row"}


def test_a_rollback_keeps_the_history_up_to_its_step_and_ends_a_streak():
    above = Above("m", 1)
    firings(above, [2, 3, 4, math.nan])
    assert (above.breaches, above.is_finite) == (4, False)

    above.forget_after(2)
    assert (above.values(), above.breaches, above.is_finite) == ([2, 3], 0, True)


def test_a_window_holds_its_start_and_not_its_end_unless_the_run_ends_there():
    assert [share in Window(0.25, 0.5) for share in (0.24, 0.25, 0.49, 0.5)] == [False, True, True, False]
    assert [share in Window() for share in (-1, 0, 1)] == [False, True, True]
    assert [Window(*edges).is_whole_run for edges in ((0, 1), (0, 0.5), (0.5, 1))] == [True, False, False]


@pytest.mark.parametrize(
    ("other", "overlaps"), [((0, 0.25), False), ((0, 0.3), True), ((0.3, 0.4), True), ((0.5, 1), False)]
)
def test_windows_that_only_touch_do_not_overlap(other, overlaps):
    assert Window(0.25, 0.5).overlaps(Window(*other)) == overlaps


def test_noise_is_taken_from_the_steps_between_neighbours():
    assert noise([0, 2, 0, 6]) == pytest.approx(math.sqrt((4 + 4 + 36) / 3 / 2))
    assert noise([0, 2, 0, 6], ignore=1) == pytest.approx(math.sqrt(2))
    assert noise([5]) == 0 and noise([0, 1e200]) == math.inf


@pytest.mark.parametrize(
    ("kind", "option", "allowed", "refused"),
    [
        (NonFinite, "start", 0, -0.1),
        (NonFinite, "start", 0.9, 1),
        (NonFinite, "end", 1, 1.1),
        (NonFinite, "patience", 1, 0),
        (NonFinite, "cooldown", 0, -1),
        (lambda metric, smooth: Above(metric, 1, smooth), "smooth", 200, 201),
        (Spike, "factor", 1, 0.9),
        (Spike, "lookback", 5, 4),
        (Spike, "lookback", 199, 200),
        (Drop, "mode", "min", "low"),
        (Drop, "smooth", 150, 151),
        (Drop, "sigmas", 0, -1),
        (Plateau, "readings", 1, 0),
        (Plateau, "min_gain", 0, -1),
        (Swing, "share", 2, 0),
        (Swing, "direction", "up", "both"),
        (Collapse, "drift", 9, 0),
        (Collapse, "diversity_loss", 1, 1.5),
        (Collapse, "length_factor", 1, 0.5),
    ],
)
def test_an_option_out_of_range_is_named(kind, option, allowed, refused):
    kind("m", **{option: allowed})
    with pytest.raises(UsageError, match=option):
        kind("m", **{option: refused})
