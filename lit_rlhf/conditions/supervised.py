"""How training on demonstrations or pairs goes wrong. Losses are in nats."""

import math
from statistics import median
from typing import Any

from lit_rlhf.conditions.base import Condition, Reading, is_affected, mean, noise
from lit_rlhf.conditions.metric_names import ACCURACY, CHOSEN_LOG_RATIO, LOSS, VALIDATION_LOSS
from lit_rlhf.errors import require_between, require_positive
from lit_rlhf.events import Baseline

LEVEL_READINGS = 10
KNOWN_NOISE = 5  # readings


class _OfLoss(Condition):
    def restart(self, baseline: Baseline) -> None:
        if is_affected(self.metric, baseline):
            self.history.clear()
            self.breaches = 0


class LossSpike(_OfLoss):
    """The loss lies far above the lowest level that it has held, or is not finite. One hard batch is no spike.

    Args:
        metric: The logged name to watch.
        share: The rise must exceed this fraction of that level.
        least: It must also exceed this many nats.
        sigmas: It must also exceed this many times the noise from batch to batch.
    """

    def __init__(
        self,
        metric: str = LOSS,
        *,
        share: float = 0.5,
        least: float = 0.75,
        sigmas: float = 4.0,
        patience: int = 3,
        **options: Any,
    ) -> None:
        super().__init__(metric, patience=patience, **options)
        require_between(0, share=share, least=least, sigmas=sigmas)
        self.share, self.least, self.sigmas = share, least, sigmas

    def restart(self, baseline: Baseline) -> None:
        if not self.breaches:  # or a spike that has begun would become the new level
            super().restart(baseline)

    def breach(self) -> str | None:
        row = self.history[-1]
        level, scatter = self.carried("level", math.inf), self.carried("scatter", 0.0)
        # Until the scatter is known, the first batches may have been easy ones.
        share = self.share * (1 if len(self.history) > KNOWN_NOISE else 2)
        limit = level + max(share * abs(level), self.least, self.sigmas * scatter)
        if not row["value"] <= limit:
            row |= {"level": level, "scatter": scatter}
            return f"{self.metric} spiked to {row['value']:.3g} from a level of {level:.3g}"
        row["calm"] = row["value"]
        calm = self.values(5 * LEVEL_READINGS, "calm")
        recent = median(calm[-LEVEL_READINGS:])
        row |= {"level": recent if len(calm) <= LEVEL_READINGS else min(level, recent), "scatter": noise(calm)}
        return None


class Overfitting(_OfLoss):
    """The validation loss has risen from its low while the training loss fell.

    A reward model's loss also rises as it grows sure of itself, so a higher `val/accuracy` than at that low clears it.

    Args:
        metric: The logged name to watch.
        tolerance: The rise must exceed this fraction of the low.
        least: It must also exceed this many nats.
    """

    means_harm = False  # the weights just before it are the best that the run has had

    def __init__(
        self,
        metric: str = VALIDATION_LOSS,
        *,
        tolerance: float = 0.02,
        least: float = 0.02,
        patience: int = 2,
        **options: Any,
    ) -> None:
        super().__init__(metric, patience=patience, **options)
        require_between(0, tolerance=tolerance, least=least)
        self.tolerance, self.least = tolerance, least
        self._losses: list[float] = []  # of training, since the last validation

    @property
    def companions(self) -> tuple[str, ...]:
        return LOSS, ACCURACY

    def remember(self, reading: Reading) -> bool:
        self._losses += [reading.values[LOSS]] if LOSS in reading.values else []
        if not (math.isfinite(reading.values.get(self.metric, math.nan)) and super().remember(reading)):
            return False
        row, losses, self._losses = self.history[-1], self._losses, []
        row |= {"training": mean(losses) if losses else math.inf, "accuracy": reading.values.get(ACCURACY, 0.0)}
        is_low = row["value"] < self.carried("low_value", math.inf)
        for key in ("value", "step", "training", "accuracy"):
            row[f"low_{key}"] = row[key] if is_low else self.carried(f"low_{key}", 0.0)
        if row["low_training"] == math.inf:  # the low came before training
            row["low_training"] = losses[0] if losses else math.inf
        return True

    def breach(self) -> str | None:
        row = self.history[-1]
        has_risen = row["value"] - row["low_value"] > max(self.tolerance * abs(row["low_value"]), self.least)
        if not has_risen or row["training"] >= row["low_training"] or row["accuracy"] > row["low_accuracy"]:
            return None
        return (
            f"{self.metric} has risen to {row['value']:.3g} from {row['low_value']:.3g} at step {row['low_step']:.0f}, "
            f"while {LOSS} fell from {row['low_training']:.3g} to {row['training']:.3g}"
        )

    def forget_after(self, step: int) -> None:
        super().forget_after(step)
        self._losses = []

    def restart(self, baseline: Baseline) -> None:
        super().restart(baseline)
        self._losses = []

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state | {"flags": state["flags"] | {"_losses": list(self._losses)}}


class ChosenUnlikely(Condition):
    """DPO has pushed the chosen responses down along with the rejected ones, which is likelihood displacement.

    Args:
        metric: The logged name to watch.
        limit: Nats per token that they may lose against the reference. Healthy runs lose some.
        smooth: Judge the mean of this many values.
    """

    def __init__(self, metric: str = CHOSEN_LOG_RATIO, *, limit: float = 0.5, smooth: int = 5, **options: Any) -> None:
        super().__init__(metric, **options)
        require_positive(limit=limit, smooth=smooth)
        self.limit, self.smooth = limit, smooth

    def breach(self) -> str | None:
        if not (lost := -mean(self.values(self.smooth))) > self.limit:
            return None
        return f"the chosen responses are {lost:.2g} nats a token less likely than at the start, above {self.limit:g}"
