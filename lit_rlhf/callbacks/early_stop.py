import math
from dataclasses import dataclass
from typing import Any

from lit_rlhf.callbacks.base import Decision, StabilityCallback
from lit_rlhf.callbacks.hooks.health import HealthySnapshots, awaited_metrics, sees_harm
from lit_rlhf.callbacks.hooks.host import require_open_strategy
from lit_rlhf.callbacks.hooks.snapshots import SnapshotStore
from lit_rlhf.conditions import Above, Below, Collapse, Condition, Reading, When
from lit_rlhf.conditions.base import is_affected, mean
from lit_rlhf.conditions.metric_names import SCORE, VALIDATION, VALIDATION_LOSS
from lit_rlhf.errors import UsageError, require_choice
from lit_rlhf.events import Baseline

TRAINING_SMOOTH = 3  # one batch's score is mostly luck


@dataclass(frozen=True)
class _Restore(Decision):
    """Ends the run with the best weights, where a plain decision keeps the live ones."""


class EarlyStop(StabilityCallback):
    """Ends the run when a condition fires, and restores the best weights that were known to be healthy.

    It keeps up to `calm` + 1 copies of the weights. Weights that a `Collapse` followed are not healthy, whatever its
    own conditions are.

    Args:
        when: Conditions, any one of which ends the run. A goal for `best`, such as "val/score > 0.9", keeps the current
            weights.
        best: The metric that ranks weights. `auto` is val/score if a condition watches it, else reward/score. With
            null, or where `auto` finds neither, the current weights stay.
        mode: `max` if higher is better, `min` if lower is.
        calm: Logged values without trouble after which weights count as healthy.
        storage: Where the copies are kept: `memory`, `disk`, or `auto` for memory if they fit.
    """

    kept = ("snapshots", "recent", "collapse")
    needs_when = True

    def __init__(
        self,
        when: When,
        *,
        best: str | None = "auto",
        mode: str = "max",
        calm: int = 3,
        storage: str = "auto",
        **options: Any,
    ) -> None:
        super().__init__(when, **options)
        require_choice("mode", mode, ("max", "min"))
        if best == "auto" and mode == "min":
            raise UsageError(f"{self.name} would keep the lowest score. With mode min, name a metric as `best`.")
        validates = any(condition.metric == VALIDATION for condition in self.conditions)
        self.is_auto, self.sign = best == "auto", 1 if mode == "max" else -1
        self.best = (VALIDATION if validates else SCORE) if self.is_auto else best
        self.snapshots = HealthySnapshots(SnapshotStore(self.name, with_optimizer=False, storage=storage), calm)
        self.recent: list[float] = []
        # It never ends the run, but a hacked policy has the top score and must not pass for the best.
        self.collapse = Collapse(optional=True)
        self._restores = self._stopped = self._restored = False

    def required_metrics(self) -> list[str]:
        is_optional = self.is_auto or any(each.optional and each.metric == self.best for each in self.conditions)
        return super().required_metrics() + ([self.best] if self.best and not is_optional else [])

    def watched_metrics(self) -> list[str]:
        own = [self.best, self.collapse.metric, *self.collapse.companions] if self.best else []
        return super().watched_metrics() + own

    def attach(self, trainer: Any, module: Any) -> None:
        # A host that does no RL logs no reward/score, and would pay for its copies in vain.
        is_guess = self.is_auto and self.best == SCORE and not hasattr(module, "objective")
        never_comes = self.best == VALIDATION_LOSS and not trainer.enable_validation
        self._restores = self.best is not None and not (is_guess or never_comes)
        self._stopped = self._restored = False
        if self._restores:
            require_open_strategy(trainer, self.name)
            self.snapshots.open(trainer, count=self.snapshots.calm + 1)

    def decide(self, reading: Reading) -> Decision | None:
        cause = self.fired(reading)
        if cause is None or self._stopped:
            return None
        self._stopped = True
        return Decision("stop", cause, "end the run")

    def observe(self, trainer: Any) -> None:
        reading = self.read(trainer, trainer.global_step)
        decision = self.decide(reading)
        if self._restores and (decision or not self._stopped):
            self._keep_best(reading)
        if decision and self._restores and self._ranks() and not self._reached_goal():
            while self.snapshots.candidates:  # any that are left met no harm
                self.snapshots.promote()
            best = self.snapshots.healthy.step
            remedy = f"end the run with the weights of step {best}"
            decision = _Restore("stop", decision.cause, remedy, restored_step=best)
        self.carry_out(trainer, reading.step, decision)

    def act(self, trainer: Any, module: Any, decision: Decision) -> None:
        if isinstance(decision, _Restore):
            self.snapshots.restore(trainer)
            self._restored = True
        trainer.should_stop = True

    def on_rollback(self, trainer: Any, module: Any, step: int) -> None:
        super().on_rollback(trainer, module, step)
        if self._restores:
            self.snapshots.drop_after(step)
            self.collapse.forget_after(step)
            self.recent = []

    def on_new_baseline(self, baseline: Baseline) -> None:
        super().on_new_baseline(baseline)
        self.collapse.restart(baseline)
        if self._restores and is_affected(self.best or "", baseline):
            self.recent = []
            for snapshot in (self.snapshots.healthy, *self.snapshots.candidates):
                snapshot.score = -math.inf

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_end(trainer, pl_module)
        if self._restored:
            self.snapshots.keep_restored(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.snapshots.close()

    def _keep_best(self, reading: Reading) -> None:
        self.collapse.update(reading)
        conditions = [*self.conditions, self.collapse]
        self.snapshots.review(reading, conditions)
        value = reading.values.get(self.best or "", math.nan)
        if not math.isfinite(value):
            return
        smooth = TRAINING_SMOOTH if self.best == SCORE else 1
        self.recent = [*self.recent, self.sign * value][-smooth:]
        score, newest = mean(self.recent), self.snapshots.newest
        has_room = len(self.snapshots.candidates) < self.snapshots.calm
        if reading.step == newest.step:
            newest.score = score
        elif score > newest.score and has_room and not sees_harm(conditions):
            self.snapshots.propose(reading.step, awaited_metrics(conditions, reading.step, self.reader.seen), score)

    def _ranks(self) -> bool:
        """Whether the metric that ranks weights has been logged at all."""
        return bool(self.recent) or self.snapshots.newest.score > -math.inf

    def _reached_goal(self) -> bool:
        return all(self._is_goal(condition) for condition in self.conditions if condition.breaches)

    def _is_goal(self, condition: Condition) -> bool:
        if condition.metric not in (self.best, SCORE, VALIDATION) or not condition.is_finite:  # NaN counts as above
            return False
        lower_is_better = condition.metric == self.best and self.sign < 0
        return isinstance(condition, Below if lower_is_better else Above)
