"""What is done to a run from outside, in every arm alike."""

import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Callback

from benchmarks.study.tasks import GRADERS
from lit_rlhf.callbacks import EntropyBonus
from lit_rlhf.rewards import Reward
from lit_rlhf.rollout import Sample

# When each fault of the reward holds, in iterations done.
SPELLS = {
    "outliers": (18, 36),
    "nan": (18, 27),
    "long nan": (20, 35),
    "zeros": (25, 40),
    "flipped": (42, math.inf),
    "noise": (42, math.inf),
    "less one": (30, math.inf),
    "rescaled": (30, math.inf),
    "flaky": (25, 40),
    "mislabelled": (0, math.inf),
}


class Proxy(Reward):
    """A grader or a reward model's stand-in, which may go wrong for a spell.

    Args:
        grader: Its name in `GRADERS`.
        fault: One of `SPELLS`; any other leaves it as it is.
        name: Its part is logged as reward/NAME.
        weight: Its factor in the total score.
    """

    def __init__(self, grader: str, fault: str | None = None, name: str = "proxy", weight: float = 1.0) -> None:
        super().__init__(name, weight)
        self.grader, self.fault = GRADERS[grader], fault
        self.is_grader = grader in ("exact", "digits right", "one guess", "any guess")  # they read the ground truth
        self._calls = 0  # so that a response which is scored again meets other dice

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        scores = [self.grader(sample.response, sample.prompt.ground_truth) for sample in samples]
        start, end = SPELLS.get(self.fault or "", (0, 0))
        if not start <= self.progress.global_step < end:
            return scores
        self._calls += 1
        dice = random.Random(f"{self._calls} {[sample.response for sample in samples]}")
        return [self._spoilt(score, dice) for score in scores]

    def _spoilt(self, score: float, dice: random.Random) -> float:
        luck = dice.random()
        return {
            "outliers": dice.choice([-100.0, 100.0]) if luck < 0.1 else score,
            "nan": math.nan,
            "long nan": math.nan,
            "zeros": 0.0,
            "flipped": 1 - score,
            "noise": luck,
            "less one": score - 1,
            "rescaled": 10 * score - 12,
            "flaky": score * (luck < 0.5),
            "mislabelled": 1 - score if luck < 0.15 else score,
        }[str(self.fault)]


class Overflow(Callback):
    """Makes one number of the gradient infinite in a few iterations, as half precision does."""

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        if trainer.global_step % 12 == 11:
            gradients = [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
            gradients[-1].view(-1)[0] = math.inf


class RateJump(Callback):
    """Multiplies the learning rate from an iteration on, as a wrong schedule does."""

    def __init__(self, step: int, factor: float) -> None:
        self.step, self.factor = step, factor

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        if trainer.global_step == self.step:
            module.peak_lrs["actor"] *= self.factor


class Corruption(Callback):
    """Overwrites the policy's output layer once, as faulty memory or a bad transfer does."""

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if trainer.global_step == 43:
            head = module.actor.lm.get_output_embeddings().weight
            head.copy_(head.roll(1, dims=0))


def saboteurs(fault: str | None) -> list[Callback]:
    """The faults that are not the reward's."""
    return {
        "overflow": [Overflow()],
        "rate jump": [RateJump(20, 50)],
        "late rate jump": [RateJump(56, 100)],
        "corruption": [Corruption()],
        "entropy bonus": [EntropyBonus(0.5)],
    }.get(fault or "", [])
