"""Decides which experiment to run, and when. Without a lab it goes by the metrics."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from lit_rlhf.callbacks.hooks.health import HealthySnapshots
from lit_rlhf.callbacks.hooks.outage import OutageWatch
from lit_rlhf.callbacks.hooks.score_record import ScoreRecord
from lit_rlhf.causes.explanation import Explanation
from lit_rlhf.causes.from_metrics import guess_cause
from lit_rlhf.causes.lab import Lab
from lit_rlhf.causes.reward_hacking import check_reward_hacking
from lit_rlhf.causes.root_cause import Healthy, Trial, find_cause
from lit_rlhf.conditions import Condition, Reading
from lit_rlhf.conditions.metric_names import STEP_KL, VALIDATION
from lit_rlhf.errors import UsageError, first_line, warn
from lit_rlhf.events import Baseline

LARGE_LAST_STEP = 0.05  # a step KL; no batch follows the last update to show what it did


class Investigator:
    def __init__(self) -> None:
        self.record, self.outage = ScoreRecord(), OutageWatch()
        self.lab: Lab | None = None
        self.is_last_step = False
        self._pending: Explanation | None = None

    def attach(self, lab: Lab | None) -> None:
        self.lab = lab
        if lab is not None:
            lab.is_holding = self.is_holding

    @property
    def is_holding(self) -> bool:
        return self.outage.cause is not None

    def look_at_batch(self, lab: Lab, batch: Any, snapshots: HealthySnapshots) -> Explanation | None:
        """Before it is learnt from. A worse policy waits for the end of the step, as the batch is of its weights."""
        found = self.outage.look(lab, batch)
        if found is None or found.is_outage or self.is_holding:
            return found
        # A reward on a schedule has always changed, and a new baseline would hide a collapse behind that.
        with _harmless():
            if worse := Trial(lab, _healthy(snapshots)).worse_policy():
                self._pending = replace(worse, new_baseline=found.new_baseline)
        return None if self._pending else found

    def explain(self, alarms: Sequence[Condition], snapshots: HealthySnapshots) -> Explanation:
        if self.lab is not None:
            with _harmless():
                return self._pending or find_cause(self.lab, alarms, _healthy(snapshots))
        return guess_cause(alarms, self.record.rows)

    def look_unasked(self, reading: Reading, snapshots: HealthySnapshots) -> Explanation | None:
        """For a gamed reward after each validation, and at the end for a fall too new for any condition."""
        if self.lab is None or not reading.values or self._pending:
            return self._pending
        is_large = reading.values.get(STEP_KL, 0.0) > LARGE_LAST_STEP
        with _harmless():
            if VALIDATION in reading.values:
                return check_reward_hacking(self.lab)
            if self.is_last_step and (is_large or self.record.is_below(snapshots.healthy.score)):
                return Trial(self.lab, _healthy(snapshots)).worse_policy()
        return None

    def hold(self, found: Explanation, step: int) -> None:
        self.outage.begin(found, step)
        self.attach(self.lab)

    def release(self) -> None:
        self.outage.cause = None
        self.attach(self.lab)

    def forget_after(self, step: int) -> None:
        self._pending = None
        self.record.forget_after(step)
        self.outage.restart()

    def restart(self, baseline: Baseline) -> None:
        self.record.restart(baseline)
        if baseline != "validation":
            self.outage.restart()
            self.release()

    def state_dict(self) -> dict[str, Any]:
        return {"record": self.record.state_dict(), "outage": self.outage.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.record.load_state_dict(state["record"])
        self.outage.load_state_dict(state["outage"])


@contextmanager
def _harmless() -> Iterator[None]:
    """Sampling fails on weights that are no longer finite, and the rollback must still happen."""
    try:
        yield
    except UsageError as error:
        warn(f"An experiment on the run's health failed: {first_line(error)}")


def _healthy(snapshots: HealthySnapshots) -> Healthy:
    healthy = snapshots.healthy
    return Healthy(healthy.step, healthy.score, partial(snapshots.store.swapped_in, healthy))
