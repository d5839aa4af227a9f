"""The callbacks that set or scale a float of the host."""

import pytest
import torch

from lit_rlhf import UsageError
from lit_rlhf.callbacks import (
    KLSchedule,
    Rollback,
    ScaleKL,
)
from tests.callbacks.scripted import Scripted, play, run, told


@pytest.mark.parametrize(
    ("options", "coefs", "remedy"),
    [
        ({}, [3, 6, 10, 10], "multiply kl_coef by 2"),
        ({}, [0, 0, 0, 0], "multiply kl_coef by 2"),
        ({}, [20, 20, 20, 20], "multiply kl_coef by 2"),
        ({"floor": 0.5}, [0, 0.5, 1, 2], "multiply kl_coef by 2, to 0.5 at least"),
        ({"factor": 0.5, "floor": 1}, [3, 1.5, 1, 1], "multiply kl_coef by 0.5, to 1 at least"),
    ],
    ids=str,
)
def test_scaling_keeps_between_floor_and_ceiling(tmp_path, options, coefs, remedy):
    module = play(tmp_path, [ScaleKL("bad > 0", **options)], {"bad": [1, 1, 1, 0]}, kl_coef=coefs[0])
    assert module.coefs == coefs and told(tmp_path) == [(step, f"bad is 1, above 0, so {remedy}") for step in (1, 2, 3)]


def test_a_schedule_writes_only_as_a_phase_begins_so_a_nudge_lasts_until_then(tmp_path):
    callbacks = [KLSchedule([(0.2, 0.5), (0.8, 0)]), ScaleKL("bad > 0")]
    assert play(tmp_path, callbacks, {"bad": [0, 1, 0, 0, 0]}, kl_coef=3.0).coefs == [3, 0.5, 1, 1, 0]


def test_controllers_may_overlap_if_they_move_different_coefficients_or_one_only_warns(tmp_path):
    callbacks = [KLSchedule([(0, 1)]), KLSchedule([(0, 2)], attribute="beta"), KLSchedule([(0, 3)], warn_only=True)]
    module = play(tmp_path, callbacks, {"loss": [0]}, kl_coef=0.0, beta=0.0)
    assert (module.kl_coef, module.beta) == (1, 2)


def test_a_coefficient_that_is_a_parameter_is_changed_in_place(tmp_path):
    module = Scripted(lambda step: {"bad": 1})
    module.kl_coef = coef = torch.nn.Parameter(torch.tensor(0.25))
    run(tmp_path, module, [ScaleKL("bad > 0")], steps=1)
    assert module.kl_coef is coef and coef == 0.5


@pytest.mark.parametrize(
    ("make", "attributes", "message"),
    [
        (lambda: ScaleKL("bad > 0"), {"kl_coef": None}, "needs a KL penalty, but kl_coef is None"),
        (lambda: ScaleKL("bad > 0"), {"kl_coeff": 0.1}, "does not exist. Did you mean 'kl_coeff'"),
        (lambda: Rollback("bad > 0", attribute="beta"), {}, "Scripted.beta, which does not exist"),
    ],
)
def test_a_missing_coefficient_is_named(make, attributes, message):
    with pytest.raises(UsageError, match=message):
        make().on_fit_start(None, Scripted(None, **attributes))
