"""Describes a run's largest lasting drop in score, and what else moved then. Its start and end would hide both.

If the run lost what it had gained, the report leads with that drop, its first bad iteration, and the metrics that moved
with it. A drop is one of 20% in the training score or in task/score, or of 15% in validation, that noise does not
explain and that was not made good. For a loss, it is a rise of 20%, or of 2% in validation. The first bad iteration is
the one from which the values stay a third of the way down, on the whole. A drop describes the run, and changes no
verdict.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice

from lit_rlhf.conditions.base import mean, noise
from lit_rlhf.conditions.metric_names import LOSS, SCORE, TASK_SCORE, VALIDATION, VALIDATION_LOSS
from lit_rlhf.conditions.trends import NOISE_HISTORY
from lit_rlhf.report.analysis import Change, RunAnalysis, Series, series
from lit_rlhf.report.findings import SUBJECTS, UNITS, Finding, movements
from lit_rlhf.report.words import listed, number

# The measures of a run, the most telling first. Each has the share of its best that counts as a drop.
MIN_DROP = {SCORE: 0.2, TASK_SCORE: 0.2, VALIDATION: 0.15, LOSS: 0.2, VALIDATION_LOSS: 0.02}
LOSSES = (LOSS, VALIDATION_LOSS)  # whose drop is a rise
SIGMAS = 3.0
WIDEST, NARROW = 20, (5, 2)  # readings in a mean. The narrow ones see a drop at a run's very start or end
BAD = 1 / 3  # the share of the drop from which a reading is bad
MOST = 0.8  # of a move
LEAST_MOVE, STEADY = 0.3, 0.1  # shares of another metric's size
LEAST_READINGS, MOST_MOVES = 5, 5


@dataclass(frozen=True)
class ScoreDrop:
    metric: str
    first_bad: int  # the iteration
    change: Change  # from before it to after it
    moved: dict[str, Change] = field(default_factory=dict)  # other metrics
    steady: list[str] = field(default_factory=list)

    @property
    def sentence(self) -> str:
        way = "rose" if self.metric in LOSSES else "fell"
        first = "validation came at iteration" if self.metric.startswith("val/") else "iteration is"
        how_far = _from_to(self.metric, self.change)
        return f"{SUBJECTS[self.metric]} {way} {how_far}, and its first bad {first} {self.first_bad:,}."


def find_score_drop(analysis: RunAnalysis) -> ScoreDrop | None:
    """The deepest one of the first measure that has one, unless it was made good."""
    for metric in MIN_DROP:
        stretches = analysis.stretches(metric) if analysis.values(metric) else []
        rows = next(filter(None, reversed(stretches)), [])
        readings = series(rows, metric)
        if metric.startswith("val/"):  # each is a mean over many prompts already
            errors = [0.0] if metric in LOSSES else series(rows, f"{metric}_stderr").values  # a loss draws no samples
            # Much is learnt between some validations, so only the smaller steps show the noise.
            error = mean(errors) if errors else noise(readings.values, ignore=len(readings.values) // 2)
            found = _deepest(metric, readings, 1, error)
        else:
            widest = min(max(len(readings.values) // 12, 2), WIDEST)
            narrow = (_deepest(metric, readings, width, for_good=True) for width in NARROW if width < widest)
            found = _deepest(metric, readings, widest) or next(filter(None, narrow), None)
        if found:
            return _with_others(found, analysis)
    return None


def leading_with(drop: ScoreDrop, finding: Finding, analysis: RunAnalysis) -> Finding:
    """The finding, with the drop in place of the sentences that go straight from the start to the end."""
    evidence = [f"{SUBJECTS[name]} went {_from_to(name, each)} {_when(each)}." for name, each in drop.moved.items()]
    if drop.steady:
        evidence.append(f"{listed([f'`{name}`' for name in drop.steady])} stayed within {STEADY:.0%} then.")
    whole = analysis.change(drop.metric)
    ends = f"{SUBJECTS[drop.metric]} began at {number(whole.start)} and ended at {number(whole.end)}."
    replaced = movements(analysis, drop.metric, *drop.moved)
    return replace(
        finding,
        summary=f"{drop.sentence} {finding.summary}",
        evidence=[*evidence, *(line for line in finding.evidence if line not in replaced), ends],
        since=min(drop.first_bad, finding.since or drop.first_bad),
    )


def _deepest(
    metric: str, readings: Series, width: int, error: float | None = None, for_good: bool = False
) -> ScoreDrop | None:
    """By the means of `width` readings. `error` is one reading's, where logged. `for_good` allows no return at all."""
    gains = [-value for value in readings.values] if metric in LOSSES else readings.values
    if len(gains) < 2 * width:
        return None
    sums = [0.0, *accumulate(gains)]
    levels = [(later - earlier) / width for earlier, later in zip(sums, sums[width:], strict=False)]
    depths = [best - level for best, level in zip(accumulate(levels, max), levels, strict=True)]
    if not all(map(math.isfinite, depths)):
        return None
    trough = depths.index(depth := max(depths))
    peak = max(range(trough, -1, -1), key=levels.__getitem__)
    top, limit = levels[peak], levels[peak] - BAD * depth

    if error is None:
        around = gains[max(peak - NOISE_HISTORY, 0) : trough + NOISE_HISTORY]
        error = noise(around, ignore=2) * (1 + 8 / len(around))  # few readings may understate it
    luck = math.sqrt(2 * math.log(max(len(levels) / width, 1)))  # the best and the worst of many are extreme by it
    least = MIN_DROP[metric] * max(abs(top), 0 if metric in LOSSES else top - levels[0])
    end = mean(gains[max(len(gains) - WIDEST, trough) :]) if width > 1 else gains[-1]
    if depth <= max((SIGMAS + luck) * error * math.sqrt(2 / width), least) or end > limit:
        return None
    if for_good and top - max(levels[trough:]) < (1 - MOST) * depth:
        return None

    def first_below(level: float) -> int:
        """The reading from which on they lie furthest below it, in sum."""
        return max(range(peak + 1, trough + width), key=lambda at: sums[at] - at * level)

    # Where the drop has only just come, the last mean holds good readings too, and so the limit is too high.
    bottom = min(levels[trough], mean(gains[first_below(limit) : trough + width]))
    first = first_below(top - BAD * (top - bottom))
    # From the last mean that was still near the top, to the first that is near the bottom.
    high = next((at for at in range(first - width, peak, -1) if top - levels[at] <= (1 - MOST) * depth), peak)
    low = next((at for at in range(first, trough) if top - levels[at] >= MOST * depth), max(trough, first))
    before, after = range(high, min(high + width, first)), range(low, min(low + width, len(gains)))
    return ScoreDrop(metric, readings.steps[first], readings.change(before, after))


def _with_others(drop: ScoreDrop, analysis: RunAnalysis) -> ScoreDrop:
    moved, steady = {}, []
    for name in (name for name in SUBJECTS if name != drop.metric and analysis.values(name)):
        readings = analysis.series(name)
        before, after = _sides(readings.steps, drop, 1 if name.startswith("val/") else LEAST_READINGS)
        if not (before and after):
            continue
        change = readings.change(before, after)
        distance, size = abs(change.end - change.start), max(abs(change.start), abs(change.end))
        scatter = noise(readings.values[max(before.stop - 2 * len(before), 0) : before.stop])
        if distance > max(SIGMAS * scatter * math.sqrt(1 / len(before) + 1 / len(after)), LEAST_MOVE * size):
            moved[name] = _jump(readings, change, bisect_left(readings.steps, drop.first_bad)) or change
        elif distance <= STEADY * size and size and name not in MIN_DROP:
            steady.append(name)
    return replace(drop, moved=dict(islice(moved.items(), MOST_MOVES)), steady=steady)


def _sides(steps: Sequence[int], drop: ScoreDrop, least: int) -> tuple[range, range]:
    """Another metric's readings in the drop's two stretches. One that is too short grows away from the drop."""
    spans = drop.change.start_span, drop.change.end_span
    before, after = (range(bisect_left(steps, first), bisect_right(steps, last)) for first, last in spans)
    if not (before and after):
        return range(0), range(0)
    start, stop = max(min(before.start, before.stop - least), 0), min(max(after.stop, after.start + least), len(steps))
    return range(start, before.stop), range(after.start, stop)


def _jump(readings: Series, change: Change, at: int) -> Change | None:
    """The step to this reading, if it makes nearly all of the change."""
    jump = readings.change(range(at - 1, at), range(at, at + 1))
    slack = (1 - MOST) / 2 * abs(change.end - change.start)
    return jump if max(abs(jump.start - change.start), abs(jump.end - change.end)) <= slack else None


def _from_to(name: str, change: Change) -> str:
    return f"from {number(change.start)} to {number(change.end)}{UNITS.get(name, '')}"


def _when(change: Change) -> str:
    if change.is_of_means:
        return "along with it"
    return f"between iterations {change.start_span[0]:,} and {change.end_span[0]:,}"
