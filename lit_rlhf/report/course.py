"""The iterations that led to a run's policy, and what changed over them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial
from itertools import takewhile

from lit_rlhf.conditions import Condition, Reading
from lit_rlhf.conditions.base import mean, noise
from lit_rlhf.conditions.collapse import is_graded
from lit_rlhf.conditions.metric_names import LEVELS, RESPONSES, SCORE, TRUTHS, VALIDATION
from lit_rlhf.events import Event
from lit_rlhf.history.reading import History, finite_values

EDGE = 5  # iterations whose mean stands for a run's start, or for its end
SIGMAS = 2.5  # standard errors that make a rise clear
LEAST_GAIN = 0.05  # of reward/std, or a long run could prove a gain that nobody would notice


@dataclass(frozen=True)
class Change:
    """NaN where the metric is not logged, so that every comparison is false."""

    start: float = math.nan
    end: float = math.nan

    def __bool__(self) -> bool:
        return not math.isnan(self.end)


@dataclass(frozen=True)
class Alarm:
    since: int
    reason: str
    lasts: bool  # to the run's end


class Course:
    """A run's history without the stretches that were undone by putting back earlier weights."""

    def __init__(self, history: History, events: Iterable[Event]) -> None:
        self.rows = history
        for event in events:
            if (restored := event.restored_step) is not None:
                self._undo(restored, event)
        self.values = cache(partial(finite_values, self.rows))

    def change(self, name: str) -> Change:
        values = self.values(name)
        if not values:
            return Change()
        if name == VALIDATION:  # each is a mean over many prompts already
            return Change(values[0], values[-1])
        edge = min(max(len(values) // 6, 1), EDGE)
        # In a run that moves fast, the first few iterations are no longer its start.
        reach = SIGMAS * math.sqrt(2) * noise(values, ignore=edge)
        opening = list(takewhile(lambda value: abs(value - values[0]) <= reach, values[:edge]))
        return Change(mean(opening), mean(values[-max(edge, min(len(values) // 20, 10 * EDGE)) :]))

    def end(self, name: str) -> float:
        return self.change(name).end

    def last_logged(self, name: str) -> int | None:
        """The iteration. 0 is before training."""
        return next((step for step, metrics in reversed(self.rows) if name in metrics), None)

    def halfway(self, name: str) -> float:
        values = self.values(name)
        middle, reach = len(values) // 2, len(values) // 20 + 1
        return mean(values[max(middle - reach, 0) : middle + reach] or [math.nan])

    @property
    def iterations(self) -> int:
        return sum(SCORE in metrics for _, metrics in self.rows)

    @property
    def is_graded(self) -> bool:
        """Whether the reward says right or wrong, under which responses rightly grow alike."""
        return is_graded({name: max(values) for name in (LEVELS, RESPONSES, TRUTHS) if (values := self.values(name))})

    @property
    def stood_still(self) -> bool:
        """Whether the policy never changed, so that any rise is luck."""
        return any(self.values(name) and not any(self.values(name)) for name in ("actor/lr", "actor/grad_norm"))

    def score_rose(self, since: float = 0.0) -> bool:
        """Whether the training score rose by more than noise, from a share of the run to its end."""
        values = self.values(SCORE)
        return _rises(values[int(since * len(values)) :], LEAST_GAIN * mean(self.values("reward/std") or [0.0]))

    def validation_rose(self) -> bool:
        scores, errors = self.values(VALIDATION), self.values(f"{VALIDATION}_stderr")
        is_clear = scores[1:] and errors[1:] and scores[-1] - scores[0] > SIGMAS * math.hypot(errors[0], errors[-1])
        return bool(is_clear) or _rises(scores)

    def learnt(self) -> bool:
        return not self.stood_still and (self.score_rose() or self.validation_rose())

    def alarm(self, condition: Condition) -> Alarm | None:
        """Replays a callback's condition, and gives its last spell of breaches. A spell may have short lulls."""
        since, last, reason = 0, None, ""
        for row, (step, metrics) in enumerate(self.rows):
            reason = condition.update(Reading(step, 0.0, metrics)) or reason
            if condition.breaches:
                since = step if last is None or row - last > EDGE else since
                last = row
        if last is None:
            return None
        lull = len(self.rows) - 1 - last
        return Alarm(since, reason, lasts=lull == 0 or (lull < 3 and self.rows[last][0] - since >= EDGE))

    def _undo(self, restored: int, event: Event) -> None:
        rows = []
        for step, metrics in self.rows:
            if not restored < step <= event.step:
                rows.append((step, metrics))
            elif step == event.step and "val/" not in event.reason:
                # Unless it set the event off, this step's validation came after it, and saw the restored weights.
                rows.append((step, {name: value for name, value in metrics.items() if name.startswith("val/")}))
        self.rows = rows


def _rises(values: list[float], least: float = 0.0) -> bool:
    if len(values) < 4:
        return False
    scatter = noise(values) * (1 + 2 / len(values))  # few readings may understate it
    third = len(values) // 3
    end = mean(values[-third:])
    # A short start shows a quick rise, and a long one a slow rise.
    return any(
        end - mean(values[:head]) > max(SIGMAS * scatter * math.sqrt(1 / head + 1 / third), least, 1e-9)
        for head in (1, min(third, EDGE), third)
    )
