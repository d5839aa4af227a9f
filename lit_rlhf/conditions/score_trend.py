"""Which way a run's scores are going, for conditions whose own metric is good or bad by that."""

from typing import Any

from lit_rlhf.conditions.base import Reading
from lit_rlhf.conditions.metric_names import SCORE, TASK_SCORE, VALIDATION
from lit_rlhf.conditions.trends import Drop, rises
from lit_rlhf.events import Baseline

RECENT = 15  # readings


class ScoreTrend:
    """Its limits are lower than an alarm's, as it only ever confirms another sign."""

    def __init__(self) -> None:
        self.task, self.total = (Drop(name, 0.1, sigmas=2, smooth=3) for name in (TASK_SCORE, SCORE))
        self.validation = Drop(VALIDATION, 0.1, sigmas=1.5)
        self._drops = (self.task, self.total, self.validation)

    @property
    def metrics(self) -> tuple[str, ...]:
        return tuple(name for drop in self._drops for name in (drop.metric, *drop.companions))

    @property
    def fall(self) -> str | None:
        """Says which score is below its best, if one is."""
        return next((drop.change for drop in self._telling if drop.breaches), None)

    @property
    def has_risen(self) -> bool:
        return any(drop.has_gained for drop in self._telling)

    @property
    def is_rising(self) -> bool:
        return rises(self._telling[0].values(RECENT))

    def update(self, reading: Reading) -> None:
        for drop in self._drops:
            drop.update(reading)

    def forget_after(self, step: int) -> None:
        for drop in self._drops:
            drop.forget_after(step)

    def restart(self, baseline: Baseline) -> None:
        for drop in self._drops:
            drop.restart(baseline)

    def state_dict(self) -> dict[str, Any]:
        return {drop.metric: drop.state_dict() for drop in self._drops}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for drop in self._drops:
            drop.load_state_dict(state[drop.metric])

    @property
    def _telling(self) -> tuple[Drop, Drop]:
        """A total may rise by its penalties alone."""
        return self.task if self.task.history else self.total, self.validation
