"""What every stability callback is: it decides from metrics alone, and then acts on the trainer."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from lit_rlhf.callbacks.hooks.coefficient import Coefficient, require_one_controller
from lit_rlhf.callbacks.hooks.event_log import record
from lit_rlhf.callbacks.hooks.host import require_open_strategy
from lit_rlhf.callbacks.hooks.metric_reader import MetricReader, run_progress
from lit_rlhf.causes.lab import lab_of
from lit_rlhf.conditions import Reading, When, parse_conditions
from lit_rlhf.conditions.base import BEFORE_TRAINING, Window
from lit_rlhf.errors import UsageError, require_choice, warn
from lit_rlhf.events import Action, Baseline, Cause, Event
from lit_rlhf.tasks import TASKS, task_of

try:
    from lightning.pytorch.callbacks import Callback, Checkpoint
except ModuleNotFoundError:
    if not TYPE_CHECKING:
        from pytorch_lightning.callbacks import Callback, Checkpoint

T = TypeVar("T")


def _is_judge(callback: Callback) -> bool:
    """Whether it keeps a history that a rollback trims. Checkpoint callbacks listen too, but must stay last."""
    return hasattr(callback, "on_rollback") and not isinstance(callback, Checkpoint)


def _has_baseline(callback: Callback) -> bool:
    is_active = isinstance(callback, StabilityCallback) and not callback.warn_only
    return is_active and any(condition.has_baseline for condition in getattr(callback, "conditions", ()))


def _turn(callback: Callback) -> int:
    return callback.turn if isinstance(callback, StabilityCallback) else 0


def _in_turn(callbacks: list[Callback]) -> list[Callback]:
    """Sorted by `turn`, up to the last judge. Those behind it, such as checkpoints, see what all have done."""
    end = 1 + max(at for at, callback in enumerate(callbacks) if _is_judge(callback))
    return [*sorted(callbacks[:end], key=_turn), *callbacks[end:]]


def for_task(callbacks: Iterable[T], task: str) -> list[T]:
    return [each for each in callbacks if not isinstance(each, StabilityCallback) or task in each.tasks]


def announce_baseline(trainer: Any, baseline: Baseline) -> None:
    """Tell each callback, and the DataModule, that has `on_new_baseline`."""
    for listener in (*trainer.callbacks, trainer.datamodule):
        if hasattr(listener, "on_new_baseline"):
            listener.on_new_baseline(baseline)


@dataclass(frozen=True)
class Decision:
    """A decision, not yet carried out. Without an `action` it is routine steering, and no event."""

    action: Action | None
    cause: str = ""
    remedy: str = ""  # completes "..., so ": "cut the learning rate"
    value: float = 0.0  # whatever `act` needs to know
    found: Cause | None = field(default=None, kw_only=True)
    new_baseline: Baseline | None = field(default=None, kw_only=True)
    restored_step: int | None = field(default=None, kw_only=True)
    kl_target: float | None = field(default=None, kw_only=True)


class StabilityCallback(Callback):
    """The base of all stability callbacks.

    Subclasses implement `decide`, which never touches a trainer and so also judges a finished run, and `act`.

    Args:
        when: Conditions, any one of which triggers it: "METRIC > NUMBER", "METRIC < NUMBER", or objects.
        name: Its name in events. In configs, a later callback of the same class and name replaces it.
        warn_only: Report what it would have done, and change nothing.
        tasks: The tasks that it runs in, out of rl, sft, reward and dpo; by default all. Your own module counts as rl.
    """

    kept: tuple[str, ...] = ()  # attributes that a resume restores: numbers, or objects with a state_dict
    needs_when = False
    needs_tensors = False  # whether it touches weights, gradients or optimizers
    turn = 0  # one with a higher number runs behind the others

    def __init__(
        self, when: When = None, *, name: str | None = None, warn_only: bool = False, tasks: Sequence[str] | None = None
    ) -> None:
        self.tasks = tuple(TASKS if tasks is None else [tasks] if isinstance(tasks, str) else tasks)
        for task in self.tasks:
            require_choice("tasks", task, TASKS)
        self.conditions = parse_conditions(when)
        self.name, self.warn_only = name or type(self).__name__, warn_only
        if self.needs_when and not self.conditions:
            raise UsageError(f"{self.name} needs at least one condition in `when`.")
        self._key = f"{self.name} at {id(self):x}"  # until `setup`: a Trainer refuses two callbacks with one key
        self._progress, self._running = BEFORE_TRAINING, False

    # What a subclass may override.

    def required_metrics(self) -> list[str]:
        return [condition.metric for condition in self.conditions if not condition.optional]

    def watched_metrics(self) -> list[str]:
        names = [name for condition in self.conditions for name in (condition.metric, *condition.companions)]
        return names + self.required_metrics()

    def logged_metrics(self) -> list[str]:
        """Those that the run logs because of it, so that `check` knows them."""
        return []

    def windows(self) -> list[Window]:
        return [condition.window for condition in self.conditions]

    def attach(self, trainer: Any, module: Any) -> None:
        """Hook into the host, after any checkpoint has been restored. Skipped under `warn_only`."""

    def inherited(self) -> str | None:
        """What it has done to the run that still holds after a resume."""
        return None

    def lift(self) -> None:
        """Undo that. It comes before `attach`."""

    def plan(self, progress: float) -> Decision | None:
        """Decide before a step, from the share of the run that is done."""
        return None

    def decide(self, reading: Reading) -> Decision | None:
        """Decide after a step, from its metrics."""
        return None

    def act(self, trainer: Any, module: Any, decision: Decision) -> None:
        """Carry a decision out. Skipped under `warn_only`."""

    def on_rollback(self, trainer: Any, module: Any, step: int) -> None:
        """The weights have gone back to what they were at `step`."""
        for condition in self.conditions:
            condition.forget_after(step)
        self.reader.read(trainer)  # what it has not yet judged describes the abandoned weights

    def on_new_baseline(self, baseline: Baseline) -> None:
        """The prompts or the reward have changed, so scores no longer compare with earlier ones."""
        for condition in self.conditions:
            condition.restart(baseline)

    # What it builds on.

    def fired(self, reading: Reading) -> str | None:
        """Feed every condition, and give the reason of the first that fires."""
        reasons = [condition.update(reading) for condition in self.conditions]
        return next(filter(None, reasons), None)

    def event(self, step: int, decision: Decision) -> Event | None:
        if decision.action is None:
            return None
        if not decision.remedy:
            return Event(step, self.name, decision.action, decision.cause)
        if self.warn_only:
            return Event(step, self.name, "warn", f"{decision.cause}; without warn_only it would {decision.remedy}")
        reason = f"{decision.cause}, so {decision.remedy}"
        details = (decision.found, decision.new_baseline, decision.restored_step, decision.kl_target)
        return Event(step, self.name, decision.action, reason, *details)

    def carry_out(self, trainer: Any, step: int, decision: Decision | None) -> None:
        if decision is None:
            return
        if event := self.event(step, decision):
            record(trainer, event)
        if not self.warn_only:
            self.act(trainer, trainer.lightning_module, decision)

    def read(self, trainer: Any, step: int) -> Reading:
        """Empty while updates are held, as the scores then mean nothing."""
        values, lab = self.reader.read(trainer), lab_of(trainer)
        return Reading(step, self._progress, {} if lab is not None and lab.is_holding else values)

    def observe(self, trainer: Any) -> None:
        """Judge whatever has been logged since the last look."""
        reading = self.read(trainer, trainer.global_step)
        self.carry_out(trainer, reading.step, self.decide(reading))

    # Lightning's hooks.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        trainer.callbacks = for_task(trainer.callbacks, task_of(pl_module))
        if self not in trainer.callbacks:
            return
        self._start_afresh_for(trainer)
        if self.turn:
            trainer.callbacks = _in_turn(trainer.callbacks)
        twins = [other for other in trainer.callbacks if type(other) is type(self) and other.name == self.name]
        self._key = f"{type(self).__name__}({self.name}, {twins.index(self)})"
        self._progress, self._running = BEFORE_TRAINING, False
        if stage != "fit":
            return
        require_one_controller(trainer.callbacks)
        if self.needs_tensors:
            require_open_strategy(trainer, self.name)
        self.reader = MetricReader(self.name, self.watched_metrics(), self.required_metrics())

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self.on_train_start(trainer, pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not self._running and not self.warn_only:
            if getattr(trainer, "lift_remedies", False):
                self.lift()
            self.attach(trainer, pl_module)
            if remedy := self.inherited():
                way = "with --lift_remedies true" if hasattr(trainer, "lift_remedies") else "under another `name`"
                warn(f"The resumed run keeps {remedy}, from {self.name}. To lift that, resume {way}.")
        self._running = True

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        progress = run_progress(trainer, batch_idx)
        if progress is None and not all(window.is_whole_run for window in self.windows()):
            raise UsageError(f"{self.name} works by shares of the run, so set the trainer's max_steps or max_epochs.")
        if self._progress == BEFORE_TRAINING:
            self._note_changes(trainer)
        self._progress = progress or 0.0
        self.carry_out(trainer, trainer.global_step + 1, self.plan(self._progress))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.observe(trainer)
        self.reader.after_batch(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not self._running:
            return
        if trainer.sanity_checking and trainer.num_sanity_val_steps != float("inf"):
            self.reader.read(trainer)  # a few batches are no measurement, but they show which metrics exist
        else:
            self.observe(trainer)
        self.reader.validations += not trainer.sanity_checking

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self.observe(trainer)
        self.reader.epochs += 1

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.observe(trainer)  # the module's own `on_train_epoch_end` came after ours
        self._running = False
        self.reader.after_training(trainer)

    @property
    def state_key(self) -> str:
        return self._key

    def state_dict(self) -> dict[str, Any]:
        parts = self._stateful_parts()
        return {name: part.state_dict() if hasattr(part, "state_dict") else part for name, part in parts.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, part in self._stateful_parts().items():
            if name in state_dict and hasattr(part, "load_state_dict"):
                part.load_state_dict(state_dict[name])
            elif name in state_dict:
                setattr(self, name, state_dict[name])

    def _note_changes(self, trainer: Any) -> None:
        """Those since the checkpoint, in the first step after a resume. The last callback that they concern tells."""
        if (lab := lab_of(trainer)) is None or self is not next(filter(_has_baseline, trainer.callbacks[::-1]), None):
            return
        for change in lab.take_changes():
            baseline = change.new_baseline or "all"
            reason = f"{change.evidence}, so judge by a new baseline"
            record(trainer, Event(trainer.global_step + 1, self.name, "adjust", reason, change.cause, baseline))
            announce_baseline(trainer, baseline)

    def _start_afresh_for(self, trainer: Any) -> None:
        """Reused with another trainer, as in a sweep, it must not bring the last run's retries and cuts."""
        pristine, last_trainer = vars(self).pop("_reuse", (None, None))
        if pristine is None:
            pristine = copy.deepcopy(self._stateful_parts())
        elif last_trainer is not trainer:
            fresh = copy.deepcopy(pristine)
            self.conditions = [fresh.pop(name) for name in pristine if name not in self.kept]
            vars(self).update(fresh)
        self._reuse = pristine, trainer

    def _stateful_parts(self) -> dict[str, Any]:
        # By what they watch, so that a condition keeps its history if the config changes its limit.
        conditions = {f"{at}: {type(c).__name__} of {c.metric}": c for at, c in enumerate(self.conditions)}
        return conditions | {name: getattr(self, name) for name in self.kept}


class CoefficientCallback(StabilityCallback):
    """A callback that changes a float attribute of the module, such as the KL coefficient.

    Args:
        attribute: The name of the module's attribute that it changes.
    """

    needs_coefficient = True  # if not, the host may lack the default attribute, but not one that the user named

    def __init__(self, when: When = None, *, attribute: str = "kl_coef", **options: Any) -> None:
        super().__init__(when, **options)
        self.coefficient = Coefficient(attribute)
        self.kept = (*self.kept, "coefficient")

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        # Before any callback attaches, so that all of them see the value that the user configured.
        is_needed = self.needs_coefficient or self.coefficient.attribute != "kl_coef"
        self.coefficient.bind(pl_module, self.name, required=is_needed and not self.warn_only)

    def attach(self, trainer: Any, module: Any) -> None:
        self.coefficient.resume()

    def lift(self) -> None:
        self.coefficient.forget()
