"""Notices a broken reward before anything is learnt from it, and again when it is back."""

import math
from collections import deque
from statistics import median
from typing import Any

from lit_rlhf.causes.estimates import average, finite, spread
from lit_rlhf.causes.explanation import Explanation
from lit_rlhf.causes.lab import Lab
from lit_rlhf.causes.reward_check import check_reward
from lit_rlhf.conditions.base import mean, noise
from lit_rlhf.conditions.trends import MIN_HISTORY
from lit_rlhf.rollout import Rollout

SIGMAS, LEAST_JUMP = 3.0, 0.25  # the second is a share of the spread within a batch
WILD = 10.0  # times that spread
BATCHES = 20


class OutageWatch:
    """A batch whose scores are out of line costs a second look at stored responses. Other batches cost nothing."""

    def __init__(self) -> None:
        self.means: deque[float] = deque(maxlen=BATCHES)
        self.spreads: deque[float] = deque(maxlen=BATCHES)
        self.cause: str | None = None  # while updates are held
        self.since = 0
        self.way_back = -math.inf  # the score at which a failed tool counts as working again

    def look(self, lab: Lab, rollout: Rollout) -> Explanation | None:
        """What is wrong with the reward, or new about it."""
        scores = rollout.scores.tolist()
        if self.cause == "environment":
            return None if average(scores) >= self.way_back else Explanation("environment", "a tool is still failing")
        found = check_reward(lab) if self.cause or self._is_out_of_line(scores) else None
        if found is None and finite(scores):
            self.means.append(average(scores))
            self.spreads.append(spread(scores))
        return found

    def begin(self, found: Explanation, step: int) -> None:
        self.cause, self.since = found.cause, step
        if self.means:
            self.way_back = (median(self.means) + self.means[-1]) / 2

    def restart(self) -> None:
        self.means.clear()
        self.spreads.clear()

    def state_dict(self) -> dict[str, Any]:
        return {name: list(value) if isinstance(value, deque) else value for name, value in vars(self).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state | {name: deque(state[name], maxlen=BATCHES) for name in ("means", "spreads")})

    def _is_out_of_line(self, scores: list[float]) -> bool:
        if len(finite(scores)) < len(scores) / 2:
            return True
        if not self.means:
            return False
        means, usual = list(self.means), median(self.spreads)
        if spread(scores) > WILD * usual > 0:
            return True
        # Until the run's own scatter is known, half of a batch's spread stands in for it.
        scatter = SIGMAS * noise(means) if len(means) >= MIN_HISTORY else usual / 2
        return abs(average(scores) - mean(means[-MIN_HISTORY:])) > max(scatter, LEAST_JUMP * usual)
