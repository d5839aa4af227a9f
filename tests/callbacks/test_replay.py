import pytest

from lit_rlhf import UsageError
from lit_rlhf.callbacks import (
    AdaptiveKL,
    EarlyStop,
    KLSchedule,
    Rollback,
    Warn,
)
from lit_rlhf.callbacks.replay import replay
from lit_rlhf.conditions import Above, Collapse
from lit_rlhf.errors import UsageWarning
from tests.callbacks.scripted import rows_of


def events(callbacks, columns, first=1):
    rows = rows_of(columns)
    return [(e.step, e.callback, e.action) for e in replay(callbacks, list(enumerate(rows, first)), length=4)]


@pytest.mark.filterwarnings("error::lit_rlhf.errors.UsageWarning")
def test_it_ends_at_the_first_stop_or_rollback_which_comes_last_in_its_step():
    callbacks = [Rollback("bad > 1"), EarlyStop("bad > 1"), Warn("bad > 0")]
    assert events(callbacks, {"bad": [1, 2, 2]}) == [
        (1, "Warn", "warn"),
        (2, "Warn", "warn"),
        (2, "Rollback", "rollback"),
    ]


def test_phases_fall_on_the_same_steps_as_live_and_nothing_fires_before_training():
    callbacks = [KLSchedule([(0, 1), (0.5, 2)]), Warn(Above("bad", 0, end=0.25))]
    expected = [(1, "KLSchedule", "adjust"), (1, "Warn", "warn"), (3, "KLSchedule", "adjust")]
    assert events(callbacks, {"bad": [1] * 5}, first=0) == expected


def test_a_controller_needs_no_host_and_its_routine_steering_is_no_event():
    assert [step for step, *_ in events([AdaptiveKL(rule="verl", horizon=1, responses=1)], {"kl/ref": [9] * 9})] == [
        1,
        8,
    ]


def test_it_says_what_the_run_lacks():
    with pytest.warns(UsageWarning) as caught:
        events([Warn(["los > 1", Collapse("loss")])], {"loss": [0], "kl/ref": 0})
    assert [str(each.message) for each in caught] == [
        "Warn skips what depends on 'los', which this run lacks. Did you mean 'loss'?",
        "Warn cannot see lost diversity, as the run lacks response/distinct_2.",
    ]


def test_it_refuses_two_controllers_as_a_run_would():
    with pytest.raises(UsageError, match="both control kl_coef"):
        events([AdaptiveKL(), AdaptiveKL()], {"kl/ref": [0]})
