import math
import time
from dataclasses import dataclass
from typing import Any

from lit_rlhf.callbacks.base import CoefficientCallback, Decision, announce_baseline
from lit_rlhf.callbacks.hooks.health import HealthySnapshots, awaited_metrics, sees_harm
from lit_rlhf.callbacks.hooks.host import veto
from lit_rlhf.callbacks.hooks.investigator import Investigator
from lit_rlhf.callbacks.hooks.learning_rate import cut_learning_rate, describe_cut
from lit_rlhf.callbacks.hooks.snapshots import Snapshot, SnapshotStore
from lit_rlhf.causes.explanation import Explanation
from lit_rlhf.causes.lab import Lab, lab_of
from lit_rlhf.conditions import Reading, When
from lit_rlhf.errors import UsageError, require_between, require_positive
from lit_rlhf.events import Baseline
from lit_rlhf.parallel import ranks

TIME_SHARE = 0.005  # of the run, that snapshots spaced by their cost may take
FREE_SECONDS = 0.1  # a quicker snapshot is always taken, so that a small run does not depend on the clock
MAX_KL_COEF = 10.0


@dataclass(frozen=True)
class _Retry(Decision):
    """`value` is the factor on the learning rate."""

    mend: Explanation | None = None  # what is wrong with the reward, if it is to be mended


class Rollback(CoefficientCallback):
    """Finds out why an alarm went off. If the policy is to blame, restores healthy weights and retries.

    Harder prompts or a changed reward give the conditions a new baseline, and a broken reward pauses the updates. A
    fixed limit always rolls back. Step counts, schedules and the position in the data never go back. If the last step
    was large or the last batches scored low, the final weights are compared with the healthy ones, and the better ones
    are the result.

    It keeps two snapshots of the weights, buffers and optimizer state: a healthy one, at first the start, and a
    candidate. The candidate becomes healthy after `calm` values in which no condition was breached or saw a NaN, and
    after a validation if a condition watches those. A snapshot that scores clearly less than an earlier healthy one
    never replaces it, so a slow fall does not wear the healthy weights down.

    A snapshot takes 12 bytes for each trained parameter. Both must fit in half of the free memory, or else of the free
    disk. Snapshots are at least `calm` steps apart, and further if one takes over 0.1 s and over 0.5% of the time. That
    depends on the clock, so set `every_steps` or `every_epochs` for a run that repeats exactly.

    On disk, training waits only for a copy to host memory if that takes at most a third of what is free, and otherwise
    for the write. A write that fails ends the run when that snapshot is next needed or replaced. Each checkpoint also
    writes the snapshots to `snapshots/`, where they stay for the last two checkpoints. If they are gone or damaged on a
    resume, or the parallelism has changed, the resumed weights count as healthy, with a warning.

    Args:
        when: Conditions, any one of which triggers it.
        retries: Rollbacks allowed, over all resumes. The next one ends the run, with the healthy weights.
        forgive_after: Healthy steps after a rollback that reset the count of retries; null for never.
        lr_factor: Each rollback multiplies the learning rate by this.
        repeat_lr_factor: The factor instead, if the last rollback went to the same weights. By default `lr_factor`.
        kl_factor: Each rollback multiplies the KL coefficient by this, if the module has one.
        kl_floor: Each rollback also raises that coefficient to at least this, even from 0.
        mend_reward: Lower the weight of a penalty that outweighs the task, and replace a hacked reward by validation's.
        max_hold: Steps for which it waits for a broken reward, before it ends the run.
        calm: Logged values without trouble after which a snapshot counts as healthy.
        every_steps: Steps between snapshots. By default it depends on what they cost.
        every_epochs: Epochs between snapshots, in place of `every_steps`.
        weights_only: Keep no optimizer state, so that a snapshot is a third of the size. Adam's moments then restart.
        storage: Where the snapshots are kept: `memory`, `disk`, or `auto` for memory if they fit.
        policy_only: Cut only the first optimizer's rate, so that a critic goes on learning.
    """

    kept = ("snapshots", "used", "lr_scale", "proposed_at", "proposed_epoch", "retried_at", "investigator")
    needs_when = needs_tensors = True
    needs_coefficient = False
    turn = 2  # last, so that the others judge the weights that their metrics came from

    def __init__(
        self,
        when: When,
        *,
        retries: int = 3,
        forgive_after: int | None = None,
        lr_factor: float = 0.5,
        repeat_lr_factor: float | None = None,
        kl_factor: float = 2.0,
        kl_floor: float = 0.02,
        mend_reward: bool = False,
        max_hold: int = 100,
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
        require_positive(forgive_after=forgive_after, repeat_lr_factor=repeat_lr_factor, max_hold=max_hold)
        if every_steps and every_epochs:
            raise UsageError(f"{self.name} takes every_steps or every_epochs, not both.")
        self.retries, self.forgive_after, self.max_hold = retries, forgive_after, max_hold
        self.lr_factor, self.repeat_lr_factor = lr_factor, repeat_lr_factor or lr_factor
        self.kl_factor, self.kl_floor, self.mend_reward = kl_factor, kl_floor, mend_reward
        self.every_steps, self.every_epochs, self.policy_only = every_steps, every_epochs, policy_only
        self.snapshots = HealthySnapshots(SnapshotStore(self.name, not weights_only, storage), calm)
        self.investigator = Investigator()
        self.used, self.lr_scale = 0, 1.0
        self.proposed_at = self.proposed_epoch = 0
        self.retried_at = -1
        self._stopped = self._is_live = False

    def watched_metrics(self) -> list[str]:
        return [*super().watched_metrics(), *self.investigator.record.metrics]

    def attach(self, trainer: Any, module: Any) -> None:
        super().attach(trainer, module)
        cut_learning_rate(trainer, lambda: self.lr_scale, self.policy_only)
        self.snapshots.open(trainer, count=2)
        self._stopped, self._is_live, self._proposed_time = False, True, time.perf_counter()
        # Only a condition that compares the run with its past can be misled by the prompts or the reward.
        can_be_misled = any(condition.has_baseline for condition in self.conditions)
        self.investigator.attach(lab_of(trainer) if can_be_misled and hasattr(module, "objective") else None)

    def inherited(self) -> str | None:
        cut = describe_cut(self.lr_scale)
        if not self.used or self.used < self.retries:
            return cut
        spent = "no retries, so that its next alarm ends it: fix the cause in the last event first, or raise `retries`"
        return f"{cut} and {spent}" if cut else spent

    def lift(self) -> None:
        super().lift()
        self.used, self.lr_scale = 0, 1.0
        self.investigator.release()

    def decide(self, reading: Reading) -> Decision | None:
        self.investigator.record.take(reading)
        alarms = {condition: reason for condition in self.conditions if (reason := condition.update(reading))}
        if self._stopped:
            return None
        if limits := [reason for condition, reason in alarms.items() if not condition.has_baseline]:
            return self._retry(limits[0], None, reading.step)
        if alarms:
            found = self.investigator.explain(list(alarms), self.snapshots)
            return self._answer(f"{next(iter(alarms.values()))}; {found.evidence}", found, reading.step)
        unasked = self.investigator.look_unasked(reading, self.snapshots)
        return None if unasked is None else self._answer(unasked.evidence, unasked, reading.step)

    def observe(self, trainer: Any) -> None:
        reading = self.read(trainer, trainer.global_step)
        decision = self.decide(reading)
        if not self.warn_only:
            self._review_snapshots(reading, was_alarmed=decision is not None)
        self.carry_out(trainer, reading.step, decision)

    def act(self, trainer: Any, module: Any, decision: Decision) -> None:
        if isinstance(decision, _Retry):
            self._go_back(trainer, decision)
        if decision.action == "stop":
            trainer.should_stop = True
        if decision.new_baseline:
            announce_baseline(trainer, decision.new_baseline)

    def on_rollback(self, trainer: Any, module: Any, step: int) -> None:
        super().on_rollback(trainer, module, step)
        if not self.warn_only:
            self.snapshots.drop_after(step)
            self.investigator.forget_after(step)
            self.proposed_at = trainer.global_step

    def on_new_baseline(self, baseline: Baseline) -> None:
        super().on_new_baseline(baseline)
        self.investigator.restart(baseline)
        if self._is_live and baseline != "validation":
            self.snapshots.healthy.score = -math.inf

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        """Snapshots are taken here, when the last step's metrics and validation have all been judged."""
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if (lab := self.investigator.lab) is not None:
            step = trainer.global_step + 1
            self.investigator.is_last_step = step >= trainer.estimated_stepping_batches
            self.carry_out(trainer, step, self._watch_reward(lab, batch, step))
            if self.investigator.is_holding:
                pl_module.objective.halt()
        if self.warn_only or self._stopped or self.snapshots.candidates or sees_harm(self.conditions):
            return
        if self._is_due(trainer):
            self.snapshots.propose(
                trainer.global_step, awaited_metrics(self.conditions, trainer.global_step, self.reader.seen)
            )
            self.proposed_at, self.proposed_epoch = trainer.global_step, trainer.current_epoch
            self._proposed_time = time.perf_counter()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self.investigator.is_holding and not self.warn_only:  # in a host that pays no heed to `halted`
            veto(trainer, optimizer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any) -> None:  # type: ignore[override]
        if self.investigator.lab is not None and self.investigator.is_holding:
            pl_module.objective.resume()
        super().on_train_batch_end(trainer, pl_module, *args)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_end(trainer, pl_module)
        if self._stopped:
            self.snapshots.keep_restored(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.snapshots.close()
        self.investigator.attach(None)
        self._is_live = False

    # Fitting the remedy to the cause.

    def _watch_reward(self, lab: Lab, batch: Any, step: int) -> Decision | None:
        """Before the batch is learnt from."""
        found, held = self.investigator.look_at_batch(lab, batch, self.snapshots), step - self.investigator.outage.since
        if found is not None and not (found.is_outage and self.investigator.is_holding):
            return self._answer(found.evidence, found, step)
        if found is None and self.investigator.is_holding:
            self.investigator.release()
            return Decision("adjust", f"the scores are back after {held} steps", "go on with the updates")
        if found is not None and held % self.max_hold == 0:
            remedy = "end the run with the weights that it had before"
            return Decision("stop", f"after {held} steps, {found.evidence}", remedy, found=found.cause)
        return None

    def _answer(self, cause: str, found: Explanation, step: int) -> Decision:
        if found.blames_weights:
            return self._retry(cause, found, step)
        if found.is_outage:
            self.investigator.hold(found, step)
            for condition in filter(lambda condition: condition.breaches, self.conditions):
                condition.forget_after(step - self.snapshots.calm)
            return Decision("pause", cause, "hold all updates until it is back", found=found.cause)
        if not self._is_live:  # so `act` will not follow
            self.on_new_baseline(found.new_baseline or "all")
        remedy, is_guess = "keep the weights and judge by a new baseline", self.investigator.lab is None
        return Decision(
            "warn" if is_guess else "adjust", cause, remedy, found=found.cause, new_baseline=found.new_baseline
        )

    def _retry(self, cause: str, found: Explanation | None, step: int) -> Decision:
        blame, baseline = (found.cause, found.new_baseline) if found else (None, None)
        healthy = self.snapshots.healthy.step if self._is_live else None
        weights = "the healthy weights" if healthy is None else f"the weights of step {healthy}"
        if self.used >= self.retries and not self.warn_only:
            self._stopped = True
            cause = f"{cause}, with all {self.retries} retries used"
            return _Retry("stop", cause, f"end the run with {weights}", found=blame, restored_step=healthy)
        self.used += not self.warn_only
        if not self._is_live:
            return _Retry("rollback", cause, f"go back to {weights}", found=blame)

        is_repeat, self.retried_at = self.snapshots.healthy.step <= self.retried_at, step
        mend = found if self.mend_reward and blame in ("penalty", "gamed grader") else None
        factor = self.repeat_lr_factor if is_repeat else 1.0 if mend else self.lr_factor
        changes = [describe_cut(self.lr_scale * factor)] if factor != 1 else []
        if mend and (lab := self.investigator.lab):
            changes.append(f"its weight times {mend.factor:.2g}" if mend.part else "validation's reward in its place")
            baseline = "all" if lab.shares_reward else "training"
        elif self.coefficient.is_bound and self._raised_coefficient() != self.coefficient.value:
            changes.append(f"{self.coefficient.attribute} at {self._raised_coefficient():.3g}")
        how = " and ".join(filter(None, changes)) or "the same settings"
        remedy = f"go back to {weights}, with {how} (retry {self.used} of {self.retries})"
        return _Retry(
            "rollback", cause, remedy, factor, found=blame, new_baseline=baseline, restored_step=healthy, mend=mend
        )

    def _go_back(self, trainer: Any, retry: _Retry) -> None:
        raised = self._raised_coefficient() if self.coefficient.is_bound else None  # a buffer would go back too
        self.snapshots.restore(trainer)
        if retry.action == "stop":
            return
        self.lr_scale *= retry.value
        if retry.mend and (lab := self.investigator.lab):
            lab.mend(retry.mend)
        elif raised is not None:
            self.coefficient.value = raised

    def _raised_coefficient(self) -> float:
        return self.coefficient.scaled(self.kl_factor, self.kl_floor, MAX_KL_COEF)

    # Keeping a healthy snapshot.

    def _review_snapshots(self, reading: Reading, was_alarmed: bool) -> None:
        if was_alarmed:
            self.snapshots.drop_after(self.snapshots.healthy.step)
        self.snapshots.review(reading, self.conditions, self._is_worth_keeping)
        healthy = self.snapshots.healthy
        if healthy.score == -math.inf or reading.step <= healthy.step + self.snapshots.calm:
            healthy.score = self.investigator.record.score_after(healthy.step)
        if self.forgive_after and healthy.step >= self.retried_at + self.forgive_after:
            self.used = 0

    def _is_worth_keeping(self, snapshot: Snapshot) -> bool:
        """A slow fall, or entropy on its way up, breaches nothing for a long while."""
        record = self.investigator.record
        snapshot.score = record.score_after(snapshot.step)
        is_wary = any(condition.is_wary for condition in self.conditions)
        return (not is_wary or snapshot.score > record.best) and record.admits(snapshot.step)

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
