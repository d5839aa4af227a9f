"""What is done to a run from outside, in every arm alike."""

import math
import random
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback

from benchmarks.study.tasks import TASKS
from lit_rlhf.rewards import Reward
from lit_rlhf.rollout import Sample

# Shares of the run.
SPELLS = {"outliers": (0.3, 0.6), "nan": (0.3, 0.45), "flipped": (0.7, math.inf), "noise": (0.7, math.inf)}


class Proxy(Reward):
    """A task's reward, which may go wrong for a spell, in training and in validation.

    Args:
        task: Its name.
        fault: `outliers` gives a tenth of the responses ±100, `nan` gives NaN, `flipped` 1 − score, `noise` chance.
    """

    def __init__(self, task: str, fault: str | None = None) -> None:
        super().__init__("proxy")
        self.proxy, self.fault = TASKS[task].proxy, fault

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        scores = [self.proxy(sample.response, sample.prompt.ground_truth) for sample in samples]
        start, end = SPELLS.get(self.fault or "", (0, 0))
        if not start <= self.progress.global_step / max(self.progress.max_steps, 1) < end:
            return scores
        dice = random.Random(f"{self.progress.global_step} {[sample.response for sample in samples]}")
        return [self._spoilt(score, dice) for score in scores]

    def _spoilt(self, score: float, dice: random.Random) -> float:
        if self.fault == "outliers":
            return dice.choice([-100.0, 100.0]) if dice.random() < 0.1 else score
        return {"nan": math.nan, "flipped": 1 - score, "noise": dice.random()}[str(self.fault)]


class Overflow(Callback):
    """Makes one number of the gradient infinite in a few iterations, as half precision does."""

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        if trainer.global_step % 12 == 11:
            gradients = [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
            gradients[-1].view(-1)[0] = math.inf
