"""The iterations that led to a run's policy, and what changed over them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import pairwise, takewhile

from lit_rlhf.conditions import Condition, NoLearning, Reading
from lit_rlhf.conditions.base import is_affected, mean, noise
from lit_rlhf.conditions.collapse import is_graded
from lit_rlhf.conditions.metric_names import (
    HELD,
    LEVELS,
    RESPONSES,
    SCORE,
    TASK_LEVELS,
    TASK_SCORE,
    TRUTHS,
    VALIDATION,
)
from lit_rlhf.conditions.no_learning import NoLearningCause
from lit_rlhf.conditions.standard import standard_conditions
from lit_rlhf.conditions.trends import SIGMAS, rises
from lit_rlhf.events import Event
from lit_rlhf.history.reading import History, finite_values
from lit_rlhf.report.downsampling import JUDGED_WHOLE, downsample

EDGE = 5  # iterations whose mean stands for a run's start, or for its end
LEAST_GAIN = 0.05  # of reward/std, or a long run could prove a gain that nobody would notice


@dataclass(frozen=True)
class Change:
    """NaN where the metric is not logged, so that every comparison is false."""

    start: float = math.nan
    end: float = math.nan
    # The first and the last iteration that each is the mean of.
    start_span: tuple[int, int] = (0, 0)
    end_span: tuple[int, int] = (0, 0)

    def __bool__(self) -> bool:
        return not math.isnan(self.end)

    @property
    def is_of_means(self) -> bool:
        return any(first != last for first, last in (self.start_span, self.end_span))


@dataclass(frozen=True)
class Series:
    """A metric's finite readings."""

    steps: list[int]
    values: list[float]

    def change(self, before: range, after: range) -> Change:
        """Between the means of two stretches of the readings."""
        start, end = (mean(self.values[each.start : each.stop]) for each in (before, after))
        return Change(start, end, *((self.steps[each[0]], self.steps[each[-1]]) for each in (before, after)))


def series(history: History, name: str) -> Series:
    rows = [row for row in history if name in row[1] and math.isfinite(row[1][name])]
    return Series([step for step, _ in rows], [metrics[name] for _, metrics in rows])


@dataclass(frozen=True)
class Alarm:
    since: int
    reason: str
    lasts: bool  # to the run's end


class RunAnalysis:
    """A run's history without the stretches that were held, or undone by putting back earlier weights."""

    def __init__(self, history: History, events: Sequence[Event]) -> None:
        self.rows = [(step, metrics) for step, metrics in history if not metrics.get(HELD)]
        self.baselines = [(event.step, event.new_baseline) for event in events if event.new_baseline]
        for event in events:
            if (restored := event.restored_step) is not None:
                self._undo(restored, event)
        self.series = cache(partial(series, self.rows))

    def values(self, name: str) -> list[float]:
        return self.series(name).values

    def change(self, name: str) -> Change:
        values = self.values(name)
        if not values:
            return Change()
        opening = ending = 1
        if not name.startswith("val/"):  # each of those is a mean over many prompts already
            edge = min(max(len(values) // 6, 1), EDGE)
            # In a run that moves fast, the first few iterations are no longer its start.
            reach = SIGMAS * math.sqrt(2) * noise(values[:JUDGED_WHOLE], ignore=edge)
            opening = max(len(list(takewhile(lambda value: abs(value - values[0]) <= reach, values[:edge]))), 1)
            ending = max(edge, min(len(values) // 20, 10 * EDGE))
        return self.series(name).change(range(opening), range(len(values) - ending, len(values)))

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
        kinds = {
            name: max(values) for name in (LEVELS, TASK_LEVELS, RESPONSES, TRUTHS) if (values := self.values(name))
        }
        return is_graded(kinds)

    @property
    def never_updated(self) -> bool:
        """Whether the policy never changed, so that any rise is luck."""
        return any(self.values(name) and not any(self.values(name)) for name in ("actor/lr", "actor/grad_norm"))

    def stretches(self, name: str) -> list[History]:
        """The rows, cut wherever a new baseline for this metric begins."""
        starts = sorted(step for step, baseline in self.baselines if is_affected(name, baseline))
        bounds = pairwise([-math.inf, *starts, math.inf])
        return [[row for row in self.rows if start <= row[0] < end] for start, end in bounds]

    def score_rose(self, since: float = 0.0, name: str = SCORE) -> bool:
        """Whether the training score rose by more than noise, from a share of the run on."""
        first = self.rows[int(since * len(self.rows))][0] if self.rows else 0
        late = ([row for row in rows if row[0] >= first] for rows in self.stretches(name))
        return any(
            rises(finite_values(rows, name), LEAST_GAIN * mean(finite_values(rows, "reward/std") or [0.0]))
            for rows in late
        )

    def validation_rose(self, sigmas: float = SIGMAS) -> bool:
        def rose(rows: History) -> bool:
            scores, errors = finite_values(rows, VALIDATION), finite_values(rows, f"{VALIDATION}_stderr")
            is_clear = scores[1:] and errors[1:] and scores[-1] - scores[0] > sigmas * math.hypot(errors[0], errors[-1])
            return bool(is_clear) or rises(scores)

        return any(map(rose, self.stretches(VALIDATION)))

    def learnt(self) -> bool:
        has_risen = self.score_rose() or self.score_rose(name=TASK_SCORE) or self.validation_rose()
        return has_risen and not self.never_updated

    def gained(self) -> bool:
        """More than `learnt` asks, for a run that went wrong before: its score may have risen by the same hack."""
        if self.values(TASK_SCORE):
            return self.score_rose(name=TASK_SCORE)
        return self.validation_rose(sigmas=1) if len(self.values(VALIDATION)) > 2 else self.learnt()

    @cached_property
    def judged(self) -> History:
        """The rows that conditions are replayed on: all, unless the run is long."""
        return downsample(self.rows)

    @cached_property
    def alarms(self) -> dict[str, Alarm]:
        """What the conditions of recommended.yaml see in it, by their names in `standard_conditions`."""
        found = {name: self.replay(condition) for name, condition in standard_conditions().items()}
        return {name: alarm for name, alarm in found.items() if alarm}

    @property
    def no_learning_cause(self) -> NoLearningCause | None:
        """What keeps it from learning at its end."""
        return self.no_learning.find_cause()

    @cached_property
    def no_learning(self) -> NoLearning:
        condition = NoLearning()
        for step, metrics in self.judged:
            condition.remember(Reading(step, 0.0, metrics))
        return condition

    def replay(self, condition: Condition) -> Alarm | None:
        """Its last spell of breaches, which may have short lulls."""
        if not any(condition.metric in metrics for _, metrics in self.judged):
            return None
        since, last, reason, baselines = 0, None, "", sorted(self.baselines)
        for row, (step, metrics) in enumerate(self.judged):
            while baselines and baselines[0][0] <= step:
                condition.restart(baselines.pop(0)[1])
                # The run's own experiment has found that the policy was not to blame.
                last = last if condition.history or last is None or row - last > EDGE else None
            reason = condition.update(Reading(step, 0.0, metrics)) or reason
            if condition.breaches and reason:
                since = step if last is None or row - last > EDGE else since
                last = row
        if last is None:
            return None
        lull = len(self.judged) - 1 - last
        return Alarm(since, reason, lasts=lull == 0 or (lull < 3 and self.judged[last][0] - since >= EDGE))

    def _undo(self, restored: int, event: Event) -> None:
        rows = []
        for step, metrics in self.rows:
            if not restored < step <= event.step:
                rows.append((step, metrics))
            elif step == event.step and "val/" not in event.reason:
                # Unless it set the event off, this step's validation came after it, and saw the restored weights.
                rows.append((step, {name: value for name, value in metrics.items() if name.startswith("val/")}))
        self.rows = rows
