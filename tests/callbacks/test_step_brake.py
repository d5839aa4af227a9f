import math

import pytest
import torch

from lit_rlhf import Objective
from lit_rlhf.callbacks import (
    GradientGuard,
    StepBrake,
)
from tests.callbacks.plain import events_in
from tests.callbacks.scripted import Scripted, play, run


class ThreeUpdates(Scripted):
    """`script` gives the step KL before each update. It pays no heed to `halted`."""

    def training_step(self, iteration):
        for step_kl in self.script[iteration]:
            self.log("kl/step", float(step_kl))
            self.optimizers().zero_grad()
            self.manual_backward(-self.weight)
            self.optimizers().step()
            self.weights.append((self.weight.item(), self.objective.halted))


@pytest.mark.filterwarnings("error::lit_rlhf.errors.UsageWarning")
def test_it_drops_the_update_that_trips_it_and_the_rest_of_that_iteration_only(tmp_path):
    module = ThreeUpdates([[0.09, 0.11, 0], [0, 0, 0]], objective=Objective())
    module.automatic_optimization = False
    run(tmp_path, module, [StepBrake()], steps=2)

    assert module.weights == [(1, False), (1, True), (1, True), (2, False), (3, False), (4, False)]
    assert [event["action"] for event in events_in(tmp_path, "pause", "stop")] == ["pause"]
    assert not (tmp_path / "paused.ckpt").exists()


def test_it_can_save_and_end_the_run(tmp_path):
    module = play(tmp_path, [StepBrake(end_run=True)], {"kl/step": [0, 1, 0]})

    assert module.moves == [1, 0] and [event["step"] for event in events_in(tmp_path, "stop")] == [2]
    assert torch.load(tmp_path / "paused.ckpt", weights_only=True)["global_step"] == 2


def test_if_it_only_warns_it_neither_drops_nor_saves(tmp_path):
    module = play(tmp_path, [StepBrake(end_run=True, warn_only=True)], {"kl/step": [1, 0]})
    assert module.moves == [1, 1] and not (tmp_path / "paused.ckpt").exists()


def test_the_guard_sees_the_gradient_that_it_drops(tmp_path):
    play(tmp_path, [StepBrake(), GradientGuard()], {"kl/step": [1], "grad": math.nan})
    assert [event["action"] for event in events_in(tmp_path, "skip", "pause")] == ["skip", "pause"]
