"""Each callback in a real RLHF run: it changes what it should, and nothing while its condition is quiet."""

import functools
import math

import pytest
import torch
from lightning.pytorch import Callback
from transformers import AutoModelForCausalLM

from benchmarks.kl_control import RIGHT_COEF, kl_curve, settling_time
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
from lit_rlhf.conditions import Above, Spike
from tests.tiny import PROMPTS, CrashAt, CrashError, Gradients, Run, read_metrics

pytestmark = pytest.mark.slow

SETTINGS = {
    "model": {"actor_lr": 3e-3, "critic_lr": 1e-3, "mini_batches": 2, "update_epochs": 2},
    "data": {"samples_per_prompt": 4},
    "max_steps": 4,
    "enable_checkpointing": False,
}
NEVER, ALWAYS = "kl/ref > 1000", "response/count > 0"
CONDITIONAL = [DualClip, EarlyStop, EntropyBonus, Leash, LRBackoff, ReferenceReset, Rollback, ScaleKL, StepBrake]


def at_step(step):
    return Above("step", step - 0.5, cooldown=1000)


def eager(kind, **options):
    """One that acts from the first step."""
    if kind in CONDITIONAL:
        return kind(when=ALWAYS, **options | {DualClip: {"bound": 1.01}, Leash: {"drift": 1e-3}}.get(kind, {}))
    special = {AdaptiveKL: {"target": 1e-4}, KLSchedule: {"phases": [(0, 0.5)]}, GradientGuard: {"limit": 1e-3}}
    return kind(**special[kind], **options)


@pytest.fixture(scope="module")
def bare(tmp_path_factory, tiny):
    return Run(tmp_path_factory.mktemp("bare"), tiny(), **SETTINGS)


def same_weights(first, second):
    return all(map(torch.equal, first.weights().values(), second.weights().values()))


@pytest.mark.parametrize(
    "make",
    [
        *(functools.partial(kind, when=NEVER) for kind in (*CONDITIONAL, Warn)),
        GradientGuard,
        functools.partial(AdaptiveKL, start=0.9),
        functools.partial(KLSchedule, [(0.9, 1.0)]),
    ],
    ids=lambda make: getattr(make, "func", make).__name__,
)
def test_a_quiet_callback_leaves_the_run_bit_identical(fit, bare, make):
    run = fit(callbacks=[make()], **SETTINGS)

    assert same_weights(bare, run) and run.events == []
    assert read_metrics(run.folder, without_times=True) == read_metrics(bare.folder, without_times=True)


@pytest.mark.parametrize("kind", [*CONDITIONAL, AdaptiveKL, KLSchedule, GradientGuard])
def test_it_changes_the_run_and_says_why_unless_it_only_warns(fit, bare, kind):
    acting = fit(callbacks=[eager(kind)], **SETTINGS)
    warning = fit(callbacks=[eager(kind, warn_only=True)], **SETTINGS)

    assert not same_weights(bare, acting) and same_weights(bare, warning)
    assert acting.events[0]["callback"] == kind.__name__ and ", so " in acting.events[0]["reason"]
    assert {event["action"] for event in warning.events} == {"warn"}


def test_the_entropy_bonus_adds_the_entropys_gradient(fit):
    def first_gradient(coef):
        recorder = Gradients()
        fit(callbacks=[recorder, *([EntropyBonus(coef)] if coef else [])], **SETTINGS | {"max_steps": 1})
        return torch.cat([grad.flatten() for grad in recorder.updates[0].values()])

    none, once, twice = map(first_gradient, (0, 0.1, 0.2))

    assert (once - none).norm() > 0.01
    torch.testing.assert_close(twice - none, 2 * (once - none), atol=1e-6, rtol=1e-3)


def test_the_entropy_bonus_keeps_entropy_up_and_can_lapse(fit, bare):
    run = fit(callbacks=[EntropyBonus(2.0, when=at_step(1), duration=2)], **SETTINGS)

    assert [bool(row["actor/entropy_loss"]) for row in read_metrics(run.folder)] == [False, True, True, False]
    assert run.column("actor/entropy")[-1] > bare.column("actor/entropy")[-1]


@pytest.mark.parametrize(("factor", "coef"), [(2.0, 0.05), (1.0, 0.5)])
def test_a_rollback_that_undoes_a_climb_in_entropy_cuts_the_bonus(fit, factor, coef):
    class Climbs(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.log("climbing", factor**trainer.global_step)

    bonus = EntropyBonus(0.5, monitor="climbing")
    fit(callbacks=[Climbs(), bonus, Rollback(at_step(2))], **SETTINGS | {"max_steps": 2})
    assert bonus.coef == pytest.approx(coef)


def test_the_leashs_penalty_has_the_gradient_of_a_kl_penalty_in_the_loss(fit):
    def first_gradient(kl_coef, leash_coef):
        recorder, leash = Gradients(), Leash(NEVER)
        leash.coef = leash_coef
        model = {"algorithm": "grpo", "kl_coef": kl_coef}
        fit(callbacks=[recorder, leash], **SETTINGS | {"model": model, "max_steps": 1})
        return torch.cat([grad.flatten() for grad in recorder.updates[0].values()])

    leashed = first_gradient(0.1, 0.4)
    torch.testing.assert_close(leashed, first_gradient(0.5, 0.0), atol=1e-6, rtol=1e-4)
    assert (leashed - first_gradient(0.1, 0.0)).norm() > 0.01


def test_the_leash_lifts_a_coefficient_of_zero(fit):
    lifted = fit(callbacks=[Leash(at_step(2))], **SETTINGS | {"model": {"kl_coef": 0}})
    assert lifted.column("kl/coef") == pytest.approx([0, 0, 0.02, 0.02]) and len(lifted.column("actor/leash_loss")) == 2


@pytest.mark.parametrize("kind", [LRBackoff, Rollback])
def test_a_cut_can_spare_the_critic(fit, kind):
    run = fit(callbacks=[kind(at_step(1), policy_only=True)], **SETTINGS | {"max_steps": 2})
    assert run.column("actor/lr") + run.column("critic/lr") == pytest.approx([3e-3, 1.5e-3, 1e-3, 1e-3])


def test_the_brake_drops_the_update_that_trips_it_and_the_rest(fit):
    run = fit(callbacks=[StepBrake("kl/step > 1e-6")], **SETTINGS)

    assert [(event["step"], event["action"]) for event in run.events] == [(step, "pause") for step in (1, 2, 3, 4)]
    assert [int(next(iter(optimizer.state.values()))["step"]) for optimizer in run.trainer.optimizers] == [4, 4]


class Poison(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_step == 1:
            optimizer.param_groups[0]["params"][0].grad[0, 0] = math.nan


def test_a_non_finite_gradient_is_never_applied(fit):
    with pytest.raises(UsageError, match="diverged"):
        fit(callbacks=[Poison()], **SETTINGS)
    run = fit(callbacks=[Poison(), GradientGuard()], **SETTINGS)

    assert [(event["step"], event["action"]) for event in run.events] == [(2, "skip")] * 8
    assert run.column("kl/step")[1] < 1e-9 and all(tensor.isfinite().all() for tensor in run.weights().values())


def test_the_guard_can_switch_clipping_on_for_good(fit):
    recorder = Gradients()
    run = fit(callbacks=[GradientGuard(None, limit=0.5, clip_to=0.01, keep_clipping=True), recorder], **SETTINGS)

    norms = [float(torch.nn.utils.get_total_norm(update.values())) for update in recorder.updates[::2]]
    assert norms == pytest.approx([0.01] * 16, rel=1e-3) and len(run.events) <= 2


def test_a_rollback_restores_the_engine_too_and_changes_what_failed(fit):
    run = fit(callbacks=[Rollback(at_step(2))], **SETTINGS | {"model": SETTINGS["model"] | {"kl_coef": 0}})

    assert run.column("kl/ref")[1] > 0.01 and run.column("kl/ref")[2] == pytest.approx(0, abs=1e-6)
    assert max(run.column("kl/engine")) < 1e-8
    assert run.column("kl/coef") == pytest.approx([0, 0, 0.02, 0.02])
    assert run.column("actor/lr") == pytest.approx([3e-3, 3e-3, 1.5e-3, 1.5e-3])


@pytest.mark.parametrize(
    ("callback", "step"),
    [
        (Rollback(at_step(4), retries=0, calm=1, every_steps=2), 2),
        (EarlyStop(at_step(4), best="step", calm=1), None),
        (EarlyStop([Above("reward/score", -1, start=0.7)]), None),
        (EarlyStop(at_step(4), best="actor/entropy", mode="min", calm=1), 2),
    ],
    ids=["rollback", "goal", "good_enough", "best_healthy"],
)
def test_what_a_stop_leaves_in_policy(fit, callback, step):
    stopped = fit(callbacks=[callback], **SETTINGS | {"max_steps": 4})
    expected = fit(**SETTINGS | {"max_steps": step or 4}).weights()

    assert (stopped.events[-1]["step"], stopped.events[-1]["action"]) == (4, "stop")
    for name, tensor in AutoModelForCausalLM.from_pretrained(stopped.folder / "policy").state_dict().items():
        assert torch.equal(tensor, expected[f"actor.lm.{name}"])


def test_a_reference_reset_brings_the_kl_to_zero(fit):
    drift = fit(callbacks=[ReferenceReset(every=2)], **SETTINGS).column("kl/ref")
    assert [abs(kl) < 1e-6 for kl in drift] == [True, False, True, False]


def test_a_rollback_takes_a_later_reference_with_it(fit):
    drift = fit(callbacks=[Rollback(at_step(3)), ReferenceReset(when=at_step(2))], **SETTINGS).column("kl/ref")
    assert drift[3] == pytest.approx(0, abs=1e-6)


@pytest.mark.usefixtures("tiny")  # as it builds a model, benchmarks.mutations must leave it out
def test_a_coefficient_a_hundred_times_too_low_is_brought_to_hold_the_target(tmp_path):
    assert settling_time(kl_curve(tmp_path, RIGHT_COEF / 100, iterations=110)) < 100


def test_a_warm_up_hands_over_a_value_and_the_target_has_a_floor(fit):
    controller = AdaptiveKL(0.02, warmup=0.4, lower_target_when=ALWAYS, target_step=0.008, min_target=0.01)
    run = fit(callbacks=[controller], **SETTINGS | {"max_steps": 5})

    assert run.column("kl/coef")[:3] == pytest.approx([0, 0, 0.05])
    assert [event["reason"].split()[-1] for event in run.events if "lower" in event["reason"]] == ["0.012", "0.01"]


@pytest.mark.parametrize(
    ("callback", "model", "message"),
    [
        (Warn("kl/reff > 1"), {}, "never logged. Did you mean 'kl/ref'"),
        (Warn("val/score < 0"), {}, "'val/score', which is never logged"),
        (AdaptiveKL(), {"use_reference": False}, "needs a KL penalty"),
    ],
)
def test_a_mistake_ends_the_run_at_its_first_step(fit, tmp_path, callback, model, message):
    with pytest.raises(UsageError, match=message):
        fit(folder=tmp_path / "run", model=model, callbacks=[callback], max_steps=1000)
    assert not (tmp_path / "run/rollouts/step_000002.jsonl").exists()


def everything():
    return [
        Rollback([at_step(5), at_step(8)], calm=1, every_steps=2),
        KLSchedule([(0, 0.1)], end=0.2),
        AdaptiveKL(0.01, start=0.2, lower_target_when=Spike("kl/ref", 1.5)),
        EntropyBonus(when=at_step(2), target=2.7),
        DualClip(1.1, when=at_step(3)),
        LRBackoff(at_step(3), recover_after=4, aim=1e-3, recover_below=1),
        Leash(at_step(2), shorten_when=at_step(4)),
        ReferenceReset(every=3),
        GradientGuard(spike_factor=1.2, spike_floor=0),
        StepBrake("kl/step > 0.05"),
        EarlyStop(at_step(9), best="val/score", calm=2),
    ]


LONG = SETTINGS | {"max_steps": 10, "enable_checkpointing": True, "val_check_interval": 2}
LONG["data"] = SETTINGS["data"] | {"val_files": PROMPTS}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny):
    return Run(tmp_path_factory.mktemp("unbroken"), tiny(), callbacks=everything(), **LONG)


@pytest.mark.parametrize("crash", [4, 5, 8])
def test_all_of_them_survive_a_resume(fit, tmp_path, unbroken, crash):
    with pytest.raises(CrashError):
        fit(
            folder=tmp_path / "run", callbacks=[*everything(), CrashAt(crash)], **LONG | {"checkpoint_every": crash - 1}
        )
    resumed = fit(folder=tmp_path / "run", callbacks=everything(), ckpt_path="last", **LONG)

    assert {event["action"] for event in unbroken.events} >= {"adjust", "rollback", "stop"}
    assert resumed.events == unbroken.events and same_weights(unbroken, resumed)
    assert read_metrics(resumed.folder, without_times=True) == read_metrics(unbroken.folder, without_times=True)


def test_their_order_does_not_matter(fit, unbroken):
    run = fit(callbacks=everything()[::-1], **LONG)
    assert same_weights(unbroken, run) and run.column("kl/coef") == unbroken.column("kl/coef")
