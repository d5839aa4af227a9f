import math
import random

import pytest
import torch
from lightning.pytorch import Callback
from transformers import AutoModelForCausalLM

from lit_rlhf.callbacks import recommended
from lit_rlhf.cli.replay import read_callbacks
from lit_rlhf.conditions import LossSpike, Overfitting, Reading
from lit_rlhf.history.run import read_run
from lit_rlhf.report.diagnosis import diagnose
from lit_rlhf.tasks import TASKS
from tests.tasks.tasks import SUPERVISED, rows
from tests.tiny import ROOT, read_metrics

pytestmark = pytest.mark.slow


def alarms(condition, series):
    readings = (Reading(step, 0.5, values) for step, values in enumerate(series, 1))
    return [reading.step for reading in readings if condition.update(reading)]


def verdict(run):
    return diagnose(read_run(run.folder)).verdict.title


@pytest.mark.parametrize(("level", "scatter"), [(2.0, 0.05), (2.0, 0.5), (0.3, 0.3), (20.0, 4.0)])
def test_noise_and_one_hard_batch_are_no_spike(level, scatter):
    for seed in range(20):
        stream = random.Random(seed)
        losses = [abs(stream.gauss(level * (0.5 + math.exp(-step / 100)), scatter)) for step in range(500)]
        losses[200] = 10 * level
        assert alarms(LossSpike(), [{"train/loss": loss} for loss in losses]) == []


@pytest.mark.parametrize(
    ("losses", "first"),
    [
        ([2.0, 9, 9, 9], 4),
        ([2.0] * 30 + [math.nan] * 3, 33),
        ([2.0] * 30 + [2 + step / 200 for step in range(300)], 234),
    ],
)
def test_an_early_spike_a_nan_and_a_slow_climb_are_seen(losses, first):
    assert alarms(LossSpike(), [{"train/loss": loss} for loss in losses])[0] == first


def test_a_rising_validation_loss_is_overfitting_only_if_training_falls_and_accuracy_does_not_rise():
    def series(training, accuracies):
        names = ("val/loss", "train/loss", "val/accuracy")
        return [
            dict(zip(names, each, strict=True)) for each in zip([0.6, 0.5, 0.6, 0.7], training, accuracies, strict=True)
        ]

    assert alarms(Overfitting(), series([0.6, 0.4, 0.2, 0.1], [0.6, 0.7, 0.7, 0.7])) == [4]
    assert alarms(Overfitting(), series([0.6, 0.4, 0.2, 0.1], [0.6, 0.7, 0.75, 0.8])) == []
    assert alarms(Overfitting(), series([0.6, 0.4, 0.5, 0.6], [0.6, 0.7, 0.7, 0.7])) == []


class Wreck(Callback):
    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 14:
            list(module.parameters())[-1].mul_(-200)


@pytest.mark.parametrize("task", SUPERVISED)
def test_a_spike_is_rolled_back_or_else_diagnosed(train, task):
    options = {"data": {"train_files": rows(task, 64), "batch_size": 16}, "max_steps": 26}
    guarded, bare = (
        train(task, callbacks=[Wreck(), *recommended()], **options),
        train(task, callbacks=[Wreck()], **options),
    )

    (rollback,) = (event for event in guarded.events if event["action"] == "rollback")
    assert rollback["callback"] == "LossSpike" and rollback["restored_step"] < 14 < rollback["step"] <= 18
    assert guarded.column("train/loss")[-1] < guarded.column("train/loss")[0]
    assert (verdict(guarded), verdict(bare)) == ("Healthy after 1 rollback", "Loss spike")


def test_overfitting_ends_the_run_with_its_best_weights_or_else_is_diagnosed(train):
    data = {"train_files": rows("sft", 4), "val_files": rows("sft", 16, seed=1)}
    options = {"model": {"lr": 3e-3}, "data": data, "max_steps": 60, "val_check_interval": 4}
    guarded, bare = train("sft", callbacks=recommended(), **options), train("sft", **options)

    best = min((row for row in read_metrics(bare.folder) if row["val/loss"]), key=lambda row: float(row["val/loss"]))
    assert 0 < guarded.events[-1]["restored_step"] == int(best["step"]) < guarded.trainer.global_step < 60
    then = type(bare.module).load_from_checkpoint(bare.folder / "checkpoints/best").actor.lm.state_dict()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(guarded.folder / "policy").state_dict(), then)
    assert verdict(guarded) == verdict(bare) == "Overfitting"


def test_chosen_responses_that_grow_unlikely_get_an_sft_loss_or_else_are_diagnosed(train):
    """Sides that differ in one word are where DPO pushes both down."""
    pairs = [
        row | {"chosen": row["chosen"] + " a a a", "rejected": row["chosen"] + " a a a a a a"}
        for row in rows("dpo", 16)
    ]
    options = {"model": {"lr": 3e-3}, "data": {"train_files": pairs}, "max_steps": 40}
    guarded, bare = train("dpo", callbacks=recommended(), **options), train("dpo", **options)

    assert bare.column("train/chosen_log_ratio")[-1] < -0.5 < guarded.column("train/chosen_log_ratio")[-1]
    assert {event["callback"] for event in guarded.events} == {"AddSFTLoss"} and guarded.module.sft_coef > 0
    assert verdict(bare) == "Chosen responses unlikely" != verdict(guarded)


def test_a_run_that_stands_still_is_not_called_healthy(train):
    assert (
        verdict(train("sft", model={"lr": 0}, data={"val_files": rows("sft", seed=1)}, max_steps=10)) == "No learning"
    )


def test_the_presets_guard_every_supervised_task():
    supervised = TASKS.keys() - {"rl"}
    presets = [
        recommended(),
        *(read_callbacks([ROOT / f"callbacks/{name}.yaml"]) for name in ("recommended", "autopilot")),
    ]
    for callbacks in presets:
        tasks = {callback.name: set(callback.tasks) for callback in callbacks}
        assert tasks["LossSpike"] == tasks["Overfitting"] == supervised
