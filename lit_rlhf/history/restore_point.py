"""Picks the checkpoint to go back to after an alarm, which comes some steps after the run began to go wrong.

From the alarm, the search goes back to where the score, the entropy, the length or the gradient norm left its level. A
step's responses come from the weights of the step before, so the last healthy step is two before the first bad one.
Validation overrules this where it has seen those weights.

The checkpoint that is named is the last at or before that step: a folder `checkpoint-N`, `global_step_N` or
`global_stepN`, whichever that trainer writes, beside the log or up to four levels below. Of several runs' checkpoints,
only those count that the log names, whose state file agrees with it, or whose folder has the log's name.
"""

import math
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from statistics import median

from lit_rlhf.conditions.base import noise
from lit_rlhf.conditions.metric_names import ENTROPY, GRAD_NORM, LENGTH, LOSS, SCORE, VALIDATION
from lit_rlhf.history.run import Run
from lit_rlhf.logs.checkpoints import checkpoints_of
from lit_rlhf.logs.records import History

LOOKBACK, LEVEL, LAST = 100, 5, 3  # readings: to search, that make a level, and that stand for the alarm
SHARE = 0.25  # of the way from the healthy level to the alarm's, from which a reading counts as bad
SIGMAS, TOLERANCE = 3.0, 0.15  # the second is a share of the best validation score
# Which way is worse; and for a size, the factor on it that is a change.
_MEASURES = [(SCORE, -1, None), (LOSS, 1, None), (ENTROPY, 1, 2), (LENGTH, -1, 2), (GRAD_NORM, 1, 4)]


@dataclass(frozen=True)
class RestorePoint:
    step: int  # whose weights are the last that were seen to be healthy
    checkpoints: dict[int, Path]

    @property
    def checkpoint(self) -> Path | None:
        return self.checkpoints.get(max((step for step in self.checkpoints if step <= self.step), default=-1))

    @property
    def sentence(self) -> str:
        if not self.step:
            return "The last healthy step is 0, so start again from the original model."
        found = f"The last healthy step is {self.step}."
        if self.checkpoint:
            return f"{found} Go back to the checkpoint `{self.checkpoint}`."
        if self.checkpoints:
            return f"{found} No checkpoint beside the log is that old: the first is of step {min(self.checkpoints)}."
        return f"{found} Go back to a checkpoint from then or earlier."


def restore_point(run: Run, alarm_step: int) -> RestorePoint:
    return RestorePoint(last_healthy_step(run.history, alarm_step), checkpoints_of(run.log) if run.log else {})


def last_healthy_step(history: History, alarm_step: int) -> int:
    """A step's responses come from the weights of the step before, so those are what it vouches for."""
    rows = [(step, metrics) for step, metrics in history if step <= alarm_step]
    last_good = [max((step for step, _ in rows if step < alarm_step), default=0)]
    for name, sign, factor in _MEASURES:
        series = [(step, row[name]) for step, row in rows if name in row][-LOOKBACK:]
        last_good += [step for step, _ in takewhile(lambda each: not math.isfinite(each[1]), reversed(series))]
        series = [(step, value) for step, value in series if math.isfinite(value) and (value > 0 or not factor)]
        badness = [sign * (math.log(value) if factor else value) for _, value in series]
        if (good := _good_readings(badness, math.log(factor) if factor else 0.0)) is not None:
            last_good.append(series[good - 1][0])
    return max(_by_validation(rows, min(last_good) - 1, alarm_step), 0)


def _good_readings(badness: list[float], least_change: float) -> int | None:
    """How many came before a turn for the worse that lasts to the end. None if there is no such turn."""
    if len(badness) < LEVEL + LAST:
        return None
    levels = [median(badness[at : at + LEVEL]) for at in range(len(badness) - LEVEL + 1)]
    best_at = min(range(len(levels)), key=lambda at: (levels[at], -at))
    now = median(badness[-LAST:])
    if now - levels[best_at] < SHARE * (badness[-1] - levels[best_at]):  # beside a jump at the very end, that is noise
        now = badness[-1]
    around = badness[max(best_at - 2 * LEVEL, 0) : best_at + 3 * LEVEL]  # the best level alone was lucky
    usual = median([value for value in around if value < (levels[best_at] + now) / 2] or [now])
    if now - usual <= max(least_change, SIGMAS * noise(badness, ignore=1) / math.sqrt(LAST)):
        return None
    # The stretch at the end that lies furthest above the line in sum, which a single good reading does not break.
    line, excess, worst = usual + SHARE * (now - usual), 0.0, (0.0, len(badness))
    for at in range(len(badness) - 1, best_at, -1):
        excess += badness[at] - line
        worst = max(worst, (excess, at))
    return worst[1]


def _by_validation(rows: History, estimate: int, alarm_step: int) -> int:
    """Validation sees the weights of its own step, and overrules what the training metrics say of them."""
    scores = [(step, row[VALIDATION]) for step, row in rows if math.isfinite(row.get(VALIDATION, math.nan))]
    best = max((score for _, score in scores), default=0.0)
    good = max((step for step, score in scores if score >= best - TOLERANCE * abs(best)), default=0)
    if any(good < step <= estimate for step, _ in scores):
        return good
    # A validation that has never moved says nothing.
    return max(estimate, good) if good < alarm_step and len({score for _, score in scores}) > 1 else estimate
