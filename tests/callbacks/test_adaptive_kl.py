import math

import pytest

from lit_rlhf.callbacks import (
    AdaptiveKL,
    Rollback,
)
from tests.callbacks.scripted import play, rows_of, told, trace


def steered(folder, kls, kl_coef=1.0, **options):
    """The coefficient in each step. By verl's rule here, a KL far off the target of 0.1 moves it by a fifth."""
    controller = AdaptiveKL(**{"rule": "verl", "horizon": 1, "responses": 1} | options)
    return play(folder, [controller], {"kl/ref": kls}, kl_coef=kl_coef).coefs


@pytest.mark.parametrize(
    ("kls", "options", "coefs"),
    [
        ([9, 0, 0.11, math.nan, 0], {}, [1, 1.2, 0.96, 1.056, 1.056]),
        ([9, 9, 0, 0], {"kl_coef": 9.0}, [9, 10, 10, 8]),
        ([0, 0, 9, 9], {"kl_coef": 1.1e-4}, [1.1e-4, 1e-4, 1e-4, 1.2e-4]),
        ([9, 0, 0], {"kl_coef": 20.0}, [20, 20, 16]),  # one that starts out of bounds is not forced in
        ([0, 9, 9], {"kl_coef": 1e-6}, [1e-6, 1e-6, 1.2e-6]),
        ([9, 9], {"kl_coef": 0.0}, [1e-4, 1.2e-4]),
        ([9, 9], {"initial": 0.5}, [0.5, 0.6]),
        ([9] * 5, {"start": 0.2, "end": 0.6}, [1, 1, 1.2, 1.44, 1.44]),
        ([9] * 5, {"start": 0.2, "warmup": 0.4}, [1, 0, 0, 1, 1.2]),
        ([9, 9], {"warmup": 0.5, "kl_coef": 0.0}, [0, 1e-4]),
        ([9, 9], {"warmup": 0.5, "initial": 0.5}, [0, 0.5]),
        ([0.1, 0.1 * math.exp(0.1), 0], {"rule": "damped"}, [1, 1, math.exp(0.08 * 0.04 + 2.5 * 0.072)]),
        ([0.1 * math.e] * 3, {"rule": "damped"}, [1, math.exp(0.08), math.exp(0.16)]),
    ],
    ids=str,
)
def test_the_coefficients_course(tmp_path, kls, options, coefs):
    assert steered(tmp_path, kls, **options) == pytest.approx(coefs)


def test_verls_rule_counts_the_logged_responses_unless_it_is_told_their_number(tmp_path):
    module = play(tmp_path, [AdaptiveKL(rule="verl")], {"kl/ref": 9, "response/count": [500, None]}, kl_coef=1.0)
    assert module.kl_coef == pytest.approx(1.01)
    assert [AdaptiveKL(**given).required_metrics() for given in ({}, {"rule": "verl", "responses": 8})] == [
        ["kl/ref"]
    ] * 2


@pytest.mark.parametrize(("kl", "step", "factor"), [(9, 8, "4.3"), (0, 7, "0.21")])
def test_steering_is_an_event_each_time_that_it_adds_up_to_a_factor_of_four(tmp_path, kl, step, factor):
    steered(tmp_path, [kl] * 2 * step, kl_coef=0.1)
    reason = f"kl/ref is {kl} against a target of 0.1, so move kl_coef, by now by a factor of {factor}"
    assert told(tmp_path) == [
        (1, "steering begins, so hold kl/ref at 0.1 with kl_coef"),
        (step, reason),
        (2 * step, reason),
    ]


@pytest.mark.parametrize(("kl", "bound"), [(9, 10.0), (0, 1e-4)])
def test_pressing_against_a_bound_is_no_event(tmp_path, kl, bound):
    steered(tmp_path, [kl] * 9, kl_coef=bound)
    assert len(told(tmp_path)) == 1


@pytest.mark.parametrize(
    ("options", "targets", "events"),
    [
        ({}, [0.016, 0.011, 0.006, 0.004, 0.004], [2, 3, 4]),
        ({"min_target": 0.01}, [0.016, 0.011, 0.01, 0.01, 0.01], [2, 3]),
        ({"min_target": 1}, [0.016] * 5, []),
    ],
)
def test_the_target_is_lowered_down_to_a_floor(options, targets, events):
    controller = AdaptiveKL(0.016, lower_target_when="bad > 0", **options)
    controller.plan(0.0)
    assert trace(controller, "target", rows_of({"bad": [0, 1, 1, 1, 1]})) == (pytest.approx(targets), events)


def test_the_fall_in_the_kl_at_a_rollback_is_not_taken_for_a_trend(tmp_path):
    callbacks = [AdaptiveKL(), Rollback("kl/ref > 1", kl_factor=1)]
    module = play(tmp_path, callbacks, {"kl/ref": [9, 0.1]}, kl_coef=1.0)
    assert module.kl_coef == pytest.approx(module.coefs[1])
