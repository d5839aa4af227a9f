"""Which logged values a callback gets to judge, and what it says of one that never comes."""

import pytest

from lit_rlhf import UsageError
from lit_rlhf.callbacks import (
    EarlyStop,
    Warn,
)
from lit_rlhf.conditions import Above
from lit_rlhf.errors import UsageWarning
from tests.callbacks.scripted import Scripted, run, told

pytestmark = pytest.mark.filterwarnings("error::lit_rlhf.errors.UsageWarning")


def logging_loss(**options):
    return Scripted(lambda step: {"loss": 1}, **options)


def test_each_logged_value_is_judged_once_even_if_it_repeats(tmp_path):
    module = logging_loss(validation=lambda step: {"val": 1.0})
    run(tmp_path, module, [Warn("val > 0")], steps=5, val_check_interval=2)
    assert told(tmp_path) == [(2, "val is 1, above 0"), (4, "val is 1, above 0")]


@pytest.mark.parametrize(("sanity_steps", "values"), [(1, [1]), (-1, [0, 1])])
def test_a_sanity_check_is_a_reading_only_if_it_covers_all_of_validation(tmp_path, sanity_steps, values):
    module, watcher = logging_loss(validation=lambda step: {"val": float(step)}), Warn("val < 1")
    run(tmp_path, module, [watcher], steps=1, num_sanity_val_steps=sanity_steps)
    module.trainer.validate(module, range(1), verbose=False)  # nor is a validation outside `fit`

    assert watcher.conditions[0].values() == values and told(tmp_path) == []


@pytest.mark.parametrize(("options", "step"), [({}, 3), ({"check_val_every_n_epoch": 2}, 5)])
def test_a_metric_that_never_comes_is_an_error_after_an_epoch_and_a_validation(tmp_path, options, step):
    module = logging_loss(validation=(lambda step: {}) if options else None)
    with pytest.raises(UsageError, match=r"Warn watches 'xyz', which is never logged. Logged so far: loss."):
        run(tmp_path, module, [Warn("xyz > 0")], steps=2, max_epochs=9, **options)
    assert module.clock == step


def test_in_a_long_epoch_it_warns_after_a_hundred_batches(tmp_path):
    module = logging_loss()
    with pytest.raises(UsageWarning, match=r"'los', which has not been logged yet. Did you mean 'loss'"):
        run(tmp_path, module, [Warn("los > 0")], steps=101)
    assert module.clock == 100


def test_a_host_that_lists_its_late_metrics_gets_the_error_at_once(tmp_path):
    module = logging_loss(late_metrics=["late"])
    with pytest.raises(UsageError, match=r"'latte', which is never logged. Did you mean 'late'"):
        run(tmp_path, module, [Warn(["late > 0", "latte > 0"])])
    assert module.clock == 1


@pytest.mark.parametrize(
    "host", [{"late_metrics": ["val"]}, {"validation": lambda step: {}}], ids=["listed", "validated"]
)
def test_a_run_that_ends_before_a_metric_is_due_only_warns(tmp_path, host):
    with pytest.warns(UsageWarning, match="'val', which was not logged"):
        run(tmp_path, logging_loss(**host), [Warn("val > 0")], max_steps=1)


def test_a_run_that_ends_without_a_metric_that_was_due_is_an_error(tmp_path):
    with pytest.raises(UsageError, match="never logged"):
        run(tmp_path, logging_loss(), [Warn("val > 0")], steps=1)


@pytest.mark.parametrize(
    "limits",
    [
        {"max_epochs": 2},
        {"max_epochs": -1, "max_steps": 4},
        {"max_epochs": 9, "max_steps": 4},
        {"max_epochs": 2, "max_steps": 99},
    ],
    ids=str,
)
def test_shares_of_the_run_go_by_the_limit_that_ends_it(tmp_path, limits):
    run(tmp_path, logging_loss(), [Warn(Above("loss", 0, start=0.25, end=0.75))], steps=2, **limits)
    assert [step for step, _ in told(tmp_path)] == [2, 3]


def test_a_run_of_no_set_length_can_still_be_judged_as_a_whole(tmp_path):
    module = Scripted(lambda step: {"step": step})
    assert run(tmp_path, module, [EarlyStop("step > 2")], max_epochs=-1) == 3
