from types import SimpleNamespace

import pytest

from lit_rlhf.callbacks import (
    Rollback,
    rollback,
)
from lit_rlhf.callbacks.hooks import snapshots
from lit_rlhf.conditions import Above, Plateau
from tests.callbacks.scripted import Scripted, play, run, told


def bad_at(*steps, **options):
    return Scripted(lambda step: {"bad": step in steps}, **options)


def test_each_retry_is_gentler_and_the_alarm_after_the_last_ends_the_run(tmp_path):
    module = play(tmp_path, [Rollback("bad > 0")], {"bad": [1, 0] * 5}, kl_coef=0.0)

    assert module.coefs == [0, 0.02, 0.02, 0.04, 0.04, 0.08, 0.08]
    assert module.weights == [0, 0, -0.5, 0, -0.25, 0, -0.125] and module.weight == 0
    assert [reason.removeprefix("bad is 1, above 0, ") for _, reason in told(tmp_path)[2:]] == [
        "so go back to the weights of step 0, with the learning rate at 0.125 of its schedule "
        "and kl_coef at 0.08 (retry 3 of 3)",
        "with all 3 retries used, so end the run with the weights of step 0",
    ]


def test_it_never_raises_the_coefficient_above_ten(tmp_path):
    assert play(tmp_path, [Rollback("bad > 0")], {"bad": [1]}, kl_coef=7.0).kl_coef == 10


def test_if_it_only_warns_it_uses_no_retries_and_takes_no_snapshots(tmp_path):
    watcher = Rollback("bad > 0", retries=0, every_steps=1, storage="disk", warn_only=True)
    assert play(tmp_path, [watcher], {"bad": [1, 1]}).moves == [1, 1] and watcher.used == 0
    assert {reason for _, reason in told(tmp_path)} == {
        "bad is 1, above 0; without warn_only it would go back to the healthy weights"
    }


@pytest.mark.parametrize(
    ("bad", "healthy", "storage"),
    [(4, 0, "disk"), (10, 0, "memory"), (11, 5, "memory"), (11, 5, "disk"), (15, 5, "memory"), (16, 10, "disk")],
)
def test_a_snapshot_is_healthy_only_after_calm_steps(tmp_path, bad, healthy, storage):
    assert run(tmp_path, bad_at(bad), [Rollback("bad > 0", every_steps=5, storage=storage)], steps=bad) == healthy
    assert f"weights of step {healthy}," in told(tmp_path)[0][1] and not list(tmp_path.glob("snapshots/*/*"))


@pytest.mark.parametrize(("bad", "healthy"), [(5, 0), (6, 4), (9, 4), (10, 8)])
def test_snapshots_by_epoch(tmp_path, bad, healthy):
    callback = Rollback("bad > 0", calm=1, every_epochs=2, retries=0)
    assert run(tmp_path, bad_at(bad), [callback], steps=2, max_epochs=5) == healthy


@pytest.mark.parametrize(("seconds", "pace", "healthy"), [(0.1, 0, 6), (0.11, 0, 2), (5, 500, 6), (5, 200, 2)])
def test_a_snapshot_waits_until_it_costs_half_a_per_cent_of_the_time(tmp_path, monkeypatch, seconds, pace, healthy):
    module = bad_at(9)
    monkeypatch.setattr(snapshots.SnapshotStore, "seconds", property(lambda _: seconds, lambda *_: None), raising=False)
    monkeypatch.setattr(rollback, "time", SimpleNamespace(perf_counter=lambda: 1e6 + pace * module.global_step))
    assert run(tmp_path, module, [Rollback("bad > 0", calm=2)], steps=9) == healthy


def test_a_breach_that_has_not_fired_yet_voids_the_candidate_snapshot_and_defers_the_next(tmp_path):
    callback = Rollback(Above("bad", 0, patience=2), calm=2, every_steps=1)
    assert run(tmp_path, bad_at(2, 6, 7), [callback], steps=7) == 3


def test_after_a_rollback_the_next_snapshot_waits_a_whole_interval(tmp_path):
    assert run(tmp_path, bad_at(1, 6), [Rollback("bad > 0", calm=1, every_steps=3)], steps=6) == 4


@pytest.mark.parametrize(("bad", "healthy"), [(4, 0), (5, 1), (9, 5)])
def test_where_validation_is_watched_a_snapshot_must_pass_one_too(tmp_path, bad, healthy):
    module = bad_at(bad, validation=lambda step: {"val": 0.0})
    callback = Rollback(["bad > 0", Above("val", 0, optional=True)], calm=1, every_steps=1, retries=0)
    assert run(tmp_path, module, [callback], val_check_interval=4) == healthy


def test_a_snapshot_waits_for_no_metric_that_is_absent_or_cannot_show_harm(tmp_path):
    when = ["bad > 0", Above("absent", 0, optional=True), Plateau("val", 9)]
    module = bad_at(3, validation=lambda step: {"val": 0.0})
    assert run(tmp_path, module, [Rollback(when, calm=1, every_steps=1, retries=0)], steps=4) == 1


def test_the_weights_that_a_validation_has_just_passed_need_no_second_one(tmp_path):
    module = bad_at(6, validation=lambda step: {"val": 0.0})
    callback = Rollback(["bad > 0", "val > 0"], calm=1, every_steps=4, retries=0)
    assert run(tmp_path, module, [callback], val_check_interval=4) == 4


def test_another_callbacks_rollback_takes_its_later_snapshots_too(tmp_path):
    callbacks = [Rollback("bad > 1", calm=1, every_steps=1), Rollback("bad > 0", every_steps=99)]
    assert play(tmp_path, callbacks, {"bad": [0, 0, 0, 1, 2, 0]}).clocks == [0, 1, 2, 3, 0, 0]


def test_after_its_stop_it_is_silent_though_the_trainer_goes_on(tmp_path):
    run(tmp_path, bad_at(1, 2), [Rollback("bad > 0", retries=0)], steps=3, min_epochs=1)
    assert len(told(tmp_path)) == 1
