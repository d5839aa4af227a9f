"""What all callbacks share: their order, their state and their options."""

import gc
import weakref

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_rlhf import UsageError
from lit_rlhf.callbacks import (
    AdaptiveKL,
    DualClip,
    EarlyStop,
    EntropyBonus,
    GradientGuard,
    KLSchedule,
    Leash,
    LRBackoff,
    ReferenceReset,
    Rollback,
    ScaleKL,
    StepBrake,
    Warn,
)
from lit_rlhf.conditions import Above
from tests.callbacks.scripted import Scripted, play, run, told, trace


def test_the_brake_and_then_the_rollback_run_behind_the_other_judges_and_before_all_that_follows(tmp_path):
    class Saver(ModelCheckpoint):
        def on_rollback(self, *_):
            """It listens, but is no judge."""

    back, brake, warn, recorder, saver = Rollback("a > 1"), StepBrake("a > 1"), Warn("a > 1"), Callback(), Saver()
    module = Scripted(lambda step: {"a": 0})
    run(tmp_path, module, [back, brake, warn, recorder, saver], steps=1, enable_checkpointing=True)
    assert module.trainer.callbacks == [warn, brake, back, recorder, saver]


def test_a_rollback_trims_the_others_history(tmp_path):
    watcher = Warn("bad > 9")
    play(tmp_path, [Rollback("bad > 3", calm=1, every_steps=2), watcher], {"bad": [1, 2, 3, 4, 0]})
    assert watcher.conditions[0].values() == [1, 2, 0]


def test_of_two_rollbacks_the_second_does_not_judge_the_weights_that_the_first_abandoned(tmp_path):
    play(tmp_path, [Rollback("bad > 0"), Rollback("bad > 0")], {"bad": [1]})
    assert len(told(tmp_path)) == 1


def test_a_decision_before_a_step_is_filed_under_that_step(tmp_path):
    play(tmp_path, [KLSchedule([(0.5, 1)])], {"loss": [0, 0]}, kl_coef=0.0)
    assert told(tmp_path) == [(2, "the phase from 50% of the run begins, so set kl_coef to 1")]


def test_a_condition_keeps_its_history_over_a_resume_that_changes_its_limit_but_not_its_metric():
    before, after = LRBackoff(["a > 0", "b > 0"]), LRBackoff(["a > 5", "c > 0"])
    trace(before, "scale", [{"a": 1, "b": 2}])
    after.load_state_dict(before.state_dict())
    assert [condition.values() for condition in after.conditions] == [[1], []] and after.scale == 0.5


def test_the_key_of_its_state_counts_only_namesakes_of_its_class(tmp_path):
    callbacks = [Warn("a > 1", name="one"), Warn("a > 1"), GradientGuard(name="Warn"), Warn("a > 1")]
    play(tmp_path, callbacks, {"a": [0]})
    assert [each.state_key for each in callbacks] == [
        "Warn(one, 0)",
        "Warn(Warn, 0)",
        "GradientGuard(Warn, 0)",
        "Warn(Warn, 1)",
    ]


def test_it_keeps_its_state_with_the_same_trainer_and_starts_afresh_with_another(tmp_path):
    backoff = LRBackoff("bad > 0")
    module = Scripted(lambda step: {"bad": 1})
    run(tmp_path, module, [backoff], steps=1)
    module.trainer.fit_loop.max_epochs = 2
    module.trainer.fit(module, range(1))
    assert module.moves == [1, 0.5]

    assert play(tmp_path, [backoff], {"bad": [0]}).moves == [1] and backoff.conditions[0].values() == [0]


@pytest.mark.parametrize("kind", [EarlyStop, Leash, LRBackoff, Rollback, ScaleKL, StepBrake, Warn, ReferenceReset])
def test_one_that_could_never_act_is_refused(kind):
    with pytest.raises(UsageError, match=f"{kind.__name__} needs .*`when`"):
        kind(when=[])


@pytest.mark.parametrize(
    ("kind", "option", "allowed", "refused"),
    [
        (AdaptiveKL, "rule", "verl", "pid"),
        (AdaptiveKL, "target", 9, 0),
        (AdaptiveKL, "responses", 1, 0),
        (AdaptiveKL, "max_coef", 1e-4, 1e-5),
        (AdaptiveKL, "damping", 0, -1),
        (AdaptiveKL, "warmup", 0.9, 1),
        (DualClip, "bound", 1.1, 1),
        (EarlyStop, "mode", "max", "low"),
        (EarlyStop, "calm", 1, 0),
        (EntropyBonus, "coef", 9, 0),
        (GradientGuard, "on_spike", "skip", "drop"),
        (GradientGuard, "limit", 0.1, 0),
        (Leash, "drift", 9, 0),
        (Leash, "shorten", 1, 1.1),
        (Leash, "ease", 1, 0.9),
        (Leash, "kl_floor", 0, -1),
        (LRBackoff, "factor", 1, 2),
        (LRBackoff, "aim", 9, 0),
        (ReferenceReset, "every", 1, 0),
        (Rollback, "retries", 0, -1),
        (Rollback, "lr_factor", 1, 0),
        (Rollback, "storage", "disk", "cloud"),
        (ScaleKL, "factor", 0.5, 0),
        (ScaleKL, "floor", 10, 11),
    ],
)
def test_an_option_out_of_range_is_named(kind, option, allowed, refused):
    when = {} if kind in (AdaptiveKL, GradientGuard) else {"when": "a > 1"}
    kind(**when, **{option: allowed})
    with pytest.raises(UsageError, match=option):
        kind(**when, **{option: refused})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: KLSchedule([]), "at least one phase"),
        (lambda: KLSchedule([(0, 1), (0.5, -1)]), "coefficient must be 0 or more"),
        (lambda: KLSchedule([(0.5, 1), (0.2, 1)]), "shares of the run"),
        (lambda: Rollback("a > 1", every_steps=1, every_epochs=1), "not both"),
        (lambda: GradientGuard(on_spike="skip", keep_clipping=True), "Choose one"),
        (lambda: EarlyStop("a > 1", mode="min"), "name a metric as `best`"),
    ],
)
def test_options_that_do_not_fit_together_are_refused(make, message):
    with pytest.raises(UsageError, match=message):
        make()


def test_an_option_that_needs_a_condition_warns_without_one(usage_warnings):
    AdaptiveKL(min_target=0.01, lower_target_when="a > 1"), EntropyBonus(when="a > 1", duration=2)
    assert usage_warnings() == []
    AdaptiveKL(min_target=0.01), EntropyBonus(duration=2)
    assert [warning.split()[0] for warning in usage_warnings()] == ["min_target", "duration"]


def test_the_brake_runs_before_the_rollback_with_no_other_callback(tmp_path):
    back, brake = Rollback("a > 1"), StepBrake("a > 1")
    assert play(tmp_path, [back, brake], {"a": [0]}).trainer.callbacks == [brake, back]


def test_one_condition_with_a_window_is_enough_to_need_the_runs_length(tmp_path):
    with pytest.raises(UsageError, match="works by shares of the run"):
        module = Scripted(lambda step: {"a": 0})
        run(tmp_path, module, [Warn(["a > 1", Above("a", 2, end=0.5)]), EarlyStop("a < 1")], max_epochs=-1)


def test_those_that_are_kept_for_another_run_let_go_of_this_ones_weights_before_it_loads_its_own(tmp_path):
    never = "grad > 9"
    callbacks = [GradientGuard(), Rollback(never), LRBackoff(never), EarlyStop(never, best="grad"), ScaleKL(never)]
    callbacks += [StepBrake(never), AdaptiveKL(monitor="grad")]
    first = weakref.ref(play(tmp_path, list(callbacks), {"grad": [1]}, kl_coef=0.1).weight)

    def configure_model():
        gc.collect()
        alive.append(first() is not None)

    alive = []
    play(tmp_path, list(callbacks), {"grad": [1]}, kl_coef=0.1, configure_model=configure_model)
    assert alive == [False]
