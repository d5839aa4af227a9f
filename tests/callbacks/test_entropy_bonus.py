import math
from types import SimpleNamespace

import pytest
import torch

from lit_rlhf import Objective, UsageError
from lit_rlhf.callbacks import (
    EntropyBonus,
)
from tests.callbacks.scripted import rows_of, trace


def test_it_is_on_from_a_firing_until_its_duration_has_passed_without_another():
    rows = rows_of({"bad": [0, 1, 0, 1, 0, 0, 0, 1]})
    assert trace(EntropyBonus(when="bad > 0", duration=2), "coef", rows) == ([0, *[0.01] * 4, 0, 0, 0.01], [2, 6, 8])
    assert trace(EntropyBonus(when="bad > 0"), "coef", rows) == ([0, *[0.01] * 7], [2])


@pytest.mark.parametrize(("entropy", "exponent"), [(0, 0.3), (1, 0.15), (2, 0), (3, -0.15), (99, -0.3), (math.nan, 0)])
def test_steering_answers_in_proportion_up_to_its_gain(entropy, exponent):
    coefs, _ = trace(EntropyBonus(target=2), "coef", [{"actor/entropy": entropy}])
    assert coefs == pytest.approx([0.01 * math.exp(exponent)])


@pytest.mark.parametrize(
    ("coef", "entropy", "bound", "events"), [(0.1, 0, 1, [3, 6]), (0.1, 9, 0.001, [3, 6, 9, 12, 15]), (5, 0, 5, [])]
)
def test_steering_has_bounds_and_is_an_event_at_each_factor_of_two(coef, entropy, bound, events):
    coefs, steps = trace(EntropyBonus(coef, target=2), "coef", [{"actor/entropy": entropy}] * 20)
    assert (coefs[-1], steps) == (pytest.approx(bound), events)


def test_it_steers_only_while_it_is_on_and_needs_the_entropy_only_for_that():
    bonus = EntropyBonus(when="bad > 0", target=2)
    assert trace(bonus, "coef", rows_of({"bad": [0, 1], "actor/entropy": 0}))[0] == [0, 0.01]
    assert (bonus.required_metrics(), EntropyBonus().required_metrics()) == (["actor/entropy", "bad"], [])


@pytest.mark.parametrize(("name", "metric"), [(None, "entropy_loss"), ("late", "late_loss")])
def test_its_term_pays_for_entropy(name, metric):
    bonus, objective, zero = EntropyBonus(0.5, "bad > 0", name=name), Objective(), torch.zeros(1)
    bonus.attach(None, SimpleNamespace(objective=objective))
    assert metric not in objective(zero, zero, zero, entropy=zero + 3).metrics

    trace(bonus, "coef", [{"bad": 1}])
    assert objective(zero, zero, zero, entropy=zero + 3).metrics[metric] == -1.5
    with pytest.raises(UsageError, match="needs each token's entropy"):
        objective(zero, zero, zero)
