"""How the score has gone, so that weights which score less never replace better ones as the healthy snapshot."""

import math
from collections import deque
from typing import Any

from lit_rlhf.causes.from_metrics import METRICS
from lit_rlhf.conditions import Reading
from lit_rlhf.conditions.base import MEMORY, Row, mean, noise
from lit_rlhf.conditions.metric_names import SCORE, TASK_SCORE, VALIDATION
from lit_rlhf.conditions.trends import MIN_HISTORY, NOISE_HISTORY
from lit_rlhf.events import Baseline

SIGMAS, LEAST_FALL = 2.0, 0.05  # by which weights may fall short of the best; the second is a share of it


class ScoreRecord:
    """The score is the task's, without penalties, where that is logged."""

    metrics = (*METRICS, TASK_SCORE, VALIDATION)

    def __init__(self) -> None:
        self.rows: deque[Row] = deque(maxlen=MEMORY)
        self.best = self.best_validation = -math.inf
        self.validated_at = -1  # the step of the best validation

    def take(self, reading: Reading) -> None:
        known = {
            name: reading.values[name] for name in self.metrics if math.isfinite(reading.values.get(name, math.nan))
        }
        if SCORE in known:
            self.rows.append(known | {"step": reading.step, "score": known.get(TASK_SCORE, known[SCORE])})
        if known.get(VALIDATION, -math.inf) > self.best_validation:
            self.best_validation, self.validated_at = known[VALIDATION], reading.step

    def score_after(self, step: int) -> float:
        """What the weights of this step scored, as nearly as a few batches tell."""
        return mean([row["score"] for row in self.rows if row["step"] > step][:MIN_HISTORY] or [-math.inf])

    def admits(self, step: int) -> bool:
        """Whether this step's weights are as good as any before. If so, they may raise the bar."""
        score = self.score_after(step)
        if self.validated_at < step and score < self.best - self._margin(self.best, MIN_HISTORY):
            return False
        self.best = max(self.best, score)
        return True

    def is_below(self, score: float) -> bool:
        """Whether the last batch, or the last few, fall short of this score."""
        last = [row["score"] for row in self.rows][-3:]
        return bool(last) and any(mean(last[-count:]) < score - self._margin(score, count) for count in (1, len(last)))

    def forget_after(self, step: int) -> None:
        while self.rows and self.rows[-1]["step"] > step:
            self.rows.pop()

    def restart(self, baseline: Baseline) -> None:
        if baseline != "validation":
            self.rows.clear()
            self.best = -math.inf
        if baseline != "training":
            self.best_validation = -math.inf

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"rows": list(self.rows)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state | {"rows": deque(state["rows"], maxlen=MEMORY)})

    def _margin(self, score: float, readings: int) -> float:
        scatter = noise([row["score"] for row in self.rows][-NOISE_HISTORY:], ignore=1)
        return max(SIGMAS * scatter * math.sqrt(1 / readings + 1 / MIN_HISTORY), LEAST_FALL * abs(score))
