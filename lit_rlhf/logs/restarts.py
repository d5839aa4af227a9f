"""Puts records in the order of their steps. A restart replaces the steps that it repeats, or begins another run.

The step is the first that a log has of `train/global_step`, `trainer/global_step`, `step`, `global_step`,
`training/global_step`, `_step`, `iteration`, `iter`, `steps` and `update`, and `--rename NAME=step` chooses another. A
step written `1,000` is a thousand, or is refused where it might be 1.

TRL prints no step, so its steps come from the progress bar, or else from the state file of a checkpoint that agrees
with the log. In a log with no steps, the rows are counted and no checkpoint is named. The rules count rows, so in a log
of every Nth step an alarm takes N times as many steps.

After a restart, the later attempt replaces the earlier one from the first repeated step on. A log that begins again at
its first step, or has a column such as `run` or `seed`, holds several runs, named as in `train.log#2`. `report`
overlays the last eight, and the other commands take the last. `--run 2` chooses one, and in a folder `--run` takes a
file's or a folder's name.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from lit_rlhf.logs.records import History, Metrics, Record


@dataclass
class Attempt:
    """A run, with all its resumes."""

    name: str
    steps: dict[int, Metrics] = field(default_factory=dict)
    restarts: list[tuple[int, int]] = field(default_factory=list)  # the step that it had reached, and went back to

    @property
    def history(self) -> History:
        return [(step, self.steps[step]) for step in sorted(self.steps)]

    def add(self, record: Record) -> None:
        if record.step in self.steps:
            self.steps[record.step] |= record.metrics
        else:
            self.steps[record.step] = record.metrics


def split_attempts(records: Sequence[Record], telling: Collection[str]) -> list[Attempt]:
    """`telling` are the metrics that a step logs only once, unlike the epoch or the time."""
    telling = frozenset(telling)
    if not _repeats(records, telling):  # in whatever order, as after sorting by a column
        return _in_order("", sorted(records, key=lambda record: record.step), telling)
    by_name: dict[str, list[Record]] = {}
    for record in records:
        by_name.setdefault(record.run, []).append(record)
    if len(by_name) == 1 or len(by_name) > max(len(records) / 2, 2):  # a seed may differ from row to row
        return _in_order("", records, telling)
    attempts = []
    for name, own in by_name.items():
        is_logged_in_order = _repeats(own, telling)
        attempts += _in_order(name, own if is_logged_in_order else sorted(own, key=lambda each: each.step), telling)
    return attempts


def _repeats(records: Sequence[Record], telling: frozenset[str]) -> bool:
    """Whether a step has logged two values for one metric."""
    seen: dict[int, Record] = {}
    for record in records:
        if earlier := seen.get(record.step):
            both = telling.intersection(earlier.metrics, record.metrics)
            if any(earlier.metrics[name] != record.metrics[name] for name in both):
                return True
            record = Record(record.step, earlier.metrics | record.metrics)
        seen[record.step] = record
    return False


def _in_order(name: str, records: Sequence[Record], telling: frozenset[str]) -> list[Attempt]:
    attempts, highest = [Attempt(name)], -1
    first_trained = math.inf  # a resume repeats only later steps
    for record in records:
        attempt = attempts[-1]
        if record.step < highest and _is_restart(attempt, record, telling):
            if record.step <= first_trained:
                attempts.append(attempt := Attempt(name))
                first_trained = math.inf
            else:
                attempt.restarts.append((highest, record.step))
                attempt.steps = {step: row for step, row in attempt.steps.items() if step <= record.step}
            highest = -1
        attempt.add(record)
        highest = max(highest, record.step)
        if 0 < record.step < first_trained and not telling.isdisjoint(record.metrics):
            first_trained = record.step
    return attempts


def _is_restart(attempt: Attempt, record: Record, telling: frozenset[str]) -> bool:
    """And not an evaluation that ended late, whose metrics no step since has logged."""
    names = telling.intersection(record.metrics)
    if names and record.step < min(attempt.steps):
        return True
    return any(step >= record.step and not names.isdisjoint(row) for step, row in reversed(attempt.steps.items()))
