from typing import Any

from torch.optim import Optimizer

from lit_rlhf.algorithms.objective import Objective
from lit_rlhf.callbacks.base import Decision, StabilityCallback
from lit_rlhf.callbacks.hooks.event_log import run_folder
from lit_rlhf.callbacks.hooks.host import veto
from lit_rlhf.conditions import Reading, When
from lit_rlhf.errors import warn
from lit_rlhf.protocols import ListsLateMetrics


class StepBrake(StabilityCallback):
    """Skips the rest of an iteration's updates once the policy has moved too far, as PPO's target KL does.

    It looks just before each update, at what the module has logged so far in the iteration.

    Args:
        when: Conditions, any one of which triggers it.
        end_run: Also save a checkpoint and end the run, so that you can inspect it.
    """

    needs_when = needs_tensors = True
    turn = 1  # so that the others see the gradient that it drops, in whatever order they were given

    def __init__(self, when: When = ("kl/step > 0.1",), end_run: bool = False, **options: Any) -> None:
        super().__init__(when, **options)
        self.end_run = end_run
        self._paused = False

    def decide(self, reading: Reading) -> Decision | None:
        cause = self.fired(reading)
        if cause and self.end_run:
            return Decision("stop", cause, "drop the rest of this iteration's updates, save and end the run")
        return Decision("pause", cause, "drop the rest of this iteration's updates") if cause else None

    def act(self, trainer: Any, module: Any, decision: Decision) -> None:
        if isinstance(getattr(module, "objective", None), Objective):
            module.objective.halt()
        trainer.should_stop |= self.end_run

    def observe(self, trainer: Any) -> None:
        seen_in_time = set(self.reader.seen)
        late = self.reader.read(trainer).keys()  # too late to act on, and not to be taken for the next iteration's
        # RLHFModule logs kl/step late only where an iteration has no further update to drop.
        if (unseen := late - seen_in_time) and not isinstance(trainer.lightning_module, ListsLateMetrics):
            warn(f"{self.name} cannot act on {min(unseen)!r}, which is logged only after the updates.")

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        if not self._paused:
            step = trainer.global_step + 1
            decision = self.decide(self.read(trainer, step))
            self.carry_out(trainer, step, decision)
            self._paused = decision is not None
        if self._paused and not self.warn_only:  # also in a host that pays no heed to `halted`
            veto(trainer, optimizer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any) -> None:  # type: ignore[override]
        super().on_train_batch_end(trainer, pl_module, *args)
        if self._paused and isinstance(getattr(pl_module, "objective", None), Objective):
            pl_module.objective.resume()
        # RLHFTrainer saves whenever it stops.
        if self._paused and self.end_run and not self.warn_only and not hasattr(trainer, "run_folder"):
            trainer.save_checkpoint(run_folder(trainer) / "paused.ckpt")
        self._paused = False
