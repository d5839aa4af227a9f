import time
from dataclasses import replace
from typing import Any

from lit_rlhf.callbacks.base import CoefficientCallback, Decision
from lit_rlhf.callbacks.seams.health import HealthySnapshots, awaited_judges, sees_harm
from lit_rlhf.callbacks.seams.learning_rate import cut_learning_rate
from lit_rlhf.callbacks.seams.snapshots import SnapshotStore
from lit_rlhf.conditions import Reading, When
from lit_rlhf.errors import UsageError, require_between, require_positive
from lit_rlhf.parallel import ranks

TIME_SHARE = 0.005  # of the run, that snapshots spaced by their cost may take
FREE_SECONDS = 0.1  # a quicker snapshot is always taken, so that a small run does not depend on the clock
MAX_KL_COEF = 10.0


class Rollback(CoefficientCallback):
    """Puts weights and optimizer state back to the last snapshot known to be healthy, and tries more gently.

    Step counts, schedules and the place in the data do not go back, so the retry sees new prompts.

    Args:
        when: Conditions, any one of which sets it off.
        retries: Rollbacks allowed, over all resumes. The next one ends the run, with the healthy weights.
        lr_factor: Each rollback multiplies the learning rate by this.
        kl_factor: Each rollback multiplies the KL coefficient by this, if the host has one.
        kl_floor: And lifts it to at least this, even from 0.
        calm: Readings without trouble after which a snapshot counts as healthy.
        every_steps: Steps between snapshots. By default, as few as keep a cost of over 0.1 s under 1% of the time.
        every_epochs: Or epochs between them.
        weights_only: Keep no optimizer state, which takes a third of the room. Its moments then start afresh.
        storage: Where the two snapshots lie: `memory`, `disk`, or `auto` for memory if they fit.
        policy_only: Cut only the first optimizer's rate, so that a critic goes on learning.
    """

    kept = ("snapshots", "used", "lr_scale", "proposed_at", "proposed_epoch")
    needs_when = needs_tensors = True
    needs_coefficient = False
    turn = 2  # last, so that the others judge the weights that their metrics came from

    def __init__(
        self,
        when: When,
        *,
        retries: int = 3,
        lr_factor: float = 0.5,
        kl_factor: float = 2.0,
        kl_floor: float = 0.02,
        calm: int = 5,
        every_steps: int | None = None,
        every_epochs: int | None = None,
        weights_only: bool = False,
        storage: str = "auto",
        policy_only: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(when, **options)
        require_between(0, retries=retries, kl_floor=kl_floor)
        require_positive(lr_factor=lr_factor, kl_factor=kl_factor, every_steps=every_steps, every_epochs=every_epochs)
        if every_steps and every_epochs:
            raise UsageError(f"{self.name} takes every_steps or every_epochs, not both.")
        self.retries, self.lr_factor, self.kl_factor, self.kl_floor = retries, lr_factor, kl_factor, kl_floor
        self.every_steps, self.every_epochs, self.policy_only = every_steps, every_epochs, policy_only
        self.snapshots = HealthySnapshots(SnapshotStore(self.name, not weights_only, storage), calm)
        self.used, self.lr_scale = 0, 1.0
        self.proposed_at = self.proposed_epoch = 0
        self._stopped = False

    def attach(self, trainer: Any, module: Any) -> None:
        super().attach(trainer, module)
        cut_learning_rate(trainer, lambda: self.lr_scale, self.policy_only)
        self.snapshots.open(trainer, count=2)
        self._stopped, self._proposed_time = False, time.perf_counter()

    def decide(self, reading: Reading) -> Decision | None:
        cause = self.fired(reading)
        if cause is None or self._stopped:
            return None
        if self.used >= self.retries and not self.warn_only:
            self._stopped = True
            return Decision(
                "stop", f"{cause}, with all {self.retries} retries used", "end the run with the healthy weights"
            )
        self.used += not self.warn_only
        return Decision("rollback", cause, "go back to the healthy weights")

    def observe(self, trainer: Any) -> None:
        reading = self.read(trainer, trainer.global_step)
        decision = self.decide(reading)
        if not self.warn_only:
            self.snapshots.review(reading, self.conditions)
            decision = decision and replace(decision, remedy=self._remedy(decision))
        self.carry_out(trainer, reading.step, decision)

    def act(self, trainer: Any, module: Any, decision: Decision) -> None:
        raised = self._raised_coefficient() if self.coefficient.is_bound else None  # a buffer would go back too
        self.snapshots.restore(trainer)
        if decision.action == "stop":
            trainer.should_stop = True
            return
        self.lr_scale *= self.lr_factor
        if raised is not None:
            self.coefficient.value = raised

    def on_rollback(self, trainer: Any, module: Any, step: int) -> None:
        super().on_rollback(trainer, module, step)
        if not self.warn_only:
            self.snapshots.drop_after(step)
            self.proposed_at = trainer.global_step

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        """Snapshots are taken here, when the last step's metrics and validation have all been judged."""
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if self.warn_only or self._stopped or self.snapshots.on_probation or sees_harm(self.conditions):
            return
        if self._is_due(trainer):
            self.snapshots.propose(
                trainer.global_step, awaited_judges(self.conditions, trainer.global_step, self.watch.seen)
            )
            self.proposed_at, self.proposed_epoch = trainer.global_step, trainer.current_epoch
            self._proposed_time = time.perf_counter()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_end(trainer, pl_module)
        if self._stopped:
            self.snapshots.keep_restored(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.snapshots.close()

    def _is_due(self, trainer: Any) -> bool:
        if trainer.global_step == self.snapshots.healthy.step:  # as after a resume; the two would share a file
            return False
        steps = trainer.global_step - self.proposed_at
        if self.every_epochs:
            return steps > 0 and trainer.current_epoch >= self.proposed_epoch + self.every_epochs
        if self.every_steps:
            return steps >= self.every_steps
        if steps < self.snapshots.calm:
            return False
        if self.proposed_at == 0:  # the starting snapshot paid for fresh memory, which says little of later ones
            return True
        budget = max(TIME_SHARE * (time.perf_counter() - self._proposed_time), FREE_SECONDS)
        affordable = self.snapshots.store.seconds <= budget
        return all(ranks.gather(lambda: affordable))

    def _raised_coefficient(self) -> float:
        return self.coefficient.scaled(self.kl_factor, self.kl_floor, MAX_KL_COEF)

    def _remedy(self, decision: Decision) -> str:
        weights = f"the weights of step {self.snapshots.healthy.step}"
        if decision.action == "stop":
            return f"end the run with {weights}"
        changes = f"the learning rate at {self.lr_scale * self.lr_factor:.3g} of its schedule"
        if self.coefficient.is_bound:
            changes += f" and {self.coefficient.attribute} at {self._raised_coefficient():.3g}"
        return f"go back to {weights}, with {changes} (retry {self.used} of {self.retries})"
