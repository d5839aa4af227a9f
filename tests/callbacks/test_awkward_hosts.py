"""Hosts and mixes in which a healthy snapshot is easy to get wrong."""

import math

import pytest
import torch

from lit_rlhf import UsageError
from lit_rlhf.callbacks import EarlyStop, GradientGuard, Rollback, ScaleKL, StepBrake
from lit_rlhf.conditions import Plateau, Spike
from lit_rlhf.history.reading import read_history
from tests.callbacks.plain import events_in
from tests.callbacks.scripted import Scripted, run
from tests.tiny import ROOT


def test_no_snapshot_is_healthy_before_the_first_validation_that_is_watched(tmp_path):
    module = Scripted(lambda step: {"loss": 1}, lambda step: {"val_loss": 1.0 + step})
    assert run(tmp_path, module, [Rollback(["loss > 50", "val_loss > 10"])]) == 0


def test_nan_is_not_calm(tmp_path):
    module = Scripted(lambda step: {"loss": 1 if step < 8 else math.nan, "kl": step})
    assert run(tmp_path, module, [Rollback(["loss < 0", "kl > 19"], every_steps=5)]) == 0
    assert run(tmp_path, module, [Rollback(Spike("loss"), retries=0)]) == 0


def test_rollback_leaves_what_early_stop_delivered(tmp_path):
    module = Scripted(lambda step: {"score": step if step < 12 else 0})
    assert run(tmp_path, module, [Rollback("score < 0.5", every_steps=99), EarlyStop("score < 0.5", best="score")]) == 8


def test_a_plateau_does_not_deliver_a_hacked_policy(tmp_path):
    history = dict(read_history(ROOT / "tests/data/sentiment-hacked.csv"))
    stop = EarlyStop(Plateau("reward/score", readings=5), best="reward/score")

    delivered = history[run(tmp_path, Scripted(history.get), [stop], steps=45)]

    assert delivered["response/distinct_2"] > 0.85 and delivered["reward/score"] > 0.8


@pytest.mark.parametrize("callback", [Rollback("step > 3", retries=0), EarlyStop("step > 3", best="zero", calm=9)])
def test_a_stop_that_min_epochs_defers_still_delivers_the_healthy_weights(tmp_path, callback):
    assert run(tmp_path, Scripted(lambda step: {"step": step, "zero": 0}), [callback], min_epochs=1) <= 3


def test_twins_keep_their_state_apart_and_a_new_trainer_starts_afresh(tmp_path):
    twins = [Rollback("loss > 1"), Rollback("loss > 99"), GradientGuard()]
    for _ in range(2):
        run(tmp_path, Scripted(lambda step: {"loss": 2 * (step == 3)}), twins)
        assert (twins[0].used, twins[0].lr_scale, twins[1].used) == (1, 0.5, 0)
    assert twins[0].state_key != twins[1].state_key


def test_a_coefficient_in_a_buffer_goes_on_rising(tmp_path):
    module = Scripted(lambda step: {"loss": 2 * (step in (2, 3))})
    module.register_buffer("kl_coef", torch.tensor(0.25))
    run(tmp_path, module, [Rollback("loss > 1")])
    assert module.kl_coef == 1


def test_a_name_that_ends_in_step_is_another_metric(tmp_path):
    module = Scripted(lambda step: {"kl": 1, "kl_step": 0})
    module.kl_coef = 0.5
    run(tmp_path, module, [ScaleKL("kl > 0.5")], steps=2)
    assert module.kl_coef == 2


def test_the_last_epochs_own_metric_is_judged(tmp_path):
    class Late(Scripted):
        def on_train_epoch_end(self):
            self.log("loss", 99.0)

    assert run(tmp_path, Late(lambda step: {}), [Rollback("loss > 50")]) == 0


def test_a_brake_that_sees_its_metric_too_late_says_so(tmp_path):
    class Late(Scripted):
        def on_train_batch_end(self, *_):
            self.log("kl/step", 1.0)

    with pytest.warns(UserWarning, match="cannot act on 'kl/step'"):
        run(tmp_path, Late(lambda step: {}), [StepBrake()], steps=1)


def test_a_sparse_gradient_is_clipped(tmp_path):
    module = Scripted(lambda step: {})
    module.table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    module.training_step = lambda _: module.table(torch.tensor([1, 1])).sum()
    run(tmp_path, module, [GradientGuard(limit=1.0)], steps=1)

    assert module.table.weight.flatten().tolist() == pytest.approx([0, -1, 0])
    assert "is 2, above 1" in events_in(tmp_path, "adjust")[0]["reason"]


def test_a_lazy_layer_is_refused(tmp_path):
    module = Scripted(lambda step: {"loss": 1})
    module.layer = torch.nn.LazyLinear(1)
    with pytest.raises(UsageError, match="lazy layer"):
        run(tmp_path, module, [Rollback("loss > 50")])
