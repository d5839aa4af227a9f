"""The alarms of recommended.yaml, step by step and without torch. A test holds them equal to the callbacks' own."""

import math
from collections import deque

from lit_rlhf.causes.from_metrics import METRICS, guess_cause
from lit_rlhf.conditions import Condition, LossSpike, NoLearning, Overfitting, Reading
from lit_rlhf.conditions.base import MEMORY, Row
from lit_rlhf.conditions.metric_names import SCORE
from lit_rlhf.conditions.standard import standard_conditions
from lit_rlhf.events import Baseline, Event
from lit_rlhf.logs.options import advise_for
from lit_rlhf.logs.trainers import OURS, Trainer

_GO_BACK = "so go back to the healthy weights"


class StandardAlarms:
    """It leaves out the callbacks that only steer, since nothing can be steered from outside a run."""

    def __init__(self, task: str, trainer: Trainer = OURS) -> None:
        self.is_rl = task == "rl"
        self.rollback = list(standard_conditions().values()) if self.is_rl else [LossSpike()]
        self.no_learning, self.overfitting = NoLearning(), Overfitting(optional=True)
        self.rows: deque[Row] = deque(maxlen=MEMORY)
        advise_for(trainer, self.conditions)

    @property
    def conditions(self) -> list[Condition]:
        return [*self.rollback, self.no_learning, self.overfitting]

    def judge(self, reading: Reading) -> list[Event]:
        if self.is_rl:
            found = [self._lack_of_learning(reading), self._alarm(reading, "Rollback")]
        else:
            found = [self._alarm(reading, "LossSpike"), self._overfitting(reading)]
        return [event for event in found if event]

    def on_new_baseline(self, baseline: Baseline) -> None:
        for condition in self.conditions:
            condition.restart(baseline)
        if baseline != "validation":
            self.rows.clear()

    def _alarm(self, reading: Reading, name: str) -> Event | None:
        known = {key: reading.values[key] for key in METRICS if math.isfinite(reading.values.get(key, math.nan))}
        if SCORE in known:
            self.rows.append(known)
        alarms = {condition: reason for condition in self.rollback if (reason := condition.update(reading))}
        if limits := [reason for condition, reason in alarms.items() if not condition.has_baseline]:
            return Event(reading.step, name, "rollback", f"{limits[0]}, {_GO_BACK}")
        if not alarms:
            return None
        found = guess_cause(list(alarms), self.rows)
        cause = f"{next(iter(alarms.values()))}; {found.evidence}"
        if found.blames_weights:
            return Event(reading.step, name, "rollback", f"{cause}, {_GO_BACK}", found.cause)
        self.on_new_baseline(found.new_baseline or "all")
        reason = f"{cause}, so keep the weights and judge by a new baseline"
        return Event(reading.step, name, "warn", reason, found.cause, found.new_baseline)

    def _lack_of_learning(self, reading: Reading) -> Event | None:
        reason = self.no_learning.update(reading)
        return Event(reading.step, "NoLearning", "warn", reason) if reason else None

    def _overfitting(self, reading: Reading) -> Event | None:
        reason = self.overfitting.update(reading)
        return Event(reading.step, "Overfitting", "stop", f"{reason}, so end the run") if reason else None
